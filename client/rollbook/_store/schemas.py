"""The Arrow schemas of the tables that `_protocol/tables.py` declares."""

from collections.abc import Mapping
from functools import cache

import pyarrow as pa

from rollbook._columns.layout import NULL, Layout
from rollbook._protocol.tables import SPECS, VALUE_COLUMNS, WRITER_COLUMNS, ColumnSpec, ColumnType
from rollbook._store.arrow import list_type, value_field

_ARROW_TYPES = {
    ColumnType.BOOL: pa.bool_(),
    ColumnType.INT32: pa.int32(),
    ColumnType.INT64: pa.int64(),
    ColumnType.UINT32: pa.uint32(),
    ColumnType.UINT64: pa.uint64(),
    ColumnType.FLOAT64: pa.float64(),
    ColumnType.TIME: pa.timestamp("us", "UTC"),
    ColumnType.TEXT: pa.string(),
    ColumnType.BYTES: pa.binary(),
    ColumnType.ID: pa.string(),
    ColumnType.JSON: pa.string(),
    ColumnType.TEXT_LIST: list_type(pa.string()),
    ColumnType.INT64_LIST: list_type(pa.int64()),
    ColumnType.FLOAT64_LIST: list_type(pa.float64()),
    ColumnType.SUMS: pa.map_(pa.string(), pa.float64()),
}


def table_schema(table: str, layouts: Mapping[str, Layout] | None = None) -> pa.Schema:
    """The schema that readers give, with `layouts` for the columns whose types follow what was recorded."""
    return _schema(table, layouts, is_stored=False) if layouts else _bare_schema(table, is_stored=False)


def stored_schema(table: str, layouts: Mapping[str, Layout] | None = None) -> pa.Schema:
    """The schema of the files, which also have the internal columns."""
    return _schema(table, layouts, is_stored=True) if layouts else _bare_schema(table, is_stored=True)


@cache
def _bare_schema(table: str, is_stored: bool) -> pa.Schema:
    """This is cached because every scan asks for it several times, and a curve scans each run."""
    return _schema(table, {}, is_stored)


def _schema(table: str, layouts: Mapping[str, Layout], is_stored: bool) -> pa.Schema:
    columns = (*WRITER_COLUMNS, *SPECS[table].columns)
    return pa.schema(_field(column, layouts, is_stored) for column in columns if is_stored or not column.is_internal)


def _field(column: ColumnSpec, layouts: Mapping[str, Layout], is_stored: bool) -> pa.Field:
    if column.name in VALUE_COLUMNS:
        return value_field(column.name, layouts.get(column.name, NULL), is_stored)
    return pa.field(column.name, _ARROW_TYPES[column.type])

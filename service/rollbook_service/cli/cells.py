"""Arrow tables as rows of plain values, and those as the cells of a CSV file."""

import decimal
import math
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from rollbook import RollbookError
from rollbook._columns import unpack
from rollbook._columns.strict_json import jsonable
from rollbook._store.arrow import from_arrow, layout_of
from rollbook_service.cli.output import printable, value_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_CONSTANTS = {None: "", False: "false", True: "true"}
_ROWS_AT_ONCE = 4096
_BYTES_AT_ONCE = 2**22


def plain_rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    """A recorded value whose field still has its layout comes back in the shape that it was given."""
    at_once = max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * table.num_rows // (table.nbytes + 1)))
    for batch in table.to_batches(at_once):
        yield from zip(*map(_values, batch.schema, batch.columns), strict=True)


def csv_cell(value: Any) -> str:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)  # as JSON has it, in a tenth of the time
    if value is None or type(value) is bool:
        return _CONSTANTS[value]
    text = value if type(value) is str else value_text(value)
    if isinstance(value, (str, bytes)) and text.lstrip(" ").startswith(_FORMULA_STARTS):
        return "'" + text  # or a spreadsheet would evaluate it
    return text


def printed_csv_cell(value: Any) -> str:
    """For standard output, where a terminal must get no escape."""
    return printable(csv_cell(value)) if sys.stdout.isatty() else csv_cell(value)


def _values(field: pa.Field, column: pa.Array) -> list[Any]:
    if (layout := layout_of(field)) is not None:
        return unpack.values(from_arrow(column, layout))
    try:
        values = column.to_pylist()
    except (OverflowError, ValueError) as error:  # such as a date beyond the year 9999
        raise RollbookError(f"cannot print the column {field.name!r} ({error}); cast it to text in the query") from None
    is_plain = pa.types.is_primitive(field.type) or pa.types.is_string(field.type)
    return values if is_plain else [_shaped(value, field.type) for value in values]


def _shaped(value: Any, type: pa.DataType) -> Any:
    """Arrow gives a map as a list of pairs, and DuckDB a sum of integers as a decimal."""
    if isinstance(value, decimal.Decimal):
        return jsonable(value)
    if isinstance(value, dict) and pa.types.is_struct(type):
        return {field.name: _shaped(value[field.name], field.type) for field in type}
    if not isinstance(value, list) or pa.types.is_union(type):
        return value
    if pa.types.is_map(type):
        return {_frozen(key): _shaped(item, type.item_type) for key, item in value}
    return [_shaped(item, type.value_type) for item in value] if pa.types.is_nested(type.value_type) else value


def _frozen(key: Any) -> Any:
    return value_text(key) if isinstance(key, (list, dict)) else key

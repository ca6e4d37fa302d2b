"""The declaration of the tables agrees with the protos, the manual and the released files."""

import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from google.protobuf.descriptor import FieldDescriptor

from rollbook._protocol.tables import SPECS, TABLES, WRITER_COLUMNS, ColumnType
from rollbook._store.schemas import stored_schema
from rollbook.v1 import service_pb2, steps_pb2

ROOT = Path(__file__).parents[2]
BATCH_FIELDS = service_pb2.Batch.DESCRIPTOR.fields_by_name
PLAIN_TYPES = {
    FieldDescriptor.TYPE_BOOL: {ColumnType.BOOL},
    FieldDescriptor.TYPE_BYTES: {ColumnType.BYTES},
    FieldDescriptor.TYPE_INT32: {ColumnType.INT32},
    FieldDescriptor.TYPE_UINT32: {ColumnType.UINT32},
    FieldDescriptor.TYPE_UINT64: {ColumnType.UINT64},
    FieldDescriptor.TYPE_INT64: {ColumnType.INT64, ColumnType.TIME, ColumnType.INT64_LIST},
    FieldDescriptor.TYPE_DOUBLE: {ColumnType.FLOAT64},
    FieldDescriptor.TYPE_STRING: {ColumnType.TEXT, ColumnType.ID, ColumnType.JSON, ColumnType.TEXT_LIST},
}


def names(columns):
    return {column.name for column in columns}


def column_fields(message):
    return {field.name for field in message.fields if field.message_type and field.message_type.name == "Column"}


def test_every_table_of_a_batch_is_declared():
    assert {table.batch_field for table in SPECS.values()} == set(BATCH_FIELDS) - {"number", "status", "config_updates"}


@pytest.mark.parametrize("table", SPECS.values(), ids=SPECS)
def test_a_table_declares_each_field_of_its_message(table):
    message = BATCH_FIELDS[table.batch_field].message_type
    assert names(table.column_fields) == column_fields(message)
    assert names(table.span_fields) == (column_fields(steps_pb2.Spans.DESCRIPTOR) if table.in_spans else set())
    plain = {table.sent_as(column.name): column for column in table.plain_fields}
    assert set(plain) == {field.name for field in message.fields if not field.message_type} - {"rows"}
    for name, column in plain.items():
        field = message.fields_by_name[name]
        assert column.type in PLAIN_TYPES[field.type], name
        assert column.nullable == field.has_presence or column.type.name.endswith("_LIST"), name


@pytest.mark.parametrize("table", [table for table in SPECS.values() if table.column_fields], ids=lambda one: one.name)
def test_a_message_has_a_column_that_vouches_for_its_number_of_rows(table):
    assert not all(column.nullable for column in table.column_fields)


def test_a_name_has_one_type_in_all_tables():
    types = {(column.name, column.type) for table in SPECS.values() for column in table.columns}
    assert len(types) == len(dict(types))


def test_the_manual_lists_each_column_that_readers_give():
    section = (ROOT / "docs" / "tables.md").read_text().split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\|(.*)\|$", section, re.MULTILINE)
    listed = {table: set(re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", cell))) for table, cell in rows}
    assert listed == {name: {one.name for one in SPECS[name].columns if not one.is_internal} for name in TABLES}


@pytest.mark.parametrize("format", [1, 2])
def test_released_parts_have_the_declared_columns_but_for_added_ones(format):
    store = ROOT / "tests" / "data" / f"format-{format}" / "store"
    parts = list(store.glob("*/*/**/*.parquet"))
    assert parts
    for part in parts:
        table, found = SPECS[part.relative_to(store).parts[1]], pq.read_schema(part)
        lacking = names((*WRITER_COLUMNS, *table.columns)) - set(found.names)
        assert lacking == table.added if format == 1 else lacking <= table.added
        values = table.names_of(ColumnType.OBSERVATION, ColumnType.VALUE, ColumnType.INFO)
        declared = [field for field in stored_schema(table.name) if field.name not in lacking]
        assert found.names == [field.name for field in declared]
        assert all(found.field(field.name).type == field.type for field in declared if field.name not in values)

"""How a part is encoded."""

import base64
import inspect

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook._protocol.tables import SPECS, WRITER_COLUMNS, ColumnType, TableSpec
from rollbook._store.part_rows import ROW_GROUP_ROWS, PartRows

# Newer versions of pyarrow end a page at 20,000 rows, which compresses worse. Readers skip only whole row groups.
_CUTS_PAGES = "max_rows_per_page" in inspect.signature(pq.ParquetWriter).parameters
_WHOLE_PAGES = {"max_rows_per_page": ROW_GROUP_ROWS} if _CUTS_PAGES else {}


def encode(piece: PartRows) -> tuple[memoryview, int]:
    """A whole Parquet file, and its number of rows."""
    sink, writer, rows = pa.BufferOutputStream(), None, 0
    for group in piece.row_groups:
        writer = writer or _writer(sink, SPECS[piece.table], group.schema)
        writer.write_table(group)
        rows += group.num_rows
        del group  # before the next is made
    assert writer is not None
    # The row groups hold repeated text as dictionaries. Readers should see plain text, so store the plain schema.
    writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(piece.schema.serialize())})
    writer.close()
    return memoryview(sink.getvalue()), rows


def _writer(sink: pa.BufferOutputStream, table: TableSpec, schema: pa.Schema) -> pq.ParquetWriter:
    columns = (*WRITER_COLUMNS, *table.columns)
    encodings = {column.name: "DELTA_BINARY_PACKED" for column in columns if column.rises}
    for field in map(schema.field, table.names_of(ColumnType.OBSERVATION, ColumnType.VALUE)):
        if pa.types.is_integer(field.type):
            encodings[field.name] = "DELTA_BINARY_PACKED"
        elif pa.types.is_list(field.type) and field.type.value_type in (pa.float32(), pa.float64()):
            encodings[f"{field.name}.list.element"] = "BYTE_STREAM_SPLIT"
    # Only version 1 compresses the levels that mark each element of a list, but it copies a page of images once more.
    has_images = any(schema.field(name).type == pa.binary() for name in table.names_of(ColumnType.OBSERVATION))
    return pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=[column.name for column in columns if column.repeats],
        column_encoding=encodings,
        write_statistics=[column.name for column in columns if column.is_searched],
        write_page_checksum=True,
        write_batch_size=ROW_GROUP_ROWS,
        data_page_size=4 << 20,
        data_page_version="2.0" if has_images else "1.0",
        store_schema=False,
        **_WHOLE_PAGES,
    )

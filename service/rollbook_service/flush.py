"""Turns one journal segment into Parquet parts."""

import base64
import hashlib
import logging
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook._formats.arrow import LAYOUT_KEY
from rollbook._formats.frames import SegmentReader
from rollbook._formats.replay import replay
from rollbook._formats.schemas import VALUE_COLUMNS
from rollbook._formats.store import Store, path_name
from rollbook._formats.tables import Piece, pieces
from rollbook.v1 import runs_pb2

_log = logging.getLogger("rollbook.service")

_REPEATING = ("run", "writer", "stream", "phase", "agent", "stage", "team", "outcome", "name", "form", "sender")
_COUNTING = ("episode", "t", "lane", "life", "step", "index", "started_at", "ended_at", "time")
_SEARCHED = ("run", "stream", "phase", "episode", "agent", "name", "step", "version", "index")


def flush_segment(store: Store, record: runs_pb2.WriterRecord, path: Path) -> runs_pb2.WriterRecord:
    """Write the segment's parts, then the record that lists them, then remove the segment. Returns that record.

    After a failure or a crash at any point, calling it again writes the same parts under the same names.
    """
    updated = runs_pb2.WriterRecord()
    updated.CopyFrom(record)
    with SegmentReader(path) as segment:
        for piece in pieces(record.writer, replay(segment, updated)):
            data, rows = _parquet(piece)
            name = f"{record.writer.id}-{record.flushed + 1:08}-{updated.flushed:08}.parquet"
            part = updated.parts.add(
                table=piece.table,
                path="/".join((piece.table, path_name(record.writer.run), *_schema_folder(piece.schema), name)),
                rows=rows,
                size_bytes=len(data),
                crc32=zlib.crc32(data),
            )
            store.disk.put(store.part_file(record.writer, part), data)
    if updated != record:
        store.write_record(updated)
    if segment.torn_at is not None:
        _log.warning("%s ends in an unfinished write at offset %d, which is cut off", path, segment.torn_at)
    if segment.damage:
        kept = path.with_name(path.name + ".damaged")
        store.disk.rename(path, kept)
        _log.error("%s; the rest is stored, and the file is kept as %s", "; ".join(map(str, segment.damage)), kept.name)
    else:
        store.disk.remove(path)
    return updated


def _schema_folder(schema: pa.Schema) -> list[str]:
    layouts = [schema.field(name).metadata[LAYOUT_KEY] for name in VALUE_COLUMNS if name in schema.names]
    return [hashlib.sha256(b"\n".join(layouts)).hexdigest()[:12]] if layouts else []


def _parquet(piece: Piece) -> tuple[memoryview, int]:
    """A whole Parquet file, and its number of rows."""
    sink, writer, rows = pa.BufferOutputStream(), None, 0
    for group in piece.row_groups:
        writer = writer or _writer(sink, group.schema)
        writer.write_table(group)
        rows += group.num_rows
    assert writer is not None
    # The row groups hold repeated text as dictionaries. Readers should see plain text, so store the plain schema.
    writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(piece.schema.serialize())})
    writer.close()
    return memoryview(sink.getvalue()), rows


def _writer(sink: pa.BufferOutputStream, schema: pa.Schema) -> pq.ParquetWriter:
    encodings = {name: "DELTA_BINARY_PACKED" for name in _COUNTING if name in schema.names}
    dictionaries = [name for name in _REPEATING if name in schema.names]
    for field in (schema.field(name) for name in ("obs", "action") if name in schema.names):
        if pa.types.is_integer(field.type):
            encodings[field.name] = "DELTA_BINARY_PACKED"
        elif pa.types.is_list(field.type) and field.type.value_type in (pa.float32(), pa.float64()):
            encodings[f"{field.name}.list.element"] = "BYTE_STREAM_SPLIT"
    return pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=dictionaries,
        column_encoding=encodings,
        write_statistics=[name for name in _SEARCHED if name in schema.names],
        write_page_checksum=True,
        write_batch_size=16384,
        store_schema=False,
    )

"""Turns one journal segment into Parquet parts."""

import hashlib
import logging
import zlib
from pathlib import Path

import pyarrow as pa

from rollbook._formats.arrow import LAYOUT_KEY
from rollbook._formats.episode_range import episode_range
from rollbook._formats.frames import SegmentReader
from rollbook._formats.replay import replay
from rollbook._formats.schemas import VALUE_COLUMNS
from rollbook._formats.store import Store, path_name
from rollbook._formats.tables import pieces
from rollbook.v1 import runs_pb2
from rollbook_service.parquet import encode

_log = logging.getLogger("rollbook.service")


def flush_segment(
    store: Store, record: runs_pb2.WriterRecord, path: Path, due_at_micros: int = 0
) -> runs_pb2.WriterRecord:
    """Write the segment's parts, then the record that lists them, then remove the segment. Returns that record.

    After a failure or a crash at any point, calling it again writes the same parts under the same names.
    """
    updated = runs_pb2.WriterRecord()
    updated.CopyFrom(record)
    updated.due_at_micros = due_at_micros
    with SegmentReader(path) as segment:
        for piece in pieces(record.writer, replay(segment, updated)):
            data, rows = encode(piece)
            name = f"{record.writer.id}-{record.flushed + 1:08}-{updated.flushed:08}.parquet"
            part = updated.parts.add(
                table=piece.table,
                path="/".join((piece.table, path_name(record.writer.run), *_schema_folder(piece.schema), name)),
                rows=rows,
                size_bytes=len(data),
                crc32=zlib.crc32(data),
                **episode_range(pa.BufferReader(data)),
            )
            store.files.put(store.part_key(record.writer, part), data)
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

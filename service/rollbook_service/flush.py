"""Turns one journal segment into Parquet parts."""

import hashlib
import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from rollbook._formats.arrow import LAYOUT_KEY
from rollbook._formats.episode_range import episode_range
from rollbook._formats.frames import FrameKind, SegmentReader
from rollbook._formats.replay import replay
from rollbook._formats.schemas import VALUE_COLUMNS
from rollbook._formats.store import Store, path_name
from rollbook._formats.tables import pieces
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.parquet import encode

_log = logging.getLogger("rollbook.service")


@dataclass
class Encoded:
    """The parts that some batches make. A part's `path` is only its folder, so far."""

    after: int  # the number of the batch before them
    parts: list[tuple[runs_pb2.Part, memoryview]]


def encode_segment(writer: runs_pb2.Writer, path: Path) -> Encoded | None:
    """The part of a flush that takes time, done ahead of it. None if the segment is in any way unusual."""
    with SegmentReader(path) as segment:
        batches = list(replay(segment, runs_pb2.WriterRecord()))
        numbers = [frame.number for frame in segment.frames() if frame.kind != FrameKind.HELLO]
    is_whole = batches and [batch.number for batch in batches] == numbers == list(range(numbers[0], numbers[-1] + 1))
    if not is_whole or segment.damage or not batches[-1].HasField("status"):
        return None
    return Encoded(numbers[0] - 1, list(_parts(writer, batches)))


def flush_segment(
    store: Store, record: runs_pb2.WriterRecord, path: Path, due_at_micros: int = 0, ahead: Encoded | None = None
) -> runs_pb2.WriterRecord:
    """Write the segment's parts, then the record that lists them, then remove the segment. Returns that record.

    After a failure or a crash at any point, calling it again writes the same parts under the same names.
    """
    updated = runs_pb2.WriterRecord()
    updated.CopyFrom(record)
    updated.due_at_micros = due_at_micros
    encoded = ahead.parts if ahead and ahead.after == record.flushed else None
    with SegmentReader(path) as segment:
        batches = list(replay(segment, updated, rows=encoded is None))
    for part, data in _parts(record.writer, batches) if encoded is None else encoded:
        part.path += f"/{record.writer.id}-{record.flushed + 1:08}-{updated.flushed:08}.parquet"
        store.files.put(store.part_key(record.writer, part), data)
        updated.parts.append(part)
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


def _parts(writer: runs_pb2.Writer, batches: list[service_pb2.Batch]) -> Iterator[tuple[runs_pb2.Part, memoryview]]:
    for piece in pieces(writer, batches):
        data, rows = encode(piece)
        folder = "/".join((piece.table, path_name(writer.run), *_schema_folder(piece.schema)))
        part = runs_pb2.Part(table=piece.table, path=folder, rows=rows, size_bytes=len(data), crc32=zlib.crc32(data))
        for name, episode in episode_range(pa.BufferReader(data)).items():
            setattr(part, name, episode)
        yield part, data


def _schema_folder(schema: pa.Schema) -> list[str]:
    layouts = [schema.field(name).metadata[LAYOUT_KEY] for name in VALUE_COLUMNS if name in schema.names]
    return [hashlib.sha256(b"\n".join(layouts)).hexdigest()[:12]] if layouts else []

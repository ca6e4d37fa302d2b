"""Turns one journal segment into Parquet parts."""

import hashlib
import logging
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from rollbook._base.errors import Damaged
from rollbook._log.crc import crc32
from rollbook._log.frames import FrameKind, SegmentReader
from rollbook._log.replay import MISSING, add_loss, replay
from rollbook._protocol.tables import SPECS, STORED_TABLES, VALUE_COLUMNS
from rollbook._store.arrow import LAYOUT_KEY, is_stored_otherwise
from rollbook._store.pages import flushed_bytes
from rollbook._store.part_ranges import footer_ranges, list_ranges
from rollbook._store.part_rows import PartRows, rows_by_part
from rollbook._store.store import Store, expects_write, path_name
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.ingest.declared_streams import MOST_IN_A_RECORD
from rollbook_service.ingest.futures import fulfil
from rollbook_service.ingest.parquet import encode

_log = logging.getLogger("rollbook.service")

_LONG_ROWS = 10_000
_MOST_LISTED_QTABLES = 256  # for a part. More are small ones, which a reader finds as soon in the part itself


class _Part(NamedTuple):
    place: int  # in the record, whose order readers follow
    entry: runs_pb2.Part  # its `path` is only its folder, until it is stored
    data: memoryview


@dataclass
class Encoded:
    """The parts that some batches make."""

    after: int  # the number of the batch before them
    parts: list[_Part]
    streams: list[str]  # that they declare


def encode_segment(writer: runs_pb2.Writer, path: Path) -> Encoded | None:
    """The part of a flush that takes time, done ahead of it. None if the segment is in any way unusual."""
    seen: list[tuple[int, bool]] = []

    def noted(batch: service_pb2.Batch) -> service_pb2.Batch:
        seen.append((batch.number, batch.HasField("status")))
        return batch

    replayed = runs_pb2.WriterRecord()
    with SegmentReader(path) as segment:
        waiting = list(rows_by_part(writer, map(noted, replay(segment, replayed))))
        numbers = [frame.number for frame in segment.frames() if frame.kind != FrameKind.HELLO]
    is_whole = seen and [number for number, _ in seen] == numbers == list(range(numbers[0], numbers[-1] + 1))
    if not is_whole or segment.damage or replayed.has_placeholder or replayed.config_updates or not seen[-1][1]:
        return None
    return Encoded(numbers[0] - 1, list(_parts(writer, waiting)), list(replayed.streams))


def flush_segment(
    store: Store, record: runs_pb2.WriterRecord, path: Path, due_at_micros: int = 0, ahead: Encoded | None = None
) -> runs_pb2.WriterRecord:
    """Write the segment's parts, then the record that lists them, then remove the segment. Returns that record.

    After a failure or a crash at any point, calling it again writes the same parts under the same names.
    """
    updated = runs_pb2.WriterRecord()
    updated.CopyFrom(record)
    updated.due_at_micros = due_at_micros
    encoded = None
    if ahead and ahead.after == record.flushed:
        encoded = ahead.parts
        updated.streams.extend(ahead.streams)
    with SegmentReader(path) as segment:
        batches = replay(segment, updated, rows=encoded is None)
        waiting = list(rows_by_part(record.writer, batches, STORED_TABLES if encoded is None else ()))
    stored: dict[int, runs_pb2.Part] = {}
    with closing(_parts(record.writer, waiting)) as fresh:
        for place, entry, data in fresh if encoded is None else encoded:
            entry.path += f"/{record.writer.id}-{record.flushed + 1:08}-{updated.flushed:08}.parquet"
            store.files.put(store.part_key(record.writer, entry), data)
            stored[place] = entry
    updated.parts.extend(stored[place] for place in sorted(stored))
    del updated.streams[MOST_IN_A_RECORD:]
    if updated != record:
        store.write_record(updated, is_expected=expects_write(record))
    if segment.torn_at is not None:
        _log.warning("%s ends in an unfinished write at offset %d, which is cut off", path, segment.torn_at)
    if segment.damage:
        kept = path.with_name(path.name + ".damaged")
        store.disk.rename(path, kept)
        _log.error("%s; the rest is stored, and the file is kept as %s", "; ".join(map(str, segment.damage)), kept.name)
    else:
        store.disk.remove(path)
    return updated


def restore_record(store: Store, record: runs_pb2.WriterRecord) -> runs_pb2.WriterRecord:
    """After something has removed files of the store: write `record` without the parts that are gone, and return it."""
    restored = runs_pb2.WriterRecord()
    restored.CopyFrom(store.with_pages(record, may_be_gone=True))
    # A page that the stored record counts must never change, since the write of `restored` may fail. That record is
    # ahead of `record` if a write took effect and yet reported a failure.
    count = record.pages.count
    with suppress(Damaged):
        count = max(count, (store.read_record(store.record_key(record.writer)) or record).pages.count)
    if count:
        restored.pages.count = restored.pages.replaced_through = count
    detail = f"something removed their parts from {store.url}"
    found = store.run_files(record.writer, {part.table for part in restored.parts})
    kept = [part for part in restored.parts if store.part_key(record.writer, part) in found]
    if has_lost := sum(part.size_bytes for part in kept) < flushed_bytes(record):
        del restored.parts[:], restored.losses[:]
        restored.parts.extend(kept)
        if not any(part.table == "streams" for part in kept):
            del restored.streams[:]
        add_loss(restored, 1, record.flushed, MISSING, detail)
    store.create()
    store.write_record(restored)
    if has_lost:
        _log.error("batches 1 to %d of run %r are lost: %s", record.flushed, record.writer.run, detail)
    return restored


def _parts(writer: runs_pb2.Writer, waiting: list[PartRows]) -> Generator[_Part, None, None]:
    """A long table of steps takes time and little of the GIL, so the other tables are encoded and stored beside it."""
    if len(waiting) < 2 or waiting[0].size < _LONG_ROWS:
        yield from (_part(writer, place, piece) for place, piece in enumerate(waiting))
        return
    long, *others = waiting
    # Building the first row group does take the GIL, and all else waits for that. Unlike a list, the
    # iterator lets go of it once it is written.
    long.row_groups = chain(iter([next(long.row_groups)]), long.row_groups)
    encoded: Future[_Part] = Future()
    if not _started(partial(fulfil, encoded, partial(_part, writer, 0, long))):
        encoded.set_result(_part(writer, 0, long))
    try:
        yield from (_part(writer, place, piece) for place, piece in enumerate(others, start=1))
    finally:
        wait([encoded])  # also after a failure, since a fork waits only for the flush
    yield encoded.result()


def _started(work: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=work, name="rollbook-encode", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts none during exit, which is when runs finish
        return False
    return True


def _part(writer: runs_pb2.Writer, place: int, piece: PartRows) -> _Part:
    data, rows = encode(piece)
    folder = "/".join((piece.table, path_name(writer.run), *_schema_folder(piece)))
    part = runs_pb2.Part(table=piece.table, path=folder, rows=rows, size_bytes=len(data), crc32=crc32(data))
    list_ranges(part, footer_ranges(pa.BufferReader(data)))
    if len(piece.qtables) <= _MOST_LISTED_QTABLES:
        part.qtables.extend(piece.qtables)
    return _Part(place, part, data)


def _schema_folder(piece: PartRows) -> list[str]:
    """The files of one folder agree in their schema, so the name also covers what older parts lack or keep as lists."""
    schema, added = piece.schema, sorted(name.encode() for name in SPECS[piece.table].added)
    fields = [schema.field(name) for name in VALUE_COLUMNS if name in schema.names]
    layouts = [field.metadata[LAYOUT_KEY] + (b"binary" if is_stored_otherwise(field) else b"") for field in fields]
    return [hashlib.sha256(b"\n".join([*layouts, *added])).hexdigest()[:12]] if layouts else []

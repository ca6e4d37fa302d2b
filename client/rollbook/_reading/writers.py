"""What one writer has stored at one moment: its parts, and the journal segments that are not yet parts."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from rollbook._errors import warn
from rollbook._formats.frames import SegmentReader
from rollbook._formats.replay import replay
from rollbook._formats.store import Store
from rollbook._formats.tables import Piece, pieces
from rollbook._formats.times import SILENCE_SECONDS
from rollbook._reading.filters import Condition, matching, with_tested
from rollbook._reading.parts import PartFiles, part_schema, read_part
from rollbook._reading.unflushed import Unflushed
from rollbook.v1 import runs_pb2

_STATES = {
    runs_pb2.END_FINISHED: runs_pb2.RUN_STATE_FINISHED,
    runs_pb2.END_FAILED: runs_pb2.RUN_STATE_FAILED,
    runs_pb2.END_EXITED: runs_pb2.RUN_STATE_EXITED,
}


@dataclass
class Unit:
    """Rows of one table and schema."""

    schema: Callable[[], pa.Schema]
    # Gives these columns, of the rows that pass the conditions.
    read: Callable[[Sequence[str], Sequence[Condition]], Iterator[pa.Table]]
    part: runs_pb2.Part | None = None  # unless the rows are in a journal. A part's unit can be pickled.


class StoredWriter:
    def __init__(
        self, store: Store, unflushed: Unflushed, key: str, record: runs_pb2.WriterRecord, stack: contextlib.ExitStack
    ) -> None:
        """`record` is what `key` held a moment ago. The segments stay open until `stack` closes."""
        self._store = store
        self.key = key
        # Segments first, and the record after: a flush lists its parts before it removes their segment, so whatever
        # is gone by now is in the record. An open segment stays readable, and the record says what to skip in it.
        found = [] if record.status.end else unflushed.open(record, stack)
        if not record.status.end and found is not None:
            record = store.read_record(key) or record
        self.is_whole = found is not None  # or else its journal is out of reach, and may have more
        self._segments = found or []
        self._flushed = record
        self.record = self._copy()  # as it will be once the segments are flushed, but for their parts
        for reader in self._segments:
            deque(replay(reader, self.record, rows=False), maxlen=0)

    @property
    def open_files(self) -> int:
        return len(self._segments)

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.record.parts) + sum(
            segment.original_size for segment in self._segments
        )

    def units(self, table: str, files: PartFiles | None = None) -> Iterator[Unit]:
        schemas: dict[str, pa.Schema] = {}
        for part in self._flushed.parts:
            if part.table == table:
                place = files or self._store.files, self._store.part_key(self._flushed.writer, part), part
                yield Unit(partial(part_schema, *place, schemas), partial(read_part, *place), part)
        record = self._copy()
        for segment in self._segments:
            start = runs_pb2.WriterRecord(writer=record.writer, flushed=record.flushed)
            for number, piece in enumerate(pieces(record.writer, replay(segment, record), [table])):
                yield Unit(partial(_same, piece.schema), partial(_read_live, segment, start, table, number))
            for damage in dict.fromkeys(segment.damage):
                warn(f"{damage}, so the rows there are missing")

    def _copy(self) -> runs_pb2.WriterRecord:
        record = runs_pb2.WriterRecord()
        record.CopyFrom(self._flushed)
        return record


def summarise(writers: Sequence[StoredWriter], now_micros: int) -> runs_pb2.Run:
    """The run that `writers`, in order of start, make up."""
    records = [writer.record for writer in writers]
    first = records[0].writer
    dropped: Counter[str] = Counter()
    for record in records:
        dropped.update(record.status.dropped)
        for loss in record.losses:
            dropped[loss.reason] += loss.last - loss.first + 1
    run = runs_pb2.Run(
        project=first.project,
        id=first.run,
        name=next((record.writer.name for record in records if record.writer.name), first.run),
        group=next((record.writer.group for record in records if record.writer.group), None),
        user=first.user,
        config=first.config or "{}",
        state=runs_pb2.RUN_STATE_RUNNING,
        started_at_micros=first.started_at_micros or records[0].heard_at_micros,
        heard_at_micros=max(record.heard_at_micros for record in records),
        dropped=dropped,
        steps=sum(_rows(record, "steps") for record in records),
        episodes=sum(_rows(record, "episodes") for record in records),
        size_bytes=sum(writer.size_bytes for writer in writers),
        writers=[record.writer for record in records],
    )
    # Silence is measured on the store's clock, and order on the writers' own, which a late sync does not change.
    if not any(_is_live(writer, now_micros) for writer in writers):
        decides = max(records, key=lambda record: (not record.writer.parent, _last_time(record)))
        run.state = _STATES.get(decides.status.end, runs_pb2.RUN_STATE_LOST)
        run.ended_at_micros = max(map(_last_time, records))
    return run


def _is_live(writer: StoredWriter, now_micros: int) -> bool:
    record = writer.record
    # Without its journal, the next news of a live writer is its next flush.
    expected_at = max(record.heard_at_micros, 0 if writer.is_whole else record.due_at_micros)
    return not record.status.end and now_micros - expected_at <= SILENCE_SECONDS * 1e6


def _last_time(record: runs_pb2.WriterRecord) -> int:
    return record.status.time_micros or record.heard_at_micros


def _rows(record: runs_pb2.WriterRecord, table: str) -> int:
    """The writer's own count covers what is still in the journal."""
    sent: int = 0 if table in record.deleted_tables else getattr(record.status, table)
    return max(sent, sum(part.rows for part in record.parts if part.table == table))


def _same(schema: pa.Schema) -> pa.Schema:
    return schema


def _read_live(
    segment: SegmentReader,
    start: runs_pb2.WriterRecord,
    table: str,
    number: int,
    columns: Sequence[str],
    conditions: Sequence[Condition],
) -> Iterator[pa.Table]:
    record = runs_pb2.WriterRecord(flushed=start.flushed)
    piece: Piece = list(pieces(start.writer, replay(segment, record), [table]))[number]
    schema = pa.schema(piece.schema.field(name) for name in with_tested(columns, conditions))
    for group in piece.row_groups:
        arrays = [group[field.name] for field in schema]
        plain = [array.cast(pa.string()) if pa.types.is_dictionary(array.type) else array for array in arrays]
        yield matching(pa.Table.from_arrays(plain, schema=schema), conditions, columns)

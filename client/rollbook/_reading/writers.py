"""What one writer has stored at one moment: its parts, and the journal segments that are not yet parts."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import pyarrow as pa

from rollbook._log.frames import SegmentReader
from rollbook._log.replay import replay
from rollbook._reading.filters import RowTest, matching, with_tested
from rollbook._reading.parts import PartFiles, may_match, part_schema, read_part
from rollbook._reading.unflushed import Unflushed
from rollbook._store.arrow import as_read
from rollbook._store.pages import flushed_bytes
from rollbook._store.part_rows import PartRows, rows_by_part
from rollbook._store.store import Store
from rollbook.v1 import runs_pb2


@dataclass
class StoredRows:
    """A unit of reading: the rows of one table and schema, in a part or in a segment of a journal."""

    schema: Callable[[], pa.Schema]
    # Gives these columns, of the rows that pass the conditions.
    read: Callable[[Sequence[str], Sequence[RowTest]], Iterator[pa.Table]]
    part: runs_pb2.Part | None = None  # unless the rows are in a journal. A part's unit can be pickled.
    qtables: Sequence[runs_pb2.QTableShare] = ()  # empty if only its rows can tell


class StoredWriter:
    def __init__(
        self, store: Store, unflushed: Unflushed, key: str, record: runs_pb2.WriterRecord, stack: contextlib.ExitStack
    ) -> None:
        """`record` is what `key` held a moment ago. The segments stay open until `stack` closes."""
        self._store = store
        self.tell = unflushed.tell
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
        return flushed_bytes(self.record) + sum(segment.original_size for segment in self._segments)

    @cached_property
    def parts(self) -> Sequence[runs_pb2.Part]:
        return self._store.with_pages(self._flushed).parts

    def units(
        self, table: str, files: PartFiles | None = None, meeting: Sequence[RowTest] = ()
    ) -> Iterator[StoredRows]:
        """Without the parts of which the record tells that no row is `meeting` those conditions."""
        schemas: dict[str, pa.Schema] = {}
        for part in self.parts:
            if part.table == table and (not meeting or may_match(part, meeting)):
                place = files or self._store.files, self._store.part_key(self._flushed.writer, part), part
                yield StoredRows(
                    partial(part_schema, *place, schemas), partial(read_part, *place), part, part.qtables[:]
                )
        record = self._copy()
        for segment in self._segments:
            start = runs_pb2.WriterRecord(writer=record.writer, flushed=record.flushed)
            for number, piece in enumerate(rows_by_part(record.writer, replay(segment, record), [table])):
                read = partial(_read_live, segment, start, table, number)
                yield StoredRows(partial(_same, piece.schema), read, qtables=piece.qtables)
            for damage in dict.fromkeys(segment.damage):
                self.tell(f"{damage}, so the rows there are missing")

    def _copy(self) -> runs_pb2.WriterRecord:
        record = runs_pb2.WriterRecord()
        record.CopyFrom(self._flushed)
        return record


def _same(schema: pa.Schema) -> pa.Schema:
    return schema


def _read_live(
    segment: SegmentReader,
    start: runs_pb2.WriterRecord,
    table: str,
    number: int,
    columns: Sequence[str],
    conditions: Sequence[RowTest],
) -> Iterator[pa.Table]:
    record = runs_pb2.WriterRecord(flushed=start.flushed)
    piece: PartRows = list(rows_by_part(start.writer, replay(segment, record), [table]))[number]
    schema = pa.schema(piece.schema.field(name) for name in with_tested(columns, conditions))
    for group in piece.row_groups:
        arrays = [group[field.name] for field in schema]
        plain = [array.cast(pa.string()) if pa.types.is_dictionary(array.type) else array for array in arrays]
        yield as_read(matching(pa.Table.from_arrays(plain, schema=schema), conditions, columns))

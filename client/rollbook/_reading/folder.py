"""Reads the runs in a folder or a bucket, journals included. It changes nothing. A server reads with this too."""

import contextlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from rollbook._base.errors import RollbookError
from rollbook._base.times import now_micros
from rollbook._columns.layout import NULL, Join, Layout, join_all
from rollbook._protocol.tables import INFO_COLUMNS, VALUE_COLUMNS
from rollbook._reading.filters import Condition, check_columns, matching, to_condition, with_tested
from rollbook._reading.lifetimes import Lifetime, lifetimes_of, resumers
from rollbook._reading.overlay import Overlay
from rollbook._reading.parts import PartFiles
from rollbook._reading.placing import Placements
from rollbook._reading.qtable_versions import first_rows, only_lists
from rollbook._reading.read_ahead import ReadAhead
from rollbook._reading.summaries import Summary, read_summary, unreadable
from rollbook._reading.unflushed import Unflushed
from rollbook._reading.unify import OWNER_COLUMNS, common_layout, conform, recorded_layout
from rollbook._reading.writers import StoredRows, StoredWriter
from rollbook._store.files import StoreUnavailable
from rollbook._store.schemas import table_schema
from rollbook._store.store import RunFolder, Store, name_for
from rollbook.v1 import runs_pb2, service_pb2

_MOST_OPEN_FILES = 32  # for one scan
ScanShare = Callable[[], Iterator[pa.Table]]
_Keyed = tuple[str, runs_pb2.WriterRecord]


@dataclass
class SelectedRows:
    """The rows of a unit that a scan wants."""

    unit: StoredRows
    overlay: Overlay
    conditions: Sequence[Condition]

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        stored = [*self.overlay.tests, *(test for test in self.conditions if test.column not in self.overlay.changes)]
        overlaid = [test for test in self.conditions if test.column in self.overlay.changes]
        for rows in self.unit.read(with_tested((*columns, *self.overlay.needs), overlaid), stored):
            if rows.num_rows and (rows := matching(self.overlay.apply(rows), overlaid, columns)).num_rows:
                yield rows


class _RunWriters:
    """The writers of one run, for one scan. Unless a writer's segments were left open, each pass looks at it anew."""

    def __init__(self, store: Store, unflushed: Unflushed, found: Sequence[tuple[StoredWriter, bool]]) -> None:
        self._store = store
        self._unflushed = unflushed
        self._found = {writer.record.writer.id: (writer, is_open) for writer, is_open in found}
        self.lifetimes = lifetimes_of([writer.record for writer, _ in found])
        self.placements = Placements(self.lifetimes, self._read_stored)

    def is_open(self, lifetime: Lifetime) -> bool:
        return self._found[lifetime.writer.id][1]

    def first_look(self, lifetime: Lifetime) -> StoredWriter:
        """The writer as the scan first found it. Its segments may have been closed."""
        return self._found[lifetime.writer.id][0]

    def look_at(self, lifetime: Lifetime) -> Iterator[StoredWriter]:
        """Gives the writer, unless it has been deleted, with its segments open until the iterator goes on."""
        writer, is_open = self._found[lifetime.writer.id]
        if is_open:
            yield writer
        elif (record := self._store.read_record(writer.key)) is not None:
            with contextlib.ExitStack() as stack:
                writer = StoredWriter(self._store, self._unflushed, writer.key, record, stack)
                if not writer.is_whole:
                    self._unflushed.missed(writer.record)
                yield writer

    def logged_at(self, table: str, step: int, inits: set[str]) -> set[str]:
        """The names of the metrics, or of the files, that those writers, or their copies, have at `step`."""
        names: set[str] = set()
        at_step = [Condition("step", any_of=pa.array([step], pa.int64()), start=None, stop=None)]
        for lifetime in self.lifetimes:
            if inits & {lifetime.writer.id, lifetime.writer.parent}:
                for selection in _WriterScan(self, lifetime, table, ["name"], at_step, None).selections():
                    names.update(name for rows in selection.read(["name"]) for name in rows["name"].to_pylist())
        return names

    def _read_stored(self, lifetimes: Sequence[Lifetime], table: str, columns: list[str]) -> Iterable[list[pa.Table]]:
        def read(lifetime: Lifetime) -> list[pa.Table]:
            units = (unit for writer in self.look_at(lifetime) for unit in writer.units(table))
            return [rows for unit in units for rows in unit.read(columns, ())]

        return self._store.files.map(read, lifetimes)


@dataclass
class _WriterScan:
    """One writer's share of a scan."""

    run: _RunWriters
    lifetime: Lifetime
    table: str
    columns: Sequence[str]
    conditions: Sequence[Condition]
    hidden_beyond: int | None
    logged_again: Collection[str] = ()
    files: PartFiles | None = None
    needs_schemas: bool = True  # also of the parts that the conditions rule out
    _kept: list[SelectedRows] | None = None

    def selections(self) -> Iterator[SelectedRows]:
        for writer in self.run.look_at(self.lifetime):
            selections = self._select(writer) if self._kept is None else self._kept
            self._kept = selections if self.run.is_open(self.lifetime) else None
            yield from selections

    def _select(self, writer: StoredWriter) -> list[SelectedRows]:
        own = [_with_stream_names(test, writer) if test.column == "stream" else test for test in self.conditions]
        columns = [*self.columns, *(test.column for test in own)]
        overlay = Overlay(
            writer, self.lifetime, self.run.placements, self.table, self.hidden_beyond, columns, self.logged_again
        )
        if self.table == "qtables" and only_lists(self.columns, own):
            return [SelectedRows(first_rows(writer.record.writer.id, overlay.qtable_shares), overlay, own)]
        units = writer.units(self.table, self.files, () if self.needs_schemas else own)
        return [SelectedRows(unit, overlay, own) for unit in units]


class FolderSource:
    def __init__(self, store: Store, now: Callable[[], int] = now_micros, unflushed: Unflushed | None = None) -> None:
        self._store = store
        self._now = now
        self._unflushed = unflushed or Unflushed(store)

    def summary(
        self, folder: RunFolder, keys: Collection[str] | None = None, *, has_tombstone: bool = True
    ) -> Summary | None:
        """One run, from its records and edits. Whoever has just listed the store may pass their `keys`."""
        try:
            keys = self._store.keys_of_runs(*map(name_for, folder)) if keys is None else keys
        except StoreUnavailable:
            raise
        except OSError as error:
            return unreadable(folder, error)
        return read_summary(self._store, self._unflushed, folder, keys, self._now(), has_tombstone)

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        return pieces_of(self.scan_in_shares(request))

    def scan_in_shares(self, request: service_pb2.ScanRequest) -> Generator[ScanShare, None, None]:
        """As `scan`, a part or a segment at a time. Each can be read again and again, until the next is asked for."""
        with self.select(request) as (schema, selections):

            def read(selection: SelectedRows) -> Iterator[pa.Table]:
                for rows in selection.read(schema.names):
                    yield rows if request.as_recorded else conform(rows, schema)

            yield lambda: iter([schema.empty_table()])
            yield from (partial(read, selection) for selection in selections)

    @contextlib.contextmanager
    def select(self, request: service_pb2.ScanRequest) -> Iterator[tuple[pa.Schema, Iterator[SelectedRows]]]:
        """A scan's schema, and what it is to read. A journal's rows can be read only until the next is asked for."""
        everything = check_columns(request.table, request.columns)
        columns = list(dict.fromkeys(request.columns)) or everything.names
        conditions = [to_condition(request.table, message) for message in request.filters]
        with contextlib.ExitStack() as stack:
            scans, spare_files = [], _MOST_OPEN_FILES
            files = stack.enter_context(contextlib.closing(ReadAhead(self._store, request.table, conditions)))
            for records in self._store.files.map(lambda run: list(self._records(run.project, run.id)), request.runs):
                found = self._writers(records, stack, spare_files)
                for writer, is_open in found:
                    if not writer.is_whole:
                        self._unflushed.missed(writer.record)
                    spare_files -= writer.open_files * is_open
                run = _RunWriters(self._store, self._unflushed, found)
                resumed = [
                    lifetime
                    for lifetime in run.lifetimes
                    if lifetime.resume_step is not None and not request.superseded
                ]
                by_writer = [test for test in conditions if test.column == "writer"]
                for lifetime in run.lifetimes:
                    if not all(test.meets(lifetime.writer.id, lifetime.writer.id) for test in by_writer):
                        continue
                    later = resumers(lifetime, resumed)
                    beyond = min(later.values(), default=None)
                    scan = _WriterScan(run, lifetime, request.table, columns, conditions, beyond, files=files)
                    scan.needs_schemas = not request.as_recorded
                    if request.table in ("metrics", "files") and beyond is not None:
                        scan.logged_again = run.logged_at(
                            request.table, beyond, {id for id, step in later.items() if step == beyond}
                        )
                    files.expect(run.first_look(lifetime))
                    scans.append(scan)

            def selections() -> Generator[SelectedRows, None, None]:
                return (selection for scan in scans for selection in scan.selections())

            unified = [] if request.as_recorded else [name for name in VALUE_COLUMNS if name in columns]
            recorded = _recorded_layouts(selections(), unified)
            layouts = {name: _layout(selections, name, recorded[name], bool(conditions)) for name in unified}
            schema = table_schema(request.table, layouts)

            def checked(selection: SelectedRows) -> SelectedRows:
                for name, target in layouts.items():
                    layout = recorded_layout(selection.unit.schema(), name)
                    if layout not in recorded[name] and join_all([target, layout], Join.WIDEN) != [target]:
                        raise RollbookError(f"a live run recorded a new type of {name} during the read; read again")
                return selection

            with contextlib.closing(selections()) as chosen:
                yield pa.schema(schema.field(name) for name in columns), map(checked, chosen)

    def _records(self, project: str, run: str) -> Iterator[_Keyed]:
        keys = self._store.record_keys(project, run)
        records = zip(keys, self._store.files.map(self._store.read_record, keys), strict=True)
        return ((key, record) for key, record in records if record is not None)

    def _writers(
        self, records: Iterable[_Keyed], stack: contextlib.ExitStack, spare_files: int
    ) -> list[tuple[StoredWriter, bool]]:
        """Each with whether its segments, at most `spare_files` in all, stay open on `stack`."""
        found = []
        for key, record in records:
            with contextlib.ExitStack() as own:
                writer = StoredWriter(self._store, self._unflushed, key, record, own)
                if is_open := writer.open_files <= spare_files:
                    spare_files -= writer.open_files
                    stack.push(own.pop_all())
            found.append((writer, is_open))
        return found


def pieces_of(shares: Generator[ScanShare, None, None]) -> Iterator[pa.Table]:
    with contextlib.closing(shares):
        for read in shares:
            yield from read()


def _with_stream_names(condition: Condition, writer: StoredWriter) -> Condition:
    if condition.any_of is None:
        return condition
    named = replace(condition, column="name")
    described = (rows for unit in writer.units("streams") for rows in unit.read(["stream", "name"], ()))
    ids = [chunk for rows in described for chunk in matching(rows, [named])["stream"].chunks]
    return replace(condition, any_of=pa.concat_arrays([condition.any_of, *ids]))


def _recorded_layouts(selections: Iterator[SelectedRows], columns: Sequence[str]) -> dict[str, dict[Layout, None]]:
    """Each column's distinct layouts, in order."""
    found: dict[str, dict[Layout, None]] = {column: {} for column in columns}
    for selection in selections if columns else ():
        for column in columns:
            found[column][recorded_layout(selection.unit.schema(), column)] = None
    return found


def _layout(
    selections: Callable[[], Iterator[SelectedRows]], column: str, layouts: Collection[Layout], is_filtered: bool
) -> Layout:
    joined = join_all(layouts, Join.WIDEN)
    narrowed = is_filtered and len(set(layouts) - {NULL}) > 1
    if column in INFO_COLUMNS or (len(joined) <= 1 and not narrowed):
        return joined[0] if joined else NULL
    # Only the rows that were asked for have a say, which takes a pass over them.
    by_owner: dict[tuple[str, ...], list[Layout]] = {}
    for selection in selections():
        layout = recorded_layout(selection.unit.schema(), column)
        for rows in selection.read([*OWNER_COLUMNS, column]) if layout != NULL else ():
            owners = rows.select(OWNER_COLUMNS).filter(rows[column].is_valid())
            for owner in owners.group_by(OWNER_COLUMNS, use_threads=False).aggregate([]).to_pylist():
                by_owner.setdefault(tuple(owner[name] or "" for name in OWNER_COLUMNS), []).append(layout)
    return joined[0] if not by_owner and len(joined) == 1 else common_layout(column, by_owner)

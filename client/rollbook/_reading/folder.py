"""Reads a store's folder, journals included. It changes nothing. A server answers reads with this too."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from rollbook._formats.layout import NULL, Join, Layout, join_all
from rollbook._formats.schemas import VALUE_COLUMNS, table_schema
from rollbook._formats.store import Store
from rollbook._formats.times import now_micros
from rollbook._reading.filters import Condition, check_columns, matching, to_condition
from rollbook._reading.overlay import Overlay, cutoff
from rollbook._reading.unify import OWNER_COLUMNS, common_layout, conform, recorded_layout
from rollbook._reading.writers import StoredWriter, Unit, summarise
from rollbook.v1 import runs_pb2, service_pb2


@dataclass
class _Selection:
    """The rows of a unit that a scan wants."""

    unit: Unit
    overlay: Overlay
    conditions: Sequence[Condition]

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        needed = list(dict.fromkeys((*columns, *self.overlay.needs, *(test.column for test in self.conditions))))
        stored = [test for test in self.conditions if test.column not in self.overlay.changes]
        for rows in self.unit.read(needed, stored):
            if (rows := matching(self.overlay.apply(rows), self.conditions)).num_rows:
                yield rows.select(columns)


class FolderSource:
    def __init__(self, store: Store, now: Callable[[], int] = now_micros) -> None:
        self._store = store
        self._now = now

    def runs(self, project: str | None, run: str | None) -> list[runs_pb2.Run]:
        found = []
        for _, paths in groupby(self._store.record_files(project, run), key=lambda path: path.parent):
            with contextlib.ExitStack() as stack:
                if writers := self._writers(list(paths), stack):
                    found.append(summarise(writers, self._now()))
        return sorted(found, key=lambda run: (run.started_at_micros, run.project, run.id))

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        everything = check_columns(request.table, request.columns)
        columns = list(dict.fromkeys(request.columns)) or everything.names
        conditions = [to_condition(request.table, message) for message in request.filters]
        with contextlib.ExitStack() as stack:
            selections = []
            for key in request.runs:
                writers = self._writers(self._store.record_files(key.project, key.id), stack)
                for writer in writers:
                    own = [_with_stream_names(test, writer) if test.column == "stream" else test for test in conditions]
                    hidden_beyond = None if request.superseded else cutoff(writer, writers)
                    overlay = Overlay(
                        writer, request.table, hidden_beyond, columns + [test.column for test in own], own
                    )
                    selections += [_Selection(unit, overlay, own) for unit in writer.units(request.table)]
            unified = () if request.as_recorded else [name for name in VALUE_COLUMNS if name in columns]
            schema = table_schema(request.table, {name: _layout(selections, name) for name in unified})
            schema = pa.schema(schema.field(name) for name in columns)
            yield schema.empty_table()
            for selection in selections:
                for rows in selection.read(columns):
                    yield rows if request.as_recorded else conform(rows, schema)

    def _writers(self, paths: Sequence[Path], stack: contextlib.ExitStack) -> list[StoredWriter]:
        records = ((path, self._store.read_record(path)) for path in paths)
        writers = [StoredWriter(self._store, path, record, stack) for path, record in records if record is not None]
        return sorted(writers, key=lambda writer: (writer.record.writer.started_at_micros, writer.record.writer.id))


def _with_stream_names(condition: Condition, writer: StoredWriter) -> Condition:
    if condition.any_of is None:
        return condition
    named = replace(condition, column="name")
    described = (rows for unit in writer.units("streams") for rows in unit.read(["stream", "name"], ()))
    ids = [chunk for rows in described for chunk in matching(rows, [named])["stream"].chunks]
    return replace(condition, any_of=pa.concat_arrays([condition.any_of, *ids]))


def _layout(selections: Sequence[_Selection], column: str) -> Layout:
    layouts = [recorded_layout(selection.unit.schema(), column) for selection in selections]
    joined = join_all(layouts, Join.WIDEN)
    narrowed = any(selection.conditions for selection in selections) and len(set(layouts) - {NULL}) > 1
    if column == "info" or (len(joined) <= 1 and not narrowed):
        return joined[0] if joined else NULL
    # Only the rows that were asked for have a say, which takes a pass over them.
    by_owner: dict[tuple[str, ...], list[Layout]] = {}
    for selection, layout in zip(selections, layouts, strict=True):
        for rows in selection.read([*OWNER_COLUMNS, column]) if layout != NULL else ():
            owners = rows.select(OWNER_COLUMNS).filter(rows[column].is_valid())
            for owner in owners.group_by(OWNER_COLUMNS, use_threads=False).aggregate([]).to_pylist():
                by_owner.setdefault(tuple(owner[name] or "" for name in OWNER_COLUMNS), []).append(layout)
    return common_layout(column, by_owner)

"""SQL over a store, by DuckDB in the caller's process."""

import re
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import duckdb
import pyarrow as pa

from rollbook._base.errors import BadQuery, Damaged, RollbookError
from rollbook._book.sql_plan import Plan, TableNeeds, plan_of
from rollbook._book.sql_runs import matching_ids
from rollbook._columns import codec
from rollbook._protocol.tables import TABLES, VALUE_COLUMNS
from rollbook._reading.source import Source, find_runs
from rollbook._reading.stored_run import StoredRun, check_sound, state_name, warn_of_damaged
from rollbook._store.schemas import table_schema
from rollbook.v1 import runs_pb2, service_pb2

_TIME = pa.timestamp("us", "UTC")
_NO_COLUMN = re.compile("Referenced column .* not found|does not have a column named")
_NOT_REPEATABLE = re.compile(
    r"\b(attach|append)\b", re.IGNORECASE
)  # a second attempt would add its rows to a file again


def run_query(source: Source, project: str | None, query: str, superseded: bool, *, repeats: bool = False) -> pa.Table:
    """With `repeats`, the same rows in the same order give the same answer, even with ties or `random()`."""
    if not isinstance(query, str):
        raise TypeError(f"query must be SQL text, not {type(query).__name__}")
    if not query.strip():
        raise BadQuery("the query is empty; try: select * from runs")
    attempts = _Query(source, project, query, superseded, repeats)
    try:
        result = attempts.without_damaged(prunes=True)
    except _Unbound as unbound:
        # The runs that were pruned may be the only ones whose values have a key or a type that the query uses.
        if not attempts.has_pruned:
            raise BadQuery(str(unbound)) from None
        try:
            result = attempts.without_damaged(prunes=False)
        except RollbookError as error:
            raise BadQuery(str(error if isinstance(error, _Unbound) else unbound)) from None
    warn_of_damaged(list(attempts.left_out.values()))
    return result


class _Unbound(BadQuery):
    """The query does not fit the columns and types that DuckDB was given."""


class _Query:
    """The attempts at one query. Each has a database of its own, so a failed one leaves no rows behind."""

    def __init__(self, source: Source, project: str | None, query: str, superseded: bool, repeats: bool) -> None:
        self.has_pruned = False
        self.left_out: dict[tuple[str, str], StoredRun] = {}  # the damaged runs, by project and id
        self._source = source
        self._project = project
        self._query = query
        self._superseded = superseded
        self._repeats = repeats
        self._named: set[str] = set()  # the ids that the query names as `run`
        self._scanned: list[tuple[str, TableNeeds, list[StoredRun]]] = []  # by the latest attempt

    def without_damaged(self, prunes: bool) -> pa.Table:
        """Damage to a page or a part shows only when that is read. The query then begins again without its run."""
        while True:
            try:
                return self._attempt(prunes)
            except Damaged:
                if _NOT_REPEATABLE.search(self._query) or not any(self._leave_out(*one) for one in self._scanned):
                    raise

    def _attempt(self, prunes: bool) -> pa.Table:
        source, query, self._scanned = self._source, self._query, []
        failures = list[RollbookError]()
        settings: dict[str, Any] = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
        needed: dict[str, TableNeeds] = {}
        with duckdb.connect(config=settings) as connection:
            try:
                connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false").fetchall()
                if self._repeats:
                    connection.execute("set threads = 1; select setseed(0)").fetchall()
                plan = plan_of(connection, query)
                needed, runs = plan.tables, _listed(source, self._project, plan if prunes else Plan({}))
                self._named = {id for need in needed.values() for id in need.values.get("run", ())}
                _register(connection, "runs", _runs_table(runs), TableNeeds([], {}))
                for table, need in needed.items():
                    chosen = _chosen(runs, matching_ids(connection, need.uses), need) if prunes else runs
                    self.has_pruned |= plan.runs is not None or len(chosen) < len(runs)
                    self._scanned.append((table, need, own := self._sound(chosen)))
                    scan = _Scan(source, _request(table, need, own, self._superseded), failures)
                    _register(connection, table, scan, need)
                result = connection.sql(query)
                return pa.table({}) if result is None else result.to_arrow_table()
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                if failures:
                    raise failures[0] from None
                kind = _Unbound if isinstance(error, duckdb.BinderException) else BadQuery
                raise kind(_cause(error, needed)) from None

    def _sound(self, runs: list[runs_pb2.Run]) -> list[StoredRun]:
        """A damaged run is left out, unless the query names it."""
        sound = []
        for summary in runs:
            run, key = StoredRun(self._source, summary), (summary.project, summary.id)
            if run.id in self._named:
                sound.append(check_sound(run))
            elif summary.damage or key in self.left_out:
                self.left_out[key] = run
            else:
                sound.append(run)
        return sound

    def _leave_out(self, table: str, need: TableNeeds, runs: list[StoredRun]) -> bool:
        """Leave out those whose table is damaged. False if none is, or all are, or one that the query names."""
        damaged = self._damaged(table, need, runs)
        if len(damaged) in (0, len(runs)) or any(run.id in self._named for run in damaged):
            return False
        self.left_out |= {(run.project, run.id): run for run in damaged}
        return True

    def _damaged(self, table: str, need: TableNeeds, runs: list[StoredRun]) -> list[StoredRun]:
        """By halves, since a scan of many runs costs far less than a scan of each."""
        try:
            deque(self._source.scan(_request(table, need, runs, self._superseded)), maxlen=0)
        except Damaged:
            if not (half := len(runs) // 2):
                return runs
            return self._damaged(table, need, runs[:half]) + self._damaged(table, need, runs[half:])
        return []


def _cause(error: Exception, needed: Collection[str]) -> str:
    cause = str(error).partition("\n\nLINE")[0].partition("\nLINE")[0]
    if isinstance(error, duckdb.CatalogException) and "Table with name" in cause:
        cause = f"{cause.splitlines()[0]} The tables are runs, {', '.join(TABLES)}"
    if isinstance(error, duckdb.BinderException) and needed and _NO_COLUMN.search(cause):
        # DuckDB would suggest from the columns that it was given, which are only those that the query names.
        columns = (f"{table} has {', '.join(table_schema(table).names)}" for table in needed)
        cause = f"{cause.splitlines()[0]} {'; '.join(columns)}"
    return " ".join(cause.split())


def _listed(source: Source, project: str | None, plan: Plan) -> list[runs_pb2.Run]:
    """The runs that the query can see."""
    if plan.runs is None:
        return find_runs(source, project)
    # Rows name their run by its id alone, and so belong to that id's runs in all projects.
    names = plan.runs["name"]
    ids = {*plan.runs["run"], *(run.id for run in (find_runs(source, project, names=names) if names else ()))}
    return find_runs(source, project, ids=ids) if ids else []


def _chosen(runs: list[runs_pb2.Run], ids: set[str] | None, need: TableNeeds) -> list[runs_pb2.Run]:
    """The runs of those ids, or all. If the query names runs, only those."""
    named = need.values.get("run")
    return [run for run in runs if (ids is None or run.id in ids) and (named is None or run.id in named)]


def _register(connection: duckdb.DuckDBPyConnection, name: str, rows: Any, need: TableNeeds) -> None:
    """Make `rows`, which has Arrow's stream interface, a table."""
    # DuckDB 1 either cannot stream such an object twice, or has pyarrow filter it, which compares NaN differently and
    # leaves threads running at exit. A bare stream it reads by itself, but only once.
    if not duckdb.__version__.startswith("1."):
        connection.register(name, rows)
    elif need.scanned_once:
        connection.register(name, rows.__arrow_c_stream__())
    else:
        connection.register("_stream", rows.__arrow_c_stream__())
        connection.execute(f"create temp table {name} as from _stream")
        connection.unregister("_stream")


class _Scan:
    """A table that DuckDB may stream as often as it likes."""

    def __init__(self, source: Source, request: service_pb2.ScanRequest, failures: list[RollbookError]) -> None:
        self._source = source
        self._request = request
        self._failures = failures
        pieces = source.scan(request)
        stored = next(pieces).schema
        self._unread: Iterator[pa.Table] | None = pieces
        self._schema = pa.schema(field.with_type(_without_float16(field.type)) for field in stored)

    def __arrow_c_schema__(self) -> Any:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__(requested_schema)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        pieces, self._unread = self._unread or self._source.scan(self._request), None
        try:
            for piece in pieces:
                if [_without_float16(type) for type in piece.schema.types] != self._schema.types:
                    raise RollbookError("a live run recorded a new type of value during the query; run it again")
                yield from (piece if piece.schema == self._schema else piece.cast(self._schema)).to_batches()
        except RollbookError as error:  # DuckDB would pass it on as a traceback in a text
            self._failures.append(error)
            raise


def _request(table: str, need: TableNeeds, runs: list[StoredRun], superseded: bool) -> service_pb2.ScanRequest:
    return service_pb2.ScanRequest(
        runs=[service_pb2.RunKey(project=run.project, id=run.id) for run in runs],
        table=table,
        columns=need.columns,
        filters=[
            service_pb2.Filter(column=column, any_of=codec.dumps(values))
            for column, values in need.values.items()
            if column not in ("run", *VALUE_COLUMNS)
        ],
        superseded=superseded,
    )


def _runs_table(runs: list[runs_pb2.Run]) -> pa.Table:
    texts = {
        "project": [run.project for run in runs],
        "run": [run.id for run in runs],
        "name": [run.name for run in runs],
        "run_group": [run.group or None for run in runs],
        "user": [run.user for run in runs],
        "config": [run.config for run in runs],
        "state": list(map(state_name, runs)),
    }
    times = {
        "started_at": [run.started_at_micros for run in runs],
        "ended_at": [run.ended_at_micros if run.HasField("ended_at_micros") else None for run in runs],
    }
    columns = {name: pa.array(values, pa.string()) for name, values in texts.items()}
    columns |= {name: pa.array(values, _TIME) for name, values in times.items()}
    columns["tags"] = pa.array([list(run.tags) for run in runs], pa.list_(pa.string()))
    columns["notes"] = pa.array([run.notes for run in runs], pa.string())
    return pa.table(columns)


def _without_float16(type: pa.DataType) -> pa.DataType:
    """DuckDB has no float16. float32 holds each one exactly."""
    if pa.types.is_struct(type):
        return pa.struct(field.with_type(_without_float16(field.type)) for field in type)
    if pa.types.is_list(type):
        return pa.list_(type.value_field.with_type(_without_float16(type.value_type)))
    return pa.float32() if type == pa.float16() else type

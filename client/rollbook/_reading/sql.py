"""SQL over a store, by DuckDB in the caller's process."""

import re
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa

from rollbook._base.errors import BadQuery, RollbookError
from rollbook._columns import codec
from rollbook._protocol.tables import TABLES, VALUE_COLUMNS
from rollbook._reading.source import Source
from rollbook._reading.sql_plan import TableNeeds, needs
from rollbook._reading.stored_run import state_name
from rollbook._store.schemas import table_schema
from rollbook.v1 import runs_pb2, service_pb2

_TIME = pa.timestamp("us", "UTC")
_NO_COLUMN = re.compile("Referenced column .* not found|does not have a column named")


def run_query(source: Source, project: str | None, query: str, superseded: bool) -> pa.Table:
    if not isinstance(query, str):
        raise TypeError(f"query must be SQL text, not {type(query).__name__}")
    if not query.strip():
        raise BadQuery("the query is empty; try: select * from runs")
    runs, failures = source.runs(project, None), list[RollbookError]()
    settings: dict[str, Any] = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
    needed: dict[str, TableNeeds] = {}
    with duckdb.connect(config=settings) as connection:
        try:
            connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false").fetchall()
            _register(connection, "runs", _runs_table(runs), TableNeeds([], {}))
            needed = needs(connection, query)
            for table, need in needed.items():
                _register(connection, table, _Scan(source, _request(table, need, runs, superseded), failures), need)
            result = connection.sql(query)
            return pa.table({}) if result is None else result.to_arrow_table()
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if failures:
                raise failures[0] from None
            cause = str(error).partition("\n\nLINE")[0].partition("\nLINE")[0]
            if isinstance(error, duckdb.CatalogException) and "Table with name" in cause:
                cause = f"{cause.splitlines()[0]} The tables are runs, {', '.join(TABLES)}"
            if isinstance(error, duckdb.BinderException) and needed and _NO_COLUMN.search(cause):
                # DuckDB would suggest from the columns that it was given, which are only those that the query names.
                columns = (f"{table} has {', '.join(table_schema(table).names)}" for table in needed)
                cause = f"{cause.splitlines()[0]} {'; '.join(columns)}"
            raise BadQuery(" ".join(cause.split())) from None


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


def _request(table: str, need: TableNeeds, runs: list[runs_pb2.Run], superseded: bool) -> service_pb2.ScanRequest:
    wanted = need.values.get("run")
    return service_pb2.ScanRequest(
        runs=[service_pb2.RunKey(project=run.project, id=run.id) for run in runs if wanted is None or run.id in wanted],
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
    return pa.table(columns | {name: pa.array(values, _TIME) for name, values in times.items()})


def _without_float16(type: pa.DataType) -> pa.DataType:
    """DuckDB has no float16. float32 holds each one exactly."""
    if pa.types.is_struct(type):
        return pa.struct(field.with_type(_without_float16(field.type)) for field in type)
    if pa.types.is_list(type):
        return pa.list_(type.value_field.with_type(_without_float16(type.value_type)))
    return pa.float32() if type == pa.float16() else type

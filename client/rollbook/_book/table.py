"""`Book.table`: rows of runs as Arrow."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from rollbook._base.arguments import is_unicode
from rollbook._book.rows import Row, check_scoring, find_rows, warn_of_unread, with_results
from rollbook._columns.strict_json import jsonable
from rollbook._reading.source import Source
from rollbook._reading.stored_run import StoredRun, state_name


def run_table(source: Source, project: str | None, runs: Any, phase: Any, last: Any) -> pa.Table:
    scoring = check_scoring(phase, last)
    rows = find_rows(source, project, scoring) if runs is None else with_results(_rows_of(runs), scoring)
    warn_of_unread(rows)
    return _as_arrow(rows)


def _rows_of(runs: Any) -> list[Row]:
    given = list(runs) if isinstance(runs, Iterable) else [runs]
    for run in given:
        if not isinstance(run, StoredRun):
            raise TypeError(f"runs must be stored runs, not {type(run).__name__}; pass some of book.runs(), or nothing")
    return [Row(run) for run in given]


def _as_arrow(rows: Sequence[Row]) -> pa.Table:
    columns = {
        "run": pa.array([row.run.id for row in rows], pa.string()),
        "name": pa.array([row.run.name for row in rows], pa.string()),
        "group": pa.array([row.run.group for row in rows], pa.string()),
        "state": pa.array([state_name(row.summary) for row in rows], pa.string()),
        "steps": pa.array([row.summary.steps for row in rows], pa.int64()),
        "score": pa.array([row.score for row in rows], pa.float64()),
        "phase": pa.array([row.results.phase or None for row in rows], pa.string()),
        "env": pa.array([row.results.env or None for row in rows], pa.string()),
        "project": pa.array([row.run.project for row in rows], pa.string()),
    }
    for key in sorted({key for row in rows for key in row.config}):
        columns[f"config/{key}"] = _config_column([row.config.get(key) for row in rows])
    for name in sorted({name for row in rows for name in row.results.metrics}):
        columns[f"metric/{name}"] = pa.array([row.results.metrics.get(name) for row in rows], pa.float64())
    return pa.table(columns)


def _config_column(values: list[Any]) -> pa.Array:
    """Of a type that holds every value exactly, or else each value's JSON, in which `1`, `"1"` and `true` differ."""
    given = [value for value in values if value is not None]
    types = set(map(type, given))
    if types <= {str} and all(map(is_unicode, given)):
        return pa.array(values, pa.string())
    if types == {bool}:
        return pa.array(values, pa.bool_())
    if types == {int} and all(-(2**63) <= value < 2**63 for value in given):
        return pa.array(values, pa.int64())
    if types <= {int, float} and all(type(value) is float or abs(value) <= 2**53 for value in given):
        return pa.array([None if value is None else float(value) for value in values], pa.float64())
    return pa.array([None if value is None else _json(value) for value in values], pa.string())


def _json(value: Any) -> str:
    """A NaN is written bare, as Python's `json` reads it, so that it differs from the text "NaN"."""
    plain = value if isinstance(value, float) else jsonable(value)
    text = json.dumps(plain, ensure_ascii=False)
    return text if is_unicode(text) else json.dumps(plain)

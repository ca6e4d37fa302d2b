"""Runs as the rows of a table: each with its config, and with the results that the catalog keeps of it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from rollbook._base.arguments import check_share, check_text
from rollbook._base.errors import warn
from rollbook._measures.configs import leaves
from rollbook._reading.source import Source, find_runs
from rollbook._reading.stored_run import StoredRun, listed, summary_of
from rollbook.v1 import runs_pb2

_IDS_AT_ONCE = 1000


class Row:
    """`results` are empty until `has_results`. They cost a read of the run's tables, the first time."""

    def __init__(self, run: StoredRun, *, has_results: bool = False) -> None:
        self.run = run
        self.summary = summary_of(run)
        self.results = self.summary.results
        self.has_results = has_results

    @cached_property
    def config(self) -> dict[str, Any]:
        """With nested keys as `a/b`."""
        return leaves(self.run.config)

    @property
    def score(self) -> float | None:
        return self.results.score if self.results.HasField("score") else None


def check_scoring(phase: Any, last: Any) -> runs_pb2.Scoring:
    phase = "" if phase is None else check_text(phase, "phase")
    return runs_pb2.Scoring(phase=phase, last=check_share(last, "last", may_be_all=True))


def find_rows(source: Source, project: str | None, scoring: runs_pb2.Scoring | None, **wanted: object) -> list[Row]:
    """In order of start. `wanted` are further fields of `ListRunsRequest`."""
    found = find_runs(source, project, scoring=scoring, **wanted)
    return [Row(StoredRun(source, run), has_results=scoring is not None) for run in found]


def with_results(rows: Iterable[Row], scoring: runs_pb2.Scoring) -> list[Row]:
    """The same runs in the same order. Those without results are read anew, and one that is gone stays as it was."""
    rows, lacking, found = list(rows), dict[tuple[int, str], list[Row]](), dict[tuple[int, str, str], Row]()
    for row in rows:
        if not row.has_results:
            lacking.setdefault((id(row.run._source), row.run.project), []).append(row)
    for (source, project), own in lacking.items():
        # Very many runs are found sooner in the catalog than by their ids.
        ids = [row.run.id for row in own] if len(own) <= _IDS_AT_ONCE else []
        fresh = find_rows(own[0].run._source, project, scoring, ids=ids)
        found |= {(source, project, row.run.id): row for row in fresh}
    return [found.get((id(row.run._source), row.run.project, row.run.id), row) for row in rows]


def warn_of_unread(rows: Iterable[Row]) -> None:
    if unread := [row for row in rows if row.results.problem]:
        names = listed([row.run.name for row in unread])
        warn(f"these runs cannot be read, so they have no score and no metrics: {names}; {unread[0].results.problem}")

"""What the reader reads from: a folder, or a server."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import pyarrow as pa

from rollbook.v1 import runs_pb2, service_pb2


class Listing(NamedTuple):
    runs: list[runs_pb2.Run]  # in order of start
    run_counts: dict[str, int]  # by project, if only the `newest` were asked for


class Source(Protocol):
    def runs(self, request: service_pb2.ListRunsRequest) -> Listing: ...

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        """Pieces of a table, in bounded memory. The first has no rows, and gives the schema."""


def find_runs(source: Source, project: str | None, **wanted: object) -> list[runs_pb2.Run]:
    """`wanted` are further fields of `ListRunsRequest`."""
    return source.runs(service_pb2.ListRunsRequest(project=project, **wanted)).runs  # type: ignore[arg-type]


def asked_for(runs: list[runs_pb2.Run], request: service_pb2.ListRunsRequest) -> list[runs_pb2.Run]:
    """Those of a project's runs that `request` asks for, in order of start."""
    for field, wanted in (("id", set(request.ids)), ("name", set(request.names))):
        runs = [run for run in runs if getattr(run, field) in wanted] if wanted else runs
    if request.only_running:
        runs = [run for run in runs if run.state == runs_pb2.RUN_STATE_RUNNING]
    return sorted(runs, key=lambda run: (run.started_at_micros, run.project, run.id))[-request.newest :]

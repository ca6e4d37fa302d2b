"""A store as a token that is only for some projects sees it."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from rollbook._reading.source import Listing, Source, asked_for
from rollbook.v1 import service_pb2
from rollbook_service.access.callers import READ, Caller


@dataclass(frozen=True)
class ScopedSource:
    source: Source
    caller: Caller

    def runs(self, request: service_pb2.ListRunsRequest) -> Listing:
        if self.caller.projects is None or request.HasField("project"):
            self.caller.need_project(request.project, READ)
            return self.source.runs(request)
        found, own = Listing([], {}), service_pb2.ListRunsRequest()
        own.CopyFrom(request)
        for project in self.caller.projects:
            own.project = project
            runs, counts = self.source.runs(own)
            found.runs.extend(runs)
            found.run_counts.update(counts)
        return Listing(asked_for(found.runs, request), found.run_counts)

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        self.caller.need_to_read(request.runs)
        return self.source.scan(request)

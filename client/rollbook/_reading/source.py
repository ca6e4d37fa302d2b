"""What the reader reads from: a folder, or a server."""

from collections.abc import Iterator
from typing import Protocol

import pyarrow as pa

from rollbook.v1 import runs_pb2, service_pb2


class Source(Protocol):
    def runs(self, project: str | None, run: str | None) -> list[runs_pb2.Run]:
        """The runs of one project or of all, with one id or any, in order of start."""

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        """Pieces of a table, in bounded memory. The first has no rows, and gives the schema."""

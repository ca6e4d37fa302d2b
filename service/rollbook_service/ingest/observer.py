"""What ingest reports as it works."""

from collections.abc import Sequence

from rollbook._protocol.batches import DecodedMessage
from rollbook.v1 import runs_pb2


class Observer:
    """Ignores it all, as the in-process store does. The server's `Monitor` turns it into Prometheus metrics."""

    def connected(self, writer: runs_pb2.Writer) -> None:
        """A call has been welcomed."""

    def disconnected(self, writer: runs_pb2.Writer) -> None:
        """Such a call has ended."""

    def stored(self, writer: runs_pb2.Writer, status: runs_pb2.WriterStatus, rows: Sequence[DecodedMessage]) -> None:
        """A batch is durable."""

    def answered(self, result: str, seconds: float) -> None:
        """A batch was `stored`, a `duplicate`, `refused`, or `failed` to reach the disk."""

    def forward_failed(self, journal: str) -> None:
        """A writer was sent away, because the replica with its journal does not answer."""

    def flushed(self, seconds: float) -> None:
        """A segment has become Parquet."""

    def flush_failed(self) -> None:
        """One has not, and will be tried again."""

"""What carries a writer's batches to a store."""

from collections.abc import Iterator
from typing import Protocol

import grpc

from rollbook._version import __version__
from rollbook.v1 import service_pb2

_LASTING = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.UNIMPLEMENTED,
)
OWNER_AWAY = "this writer has to wait"  # begins a replica's answer when the one that owns the writer gives none
BUSY = "this writer's journal is in other hands for now"
_REASONS = {
    service_pb2.TurnedAway.REASON_RUN_DELETED: "the run was deleted from {}",
    service_pb2.TurnedAway.REASON_RUN_ENDED: "the run in {} had ended before this copy of it was unpickled",
}


class CallFailed(Exception):
    """A `Record` call ended with an error status. A proxy may have sent it, so it is no reason to discard a batch."""

    def __init__(self, code: grpc.StatusCode, cause: str) -> None:
        super().__init__(cause)
        self.code = code

    @property
    def lasts(self) -> bool:
        """Whether someone has to change something before a new call can succeed."""
        return self.code in _LASTING

    @property
    def waits_for_owner(self) -> bool:
        """Whether the service answers, and may take other writers."""
        return str(self).startswith(OWNER_AWAY)

    @property
    def is_busy(self) -> bool:
        """Whether the store works, and another process has this writer's journal."""
        return self.code == grpc.StatusCode.ABORTED and str(self) == BUSY


class TurnedAway(CallFailed):
    """The store's own word that it will never take a writer's batches."""

    def __init__(self, reason: "service_pb2.TurnedAway.Reason") -> None:
        self.reason = reason
        super().__init__(grpc.StatusCode.NOT_FOUND, self.cause("this store"))

    @property
    def run_was_deleted(self) -> bool:
        return self.reason == service_pb2.TurnedAway.REASON_RUN_DELETED

    def cause(self, store: object) -> str:
        return _REASONS.get(self.reason, "{} has turned the writer away").format(store)


class ServerTooOld(CallFailed):
    """The server would drop some of what this release records."""

    def __init__(self) -> None:
        cause = f"the server is too old to store all that Rollbook {__version__} records; upgrade it"
        super().__init__(grpc.StatusCode.FAILED_PRECONDITION, cause)


class Transport(Protocol):
    def record(self, requests: Iterator[bytes]) -> Iterator[service_pb2.RecordResponse]:
        """One `Record` call, with serialised requests. Its iterator raises `CallFailed`."""

    def close(self) -> None:
        """End any call, and free what the transport holds. May be called from any thread."""

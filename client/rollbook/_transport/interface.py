"""What carries a writer's batches to a store."""

from collections.abc import Iterator
from typing import Protocol

import grpc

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


class CallFailed(Exception):
    """A `Record` call ended with an error status."""

    def __init__(self, code: grpc.StatusCode, cause: str) -> None:
        super().__init__(cause)
        self.code = code

    @property
    def lasts(self) -> bool:
        """Whether someone has to change something before a new call can succeed."""
        return self.code in _LASTING

    @property
    def run_was_deleted(self) -> bool:
        return self.code == grpc.StatusCode.NOT_FOUND

    @property
    def waits_for_owner(self) -> bool:
        """Whether the service answers, and may take other writers."""
        return str(self).startswith(OWNER_AWAY)

    @property
    def is_busy(self) -> bool:
        """Whether the store works, and another process has this writer's journal."""
        return self.code == grpc.StatusCode.ABORTED


class Transport(Protocol):
    def record(self, requests: Iterator[bytes]) -> Iterator[service_pb2.RecordResponse]:
        """One `Record` call, with serialised requests. Its iterator raises `CallFailed`."""

    def close(self) -> None:
        """End any call, and free what the transport holds. May be called from any thread."""

"""How one replica calls another."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc

from rollbook._transport.address import Address
from rollbook._transport.channel import call_metadata, channel_credentials, channel_options, failure_of
from rollbook._transport.interface import CallFailed
from rollbook.v1 import service_pb2, service_pb2_grpc
from rollbook.v1.replicas_pb2 import Replica
from rollbook_service.ownership.roster import Roster, describe, is_live

MEANT_FOR = "rollbook-journal"  # the metadata that names the journal which a call must reach
REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)  # of a token
_ANSWER_SECONDS = 3.0
_CALL_SECONDS = 600.0
_NO_ANSWER = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.NOT_FOUND,  # a proxy's, and some clients would take it to mean that their run was deleted
)


class Unreachable(Exception):
    def __init__(self, replica: Replica, cause: object, is_mistake: bool = False) -> None:
        super().__init__(f"{describe(replica)} cannot be reached ({cause})")
        self.cause = str(cause)
        self.is_mistake = is_mistake  # in a setting, so waiting will not help


@dataclass(frozen=True)
class Peers:
    token: str | None = field(default=None, repr=False)
    trusted: str | None = field(default=None, repr=False)  # PEM; None for no TLS
    name: str | None = None  # that their certificates list, if not the host in their address

    def open(self, replica: Replica, flavour: Any = grpc) -> Any:
        """A channel of `grpc` or of `grpc.aio`. One for each call, so that none answers from its backoff."""
        options = [*channel_options(), *([("grpc.ssl_target_name_override", self.name)] if self.name else [])]
        if self.trusted is None:
            return flavour.insecure_channel(replica.address, options)
        credentials = channel_credentials(Address(tls=True, trusted=self.trusted))
        return flavour.secure_channel(replica.address, credentials, options)

    def metadata(self, replica: Replica) -> tuple[tuple[str, str], ...]:
        return (*call_metadata(Address(token=self.token)), (MEANT_FOR, replica.journal))

    def knock(self, channel: Any, replica: Replica) -> Any:
        """A call with no responses that fails soon, where a frozen server would hold a real one for long."""
        stub: Any = service_pb2_grpc.RollbookServiceStub(channel)  # type: ignore[no-untyped-call]
        request = service_pb2.ReadJournalRequest()
        return stub.ReadJournal(request, metadata=self.metadata(replica), timeout=_ANSWER_SECONDS)

    def failure(self, replica: Replica, error: Any) -> CallFailed | Unreachable:
        """What a `grpc.RpcError` means: the peer's own answer, or that there was none."""
        failure = failure_of(error)
        if failure.code in REFUSALS:
            return Unreachable(replica, "it refuses this replica's token; give all replicas the same tokens", True)
        if error.code() == grpc.StatusCode.UNAVAILABLE and failure.lasts:
            return Unreachable(replica, f"{str(failure).partition(';')[0]}; check --peer-ca and --peer-name", True)
        if error.code() in _NO_ANSWER:
            return Unreachable(replica, failure)
        return failure

    def call(self, replica: Replica, method: str | None = None, request: Any = None) -> Iterator[Any]:
        """The responses of a method. Without one, it only sees whether the replica answers.

        Raises:
            Unreachable, CallFailed
        """
        with self.open(replica) as channel:
            stub: Any = service_pb2_grpc.RollbookServiceStub(channel)  # type: ignore[no-untyped-call]
            try:
                list(self.knock(channel, replica))
                if method is not None:
                    yield from getattr(stub, method)(request, metadata=self.metadata(replica), timeout=_CALL_SECONDS)
            except grpc.RpcError as error:
                raise self.failure(replica, error) from None

    def ask(self, roster: Roster, replica: Replica, method: str | None = None, request: Any = None) -> Iterator[Any]:
        """As `call`, but it follows a replica that has moved, and yields no more of one that has gone."""
        answered = False
        try:
            for response in self.call(replica, method, request):
                answered = True
                yield response
        except Unreachable:
            now = roster.find(replica.journal)
            if now is not None and is_live(now):
                if answered or now.address == replica.address:
                    raise
                yield from self.call(now, method, request)

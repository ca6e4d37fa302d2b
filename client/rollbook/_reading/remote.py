"""Reads through a server."""

from collections.abc import Iterator
from typing import Any

import grpc
import pyarrow as pa

from rollbook._base.errors import BadQuery, Damaged, RollbookError, warn
from rollbook._reading.source import Listing, asked_for
from rollbook._transport.address import Address
from rollbook._transport.channel import call_metadata, failure_of, open_channel
from rollbook.v1 import runs_pb2, service_pb2, service_pb2_grpc

WARNING = "rollbook-warning-bin"  # metadata: what the answer lacks
DAMAGED = "rollbook-damaged", "1"  # metadata: the call failed on a damaged file
_VERBS = {"Edit": "edit through", "Delete": "delete from", "Abandon": "abandon through"}


class RemoteSource:
    def __init__(self, address: Address) -> None:
        self._address = address

    def runs(self, request: service_pb2.ListRunsRequest) -> Listing:
        grouped = service_pb2.ListRunsRequest(takes_groups=True)
        grouped.MergeFrom(request)
        runs, counts = list[runs_pb2.Run](), dict[str, int]()
        for response in self.call("ListRuns", grouped):
            counts.update(response.run_counts)
            if response.HasField("run"):
                runs += [response.run, *response.more_runs]
            elif response.more_writers:
                runs[-1].writers.extend(response.more_writers)
        # A server leaves out no run for a condition that it does not know.
        return Listing(asked_for(runs, request), counts)

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        received: list[bytes] = []
        for response in self.call("Scan", request):
            received.append(response.arrow)
            if response.ends_piece:
                piece, received = b"".join(received), []
                yield pa.ipc.open_stream(piece).read_all()

    def edit(self, request: service_pb2.EditRequest) -> None:
        list(self.call("Edit", request))

    def call(self, method: str, request: Any) -> Iterator[Any]:
        """The responses of any method that streams them."""
        # A channel for each call: a kept one would answer from its backoff after the server has come back.
        with open_channel(self._address) as channel:
            stub: Any = service_pb2_grpc.RollbookServiceStub(channel)  # type: ignore[no-untyped-call]
            try:
                responses = getattr(stub, method)(request, metadata=call_metadata(self._address))
                _pass_on_warnings(responses.initial_metadata())
                yield from responses
                _pass_on_warnings(responses.trailing_metadata())
            except grpc.RpcError as error:
                failure = failure_of(error, self._address)
                if failure.code == grpc.StatusCode.INVALID_ARGUMENT:
                    raise BadQuery(str(failure)) from None
                remedy = "; is `rollbook serve` running there?" if failure.code == grpc.StatusCode.UNAVAILABLE else ""
                if failure.code == grpc.StatusCode.UNIMPLEMENTED:
                    remedy = "; if that is a Rollbook server, upgrade it"
                verb = _VERBS.get(method, "manage tokens through" if "Token" in method else "read from")
                metadata: Any = error.trailing_metadata() or ()
                kind = Damaged if DAMAGED in dict(metadata).items() else RollbookError
                raise kind(f"cannot {verb} {self._address}: {failure}{remedy}") from None


def _pass_on_warnings(metadata: Any) -> None:
    for name, value in metadata or ():
        if name == WARNING:
            warn(value.decode(errors="replace"))

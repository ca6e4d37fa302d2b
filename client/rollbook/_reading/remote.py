"""Reads through a server, and frames a server's answer."""

from collections.abc import Iterator
from typing import Any

import grpc
import pyarrow as pa

from rollbook._base.errors import BadQuery, RollbookError, warn
from rollbook._base.limits import MIB
from rollbook._reading.source import Source
from rollbook._transport.address import Address
from rollbook._transport.channel import call_metadata, failure_of, open_channel
from rollbook.v1 import runs_pb2, service_pb2, service_pb2_grpc

WARNING = "rollbook-warning-bin"  # initial metadata: what the answer lacks
_MESSAGE_BYTES = 2 * MIB


class RemoteSource:
    def __init__(self, address: Address) -> None:
        self._address = address

    def runs(self, project: str | None, run: str | None) -> list[runs_pb2.Run]:
        request = service_pb2.ListRunsRequest(project=project, run=run)
        return [response.run for response in self.call("ListRuns", request)]

    def scan(self, request: service_pb2.ScanRequest) -> Iterator[pa.Table]:
        received: list[bytes] = []
        for response in self.call("Scan", request):
            received.append(response.arrow)
            if response.ends_piece:
                piece, received = b"".join(received), []
                yield pa.ipc.open_stream(piece).read_all()

    def call(self, method: str, request: Any) -> Iterator[Any]:
        """The responses of any method that streams them."""
        # A channel for each call: a kept one would answer from its backoff after the server has come back.
        with open_channel(self._address) as channel:
            stub: Any = service_pb2_grpc.RollbookServiceStub(channel)  # type: ignore[no-untyped-call]
            try:
                responses = getattr(stub, method)(request, metadata=call_metadata(self._address))
                for name, value in responses.initial_metadata() or ():
                    if name == WARNING:
                        warn(value.decode(errors="replace"))
                yield from responses
            except grpc.RpcError as error:
                failure = failure_of(error, self._address)
                if failure.code == grpc.StatusCode.INVALID_ARGUMENT:
                    raise BadQuery(str(failure)) from None
                remedy = "; is `rollbook serve` running there?" if failure.code == grpc.StatusCode.UNAVAILABLE else ""
                verb = {"Delete": "delete from", "Abandon": "abandon through"}.get(method, "read from")
                raise RollbookError(f"cannot {verb} {self._address}: {failure}{remedy}") from None


def scan_responses(source: Source, request: service_pb2.ScanRequest) -> Iterator[service_pb2.ScanResponse]:
    for piece in source.scan(request):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, piece.schema) as writer:
            writer.write_table(piece)
        data = sink.getvalue()
        for start in range(0, len(data), _MESSAGE_BYTES):
            stop = min(start + _MESSAGE_BYTES, len(data))
            yield service_pb2.ScanResponse(arrow=data[start:stop].to_pybytes(), ends_piece=stop == len(data))

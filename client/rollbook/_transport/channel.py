"""gRPC channels with the settings that a recorder needs, and the transport over them."""

import os
from collections.abc import Iterator
from typing import Any

import grpc

from rollbook._formats import limits
from rollbook._transport.address import Address
from rollbook._transport.interface import CallFailed
from rollbook.v1 import service_pb2

_RECORD = "/rollbook.v1.RollbookService/Record"
_first_user: int | None = None  # the id of the process that first opened a channel


def open_channel(address: Address) -> grpc.Channel:
    global _first_user
    _first_user = _first_user or os.getpid()
    options = [
        ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
        ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 2_000),
        # A lab's https_proxy is for the internet, and would swallow a connection to the next rack.
        ("grpc.enable_http_proxy", int("grpc_proxy" in os.environ)),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),  # the outbox resends; gRPC would only keep a second copy
    ]
    if address.tls:
        return grpc.secure_channel(address.target, grpc.ssl_channel_credentials(), options)
    return grpc.insecure_channel(address.target, options)


def was_inherited() -> bool:
    """Whether this process is a fork of one that had started gRPC, whose threads a fork does not copy."""
    return _first_user not in (None, os.getpid())


def call_metadata(address: Address) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {address.token}"),) if address.token else ()


def failure_of(error: Any) -> CallFailed:
    """A `grpc.RpcError`, with the part of its text that tells a person something."""
    details = (error.details() or error.code().name).rpartition("last error: ")[2]
    return CallFailed(error.code(), details.removeprefix("UNKNOWN: ").removeprefix("UNAVAILABLE: "))


class GrpcTransport:
    def __init__(self, address: Address) -> None:
        self._metadata = call_metadata(address)
        self._channel = open_channel(address)
        self._record: Any = self._channel.stream_stream(_RECORD, None, service_pb2.RecordResponse.FromString)

    def record(self, requests: Iterator[bytes]) -> Iterator[service_pb2.RecordResponse]:
        # Not a generator itself: the call and its threads start now, since Python 3.12 starts none during exit.
        return self._responses(self._record(requests, metadata=self._metadata))

    def close(self) -> None:
        self._channel.close()

    def _responses(self, call: Any) -> Iterator[service_pb2.RecordResponse]:
        try:
            yield from call
        except grpc.RpcError as error:
            raise failure_of(error) from None
        finally:
            call.cancel()

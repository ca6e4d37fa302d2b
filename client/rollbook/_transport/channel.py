"""gRPC channels with the settings that a recorder needs, and the transport over them."""

import contextlib
import os
import queue
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from rollbook._base import limits
from rollbook._transport import forks
from rollbook._transport.address import Address
from rollbook._transport.interface import CallFailed
from rollbook._transport.portions import PortionSender
from rollbook.v1 import service_pb2

RECORD = "/rollbook.v1.RollbookService/Record"
ANNOUNCES = ("rollbook-announces", "1")  # metadata: the call sends `announcement` before each large batch
_first_user: int | None = None  # the id of the process that first opened a channel
_HELLO_START = service_pb2.RecordRequest(hello={}).SerializeToString()[:1]
_KNOCK_SECONDS = 2.0
_SAME_MISTAKE_SECONDS = 600.0
_UNASKED_SECONDS = 2.0  # the longest that a response to no request goes unread
_HUNG_UP = ("Socket closed", "Connection reset", "Broken pipe", "end of TCP stream")
# gRPC reports each of these as UNAVAILABLE, like a server that is down. Only its text tells them apart.
_WRONG_NAME = "its certificate is for another name; use a host name that the certificate lists"
_TLS_MISTAKES = {
    "WRONG_VERSION_NUMBER": "it does not speak TLS; use grpc://, or start it with --tls-cert and --tls-key",
    "certificate has expired": "its certificate has expired; renew it, or check this machine's clock",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted; set ROLLBOOK_CA_CERT to that of its issuer",
    "Hostname Verification Check failed": _WRONG_NAME,
    "is not in peer certificate": _WRONG_NAME,
}


def open_channel(address: Address) -> grpc.Channel:
    global _first_user
    _first_user = _first_user or os.getpid()
    if address.tls:
        return grpc.secure_channel(address.target, channel_credentials(address), channel_options())
    return grpc.insecure_channel(address.target, channel_options())


def channel_options() -> list[tuple[str, Any]]:
    return [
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


def channel_credentials(address: Address) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(_roots(address))


def _roots(address: Address) -> bytes | None:
    """By default those of Python's OpenSSL. None stands for gRPC's own, which lack any that a lab has added."""
    if address.trusted is not None:
        return address.trusted.encode()
    with contextlib.suppress(OSError):
        if "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH" in os.environ:  # gRPC reads that itself
            return None
        if system := ssl.get_default_verify_paths().cafile:
            return Path(system).read_bytes()
    return None


def was_inherited() -> bool:
    """Whether this process is a fork of one that had started gRPC, whose threads a fork does not copy."""
    return _first_user not in (None, os.getpid())


def call_metadata(address: Address) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {address.token}"),) if address.token else ()


def failure_of(error: Any, address: Address | None = None) -> CallFailed:
    """A `grpc.RpcError`, with the part of its text that tells a person something. A mistake about TLS lasts."""
    _, never_connected, details = (error.details() or error.code().name).rpartition("last error: ")
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        for sign, cause in _TLS_MISTAKES.items():
            if sign in details:
                return CallFailed(grpc.StatusCode.FAILED_PRECONDITION, cause)
        # A TLS port hangs up on plain text just as a dying server does, so it has to be asked.
        hung_up = never_connected and any(sign in details for sign in _HUNG_UP)
        if hung_up and address is not None and not address.tls and _certificate(address) is not None:
            return CallFailed(grpc.StatusCode.FAILED_PRECONDITION, f"it speaks TLS; use grpcs://{address.target}")
    return CallFailed(error.code(), details.removeprefix("UNKNOWN: ").removeprefix("UNAVAILABLE: "))


def _certificate(address: Address) -> bytes | None:
    """The certificate that the server shows, unchecked, or None if it shows none. Nothing follows the handshake."""
    if "grpc_proxy" in os.environ:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with knock(address) as connection, context.wrap_socket(connection) as secured:
            return secured.getpeercert(binary_form=True)
    except OSError:
        return None


def knock(address: Address) -> socket.socket:
    """A bare connection to the server. Raises `OSError` if there is none to be had soon."""
    host, _, port = address.target.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS)


class GrpcTransport:
    """Each call has a channel of its own, and so looks the server's name up anew.

    A kept channel would wait for up to two minutes between its attempts to resolve a name that has failed.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._metadata = call_metadata(address)
        self._calls: dict[grpc.Channel, Any] = {}
        self._is_closed = False
        self._lock = threading.RLock()
        self._tls_mistake: _TlsMistake | None = None

    def record(self, requests: Iterator[bytes]) -> Iterator[service_pb2.RecordResponse]:
        if (mistake := self._tls_mistake) is not None and mistake.persists():
            return mistake.repeat()
        self._tls_mistake = None
        # Not a generator itself: the call and its threads start now, since Python 3.12 starts none during exit.
        with self._lock:
            if self._is_closed:
                raise ValueError("the connection has been closed")
            channel, turns = open_channel(self._address), _Turns()
            self._close_ended()
            record: Any = channel.stream_stream(RECORD, None, service_pb2.RecordResponse.FromString)
            portions = PortionSender(channel, self._metadata)
            call = self._calls[channel] = record(
                portions.messages(_announced(turns.counted(requests))), metadata=(*portions.metadata, ANNOUNCES)
            )
        call.add_done_callback(lambda _: turns.end())
        call.add_done_callback(lambda _: portions.end())
        return self._responses(call, turns, portions)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._calls:
                self._calls.popitem()[0].close()

    def _close_ended(self) -> None:
        with self._lock:
            for channel in [channel for channel, call in self._calls.items() if call.done()]:
                del self._calls[channel]
                channel.close()

    def _responses(self, call: Any, turns: "_Turns", portions: PortionSender) -> Iterator[service_pb2.RecordResponse]:
        try:
            for count, response in enumerate(call):
                if not count:
                    portions.measure_distance()
                yield response
                turns.wait()
        except grpc.RpcError as error:
            failure = failure_of(error, self._address)
            if str(failure) in _TLS_MISTAKES.values():
                self._close_ended()  # an open channel would go on trying by itself
                self._tls_mistake = _TlsMistake(self._address, failure)
            raise failure from None
        finally:
            call.cancel()


def announcement(batch: bytes) -> bytes | None:
    """The message that must go before a serialised batch, if any must."""
    is_large = len(batch) > limits.UNANNOUNCED_BYTES and not batch.startswith(_HELLO_START)
    return service_pb2.RecordRequest(next_bytes=len(batch)).SerializeToString() if is_large else None


def _announced(requests: Iterator[bytes]) -> Iterator[bytes]:
    for request in requests:
        if (first := announcement(request)) is not None:
            yield first
        yield request


class _TlsMistake:
    """A handshake that failed. gRPC prints a line for each, so it is asked again only when that may help."""

    def __init__(self, address: Address, failure: CallFailed) -> None:
        self._address = address
        self._cause = failure.code, str(failure)
        self._certificate = _certificate(address)
        self._at = time.monotonic()

    def persists(self) -> bool:
        """False once the server shows another certificate, and after a while, since the cure may lie elsewhere."""
        return time.monotonic() - self._at < _SAME_MISTAKE_SECONDS and _certificate(self._address) == self._certificate

    def repeat(self) -> Iterator[service_pb2.RecordResponse]:
        """The responses of a call that fails in the same way."""
        yield from ()
        raise CallFailed(*self._cause)


class _Turns:
    """Keeps a call's reader out of gRPC while no response is due.

    In there it would ask for the GIL ten times a second. While it does, each instant for which the loop lets go of the
    GIL, as NumPy often does, costs the loop a system call that wakes the reader, which comes too late to take it.
    """

    def __init__(self) -> None:
        self._news: queue.SimpleQueue[int] = queue.SimpleQueue()  # how many more requests have left
        self._unanswered = 0
        self._is_over = False
        self._allow_forks = forks.hold()  # until the first response

    def counted(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        for request in requests:
            yield request
            self._news.put(1)
        self.end()

    def end(self) -> None:
        self._allow_forks()
        self._is_over = True
        self._news.put(0)

    def wait(self) -> None:
        """After a response: until there may be another."""
        self._allow_forks()
        self._unanswered -= 1
        with contextlib.suppress(queue.Empty):
            while self._unanswered <= 0 and not self._is_over:
                self._unanswered += self._news.get(timeout=_UNASKED_SECONDS)

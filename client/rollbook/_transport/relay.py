"""gRPC for a forked process, through a child process of its own.

A fork copies gRPC's locks and none of its threads, so a call in the fork may hang or crash. A fresh interpreter
makes the call instead, and the two exchange length-prefixed messages over its standard input and output.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict
from typing import IO

import grpc

from rollbook._transport.address import Address
from rollbook._transport.channel import GrpcTransport, knock
from rollbook._transport.interface import CallFailed
from rollbook.v1 import service_pb2

_RESPONSE, _FAILURE = b"r", b"f"
_PROGRAM = "import sys; sys.path[:0] = sys.argv[1:]; from rollbook._transport.relay import relay; relay()"


class RelayTransport:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._server_was_away = False

    def record(self, requests: Iterator[bytes]) -> Iterator[service_pb2.RecordResponse]:
        if self._server_was_away and "grpc_proxy" not in os.environ:
            # Starting an interpreter for each attempt would take a good part of a core for as long as it stays away.
            knock(self._address).close()
        # In a session of its own, so that a Ctrl-C meant for the trainer leaves it to send the last batches.
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,  # a further fork would otherwise flush a copy of the buffer into the pipe
            start_new_session=True,
        )
        self._processes.add(process)
        threading.Thread(target=self._feed, args=(process.stdin, requests), name="rollbook-relay", daemon=True).start()
        return self._responses(process)

    def close(self) -> None:
        for process in self._processes.copy():
            process.kill()

    def _feed(self, pipe: IO[bytes], requests: Iterator[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # the relay has ended, which `_responses` reports
            _write(pipe, json.dumps(asdict(self._address)).encode())
            for request in requests:
                _write(pipe, request)
            _write(pipe, b"")

    def _responses(self, process: "subprocess.Popen[bytes]") -> Iterator[service_pb2.RecordResponse]:
        assert process.stdout is not None
        try:
            for message in _messages(process.stdout):
                if message.startswith(_FAILURE):
                    code, cause = json.loads(message[1:])
                    self._server_was_away = code == grpc.StatusCode.UNAVAILABLE.name
                    raise CallFailed(grpc.StatusCode[code], cause)
                yield service_pb2.RecordResponse.FromString(message[1:])
        finally:
            process.kill()
            process.wait()
            self._processes.discard(process)
            process.stdout.close()


def relay() -> None:
    """The relay process: one call, from standard input to standard output."""
    messages = _messages(sys.stdin.buffer)
    address = Address(**json.loads(next(messages)))

    def requests() -> Iterator[bytes]:
        for message in messages:
            if not message:
                return
            yield message
        os._exit(1)  # the trainer is gone

    with contextlib.suppress(BrokenPipeError):
        try:
            for response in GrpcTransport(address).record(requests()):
                _write(sys.stdout.buffer, _RESPONSE + response.SerializeToString())
        except CallFailed as failure:
            _write(sys.stdout.buffer, _FAILURE + json.dumps([failure.code.name, str(failure)]).encode())
    os._exit(0)


def _write(pipe: IO[bytes], message: bytes) -> None:
    rest = memoryview(len(message).to_bytes(4, "little") + message)
    while rest:
        rest = rest[pipe.write(rest) :]
    pipe.flush()


def _messages(pipe: IO[bytes]) -> Iterator[bytes]:
    while (length := _read(pipe, 4)) is not None:
        if (message := _read(pipe, int.from_bytes(length, "little"))) is None:
            return
        yield message


def _read(pipe: IO[bytes], size: int) -> bytes | None:
    data = b""
    while len(data) < size:
        if not (more := pipe.read(size - len(data))):
            return None
        data += more
    return data

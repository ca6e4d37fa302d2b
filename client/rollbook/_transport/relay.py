"""gRPC for a forked process, through a child process of its own.

A fork copies gRPC's locks and none of its threads, so a call in the fork may hang or crash. A fresh interpreter
makes the call instead, and the two exchange messages over its standard input and output.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict
from multiprocessing.connection import Connection, Pipe

import grpc

from rollbook._transport.address import Address
from rollbook._transport.channel import GrpcTransport, knock
from rollbook._transport.interface import CallFailed
from rollbook.v1 import service_pb2

_RESPONSE, _FAILURE = b"r", b"f"  # the first byte of a message from the relay
_END = b""  # follows the last request, so that the relay can tell a finished trainer from a dead one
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
        # A `Connection` has no buffer, so a further fork cannot flush a copy of one into the pipe.
        stdin, to_relay = Pipe(duplex=False)
        from_relay, stdout = Pipe(duplex=False)
        with stdin, stdout:
            # In a session of its own, so that a Ctrl-C meant for the trainer leaves it to send the last batches.
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *sys.path],
                stdin=stdin.fileno(),
                stdout=stdout.fileno(),
                start_new_session=True,
                env={"GRPC_VERBOSITY": "NONE", **os.environ},  # or gRPC would print a line for each failed handshake
            )
        self._processes.add(process)
        threading.Thread(target=self._feed, args=(to_relay, requests), name="rollbook-relay", daemon=True).start()
        return self._responses(process, from_relay)

    def close(self) -> None:
        for process in self._processes.copy():
            process.kill()

    def _feed(self, pipe: Connection, requests: Iterator[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # the relay has ended, which `_responses` reports
            pipe.send_bytes(json.dumps(asdict(self._address)).encode())
            for request in requests:
                pipe.send_bytes(request)
            pipe.send_bytes(_END)

    def _responses(self, process: "subprocess.Popen[bytes]", pipe: Connection) -> Iterator[service_pb2.RecordResponse]:
        try:
            for message in _messages(pipe):
                if message.startswith(_FAILURE):
                    code, cause = json.loads(message[1:])
                    self._server_was_away = code == grpc.StatusCode.UNAVAILABLE.name
                    raise CallFailed(grpc.StatusCode[code], cause)
                yield service_pb2.RecordResponse.FromString(message[1:])
        finally:
            process.kill()
            process.wait()
            self._processes.discard(process)
            pipe.close()


def relay() -> None:
    """The relay process: one call, from standard input to standard output."""
    messages = _messages(Connection(sys.stdin.fileno(), writable=False))
    to_trainer = Connection(sys.stdout.fileno(), readable=False)
    address = Address(**json.loads(next(messages)))

    def requests() -> Iterator[bytes]:
        for message in messages:
            if message == _END:
                return
            yield message
        os._exit(1)  # the trainer is gone

    with contextlib.suppress(BrokenPipeError):
        try:
            for response in GrpcTransport(address).record(requests()):
                to_trainer.send_bytes(_RESPONSE + response.SerializeToString())
        except CallFailed as failure:
            to_trainer.send_bytes(_FAILURE + json.dumps([failure.code.name, str(failure)]).encode())
    os._exit(0)


def _messages(pipe: Connection) -> Iterator[bytes]:
    """Yield messages until the other process closes the pipe or dies, which it may do in the middle of one."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            yield pipe.recv_bytes()

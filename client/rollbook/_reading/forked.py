"""Lets a forked process read through a server.

A fork copies gRPC's locks and none of its threads, so a call in the fork may hang or crash. A fresh interpreter makes
the calls instead, and the two exchange messages over a socket pair.
"""

import contextlib
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

from rollbook._base.errors import RollbookError
from rollbook._reading.remote import RemoteSource
from rollbook._reading.source import Source
from rollbook._transport.channel import was_inherited

_PROGRAM = "import sys; sys.path[:0] = sys.argv[1:]; from rollbook._reading.forked import relay; relay()"


@contextlib.contextmanager
def usable_after_fork(source: Source) -> Iterator[Source]:
    """`source`, or if need be a stand-in for it. Read each answer to its end before asking again."""
    if not isinstance(source, RemoteSource) or not was_inherited():
        yield source
        return
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen([sys.executable, "-c", _PROGRAM, *sys.path], stdin=theirs.fileno())
    with ours, process:
        try:
            ours.send(source)
            yield _RelayedSource(ours)
        finally:
            process.kill()


class _RelayedSource(RemoteSource):
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def call(self, method: str, request: Any) -> Iterator[Any]:
        try:
            self._pipe.send((method, request))
            while (answer := self._pipe.recv()) is not None:
                if isinstance(answer, Warning):
                    warnings.warn(answer, stacklevel=1)
                elif isinstance(answer, RollbookError):
                    raise answer
                else:
                    yield answer
        except (EOFError, ConnectionError):
            raise RollbookError("the process that reads from the server for this forked one has ended") from None


def relay() -> None:
    """The relay process. It ends with the process that it serves, and leaves a Ctrl-C to that one."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pipe = Connection(sys.stdin.fileno())
    with contextlib.suppress(EOFError, ConnectionError):
        source = pipe.recv()
        while True:
            method, request = pipe.recv()
            end = None
            with warnings.catch_warnings(record=True) as caught:
                try:
                    for response in source.call(method, request):
                        pipe.send(response)
                except RollbookError as error:
                    end = error
            for message in (*(warning.message for warning in caught), end):
                pipe.send(message)

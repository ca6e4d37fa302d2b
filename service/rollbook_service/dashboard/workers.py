"""The processes that answer the dashboard's queries, as the server sees them.

A query may hold the GIL for seconds or run out of memory. In a process of its own, and at a lower priority, it can do
neither to ingest.
"""

import asyncio
import contextlib
import pickle
import struct
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import NamedTuple

from rollbook_service.access.callers import Caller

REQUEST = struct.Struct("<Q")  # the length of the pickle that follows
REPLY = struct.Struct("<HQ")  # an HTTP status, and the length of the body that follows

_WORKERS = 2  # so that one slow curve does not freeze the page
_MOST_WAITING = 256
_QUERY_SECONDS = 300
_IDLE_SECONDS = 600
# It takes the server's own import path: `-m` would import from the working directory, and `multiprocessing` would
# run the server's main script again.
_START = """
import os, sys
os.nice(10)
sys.path[:] = sys.argv[1:]
from rollbook_service.dashboard.{program} import main
main()
"""


class Question(NamedTuple):
    query: str
    body: bytes
    caller: Caller


Ask = Callable[[Question], Awaitable[tuple[int, bytes]]]


class Unanswered(Exception):
    """A query got no answer. The message is for the person who asked."""


class _Worker:
    """One process, started by the first query and ended when it has long had none."""

    def __init__(self, program: str, idle_seconds: float) -> None:
        self._start, self._idle_seconds = _START.format(program=program), idle_seconds
        self._process: asyncio.subprocess.Process | None = None
        self._retirement: asyncio.TimerHandle | None = None

    async def ask(self, request: bytes) -> tuple[int, bytes]:
        if self._retirement is not None:
            self._retirement.cancel()
        if self._process is None or self._process.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            # In a session of its own, Ctrl-C does not reach it. It ends when its input closes.
            command = (sys.executable, "-c", self._start, *map(str, sys.path))
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, start_new_session=True
            )
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        try:
            requests.write(REQUEST.pack(len(request)) + request)
            await requests.drain()
            status, size = REPLY.unpack(await replies.readexactly(REPLY.size))
            reply = await replies.readexactly(size)
        except BaseException:
            self._kill()  # or its late reply would be taken for the next query's
            raise
        self._retirement = asyncio.get_running_loop().call_later(self._idle_seconds, self._kill)
        return status, reply

    async def close(self) -> None:
        if (process := self._process) is not None:
            self._kill()
            await process.wait()

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()


class Workers:
    """`count` processes, each of which runs `main` of the module `program` of this package."""

    def __init__(
        self, open_book: object, program: str = "answers", count: int = _WORKERS, idle_seconds: float = _IDLE_SECONDS
    ) -> None:
        self._open_book = pickle.dumps(open_book)
        self._all = [_Worker(program, idle_seconds) for _ in range(count)]
        # The last one used is the next, so a second process starts only when two queries overlap.
        self._free: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()
        for worker in self._all:
            self._free.put_nowait(worker)
        self._waiting = 0
        self._is_closed = False

    async def ask(self, question: Question, is_abandoned: Callable[[], Awaitable[bool]]) -> tuple[int, bytes]:
        """The status and the JSON of the reply.

        Raises:
            Unanswered: Too many wait, it took too long, or its process died. The next query starts afresh.
        """
        async with self.lend(is_abandoned) as ask:
            return await ask(question)

    @contextlib.asynccontextmanager
    async def lend(
        self, is_abandoned: Callable[[], Awaitable[bool]], patience_seconds: float | None = None
    ) -> AsyncIterator[Ask]:
        """One process, for several questions in a row. It raises as `ask` does."""
        if self._waiting >= _MOST_WAITING:
            raise Unanswered("The server has too many queries waiting. Try again in a moment.")
        self._waiting += 1
        try:
            worker = await asyncio.wait_for(self._free.get(), patience_seconds)
        except asyncio.TimeoutError:
            raise Unanswered(
                f"The server is busy with {len(self._all)} others. Try again once one has ended."
            ) from None
        finally:
            self._waiting -= 1
        try:
            if await is_abandoned():
                raise Unanswered("Nobody waits for the answer any more.")
            yield partial(self._ask, worker)
        finally:
            self._free.put_nowait(worker)
            if self._is_closed:  # its process may have been starting just then
                await worker.close()

    async def _ask(self, worker: _Worker, question: Question) -> tuple[int, bytes]:
        if self._is_closed:
            raise Unanswered("The server is stopping. Try again once it is back.")
        try:
            return await asyncio.wait_for(worker.ask(pickle.dumps((self._open_book, question))), _QUERY_SECONDS)
        except asyncio.TimeoutError:
            raise Unanswered(f"The query was stopped after {_QUERY_SECONDS} s. Choose fewer runs.") from None
        except (asyncio.IncompleteReadError, OSError):
            raise Unanswered(
                "The process that reads the store ended, perhaps for lack of memory. Recording goes on. "
                "Try again, or choose fewer runs."
            ) from None

    async def close(self) -> None:
        """Queries under way end as `Unanswered`."""
        self._is_closed = True
        for worker in self._all:
            await worker.close()

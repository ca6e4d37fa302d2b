"""Answers the small batches of many writers in groups.

Threads that take turns at the GIL with every system call spend more on that than on a small batch. So one thread at a
time checks and writes a whole group, and makes way for the next group while it waits for the syncs of its own.
"""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from rollbook.v1.service_pb2 import RecordResponse
from rollbook_service.ingest.record_call import RecordCall

_GATHER_SECONDS = 0.02
_MOST_IN_A_GROUP = 32  # their syncs follow each other, while those of several groups run side by side


@dataclass(slots=True)
class _Member:
    call: RecordCall
    steps: Iterator[RecordResponse | None]
    answer: Future[RecordResponse]
    done: asyncio.Future[None]
    outcome: RecordResponse | Exception | None = None

    def advance(self) -> None:
        if self.outcome is None:
            try:
                self.outcome = next(self.steps)
            except Exception as error:
                self.outcome = error

    def finish(self) -> None:
        """Hold no journal's lock. Setting the answer of a cancelled call closes it, which may close its journal."""
        while self.outcome is None:
            self.advance()
        self.call.wake_flush()
        if isinstance(self.outcome, Exception):
            self.answer.set_exception(self.outcome)
        else:
            self.answer.set_result(self.outcome)


class Groups:
    """For one event loop."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._gathered: list[_Member] = []
        self._timer: asyncio.TimerHandle | None = None
        self._turn = threading.Lock()

    def submit(self, call: RecordCall, payload: bytes) -> tuple[Future[RecordResponse], asyncio.Future[None]]:
        """The answer of a call that is open, and what to await before it is there."""
        loop, steps = asyncio.get_running_loop(), call.answer_in_steps(payload, is_hurried=True)
        self._gathered.append(member := _Member(call, steps, Future(), loop.create_future()))
        if len(self._gathered) >= _MOST_IN_A_GROUP:
            self.start()
        elif self._timer is None:
            self._timer = loop.call_later(_GATHER_SECONDS, self.start)
        return member.answer, member.done

    def start(self) -> None:
        """Start on those that have gathered."""
        if self._timer is not None:
            self._timer.cancel()
        group, self._gathered, self._timer = self._gathered, [], None
        if group:
            self._threads.submit(self._answer, group, asyncio.get_running_loop())

    def _answer(self, group: list[_Member], loop: asyncio.AbstractEventLoop) -> None:
        # A flush and `Journals` each wait for a journal's lock while they hold their own. So whatever may wait for
        # either of them is done before the group takes its locks, or after it has released them.
        for member in group:
            member.advance()
        with contextlib.ExitStack() as locks:
            # A writer may have two calls. Whichever finds its journal in use goes by itself, afterwards.
            together = {}
            for member in group:
                journal = member.call.journal
                if journal is not None and journal not in together and journal.lock.acquire(blocking=False):
                    locks.callback(journal.lock.release)
                    together[journal] = member
            for turn in (self._turn, contextlib.nullcontext(), self._turn):
                with turn:
                    for member in together.values():
                        member.advance()
        for member in group:
            member.finish()
        loop.call_soon_threadsafe(_wake, [member.done for member in group])


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    for done in waiters:
        if not done.cancelled():
            done.set_result(None)

"""Follows whether a response is due on a gRPC call, for its reader and for a thread that is about to fork."""

import contextlib
import os
import queue
import time
import weakref
from collections.abc import Iterator

_UNASKED_SECONDS = 2.0  # the longest that a response to no request goes unread
_FORK_SECONDS = 0.5  # for how long after a response fell due forks wait for it


class Turns:
    """Keeps a call's reader out of gRPC while no response is due.

    In there it would ask for the GIL ten times a second. While it does, each instant for which the loop lets go of the
    GIL, as NumPy often does, costs the loop a system call that wakes the reader, which comes too late to take it.
    """

    def __init__(self) -> None:
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()  # wakes the reader
        self._asked = self._answered = 0  # each is written by one thread
        self._due_since = time.monotonic()
        self._has_asked_all = self._is_over = False
        _calls.add(weakref.ref(self, _calls.discard))

    @property
    def holds_up_forks(self) -> bool:
        is_due = self._answered < max(self._asked, 1) and not self._is_over
        return is_due and time.monotonic() < self._due_since + _FORK_SECONDS

    def counted(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        for request in requests:
            if self._asked <= self._answered:
                self._due_since = time.monotonic()
            self._asked += 1
            yield request
            self._news.put(None)
        self._has_asked_all = True
        self._news.put(None)

    def end(self) -> None:
        self._is_over = True
        self._news.put(None)

    def wait(self) -> None:
        """After a response: until there may be another."""
        self._answered += 1
        with contextlib.suppress(queue.Empty):
            while self._asked <= self._answered and not (self._has_asked_all or self._is_over):
                self._news.get(timeout=_UNASKED_SECONDS)


def _wait_for_quiet() -> None:
    """gRPC resumes unfinished work in a forked child, which can abort the child and break the parent's call.

    Turning off its fork support would prevent that, but would hang a child that makes gRPC calls of its own.
    """
    deadline = time.monotonic() + _FORK_SECONDS
    while time.monotonic() < deadline and any((turns := call()) and turns.holds_up_forks for call in tuple(_calls)):
        time.sleep(0.002)


_calls: "set[weakref.ref[Turns]]" = set()  # unlike a `WeakSet`, it can be copied while other threads add to it
os.register_at_fork(before=_wait_for_quiet, after_in_child=_calls.clear)

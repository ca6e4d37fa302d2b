"""Hides a bucket's latency, by making the next requests while the caller works on the answer to one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_AHEAD = 16  # requests at once; the AWS SDK keeps 25 connections


class Prefetch(Generic[_Item, _Result]):
    """The results of `work` for a list of items, which may grow. It is for one thread at a time."""

    def __init__(self, work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int = _AHEAD) -> None:
        self._ahead = min(2 * threads, _AHEAD)  # so that a thread need not wait for a slower one
        self._work = work
        self._items = items
        self._started: dict[int, Future[_Result]] = {}
        self._threads = ThreadPoolExecutor(threads, "rollbook-bucket")  # which starts none until it is given work

    def result(self, index: int) -> _Result:
        """Wait for one item's result, start on the items after it, and forget the results of all others."""
        self._started = {
            at: self._started.get(at) or self._threads.submit(self._work, self._items[at])
            for at in range(index, min(index + self._ahead, len(self._items)))
        }
        return self._started[index].result()

    def close(self) -> None:
        """Cancel the work that has not begun, without waiting for the rest."""
        self._started = {}
        self._threads.shutdown(wait=False, cancel_futures=True)

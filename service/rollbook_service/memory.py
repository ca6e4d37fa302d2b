"""The server's budget of memory, `--memory`, and the turns that work waits for when its share is used up."""

import asyncio
import contextlib
import threading
from collections import deque
from concurrent.futures import Future

from rollbook._base.limits import MIB

DEFAULT_BYTES = 1024 * MIB
LEAST_BYTES = 256 * MIB
_IDLE_BYTES = 128 * MIB  # what the process takes before it has a caller


class Grant:
    """A claim on a pool. `ready` is done once it is granted. Release it whether or not it has been."""

    def __init__(self, pool: "Pool", size: int) -> None:
        self.size = size
        self.ready: Future[None] = Future()
        self.ready.set_running_or_notify_cancel()
        self._pool = pool

    def release(self) -> None:
        self._pool.release(self)

    def __enter__(self) -> None:
        self.ready.result()

    def __exit__(self, *_: object) -> None:
        self.release()

    async def wait(self) -> None:
        """If the wait is cancelled, the claim is released."""
        try:
            if not self.ready.done():
                await asyncio.wrap_future(self.ready)
        except BaseException:
            self.release()
            raise


class Pool:
    """Grants claims in the order in which they came. One that is larger than the pool is granted when it is alone."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._granted: set[Grant] = set()
        self._waiting: deque[Grant] = deque()
        self._lock = threading.RLock()  # the collector may end a call, and so release a claim, at any moment

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def claim(self, size: int) -> Grant:
        with self._lock:
            self._waiting.append(grant := Grant(self, size))
            self._grant()
        return grant

    def claim_now(self, size: int) -> Grant | None:
        """None if it would have to wait."""
        with self._lock:
            return self.claim(size) if not self._waiting and self.used + size <= self.size else None

    def release(self, grant: Grant) -> None:
        with self._lock:
            if grant in self._granted:
                self._granted.remove(grant)
                self.used -= grant.size
            elif not grant.ready.done():
                with contextlib.suppress(ValueError):
                    self._waiting.remove(grant)
            self._grant()

    def _grant(self) -> None:
        while self._waiting and (not self._granted or self.used + self._waiting[0].size <= self.size):
            self._granted.add(grant := self._waiting.popleft())
            self.used += grant.size
            grant.ready.set_result(None)


class Memory:
    """Each kind of work has a pool of its own, so that a slow flush or a stalled reader delays no acknowledgement.

    That also rules out a deadlock: a batch goes from `staged` or `guessed` to `arriving` or `forwarding`, and from
    there to `checking`, and never back. A tenth is left for the connections.
    """

    def __init__(self, size: int = DEFAULT_BYTES) -> None:
        def share(percent: int) -> Pool:
            return Pool((size - _IDLE_BYTES) * percent // 100)

        self.size = size
        self.staged = share(8)  # portions that distant writers send ahead
        self.guessed = share(3)  # batches that were not announced, while they are awaited and read
        self.arriving = share(15)  # large batches, from before they are read until they are acknowledged
        self.forwarding = share(6)  # likewise, on their way to another replica
        self.checking = share(14)  # the copies that checking and journaling make of them
        self.flushing = share(22)
        self.reading = share(22)

    @property
    def pools(self) -> dict[str, Pool]:
        return {name: pool for name, pool in vars(self).items() if isinstance(pool, Pool)}

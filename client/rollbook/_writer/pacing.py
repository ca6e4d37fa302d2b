"""Decides when a training loop pauses, so that Rollbook's threads can have the GIL.

Python makes a thread hand over the GIL only if it has held it for some milliseconds. A loop that releases it for an
instant now and then, as NumPy does, never has to, and would starve the other threads. While one of them waits, each
such release also costs the loop the time to wake it. So it is cheaper for the loop to pause on purpose.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from rollbook._base import hooks

SEAL_SECONDS = 0.85  # between two seals, at most
LOOK_SECONDS = 0.02  # about the longest that a loop goes on before it gives way
_QUICK_LOOK_SECONDS = 0.004
_DELIVERY_SECONDS = 0.05  # from a seal to its acknowledgement, when all is well
_NAP_SECONDS = 0.00005
_SLOW_SEAL_SECONDS = 0.1

# For each running writer, a function that says whether one of its threads has work. A loop looks at all of them, since
# it could starve the threads of any run in the process.
_has_work: "dict[Pacing, Callable[[], bool]]" = {}
hooks.on_fork(in_child=_has_work.clear)


class Pacing:
    def __init__(self) -> None:
        self.sealed_at = time.monotonic()
        self._had_work = False
        self._sealing = threading.Lock()  # each seal has its own, so that an interrupted waiter cannot block the next

    @property
    def look_seconds(self) -> float:
        """How soon a loop should give way again. Threads need the GIL when a seal is due, and as its batch travels."""
        since = time.monotonic() - self.sealed_at
        if self._had_work and since < _DELIVERY_SECONDS:
            return _QUICK_LOOK_SECONDS
        return max(_QUICK_LOOK_SECONDS, min(abs(SEAL_SECONDS - since), LOOK_SECONDS))

    def give_way(self, most_seconds: float, *, to_copies: bool = False) -> None:
        """On a training thread: pause if a thread has work, and for up to `most_seconds` if a batch is being sealed.

        `to_copies` says that a seal mostly copies large arrays, which needs no GIL. Then only a slow one is waited for.
        """
        if self in _has_work and any(pacing._needs_gil(has_work()) for pacing, has_work in _has_work.copy().items()):
            time.sleep(_NAP_SECONDS)
            sealing, is_slow = self._sealing, time.monotonic() - self.sealed_at > _SLOW_SEAL_SECONDS
            if (is_slow or not to_copies) and sealing.acquire(timeout=most_seconds):
                sealing.release()

    @contextlib.contextmanager
    def running(self, has_work: Callable[[], bool]) -> Iterator[None]:
        """Enter this for as long as the background worker runs."""
        _has_work[self] = has_work
        try:
            yield
        finally:
            del _has_work[self]

    @contextlib.contextmanager
    def sealing(self) -> Iterator[None]:
        """Enter this for the part of a seal that a loop waits for."""
        with (sealing := threading.Lock()):
            self._sealing, self.sealed_at, self._had_work = sealing, time.monotonic(), True
            yield

    def _needs_gil(self, has_work: bool) -> bool:
        """Stays true for one more call after the work is done, since finishing it wakes other threads."""
        had_work, self._had_work = self._had_work, has_work
        return has_work or had_work

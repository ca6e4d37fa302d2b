"""What could not be recorded: warned about once, counted, and raised only by a strict run."""

import contextlib
import hashlib
import threading
from collections import Counter
from collections.abc import Iterator, Mapping

from rollbook._base import limits
from rollbook._base.errors import RollbookError, warn

_MOST_WARNINGS = 100


class Problems:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._in_background = threading.local()
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked child calls this too: the counts are its parent's, and the lock's holder may not exist there."""
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._pending: RollbookError | None = None

    def counts(self) -> dict[str, int]:
        # This takes no lock. A signal handler may be waiting for the caller, while the interrupted code holds the lock.
        return dict.copy(self._counts)

    def forget(self, counts: Mapping[str, int]) -> None:
        """Take off what a writer that has ended reported, so that the next does not report it again."""
        with self._lock:
            self._counts = self._counts - Counter(dict(counts))

    def notice(self, message: str, *, topic: str | None = None) -> None:
        """Warn once for each `topic`, by default each message, of something that loses nothing."""
        with self._lock:
            if (topic or message) in self._warned or len(self._warned) >= _MOST_WARNINGS:
                return
            self._warned.add(topic or message)
        warn(message)

    def lose(self, reason: str, message: str, count: int = 1, *, topic: str | None = None) -> None:
        """Count a loss under `reason`, and warn once for each `topic`, by default each reason.

        A strict run raises instead: here, or from its next call if the caller is `in_background`.
        """
        if count:
            with self._lock:
                self._counts[reason] += count
        if not self.strict:
            self.notice(message, topic=topic or reason)
        elif getattr(self._in_background, "is_set", False):
            self._pending = self._pending or RollbookError(message)
        else:
            raise RollbookError(message)

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """For Rollbook's own threads, where an exception would not reach the user."""
        self._in_background.is_set = True
        try:
            yield
        finally:
            self._in_background.is_set = False

    def raise_pending(self) -> None:
        error, self._pending = self._pending, None
        if error is not None:
            raise error

    def name(self, text: str, what: str) -> str:
        """`text`, cut short with a hash if it is beyond the limit for a name. Valid id text stays so."""
        raw = text.encode(errors="backslashreplace")
        if len(raw) <= limits.NAME_BYTES:
            return raw.decode()
        self.notice(f"{what} passes the limit of {limits.NAME_BYTES:,} bytes a name, and is kept shortened")
        return f"{raw[:900].decode(errors='ignore').lstrip('~')}...{hashlib.sha256(raw).hexdigest()[:16]}"


class Complaints:
    """Reports what `plain` could not copy of one kind of value, such as "an observation"."""

    def __init__(self, problems: Problems, what: str, reason: str, *, repr_will_do: bool = False) -> None:
        self._problems = problems
        self._what = what
        self._reason = reason
        self._repr_will_do = repr_will_do

    def kept_as_repr(self, value: object) -> None:
        message = f"{self._what} holds an object of type {type(value).__name__}, of which only the repr is kept"
        if self._repr_will_do:
            self._problems.notice(message)
        else:
            self._problems.lose(self._reason, f"{message}; pass numbers, text or arrays", topic=message)

    def lost(self, cause: str) -> None:
        message = f"{self._what} was not recorded, because {cause}. The rest is kept"
        self._problems.lose(self._reason, message, topic=f"{self._what} {cause[:12]}")

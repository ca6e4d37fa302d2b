"""Named stopwatches, whose totals are logged as metrics."""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from rollbook._base import hooks
from rollbook._base.times import now_micros
from rollbook._writer.logged import CLOCK
from rollbook._writer.session import Session
from rollbook._writer.writer import Writer

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_EMA_WEIGHT = 0.1


class Timer:
    """Times sections of code, as a context manager, as a decorator, or by `start` and `stop`. `Run.timer` makes it.

    Each thread has its own sections, and all add to the same figures. Where sections of one timer nest, as in
    recursion, each is counted, and the outer leaves out the time of the inner. A fork or an unpickled copy starts
    from zero.
    """

    def __init__(self, session: Session, name: str) -> None:
        self.name = name
        self._session = session
        self._sections = _Sections()
        hooks.notice_fork()
        self._times = _Times(
            *(session.problems.name(f"time/{name}/{of}", "a timer's name") for of in ("total", "mean"))
        )
        session.on_seal(self._times.news)

    def __repr__(self) -> str:
        return f"<rollbook.Timer {self.name!r}: {self.total:.3g} s in {self.count:,} sections>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Timer, (self._session, self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Timer":
        return self

    def __enter__(self) -> "Timer":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def timed(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            with self:
                return function(*arguments, **keywords)

        return timed

    @property
    def total(self) -> float:
        """Seconds in the sections that have ended."""
        return self._reading().total

    @property
    def count(self) -> int:
        """How many sections have ended."""
        return self._reading().sections

    @property
    def mean(self) -> float | None:
        """Seconds a section. None before the first."""
        reading = self._reading()
        return reading.total / reading.sections if reading.sections else None

    @property
    def ema(self) -> float | None:
        """Seconds a section, smoothed: the first time, after which each new one weighs 0.1. None before the first."""
        reading = self._reading()
        return reading.ema if reading.sections else None

    def start(self) -> None:
        """Begin a section in this thread."""
        self._sections.open.append([time.perf_counter(), 0.0])

    def stop(self) -> float:
        """End this thread's latest section, and return the seconds that it adds to `total`."""
        now, sections, session = time.perf_counter(), self._sections.open, self._session.current
        if session is not self._session:
            self._session = session
            session.on_seal(self._times.news)
        if not sections:
            message = f"the timer {self.name!r} was stopped, but is not running in this thread; call start() first"
            session.problems.lose("timings", message)
            return 0.0
        began, inner = sections.pop()
        if sections:
            sections[-1][1] += now - began
        seconds = max(now - began - inner, 0.0)
        self._times.add(seconds, session.clock.value)
        if not session.refuses("a timing"):
            session.writer()  # in a fork or a copy, this may be the first thing that is recorded
        return seconds

    def _reading(self) -> "_Reading":
        hooks.notice_fork()
        return self._times.reading


class _Sections(threading.local):
    def __init__(self) -> None:
        self.open: list[list[float]] = []  # when each began, and the seconds in sections within it


class _Reading(NamedTuple):
    total: float = 0.0
    sections: int = 0
    ema: float = 0.0
    step: int = 0
    micros: int = 0  # when the clock was at that step


class _Times:
    """What the background worker sees of a timer. It must not hold the session, or that would never be freed."""

    def __init__(self, total_name: str, mean_name: str) -> None:
        self._names = total_name, mean_name
        self.start_afresh()
        _all_times.add(self)

    def start_afresh(self) -> None:
        self.reading = self._logged = _Reading()  # replaced whole, so that it is read without the lock
        self._lock = threading.RLock()

    def add(self, seconds: float, step: int) -> None:
        with self._lock:
            total, sections, ema, *_ = self.reading
            ema = ema + _EMA_WEIGHT * (seconds - ema) if sections else seconds
            self.reading = _Reading(total + seconds, sections + 1, ema, step, now_micros())

    def news(self, writer: Writer, closing: bool) -> list[Any]:
        """The metrics to log, if a section has ended since the last ones."""
        reading = self.reading
        if reading is self._logged:
            return []
        self._logged = reading
        (total, mean), step, at = self._names, reading.step, reading.micros
        return [total, step, CLOCK, reading.total, at, mean, step, CLOCK, reading.total / reading.sections, at]


def _after_fork() -> None:
    for times in _all_times:
        times.start_afresh()


_all_times: "weakref.WeakSet[_Times]" = weakref.WeakSet()
hooks.on_fork(in_child=_after_fork)

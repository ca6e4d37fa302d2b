"""The status line of `progress=True`. The background worker draws it, so it costs a step nothing."""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable
from typing import Any

from rollbook._writer.clock import Clock
from rollbook._writer.session import Session
from rollbook._writer.writer import Writer

_RATE_WEIGHT = 0.02
_REDRAW_SECONDS = 0.5


def show_progress(session: Session) -> None:
    """Keep a status line on standard error, if that is a terminal."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None, closed, or no real file
        if sys.stderr.isatty():
            session.on_seal(Progress(sys.stderr.fileno(), session.clock).draw)


class Progress:
    def __init__(self, terminal: int, clock: Clock, now: Callable[[], float] = time.monotonic) -> None:
        self._terminal = terminal
        self._clock = clock
        self._now = now
        self._process = os.getpid()
        self._at, self._steps = now(), clock.value
        self._rate: float | None = None

    def draw(self, writer: Writer, closing: bool) -> list[Any]:
        """A `SealHook` that logs nothing. Forks leave the line to their parent."""
        now, delivery = self._now(), writer.delivery
        is_due = now - self._at >= _REDRAW_SECONDS
        if delivery is None or os.getpid() != self._process or not (is_due or closing):
            return []
        if is_due or self._rate is None:
            self._measure(now)
        parts = [f"{delivery.status.episodes:,} episodes", f"{self._clock.value:,} steps"]
        if self._rate is not None:
            parts.append(f"{self._rate:,.{0 if self._rate >= 100 else 1}f} steps/s")
        if delivery.recent_score is not None:
            label = "transformed reward" if delivery.transformed_streams else "score"
            parts.append(f"{label} {delivery.recent_score:.5g}")
        self._write("rollbook: " + " | ".join(parts), "\n" if closing else "")
        return []

    def _measure(self, now: float) -> None:
        clock = self._clock.value
        steps, seconds = clock - self._steps, now - self._at
        self._at, self._steps = now, clock
        # The wait for the first step must not count as a rate of 0, which smoothing would take minutes to forget.
        if seconds > 0 and steps >= (1 if self._rate is None else 0):
            rate = steps / seconds
            self._rate = rate if self._rate is None else self._rate + _RATE_WEIGHT * (rate - self._rate)

    def _write(self, line: str, end: str) -> None:
        # The background worker must never wait: neither for a paused terminal, nor for the lock of `sys.stderr`, which
        # the code that a signal interrupts may hold. If the terminal has gone, only this line is lost.
        with contextlib.suppress(OSError, ValueError):
            width = os.get_terminal_size(self._terminal).columns or 80
            if select.select([], [self._terminal], [], 0)[1]:
                os.write(self._terminal, f"\r{line[: width - 1]}\x1b[K{end}".encode())

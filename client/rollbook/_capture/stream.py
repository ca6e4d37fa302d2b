"""One stream: the pad that a recorder fills, and the track that the sealing thread empties it into."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rollbook._base import hooks
from rollbook._base.problems import Problems
from rollbook._capture.pad import Pad
from rollbook._columns.column import Array
from rollbook._episodes.tape import CLOCK, EVENT, TIME, WIDTH, Close, Padded, event_record
from rollbook._writer.clock import ClockSampler


class Track(Protocol):
    @property
    def done(self) -> bool:
        """Whether every lane has met `episodes_per_lane`."""

    def translate(self, tape: list[Any]) -> None:
        """Account for the next stretch of tape."""


class Stream(Pad):
    def __init__(self, recorder: object, track: Track, problems: Problems, last: tuple[Any, ...] | None) -> None:
        """`last` is the recorder's latest reset or step, in the stream before this one."""
        super().__init__()
        self.last = last
        self.stretch_calls = sys.maxsize  # about how many calls make a batch
        self.retired = False  # nothing reads the tape any more, so the recorder needs a new stream
        self.track = track
        self.feed: Callable[[Stream], None] | None = None  # puts on the tape what its recorder holds in another form
        self._recorder = weakref.ref(recorder)
        self._problems = problems
        _streams.add(self)

    @property
    def is_abandoned(self) -> bool:
        """Whether its recorder is gone, as an evaluation env is that nobody closes."""
        return self._recorder() is None

    def retire(self) -> None:
        self.retired, self.room = True, 0

    def drain(self, sampler: ClockSampler | None, closing: tuple[int, float] | None = None) -> float:
        """Translate what is on the tape, and then a `Close` at the clock and time in `closing`.

        Returns the time of the latest call that was no `close`, or 0.
        """
        if self.feed is not None:
            self.feed(self)
        tape, rows = self.take()
        if sampler is not None:
            sampler.note_calls(tape[TIME::WIDTH], tape[CLOCK::WIDTH])
            if len(rows):
                sampler.note_calls(rows["time"], rows["clock"])
        starts = range(len(tape) - WIDTH, -1, -WIDTH)
        latest: float = next((tape[at + TIME] for at in starts if not isinstance(tape[at + EVENT], Close)), 0.0)
        if closing is not None:
            tape += event_record(Close(), *closing)
        calls_done = rows_done = 0
        try:
            for calls_so_far, rows_so_far in _cuts(len(tape) // WIDTH, rows, self.stretch_calls):
                length, own = (calls_so_far - calls_done) * WIDTH, rows[rows_done:rows_so_far]
                padded = event_record(Padded(own, calls_done), 0, 0) if len(own) else ()
                self.track.translate([*padded, *tape[:length]])
                del tape[:length]
                calls_done, rows_done = calls_so_far, rows_so_far
        except Exception as error:  # whatever it is, the other streams and the training loop go on
            calls = len(tape) // WIDTH + len(rows) - rows_done
            message = f"{calls:,} calls could not be recorded ({error!r}); please report this"
            self._problems.lose("steps (internal error)", message, calls)
        return max(latest, float(rows["time"][-1])) if len(rows) else latest


def _cuts(calls: int, rows: Array, most: int) -> list[tuple[int, int]]:
    """How many of a tape's `calls` and of the `rows` among them lie before the end of each stretch.

    A backlog goes in stretches, which fit the processor's cache and let the first batch leave early.
    """
    total = calls + len(rows)
    if total <= most:
        return [(calls, len(rows))] if total else []
    places = rows["calls_before"] + np.arange(len(rows)) if len(rows) else np.empty(0)
    ends = [*range(most, total, most), total]
    return [(end - count, count) for end, count in zip(ends, np.searchsorted(places, ends).tolist(), strict=True)]


def _drop_inherited() -> None:
    """What is on a forked child's pads is its parent's to send."""
    for stream in _streams:
        stream.retire()
        stream.take()


_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()
hooks.on_fork(in_child=_drop_inherited)

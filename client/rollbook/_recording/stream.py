"""One stream: the tape that a recorder fills, and the track that the sealing thread empties it into."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from rollbook._recording import pad
from rollbook._recording.problems import Problems
from rollbook._recording.tape import EVENT, TIME, WIDTH, Close, Padded, event_record


class Track(Protocol):
    @property
    def done(self) -> bool:
        """Whether every lane has met `episodes_per_lane`."""

    def translate(self, tape: list[Any]) -> None:
        """Account for the next stretch of tape."""


class Stream:
    def __init__(self, recorder: object, track: Track, problems: Problems) -> None:
        self.tape: list[Any] = []
        self.pad = bytearray()
        self.shortcut: pad.Shortcut | None = None  # set while compiled code may write to the pad
        self.room = 0  # the calls that the recorder may add before it asks for more
        self.stretch_calls = sys.maxsize // WIDTH  # about how many calls make a batch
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

    def drain(self, closing: tuple[int, float] | None = None) -> float:
        """Translate what is on the tape, and then a `Close` at the clock and time in `closing`.

        Returns the time of the latest call that was no `close`, or 0.
        """
        if self.feed is not None:
            self.feed(self)
        padded, tape = pad.take(self.pad, self.tape)
        starts, padded_calls = range(len(tape) - WIDTH, -1, -WIDTH), 0
        latest: float = next((tape[at + TIME] for at in starts if not isinstance(tape[at + EVENT], Close)), 0.0)
        if padded and self.shortcut:
            rows = pad.rows_of(padded, self.shortcut.arrays)
            padded_calls, latest = len(rows) - 1, max(latest, float(rows["time"][-1]))
            tape[:0] = event_record(Padded(rows), 0, 0)
        if closing is not None:
            tape += event_record(Close(), *closing)
        try:
            # A backlog goes in stretches, which fit the processor's cache and let the first batch leave early.
            stretch = len(tape) if padded else self.stretch_calls * WIDTH
            while tape:
                self.track.translate(tape[:stretch])
                del tape[:stretch]
        except Exception as error:  # whatever it is, the other streams and the training loop go on
            calls = len(tape) // WIDTH + padded_calls
            message = f"{calls:,} calls could not be recorded ({error!r}); please report this"
            self._problems.lose("steps (internal error)", message, calls)
        return latest


def _drop_inherited() -> None:
    """What is on a forked child's tapes is its parent's to send."""
    for stream in _streams:
        stream.retire()
        stream.tape.clear()
        stream.pad.clear()


_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_drop_inherited)

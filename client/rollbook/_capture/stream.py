"""One stream: the buffer that a recorder fills, and the splitter into which the background worker empties it."""

import itertools
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from rollbook._base import hooks
from rollbook._base.problems import Problems
from rollbook._capture.buffer import StepBuffer
from rollbook._capture.buffer_reader import Chunk
from rollbook._capture.row_layout import RowLayout
from rollbook._episodes.events import Close, Position
from rollbook._writer.clock import Clock, ClockSampler


class Reader(Protocol):
    def read(self, chunk: Chunk) -> Iterable[Any]:
        """What the splitter takes."""

    def position(self, chunk: Chunk) -> Position:
        """After the one call in `chunk`."""


class Splitter(Protocol):
    @property
    def done(self) -> bool:
        """Whether every lane has met `episodes_per_lane`."""

    def add(self, calls: Any) -> None:
        """Find the episodes in the next calls, and hand their rows to the accumulator."""


class Stream:
    def __init__(
        self,
        recorder: object,
        reader: Reader,
        splitter: Splitter | None,
        clock: Clock,
        ticks: int,
        problems: Problems,
        layout: RowLayout,
        position: Position | None,
    ) -> None:
        """A step adds `ticks` to the clock. With no `splitter` it is born retired, and only keeps `position`."""
        self.splitter = splitter
        self.retired = splitter is None  # nothing drains it any more, so the recorder needs a new stream
        self.chunk_calls = sys.maxsize  # about how many calls make a batch
        self.feed: Callable[[bool], Any] | None = None  # gives a further event or None, and is told of the last drain
        self._recorder = weakref.ref(recorder)
        self._reader = reader
        self._clock = clock
        self._ticks = ticks
        self._problems = problems
        self._event_keys = itertools.count(-1, -1)  # a buffer's own keys are positive
        self._buffers: deque[tuple[RowLayout, StepBuffer]] = deque()  # the worker drops the older ones
        self._add_buffer(layout, position)
        _streams.add(self)

    @property
    def is_abandoned(self) -> bool:
        return self._recorder() is None

    @property
    def position(self) -> Position | None:
        """None if no lane is in an episode or about to begin one, as after `close`."""
        if self.buffer.calls == self._position_at:
            return self._position
        row, aside = self.buffer.latest()
        rows = np.frombuffer(row or b"", self.layout.row_type)
        return self._reader.position(Chunk(self.layout, rows, {int(rows["key"][0]): aside or ()}))

    @position.setter
    def position(self, position: Position | None) -> None:
        self._position, self._position_at = position, self.buffer.calls

    def change_layout(self, layout: RowLayout) -> None:
        """Later calls go into a new buffer, which has no room yet."""
        self._add_buffer(layout, self.position)

    def add_event(self, event: Any, at: tuple[int, float] | None = None) -> None:
        """Add a call that has only an event, at a count of steps and a time. Any thread may, and it never waits."""
        (layout, buffer), key = self._buffers[-1], next(self._event_keys)
        buffer.aside[key] = (event,)
        buffer.append(layout.event_row(*at or (self._clock.value, time.time()), key))

    def retire(self) -> None:
        self.retired, self.buffer.room = True, 0

    def drain(self, sampler: ClockSampler | None, closing: tuple[int, float] | None = None) -> float:
        if self.feed is not None and (event := self.feed(closing is not None)) is not None:
            self.add_event(event)
        if closing is not None:
            self.add_event(Close(), closing)
        latest, buffers = 0.0, self._buffers.copy()
        for layout, buffer in buffers:
            rows = np.frombuffer(buffer.take(), layout.row_type)
            # A backlog goes in chunks, which fit the processor's cache and let the first batch leave early.
            for start in range(0, len(rows), chunk_calls := self.chunk_calls):
                own = rows[start : start + chunk_calls]
                chunk = Chunk(layout, own, {key: buffer.aside.pop(key) for key in own["key"][own["key"] != 0].tolist()})
                if len(recorded := _before_closes(chunk)):
                    latest = float(recorded["time"][-1])
                    if sampler is not None:
                        sampler.note_calls(recorded["time"], recorded["clock"])
                self._split(chunk)
        for _ in range(len(buffers) - 1):
            self._buffers.popleft()
        return latest

    def forget_inherited(self) -> None:
        """In a forked child: the calls so far are its parent's to send."""
        self.retire()
        for _, buffer in self._buffers:
            buffer.take()
            buffer.aside.clear()

    def _add_buffer(self, layout: RowLayout, position: Position | None) -> None:
        self.layout = layout
        self.buffer = StepBuffer(layout, self._clock.cell, self._ticks, 0 if hooks.sees_forks() else os.getpid())
        self.position = position
        self._buffers.append((layout, self.buffer))

    def _split(self, chunk: Chunk) -> None:
        assert self.splitter is not None
        try:
            for calls in self._reader.read(chunk):
                self.splitter.add(calls)
        except Exception as error:  # whatever it is, the other streams and the training loop go on
            message = f"{len(chunk.rows):,} calls could not be recorded ({error!r}); please report this"
            self._problems.lose("steps (internal error)", message, len(chunk.rows))


def _before_closes(chunk: Chunk) -> Any:
    """Its rows, without the closes at their end. Those record nothing, and may come long after the last step."""
    count, keys = len(chunk.rows), chunk.rows["key"]
    while count and keys[count - 1] and isinstance(chunk.aside[keys[count - 1]][0], Close):
        count -= 1
    return chunk.rows[:count]


def _forget_inherited() -> None:
    for stream in _streams:
        stream.forget_inherited()


_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()
hooks.on_fork(in_child=_forget_inherited)

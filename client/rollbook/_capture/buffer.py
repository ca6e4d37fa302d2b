"""The step buffer, in which a stream's calls wait for the background worker.

Each call is one row of fixed width. A value that has the form of its field is written into the row. Any other is
kept *aside*, under a key that the row holds. The training thread adds rows and the worker takes them, with no lock.

`_buffer.c` is a quicker twin of this class. Between two steps of an env all code is cold, and Python's then costs
several times what it does in a loop of its own.
"""

import os
import struct
from collections.abc import MutableSequence
from time import time
from typing import TYPE_CHECKING, Any

from rollbook._base import compiled
from rollbook._capture.row_layout import ASIDE, HEAD, RowLayout

NO_ROOM = -1
_UNFIT = (KeyError, ValueError, OverflowError, struct.error)


class StepBuffer:
    def __init__(self, layout: RowLayout, clock: MutableSequence[int], ticks: int, pid: int) -> None:
        """A step adds `ticks` to the one number in `clock`. Unless `pid` is 0, any other process finds no room."""
        self.room = 0  # the calls that it takes before the recorder has to look at the backlog
        self.calls = 0  # that `add` has taken
        self.aside: dict[int, tuple[Any, ...]] = {}  # whoever takes a row removes its entry
        self._layout, self._packers = layout, layout.packers
        self._clock, self._ticks, self._pid = clock, ticks, pid
        self._data = bytearray()
        self._latest: tuple[bytes | None, tuple[Any, ...] | None] = (None, None)

    @property
    def held_bytes(self) -> int:
        return len(self._data)

    def add(self, is_aside: int, *values: Any) -> int:
        """Add a call, given as the fields of a `Call`. One that has no event is a step, and moves the clock.

        `is_aside` has a bit for each value that is the recorder's own copy, and is kept as it is. So is an event.

        Returns:
            0 if it was added. Otherwise `NO_ROOM`, or a bit for each value that does not have its field's form.
        """
        if self.room <= 0 or (self._pid and self._pid != os.getpid()):
            return NO_ROOM
        aside, ticks = None, self._ticks
        if values[0] is not None:
            is_aside, ticks = is_aside | 1, 0
        try:
            if is_aside:
                aside = tuple([value if is_aside >> field & 1 else None for field, value in enumerate(values)])
                parts = [self._packed(field, value, is_aside) for field, value in enumerate(values)]
            else:
                parts = [packers[type(value)](value) for packers, value in zip(self._packers, values)]  # noqa: B905
        except _UNFIT:
            return sum(1 << field for field, value in enumerate(values) if not self._fits(field, value, is_aside))
        self.room -= 1
        self.calls = key = self.calls + 1
        if aside is not None:
            self.aside[key] = aside
        clock = self._clock
        clock[0] += ticks
        row = (HEAD.pack(clock[0], time(), key if aside else 0) + b"".join(parts)).ljust(self._layout.row_bytes, b"\0")
        self._latest = row, aside
        self._data += row
        return 0

    def append(self, row: bytes) -> None:
        """Add a row that is already made. It needs no room, and is no call of `add`."""
        self._data += row

    def latest(self) -> tuple[bytes | None, tuple[Any, ...] | None]:
        """The row of the latest call of `add` and what it set aside, even if it has been taken."""
        return self._latest

    def take(self) -> bytearray:
        """Remove the rows so far, while another thread may be adding more."""
        taken = self._data[:]
        del self._data[: len(taken)]
        return taken

    def _packed(self, field: int, value: Any, is_aside: int) -> bytes:
        if is_aside >> field & 1 and value is not None:
            return bytes([ASIDE]) + bytes(self._layout.forms[field].size)
        return self._packers[field][type(value)](value)

    def _fits(self, field: int, value: Any, is_aside: int) -> bool:
        try:
            self._packed(field, value, is_aside)
        except _UNFIT:
            return False
        return True


if not TYPE_CHECKING and (_twin := compiled.load("_capture._buffer")):
    StepBuffer = _twin.StepBuffer

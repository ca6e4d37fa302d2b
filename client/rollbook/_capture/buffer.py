"""The step buffer, in which a stream's calls wait for the background worker.

Each call is one row of fixed width. A value that has the form of its field is written into the row. Any other is
kept *aside*, under a key that the row holds. The training thread adds rows and the worker takes them, with no lock.

`_buffer.c` is a quicker twin of this class. Between two steps of an env all code is cold, and Python's then costs
several times what it does in a loop of its own.
"""

import os
from collections.abc import MutableSequence
from time import time
from typing import TYPE_CHECKING, Any

from rollbook._base import compiled
from rollbook._capture.packers import UNFIT, RowPackers, value_packer
from rollbook._capture.row_layout import ABSENT, ASIDE, HEAD, IN_ROW, RowLayout

NO_ROOM = -1
_MOST_BLANK_BYTES = 256  # a step with None for a wider field does not fit, so that the layout is learned anew


class StepBuffer:
    def __init__(self, layout: RowLayout, clock: MutableSequence[int], ticks: int, pid: int) -> None:
        """A step adds `ticks` to the one number in `clock`. Unless `pid` is 0, any other process finds no room."""
        self.room = 0  # the calls that it takes before the recorder has to look at the backlog
        self.calls = 0  # that `add` has taken
        self.aside: dict[int, tuple[Any, ...]] = {}  # whoever takes a row removes its entry
        self._packers = RowPackers(layout.forms)
        self._fields = [(value_packer(form), bytes(form.size)) for form in layout.forms]
        self._row_bytes = layout.row_bytes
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
        clock, is_aside = self._clock, is_aside | (values[0] is not None)
        key, ticks = self.calls + 1 if is_aside else 0, self._ticks if values[0] is None else 0
        count = clock[0] + ticks
        try:
            row = self._packers[is_aside](count, key, *values)
        except UNFIT:
            row = None
        if row is None:
            body, unfit = self._pack_fields(is_aside, values)
            if unfit:
                return unfit
            row = (HEAD.pack(count, time(), key) + body).ljust(self._row_bytes, b"\0")
        aside = None
        if key:
            aside = values
            if ~(is_aside | 1) & (1 << len(values)) - 1:  # some are in the row
                aside = tuple([value if is_aside >> at & 1 else None for at, value in enumerate(values)])
            self.aside[key] = aside
        clock[0] += ticks  # other threads' recorders may have moved it since
        self.room -= 1
        self.calls += 1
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

    def _pack_fields(self, is_aside: int, values: tuple[Any, ...]) -> tuple[bytes, int]:
        """A row without its head, and a bit for each value that does not fit."""
        body, unfit = bytearray(), 0
        for field, (value, (pack, blank)) in enumerate(zip(values, self._fields, strict=False)):
            if value is None or is_aside >> field & 1:
                body.append(ABSENT if value is None else ASIDE)
                body += blank
                unfit |= (not is_aside and len(blank) > _MOST_BLANK_BYTES) << field
                continue
            try:
                packed = pack(value)
            except UNFIT:
                packed = None
            if packed is None:
                unfit |= 1 << field
            else:
                body.append(IN_ROW)
                body += packed
        return bytes(body), unfit


if not TYPE_CHECKING and (_twin := compiled.load("_capture._buffer")):
    StepBuffer = _twin.StepBuffer

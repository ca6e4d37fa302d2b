"""The forms in which a lane track reads events: calls on the tape, a pad's rows, both, and the steps of an `extend`.

Events count from 1. A *row* is one lane's agent in one event, counted through all the events from event 0.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, Protocol

import numpy as np

from rollbook._columns.batched import row_of, stacked
from rollbook._columns.column import Array, numbers
from rollbook._columns.combine import Variants, merge, take
from rollbook._columns.infer import columns_of
from rollbook._columns.layout import Join
from rollbook._episodes import tape as items
from rollbook._episodes.packing import Packing
from rollbook._episodes.tape import BARE_RESET, WIDTH, Steps, VectorStep

_FIELDS = {items.ACTION: "action", items.REWARD: "reward", items.CLOCK: "clock", items.TIME: "time"}
_FIELDS |= {items.TERMINATED: "terminated", items.TRUNCATED: "truncated"}
_FEW = 64  # entries among others, which are quicker to copy around than to place one by one


class Stretch(Protocol):
    size: int  # of events, event 0 included
    marks: dict[int, Any]  # the EVENT of those that have one, but for `BARE_RESET`
    is_step: Array  # for each event: whether it is a step. One that is none, and has no mark, is a bare reset

    def obs(self) -> Variants:
        """The observations of the events after event 0."""

    def values(self, item: int) -> Variants:
        """The ACTION, REWARD or INFO of the steps."""

    def flags(self, item: int) -> Array:
        """The TERMINATED or TRUNCATED of the steps."""

    def numbers(self, item: int, events: Array) -> Array:
        """The CLOCK or TIME of each of `events`; 0 for event 0."""

    def has_info(self) -> Array:
        """For each event, whether it has an info."""

    def infos(self, event: int, rows: range) -> list[Any] | None:
        """The infos in some of an event's own rows, or None if it has no info."""

    def final_obs(self, rows: Array) -> Variants:
        """What was given as `final_obs` in these rows."""


class Calls:
    def __init__(self, tape: list[Any], width: int, packing: Packing | None) -> None:
        """`packing` is for a single recorder, whose tape holds plain values and not batched ones."""
        marks = tape[items.EVENT :: WIDTH]
        self.size = len(marks) + 1
        self.marks = {}
        self._is_step = [True] * len(marks)
        for at in compress(range(len(marks)), marks):
            self._is_step[at] = isinstance(marks[at], VectorStep)
            if marks[at] is not BARE_RESET:
                self.marks[at + 1] = marks[at]
        self.is_step = _bools([False, *self._is_step])
        infos = tape[items.INFO :: WIDTH]
        self._with_info = list(compress(range(1, self.size), infos)) if any(infos) else []
        self._tape = tape
        self._width = width
        self._packing = packing

    def obs(self) -> Variants:
        values = self._tape[items.OBS :: WIDTH]
        return self._columns(values) if self._packing is None else self._packing.columns(values)

    def values(self, item: int) -> Variants:
        if item == items.INFO and not self._with_info:
            return []
        return self._columns(self._of_steps(item), item == items.INFO)

    def flags(self, item: int) -> Array:
        flags = self._of_steps(item)
        return np.array(flags, bool) if self._packing is None else _bools(flags)

    def numbers(self, item: int, events: Array) -> Array:
        if len(events) >= self.size:
            found: Array = np.array([0, *self._tape[item::WIDTH]])[events]
            return found
        places = ((events - 1) * WIDTH + item).tolist()
        return np.where(events > 0, list(map(self._tape.__getitem__, places)) if self._tape else 0, 0)

    def has_info(self) -> Array:
        has_info = np.zeros(self.size, bool)
        has_info[self._with_info] = True
        return has_info

    def infos(self, event: int, rows: range) -> list[Any] | None:
        info = self._tape[(event - 1) * WIDTH + items.INFO]
        if info is None:
            return None
        return [row_of(info, row, True) for row in rows] if self._packing is None else [info]

    def final_obs(self, rows: Array) -> Variants:
        if not self.marks:
            return []
        cells = (divmod(row, self._width) for row in rows.tolist())
        return columns_of([row_of(getattr(self.marks.get(event), "final_obs", None), row) for event, row in cells])

    def _of_steps(self, item: int) -> list[Any]:
        return list(compress(self._tape[item::WIDTH], self._is_step))

    def _columns(self, values: Sequence[Any], info: bool = False) -> Variants:
        return stacked(values, self._width, info) if self._packing is None else columns_of(values, info)


class Rows:
    def __init__(self, rows: Array) -> None:
        """`rows` are a pad's."""
        self.size = len(rows) + 1
        self.marks: dict[int, Any] = {}
        self.is_step: Array = np.concatenate([[False], rows["is_step"]])
        self._rows = rows

    def obs(self) -> Variants:
        return [numbers(self._flat("obs"))]

    def values(self, item: int) -> Variants:
        if item == items.INFO or not len(values := self._of_steps(item)):
            return []
        return [numbers(values.astype(np.float64, copy=False) if item == items.REWARD else values)]

    def flags(self, item: int) -> Array:
        return self._of_steps(item)

    def numbers(self, item: int, events: Array) -> Array:
        return np.where(events > 0, self._rows[_FIELDS[item]][events - 1], 0)

    def has_info(self) -> Array:
        return np.zeros(self.size, bool)

    def infos(self, event: int, rows: range) -> list[Any] | None:
        return None

    def final_obs(self, rows: Array) -> Variants:
        return []

    def _of_steps(self, item: int) -> Array:
        values = self._flat(_FIELDS[item])
        return values if self.is_step[1:].all() else values.compress(self.is_step[1:], axis=0)  # only one lane resets

    def _flat(self, name: str) -> Array:
        """With a row for each lane and agent."""
        values = self._rows[name]
        # As one item for each row, the copy is no loop over each value's few elements.
        whole = values.reshape(len(values), -1).view(f"V{values.nbytes // len(values)}").copy()
        return whole.view(values.dtype).reshape(-1, *values.shape[self._rows["reward"].ndim :])


class Interleaved:
    def __init__(self, calls: Calls, rows: Rows, calls_before: Array, width: int) -> None:
        """The `calls` of the tape, and among them the `rows` of the pad."""
        self.size = calls.size + rows.size - 1
        self._calls = calls
        self._rows = rows
        self._width = width
        self._is_row = np.zeros(self.size, bool)
        self._is_row[np.arange(1, rows.size) + calls_before] = True
        self._call_events = np.flatnonzero(~self._is_row)
        self.is_step = _woven(self._is_row, rows.is_step[1:], calls.is_step)
        self._step_is_row = np.repeat(self._is_row[self.is_step], width)
        self.marks = {int(self._call_events[event]): mark for event, mark in calls.marks.items()}

    def obs(self) -> Variants:
        return _merged(np.repeat(self._is_row[1:], self._width), self._rows.obs(), self._calls.obs())

    def values(self, item: int) -> Variants:
        return _merged(self._step_is_row, self._rows.values(item), self._calls.values(item))

    def flags(self, item: int) -> Array:
        return _woven(self._step_is_row, self._rows.flags(item), self._calls.flags(item).ravel())

    def numbers(self, item: int, events: Array) -> Array:
        is_row, calls = self._is_row[events], self._latest_call(events)
        own = self._rows.numbers(item, (events - calls)[is_row])
        return _woven(is_row, own, self._calls.numbers(item, calls[~is_row]))

    def has_info(self) -> Array:
        return _woven(self._is_row, self._rows.has_info()[1:], self._calls.has_info())

    def infos(self, event: int, rows: range) -> list[Any] | None:
        return None if self._is_row[event] else self._calls.infos(int(self._latest_call(event)), rows)

    def final_obs(self, rows: Array) -> Variants:
        events, cells = np.divmod(rows, self._width)
        in_calls = np.where(self._is_row[events], 0, self._latest_call(events))  # event 0 has none
        return self._calls.final_obs(in_calls * self._width + cells)

    def _latest_call(self, events: Array | int) -> Array:
        """Up to each of `events`, as `Calls` counts it."""
        return np.asarray(np.searchsorted(self._call_events, events, "right") - 1)


class Extension:
    def __init__(self, record: Sequence[Any], width: int) -> None:
        """`record` is a call on the tape whose EVENT is `Steps`."""
        self._steps: Steps = record[items.EVENT]
        self.size = self._steps.count + 1
        self.marks: dict[int, Any] = {}
        self.is_step: Array = np.arange(self.size) > 0
        self._record = record
        self._width = width
        self._rows = self._steps.count * width

    def obs(self) -> Variants:
        pieces, start = [], 0
        for count, batched in self._record[items.OBS]:
            pieces += [(start, variant) for variant in stacked([batched], count * self._width)]
            start += count * self._width
        return merge(pieces, self._rows, Join.EXACT)

    def values(self, item: int) -> Variants:
        return stacked([self._record[item]], self._rows, item == items.INFO)

    def flags(self, item: int) -> Array:
        flags: Array = self._record[item]
        return flags

    def numbers(self, item: int, events: Array) -> Array:
        earlier = (self._steps.count - events) * (self._steps.ticks if item == items.CLOCK else 0)
        return np.where(events > 0, self._record[item] - earlier, 0)

    def has_info(self) -> Array:
        return self.is_step & bool(self._record[items.INFO])

    def infos(self, event: int, rows: range) -> list[Any] | None:
        info = self._record[items.INFO]
        return None if info is None else [row_of(info, (event - 1) * self._width + row, True) for row in rows]

    def final_obs(self, rows: Array) -> Variants:
        return take(stacked([self._steps.final_obs], self._rows), rows - self._width)


def _woven(is_first: Array, first: Array, second: Array) -> Array:
    """The entries of `first` where `is_first` is set, and those of `second` elsewhere."""
    places = np.flatnonzero(~is_first)
    if len(places) > _FEW:
        woven = np.empty((len(is_first), *first.shape[1:]), first.dtype)
        woven[np.flatnonzero(is_first)], woven[places] = first, second
        return woven
    between = np.split(first, places - np.arange(len(places)))
    parts = [part for at in range(len(places)) for part in (between[at], second[at : at + 1])]
    return np.concatenate([*parts, between[-1]], dtype=first.dtype, casting="unsafe")


def _merged(is_first: Array, first: Variants, second: Variants) -> Variants:
    """As `_woven`, for values that may differ in type."""
    size = len(is_first)
    if len(first) == len(second) == 1 and first[0].layout == second[0].layout and second[0].present is None:
        return [numbers(_woven(is_first, first[0].data, second[0].data))]
    pieces = [part.spread(np.flatnonzero(is_first), size) for part in first]
    pieces += [part.spread(np.flatnonzero(~is_first), size) for part in second]
    return merge([(0, piece) for piece in pieces], size, Join.EXACT) if first else pieces


def _bools(flags: list[bool]) -> Array:
    return np.frombuffer(bytes(flags), bool)  # four times as fast as `np.array`

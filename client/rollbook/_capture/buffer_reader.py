"""Reads the rows of a step buffer, on the background worker, into the calls that a splitter takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from rollbook._capture.blocks import StepBlock
from rollbook._capture.forms import Form, FormKind
from rollbook._capture.row_layout import ABSENT, ASIDE, IN_ROW, RowLayout
from rollbook._columns.batched import Shape, row_of, stacked
from rollbook._columns.column import Array, numbers, ranges
from rollbook._columns.combine import Variants, merge
from rollbook._columns.infer import columns_of, join_mode
from rollbook._episodes.events import BARE_RESET, FIELD_TYPES, Autoreset, Call, Calls, Observe, Position, VectorStep
from rollbook._protocol.tables import INFO_COLUMNS, ColumnType

_FLAGS = ("terminated", "truncated")
_STEP_VALUES = [name for name in Call._fields if name not in ("event", "obs", *_FLAGS)]


@dataclass
class Chunk:
    """Consecutive rows of one buffer."""

    layout: RowLayout
    rows: Array  # of the layout's `row_type`
    aside: dict[int, tuple[Any, ...]]

    def __getitem__(self, rows: slice) -> "Chunk":
        return Chunk(self.layout, self.rows[rows], self.aside)

    def form(self, field: str) -> Form:
        return self.layout.forms[Call._fields.index(field)]

    def state(self, field: str) -> Array:
        state: Array = self.rows[f"{field} state"]
        return state

    def values_aside(self, field: str, rows: Array) -> list[Any]:
        index = Call._fields.index(field)
        return [self.aside[key][index] for key in self.rows["key"][rows].tolist()]


class AgentReader:
    """An agent recorder sets all its values aside."""

    def read(self, chunk: Chunk) -> Iterator[list[tuple[Call, int, float]]]:
        """Each call, with the count of steps and the time."""
        heads = zip(*(chunk.rows[name].tolist() for name in ("key", "clock", "time")), strict=True)
        yield [(Call(*chunk.aside[key]), clock, time) for key, clock, time in heads]

    def position(self, chunk: Chunk) -> Position:
        (call,) = (Call(*values) for values in chunk.aside.values())
        return Position({} if isinstance(call.event, Observe) else call.obs)


class LaneReader:
    def __init__(self, shape: Shape | None) -> None:
        """`shape` is that of a vector recorder's values. A single recorder has none."""
        self._shape = shape
        self._width = 1 if shape is None else shape.rows

    def read(self, chunk: Chunk) -> Iterator[Calls | Autoreset]:
        """The calls as columns. They are cut where a block of steps came, and where the autoreset mode changed."""
        rows = np.flatnonzero(chunk.state("event"))
        events = zip(rows.tolist(), chunk.values_aside("event", rows), strict=True)
        start, gathered = 0, dict[int, Any]()
        for row, event in events:
            if isinstance(event, (StepBlock, Autoreset)):
                if row > start:
                    yield self._calls(chunk[start:row], gathered)
                start, gathered = row + 1, {}
                yield event if isinstance(event, Autoreset) else event.calls(*chunk.rows[row].item()[:2])
            elif event is not BARE_RESET:
                gathered[row - start + 1] = event
        if start < len(chunk.rows):
            yield self._calls(chunk[start:], gathered)

    def position(self, chunk: Chunk) -> Position:
        """After the one call in `chunk`."""
        row, lanes = np.zeros(1, np.int64), 1 if self._shape is None else self._shape.lanes
        flags = self._flags(chunk, "terminated", row) | self._flags(chunk, "truncated", row)
        obs = [variant.decoded() for variant in self._values(chunk, "obs", row)]
        return Position(obs, np.asarray(flags.reshape(lanes, -1).all(axis=1)))

    def _calls(self, chunk: Chunk, events: dict[int, Any]) -> Calls:
        is_step = np.concatenate([[False], chunk.state("event") == ABSENT])
        is_step[[call for call, event in events.items() if isinstance(event, VectorStep)]] = True
        steps, info_state = np.flatnonzero(is_step[1:]), chunk.state("info")
        has_info = info_state != ABSENT if chunk.form("info").size else info_state == ASIDE

        @cache
        def infos_in_rows() -> tuple[Any, Array]:
            return self._in_rows(chunk, "info", np.flatnonzero(info_state == IN_ROW)), np.cumsum(info_state == IN_ROW)

        def info_at(call: int, row: int) -> Any:
            if info_state[call - 1] == IN_ROW:
                infos, counts = infos_in_rows()
                return row_of(infos, (counts[call - 1] - 1) * self._width + row, True)
            info = Call(*chunk.aside[chunk.rows["key"][call - 1]]).info
            return info if self._shape is None else row_of(info, row, True)

        return Calls(
            events=events,
            is_step=is_step,
            clock=np.concatenate([[0], chunk.rows["clock"]]),
            time=np.concatenate([[0], chunk.rows["time"]]),
            has_info=np.concatenate([[False], has_info]),
            obs=self._values(chunk, "obs", np.arange(len(chunk.rows))),
            values={field: self._values(chunk, field, steps) for field in _STEP_VALUES},
            terminated=self._flags(chunk, "terminated", steps),
            truncated=self._flags(chunk, "truncated", steps),
            info_at=info_at,
            final_obs=partial(self._final_obs, events),
        )

    def _values(self, chunk: Chunk, field: str, rows: Array) -> Variants:
        """The values of one field in some calls, wherever each lies."""
        state, width, is_info = chunk.state(field)[rows], self._width, field in INFO_COLUMNS
        pieces = []
        for place in (IN_ROW, ASIDE):
            if not len(own := np.flatnonzero(state == place)):
                continue
            if place == ASIDE:
                values = chunk.values_aside(field, rows[own])
                found = columns_of(values, is_info) if self._shape is None else stacked(values, width, is_info)
            elif (batched := self._in_rows(chunk, field, rows[own])) is not None and FIELD_TYPES[
                field
            ] is ColumnType.FLOAT64:
                found = [numbers(batched.astype(np.float64, copy=False))]
            else:
                found = stacked([batched], len(own) * width, is_info)
            if len(own) == len(rows):
                return found
            placed = ranges(own * width, np.full(len(own), width))
            pieces += [(0, variant.spread(placed, len(rows) * width)) for variant in found]
        return merge(pieces, len(rows) * width, join_mode(is_info)) if pieces else []

    def _flags(self, chunk: Chunk, field: str, rows: Array) -> Array:
        state, flags = chunk.state(field)[rows], np.zeros((len(rows), self._width), bool)
        if len(own := np.flatnonzero(state == IN_ROW)):
            found: Array = self._in_rows(chunk, field, rows[own]).astype(bool, copy=False)
            if len(own) == len(rows):
                return found
            flags[own] = found.reshape(len(own), -1)
        if len(own := np.flatnonzero(state == ASIDE)):
            flags[own] = np.reshape(chunk.values_aside(field, rows[own]), (len(own), -1))
        return flags.ravel()

    def _in_rows(self, chunk: Chunk, field: str, rows: Array) -> Any:
        """As one batched value."""
        form = chunk.form(field)
        if not form.size:
            return None
        packed = chunk.rows[field].copy() if len(rows) == len(chunk.rows) else chunk.rows[field][rows]
        value = form.read(packed.view(np.uint8).reshape(len(rows), form.size))
        if self._shape is None or form.kind is FormKind.LIST:
            return value
        shape = Shape(len(rows) * self._shape.lanes, self._shape.agents)  # as if each call had lanes of its own
        return shape.infos(value) if field == "info" else shape.values(value)

    def _final_obs(self, events: dict[int, Any], rows: Array) -> Variants:
        if not events:
            return []
        cells = (divmod(row, self._width) for row in rows.tolist())
        return columns_of([row_of(getattr(events.get(call), "final_obs", None), row) for call, row in cells])

"""Where a recorder puts its calls: on the tape or, with the compiled capture, the usual ones as rows of bytes.

A row is a call with no info, and values of the forms that the pad was opened with. It says how many calls were on
the tape before it, which gives the order of all calls. The compiled capture also puts plain steps on the tape itself:
between two steps of an env all code is cold, and Python's costs several times what it does in a loop of its own.
"""

import functools
from collections.abc import Callable, Hashable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rollbook._base import compiled
from rollbook._columns.column import Array
from rollbook._columns.plain import quick_copy

Form: TypeAlias = "tuple[np.dtype[Any], tuple[int, ...]]"  # a dtype and a shape
_Copy: TypeAlias = Callable[[Any], Any]

FIELDS = ("action", "obs", "reward", "terminated", "truncated")
_HEAD = [("clock", "i8"), ("time", "f8"), ("calls_before", "u4"), ("is_step", "?"), ("unused", "V3")]
_MOST_ROW_BYTES = 65_536  # beside more, the tape's work for each call is as nothing

_pad = compiled.load("_capture._pad")
IS_COMPILED = _pad is not None

if IS_COMPILED and not TYPE_CHECKING:
    Counter, BarePad = _pad.Counter, _pad.BarePad
else:

    class Counter:
        """A whole number that compiled code can add to."""

        __slots__ = ("value",)
        value: int

    class BarePad:
        """The contract of its twin in `_pad.c`. This one takes no calls, so the recorder puts each on the tape."""

        held_bytes = 0  # of rows

        def __init__(self) -> None:
            self.tape: list[Any] = []
            self.room = 0  # the calls that the recorder may add before it asks for more
            self.last: tuple[Any, ...] | EllipsisType | None = None  # the latest reset or step; `...` if it is a row

        def took_step(self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bool:
            """If it is usual and there is room: tick the clock, add a row or a call, use up room, and set `last`.

            The tape takes a step that ends nothing, with a float for a reward, an observation of the form that it was
            opened with, and an action and an info that `quick_copy` can copy.
            """
            return False

        def took_agents(self, agents: list[Hashable], *step: Any) -> bool:
            """As `took_step` on the tape, for dicts by agent. The first is a copy of the actions, and is kept as it is.

            Just the `agents`, in that order, have an action, an array and a float. None has a flag set, or an info.
            """
            return False

        def took_reset(self, obs: Any, info: Any) -> bool:
            """As `took_step` in a row, with no tick."""
            return False

        def _open_rows(self, clock: Counter, ticks: int, size: int, samples: tuple[tuple[Array, int], ...]) -> None:
            """`samples` has, for each of `FIELDS`, an array of its form and its offset in a row of that `size`."""

        def _open_tape(self, clock: Counter, ticks: int, copy: _Copy, pack: _Copy | None, sample: Array) -> None:
            """`pack` is for the observations of `took_step` that have the form of `sample`."""

        def _latest_row(self) -> Any:
            """Its bytes, even if it has been taken."""

        def _take(self, calls: list[Any]) -> bytearray | None:
            """Move the tape to the empty `calls`, and hand over the rows, at one instant."""
            calls += self.tape
            del self.tape[: len(calls)]  # the recorder only appends, so all before this is ours
            return None


class Pad(BarePad):
    """Its rows and its tape are each opened once to compiled code, which then adds `ticks` to the `clock` at a step."""

    awaits_rows = awaits_tape = IS_COMPILED  # whether opening it is still worth a try
    _row_type: "np.dtype[Any] | None" = None

    def open_rows(self, clock: Counter, ticks: int, forms: tuple[Form, ...]) -> None:
        """Take as rows the calls whose `FIELDS` have these forms.

        A form with no shape stands for a bool, or for a whole number or a float of 64 bits, and not for an array.
        """
        if (row := _row_type(forms)) is not None:
            self._row_type, self.awaits_rows = row, False
            samples = ((np.empty(row[name].shape, row[name].base), row.fields[name][1]) for name in FIELDS)  # type: ignore[index]
            self._open_rows(clock, ticks, row.itemsize, tuple(samples))

    def open_tape(self, clock: Counter, ticks: int, obs: tuple[Form, _Copy] | None = None) -> None:
        """Take the steps of agents or, given the form of `obs` and what packs it, those of a single recorder."""
        (dtype, shape), pack = obs or ((np.dtype(bool), ()), None)
        self.awaits_tape = False
        if dtype.isnative:
            self._open_tape(clock, ticks, quick_copy, pack, np.broadcast_to(np.zeros((), dtype), shape))

    def latest_row(self) -> Array:
        return np.frombuffer(self._latest_row(), self._row_type)

    def take(self) -> tuple[list[Any], Array]:
        """Empty the tape and the rows, to which another thread may be adding. Returns what they held."""
        calls: list[Any] = []
        rows = self._take(calls)
        return calls, np.frombuffer(rows, self._row_type) if rows else np.empty(0)


@functools.lru_cache(64)
def _row_type(forms: tuple[Form, ...]) -> "np.dtype[Any] | None":
    sizes = [np.prod(shape, dtype=object) * dtype.itemsize for dtype, shape in forms]
    if not min(sizes) or sum(sizes) > _MOST_ROW_BYTES or not all(dtype.isnative for dtype, _ in forms):
        return None
    return np.dtype([*_HEAD, *((name, *form) for name, form in zip(FIELDS, forms, strict=True))], align=True)

"""Where a recorder puts its calls: on the tape or, with the compiled capture, the usual ones as rows of bytes.

A usual call has no info, and values of the forms that the pad was opened with. Each row says how many calls were on
the tape before it, which gives the order of all calls.
"""

import functools
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rollbook import _compiled
from rollbook._formats.column import Array

Form: TypeAlias = "tuple[np.dtype[Any], tuple[int, ...]]"  # a dtype and a shape

FIELDS = ("action", "obs", "reward", "terminated", "truncated")
_HEAD = [("clock", "i8"), ("time", "f8"), ("calls_before", "u4"), ("is_step", "?"), ("unused", "V3")]
_MOST_ROW_BYTES = 65_536  # beside more, the tape's work for each call is as nothing

_pad = _compiled.load("_recording._pad")
IS_COMPILED = _pad is not None

if IS_COMPILED and not TYPE_CHECKING:
    Counter, BarePad = _pad.Counter, _pad.BarePad
else:

    class Counter:
        """A whole number that compiled code can add to."""

        __slots__ = ("value",)
        value: int

    class BarePad:
        """The contract of its twin in `_pad.c`. This one takes no rows, so every call goes on the tape."""

        held_bytes = 0  # of rows

        def __init__(self) -> None:
            self.tape: list[Any] = []
            self.room = 0  # the calls that the recorder may add before it asks for more
            self.last: tuple[Any, ...] | EllipsisType | None = None  # the latest reset or step; `...` if it is a row

        def took_step(self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bool:
            """If it is usual and there is room: tick the clock, write a row, use up its room, and set `last`."""
            return False

        def took_reset(self, obs: Any, info: Any) -> bool:
            """As `took_step`, with no tick."""
            return False

        def _open(self, clock: Counter, ticks: int, row_bytes: int, samples: tuple[tuple[Array, int], ...]) -> None:
            """`samples` has, for each of `FIELDS`, an array of its form and its offset in a row."""

        def _latest_row(self) -> Any:
            """Its bytes, even if it has been taken."""

        def _take(self, calls: list[Any]) -> bytearray | None:
            """Move the tape to the empty `calls`, and hand over the rows, at one instant."""
            calls += self.tape
            del self.tape[: len(calls)]  # the recorder only appends, so all before this is ours
            return None


class Pad(BarePad):
    _row_type: "np.dtype[Any] | None" = None

    @property
    def is_open(self) -> bool:
        return self._row_type is not None

    def open(self, clock: Counter, ticks: int, forms: tuple[Form, ...]) -> None:
        """Take calls whose `FIELDS` have these forms, if the compiled capture can. A step has so many `ticks`.

        A form with no shape stands for a bool, or for a whole number or a float of 64 bits, and not for an array.
        """
        if IS_COMPILED and forms and (row := _row_type(forms)) is not None:
            self._row_type = row
            samples = ((np.empty(row[name].shape, row[name].base), row.fields[name][1]) for name in FIELDS)  # type: ignore[index]
            self._open(clock, ticks, row.itemsize, tuple(samples))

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

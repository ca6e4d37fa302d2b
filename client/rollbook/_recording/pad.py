"""The compiled way for a recorder's usual calls: as rows of bytes on a pad, beside the tape.

A usual call has no info, and small arrays like the earlier ones. In a single recorder, a step also has a whole number
for its action, a float and two bools; in a vector recorder, all five are arrays. The `took_` functions take the
recorder and its method's arguments. They either do what the method would and return true, or do nothing and return
false. Each row says how many calls were on the tape before it, which gives the order of all calls.

They are None if `_pad.c` was not built, or if ROLLBOOK_PURE_PYTHON is set. Every call then goes on the tape.
"""

import contextlib
import functools
import importlib
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rollbook._formats.column import Array

Form: TypeAlias = "tuple[np.dtype[Any], tuple[int, ...]]"  # a dtype and a shape

FIELDS = ("action", "reward", "terminated", "truncated", "obs")
_HEAD = [("clock", "i8"), ("time", "f8"), ("calls_before", "u4"), ("is_step", "?"), ("unused", "V3")]
_SCALARS = tuple((np.dtype(code), ()) for code in ("i8", "f8", "?", "?"))
_MOST_ARRAY_BYTES = 8192  # in a call. More cost more to copy than the tape does

_compiled: Any = None
if not os.environ.get("ROLLBOOK_PURE_PYTHON"):
    with contextlib.suppress(ImportError):
        _compiled = importlib.import_module("rollbook._recording._pad")

took_step: Callable[..., bool] | None = _compiled and _compiled.took_step
took_reset: Callable[..., bool] | None = _compiled and _compiled.took_reset
took_vector_step: Callable[..., bool] | None = _compiled and _compiled.took_vector_step


class Shortcut(NamedTuple):
    """What the compiled code needs in order to write to a stream's pad. It reads the items by their place."""

    pad: bytearray
    latest: bytearray  # a copy of the latest row, which stands as the recorder's `_last`
    tape: list[Any]
    clock: object
    ticks: int  # for a step
    arrays: tuple[Form, ...]  # of the observation alone, or of all `FIELDS`


def shortcut(pad: bytearray, tape: list[Any], clock: object, ticks: int, arrays: tuple[Form, ...]) -> Shortcut | None:
    """None if calls with such arrays are for the tape."""
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in arrays]
    if not _compiled or not min(sizes, default=0) or sum(sizes) > _MOST_ARRAY_BYTES:
        return None
    return Shortcut(pad, bytearray(_row_type(arrays).itemsize), tape, clock, ticks, arrays)


def take(pad: bytearray, tape: list[Any]) -> tuple[bytes, list[Any]]:
    """Empty a pad and a tape, to which another thread may be adding, at one instant. Returns what they held."""
    calls: list[Any] = []
    if _compiled:
        return _compiled.take(pad, tape, calls), calls
    calls = tape[:]
    del tape[: len(calls)]  # the recorder only appends, so all before this is ours
    return b"", calls


def rows_of(padded: bytes, arrays: tuple[Form, ...]) -> Array:
    return np.frombuffer(padded, _row_type(arrays))


@functools.lru_cache(64)
def _row_type(arrays: tuple[Form, ...]) -> np.dtype[Any]:
    forms = (*_SCALARS, *arrays)[-len(FIELDS) :]
    return np.dtype([*_HEAD, *((name, *form) for name, form in zip(FIELDS, forms, strict=True))])

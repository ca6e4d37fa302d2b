"""The compiled way for a single recorder's usual calls: as rows of bytes on a pad, beside the tape.

A usual step has a whole number for its action, a small array like the earlier ones, a float, two bools and no info;
a usual reset has that array alone. `took_step(recorder, *arguments)` and `took_reset(recorder, obs, info)` either do
what the recorder's method would and return true, or do nothing and return false. Each row says how many calls were on
the tape before it, which gives the order of all calls.

Both are None if `_pad.c` was not built, or if ROLLBOOK_PURE_PYTHON is set. Every call then goes on the tape.
"""

import contextlib
import functools
import importlib
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollbook._formats.column import Array
from rollbook._recording.packing import Packing
from rollbook._recording.tape import BARE_RESET, event_record

_HEAD = [
    *[("action", "i8"), ("clock", "i8"), ("reward", "f8"), ("time", "f8"), ("calls_before", "u4")],
    *[("is_step", "?"), ("terminated", "?"), ("truncated", "?"), ("unused", "?")],
]
_MOST_OBS_BYTES = 2048  # a larger one costs more to copy than the tape does

_compiled: Any = None
if not os.environ.get("ROLLBOOK_PURE_PYTHON"):
    with contextlib.suppress(ImportError):
        _compiled = importlib.import_module("rollbook._recording._pad")

took_step: Callable[..., bool] | None = _compiled and _compiled.took_step
took_reset: Callable[..., bool] | None = _compiled and _compiled.took_reset


class Shortcut(NamedTuple):
    """What the compiled code needs in order to write to a stream's pad. It reads the items by their place."""

    pad: bytearray
    latest: bytearray  # a copy of the latest row, which stands as the recorder's `_last`
    tape: list[Any]
    clock: object
    ticks: bool
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def shortcut(pad: bytearray, tape: list[Any], clock: object, ticks: bool, packing: Packing) -> Shortcut | None:
    dtype, shape = packing.dtype, packing.shape
    if not _compiled or dtype is None or not 0 < dtype.itemsize * math.prod(shape) <= _MOST_OBS_BYTES:
        return None
    return Shortcut(pad, bytearray(_row_type(dtype, shape).itemsize), tape, clock, ticks, dtype, shape)


def take(pad: bytearray, tape: list[Any]) -> tuple[bytes, list[Any]]:
    """Empty a pad and a tape, to which another thread may be adding, at one instant. Returns what they held."""
    calls: list[Any] = []
    if _compiled:
        return _compiled.take(pad, tape, calls), calls
    calls = tape[:]
    del tape[: len(calls)]  # the recorder only appends, so all before this is ours
    return b"", calls


def rows_of(padded: bytes, like: Packing | Shortcut) -> Array:
    return np.frombuffer(padded, _row_type(like.dtype, like.shape))


def as_call(row_bytes: bytearray, packing: Packing) -> tuple[Any, ...]:
    """One row as it would be on the tape."""
    row = rows_of(bytes(row_bytes), packing)
    action, clock, reward, time, _, is_step, terminated, truncated, *_ = row[0].item()
    obs = row["obs"].tobytes()
    if is_step:
        return (None, action, obs, reward, terminated, truncated, None, clock, time)
    return event_record(BARE_RESET, clock, time, obs)


@functools.lru_cache(64)
def _row_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.dtype[Any]:
    return np.dtype([*_HEAD, ("obs", dtype, shape)])

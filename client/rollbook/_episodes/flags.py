"""Reads end flags, wins and the rewards of lanes. No container counts as true for being filled."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._base.arguments import as_number
from rollbook._columns.column import Array
from rollbook._columns.plain import as_array

ALL = "__all__"


def as_flag(flag: Any) -> bool:
    """One end flag. A dict gives its `"__all__"`; without that, it is true if all its entries are, as a list is.

    Raises:
        Exception: It is neither true nor false.
    """
    if flag is None or isinstance(flag, (int, np.bool_)):
        return bool(flag)
    if isinstance(flag, Mapping):
        return as_flag(flag[ALL] if ALL in flag else list(flag.values()))
    if isinstance(flag, (list, tuple, deque)):
        return len(flag) > 0 and all(map(as_flag, flag))
    if isinstance(flag, np.ndarray) and flag.dtype.kind in "OUS":
        return as_flag(flag.item())
    if isinstance(flag, (str, bytes, range)) or not hasattr(type(flag), "__bool__"):
        raise ValueError(f"a value of type {type(flag).__name__} is neither true nor false")
    return bool(flag)


def fitted(value: Any, dtype: Any, shape: tuple[int, int], name: str) -> Array:
    """A copy of `value` in `shape`, from a scalar, from one for each lane, or from that shape."""
    if dtype is bool and isinstance(value, Mapping):  # as `as_flag` reads it, with a batch in each entry
        parts = [value[ALL]] if ALL in value else list(value.values()) or [False]
        every: Array = np.logical_and.reduce([fitted(part, bool, shape, name) for part in parts])
        return every
    try:
        foreign = None if type(value) is np.ndarray else as_array(value)
        if np.iscomplexobj(value := value if foreign is None else foreign):
            raise ValueError("it is complex")
        array = np.array(value, None if dtype is bool else dtype)
        if dtype is bool:
            array = (np.vectorize(as_flag, [bool])(array) if array.dtype.kind in "OUS" else array).astype(bool)
    except Exception as error:  # whatever a foreign array raises
        raise ValueError(f"{name} is not an array of numbers ({error})") from None
    if array.size == shape[0] * shape[1] and (array.shape[:2] == shape or shape[1] == 1):
        return array.reshape(shape)
    if array.shape not in ((), shape[:1], (shape[0], 1)):
        wanted = f"({shape[0]},)" + (f" or {shape}" if shape[1] > 1 else "")
        raise ValueError(f"{name} has the shape {array.shape}, and must have {wanted}")
    return np.broadcast_to(array.reshape(-1, 1), shape).copy()


def is_vector_shape(shape: tuple[int, ...], leading: tuple[int, ...]) -> bool:
    """Whether rewards of that shape have a vector for each of `leading`. One number in an array is no vector."""
    return len(shape) == len(leading) + 1 and shape[:-1] == leading and 1 < shape[-1] <= limits.OBJECTIVES


def reward_vectors(reward: Any, leading: tuple[int, ...]) -> Array | None:
    """A float64 copy, if `reward` is a vector of real numbers for each of `leading`."""
    try:
        shape = np.shape(reward) if isinstance(reward, (list, tuple)) else tuple(getattr(reward, "shape", ()))
        if not is_vector_shape(shape, leading):
            return None
        array = np.array(reward) if isinstance(reward, (list, tuple)) else as_array(reward)
    except Exception:  # whatever a foreign array raises. It is then read as a number, which names the fault
        return None
    return array.astype(np.float64) if array is not None and array.dtype.kind in "biuf" else None


def is_win(number: Any) -> Any:
    """For one number or an array. Envs give 0 or -1 for a loss, and some give 0.5 for a draw."""
    return number >= 1


def as_win(win: Any) -> bool:
    """Raises `ValueError` unless it is one boolean or number."""
    return bool(is_win(as_number(win)))

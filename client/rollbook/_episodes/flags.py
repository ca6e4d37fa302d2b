"""Reads end flags and wins. No container counts as true for being filled."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook._base.arguments import as_number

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


def is_win(number: Any) -> Any:
    """For one number or an array. Envs give 0 or -1 for a loss, and some give 0.5 for a draw."""
    return number >= 1


def as_win(win: Any) -> bool:
    """Raises `ValueError` unless it is one boolean or number."""
    return bool(is_win(as_number(win)))

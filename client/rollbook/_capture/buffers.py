"""The arguments of `extend`, whose first axis is the steps: whole, as columns, or a step at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollbook._columns.column import Array
from rollbook._columns.plain import as_array


def block_length(block: Any) -> int | None:
    """The steps in one of `extend`'s arguments, or None if it is the same at every step."""
    if isinstance(block, (Mapping, tuple)):
        lengths = map(block_length, block.values() if isinstance(block, Mapping) else block)
        return next((length for length in lengths if length is not None), None)
    return len(block) if isinstance(block, list) or getattr(block, "ndim", 0) > 0 else None


def by_step(block: Any, length: int) -> list[Any]:
    """What `step` takes, for each step of a block. Arrays give views."""
    if isinstance(block, Mapping):
        parts = {key: by_step(part, length) for key, part in block.items()}
        return [{key: part[t] for key, part in parts.items()} for t in range(length)]
    if isinstance(block, tuple):
        items = [by_step(part, length) for part in block]
        return [tuple.__new__(type(block), [item[t] for item in items]) for t in range(length)]
    if (found := block_length(block)) is None:
        return [block] * length
    if found != length:
        raise ValueError(f"its block has {found} steps, and the others have {length}")
    foreign = None if isinstance(block, (list, np.ndarray)) else as_array(block)
    return list(block if foreign is None else foreign)


def as_lanes(block: Any, length: int, lanes: int) -> Any:
    """A copy with its first two axes as one, as if each step had lanes of its own.

    Raises:
        ValueError: It is not made of arrays shaped `(length, lanes, ...)`, in tuples and in dicts with text keys.
    """

    def joined(leaf: Any) -> Array:
        array = _copied(leaf)
        if array.shape[:2] != (length, lanes):
            raise ValueError("its shape is not that of the block")
        return array.reshape(length * lanes, *array.shape[2:])

    return None if block is None else _mapped(block, joined)


def numbers_as_lanes(block: Any, length: int, lanes: int) -> Array:
    """As `as_lanes`, for rewards or flags, which may also be lists, a number for each step, or one number."""
    array = np.array(block) if type(block) in (list, bool, int, float) else _copied(block)
    if array.dtype.kind not in "biuf":
        raise ValueError("it is not all numbers")
    if array.shape in ((), (length,)):
        array = np.broadcast_to(array.reshape(-1, 1), (length, lanes))
    joined: Array = as_lanes(array, length, lanes)
    return joined


def steps_of(block: Any, steps: slice) -> Any:
    """Some steps of a block that is made of arrays."""
    return None if block is None else _mapped(block, lambda array: array[steps])


def _copied(leaf: Any) -> Array:
    array = None if isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray else as_array(leaf)
    if array is None or array.dtype.kind not in "biufUS":
        raise ValueError("it is no plain array")
    return array


def _mapped(block: Any, change: Callable[[Any], Any]) -> Any:
    if type(block) is dict and block and all(type(key) is str for key in block):
        return {key: _mapped(part, change) for key, part in block.items()}
    if type(block) is tuple and block:
        return tuple(_mapped(part, change) for part in block)
    return change(block)

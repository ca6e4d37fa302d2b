"""Copies whatever a training loop holds into the plain values that Rollbook can keep.

Plain values are None, bool, int, float, complex, str, bytes, NumPy scalars and arrays, and lists, tuples, sets and
dicts of them.
"""

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from rollbook._formats import limits

NUMBER_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"] + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
NUMBER_SCALARS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefd")
IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes}) | NUMBER_SCALARS


class Unkeepable(Protocol):
    """Told of each value that `plain` could not copy as it was."""

    def kept_as_repr(self, value: object) -> None: ...

    def lost(self, cause: str) -> None: ...


def plain(value: Any, unkeepable: Unkeepable, _parents: tuple[int, ...] = ()) -> Any:
    """A plain copy of `value` that shares nothing mutable with it.

    An Enum becomes its name, a dataclass a dict, and a tensor a NumPy array. Any other object becomes its `repr`.
    What contains itself, or nests too deep, becomes None at that point.
    """
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return value.copy()
    if id(value) in _parents:
        unkeepable.lost("it contains itself")
        return None
    if len(_parents) >= limits.NESTING - 1:
        unkeepable.lost(f"it reaches the limit of {limits.NESTING} levels of nesting")
        return None
    parents = (*_parents, id(value))
    if kind is dict or isinstance(value, Mapping):
        return {
            key if type(key) is str else plain_key(key, unkeepable): (
                item if type(item) in IMMUTABLE else plain(item, unkeepable, parents)
            )
            for key, item in value.items()
        }
    if isinstance(value, (list, deque, range)):
        return [item if type(item) in IMMUTABLE else plain(item, unkeepable, parents) for item in value]
    if isinstance(value, tuple):
        items = [item if type(item) in IMMUTABLE else plain(item, unkeepable, parents) for item in value]
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else tuple(items)
    if isinstance(value, (set, frozenset)):
        return (set if isinstance(value, set) else frozenset)(plain_key(item, unkeepable) for item in value)
    return _plain_object(value, unkeepable, lambda part: plain(part, unkeepable, parents))


def plain_key(value: Any, unkeepable: Unkeepable, _depth: int = 0) -> Any:
    """As `plain`, for an id, a state or a mapping's key: the result is hashable, and has no NumPy scalars."""
    if isinstance(value, (tuple, frozenset)) and _depth < limits.NESTING:
        items = [plain_key(item, unkeepable, _depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else frozenset(items)
    copy = plain(value, unkeepable)
    if type(copy) in IMMUTABLE:
        return copy.item() if isinstance(copy, np.generic) else copy
    return _as_repr(value, unkeepable)


def as_array(value: Any) -> "np.ndarray[Any, Any] | None":
    """A NumPy copy of a tensor or any other array-like object, or None if `value` is none."""
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        value = value.detach().cpu()
        # NumPy lacks bfloat16 and the 8-bit floats; float32 holds them exactly.
        narrow = value.is_floating_point() and str(value.dtype).rpartition(".")[2] not in NUMBER_DTYPES
        value = (value.float() if narrow else value).numpy()
    elif not hasattr(value, "__array__") or isinstance(value, type):
        return None
    array = np.asarray(value)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.float32)
    return array.copy()


def _plain_object(value: Any, unkeepable: Unkeepable, copy: Callable[[Any], Any]) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: copy(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
    try:
        array = as_array(value)
    except Exception:  # a traced or sparse tensor, or whatever else a foreign `__array__` dislikes
        array = None
    if array is None:
        return _as_repr(value, unkeepable)
    if array.dtype.hasobject:
        return copy(array.tolist())
    return array[()] if array.ndim == 0 and array.dtype.kind in "biuf" else array


def _as_repr(value: object, unkeepable: Unkeepable) -> str:
    unkeepable.kept_as_repr(value)
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)

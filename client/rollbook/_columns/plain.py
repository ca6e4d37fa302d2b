"""Copies whatever a training loop holds into the plain values that Rollbook can keep.

Plain values are None, bool, int, float, complex, str, bytes, NumPy scalars and arrays, and lists, tuples, sets and
dicts of them.
"""

import dataclasses
import enum
import math
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from rollbook._base import compiled, limits
from rollbook._base.errors import RollbookError

NUMBER_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"] + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
NUMBER_SCALARS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefd")
NATIVE_DTYPES = frozenset(map(np.dtype, NUMBER_SCALARS))
IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes}) | NUMBER_SCALARS

_copies = compiled.load("_columns._copies")
# As `plain`, in compiled code. It gives None for what takes more than copying, and for everything without that code.
quick_copy: Callable[[Any], Any] = partial(_copies.quick_copy, IMMUTABLE) if _copies else lambda _: None


class Unkeepable(Protocol):
    """Told of each value that `plain` could not copy as it was."""

    def kept_as_repr(self, value: object) -> None: ...

    def lost(self, cause: str) -> None: ...


def plain(value: Any, unkeepable: Unkeepable, _parents: tuple[int, ...] = ()) -> Any:
    """A plain copy of `value` that shares nothing mutable with it.

    An Enum becomes its name, a dataclass a dict, and a tensor a NumPy array. Any other object becomes its `repr`.
    What contains itself, nests too deep or raises when it is read becomes None at that point.
    """
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is np.ndarray and value.dtype in NATIVE_DTYPES:
        return value.copy()
    if id(value) in _parents:
        unkeepable.lost("it contains itself")
        return None
    try:
        if kind is not dict and not isinstance(value, (Mapping, list, tuple, set, frozenset, deque, range)):
            return _plain_object(value, unkeepable, _parents)
        if len(_parents) >= limits.NESTING:
            unkeepable.lost(f"it passes the limit of {limits.NESTING} levels of nesting")
            return None
        parents = (*_parents, id(value))
        if kind is dict or isinstance(value, Mapping):
            pairs = value.items() if kind is dict else list(value.items())  # a TensorDict's `len` is its batch size
            copy = {
                key if type(key) is str else plain_key(key, unkeepable): (
                    item if type(item) in IMMUTABLE else plain(item, unkeepable, parents)
                )
                for key, item in pairs
            }
            if len(copy) < len(pairs):
                unkeepable.lost("another key of its dict has the same name or repr")
            return copy
        if isinstance(value, (set, frozenset)):
            return (set if isinstance(value, set) else frozenset)(plain_key(item, unkeepable) for item in value)
        items = [item if type(item) in IMMUTABLE else plain(item, unkeepable, parents) for item in value]
        if not isinstance(value, tuple):
            return items
        return tuple.__new__(kind, items) if is_named_tuple(value) else tuple(items)
    except RollbookError:  # from a strict run's `unkeepable`
        raise
    except Exception as error:  # foreign objects may raise anything, and cost no more than themselves
        unkeepable.lost(f"copying it raised {error!r}")
        return None


def plain_key(value: Any, unkeepable: Unkeepable, _depth: int = 0) -> Any:
    """As `plain`, for an id, a state or a mapping's key: the result is hashable, and has no NumPy scalars."""
    if isinstance(value, (tuple, frozenset)) and _depth < limits.NESTING:
        items = [plain_key(item, unkeepable, _depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else frozenset(items)
    copy = plain(value, unkeepable)
    if type(copy) not in IMMUTABLE:
        return _as_repr(value, unkeepable)
    key = copy.item() if isinstance(copy, np.generic) else copy
    if key != key:  # NaNs all have one text, so they must be one key
        return math.nan if type(key) is float else _as_repr(value, unkeepable)
    return key


def plain_array(array: "np.ndarray[Any, Any]") -> Any:
    """What an array without objects is kept as: in a dtype of NumPy's own, and as a scalar if it stands for one."""
    if array.dtype.type.__module__ == "ml_dtypes":
        array = array.astype(np.float32)
    if not array.dtype.itemsize:  # no bytes could vouch for its shape
        return array.tolist()
    if array.ndim:
        return array
    scalar = array.item() if array.dtype.kind in "US" or array.dtype == complex else array[()]
    return scalar if type(scalar) in IMMUTABLE else array


def as_array(value: Any) -> "np.ndarray[Any, Any] | None":
    """A NumPy copy of a tensor or any other array-like object, or None if `value` is none."""
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        # NumPy lacks bfloat16 and the 8-bit floats; float32 holds them exactly.
        narrow = value.is_floating_point() and str(value.dtype).rpartition(".")[2] not in NUMBER_DTYPES
        value = (value.float() if narrow else value).numpy()
    elif not hasattr(value, "__array__") or isinstance(value, type):
        return None
    array = np.asarray(value)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.float32)
    return array.copy()


def as_array_of_items(value: Any) -> "np.ndarray[Any, Any] | None":
    """As `as_array`, and it also takes a list, a tuple or a range, whose items may be tensors that need gradients."""
    if not isinstance(value, (list, tuple, range)):
        return as_array(value)
    return np.array([as_array(item) for item in value] if value and hasattr(value[0], "detach") else value)


def is_named_tuple(value: tuple[Any, ...]) -> bool:
    names = getattr(type(value), "_fields", None)
    if type(names) is not tuple or not len(names) == len(set(names)) == len(value):
        return False
    return all(type(name) is str and name.isidentifier() for name in names)


def _plain_object(value: Any, unkeepable: Unkeepable, parents: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return value.name or str(value)  # a combination of flags may have no name
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)

    def copy(stand_in: Any) -> Any:
        return plain(stand_in, unkeepable, (*parents, id(value)))

    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return copy({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        return copy(value.tolist())  # None where it is masked
    try:
        array = as_array(value)
    except Exception:  # a traced or sparse tensor, or whatever else a foreign `__array__` dislikes
        array = None
    if array is None:
        return _as_repr(value, unkeepable)
    return copy(array.tolist()) if array.dtype.hasobject else plain_array(array)


def _as_repr(value: object, unkeepable: Unkeepable) -> str:
    unkeepable.kept_as_repr(value)
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)

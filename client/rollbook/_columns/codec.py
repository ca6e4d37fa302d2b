"""Tagged JSON: the one text form of ids, states, configs and payloads. docs/tables.md has the format."""

import base64
import json
import marshal
import math
from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rollbook._base.arguments import is_unicode
from rollbook._columns.plain import NUMBER_DTYPES, plain_key

_LISTED_ELEMENTS = 1024  # larger arrays are written as base64
_DECIMAL_BITS = 2048  # Python may refuse to read or write a longer whole number in decimal
_PYTHON_DTYPES = ("bool", "int64", "float64")
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_readable = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), check_circular=False).encode


def dumps(value: Any, dtypes: bool = False) -> str:
    """The tagged JSON of a plain value. A NumPy scalar is a plain number, unless `dtypes` asks to keep its own."""
    return _readable(_tagged(value, dtypes))


def loads(text: str) -> Any:
    """The value that `text` stands for. Nothing in it is evaluated.

    Raises:
        ValueError: It is not tagged JSON.
    """
    try:
        return _decode(text)
    except (TypeError, KeyError, IndexError, OverflowError, RecursionError, SyntaxError) as error:
        raise ValueError(f"not tagged JSON: {error!r}") from None


def dumps_key(key: Any) -> str:
    """As `dumps`, for a hashable plain value. It can hold no list, so its tuples are plain JSON arrays."""
    return _readable(_tagged_key(key))


def loads_key(text: str) -> Any:
    return _frozen(loads(text))


def dumps_plain_keys(keys: Sequence[Any]) -> list[str] | None:
    """`dumps_key` of each key, in one call of the JSON encoder. None if any of them needs `plain_key` or a tag."""
    spaced: list[Any] = [{}] * (2 * len(keys) - 1)
    spaced[::2] = keys
    try:
        marshal.dumps(spaced)  # fails on an Enum, which the JSON encoder would take for its value
        texts = _readable(spaced)[1:-1].split(",{},")
    except (TypeError, ValueError):
        return None
    return texts if len(texts) == len(keys) and is_unicode("".join(texts)) else None


def loads_keys(texts: Sequence[str]) -> list[Any]:
    """`loads_key` of each text, in one call of the JSON decoder."""
    return list(_frozen(loads(f"[{','.join(texts)}]")))


def id_text(key: Any) -> str:
    """The text of an id: a string as itself, anything else as `~` and its JSON. Takes any hashable."""
    if type(key) is not str:
        key = plain_key(key, _Silent())
    if type(key) is str and not key.startswith("~") and is_unicode(key):
        return key
    return "~" + dumps_key(key)


def id_value(text: str) -> Any:
    """The id that `id_text` made `text` from."""
    return loads_key(text[1:]) if text.startswith("~") else text


def non_finite_name(number: float) -> str:
    """What stands for NaN or an infinity in JSON, which has neither."""
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


@lru_cache(maxsize=256)
def tuple_maker(type_name: str, keys: tuple[str, ...]) -> Callable[[Iterable[Any]], Any]:
    """What makes a named tuple from its items, or a plain one if the names will not do."""
    try:
        named: Any = namedtuple(type_name, keys)  # type: ignore[misc]
    except ValueError:  # no name, or names that are no identifiers
        return tuple
    return lambda items: named(*items)


class _Silent:
    """An id that is no plain value is known by its `repr`, which loses nothing: it only has to tell agents apart."""

    def kept_as_repr(self, value: object) -> None:
        pass

    def lost(self, cause: str) -> None:
        pass


def _tagged(value: Any, dtypes: bool = False) -> Any:
    if value is None:
        return None
    if isinstance(value, str):
        return value if is_unicode(value) else {"$text": _base64(value.encode(errors="surrogatepass"))}
    if isinstance(value, int):
        return value if value.bit_length() <= _DECIMAL_BITS else {"$int": hex(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": non_finite_name(value)}
    if isinstance(value, dict):
        has_text_keys = {*map(type, value)} <= {str} and is_unicode("".join(value))
        if not has_text_keys or (len(value) == 1 and next(iter(value)).startswith("$")):
            return {"$dict": [[_tagged_key(key), _tagged(item, dtypes)] for key, item in value.items()]}
        return {key: _tagged(item, dtypes) for key, item in value.items()}
    if isinstance(value, list):
        return [_tagged(item, dtypes) for item in value]
    if isinstance(value, tuple):
        items = [_tagged(item, dtypes) for item in value]
        if names := getattr(value, "_fields", None):
            return {"$namedtuple": {"name": type(value).__name__, "fields": list(names), "items": items}}
        return {"$tuple": items}
    if isinstance(value, np.ndarray):
        return {"$array": _tagged_array(value)}
    if isinstance(value, np.generic) and (dtype := _dtype_name(value.dtype)) in NUMBER_DTYPES:
        number = _tagged(value.item())
        return {"$scalar": [dtype, number]} if dtypes and dtype not in _PYTHON_DTYPES else number
    if isinstance(value, bytes):
        return {"$bytes": _base64(value)}
    if isinstance(value, (set, frozenset)):
        return {f"${type(value).__name__}": sorted(map(_tagged_key, value), key=_readable)}
    if isinstance(value, complex):
        return {"$complex": [_tagged(value.real), _tagged(value.imag)]}
    raise TypeError(f"{type(value).__name__} is not a plain value")


@lru_cache(64)  # NumPy works it out anew each time, in Python
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _tagged_key(key: Any) -> Any:
    return [_tagged_key(item) for item in key] if isinstance(key, tuple) else _tagged(key)


def _tagged_array(array: "np.ndarray[Any, Any]") -> dict[str, Any]:
    if array.size <= _LISTED_ELEMENTS and (dtype := _dtype_name(array.dtype)) in NUMBER_DTYPES:
        data = array.ravel().tolist()
        listed = data if all(map(math.isfinite, data)) else _tagged(data)
        return {"dtype": dtype, "shape": list(array.shape), "data": listed}
    described = _tagged(np.lib.format.dtype_to_descr(array.dtype))
    return {"dtype": described, "shape": list(array.shape), "base64": _base64(array.tobytes())}


def _array(body: dict[str, Any]) -> "np.ndarray[Any, Any]":
    if "base64" in body:
        dtype = np.lib.format.descr_to_dtype(body["dtype"])
        return np.frombuffer(base64.b64decode(body["base64"], validate=True), dtype).reshape(body["shape"]).copy()
    if body["dtype"] not in NUMBER_DTYPES:
        raise ValueError(f"not tagged JSON: unknown dtype {body['dtype']!r}")
    listed: np.ndarray[Any, Any] = np.array(body["data"], body["dtype"]).reshape(body["shape"])
    return listed


def _frozen(value: Any) -> Any:
    if type(value) is not list:
        return value
    return tuple([_frozen(item) if type(item) is list else item for item in value])


_TAGS: dict[str, Callable[[Any], Any]] = {
    "$float": _NON_FINITE.__getitem__,
    "$complex": lambda parts: complex(*parts),
    "$bytes": lambda text: base64.b64decode(text, validate=True),
    "$text": lambda text: base64.b64decode(text, validate=True).decode(errors="surrogatepass"),
    "$int": lambda text: int(text, 16),
    "$scalar": lambda parts: _array({"dtype": parts[0], "shape": [], "data": parts[1]})[()],
    "$tuple": tuple,
    "$namedtuple": lambda body: tuple_maker(body["name"], tuple(body["fields"]))(body["items"]),
    "$set": lambda items: set(map(_frozen, items)),
    "$frozenset": lambda items: frozenset(map(_frozen, items)),
    "$dict": lambda pairs: {_frozen(key): item for key, item in pairs},
    "$array": _array,
}


def _untagged(mapping: dict[str, Any]) -> Any:
    if len(mapping) == 1:
        ((tag, body),) = mapping.items()
        if tag.startswith("$"):
            return _TAGS[tag](body)
    return mapping


def _refuse_constant(name: str) -> None:
    raise ValueError(f'not tagged JSON: write {name} as {{"$float": "{name}"}}')


_decode = json.JSONDecoder(object_hook=_untagged, parse_constant=_refuse_constant).decode

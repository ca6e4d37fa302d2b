"""Recorded values as the page shows them: a flat list of named leaves, each as text and, if it can be, as pictures.

Numbers are written out here, since JavaScript would round a 64-bit integer and lengthen a float32.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from rollbook._columns.strict_json import jsonable
from rollbook_service.dashboard.queries.pictures import picture, planes

_MOST_LEAVES = 200
_MOST_PICTURES = 16  # of one array
_MOST_CHARACTERS = 4000
_MOST_ELEMENTS = 512  # of an array that is written out
_WRITTEN_BESIDE_PICTURES = 64


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What is neither a dict nor a tuple of arrays, under names such as `a/b`."""
    parts: Any
    if isinstance(value, Mapping) and (value or not path):
        parts = value.items()
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = zip(value._fields, value, strict=True)
    elif isinstance(value, tuple) and any(isinstance(part, (np.ndarray, Mapping, tuple)) for part in value):
        parts = enumerate(value)
    else:
        yield path, value
        return
    pairs = list(parts)
    for name, (_, part) in zip(key_names(key for key, _ in pairs), pairs, strict=True):
        yield from leaves(part, f"{path}/{name}" if path else name)


def key_names(keys: Iterable[Any]) -> list[str]:
    """The text of each key. A string is quoted where it would read like another key, as `"1"` does beside `1`."""
    texts = [(isinstance(key, str), text_of(key)) for key in keys]
    others = {text for is_string, text in texts if not is_string}
    return [f'"{text}"' if is_string and text in others else text for is_string, text in texts]


def is_numeric(value: Any) -> bool:
    """Whether it is an array of real numbers."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def whole_text(value: Any) -> str:
    if is_numeric(value):
        return _array_text(value)
    if isinstance(value, (str, bytes, int, float, complex, np.number, np.bool_)) or value is None:
        return hex(value) if isinstance(value, int) and value.bit_length() > 2048 else str(value)
    return json.dumps(jsonable(value), ensure_ascii=False)


def text_of(value: Any, most: int = _MOST_CHARACTERS) -> str:
    """It ends in `…` if it is cut."""
    is_long = is_numeric(value) and value.size > _MOST_ELEMENTS
    text = whole_text(value.ravel()[:_MOST_ELEMENTS]).removesuffix("]") + ", …" if is_long else whole_text(value)
    return text if len(text) <= most else text[:most] + "…"


def as_texts(value: Any, most: int = _MOST_CHARACTERS) -> list[tuple[str, str]]:
    return [(path, text_of(leaf, most)) for path, leaf in leaves(value)]


def shown(value: Any) -> list[dict[str, Any]]:
    """Each leaf's `name` and `text`, and whether that `is_cut`.

    An array also has its `type`, and if it has two axes or more, `pictures` of the first of its `planes`.
    """
    found = [] if value is None else list(islice(leaves(value), _MOST_LEAVES + 1))
    more = {"name": "…", "text": f"only the first {_MOST_LEAVES} fields are shown", "is_cut": True}
    return [{"name": path} | _leaf(leaf) for path, leaf in found[:_MOST_LEAVES]] + [more] * (len(found) > _MOST_LEAVES)


def _leaf(value: Any) -> dict[str, Any]:
    parts = list(planes(value)) if is_numeric(value) else []
    is_written = not parts or value.size <= _WRITTEN_BESIDE_PICTURES
    text = text_of(value) if is_written else ""
    leaf = {"text": text, "is_cut": not is_written or (text.endswith("…") and text is not value)}
    if not isinstance(value, np.ndarray):
        return leaf
    drawn = [picture(*part) for part in parts[:_MOST_PICTURES]]
    return leaf | {"type": f"{value.dtype} {list(value.shape)}", "pictures": drawn, "planes": len(parts)}


def _array_text(array: Any, between: str = ",\n ") -> str:
    """Each entry of the first axis has a line, unless it is a lone number."""
    if array.ndim == 0:
        return str(array[()])
    parts = map(str, array) if array.ndim == 1 else (_array_text(part, ", ") for part in array)
    return "[" + (", " if array.ndim == 1 else between).join(parts) + "]"

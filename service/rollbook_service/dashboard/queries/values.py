"""Recorded values as the page shows them: a flat list of named leaves, each as text and, if it can be, as pictures.

Numbers are written out here, since JavaScript would round a 64-bit integer and lengthen a float32.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from rollbook._columns.strict_json import jsonable
from rollbook_service.dashboard.queries.pictures import pictures

_MOST_LEAVES = 200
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
    for key, part in parts:
        yield from leaves(part, f"{path}/{text_of(key)}" if path else text_of(key))


def text_of(value: Any, most: int = _MOST_CHARACTERS) -> str:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        text = _array_text(value) if value.size <= _MOST_ELEMENTS else _array_text(value.ravel()[:_MOST_ELEMENTS]) + "…"
    elif isinstance(value, (str, bytes, int, float, complex, np.number, np.bool_)) or value is None:
        text = hex(value) if isinstance(value, int) and value.bit_length() > 2048 else str(value)
    else:
        text = json.dumps(jsonable(value), ensure_ascii=False)
    return text if len(text) <= most else text[:most] + "…"


def as_texts(value: Any, most: int = _MOST_CHARACTERS) -> list[tuple[str, str]]:
    return [(path, text_of(leaf, most)) for path, leaf in leaves(value)]


def shown(value: Any) -> list[dict[str, Any]]:
    """Each leaf's `name` and `text`; for an array also its `type`, and `pictures` if it has two axes or more."""
    found = [] if value is None else list(islice(leaves(value), _MOST_LEAVES + 1))
    more = [{"name": "…", "text": f"only the first {_MOST_LEAVES} fields are shown"}] * (len(found) > _MOST_LEAVES)
    return [{"name": path} | _leaf(leaf) for path, leaf in found[:_MOST_LEAVES]] + more


def _leaf(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        return {"text": text_of(value)}
    drawn = pictures(value)
    text = "" if drawn and value.size > _WRITTEN_BESIDE_PICTURES else text_of(value)
    return {"text": text, "type": f"{value.dtype} {list(value.shape)}", "pictures": drawn}


def _array_text(array: Any, between: str = ",\n ") -> str:
    """Each entry of the first axis has a line, unless it is a lone number."""
    if array.ndim == 0:
        return str(array[()])
    parts = map(str, array) if array.ndim == 1 else (_array_text(part, ", ") for part in array)
    return "[" + (", " if array.ndim == 1 else between).join(parts) + "]"

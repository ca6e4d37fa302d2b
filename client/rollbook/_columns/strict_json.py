"""Any value as strict JSON, for other programs to read. Unlike tagged JSON, it does not keep types."""

import base64
import dataclasses
import datetime
import decimal
import enum
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook._columns.codec import non_finite_name


def jsonable(value: Any) -> Any:
    """`value` as dicts with text keys, lists, text, finite numbers, booleans and None.

    NaN and the infinities become "NaN", "Infinity" and "-Infinity", so they stay distinct from null. Arrays, tuples
    and sets become lists; named tuples and dataclasses, mappings; bytes, base64; dates and times, ISO 8601; durations,
    seconds; a complex number, its two parts; an Enum, its name; anything else, its `str`. A key that is not text
    becomes its own JSON, after as many "~" as keep it apart from the other keys.
    """
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (np.ndarray, np.generic)):
        return _from_numpy(value)
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else non_finite_name(value)
    if isinstance(value, Mapping):
        return _from_mapping(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _from_mapping(dict(zip(value._fields, value, strict=True)))
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(jsonable, value), key=json.dumps)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return base64.b64encode(bytes(value)).decode()
    if isinstance(value, decimal.Decimal):
        is_whole = value.is_finite() and value == value.to_integral_value()
        return int(value) if is_whole else jsonable(math.nan if value.is_nan() else float(value))
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, complex):
        return [jsonable(value.real), jsonable(value.imag)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return str(value)


def _from_numpy(value: Any) -> Any:
    kind = value.dtype.kind
    if kind in "fc" and value.dtype.char in "gG":  # a long double's `tolist` returns long doubles
        value = value.astype(np.float64 if kind == "f" else np.complex128)
    if kind in "biu" or (kind == "f" and np.isfinite(value).all()):
        return value.tolist()
    return jsonable((value.astype(str) if kind == "M" else value).tolist())


def _from_mapping(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for key, item in mapping.items():
        name = key
        if type(key) is not str:
            name = jsonable(key)
            name = name if isinstance(name, str) else json.dumps(name, ensure_ascii=False, separators=(",", ":"))
            while name in converted or (name != key and name in mapping):
                name = "~" + name
        converted[name] = jsonable(item)
    return converted

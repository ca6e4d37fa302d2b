"""From columns back to the values that were given."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rollbook._columns import codec
from rollbook._columns.column import Array, Column
from rollbook._columns.layout import NUMERIC, Kind, Layout

_PYTHON_DTYPES = frozenset(map(np.dtype, ("bool", "int64", "float64")))


def values(column: Column) -> list[Any]:
    """A value for each row, None where it is null. Scalars of a dtype that Python lacks stay NumPy scalars."""
    packed = _packed_values(column)
    if column.present is None:
        return packed
    spread: list[Any] = [None] * column.size
    for row, value in zip(column.present.tolist(), packed, strict=True):
        spread[row] = value
    return spread


def variant_values(variants: Sequence[Column], size: int) -> list[Any]:
    """As `values`, for columns of which at most one is present in each row."""
    merged: list[Any] = [None] * size
    for variant in variants:
        for row, value in zip(variant.rows.tolist(), _packed_values(variant), strict=True):
            merged[row] = value
    return merged


def raw_strings(column: Column) -> list[bytes]:
    """The bytes of each present row of a text, bytes or coded column."""
    assert column.offsets is not None
    data = column.data.tobytes()
    return [data[start:stop] for start, stop in pairwise(column.offsets.tolist())]


def record_maker(layout: Layout) -> Callable[[Iterable[Any]], Any]:
    """What makes one dict or tuple of `layout` from the values of its fields."""
    if layout.kind is Kind.TUPLE:
        return codec.tuple_maker(layout.type_name, layout.keys)
    keys = [codec.id_value(key) for key in layout.keys]
    return lambda items: dict(zip(keys, items, strict=True))


def _packed_values(column: Column) -> list[Any]:
    layout = column.layout
    if not column.count:
        return []
    if layout.kind in NUMERIC:
        return _numeric_values(column)
    if layout.kind is Kind.BYTES:
        return raw_strings(column)
    if layout.kind is Kind.TEXT:
        return [value.decode() for value in raw_strings(column)]
    if layout.kind is Kind.CODED:
        return [codec.loads(value.decode()) for value in raw_strings(column)]
    if layout.kind is Kind.INFO:
        infos: list[dict[Any, Any]] = [{} for _ in range(column.count)]
        for key_text, field in column.items():
            key = codec.id_value(key_text)
            for row, value in zip(field.rows.tolist(), _packed_values(field), strict=True):
                infos[row][key] = value
        return infos
    rows = zip(*map(values, column.fields), strict=True) if column.fields else [()] * column.count
    return list(map(record_maker(layout), rows))


def _numeric_values(column: Column) -> list[Any]:
    layout = column.layout
    if layout.is_scalar:
        return _listed(column.data)
    data = np.array(column.data)  # what users get is theirs to write to
    if column.offsets is None:
        return _listed(data) if layout.kind is Kind.LIST else list(data)
    arrays = [data[start:stop].reshape(layout.shape) for start, stop in pairwise(column.offsets.tolist())]
    return list(map(_listed, arrays)) if layout.kind is Kind.LIST else arrays


def _listed(data: Array) -> list[Any]:
    if data.dtype in _PYTHON_DTYPES:
        return list(data.tolist())
    return list(data) if data.ndim == 1 else list(map(_listed, data))

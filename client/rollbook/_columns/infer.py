"""From lists of plain values to columns, a type at a time rather than a value at a time."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._base.arguments import is_unicode
from rollbook._columns import codec
from rollbook._columns.column import (
    Array,
    Column,
    coded,
    is_number_dtype,
    is_wide,
    numbers,
    ranges,
    records,
    strings,
    texts,
)
from rollbook._columns.combine import Variants, merge, split
from rollbook._columns.images import EncodedImage, ImageColumn
from rollbook._columns.layout import Join, Kind, Layout
from rollbook._columns.plain import NUMBER_SCALARS, plain_array
from rollbook._columns.sparse import SparseColumn, SparseValue, as_arrays

_MOST_FIELDS = 1024  # a dict or tuple with more entries than this is kept as tagged JSON
_FEW_KEYS = 32
dtype_and_shape = attrgetter("dtype", "shape")
_form_of = attrgetter("form")


def columns_of(values: Sequence[Any], info: bool = False) -> Variants:
    """The variants that hold `values`. In an `info`, dicts may differ in their keys, and numbers widen."""
    return by_group(values, list(map(type, values)), lambda kind, group: _of_type(kind, group, info), info)


def record_variants(
    kind: Kind, keys: Sequence[str], choices: Sequence[Variants], size: int, info: bool, type_name: str = ""
) -> Variants:
    """The dicts, tuples or infos that have `choices` under `keys`."""
    if kind is Kind.INFO:
        items = [(key, variant) for key, variants in zip(keys, choices, strict=True) for variant in variants]
        return [records(kind, items, size)]
    pieces = []
    for rows, fields in split(choices, size):
        group = records(kind, list(zip(keys, fields, strict=True)), size if rows is None else len(rows), type_name)
        pieces.append((0, group.spread(rows, size)))
    return merge(pieces, size, join_mode(info))


def join_mode(info: bool) -> Join:
    return Join.WIDEN if info else Join.EXACT


def fits_a_record(keys: Sequence[str], type_name: str) -> bool:
    """Whether a dict or tuple with these keys may be a struct."""
    return len(keys) <= _MOST_FIELDS and all(len(name.encode()) <= limits.NAME_BYTES for name in (type_name, *keys))


def fits_an_array(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether values of this dtype and shape may be a column of numbers."""
    is_vast_and_empty = 0 in shape and math.prod(filter(None, shape)) > limits.MESSAGE_BYTES
    return is_number_dtype(dtype) and len(shape) <= limits.DIMENSIONS and not is_vast_and_empty


def by_group(
    values: Sequence[Any],
    labels: list[Hashable],
    build: Callable[[Any, Sequence[Any]], Variants],
    info: bool,
    width: int = 1,
) -> Variants:
    """Call `build` on the values of each label, and put the results, `width` rows a value, back in their order."""
    if not values:
        return []
    if labels.count(labels[0]) == len(labels):
        return build(labels[0], values)
    numbered = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    groups = np.fromiter(map(numbered.__getitem__, labels), np.int64, len(labels))
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    pieces = [
        (0, variant.spread(ranges(rows * width, np.full(len(rows), width)), len(values) * width))
        for label, rows in zip(numbered, members, strict=True)
        for variant in build(label, list(map(values.__getitem__, rows.tolist())))
    ]
    return merge(pieces, len(values) * width, join_mode(info))


def _of_type(kind: type, values: Sequence[Any], info: bool) -> Variants:
    if kind is type(None):
        return []
    if kind is float or kind is bool or kind in NUMBER_SCALARS:
        return [numbers(np.array(values, kind))]
    if kind is int:
        return _of_ints(values, info)
    if kind is np.ndarray:
        return by_group(values, list(map(dtype_and_shape, values)), lambda _, group: _of_arrays(group, info), info)
    if kind is EncodedImage:
        return by_group(values, [image.layout for image in values], lambda *group: [ImageColumn(*group)], info)
    if kind is SparseValue:
        return by_group(values, list(map(_form_of, values)), lambda _, group: [SparseColumn.of_values(group)], info)
    if kind is str and is_unicode("".join(values)):
        return [texts(values)]
    if kind is bytes:
        return [strings(Layout(Kind.BYTES), values)]
    if kind is list:
        return _of_lists(values, info)
    if kind is dict and info:
        return _of_infos(values)
    if kind is dict:
        return by_group(values, list(map(tuple, values)), _of_dicts, info)
    if issubclass(kind, tuple):
        return by_group(values, list(map(len, values)), lambda length, group: _of_tuples(length, group, info), info)
    return [_as_json(values)]


def _of_ints(values: Sequence[int], info: bool) -> Variants:
    def build(dtype: str | None, group: Sequence[int]) -> Variants:
        return [numbers(np.array(group, dtype)) if dtype else coded(group)]

    try:
        return build("int64", values)
    except OverflowError:
        dtypes: list[Hashable] = [_int_dtype([value]) for value in values]
        return by_group(values, dtypes, build, info)


def _int_dtype(values: Sequence[int]) -> str | None:
    least, most = min(values), max(values)
    return "int64" if least >= -(2**63) and most < 2**63 else "uint64" if least >= 0 and most < 2**64 else None


def _of_arrays(values: Sequence[Array], info: bool) -> Variants:
    first = values[0]
    if fits_an_array(first.dtype, first.shape):
        return [numbers(np.array(values, first.dtype))]
    # Recorders copy arrays without a look at their dtype, to save the loop's time.
    return [_as_json(values)] if plain_array(first) is first else columns_of(list(map(plain_array, values)), info)


def _as_json(values: Sequence[Any]) -> Column:
    return coded(values, dtypes=True)


def _of_lists(values: Sequence[list[Any]], info: bool) -> Variants:
    whole = _list_array(values, mixed=False)
    if whole is not None:
        return [numbers(whole, Kind.LIST)]
    pairs = [(_list_array([value], mixed=True), value) for value in values]

    def build(signature: Hashable, group: Sequence[tuple[Array, list[Any]]]) -> Variants:
        if signature is None:
            return [_as_json([value for _, value in group])]
        return [numbers(np.concatenate([array for array, _ in group]), Kind.LIST)]

    return by_group(pairs, [None if array is None else dtype_and_shape(array) for array, _ in pairs], build, info)


def _list_array(items: Sequence[Any], mixed: bool) -> Array | None:
    """Nested lists of numbers as an array from which `tolist` gives equal lists, or None if there is none."""
    shape = [len(items)]
    while (kinds := set(map(type, items))) == {list}:
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) > limits.DIMENSIONS:
            return None
        shape.append(lengths.pop())
        items = list(chain.from_iterable(items))
    dtype = _list_dtype(kinds, items, mixed)
    return None if dtype is None else np.array(items, dtype).reshape(shape)


def _list_dtype(kinds: set[type], items: Sequence[Any], mixed: bool) -> Any:
    if kinds <= {float, np.float64}:
        return np.float64
    if kinds == {int}:
        return _int_dtype(items)
    if mixed and kinds == {int, float}:
        whole = [item for item in items if type(item) is int]
        return np.float64 if _int_dtype(whole) == "int64" and not is_wide(np.array(whole)) else None
    return next(iter(kinds)) if len(kinds) == 1 and kinds <= NUMBER_SCALARS | {bool} else None


def _of_dicts(keys: tuple[Hashable, ...], values: Sequence[dict[Any, Any]]) -> Variants:
    fields = ([value[key] for value in values] for key in keys)
    return _of_records(Kind.DICT, list(map(codec.id_text, keys)), fields, values, False, "")


def _of_tuples(length: int, values: Sequence[tuple[Any, ...]], info: bool) -> Variants:
    kind = type(values[0])
    keys = getattr(kind, "_fields", None) or list(map(str, range(length)))
    return _of_records(
        Kind.TUPLE, keys, zip(*values, strict=True), values, info, "" if kind is tuple else kind.__name__
    )


def _of_records(
    kind: Kind, keys: Sequence[str], fields: Iterable[Sequence[Any]], values: Sequence[Any], info: bool, type_name: str
) -> Variants:
    if not fits_a_record(keys, type_name):
        return [_as_json(list(map(as_arrays, values)))]
    return record_variants(kind, keys, [columns_of(field, info) for field in fields], len(values), info, type_name)


def _of_infos(values: Sequence[dict[Any, Any]]) -> Variants:
    keys = list(dict.fromkeys(chain.from_iterable(values)))
    if len(keys) > _FEW_KEYS:
        choices = _sparse(values)
    else:
        choices = [columns_of([value.get(key) for value in values], True) for key in keys]
    return record_variants(Kind.INFO, list(map(codec.id_text, keys)), choices, len(values), True)


def _sparse(values: Sequence[dict[Any, Any]]) -> list[Variants]:
    """The variants of each key, in time that follows the entries given rather than rows times keys."""
    entries: dict[Any, tuple[list[int], list[Any]]] = {}
    for row, value in enumerate(values):
        for key, item in value.items():
            rows, items = entries.get(key) or entries.setdefault(key, ([], []))
            rows.append(row)
            items.append(item)
    return [
        [variant.spread(np.array(rows), len(values)) for variant in columns_of(items, True)]
        for rows, items in entries.values()
    ]


def column_of(values: Sequence[Any], dtype: str) -> Column:
    """Scalars of a known dtype, null where a value is None."""
    rows = np.flatnonzero([value is not None for value in values])
    return numbers(np.array([value for value in values if value is not None], dtype)).spread(rows, len(values))

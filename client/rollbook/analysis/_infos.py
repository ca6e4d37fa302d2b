"""One info key, taken from batches of steps as numbers, as categories or as positions."""

from collections.abc import Hashable, Iterator
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import BadQuery, NotFound
from rollbook._columns import codec, unpack
from rollbook._columns.column import Array, Column
from rollbook._columns.layout import NUMERIC, STRINGS, Kind, Layout
from rollbook._store.arrow import from_arrow, to_numpy
from rollbook.analysis._numbering import Numbering

_EXACT_IN_FLOAT = 2**53


class InfoKey:
    """Each method takes a batch's `info` column, and yields rows that have the key, with their values.

    There may be several such groups, since a key has a field for each type that it was given in.
    """

    def __init__(self, info: Layout, key: Hashable, argument: str) -> None:
        """`key` may be a nested one, as `a/b`.

        Raises:
            NotFound: No step has it.
        """
        fields, text = list(_fields(info)), codec.id_text(key)
        self._given = f"{argument}={key!r}"
        self._fields = [(path, layout) for name, path, layout in fields if name == text]
        if not self._fields:
            names = dict.fromkeys(name if len(path) > 1 else codec.id_value(name) for name, path, _ in fields)
            known = f"the keys are {', '.join(map(repr, names))}" if names else "they were recorded without infos"
            raise NotFound(f"{self._given} is in the info of no step; {known}")

    def check_numeric(self) -> None:
        labels = [layout.label for _, layout in self._fields if layout.kind is not Kind.NULL]
        if labels and not any(_is_number(layout) for _, layout in self._fields):
            raise BadQuery(f"{self._given} holds {' and '.join(labels)}; name a key that holds one number a step")

    def numbers(self, info: pa.Array) -> Iterator[tuple[Array, Array]]:
        """As float64. A value that is not one number is left out."""
        for _, column in self._columns(info):
            if _is_number(column.layout):
                yield column.rows, column.data.ravel().astype(np.float64)

    def categories(self, info: pa.Array) -> Iterator[tuple[Array, list[Any], Array]]:
        """As a list of hashable values, and an index into it for each row."""
        for array, column in self._columns(info):
            yield column.rows, *_encoded(array, column)

    def positions(self, info: pa.Array, others: Numbering) -> Iterator[tuple[Array, Array]]:
        """As matrices with a row for each, in which equal positions have equal rows, whatever type they were given in.

        Coordinates are float64. A position that floats cannot hold is one int32, its number in `others`.
        """
        for array, column in self._columns(info):
            rows = column.rows
            if (matrix := _matrix(column)) is not None:
                yield rows, matrix
            elif column.layout.kind in NUMERIC and column.offsets is not None and _floats_hold(column.data):
                starts, lengths = column.offsets[:-1], np.diff(column.offsets)
                for length in np.unique(lengths).tolist():
                    own = lengths == length
                    yield rows[own], column.data[starts[own, None] + np.arange(length)].astype(np.float64)
            else:
                values, index = _encoded(array, column)
                points = list(map(_coordinates, values))
                widths = np.array([-1 if point is None else len(point) for point in points])
                for width in np.unique(widths).tolist():
                    chosen = np.flatnonzero(widths == width)
                    if width < 0:
                        matrix = others.of_values(values[at] for at in chosen)[:, None]
                    else:
                        matrix = np.array([points[at] for at in chosen], np.float64)
                    own = widths[index] == width
                    yield rows[own], matrix[np.searchsorted(chosen, index[own])]

    def _columns(self, info: pa.Array) -> Iterator[tuple[pa.Array, Column]]:
        for path, layout in self._fields:
            array = pc.struct_field(info, list(path))
            if array.null_count < len(array):
                yield array, from_arrow(array, layout)


def _fields(
    info: Layout, prefix: str = "", path: tuple[int, ...] = ()
) -> Iterator[tuple[str, tuple[int, ...], Layout]]:
    for index, (key, layout) in enumerate(zip(info.keys, info.fields, strict=True)):
        yield prefix + key, (*path, index), layout
        if layout.kind in (Kind.INFO, Kind.DICT):
            yield from _fields(layout, f"{prefix}{key}/", (*path, index))


def _is_number(layout: Layout) -> bool:
    return layout.kind in NUMERIC and set(layout.shape) <= {1} and np.dtype(layout.dtype).kind in "biuf"


def _floats_hold(data: Array) -> bool:
    if data.dtype.kind in "iu" and data.size:
        return int(data.min()) >= -_EXACT_IN_FLOAT and int(data.max()) <= _EXACT_IN_FLOAT
    return data.dtype.kind in "biuf"


def _matrix(column: Column) -> Array | None:
    """The coordinates of the present rows, if all have the same number of them."""
    if column.layout.kind in NUMERIC and not column.layout.varies and _floats_hold(column.data):
        return column.data.reshape(column.count, column.data.size // column.count).astype(np.float64)
    if column.layout.kind is Kind.TUPLE and column.fields:
        parts = [_matrix(field) if field.count == column.count else None for field in column.fields]
        whole = [part for part in parts if part is not None]
        return np.hstack(whole) if len(whole) == len(parts) else None
    return None


def _coordinates(value: Any) -> list[float] | None:
    """As `_matrix`, for one hashable value."""
    if isinstance(value, tuple):
        parts = list(map(_coordinates, value))
        return None if None in parts else [number for part in parts for number in part or ()]
    return [value] if isinstance(value, float) or (isinstance(value, int) and abs(value) <= _EXACT_IN_FLOAT) else None


def _encoded(array: pa.Array, column: Column) -> tuple[list[Any], Array]:
    """Hashable values, and an index into them for each present row. Numbers and text are decoded once each."""
    if _is_number(column.layout):
        distinct, index = np.unique(column.data.ravel(), return_inverse=True)
        return list(map(hashable, distinct.tolist())), index
    if column.layout.kind in STRINGS:
        encoded = pc.dictionary_encode(array.drop_null())
        values = unpack.values(from_arrow(encoded.dictionary, column.layout))
        return list(map(hashable, values)), to_numpy(encoded.indices)
    return [hashable(value) for value in unpack.values(column) if value is not None], np.arange(column.count)


def hashable(value: Any) -> Any:
    """Lists and arrays as tuples, and dicts as frozensets of their items."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return tuple(map(hashable, value))
    if isinstance(value, (dict, set)):
        return frozenset(map(hashable, value.items() if isinstance(value, dict) else value))
    return np.nan if isinstance(value, Real) and value != value else value  # one object, so that NaN finds itself

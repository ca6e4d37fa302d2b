"""A column of values in NumPy arrays: the form in which all code between a recorder and Arrow holds them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rollbook._columns import codec
from rollbook._columns.layout import CODED, NULL, NUMERIC, RECORDS, TEXT, Kind, Layout

Array: TypeAlias = NDArray[Any]
Buffer: TypeAlias = bytes | memoryview

_NOTHING = np.empty(0, np.int64)
_LARGE_BYTES = 256
EXACT_IN_FLOAT = 2**53
_FEW = 64  # numbers, which Python compares sooner than NumPy can begin to
_DTYPE_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bhilqBHILQefd"}  # `dtype.name` is slow


@dataclass(slots=True)
class Column:
    """`size` rows, of which only the present ones take room. Never changed once made."""

    layout: Layout
    size: int
    present: Array | None  # the rows that are not null, rising; None if that is all of them
    data: Array  # shaped (count, *shape), or flat where the layout varies
    offsets: Array | None = None  # count + 1 bounds in `data`, where the layout varies
    fields: tuple[Column, ...] = ()  # each has a row for each present row

    @property
    def count(self) -> int:
        """The number of present rows."""
        return self.size if self.present is None else len(self.present)

    @property
    def rows(self) -> Array:
        """The present rows."""
        return np.arange(self.size) if self.present is None else self.present

    @property
    def nbytes(self) -> int:
        """About how large it is on the wire."""
        own = 16 + self.size // 8 + self.data.nbytes + (0 if self.offsets is None else 4 * self.count)
        return own + sum(field.nbytes for field in self.fields) if self.fields else own

    def items(self) -> list[tuple[str, Column]]:
        return list(zip(self.layout.keys, self.fields, strict=True))

    def is_present(self) -> Array:
        if self.present is None:
            return np.ones(self.size, bool)
        mask = np.zeros(self.size, bool)
        mask[self.present] = True
        return mask

    def filled(self, dtype: Any = None) -> Array:
        """The values of a column of fixed shape, with zeros in the null rows."""
        if self.present is None:
            return self.data if dtype is None else self.data.astype(dtype, copy=False)
        full = np.zeros((self.size, *self.layout.shape), dtype or self.data.dtype)
        full[self.present] = self.data
        return full

    def spread(self, rows: Array | None, size: int) -> Column:
        """This column's rows placed at `rows`, which rise, among `size` rows. The others are null."""
        if rows is None or len(rows) == size:
            return self
        present = rows if self.present is None else rows[self.present]
        return Column(self.layout, size, present, self.data, self.offsets, self.fields)

    def take(self, rows: Array, *, share: bool = False) -> Column:
        """The given rows, in that order and with the same layout. -1 gives a null.

        With `share`, large values that lie in a row are not copied, so the result may keep all of this column alive.
        """
        if self.layout.kind is Kind.NULL:
            return nulls(len(rows))
        slots, present = self._taken(rows)
        if self.layout.kind in RECORDS:
            fields = tuple(field.take(slots, share=share) for field in self.fields)
            return Column(self.layout, len(rows), present, _NOTHING, None, fields)
        if self.offsets is None:
            if share and len(slots) and self.data.nbytes >= _LARGE_BYTES * self.count and (np.diff(slots) == 1).all():
                return Column(self.layout, len(rows), present, self.data[slots[0] : slots[-1] + 1])
            return Column(self.layout, len(rows), present, self.data.take(slots, axis=0))
        starts = self.offsets[slots]
        lengths = self.offsets[slots + 1] - starts
        offsets = bounds(lengths)
        if self.count == 1:  # as the name of a lone agent is
            data = np.tile(self.data, len(slots))
        elif offsets[-1] > 256 * len(slots):  # an index for each element would be larger than the data
            data = np.concatenate([self.data[start : start + n] for start, n in zip(starts, lengths, strict=True)])
        else:
            data = self.data[ranges(starts, lengths)]
        return Column(self.layout, len(rows), present, data, offsets)

    def decoded(self) -> Column:
        """The same values, with `data` in memory. Only an `EncodedColumn` differs from that."""
        return Column(self.layout, self.size, self.present, self.data, self.offsets, self.fields)

    def trimmed(self) -> Column:
        """The same values, under a layout that says nothing of types which no row has."""
        if not self.count:
            return nulls(self.size)
        if not self.fields:
            return self
        items = [(key, field.trimmed()) for key, field in self.items()]
        if self.layout.kind is Kind.INFO:
            items = [(key, field) for key, field in items if field.count]
        packed = records(self.layout.kind, items, self.count, self.layout.type_name)
        return replace(packed, size=self.size, present=self.present)

    def _taken(self, rows: Array) -> tuple[Array, Array | None]:
        """For those of `rows` that are present: their places among the present rows, and among `rows`."""
        slots = self._slots(rows)
        if not len(slots) or slots.min() >= 0:
            return slots, None
        present = np.flatnonzero(slots >= 0)
        return slots[present], present

    def _slots(self, rows: Array) -> Array:
        if self.present is None:
            return rows
        if not len(self.present):
            return np.full(len(rows), -1)
        if self.size > 16 * len(rows):
            slots = np.minimum(np.searchsorted(self.present, rows), self.count - 1)
            return np.where(self.present[slots] == rows, slots, -1)
        lookup = np.full(self.size + 1, -1)
        lookup[self.present] = np.arange(self.count)
        return lookup[rows]


class EncodedColumn(Column):
    """Arrays of one shape, in a smaller form from which `data` is made on first use."""

    __slots__ = ("_data",)

    def __init__(self, layout: Layout, size: int, present: Array | None) -> None:
        self.layout, self.size, self.present = layout, size, present
        self.offsets, self.fields = None, ()
        self._data: Array | None = None

    @property
    def data(self) -> Array:  # type: ignore[override]
        if self._data is None:
            self._data = self._decode()
        return self._data

    def _decode(self) -> Array:
        raise NotImplementedError


def nulls(size: int) -> Column:
    return Column(NULL, size, _NOTHING, _NOTHING)


def is_number_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether `numbers` takes arrays of this dtype."""
    return dtype in _DTYPE_NAMES or (not dtype.isnative and dtype.newbyteorder("=") in _DTYPE_NAMES)


def numbers(data: Array, kind: Kind = Kind.ARRAY) -> Column:
    """A column with a row for each entry of the first axis."""
    if not data.dtype.isnative:
        data = data.astype(data.dtype.newbyteorder("="))
    return Column(Layout(kind, _DTYPE_NAMES[data.dtype], data.shape[1:], wide=is_wide(data)), len(data), None, data)


def numbers_where(data: Array, mask: Array) -> Column:
    """As `numbers`, null where `mask` is false."""
    rows = np.flatnonzero(mask)
    return numbers(data[rows]).spread(rows, len(mask))


def ragged(data: Array, lengths: Array, shape: tuple[int, ...] = (-1,), kind: Kind = Kind.ARRAY) -> Column:
    """A column whose rows are consecutive stretches of the flat `data`."""
    layout = Layout(kind, _DTYPE_NAMES[data.dtype], shape, wide=is_wide(data))
    return Column(layout, len(lengths), None, data, bounds(lengths))


def strings(layout: Layout, values: Sequence[bytes]) -> Column:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    return Column(layout, len(values), None, np.frombuffer(b"".join(values), np.uint8), bounds(lengths))


def texts(values: Sequence[str | None], layout: Layout = TEXT) -> Column:
    """A column of text, or of tagged JSON that is already written, null where a value is None."""
    packed = strings(layout, [value.encode() for value in values if value is not None])
    if packed.size == len(values):
        return packed
    rows = np.flatnonzero([value is not None for value in values]) if packed.size else _NOTHING
    return packed.spread(rows, len(values))


def coded(values: Sequence[Any], dtypes: bool = False) -> Column:
    """A column of any plain values, null where a value is None. `dtypes` is that of `codec.dumps`."""
    return texts([None if value is None else codec.dumps(value, dtypes) for value in values], CODED)


def records(kind: Kind, items: Sequence[tuple[str, Column]], size: int, type_name: str = "") -> Column:
    fields = tuple(field for _, field in items)
    keys = tuple(key for key, _ in items)
    layout = Layout(kind, keys=keys, fields=tuple(field.layout for field in fields), type_name=type_name)
    return Column(layout, size, None, _NOTHING, None, fields)


def is_wide(data: Array) -> bool:
    """Whether `data` has a whole number that float64 might round."""
    if data.dtype.itemsize < 8 or data.dtype.kind == "f" or not data.size:
        return False
    least, most = extremes(data)
    return most > EXACT_IN_FLOAT or least < -EXACT_IN_FLOAT


def extremes(data: Array) -> tuple[int, int]:
    """The least and the greatest of one or more whole numbers."""
    if data.size <= _FEW:
        values = (data if data.ndim == 1 else data.ravel()).tolist()
        return min(values), max(values)
    return int(data.min()), int(data.max())


def element_counts(column: Column) -> Array:
    """The number of elements, or of bytes, in each present row."""
    if column.offsets is not None:
        counts: Array = column.offsets[1:] - column.offsets[:-1]
        return counts
    return np.full(column.count, math.prod(column.layout.shape) if column.layout.kind in NUMERIC else 0)


def bounds(lengths: Array) -> Array:
    """Where each of consecutive stretches begins, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def ranges(starts: Array, lengths: Array, step: int = 1) -> Array:
    """For each pair, `length` numbers that count from `start` by `step`, back to back."""
    offsets = bounds(lengths) * step
    expanded: Array = np.repeat(starts - offsets[:-1], lengths)
    expanded += np.arange(0, offsets[-1], step)
    return expanded

"""Large values that are mostly zeros, such as an agent's view of a grid, as their other elements alone.

Each value has a bit for each element, which is set if that is *kept*. Only an element whose bits are all 0 is not, so
-0.0 is kept.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rollbook._columns.column import Array, Buffer, Column, EncodedColumn, bounds, element_counts, is_wide
from rollbook._columns.layout import Kind, Layout

LEAST_ELEMENTS = 128  # fewer would save less than finding them costs. `_copies.c` has this number too
_SAMPLE_ROWS = 8
_FEW_BYTES = 8 << 20
_ANY_LENGTH = Layout(Kind.ARRAY, shape=(-1,))
_SET_BITS = bytes(number.bit_count() for number in range(256))


class SparseValue(NamedTuple):
    """One array, as compiled code copies it."""

    form: bytes  # the character of its dtype and then its shape, each as an intp
    bits: bytes
    kept: bytes

    @property
    def full_bytes(self) -> int:
        """About those of the array."""
        return 8 * len(self.bits) * np.dtype(chr(np.frombuffer(self.form, np.intp)[0])).itemsize


def as_arrays(value: Any) -> Any:
    """`value` with an array for each `SparseValue`. Those lie only in dicts."""
    if type(value) is dict:
        return {key: as_arrays(part) for key, part in value.items()}
    return SparseColumn.of_values([value]).data[0] if type(value) is SparseValue else value


def is_worth_packing(column: Column) -> bool:
    """Judged by a few of its values, which have a fixed shape."""
    if column.layout.dtype == "bool" or math.prod(column.layout.shape) < LEAST_ELEMENTS:
        return False
    sample = _as_unsigned(column.data[:: column.count // _SAMPLE_ROWS + 1])
    return int(np.count_nonzero(sample)) <= sample.size // 4


@dataclass(frozen=True)
class _Packed:
    """Each part has a row for each value."""

    bits: Array
    kept: Column
    weight: int  # of a value, in `Column.nbytes`


class SparseColumn(EncodedColumn):
    """Taking and joining rows leaves them packed, so that a flush unpacks one row group at a time."""

    __slots__ = ("_packed",)

    def __init__(self, layout: Layout, packed: _Packed, size: int = -1, present: Array | None = None) -> None:
        super().__init__(layout, len(packed.bits) if present is None else size, present)
        self._packed = packed

    @staticmethod
    def of(column: Column) -> SparseColumn:
        """The present rows of a column of numbers, which keep their weight."""
        if isinstance(column, SparseColumn):
            return SparseColumn(column.layout, column._packed)
        values = np.ascontiguousarray(column.data).reshape(column.count, -1)
        is_kept = _as_unsigned(values) != 0
        bits = np.packbits(is_kept, axis=1, bitorder="little")
        offsets = _kept_bounds(bits.tobytes(), len(values))
        kept = _rows(values.ravel()[_index(is_kept, offsets[-1], values)], offsets)
        return SparseColumn(column.layout, _Packed(bits, kept, values[0].nbytes))

    @staticmethod
    def of_values(values: Sequence[SparseValue]) -> SparseColumn:
        """They have one form. They weigh what they do in a batch, but at least 1/31 of their full size."""
        bits, kept = (list(map(itemgetter(part), values)) for part in (1, 2))
        code, *shape = np.frombuffer(values[0].form, np.intp).tolist()
        elements, count = np.frombuffer(b"".join(kept), chr(code)), len(values)
        offsets = bounds(np.fromiter(map(len, kept), np.int64, count) // elements.itemsize)
        weight = max(len(bits[0]) + elements.nbytes // count, 8 * len(bits[0]) * elements.itemsize // 31 + 1)
        packed = _Packed(np.frombuffer(b"".join(bits), np.uint8).reshape(count, -1), _rows(elements, offsets), weight)
        return SparseColumn(Layout(Kind.ARRAY, elements.dtype.name, tuple(shape), wide=is_wide(elements)), packed)

    @staticmethod
    def unpacked(nonzero: bytes, data: bytes, count: int, layout: Layout) -> Column:
        """From the fields of a `Column` message. Its values weigh their full size, as they will in a row group.

        Raises:
            ValueError: The arguments do not fit each other.
        """
        elements, dtype = math.prod(layout.shape), np.dtype(layout.dtype)
        if elements < LEAST_ELEMENTS:
            raise ValueError(f"needs values of at least {LEAST_ELEMENTS} elements")
        if len(nonzero) != (wanted := count * -(-elements // 8)):
            raise ValueError(f"has the wrong length: {len(nonzero):,} bytes where its rows need {wanted:,}")
        bits = np.frombuffer(nonzero, np.uint8).reshape(count, -1)
        if elements % 8 and bits[:, -1].max() >> elements % 8:
            raise ValueError("has a bit set beyond the last element of a value")
        offsets = _kept_bounds(nonzero, count)
        if len(data) != (wanted := int(offsets[-1]) * dtype.itemsize):
            raise ValueError(f"needs {wanted:,} bytes of data, and has {len(data):,}")
        kept = np.frombuffer(data, dtype)
        packed = _Packed(bits, _rows(kept, offsets), elements * dtype.itemsize)
        return SparseColumn(replace(layout, wide=is_wide(kept)), packed)

    @staticmethod
    def joined(columns: Sequence[SparseColumn]) -> Column:
        """Their present rows. They have one layout."""
        parts = [column._packed for column in columns]
        bits = np.concatenate([part.bits for part in parts])
        offsets = bounds(np.concatenate([element_counts(part.kept) for part in parts]))
        kept = _rows(np.concatenate([part.kept.data for part in parts]), offsets)
        weight = -(-sum(part.weight * len(part.bits) for part in parts) // len(bits))
        return SparseColumn(columns[0].layout, _Packed(bits, kept, weight))

    @property
    def nbytes(self) -> int:
        return 16 + self.size // 8 + self.count * self._packed.weight

    def packed(self) -> tuple[Buffer, Buffer]:
        """The `nonzero` and the `data` of a `Column` message."""
        return self._packed.bits.ravel().data, self._packed.kept.data.view(np.uint8).data

    def spread(self, rows: Array | None, size: int) -> Column:
        if rows is None or len(rows) == size:
            return self
        return SparseColumn(self.layout, self._packed, size, rows if self.present is None else rows[self.present])

    def take(self, rows: Array, *, share: bool = False) -> Column:
        (slots, present), own = self._taken(rows), self._packed
        packed = _Packed(own.bits.take(slots, axis=0), own.kept.take(slots), own.weight)
        return SparseColumn(self.layout, packed, len(rows), present)

    def _decode(self) -> Array:
        is_kept = np.unpackbits(self._packed.bits, axis=1, count=math.prod(self.layout.shape), bitorder="little")
        values = np.zeros((self.count, *self.layout.shape), self.layout.dtype)
        kept = self._packed.kept.data
        values.ravel()[_index(is_kept.view(bool), len(kept), values)] = kept
        return values


def _kept_bounds(bits: bytes, count: int) -> Array:
    """Of each value's kept elements, among those of all."""
    return bounds(np.frombuffer(bits.translate(_SET_BITS), np.uint8).reshape(count, -1).sum(1, np.int32))


def _index(is_kept: Array, kept: int, values: Array) -> Array:
    """Places are quicker than the mask, but at 8 bytes each they may take several times the room of `values`."""
    return np.flatnonzero(is_kept) if 8 * kept <= max(values.nbytes, _FEW_BYTES) else is_kept.ravel()


def _as_unsigned(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _rows(elements: Array, offsets: Array) -> Column:
    return Column(_ANY_LENGTH, len(offsets) - 1, None, elements, offsets)

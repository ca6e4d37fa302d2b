"""Numbers in place of text, so that NumPy can group the rows of many batches."""

from collections.abc import Hashable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns.column import Array
from rollbook._store.arrow import to_numpy


class Numbering:
    """Numbers values 0, 1, 2, ... in order of first appearance."""

    def __init__(self, first: Iterable[Hashable] = ()) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.of_values(first)

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def values(self) -> list[Hashable]:
        return list(self._numbers)

    def of_values(self, values: Iterable[Hashable]) -> Array:
        numbers = self._numbers
        return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int32)

    def of_column(self, texts: pa.Array) -> Array:
        """A number for each row, at the cost of one look-up for each distinct text. Null is the value None."""
        encoded = pc.dictionary_encode(texts, null_encoding="encode")
        numbers: Array = self.of_values(encoded.dictionary.to_pylist())[to_numpy(encoded.indices)]
        return numbers

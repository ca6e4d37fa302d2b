"""Guesses how large the values that a buffer has set aside are, from a sample of their entries."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rollbook._columns.batched import Each, Masked
from rollbook._columns.images import EncodedImage
from rollbook._columns.sparse import SparseValue
from rollbook._episodes.events import AgentStep

_SCALAR_BYTES = {type(None): 1, bool: 1, int: 8, float: 8}
_SAMPLE = 16
_MOST_SHRINKING = 8  # of a `SparseValue`, since a seal unpacks those that differ in shape or are kept as JSON


def size_of(values: Collection[Any]) -> tuple[int, int]:
    """About how many bytes `values` will take in a batch, and how many entries the dicts and lists among them have."""
    sample = values if len(values) <= _SAMPLE else list(values)[:: len(values) // _SAMPLE + 1]
    size = entries = 0
    for value in sample:
        if scalar_bytes := _SCALAR_BYTES.get(type(value)):
            size += scalar_bytes
        elif isinstance(value, (np.ndarray, EncodedImage)):
            size += value.nbytes
        elif isinstance(value, (str, bytes)):
            size += len(value)
        elif type(value) is SparseValue:
            size += max(sum(map(len, value)), value.full_bytes // _MOST_SHRINKING)
            entries += len(value)
        else:
            parts = _parts(value)
            inner_size, inner_entries = size_of(parts) if parts else (0, 0)
            size += 8 + inner_size
            entries += len(parts) + inner_entries
    taken = max(len(sample), 1)
    return size * len(values) // taken, entries * len(values) // taken


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Each):
        return value.values
    if isinstance(value, Masked):
        return (value.value,)
    return value.messages if isinstance(value, AgentStep) else ()

"""Turns the values of a call that covers some lanes of a vector env, in any order, into those that a recorder takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rollbook._capture.vector_recorder import VectorRecorder
from rollbook._columns.column import Array

_LARGE_ROW_BYTES = 1024


def mask_of(recorder: VectorRecorder, lanes: Iterable[int]) -> Array:
    mask = np.zeros(recorder.lanes, bool)
    mask[list(lanes)] = True
    return mask


def spread(recorder: VectorRecorder, values: Any, lanes: list[int]) -> Any:
    """Give `values`, which have a row for each of `lanes`, a row for every lane. Large rows are not copied."""
    every = range(recorder.lanes)
    is_whole = lanes == list(every)

    def spread_part(value: Any) -> Any:
        if not isinstance(value, (np.ndarray, dict, tuple, list)):
            value = recorder.snapshot(value)  # a tensor is an array only now
        if isinstance(value, dict):
            return {key: spread_part(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(spread_part, value))
        if not (isinstance(value, list) or np.ndim(value)) or len(value) != len(lanes):
            return value
        is_rows = isinstance(value, list) or value.dtype == object
        if is_whole and not is_rows:
            return value
        if is_rows or value.nbytes >= _LARGE_ROW_BYTES * len(lanes):
            return list(map(dict(zip(lanes, value, strict=True)).get, every))
        whole = np.zeros((len(every), *value.shape[1:]), value.dtype)
        whole[lanes] = value
        return whole

    return spread_part(values)

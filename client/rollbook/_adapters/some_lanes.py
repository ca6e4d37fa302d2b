"""Turns the values of a call that covers some lanes of a vector env, in any order, into those that a recorder takes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rollbook._capture.blocks import by_step
from rollbook._capture.vector_recorder import VectorRecorder
from rollbook._columns.column import Array

_LARGE_ROW_BYTES = 1024


class SentExtras:
    """Keeps what was attached to a call, a row for each of its actions, until each lane's result arrives."""

    def __init__(self, recorder: VectorRecorder) -> None:
        self._recorder = recorder
        self._by_lane: dict[int, dict[str, Any]] = {}

    def send(self, lanes: list[int]) -> None:
        attached = self._recorder.take_attached()
        if not (attached or self._by_lane):
            return
        self._by_lane |= {lane: {} for lane in lanes}
        for name, value in attached.items():
            try:
                rows = by_step(value, len(lanes))
            except ValueError:
                cause = f"it has not one row for each of the call's {len(lanes)} actions"
                message = f"the attached value {name!r} was not recorded, because {cause}"
                self._recorder.note_loss("extras", message, topic=f"rows of {name!r}")
            else:
                for lane, row in zip(lanes, rows, strict=True):
                    self._by_lane[lane][name] = row

    @contextmanager
    def received(self, lanes: list[int]) -> Iterator[None]:
        """Record those lanes' step within this. What has been attached since they were sent waits for its own call."""
        recorder = self._recorder
        waiting = recorder.take_attached()
        own = {lane: self._by_lane.pop(lane) for lane in lanes if lane in self._by_lane}
        for name in dict.fromkeys(name for extras in own.values() for name in extras):
            recorder.attach(**{name: [own.get(lane, {}).get(name) for lane in range(recorder.lanes)]})
        yield
        if waiting:
            recorder.attach(**waiting)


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

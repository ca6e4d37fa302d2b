"""The values that a writer has been given to log, until a batch takes them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollbook._columns.column import Array, Column, numbers, numbers_where, texts

_WIDTH = 5
# Where a value lies among the steps.
GIVEN_STEP = 0  # at the step that the user gave
CLOCK_OR_COUNT = 1  # at the clock; or, in a run without steps, at its number among the values of its name
CLOCK = 2  # at the clock, even in such a run


class Series(NamedTuple):
    """Values of one name, each at a step that the user gave. Nothing else may change the arrays."""

    name: str
    steps: Array
    values: Array
    micros: Array


class LoggedValues:
    """Any thread may call `add`, and only the background worker calls `take`."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._series: list[Series] = []
        self._series_values = 0  # only decides when to seal, so a race between threads does no harm
        self._counts: Counter[str] = Counter()  # by name, of the values that came without a step

    def __len__(self) -> int:
        return len(self._items) // _WIDTH + self._series_values

    def add(self, items: list[Any], series: Sequence[Series] = ()) -> None:
        """`items` is flat, with five for each value: its name, its step, where it lies, the value and its time."""
        self._items.extend(items)
        if series:
            self._series.extend(series)
            self._series_values += sum(len(one.steps) for one in series)

    def take(self) -> Iterator[dict[str, Column]]:
        """The columns of a `Metrics` for the single values, and of one for the series, if there are any."""
        if self._items:
            yield self._take_items()
        if self._series:
            yield self._take_series()

    def _take_items(self) -> dict[str, Column]:
        length = len(self._items)
        names, steps, places, values, times = (self._items[item:length:_WIDTH] for item in range(_WIDTH))
        del self._items[:length]
        counts, nth = self._counts, [-1] * len(names)
        for row, name in enumerate(names):
            if places[row] == CLOCK_OR_COUNT:
                nth[row] = counts[name]
                counts[name] += 1
        return {
            "name": texts(names),
            "value": numbers(np.array(values, np.float64)),
            "step": numbers(np.array(steps, np.int64)),
            "time": numbers(np.array(times, np.int64)),
            "nth": numbers_where(np.array(nth, np.int64), np.array(places) != GIVEN_STEP),
        }

    def _take_series(self) -> dict[str, Column]:
        count, self._series_values = len(self._series), 0
        names, steps, values, times = zip(*self._series[:count], strict=True)
        del self._series[:count]
        rows = np.repeat(np.arange(count), list(map(len, steps)))
        return {
            "name": texts(names).take(rows),
            "value": numbers(np.concatenate(values, dtype=np.float64)),
            "step": numbers(np.concatenate(steps, dtype=np.int64)),
            "time": numbers(np.concatenate(times, dtype=np.int64)),
            "nth": numbers_where(rows, np.zeros(len(rows), bool)),
        }

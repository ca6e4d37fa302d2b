"""The values that a writer has been given to log, until a batch takes them."""

from collections import Counter
from typing import Any

import numpy as np

from rollbook._columns.column import Column, numbers, numbers_where, texts

_WIDTH = 5
# Where a value lies among the steps.
GIVEN_STEP = 0  # at the step that the user gave
CLOCK_OR_COUNT = 1  # at the clock; or, in a run without steps, at its number among the values of its name
CLOCK = 2  # at the clock, even in such a run


class LoggedValues:
    """Any thread may call `add`, and only the background worker calls `take`."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._counts: Counter[str] = Counter()  # by name, of the values that came without a step

    def __len__(self) -> int:
        return len(self._items) // _WIDTH

    def add(self, items: list[Any]) -> None:
        """`items` is flat, with five for each value: its name, its step, where it lies, the value and its time."""
        self._items.extend(items)

    def take(self) -> dict[str, Column] | None:
        """The columns of a `Metrics`, if there are values."""
        length = len(self._items)
        if not length:
            return None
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

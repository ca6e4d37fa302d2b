"""Works out in which call of a vector env each episode began, so that steps of different lanes can be put in order.

A *tick* counts a stream's calls of `step`. A step lies at its episode's first tick plus its `t`. Ticks are not stored,
but they follow from the lengths of a lane's episodes, the autoreset mode, and episodes being numbered as they begin.
"""

from itertools import groupby

import numpy as np

from rollbook._columns.column import Array

EPISODE = np.dtype(
    [
        ("is_known", "?"),  # it has a row in `episodes`; the other fields are zero if not
        ("is_complete", "?"),
        ("lane", "i8"),
        ("length", "i8"),
        ("started_at", "i8"),
        ("ended_at", "i8"),
        ("step", "i8"),
    ]
)


class Timeline:
    def __init__(self, lanes: int, autoreset: str | None) -> None:
        self._resets_by_step = autoreset == "next_step"
        self._free = [0] * lanes  # the tick after each lane's last step
        self._reset_steps = [0] * lanes  # 1 if the lane's next step only resets it
        self._ended_at = [0] * lanes
        self.latest_start = 0
        self._latest_lane = -1
        self._latest_reset = -1  # the time of the last reset that lanes waited for

    @property
    def next_starts(self) -> Array:
        """Where each lane's next episode begins, which is where one that is still open did."""
        starts: Array = np.add(self._free, self._reset_steps)
        return starts

    def starts(self, episodes: Array) -> Array:
        """The first tick of each of the next episodes, which are of the dtype `EPISODE` and in order of number."""
        free, reset_steps, ended_at = self._free, self._reset_steps, self._ended_at
        rows = episodes[["started_at", "lane", "length", "ended_at", "is_complete"]].tolist()
        starts = []
        for started_at, group in groupby(rows, key=lambda row: row[0]):
            together = list(group)
            # Lanes that waited for the same reset begin together, as soon as the last of them is free.
            waited = {row[1] for row in together if started_at > ended_at[row[1]]}
            if waited and started_at == self._latest_reset:
                shared = self.latest_start
            elif waited:
                shared = max(free[lane] for lane in waited) + min(reset_steps[lane] for lane in waited)
                self._latest_reset = started_at
            for _, lane, length, ended, is_complete in together:
                start = shared if lane in waited else free[lane] + reset_steps[lane]
                waited.discard(lane)
                start = max(start, self.latest_start + (lane <= self._latest_lane))
                self.latest_start, self._latest_lane = start, lane
                free[lane], ended_at[lane] = start + length, ended
                reset_steps[lane] = int(self._resets_by_step and is_complete)
                starts.append(start)
        return np.array(starts, np.int64)

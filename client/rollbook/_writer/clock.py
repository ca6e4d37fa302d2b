"""A process's own count of steps, and the samples of it from which readers add up the run's clock."""

from array import array

import numpy as np

from rollbook._columns.column import Array, Column, numbers, texts
from rollbook._protocol.tables import CLOCK_CAUSES

STEP, GIVEN, TRAINER = range(len(CLOCK_CAUSES))
_CAUSES = texts(CLOCK_CAUSES)
# Each of the first 1,024 moves of the count is kept. After that, the gap between two that are kept is at most 1/512 of
# all the moves so far.
_EXACT_BITS = 10
_PAUSES_A_BATCH = 8
_PAUSE_FACTOR = 3  # a pause is this many times longer than the mean spacing of a batch's moves


class Clock:
    """The count is the one number in `cell`, so that step buffers can add to it directly, even from compiled code."""

    def __init__(self, value: int) -> None:
        self.cell = array("q", [value])
        self.first_step = value

    @property
    def value(self) -> int:
        return self.cell[0]

    @value.setter
    def value(self, value: int) -> None:
        self.cell[0] = value


class ClockSampler:
    """Chooses a few of the moments at which the count moved. Other threads may call only `note_setting`.

    A step costs the loop nothing here, since each call of a recorder is captured with its count and time anyway.
    """

    def __init__(self, first_step: int) -> None:
        self._step = first_step  # as of the last move that was taken
        self._calls: list[tuple[Array, Array]] = []  # times and counts
        self._settings: list[tuple[float, int, int, int]] = []
        self._steps_seen = self._sets = 0
        self._was_given = False

    def note_calls(self, times: Array, steps: Array) -> None:
        if len(times):
            self._calls.append((np.array(times, np.float64), np.array(steps, np.int64)))

    def note_setting(self, time: float, before: int, step: int, cause: int) -> None:
        # A trainer's count goes on from a step that the user gave, so it is then on the run's clock as well.
        self._was_given |= cause == GIVEN
        self._settings.append((time, before, step, GIVEN if self._was_given else cause))

    def take(self, until: float) -> dict[str, Column] | None:
        """The columns of a `ClockSamples`, once all calls up to the time `until` have been noted."""
        set_times, set_before, set_steps, set_causes = self._take_settings(until)
        times, steps = self._take_calls(until)
        if not len(times) and not len(set_times):
            return None
        # The count before a call is that after the call before it, unless it was set in between.
        before = np.concatenate([[self._step], steps])
        before[np.searchsorted(times, set_times, "right")] = set_steps
        self._step = int(before[-1])
        moved = np.flatnonzero(before[:-1] != steps)
        kept = moved[_telling(times[moved], self._steps_seen)]
        kept_sets = _telling(set_times, self._sets)
        sets = self._sets + np.concatenate([np.searchsorted(set_times, times[kept]), kept_sets + 1])
        self._steps_seen += len(moved)
        self._sets += len(set_times)
        if not len(sets):
            return None
        at = np.concatenate([times[kept], set_times[kept_sets]])
        order = np.argsort(at, kind="stable")
        return {
            "time": numbers((at[order] * 1e6).astype(np.int64)),
            "before": numbers(np.concatenate([before[kept], set_before[kept_sets]])[order]),
            "step": numbers(np.concatenate([steps[kept], set_steps[kept_sets]])[order]),
            "cause": _CAUSES.take(np.concatenate([np.full(len(kept), STEP), set_causes[kept_sets]])[order]),
            "sets": numbers(sets[order].astype(np.int64)),
        }

    def _take_settings(self, until: float) -> tuple[Array, Array, Array, Array]:
        count = len(self._settings)  # other threads only append
        while count and self._settings[count - 1][0] > until:
            count -= 1
        taken = np.array(self._settings[:count], "f8,i8,i8,i8")
        del self._settings[:count]
        return np.maximum.accumulate(taken["f0"]), taken["f1"], taken["f2"], taken["f3"]

    def _take_calls(self, until: float) -> tuple[Array, Array]:
        chunks = self._calls or [(np.empty(0), np.empty(0, np.int64))]
        times, steps = chunks[0] if len(chunks) == 1 else map(np.concatenate, zip(*chunks, strict=True))
        if len(chunks) > 1:
            order = np.argsort(times, kind="stable")
            times, steps = times[order], steps[order]
        count = int(np.searchsorted(times, until, "right"))
        self._calls = []
        self.note_calls(times[count:], steps[count:])
        return times[:count], steps[:count]


def _telling(times: Array, earlier: int) -> Array:
    """Which of some moves to keep: evenly spaced ones, the first and the last, and the ends of the longest pauses.

    `earlier` is the number of moves before them. The pauses are where other processes evaluate and log.
    """
    count = len(times)
    stride = 1 << max((earlier + count).bit_length() - _EXACT_BITS, 0)
    if stride == 1 or count <= 2:
        return np.arange(count)
    spacing = np.diff(times)
    pauses = np.flatnonzero(spacing > _PAUSE_FACTOR * (times[-1] - times[0]) / count)
    pauses = pauses[np.argsort(spacing[pauses])[-_PAUSES_A_BATCH:]]
    return np.unique(np.concatenate([[0, count - 1], np.arange(-earlier % stride, count, stride), pauses, pauses + 1]))

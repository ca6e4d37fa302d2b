"""The one clock of a run: from each writer's own count of steps to the steps that all had taken by then.

docs/clock.md has the rules. A writer's steps are *counted*, and added to those of the others, until it first sets its
count. From then on its count stands for the whole run, and only the steps that others have counted since it was last
set are added to it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbook._columns.column import Array
from rollbook._reading.lifetimes import Lifetime, resumers


class Samples(NamedTuple):
    """One writer's rows of the table `clock`, in order of time."""

    time: Array
    before: Array
    step: Array
    sets: Array
    is_set: Array
    is_trainer: Array  # set to a trainer's own count

    def since(self, first: int) -> "Samples":
        return Samples(*(column[first:] for column in self))

    @staticmethod
    def given(times: Sequence[int], steps: Sequence[int]) -> "Samples":
        """Of a count that is known to be the run's clock throughout."""
        at, step, every = np.array(times, np.int64), np.array(steps, np.int64), np.ones(len(times), bool)
        return Samples(at, step, step, 2 * np.arange(len(at)), every, ~every)


@dataclass(frozen=True)
class _Count:
    """A number that jumps from `before` to `after` at each time, moves evenly in between, and begins at 0."""

    time: Array
    before: Array
    after: Array

    def at(self, times: Array) -> Array:
        if not len(self.time):
            return np.zeros(len(times))
        last = np.searchsorted(self.time, times, "right") - 1
        following = np.minimum(last + 1, len(self.time) - 1)
        share = (times - self.time[last]) / np.maximum(self.time[following] - self.time[last], 1) * (following > last)
        return np.where(last < 0, 0.0, self.after[last] + share * (self.before[following] - self.after[last]))


def _sum(counts: Sequence[_Count]) -> _Count:
    """In one pass over all their times, since a run may have thousands of writers."""
    times, jumps, turns = [np.empty(0, np.int64)], [np.empty(0)], [np.empty(0)]
    for count in (count for count in counts if len(count.time)):
        spans, rises = np.diff(count.time), count.before[1:] - count.after[:-1]
        times.append(count.time)
        jumps.append(count.after - count.before + np.append(count.before[0], rises * (spans == 0)))
        turns.append(np.diff(rises * (spans > 0) / np.maximum(spans, 1), prepend=0, append=0))
    order = np.argsort(time := np.concatenate(times), kind="stable")
    time, jump, slope = time[order], np.concatenate(jumps)[order], np.cumsum(np.concatenate(turns)[order])
    after = np.cumsum(jump)
    after[1:] += np.cumsum(slope[:-1] * np.diff(time))
    return _Count(time, after - jump, after)


class _SetCount:
    """A writer's count from its first setting on."""

    def __init__(self, samples: Samples, counted: _Count) -> None:
        """`counted` is the sum of all counted steps."""
        self.times = samples.time[samples.is_set]
        # Where a trainer's own count began: what to add to it, and to the counted steps, for the run's clock.
        self.trainer_shift = self.counted_shift = 0.0
        self._count = _Count(samples.time, samples.before, samples.step)
        self._counted = counted
        # Between these samples and the next it was set at times that were not sent, so it is taken as it stands.
        self._is_set_often = np.append(np.diff(samples.sets) > samples.is_set[1:], False)
        was_set = samples.is_set | np.append(False, self._is_set_often[:-1])
        self._counted_when_set = counted.at(samples.time[_latest(was_set)])
        self._is_trainer = samples.is_trainer[_latest(samples.is_set)]

    def shift(self, times: Array, steps: Array) -> Array:
        """What to add to `steps`, the count at `times`."""
        last, counted = np.searchsorted(self._count.time, times).clip(1) - 1, self._counted.at(times)
        since = np.where(self._is_set_often[last], 0.0, counted - self._counted_when_set[last])
        # A trainer knows only of its own steps, so its count moves the clock on and never back.
        of_trainer = np.maximum(since + self.trainer_shift, counted + self.counted_shift - steps)
        return np.where(self._is_trainer[last], of_trainer, since)

    def clock(self, times: Array) -> Array:
        steps = self._count.at(times)
        clock: Array = steps + self.shift(times, steps)
        return clock


def _latest(flags: Array) -> Array:
    """For each place, the last one up to it whose flag is true."""
    return np.maximum.accumulate(np.arange(len(flags)) * flags)


class RunClock:
    def __init__(self, lives: Sequence[Lifetime], samples: Mapping[str, Samples]) -> None:
        """`lives` are in order of start. `samples` are by writer, for those that send them, in the store's time."""
        self._first_steps = {life.writer.id: life.first_step for life in lives}
        self._own = {id: _counted(own, self._first_steps[id]) for id, own in samples.items()}
        self._counted = _sum(list(self._own.values()))
        self._set = {
            id: _SetCount(own.since(int(own.is_set.argmax())), self._counted)
            for id, own in samples.items()
            if own.is_set.any()
        }
        known = [*_resumptions(lives), *_of_unsampled(lives, samples)]
        self._setters = [*(_SetCount(one, self._counted) for one in known), *self._set.values()]
        set_at = np.concatenate([np.empty(0, np.int64), *(setter.times for setter in self._setters)])
        order = np.argsort(set_at, kind="stable")
        self._set_at = set_at[order]
        self._set_by = np.repeat(np.arange(len(self._setters)), [len(one.times) for one in self._setters])[order]
        for life in lives:
            if (own := self._set.get(life.writer.id)) is not None:
                started = np.array([life.started])
                clock = self._at(started)[0] if life.resume_step is None else life.resume_step
                own.trainer_shift, own.counted_shift = clock - life.first_step, clock - self._counted.at(started)[0]

    def place(self, writer: str, times: Array, steps: Array) -> Array:
        """The run's clock when that writer's own count was `steps`, at `times`."""
        if writer not in self._own:
            return steps
        shift = self._at(times) - self._own[writer].at(times) - self._first_steps[writer]
        if (own := self._set.get(writer)) is not None:
            shift = np.where(times > own.times[0], own.shift(times, steps), shift)
        placed: Array = steps + np.rint(shift).astype(np.int64)
        return placed

    def _at(self, times: Array) -> Array:
        """The clock goes on from whichever count was set last."""
        clock = self._counted.at(times)
        last = np.searchsorted(self._set_at, times) - 1
        rows = np.flatnonzero(last >= 0)
        setters = self._set_by[last[rows]]
        for setter in np.unique(setters).tolist():
            own = rows[setters == setter]
            clock[own] = self._setters[setter].clock(times[own])
        return clock


def _counted(samples: Samples, first_step: int) -> _Count:
    """Up to the moment of its first setting."""
    size = int(samples.is_set.argmax()) + 1 if samples.is_set.any() else len(samples.time)
    after = np.where(samples.is_set, samples.before, samples.step)
    return _Count(samples.time[:size], samples.before[:size] - first_step, after[:size] - first_step)


def _resumptions(lives: Sequence[Lifetime]) -> list[Samples]:
    """Ranks that resume from one checkpoint start a little apart, and only the first sets the clock."""
    found, recording_until = [], dict[int, int]()
    for life in lives:
        if (step := life.resume_step) is not None:
            if recording_until.get(step, -1) < life.started:
                found.append(Samples.given([life.started - 1], [step]))
            recording_until[step] = max(recording_until.get(step, -1), life.last_recorded)
    return found


def _of_unsampled(lives: Sequence[Lifetime], samples: Mapping[str, Samples]) -> list[Samples]:
    """Writers that send no samples, as in format 1, are not added up. The run stands where the furthest came to."""
    resumed = [life for life in lives if life.resume_step is not None]
    unsampled = (life for life in lives if life.writer.id not in samples and life.has_moved)
    found, reached = [], 0
    for life in sorted(unsampled, key=lambda life: life.last_recorded):
        reached = max(reached, min([life.record.status.clock, *resumers(life, resumed).values()]))
        times = [min(life.started, life.last_recorded), life.last_recorded]
        found.append(Samples.given(times, [life.first_step, reached]))
    return found

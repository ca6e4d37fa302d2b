"""The one clock of a run: from each writer's own count of steps to the steps that all had taken by then.

docs/clock.md has the rules. A writer's steps are *counted*, and added to those of the others, until it first sets its
count. From then on its count stands for the whole run, and only the steps that others have counted since it was last
set are added to it.

An `init` that takes no training steps, such as an evaluator, cannot move the clock back. A step that it sets below the
clock is a *local* setting, which places only its own rows and those of its workers.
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

    def only(self, kept: Array) -> "Samples":
        """As if the count had not been set at the other samples, all of which are settings."""
        time, before, step, sets, is_set, is_trainer = (column[kept] for column in self)
        follows_gap = np.diff(np.flatnonzero(kept), prepend=-1) > 1
        before = np.where(follows_gap, np.append(before[:1], step[:-1]), before)
        sets = np.cumsum(np.where(follows_gap, 1, np.diff(sets, prepend=0)))
        return Samples(time, before, step, sets, is_set, is_trainer)

    @staticmethod
    def given(times: Sequence[int], steps: Sequence[int]) -> "Samples":
        """The samples of a count that is known to be the run's clock throughout."""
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
    """The sum of the counts, made in one pass over all their times, since a run may have thousands of writers."""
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


class _StepSettings(NamedTuple):
    """The steps that one `init` and its workers have set, in order of time."""

    time: Array
    step: Array
    is_local: Array


class RunClock:
    """Gives the run's clock for any writer's own count."""

    def __init__(self, lifetimes: Sequence[Lifetime], samples: Mapping[str, Samples]) -> None:
        """`lifetimes` are in order of start. `samples` are by writer, for those that send them, in the store's time."""
        self._first_steps = {lifetime.writer.id: lifetime.first_step for lifetime in lifetimes}
        self._inits = {lifetime.writer.id: lifetime.init for lifetime in lifetimes}
        self._own = {id: _counted(own, self._first_steps[id]) for id, own in samples.items()}
        self._counted = _sum(list(self._own.values()))
        set_by = {id: own.since(int(own.is_set.argmax())) for id, own in samples.items() if own.is_set.any()}
        self._set = {id: _SetCount(own, self._counted) for id, own in set_by.items()}
        # Whether these settings move the clock depends on where all the others have put it.
        untrained = {one.writer.id for one in lifetimes if not one.activity.trained}
        undecided = {id: own for id, own in set_by.items() if id in untrained}

        known = [
            _SetCount(one, self._counted) for one in (*_resumptions(lifetimes), *_of_unsampled(lifetimes, samples))
        ]
        setters = [*known, *(count for id, count in self._set.items() if id not in undecided)]
        self._follow(setters, lifetimes)
        is_local = self._local_settings(undecided)
        if shared := [own.only(~is_local[id]) for id, own in undecided.items() if not is_local[id].all()]:
            self._follow([*setters, *(_SetCount(own, self._counted) for own in shared)], lifetimes)
        self._settings = _settings_by_init(lifetimes, undecided, is_local)

    def place(self, writer: str, times: Array, steps: Array) -> Array:
        """The run's clock when that writer's own count was `steps`, at `times`."""
        if writer not in self._own:
            return steps
        shift = self._at(times) - self._own[writer].at(times) - self._first_steps[writer]
        has_set = np.zeros(len(times), bool)
        if (own := self._set.get(writer)) is not None:
            has_set = times > own.times[0]
            shift = np.where(has_set, own.shift(times, steps), shift)
        placed: Array = steps + np.rint(shift).astype(np.int64)
        if (settings := self._settings.get(self._inits[writer])) is not None:
            last = np.searchsorted(settings.time, times) - 1
            local = np.where(has_set, steps, settings.step[last])
            placed = np.where((last >= 0) & settings.is_local[last], local, placed)
        return placed

    def _follow(self, setters: Sequence[_SetCount], lifetimes: Sequence[Lifetime]) -> None:
        """Make `setters` the counts that the clock goes on from."""
        self._setters = setters
        set_at = np.concatenate([np.empty(0, np.int64), *(setter.times for setter in setters)])
        order = np.argsort(set_at, kind="stable")
        self._set_at = set_at[order]
        self._set_by = np.repeat(np.arange(len(setters)), [len(one.times) for one in setters])[order]
        for lifetime in lifetimes:
            if (own := self._set.get(lifetime.writer.id)) is not None:
                started = np.array([lifetime.started])
                clock = self._at(started)[0] if lifetime.resume_step is None else lifetime.resume_step
                own.trainer_shift, own.counted_shift = clock - lifetime.first_step, clock - self._counted.at(started)[0]

    def _local_settings(self, settings: Mapping[str, Samples]) -> dict[str, Array]:
        """For each writer, which of its settings lie below the clock. Each of the others moves the clock on."""
        if not settings:
            return {}
        times = np.concatenate([own.time for own in settings.values()])
        steps = np.concatenate([own.step for own in settings.values()])
        clock, counted = self._at(times), self._counted.at(times)
        earlier_settings = np.searchsorted(self._set_at, times)
        is_local = np.zeros(len(times), bool)
        latest = None  # of those that have moved the clock
        for at in np.argsort(times, kind="stable").tolist():
            if latest is not None and earlier_settings[latest] == earlier_settings[at]:
                clock[at] = steps[latest] + counted[at] - counted[latest]
            is_local[at] = steps[at] < round(clock[at])
            latest = latest if is_local[at] else at
        ends = np.cumsum([len(own.time) for own in settings.values()])
        return dict(zip(settings, np.split(is_local, ends[:-1]), strict=True))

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


class LoggedClock:
    """The clock of a run that takes no training steps, such as one of offline RL: the step that was logged last."""

    def __init__(self, times: Array, steps: Array) -> None:
        """`times` are in order."""
        self._times = times
        self._steps = np.append(0, steps)

    def place(self, writer: str, times: Array, steps: Array) -> Array:
        placed: Array = self._steps[np.searchsorted(self._times, times)]
        return placed


def _settings_by_init(
    lifetimes: Sequence[Lifetime], samples: Mapping[str, Samples], is_local: Mapping[str, Array]
) -> dict[str, _StepSettings]:
    """A `resume_step` that resumes nothing counts as a local setting."""
    found: dict[str, list[tuple[int, int, bool]]] = {}
    for lifetime in lifetimes:
        if lifetime.writer.HasField("resume_step") and lifetime.resume_step is None:
            found.setdefault(lifetime.init, []).append((lifetime.started - 1, lifetime.writer.resume_step, True))
        if (own := samples.get(lifetime.writer.id)) is not None:
            found.setdefault(lifetime.init, []).extend(
                zip(own.time, own.step, is_local[lifetime.writer.id], strict=True)
            )
    return {init: _StepSettings(*map(np.array, zip(*sorted(rows), strict=True))) for init, rows in found.items()}


def _counted(samples: Samples, first_step: int) -> _Count:
    """A writer's counted steps, up to the moment of its first setting."""
    size = int(samples.is_set.argmax()) + 1 if samples.is_set.any() else len(samples.time)
    after = np.where(samples.is_set, samples.before, samples.step)
    return _Count(samples.time[:size], samples.before[:size] - first_step, after[:size] - first_step)


def _resumptions(lifetimes: Sequence[Lifetime]) -> list[Samples]:
    """Ranks that resume from one checkpoint start a little apart, and only the first sets the clock."""
    found, recording_until = [], dict[int, int]()
    for lifetime in lifetimes:
        if (step := lifetime.resume_step) is not None:
            if recording_until.get(step, -1) < lifetime.started:
                found.append(Samples.given([lifetime.started - 1], [step]))
            recording_until[step] = max(recording_until.get(step, -1), lifetime.last_recorded)
    return found


def _of_unsampled(lifetimes: Sequence[Lifetime], samples: Mapping[str, Samples]) -> list[Samples]:
    """Writers that send no samples, as in format 1, are not added up. The run stands where the furthest came to."""
    resumed = [lifetime for lifetime in lifetimes if lifetime.resume_step is not None]
    unsampled = (lifetime for lifetime in lifetimes if lifetime.writer.id not in samples and lifetime.has_moved)
    found, reached = [], 0
    for lifetime in sorted(unsampled, key=lambda lifetime: lifetime.last_recorded):
        reached = max(reached, min([lifetime.record.status.clock, *resumers(lifetime, resumed).values()]))
        times = [min(lifetime.started, lifetime.last_recorded), lifetime.last_recorded]
        found.append(Samples.given(times, [lifetime.first_step, reached]))
    return found

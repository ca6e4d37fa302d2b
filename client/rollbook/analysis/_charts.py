"""Curves for a screen, which asks again every few seconds.

Bins here are a power of two wide. So a run is summed up alone, in one pass, before the longest run is known; its sums
can be remembered; and the points of a live curve stay where they are as it grows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollbook._base.arguments import check_choice, check_count
from rollbook._base.limits import MIB
from rollbook._columns.column import Array
from rollbook._measures.envs import TRANSFORMED, Env, streams_of
from rollbook._measures.measures import (
    AvailableMeasures,
    EnvValues,
    Measure,
    interrupted,
    offered,
    read,
    united,
    within,
)
from rollbook._measures.threads import for_each_sound
from rollbook._reading.stored_run import StoredRun
from rollbook._store.arrow import to_numpy
from rollbook.analysis._bins import Band, Sums, bands, final_value
from rollbook.analysis._bootstrap import STATS, Bootstrap
from rollbook.analysis._experiments import differing_keys, experiments
from rollbook.analysis._groups import Label, Member
from rollbook.analysis._memory import RunMemory

MOST_POINTS = 2000
_RESAMPLES = 1000


@dataclass(frozen=True)
class Line:
    """A point covers the steps above `after`, up to `step`. `low` and `high` are NaN where one run has a value."""

    group: Label
    details: tuple[str, ...]  # what `group` says beyond the value of `by`
    place: int  # among the groups, with or without values, so that it is the same in the charts of other metrics
    team: str | None
    members: list[Member]
    differing: list[str]  # the keys in which its runs differ besides their seeds
    final: float | None  # over all its runs, each at its own end, whatever the range of steps
    after: Array
    step: Array
    value: Array
    low: Array
    high: Array
    n_runs: Array

    def plain(self) -> dict[str, list[Any]]:
        """Its arrays, for strict JSON."""
        arrays = {name: getattr(self, name) for name in ("after", "step", "value", "low", "high", "n_runs")}
        return {name: np.ma.masked_invalid(array).tolist() for name, array in arrays.items()}


@dataclass(frozen=True)
class Chart:
    lines: list[Line] = field(default_factory=list)
    run_lines: list[Line] = field(default_factory=list)
    groups: int = 0  # with or without values
    width: int = 1
    # What was left out: values, lives of which a reward was lost, episodes and runs.
    nonfinite: int = 0
    lost: int = 0
    interrupted: int = 0
    absent: int = 0  # runs that have no value at all, though other seeds of theirs do
    per_point: float = 0.0  # how many values a run has in a point, on average


class _Summed(NamedTuple):
    """One member in bins of `2**shift` steps, of which the first starts after the chart's origin."""

    by_team: dict[str | None, Sums]
    shift: int
    largest: int
    finals: dict[str | None, float]
    nonfinite: int
    lost: int


class Charts:
    """Draws up charts, and remembers the sums of runs that have ended. Many threads may use one."""

    def __init__(self, memory_bytes: int = 64 * MIB) -> None:
        self._remembered = RunMemory(memory_bytes).remembered

    def chart(
        self,
        runs: Sequence[StoredRun],
        metric: str,
        phase: str = "train",
        by: Any = "group",
        bins: int = 400,
        start: int | None = None,
        stop: int | None = None,
        stat: str = "iqm",
        each_run: bool = False,
    ) -> Chart:
        """A line for each group and team, of at most `bins` points, with a 95% band over seeds.

        Args:
            runs: Freshly listed, for that tells whether one has changed.
            start, stop: The first and the last step to include.
            each_run: Also give each run's own line, labelled with its group.
        """
        measure, bins = Measure.of(metric, phase), min(check_count(bins, "bins", least=1), MOST_POINTS)
        start = 0 if start is None else check_count(start, "start")
        stop = None if stop is None else check_count(stop, "stop", least=start)
        bootstrap = Bootstrap(check_choice(stat, "stat", STATS), 0.95, _RESAMPLES, 0)
        origin = max(start - 1, 0)  # step 0 joins the first bin
        sound = for_each_sound(runs, lambda run: self._summed(run, measure, bins, origin, start, stop))
        runs, by_run = list(sound), list(sound.values())
        members = [Member(run, env) for run, (by_env, _) in zip(runs, by_run, strict=True) for env in by_env]
        found, cut = [one for by_env, _ in by_run for one in by_env.values()], sum(count for _, count in by_run)
        shift, largest = max((one.shift for one in found), default=0), max((one.largest for one in found), default=0)
        sums = [{t: _widened(sums, shift - one.shift, bins) for t, sums in one.by_team.items()} for one in found]
        # Charts of anything but a reward have no lines of transformed rewards, so those take the last places.
        groups = sorted(experiments(members, by), key=lambda group: TRANSFORMED in group.details)
        group_of = {place: number for number, group in enumerate(groups) for place in group.places}

        def line(band: Band) -> Line:
            place, own = group_of[band.places[0]], [members[at] for at in band.places]
            final = final_value((found[at].finals.get(band.team, np.nan) for at in band.places), bootstrap)
            after = origin + (band.bins << shift)
            points = np.where(band.bins == 0, start - 1, after), after + np.minimum(1 << shift, largest - after)
            label, details, _ = groups[place]
            return Line(label, details, place, band.team, own, differing_keys(own), final, *points, *band.estimates)

        together = bands(sums, (group.places for group in groups), bootstrap, measure.is_record)
        apart = (
            bands(sums, ([place] for place in range(len(members))), bootstrap, measure.is_record) if each_run else ()
        )
        absent = sum(
            not found[at].by_team for group in {band.group for band in together} for at in groups[group].places
        )
        left_out = sum(one.nonfinite for one in found), sum(one.lost for one in found), cut, absent
        drawn = list(map(line, together)), list(map(line, apart))
        return Chart(*drawn, len(groups), 1 << shift, *left_out, per_point=_per_point(sums))

    def offered(self, runs: Sequence[StoredRun]) -> AvailableMeasures:
        """What any of `runs` has curves of."""

        def of(run: StoredRun) -> AvailableMeasures:
            return self._remembered(
                run, "offer", lambda: offered(run), lambda available: 100 * sum(map(len, available))
            )

        return united(runs, of)

    def _summed(
        self, run: StoredRun, measure: Measure, bins: int, origin: int, start: int, stop: int | None
    ) -> tuple[dict[Env, _Summed], int]:
        """The run's sums in each of its envs, and how many of its episodes in the range were interrupted."""
        envs = measure.envs(self._remembered(run, "streams", lambda: streams_of(run), lambda own: 400 * len(own)))

        def summed(origin: int, start: int, stop: int | None) -> dict[Env, _Summed]:
            def answer() -> dict[Env, _Summed]:
                readings = read(run, measure, envs, start, stop)
                return {env: _sum(reading, bins, origin, measure.is_record) for env, reading in readings.items()}

            return self._remembered(run, (measure, bins, start, stop), answer, _size)

        by_env = summed(origin, start, stop)
        if start or stop is not None:
            whole = summed(0, 0, None)
            by_env = {env: _part_of(own, whole.get(env, own)) for env, own in by_env.items()}
        if measure.kind == "log":
            return by_env, 0
        question = ("interrupted", measure.phase)
        cut = self._remembered(run, question, lambda: interrupted(run, measure.phase), lambda rows: rows.nbytes)
        return by_env, int(within(to_numpy(cut["step"]), start, stop).sum())


def _sum(reading: EnvValues, bins: int, origin: int, is_record: bool) -> _Summed:
    by_team, nonfinite, lost = reading
    largest = max((int(points.steps.max()) for points in by_team.values()), default=origin)
    shift = (max(largest - origin - 1, 0) // bins).bit_length()
    summed = {}
    for team, (steps, values, _) in by_team.items():
        places = steps - (origin + 1)
        places >>= shift
        summed[team] = Sums.of(np.maximum(places, 0, out=places), values)
    finals = {team: summed[team].best() if is_record else points.final() for team, points in by_team.items()}
    return _Summed(summed, shift, largest, finals, nonfinite, lost)


def _part_of(part: _Summed, whole: _Summed) -> _Summed:
    """A seed that has no value in a range of steps is still one of its line's, and still ends where it does."""
    empty = Sums.of(np.empty(0, np.int64), np.empty(0))
    return part._replace(by_team=dict.fromkeys(whole.by_team, empty) | part.by_team, finals=whole.finals)


def _widened(sums: Sums, shift: int, size: int) -> Sums:
    places = np.arange(len(sums.counts)) >> shift
    return Sums(np.bincount(places, sums.totals, size), np.bincount(places, sums.counts, size))


def _per_point(sums: Sequence[dict[str | None, Sums]]) -> float:
    counts = [own.counts for by_team in sums for own in by_team.values()]
    return float(sum(own.sum() for own in counts) / max(sum(map(np.count_nonzero, counts)), 1))


def _size(by_env: dict[Env, _Summed]) -> int:
    return sum(array.nbytes for summed in by_env.values() for sums in summed.by_team.values() for array in sums)

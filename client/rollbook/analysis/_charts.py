"""Curves for a screen, which asks again every few seconds.

Bins here are a power of two wide. So a run is summed up alone, in one pass, before the longest run is known; its sums
can be remembered; and the points of a live curve stay where they are as it grows.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rollbook._formats.column import Array
from rollbook._formats.limits import MIB
from rollbook._reading.stored_run import StoredRun, state_name
from rollbook._recording.arguments import check_choice, check_count
from rollbook.analysis._bins import Band, Sums, bands
from rollbook.analysis._bootstrap import STATS, Bootstrap
from rollbook.analysis._groups import Label, group_labels
from rollbook.analysis._measures import Measure, Offer, offered, read, united
from rollbook.analysis._threads import for_each

MOST_POINTS = 2000
_RESAMPLES = 1000
_ENTRY_BYTES = 1024  # about what a key and its objects take
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Line:
    """A point covers the steps above `after`, up to `step`. `low` and `high` are NaN where one run has a value."""

    group: Label
    team: str | None
    runs: list[StoredRun]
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
    width: int = 1
    nonfinite: int = 0  # values that were left out


class _Summed(NamedTuple):
    """One run in bins of `2**shift` steps, of which the first starts after the chart's origin."""

    by_team: dict[str | None, Sums]
    shift: int
    largest: int
    nonfinite: int


class Charts:
    """Draws up charts, and remembers the sums of runs that have ended. Many threads may use one."""

    def __init__(self, memory_bytes: int = 64 * MIB) -> None:
        self._spare_bytes = memory_bytes
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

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
        bootstrap, labels = Bootstrap(check_choice(stat, "stat", STATS), 0.95, _RESAMPLES, 0), group_labels(runs, by)
        origin = max(start - 1, 0)  # step 0 joins the first bin

        def summed(run: StoredRun) -> _Summed:
            question = (measure, bins, start, stop)
            return self._remembered(run, question, lambda: _sum(run, measure, bins, origin, start, stop), _size)

        found = for_each(runs, summed)
        shift, largest = max((one.shift for one in found), default=0), max((one.largest for one in found), default=0)
        by_run = [{t: _widened(sums, shift - one.shift, bins) for t, sums in one.by_team.items()} for one in found]

        def line(band: Band, group: Label, own: list[StoredRun]) -> Line:
            after = origin + (band.bins << shift)
            step = after + np.minimum(1 << shift, largest - after)
            return Line(group, band.team, own, np.where(band.bins == 0, start - 1, after), step, *band.estimates)

        together = bands(by_run, labels, bootstrap, measure.is_record)
        apart = bands(by_run, range(len(runs)), bootstrap, measure.is_record) if each_run else ()
        return Chart(
            [line(band, band.group, [runs[place] for place in band.places]) for band in together],
            [line(band, labels[band.places[0]], [runs[band.places[0]]]) for band in apart],
            1 << shift,
            sum(one.nonfinite for one in found),
        )

    def offered(self, runs: Sequence[StoredRun]) -> Offer:
        """What any of `runs` has curves of."""

        def of(run: StoredRun) -> Offer:
            return self._remembered(run, "offer", lambda: offered(run), lambda offer: 100 * sum(map(len, offer)))

        return united(runs, of)

    def _remembered(
        self, run: StoredRun, question: Hashable, answer: Callable[[], _Result], size: Callable[[_Result], int]
    ) -> _Result:
        summary = run._summary
        if state_name(summary) == "running":
            return answer()
        # A late sync, a resumed attempt, a deleted table and a new run of the same id each change one of these.
        version = (summary.started_at_micros, summary.heard_at_micros, summary.size_bytes, len(summary.writers))
        key = (run.project, run.id, version, question)
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                kept: _Result = self._kept[key][0]
                return kept
        found = answer()
        with self._lock:
            if key not in self._kept:
                self._kept[key] = found, size(found) + _ENTRY_BYTES
                self._spare_bytes -= self._kept[key][1]
            while self._spare_bytes < 0 and self._kept:
                self._spare_bytes += self._kept.popitem(last=False)[1][1]
        return found


def _sum(run: StoredRun, measure: Measure, bins: int, origin: int, start: int, stop: int | None) -> _Summed:
    by_team, nonfinite = read(run, measure, start, stop)
    largest = max((int(points.steps.max()) for points in by_team.values()), default=origin)
    shift = (max(largest - origin - 1, 0) // bins).bit_length()
    summed = {}
    for team, (steps, values) in by_team.items():
        places = steps - (origin + 1)
        places >>= shift
        summed[team] = Sums.of(np.maximum(places, 0, out=places), values)
    return _Summed(summed, shift, largest, nonfinite)


def _widened(sums: Sums, shift: int, size: int) -> Sums:
    places = np.arange(len(sums.counts)) >> shift
    return Sums(np.bincount(places, sums.totals, size), np.bincount(places, sums.counts, size))


def _size(summed: _Summed) -> int:
    return sum(array.nbytes for sums in summed.by_team.values() for array in sums)

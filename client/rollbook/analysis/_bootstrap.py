"""A statistic over seeds, and its percentile bootstrap interval.

The mean, the interquartile mean and the median are all means of the middle of a sorted sample. So a resample is told
by how often its middle holds the lowest seed, the second lowest, and so on. Those counts do not depend on the values:
one matrix product gives every resample's statistic in every bin, with no sorting of resampled values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbook._columns.column import Array

STATS = ("iqm", "mean", "median")
CI, RESAMPLES = 0.95, 50_000  # for final scores, unless the caller chooses others
_CELLS = 1 << 20  # of the draws that are made at once
_CACHED_CELLS = 1 << 17  # of the statistics that are ranked at once
_SMALL_PRODUCT = 1 << 18  # multiplications; for more, OpenBLAS wakes threads that cost more than they save


class Estimates(NamedTuple):
    value: Array
    low: Array  # NaN, as is `high`, where there is nothing to resample
    high: Array
    n_runs: Array


@dataclass(frozen=True)
class Bootstrap:
    stat: str
    ci: float
    resamples: int
    seed: int

    def of_rows(self, values: Array) -> Estimates:
        """For each row of `values`, which has a column for each run and NaN where that has no value. None is empty."""
        ordered, counts = np.sort(values, axis=1), (~np.isnan(values)).sum(axis=1)
        found = np.full((3, len(values)), np.nan)
        for count in np.unique(counts).tolist():
            rows = np.flatnonzero(counts == count)
            found[:, rows] = self._estimate(ordered[rows, :count], [np.arange(count)])
        return Estimates(found[0], found[1], found[2], counts)

    def of_values(self, values: Array) -> float:
        """The statistic alone."""
        return float(self._estimate(np.sort(values)[None], [])[0, 0])

    def of_tasks(self, values: Array, tasks: Array) -> Estimates:
        """As Agarwal et al. define them: the IQM of all `values`, and the mean and the median of the tasks' means.

        Each value is resampled among those of its own task.
        """
        order = np.lexsort((tasks, values))
        ranks = [np.flatnonzero(tasks[order] == task) for task in np.unique(tasks)]
        estimate = self._estimate if self.stat == "iqm" else self._estimate_over_means
        value, low, high = estimate(values[order][None], ranks)
        return Estimates(value, low, high, np.array([len(values)]))

    def of_counts(self, strata: list[Array], statistic: Callable[[Array], Array]) -> Array:
        """The values, lows and highs, a row each, of statistics other than `stat`. `strata` lists the places of each.

        `statistic` takes a row for each resample, with how often that holds each place, and gives a row of results.
        """
        count = sum(map(len, strata))
        value = statistic(np.ones((1, count)))
        if count == len(strata):
            return np.vstack([value, np.full((2, value.size), np.nan)])
        resampled = np.concatenate([statistic(counts) for counts in self._middles(strata, count, 0)])
        return np.vstack([value, np.quantile(resampled, [(1 - self.ci) / 2, (1 + self.ci) / 2], axis=0)])

    def _estimate_over_means(self, ordered: Array, strata: list[Array]) -> Array:
        """As `_estimate`, of one row, for the statistic of the strata's means."""
        scale, found = _scale(ordered), np.full((3, 1), np.nan)
        scaled, statistic = ordered[0] * scale, np.mean if self.stat == "mean" else np.median
        found[0] = statistic([scaled[ranks].mean() for ranks in strata])
        if len(scaled) > len(strata):
            sizes = np.array([len(ranks) for ranks in strata])
            starts = np.cumsum(sizes) - sizes
            means = (np.add.reduceat(scaled[draws], starts, axis=1) / sizes for draws in self._draws(strata))
            resampled = np.concatenate([statistic(own, axis=1) for own in means])
            found[1:, 0] = np.quantile(resampled, [(1 - self.ci) / 2, (1 + self.ci) / 2])
        within: Array = np.clip(found, scaled[0], scaled[-1]) / scale
        return within

    def _estimate(self, ordered: Array, strata: list[Array]) -> Array:
        """The value, low and high of each sorted row. `strata` lists the columns of each; none, for no interval."""
        count = ordered.shape[1]
        cut = {"mean": 0, "iqm": count // 4, "median": (count - 1) // 2}[self.stat]
        kept, found = count - 2 * cut, np.full((3, len(ordered)), np.nan)
        scale = _scale(ordered)
        scaled = ordered * scale
        found[0] = scaled[:, cut : count - cut].sum(axis=1) / kept
        if 0 < len(strata) < count:
            weights = np.concatenate(list(self._middles(strata, count, cut))).T.copy()
            step, few = max(1, _CACHED_CELLS // self.resamples), max(1, _SMALL_PRODUCT // weights.size)
            for start in range(0, len(ordered), step):
                rows = scaled[start : start + step]
                sums = np.empty((len(rows), self.resamples))
                for at in range(0, len(rows), few):
                    np.matmul(rows[at : at + few], weights, out=sums[at : at + few])
                for bound, share in ((1, (1 - self.ci) / 2), (2, (1 + self.ci) / 2)):
                    found[bound, start : start + step] = _quantile(sums, share) / kept
        # Rounding must not take a mean outside its values: seeds that agree give exactly their value.
        within: Array = np.clip(found, scaled[:, 0], scaled[:, -1]) / scale
        return within

    def _middles(self, strata: list[Array], count: int, cut: int) -> Iterator[Array]:
        """For each resample, how often its middle holds each rank."""
        for draws in self._draws(strata):
            draws.sort(axis=1)
            cells = draws[:, cut : count - cut] + np.arange(len(draws))[:, None] * count
            yield np.bincount(cells.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)

    def _draws(self, strata: list[Array]) -> Iterator[Array]:
        """Some resamples at a time, each a row of ranks, stratum by stratum."""
        # A generator for each sample, so that an interval does not depend on what else is computed with it.
        random = np.random.default_rng(self.seed)
        for start in range(0, self.resamples, step := max(1, _CELLS // sum(map(len, strata)))):
            size = min(step, self.resamples - start)
            yield np.hstack([ranks[random.integers(len(ranks), size=(size, len(ranks)))] for ranks in strata])


def _scale(rows: Array) -> float:
    """A power of two, by which multiplying is exact, that keeps the sum of any row from overflowing."""
    return float(2.0 ** -(rows.shape[1].bit_length() + 1)) if np.abs(rows).max() > 1e300 else 1.0


def _quantile(rows: Array, share: float) -> Array:
    """`np.quantile` of each row, which it reorders. NumPy partitions at one place several times faster than at two."""
    place = share * (rows.shape[1] - 1)
    below = min(int(place), rows.shape[1] - 2)
    rows.partition(below, axis=1)
    between: Array = rows[:, below] + (rows[:, below + 1 :].min(axis=1) - rows[:, below]) * (place - below)
    return between

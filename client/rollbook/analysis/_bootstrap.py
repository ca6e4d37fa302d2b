"""A statistic over seeds, and its percentile bootstrap interval.

The mean, the interquartile mean and the median are all means of the middle of a sorted sample. So a resample is told
by how often its middle holds the lowest seed, the second lowest, and so on. Those counts do not depend on the values:
one matrix product gives every resample's statistic in every bin, with no sorting of resampled values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbook._formats.column import Array

STATS = ("iqm", "mean", "median")
_CELLS = 1 << 20  # of any one temporary array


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

    def of_strata(self, values: Array, strata: Array) -> Estimates:
        """For all of `values` together, with each resampled among those of its own stratum."""
        order = np.lexsort((strata, values))
        ranks = [np.flatnonzero(strata[order] == stratum) for stratum in np.unique(strata)]
        value, low, high = self._estimate(values[order][None], ranks)
        return Estimates(value, low, high, np.array([len(values)]))

    def _estimate(self, ordered: Array, strata: list[Array]) -> Array:
        """The value, low and high of each sorted row. `strata` lists the columns of each."""
        count = ordered.shape[1]
        cut = {"mean": 0, "iqm": count // 4, "median": (count - 1) // 2}[self.stat]
        kept, found = count - 2 * cut, np.full((3, len(ordered)), np.nan)
        # By a power of two, which is exact, so that no sum overflows.
        scale = 2.0 ** -(count.bit_length() + 1) if np.abs(ordered).max() > 1e300 else 1.0
        scaled = ordered * scale
        found[0] = scaled[:, cut : count - cut].sum(axis=1) / kept
        if count > len(strata):
            weights = np.concatenate(list(self._middles(strata, count, cut))).T
            ends = np.array([1 - self.ci, 1 + self.ci]) / 2 * (self.resamples - 1)
            below, above = np.floor(ends).astype(int), np.ceil(ends).astype(int)
            for start in range(0, len(ordered), step := max(1, _CELLS // self.resamples)):
                sums = scaled[start : start + step] @ weights
                sums.sort(axis=1)  # faster than np.quantile's partition
                bounds = sums[:, below] + (sums[:, above] - sums[:, below]) * (ends - below)
                found[1:, start : start + step] = bounds.T / kept
        # Rounding must not take a mean outside its values: seeds that agree give exactly their value.
        within: Array = np.clip(found, scaled[:, 0], scaled[:, -1]) / scale
        return within

    def _middles(self, strata: list[Array], count: int, cut: int) -> Iterator[Array]:
        """For each resample, how often its middle holds each rank."""
        # A generator for each sample, so that an interval does not depend on what else is computed with it.
        random = np.random.default_rng(self.seed)
        for start in range(0, self.resamples, step := max(1, _CELLS // count)):
            size = min(step, self.resamples - start)
            draws = np.hstack([ranks[random.integers(len(ranks), size=(size, len(ranks)))] for ranks in strata])
            draws.sort(axis=1)
            cells = draws[:, cut : count - cut] + np.arange(size)[:, None] * count
            yield np.bincount(cells.ravel(), minlength=size * count).reshape(size, count).astype(float)

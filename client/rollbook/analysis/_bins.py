"""From each run's sums in the bins of the clock to a line over seeds."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rollbook._columns.column import Array
from rollbook._measures.threads import for_each
from rollbook.analysis._bootstrap import Bootstrap, Estimates


class Sums(NamedTuple):
    """One run's values, by bin."""

    totals: Array
    counts: Array

    @staticmethod
    def of(bins: Array, values: Array, size: int = 0) -> "Sums":
        return Sums(np.bincount(bins, values, size), np.bincount(bins, minlength=size))

    def means(self, best_so_far: bool) -> Array:
        """NaN for an empty bin, and for one whose sum overflowed."""
        is_valid = (self.counts > 0) & np.isfinite(self.totals)
        means: Array = np.divide(self.totals, self.counts, out=np.full(len(is_valid), np.nan), where=is_valid)
        return np.where(is_valid, np.fmax.accumulate(means), np.nan) if best_so_far else means

    def best(self) -> float:
        """The highest mean of a bin."""
        return float(np.fmax.reduce(self.means(best_so_far=False)))


class Band(NamedTuple):
    group: int
    team: str | None
    places: list[int]  # of the runs that it is over
    bins: Array  # those in which any of them has a value
    estimates: Estimates


def bands(
    by_run: Sequence[Mapping[str | None, Sums]],
    groups: Iterable[Sequence[int]],
    bootstrap: Bootstrap,
    best_so_far: bool,
) -> list[Band]:
    """A band for each group and team, in their order. Each run gives its mean in a bin. All sums have one length."""

    def band(line: tuple[int, str | None, list[int]]) -> Band:
        _, team, places = line
        means = np.column_stack([by_run[place][team].means(best_so_far) for place in places])
        bins = np.flatnonzero(~np.isnan(means).all(axis=1))
        return Band(*line, bins, bootstrap.of_rows(means[bins]))

    return [one for one in for_each(lines(by_run, groups), band) if len(one.bins)]


def lines(
    teams: Sequence[Collection[str | None]], groups: Iterable[Sequence[int]]
) -> Iterator[tuple[int, str | None, list[int]]]:
    """Each group's number and team in order, with the places of its runs, given each run's teams."""
    for group, members in enumerate(groups):
        for team in sorted({team for place in members for team in teams[place]}, key=lambda team: team or ""):
            yield group, team, [place for place in members if team in teams[place]]


def final_value(finals: Iterable[float], bootstrap: Bootstrap) -> float | None:
    """Where a line ends, over all its seeds. Its last bin would hold only those that ran longest."""
    finite = [final for final in finals if math.isfinite(final)]
    return bootstrap.of_values(np.array(finite)) if finite else None

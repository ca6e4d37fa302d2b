"""Rewards that have an entry for each of several objectives, and their sums over each life."""

from dataclasses import dataclass

import numpy as np

from rollbook._base.problems import Problems
from rollbook._columns.column import Array, Column, element_counts, nulls, ragged, ranges
from rollbook._columns.combine import Variants, combine, only
from rollbook._columns.layout import Kind, Layout
from rollbook._episodes.block import OPEN, Block

_VECTORS = Layout(Kind.ARRAY, "float64", (-1,))


def numbers_and_vectors(rewards: Variants, size: int) -> tuple[Column, Column]:
    """Some rewards as the columns `reward` and `reward_vector`."""
    vectors = [(0, variant) for variant in rewards if variant.layout.shape]
    if not vectors:
        return only(rewards, size), nulls(size)
    return only([variant for variant in rewards if not variant.layout.shape], size), combine(_VECTORS, vectors, size)


def is_paid(rewards: Variants, size: int) -> Array:
    """For each row, whether its reward has an entry that is neither zero nor NaN."""
    paid = np.zeros(size, bool)
    for variant in rewards:
        paid[np.repeat(variant.rows, element_counts(variant))[np.abs(variant.data.ravel()) > 0]] = True
    return paid


@dataclass
class VectorTotals:
    """Each array has an entry for each life."""

    sums: Array  # a row of them, padded with zeros
    objectives: Array  # 0 if it has had no vector, and -1 if its rewards cannot be added up

    def take(self, lives: Array) -> "VectorTotals":
        return VectorTotals(self.sums[lives], self.objectives[lives])

    @property
    def is_entry(self) -> Array:
        """Where `sums` is no padding."""
        found: Array = np.arange(self.sums.shape[1]) < self.objectives[:, None]
        return found

    def column(self) -> Column:
        having = np.flatnonzero(self.objectives > 0)
        return ragged(self.sums[self.is_entry], self.objectives[having]).spread(having, len(self.objectives))


class VectorSums:
    """Carries the sums of a stream's open lives from block to block."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._open: dict[int, tuple[Array, int]] = {}  # by slot, as a life's entries in `VectorTotals`

    def add(self, block: Block, owner: Array, lives: Array) -> VectorTotals | None:
        """The sums so far, or None if no life has any. `lives` has the accumulator's figures for the scalar rewards."""
        vectors, count = block.reward_vector, len(block.slot)
        if not vectors.count and not self._open:
            return None
        going_on = ((life, int(block.slot[life])) for life in np.flatnonzero(~block.fresh).tolist())
        carried = {life: self._open.pop(slot) for life, slot in going_on if slot in self._open}
        lengths, paid = element_counts(vectors), owner[vectors.rows]
        width = max([int(lengths.max(initial=0)), *(len(sums) for sums, _ in carried.values())])
        totals = VectorTotals(np.zeros((count, width)), np.zeros(count, np.int64))
        for life, (sums, objectives) in carried.items():
            totals.sums[life, : len(sums)], totals.objectives[life] = sums, objectives
        with np.errstate(all="ignore"):
            np.add.at(totals.sums, (np.repeat(paid, lengths), ranges(lengths * 0, lengths)), vectors.data.ravel())
        is_first = totals.objectives[paid] == 0
        totals.objectives[paid[is_first]] = lengths[is_first]
        # A scalar zero adds nothing to a vector, and is what envs pay an agent that has no turn.
        is_mixed = (totals.objectives > 0) & (lives["reward"] != 0) & ~lives["lost_reward"]
        is_mixed[paid[(totals.objectives[paid] != lengths) & (totals.objectives[paid] > 0)]] = True
        if is_mixed.any():
            message = "a life's rewards differ in their number of objectives, so it has no total. Its steps are kept"
            self._problems.lose("reward totals", message, int(is_mixed.sum()))
        totals.objectives[is_mixed | (lives["lost_reward"] & (totals.objectives > 0))] = -1
        for life in np.flatnonzero((block.outcome == OPEN) & (totals.objectives != 0)).tolist():
            self._open[int(block.slot[life])] = totals.sums[life].copy(), int(totals.objectives[life])
        return totals

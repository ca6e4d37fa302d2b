"""Counts distinct positions exactly, without ever sorting more than a share of them at once."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rollbook._columns.column import Array

_SHARES = 64
_SHARE_STARTS = np.arange(_SHARES, dtype=np.uint64) * np.uint64(2**64 // _SHARES)
_FEWEST_TO_MERGE = 2**20  # pairs
_BATCH_WEIGHT = 512  # the pairs that take as much memory as the arrays of one batch's shares do when empty
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Visits:
    """Pairs of a visitor, which is a number, and a position.

    A batch's distinct pairs are kept in order of their hash and cut into shares by it. Equal pairs of different batches
    are then in the same share. The batches are merged whenever they have grown fourfold, so memory follows the number
    of distinct pairs and not of steps, and a pair is handled only a few times however many batches its visitor spans.
    """

    def __init__(self) -> None:
        self._batches: dict[tuple[str, int], list[list[Array]]] = defaultdict(list)  # by the kind of position
        self._held, self._merge_at = 0, _FEWEST_TO_MERGE

    def add(self, visitors: Array, positions: Array) -> None:
        """`positions` is a matrix with a row for each visitor."""
        coordinates = np.where(np.isnan(positions), np.nan, positions + 0.0)  # one pattern of bits for NaN, one for 0
        pairs, hashes = _distinct(np.column_stack([visitors.astype(np.uint64), coordinates.view(np.uint64)]))
        shares = np.split(pairs, np.searchsorted(hashes, _SHARE_STARTS[1:]))
        self._batches[positions.dtype.kind, positions.shape[1]].append(shares)
        self._held += len(pairs) + _BATCH_WEIGHT
        if self._held > self._merge_at:
            for batches in self._batches.values():
                batches[:] = [list(_merged(batches))]
            self._held = sum(len(share) for (merged,) in self._batches.values() for share in merged)
            self._merge_at = max(_FEWEST_TO_MERGE, 4 * self._held)

    def counts(self, visitors: int) -> Array:
        """How many positions each visitor has been to."""
        counts = np.zeros(visitors, np.int64)
        for batches in self._batches.values():
            for share in _merged(batches):
                np.add.at(counts, share[:, 0].astype(np.int64), 1)
        return counts


def _merged(batches: list[list[Array]]) -> Iterator[Array]:
    """The distinct pairs of each share."""
    return (_distinct(np.concatenate(share))[0] for share in zip(*batches, strict=True))


def _distinct(rows: Array) -> tuple[Array, Array]:
    """The distinct rows and their hashes, in order of hash."""
    hashes = _hashes(rows)
    order = np.argsort(hashes)
    rows, hashes = rows.take(order, axis=0), hashes[order]
    if ((hashes[1:] == hashes[:-1]) & (rows[1:] != rows[:-1]).any(axis=1)).any():
        rows = rows[np.lexsort((*rows.T, hashes))]  # rows that merely share a hash could lie between equal ones
    first = np.ones(len(rows), bool)
    first[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    return rows[first], hashes[first]


def _hashes(rows: Array) -> Array:
    hashes: Array = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        hashes = (hashes ^ column) * _ODD
        hashes = (hashes ^ (hashes >> np.uint64(32))) * _ODD
    return hashes

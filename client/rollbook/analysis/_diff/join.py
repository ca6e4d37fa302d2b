"""Matches the rows of two scans, however each was cut into pieces, and holds only those that await their match."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from rollbook._columns.column import Array, Column


@dataclass
class Rows:
    """Some rows of one run. `slot`, `member` and `t` together name a row, and name the same one in the other run."""

    slot: Array  # the episode's place in the window
    member: Array  # the life within the episode, or a message's index
    t: Array
    lane: Array
    values: dict[str, Column]

    def __len__(self) -> int:
        return len(self.slot)

    @property
    def keys(self) -> tuple[Array, Array, Array]:
        return self.slot, self.member, self.t

    def take(self, rows: Array) -> "Rows":
        if len(rows) == len(self) and (rows[1:] > rows[:-1]).all():
            return self
        values = {name: column.take(rows) for name, column in self.values.items()}
        return Rows(self.slot[rows], self.member[rows], self.t[rows], self.lane[rows], values)

    def where(self, mask: Array) -> "Rows":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def without(self, rows: Array) -> "Rows":
        mask = np.ones(len(self), bool)
        mask[rows] = False
        return self.where(mask)


def join(
    a: Iterator[Rows],
    b: Iterator[Rows],
    wanted: Callable[[Rows], Rows],
    matched: Callable[[Rows, Rows], None],
    unmatched: Callable[[int, Rows], None],
) -> None:
    """`wanted` drops the rows that no longer matter. `unmatched` is called only once the other side has been read.

    It reads from the side that is behind. Both runs store their steps in about the order in which they happened, so
    what waits is about one part of each.
    """
    waiting: list[list[Rows]] = [[], []]
    sources = {0: a, 1: b}
    while sources:
        side = min(sources, key=lambda side: sum(map(len, waiting[side])))
        if (rows := next(sources[side], None)) is None:
            del sources[side]
        else:
            rows, others = wanted(rows), waiting[1 - side]
            for at, other in enumerate(others):
                own, theirs = matches(rows, other)
                if len(own):
                    pair = rows.take(own), other.take(theirs)
                    matched(pair[side], pair[1 - side])
                    rows, others[at] = rows.without(own), other.without(theirs)
            waiting[side].append(rows)
        waiting = [[rows for rows in map(wanted, pieces) if len(rows)] for pieces in waiting]
        for side in (side for side in (0, 1) if 1 - side not in sources):
            while waiting[side]:
                unmatched(side, waiting[side].pop())


def matches(a: Rows, b: Rows) -> tuple[Array, Array]:
    """The rows of each that the other has too, pair by pair."""
    nothing = np.empty(0, np.int64)
    if not len(a) or not len(b):
        return nothing, nothing
    keys, sizes = [], []
    for own, other in zip(a.keys, b.keys, strict=True):
        (least, most), (other_least, other_most) = ((int(key.min()), int(key.max())) for key in (own, other))
        if most < other_least or other_most < least:
            return nothing, nothing
        keys.append(np.concatenate([own, other]) - min(least, other_least))
        sizes.append(max(most, other_most) - min(least, other_least) + 1)
    if math.prod(sizes) >= 2**63:
        keys = [np.unique(key, return_inverse=True)[1] for key in keys]
        sizes = [int(key.max()) + 1 for key in keys]
    packed = (keys[0] * sizes[1] + keys[1]) * sizes[2] + keys[2]
    order = np.argsort(packed, kind="stable")
    first = np.flatnonzero((np.diff(packed[order]) == 0) & (order[:-1] < len(a)) & (order[1:] >= len(a)))
    return order[first], order[first + 1] - len(a)

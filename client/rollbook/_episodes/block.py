"""A block holds the rows that a splitter has made of some calls. The accumulator takes them in no other form.

A *life* is one agent's part in one episode, from its first row to its end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rollbook._columns.column import Array, Column, numbers, ranges, texts
from rollbook._columns.combine import Variants

OPEN, TERMINATED, TRUNCATED, INTERRUPTED = -1, 0, 1, 2  # the last three index `OUTCOMES`


@dataclass
class Lives:
    """Says whose lives some rows belong to. Each array has an entry for each life."""

    names: Sequence[str | None]  # id texts; None for the steps in which no agent has a row
    agent: Array  # indexes `names`
    episode: Array
    lane: Array
    life: Array
    game: Array | None = None  # the accumulator fills it in, where the stream can tell when a game is over

    def take(self, chosen: Array) -> "Lives":
        game = None if self.game is None else self.game[chosen]
        return Lives(self.names, self.agent[chosen], self.episode[chosen], self.lane[chosen], self.life[chosen], game)

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {
            "episode": numbers(self.episode.astype("int64")),
            "lane": numbers(self.lane.astype("int32")),
            "agent": texts(self.names).take(self.agent),
            "life": numbers(self.life.astype("int32")),
        }


@dataclass
class Spans:
    """Assigns rows to lives. A span is a run of consecutive steps of one life, and each array has an entry for each."""

    lives: Lives
    life: Array  # indexes `lives`
    t: Array  # of the span's first row
    rows: Array

    @staticmethod
    def of_rows(lives: Lives, life: Array, t: Array) -> "Spans":
        """The spans of some rows, given each row's life and `t`."""
        begins = np.ones(len(t), bool)
        begins[1:] = (life[1:] != life[:-1]) | (t[1:] != t[:-1] + 1)
        first = np.flatnonzero(begins)
        return Spans(lives, life[first], t[first], np.diff(first, append=len(t)))

    def take(self, rows: Array) -> "Spans":
        life, t = self._by_row
        return Spans.of_rows(self.lives, life[rows], t[rows])

    def columns(self) -> dict[str, Column]:
        """The columns have a row for each span."""
        lives = {name: column.take(self.life) for name, column in self.lives.columns.items()}
        return lives | {"t": numbers(self.t), "rows": numbers(self.rows)}

    @cached_property
    def _by_row(self) -> tuple[Array, Array]:
        return np.repeat(self.life, self.rows), ranges(self.t, self.rows)


@dataclass
class Block:
    lives: Lives
    teams: Sequence[str | None]  # one for each of `lives.names`

    # An entry for each life.
    slot: Array  # a small number that no other life has while this one is open
    rows: Array  # how many it has here, which may be none
    fresh: Array  # it began here
    started_at: Array  # in seconds; only meaningful if the life is fresh
    outcome: Array
    ended_itself: Array  # its last row has an end flag
    at_limit: Array  # it was cut at a length that is the loop's time limit, or that might have turned out to be
    ended_at: Array  # this and the next two are only meaningful if the life has ended
    clock: Array
    has_actions: Array  # the stream had had an action by then
    resets: dict[int, tuple[int | None, dict[Any, Any] | None]]  # the seed and the info of fresh lives that have any

    # The rows, life after life, and each life's in order.
    spans: Spans
    obs: Variants
    action: Variants
    reward: Column
    reward_vector: Column
    terminated: Array
    truncated: Array
    info: Column
    extras: Column
    others: Mapping[str, Column]  # the further columns of `steps`, which the accumulator only passes on

    in_doubt: Sequence[int] = ()  # interrupted episodes that a later cut may yet show to be truncated
    forgotten: Array | None = None  # for each life, the return and the length that resets wiped from its monitor

    @cached_property
    def last_infos(self) -> Column:
        """The last info of each life that ended itself, and null for the others.

        A life that was cut may have had its last row in an earlier block. Results must not depend on that.
        """
        return self.info.take(np.where(self.ended_itself, np.cumsum(self.rows) - 1, -1))


def added(totals: Array, owners: Array, values: Array) -> Array:
    """A copy of `totals` with each value added to its owner's in turn, so that sums round as in a plain loop."""
    totals = totals.astype(float)
    with np.errstate(all="ignore"):
        np.add.at(totals, owners, values.astype(float, copy=False))
    return totals

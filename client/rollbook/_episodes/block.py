"""The rows that a splitter has made of some calls: the one form in which every loop reaches the accumulator."""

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
    """Who they are. Each array has an entry for each life."""

    names: Sequence[str | None]  # id texts; None for the steps in which no agent has a row
    agent: Array  # indexes `names`
    episode: Array
    lane: Array
    life: Array
    game: Array | None = None  # the accumulator fills it in, where the stream can tell when a game is over

    def take(self, chosen: Array) -> "Lives":
        game = None if self.game is None else self.game[chosen]
        return Lives(self.names, self.agent[chosen], self.episode[chosen], self.lane[chosen], self.life[chosen], game)

    def columns(self) -> dict[str, Column]:
        return {
            "episode": numbers(self.episode.astype("int64")),
            "lane": numbers(self.lane.astype("int32")),
            "agent": texts(self.names).take(self.agent),
            "life": numbers(self.life.astype("int32")),
        }


@dataclass
class Spans:
    """Whose rows they are: runs of consecutive steps, each of one of some lives."""

    lives: Mapping[str, Column]  # episode, lane, agent and life
    life: Array  # for each span, its row in `lives`
    t: Array
    rows: Array

    @staticmethod
    def of_rows(lives: Mapping[str, Column], life: Array, t: Array) -> "Spans":
        """From each row's life and step."""
        begins = np.ones(len(t), bool)
        begins[1:] = (life[1:] != life[:-1]) | (t[1:] != t[:-1] + 1)
        first = np.flatnonzero(begins)
        return Spans(lives, life[first], t[first], np.diff(first, append=len(t)))

    def take(self, rows: Array) -> "Spans":
        life, t = self._by_row
        return Spans.of_rows(self.lives, life[rows], t[rows])

    def columns(self) -> dict[str, Column]:
        """With a row for each span."""
        lives = {name: column.take(self.life) for name, column in self.lives.items()}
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
    started_at: Array  # in seconds; read where it is fresh
    outcome: Array
    ended_itself: Array  # its last row has an end flag
    at_limit: Array  # it was cut at a length that is the loop's time limit, or that might have turned out to be
    ended_at: Array  # this and the next two are read where it is not OPEN
    clock: Array
    has_actions: Array  # the stream had had an action by then
    resets: dict[int, tuple[int | None, dict[Any, Any] | None]]  # the seed and the info of fresh lives that have any

    # The rows, life after life, and each life's in order.
    span_life: Array
    span_t: Array
    span_rows: Array
    obs: Variants
    action: Variants
    reward: Column
    terminated: Array
    truncated: Array
    info: Column
    others: Mapping[str, Column]  # the further columns of `steps`, which the accumulator only passes on

    in_doubt: Sequence[int] = ()  # interrupted episodes that a later cut may yet show to be truncated
    forgotten: Array | None = None  # for each life, the return and the length that resets wiped from its monitor

    def last_infos(self) -> Column:
        """The info of each life that ended itself. Whether another's is at hand depends on where blocks were cut."""
        return self.info.take(np.where(self.ended_itself, np.cumsum(self.rows) - 1, -1))


def added(totals: Array, owners: Array, values: Array) -> Array:
    """`totals[owner] += value` for each pair in turn: the sums of a plain loop, wherever blocks were cut."""
    totals = totals.astype(float)
    with np.errstate(all="ignore"):
        np.add.at(totals, owners, values.astype(float, copy=False))
    return totals

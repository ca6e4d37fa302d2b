"""The rows that a track has made of a stretch of tape: the one form in which every kind of loop reaches the ledger."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook._formats.column import Array, Column, numbers, texts
from rollbook._formats.combine import Variants

OPEN, TERMINATED, TRUNCATED, INTERRUPTED = -1, 0, 1, 2  # the last three index `OUTCOMES`


@dataclass
class Lives:
    """Who they are. Each array has an entry for each life."""

    names: Sequence[str | None]  # id texts; None for the steps in which no agent has a row
    agent: Array  # indexes `names`
    episode: Array
    lane: Array
    life: Array
    game: Array | None = None  # the ledger fills it in, where the stream can tell when a game is over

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
    stage: Column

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

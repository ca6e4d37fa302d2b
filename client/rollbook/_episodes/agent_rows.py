"""Gathers the rows of agents a step at a time, and gives them life after life. No Python code runs for a single row."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook._columns.column import Array, Column, texts
from rollbook._columns.combine import Variants, only, take
from rollbook._columns.infer import columns_of

_ByAgent = Mapping[Hashable, Any]


@dataclass
class RowsByLife:
    life: Array
    t: Array
    stage: Column
    obs: Variants
    action: Variants
    reward: Variants
    terminated: Array
    truncated: Array
    info: Column
    extras: Column


class _Seldom:
    """Values that most streams have at few steps, or at none."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.values: list[Any] = []

    def add(self, first: int, agents: Collection[Hashable], values: _ByAgent) -> None:
        self.rows += range(first, first + len(agents))
        self.values += map(values.get, agents)

    def column(self, order: Array) -> Column:
        found = [variant.spread(np.array(self.rows), len(order)) for variant in columns_of(self.values, True)]
        return only(take(found, order), len(order))


class AgentRows:
    def __init__(self) -> None:
        self.lives: list[Any] = []  # that of each row
        self._steps: list[Any] = []  # the `t`, the stage and the number of rows of each
        self._obs: list[Any] = []
        self._action: list[Any] = []
        self._reward: list[Any] = []
        self._info, self._extras = _Seldom(), _Seldom()
        self._flags: list[tuple[int, bool, bool]] = []

    def add(
        self,
        t: int,
        stage: str | None,
        agents: Collection[Hashable],
        lives: Sequence[Any],
        obs: _ByAgent,
        action: _ByAgent,
        reward: _ByAgent,
        info: _ByAgent,
        extras: _ByAgent,
    ) -> int:
        """Add a step with a row for each of `agents`, whose lives are `lives`. Returns the number of the first."""
        first = len(self.lives)
        self.lives += lives
        self._steps += t, stage, len(lives)
        self._obs += map(obs.get, agents)
        self._action += map(action.get, agents)
        self._reward += map(reward.get, agents)
        if info:
            self._info.add(first, agents, info)
        if extras:
            self._extras.add(first, agents, extras)
        return first

    def flag(self, row: int, terminated: bool, truncated: bool) -> None:
        self._flags.append((row, terminated, truncated))

    def by_life(self, lives: Sequence[Any], with_obs: bool) -> RowsByLife:
        """In the order of `lives`, which must have the life of each row."""
        numbers = {life: number for number, life in enumerate(lives)}
        life = np.fromiter(map(numbers.__getitem__, self.lives), np.int64, len(self.lives))
        order = np.argsort(life, kind="stable")
        t, stages, counts = (self._steps[at::3] for at in range(3))
        step = np.repeat(np.arange(len(t)), np.array(counts, np.int64))[order]
        flagged, flags = np.array(self._flags, np.int64).reshape(-1, 3), np.zeros((2, len(order)), bool)
        flags[:, flagged[:, 0]] = flagged[:, 1:].T
        return RowsByLife(
            life=life[order],
            t=np.array(t, np.int64)[step],
            stage=texts(stages).take(step),
            # These may be large, so they are put in order before they are copied.
            obs=columns_of(list(map(self._obs.__getitem__, order.tolist()))) if with_obs else [],
            action=take(columns_of(self._action), order),
            reward=take(columns_of(self._reward), order),
            terminated=flags[0][order],
            truncated=flags[1][order],
            info=self._info.column(order),
            extras=self._extras.column(order),
        )

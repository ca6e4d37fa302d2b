"""Many rollouts, fetched a group at a time as they are used."""

import operator
from collections.abc import Iterator, Sequence
from typing import overload

from rollbook._base.errors import NotFound
from rollbook._base.limits import MIB
from rollbook._reading.episode_rows import Key, fetch
from rollbook._reading.episode_steps import EpisodeSteps
from rollbook._reading.rollout import Rollout
from rollbook._reading.run_tables import RunTables

_FIRST_GROUP = 16
_MOST_GROUP = 8192
_GROUP_BYTES = 128 * MIB


class Rollouts(Sequence[Rollout]):
    """A sequence of rollouts that holds only one group of them in memory."""

    def __init__(self, keys: Sequence[tuple[RunTables, Key]]) -> None:
        self._keys = keys
        self._group: dict[int, Rollout | None] = {}
        self._group_size = _FIRST_GROUP

    def __repr__(self) -> str:
        return f"<{len(self):,} rollouts>"

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Rollout]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Rollout: ...
    @overload
    def __getitem__(self, index: slice) -> "Rollouts": ...
    def __getitem__(self, index: int | slice) -> "Rollout | Rollouts":
        if isinstance(index, slice):
            return Rollouts(self._keys[index])
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no rollout {index} among {len(self):,}")
        index %= len(self)
        if index not in self._group:
            self._fetch(index, self._group_size if index - 1 in self._group else _FIRST_GROUP)
        if (found := self._group[index]) is None:
            run, (stream, episode) = self._keys[index]
            raise NotFound(
                f"run {run.id!r} has no episode {episode} in a stream with the id {stream!r}, or it is superseded"
            )
        return found

    def _fetch(self, start: int, count: int) -> None:
        keys = self._keys[start : start + count]
        self._group = {}
        by_run = {run: fetch(run, [key for own, key in keys if own == run]) for run in {run for run, _ in keys}}
        for index, (run, key) in enumerate(keys, start):
            rows = by_run[run][key]
            exists = rows.pieces["episodes"] or rows.pieces["steps"]
            self._group[index] = Rollout(run.id, EpisodeSteps(rows), tables=run) if exists else None
        size = sum(rows.nbytes for found in by_run.values() for rows in found.values())
        self._group_size = max(1, min(_MOST_GROUP, 16 * count, count * _GROUP_BYTES // (size + 1)))

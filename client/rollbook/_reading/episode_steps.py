"""An episode's steps, whole or a few at a time. Those of a long episode stay in the store until they are asked for."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import NotFound
from rollbook._columns.column import Array
from rollbook._reading.episode_rows import EpisodeRows, note_lost_rewards
from rollbook._reading.run_tables import RunTables
from rollbook._store.arrow import flat, to_numpy

_MOST_SMALL_READS = 8  # after which the rest is likely to be wanted too
_LIFE = ["agent", "life"]


class EpisodeSteps:
    def __init__(self, rows: EpisodeRows, tables: RunTables | None = None) -> None:
        """With `tables`, `rows` lacks its steps, which are read from there."""
        self.rows = rows
        self._tables = tables
        self._small_reads = 0
        self._orders: dict[str, list[tuple[Array, Array]]] = {}  # by table: each piece's `t`, sorted, and that order
        pieces = rows.pieces["steps"] if tables is None else self._scan(["t"], slice(None))
        self.length: int = max((pc.max(piece["t"]).as_py() + 1 for piece in pieces), default=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeSteps, (self.whole(),)  # and no token with it

    def whole(self) -> EpisodeRows:
        if (tables := self._tables) is not None:
            self.rows.pieces["steps"] = self._read(0, self.length)
            note_lost_rewards(tables, [self.rows])
            self._tables = None
        return self.rows

    def window(self, start: int, stop: int) -> EpisodeRows:
        """The steps and the messages in that range of `t`, and the lives that a time limit cut there."""
        self._small_reads += 1
        if self._small_reads > _MOST_SMALL_READS:
            self.whole()
        rows, stop = EpisodeRows(self.rows.stream, self.rows.episode), min(stop, self.length)
        rows.pieces["messages"] = self._within("messages", start, stop)
        if self._tables is None:
            rows.pieces["steps"], last = self._within("steps", start, stop), self._last_steps
        else:
            rows.pieces["steps"] = self._read(start, stop)
            last = _last_steps(self._scan([*_LIFE, "t"], slice(start, None))) if self._cut else {}
        present = _last_steps(rows.pieces["steps"]) if self._cut else {}
        rows.pieces["episodes"] = [
            self._cut[life] for life, t in present.items() if life in self._cut and last[life] == t
        ]
        return rows

    def head(self, columns: Sequence[str], stop: int) -> Iterable[pa.Table]:
        """Those columns of the steps before `stop`. However often it is called, it never reads the rest."""
        if self._tables is not None:
            return self._scan(columns, slice(0, stop))
        return (piece.select(columns).filter(pc.less(piece["t"], stop)) for piece in self.rows.pieces["steps"])

    @cached_property
    def _cut(self) -> dict[tuple[str, int], pa.Table]:
        """The row of `episodes` of each life that was truncated."""
        pieces = (piece.filter(pc.equal(piece["outcome"], "truncated")) for piece in self.rows.pieces["episodes"])
        return {life: piece[at : at + 1] for piece in pieces for at, life in enumerate(_lives(piece))}

    @cached_property
    def _last_steps(self) -> dict[tuple[str, int], int]:
        return _last_steps(self.rows.pieces["steps"]) if self._cut else {}

    def _within(self, table: str, start: int, stop: int) -> list[pa.Table]:
        if table not in self._orders:
            steps = [to_numpy(piece["t"]) for piece in self.rows.pieces[table]]
            self._orders[table] = [(t[order := np.argsort(t, kind="stable")], order) for t in steps]
        chosen = (order[slice(*np.searchsorted(t, [start, stop]))] for t, order in self._orders[table])
        return [piece.take(flat(own)) for piece, own in zip(self.rows.pieces[table], chosen, strict=True) if len(own)]

    def _read(self, start: int, stop: int) -> list[pa.Table]:
        pieces = list(self._scan(None, slice(start, stop)))
        if not pieces and not any(self._scan(["t"], slice(None))):
            raise NotFound(f"the steps of episode {self.rows.episode} have since been deleted or superseded")
        return pieces

    def _scan(self, columns: Sequence[str] | None, t: slice) -> Iterable[pa.Table]:
        assert self._tables is not None
        filters = {"stream": self.rows.stream, "episode": self.rows.episode, "t": t}
        return (piece for piece in self._tables.scan("steps", columns, filters, as_recorded=True) if piece.num_rows)


def _lives(rows: pa.Table) -> Iterable[tuple[str, int]]:
    return zip(rows["agent"].to_pylist(), rows["life"].to_pylist(), strict=True)


def _last_steps(pieces: Iterable[pa.Table]) -> dict[tuple[str, int], int]:
    last: dict[tuple[str, int], int] = {}
    for piece in pieces:
        groups = piece.select([*_LIFE, "t"]).group_by(_LIFE, use_threads=False).aggregate([("t", "max")])
        for life, t in zip(_lives(groups), groups["t_max"].to_pylist(), strict=True):
            last[life] = max(t, last.get(life, t))
    return last

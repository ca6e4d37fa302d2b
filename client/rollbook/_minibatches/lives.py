"""The chosen lives of each stream, and the finding of their rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns.column import Array
from rollbook._reading.run_tables import RunTables
from rollbook._reading.source import Source
from rollbook._store.arrow import flat, text_array, to_numpy

LIFE = np.dtype(
    [
        ("episode", np.int64),
        ("agent", np.int32),  # a place in `Lives.agents`
        ("life", np.int32),
        ("length", np.int64),  # its transitions
        ("rows", np.int64),
        ("first_t", np.int64),  # no row is earlier
        ("last_t", np.int64),  # later rows are not read, so that a life that goes on gives what it had when chosen
        ("objectives", np.int16),  # of its total reward; 0 for a number, and -1 if it has no total
        ("is_open", bool),
        ("is_cut", bool),  # it was truncated, which its steps do not say if the time limit was the loop's own
        ("lost_rewards", bool),  # a null reward is unknown, and does not mean that there was none
    ]
)
ANY_T = 2**62
KEY = ["episode", "agent", "life"]
_MOST_FILTER_VALUES = 10_000


@dataclass(frozen=True)
class Lives:
    """Some lives of one stream."""

    project: str
    run: str
    writer: str | None
    stream: str
    agents: pa.Array  # id texts
    table: Array  # of `LIFE`, in order of episode, agent and life

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, which: Array | slice) -> "Lives":
        return replace(self, table=self.table[which])

    def scan(self, source: Source, table: str, columns: Sequence[str], **filters: Any) -> Iterator[pa.Table]:
        """Pieces of the stream's rows, each in the types that it was recorded with."""
        filters |= {"stream": self.stream} | ({} if self.writer is None else {"writer": self.writer})
        pieces = RunTables(source, self.project, self.run).scan(table, columns, filters, as_recorded=True)
        return (piece for piece in pieces if piece.num_rows)

    def read(
        self, source: Source, table: str, columns: Sequence[str], **filters: Any
    ) -> Iterator[tuple[pa.Table, Array]]:
        """Pieces with the rows of these lives alone, and for each row the place of its life."""
        index = LifeIndex(self)
        for piece in self.scan(source, table, [*index.columns, *columns], **index.filters, **filters):
            places = index.places(piece)
            if not (is_wanted := places >= 0).all():
                piece, places = piece.filter(flat(is_wanted)), places[is_wanted]
            if len(places):
                yield piece, places


class LifeIndex:
    """Tells to which of one or more lives a row belongs."""

    def __init__(self, lives: Lives) -> None:
        table = lives.table
        self._episodes, self._codes = _distinct(table["episode"]), np.unique(table["agent"])
        self._agents = lives.agents.take(flat(self._codes))
        self._most_life = int(table["life"].max()) + 1
        self._keys = self._key(table["episode"], np.searchsorted(self._codes, table["agent"]), table["life"])

    @property
    def columns(self) -> list[str]:
        """Those that `places` needs of rows that pass `filters`. Text is the dearest to read, so it may be spared."""
        return KEY if len(self._agents) > 1 else ["episode", "life"]

    @property
    def filters(self) -> Mapping[str, Any]:
        first, stop = int(self._episodes[0]), int(self._episodes[-1]) + 1
        is_sparse = len(self._episodes) < min((stop - first) // 2, _MOST_FILTER_VALUES)
        agents = {"agent": self._agents.to_pylist()} if len(self._agents) <= _MOST_FILTER_VALUES else {}
        return {"episode": self._episodes.tolist() if is_sparse else slice(first, stop)} | agents

    def places(self, rows: pa.Table) -> Array:
        """Each row's life, or -1."""
        episode, life = to_numpy(rows["episode"]), to_numpy(rows["life"])
        begins = np.ones(len(episode), bool)
        begins[1:] = (episode[1:] != episode[:-1]) | (life[1:] != life[:-1])
        if len(self._agents) > 1:
            agent = to_numpy(pc.index_in(rows["agent"], self._agents).fill_null(len(self._agents)))
            begins[1:] |= agent[1:] != agent[:-1]
        else:
            agent = np.zeros(len(episode), np.int8)
        firsts = np.flatnonzero(begins)  # a life's rows mostly lie together
        keys = self._key(episode[firsts], agent[firsts], life[firsts])
        at = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return np.repeat(np.where(self._keys[at] == keys, at, -1).astype(np.int32), np.diff(firsts, append=len(life)))

    def _key(self, episode: Array, agent: Array, life: Array) -> Array:
        at = np.searchsorted(self._episodes, episode).clip(max=len(self._episodes) - 1)
        keys = (at * (len(self._agents) + 1) + agent) * (self._most_life + 1) + life.clip(max=self._most_life)
        return np.where(self._episodes[at] == episode, keys, -1)


def life_table(keys: pa.Table, agents: pa.Array, **fields: Any) -> Array:
    """Lives with those keys and fields, in the order of `keys`."""
    table = np.zeros(keys.num_rows, LIFE)
    table["agent"] = to_numpy(pc.index_in(keys["agent"], agents))
    for name, values in ({name: to_numpy(keys[name]) for name in ("episode", "life")} | fields).items():
        table[name] = values
    return table


def in_order(table: Array) -> Array:
    return table[np.lexsort([table[name] for name in reversed(KEY)])]


def agents_in(tables: Iterable[pa.Table]) -> pa.Array:
    return text_array(sorted({name for table in tables for name in table["agent"].unique().to_pylist()}))


def _distinct(rising: Array) -> Array:
    return rising[np.flatnonzero(np.diff(rising, prepend=-1))]

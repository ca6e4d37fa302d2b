"""A range of episode numbers in some pairs of streams: their rows in both runs, and when each row happened.

Each episode of a window has a *slot*, and each life a *member* number within its episode. Both are the same in the
two runs. A *side* is 0 for the first run and 1 for the second.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._columns.column import Array, Column, bounds
from rollbook._columns.layout import CODED, TEXT, Kind, Layout
from rollbook._reading.run_tables import RunTables
from rollbook._reading.unify import recorded_layout
from rollbook._store.arrow import from_arrow, to_numpy
from rollbook.analysis._diff.join import Rows
from rollbook.analysis._diff.streams import Pair, micros
from rollbook.analysis._diff.timeline import EPISODE, Timeline

_NUMBER, _FLAG, _VECTOR = (
    Layout(Kind.ARRAY, "float64"),
    Layout(Kind.ARRAY, "bool"),
    Layout(Kind.ARRAY, "float64", (-1,)),
)
# Of the columns that do not carry their own.
_LAYOUTS = {
    **dict.fromkeys(("reward", "total_reward"), _NUMBER),
    **dict.fromkeys(("reward_vector", "total_reward_vector"), _VECTOR),
    **dict.fromkeys(("terminated", "truncated"), _FLAG),
    **dict.fromkeys(("stage", "sender", "receiver", "outcome"), TEXT),
    **dict.fromkeys(("payload", "reset_info"), CODED),
    "length": Layout(Kind.ARRAY, "int64"),
    "seed": Layout(Kind.ARRAY, "uint64"),
}
_KEYS = {
    "steps": ["stream", "episode", "agent", "life", "t", "lane"],
    "finals": ["stream", "episode", "agent", "life"],
    "episodes": ["stream", "episode", "agent", "life", "lane"],
    "messages": ["stream", "episode", "index", "t"],
}
_LIFE_VALUES = ["length", "outcome", "total_reward", "total_reward_vector", "seed", "reset_info"]
_LIFE_FACTS = ["has_steps", "started_at", "ended_at", "step"]


class Lives:
    """The lives of a window that have ended in one run. Each array has an entry for each row of `rows`."""

    def __init__(self, rows: Rows, table: pa.Table) -> None:
        self.rows = rows
        self.length, self.has_steps, self.step = (to_numpy(table[name]) for name in ("length", "has_steps", "step"))
        self.started_at, self.ended_at = micros(table["started_at"]), micros(table["ended_at"])
        outcomes, codes = _encoded(table["outcome"])
        self.is_complete, self.is_terminated = (
            np.array([outcome in wanted for outcome in outcomes], bool)[codes]
            for wanted in (("terminated", "truncated"), ("terminated",))
        )
        self.last_t = self.length - 1  # it rises as steps are read, since an agent may have steps without an action
        self._order = np.argsort(keys := _life_keys(rows.slot, rows.member))
        self._keys = keys[self._order]

    def find(self, slot: Array, member: Array) -> Array:
        """The place of each of those lives, or -1."""
        if not len(self._keys):
            return np.full(len(slot), -1)
        at = np.searchsorted(self._keys, keys := _life_keys(slot, member)).clip(0, len(self._keys) - 1)
        return np.where(self._keys[at] == keys, self._order[at], -1)


class Window:
    def __init__(
        self,
        tables: Sequence[RunTables],
        pairs: Sequence[Pair],
        timelines: Sequence[Timeline],
        start: int,
        width: int,
    ) -> None:
        """`pairs` must share their writers and their `firsts`, from which `start` counts."""
        self._tables = tables
        self.pairs = pairs
        self._start = start
        self._counts = np.array([min(width, pair.episodes - start) for pair in pairs])
        self._edges = bounds(self._counts)
        self._members: dict[tuple[str | None, int], int] = {}
        self.agents: list[str | None] = []  # the id text of each member
        # An entry for each slot.
        self.pair = np.repeat(np.arange(len(pairs)), self._counts)
        self.number = np.arange(self._edges[-1]) - self._edges[self.pair] + start
        # One lane's episodes follow each other, even where the lengths of agents' lives do not tell how long they are.
        self.turn = self.number * np.array([pair.streams[0].lanes == 1 for pair in pairs])[self.pair]
        self.last_t = np.full((2, len(self.pair)), -1)  # by side, of the steps read so far

        self._lane_edges = bounds(np.array([len(pair.streams[0].last_episodes) for pair in pairs]))
        self._last_numbers = [
            np.concatenate([pair.streams[side].last_episodes - pair.firsts[side] for pair in pairs]) for side in (0, 1)
        ]
        self.lives = self._read_lives(0), self._read_lives(1)
        self.episodes = self._episodes()
        self.first_tick = np.zeros(len(self.pair), np.int64)
        for timeline, first, stop in zip(timelines, self._edges, self._edges[1:], strict=False):
            known = first + np.flatnonzero(self.episodes["is_known"][first:stop])
            self.first_tick[known] = timeline.starts(self.episodes[known])
        self._open_starts = np.concatenate([timeline.next_starts for timeline in timelines])

    def ticks(self, rows: Rows) -> Array:
        starts = self.first_tick[rows.slot]
        if len(at := np.flatnonzero(~self.episodes["is_known"][rows.slot])):
            starts[at] = self._open_starts[self._lane_edges[self.pair[rows.slot[at]]] + rows.lane[at]]
        ticks: Array = starts + rows.t
        return ticks

    def goes_on(self, side: int, slot: Array, lane: Array) -> Array:
        """Whether that run has an episode after each of these in the same lane."""
        pair = self.pair[slot]
        is_continued = np.array([one.are_continued[side] for one in self.pairs])
        later = self._last_numbers[side][self._lane_edges[pair] + lane] > self.number[slot]
        return np.asarray(later | is_continued[pair])

    def end_t(self, side: int) -> Array:
        """The step at which each of that run's lives ended, once its steps have been read.

        An agent that was idle when its episode was cut has its last row before that.
        """
        lives, slot = self.lives[side], self.lives[side].rows.slot
        latest = np.zeros(len(self.pair), np.int64)
        np.maximum.at(latest, slot, lives.ended_at)
        is_cut = (lives.ended_at == latest[slot]) & ~lives.is_terminated
        return np.where(is_cut, np.maximum(self.last_t[side][slot], lives.last_t), lives.last_t)

    def read(self, side: int, table: str, columns: Sequence[str]) -> Iterator[Rows]:
        for piece in self._scan(side, table, columns):
            if piece.num_rows:
                rows = self._rows(side, piece, columns)
                if table == "steps":
                    self._note_steps(side, rows)
                yield rows

    def _scan(self, side: int, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        first = self.pairs[0].firsts[side] + self._start
        filters: dict[str, Any] = {
            "writer": self.pairs[0].streams[side].writer,
            "stream": [pair.streams[side].id for pair in self.pairs],
            "episode": slice(first, first + int(self._counts.max())),
        }
        for piece in self._tables[side].scan(table, [*_KEYS[table], *columns], filters, as_recorded=True):
            if len(self.pairs) > 1 and piece.num_rows:
                # A stream may have more episodes than its pair covers: it is live, or the rest belong to the next pair.
                is_within = to_numpy(piece["episode"]) - first < self._counts[self._pairs_of(side, piece)]
                piece = piece if is_within.all() else piece.filter(is_within)
            yield piece

    def _pairs_of(self, side: int, piece: pa.Table) -> Array:
        if len(self.pairs) == 1:
            return np.zeros(piece.num_rows, np.int64)
        places = {pair.streams[side].id: at for at, pair in enumerate(self.pairs)}
        ids, codes = _encoded(piece["stream"])
        found: Array = np.array([places[id] for id in ids[:-1] if id is not None], np.int64)[codes]
        return found

    def _rows(self, side: int, piece: pa.Table, columns: Sequence[str]) -> Rows:
        def numbers(name: str) -> Array:
            has_it = name in piece.column_names
            return to_numpy(piece[name]).astype(np.int64, copy=False) if has_it else np.zeros(len(piece), np.int64)

        first = self.pairs[0].firsts[side] + self._start
        slot = self._edges[self._pairs_of(side, piece)] + numbers("episode") - first
        member = self._members_of(piece) if "agent" in piece.column_names else numbers("index")
        values: dict[str, Column] = {
            name: from_arrow(piece[name], _LAYOUTS.get(name) or recorded_layout(piece.schema, name)) for name in columns
        }
        return Rows(slot, member, numbers("t"), numbers("lane"), values)

    def _members_of(self, piece: pa.Table) -> Array:
        agents, codes = _encoded(piece["agent"])
        keys = codes.astype(np.int64) << 32 | to_numpy(piece["life"])
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        distinct, inverse = np.unique(keys[firsts], return_inverse=True)
        members = []
        for key in distinct.tolist():
            members.append(self._members.setdefault((agents[key >> 32], key & 0xFFFFFFFF), len(self.agents)))
            if members[-1] == len(self.agents):
                self.agents.append(agents[key >> 32])
        return np.repeat(np.array(members, np.int64)[inverse], np.diff(firsts, append=len(keys)))

    def _note_steps(self, side: int, rows: Rows) -> None:
        goes_on = (np.diff(rows.slot) == 0) & (np.diff(rows.member) == 0) & (np.diff(rows.t) > 0)
        ends = np.flatnonzero(np.append(~goes_on, True))
        np.maximum.at(self.last_t[side], rows.slot[ends], rows.t[ends])
        life = self.lives[side].find(rows.slot[ends], rows.member[ends])
        np.maximum.at(self.lives[side].last_t, life[life >= 0], rows.t[ends][life >= 0])

    def _read_lives(self, side: int) -> Lives:
        table = pa.concat_tables(self._scan(side, "episodes", [*_LIFE_VALUES, *_LIFE_FACTS]))
        return Lives(self._rows(side, table, _LIFE_VALUES), table)

    def _episodes(self) -> Array:
        """As the first run has them, which is as both do until they part. Where it has stopped, as the second does."""
        a, b = np.zeros((2, len(self.pair)), EPISODE)
        for episodes, lives in zip((a, b), self.lives, strict=True):
            slot = lives.rows.slot
            episodes["is_known"][slot], episodes["lane"][slot] = True, lives.rows.lane
            episodes["is_complete"][slot], episodes["started_at"][slot] = lives.is_complete, lives.started_at
            np.minimum.at(episodes["started_at"], slot, lives.started_at)
            for name in ("length", "ended_at", "step"):
                np.maximum.at(episodes[name], slot, getattr(lives, name))
        has_stopped = ~a["is_complete"] & ~self.goes_on(0, np.arange(len(a)), a["lane"]) & (b["length"] > a["length"])
        only_b = ~a["is_known"]
        # The times of the two runs cannot be compared, so none of the second's may seem to be a wait for a reset.
        if a["is_known"].any():
            b["started_at"], b["ended_at"] = np.where(only_b, 0, a["started_at"]), a["ended_at"].max()
        a[has_stopped | only_b] = b[has_stopped | only_b]
        return a


def _life_keys(slot: Array, member: Array) -> Array:
    keys: Array = slot << 32 | member
    return keys


def _encoded(texts: pa.ChunkedArray) -> tuple[list[str | None], Array]:
    """The distinct texts followed by None, and each row's place among those."""
    codes = texts.combine_chunks().dictionary_encode()
    return [*codes.dictionary.to_pylist(), None], to_numpy(codes.indices.fill_null(len(codes.dictionary)))

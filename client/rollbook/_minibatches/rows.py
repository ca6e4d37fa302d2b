"""Reads the rows of a chunk, and finds the transitions in them as `Rollout.arrays` does, for many lives at once."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from rollbook._columns.column import Array, bounds, ranges
from rollbook._minibatches.lives import Lives
from rollbook._minibatches.options import Options
from rollbook._minibatches.plan import Chunk, Window
from rollbook._minibatches.value_types import ValueTypes
from rollbook._reading.episode_rows import rewards_of
from rollbook._reading.source import Source
from rollbook._store.arrow import flat, to_numpy

_Piece = tuple[pa.Table, Array]  # rows, and the place of each one's life


class Rows:
    """Rows of `steps`, numbered in order of life and `t`. An *entry* is a row at which a transition begins."""

    def __init__(self, pieces: list[_Piece], lives: Lives, types: ValueTypes) -> None:
        self.pieces = [piece for piece, _ in pieces]
        self._types = types
        places = np.concatenate([np.empty(0, np.int32), *(own for _, own in pieces)])
        t = self._joined("t", np.int64)
        begins = np.ones(len(t), bool)
        begins[1:] = (t[1:] != t[:-1] + 1) | (places[1:] != places[:-1])
        firsts = np.flatnonzero(begins)
        order, lengths = np.lexsort((t[firsts], places[firsts])), np.diff(firsts, append=len(t))
        self._is_in_order = bool((order[1:] > order[:-1]).all())
        self.stored = ranges(firsts[order], lengths[order])  # each row's number in the pieces
        self.edges = bounds(np.bincount(places[firsts], lengths, len(lives)).astype(np.int64))  # of each life's rows
        self._stored_t = t
        acted = self._is_present("action") if "action" in types.layouts else None
        self._all_act = acted is None
        self.entries = np.arange(len(t)) if acted is None else np.flatnonzero(acted)
        self.entry_edges = np.searchsorted(self.entries, self.edges)

    @cached_property
    def t(self) -> Array:
        return self._ordered(self._stored_t)

    @cached_property
    def _latest(self) -> Array | None:
        """For each row, the latest of its life that has an observation, or -1. None if each row has its own."""
        if "obs" not in self._types.layouts:
            return np.full(len(self.stored), -1)
        if (seen := self._is_present("obs")) is None:
            return None
        latest = np.maximum.accumulate(np.where(seen, np.arange(len(seen)), -1))
        return np.where(latest >= np.repeat(self.edges[:-1], np.diff(self.edges)), latest, -1)

    def observed(self, rows: Array) -> Array:
        """The row whose observation is the current one at each of `rows`, or -1."""
        return rows if self._latest is None else self._latest[rows]

    @property
    def are_entries_as_stored(self) -> bool:
        return self._all_act and self._is_in_order

    @cached_property
    def stored_entries(self) -> Array:
        return (self.stored if self._all_act else self.stored[self.entries]).astype(np.int32)

    def observations(self) -> tuple[Array, Array]:
        """By entry, the stored rows of the observation that it acted on and of the one that followed, or -1."""
        has = np.diff(self.entry_edges) > 0
        last = self.entry_edges[1:][has] - 1
        if self._all_act and self._latest is None:
            following = np.roll(self.stored_entries, -1)
            following[last] = -1
            return self.stored_entries, following
        acted_on = self.observed(self.entries)
        following = np.roll(acted_on, -1)
        following[last] = self.observed(self.edges[1:][has] - 1)
        following[following <= self.entries] = -1  # an observation from before the action is not its next
        stored = np.append(self.stored, -1).astype(np.int32)
        return stored[acted_on], stored[following]

    def entries_before(self, t: int) -> Array:
        """By life."""
        counts = bounds(self.t[self.entries] < t)
        return np.asarray(counts[self.entry_edges[1:]] - counts[self.entry_edges[:-1]])

    def rewards(self, is_lost: Array, has_first: Array) -> Array:
        """By entry. A null reward is NaN in the lives where it `is_lost`. See `_summed` for `has_first`."""
        numbers = pa.chunked_array([chunk for piece in self.pieces for chunk in piece["reward"].chunks], pa.float64())
        if self._types.objectives:
            vectors = pa.chunked_array([chunk for piece in self.pieces for chunk in piece["reward_vector"].chunks])
        else:
            vectors = pa.chunked_array([], pa.null())
        rewards, is_given = rewards_of(numbers, vectors, self._types.objectives)
        rewards = self._ordered(rewards)
        if is_lost.any():
            rewards = rewards.copy()
            rewards[np.repeat(is_lost, np.diff(self.edges)) & ~self._ordered(is_given)] = np.nan
        return self._summed(rewards, has_first)

    def flags(self, name: str, has_first: Array) -> Array:
        """By entry."""
        return self._summed(self._ordered(self._joined(name, bool)), has_first).astype(bool, copy=False)

    def _summed(self, values: Array, has_first: Array) -> Array:
        """Each row counts toward its life's latest entry, or toward the first in a life that `has_first` here."""
        if self._all_act:
            return values
        if values.ndim > 1:
            return np.stack([self._summed(objective, has_first) for objective in values.T], axis=1)
        sizes = np.diff(self.edges)
        first = np.repeat(self.entry_edges[:-1], sizes)
        entry = np.searchsorted(self.entries, np.arange(len(values)), "right") - 1
        counts = (entry >= first) | np.repeat(has_first & (np.diff(self.entry_edges) > 0), sizes)
        return np.bincount(np.maximum(entry, first)[counts], values[counts], len(self.entries))

    def _ordered(self, values: Array) -> Array:
        return values if self._is_in_order else values.take(self.stored, axis=0)

    def _joined(self, name: str, dtype: type) -> Array:
        return np.concatenate([np.empty(0, dtype), *(to_numpy(piece[name]) for piece in self.pieces)])

    def _is_present(self, name: str) -> Array | None:
        """None if the value is in every row."""
        if not any(piece[name].null_count for piece in self.pieces):
            return None
        return self._ordered(np.concatenate([to_numpy(piece[name].is_valid()) for piece in self.pieces]))


def read_rows(source: Source, chunk: Chunk, types: ValueTypes, options: Options) -> Rows:
    """Around a window, it reads on until each life has what its samples there need."""
    lives, window = chunk.lives, chunk.window
    if window is None:
        return Rows(list(_read(source, lives, np.arange(len(lives)), types)), lives, types)
    step = options.n_step + options.span
    start, stop = window.start, window.stop + step
    pieces = list(_read(source, lives, np.arange(len(lives)), types, t=slice(start, stop)))
    while True:
        rows = Rows(pieces, lives, types)
        behind = np.flatnonzero(_lacks_earlier(rows, window, types) & (lives.table["first_t"] < start))
        ahead = np.flatnonzero(_lacks_later(rows, window, options) & (lives.table["last_t"] >= stop))
        if not len(behind) and not len(ahead):
            return rows
        step *= 2
        pieces += _read(source, lives, behind, types, t=slice(start - step, start))
        pieces += _read(source, lives, ahead, types, t=slice(stop, stop + step))
        start, stop = start - step, stop + step


def _lacks_earlier(rows: Rows, window: Window, types: ValueTypes) -> Array:
    """A life's first transition takes all earlier rewards, and any other may act on an earlier observation."""
    lacks: Array = window.before == 0
    if "obs" in types.layouts and len(rows.entries):
        first = (rows.entry_edges[:-1] + rows.entries_before(window.start)).clip(max=len(rows.entries) - 1)
        lacks |= rows.observed(rows.entries[first]) < 0
    return lacks


def _lacks_later(rows: Rows, window: Window, options: Options) -> Array:
    """The last sequence must be whole, and the entry that follows its last return ends that one's rewards."""
    end = -(-(window.before + window.within) // options.span) * options.span
    found = np.diff(rows.entry_edges) - rows.entries_before(window.start)
    return np.asarray(window.before + found - end < options.n_step)


def _read(source: Source, lives: Lives, which: Array, types: ValueTypes, **filters: slice) -> Iterator[_Piece]:
    columns = ["t", "reward", "terminated", "truncated", *types.layouts, *["reward_vector"] * bool(types.objectives)]
    own = lives[which]
    has_open = own.table["is_open"].any()
    for piece, places in own.read(source, "steps", columns, **filters) if len(own) else ():
        if has_open and not (is_known := to_numpy(piece["t"]) <= own.table["last_t"][places]).all():
            piece, places = piece.filter(flat(is_known)), places[is_known]
        yield piece.select(columns), places if len(own) == len(lives) else which[places]

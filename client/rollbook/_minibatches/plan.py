"""Cuts the chosen lives into chunks that are read one at a time, and shares those out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbook._base.errors import warn
from rollbook._base.limits import MIB
from rollbook._columns.column import Array, bounds
from rollbook._minibatches.census import census
from rollbook._minibatches.lives import Lives
from rollbook._minibatches.options import Options
from rollbook._minibatches.value_types import ValueTypes, value_types
from rollbook._reading.source import Source
from rollbook._reading.stored_run import StoredRun, listed, state_name, summary_of
from rollbook._store.arrow import to_numpy

READERS = 2  # threads, each of which reads one chunk
CHUNKS_AT_ONCE = 16  # in a full buffer. More would mix better, and decode more row groups for a few of their rows
_LEAST_CHUNKS = 8  # that a shard or a worker has a part of, if there are so many
_SMALL_OBS_BYTES = 64
_BOOKKEEPING_BYTES = 20  # for a transition in the buffer, beside its values and its reward
_WORKING_BYTES = 160  # for a row while its chunk is read, beside the copies of its values
_COPIES = 3  # of a chunk's values while it is read, and of a block's while it is made and the last is still in use
_BLOCK_BYTES = 4 * MIB
_MOST_BUFFER_ROWS = 500_000_000  # NumPy draws from fewer than a billion
_GOLDEN = (5**0.5 - 1) / 2


class Window(NamedTuple):
    """A range of `t` in an episode that is too long for one chunk. The arrays have an entry for each life."""

    start: int
    stop: int
    before: Array  # its transitions before the range
    within: Array


@dataclass(frozen=True)
class Chunk:
    """Some whole lives, or with a `window` the samples that begin there."""

    lives: Lives
    window: Window | None
    samples: int
    rows: int
    share: tuple[int, int]  # the range of its samples to give, where a shard ends within the chunk

    @property
    def size(self) -> int:
        return self.share[1] - self.share[0]


@dataclass(frozen=True)
class Budget:
    """How `memory` is spent."""

    shares_obs: bool  # an observation is held once, and not again as a `next_obs`
    row_bytes: int  # in the buffer
    chunk_rows: int
    buffer_rows: int
    block_samples: int  # a whole number of batches, which are drawn together


@dataclass(frozen=True)
class Plan:
    options: Options
    types: ValueTypes
    budget: Budget
    chunks: list[Chunk]  # in order of run, stream and episode


def make_plan(source: Source, runs: Sequence[StoredRun], ended: pa.Table, options: Options, *, with_open: bool) -> Plan:
    """See `census` for `ended`. The plan depends on neither the seed nor the order of reading."""
    streams = census(source, runs, ended, with_open)
    types = value_types(source, streams)
    budget = _budget(types, options, max(_rows_ahead(lives.table, options) for lives in streams))
    chunks = [chunk for lives in streams for chunk in _chunks(source, lives, options, budget, types)]
    if options.shard[1] > 1 and (live := [run.name for run in runs if state_name(summary_of(run)) == "running"]):
        warn(f"shards that are made at different times may overlap, because these runs still grow: {listed(live)}")
    return Plan(options, types, budget, share_of(chunks, *options.shard, mixes=options.shuffle))


def share_of(chunks: Sequence[Chunk], index: int, count: int, *, mixes: bool) -> list[Chunk]:
    """One of `count` shares, whose numbers of samples differ by one at most. Each has chunks from all over.

    If it `mixes` and the chunks are too few for that, they are dealt out in several rounds, a part of each at a time.
    """
    order, total = scattered(len(chunks)).tolist(), sum(chunk.size for chunk in chunks)
    rounds = min(count, total, -(-_LEAST_CHUNKS * count // len(chunks))) if mixes and chunks else 1
    start, stop = (total * part // count for part in (index, index + 1))
    own, dealt = dict[int, tuple[int, int]](), 0
    for turn, at in product(range(rounds), order):
        first, last = (chunks[at].share[0] + chunks[at].size * part // rounds for part in (turn, turn + 1))
        low, high = max(first, first + start - dealt), min(last, first + stop - dealt)
        if low < high:
            own[at] = own[at][0] if at in own else low, high  # its parts of two rounds adjoin
        dealt += last - first
    return [replace(chunks[at], share=own[at]) for at in sorted(own)]


def scattered(count: int) -> Array:
    """A fixed order of that many places, in which each stretch has some from all over."""
    return np.argsort(np.arange(count) * _GOLDEN % 1)


def _rows_ahead(lives: Array, options: Options) -> int:
    """The rows beyond its window that a chunk of the largest episode needs."""
    edges = _edges_of(lives["episode"])
    largest = int(np.diff(bounds(lives["rows"])[edges]).argmax())
    own = lives[edges[largest] : edges[largest + 1]]
    return min((options.n_step + options.span) * _most_at_once(own), int(own["rows"].sum()))


def _edges_of(rising: Array) -> Array:
    """Where each stretch of equal numbers begins, and where the last one ends."""
    return np.append(np.flatnonzero(np.diff(rising, prepend=-1)), len(rising))


def _budget(types: ValueTypes, options: Options, ahead: int) -> Budget:
    values = sum(types.sizes.values()) + 8 * max(types.objectives, 1)
    shares_obs = types.sizes["obs"] > _SMALL_OBS_BYTES
    whole_bytes = values + _BOOKKEEPING_BYTES + types.sizes["obs"]
    row_bytes = whole_bytes - (types.sizes["obs"] if shares_obs else 8)
    working_bytes = READERS * (_COPIES * values + _WORKING_BYTES)
    batch_bytes = options.batch_size * options.span * whole_bytes
    least = (_COPIES + 1) * batch_bytes + 2 * ahead * (row_bytes + working_bytes)
    if options.memory < least:
        raise ValueError(
            f"memory is {options.memory:,} bytes, and these batches need {least:,}; raise it, or lower batch_size, "
            "length or n_step"
        )
    batches = max(1, min(_BLOCK_BYTES, options.memory // 32) // batch_bytes)
    spare = options.memory - _COPIES * batches * batch_bytes - ahead * working_bytes
    chunk_rows = max(ahead, spare // (CHUNKS_AT_ONCE * row_bytes + working_bytes))
    buffer_rows = min((spare - chunk_rows * working_bytes) // row_bytes, _MOST_BUFFER_ROWS)
    chunk_rows = min(chunk_rows, _MOST_BUFFER_ROWS // CHUNKS_AT_ONCE)
    return Budget(shares_obs, row_bytes, chunk_rows, buffer_rows, batches * options.batch_size)


def _chunks(source: Source, lives: Lives, options: Options, budget: Budget, types: ValueTypes) -> Iterator[Chunk]:
    table = lives.table
    edges = _edges_of(table["episode"])
    rows, first = bounds(table["rows"])[edges], 0
    while first < len(edges) - 1:
        stop = int(np.searchsorted(rows, rows[first] + budget.chunk_rows, "right")) - 1
        if stop > first:
            own = lives[edges[first] : edges[stop]]
            samples = int((-(-own.table["length"] // options.span)).sum())
            yield Chunk(own, None, samples, int(rows[stop] - rows[first]), (0, samples))
        else:
            yield from _windows(source, lives[edges[first] : edges[first + 1]], options, budget, types)
        first = max(stop, first + 1)


def _windows(source: Source, lives: Lives, options: Options, budget: Budget, types: ValueTypes) -> Iterator[Chunk]:
    """The chunks of one long episode, from a count of its rows and transitions by life and range of `t`."""
    table = lives.table.copy()
    # A life has at most one row at each `t`. A range is finer than a window, as the number of agents may vary.
    width = max(1, budget.chunk_rows // (4 * _most_at_once(table)))
    last_t, counted = np.full(len(table), -1), [np.empty((4, 0), np.int64)]
    for piece, places in lives.read(source, "steps", ["t", "action"]):
        t = to_numpy(piece["t"])
        acted = to_numpy(piece["action"].is_valid()) | ("action" not in types.layouts)
        is_known = t <= table["last_t"][places]
        t, places, acted = t[is_known], places[is_known], acted[is_known]
        np.maximum.at(last_t, places, t)
        if len(t):
            firsts = np.flatnonzero((np.diff(t // width, prepend=-1) != 0) | (np.diff(places, prepend=-1) != 0))
            counts = np.diff(firsts, append=len(t)), np.add.reduceat(acted, firsts, dtype=np.int64)
            counted.append(np.stack([t[firsts] // width, places[firsts], *counts]))
    cells = np.concatenate(counted, axis=1)
    ranges, places, rows, transitions = cells[:, np.argsort(cells[0], kind="stable")]
    found = np.bincount(places, transitions, len(table)).astype(np.int64)
    is_whole = (found >= table["length"]) & ("obs" not in types.layouts or _observes(source, lives))
    warn_of_incomplete(lives[~is_whole])
    table["length"], table["last_t"] = found, last_t
    lives, before = replace(lives, table=table), np.zeros(len(table), np.int64)
    edges = _edges_of(ranges)
    sums, first = bounds(rows)[edges], 0
    while first < len(edges) - 1:
        stop = max(first + 1, int(np.searchsorted(sums, sums[first] + budget.chunk_rows, "right")) - 1)
        cut = slice(edges[first], edges[stop])
        own, inverse = np.unique(places[cut], return_inverse=True)
        earlier, within = before[own], np.bincount(inverse, transitions[cut]).astype(np.int64)
        before[own] += within
        samples = (-earlier // options.span - -(earlier + within) // options.span) * is_whole[own]
        if (total := int(samples.sum())) > 0:
            has = samples > 0
            start, end = int(ranges[cut][0]) * width, (int(ranges[cut][-1]) + 1) * width
            window = Window(start, end, earlier[has], within[has])
            # The last sequence and its returns reach beyond the window.
            beyond = np.minimum(found[own] - before[own], options.n_step + options.span - 1)[has].sum()
            size = int(sums[stop] - sums[first] + beyond)
            yield Chunk(lives[own[has]], window, total, size, (0, total))
        first = stop


def _most_at_once(lives: Array) -> int:
    ended = np.searchsorted(np.sort(lives["last_t"]), np.sort(lives["first_t"]))
    return min(int((np.arange(1, len(lives) + 1) - ended).max()), len(np.unique(lives["agent"])))


def _observes(source: Source, lives: Lives) -> Array:
    """Whether each life has any observation."""
    found = np.zeros(len(lives), bool)
    for piece, places in lives.read(source, "steps", ["obs"]):
        found[places[to_numpy(piece["obs"].is_valid())]] = True
        if found.all():
            break
    return found


def warn_of_incomplete(lives: Lives) -> None:
    if len(lives):
        episodes = listed(np.unique(lives.table["episode"]).tolist())
        warn(
            f"lives that lack steps, actions or observations are left out, in the episodes {episodes} of the stream "
            f"{lives.stream!r} of run {lives.run!r}"
        )

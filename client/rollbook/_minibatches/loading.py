"""Makes the samples of a chunk from its rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rollbook._base.errors import RollbookError
from rollbook._base.limits import MIB
from rollbook._columns.column import Array, Column, numbers, ranges
from rollbook._columns.combine import concat
from rollbook._columns.layout import Join, Layout, holds
from rollbook._minibatches.options import Options
from rollbook._minibatches.plan import Chunk, Plan, scattered, warn_of_incomplete
from rollbook._minibatches.rows import Rows, read_rows
from rollbook._minibatches.samples import OBSERVATIONS, Samples
from rollbook._minibatches.value_types import column_in
from rollbook._reading.source import Source
from rollbook._reading.transitions import regular
from rollbook._store.arrow import to_numpy

_AMPLE_BYTES = 500 * MIB
_NEIGHBOURS = 16  # samples that go to the same share, where each one's `next_obs` is held as the next one's `obs`


def load(source: Source, chunk: Chunk, plan: Plan, seed: int) -> Samples | None:
    """The chunk's share of its samples: shuffled, or else in order of life and `t`."""
    if (found := _samples(source, chunk, plan)) is None:
        return None
    samples, which = found
    del found
    # Arrow's allocator keeps some tens of MiB. Having it return them takes a quarter more time.
    if plan.options.memory < _AMPLE_BYTES:
        pa.default_memory_pool().release_unused()
    if plan.options.shuffle and chunk.size < chunk.samples:  # a part of a chunk is from all over it, whatever the seed
        firsts = scattered(-(-len(which) // _NEIGHBOURS)) * _NEIGHBOURS
        which = which[ranges(firsts, np.minimum(_NEIGHBOURS, len(which) - firsts))]
    which = which[chunk.share[0] : None if chunk.share[1] == chunk.samples else chunk.share[1]]
    if plan.options.shuffle:
        np.random.default_rng(seed).shuffle(which)
    return samples.only(which, shares_obs=plan.budget.shares_obs)


def _samples(source: Source, chunk: Chunk, plan: Plan) -> tuple[Samples, Array] | None:
    """Samples with all that has been read, and which of them are the chunk's."""
    lives, window, options, layouts = chunk.lives.table, chunk.window, plan.options, plan.types.layouts
    rows = read_rows(source, chunk, plan.types, options)
    counts = np.diff(rows.entry_edges)
    # Of each life, the transitions from `first` to `stop` are wanted, and those from `unread` on have been read.
    if window is None:
        unread, first, stop = np.zeros_like(counts), np.zeros_like(counts), counts
        is_whole = counts >= lives["length"]
        if "obs" in layouts:
            is_whole[is_whole] = rows.observed(rows.edges[1:][is_whole] - 1) >= 0
        has_end = is_whole
    else:
        unread = window.before - rows.entries_before(window.start)
        first, stop = (-(-n // options.span) * options.span for n in (window.before, window.before + window.within))
        stop = np.minimum(stop, lives["length"])
        is_whole = unread + counts >= stop
        has_end = is_whole & (unread + counts == lives["length"])
    warn_of_incomplete(chunk.lives[~is_whole])
    if not is_whole.any():
        return None
    finals, final_of = _finals(source, chunk, has_end & ~lives["is_open"] & ("obs" in layouts), len(rows.stored))
    arrays = _transitions(rows, lives, options, final_of, has_first=unread == 0, has_end=has_end)
    columns = {key: numbers(values) for key, values in arrays.items() if "obs" in layouts or key not in OBSERVATIONS}
    for name in layouts.keys() - {"obs"}:
        column = _column(rows.pieces, name, layouts[name])
        columns[name] = column if rows.are_entries_as_stored else column.take(rows.stored_entries)
    shared = _column([*rows.pieces, *finals], "obs", layouts["obs"]) if "obs" in layouts else None
    starts, wanted = rows.entry_edges[:-1] + first - unread, (stop - first) * is_whole
    firsts = ranges(starts[is_whole], -(-wanted[is_whole] // options.span), options.span)
    if options.length is None:
        return Samples(columns, shared, None), firsts
    edges = np.union1d(firsts, (starts + wanted)[is_whole])  # what lies between two lives' sequences is one more
    return Samples(columns, shared, edges), np.searchsorted(edges, firsts)


def _finals(source: Source, chunk: Chunk, is_wanted: Array, first: int) -> tuple[list[pa.Table], Array]:
    """The final observations of some lives, and by life the row of each when they are numbered from `first`, or -1."""
    pieces, final_of, which = [], np.full(len(is_wanted), -1), np.flatnonzero(is_wanted)
    for piece, places in chunk.lives[which].read(source, "finals", ["obs"]) if len(which) else ():
        present = np.flatnonzero(to_numpy(piece["obs"].is_valid()))
        final_of[which[places[present]]] = first + np.arange(len(present))
        pieces.append(piece := piece.select(["obs"]).filter(piece["obs"].is_valid()))
        first += piece.num_rows
    return pieces, final_of


def _transitions(
    rows: Rows, lives: Array, options: Options, final_of: Array, *, has_first: Array, has_end: Array
) -> dict[str, Array]:
    """By entry, with rows for observations. The last ones that were read of a life are right only if it `has_end`."""
    size, counts = len(rows.entries), np.diff(rows.entry_edges)
    has = counts > 0
    last = rows.entry_edges[1:][has] - 1
    obs, next_obs = rows.observations()
    next_obs[last] = np.where(final_of[has] >= 0, final_of[has], next_obs[last])
    reward = rows.rewards(lives["lost_rewards"], has_first)
    terminated, truncated = rows.flags("terminated", has_first), rows.flags("truncated", has_first)
    truncated[last] |= (lives["is_cut"] & has_end)[has]
    discount: Array | float = options.gamma
    if options.n_step > 1:
        left = np.repeat(rows.entry_edges[1:], counts) - np.arange(size)
        reward, steps = _returns(reward, left, options), np.minimum(left, options.n_step)
        ends, discount = np.arange(size) + steps - 1, options.gamma**steps
        next_obs, terminated, truncated = next_obs[ends], terminated[ends], truncated[ends]
    is_valid = next_obs >= 0
    return {
        "obs": obs,
        "reward": reward,
        "next_obs": next_obs,
        "next_obs_valid": is_valid,
        "terminated": terminated,
        "truncated": truncated,
        "discount": discount * (is_valid & ~terminated),
    }


def _returns(reward: Array, left: Array, options: Options) -> Array:
    """Discounted sums of `n_step` rewards, or of the `left` that the life has, made of sums of 2, 4, 8 and so on."""

    def joined(first: Array, steps: int, second: Array) -> Array:
        total, at = first.copy(), np.flatnonzero(left > steps)
        total[at] += options.gamma**steps * second[at + steps]
        return total

    total, summed, power, size = None, 0, reward, 1
    wanted = min(options.n_step, int(left.max()))
    while size <= wanted:
        if wanted & size:
            total, summed = power if total is None else joined(total, summed, power), summed + size
        if (size := 2 * size) <= wanted:
            power = joined(power, size // 2, power)
    assert total is not None
    return total


def _column(pieces: Sequence[pa.Table], name: str, layout: Layout) -> Column:
    columns = [column_in(piece, name) for piece in pieces]
    columns = [column if column.layout == layout else _fitted(column, name, layout) for column in columns]
    return concat(layout, columns)


def _fitted(column: Column, name: str, layout: Layout) -> Column:
    column = regular(column.trimmed())
    if not holds(layout, column.layout, Join.FORCE):
        raise RollbookError(f"a run has a type of {name} that it lacked when its lives were chosen; choose them again")
    return column

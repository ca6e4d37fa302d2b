"""The samples of a chunk as they wait in the buffer. Each observation is held once, also as a `next_obs`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbook._base.errors import RollbookError
from rollbook._columns.column import Array, Column, bounds, ranges
from rollbook._columns.combine import concat
from rollbook._columns.layout import Join, Layout, holds
from rollbook._minibatches.options import Options
from rollbook._minibatches.plan import Chunk, Plan, warn_of_incomplete
from rollbook._minibatches.rows import Rows, read_rows
from rollbook._minibatches.value_types import column_in
from rollbook._reading.source import Source
from rollbook._reading.transitions import regular

POINTERS = {"obs": "obs", "next_obs": "obs", "action": "action", "extras": "extras"}  # each key's column of values


@dataclass(frozen=True)
class Samples:
    """`records` has a row for each transition. Its `obs`, `next_obs` and `row` are rows of `values`, or -1."""

    records: Array
    values: dict[str, Column]
    edges: Array | None  # of the sequences in `records`

    def __len__(self) -> int:
        return len(self.records) if self.edges is None else len(self.edges) - 1

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + 4 * len(self) + sum(column.nbytes for column in self.values.values())

    def records_of(self, which: Array) -> tuple[Array, Array | None]:
        """Those of some samples, and the length of each if they are sequences."""
        if self.edges is None:
            return self.records.take(which), None
        lengths = self.edges[which + 1] - self.edges[which]
        return self.records.take(ranges(self.edges[which], lengths)), lengths

    def column(self, key: str, records: Array) -> Column:
        """The values of one of the `POINTERS`."""
        return self.values[POINTERS[key]].take(records[key if POINTERS[key] == "obs" else "row"])

    def only(self, which: Array) -> "Samples":
        """A copy with those samples, in that order, and no value that they do not need."""
        records, lengths = self.records_of(which)
        values = {name: column.take(records["row"]) for name, column in self.values.items() if name != "obs"}
        records["row"] = np.arange(len(records))
        if "obs" in self.values:
            is_used = np.zeros(self.values["obs"].size + 1, bool)
            is_used[records["obs"]] = is_used[records["next_obs"]] = True
            moved = np.append(np.cumsum(is_used[:-1]) - 1, -1)
            records["obs"], records["next_obs"] = moved[records["obs"]], moved[records["next_obs"]]
            values["obs"] = self.values["obs"].take(np.flatnonzero(is_used[:-1]))
        return Samples(records, values, None if lengths is None else bounds(lengths))


def load(source: Source, chunk: Chunk, plan: Plan) -> Samples | None:
    """The chunk's share of its samples, in order of life and `t`."""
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
    records = _records(rows, lives, options, final_of, has_first=unread == 0, has_end=has_end)
    values = {name: _column([*rows.pieces, *finals * (name == "obs")], name, own) for name, own in layouts.items()}
    wanted = (stop - first) * is_whole
    if wanted.sum() < len(records):
        records = records.take(ranges(rows.entry_edges[:-1] + first - unread, wanted))
    edges = None
    if options.length is not None:
        edges = np.append(ranges(bounds(wanted)[:-1], -(-wanted // options.span), options.span), len(records))
    samples, row_count = Samples(records, values, edges), len(rows.stored)
    del rows
    start, end = chunk.share[0], len(samples) if chunk.share[1] == chunk.samples else min(chunk.share[1], len(samples))
    is_tight = end - start == len(samples) and len(records) > 0.9 * row_count
    return samples if is_tight else samples.only(np.arange(start, end))


def _finals(source: Source, chunk: Chunk, is_wanted: Array, first: int) -> tuple[list[pa.Table], Array]:
    """The final observations of some lives, and by life the row of each when they are numbered from `first`, or -1."""
    pieces, final_of, which = [], np.full(len(is_wanted), -1), np.flatnonzero(is_wanted)
    for piece, places in chunk.lives[which].read(source, "finals", ["obs"]) if len(which) else ():
        present = column_in(piece, "obs").rows
        final_of[which[places[present]]] = first + present
        pieces.append(piece)
        first += piece.num_rows
    return pieces, final_of


def _records(rows: Rows, lives: Array, options: Options, final_of: Array, *, has_first: Array, has_end: Array) -> Array:
    """One for each entry. Those near the end of what was read of a life are right only if it `has_end`."""
    entries, counts = rows.entries, np.diff(rows.entry_edges)
    has = counts > 0
    last = rows.entry_edges[1:][has] - 1
    acted_on = rows.observed(entries)
    following = np.append(acted_on[1:], -1)
    following[last] = rows.observed(rows.edges[1:][has] - 1)
    following[following <= entries] = -1  # an observation from before the action is not its next
    stored = np.append(rows.stored, -1).astype(np.int32)
    next_obs = stored[following]
    next_obs[last] = np.where(final_of[has] >= 0, final_of[has], next_obs[last])
    reward = rows.rewards(lives["lost_rewards"], has_first)
    terminated, truncated = rows.flags("terminated", has_first), rows.flags("truncated", has_first)
    truncated[last] |= (lives["is_cut"] & has_end)[has]
    discount: Array | float = options.gamma
    if options.n_step > 1:
        left = np.repeat(rows.entry_edges[1:], counts) - np.arange(len(entries))
        reward, steps = _returns(reward, left, options), np.minimum(left, options.n_step)
        ends, discount = np.arange(len(entries)) + steps - 1, options.gamma**steps
        next_obs, terminated, truncated = next_obs[ends], terminated[ends], truncated[ends]
    fields = {
        "reward": reward,
        "discount": np.where(terminated | (next_obs < 0), 0.0, discount),
        "obs": stored[acted_on],
        "next_obs": next_obs,
        "row": stored[entries],
        "terminated": terminated,
        "truncated": truncated,
    }
    dtype = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in fields.items()], align=True)
    records = np.empty(len(entries), dtype)
    for name, values in fields.items():
        records[name] = values
    return records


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

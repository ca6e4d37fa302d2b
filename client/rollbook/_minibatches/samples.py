"""Samples as they wait in the buffer. A sample is one entry of a batch: a transition, or a sequence of them."""

from dataclasses import dataclass

import numpy as np

from rollbook._columns.column import Array, Column, bounds, numbers, ranges
from rollbook._columns.layout import NUMERIC

OBSERVATIONS = ("obs", "next_obs")


@dataclass(frozen=True)
class Samples:
    """With `shared`, an observation is held once, and the columns of `OBSERVATIONS` have its row there, or -1."""

    columns: dict[str, Column]  # by a batch's key, with a row for each transition
    shared: Column | None
    edges: Array | None  # of the sequences among the transitions

    def __len__(self) -> int:
        return self.columns["reward"].size if self.edges is None else len(self.edges) - 1

    @property
    def nbytes(self) -> int:
        return sum(own.nbytes for own in (*self.columns.values(), self.shared, self.edges) if own is not None)

    def column(self, key: str, start: int, stop: int) -> Column:
        """The values of the transitions in that range of samples."""
        if self.edges is not None:
            start, stop = self.edges[start], self.edges[stop]
        column = self.columns[key]
        if self.shared is not None and key in OBSERVATIONS:
            return _taken(self.shared, column.data[start:stop])
        if column.present is None and column.offsets is None and not column.fields:
            return Column(column.layout, stop - start, None, column.data[start:stop])
        return column.take(np.arange(start, stop))

    def only(self, which: Array, *, shares_obs: bool = True) -> "Samples":
        """Those samples in that order, and no value that they do not need.

        Without `shares_obs`, an observation is copied to wherever it is used, so that batches take consecutive rows.
        """
        rows, edges, shared = which, None, self.shared
        if self.edges is not None:
            lengths = self.edges[which + 1] - self.edges[which]
            rows, edges = ranges(self.edges[which], lengths), bounds(lengths)
        columns = {key: column.take(rows) for key, column in self.columns.items()}
        if shared is not None and not shares_obs:
            return Samples(columns | {key: _taken(shared, columns[key].data) for key in OBSERVATIONS}, None, edges)
        if shared is not None:
            is_used = np.zeros(shared.size + 1, bool)
            is_used[columns["obs"].data] = is_used[columns["next_obs"].data] = True
            if shared.present is not None or np.count_nonzero(is_used) < 0.95 * shared.size:
                moved = np.append(np.cumsum(is_used[:-1], dtype=np.int32) - 1, np.int32(-1))
                columns |= {key: numbers(moved[columns[key].data]) for key in OBSERVATIONS}
                shared = shared.take(np.flatnonzero(is_used[:-1]))
        return Samples(columns, shared, edges)


def _taken(column: Column, rows: Array) -> Column:
    """As `Column.take`, but numbers have zeros and not nulls, which would slow each later copy down."""
    if column.layout.kind not in NUMERIC or column.layout.varies or column.present is not None or not column.size:
        return column.take(rows)
    data = column.data.take(rows, axis=0)
    data[np.flatnonzero(rows < 0)] = 0
    return Column(column.layout, len(rows), None, data)

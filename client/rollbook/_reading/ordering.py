"""Puts a table's rows in their documented order."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns.column import Array, bounds
from rollbook._protocol.tables import SPECS
from rollbook._store.arrow import flat, to_numpy

_TAKE_BYTES = 2**30


def in_order(rows: pa.Table, table: str, streams: Sequence[str]) -> pa.Table:
    """`rows`, which have the columns of the table's `order`, sorted by them, with `streams` in the order given."""
    keys = rows.select(SPECS[table].order)
    if SPECS[table].order[0] == "stream":
        keys = keys.add_column(0, "created", pc.index_in(keys["stream"], pa.array(streams, pa.string())))
        if not keys["created"].null_count:
            keys = keys.drop_columns(["stream"])
    order = to_numpy(pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])).astype(np.int64)
    if (order[1:] > order[:-1]).all():
        return rows
    return pa.Table.from_arrays([_taken(column, order) for column in rows.columns], schema=rows.schema)


def _taken(column: pa.ChunkedArray, order: Array) -> pa.ChunkedArray:
    """`column.take(order)`, which would first join the chunks, and one array cannot hold 2 GiB of images."""
    if column.nbytes < _TAKE_BYTES:
        return column.take(flat(order))
    edges = bounds(np.array([len(chunk) for chunk in column.chunks]))
    widest = max(chunk.nbytes / len(chunk) for chunk in column.chunks if len(chunk))
    taken = []
    for window in np.array_split(order, int(len(order) * widest * 4 / _TAKE_BYTES) + 1):
        rising = np.sort(window)
        cuts = np.searchsorted(rising, edges)
        parts = [
            chunk.take(flat(rising[start:stop] - edge))
            for chunk, edge, start, stop in zip(column.chunks, edges, cuts, cuts[1:], strict=False)
            if stop > start
        ]
        if parts:
            taken.append(pa.concat_arrays(parts).take(flat(np.searchsorted(rising, window))))
    return pa.chunked_array(taken, column.type)

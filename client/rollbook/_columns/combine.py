"""Puts columns together, and takes apart rows that no one layout holds.

*Variants* are columns of one size of which at most one is present in each row: the form of values whose type differs
from row to row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from rollbook._columns import unpack
from rollbook._columns.column import Array, Column, bounds, coded, element_counts, nulls
from rollbook._columns.images import ImageColumn, encoded_images
from rollbook._columns.layout import CODED, MOST_VARIANTS, NUMERIC, RECORDS, TEXT, Join, Kind, Layout, holds, join_all
from rollbook._columns.sparse import SparseColumn

Variants: TypeAlias = list[Column]
Placed: TypeAlias = tuple[int, Column]  # a column, and the row at which it starts

_MOST_NODES = 4096  # a dict or tuple with more columns than this is kept as tagged JSON


def combine(layout: Layout, pieces: Sequence[Placed], size: int) -> Column:
    """One column of `layout`, which must hold all `pieces`. No two of them may be present in the same row."""
    pieces = [(start, column) for start, column in pieces if column.count]
    if layout.kind is Kind.NULL:
        return nulls(size)
    if len(pieces) == 1 and pieces[0][1].size == size and pieces[0][1].layout == layout:
        return pieces[0][1]
    packed = _concatenated(layout, [column for _, column in pieces])
    starts = [start for start, _ in pieces]
    if packed.size == size and starts == sorted(starts) and all(column.present is None for _, column in pieces):
        return packed
    rows = np.concatenate([np.empty(0, np.int64), *(start + column.rows for start, column in pieces)])
    if (rows[1:] < rows[:-1]).any():
        order = np.argsort(rows, kind="stable")
        packed, rows = packed.take(order), rows[order]
    return packed.spread(rows, size)


def concat(layout: Layout, columns: Sequence[Column]) -> Column:
    """The rows of `columns`, one after another."""
    starts = bounds(np.array([column.size for column in columns], np.int64)).tolist()
    return combine(layout, list(zip(starts, columns, strict=False)), starts[-1])


def merge(pieces: Sequence[Placed], size: int, how: Join) -> Variants:
    """As `combine`, into as few variants as hold the pieces."""
    pieces = [(start, column) for start, column in pieces if column.count]
    layouts = join_all((column.layout for _, column in pieces), how, MOST_VARIANTS)
    if any(layout.kind is not Kind.INFO and layout.nodes > _MOST_NODES for layout in layouts):
        layouts = [CODED]
    if len(layouts) == 1:
        return [combine(layouts[0], pieces, size)]
    homes: dict[Layout, list[Placed]] = {layout: [] for layout in layouts}
    for piece in pieces:
        homes[next(layout for layout in layouts if holds(layout, piece[1].layout, how))].append(piece)
    return [combine(layout, members, size) for layout, members in homes.items() if members]


def take(variants: Variants, rows: Array, *, share: bool = False) -> Variants:
    """`Column.take` of each, without those that none of `rows` has."""
    taken = (variant.take(rows, share=share).trimmed() for variant in variants)
    return [variant for variant in taken if variant.count]


def only(variants: Variants, size: int) -> Column:
    """The column of values that cannot differ in type."""
    (column,) = variants or [nulls(size)]
    return column


def split(choices: Sequence[Variants], size: int) -> Iterator[tuple[Array | None, list[Column]]]:
    """Groups of rows in which each of `choices` has one type: their rows (None for all), and a column for each."""
    if all(len(variants) <= 1 for variants in choices):
        yield None, [only(variants, size) for variants in choices]
        return
    picks = [_picks(variants, size) for variants in choices]
    group = np.zeros(size, np.int64)
    for variants, pick in zip(choices, picks, strict=True):
        if len(variants) > 1:
            group = np.unique(group * len(variants) + pick, return_inverse=True)[1]
    for number in range(group.max() + 1):
        rows = np.flatnonzero(group == number)
        chosen = (variants[pick[rows[0]] :][:1] for variants, pick in zip(choices, picks, strict=True))
        yield rows, [only(take(variants, rows), len(rows)) for variants in chosen]


def _picks(variants: Variants, size: int) -> Array:
    """The variant of each row. A null row fits any, and follows its neighbours so as to make no group of its own."""
    pick = np.zeros(size, np.int64)
    known = np.zeros(size, bool)
    for number, variant in enumerate(variants):
        pick[variant.rows] = number
        known[variant.rows] = True
    nearest: Array = np.maximum.accumulate(np.where(known, np.arange(size), known.argmax()))
    return pick[nearest]


def _concatenated(layout: Layout, columns: Sequence[Column]) -> Column:
    """The present rows of `columns`, cast to `layout`."""
    count = sum(column.count for column in columns)
    if layout.kind in RECORDS:
        return Column(layout, count, None, np.empty(0), None, _concatenated_fields(layout, columns, count))
    if layout.kind is Kind.CODED:
        columns = [column if column.layout == CODED else _recoded(column) for column in columns]
    dtype = layout.dtype if layout.kind in NUMERIC else np.uint8
    if any(type(column) is ImageColumn for column in columns) and all(column.layout == layout for column in columns):
        return ImageColumn(layout, [image for column in columns for image in encoded_images(column)])
    is_mostly_packed = 2 * sum(column.count for column in columns if type(column) is SparseColumn) > count
    if is_mostly_packed and all(column.layout == layout for column in columns):
        return SparseColumn.joined(list(map(SparseColumn.of, columns)))
    if not layout.varies:
        arrays = [np.empty((0, *layout.shape), dtype), *(column.data for column in columns)]
        return Column(layout, count, None, np.concatenate(arrays, dtype=dtype, casting="unsafe"))
    arrays = [np.empty(0, dtype), *(column.data.ravel() for column in columns)]
    lengths = np.concatenate([np.empty(0, np.int64), *map(element_counts, columns)])
    return Column(layout, count, None, np.concatenate(arrays, dtype=dtype, casting="unsafe"), bounds(lengths))


def _recoded(column: Column) -> Column:
    packed = replace(column.decoded(), size=column.count, present=None)
    try:
        return coded(unpack.values(packed), dtypes=True)
    except ValueError:  # the server takes tagged JSON unread, and another client's mistake must not fail a flush
        return coded(unpack.values(_unparsed(packed)), dtypes=True)


def _unparsed(column: Column) -> Column:
    if column.layout == CODED:
        return replace(column, layout=TEXT)
    return replace(column, fields=tuple(map(_unparsed, column.fields)))


def _concatenated_fields(layout: Layout, columns: Sequence[Column], count: int) -> tuple[Column, ...]:
    places: dict[str, list[int]] = {}
    for index, key in enumerate(layout.keys):
        places.setdefault(key, []).append(index)
    members: list[list[Placed]] = [[] for _ in layout.fields]
    start = 0
    for column in columns:
        for key, field in column.items():
            if field.count:
                homes = places[key]
                if len(homes) > 1:
                    homes = [home for home in homes if holds(layout.fields[home], field.layout, Join.WIDEN)] or [
                        home for home in homes if layout.fields[home] == CODED
                    ]
                members[homes[0]].append((start, field))
        start += column.count
    return tuple(combine(field, pieces, count) for field, pieces in zip(layout.fields, members, strict=True))

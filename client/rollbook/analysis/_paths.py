"""Paths such as `Entity/0/1:3`, which lead through dicts and tuples by key, and into arrays by index or slice."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns import codec, unpack
from rollbook._columns.column import Array, Column, numbers
from rollbook._columns.infer import columns_of
from rollbook._columns.layout import NUMERIC, Kind, Layout
from rollbook._store.arrow import from_arrow

_INDEX = re.compile(r"-?[0-9]{1,18}")
_SLICE = re.compile(r"(-?[0-9]{1,18})?:(-?[0-9]{1,18})?(?::(-?[1-9][0-9]{0,17}))?")


class Match(NamedTuple):
    """A field that a path leads to, or into."""

    places: tuple[int, ...]  # of the field in each struct on the way
    field: Layout
    rest: Sequence[str]  # the parts of the path that lead into the field's values
    found: Layout | None  # what lies at the path's end, or None if only the values can tell whether anything does


def matches(layout: Layout, path: Sequence[str], places: tuple[int, ...] = ()) -> Iterator[Match]:
    """There may be several, since an info key has a field for each type that it was given in."""
    if not path:
        yield Match(places, layout, path, layout)
    elif layout.kind is Kind.CODED or (layout.kind in NUMERIC and layout.varies):
        yield Match(places, layout, path, None)
    elif layout.kind in NUMERIC:
        if (entries := _entries(np.broadcast_to(False, (1, *layout.shape)), path)) is not None:
            yield Match(places, layout, path, replace(layout, shape=entries.shape[1:]))
    else:
        for place, (key, field) in enumerate(zip(layout.keys, layout.fields, strict=True)):
            if (rest := _after(key, path)) is not None:
                yield from matches(field, rest, (*places, place))


def columns_at(array: pa.Array, layout: Layout, path: Sequence[str]) -> Iterator[Column]:
    """What lies at `path` in each row, as a column for each type. None of them is all null."""
    for match in matches(layout, path):
        field = pc.struct_field(array, list(match.places)) if match.places else array
        if field.null_count < len(field):
            yield from _within(from_arrow(field, match.field), match.rest)


def named_fields(layout: Layout) -> Iterator[tuple[str, Layout]]:
    """The path of each field at any depth, but for the single numbers of tuples."""
    for key, field in zip(layout.keys, layout.fields, strict=True):
        if not (layout.kind is Kind.TUPLE and key.isdigit() and field.is_scalar):
            yield key, field
            yield from ((f"{key}/{name}", inner) for name, inner in named_fields(field))


def _within(column: Column, path: Sequence[str]) -> Iterator[Column]:
    if not path:
        yield column
    elif column.layout.kind is Kind.CODED:
        yield from columns_of([_value_at(value, path) for value in unpack.values(column)])
    else:
        for rows, data in _by_shape(column):
            if (entries := _entries(data, path)) is not None:
                yield numbers(np.ascontiguousarray(entries)).spread(rows, column.size)


def _by_shape(column: Column) -> Iterator[tuple[Array, Array]]:
    """The rows of a numeric column that have one shape, and their values."""
    if column.offsets is None:
        yield column.rows, column.data
        return
    lengths = np.diff(column.offsets)
    for length in np.unique(lengths[lengths > 0]):
        rows = column.rows[lengths == length]
        yield rows, column.take(rows).data.reshape(len(rows), *column.layout.shape)


def _entries(data: Array, path: Sequence[str]) -> Array | None:
    """Each part of `path` indexes one axis, from the second on. None if that leaves nothing."""
    indexes = list(map(_index, path))
    try:
        entries = None if None in indexes else data[(slice(None), *indexes)]
    except IndexError:
        return None
    return entries if entries is not None and entries.size else None


def _value_at(value: Any, path: Sequence[str]) -> Any:
    """What lies at `path` in one value that was stored as JSON, or None."""
    if not path:
        return value
    if isinstance(value, dict) or hasattr(value, "_fields"):
        for key, item in (value if isinstance(value, dict) else value._asdict()).items():
            if (rest := _after(codec.id_text(key), path)) is not None:
                return _value_at(item, rest)
    elif isinstance(value, (list, tuple)) or bool(getattr(value, "ndim", None)):
        index = _index(path[0])
        if isinstance(index, slice):
            items = [_value_at(item, path[1:]) for item in value[index]]
            return items if items and all(item is not None for item in items) else None
        if index is not None and -len(value) <= index < len(value):
            return _value_at(value[index], path[1:])
    return None


def _after(key: str, path: Sequence[str]) -> Sequence[str] | None:
    """The rest of a path that begins with `key`, which may have slashes of its own."""
    parts = key.split("/")
    return path[len(parts) :] if list(path[: len(parts)]) == parts else None


def _index(part: str) -> int | slice | None:
    if found := _SLICE.fullmatch(part):
        return slice(*(None if bound is None else int(bound) for bound in found.groups()))
    return int(part) if _INDEX.fullmatch(part) else None

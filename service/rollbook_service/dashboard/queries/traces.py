"""The numbers in one life's steps, each as a series along `t`, and how a long series is thinned for drawing."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbook._columns import codec, unpack
from rollbook._columns.column import Array, Column
from rollbook._columns.layout import NUMERIC, RECORDS, Kind
from rollbook._reading.unify import recorded_layout
from rollbook._store.arrow import from_arrow, to_numpy
from rollbook_service.dashboard.queries.values import is_numeric, key_names, leaves

COLUMNS = ("action", "obs", "info", "extras")
VALUE = "extras/value"  # the trace that is drawn against the return that followed
MOST_TRACES = 64  # of one column
_MOST_POINTS = 2000  # of a trace, besides its ends and what is not finite
_MOST_ELEMENTS = 4096  # of a vector or a list
_MOST_PICTURED_ELEMENTS = 64  # of an array of several axes


class Series(NamedTuple):
    name: str
    t: Array
    values: Array


def stride(steps: int) -> int:
    """How many steps share a lowest and a highest point in a trace over that many; 1 if it has them all."""
    return 1 if steps <= _MOST_POINTS else -(-2 * steps // _MOST_POINTS)


def is_value(name: str) -> bool:
    return name.partition("[")[0] == VALUE


def is_found(name: str, find: str) -> bool:
    return find.strip().lower() in name.lower()


def series_in(steps: pa.Table, name: str) -> Iterator[Series]:
    """One for each number in a column of a piece that has its recorded types."""
    yield from _series(from_arrow(steps[name], recorded_layout(steps.schema, name)), name, to_numpy(steps["t"]))


def traced(
    pieces: Iterable[pa.Table], columns: Iterable[str], every: int, find: str, most: int = MOST_TRACES
) -> tuple[list[Series], int]:
    """The thinned series with `find` in their names, up to `most` of each column, and how many more there would be.

    Those of `VALUE` are among them in any case. It holds one piece at a time.
    """
    found: dict[str, dict[str, list[Series]]] = {column: {} for column in columns}
    left_out = set()
    for piece in pieces:
        for column, parts in found.items():
            for series in series_in(piece, column) if column in piece.column_names else ():
                if is_value(series.name) or is_found(series.name, find):
                    if series.name in parts or len(parts) < most * (2 if is_value(series.name) else 1):
                        parts.setdefault(series.name, []).append(thinned(series, every))
                    else:
                        left_out.add(series.name)
    joined = (
        Series(name, np.concatenate([part.t for part in own]), np.concatenate([part.values for part in own]))
        for parts in found.values()
        for name, own in parts.items()
    )
    return [thinned(series, every) for series in joined], len(left_out)


def thinned(series: Series, every: int) -> Series:
    """In order of `t`: both ends, and of each `every` steps the lowest value, the highest and one not finite."""
    order = np.argsort(series.t, kind="stable")
    t, values = series.t[order], series.values[order].astype(np.float64)
    if every == 1 or not len(t):
        return Series(series.name, t, values)
    starts = np.flatnonzero(np.diff(t // every, prepend=-1))
    sizes, place, is_finite = np.diff(starts, append=len(t)), np.arange(len(t)), np.isfinite(values)
    finite = np.where(is_finite, values, np.nan)
    peaks = [finite == np.repeat(extreme.reduceat(finite, starts), sizes) for extreme in (np.fmin, np.fmax)]
    firsts = [np.minimum.reduceat(np.where(mask, place, len(t) - 1), starts) for mask in (*peaks, ~is_finite)]
    kept = np.unique(np.concatenate([[0, len(t) - 1], *firsts]))
    return Series(series.name, t[kept], values[kept])


def _series(column: Column, path: str, t: Array) -> Iterator[Series]:
    """`t` is that of each of the column's rows."""
    layout, t = column.layout, t[column.rows]
    if not column.count:
        return
    if layout.kind in RECORDS:
        is_vector = layout.kind is Kind.TUPLE and not layout.type_name and all(f.is_scalar for f in layout.fields)
        fields = list(column.items())
        for name, (_, field) in zip(key_names(codec.id_value(key) for key, _ in fields), fields, strict=True):
            yield from _series(field, f"{path}[{name}]" if is_vector else f"{path}/{name}", t)
    elif layout.is_scalar:
        yield Series(path, t, column.data)
    elif layout.kind in NUMERIC and not layout.varies:
        if _is_traced(layout.shape, is_list=layout.kind is Kind.LIST):
            for index, values in zip(_indexes(layout.shape), column.data.reshape(len(t), -1).T, strict=True):
                yield Series(path + index, t, values)
    elif layout.kind in (*NUMERIC, Kind.CODED):
        yield from _series_of_values(unpack.values(column.take(column.rows)), path, t)


def _series_of_values(values: list[Any], column: str, t: Array) -> Iterator[Series]:
    """For values whose shapes or types vary."""
    points: dict[str, dict[int, float]] = {}
    for step, value in zip(t.tolist(), values, strict=True):
        for name, number in islice(_numbers(value, column), _MOST_ELEMENTS):
            points.setdefault(name, {})[step] = number
    return (Series(name, np.array(list(own)), np.array(list(own.values()))) for name, own in points.items())


def _numbers(value: Any, path: str) -> Iterator[tuple[str, float]]:
    for name, leaf in leaves(value, path):
        if isinstance(leaf, (tuple, list)):
            for index, part in enumerate(leaf):
                yield from _numbers(part, f"{name}[{index}]")
        elif is_numeric(array := np.asarray(leaf)) and _is_traced(array.shape, is_list=False):
            names = (name + index for index in _indexes(array.shape))
            yield from zip(names, array.astype(np.float64).ravel().tolist(), strict=True)


def _is_traced(shape: tuple[int, ...], *, is_list: bool) -> bool:
    """An array of several axes is a picture, and has traces only if it is small."""
    is_pictured = not is_list and sum(side > 1 for side in shape) > 1
    return math.prod(shape) <= (_MOST_PICTURED_ELEMENTS if is_pictured else _MOST_ELEMENTS)


@lru_cache(maxsize=256)
def _indexes(shape: tuple[int, ...]) -> list[str]:
    """Each element's, in row-major order. Axes of length 1 are left out, unless there is no other."""
    sides = [side for side in shape if side != 1] or shape[:1]
    return ["".join(f"[{at}]" for at in index) for index in np.ndindex(*sides)]

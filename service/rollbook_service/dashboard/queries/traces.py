"""The numbers in one life's steps, each as a series along `t`, and how a long series is thinned for drawing."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbook._columns import codec, unpack
from rollbook._columns.column import Array, Column
from rollbook._columns.layout import NUMERIC, RECORDS, Kind
from rollbook._reading.episode_rows import EpisodeRows
from rollbook._reading.unify import recorded_layout
from rollbook._store.arrow import from_arrow, to_numpy
from rollbook_service.dashboard.queries.values import leaves, text_of

COLUMNS = ("action", "obs", "info", "extras")
MOST_TRACES = 64  # of one column
_MOST_POINTS = 2000  # of a trace, besides its ends and what is not finite
_MOST_ELEMENTS = 1023  # of a vector


class Series(NamedTuple):
    name: str
    t: Array
    values: Array


def stride(steps: int) -> int:
    """How many steps share a lowest and a highest point in a trace over that many; 1 if it has them all."""
    return 1 if steps <= _MOST_POINTS else -(-2 * steps // _MOST_POINTS)


def reward_series(life: EpisodeRows, lost_rewards: bool) -> list[tuple[Series, Series]]:
    """The reward and the return at each of a life's rows, for each objective.

    With `lost_rewards`, both are only where they are known.
    """
    t = to_numpy(life.column("steps", "t"))
    order = np.argsort(t)
    t, (rewards, is_given) = t[order], life.rewards(order)
    is_known = is_given | (not lost_rewards)
    is_summed = np.logical_and.accumulate(is_known)
    by_name = {"": rewards} if rewards.ndim == 1 else {f"[{at}]": own for at, own in enumerate(rewards.T[:MOST_TRACES])}
    with np.errstate(all="ignore"):
        return [
            (
                Series(f"reward{name}", t[is_known], own[is_known]),
                Series(f"return{name}", t[is_summed], own[is_summed].cumsum()),
            )
            for name, own in by_name.items()
        ]


def series_in(steps: pa.Table, name: str) -> Iterator[Series]:
    """One for each number in a column of a piece that has its recorded types."""
    yield from _series(from_arrow(steps[name], recorded_layout(steps.schema, name)), name, to_numpy(steps["t"]))


def traced(pieces: Iterable[pa.Table], columns: Iterable[str], every: int) -> tuple[list[Series], int]:
    """The thinned series of these columns, and how many more there would be. It holds one piece at a time."""
    found: dict[str, dict[str, list[Series]]] = {column: {} for column in columns}
    left_out = set()
    for piece in pieces:
        for column, parts in found.items():
            for series in series_in(piece, column):
                if series.name in parts or len(parts) < MOST_TRACES:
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
        for key, field in column.items():
            yield from _series(field, f"{path}[{key}]" if is_vector else f"{path}/{text_of(codec.id_value(key))}", t)
    elif layout.is_scalar:
        yield Series(path, t, column.data)
    elif layout.kind in NUMERIC and not layout.varies:
        if _is_vector(layout.shape):
            for index, values in enumerate(column.data.reshape(len(t), -1).T):
                yield Series(f"{path}[{index}]", t, values)
    elif layout.kind in (*NUMERIC, Kind.CODED):
        yield from _series_of_values(unpack.values(column.take(column.rows)), path, t)


def _series_of_values(values: list[Any], column: str, t: Array) -> Iterator[Series]:
    """For values whose shapes or types vary."""
    points: dict[str, dict[int, float]] = {}
    for step, value in zip(t.tolist(), values, strict=True):
        for path, leaf in leaves(value, column):
            for index, number in enumerate(_numbers(leaf)):
                name = path if isinstance(leaf, (int, float, np.generic)) else f"{path}[{index}]"
                points.setdefault(name, {})[step] = number
    return (Series(name, np.array(list(own)), np.array(list(own.values()))) for name, own in points.items())


def _numbers(leaf: Any) -> list[float]:
    if isinstance(leaf, (tuple, list)) and not all(isinstance(part, (int, float, np.generic)) for part in leaf):
        return []
    if not isinstance(leaf, (int, float, tuple, list, np.generic, np.ndarray)):
        return []
    array = np.asarray(leaf)
    is_traced = _is_vector(array.shape) and array.dtype.kind in "biuf"
    return list(array.astype(np.float64).ravel().tolist()) if is_traced else []


def _is_vector(shape: tuple[int, ...]) -> bool:
    """What has more axes is a picture instead."""
    return sum(side > 1 for side in shape) <= 1 and math.prod(shape) <= _MOST_ELEMENTS

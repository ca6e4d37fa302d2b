"""A Parquet file with a row for each transition, in the columns that RLlib's offline algorithms read by default."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook import RollbookError
from rollbook._columns import codec
from rollbook._store.arrow import flat
from rollbook_service.cli.export.job import Job, Plan, drafts
from rollbook_service.cli.export.parquet import write_parquet
from rollbook_service.cli.export.selection import Advance
from rollbook_service.cli.export.trajectories import Trajectory, mapped, mismatch, trajectories


def plan(job: Job) -> Plan:
    path = job.out / "transitions.parquet"

    def write(advance: Advance) -> str:
        dtypes, extras, count = _Dtypes(), _Extras(), 0

        def pieces() -> Iterator[pa.Table]:
            nonlocal count
            for life in trajectories(job.selection, advance, "RLlib"):
                yield extras.added(_transitions(dtypes.conformed(life)), life)
                count += 1

        with drafts([path]) as (draft,):
            while True:
                try:
                    write_parquet(draft, pieces())
                    return job.selection.counted(count)
                except _Widened:
                    count = 0
                    job.selection.left_out.clear()

    return Plan([path], write)


class _Widened(Exception):
    """A file has one schema, so what is written of it must be written again."""


class _Dtypes:
    """The widest so far. They drift in one run, as when float32 actions at random give way to a policy's float64."""

    def __init__(self) -> None:
        self._first = ""
        self._dtypes: Any = None

    def conformed(self, life: Trajectory) -> Trajectory:
        """Raises `_Widened` if it needs wider ones, and `RollbookError` if none would be exact."""

        def wider(known: np.dtype[Any], own: np.dtype[Any]) -> np.dtype[Any]:
            both = np.promote_types(known, own)
            if len({dtype.kind.replace("u", "i") for dtype in (known, own, both)}) > 1:
                raise mismatch(f"{self._first} has values of {known}", f"{life} has them of {own}")
            return both

        arrays = life.observations, life.actions
        own = mapped(lambda array: array.dtype, arrays)
        if self._dtypes is None:
            self._first, self._dtypes = str(life), own
        if own == self._dtypes:
            return life
        before, self._dtypes = self._dtypes, mapped(wider, self._dtypes, own)
        if self._dtypes != before:
            raise _Widened
        observations, actions = mapped(lambda array, dtype: array.astype(dtype, copy=False), arrays, self._dtypes)
        return replace(life, observations=observations, actions=actions)


class _Extras:
    """A column for each attached name so far, which RLlib takes for an output of the model."""

    def __init__(self) -> None:
        self._types: dict[str, pa.DataType] = {}
        self._has_written = False

    def added(self, rows: pa.Table, life: Trajectory) -> pa.Table:
        """Raises `_Widened` if it has a new name, and `RollbookError` if one has another type than before."""
        own = {str(name): _with_gaps(arrays, f"the extra {name!r} of {life}") for name, arrays in life.extras.items()}
        before = dict(self._types)
        for name, column in own.items():
            known = self._types.setdefault(name, column.type)
            if known != column.type:
                if not (pa.types.is_floating(known) and pa.types.is_floating(column.type)):
                    raise mismatch(f"the extra {name!r} is of {known}", f"{life} has it of {column.type}")
                self._types[name] = pa.float64()
        if self._has_written and self._types != before:
            raise _Widened
        self._has_written = True
        for name, kind in self._types.items():
            column = own[name].cast(kind) if name in own else pa.nulls(len(life), kind)
            rows = rows.append_column(f"extras/{name}" if name in rows.column_names else name, column)
        return rows


def _with_gaps(arrays: Any, owner: str) -> pa.Array:
    """As `_column`, for values that only some steps may have."""
    if not isinstance(arrays, np.ndarray) or arrays.dtype != object:
        return _column(arrays, owner)

    def stacked(*leaves: Any) -> Any:
        is_numbers = all(np.asarray(leaf).dtype.kind in "biuf" for leaf in leaves)
        return np.array(leaves) if is_numbers and len(set(map(np.shape, leaves))) == 1 else None

    is_given = np.array([value is not None for value in arrays])
    try:
        given = mapped(stacked, *arrays[is_given])
    except (KeyError, IndexError, TypeError, ValueError):  # they differ in their nesting
        given = None
    column = _column(given, owner)
    return column.take(pa.array(np.cumsum(is_given) - 1, mask=~is_given))


def _transitions(life: Trajectory) -> pa.Table:
    size, rollout = len(life), life.rollout
    return pa.table(
        {
            "eps_id": pa.repeat(f"{life.run.id}/{rollout.stream}/{rollout.episode}/{life.agent}/{life.life}", size),
            "agent_id": pa.repeat(life.agent, size),
            "t": flat(np.arange(size)),
            "obs": _column(mapped(lambda array: array[:-1], life.observations), life),
            "actions": _column(life.actions, life),
            "rewards": flat(life.rewards),
            "new_obs": _column(mapped(lambda array: array[1:], life.observations), life),
            "terminateds": flat(life.terminations),
            "truncateds": flat(life.truncations),
        }
    )


def _column(arrays: Any, owner: Trajectory | str) -> pa.Array:
    if isinstance(arrays, tuple):  # RLlib flattens a dict in the order of its keys
        arrays = {str(index).zfill(len(str(len(arrays) - 1))): part for index, part in enumerate(arrays)}
    if isinstance(arrays, dict) and arrays:
        parts = dict(sorted((codec.id_text(key), _column(part, owner)) for key, part in arrays.items()))
        return pa.StructArray.from_arrays(list(parts.values()), list(parts))
    # Text least of all: RLlib takes it for a compressed pickle, and loads it.
    if not isinstance(arrays, np.ndarray) or arrays.dtype == object or not arrays.size:
        raise RollbookError(f"RLlib takes numbers and arrays of one shape, and {owner} has other values; try parquet")
    if arrays.ndim == 1:
        return flat(np.ascontiguousarray(arrays))
    # Arrow packs flags into bits, and so cannot read a tensor of them.
    values = flat(np.ascontiguousarray(arrays, np.uint8 if arrays.dtype == bool else None).ravel())
    storage = pa.FixedSizeListArray.from_arrays(values, math.prod(arrays.shape[1:]))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, arrays.shape[1:]), storage)

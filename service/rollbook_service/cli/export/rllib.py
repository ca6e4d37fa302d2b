"""A Parquet file with a row for each transition, in the columns that RLlib's offline algorithms read by default."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook import RollbookError
from rollbook._formats import codec
from rollbook._formats.arrow import flat
from rollbook_service.cli.export.job import Job, Plan, drafts
from rollbook_service.cli.export.parquet import write_parquet
from rollbook_service.cli.export.selection import Advance
from rollbook_service.cli.export.trajectories import Trajectory, mapped, mismatch, trajectories


def plan(job: Job) -> Plan:
    path = job.out / "transitions.parquet"

    def write(advance: Advance) -> str:
        count = 0

        def pieces() -> Iterator[pa.Table]:
            nonlocal count
            first: tuple[str, pa.Schema] | None = None
            for life in trajectories(job.selection, advance):
                rows = _transitions(life)
                first = first or (str(life), rows.schema)
                for name in ("obs", "actions"):
                    if (own := rows[name].type) != (wanted := first[1].field(name).type):
                        raise mismatch(f"{first[0]} has {name} of {wanted}", f"{life} of {own}")
                yield rows
                count += 1

        with drafts([path]) as (draft,):
            write_parquet(draft, pieces())
        return job.selection.counted(count)

    return Plan([path], write)


def _transitions(life: Trajectory) -> pa.Table:
    # RLlib would take any further column for an output of the model.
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


def _column(arrays: Any, life: Trajectory) -> pa.Array:
    if isinstance(arrays, tuple):  # RLlib flattens a dict in the order of its keys
        arrays = {str(index).zfill(len(str(len(arrays) - 1))): part for index, part in enumerate(arrays)}
    if isinstance(arrays, dict) and arrays:
        parts = dict(sorted((codec.id_text(key), _column(part, life)) for key, part in arrays.items()))
        return pa.StructArray.from_arrays(list(parts.values()), list(parts))
    # Text least of all: RLlib takes it for a compressed pickle, and loads it.
    if not isinstance(arrays, np.ndarray) or arrays.dtype == object or not arrays.size:
        raise RollbookError(f"RLlib takes numbers and arrays of one shape, and {life} has other values; try parquet")
    values = flat(np.ascontiguousarray(arrays).ravel())
    if arrays.ndim == 1:
        return values
    storage = pa.FixedSizeListArray.from_arrays(values, math.prod(arrays.shape[1:]))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, arrays.shape[1:]), storage)

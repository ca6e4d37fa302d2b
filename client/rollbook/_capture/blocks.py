"""The arguments of `extend`, whose first axis is the steps: copied whole as columns, or taken a step at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook._capture.autoreset import FINAL_KEYS
from rollbook._capture.batch_copier import BatchCopier
from rollbook._columns.batched import Masked, Shape, row_of, stacked
from rollbook._columns.column import Array
from rollbook._columns.combine import Variants, merge, take
from rollbook._columns.layout import Join
from rollbook._columns.plain import as_array
from rollbook._episodes.events import Calls, Observe, Position
from rollbook._episodes.flags import fitted
from rollbook._protocol.tables import INFO_COLUMNS


@dataclass
class StepBlock:
    """The event of a whole block. Its values are batched, as if each step had lanes of its own."""

    steps: int
    shape: Shape
    ticks: int  # of the clock, for each step
    obs: Any  # those that were acted on
    values: dict[str, Any]  # as in `Calls`
    terminated: Array
    truncated: Array
    final_obs: Any
    last_obs: Any = None  # of one step

    def position(self) -> Position:
        lanes = self.shape.lanes
        ended = np.asarray((self.terminated[-lanes:] | self.truncated[-lanes:]).all(axis=1))
        return Position(stacked([self.last_obs], self.shape.rows), ended)

    def calls(self, clock: int, time: float) -> Calls:
        """One that observes, and then the steps. `clock` is the count of steps after the last."""
        width, rows, info = self.shape.rows, self.steps * self.shape.rows, self.values["info"]
        obs = [(0, variant) for variant in stacked([self.obs], rows)]
        obs += [(rows, variant) for variant in stacked([self.last_obs], width)]
        is_step = np.arange(self.steps + 2) > 1

        def final_obs(wanted: Array) -> Variants:
            return take(stacked([self.final_obs], rows), wanted - 2 * width)

        return Calls(
            events={1: Observe()},
            is_step=is_step,
            clock=np.append(0, clock - self.ticks * np.arange(self.steps, -1, -1)),
            time=np.append(0, np.full(self.steps + 1, time)),
            has_info=is_step & bool(info),
            obs=merge(obs, rows + width, Join.EXACT),
            values={name: stacked([value], rows, name in INFO_COLUMNS) for name, value in self.values.items()},
            terminated=self.terminated,
            truncated=self.truncated,
            info_at=lambda call, row: row_of(info, (call - 2) * width + row, True),
            final_obs=final_obs,
        )


def copy_block(
    batch: BatchCopier,
    ticks: int,
    obs: Any,
    action: Any,
    reward: Any,
    terminated: Any,
    truncated: Any = False,
    *,
    steps: int,
    final_obs: Any = None,
    info: Any = None,
    extras: Any = None,
    has_obs: Any = None,
) -> StepBlock:
    """All but `last_obs`. Raises whatever it meets unless the block is made of arrays, in tuples and dicts."""
    lanes, agents = batch.shape.lanes, batch.shape.agents or 1
    whole = Shape(steps * lanes, batch.shape.agents)

    def values(block: Any) -> Any:
        return whole.values(_as_lanes(block, steps, lanes))

    def flags(block: Any) -> Array:
        joined = _numbers_as_lanes(False if block is None else block, steps, lanes)
        return fitted(joined, bool, (whole.lanes, agents), "it")

    if info is not None:
        if type(info) is not dict or not FINAL_KEYS.isdisjoint(info):
            raise ValueError("its info is no dict of arrays")
        kept = {key: part for key, part in info.items() if batch.info_keys is None or key in batch.info_keys}
        info = whole.infos(_as_lanes(kept, steps, lanes)) if kept else None
    if extras is not None and type(extras) is not dict:
        raise ValueError("its extras are no dict of arrays")
    if reward is not None:
        reward = batch.reward_rows(_numbers_as_lanes(reward, steps, lanes), whole.lanes)
    obs = values(obs)
    return StepBlock(
        steps,
        batch.shape,
        ticks,
        obs=obs if has_obs is None else Masked(obs, flags(has_obs).ravel()),
        values={"action": values(action), "reward": reward, "info": info, "extras": values(extras or None)},
        terminated=flags(terminated),
        truncated=flags(truncated),
        final_obs=values(final_obs),
    )


def block_length(block: Any) -> int | None:
    """The steps in one of `extend`'s arguments, or None if it is the same at every step."""
    if isinstance(block, (Mapping, tuple)):
        lengths = map(block_length, block.values() if isinstance(block, Mapping) else block)
        return next((length for length in lengths if length is not None), None)
    return len(block) if isinstance(block, list) or getattr(block, "ndim", 0) > 0 else None


def by_step(block: Any, length: int) -> list[Any]:
    """What `step` takes, for each step of a block. Arrays give views."""
    if isinstance(block, Mapping):
        parts = {key: by_step(part, length) for key, part in block.items()}
        return [{key: part[t] for key, part in parts.items()} for t in range(length)]
    if isinstance(block, tuple):
        items = [by_step(part, length) for part in block]
        return [tuple.__new__(type(block), [item[t] for item in items]) for t in range(length)]
    if (found := block_length(block)) is None:
        return [block] * length
    if found != length:
        raise ValueError(f"its block has {found} steps, and the others have {length}")
    foreign = None if isinstance(block, (list, np.ndarray)) else as_array(block)
    return list(block if foreign is None else foreign)


def _as_lanes(block: Any, length: int, lanes: int) -> Any:
    """A copy with its first two axes as one, as if each step had lanes of its own.

    Raises:
        ValueError: It is not made of arrays shaped `(length, lanes, ...)`, in tuples and in dicts with text keys.
    """

    def joined(leaf: Any) -> Array:
        array = _copied(leaf)
        if array.shape[:2] != (length, lanes):
            raise ValueError("its shape is not that of the block")
        return array.reshape(length * lanes, *array.shape[2:])

    return None if block is None else _mapped(block, joined)


def _numbers_as_lanes(block: Any, length: int, lanes: int) -> Array:
    """As `_as_lanes`, for rewards or flags, which may also be lists, a number for each step, or one number."""
    array = np.array(block) if type(block) in (list, bool, int, float) else _copied(block)
    if array.dtype.kind not in "biuf":
        raise ValueError("it is not all numbers")
    if array.shape in ((), (length,)):
        array = np.broadcast_to(array.reshape(-1, 1), (length, lanes))
    joined: Array = _as_lanes(array, length, lanes)
    return joined


def _copied(leaf: Any) -> Array:
    array = None if isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray else as_array(leaf)
    if array is None or not (array.dtype.kind in "biufUS" or set(map(type, array.flat)) <= {str, type(None)}):
        raise ValueError("it is no plain array")
    return array


def _mapped(block: Any, change: Callable[[Any], Any]) -> Any:
    if type(block) is dict and block and all(type(key) is str for key in block):
        return {key: _mapped(part, change) for key, part in block.items()}
    if type(block) is tuple and block:
        return tuple(_mapped(part, change) for part in block)
    return change(block)

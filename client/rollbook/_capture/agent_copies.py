"""Quick copies of the usual values of agents. Each function gives None for what takes more than that."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rollbook._base import compiled
from rollbook._columns.plain import IMMUTABLE, NATIVE_DTYPES, NUMBER_SCALARS
from rollbook._columns.sparse import SparseValue

_NUMBERS, _FLOATS = NUMBER_SCALARS | {bool, int, float}, frozenset({float, np.float64})
_BOOLS, _DICTS = frozenset({bool, np.bool_}), frozenset({dict})
_BY_AGENT = (dict, defaultdict)  # another subclass may give other values than it holds

_copies = compiled.load("_columns._copies")
# As `quick_copy`, but an array that is mostly zeros, by itself or in dicts, becomes a `SparseValue`.
quick_obs: Callable[[Any], Any] = partial(_copies.quick_obs, IMMUTABLE, SparseValue) if _copies else lambda _: None


def _agent_step(action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Any:
    """Copies of the first three, or None unless it is a step of the usual kind.

    In such a step those are dicts by agent without None, each reward is a float, no flag is set and no info has an
    entry. Without compiled code, the actions and the observations must also be numbers or arrays.
    """
    if not (type(reward) in _BY_AGENT and _FLOATS.issuperset(map(type, reward.values()))):
        return None
    for values, kinds in ((terminated, _BOOLS), (truncated, _BOOLS), (info, _DICTS)):
        if values is None or values is False:
            continue
        if not (type(values) in _BY_AGENT and kinds.issuperset(map(type, values.values()))) or any(values.values()):
            return None
    action, obs = copy_by_agent(action), copy_by_agent(obs)
    return None if action is None or obs is None else (action, obs, dict(reward))


def copy_by_agent(values: Any) -> dict[Any, Any] | None:
    """A copy of a dict of numbers, or of arrays of numbers. None for anything else."""
    if type(values) is not dict:
        return None
    if _NUMBERS.issuperset(map(type, values.values())):
        return values.copy()
    copies = {
        agent: value.copy()
        for agent, value in values.items()
        if type(value) is np.ndarray and value.dtype in NATIVE_DTYPES
    }
    return copies if len(copies) == len(values) else None


quick_agent_step: Callable[..., Any] = (
    partial(_copies.quick_agent_step, IMMUTABLE, SparseValue) if _copies else _agent_step
)

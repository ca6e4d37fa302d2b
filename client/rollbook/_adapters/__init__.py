"""Adapters turn a library's calls into those of a recorder, through its public members.

docs/adapters.md says how. Each loads only once its library has.
"""

import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from rollbook._adapters.factory import RecorderFactory
from rollbook._capture.recorder import BaseRecorder
from rollbook._episodes.options import check_autoreset
from rollbook._inspection.layers import layers, own_recorder, stacks, sub_envs

# A library's module, the class in it that an env must have, and our module and class that wrap such an env.
_KINDS = (
    ("gymnasium.vector", "VectorEnv", "gymnasium_vector", "RecordedVectorEnv"),
    ("gymnasium", "Env", "gymnasium", "RecordedEnv"),
    ("pettingzoo", "ParallelEnv", "pettingzoo", "RecordedParallelEnv"),
    ("pettingzoo", "AECEnv", "pettingzoo", "RecordedAECEnv"),
    ("stable_baselines3.common.vec_env", "VecEnv", "sb3", "RecordedVecEnv"),
    ("torchrl.envs", "EnvBase", "torchrl", "recorded_env"),
    ("tianshou.env", "BaseVectorEnv", "tianshou", "RecordedVectorEnv"),
    ("dm_env", "Environment", "dm_env", "RecordedEnvironment"),
)
_RECORDERS = "record its loop with run.recorder(), run.vector_recorder(lanes) or run.agent_recorder()"


def wrap(run: RecorderFactory, env: Any, options: Mapping[str, Any]) -> Any:
    autoreset = check_autoreset(options.get("autoreset"))
    others = {option: value for option, value in options.items() if option != "autoreset"}
    for library, base, module, wrapper in _KINDS:
        kind = getattr(sys.modules.get(library), base, ())
        # Gymnasium 0.29 puts its plain wrappers around vector envs too.
        if isinstance(env, kind) or (_is_gymnasium_env(env) and isinstance(env.unwrapped, kind)):
            return getattr(import_module(f"{__name__}.{module}"), wrapper)(env, run, others, autoreset)
    kinds = ", ".join(f"{library.partition('.')[0]}'s {base}" for library, base, *_ in _KINDS)
    raise TypeError(f"wrap takes {kinds}, not {type(env).__name__}; for any other env, {_RECORDERS}")


def _is_gymnasium_env(env: Any) -> bool:
    return isinstance(env, getattr(sys.modules.get("gymnasium"), "Env", ()))


def recorders_in(env: Any) -> Iterator[BaseRecorder]:
    """Those of all its layers and sub-envs in this process."""
    held = (own_recorder(layer) for stack in stacks(env) for layer in stack)
    return (recorder for recorder in held if isinstance(recorder, BaseRecorder))


def recorder_of(env: Any) -> Any:
    """The recorder of an env that `Run.wrap` returned, through any wrappers that were put around it since.

    Raises:
        ValueError: It has none.
    """
    inner = sub_envs(env)  # Stable-Baselines3 puts a lone env into a vector env by itself
    for layer in (*layers(env), *layers(inner[0] if len(inner) == 1 else None)):
        if isinstance(recorder := own_recorder(layer), BaseRecorder):
            return recorder
    raise ValueError(f"this {type(env).__name__} is not recorded; pass what run.wrap returned, or a wrapper around it")

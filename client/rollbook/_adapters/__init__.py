"""Adapters turn a library's calls into those of a recorder, through its public members.

docs/adapters.md says how. One that imports a library loads only once that library has.
"""

import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.multi_agent import RecordedMultiAgentEnv, is_multi_agent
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
_MULTI_AGENT = 'multi-agent envs whose flags have "__all__", such as those of RLlib and Phantom'
_RECORDERS = "record its loop with run.recorder(), run.vector_recorder(lanes) or run.agent_recorder()"


def wrap(run: RecorderFactory, env: Any, options: Mapping[str, Any]) -> Any:
    autoreset = check_autoreset(options.get("autoreset"))
    others = {option: value for option, value in options.items() if option != "autoreset"}
    return _adapter(env)(env, run, others, autoreset)


def _adapter(env: Any) -> Any:
    for library, base, module, wrapper in _KINDS:
        kind = getattr(sys.modules.get(library), base, ())
        # Gymnasium 0.29 puts its plain wrappers around vector envs too.
        if isinstance(env, kind) or (_is_gymnasium_env(env) and isinstance(env.unwrapped, kind)):
            if library == "gymnasium" and is_multi_agent(env, is_gymnasium=True):
                return RecordedMultiAgentEnv
            return getattr(import_module(f"{__name__}.{module}"), wrapper)
    if is_multi_agent(env, is_gymnasium=False):
        return RecordedMultiAgentEnv
    kinds = ", ".join(f"{library}.{base}" for library, base, *_ in _KINDS)
    raise TypeError(f"wrap does not take a {type(env).__name__}; {_RECORDERS}. It takes {kinds}, and {_MULTI_AGENT}")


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

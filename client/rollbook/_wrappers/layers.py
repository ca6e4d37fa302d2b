"""Looks through an env's wrappers, without stepping or changing them."""

import sys
from collections.abc import Iterator, Sequence, Set
from typing import Any

from rollbook._recording.infos import MONITOR_KEY
from rollbook._recording.options import EnvFacts
from rollbook._recording.problems import Problems

RECORDER_ATTRIBUTE = "_rollbook_recorder"
_INNER_ATTRIBUTES = ("_rollbook_env", "env", "venv", "aec_env")
_MONITORS = {"RecordEpisodeStatistics", "RecordEpisodeStatisticsV0", "Monitor", "VecMonitor"}
_MONITOR_ATTRIBUTE = "episode_returns"  # both Gymnasium's and Stable-Baselines3's have it
_NORMALISERS = {"NormalizeReward", "NormalizeRewardV1", "ClipReward", "ClipRewardEnv", "VecNormalize"}


def own(layer: Any, name: str, default: Any = None) -> Any:
    """An attribute that this very layer holds: none that it passes on from beneath, and no property.

    Not through `vars`: once an object's `__dict__` is read, CPython 3.11 and later are slower at each of its
    attributes, and so at each step of that env.
    """
    if isinstance(getattr(type(layer), name, None), property):
        return default
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return default


def layers(env: Any) -> Iterator[Any]:
    """`env`, and each env beneath it."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        held = [own(env, name) for name in _INNER_ATTRIBUTES]
        env = next((inner for inner in held if hasattr(type(inner), "step")), None)


def is_named(layer: Any, names: Set[str]) -> bool:
    """Whether it is of a class with one of these names. Its library need not be imported to tell."""
    return any(kind.__name__ in names for kind in type(layer).__mro__)


def own_recorder(layer: Any) -> Any:
    """The recorder that this very layer has, or None. Wrappers that pass attributes on would answer for another."""
    return own(layer, RECORDER_ATTRIBUTE)


def sub_envs(env: Any) -> Sequence[Any]:
    """Those of a vector env that steps them in this process."""
    held = own(list(layers(env))[-1], "envs") if env is not None else None
    return held if isinstance(held, (list, tuple)) else ()


def describe(
    env: Any, observation_space: Any, action_space: Any, problems: Problems, remote_monitor: bool | None = None
) -> EnvFacts:
    """What the `streams` table says of `env`. Warns if its scores would be those of a reward normaliser.

    `remote_monitor` is whether its sub-envs in other processes have monitors, if that is known.
    """
    stack = list(layers(env))
    inner = [layer for first in sub_envs(env)[:1] for layer in layers(first)]
    monitored = bool(remote_monitor)
    unmonitored = None
    for layer in reversed(stack + inner):
        monitored |= is_named(layer, _MONITORS) and own(layer, "_stats_key", MONITOR_KEY) == MONITOR_KEY
        if is_named(layer, _NORMALISERS) and own(layer, "norm_reward", True) and not monitored:
            unmonitored = unmonitored or type(layer).__name__
    if unmonitored and not (remote_monitor is None and _may_have_remote_monitor(stack[-1])):
        problems.notice(
            f"{unmonitored} changes the rewards, so scores will not be the env's own; "
            "put a monitor such as RecordEpisodeStatistics beneath it, or wrap the env first"
        )
    return EnvFacts(
        env_id=next(filter(None, map(_env_id, reversed(stack + inner))), None),
        wrappers=tuple(type(layer).__name__ for layer in reversed(stack[:-1] + inner[:-1])),
        observation_space=None if observation_space is None else str(observation_space),
        action_space=None if action_space is None else str(action_space),
        monitored=monitored,
    )


def _may_have_remote_monitor(base: Any) -> bool:
    """Asks the subprocesses of an `AsyncVectorEnv`, but only what cannot fail: an error there would end them."""
    if own(base, "processes") is None:
        return False
    can_answer = hasattr(getattr(sys.modules.get("gymnasium"), "Env", None), "has_wrapper_attr")
    is_idle = getattr(own(base, "_state"), "name", None) == "DEFAULT" and not base.closed
    if not (is_named(base, {"AsyncVectorEnv"}) and can_answer and is_idle):
        return True
    return any(base.call("has_wrapper_attr", _MONITOR_ATTRIBUTE))


def _env_id(layer: Any) -> str | None:
    found = getattr(own(layer, "spec"), "id", None)
    return found if isinstance(found, str) else None

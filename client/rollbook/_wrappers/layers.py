"""Looks through an env's wrappers, without calling anything on them."""

from collections.abc import Iterator
from typing import Any

from rollbook._recording.options import EnvFacts
from rollbook._recording.problems import Problems

RECORDER_ATTRIBUTE = "_rollbook_recorder"
_INNER_ATTRIBUTES = ("env", "venv", "aec_env")
_MONITORS = {"RecordEpisodeStatistics", "RecordEpisodeStatisticsV0", "Monitor", "VecMonitor"}
_NORMALISERS = {"NormalizeReward", "NormalizeRewardV1", "ClipReward", "ClipRewardEnv", "VecNormalize"}


def layers(env: Any) -> Iterator[Any]:
    """`env`, and each env beneath it."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        held = getattr(env, "__dict__", {})
        env = next((held[name] for name in _INNER_ATTRIBUTES if hasattr(held.get(name), "step")), None)


def own_recorder(layer: Any) -> Any:
    """The recorder that this very layer has, or None. Wrappers that pass attributes on would answer for another."""
    return getattr(layer, "__dict__", {}).get(RECORDER_ATTRIBUTE)


def describe(env: Any, observation_space: Any, action_space: Any, problems: Problems) -> EnvFacts:
    """What the `streams` table says of `env`. Warns if its scores would be those of a reward normaliser."""
    stack = list(layers(env))
    sub_envs = getattr(stack[-1], "__dict__", {}).get("envs")  # of a vector env in this process
    inner = list(layers(sub_envs[0])) if isinstance(sub_envs, (list, tuple)) and sub_envs else []
    names = [{kind.__name__ for kind in type(layer).__mro__} for layer in stack + inner]
    monitored = any(name & _MONITORS for name in names)
    normalisers = [
        type(layer).__name__
        for layer, name in zip(stack + inner, names, strict=True)
        if name & _NORMALISERS and vars(layer).get("norm_reward", True)
    ]
    # Sub-envs in other processes cannot be seen, and may well have monitors.
    hidden = hasattr(stack[-1], "processes")
    if normalisers and not monitored and not hidden:
        problems.notice(
            f"{normalisers[0]} changes the rewards, so scores will not be the env's own; "
            "put a monitor such as RecordEpisodeStatistics beneath it, or wrap the env first"
        )
    return EnvFacts(
        env_id=next(filter(None, map(_env_id, reversed(stack + inner))), None),
        wrappers=tuple(type(layer).__name__ for layer in reversed(stack[:-1] + inner[:-1])),
        observation_space=None if observation_space is None else str(observation_space),
        action_space=None if action_space is None else str(action_space),
        monitored=monitored,
    )


def _env_id(layer: Any) -> str | None:
    found = getattr(getattr(layer, "__dict__", {}).get("spec"), "id", None)
    return found if isinstance(found, str) else None

"""What the `streams` table says of a wrapped env, and whether its scores are its own."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollbook._base.problems import Problems
from rollbook._episodes.games import CLIPPING_WARNING
from rollbook._episodes.options import EnvFacts, Options
from rollbook._inspection import tianshou, torchrl
from rollbook._inspection.layers import (
    classes_by_name,
    innermost,
    is_named,
    is_tianshou,
    is_torchrl,
    layers,
    own,
    stacks,
    stand_in,
)
from rollbook._inspection.rewards import RewardPath, is_envpool, is_monitor, reward_path
from rollbook._inspection.workers import worker_caller

_NAMED_IN_METADATA = {"ParallelEnv", "AECEnv", "ProcConcatVec"}  # PettingZoo's, and SuperSuit's copy of theirs


def describe(env: Any, options: Options, problems: Problems) -> EnvFacts:
    """Warns if the stream will have a transformed reward and no score. `env` may be None."""
    if env is None:
        return EnvFacts()
    if is_torchrl(env):
        found = torchrl.inspect(env)
        foreign = [layer for layer in layers(env) if not is_torchrl(layer)]
        env_id = found.env_id or (_env_id(foreign) if foreign else None)
        facts = EnvFacts(env_id=env_id, wrappers=found.wrappers, is_wrapped=True)
        return _with_rewards(facts, [found.path], options, problems)
    local, lane_env = stacks(env), env
    if is_tianshou(innermost(env)):  # it has no spaces of its own
        above = list(layers(env))
        local = [above + stack for stack in tianshou.worker_stacks(env)]
        lane_env = local[0][len(above)]
    observation_space, action_space = _space(lane_env, "observation_space"), _space(lane_env, "action_space")
    remote, remote_ids = _remote_stacks(local[0][-1])
    whole = [local[0] + stack for stack in remote] or local
    vector_base = innermost(env)
    facts = EnvFacts(
        env_id=" + ".join(sorted({*remote_ids, *filter(None, map(_env_id, local))})) or None,
        wrappers=tuple(type(layer).__name__ for layer in reversed(local[0][:-1]) if layer is not vector_base),
        observation_space=None if observation_space is None else str(observation_space),
        action_space=None if action_space is None else str(action_space),
        is_wrapped=True,
    )
    by_classes = {tuple(map(type, stack)): stack for stack in whole}  # the lanes are mostly alike
    return _with_rewards(facts, list(map(reward_path, by_classes.values())), options, problems)


def _with_rewards(facts: EnvFacts, paths: Sequence[RewardPath], options: Options, problems: Problems) -> EnvFacts:
    has_raw_info = options.raw_reward is not None or paths[0].has_raw_info
    is_clipped, may_be_clipped = paths[0].is_clipped, paths[0].may_be_clipped
    is_changed = any(path.changed_by for path in paths)
    unmonitored = next((path.changed_by for path in paths if path.changed_by and not path.is_raw_monitored), None)
    if (is_clipped or may_be_clipped) and not has_raw_info:
        problems.notice(CLIPPING_WARNING)
    if unmonitored and not has_raw_info:
        problems.notice(
            f"{unmonitored} changes the rewards, so this stream has a transformed reward and no score. Put a monitor "
            "such as RecordEpisodeStatistics beneath it and none above it, wrap the env first, or pass raw_reward="
        )
    doubt = next((path.doubt for path in paths if path.doubt), None)
    if doubt and not has_raw_info:
        problems.notice(doubt)
    return replace(
        facts,
        monitored=all(path.monitored for path in paths),
        changed=is_changed or bool(doubt) or is_clipped or may_be_clipped,
        transformed=bool(unmonitored or doubt or is_clipped or may_be_clipped) and not has_raw_info,
        may_be_clipped=may_be_clipped and not is_changed,
        has_lives=any(path.has_lives for path in paths),
        splits_games=all(path.splits_games for path in paths),
    )


def _space(env: Any, name: str) -> Any:
    """The space of one lane. For PettingZoo, a dict by agent, if the env keeps one and no wrapper changes it."""
    if not is_named(env, {"ParallelEnv", "AECEnv"}):
        is_vector = is_named(getattr(env, "unwrapped", env), {"VectorEnv"}) and not is_named(env, {"VecEnv"})
        return getattr(env, f"single_{name}" if is_vector else name, None)
    for layer in layers(env):
        if isinstance(spaces := own(layer, f"{name}s"), Mapping):
            return dict(spaces)
        owner = getattr(getattr(type(layer), name, None), "__module__", "")
        if not owner.startswith(("pettingzoo.utils.wrappers.base", "pettingzoo.utils.conversions")):
            break
    return None


def _env_id(stack: Sequence[Any]) -> str | None:
    """An id for the env's task. Runs of different env ids never share a line in a chart."""
    base = stack[-1]
    if is_envpool(base):  # it keeps no id
        tasks = [str(base.config[key]) for key in ("task", "task_name", "env_name", "level") if key in base.config]
        return "/".join(["envpool", type(base).__name__.removesuffix("GymnasiumEnvPool"), *tasks])
    ids = [getattr(own(layer, "spec"), "id", None) for layer in reversed(stack)]
    described = (getattr(layer, "metadata", None) for layer in stack if is_named(layer, _NAMED_IN_METADATA))
    ids[:0] = [metadata.get("name") for metadata in described if isinstance(metadata, Mapping)]
    return next((found for found in ids if isinstance(found, str)), None)


def _remote_stacks(base: Any) -> tuple[list[list[Any]], list[str]]:
    """Stand-ins for the layers of each sub-env that `base` steps in another process, and their env ids.

    An error in a worker would end it, so workers are asked only what cannot fail. That gives the names of their
    wrappers, as `<Outer<Inner<Env<id>>>>`, and this process has the classes of those names.
    """
    if (ask := worker_caller(base)) is None:
        return [], []
    printed = list(dict.fromkeys(ask("__str__")))
    ids = [found[1] for text in printed if (found := re.search(r"<\w+<([^<>\s]+)>>+$", text))]
    gymnasium = sys.modules["gymnasium"]
    classes = classes_by_name(gymnasium.Wrapper)
    can_answer = hasattr(gymnasium.Env, "has_wrapper_attr")

    def layer_named(name: str) -> Any:
        names = [ancestor.__name__ for kind in classes.get(name, ()) for ancestor in kind.__mro__]
        if not names and can_answer and any(ask("has_wrapper_attr", "reward")):  # a class that only the worker has
            names = ["RewardWrapper"]
        layer = stand_in(name, names)
        if is_monitor(layer) and can_answer and all(ask("has_wrapper_attr", "_stats_key")):
            layer._stats_key = ask("get_wrapper_attr", "_stats_key")[0]
        return layer

    def wrappers(text: str) -> list[str]:
        names = re.findall(r"<(\w+)(?=<\w+[< ])", text)
        if re.search(r"<\w+( instance|<[^<>\s]+>)>+$", text):
            return names
        # The env prints itself in its own way, straight after the name of the wrapper around it.
        names = re.findall(r"<(\w+)", re.split(r"[^<\w]", text)[0])
        return names[:-1] + sorted((name for name in classes if names and names[-1].startswith(name)), key=len)[-1:]

    return [[*map(layer_named, wrappers(text)), None] for text in printed], ids

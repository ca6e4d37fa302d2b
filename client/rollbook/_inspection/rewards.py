"""What an env's wrappers do to its rewards: which change them, and which monitors see them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook._columns.column import Array
from rollbook._episodes.infos import MONITOR_KEY
from rollbook._inspection.layers import is_named, own

_MONITORS = {"RecordEpisodeStatistics", "RecordEpisodeStatisticsV0", "Monitor", "VecMonitor"}
_HIDDEN = {  # envs whose workers cannot be asked for their wrappers
    "ProcConcatVec": (
        "SuperSuit's workers may change the rewards, and cannot be asked, so this stream has a transformed reward "
        "and no score. Wrap the PettingZoo env before it is vectorised, or pass raw_reward="
    ),
    "UnknownWorker": (
        "this env's workers may change the rewards, and cannot be asked, so this stream has a transformed reward "
        "and no score. Wrap each env inside its worker, or pass raw_reward="
    ),
}


@dataclass(frozen=True)
class RewardPath:
    """The way of one lane's rewards, from its env up to the recorder."""

    monitored: bool = False
    changed_by: str | None = None  # the class of the innermost wrapper that changes them
    is_raw_monitored: bool = False  # the monitor whose figure arrives lies beneath that wrapper
    may_be_clipped: bool = False  # by ale-py's vector env, which keeps no note of whether it does
    is_clipped: bool = False  # by that env, for certain
    doubt: str | None = None  # a warning that says why the rewards may not be the raw ones, and what to do
    has_raw_info: bool = False
    has_lives: bool = False
    splits_games: bool = False


def reward_path(stack: Sequence[Any]) -> RewardPath:
    """`stack` has the layers, outermost first."""
    base = stack[-1]
    monitored = is_raw_monitored = splits_games = False
    changed_by = None
    for layer in reversed(stack[:-1]):
        if is_monitor(layer):  # it replaces the figure of any monitor beneath
            monitored, is_raw_monitored = True, changed_by is None
        elif changes_rewards(layer):
            changed_by = changed_by or type(layer).__name__
        elif is_named(layer, {"EpisodicLifeEnv"}):
            splits_games = not monitored
    is_atari, made_with = is_named(base, {"AtariVectorEnv"}), getattr(own(base, "spec"), "kwargs", None)
    return RewardPath(
        monitored,
        changed_by,
        is_raw_monitored,
        may_be_clipped=is_atari and made_with is None,
        is_clipped=is_atari and made_with is not None and bool(made_with.get("reward_clipping", True)),
        doubt=next((warning for name, warning in _HIDDEN.items() if is_named(base, {name})), None),
        has_raw_info=is_envpool(base) and "reward_clip" in base.config,
        has_lives=any(re.search("Life|Lives|Episodic", type(layer).__name__) for layer in stack[:-1]),
        splits_games=splits_games,
    )


def is_envpool(env: Any) -> bool:
    return is_named(env, {"EnvPoolMixin"})


def is_monitor(layer: Any) -> bool:
    return is_named(layer, _MONITORS) and own(layer, "_stats_key", MONITOR_KEY) == MONITOR_KEY


def changes_rewards(layer: Any) -> bool:
    """Every such wrapper of Gymnasium, PettingZoo and SuperSuit has the word in its name or in that of a base."""
    if is_named(layer, {"VecNormalize"}):
        return bool(own(layer, "norm_reward", True))
    return any("reward" in kind.__name__.lower() for kind in type(layer).__mro__)


class Monitors:
    """Reads an env's monitors in this process, since a reset makes one forget a game that it has not reported."""

    def __init__(self, stacks: Sequence[Sequence[Any]], lanes: int) -> None:
        found = (next(filter(is_monitor, stack), None) for stack in stacks)
        self._monitors = list({id(monitor): monitor for monitor in found}.values())
        self._lanes = lanes
        if any(monitor is None for monitor in self._monitors):
            self._monitors = []

    def read(self) -> Array | None:
        """Each lane's return and length so far, or None if they cannot be had."""
        if not self._monitors:
            return None
        try:
            return np.concatenate(list(map(_running_sums, self._monitors))).reshape(self._lanes, 2)
        except (TypeError, ValueError):  # it has not been reset yet, or is another library's class of the same name
            return None

    def forgotten_since(self, before: Array | None) -> Array | None:
        """`before` is what `read` gave. Returns its figures for the lanes whose monitor has started again, else 0."""
        if before is None or (after := self.read()) is None:
            return None
        return np.where(after[:, 1:] < before[:, 1:], before, 0.0)


def _running_sums(monitor: Any) -> Array:
    if isinstance(rewards := own(monitor, "rewards"), list):  # Stable-Baselines3's
        return np.array([[sum(rewards), len(rewards)]], np.float64)
    sums = np.array([own(monitor, "episode_returns"), own(monitor, "episode_lengths")], np.float64)
    return sums.reshape(2, -1).T

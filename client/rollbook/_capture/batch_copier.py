"""Copies a vector recorder's values, which hold all lanes at once, and makes them batched."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from rollbook._base.problems import Complaints
from rollbook._capture.autoreset import FINAL_INFO_KEY, FINAL_KEYS, FINAL_OBS_KEYS
from rollbook._capture.value_copier import ValueCopier
from rollbook._columns.batched import Each, Shape, each_row
from rollbook._columns.column import Array
from rollbook._columns.plain import quick_copy
from rollbook._episodes.events import LOST_REWARD
from rollbook._episodes.flags import fitted, reward_vectors
from rollbook._episodes.infos import MONITOR_KEY


class BatchCopier:
    def __init__(self, copy: ValueCopier, shape: Shape, team_of_agent: Array | None, teams: int) -> None:
        """`team_of_agent` is given if rewards come by team."""
        self.shape = shape
        self.info_keys = copy.info_keys
        self._copy = copy
        self._team_of_agent = team_of_agent
        self._reward_width = (shape.agents or 1) if team_of_agent is None else teams
        self._no_flags = np.zeros((shape.lanes, shape.agents or 1), bool)

    def action(self, action: Any) -> Any:
        return self._shaped(self._copy.action(action), self._copy.of_action)

    def obs(self, obs: Any) -> Any:
        return self._shaped(self._copy.obs(obs), self._copy.of_obs)

    def extras(self, copied: dict[Any, Any]) -> Any:
        return {name: self._shaped(value, self._copy.of_extras, f"for {name!r}, ") for name, value in copied.items()}

    def infos(self, info: Any) -> Any:
        return self._batched_infos(self._plain_infos(info))

    def step_infos(self, info: Any, flags: Array) -> tuple[Any, Any, Any]:
        """Takes apart the infos of a step in which the lanes whose agents all have `flags` may have been reset.

        Returns the infos of the step and of those resets, and the final observations that were among them, unbatched.
        """
        info, reset_info, final_obs = self._plain_infos(info), None, None
        if info and not FINAL_KEYS.isdisjoint(info if type(info) is dict else chain.from_iterable(filter(None, info))):
            final_obs = _pop_final_obs(info)
            if any(FINAL_INFO_KEY in each for each in ([info] if type(info) is dict else info) if each):
                info, reset_info = self._split_final_info(info, np.asarray(flags.all(axis=1)))
        return self._batched_infos(info), self._batched_infos(reset_info), final_obs

    def reward_rows(self, reward: Any, lanes: int) -> Array:
        """A number or a vector for each agent of so many lanes. Raises `ValueError` if they do not fit that."""
        leading = (lanes, self._reward_width)
        axes = len(self.shape.leading) if self._team_of_agent is None else 2
        if (rewards := reward_vectors(reward, leading[:axes])) is None:
            rewards = fitted(reward, np.float64, leading, "it")
        else:
            rewards = rewards.reshape(*leading, -1)
        by_agent = rewards if self._team_of_agent is None else rewards[:, self._team_of_agent]
        return by_agent.reshape(-1, *rewards.shape[2:])

    def _shaped(self, copied: Any, complaints: Complaints, which: str = "") -> Any:
        try:
            return self.shape.values(copied)
        except ValueError as error:
            complaints.lost(f"{which}{error}")
            return None

    def _plain_infos(self, info: Any) -> Any:
        if info is None or (type(info) is dict and not info):
            return None
        if (
            type(info) is list
            and self.info_keys is None
            and {*map(type, info)} == {dict}
            and (quick := quick_copy(info))
        ):
            return quick
        if isinstance(info, (list, tuple)) or (isinstance(info, np.ndarray) and info.ndim):
            return [None if lane is None else self._copy.info(lane) for lane in info]
        return self._copy.info(info)

    def _batched_infos(self, copied: Any) -> Any:
        try:
            return self.shape.infos(copied) if copied else None
        except ValueError as error:
            self._copy.of_info.lost(str(error))
            return None

    def _split_final_info(self, info: dict[Any, Any] | list[Any], ended: Array) -> tuple[Any, Any]:
        """The infos of the step, and those of the resets that followed it in the lanes that have ended."""
        if isinstance(info, dict):
            info = each_row(Shape(self.shape.lanes).infos(info), self.shape.lanes, info=True)
        elif len(info) != self.shape.lanes:
            return info, None
        steps = [lane or {} for lane in info]
        finals = [lane.pop(FINAL_INFO_KEY, None) for lane in steps]
        resets: list[Any] = [None] * self.shape.lanes
        for lane in np.flatnonzero(ended).tolist():
            resets[lane], steps[lane] = steps[lane], finals[lane] if type(finals[lane]) is dict else {}
            if type(resets[lane].get(MONITOR_KEY)) is dict:  # from a monitor above the env's own resetting
                steps[lane][MONITOR_KEY] = resets[lane].pop(MONITOR_KEY)
        return steps, resets

    def flags(self, flags: Any, name: str) -> Array:
        if flags is False or flags is None:
            return self._no_flags
        if type(flags) is np.ndarray and flags.shape == self.shape.leading and flags.dtype == bool:
            return flags.reshape(self._no_flags.shape).copy()
        try:
            return fitted(flags, bool, (self.shape.lanes, self.shape.agents or 1), name)
        except ValueError as error:
            self._copy.of_flag.lost(str(error))
            return self._no_flags

    def active(self, active: Any) -> Array | None:
        try:
            return self.lane_mask(active, "active")
        except ValueError as error:
            self._copy.problems.lose("lane masks", f"{error}; every lane was taken as active")
            return None

    def lane_mask(self, mask: Any, name: str) -> Array:
        return fitted(mask, bool, (self.shape.lanes, 1), name)[:, 0]

    def rewards(self, reward: Any) -> Any:
        if reward is None:
            return None
        has_gaps = type(reward) in (list, tuple) or getattr(reward, "dtype", None) == np.dtype(object)
        try:
            rows = self.reward_rows(reward, self.shape.lanes)
            missing = self.reward_rows(np.equal(np.array(reward, object), None), self.shape.lanes) if has_gaps else None  # type: ignore[call-overload]
        except ValueError as error:
            self._copy.of_reward.lost(str(error))
            return np.full(self.shape.rows, LOST_REWARD)
        return rows if missing is None or not missing.any() else Each(np.where(missing, None, rows).tolist())  # type: ignore[call-overload]

    def seeds(self, seed: Any) -> list[int | None] | None:
        if isinstance(seed, (int, np.integer)):
            seed = range(int(seed), int(seed) + self.shape.lanes)
        if (isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0) and len(seed) == self.shape.lanes:
            return list(map(self._copy.seed, seed))
        self._copy.seed(seed)
        return None


def _pop_final_obs(info: dict[Any, Any] | list[dict[Any, Any] | None]) -> Any:
    """Take final observations out of copied infos, where they do not belong."""
    found = None
    for key in FINAL_OBS_KEYS:
        if isinstance(info, dict):
            info.pop(f"_{key}", None)
            found = info.pop(key, found)
        elif any(lane and key in lane for lane in info):
            found = [lane.pop(key, None) if lane else None for lane in info]
    return found

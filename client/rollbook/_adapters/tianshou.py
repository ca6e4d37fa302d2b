"""Records a Tianshou vector env, whose calls may cover only some of its lanes.

>>> collector = Collector(algorithm, run.wrap(SubprocVectorEnv([make_env] * 8)), buffer)
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollbook._adapters.calls import ODD_STEP, argument, is_step
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import Passthrough
from rollbook._inspection.layers import is_named, own_recorder, stacks
from rollbook._inspection.rewards import Monitors
from rollbook._inspection.tianshou import worker_stacks

_LANE = "env_id"  # the key that Tianshou adds to each step's info


class RecordedVectorEnv(Passthrough):
    """Stands in for its env. A `VectorEnvWrapper` would hide members that callers need, such as `waiting_id`."""

    _rollbook_inner = "_rollbook_env"

    def __init__(self, env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> None:
        if autoreset not in (None, "disabled"):
            raise ValueError("the loop resets each lane of a Tianshou vector env itself; leave out autoreset=")
        beneath = [layer for stack in worker_stacks(env) for layer in stack]
        if any(is_named(layer, {"AECEnv"}) for layer in beneath):
            raise TypeError(
                "this vector env's lanes have several agents, whose turns would be recorded as one agent's steps; "
                "wrap each PettingZoo env instead, as in PettingZooEnv(run.wrap(env))"
            )
        if any(own_recorder(layer) is True for layer in beneath):  # a stand-in cannot tell which run it records to
            raise ValueError("this env's workers already record it, and each step would count twice; wrap it once")
        self._rollbook_env = env
        self._rollbook_actions: list[Any] = [None] * len(env)  # an asynchronous step returns after its action's call
        self._rollbook_monitors = Monitors(stacks(env), len(env))
        self.rollbook_recorder = run.vector_recorder(len(env), autoreset="disabled", env=env, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._rollbook_env.__class__

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (), self.__dict__  # pickle's own way refuses an object whose `__class__` is not its type

    def __len__(self) -> int:
        return len(self._rollbook_env)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        recorder, monitors = self.rollbook_recorder, self._rollbook_monitors
        ids, before = argument(arguments, keywords, 0, "env_id"), monitors.read()
        result = self._rollbook_env.reset(*arguments, **keywords)
        obs, info = result
        lanes = _lanes_of(info) if isinstance(info, Mapping) else self._rollbook_lanes(ids)
        obs, info = self._rollbook_spread(lanes, obs, _without_lanes(info))
        seeds = [keywords["seed"]] * recorder.lanes if "seed" in keywords else None  # each lane is given the same
        mask = None if ids is None and len(lanes) == recorder.lanes else self._rollbook_mask(lanes)
        recorder.reset(obs, info, seed=seeds, mask=mask, forgotten=monitors.forgotten_since(before))
        return result

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        env, recorder = self._rollbook_env, self.rollbook_recorder
        actions = recorder.snapshot(argument(arguments, keywords, 0, "action"))
        result = env.step(*arguments, **keywords)
        lanes = self._rollbook_lanes(argument(arguments, keywords, 1, "id"))
        if not is_step(result):
            recorder.skip(len(lanes), ODD_STEP)
            return result
        *outcome, info = result
        if env.is_async:
            for lane, action in zip(
                lanes, actions if isinstance(actions, (np.ndarray, list, tuple)) else (), strict=False
            ):
                self._rollbook_actions[lane] = action
            lanes = _lanes_of(info)
            actions = [self._rollbook_actions[lane] for lane in lanes]
        active = None if len(lanes) == recorder.lanes else self._rollbook_mask(lanes)
        recorder.step(*self._rollbook_spread(lanes, actions, *outcome, _without_lanes(info)), active=active)
        return result

    def seed(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._rollbook_env.seed(*arguments, **keywords)
        self.rollbook_recorder.reset(None, mask=True)  # Tianshou seeds a Gymnasium env by resetting it
        return result

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self.rollbook_recorder.close(forgotten=self._rollbook_monitors.read())
        return self._rollbook_env.close(*arguments, **keywords)

    def _rollbook_lanes(self, ids: Any) -> list[int]:
        return list(range(len(self))) if ids is None else np.ravel(ids).tolist()

    def _rollbook_mask(self, lanes: list[int]) -> Any:
        mask = np.zeros(len(self), bool)
        mask[lanes] = True
        return mask

    def _rollbook_spread(self, lanes: list[int], *values: Any) -> list[Any]:
        """Values that have a row for each of `lanes`, with a row for every lane, in order."""
        count = len(self)
        is_whole = lanes == list(range(count))

        def spread(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: spread(part) for key, part in value.items()}
            if isinstance(value, np.ndarray) and value.dtype != object and value.shape[:1] == (len(lanes),):
                if is_whole:
                    return value
                whole = np.zeros((count, *value.shape[1:]), value.dtype)
                whole[lanes] = value
                return whole
            if not (isinstance(value, (list, tuple)) or getattr(value, "ndim", 0)):
                return value
            rows = [None] * count
            for lane, row in zip(lanes, value, strict=False):
                rows[lane] = row
            return rows

        return list(map(spread, values))


def _lanes_of(info: Any) -> list[int]:
    """EnvPool gives a dict of arrays, and Tianshou's own envs an array of dicts."""
    return list(map(int, info[_LANE] if isinstance(info, Mapping) else (each[_LANE] for each in info)))


def _without_lanes(info: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> Any:
    if info is None or isinstance(info, Mapping):
        return info
    infos = [{key: value for key, value in each.items() if key != _LANE} for each in info]
    return infos if any(infos) else None


def _blank() -> RecordedVectorEnv:
    return object.__new__(RecordedVectorEnv)

"""Records a Tianshou vector env, whose calls may cover only some of its lanes.

>>> collector = Collector(algorithm, run.wrap(SubprocVectorEnv([make_env] * 8)), buffer)
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollbook._adapters.calls import ODD_STEP, argument, is_step
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import StandIn
from rollbook._adapters.some_lanes import SentExtras, mask_of, spread
from rollbook._inspection.layers import is_named, own_recorder, stacks
from rollbook._inspection.rewards import Monitors
from rollbook._inspection.tianshou import worker_stacks

_LANE = "env_id"  # the key that Tianshou adds to each step's info


class RecordedVectorEnv(StandIn):
    """Stands in for its env. A `VectorEnvWrapper` would hide members that callers need, such as `waiting_id`."""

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
        recorder = run.vector_recorder(len(env), autoreset="disabled", env=env, **options)
        self._rollbook_extras = SentExtras(recorder)
        self.rollbook_recorder = recorder

    def __len__(self) -> int:
        return len(self._rollbook_env)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        recorder, monitors = self.rollbook_recorder, self._rollbook_monitors
        ids, before = argument(arguments, keywords, 0, "env_id"), monitors.read()
        result = self._rollbook_env.reset(*arguments, **keywords)
        obs, info = result
        lanes = _lanes_of(info) if isinstance(info, Mapping) else self._rollbook_lanes(ids)
        obs, info = spread(recorder, (obs, _without_lanes(info)), lanes)
        seeds = [keywords["seed"]] * recorder.lanes if "seed" in keywords else None  # each lane is given the same
        mask = None if ids is None and len(lanes) == recorder.lanes else mask_of(recorder, lanes)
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
        if actions is not None:  # without any, an asynchronous env only waits for results
            self._rollbook_extras.send(lanes)
        if isinstance(actions, tuple):  # Tianshou takes any sequence as one action for each lane
            actions = list(actions)
        if env.is_async:
            sent = actions if isinstance(actions, (np.ndarray, list)) else ()
            for lane, action in zip(lanes, sent, strict=False):
                self._rollbook_actions[lane] = action
            lanes = _lanes_of(info)
            actions = [self._rollbook_actions[lane] for lane in lanes]
        active = None if len(lanes) == recorder.lanes else mask_of(recorder, lanes)
        with self._rollbook_extras.received(lanes):
            recorder.step(*spread(recorder, (actions, *outcome, _without_lanes(info)), lanes), active=active)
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


def _lanes_of(info: Any) -> list[int]:
    """EnvPool gives a dict of arrays, and Tianshou's own envs an array of dicts."""
    return list(map(int, info[_LANE] if isinstance(info, Mapping) else (each[_LANE] for each in info)))


def _without_lanes(info: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> Any:
    if info is None or isinstance(info, Mapping):
        return info
    infos = [{key: value for key, value in each.items() if key != _LANE} for each in info]
    return infos if any(infos) else None

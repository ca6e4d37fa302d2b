"""Records EnvPool and ale-py's vector env, whose results may cover only some lanes and answer earlier calls.

>>> envs = run.wrap(envpool.make_gymnasium("Pong-v5", num_envs=16, batch_size=4))
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector

from rollbook._adapters.calls import action_of, argument
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import Passthrough
from rollbook._adapters.pool_lanes import LIFE_LOSS, PoolLanes
from rollbook._inspection.layers import is_named, own, stacks
from rollbook._inspection.rewards import Monitors, is_envpool

_VectorWrapper: Any = getattr(vector, "VectorWrapper", None) or vector.VectorEnvWrapper  # type: ignore[attr-defined]
_OPTIONAL_METHODS = ("send", "recv", "async_reset", "xla")  # a wrapper has those that its env has


def is_pool(base: Any) -> bool:
    return is_envpool(base) or is_named(base, {"AtariVectorEnv"})


def recorded_pool(env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> Any:
    base = env.unwrapped
    if is_envpool(base) and base.config["max_num_players"] > 1:
        raise ValueError(
            "this EnvPool has several players in each lane, which wrap cannot record; record its loop with "
            "run.vector_recorder(lanes, agents=...)"
        )
    made_with = getattr(own(base, "spec"), "kwargs", {})
    if made_with.get("life_loss_info") and not made_with.get("episodic_life"):
        raise ValueError(f"wrap cannot record this env, because {LIFE_LOSS}")
    if not isinstance(env, vector.VectorEnv):
        return RecordedWrappedPool(env, run, options, autoreset)
    return (RecordedEnvPool if isinstance(env, gymnasium.Env) else RecordedVectorPool)(env, run, options, autoreset)


class _RecordedPool(Passthrough):
    env: Any

    def __init__(self, env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> None:
        for kind in (_VectorWrapper, gymnasium.Wrapper):
            if isinstance(self, kind):
                kind.__init__(self, env)
        base = env.unwrapped
        recorder = run.vector_recorder(base.num_envs, autoreset=autoreset or "next_step", env=env, **options)
        self._rollbook_monitors = Monitors(stacks(env), base.num_envs)
        self._rollbook_lanes = PoolLanes(recorder, base)
        self.rollbook_recorder = recorder

    def __del__(self) -> None:
        """Some versions of Gymnasium close the env here, though the loop may still hold it."""

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return partial(getattr(self, f"_rollbook_{name}"), found) if name in _OPTIONAL_METHODS else found

    @property
    def spec(self) -> Any:
        return self.env.spec

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        lanes, monitors = self._rollbook_lanes, self._rollbook_monitors
        first = argument(arguments, keywords, 0, "seed" if lanes.is_ale else "env_id")  # EnvPool ignores seeds
        options, ids = argument(arguments, keywords, 1, "options"), None
        if isinstance(options, Mapping) and options.get("reset_mask") is not None:  # a monitor pops it
            ids = np.flatnonzero(lanes.listed(options["reset_mask"])).tolist()
        elif not lanes.is_ale and np.ndim(first) and lanes.listed(first) != lanes.all:
            ids = lanes.listed(first)
        before = monitors.read()
        result = self.env.reset(*arguments, **keywords)
        forgotten = monitors.forgotten_since(before)
        lanes.reset(ids, first if lanes.is_ale else None, forgotten)
        lanes.receive_reset(result, None if ids is None else forgotten)
        return result

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        given = self.rollbook_recorder.snapshot(action_of(arguments, keywords))
        result = self.env.step(*arguments, **keywords)
        self._rollbook_lanes.step(given, argument(arguments, keywords, 1, "env_id"), result)
        return result

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self.rollbook_recorder.close(forgotten=self._rollbook_monitors.read())
        return self.env.close(*arguments, **keywords)

    def _rollbook_send(self, send: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        given = self.rollbook_recorder.snapshot(action_of(arguments, keywords))
        result = send(*arguments, **keywords)
        self._rollbook_lanes.send(given, argument(arguments, keywords, 1, "env_id"))
        return result

    def _rollbook_recv(self, recv: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = recv(*arguments, **keywords)
        if argument(arguments, keywords, 0, "reset"):
            self._rollbook_lanes.receive_reset(result, None)
        else:
            self._rollbook_lanes.receive(result)
        return result

    def _rollbook_async_reset(self, async_reset: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = async_reset(*arguments, **keywords)
        self._rollbook_lanes.reset(None)
        return result

    def _rollbook_xla(self, xla: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = xla(*arguments, **keywords)
        self._rollbook_lanes.lose_track(self.rollbook_recorder.lanes, "the env was stepped through xla")
        return result


class RecordedVectorPool(_RecordedPool, _VectorWrapper):  # type: ignore[misc]
    """For ale-py's env, and for either pool inside a `VectorWrapper`."""


class RecordedWrappedPool(_RecordedPool, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[override]
    """For an EnvPool inside a plain `Wrapper`."""


class RecordedEnvPool(RecordedVectorPool, RecordedWrappedPool):  # type: ignore[override]
    """For an EnvPool itself, which is both a `VectorEnv` and an `Env`, and so takes both kinds of wrapper."""

    def __len__(self) -> int:
        return len(self.env)

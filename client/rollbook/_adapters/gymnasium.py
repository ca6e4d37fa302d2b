"""Records a Gymnasium `Env`.

>>> env = run.wrap(gymnasium.make("CartPole-v1"))
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from rollbook._adapters.calls import (
    NOT_GIVEN,
    ODD_STEP,
    action_of,
    is_set,
    is_step,
    obs_and_info,
    positional,
    seed_and_options,
)
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import Passthrough
from rollbook._capture.autoreset import FINAL_INFO_KEY, FINAL_OBS_KEYS
from rollbook._capture.single_recorder import Recorder
from rollbook._capture.starts import Starts
from rollbook._capture.video_recorders import VideoRecorder
from rollbook._columns.plain import IMMUTABLE
from rollbook._episodes.infos import MONITOR_KEY
from rollbook._inspection.layers import is_named, layers, own, stacks
from rollbook._inspection.rewards import Monitors, is_envpool, reward_path


@dataclass
class _Stepper:
    """Steps an env and records the step. It is apart from the wrapper, whose `__getattr__` slows every attribute."""

    env: Any
    recorder: Recorder
    starts: Starts
    monitors: Monitors | None = None
    has_ended: bool = False  # at the latest step that went through `_record`, with no reset since

    def reset(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        monitors, is_bare = self.monitors, not (args or kwargs)
        before = monitors.read() if monitors else None
        seed, options = (None, None) if is_bare else seed_and_options(args, kwargs)
        starts = self.starts.before_reset(self.env, seed, options)
        result = self.env.reset() if is_bare else self.env.reset(*args, **kwargs)
        obs, info = obs_and_info(result)
        self.recorder.reset(obs, info, seed=seed, forgotten=monitors.forgotten_since(before) if monitors else None)
        if starts:
            self.starts.keep(starts)
        self.has_ended = False
        return result

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        given = self.recorder.snapshot(action_of(arguments, keywords))
        result = self.env.step(*arguments, **keywords)
        if is_step(result):
            self._record(given, *result)
        else:
            self.recorder.skip(1, ODD_STEP)
        return result

    def _record(self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        self.recorder.step(action, obs, reward, terminated, truncated, info)
        self.has_ended = is_set(terminated) or is_set(truncated)


class _QuickStepper(_Stepper):
    """The hot path, for an env that the loop resets."""

    def step(self, action: Any = NOT_GIVEN, /, *more: Any, **keywords: Any) -> Any:
        if more or keywords or action is NOT_GIVEN:
            return _Stepper.step(self, *positional(action, more), **keywords)
        recorder = self.recorder
        given = action if type(action) in IMMUTABLE else recorder.snapshot(action)
        result = self.env.step(action)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            recorder.skip(1, ODD_STEP)
            return result
        recorder.step(given, obs, reward, terminated, truncated, info)
        return result


@dataclass
class _NextStepResetter(_Stepper):
    """For an env whose first step after an end resets it."""

    layer: Any = None  # the `Autoreset` that does so, or None

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        if not (self.has_ended if self.layer is None else self.layer.autoreset):
            return super().step(*arguments, **keywords)
        starts = self.starts.before_reset(self.env, None, None)
        result = self.env.step(*arguments, **keywords)
        self.recorder.reset(result[0], result[-1], counted=True)
        self.starts.keep(starts)
        self.has_ended = False
        return result


class _SameStepResetter(_Stepper):
    """For an env that resets in the step that ends an episode, as the `AutoResetWrapper` of Gymnasium 0.29 does."""

    def _record(self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        recorder = self.recorder
        if not (is_set(terminated) or is_set(truncated)):
            recorder.step(action, obs, reward, terminated, truncated, info)
            return
        rest = dict(info) if isinstance(info, Mapping) else {}
        final_obs = next(iter([rest.pop(key) for key in FINAL_OBS_KEYS if key in rest]), None)
        final_info, fresh = (rest.pop(FINAL_INFO_KEY) or {}, rest) if FINAL_INFO_KEY in rest else (rest, {})
        if MONITOR_KEY in fresh:  # from a monitor above the wrapper that resets
            final_info = {**final_info, MONITOR_KEY: fresh.pop(MONITOR_KEY)}
        recorder.step(action, final_obs, reward, terminated, truncated, final_info)
        recorder.reset(obs, fresh)


def _stepper(env: Any, recorder: Recorder, autoreset: str | None) -> _Stepper:
    starts = Starts(recorder)
    for layer in layers(env):
        is_next = is_named(layer, {"Autoreset", "AutoresetV0"}) and own(layer, "autoreset") is not None
        if is_next and autoreset in (None, "next_step"):
            return _NextStepResetter(env, recorder, starts, layer=layer)
        if is_named(layer, {"AutoResetWrapper"}):
            autoreset = autoreset or "same_step"
    if autoreset == "next_step":
        return _NextStepResetter(env, recorder, starts)
    if isinstance(recorder, VideoRecorder):
        recorder.resets_in_same_step = autoreset == "same_step"
    return (_SameStepResetter if autoreset == "same_step" else _QuickStepper)(env, recorder, starts)


class RecordedEnv(Passthrough, gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(
        self, env: gymnasium.Env[Any, Any], run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None
    ) -> None:
        if hasattr(env.unwrapped, "num_envs") or is_envpool(env.unwrapped):  # early EnvPools are no `VectorEnv`
            raise TypeError(
                f"{type(env.unwrapped).__name__} is an Env that steps many lanes at once, so its flags are no one "
                "episode's; record its loop with run.vector_recorder(lanes)"
            )
        super().__init__(env)
        recorder = run.recorder(env=env, **options)
        self._rollbook_stepper = stepper = _stepper(env, recorder, autoreset)
        # Where nothing changes the rewards, they add up to what a monitor would say.
        if any(reward_path(stack).changed_by for stack in stacks(env)):
            stepper.monitors = Monitors(stacks(env), 1)
        self.step = stepper.step  # type: ignore[method-assign]
        self.rollbook_recorder = recorder

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "env" and (stepper := own(self, "_rollbook_stepper")):
            stepper.env = value

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The env's own: one that is made from it is another env, and is not recorded."""
        return self.env.spec

    def reset(self, *args: Any, **kwargs: Any) -> Any:  # `check_env` looks for the name `kwargs`
        return self._rollbook_stepper.reset(args, kwargs)

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        return self._rollbook_stepper.step(*arguments, **keywords)

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        monitors = self._rollbook_stepper.monitors
        self.rollbook_recorder.close(forgotten=monitors.read() if monitors else None)
        return self.env.close(*arguments, **keywords)

"""Records a Gymnasium `Env`.

>>> env = run.wrap(gymnasium.make("CartPole-v1"))
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from rollbook._formats.plain import IMMUTABLE
from rollbook._recording.infos import MONITOR_KEY
from rollbook._recording.options import check_options
from rollbook._recording.pad import IS_COMPILED
from rollbook._recording.session import Session
from rollbook._recording.single_recorder import Recorder
from rollbook._wrappers.layers import describe, is_named, layers, own
from rollbook._wrappers.passthrough import Passthrough


@dataclass
class _Stepper:
    """The hot path. It is apart from the wrapper, where `__getattr__` makes CPython slower at every attribute."""

    env: Any
    recorder: Recorder

    def step(self, action: Any) -> Any:
        recorder = self.recorder
        given = action if type(action) in IMMUTABLE else recorder._copy_action(action)
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        # The recorder would do the same, for the price of one more frame.
        if not (IS_COMPILED and recorder._stream.took_step(given, obs, reward, terminated, truncated, info)):
            recorder.step(given, obs, reward, terminated, truncated, info)
        return result


@dataclass
class _NextStepResetter(_Stepper):
    """Over an `Autoreset`, whose first step after an end resets the env."""

    layer: Any

    def step(self, action: Any) -> Any:
        if not self.layer.autoreset:
            return super().step(action)
        result = self.env.step(action)
        self.recorder._reset_in_step(result[0], result[4])
        return result


class _SameStepResetter(_Stepper):
    """Over the `AutoResetWrapper` of Gymnasium 0.29, which resets the env in the step that ends an episode."""

    def step(self, action: Any) -> Any:
        given = self.recorder._copy_action(action)
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        if "final_observation" not in info:
            self.recorder.step(given, obs, reward, terminated, truncated, info)
            return result
        fresh = dict(info)
        final_obs, final_info = fresh.pop("final_observation"), fresh.pop("final_info", {})
        if MONITOR_KEY in fresh:  # from a monitor above the wrapper that resets
            final_info = {**final_info, MONITOR_KEY: fresh.pop(MONITOR_KEY)}
        self.recorder.step(given, final_obs, reward, terminated, truncated, final_info)
        self.recorder.reset(obs, fresh)
        return result


def _stepper(env: Any, recorder: Recorder) -> _Stepper:
    for layer in layers(env):
        if is_named(layer, {"Autoreset", "AutoresetV0"}) and own(layer, "autoreset") is not None:
            return _NextStepResetter(env, recorder, layer)
        if is_named(layer, {"AutoResetWrapper"}):
            return _SameStepResetter(env, recorder)
    return _Stepper(env, recorder)


class RecordedEnv(Passthrough, gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], session: Session, options: Mapping[str, Any]) -> None:
        if hasattr(env.unwrapped, "num_envs"):
            raise TypeError(
                f"{type(env.unwrapped).__name__} is an Env that steps many lanes at once, so its flags are no one "
                "episode's; record its loop with run.vector_recorder(lanes)"
            )
        checked = check_options(options)
        super().__init__(env)
        obs_space, action_space = (getattr(env, name, None) for name in ("observation_space", "action_space"))
        recorder = Recorder(session, checked, describe(env, obs_space, action_space, session.problems))
        self._rollbook_stepper = _stepper(env, recorder)
        self.step = self._rollbook_stepper.step  # type: ignore[method-assign]
        self._rollbook_recorder = recorder

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "env" and (stepper := own(self, "_rollbook_stepper")):
            stepper.env = value

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The env's own: one that is made from it is another env, and is not recorded."""
        return self.env.spec

    def reset(self, *args: Any, **kwargs: Any) -> Any:  # `check_env` looks for the name `kwargs`
        obs, info = result = self.env.reset(*args, **kwargs)
        self._rollbook_recorder.reset(obs, info, seed=args[0] if args else kwargs.get("seed"))
        return result

    def step(self, action: Any) -> Any:
        return self._rollbook_stepper.step(action)

    def close(self) -> Any:
        self._rollbook_recorder.close()
        return self.env.close()

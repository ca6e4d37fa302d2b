"""Records a Gymnasium `Env`.

>>> env = run.wrap(gymnasium.make("CartPole-v1"))
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from rollbook._formats.plain import IMMUTABLE
from rollbook._recording.options import check_options
from rollbook._recording.session import Session
from rollbook._recording.single_recorder import Recorder
from rollbook._wrappers.layers import describe, own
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
        recorder.step(given, obs, reward, terminated, truncated, info)
        return result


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
        self._rollbook_stepper = _Stepper(env, recorder)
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

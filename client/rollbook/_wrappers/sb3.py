"""Records a Stable-Baselines3 `VecEnv`.

>>> model = PPO("MlpPolicy", run.wrap(make_vec_env("CartPole-v1", n_envs=8)))
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from rollbook._recording.options import check_options
from rollbook._recording.session import Session
from rollbook._recording.vector_recorder import VectorRecorder
from rollbook._wrappers.layers import describe, layers
from rollbook._wrappers.passthrough import Passthrough

_FINAL_OBS = "terminal_observation"
_TRUNCATED = "TimeLimit.truncated"


@VecEnv.register
class RecordedVecEnv(Passthrough):
    """Stands in for its env, and is no `VecEnvWrapper` on top of it.

    `EvalCallback` walks down the training env and the evaluation env side by side to copy `VecNormalize`'s
    statistics, and fails unless `isinstance` finds the same classes at the same depths. With one more layer, it
    would fail whenever only one of the two is recorded, or they are recorded at different depths.
    """

    _rollbook_inner = "_rollbook_env"

    def __init__(self, env: Any, session: Session, options: Mapping[str, Any]) -> None:
        checked = check_options(options, env.num_envs)
        self._rollbook_env = env
        base = _base(env)
        self._rollbook_actions: Any = None
        remote_monitor = None
        if isinstance(base, SubprocVecEnv) and not base.waiting and not base.closed:
            remote_monitor = any(base.env_is_wrapped(kind, 0)[0] for kind in (Monitor, RecordEpisodeStatistics))
        facts = describe(env, env.observation_space, env.action_space, session.problems, remote_monitor)
        self._rollbook_recorder = VectorRecorder(session, checked, facts, env.num_envs, None, "same_step", False)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._rollbook_env.__class__

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (), self.__dict__  # pickle's own way refuses an object whose `__class__` is not its type

    def __repr__(self) -> str:
        return f"<RecordedVecEnv {self._rollbook_env!r}>"

    def reset(self) -> Any:
        base = _base(self._rollbook_env)
        seeds = getattr(base, "_seeds", None)  # what `seed` left for this reset, even before the env was wrapped
        seeds = list(seeds) if isinstance(seeds, Sequence) else None
        obs = self._rollbook_env.reset()
        self._rollbook_recorder.reset(obs, getattr(base, "reset_infos", None), seed=seeds)
        return obs

    def step(self, actions: Any) -> Any:
        self._rollbook_actions = self._rollbook_recorder._copy_action(actions)
        return self._rollbook_record(self._rollbook_env.step(actions))

    def step_async(self, actions: Any) -> None:
        self._rollbook_actions = self._rollbook_recorder._copy_action(actions)
        self._rollbook_env.step_async(actions)

    def step_wait(self) -> Any:
        return self._rollbook_record(self._rollbook_env.step_wait())

    def close(self) -> Any:
        self._rollbook_recorder.close()
        return self._rollbook_env.close()

    def _rollbook_record(self, result: Any) -> Any:
        obs, rewards, dones, infos = result
        recorder, ended = self._rollbook_recorder, np.asarray(dones, bool)
        infos = [dict(info) for info in infos]
        finals = [info.pop(_FINAL_OBS, None) for info in infos]
        truncated = ended & [bool(info.pop(_TRUNCATED, False)) for info in infos]
        any_ended = ended.any()
        final_obs = finals if any_ended else None
        recorder.step(self._rollbook_actions, obs, rewards, ended & ~truncated, truncated, infos, final_obs=final_obs)
        if any_ended:
            reset_infos = getattr(_base(self._rollbook_env), "reset_infos", ())
            fresh = [info if done else None for info, done in zip(reset_infos, ended, strict=False)]
            if any(fresh):
                recorder.reset(obs, fresh, mask=ended)
        return result


def _base(env: Any) -> Any:
    """The env that has the seeds and the reset infos: nothing ever fills those of a `VecEnvWrapper`.

    It is looked up each time, because a `VecNormalize` is copied without it, and is then given another.
    """
    return list(layers(env))[-1]


def _blank() -> RecordedVecEnv:
    return object.__new__(RecordedVecEnv)

"""Records a Stable-Baselines3 `VecEnv`.

>>> model = PPO("MlpPolicy", run.wrap(make_vec_env("CartPole-v1", n_envs=8)))
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from rollbook._adapters.calls import action_of
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import Passthrough
from rollbook._capture.starts import LaneStarts
from rollbook._inspection.layers import layers, own, stacks
from rollbook._inspection.rewards import Monitors

_FINAL_OBS = "terminal_observation"
_TRUNCATED = "TimeLimit.truncated"
_USUAL_BASES = (DummyVecEnv, SubprocVecEnv)  # known by their class, since `own` is slow to find nothing


@VecEnv.register
class RecordedVecEnv(Passthrough):
    """Stands in for its env, and is no `VecEnvWrapper` on top of it.

    `EvalCallback` walks down the training env and the evaluation env side by side to copy `VecNormalize`'s
    statistics, and fails unless `isinstance` finds the same classes at the same depths. With one more layer, it
    would fail whenever only one of the two is recorded, or they are recorded at different depths.
    """

    _rollbook_inner = "_rollbook_env"

    def __init__(self, env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> None:
        self._rollbook_env = env
        self._rollbook_actions: Any = None  # of `step_async`
        self._rollbook_detour: str | None = None  # why it has lost track of the lanes, until they are all reset
        self._rollbook_normalises = _normalises(env)
        mode = autoreset or "same_step"
        recorder = run.vector_recorder(env.num_envs, autoreset=mode, env=env, **options)
        self._rollbook_starts = LaneStarts(recorder, env)
        self.rollbook_recorder = recorder

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._rollbook_env.__class__

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (), self.__dict__  # pickle's own way refuses an object whose `__class__` is not its type

    def __repr__(self) -> str:
        return f"<RecordedVecEnv {self._rollbook_env!r}>"

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        base, monitors = _base(self._rollbook_env), self._rollbook_monitors()
        seeds = getattr(base, "_seeds", None)  # what `seed` left for this reset, even before the env was wrapped
        seeds = list(seeds) if isinstance(seeds, Sequence) else None
        self._rollbook_look_again()
        before = monitors.read()
        starts = self._rollbook_starts.before_reset(base, seeds, getattr(base, "_options", None))
        obs = self._rollbook_env.reset(*arguments, **keywords)
        self._rollbook_detour = None
        infos = getattr(base, "reset_infos", None)
        self.rollbook_recorder.reset(obs, infos, seed=seeds, forgotten=monitors.forgotten_since(before))
        self._rollbook_starts.keep(starts)
        return obs

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        actions = self.rollbook_recorder.snapshot(arguments[0] if arguments else action_of(arguments, keywords))
        return self._rollbook_record(actions, self._rollbook_env.step(*arguments, **keywords))

    def step_async(self, *arguments: Any, **keywords: Any) -> None:
        self._rollbook_actions = self.rollbook_recorder.snapshot(action_of(arguments, keywords))
        self._rollbook_env.step_async(*arguments, **keywords)

    def step_wait(self, *arguments: Any, **keywords: Any) -> Any:
        return self._rollbook_record(self._rollbook_actions, self._rollbook_env.step_wait(*arguments, **keywords))

    def env_method(self, method_name: str, *arguments: Any, **keywords: Any) -> Any:
        results = self._rollbook_env.env_method(method_name, *arguments, **keywords)
        recorder, indices = self.rollbook_recorder, keywords.get("indices")
        if method_name == "reset":  # what it returns has not passed the vector wrappers, so no observation is kept
            lanes = np.zeros(recorder.lanes, bool)
            lanes[slice(None) if indices is None else np.array(indices, int)] = True
            recorder.reset(None, mask=lanes)
        elif method_name == "step":
            self._rollbook_detour = "the env was stepped through env_method"
            recorder.skip(len(results), self._rollbook_detour)
        return results

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self.rollbook_recorder.close(forgotten=self._rollbook_monitors().read())
        return self._rollbook_env.close(*arguments, **keywords)

    def _rollbook_look_again(self) -> None:
        """Programs switch `norm_reward` after wrapping, mostly for an evaluation. That begins a new stream."""
        env, recorder = self._rollbook_env, self.rollbook_recorder
        if (normalises := _normalises(env)) != self._rollbook_normalises:
            self._rollbook_normalises = normalises
            recorder.describe(env)

    def _rollbook_monitors(self) -> Monitors:
        return Monitors(stacks(self._rollbook_env), self.rollbook_recorder.lanes)

    def _rollbook_record(self, actions: Any, result: Any) -> Any:
        obs, rewards, dones, infos = result
        recorder, ended = self.rollbook_recorder, np.asarray(dones, bool)
        if self._rollbook_detour:
            recorder.skip(len(ended), self._rollbook_detour)
            return result
        infos, is_ended = list(map(dict, infos)), ended.tolist()
        at_limit = [info.pop(_TRUNCATED, False) for info in infos]
        has_ends = True in is_ended
        finals = [info.pop(_FINAL_OBS, None) for info in infos] if has_ends or any(infos) else None
        if not has_ends:
            recorder.step(actions, obs, rewards, ended, False, infos)
        else:
            truncated = ended & np.array(at_limit, bool) if any(at_limit) else False
            terminated = ended if truncated is False else ended ^ truncated
            recorder.step(actions, obs, rewards, terminated, truncated, infos, final_obs=finals)
            reset_infos = getattr(_base(self._rollbook_env), "reset_infos", ())
            if any(compress(reset_infos, is_ended)) and recorder.autoreset == "same_step":
                fresh = [info if done else None for info, done in zip(reset_infos, is_ended, strict=False)]
                recorder.reset(obs, fresh, mask=ended)
        starts = self._rollbook_starts
        starts.steps_left -= 1
        if starts.steps_left <= 0:
            starts.after_step(ended, False)
        return result


def _base(env: Any) -> Any:
    """Only the innermost env has the seeds and the reset infos: nothing ever fills those of a `VecEnvWrapper`.

    Look it up each time, because a `VecNormalize` is copied without it, and is then given another.
    """
    while type(env) not in _USUAL_BASES:
        if (inner := own(env, "_rollbook_env" if type(env) is RecordedVecEnv else "venv")) is None:
            break
        env = inner
    return env


def _normalises(env: Any) -> bool:
    return any(own(layer, "norm_reward") for layer in layers(env))


def _blank() -> RecordedVecEnv:
    return object.__new__(RecordedVecEnv)

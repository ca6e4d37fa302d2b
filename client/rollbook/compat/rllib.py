"""Records the envs of all of RLlib's env runners, and logs its results.

>>> config = PPOConfig().environment("CartPole-v1").callbacks(callback(run))

It wraps the envs rather than read RLlib's episodes, whose observations and rewards the connectors may have rewritten.
"""

import contextlib
import copy
import functools
import secrets
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import ray
from gymnasium.vector import VectorWrapper
from ray.experimental import internal_kv
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rollbook import Run, recorder_of
from rollbook._adapters import recorders_in
from rollbook._base import hooks
from rollbook._episodes.options import check_options
from rollbook.compat._scalars import scalars

__all__ = ["callback"]

_DECIDED_BY_RLLIB = ("phase", "autoreset", "episodes_per_lane")
_NOT_LOGGED = ("config", "evaluation", "done", "pid", "timestamp")  # an evaluation is logged when it ends
_CLOSING_SECONDS = 30.0
_algorithms: "weakref.WeakSet[Any]" = weakref.WeakSet()  # those whose env runners Ray's shutdown would kill


def callback(run: Run, **options: Any) -> type:
    """A class for `AlgorithmConfig.callbacks`, with which all env runners record to `run` and results are logged.

    `options` are those of `Run.wrap`, other than `phase`, `autoreset` and `episodes_per_lane`. A setup that cannot be
    recorded raises `ValueError` when the algorithm is built.
    """
    if not isinstance(run, Run):
        raise TypeError(f"callback takes the run that rollbook.init returned, not {type(run).__name__}")
    for option in _DECIDED_BY_RLLIB:
        if option in options:
            raise TypeError(f"callback takes no {option}, because RLlib's config decides that; leave it out")
    check_options(options)
    return type("RollbookCallback", (_Callback,), {"given": (run, options, secrets.token_hex(8))})


class _Callback(RLlibCallback):  # type: ignore[misc]
    """RLlib makes one instance for the algorithm, and one for each env runner."""

    given: ClassVar[tuple[Run, dict[str, Any], str]]  # the text names this call of `callback`, in every process

    def __init__(self) -> None:
        super().__init__()
        # Each config that reaches an actor replaces the class's run with a new copy, which would be another writer.
        self._run, self._options, self._key = self.given

    def on_algorithm_init(self, *, algorithm: Any, **_: Any) -> None:
        if refusal := _refusal(algorithm) or self._other_trial(algorithm):
            algorithm.cleanup()
            raise ValueError(refusal)
        if _trial(algorithm):  # it lives in an actor, whose copy of the run nobody else can finish
            algorithm.cleanup = functools.partial(_clean_up, algorithm.cleanup, self._run)
        elif self._run._session.settings.hooks:
            _algorithms.add(algorithm)
            # `Algorithm.stop` closes the envs, which makes their steps safe. Ray's shutdown does not.
            hooks.before_shutdown_of(ray, _close_remote_recorders)

    def on_environment_created(self, *, env_runner: Any, **_: Any) -> None:
        """This follows RLlib's checks, which step the env. It comes again if an env fails and is made anew."""
        if any(recorders_in(env_runner.env)):
            raise ValueError(
                "this env is already wrapped, and the callback would record each step again; "
                "take run.wrap out of the env creator, and pass its options to callback"
            )
        earlier = _envs_of(env_runner)
        env_runner.rollbook_envs = _RunnerEnvs(env_runner.env, self._run, self._options)
        env_runner.rollbook_envs.record(env_runner, earlier.phase if earlier else _own_phase(env_runner))

    def on_evaluate_start(self, *, algorithm: Any, **_: Any) -> None:
        # An algorithm with no env runners for evaluation borrows the local one that it trains with.
        if algorithm.eval_env_runner_group is None and (envs := _envs_of(algorithm.env_runner)):
            envs.record(algorithm.env_runner, "eval")

    def on_evaluate_end(self, *, algorithm: Any, evaluation_metrics: Mapping[str, Any], **_: Any) -> None:
        if algorithm.eval_env_runner_group is None and (envs := _envs_of(algorithm.env_runner)):
            envs.close_recorders()
            envs.record(algorithm.env_runner, _own_phase(algorithm.env_runner))
        self._run.log({"evaluation": scalars(evaluation_metrics)})

    def on_evaluate_offline_end(self, *, evaluation_metrics: Mapping[str, Any], **_: Any) -> None:
        self._run.log({"evaluation": {"offline_eval_runners": scalars(evaluation_metrics)}})

    def on_train_result(self, *, result: Mapping[str, Any], **_: Any) -> None:
        self._run.log(scalars({name: value for name, value in result.items() if name not in _NOT_LOGGED}))

    def _other_trial(self, algorithm: Any) -> str | None:
        """The refusal for a trial of Tune's, if another trial records with this callback."""
        if (trial := _trial(algorithm)) is None:
            return None
        internal_kv._internal_kv_put(self._key, trial, overwrite=False, namespace="rollbook")
        if internal_kv._internal_kv_get(self._key, namespace="rollbook").decode() == trial:
            return None
        return (
            f"another of Tune's trials records to the run {self._run.id!r}, and their steps would be added up; "
            "give each trial its own, with callbacks(tune.sample_from(lambda _: callback(rollbook.init(...))))"
        )


class _RunnerEnvs:
    """The envs of one env runner, with their wrappers for each phase."""

    def __init__(self, vector_env: Any, run: Run, options: Mapping[str, Any]) -> None:
        self.phase = ""
        self._vector_env, self._run, self._options = vector_env, run, options
        self._sub_envs = list(vector_env.unwrapped.envs) if _steps_sub_envs(vector_env) else []
        self._wrapped: dict[str, list[Any]] = {}

    def record(self, env_runner: Any, phase: str) -> None:
        """Have the env runner step the wrappers of that phase.

        A wrapper around the whole vector env would count each next-step reset on the clock, and RLlib counts none.
        """
        self.phase, options = phase, {**self._options, "phase": phase}
        if phase not in self._wrapped:
            self._wrapped[phase] = [self._wrap(env, env_runner.config.env, options) for env in self._sub_envs] or [
                _RecordedLanes(self._vector_env, self._run, options)
            ]
        if self._sub_envs:
            self._vector_env.unwrapped.envs[:] = self._wrapped[phase]
        else:
            (env_runner.env,) = self._wrapped[phase]

    def close_recorders(self) -> None:
        for env in self._wrapped[self.phase]:
            recorder_of(env).close()

    def _wrap(self, env: Any, given_as: Any, options: dict[str, Any]) -> Any:
        """RLlib registers every custom env under one id, so the stream takes the name that the config gives it."""
        base, spec = env.unwrapped, env.unwrapped.spec
        if spec is not None and spec.id.startswith("rllib-"):
            base.spec = copy.copy(spec)
            base.spec.id = getattr(given_as, "__name__", given_as)
        try:
            return self._run.wrap(env, **options)
        finally:
            base.spec = spec


class _RecordedLanes(VectorWrapper):
    """Records a vector env whose sub-envs are out of reach. The step that resets a lane does not move the clock."""

    def __init__(self, env: Any, run: Run, options: Mapping[str, Any]) -> None:
        mode = env.metadata.get("autoreset_mode")
        if getattr(mode, "value", mode) in ("SameStep", "Disabled"):
            raise ValueError(
                f"this vector env has the autoreset mode {mode}, and RLlib takes each step after an end for a reset; "
                "make it with AutoresetMode.NEXT_STEP"
            )
        super().__init__(env)
        self._has_ended = np.zeros(env.num_envs, bool)
        self.rollbook_recorder = run.vector_recorder(env.num_envs, autoreset="disabled", env=env, **options)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self._has_ended = np.zeros(self.num_envs, bool)
        self.rollbook_recorder.reset(obs, info, seed=seed)
        return obs, info

    def step(self, actions: Any) -> Any:
        recorder, resets = self.rollbook_recorder, self._has_ended
        given, result = recorder.snapshot(actions), self.env.step(actions)
        obs, _, terminated, truncated, info = result
        if not resets.all():
            recorder.step(given, *result, active=~resets if resets.any() else None)
        if resets.any():
            recorder.reset(obs, info, mask=resets)
        self._has_ended = np.logical_or(terminated, truncated)
        return result

    def close(self, **keywords: Any) -> Any:
        self.rollbook_recorder.close()
        return self.env.close(**keywords)


def _steps_sub_envs(vector_env: Any) -> bool:
    """Whether it is a plain loop over `envs`, and not a vector env that may keep them otherwise."""
    return type(vector_env.unwrapped).__name__ in ("SyncVectorEnv", "SyncVectorMultiAgentEnv")


def _envs_of(env_runner: Any) -> _RunnerEnvs | None:
    return getattr(env_runner, "rollbook_envs", None)


def _own_phase(env_runner: Any) -> str:
    return "eval" if env_runner.config.in_evaluation else "train"


def _trial(algorithm: Any) -> str | None:
    """The name of Tune's trial, if the algorithm is one. Its `trial_id` is "default" even then."""
    return getattr(algorithm._storage, "trial_dir_name", None)


def _refusal(algorithm: Any) -> str | None:
    """Why this algorithm cannot be recorded, if it cannot."""
    config, group = algorithm.config, algorithm.env_runner_group
    if not config.enable_env_runner_and_connector_v2:
        return (
            "the callback cannot record RLlib's old API stack; turn on enable_env_runner_and_connector_v2 in "
            "config.api_stack, or leave out the callback and call run.wrap in the env creator"
        )
    if group is not None and not all(group.foreach_env_runner(_is_recorded)):
        return (
            f"the callback cannot record {group.env_runner_cls.__name__}, which does not make its envs as RLlib's own "
            "env runners do; leave out the callback, and call run.wrap or a recorder where the env is stepped"
        )
    if (
        algorithm.eval_env_runner_group is None
        and _envs_of(algorithm.env_runner)
        and config.evaluation_duration_unit == "timesteps"
    ):
        return (
            "with evaluation_duration_unit='timesteps' and no evaluation_interval, an evaluation would go on with the "
            "episodes of training; set evaluation_interval, so that it has envs of its own"
        )
    return None


def _is_recorded(env_runner: Any) -> bool:
    is_usual = isinstance(env_runner, (SingleAgentEnvRunner, MultiAgentEnvRunner))
    return is_usual and (env_runner.env is None or _envs_of(env_runner) is not None)


def _clean_up(cleanup: Any, run: Run) -> None:
    try:
        cleanup()
    finally:
        run.finish()


def _close_remote_recorders() -> None:
    algorithms = list(_algorithms) if ray.is_initialized() else []
    _algorithms.clear()
    for algorithm in algorithms:
        for group in filter(None, (algorithm.env_runner_group, algorithm.eval_env_runner_group)):
            with contextlib.suppress(Exception):  # an env runner that has died is counted among the lost writers
                group.foreach_env_runner(_close_recorders, local_env_runner=False, timeout_seconds=_CLOSING_SECONDS)


def _close_recorders(env_runner: Any) -> None:
    if envs := _envs_of(env_runner):
        envs.close_recorders()

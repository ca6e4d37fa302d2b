"""Logs Stable-Baselines3's scalars and media with a run, and attaches an on-policy algorithm's outputs to its steps.

>>> model.learn(100_000, callback=Callback(run))
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rollbook import Recorder, Run, VectorRecorder, recorder_of
from rollbook.compat._sb3_media import as_media
from rollbook.compat._scalars import scalars

__all__ = ["Callback"]


class Callback(BaseCallback):
    """Logs every scalar that the model's logger writes, under the same name, at the run's clock.

    The logger's images, videos, figures, strings and arrays become media, unless they are excluded from "tensorboard".

    It records no steps: `run.wrap` does. Where the training env is not wrapped in this process, it moves `run.step` on
    with the model's `num_timesteps`, so that evaluations lie at their training step.

    With an on-policy algorithm, each step of an env that is wrapped in this process gets the extras `value` and
    `log_prob`.
    """

    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise TypeError(f"Callback takes the run that rollbook.init returned, not {type(run).__name__}")
        super().__init__()
        self._run = run
        self._before = 0  # what to add to the model's count, which may start again or come from a checkpoint
        self._attacher: _Attacher | None = None

    def _on_training_start(self) -> None:
        self._detach()  # a `learn` that raised has left its output behind
        self.logger.output_formats.append(_Output(self._run))
        self._before = self._run.step - self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        if isinstance(self.model, OnPolicyAlgorithm) and (recorders := list(_recorders(self.training_env))):
            # A callback hears of a step only once it is recorded, so the outputs are taken as the policy returns them.
            self._attacher = _Attacher(self.model.policy, recorders, self.training_env.num_envs)

    def _on_rollout_end(self) -> None:
        attacher = self._attacher
        _Attacher.remove_from(self.model.policy)
        if attacher is not None and not attacher.was_called:
            cause = f"{type(self.model).__name__} does not call its policy as a torch module"
            self._run.note_loss(
                "extras", f"values and log-probs are not attached, because {cause}; call attach yourself"
            )
        self._attacher = None

    def _on_step(self) -> bool:
        if self._run.step < (step := self._before + self.num_timesteps):
            self._run.set_trainer_step(step)
        return True

    def _on_training_end(self) -> None:
        self._detach()

    def _detach(self) -> None:
        _Attacher.remove_from(self.model.policy)
        outputs = self.logger.output_formats
        outputs[:] = [output for output in outputs if not (isinstance(output, _Output) and output.run is self._run)]


class _Attacher:
    """A forward hook on a policy. A copy of it, in a copy of the policy, does nothing."""

    def __init__(self, policy: Any = None, recorders: list[tuple[Any, Any]] | None = None, lanes: int = 0) -> None:
        self.was_called = False
        self._lanes = lanes
        self._recorders = recorders or []
        self._handle = None if policy is None else policy.register_forward_hook(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attacher, ()

    def __call__(self, policy: Any, arguments: Any, result: Any) -> None:
        if isinstance(result, tuple) and len(result) >= 3 and len(result[1]) == self._lanes:
            values, log_probs = map(_by_lane, result[1:3])
            for recorder, lanes in self._recorders:
                recorder.attach(value=values[lanes], log_prob=log_probs[lanes])
            self.was_called = True

    @staticmethod
    def remove_from(policy: Any) -> None:
        for hook in list(policy._forward_hooks.values()):
            if isinstance(hook, _Attacher) and hook._handle is not None:
                hook._handle.remove()


def _by_lane(output: Any) -> Any:
    """A critic gives a column of one number for each lane."""
    array = output.detach().cpu().float().numpy()
    return array[:, 0] if array.shape[1:] == (1,) else array


def _recorders(envs: Any) -> Iterator[tuple[Any, Any]]:
    """The recorder of a `VecEnv`, or else those of its envs in this process, each with the index of its lanes."""
    with suppress(ValueError):
        if isinstance(recorder := recorder_of(envs), VectorRecorder) and recorder.lanes == envs.num_envs:
            yield recorder, slice(None)
            return
    for lane, env in enumerate(getattr(envs.unwrapped, "envs", ())):
        with suppress(ValueError):
            if isinstance(recorder := recorder_of(env), Recorder):
                yield recorder, lane


class _Output(KVWriter):
    def __init__(self, run: Run) -> None:
        self.run = run

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        # `step` starts again with each `learn`, and is 0 whenever a caller of `logger.dump` leaves it out.
        values = scalars(key_values)
        for name, value in key_values.items():
            if name not in values and "tensorboard" not in (key_excluded.get(name) or ()):
                try:
                    values[name] = as_media(value)
                except Exception as error:  # a foreign array or a figure may raise anything, and training must go on
                    self.run.note_loss("files and media", f"{name!r} was not saved, because {error}")
        self.run.log(values)

    def close(self) -> None:
        """The run outlives the logger."""

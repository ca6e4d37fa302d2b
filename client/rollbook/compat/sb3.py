"""Logs Stable-Baselines3's own scalars, such as its losses, with a run.

>>> model.learn(100_000, callback=Callback(run))
"""

from numbers import Real
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter

from rollbook import Run

__all__ = ["Callback"]


class Callback(BaseCallback):
    """Logs every scalar that the model's logger writes, under the same name, at the run's clock.

    It records no steps: `run.wrap` does. Where the training env is not wrapped in this process, it moves `run.step` on
    with the model's `num_timesteps`, so that evaluations lie at their training step.
    """

    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise TypeError(f"Callback takes the run that rollbook.init returned, not {type(run).__name__}")
        super().__init__()
        self._run = run
        self._before = 0  # what to add to the model's count, which may start again or come from a checkpoint

    def _on_training_start(self) -> None:
        self._detach()  # a `learn` that raised has left its output behind
        self.logger.output_formats.append(_Output(self._run))
        self._before = self._run.step - self.model.num_timesteps

    def _on_step(self) -> bool:
        if self._run.step < (step := self._before + self.num_timesteps):
            self._run.set_trainer_step(step)
        return True

    def _on_training_end(self) -> None:
        self._detach()

    def _detach(self) -> None:
        outputs = self.logger.output_formats
        outputs[:] = [output for output in outputs if not (isinstance(output, _Output) and output.run is self._run)]


class _Output(KVWriter):
    def __init__(self, run: Run) -> None:
        self.run = run

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        # `step` starts again with each `learn`, and is 0 whenever a caller of `logger.dump` leaves it out.
        self.run.log({name: value for name, value in key_values.items() if _is_scalar(value)})

    def close(self) -> None:
        """The run outlives the logger."""


def _is_scalar(value: Any) -> bool:
    """The logger also takes text, videos, figures, and arrays for histograms."""
    return isinstance(value, Real) or (getattr(value, "shape", None) == () and not isinstance(value, np.flexible))

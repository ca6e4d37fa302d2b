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
    """Logs every scalar that the model's logger writes, under the same name, at the model's `num_timesteps`.

    It records no steps: `run.wrap` does. Where the run's clock falls behind the model's, because the training env is
    not wrapped in this process, it moves the clock on, so that evaluations lie at their training step.
    """

    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise TypeError(f"Callback takes the run that rollbook.init returned, not {type(run).__name__}")
        super().__init__()
        self._run = run

    def _on_training_start(self) -> None:
        self._detach()  # a `learn` that raised has left its output behind
        self.logger.output_formats.append(_Output(self._run, self.model))
        self._on_step()

    def _on_step(self) -> bool:
        if self._run.step < self.num_timesteps:
            self._run.set_step(self.num_timesteps)
        return True

    def _on_training_end(self) -> None:
        self._detach()

    def _detach(self) -> None:
        outputs = self.logger.output_formats
        outputs[:] = [output for output in outputs if not (isinstance(output, _Output) and output.run is self._run)]


class _Output(KVWriter):
    def __init__(self, run: Run, model: Any) -> None:
        self.run = run
        self._model = model

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        # `step` is 0 whenever a caller of `logger.dump` leaves it out.
        scalars = {name: value for name, value in key_values.items() if _is_scalar(value)}
        self.run.log(scalars, step=self._model.num_timesteps)

    def close(self) -> None:
        """The run outlives the logger."""


def _is_scalar(value: Any) -> bool:
    """The logger also takes text, videos, figures, and arrays for histograms."""
    return isinstance(value, Real) or (getattr(value, "shape", None) == () and not isinstance(value, np.flexible))

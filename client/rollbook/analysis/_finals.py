"""Each run's final score, which `compare` and the statistics of a suite all start from."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rollbook._base.arguments import check_share
from rollbook._base.errors import BadQuery
from rollbook._columns.column import Array
from rollbook._measures.measures import Measure, Points
from rollbook.analysis._arguments import check_runs
from rollbook.analysis._groups import Label, grouped
from rollbook.analysis._study import Line, Study


class Finals(NamedTuple):
    line: Line
    values: Array  # one for each of the line's seeds

    def by_task(self) -> dict[Label, Array]:
        """In order of task. Each task's values rise, so that no resample depends on the order of the runs."""
        return {task: np.sort(self.values[places]) for task, places in grouped(self.line.tasks).items()}


def final_scores(
    runs: Any, metric: Any, phase: Any, by: Any, task: Any, last: Any, normalize: Any
) -> tuple[Study[float], list[Finals]]:
    """The arguments are those of `compare`."""
    runs, measure = check_runs(runs), Measure.of(metric, phase)
    if measure.is_record:
        raise BadQuery("team:top_reward is the best of a curve's bins, so only curves has it; compare team:reward")
    share = Fraction(str(check_share(last, "last", may_be_all=True)))  # as it was written: 0.1 is a tenth

    def final(points: Points) -> float | None:
        return mean if math.isfinite(mean := points.final(share)) else None

    study = Study(runs, measure, by, task, normalize, keep=final)
    return study, [Finals(line, study.of_seeds(line, lambda value: value)) for line in study.lines()]


def strata(sizes: list[int]) -> list[Array]:
    """The places of each task's values, if the tasks follow one another."""
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])

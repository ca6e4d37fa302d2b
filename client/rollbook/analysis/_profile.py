"""Performance profiles: the share of runs above each score."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._columns.column import Array
from rollbook._reading.stored_run import StoredRun
from rollbook.analysis._arguments import check_bootstrap
from rollbook.analysis._bootstrap import Bootstrap, Estimates
from rollbook.analysis._finals import Finals, final_scores, strata
from rollbook.analysis._groups import Key
from rollbook.analysis._normalization import Normalize
from rollbook.analysis._study import warn_of_other_tasks
from rollbook.analysis._tables import ESTIMATES, Rows, estimate_columns, table_of


def performance_profile(
    runs: Iterable[StoredRun],
    *,
    metric: str = "score",
    phase: str = "train",
    by: Key = "group",
    task: Key = None,
    last: float = 0.1,
    ci: float = 0.95,
    seed: int = 0,
    resamples: int = 2_000,
    normalize: Normalize = None,
    thresholds: Iterable[float] | None = None,
) -> pa.Table:
    """Each group's distribution of final scores: `group`, `threshold`, `value`, `low`, `high` and `n_runs`, sorted.

    `value` is the share of a task's runs that end strictly above the threshold, averaged over the tasks. So each task
    weighs the same, however many seeds it has. The other arguments, and the intervals, are as in `compare`.

    Args:
        thresholds: By default, every final score that any run has. No profile changes between two of those.
    """
    bootstrap = check_bootstrap("mean", ci, resamples, seed)
    given = None if thresholds is None else _checked(thresholds)
    study, finals = final_scores(runs, metric, phase, by, task, last, normalize)
    warn_of_other_tasks(line for line, _ in finals)
    cuts = np.unique([value for _, values in finals for value in values]) if given is None else given
    parts = [Rows(own.line, {"threshold": cuts, **estimate_columns(_profile(own, cuts, bootstrap))}) for own in finals]
    fields = [("threshold", pa.float64()), *ESTIMATES]
    return table_of(study, fields, parts, ci=ci, thresholds="all" if given is None else "given")


def _profile(finals: Finals, thresholds: Array, bootstrap: Bootstrap) -> Estimates:
    by_task = list(finals.by_task().values())
    values, sizes = np.concatenate(by_task), list(map(len, by_task))
    falling = np.argsort(-values, kind="stable")
    # Where the tasks have equally many seeds, these are all 1, and a share is an exact count over the total.
    weights = np.repeat(max(sizes) / np.array(sizes), sizes)[falling]
    above, rows = np.unique(np.searchsorted(-values[falling], -thresholds), return_inverse=True)

    def shares(counts: Array) -> Array:
        sums = np.pad(np.cumsum(counts[:, falling] * weights, axis=1), ((0, 0), (1, 0)))
        found: Array = sums[:, above] / sums[:, -1:]
        return found

    value, low, high = bootstrap.of_counts(strata(sizes), shares)[:, rows]
    return Estimates(value, low, high, np.full(len(thresholds), len(values)))


def _checked(thresholds: Any) -> Array:
    if isinstance(thresholds, (str, bytes)) or not isinstance(thresholds, Iterable):
        raise TypeError(f"thresholds must be a list of scores, such as numpy.linspace(0, 2, 41), not {thresholds!r}")
    if not (scores := list(thresholds)):
        raise ValueError("thresholds is empty; pass one or more scores, or leave it out")
    for score in scores:
        if isinstance(score, bool) or not isinstance(score, Real) or not math.isfinite(score):
            raise ValueError(f"thresholds must be finite numbers, and one is {score!r}")
    return np.unique(np.array(scores, float))

"""Final scores, over seeds."""

from collections.abc import Iterable

import pyarrow as pa

from rollbook._reading.stored_run import StoredRun
from rollbook.analysis._arguments import check_bootstrap
from rollbook.analysis._bootstrap import CI, RESAMPLES, STATS
from rollbook.analysis._finals import final_scores
from rollbook.analysis._groups import Key
from rollbook.analysis._normalization import Normalize
from rollbook.analysis._study import warn_of_other_tasks
from rollbook.analysis._tables import ESTIMATES, Rows, estimate_columns, table_of


def compare(
    runs: Iterable[StoredRun],
    *,
    metric: str = "score",
    phase: str = "train",
    by: Key = "group",
    task: Key = None,
    last: float = 0.1,
    ci: float = CI,
    seed: int = 0,
    resamples: int = RESAMPLES,
    normalize: Normalize = None,
) -> pa.Table:
    """Where each group of runs ends: `group`, `stat`, `value`, `low`, `high` and `n_runs`, sorted.

    Each run gives its mean over the `last` share of its own clock, up to its last value. There is a row for each of
    the `iqm`, `mean` and `median` over a group's runs. Other arguments, and what is left out, are as in `curves`.

    Args:
        task: What tells tasks apart, in the terms of `by`, or `env_id`. A group then spans its tasks: the `iqm` is over
            all its runs, and the `mean` and the `median` are over the tasks' means. Runs are resampled within their
            task. If no task has two runs, `low` and `high` are null.
        normalize: For each task, the scores that count as 0 and as 1, such as a random policy's and a human's. It may
            be the path of a JSON file with that mapping, or of a CSV file with the columns `task`, `zero` and `one`.
    """
    bootstraps = [check_bootstrap(stat, ci, resamples, seed) for stat in STATS]
    study, finals = final_scores(runs, metric, phase, by, task, last, normalize)
    warn_of_other_tasks(line for line, _ in finals)
    parts = [
        Rows(line, {"stat": [one.stat], **estimate_columns(study.estimates(line, values[None], one))})
        for line, values in finals
        for one in bootstraps
    ]
    return table_of(study, [("stat", pa.string()), *ESTIMATES], parts, ci=ci)

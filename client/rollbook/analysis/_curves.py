"""Learning curves, over seeds."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbook._base.arguments import check_choice, check_count
from rollbook._base.errors import warn
from rollbook._columns.column import Array
from rollbook._measures.measures import Measure, Points
from rollbook._measures.threads import for_each
from rollbook._reading.stored_run import StoredRun, listed
from rollbook.analysis._arguments import check_bootstrap, check_runs
from rollbook.analysis._bins import Sums
from rollbook.analysis._bootstrap import Bootstrap, Estimates
from rollbook.analysis._groups import ENV_ID, Key, Label, grouped, keys_of, label_type
from rollbook.analysis._normalization import Normalize
from rollbook.analysis._study import Line, Study, warn_of_other_tasks
from rollbook.analysis._tables import ESTIMATES, Rows, estimate_columns, table_of

AXES = ("step", "time")
_MOST_BINS = 1_000_000


class _Curve(NamedTuple):
    bins: Array  # those in which every task has a value
    estimates: Estimates | None  # unless there are none
    final: float | None
    partial_bins: int  # those in which only some tasks have one
    lacking: list[Label]  # the tasks that are missing there


def curves(
    runs: Iterable[StoredRun],
    *,
    metric: str = "score",
    phase: str = "train",
    by: Key = "group",
    task: Key = None,
    normalize: Normalize = None,
    x: str = "step",
    bins: int = 100,
    stat: str = "iqm",
    ci: float = 0.95,
    seed: int = 0,
    resamples: int = 10_000,
) -> pa.Table:
    """A learning curve for each group of runs: `group`, `step`, `value`, `low`, `high` and `n_runs`, sorted.

    The bins are equal, from 0 to the largest step of any value, and are closed and labelled at the right. Each run
    gives its mean in a bin, and `value` is `stat` over the `n_runs` that have one. Empty bins are left out, and so are
    superseded and interrupted episodes, and, with a warning, values that are not finite and lives of which a reward was
    lost. `low` and `high` bound the percentile bootstrap interval from resampling those runs; with one run they are
    null. If some values are rewards that were changed beneath the recorder, the column `metric` says which.

    It holds 16 bytes in memory for each value of each run, or 24 along time.

    Args:
        metric: `score`, `length`, a logged name, `info:<key>` for an episode's sum of that info, or `team:reward`,
            `team:top_reward` or `team:win_rate`, which add the column `team`. `log:<name>` is always a logged name.
        phase: Whose episodes count. Logged values have no phase.
        by: What makes runs seeds of one experiment: `group`, `name`, `run`, `project`, `user`, a config key (nested
            ones as `a/b`), a list of these, or None for all runs together. Runs without a group go by their name and
            their config, apart from its seeds. Different env ids never share a line, and nor do scores and transformed
            rewards. A warning names any other config keys in which the runs of a line differ.
        task, normalize: As in `compare`, for each bin. A bin in which one of a line's tasks has no value is left out,
            with a warning. If `by` holds the task, each task has lines and bins of its own instead: the column `task`
            names it, and `group` goes by the other keys. So does `env_id` in a list `by`, unless `task` is given.
        x: `step`, or `time` for seconds of training, which the column `time` then has in place of `step`. They leave
            out the downtime between the attempts of a resumed run, and the work that it has superseded.
        stat: `iqm` (the mean without the lowest and the highest quarter), `mean` or `median`.
        ci: The interval's confidence.
        seed, resamples: Of the bootstrap.

    Raises:
        RollbookError: No run has that logged name or info key, that phase, or that config key.
    """
    runs, measure, timed = check_runs(runs), Measure.of(metric, phase), check_choice(x, "x", AXES) == "time"
    if (bins := check_count(bins, "bins", least=1)) > _MOST_BINS:
        raise ValueError(f"bins must be at most {_MOST_BINS:,}, not {bins:,}")
    bootstrap = check_bootstrap(stat, ci, resamples, seed)
    by, task, apart = _without_task(by, task)
    study = Study(runs, measure, by, task, normalize, keep=lambda points: points, timed=timed, tasks_apart=apart)
    lines = study.lines()
    if not apart:
        warn_of_other_tasks(lines)

    panels = [line.tasks[0] if apart else None for line in lines]
    ends, edges = {}, {}
    for panel, numbers in grouped(panels).items():
        largest = max(_largest(study, lines[number]) for number in numbers)
        # In whole numbers, so that rounding never moves a value that lies on an edge.
        ends[panel] = np.array([largest * edge // bins for edge in range(1, bins + 1)])
        edges[panel] = np.array([largest * edge / (bins * 10**6 if timed else bins) for edge in range(1, bins + 1)])
    found = for_each(range(len(lines)), lambda at: _curve(study, lines[at], ends[panels[at]], bootstrap))

    parts = []
    for line, panel, curve in zip(lines, panels, found, strict=True):
        caption = study.captions[line.experiment]
        study.captions[line.experiment] = caption._replace(
            finals=[*caption.finals, (line.team, panel, len(line.seeds), curve.final)],
            partial_bins=caption.partial_bins + curve.partial_bins,
        )
        if curve.estimates is not None:
            across = {"task": [panel] * len(curve.bins), x: edges[panel][curve.bins]}
            parts.append(Rows(line, across | estimate_columns(curve.estimates)))
    _warn_of_partial_bins(found)
    fields = [*[("task", label_type(panels))] * apart, (x, pa.float64()), *ESTIMATES]
    return table_of(study, fields, parts, stat=stat, ci=ci)


def _without_task(by: Any, task: Any) -> tuple[Any, Any, bool]:
    """`by` and `task` as the study takes them, and whether `by` held the task."""
    keys = list(by) if isinstance(by, (list, tuple)) else [by]
    if task is None and len(keys) > 1 and ENV_ID in keys_of(by):
        task = ENV_ID
    of_task = {key.removeprefix("config:") for key in keys_of(task)}
    if not of_task or not of_task <= {key.removeprefix("config:") for key in keys_of(by)}:
        return by, task, False
    others = [key for key in keys if not (isinstance(key, str) and key.removeprefix("config:") in of_task)]
    return others[0] if len(others) == 1 else others or None, task, True


def _along(points: Points) -> Array:
    return points.steps if points.micros is None else points.micros


def _largest(study: Study[Points], line: Line) -> int:
    return max(int(_along(study.by_member[place][line.team]).max()) for seed in line.seeds for place in seed.places)


def _curve(study: Study[Points], line: Line, ends: Array, bootstrap: Bootstrap) -> _Curve:
    """`ends` has the last step or microsecond of each bin."""
    is_record = study.measure.is_record

    def means_then_final(points: Points) -> Array:
        sums = Sums.of(np.searchsorted(ends, _along(points)), points.values, len(ends))
        final = sums.best() if is_record else points.final()
        return np.append(sums.means(is_record), final if np.isfinite(final) else np.nan)

    values, tasks = study.of_seeds(line, means_then_final), grouped(line.tasks)
    has_task = np.column_stack([~np.isnan(values[:, places]).all(axis=1) for places in tasks.values()])
    present = has_task.sum(axis=1)
    is_whole = present == len(tasks)
    # A statistic of the other tasks alone would look like a rise or a fall of the suite's.
    is_partial = ((present > 0) & ~is_whole)[:-1]
    lacking = [task for task, has in zip(tasks, has_task[:-1][is_partial].T, strict=True) if not has.all()]
    bins = np.flatnonzero(is_whole[:-1])
    estimates = study.estimates(line, values[bins], bootstrap) if len(bins) else None
    # The last bin would hold only the seeds that ran longest.
    final = float(study.estimates(line, values[-1:], bootstrap).value[0]) if is_whole[-1] else None
    return _Curve(bins, estimates, final, int(is_partial.sum()), lacking)


def _warn_of_partial_bins(found: Sequence[_Curve]) -> None:
    if count := sum(curve.partial_bins for curve in found):
        tasks = listed(list(grouped([task for curve in found for task in curve.lacking])))
        warn(
            f"bins in which a task has no value are left out of the suite's curves: {count:,}, for want of {tasks}; "
            "pass fewer bins, or add the task to by for a panel each"
        )

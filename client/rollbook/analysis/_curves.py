"""Learning curves and final scores, over seeds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbook._base.arguments import check_choice, check_count
from rollbook._base.errors import BadQuery, warn
from rollbook._columns.column import Array
from rollbook._measures.envs import value_name
from rollbook._measures.measures import Measure, Points
from rollbook._reading.stored_run import StoredRun
from rollbook.analysis._arguments import check_runs, check_share
from rollbook.analysis._bins import Sums, bands, final_value, lines
from rollbook.analysis._bootstrap import STATS, Bootstrap, Estimates
from rollbook.analysis._captions import Caption, with_captions, with_value_names
from rollbook.analysis._groups import Label, grouped, label_type
from rollbook.analysis._study import Study

_Key = str | Sequence[str] | None
_MOST_BINS = 1_000_000


class _LineRows(NamedTuple):
    """The rows of one experiment and team."""

    experiment: int
    team: str | None
    across: Array | list[str]  # the steps, or the names of the statistics
    estimates: Estimates


def curves(
    runs: Iterable[StoredRun],
    *,
    metric: str = "score",
    phase: str = "train",
    by: _Key = "group",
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

    It holds 16 bytes in memory for each value of each run.

    Args:
        metric: `score`, `length`, a logged name, `info:<key>` for an episode's sum of that info, or `team:reward`,
            `team:top_reward` or `team:win_rate`, which add the column `team`. `log:<name>` is always a logged name.
        phase: Whose episodes count. Logged values have no phase.
        by: What makes runs seeds of one experiment: `group`, `name`, `run`, `project`, `user`, a config key (nested
            ones as `a/b`), a list of these, or None for all runs together. Runs without a group go by their name and
            their config, apart from its seeds. Different env ids never share a line, and nor do scores and transformed
            rewards. A warning names any other config keys in which the runs of a line differ.
        stat: `iqm` (the mean without the lowest and the highest quarter), `mean` or `median`.
        ci: The interval's confidence.
        seed, resamples: Of the bootstrap.

    Raises:
        RollbookError: No run has that logged name or info key, that phase, or that config key.
    """
    runs, measure = check_runs(runs), Measure.of(metric, phase)
    if (bins := check_count(bins, "bins", least=1)) > _MOST_BINS:
        raise ValueError(f"bins must be at most {_MOST_BINS:,}, not {bins:,}")
    bootstrap = _bootstrap(stat, ci, resamples, seed)
    study = Study(runs, measure, by, None, keep=lambda points: points)

    largest = max((int(points.steps.max()) for own in study.by_member for points in own.values()), default=0)
    # In whole numbers, so that rounding never moves a step that lies on an edge.
    last_steps = np.array([largest * edge // bins for edge in range(1, bins + 1)])
    edges = np.array([largest * edge / bins for edge in range(1, bins + 1)])
    sums = [
        {team: Sums.of(np.searchsorted(last_steps, steps), values, bins) for team, (steps, values) in by_team.items()}
        for by_team in study.by_member
    ]
    parts, captions = [], list(study.captions)
    for group, team, places, filled, estimates in bands(
        sums, (one.places for one in study.experiments), bootstrap, measure.is_record
    ):
        finals = (sums[at][team].best() if measure.is_record else study.by_member[at][team].final() for at in places)
        line = (team, len(places), final_value(finals, bootstrap))
        captions[group] = captions[group]._replace(finals=[*captions[group].finals, line])
        parts.append(_LineRows(group, team, edges[filled], estimates))
    return _table(study, pa.field("step", pa.float64()), parts, captions, by, stat=stat, ci=ci)


def compare(
    runs: Iterable[StoredRun],
    *,
    metric: str = "score",
    phase: str = "train",
    by: _Key = "group",
    task: _Key = None,
    last: float = 0.1,
    ci: float = 0.95,
    seed: int = 0,
    resamples: int = 50_000,
    normalize: Mapping[Any, tuple[float, float]] | None = None,
) -> pa.Table:
    """Where each group of runs ends: `group`, `stat`, `value`, `low`, `high` and `n_runs`, sorted.

    Each run gives its mean over the `last` share of its own clock, up to its last value. There is a row for each of
    the `iqm`, `mean` and `median` over a group's runs. Other arguments, and what is left out, are as in `curves`.

    Args:
        task: What tells tasks apart, in the terms of `by`, or `env_id`. A group then spans its tasks: the `iqm` is over
            all its runs, and the `mean` and the `median` are over the tasks' means. Runs are resampled within their
            task. If no task has two runs, `low` and `high` are null.
        normalize: For each task, the scores that count as 0 and as 1, such as a random policy's and a human's.
    """
    runs, measure = check_runs(runs), Measure.of(metric, phase)
    if measure.is_record:
        raise BadQuery("team:top_reward is the best of a curve's bins, so only curves has it; compare team:reward")
    share = Fraction(str(check_share(last, "last", may_be_all=True)))  # as it was written: 0.1 is a tenth
    bootstraps = [_bootstrap(stat, ci, resamples, seed) for stat in STATS]

    def final(points: Points) -> float | None:
        return mean if math.isfinite(mean := points.final(share)) else None

    study = Study(runs, measure, by, task, keep=final)
    scales = _scales(normalize, study.tasks)
    numbers = {label: number for number, label in enumerate(grouped(study.tasks))}
    parts, mixes = [], set()
    for group, team, places in lines(study.by_member, (one.places for one in study.experiments)):
        # A run is one seed of a task, however many envs it played there.
        seeds: dict[tuple[StoredRun, int], list[float]] = {}
        for place in places:
            value = (study.by_member[place][team] - scales[place][0]) / scales[place][1]
            seeds.setdefault((study.members[place].run, numbers[study.tasks[place]]), []).append(value)
        values, tasks = np.array([sum(own) / len(own) for own in seeds.values()]), np.array([at for _, at in seeds])
        mixes.add(frozenset(tasks.tolist()))
        for one in bootstraps:
            estimates = one.of_rows(values[None]) if task is None else one.of_tasks(values, tasks)
            parts.append(_LineRows(group, team, [one.stat], estimates))
    if len(mixes) > 1:
        warn("the groups were not all run on the same tasks, so their statistics are not comparable")
    across = pa.field("stat", pa.string())
    return _table(study, across, parts, study.captions, by, ci=ci, scale="" if normalize is None else "normalized")


def _bootstrap(stat: Any, ci: Any, resamples: Any, seed: Any) -> Bootstrap:
    stat, ci = check_choice(stat, "stat", STATS), check_share(ci, "ci", may_be_all=False)
    return Bootstrap(stat, ci, check_count(resamples, "resamples", least=2), check_count(seed, "seed"))


def _scales(normalize: Any, tasks: Sequence[Label]) -> list[tuple[float, float]]:
    """For each run, what to take from its score, and what to divide the rest by."""
    if normalize is None:
        return [(0.0, 1.0)] * len(tasks)
    if not isinstance(normalize, Mapping):
        raise TypeError(f"normalize must map each task to two scores, and is of type {type(normalize).__name__}")
    if None in tasks:
        raise ValueError("normalize has scores by task; pass task= too, with the config key that names it")
    scales = {}
    for task in dict.fromkeys(tasks):
        try:
            zero, one = map(float, normalize[task])
        except (KeyError, TypeError, ValueError):
            zero = one = math.nan
        if not math.isfinite(one - zero) or one == zero:
            raise ValueError(f"normalize needs two different scores for the task {task!r}: those that count as 0 and 1")
        scales[task] = zero, one - zero
    return [scales[task] for task in tasks]


def _table(
    study: Study[Any],
    across: pa.Field,
    parts: Sequence[_LineRows],
    captions: Sequence[Caption],
    by: Any,
    **described: Any,
) -> pa.Table:
    """`described` tells `plot` what to write on the axes."""
    measure, labels = study.measure, [one.label for one in study.experiments]
    fields = [("group", label_type(labels)), *[("team", pa.string())] * (measure.kind == "team"), across]
    fields += [("value", pa.float64()), ("low", pa.float64()), ("high", pa.float64()), ("n_runs", pa.int64())]
    schema = pa.schema(fields)
    batches = [_batch(schema, labels[part.experiment], part) for part in parts]
    kinds = [study.is_transformed(part.experiment) for part in parts]
    is_transformed = np.repeat(np.array(kinds, bool), np.array([batch.num_rows for batch in batches], int))
    table = pa.Table.from_batches(batches, schema).combine_chunks()
    table = with_value_names(table, measure.label, ~is_transformed, is_transformed)
    described |= {"metric": value_name(measure.label, kinds), "by": by if isinstance(by, str) else ""}
    return with_captions(table, captions, phase="" if measure.kind == "log" else measure.phase, **described)


def _batch(schema: pa.Schema, group: Label, rows: _LineRows) -> pa.RecordBatch:
    value, low, high, n_runs = rows.estimates
    columns = {
        "group": [group] * len(value),
        "team": [rows.team] * len(value),
        "step": rows.across,
        "stat": rows.across,
    }
    figures = {"value": value, "low": pa.array(low, mask=np.isnan(low)), "high": pa.array(high, mask=np.isnan(high))}
    return pa.RecordBatch.from_pydict({**columns, **figures, "n_runs": n_runs}, schema)

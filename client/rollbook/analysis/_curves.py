"""Learning curves and final scores, over seeds."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._errors import BadQuery, NotFound, warn
from rollbook._formats.column import Array
from rollbook._reading.stored_run import StoredRun, listed
from rollbook._recording.arguments import check_choice, check_count
from rollbook.analysis._arguments import check_runs, check_share
from rollbook.analysis._bins import Sums, bands, lines
from rollbook.analysis._bootstrap import STATS, Bootstrap, Estimates
from rollbook.analysis._groups import Label, group_labels, grouped, label_type
from rollbook.analysis._measures import Measure, Points, read, united
from rollbook.analysis._threads import for_each

_Key = str | Sequence[str] | None
_MOST_BINS = 1_000_000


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
    superseded and interrupted episodes, and, with a warning, values that are not finite. `low` and `high` bound the
    percentile bootstrap interval from resampling those runs; with one run they are null.

    Args:
        metric: `score`, `length`, a logged name, `info:<key>` for an episode's sum of that info, or `team:reward`,
            `team:top_reward` or `team:win_rate`, which add the column `team`. `log:<name>` is always a logged name.
        phase: Whose episodes count. Logged values have no phase.
        by: What makes runs seeds of one experiment: `group` (without one, a run's name), `name`, `run`, `project`,
            `user`, a config key (nested ones as `a/b`), a list of these, or None for all runs together.
        stat: `iqm` (the mean without the lowest and the highest quarter), `mean` or `median`.
        ci: The interval's confidence.
        seed, resamples: Of the bootstrap.

    Raises:
        RollbookError: No run has that logged name or info key, that phase, or that config key.
    """
    runs, measure = check_runs(runs), Measure.of(metric, phase)
    if (bins := check_count(bins, "bins", least=1)) > _MOST_BINS:
        raise ValueError(f"bins must be at most {_MOST_BINS:,}, not {bins:,}")
    bootstrap, labels = _bootstrap(stat, ci, resamples, seed), group_labels(runs, by)
    readings = for_each(runs, lambda run: read(run, measure))
    _report(runs, measure, [bool(one.by_team) for one in readings], [one.nonfinite for one in readings])

    largest = max((int(points.steps.max()) for one in readings for points in one.by_team.values()), default=0)
    # In whole numbers, so that rounding never moves a step that lies on an edge.
    last_steps = np.array([largest * edge // bins for edge in range(1, bins + 1)])
    edges = np.array([largest * edge / bins for edge in range(1, bins + 1)])
    by_run = [
        {team: Sums.of(np.searchsorted(last_steps, steps), values, bins) for team, (steps, values) in by_team.items()}
        for by_team, _ in readings
    ]
    schema = _schema(measure, labels, pa.field("step", pa.float64()), by=by, stat=stat, ci=ci)
    found = bands(by_run, labels, bootstrap, measure.is_record)
    parts = (_rows(schema, band.group, band.team, edges[band.bins], band.estimates) for band in found)
    return pa.Table.from_batches(parts, schema).combine_chunks()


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
        task: What tells tasks apart, in the terms of `by`. The bootstrap is then stratified: runs are resampled
            within their task. If no task has two runs, `low` and `high` are null.
        normalize: For each task, the scores that count as 0 and as 1, such as a random policy's and a human's.
    """
    runs, measure = check_runs(runs), Measure.of(metric, phase)
    if measure.is_record:
        raise BadQuery("team:top_reward is the best of a curve's bins, so only curves has it; compare team:reward")
    share = Fraction(str(check_share(last, "last", may_be_all=True)))  # as it was written: 0.1 is a tenth
    bootstraps = [_bootstrap(stat, ci, resamples, seed) for stat in STATS]
    labels, tasks = group_labels(runs, by), group_labels(runs, task, "task")
    if task is not None and None in tasks:
        lacking = listed([run.name for run, own in zip(runs, tasks, strict=True) if own is None])
        raise BadQuery(f"these runs have no {task!r}, and so no task: {lacking}; leave them out")
    scales = _scales(normalize, tasks)

    def final(run: StoredRun) -> tuple[dict[str | None, float], int]:
        reading = read(run, measure)
        means = {team: _final_mean(points, share) for team, points in reading.by_team.items()}
        return {team: mean for team, mean in means.items() if math.isfinite(mean)}, reading.nonfinite

    finals = for_each(runs, final)
    _report(runs, measure, [bool(means) for means, _ in finals], [nonfinite for _, nonfinite in finals])
    strata = {label: number for number, label in enumerate(grouped(tasks))}
    shown = f"normalized {measure.label}" if normalize is not None else measure.label
    schema = _schema(measure, labels, pa.field("stat", pa.string()), by=by, ci=ci, metric=shown)
    parts, mixes = [], set()
    for group, team, places in lines([means for means, _ in finals], labels):
        values = np.array([(finals[place][0][team] - scales[place][0]) / scales[place][1] for place in places])
        own = np.array([strata[tasks[place]] for place in places])
        mixes.add(frozenset(own.tolist()))
        parts += [_rows(schema, group, team, [one.stat], one.of_strata(values, own)) for one in bootstraps]
    if len(mixes) > 1:
        warn("the groups were not all run on the same tasks, so their statistics are not comparable")
    return pa.Table.from_batches(parts, schema).combine_chunks()


def _bootstrap(stat: Any, ci: Any, resamples: Any, seed: Any) -> Bootstrap:
    stat, ci = check_choice(stat, "stat", STATS), check_share(ci, "ci", may_be_all=False)
    return Bootstrap(stat, ci, check_count(resamples, "resamples", least=2), check_count(seed, "seed"))


def _final_mean(points: Points, share: Fraction) -> float:
    largest = int(points.steps.max())
    after = math.floor(largest * (1 - share)) if share < 1 and largest else -1
    with np.errstate(all="ignore"):
        return float(points.values[points.steps > after].mean())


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


def _report(runs: Sequence[StoredRun], measure: Measure, has_values: list[bool], nonfinite: list[int]) -> None:
    """Warn of what is left out, and raise if nothing was found because a name is wrong."""
    if total := sum(nonfinite):
        names = listed([run.name for run, count in zip(runs, nonfinite, strict=True) if count])
        warn(f"NaN or infinite values of {measure.label!r} are left out: {total:,} in {names}")
    if any(has_values) and not all(has_values):
        names = listed([run.name for run, has in zip(runs, has_values, strict=True) if not has])
        warn(f"these runs have no value of {measure.label!r}, and are left out: {names}")
    if total or any(has_values) or not runs:
        return
    offer = united(runs)
    if measure.kind != "log" and offer.phases and measure.phase not in offer.phases:
        raise NotFound(f"no run has a completed episode in phase {measure.phase!r}; they have {listed(offer.phases)}")
    if measure.key not in {"log": offer.logged, "info": offer.infos}.get(measure.kind, [measure.key]):
        metric = measure.key if measure.kind == "log" else f"info:{measure.key}"
        choices = ["score", "length", *offer.logged, *(f"info:{key}" for key in offer.infos)]
        near = difflib.get_close_matches(metric, choices) or choices
        raise NotFound(f"no run has the metric {metric!r}; they have {listed(near)}")


def _schema(measure: Measure, labels: Sequence[Label], across: pa.Field, **described: Any) -> pa.Schema:
    """The metadata tells `plot` what to write on the axes."""
    fields = [("group", label_type(labels)), *[("team", pa.string())] * (measure.kind == "team"), across]
    fields += [("value", pa.float64()), ("low", pa.float64()), ("high", pa.float64()), ("n_runs", pa.int64())]
    described = {"metric": measure.label} | described
    described["by"] = described["by"] if isinstance(described["by"], str) else ""
    return pa.schema(fields, {f"rollbook.{name}": str(value) for name, value in described.items()})


def _rows(
    schema: pa.Schema, group: Label, team: str | None, across: Array | list[str], estimates: Estimates
) -> pa.RecordBatch:
    value, low, high, n_runs = estimates
    columns = {"group": [group] * len(value), "team": [team] * len(value), "step": across, "stat": across}
    figures = {"value": value, "low": pa.array(low, mask=np.isnan(low)), "high": pa.array(high, mask=np.isnan(high))}
    return pa.RecordBatch.from_pydict({**columns, **figures, "n_runs": n_runs}, schema)

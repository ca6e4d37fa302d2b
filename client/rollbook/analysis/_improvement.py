"""The probability that a run of one group ends above a run of another."""

import itertools
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from rollbook._base.errors import BadQuery, warn
from rollbook._columns.column import Array
from rollbook._reading.stored_run import StoredRun, listed
from rollbook.analysis._arguments import check_bootstrap
from rollbook.analysis._bootstrap import Bootstrap, Estimates
from rollbook.analysis._finals import Finals, final_scores, strata
from rollbook.analysis._groups import Key, label_type
from rollbook.analysis._normalization import Normalize
from rollbook.analysis._tables import ESTIMATES, Rows, estimate_columns, table_of


def probability_of_improvement(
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
) -> pa.Table:
    """A row for each ordered pair of groups: `group`, `other`, `value`, `low`, `high`, `n_runs` and `n_other`, sorted.

    `value` is the probability that a run of `group` ends above a run of `other` in the same task, averaged over the
    tasks. A tie counts half. The two groups are resampled independently, each within its tasks. For a metric of teams,
    a team is set against the same team of the other group. The arguments are those of `compare`.

    Raises:
        RollbookError: There are not two groups, or a group lacks a task that another has.
    """
    bootstrap = check_bootstrap("mean", ci, resamples, seed)
    study, finals = final_scores(runs, metric, phase, by, task, last, normalize)
    study.require_same_tasks([line for line, _ in finals])
    labels = [one.label for one in study.experiments]
    pairs = [(one, other) for one, other in itertools.combinations(finals, 2) if one.line.team == other.line.team]
    if finals and not pairs:
        found = listed(list(dict.fromkeys(labels[line.experiment] for line, _ in finals)))
        alike = " with the same team" if study.measure.kind == "team" else ""
        raise BadQuery(f"a probability of improvement needs two groups{alike}, and the runs make {found}; check by")
    envs = {study.members[place].env.id for line, _ in finals for seed in line.seeds for place in seed.places} - {None}
    if task is None and len(envs) > 1:
        names = listed(sorted(map(str, envs)))
        warn(f"scores of different envs are set against each other: {names}; for a suite, pass task='env_id'")
    parts = []
    for one, other in pairs:
        for (first, second), figures in zip(((one, other), (other, one)), _both(one, other, bootstrap), strict=True):
            value, low, high = figures[:, None]
            columns = estimate_columns(Estimates(value, low, high, np.array([len(first.values)])))
            columns |= {"other": [labels[second.line.experiment]], "n_other": [len(second.values)]}
            parts.append(Rows(first.line, columns, second.line))
    parts.sort(key=lambda rows: (rows.line.experiment, rows.line.team or ""))
    return table_of(study, [("other", label_type(labels)), *ESTIMATES, ("n_other", pa.int64())], parts, ci=ci)


def _both(one: Finals, other: Finals, bootstrap: Bootstrap) -> Array:
    """The value, low and high for `one` over `other`, and the same for `other` over `one`, from the same resamples."""
    ours, theirs = list(one.by_task().values()), list(other.by_task().values())
    places = strata(list(map(len, ours + theirs)))
    tasks = list(zip(ours, theirs, places[: len(ours)], places[len(ours) :], strict=True))
    pairs = np.array([len(x) * len(y) for x, y, _, _ in tasks])

    def probabilities(counts: Array) -> Array:
        wins = np.empty((len(counts), len(tasks)))
        for at, (x, y, of_x, of_y) in enumerate(tasks):
            lower = np.pad(np.cumsum(counts[:, of_y], axis=1), ((0, 0), (1, 0)))
            beaten = (lower[:, np.searchsorted(y, x, "left")] + lower[:, np.searchsorted(y, x, "right")]) / 2
            wins[:, at] = (counts[:, of_x] * beaten).sum(axis=1)
        return np.column_stack([(own / pairs).mean(axis=1) for own in (wins, pairs - wins)])

    return bootstrap.of_counts(places, probabilities).T

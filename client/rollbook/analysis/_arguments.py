"""Checks of what an analysis is given."""

from collections.abc import Iterable, Iterator
from typing import Any

from rollbook._base.arguments import check_choice, check_count, check_share
from rollbook._reading.rollout import Rollout
from rollbook._reading.stored_run import StoredRun, without_damaged
from rollbook.analysis._bootstrap import STATS, Bootstrap


def check_run(run: Any) -> None:
    if not isinstance(run, StoredRun):
        raise TypeError(f"run must be a stored run, not {type(run).__name__}; pass rollbook.open(url).run(id_or_name)")


def check_runs(runs: Any) -> list[StoredRun]:
    """One run or a collection of them, as a list that has each once, and none that is damaged."""
    runs = [runs] if isinstance(runs, StoredRun) else runs
    if isinstance(runs, str) or not isinstance(runs, Iterable):
        raise TypeError(f"runs must be stored runs, not {type(runs).__name__}; pass rollbook.open(url).runs()")
    found = {}
    for run in runs:
        if not isinstance(run, StoredRun):
            raise TypeError(f"runs holds a value of type {type(run).__name__}; pass rollbook.open(url).runs()")
        # Two stores may each have a run of one id, and those did not start together.
        found[run.project, run.id, run.started_at] = run
    return without_damaged(list(found.values()))


def check_bootstrap(stat: Any, ci: Any, resamples: Any, seed: Any) -> Bootstrap:
    stat, ci = check_choice(stat, "stat", STATS), check_share(ci, "ci", may_be_all=False)
    return Bootstrap(stat, ci, check_count(resamples, "resamples", least=2), check_count(seed, "seed"))


def check_rollouts(rollouts: Any) -> Iterator[Rollout]:
    """Raises `TypeError`: at once if `rollouts` is no collection, or else on reaching an item that is no rollout."""

    def checked(item: Any) -> Rollout:
        if not isinstance(item, Rollout):
            raise TypeError(f"rollouts holds a value of type {type(item).__name__}; pass run.rollouts()")
        return item

    if isinstance(rollouts, (Rollout, str)) or not isinstance(rollouts, Iterable):
        raise TypeError(f"rollouts must be a collection, not {type(rollouts).__name__}; pass run.rollouts() or a list")
    return map(checked, rollouts)

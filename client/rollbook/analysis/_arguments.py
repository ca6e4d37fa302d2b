"""Checks of what an analysis is given."""

from collections.abc import Iterable, Iterator
from typing import Any

from rollbook._reading.rollout import Rollout
from rollbook._reading.stored_run import StoredRun


def check_run(run: Any) -> None:
    if not isinstance(run, StoredRun):
        raise TypeError(f"run must be a stored run, not {type(run).__name__}; pass rollbook.open(url).run(id_or_name)")


def check_rollouts(rollouts: Any) -> Iterator[Rollout]:
    """Raises `TypeError`: at once if `rollouts` is no collection, or else on reaching an item that is no rollout."""

    def checked(item: Any) -> Rollout:
        if not isinstance(item, Rollout):
            raise TypeError(f"rollouts holds a value of type {type(item).__name__}; pass run.rollouts()")
        return item

    if isinstance(rollouts, (Rollout, str)) or not isinstance(rollouts, Iterable):
        raise TypeError(f"rollouts must be a collection, not {type(rollouts).__name__}; pass run.rollouts() or a list")
    return map(checked, rollouts)

"""Works on several runs or lines at once. Decoding, sorting and waiting for a store all free the GIL."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollbook._base.errors import Damaged
from rollbook._reading.stored_run import StoredRun, warn_of_damaged

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_THREADS = 8


def for_each(items: Iterable[_Item], work: Callable[[_Item], _Result]) -> list[_Result]:
    """The results in order. After an error or Ctrl-C, no more work is begun."""
    pool = ThreadPoolExecutor(min(_MOST_THREADS, 2 * (os.cpu_count() or 1)), "rollbook-analysis")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def for_each_sound(runs: Sequence[StoredRun], work: Callable[[StoredRun], _Result]) -> dict[StoredRun, _Result]:
    """As `for_each`, by run. One that turns out to be damaged is left out with a warning, unless none would be left."""

    def attempt(run: StoredRun) -> _Result | Damaged:
        try:
            return work(run)
        except Damaged as error:
            return error

    found = dict(zip(runs, for_each(runs, attempt), strict=True))
    damaged = {run: result for run, result in found.items() if isinstance(result, Damaged)}
    if damaged and len(damaged) == len(found):
        raise damaged[runs[0]]
    warn_of_damaged(list(damaged))
    return {run: result for run, result in found.items() if not isinstance(result, Damaged)}

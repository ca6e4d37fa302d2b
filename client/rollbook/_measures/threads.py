"""Works on several runs or lines at once. Decoding, sorting and waiting for a store all free the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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

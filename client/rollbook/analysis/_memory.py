"""Remembers what has been worked out about runs that have ended."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from rollbook._reading.stored_run import StoredRun, state_name, summary_of, version_of

_ENTRY_BYTES = 1024  # about what a key and its objects take
_Result = TypeVar("_Result")


class RunMemory:
    """It forgets what was used longest ago, to stay within `size_bytes`. Many threads may use one."""

    def __init__(self, size_bytes: int) -> None:
        self._spare_bytes = size_bytes
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def remembered(
        self, run: StoredRun, question: Hashable, answer: Callable[[], _Result], size: Callable[[_Result], int]
    ) -> _Result:
        """`run` must be freshly listed, for that tells whether it has changed."""
        summary = summary_of(run)
        if state_name(summary) == "running":
            return answer()
        key = (run.project, run.id, version_of(summary), question)
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                kept: _Result = self._kept[key][0]
                return kept
        found = answer()
        with self._lock:
            if key not in self._kept:
                self._kept[key] = found, size(found) + _ENTRY_BYTES
                self._spare_bytes -= self._kept[key][1]
            while self._spare_bytes < 0 and self._kept:
                self._spare_bytes += self._kept.popitem(last=False)[1][1]
        return found

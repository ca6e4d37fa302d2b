"""What one writer has changed in its run's config."""

from collections.abc import Mapping
from typing import Any

from rollbook._base.times import now_micros
from rollbook._columns import codec
from rollbook.v1 import runs_pb2


class ConfigUpdates:
    """Any thread may `add`, and the background worker calls `take`. Only the latest value of each key is kept."""

    def __init__(self) -> None:
        self._latest: dict[Any, tuple[int, Any]] = {}  # by key, the time and the value
        self._has_news = False

    def add(self, entries: Mapping[Any, Any]) -> None:
        now = now_micros()
        self._latest.update({key: (now, value) for key, value in entries.items()})
        self._has_news = True

    def take(self) -> runs_pb2.ConfigUpdates | None:
        """All updates so far, if there has been one since the last call."""
        if not self._has_news:
            return None
        self._has_news = False
        by_time: dict[int, dict[Any, Any]] = {}
        for key, (time, value) in self._latest.copy().items():
            by_time.setdefault(time, {})[key] = value
        updates = (runs_pb2.ConfigUpdate(time_micros=time, values=codec.dumps(own)) for time, own in by_time.items())
        return runs_pb2.ConfigUpdates(updates=updates)

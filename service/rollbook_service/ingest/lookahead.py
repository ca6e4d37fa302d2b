"""Lets an idle worker encode a busy writer's next segments, since one writer's flushes have to take turns."""

import contextlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from rollbook.v1 import runs_pb2
from rollbook_service.ingest.flush import Encoded, encode_segment

_MOST_SEGMENTS = 3  # counted from the oldest that waits; it bounds the memory that encoded parts hold


class Lookahead:
    """For one journal. Call its methods under one lock, and its tasks outside that."""

    def __init__(self) -> None:
        self.encoding: set[Path] = set()
        self._encoded: dict[Path, Encoded | None] = {}

    def task(self, writer: runs_pb2.Writer, waiting: Iterable[Path]) -> Callable[[], None] | None:
        """What encodes the next of `waiting` that nobody has begun. The oldest is left to the flush."""
        paths = (path for path in islice(waiting, 1, _MOST_SEGMENTS) if path not in self.encoding)
        if (path := next((path for path in paths if path not in self._encoded), None)) is None:
            return None
        self.encoding.add(path)

        def encode() -> None:
            self._encoded[path] = None
            with contextlib.suppress(Exception):  # the flush then does the work itself, and reports what is wrong
                self._encoded[path] = encode_segment(writer, path)
            self.encoding.remove(path)

        return encode

    def take(self, path: Path) -> Encoded | None:
        return self._encoded.pop(path, None)

"""Lets an idle worker encode a busy writer's next segments, since one writer's flushes have to take turns."""

import contextlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from rollbook.v1 import runs_pb2
from rollbook_service.ingest.flush import Encoded, encode_segment
from rollbook_service.memory import Pool

_MOST_SEGMENTS = 3  # counted from the oldest that waits


class Lookahead:
    """For one journal. Call `task` under one lock, and what it returns outside that."""

    def __init__(self) -> None:
        self.encoding: set[Path] = set()
        self._encoded: dict[Path, Encoded | None] = {}

    @property
    def size_bytes(self) -> int:
        return sum(len(part.data) for one in list(self._encoded.values()) if one for part in one.parts)

    def task(
        self, writer: runs_pb2.Writer, waiting: Iterable[tuple[Path, int]], memory: Pool
    ) -> Callable[[], None] | None:
        """What encodes the next of `waiting` that nobody has begun, if there is the memory that each comes with.

        The oldest is left to the flush.
        """
        fresh = (one for one in islice(waiting, 1, _MOST_SEGMENTS) if one[0] not in {*self.encoding, *self._encoded})
        if (found := next(fresh, None)) is None or (grant := memory.claim_now(found[1])) is None:
            return None
        self.encoding.add(path := found[0])

        def encode() -> None:
            self._encoded[path] = None
            with (
                grant,
                contextlib.suppress(Exception),
            ):  # the flush then does the work itself, and reports what is wrong
                self._encoded[path] = encode_segment(writer, path)
            self.encoding.remove(path)

        return encode

    def take(self, path: Path) -> Encoded | None:
        return self._encoded.pop(path, None)

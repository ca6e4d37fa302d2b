"""Decides how many calls a recorder may add before it next looks at its backlog, and when a batch is sealed early."""

import time
from typing import Any

from rollbook._base.limits import MIB
from rollbook._capture.sizes import size_of
from rollbook._capture.stream import Stream
from rollbook._episodes.events import Reset
from rollbook._writer.pacing import LOOK_SECONDS
from rollbook._writer.writer import Writer

_SEAL_BYTES = 3 * MIB  # as recorded. Less would cost more for each step, and more would not fit the cache
_BACKLOG_BYTES = 32 * MIB  # beyond this the loop waits for the worker, though never for the network
_MOST_ROOM = 2000
_LEAST_TURN_SECONDS = 0.0025  # a loop that has run for less since its last look does not give way
_LARGE_CALL_BYTES = 16_384
_ENTRY_BYTES = 300  # what an entry of a dict or a list takes as Python objects, until it has become a column
_ENTRIES_SECONDS = 0.2  # enough to make a batch of such entries. A loop that went on sooner would hold a second batch


class Pacer:
    def __init__(self, seal_entries: float) -> None:
        """So many entries of dicts and lists make a batch, whatever their bytes."""
        self.observed: Any = None  # the latest observation that came in a call of its own
        self.reset_bytes = 0  # of images since the last look. That of a new level may weigh far more than any step's
        self._seal_entries = seal_entries
        self._call_size = (0, 0)  # of a step, as `size_of` gives it
        self._unsealed_bytes = 0
        self._room = 1
        self._looked_at = time.monotonic()

    def next_room(self, writer: Writer, stream: Stream) -> int:
        """Once the last room is used up. It may wait for the worker, or let it have the GIL."""
        row, aside = stream.buffer.latest()
        if row is not None and not (aside and isinstance(aside[0], Reset)):
            size, entries = size_of((*(aside or ()), self.observed))
            self._call_size = len(row) + size, entries
        call_bytes, entries = self._call_size
        elapsed = time.monotonic() - self._looked_at
        if call_bytes:
            call_bytes, self.reset_bytes = call_bytes + self.reset_bytes // self._room, 0
            stream.chunk_calls = _SEAL_BYTES * 9 // 8 // call_bytes + 1
        waiting = len(stream.buffer.aside)
        if stream.buffer.held_bytes + waiting * (call_bytes + entries * _ENTRY_BYTES) >= _BACKLOG_BYTES:
            has_waited = bool(writer.call(writer.seal))
        elif waiting * entries >= self._seal_entries and not writer.owes_seal:
            self._unsealed_bytes = 0
            has_waited = writer.seal_soon(is_copying=False, most_seconds=_ENTRIES_SECONDS)
        else:
            has_waited = self._seal_if_full(writer, self._room, call_bytes)
        if elapsed >= _LEAST_TURN_SECONDS and not has_waited:  # the loop keeps at least a fifth of the time
            writer.give_way(min(4 * elapsed, LOOK_SECONDS), to_copies=call_bytes >= _LARGE_CALL_BYTES)
        by_time = int(self._room * writer.look_seconds / max(elapsed, 1e-6))
        # Until there is a step to measure, the recorder comes back after each call.
        self._room = max(1, min(_SEAL_BYTES // 8 // call_bytes, by_time, _MOST_ROOM)) if call_bytes else 1
        self._looked_at = time.monotonic()
        return self._room

    def after_block(self, writer: Writer, stream: Stream, size: int) -> None:
        """Once a block of that many bytes has been added."""
        if len(stream.buffer.aside) * size >= _BACKLOG_BYTES:
            writer.call(writer.seal)
        else:
            self._seal_if_full(writer, 1, size)

    def _seal_if_full(self, writer: Writer, calls: int, call_bytes: int) -> bool:
        """Returns whether it waited."""
        self._unsealed_bytes += calls * call_bytes
        if self._unsealed_bytes < _SEAL_BYTES:
            return False
        self._unsealed_bytes = 0
        return writer.seal_soon(is_copying=call_bytes >= _LARGE_CALL_BYTES)

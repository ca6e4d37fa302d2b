"""Keeps each batch until it is acknowledged: in memory at first, and then in the spool."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rollbook._base.limits import MIB
from rollbook._protocol.splice import Pieces
from rollbook._transport.declarations import Declarations
from rollbook._transport.spool import Spool
from rollbook.v1 import runs_pb2, service_pb2

MEMORY_BYTES = 64 * MIB
SPOOL_BYTES = 10 * 1024 * MIB
UNREADABLE = "batches damaged in the spool"
_SPILL_BYTES = 4 * MIB  # written and synced at a time


class _SealedBatch(NamedTuple):
    number: int
    payload: bytes
    sealed_at: float


def batch_header(number: int, status: runs_pb2.WriterStatus | None) -> bytes:
    """Serialised protobuf messages merge when they are joined, so a batch is its messages followed by this."""
    return service_pb2.RecordRequest(batch=service_pb2.Batch(number=number, status=status)).SerializeToString()


class Outbox:
    """One thread puts and spills, one sends, and any may wait."""

    def __init__(self, spool: Spool, spool_bytes: int = SPOOL_BYTES) -> None:
        self.spool = spool
        self.last = spool.last  # the number of the newest batch
        # Damage may hide where the spool begins. The store's welcome says what it has.
        self.acknowledged = 0 if spool.damage else max(spool.first - 1, 0)
        self.ended = False  # the newest batch is the writer's last
        self.flushed = False  # and the store has made Parquet of everything
        self.spool_error: OSError | None = None
        self.unreadable: set[int] = set()  # the batches that were due and that the spool no longer had
        self.declarations = Declarations()
        self._status = runs_pb2.WriterStatus()  # of the newest batch
        self._spool_bytes = spool_bytes
        self._memory: deque[_SealedBatch] = deque()  # all of these are newer than what the spool holds
        self._memory_bytes = 0
        self._with_files: deque[tuple[int, int]] = deque()  # each such batch that is not acknowledged, and its share
        self._file_bytes = 0
        self._changed = threading.Condition()
        self._spool_lock = threading.RLock()  # apart from `_changed`, so that nobody waits for the disk to ask
        self._closed = False

    @property
    def is_full(self) -> bool:
        """For steps. Files have an allowance of their own, so that a large one cannot crowd steps out."""
        return self.spool.size_bytes - self._file_bytes >= self._spool_bytes or self._memory_bytes > MEMORY_BYTES

    @property
    def is_full_of_files(self) -> bool:
        return self._file_bytes >= self._spool_bytes

    @property
    def memory_bytes(self) -> int:
        return self._memory_bytes

    @property
    def in_memory(self) -> int:
        """The number of batches that would be lost with the process."""
        return len(self._memory)

    def put(self, messages: Pieces, status: runs_pb2.WriterStatus, file_bytes: int = 0) -> None:
        """Number a batch, and keep it."""
        payload = b"".join((*messages, batch_header(self.last + 1, status)))
        with self._changed:
            self.last += 1
            self.ended = bool(status.end)
            self._status.CopyFrom(status)
            self._memory.append(_SealedBatch(self.last, payload, time.monotonic()))
            self._memory_bytes += len(payload)
            if file_bytes:
                self._with_files.append((self.last, file_bytes))
                self._file_bytes += file_bytes
            self._changed.notify_all()
        if self._memory_bytes > MEMORY_BYTES:
            self.spill(older_than_seconds=float("inf"))

    def spill(self, older_than_seconds: float = 0.0) -> None:
        """Move to the spool what has waited that long, or does not fit in memory. On failure it stays in memory."""
        with self._spool_lock:
            while not self._closed and (due := self._due(time.monotonic() - older_than_seconds)):
                try:
                    self.spool.append([(batch.number, batch.payload) for batch in due])
                except OSError as error:
                    self.spool_error = error
                    return
                self.spool_error = None
                self._forget(due[-1].number)
            self.spool.trim(self.acknowledged)

    def get(self, number: int, given_up: Callable[[], bool]) -> bytes | None:
        """That batch, once it exists. None after the last one, or once `given_up`, which is asked after `wake`."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_ready(number) or self._closed or given_up())
            if number > self.last or self._closed or given_up():
                return None
            is_last = self.ended and number == self.last
            held = self._memory and number >= self._memory[0].number
            payload = self._memory[number - self._memory[0].number].payload if held else None
        if payload is None:
            with self._spool_lock:
                if self._closed:
                    return None
                payload = self.spool.read(number)
        if payload is None:  # it still has to use up its number
            payload = batch_header(number, self._status if is_last else None)
            if number > self.acknowledged:
                self.unreadable.add(number)
            if not is_last:
                return payload  # with nothing else, by which the store knows it
        if is_last and self.unreadable:  # it may have been sealed before they were found, and has the last word
            payload += batch_header(number, runs_pb2.WriterStatus(dropped={UNREADABLE: len(self.unreadable)}))
        return payload + self.declarations.for_batch(number)

    def keep_welcome(self, welcome: service_pb2.Welcome, *, first_contact: bool) -> bool:
        """As `Spool.keep_place` and `Spool.keep_journal`."""
        self.spool.is_unsent = False
        if welcome.place != self.spool.place:
            with self._spool_lock:
                self.spool.keep_place(welcome.place)
        if welcome.journal in ("", self.spool.journal):
            return True
        with self._spool_lock:
            return self.spool.keep_journal(welcome.journal, first_contact=first_contact)

    def acknowledge(self, number: int) -> None:
        with self._changed:
            self.acknowledged = max(self.acknowledged, number)
            self._forget(number)
            while self._with_files and self._with_files[0][0] <= number:
                self._file_bytes -= self._with_files.popleft()[1]
        if self.spool.first and self._spool_lock.acquire(blocking=False):  # or else the next spill trims it
            try:
                self.spool.trim(self.acknowledged)
            finally:
                self._spool_lock.release()

    def note_flushed(self) -> None:
        self.flushed = True
        self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait(self, condition: Callable[[], bool], timeout_seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout_seconds)

    def close(self) -> None:
        """Spool what is not acknowledged, and unlock the spool."""
        with self._spool_lock:
            self.spill()
            self._closed = True
            self.spool.close()
        self.wake()

    def _is_ready(self, number: int) -> bool:
        """The last batch waits for the answers to the others, since it is the last that can bring a declaration."""
        if self.ended and number == self.last:
            return self.acknowledged >= number - 1
        return number <= self.last or self.ended

    def _due(self, sealed_before: float) -> list[_SealedBatch]:
        due, size = [], 0
        with self._changed:
            for batch in self._memory:
                if size >= _SPILL_BYTES or (
                    batch.sealed_at > sealed_before and self._memory_bytes - size <= MEMORY_BYTES
                ):
                    break
                due.append(batch)
                size += len(batch.payload)
        return due

    def _forget(self, number: int) -> None:
        with self._changed:
            while self._memory and self._memory[0].number <= number:
                self._memory_bytes -= len(self._memory.popleft().payload)
            self._changed.notify_all()

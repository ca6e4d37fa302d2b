"""One writer's journal: it takes each batch number once, and knows which segments wait for a flush."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from rollbook._formats.frames import FrameKind, SegmentReader, framed
from rollbook._formats.log import SEGMENT_BYTES, Log, segments
from rollbook._formats.replay import replay
from rollbook._formats.store import Store, folder_of
from rollbook._formats.times import SILENCE_SECONDS, now_micros
from rollbook.v1 import runs_pb2
from rollbook_service.deletion import is_deleted, remove_writer
from rollbook_service.flush import flush_segment
from rollbook_service.info_keys import InfoKeys
from rollbook_service.lookahead import Lookahead


class Journal:
    """Hold `lock` to open or append, which need only the local disk. Never hold it to settle or flush.

    To *settle* is to bring the journal into line with the writer's record in the store. Until then it may take a
    batch that the store already has, which does no harm: flushes and readers skip the numbers that the record has.
    """

    def __init__(self, store: Store, folder: Path, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.folder = folder
        self.lock = threading.RLock()
        self.record = runs_pb2.WriterRecord()
        self.last = 0  # the number of the last batch that is durable
        self.ended = False
        self.is_settled = False
        self.size_bytes = 0
        self.info_keys = InfoKeys()
        self.stored: Future[None] = Future()  # done once the writer has ended and nothing waits
        self.stored.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        self._store = store
        self._lookahead = Lookahead()
        self._monotonic = monotonic
        self._storing = threading.Lock()  # held to write the record
        self._log: Log | None = None
        self._inherited: list[Path] = []  # the segments that an earlier process left
        self._waiting: deque[tuple[Path, int]] = deque()  # finished segments, with their sizes
        self._segment_began = self._heard_at = monotonic()
        self._unpacked_bytes = 0  # of the segment that is being written

    @property
    def is_open(self) -> bool:
        return self._log is not None

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def is_encoding_oldest(self) -> bool:
        """Whether a flush would repeat what a task of `encode_ahead` is doing."""
        encoding = self._lookahead.encoding
        return bool(encoding) and any(path in encoding for path, _ in list(self._waiting)[:1])

    @property
    def is_deleted(self) -> bool:
        """As far as can be told without waiting for a bucket."""
        return is_deleted(self._store, self.record.writer, wait=False)

    @property
    def is_silent(self) -> bool:
        return self._monotonic() - self._heard_at > SILENCE_SECONDS

    def open(self, role: str, writer: runs_pb2.Writer) -> None:
        """Take the journal's lock, and take up what an earlier process left in it.

        Raises:
            Locked: Another process has it.
        """
        log = Log(self.folder, role, self._store.disk)
        try:
            replayed, found = runs_pb2.WriterRecord(), []
            for path in segments(self.folder):
                # A killed process may have written a batch without syncing it, and we are about to vouch for it.
                self._store.disk.sync_path(path)
                with SegmentReader(path) as segment:
                    deque(replay(segment, replayed), maxlen=0)
                found.append((path, segment.size))
            if found:
                self._store.disk.sync_path(self.folder)
        except BaseException:
            log.close()
            raise
        self.record = runs_pb2.WriterRecord(writer=writer, heard_at_micros=now_micros())
        self._log, self.last, self.ended = log, replayed.flushed, bool(replayed.status.end)
        self._inherited = [path for path, _ in found]
        self._waiting.extend(found)
        self.size_bytes = sum(size for _, size in found)

    def settle(self, find_record: Callable[[], runs_pb2.WriterRecord]) -> None:
        """`find_record` gives the writer's record, once the store has it."""
        with self._storing:
            if self.is_settled:
                return
            record = find_record()
            if self._inherited and not is_deleted(self._store, record.writer):  # a deleted run has no folders to sync
                self._store.files.sync(folder_of(self._store.record_key(record.writer)))
                self._withdraw_unlisted_parts(record)
            with self.lock:
                self.record, self.is_settled = record, True
                self.last = max(self.last, record.flushed)
                self.ended |= bool(record.status.end)
                self._note_stored()

    def append(self, kind: FrameKind, payload: bytes, *, ends: bool = False, unpacked_bytes: int = 0) -> None:
        """Make the next batch, or its refusal, durable. `unpacked_bytes` is what a flush will hold of it in memory.

        Raises:
            OSError: Nothing was written; the same batch may be tried again.
        """
        log = self._log
        if log is None:
            raise OSError("the journal is closed")
        segment, before = log.segment, log.segment_bytes
        try:
            log.append(self.record.writer, [framed(kind, self.last + 1, now_micros(), payload)])
        except OSError:
            if segment is not None:  # the log has retired it; flushing it may free the room that is lacking
                self._waiting.append((segment, before))
            raise
        self._heard_at = self._monotonic()
        if segment is None:
            self._segment_began, self._unpacked_bytes = self._heard_at, 0
        self._unpacked_bytes += max(log.segment_bytes - before, unpacked_bytes)
        self.last += 1
        self.size_bytes += log.segment_bytes - before
        self.ended = ends
        if ends or self._unpacked_bytes >= SEGMENT_BYTES:
            self.roll()

    def is_due(self, flush_seconds: float) -> bool:
        """Whether the segment that is being written should be flushed although it is not full."""
        writing = self._log is not None and self._log.segment is not None
        return writing and (self.is_silent or self._monotonic() - self._segment_began >= flush_seconds)

    def roll(self) -> None:
        with self.lock:
            if self._log is not None and self._log.segment is not None:
                self._waiting.append((self._log.segment, self._log.segment_bytes))
                self._log.roll()

    def encode_ahead(self) -> Callable[[], None] | None:
        """A task that may run beside a flush, and shortens a later one."""
        return self._lookahead.task(self.record.writer, (path for path, _ in list(self._waiting)))

    def flush(self, due_at: Callable[[int], int]) -> None:
        """Flush the oldest segment that waits, or else only bring the record's `due_at_micros` up to date.

        `due_at` gives that for the bytes that stay in the journal.
        """
        path, size = self._waiting[0] if self._waiting else (None, 0)
        ahead = None if path is None else self._lookahead.take(path)
        updated = runs_pb2.WriterRecord()
        updated.CopyFrom(self.record)
        updated.due_at_micros = due_at(self.size_bytes - size)
        with self._storing:
            if is_deleted(self._store, updated.writer):
                self.record = updated
            elif path is None:
                self._store.write_record(updated)
                self.record = updated
            else:
                self.record = flush_segment(self._store, self.record, path, updated.due_at_micros, ahead)
            # Asked again, since a flush that ran beside the deletion has brought files back.
            if is_deleted(self._store, updated.writer):
                remove_writer(self._store, updated.writer)
                if path is not None:
                    self._store.disk.remove(path)
        if path is None:
            return
        with self.lock:
            self._waiting.popleft()
            self.size_bytes -= size
            self._note_stored()

    def close(self) -> None:
        with self.lock:
            if self._log is not None:
                self._log.close()
                self._log = None

    def _withdraw_unlisted_parts(self, record: runs_pb2.WriterRecord) -> None:
        """A segment may have changed since a flush of it was cut short, and its rows would then be in two parts."""
        if not (unlisted := self._store.unlisted_parts(record)):
            return
        replayed, torn = runs_pb2.WriterRecord(), False
        replayed.CopyFrom(record)
        for path in self._inherited:
            with SegmentReader(path) as segment:
                deque(replay(segment, replayed), maxlen=0)
            torn |= segment.torn_at is not None
        for key in unlisted:
            folder, _, name = key.rpartition("/")
            if torn or replayed.losses != record.losses:  # the part may have rows that the segment has lost
                self._store.files.rename(key, f"{folder}/.{name}.unlisted")
            else:
                self._store.files.remove(key)
            self._store.files.sync(folder)

    def _note_stored(self) -> None:
        if self.ended and not self._waiting and not self.stored.done():
            self.stored.set_result(None)

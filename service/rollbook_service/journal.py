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
from rollbook._formats.store import Store
from rollbook._formats.times import SILENCE_SECONDS, now_micros
from rollbook.v1 import runs_pb2
from rollbook_service.deletion import is_deleted, remove_writer
from rollbook_service.flush import flush_segment
from rollbook_service.info_keys import InfoKeys


class Journal:
    """Hold `lock` to open or append. One thread at a time may flush, and needs no lock for it."""

    def __init__(self, store: Store, folder: Path, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.folder = folder
        self.lock = threading.RLock()
        self.record = runs_pb2.WriterRecord()
        self.last = 0  # the number of the last batch that is durable
        self.ended = False
        self.size_bytes = 0
        self.info_keys = InfoKeys()
        self.stored: Future[None] = Future()  # done once the writer has ended and nothing waits
        self.stored.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        self._store = store
        self._monotonic = monotonic
        self._log: Log | None = None
        self._waiting: deque[tuple[Path, int]] = deque()  # finished segments, with their sizes
        self._segment_began = self._heard_at = monotonic()

    @property
    def is_open(self) -> bool:
        return self._log is not None

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def is_deleted(self) -> bool:
        return is_deleted(self._store, self.record.writer)

    def open(self, role: str, find_record: Callable[[], runs_pb2.WriterRecord]) -> None:
        """Take the journal's lock, and take up what an earlier process left in it.

        Raises:
            Locked: Another process has it.
        """
        log = Log(self.folder, role, self._store.disk)
        try:
            self.record = find_record()
            replayed = runs_pb2.WriterRecord()
            replayed.CopyFrom(self.record)
            found, torn = [], False
            for path in segments(self.folder):
                # A killed process may have written a batch without syncing it, and we are about to vouch for it.
                self._store.disk.sync_path(path)
                with SegmentReader(path) as segment:
                    deque(replay(segment, replayed), maxlen=0)
                found.append((path, segment.size))
                torn |= segment.torn_at is not None
            if found and not self.is_deleted:  # a deleted run has no folders to sync
                self._store.disk.sync_path(self.folder)
                self._store.disk.sync_path(self._store.record_file(self.record.writer).parent)
                self._withdraw_unlisted_parts(keep=replayed.losses != self.record.losses or torn)
        except BaseException:
            log.close()
            raise
        self._log, self.last, self.ended = log, replayed.flushed, bool(replayed.status.end)
        self._waiting.extend(found)
        self.size_bytes = sum(size for _, size in found)
        self._note_stored()

    def append(self, kind: FrameKind, payload: bytes, *, ends: bool = False) -> None:
        """Make the next batch, or its refusal, durable.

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
            self._segment_began = self._heard_at
        self.last += 1
        self.size_bytes += log.segment_bytes - before
        self.ended = ends
        if ends or log.segment_bytes >= SEGMENT_BYTES:
            self.roll()

    def is_due(self, flush_seconds: float) -> bool:
        """Whether the segment that is being written should be flushed although it is not full."""
        writing = self._log is not None and self._log.segment is not None
        now = self._monotonic()
        return writing and (now - self._heard_at > SILENCE_SECONDS or now - self._segment_began >= flush_seconds)

    def roll(self) -> None:
        with self.lock:
            if self._log is not None and self._log.segment is not None:
                self._waiting.append((self._log.segment, self._log.segment_bytes))
                self._log.roll()

    def flush_oldest(self) -> None:
        path, size = self._waiting[0]
        if not self.is_deleted:
            self.record = flush_segment(self._store, self.record, path)
        if self.is_deleted:  # asked again, since a flush that ran beside the deletion has brought files back
            remove_writer(self._store, self.record.writer)
            self._store.disk.remove(path)
        with self.lock:
            self._waiting.popleft()
            self.size_bytes -= size
            self._note_stored()

    def close(self) -> None:
        with self.lock:
            if self._log is not None:
                self._log.close()
                self._log = None

    def _withdraw_unlisted_parts(self, keep: bool) -> None:
        """A segment may have changed since a flush of it was cut short, and its rows would then be in two parts.

        With `keep` they stay under another name, because they may have rows that the segment has lost.
        """
        for path in self._store.unlisted_parts(self.record):
            if keep:
                self._store.disk.rename(path, path.with_name(f".{path.name}.unlisted"))
            else:
                self._store.disk.remove(path)
            self._store.disk.sync_path(path.parent)

    def _note_stored(self) -> None:
        if self.ended and not self._waiting and not self.stored.done():
            self.stored.set_result(None)

"""One writer's journal: it takes each batch number once, and knows which segments wait for a flush."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from rollbook._base.times import SILENCE_SECONDS, now_micros
from rollbook._log.frames import FrameKind, SegmentReader, framed
from rollbook._log.replay import MISSING, REFUSED, note_streams, replay, set_status, write_off
from rollbook._log.segments import SEGMENT_BYTES, Log, read_writer, segments
from rollbook._store.store import Store, expects_write, folder_of
from rollbook._transport.interface import TurnedAway
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.ingest.declared_streams import lost_declarations
from rollbook_service.ingest.flush import Encoded, flush_segment, restore_record
from rollbook_service.ingest.info_keys import InfoKeys
from rollbook_service.ingest.lookahead import Lookahead
from rollbook_service.maintenance.deletion import RunDeleted, is_deleted, remove_writer
from rollbook_service.memory import Pool
from rollbook_service.ownership.admission import RunEnded, completed

_log = logging.getLogger("rollbook.service")

_COPIES_IN_A_FLUSH = 4


@dataclass
class _JournalSegment:
    path: Path
    size_bytes: int = 0
    # What it adds to the writer's record, but for parts. Its `flushed` is the number of its last batch.
    summary: runs_pb2.WriterRecord = field(default_factory=runs_pb2.WriterRecord)
    was_removed: bool = False
    unpacked_bytes: int = 0

    @property
    def flush_bytes(self) -> int:
        """About the most memory that flushing it takes."""
        return _COPIES_IN_A_FLUSH * max(self.size_bytes, self.unpacked_bytes)


class Journal:
    """Hold `lock` to open or append, which need only the local disk. Never hold it to settle or flush.

    To *settle* is to bring the journal into line with the writer's record in the store. Until then it may take a
    batch that the store already has, which does no harm: flushes and readers skip the numbers that the record has.
    """

    def __init__(self, store: Store, folder: Path, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.folder = folder
        self.lock = threading.RLock()
        self.writer = runs_pb2.Writer()  # with all that any call or the store has said of it
        self.record = runs_pb2.WriterRecord()
        self.last = 0  # the number of the last batch that is durable
        self.ended = False
        self.is_settled = False
        self.is_late_copy = False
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
        self._waiting: deque[_JournalSegment] = deque()  # finished segments
        self._current: _JournalSegment | None = None  # the one being written
        self._missing_through = 0  # the last batch that is known to be in no segment
        self._declared: set[str] = set()  # some of the streams that the store has a declaration of
        self._doubts_parts = False  # something has removed files, and perhaps those of the record too
        self._segment_began = self._heard_at = monotonic()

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
        return bool(encoding) and any(segment.path in encoding for segment in list(self._waiting)[:1])

    @property
    def turned_away(self) -> TurnedAway | None:
        """Why the store takes nothing from this writer, as far as can be told without waiting for a bucket."""
        if is_deleted(self._store, self.writer, wait=False, by_time=self.is_settled):
            return RunDeleted()
        return RunEnded() if self.is_late_copy else None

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
            found: list[_JournalSegment] = []
            for path in segments(self.folder):
                # A killed process may have written a batch without syncing it, and we are about to vouch for it.
                self._store.disk.sync_path(path)
                summary = runs_pb2.WriterRecord(flushed=found[-1].summary.flushed if found else 0)
                with SegmentReader(path) as segment:
                    deque(replay(segment, summary), maxlen=0)
                found.append(_JournalSegment(path, segment.size, summary))
            if found:
                self._store.disk.sync_path(self.folder)
                writer = completed(read_writer(self.folder) or writer, writer)
        except BaseException:
            log.close()
            raise
        self.writer, self.record = writer, runs_pb2.WriterRecord(writer=writer, heard_at_micros=now_micros())
        self._log, self.last = log, found[-1].summary.flushed if found else 0
        self.ended = any(segment.summary.status.end for segment in found)
        self._inherited = [segment.path for segment in found]
        self._waiting.extend(found)
        self.size_bytes = sum(segment.size_bytes for segment in found)

    def settle(self, find_record: Callable[[], runs_pb2.WriterRecord]) -> None:
        """`find_record` gives the writer's record, once the store has it."""
        with self._storing:
            if self.is_settled:
                return
            record = find_record()
            if self._inherited and not self._is_unwanted(record.writer):  # or else it has no folders to sync
                self._store.files.sync(folder_of(self._store.record_key(record.writer)))
                self._withdraw_unlisted_parts(record)
            with self.lock:
                self.writer = completed(record.writer, self.writer)
                self.record, self.is_settled = record, True
                self.last = max(self.last, record.flushed)
                self.ended |= bool(record.status.end)
                self._note_stored()

    def skip_to(self, acknowledged: int) -> None:
        """Go on after that batch. The gap, if any, shows as a loss when it is read."""
        if acknowledged > self.last:
            self.last = self._missing_through = acknowledged

    def mend(self) -> None:
        """Make again what something has removed of the journal's folder or the store's. Do not hold `lock`.

        Raises:
            Locked, OSError: It may be tried again.
        """
        with self.lock:
            if self._log is not None and self._log.was_removed:
                self.close_segment()
                self._note_removed()
                self._log.restore()
        if not self._store.files.is_remote and self._may_lack_files():  # a bucket is asked only at a flush
            with self._storing:
                self._mend_record()

    def lost_declarations(self, streams: Collection[str]) -> list[str]:
        """Those of `streams` that the writer should declare again.

        Raises:
            Malformed: It never declared one of them.
        """
        if self._declared.issuperset(streams):
            return []
        held = [*self._waiting, *([self._current] if self._current else [])]
        summaries = [segment.summary for segment in held if not segment.was_removed]
        if self._missing_through:
            summaries.append(runs_pb2.WriterRecord(losses=[{"last": self._missing_through, "reason": MISSING}]))
        if not self.is_settled and any(loss.reason == MISSING for some in summaries for loss in some.losses):
            return []  # only the bucket knows what those batches declared
        lost = lost_declarations(set(streams) - self._declared, self.record, summaries) or []
        self._declared.update(set(streams).difference(lost))
        return lost

    def append(self, batch: service_pb2.Batch, payload: bytes, unpacked_bytes: int) -> Iterator[None]:
        """Make the next batch durable, in the steps of `Log.append_in_steps`.

        `unpacked_bytes` is what a flush will hold of it in memory.

        Raises:
            OSError: Nothing was written; the same batch may be tried again.
        """
        summary = yield from self._append(FrameKind.BATCH, payload, unpacked_bytes)
        note_streams(summary, batch)
        if batch.HasField("status"):
            summary.status.CopyFrom(batch.status)
        self.ended = bool(batch.status.end)
        self._roll_if_complete()

    def refuse(self, cause: str, streams: Collection[str]) -> Iterator[None]:
        """As `append`, for the refusal of the next batch, which declares those streams."""
        loss = runs_pb2.Loss(first=self.last + 1, last=self.last + 1, reason=REFUSED, detail=cause, streams=streams)
        summary = yield from self._append(FrameKind.LOSS, loss.SerializeToString(), 0)
        summary.losses.append(loss)
        self._roll_if_complete()

    def is_due(self, flush_seconds: float) -> bool:
        """Whether the segment that is being written should be flushed although it is not full."""
        writing = self._current is not None
        return writing and (self.is_silent or self._monotonic() - self._segment_began >= flush_seconds)

    def close_segment(self) -> None:
        with self.lock:
            if self._log is not None and self._current is not None:
                self._waiting.append(self._current)
                self._current = None
                self._log.close_segment()

    @property
    def flush_bytes(self) -> int:
        """The memory that the next flush takes."""
        return self._waiting[0].flush_bytes if self._waiting else 0

    @property
    def encoded_bytes(self) -> int:
        """The memory that `encode_ahead` has left in use."""
        return self._lookahead.size_bytes

    def encode_ahead(self, memory: Pool) -> Callable[[], None] | None:
        """A task that may run beside a flush, and shortens a later one."""
        return self._lookahead.task(self.writer, ((one.path, one.flush_bytes) for one in list(self._waiting)), memory)

    def flush(self, due_at: Callable[[int], int]) -> None:
        """Flush the oldest segment that waits, or else only bring the record's `due_at_micros` up to date.

        `due_at` gives that for the bytes that stay in the journal.
        """
        segment = self._waiting[0] if self._waiting else None
        ahead = None if segment is None else self._lookahead.take(segment.path)
        due_at_micros = due_at(self.size_bytes - (segment.size_bytes if segment else 0))
        with self._storing:
            if not self._is_unwanted(self.writer):
                self._store.upgrade()
                self._mend_record()
                self._store_segment(segment, due_at_micros, ahead)
            else:
                self.record.due_at_micros = due_at_micros
            # Asked again, since a flush that ran beside the deletion has brought files back.
            if self._is_unwanted(self.writer):
                remove_writer(self._store, self.writer)
                if segment is not None:
                    self._store.disk.remove(segment.path)
        if segment is None:
            return
        with self.lock:
            self._waiting.popleft()
            self.size_bytes -= segment.size_bytes
            if self.record.losses:  # the flush may have found a declaration damaged or gone
                self._declared.clear()
            self._note_stored()

    def close(self) -> None:
        with self.lock:
            if self._log is not None:
                self._log.close()
                self._log = self._current = None

    def _append(
        self, kind: FrameKind, payload: bytes, unpacked_bytes: int
    ) -> Generator[None, None, runs_pb2.WriterRecord]:
        """Returns the summary of the segment that has the frame."""
        log, now = self._log, now_micros()
        if log is None:
            raise OSError("the journal is closed")
        try:
            yield from log.append_in_steps(self.writer, [framed(kind, self.last + 1, now, payload)])
        except OSError as error:
            self.close_segment()  # the log has retired the segment; flushing it may free the room that is lacking
            if isinstance(error, FileNotFoundError):
                self._note_removed()
            raise
        self._heard_at = self._monotonic()
        if self._current is None:
            assert log.segment is not None
            self._current, self._segment_began = _JournalSegment(log.segment), self._heard_at
        added = log.segment_bytes - self._current.size_bytes
        self._current.unpacked_bytes += max(added, unpacked_bytes)
        self._current.size_bytes += added
        self.size_bytes += added
        self.last += 1
        self._current.summary.flushed, self._current.summary.heard_at_micros = self.last, now
        return self._current.summary

    def _roll_if_complete(self) -> None:
        if self.ended or (self._current is not None and self._current.unpacked_bytes >= SEGMENT_BYTES):
            self.close_segment()

    def _is_unwanted(self, writer: runs_pb2.Writer) -> bool:
        return self.is_late_copy or is_deleted(self._store, writer)

    def _note_removed(self) -> None:
        for segment in self._waiting:
            if not segment.path.exists():
                segment.was_removed = True
                self._missing_through = max(self._missing_through, segment.summary.flushed)
        self._declared.clear()
        self._doubts_parts = True

    def _store_segment(self, segment: _JournalSegment | None, due_at_micros: int, ahead: Encoded | None) -> None:
        """Hold `_storing`."""
        record = runs_pb2.WriterRecord()
        record.CopyFrom(self.record)
        record.writer.CopyFrom(self.writer)
        if segment is not None and segment.path.exists():
            self.record = flush_segment(self._store, record, segment.path, due_at_micros, ahead)
            if self.record.flushed >= segment.summary.flushed:
                return
            record.CopyFrom(self.record)
        record.due_at_micros = due_at_micros
        if segment is not None and segment.summary.flushed > record.flushed:
            detail = f"they were acknowledged, and something removed {segment.path} or cut it short"
            _log.error("batches %d to %d are lost: %s", record.flushed + 1, segment.summary.flushed, detail)
            write_off(record, segment.summary.flushed, detail)
            record.heard_at_micros = segment.summary.heard_at_micros
            if segment.summary.HasField("status"):  # a writer that ended there has still ended
                set_status(record, segment.summary.status)
        self._store.write_record(record, is_expected=expects_write(self.record))
        self.record = record

    def _may_lack_files(self) -> bool:
        return self.is_settled and (self._doubts_parts or not self._store.has(self._store.record_key(self.writer)))

    def _mend_record(self) -> None:
        """Write the record again, without the parts that are gone. Hold `_storing`."""
        if not self._may_lack_files() or self._is_unwanted(self.writer):
            return
        self._doubts_parts = True  # until it is done, as a write that fails may still have replaced the record
        self._store.upgrade()
        record = restore_record(self._store, self.record)
        with self.lock:
            self.record, self._doubts_parts = record, False
            self._declared.clear()
        if self._is_unwanted(self.writer):  # asked again, since it may be a deletion that removed it
            remove_writer(self._store, self.writer)

    def _withdraw_unlisted_parts(self, record: runs_pb2.WriterRecord) -> None:
        """A segment may have changed since a flush of it was cut short, and its rows would then be in two parts.

        The next flush writes such parts again. If the segment is torn or damaged, the old ones may have rows that it
        has lost, so they are kept as `.<name>.unlisted`.
        """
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

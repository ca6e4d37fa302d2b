"""The journals that one process holds: it opens them, recovers orphans, flushes in the background and lets go."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rollbook._errors import RollbookError
from rollbook._formats.locks import Locked, last_holder
from rollbook._formats.log import LOCK_NAME, read_writer, segments
from rollbook._formats.store import Store, log_name
from rollbook._formats.times import now_micros
from rollbook.v1 import runs_pb2
from rollbook_service.deletion import RunDeleted, is_deleted, remove_writer
from rollbook_service.journal import Journal
from rollbook_service.observer import Observer

_log = logging.getLogger("rollbook.service")

SERVER = "server"  # the role of the one process that holds a journal folder's own lock
GUEST = "guest"  # and of any other that records there
_MOST_RETRY_SECONDS = 10.0
_RECOVER_AGAIN_SECONDS = 1.0


class UnknownWriter(Exception):
    """A writer has had batches acknowledged, and not by this store."""


@dataclass
class _Held:
    journal: Journal
    users: int = 0
    flushing: bool = False
    failures: int = 0
    retry_at: float = 0.0


class Journals:
    def __init__(
        self,
        store: Store,
        folder: Path,
        *,
        role: str,
        flush_seconds: float,
        workers: int,
        observer: Observer,
        monotonic: Callable[[], float] = time.monotonic,
        flush_guard: contextlib.AbstractContextManager[object] | None = None,
    ) -> None:
        """`flush_guard` is held during each flush."""
        self.folder = folder
        self._store = store
        self._role = role
        self._flush_seconds = flush_seconds
        self._observer = observer
        self._monotonic = monotonic
        self._changed = threading.Condition()
        self._held: dict[str, _Held] = {}
        self._closing = False
        self._flush_guard = flush_guard or contextlib.nullcontext()
        self._recover_at: float | None = monotonic()
        self._unrecovered: set[Path] = set()  # whose failure has been logged
        # Daemon threads of our own: an executor takes no work once the interpreter exits, which is when runs finish.
        self._workers = [
            threading.Thread(target=self._work, name="rollbook-flush", daemon=True) for _ in range(workers)
        ]
        for worker in self._workers:
            worker.start()

    @property
    def size_bytes(self) -> int:
        with self._changed:
            return sum(held.journal.size_bytes for held in self._held.values())

    def acquire(self, writer: runs_pb2.Writer, *, must_exist: bool) -> Journal:
        """The writer's journal, which stays open until `release`.

        Raises:
            Locked: Another process has it, or one on another host may.
            UnknownWriter: It `must_exist`, and does not.
            RunDeleted: It belongs to a run that was deleted.
        """
        if is_deleted(self._store, writer):
            raise RunDeleted
        if not self._may_take(log_name(writer)):
            raise Locked(log_name(writer))
        return self._acquire(log_name(writer), lambda: self._record(writer, must_exist))

    def release(self, journal: Journal) -> None:
        with self._changed:
            self._held[journal.folder.name].users -= 1
            self._let_go(self._held[journal.folder.name])
            self._changed.notify_all()

    def wake(self) -> None:
        """Say that a segment waits."""
        with self._changed:
            self._changed.notify_all()

    def recover(self, *, other_hosts: bool = False) -> None:
        """Take up every journal whose process is gone. The workers then flush it."""
        try:
            names = sorted(os.listdir(self.folder))
        except FileNotFoundError:
            return
        except OSError as error:
            self._cannot_recover(self.folder, error)
            return
        for name in names:
            if name.count(".") != 2 or name.startswith(".") or self._closing:
                continue
            try:
                if other_hosts or self._may_take(name):
                    self.release(self._acquire(name, partial(self._orphan_record, name)))
            except (Locked, UnknownWriter, NotADirectoryError):
                continue  # its writer lives, or died before its first batch, or it is no journal
            except (OSError, RollbookError) as error:
                self._cannot_recover(self.folder / name, error)

    def close(self, timeout_seconds: float | None = None) -> bool:
        """Flush everything and let go. False if some of it stays in the journal, where the next start finds it."""
        with self._changed:
            self._closing = True
            for held in self._held.values():
                held.failures = 0
            self._changed.notify_all()
        for worker in self._workers:
            worker.join(timeout_seconds)
        with self._changed:
            return not any(held.journal.size_bytes for held in self._held.values())

    def _may_take(self, name: str) -> bool:
        """Whether a free lock on that journal would prove that nobody uses it."""
        role, here = last_holder(self.folder / name / LOCK_NAME)
        return here or role == self._role == SERVER

    def _cannot_recover(self, folder: Path, error: Exception) -> None:
        if folder not in self._unrecovered:
            self._unrecovered.add(folder)
            _log.error("cannot recover %s, which stays as it is: %s", folder, error)
        if isinstance(error, OSError):  # a full disk may have room later
            self._recover_at = self._monotonic() + _RECOVER_AGAIN_SECONDS

    def _acquire(self, name: str, find_record: Callable[[], runs_pb2.WriterRecord]) -> Journal:
        with self._changed:
            if self._closing:
                raise Locked(name)
            if name not in self._held:
                self._held[name] = _Held(Journal(self._store, self.folder / name, self._monotonic))
            self._held[name].users += 1
            journal = self._held[name].journal
        try:
            with journal.lock:
                if not journal.is_open:
                    journal.open(self._role, find_record)
        except BaseException:
            self.release(journal)
            raise
        self.wake()
        return journal

    def _record(self, writer: runs_pb2.Writer, must_exist: bool) -> runs_pb2.WriterRecord:
        record = self._store.read_record(self._store.record_file(writer))
        if not segments(self.folder / log_name(writer)):
            if record is None and must_exist:
                raise UnknownWriter(writer.id)
            if record is not None and segments(other := self._store.journal_of(record)):
                # Going on here would put those batches down as lost, and a later recovery would skip them.
                raise RollbookError(
                    f"this writer has batches in {other}; serve the store with --journal {other.parent}"
                )
        outside = "" if self.folder == self._store.journal else str(self.folder)
        if record is None or record.journal != outside:
            record = record or runs_pb2.WriterRecord(writer=writer, heard_at_micros=now_micros())
            record.journal = outside
            if not is_deleted(self._store, writer):
                self._store.write_record(record)
            if is_deleted(self._store, writer):  # asked again, since a deletion may have run meanwhile
                remove_writer(self._store, writer)
        return record

    def _orphan_record(self, name: str) -> runs_pb2.WriterRecord:
        record = self._store.read_record(self._store.record_file_of_log(name))
        writer = read_writer(self.folder / name) if record is None else record.writer
        if writer is None:
            raise UnknownWriter(name)
        return self._record(writer, must_exist=False)

    def _work(self) -> None:
        while (task := self._next()) is not None:
            task()

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            while True:
                if self._recover_at is not None and self._monotonic() >= self._recover_at:
                    self._recover_at = None
                    return self.recover
                for held in list(self._held.values()):
                    if self._wants_flush(held):
                        held.flushing = True
                        return partial(self._flush, held)
                    self._let_go(held)
                if self._closing and not any(held.flushing for held in self._held.values()):
                    for held in self._held.values():
                        held.journal.close()
                    return None
                self._changed.wait(min(1.0, self._flush_seconds / 2))

    def _wants_flush(self, held: _Held) -> bool:
        if held.flushing or (held.failures and (self._closing or self._monotonic() < held.retry_at)):
            return False
        return held.journal.has_waiting or held.journal.is_due(0 if self._closing else self._flush_seconds)

    def _flush(self, held: _Held) -> None:
        journal, began = held.journal, self._monotonic()
        try:
            if not journal.has_waiting:
                journal.roll()
            if journal.has_waiting:
                with self._flush_guard:
                    journal.flush_oldest()
        except Exception as error:  # whatever it is, the segment stays, and the other writers are served
            if not held.failures:
                trace = not isinstance(error, OSError)
                _log.error("cannot flush %s, which stays and is tried again: %s", journal.folder, error, exc_info=trace)
            held.failures += 1
            held.retry_at = self._monotonic() + min(0.25 * 2 ** min(held.failures, 10), _MOST_RETRY_SECONDS)
            self._observer.flush_failed()
        else:
            held.failures = 0
            self._observer.flushed(self._monotonic() - began)
        finally:
            with self._changed:
                held.flushing = False
                self._held[journal.folder.name] = self._held.pop(journal.folder.name)  # take turns
                self._let_go(held)
                self._changed.notify_all()

    def _let_go(self, held: _Held) -> None:
        """Close a journal that is empty and that nobody uses."""
        if not held.users and not held.flushing and not held.journal.size_bytes and not held.journal.has_waiting:
            held.journal.close()
            del self._held[held.journal.folder.name]

"""The journals that one process holds: it opens them, recovers orphans, flushes in the background and lets go."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rollbook._base.errors import RollbookError
from rollbook._base.times import now_micros
from rollbook._log.locks import Locked, last_holder
from rollbook._log.segments import LOCK_NAME, Log, first_number, read_writer, segments
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import Store, log_name
from rollbook.v1 import runs_pb2
from rollbook_service.ingest.futures import fulfil
from rollbook_service.ingest.journal import Journal
from rollbook_service.ingest.observer import Observer
from rollbook_service.ingest.store_watch import StoreWatch
from rollbook_service.maintenance.deletion import RunDeleted, is_deleted, remove_writer
from rollbook_service.memory import Memory, Pool
from rollbook_service.ownership.admission import as_known, completed, is_late_copy
from rollbook_service.ownership.membership import Membership
from rollbook_service.ownership.owners import UnknownWriter, take_over

_log = logging.getLogger("rollbook.service")

DEFAULT_FLUSH_SECONDS = 900.0
SERVER = "server"  # the role of the one process that holds a journal folder's own lock
GUEST = "guest"  # and of any other that records there
_AHEAD_SHARE = 0.1  # of the memory for flushes: what parts that are encoded ahead may hold beside it
_MOST_RETRY_SECONDS = 10.0
_RECOVER_AGAIN_SECONDS = 1.0
_WELCOME_SECONDS = 2.0  # the longest that a writer's first answer waits for a bucket


@dataclass
class _Held:
    journal: Journal
    users: int = 0
    deferred: bool = False  # it is in use although it is not settled, which the workers then see to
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
        membership: Membership | None = None,
        memory: Pool | None = None,
    ) -> None:
        """`flush_guard` is held during each flush. A replica passes its `membership`. `memory` is for the flushes."""
        self._memory = memory or Memory().flushing
        self.folder = folder
        self.id = "" if membership is None else membership.journal
        self._membership = membership
        self.store = store
        self._role = role
        self._flush_seconds = flush_seconds
        self._observer = observer
        self._monotonic = monotonic
        self._changed = threading.Condition()
        self._held: dict[str, _Held] = {}
        self._draining = self._closing = False
        self._flush_guard = flush_guard or contextlib.nullcontext()
        self._recover_at: float | None = monotonic()
        self._unrecovered: set[Path] = set()  # whose failure has been logged
        self._settlers: set[threading.Thread] = set()
        self._watch = StoreWatch(store, self._writers, self._retry_now)
        self._watch.start()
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

    @property
    def waiting_bytes(self) -> int:
        """Of the journals that have a full segment, which waits for a worker or for the store."""
        with self._changed:
            return sum(held.journal.size_bytes for held in self._held.values() if held.journal.has_waiting)

    @property
    def outage(self) -> str | None:
        """Why the store's bucket does not answer, while that is so."""
        return self._watch.outage

    def writer_here(self, writer: runs_pb2.Writer) -> runs_pb2.Writer | None:
        """The writer as its journal in this folder has it. It needs no bucket."""
        with self._changed:
            held = self._held.get(log_name(writer))
        return (
            held.journal.writer
            if held is not None and held.journal.is_open
            else read_writer(self.folder / log_name(writer))
        )

    def acquire(self, writer: runs_pb2.Writer, *, must_exist: bool) -> Journal:
        """The writer's journal, which stays open until `release`.

        If a bucket does not answer soon, the writer is taken at its word, and the store is asked before the flush.

        Raises:
            Locked: Another process has it, or one on another host may.
            UnknownWriter: It `must_exist`, and does not.
            TurnedAway: Its run was deleted, or it is a copy that comes too late.
        """
        if is_deleted(self.store, writer, wait=False, by_time=False):
            raise RunDeleted
        if not self._may_take(log_name(writer)):
            raise Locked(log_name(writer))
        journal = self._open(writer)
        try:
            settle = partial(self._settle, journal, must_exist)
            if not self.store.files.is_remote:
                settle()
            elif not journal.is_settled and not self._in_time(journal, settle):
                self._defer(journal)
            if (word := journal.turned_away) is not None:
                raise word
        except BaseException:
            self.release(journal)
            raise
        self._wake_for(journal)
        return journal

    def adopt(self, writer: runs_pb2.Writer) -> None:
        """Make the writer's record this journal's, without a call from it."""
        journal = self._open(writer)
        try:
            self._settle(journal, must_exist=False)
        finally:
            self.release(journal)

    def release(self, journal: Journal) -> None:
        with self._changed:
            self._held[journal.folder.name].users -= 1
            self._wake_for(journal)
            self._let_go(self._held[journal.folder.name])

    def wake(self) -> None:
        """Say that a segment waits."""
        with self._changed:
            self._changed.notify_all()

    def _wake_for(self, journal: Journal) -> None:
        """Only if it has work for the workers, who look at every journal each time. Writers come by the hundred."""
        with self._changed:
            if self._wants_flush(self._held[journal.folder.name]):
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
                    self._take_up(name)
            except (Locked, NotADirectoryError):
                continue  # its writer lives, or it is no journal
            except (OSError, RollbookError) as error:
                self._cannot_recover(self.folder / name, error)

    def drain(self, seconds: float) -> None:
        """Before `close`, which tries each flush once: try them again and again, for at most so long."""
        with self._changed:
            self._draining = True
            self._retry_now()
            self._changed.wait_for(lambda: not self.size_bytes and self._recover_at is None, seconds)

    def close(self, timeout_seconds: float | None = None) -> bool:
        """Flush everything and let go. False if some of it stays in the journal, where the next start finds it."""
        self._watch.look_again()
        with self._changed:
            self._closing = True
            self._retry_now()
        for thread in (*self._workers, *self._settlers.copy()):
            thread.join(timeout_seconds)
        self._watch.stop()
        with self._changed:
            return not any(held.journal.size_bytes for held in self._held.values())

    def _may_take(self, name: str) -> bool:
        """Whether a free lock on that journal would prove that nobody uses it.

        A shared file system may not carry locks between hosts. A server still takes up the journals of the server
        before it, whatever that one's host was called, because only one server at a time uses a journal folder.
        """
        role, here = last_holder(self.folder / name / LOCK_NAME)
        return here or role == self._role == SERVER

    def _cannot_recover(self, folder: Path, error: Exception) -> None:
        if folder not in self._unrecovered:
            self._unrecovered.add(folder)
            _log.error("cannot recover %s, which stays as it is: %s", folder, error)
        if isinstance(error, OSError):  # a full disk may have room later
            self._recover_at = self._monotonic() + _RECOVER_AGAIN_SECONDS

    def _writers(self) -> list[runs_pb2.Writer]:
        with self._changed:
            return [held.journal.writer for held in self._held.values() if held.journal.is_open]

    def _retry_now(self) -> None:
        with self._changed:
            for held in self._held.values():
                held.failures = 0
            self._changed.notify_all()

    def _open(self, writer: runs_pb2.Writer) -> Journal:
        name = log_name(writer)
        with self._changed:
            if self._closing:
                raise Locked(name)
            if name not in self._held:
                self._held[name] = _Held(Journal(self.store, self.folder / name, self._monotonic))
            self._held[name].users += 1
            journal = self._held[name].journal
        try:
            with journal.lock:
                if not journal.is_open:
                    journal.open(self._role, writer)
                journal.writer = completed(journal.writer, writer)
        except BaseException:
            self.release(journal)
            raise
        return journal

    def _take_up(self, name: str) -> None:
        if (writer := read_writer(self.folder / name)) is None or log_name(writer) != name:
            with self._watch.asking():
                record = self.store.read_record(self.store.record_key_of_log(name))
            if record is None:  # it died before its first batch
                with self._changed:  # or its writer, calling again just now, would find it locked
                    if name not in self._held:
                        Log(self.folder / name, self._role, self.store.disk).close()
                return
            writer = record.writer
        journal = self._open(writer)
        try:
            if self.store.files.is_remote:
                self._defer(journal)
            else:
                self._settle(journal, must_exist=False)
        finally:
            self.release(journal)

    def _in_time(self, journal: Journal, settle: Callable[[], None]) -> bool:
        """Run `settle` on a thread of its own. False if the bucket fails, or is too slow to wait for."""
        settled: Future[None] = Future()

        def run() -> None:
            try:
                fulfil(settled, settle)
            finally:
                self.release(journal)
                self._settlers.discard(thread)

        thread = threading.Thread(target=run, name="rollbook-settle", daemon=True)
        with self._changed:  # it is held meanwhile, or a late write could replace the record of its successor
            thread.start()
            self._settlers.add(thread)
            self._held[journal.folder.name].users += 1
        if not wait([settled], _WELCOME_SECONDS).done or isinstance(settled.exception(), StoreUnavailable):
            return False
        settled.result()
        return True

    def _defer(self, journal: Journal) -> None:
        with self._changed:
            if not journal.is_settled:
                self._held[journal.folder.name].deferred = True
                record = runs_pb2.WriterRecord(journal=str(self.folder), owner=self.id)
                record.MergeFrom(journal.record)
                self.store.unwritten[self.store.record_key_of_log(journal.folder.name)] = record

    def _settle(self, journal: Journal, must_exist: bool) -> None:
        with self._watch.asking():
            journal.settle(lambda: self._record(journal, must_exist))
        with self._changed:
            self.store.unwritten.pop(self.store.record_key_of_log(journal.folder.name), None)

    def _record(self, journal: Journal, must_exist: bool) -> runs_pb2.WriterRecord:
        """The writer's record, which the store has once this returns, unless it turns the writer away."""
        if is_deleted(self.store, journal.writer, by_time=False):
            return journal.record
        stored = self.store.read_record(self.store.record_key(journal.writer), only_written=True)
        writer = as_known(self.store, journal.writer, stored)
        if is_deleted(self.store, writer, wait=False):
            return runs_pb2.WriterRecord(writer=writer)
        # A server of an older release writes a record, and takes no batch.
        is_new = stored is None or not (stored.flushed or stored.writer.HasField("unpickled_at_micros"))
        if is_new and not must_exist and is_late_copy(self.store, writer):
            journal.is_late_copy = True
            remove_writer(self.store, writer)
            return runs_pb2.WriterRecord(writer=writer)
        first = first_number(journal.folder)
        if stored is None and must_exist and not segments(journal.folder):
            raise UnknownWriter(writer.id)
        if stored is not None and not stored.owner and (first is None or first > stored.flushed + 1):
            other = self.store.journal_of(stored)
            if segments(other) and not other.samefile(journal.folder):
                # Going on here would put those batches down as lost, and a later recovery would skip them.
                raise RollbookError(
                    f"this writer has batches in {other}; serve the store with --journal {other.parent}"
                )
        record = runs_pb2.WriterRecord()
        record.CopyFrom(stored or journal.record)
        record.writer.CopyFrom(writer)
        if record.owner != self.id:
            take_over(self.store, record, self.id)
        record.journal = "" if self.folder == self.store.inner_journal else str(self.folder)
        record.due_at_micros = self._due_at(record, expects_more=not record.status.end)
        # In a folder, which may be full while the journal has room, a new `due_at_micros` is left to the workers.
        before = stored and (stored.journal, stored.owner, stored.writer)
        has_news = (record.journal, record.owner, record.writer) != before
        if has_news or not record.journal:
            self.store.upgrade()
        if stored is None or has_news or (self.store.files.is_remote and record != stored):
            self.store.write_record(record)
            if is_deleted(self.store, writer):  # asked again, since a deletion may have run meanwhile
                remove_writer(self.store, writer)
            return record
        return stored

    def _due_at(self, record: runs_pb2.WriterRecord, expects_more: bool) -> int:
        """Only a journal outside the store can be out of a reader's reach."""
        return now_micros() + int(min(self._flush_seconds, 1e9) * 1e6) if record.journal and expects_more else 0

    def _expects_more(self, held: _Held, size_bytes: int) -> bool:
        journal = held.journal
        return size_bytes > 0 or (held.users > 0 and not (journal.ended or journal.is_silent or self._closing))

    def _is_misleading(self, held: _Held) -> bool:
        """Whether the record is wrong about there being more to come from the journal."""
        record = held.journal.record
        expected = bool(record.journal) and self._expects_more(held, held.journal.size_bytes)
        return held.journal.is_settled and bool(record.due_at_micros) != expected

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
                busy = [held for held in self._held.values() if held.flushing or held.journal.is_encoding_oldest]
                has_room = bool(busy) and _AHEAD_SHARE * self._memory.size > sum(
                    held.journal.encoded_bytes for held in self._held.values() if held.journal.has_waiting
                )
                for held in busy if has_room else ():
                    if not held.failures and (task := held.journal.encode_ahead(self._memory)):
                        return task
                if self._closing and not busy:
                    for held in self._held.values():
                        held.journal.close()
                    return None
                self._changed.wait(min(1.0, self._flush_seconds / 2))

    def _wants_flush(self, held: _Held) -> bool:
        if held.flushing or (held.failures and (self._closing or self._monotonic() < held.retry_at)):
            return False
        if held.journal.is_encoding_oldest:  # the worker that does it looks again when it is done
            return False
        if not held.journal.is_settled:
            return held.deferred and bool(held.users or held.journal.size_bytes)
        return held.journal.has_waiting or self._is_due(held.journal) or self._is_misleading(held)

    def _is_due(self, journal: Journal) -> bool:
        return journal.is_due(0 if self._draining or self._closing else self._flush_seconds)

    def _flush(self, held: _Held) -> None:
        journal, began = held.journal, self._monotonic()
        try:
            if not journal.is_settled:
                self._settle(journal, must_exist=False)
            if not journal.has_waiting and self._is_due(journal):
                journal.close_segment()
            if (has_rows := journal.has_waiting) or self._is_misleading(held):
                with self._memory.claim(journal.flush_bytes), self._flush_guard, self._watch.asking():
                    if self._membership is not None:
                        self._membership.confirm()
                    journal.flush(lambda staying: self._due_at(journal.record, self._expects_more(held, staying)))
        except Exception as error:  # whatever it is, the segment stays, and the other writers are served
            if not held.failures and self.outage is None:  # an outage is logged once, and not for each writer
                trace = not isinstance(error, OSError | RollbookError)
                _log.error("cannot flush %s, which stays and is tried again: %s", journal.folder, error, exc_info=trace)
            held.failures += 1
            held.retry_at = self._monotonic() + min(0.25 * 2 ** min(held.failures, 10), _MOST_RETRY_SECONDS)
            self._observer.flush_failed()
        else:
            held.failures = 0
            if has_rows:
                self._observer.flushed(self._monotonic() - began)
        finally:
            with self._changed:
                held.flushing = False
                self._held[journal.folder.name] = self._held.pop(journal.folder.name)  # take turns
                self._let_go(held)
                self._changed.notify_all()

    def _let_go(self, held: _Held) -> None:
        """Close a journal that nobody uses, and that has nothing left for the workers to do."""
        journal = held.journal
        if held.users or held.flushing or self._is_misleading(held):
            return
        if not (journal.size_bytes or journal.has_waiting) or not (journal.is_settled or held.deferred):
            journal.close()
            del self._held[journal.folder.name]
            self.store.unwritten.pop(self.store.record_key_of_log(journal.folder.name), None)

"""A writer's outlet: it packs messages into batches, numbers them, and sees them to the store or the spool."""

import contextlib
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rollbook._base import hooks
from rollbook._base.errors import RollbookError
from rollbook._base.limits import MIB, UNPACKED_BYTES
from rollbook._base.polling import poll
from rollbook._base.problems import Problems
from rollbook._base.times import HEARTBEAT_SECONDS, now_micros
from rollbook._columns.column import Array, Column
from rollbook._columns.recent_score import smoothed
from rollbook._episodes.block import Spans
from rollbook._log.disk import Disk
from rollbook._protocol.activity import note_rows
from rollbook._protocol.splice import Pieces
from rollbook._store.store import log_name
from rollbook._transport.connect import connect
from rollbook._transport.interface import CallFailed, ServerTooOld, TurnedAway
from rollbook._transport.outbox import UNREADABLE, Outbox
from rollbook._transport.sender import Sender
from rollbook._transport.spool import Spool
from rollbook._transport.sync import send_orphans, spools
from rollbook._writer.encoding import BATCH_BYTES, EncodedMessage, encode_message, encode_rows
from rollbook._writer.settings import Settings
from rollbook.v1 import runs_pb2

_QUIET_SECONDS = 5.0  # a server that is back within this long is not worth a warning
_CHUNKS_IN_FLIGHT_BYTES = 16 * MIB


class Delivery:
    """Only the background worker uses it, except for the methods that wait."""

    def __init__(
        self, settings: Settings, writer: runs_pb2.Writer, problems: Problems, clock: Callable[[], int]
    ) -> None:
        """Raises `RollbookError` if the store is a folder that cannot be written."""
        self.status = runs_pb2.WriterStatus(trained_at_micros=0)
        self.recent_score: float | None = None
        self.transformed_streams: set[str] = set()  # those whose transformed rewards are in that score
        self.takes_rows = True  # until it is closed
        self._settings = settings
        self._problems = problems
        self._clock = clock
        self._messages: Pieces = []
        self._message_bytes = self._largest_bytes = self._unpacked_bytes = self._file_bytes = 0
        self._sealed_at = time.monotonic()
        self._refusals = self._losses_told = self._damage_told = 0
        self._turned_away: TurnedAway | None = None
        spool = Spool(settings.spool / log_name(writer), writer, f"{settings.mode} {settings.address}", Disk())
        self._outbox = Outbox(spool, settings.spool_bytes)
        self._sender: Sender | None = None
        self._sweeper: threading.Thread | None = None
        self._transport = transport = connect(settings.address) if settings.mode == "online" else None
        self._sweeps_at_end = not writer.parent
        if writer.parent or hooks.in_worker():
            # A worker process may be killed at any moment while its run goes on. An empty first batch makes the
            # writer known, so that its loss can be counted.
            self.seal()
            self._outbox.spill()
        if transport is not None:
            self._sender = Sender(transport, writer, self._outbox, self._failed, self._refused)
            if not writer.parent:
                self._sweep()

    @property
    def takes_steps(self) -> bool:
        return not self._outbox.is_full

    @property
    def is_sending(self) -> bool:
        return self._sender is not None and self._sender.failure is None

    @property
    def is_full_of_files(self) -> bool:
        return self._outbox.is_full_of_files

    @property
    def wants_chunk(self) -> bool:
        """False while enough is on its way to a store that works. What waits too long goes to the spool."""
        return not self.is_sending or self._outbox.memory_bytes < _CHUNKS_IN_FLIGHT_BYTES

    def refuses_chunks(self) -> str | None:
        """Why, if it does."""
        if self._outbox.spool_error is not None and self._outbox.memory_bytes > 2 * _CHUNKS_IN_FLIGHT_BYTES:
            return f"the store takes too little, and the spool cannot be written ({self._outbox.spool_error})"
        return None

    @property
    def is_busy(self) -> bool:
        """Whether a batch is on its way, or another thread may be at work. With a local store, one always may be."""
        outbox = self._outbox
        if self._sender is None:
            return bool(outbox.in_memory)
        is_sending = outbox.spool.is_unsent or outbox.acknowledged < outbox.last
        return is_sending or self._is_sweeping or self._settings.address.folder is not None

    @property
    def _is_sweeping(self) -> bool:
        return self._sweeper is not None and self._sweeper.is_alive()

    def send_rows(
        self, table: str, header: Mapping[str, str], columns: Mapping[str, Column], spans: Spans | None = None
    ) -> None:
        self.send(encode_rows(table, header, columns, self._problems, spans))
        note_rows(self.status, table, columns)

    def send_message(self, table: str, message: Any) -> None:
        self.send([encode_message(table, message)])

    def send_config(self, updates: runs_pb2.ConfigUpdates) -> None:
        """They get a batch of their own, so that they cannot be refused along with rows, or merge with earlier ones."""
        if self._messages:
            self.seal()
        self.send_message("config_updates", updates)
        self.status.config_batch = self._outbox.last + 1
        self.seal()

    def send(self, messages: Iterable[EncodedMessage]) -> None:
        for encoded in messages:
            # Small messages travel with a large one, to save a sync, unless it is near a batch's limits.
            total, largest = self._message_bytes + encoded.size, max(self._largest_bytes, encoded.size)
            fits = total <= 8 * BATCH_BYTES and self._unpacked_bytes + encoded.unpacked_bytes <= UNPACKED_BYTES
            if self._messages and (total - largest > BATCH_BYTES or not fits):
                self.seal()
            if encoded.stream:
                declares = encoded.table in ("streams", "amendments")
                self._outbox.declarations.note(encoded.stream, b"".join(encoded.pieces) if declares else b"")
            self._messages += encoded.pieces
            self._message_bytes += encoded.size
            self._file_bytes += encoded.size if encoded.table == "file_chunks" else 0
            self._unpacked_bytes += encoded.unpacked_bytes
            self._largest_bytes = max(self._largest_bytes, encoded.size)

    def note_scores(self, scores: Array, stream: str, is_transformed: bool) -> None:
        self.recent_score = smoothed(self.recent_score, scores)
        (self.transformed_streams.add if is_transformed else self.transformed_streams.discard)(stream)

    def seal(self, end: "runs_pb2.End" = runs_pb2.END_UNSPECIFIED) -> None:
        """Make a batch of the messages so far. With none, it makes one only if there is news or a heartbeat is due."""
        if end and self._messages:
            self.seal()  # the end travels alone, so that it cannot be refused along with rows
        dropped = self._problems.counts()
        silent = time.monotonic() - self._sealed_at >= HEARTBEAT_SECONDS
        if self._messages or end or silent or not self._outbox.last or dropped != dict(self.status.dropped):
            self.status.time_micros, self.status.clock, self.status.end = now_micros(), self._clock(), end
            self.status.dropped.update(dropped)
            messages, self._messages = self._messages, []
            file_bytes = self._file_bytes
            self._message_bytes = self._largest_bytes = self._unpacked_bytes = self._file_bytes = 0
            self._outbox.put(messages, self.status, file_bytes)
            self._sealed_at = time.monotonic()

    def spill(self, older_than_seconds: float) -> None:
        """Write to the spool the batches that have waited so long for an acknowledgement. Offline, write them all."""
        self._discard_if_turned_away()
        self._outbox.spill(0 if self._sender is None else older_than_seconds)
        if (error := self._outbox.spool_error) is not None:
            message = (
                f"the spool cannot be written ({error}), so batches wait in memory; set ROLLBOOK_SPOOL, or make room"
            )
            self._problems.notice(message, topic="spool")
        self._tell_of_damage()

    def wait_until_durable(self, timeout_seconds: float | None) -> bool:
        """Whether every batch so far is acknowledged (offline: spooled), and none was lost since the last call."""
        outbox, sender, last = self._outbox, self._sender, self._outbox.last
        if sender is None:
            return not outbox.in_memory
        poll(lambda: outbox.acknowledged >= last or sender.is_stuck or not self.takes_rows, timeout_seconds)
        acknowledged = outbox.acknowledged >= last
        lost, told = self._refusals + len(outbox.unreadable), self._losses_told
        self._losses_told = lost
        return acknowledged and lost == told and not self._turned_away

    def wait_until_stored(self, timeout_seconds: float) -> bool:
        """Whether there is no more to wait for after the last batch."""
        outbox, sender = self._outbox, self._sender
        if sender is None:
            return True
        if not outbox.wait(lambda: outbox.flushed or sender.is_stuck, timeout_seconds):
            return False
        if not outbox.flushed:
            return True
        if self._sweeps_at_end and not self._is_sweeping:  # for worker processes that were killed during the run
            self._sweeps_at_end = False
            self._sweep()
        return poll(lambda: not self._is_sweeping, timeout_seconds)

    def close(self) -> str | None:
        """Let go of everything. Returns what the user must know if the data is not yet where it belongs."""
        self.takes_rows = False
        failure = self._sender and self._sender.failure
        self._discard_if_turned_away()
        self._outbox.close()
        self._tell_of_damage()
        if self._sender is not None:
            self._sender.stop()
        outbox, address = self._outbox, self._settings.address
        if (word := self._turned_away) is not None:
            return f"{word.cause(address)}, so what it recorded is discarded" if word.run_was_deleted else None
        if outbox.in_memory:
            return (
                f"{outbox.in_memory:,} batches are lost: they reached neither {address} nor the spool "
                f"({outbox.spool_error}). Set ROLLBOOK_SPOOL to a folder with room"
            )
        if (due := outbox.acknowledged + 1) <= outbox.last and not outbox.spool.holds(due):
            return f"batches are lost: files have vanished from {outbox.spool.folder}; choose another ROLLBOOK_SPOOL"
        if self._sender is None or outbox.flushed:
            return None
        if outbox.acknowledged >= outbox.last:
            return f"everything is safe in the journal of {address}, and is readable, but is not yet Parquet"
        cause = f"cannot be used ({failure})" if failure else "did not answer in time"
        if isinstance(failure, ServerTooOld):  # the user has already been told the details
            cause = "cannot store this run yet"
        command = shlex.join(["rollbook", "sync", str(outbox.spool.folder), "--url", str(address)])
        return f"{address} {cause}. The rest of the run is safe in the spool; send it with: {command}"

    def _discard_if_turned_away(self) -> None:
        """No store will take these batches, so they must not fill the spool."""
        if self._turned_away:
            self._outbox.acknowledge(self._outbox.last)

    def _tell_of_damage(self) -> None:
        spool, count = self._outbox.spool, len(self._outbox.unreadable) - self._damage_told
        if count:
            self._damage_told += count
            cause = spool.damage[-1] if spool.damage else f"files have vanished from {spool.folder}"
            self._problems.lose(UNREADABLE, f"{cause}, so batches are lost; check the spool's disk", count)

    def _failed(self, failure: CallFailed, seconds: float) -> None:
        if isinstance(failure, TurnedAway):
            self._turned_away = failure
            outcome = "Training goes on, and nothing of it is kept; call init again to record the rest"
            if not failure.run_was_deleted:
                outcome = "That run is unchanged, and nothing is recorded; to record, wrap the env in a new run"
            self._problems.notice(f"{failure.cause(self._settings.address)}. {outcome}", topic="turned away")
        elif failure.lasts or seconds >= _QUIET_SECONDS:
            self._problems.notice(
                f"{self._settings.address} takes no batches ({failure}). Training goes on; they wait in the spool",
                topic=f"{type(failure).__name__} {failure.code}",
            )

    def _refused(self, cause: str) -> None:
        self._refusals += 1
        with self._problems.in_background():  # the count is 0, since the store counts refusals itself
            self._problems.lose("batches refused", f"{self._settings.address} refused a batch: {cause}", count=0)

    def _sweep(self) -> None:
        """Send, in the background, the spools that dead processes left for this store."""

        def sweep() -> None:
            assert self._transport is not None
            with contextlib.suppress(CallFailed, OSError, RollbookError):  # they stay for `rollbook sync`
                send_orphans(self._settings.spool, self._settings.address, self._transport, lambda: not self.takes_rows)

        with contextlib.suppress(OSError, RuntimeError):  # Python 3.12 starts no thread during exit
            if any(spools(self._settings.spool)):
                self._sweeper = threading.Thread(target=sweep, name="rollbook-sweep", daemon=True)
                self._sweeper.start()


class Nowhere:
    """The outlet of a run that is disabled or finished."""

    takes_rows = takes_steps = False

    def send_rows(
        self, table: str, header: Mapping[str, str], columns: Mapping[str, Column], spans: Spans | None = None
    ) -> None:
        pass

    def send_message(self, table: str, message: Any) -> None:
        pass

    def note_scores(self, scores: Array, stream: str, is_transformed: bool) -> None:
        pass

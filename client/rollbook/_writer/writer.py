"""One process's connection to a run. Its background worker turns what has been recorded into batches.

To *seal* is to drain every stream, encode the rows, and make a numbered batch of them. Other threads only append to
lists, and hand tasks to the background worker.
"""

import itertools
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from rollbook._base.errors import warn
from rollbook._base.polling import poll
from rollbook._base.problems import Problems
from rollbook._base.times import now_micros
from rollbook._episodes.accumulator import Outlet
from rollbook._protocol.qtable import Snapshot
from rollbook._writer.clock import Clock, ClockSampler
from rollbook._writer.config_updates import ConfigUpdates
from rollbook._writer.delivery import Delivery, Nowhere
from rollbook._writer.encoding import encode_qtable
from rollbook._writer.files.queue import FileQueue
from rollbook._writer.logged import LoggedValues, Series
from rollbook._writer.pacing import LOOK_SECONDS, SEAL_SECONDS, Pacing
from rollbook._writer.provenance import Origin, describe_writer
from rollbook._writer.settings import Settings
from rollbook._writer.worker import Worker
from rollbook.v1 import qtables_pb2, runs_pb2, steps_pb2

# The background worker calls it before each seal, and says whether that is the last. It returns items for `log`.
SealHook = Callable[["Writer", bool], list[Any]]

# A step waits for the next seal. Its batch then waits this long for an acknowledgement, and goes to the spool at the
# background worker's next tick. So `kill -9` loses less than two seconds of steps.
_SPILL_SECONDS = 0.7
_TICK_SECONDS = 0.25
_CHUNK_SECONDS = 0.005  # between two looks at whether the store can take more of a file
_LEAST_FLUSH_SECONDS = 0.05
SPOOLING_SECONDS = 10.0  # what a process that is told to stop allows for writing its spool
_ASKING_SECONDS = 5.0  # how long `last_recorded` waits for a seal
_METRICS_A_BATCH = 20_000


class Stream(Protocol):
    """What a writer needs of a recorder's stream."""

    @property
    def is_abandoned(self) -> bool:
        """Whether its recorder has been freed without being closed, as often happens to an evaluation env."""

    def retire(self) -> None:
        """Tell it that the next drain is its last, so that its recorder needs a new stream."""

    def drain(self, sampler: ClockSampler | None, closing: tuple[int, float] | None = None) -> float:
        """Turn its calls into rows, and then end its open episodes at the count and the time in `closing`.

        Returns the time of the latest call that was no `close`, or 0.
        """


class Writer:
    def __init__(
        self,
        settings: Settings,
        origin: Origin | None,
        clock: Clock,
        problems: Problems,
        seal_hooks: Sequence[SealHook],
    ) -> None:
        """Raises `RollbookError` if the store is a folder that cannot be written."""
        self.id = secrets.token_hex(8)
        self.finished = False
        self.ending_since = math.inf
        self.has_server = settings.mode == "online" and settings.address.folder is None
        self.delivery: Delivery | None = None
        self.files: FileQueue | None = None
        self.config_updates = ConfigUpdates()
        self._clock = clock
        self._problems = problems
        self._seal_hooks = seal_hooks
        self._streams: dict[Stream, None] = {}  # an ordered set
        self._stream_numbers = itertools.count()
        self._created_at = 0
        self._samples = ClockSampler(clock.first_step)
        self._metrics = LoggedValues()
        self._versions: Counter[str] = Counter()
        self._worker = Worker(problems)
        self._pacing = Pacing()
        self.submit, self.call, self.give_way = self._worker.submit, self._worker.call, self._pacing.give_way
        self.owes_seal = False  # `seal_soon` has asked for a seal that has not been made yet
        self._deadline: float | None = None  # set once the last batch is sealed: when to stop waiting for the store
        self._end_if_due: Callable[[], object] = lambda: None
        self._complaint: str | None = None  # what `finish` must tell the user, once
        self._told = False
        if settings.mode != "disabled":
            described = describe_writer(settings, self.id, origin, clock.first_step)
            self.delivery = Delivery(settings, described, problems, lambda: clock.value)
            self.files = FileQueue(self.delivery, problems, partial(self.submit, lambda: None))
            self._worker.start(partial(self._run, self.delivery, self.files))

    @property
    def outlet(self) -> Outlet:
        return Nowhere() if self.delivery is None or self.finished else self.delivery

    @property
    def is_over(self) -> bool:
        return self.finished and not self._worker.has_thread

    @property
    def look_seconds(self) -> float:
        return self._pacing.look_seconds

    @property
    def _sampler(self) -> ClockSampler | None:
        """None without a background worker, since nothing would ever take its samples."""
        return self._samples if self._worker.has_thread else None

    def next_stream(self, name: str) -> tuple[str, int]:
        """An id for a new stream, and its number."""
        number = next(self._stream_numbers)
        return f"{name}.{self.id}.{number}", number

    def add_stream(self, stream: Stream, described: steps_pb2.Stream, outlet: Outlet) -> None:
        self._created_at = described.created_at_micros = max(now_micros(), self._created_at + 1)

        def add() -> None:
            if not self._worker.has_thread:  # no seal will come to close them
                self._streams = {other: None for other in self._streams if not other.is_abandoned}
            self._streams[stream] = None
            outlet.send_message("streams", described)

        self.submit(add)

    def close_stream(self, stream: Stream) -> None:
        """End a stream's open episodes, and forget it."""
        closing = (self._clock.value, time.time())
        self.submit(lambda: self._close(stream, closing))

    def has_no_streams(self) -> bool:
        """On the background worker: whether every stream has been closed, or has lost its recorder."""
        return all(stream.is_abandoned for stream in self._streams)

    def last_recorded(self) -> float:
        """When the latest step, metric or Q-table came, or 0. If finding out takes too long, it gives the present."""
        if self.delivery is None or not self.call(self.seal, _ASKING_SECONDS):
            return time.time()
        return self.delivery.status.recorded_at_micros / 1e6

    def log(self, items: list[Any], series: Sequence[Series] = ()) -> None:
        """Take some metrics, as `LoggedValues.add` does."""
        if self.delivery is not None:
            self._metrics.add(items, series)
            if len(self._metrics) >= _METRICS_A_BATCH:
                self.call(self.seal)

    def log_at_seal(self, series: Sequence[Series]) -> None:
        """For a `SealHook`: take some metrics into the batch that is being sealed."""
        self._metrics.add([], series)

    def set_step(self, step: int, cause: int) -> None:
        """Move the process's own count. `cause` tells readers what the step means."""
        before, self._clock.value = self._clock.value, step
        if self.delivery is not None and not self.finished:
            self._samples.note_setting(time.time(), before, step, cause)

    def save_qtable(self, table: Snapshot, header: qtables_pb2.QTableChunk) -> None:
        def save() -> None:
            header.version = self._versions[header.agent]
            self._versions[header.agent] += 1
            self._note_recorded(header.saved_at_micros / 1e6)
            try:
                delivery.send(encode_qtable(table, header, self._problems))
            except ValueError as error:
                self._problems.lose("Q-tables", f"a Q-table was not recorded, because {error}")

        if self.delivery is not None and self.outlet.takes_rows:
            delivery = self.delivery
            if table.values.nbytes >= 2**20:
                self.call(lambda: None)  # large copies must not pile up faster than they are sealed
            self.submit(save)

    def seal_soon(self, *, is_copying: bool, most_seconds: float = LOOK_SECONDS) -> bool:
        """On a training thread: have a batch sealed, and wait a little for that. Returns whether it waited.

        `is_copying` says that the seal will mostly copy large arrays, which needs no GIL. The loop then goes on beside
        it, unless the batch before is not sealed yet. A loop that outran the background worker would only build up a
        backlog, and pay for each new page of memory in it.
        """
        is_behind, self.owes_seal = self.owes_seal, True
        if is_copying and not is_behind:
            self.submit(self.seal)
            return False
        try:
            self.call(self._gather_due, most_seconds)
        finally:
            # The batch is sent only once the loop runs again. A sender that woke sooner would take the loop's idle
            # core, so that the loop would move to another, where its caches are cold.
            self.submit(self._dispatch)
        return True

    def drain(self, stream: Stream) -> None:
        """On the background worker: account for the calls that a stream holds."""
        self._note_recorded(stream.drain(self._sampler))

    def seal(self) -> bool:
        """On the background worker: make batches of all that has been recorded."""
        self._gather_due()
        self._dispatch()
        return True

    def flush(self, timeout_seconds: float | None) -> bool:
        if self.delivery is None or self.files is None:
            return True
        began = time.monotonic()

        def left(least: float = 0) -> float | None:
            return None if timeout_seconds is None else max(least, began + timeout_seconds - time.monotonic())

        # Even with no time to spare, only a seal can tell that nothing is left to wait for.
        if not self.call(self.seal, left(_LEAST_FLUSH_SECONDS)):
            return False
        if self.files.was_used and not (
            self.files.wait_until_sent(left()) and self.call(self.seal, left(_LEAST_FLUSH_SECONDS))
        ):
            return False
        return self.delivery.wait_until_durable(left())

    def spool(self) -> None:
        """Write to the spool every sealed batch that the store has not acknowledged."""
        if self.delivery is not None and self._worker.has_thread:
            self.call(partial(self.delivery.spill, 0), SPOOLING_SECONDS)

    def end_soon(self, end: "runs_pb2.End", deadline: float) -> None:
        """Seal the last batch, without waiting. Of several calls, the first `end` and the earliest `deadline` hold."""
        self.finished, self.ending_since = True, min(self.ending_since, time.monotonic())
        self.submit(lambda: self._end(end, deadline))

    def hurry(self, seconds: float) -> None:
        """As `FileQueue.hurry`."""
        if self.files is not None:
            self.files.hurry(seconds)

    def keep_asking(self, end_if_due: Callable[[], object]) -> None:
        """Seal now, and have the background worker call `end_if_due` at least once a second until the writer ends."""
        self.submit(self.seal)
        self._end_if_due = end_if_due

    def finish(self, timeout_seconds: float | None, end: "runs_pb2.End") -> bool:
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        self.end_soon(end, deadline)
        try:
            self.join(None)
        except BaseException:  # Ctrl-C: stop waiting for the server, but put the rest in the spool
            self.hurry(0)
            self.end_soon(end, 0.0)
            self.join(SPOOLING_SECONDS)
            raise
        finally:
            if self._complaint is not None and not self._told:
                self._told = True
                warn(self._complaint)
        return self._complaint is None

    def join(self, timeout_seconds: float | None) -> bool:
        """Whether the background worker ended in time."""
        # Before Python 3.13, a `Thread.join` that is interrupted takes the thread for dead from then on.
        return poll(lambda: not self._worker.has_thread, timeout_seconds)

    def _run(self, delivery: Delivery, files: FileQueue) -> None:
        """The background worker's life: run tasks and seal until the end, and then wait for the store."""
        worker, pacing, spill = self._worker, self._pacing, partial(delivery.spill, _SPILL_SECONDS)
        try:
            with pacing.running(has_work=lambda: not worker.is_idle or delivery.is_busy):
                while self._deadline is None:
                    tick = time.monotonic() + _TICK_SECONDS if delivery.is_busy else math.inf
                    if files.has_work:
                        tick = time.monotonic() + (0 if delivery.wants_chunk else _CHUNK_SECONDS)
                    worker.run_next(until=min(pacing.sealed_at + SEAL_SECONDS, tick))
                    if delivery.wants_chunk:
                        worker.attempt(files.send_some)
                    if time.monotonic() - pacing.sealed_at >= SEAL_SECONDS:
                        worker.attempt(self.seal)
                    worker.attempt(spill)
                    worker.attempt(self._end_if_due)
                while not delivery.wait_until_stored(0.05) and time.monotonic() < self._deadline:
                    worker.attempt(spill)
                    worker.run_waiting()
                self._complaint = delivery.close()
        except Exception as error:
            self._complaint = f"the run could not be finished ({error!r}); please report this"

    def _end(self, end: "runs_pb2.End", deadline: float) -> None:
        if self._deadline is None:
            self._worker.attempt(lambda: self._gather(closing=True))
            if self.delivery is not None and self.files is not None:
                self._worker.attempt(partial(self._send_last_files, self.delivery, self.files))
                self._worker.attempt(partial(self.delivery.seal, end))
        self._deadline = deadline if self._deadline is None else min(deadline, self._deadline)

    def _send_last_files(self, delivery: Delivery, files: FileQueue) -> None:
        """The steps go first, since the process may not live to see the end of a large file."""
        if files.was_used:
            delivery.seal()

        def keep_up() -> None:
            if time.monotonic() - self._pacing.sealed_at >= SEAL_SECONDS:
                with self._pacing.sealing():
                    delivery.seal()
            delivery.spill(_SPILL_SECONDS)

        files.close(keep_up)

    def _gather_due(self) -> None:
        """The first half of a seal: make messages of all that has been recorded."""
        with self._pacing.sealing():
            self._gather(closing=False)
        self.owes_seal = False

    def _dispatch(self) -> None:
        """The second half: make a batch of the messages, and send it on its way."""
        if self.delivery is not None and self._deadline is None:
            self.delivery.seal()
            self.delivery.spill(_SPILL_SECONDS)

    def _gather(self, closing: bool) -> None:
        began = time.time()
        for stream in list(self._streams):
            if closing or stream.is_abandoned:
                self._close(stream, (self._clock.value, time.time()))
            else:
                self.drain(stream)
        if self.delivery is None or self._deadline is not None:  # after the end, the hooks are the next writer's
            return
        if (updates := self.config_updates.take()) is not None:
            self.delivery.send_config(updates)
        for hook in self._seal_hooks:
            self._metrics.add(hook(self, closing))
        for metrics in self._metrics.take():
            # A value from an event file brings its own time, which may lie ahead.
            self._note_recorded(min(metrics["time"].data.max(), now_micros()) / 1e6)
            self.delivery.send_rows("metrics", {}, metrics)
        if columns := self._samples.take(math.inf if closing else began):
            self.delivery.send_rows("clock", {}, columns)

    def _close(self, stream: Stream, closing: tuple[int, float]) -> None:
        if stream in self._streams:
            stream.retire()
            del self._streams[stream]
            self._note_recorded(stream.drain(self._sampler, closing))

    def _note_recorded(self, seconds: float) -> None:
        if self.delivery is not None:
            status = self.delivery.status
            status.recorded_at_micros = max(status.recorded_at_micros, int(seconds * 1e6))

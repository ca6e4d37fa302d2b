"""One process's connection to a run, and the sealing thread that does all its work.

Other threads only append to lists and hand over tasks. They hold no lock that the sealing thread needs, so a signal
or a KeyboardInterrupt that lands among them can neither deadlock it nor leave its accounts half done.
"""

import contextlib
import itertools
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from rollbook._base import hooks
from rollbook._base.errors import warn
from rollbook._base.polling import poll
from rollbook._base.problems import Problems
from rollbook._base.times import now_micros
from rollbook._episodes.accumulator import Outlet
from rollbook._protocol.qtable import Snapshot
from rollbook._writer.clock import Clock, ClockSampler
from rollbook._writer.delivery import Delivery, Nowhere
from rollbook._writer.encoding import encode_qtable
from rollbook._writer.heap import keep_freed_memory
from rollbook._writer.logged import LoggedValues
from rollbook._writer.provenance import Origin, describe_writer
from rollbook._writer.settings import Settings
from rollbook.v1 import qtables_pb2, runs_pb2, steps_pb2

_Result = TypeVar("_Result")
# Called on the sealing thread before each batch is sealed, with whether it is the last. It returns items for `log`.
SealHook = Callable[["Writer", bool], list[Any]]

# A step waits for a seal, then for an acknowledgement, then for a tick: `kill -9` loses less than two seconds.
_SEAL_SECONDS = 0.85
_SPILL_SECONDS = 0.7
_TICK_SECONDS = 0.25
LOOK_SECONDS = 0.02  # about the longest that a loop goes on before it gives way
_QUICK_LOOK_SECONDS = 0.004
_DELIVERY_SECONDS = 0.05  # from a seal to its acknowledgement, when all is well
_NAP_SECONDS = 0.00005
_DRAGGING_SECONDS = 0.1
_LEAST_FLUSH_SECONDS = 0.05
SPOOLING_SECONDS = 10.0  # what a process that is told to stop allows for writing its spool
_ASKING_SECONDS = 5.0
_METRICS_A_BATCH = 20_000


class Stream(Protocol):
    """What a writer needs of a recorder's stream."""

    @property
    def is_abandoned(self) -> bool:
        """Whether its recorder is gone, as that of an evaluation env is which nobody closes."""

    def retire(self) -> None:
        """Nothing will drain it after the next time, so its recorder needs a new stream."""

    def drain(self, sampler: ClockSampler | None, closing: tuple[int, float] | None = None) -> float:
        """Turn its calls into rows, and then end its open episodes at the count and the time in `closing`.

        Returns the time of the latest call that was no `close`, or 0.
        """


class Writer:
    def __init__(
        self,
        settings: Settings,
        id: str,
        origin: Origin | None,
        clock: Clock,
        problems: Problems,
        seal_hooks: "Sequence[SealHook]",
    ) -> None:
        """Raises `RollbookError` if the store is a folder that cannot be written."""
        self.id = id
        self.finished = False
        self.ending_since = math.inf
        self.has_server = settings.mode == "online" and settings.address.folder is None
        # Held while a seal gathers. Each seal has its own, so that an interrupted waiter cannot block the next.
        self._gathering = threading.Lock()
        self.delivery: Delivery | None = None
        self._clock = clock
        self._problems = problems
        self._hooks = seal_hooks
        self._streams: dict[Stream, None] = {}  # an ordered set
        self._stream_numbers = itertools.count()
        self._created_at = 0
        self._samples = ClockSampler(clock.first_step)
        self._metrics = LoggedValues()
        self._versions: Counter[str] = Counter()
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._inline = threading.RLock()  # for running tasks when there is no thread
        self._sealed_at = time.monotonic()
        self.owes_seal = self._was_at_work = False
        self._idle_until = 0.0  # while the sealing thread waits for a task: when it will stop waiting
        self._deadline: float | None = None  # of `finish`
        self._finishes_when: tuple[Callable[[], bool], float] | None = None
        self._complaint: str | None = None
        self._told = False
        self._threaded = settings.mode != "disabled"
        if self._threaded:
            keep_freed_memory()
            described = describe_writer(settings, id, origin, clock.first_step)
            self.delivery = Delivery(settings, described, problems, lambda: clock.value)
            threading.Thread(target=self._run, args=(self.delivery,), name="rollbook-seal", daemon=True).start()
            _running.add(self)

    @property
    def outlet(self) -> Outlet:
        return Nowhere() if self.delivery is None or self.finished else self.delivery

    @property
    def is_over(self) -> bool:
        return self.finished and not self._threaded

    @property
    def look_seconds(self) -> float:
        """How soon a loop should give way again. Threads need the GIL when a seal is due, and as its batch travels."""
        since = time.monotonic() - self._sealed_at
        if self._was_at_work and since < _DELIVERY_SECONDS:
            return _QUICK_LOOK_SECONDS
        return max(_QUICK_LOOK_SECONDS, min(abs(_SEAL_SECONDS - since), LOOK_SECONDS))

    @property
    def _sampler(self) -> ClockSampler | None:
        """None if no seal will come to take its samples."""
        return self._samples if self._threaded else None

    def next_stream(self, name: str) -> tuple[str, int]:
        """An id for a new stream, and its number."""
        number = next(self._stream_numbers)
        return f"{name}.{self.id}.{number}", number

    def add_stream(self, stream: Stream, described: steps_pb2.Stream, outlet: Outlet) -> None:
        self._created_at = described.created_at_micros = max(now_micros(), self._created_at + 1)

        def add() -> None:
            if not self._threaded:  # no seal will come to close them
                self._streams = {other: None for other in self._streams if not other.is_abandoned}
            self._streams[stream] = None
            outlet.send_message("streams", described)

        self.submit(add)

    def close_stream(self, stream: Stream) -> None:
        """End a stream's open episodes, and forget it."""
        closing = (self._clock.value, time.time())
        self.submit(lambda: self._close(stream, closing))

    def has_no_streams(self) -> bool:
        """On the sealing thread: whether every stream has been closed, or has lost its recorder."""
        return all(stream.is_abandoned for stream in self._streams)

    def has_recorded_since(self, seconds: float) -> bool:
        """Whether a step, a metric or a Q-table came after that time. Also true if a seal cannot tell at once."""
        if self.delivery is None or not self.call(self.seal, _ASKING_SECONDS):
            return True
        return self.delivery.status.recorded_at_micros > seconds * 1e6

    def log(self, items: list[Any]) -> None:
        """Take some metrics, as `LoggedValues.add` does."""
        if self.delivery is not None:
            self._metrics.add(items)
            if len(self._metrics) >= _METRICS_A_BATCH:
                self.call(self.seal)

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

    def submit(self, task: Callable[[], object]) -> None:
        """Have the sealing thread run `task` after those before it."""
        self._tasks.put(task)
        if not self._threaded:
            with self._inline, contextlib.suppress(queue.Empty):
                while True:
                    self._attempt(self._tasks.get_nowait())

    def call(self, task: Callable[[], _Result], timeout_seconds: float | None = None) -> _Result | None:
        """As `submit`, and wait for the result. None if the time runs out, or the task fails."""
        results: list[_Result] = []
        ran = threading.Lock()
        ran.acquire()

        def run() -> None:
            try:
                results.append(task())
            finally:
                ran.release()

        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        self.submit(run)
        while not ran.acquire(timeout=min(max(deadline - time.monotonic(), 0), 0.05)) and time.monotonic() < deadline:
            if not self._threaded:  # the thread ended just as the task was handed over
                self.submit(lambda: None)
        return results[0] if results else None

    def seal_soon(self, *, is_copying: bool, most_seconds: float = LOOK_SECONDS) -> bool:
        """On a training thread: have a batch sealed, and wait a little for that. Returns whether it waited.

        If sealing `is_copying`, mostly, the loop goes on beside it, unless the batch before is not sealed yet. A loop
        that outruns the sealing thread gains nothing but a backlog, and pays for each new page of that.
        """
        is_behind, self.owes_seal = self.owes_seal, True
        if is_copying and not is_behind:
            self.submit(self.seal)
            return False
        try:
            self.call(self._gather_due, most_seconds)
        finally:
            # Only once the loop runs again. A sender woken sooner takes the loop's idle core, so that the loop moves
            # to another, where its caches are cold.
            self.submit(self._dispatch)
        return True

    def give_way(self, most_seconds: float, *, to_copies: bool = False) -> None:
        """On a training thread: let Rollbook's threads have the GIL, for longer if a batch is being sealed.

        A loop that drops the GIL only for instants, as NumPy does, never has to hand it over, and would starve them.
        Each such drop also costs the loop a wake-up while one of them waits, so waiting here is the cheaper way.
        Not so `to_copies`, when sealing is mostly large copies, which need no GIL: it is waited for only if it drags.
        """
        if self._threaded and any(writer._look_for_work() for writer in tuple(_running)):
            time.sleep(_NAP_SECONDS)
            gathering, drags = self._gathering, time.monotonic() - self._sealed_at > _DRAGGING_SECONDS
            if (drags or not to_copies) and gathering.acquire(timeout=most_seconds):
                gathering.release()

    def drain(self, stream: Stream) -> None:
        """On the sealing thread: account for the calls that a stream holds."""
        self._note_recorded(stream.drain(self._sampler))

    def seal(self) -> bool:
        """On the sealing thread: make batches of all that has been recorded."""
        self._gather_due()
        self._dispatch()
        return True

    def flush(self, timeout_seconds: float | None) -> bool:
        if self.delivery is None:
            return True
        began = time.monotonic()
        # Even with no time to spare, only a seal can tell that nothing is left to wait for.
        if not self.call(self.seal, None if timeout_seconds is None else max(timeout_seconds, _LEAST_FLUSH_SECONDS)):
            return False
        return self.delivery.wait_until_durable(timeout_seconds and max(0, began + timeout_seconds - time.monotonic()))

    def spool(self) -> None:
        """Write to the spool every sealed batch that the store has not acknowledged."""
        if self.delivery is not None and self._threaded:
            self.call(partial(self.delivery.spill, 0), SPOOLING_SECONDS)

    def end_soon(self, end: "runs_pb2.End", deadline: float) -> None:
        """The first call gives the end, and the earliest `deadline` holds."""
        self.finished, self.ending_since = True, min(self.ending_since, time.monotonic())
        self.submit(lambda: self._end(end, deadline))

    def finish_when(self, condition: Callable[[], bool], timeout_seconds: float) -> None:
        """Seal now, and end as finished once `condition` holds. The sealing thread asks it at least once a second."""
        self._finishes_when = condition, timeout_seconds
        self.submit(self.seal)

    def finish(self, timeout_seconds: float | None, end: "runs_pb2.End") -> bool:
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        self.end_soon(end, deadline)
        try:
            self.join(None)
        except BaseException:  # Ctrl-C: stop waiting for the server, but put the rest in the spool
            self.end_soon(end, 0.0)
            self.join(SPOOLING_SECONDS)
            raise
        finally:
            if self._complaint is not None and not self._told:
                self._told = True
                warn(self._complaint)
        return self._complaint is None

    def join(self, timeout_seconds: float | None) -> bool:
        """Whether the sealing thread ended in time."""
        # Before Python 3.13, a `Thread.join` that is interrupted takes the thread for dead from then on.
        return poll(lambda: not self._threaded, timeout_seconds)

    def _look_for_work(self) -> bool:
        """Whether one of its threads may be waiting for the GIL. A nap for nothing costs as much as a dozen steps.

        That holds for one more look after the work is done, since its last stroke wakes other threads.
        """
        is_idle = time.monotonic() < self._idle_until and self._tasks.empty()
        is_at_work = not is_idle or (self.delivery is not None and self.delivery.is_busy)
        was_at_work, self._was_at_work = self._was_at_work, is_at_work
        return is_at_work or was_at_work

    def _run(self, delivery: Delivery) -> None:
        spill = partial(delivery.spill, _SPILL_SECONDS)
        try:
            while self._deadline is None:
                if task := self._next_task(_TICK_SECONDS if delivery.is_busy else _SEAL_SECONDS):
                    self._attempt(task)
                if time.monotonic() - self._sealed_at >= _SEAL_SECONDS:
                    self._attempt(self.seal)
                self._attempt(spill)
                self._attempt(self._finish_if_due)
            while not delivery.wait_until_stored(0.05) and time.monotonic() < self._deadline:
                self._attempt(spill)
                while not self._tasks.empty():
                    self._attempt(self._tasks.get())
            self._complaint = delivery.close()
        except Exception as error:
            self._complaint = f"the run could not be finished ({error!r}); please report this"
        finally:
            self._threaded = False
            _running.discard(self)

    def _finish_if_due(self) -> None:
        if self._finishes_when is not None and not self.finished:
            condition, timeout_seconds = self._finishes_when
            if condition():
                self.end_soon(runs_pb2.END_FINISHED, time.monotonic() + timeout_seconds)

    def _next_task(self, most_seconds: float) -> Callable[[], object] | None:
        """None after so long, or when a seal is due."""
        self._idle_until = min(self._sealed_at + _SEAL_SECONDS, time.monotonic() + most_seconds)
        try:
            return self._tasks.get(timeout=max(self._idle_until - time.monotonic(), 0))
        except queue.Empty:
            return None
        finally:
            self._idle_until = 0.0

    def _attempt(self, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:  # the thread must live, or nothing more would be recorded
            self._problems.lose("internal errors", f"something could not be recorded ({error!r}); please report this")

    def _end(self, end: "runs_pb2.End", deadline: float) -> None:
        if self._deadline is None:
            self._attempt(lambda: self._gather(closing=True))
            if self.delivery is not None:
                self._attempt(partial(self.delivery.seal, end))
        self._deadline = deadline if self._deadline is None else min(deadline, self._deadline)

    def _gather_due(self) -> None:
        """The first half of a seal: make messages of all that has been recorded."""
        with (gathering := threading.Lock()):
            self._gathering = gathering
            self._gather(closing=False)
        self.owes_seal = False

    def _dispatch(self) -> None:
        """The second half: make a batch of the messages, and send it on its way."""
        if self.delivery is not None and self._deadline is None:
            self.delivery.seal()
            self.delivery.spill(_SPILL_SECONDS)

    def _gather(self, closing: bool) -> None:
        self._sealed_at, self._was_at_work = time.monotonic(), True
        began = time.time()
        for stream in list(self._streams):
            if closing or stream.is_abandoned:
                self._close(stream, (self._clock.value, time.time()))
            else:
                self.drain(stream)
        if self.delivery is None or self._deadline is not None:  # after the end, the hooks are the next writer's
            return
        for hook in self._hooks:
            self._metrics.add(hook(self, closing))
        if columns := self._metrics.take():
            self._note_recorded(columns["time"].data.max() / 1e6)
            self.delivery.send_rows("metrics", {}, columns)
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


_running: set[Writer] = set()  # those with a sealing thread. Any loop of the process could starve any of them
hooks.on_fork(in_child=_running.clear)

"""The background worker: a writer's own thread, and the queue of tasks that it runs.

Other threads hold no lock that the background worker needs. So a signal or a KeyboardInterrupt that lands in one of
them can neither deadlock it nor leave its accounts half done. That rules out `concurrent.futures`, whose futures take a
lock on both sides. A `SimpleQueue` is safe even in a signal handler or a destructor.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from rollbook._base.problems import Problems

_Result = TypeVar("_Result")
_Task = Callable[[], object]


class Worker:
    """Runs tasks in order. While it has no thread, as in a disabled or a finished run, the caller runs them."""

    def __init__(self, problems: Problems) -> None:
        self.has_thread = False
        self._problems = problems
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._without_thread = threading.RLock()
        self._idle_until = 0.0  # while the thread waits for a task: when it will stop waiting

    @property
    def is_idle(self) -> bool:
        """Whether its thread is asleep, and not due to wake."""
        return time.monotonic() < self._idle_until and self._tasks.empty()

    def start(self, main: _Task) -> None:
        """Run `main` on a new thread. It must call `run_next` or `run_waiting` until it returns."""

        def run() -> None:
            try:
                with self._problems.in_background():
                    main()
            finally:
                self.has_thread = False
                self.run_waiting()  # what was handed over just as the thread ended

        self.has_thread = True
        threading.Thread(target=run, name="rollbook-worker", daemon=True).start()

    def submit(self, task: _Task) -> None:
        """Have `task` run after those before it."""
        self._tasks.put(task)
        if not self.has_thread:
            self.run_waiting()

    def call(self, task: Callable[[], _Result], timeout_seconds: float | None = None) -> _Result | None:
        """As `submit`, and wait for the result. Returns None if the time runs out or the task fails."""
        answer: queue.SimpleQueue[_Result | None] = queue.SimpleQueue()

        def run() -> None:
            result = None
            try:
                result = task()
            finally:
                answer.put(result)

        self.submit(run)
        try:
            is_endless = timeout_seconds is None or timeout_seconds > threading.TIMEOUT_MAX / 2
            return answer.get(timeout=None if is_endless else timeout_seconds)
        except queue.Empty:
            return None

    def run_next(self, until: float) -> None:
        """On the thread: run the next task, if one comes by that time of `time.monotonic`."""
        self._idle_until = until
        try:
            task = self._tasks.get(timeout=max(until - time.monotonic(), 0))
        except queue.Empty:
            return
        finally:
            self._idle_until = 0.0
        self.attempt(task)

    def run_waiting(self) -> None:
        with self._without_thread, contextlib.suppress(queue.Empty):
            while True:
                self.attempt(self._tasks.get_nowait())

    def attempt(self, task: _Task) -> None:
        """Run `task` now, and count its failure as a loss. The thread must live, or nothing more would be recorded."""
        try:
            task()
        except Exception as error:
            self._problems.lose("internal errors", f"something could not be recorded ({error!r}); please report this")

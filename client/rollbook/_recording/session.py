"""What a `Run` and its recorders share, and what becomes of it in another process."""

import os
import threading
import weakref
from dataclasses import replace
from typing import Any

from rollbook._errors import RollbookError
from rollbook._recording import lifecycle
from rollbook._recording.clock import Clock
from rollbook._recording.problems import Problems
from rollbook._recording.provenance import new_writer_id
from rollbook._recording.settings import Settings
from rollbook._recording.writer import SealHook, Writer
from rollbook.v1 import runs_pb2


class Session:
    def __init__(self, settings: Settings, clock: int, origin: str = "", finished: bool = False) -> None:
        """`origin` is the id of the writer that `init` made, if this is a copy."""
        self.settings = settings
        self.clock = Clock(clock)
        self.problems = Problems(settings.strict)
        self.finished = finished
        self._origin = origin
        self._hooks: list[SealHook] = []
        self._writer: Writer | None = None
        self._starting = threading.Lock()
        _sessions.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.settings, self.clock.value, self._origin, self.finished)

    def start(self) -> None:
        """Make the first writer.

        Raises:
            RollbookError: The store is a folder that cannot be written.
        """
        writer_id = new_writer_id()
        self._writer = self._new_writer(self.settings, writer_id)
        self._origin = writer_id

    def writer(self) -> Writer:
        """This process's writer. A copy makes its own here, when it first records."""
        if self._writer is None:
            with self._starting:
                self._writer = self._writer or self._copy_writer()
        return self._writer

    def on_seal(self, hook: SealHook) -> None:
        """Have this process's writer call `hook`. A fork keeps its hooks, and an unpickled copy has none."""
        self._hooks.append(hook)

    def is_writing_with(self, writer: Writer) -> bool:
        return writer is self._writer

    def disabled_copy(self) -> "Session":
        return Session(replace(self.settings, mode="disabled"), self.clock.value)

    def refuses(self, what: str) -> bool:
        """Whether it is too late to record `what`. A strict run raises here what its threads have found."""
        self.problems.raise_pending()
        finished = self.finished or (self._writer is not None and self._writer.finished)
        if finished and self.settings.mode != "disabled":
            message = f"{what} came after the run had finished, and cannot be recorded; call finish() later"
            self.problems.lose("after finish", message)
        return finished

    def flush(self, timeout_seconds: float | None) -> bool:
        flushed = self._writer is None or self._writer.flush(timeout_seconds)
        self.problems.raise_pending()
        return flushed

    def finish(self, timeout_seconds: float | None, end: "runs_pb2.End | None" = None) -> bool:
        self.finished = True
        return self._writer is None or lifecycle.finish(self._writer, timeout_seconds, end)

    def _new_writer(self, settings: Settings, writer_id: str) -> Writer:
        writer = Writer(settings, writer_id, self._origin, self.clock, self.problems, self._hooks)
        if settings.mode != "disabled":
            lifecycle.watch(writer)
            if self._origin:
                # A pool's worker gets a new copy with each task, and would otherwise keep threads for every one.
                weakref.finalize(self, lifecycle.finish_soon, writer).atexit = False
        return writer

    def _copy_writer(self) -> Writer:
        if self.finished:
            return self._new_writer(replace(self.settings, mode="disabled"), new_writer_id())
        try:
            return self._new_writer(self.settings, new_writer_id())
        except RollbookError as error:  # a training loop is calling, which must go on
            self.problems.notice(f"{error}. This process records to the spool; send it later with: rollbook sync")
            return self._new_writer(replace(self.settings, mode="offline"), new_writer_id())

    def _forget_parent(self) -> None:
        _inherited.append(self._writer)  # freeing its channel here would touch gRPC's state, which a fork has broken
        self._writer, self._starting = None, threading.Lock()
        self.clock.first_step = self.clock.value
        self.problems.start_afresh()


def _after_fork() -> None:
    for session in _sessions:
        session._forget_parent()


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_inherited: list[Writer | None] = []
os.register_at_fork(after_in_child=_after_fork)

"""The state that a `Run` and its recorders share, and what becomes of it in another process.

The *original* is the session that `init` made. A fork of it, or an unpickled one, is a *copy*, which makes a writer of
its own when it first records.
"""

import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rollbook._base import hooks
from rollbook._base.errors import RollbookError
from rollbook._base.problems import Problems
from rollbook._base.times import now_micros
from rollbook._writer import exit_code, lifecycle
from rollbook._writer.clock import Clock
from rollbook._writer.provenance import Origin, has_ended_in_spool
from rollbook._writer.settings import Settings
from rollbook._writer.sharing import Sharing
from rollbook._writer.writer import SealHook, Stream, Writer
from rollbook.v1 import runs_pb2


class Session:
    """Everything that can record to a run holds its session, but the writer does not. Freeing it ends the run."""

    def __init__(self, settings: Settings, clock: int, origin: Origin | None = None, finished: bool = False) -> None:
        """`origin` is given for a copy."""
        hooks.notice_fork()
        self.settings = settings
        self.clock = Clock(clock)
        self.problems = Problems(settings.strict)
        self.finished = finished
        self.updated_config: dict[Any, str] = {}  # `RunConfig` keeps its updates here, so that a copy has them too
        self.before_flush: Callable[[], object] = lambda: None
        self.saved_from: dict[str, str] = {}  # by name, the first folder of a file that is named after its path
        self._origin = origin
        self._sharing: Sharing | None = None  # only in the process that called `init`
        self._resumed_by: Session | None = None
        self._seal_hooks: list[SealHook] = []
        self._writer: Writer | None = None
        self._writers: weakref.WeakSet[Writer] = weakref.WeakSet()  # and those that ended with their last stream
        # The exception that was already being handled when the writer began. It does not make the run a failure.
        self._earlier_error: BaseException | None = None
        self._changing_writer = threading.RLock()
        _sessions[next(_numbers)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        hooks.notice_fork()
        if self._resumed_by is not None:
            return self._resumed_by.__reduce__()
        if self._sharing is not None and not self.finished:
            self._sharing.note_pickle()
        original = self._origin and self._origin.writer
        return _load, (self.settings, self.clock.value, original, self.finished, self.updated_config.copy())

    @property
    def current(self) -> "Session":
        """This one, unless it is a copy whose run `init` has opened here since it was unpickled."""
        hooks.notice_fork()
        return self._resumed_by or self

    @property
    def is_original(self) -> bool:
        """Whether `init` made it, in this process."""
        return self._sharing is not None

    def start(self) -> None:
        """Make the first writer.

        Raises:
            RollbookError: The store is a folder that cannot be written.
        """
        self.settings.config_changes.report(self.problems)
        self._sharing = Sharing()
        self._writer = self._new_writer(self.settings)
        self._origin = Origin(self._writer.id)
        _started[self._writer.id] = weakref.ref(self._writer)
        for other in _sessions_of(self.settings):
            is_unpickled = other._origin is not None and other._origin.unpickled_at_micros is not None
            if is_unpickled and not other._writers:  # a checkpoint is often loaded first, to learn `resume_step`
                other._resumed_by = self

    def writer(self) -> Writer:
        """This process's writer. A copy makes its own here, when it first records."""
        hooks.notice_fork()
        if (writer := self._writer) is None:
            with self._changing_writer:
                writer = self._writer = self._writer or self._copy_writer()
        return writer

    def on_seal(self, hook: SealHook) -> None:
        """Have this process's writer call `hook`. A fork keeps its hooks, and an unpickled copy has none."""
        self._seal_hooks.append(hook)

    def is_writing_with(self, writer: Writer) -> bool:
        """Whether that is its writer in this process, or was until its last stream closed."""
        hooks.notice_fork()
        return writer in self._writers

    def close_stream(self, stream: Stream) -> None:
        """Called when a recorder is closed. A worker process may be killed next, so there the steps are made safe.

        A copy also ends the stream, and ends its writer with the last stream. A kill would otherwise leave that writer
        with no end, and readers would take it for lost.
        """
        hooks.notice_fork()
        writer = self._writer
        if writer is None or writer.delivery is None or writer.finished:
            return
        if not self.is_original:
            writer.close_stream(stream)
            if writer.call(writer.has_no_streams):
                self._end_writer(writer)
        if not self.is_original or hooks.in_worker() or "RAY_RAYLET_PID" in os.environ:
            lifecycle.make_safe(writer)

    def disabled_copy(self) -> "Session":
        return Session(replace(self.settings, mode="disabled"), self.clock.value)

    def refuses(self, what: str) -> bool:
        """Whether it is too late to record `what`. In a strict run, this raises any error from the background."""
        hooks.notice_fork()
        self.problems.raise_pending()
        writer = self._writer
        finished = self.finished or (writer is not None and writer.finished)
        if finished and self.settings.mode != "disabled":
            message = f"{what} came after the run had finished, and cannot be recorded; call finish() later"
            if self._origin is not None and self._origin.had_ended:
                message = (
                    f"this copy of the run {self.settings.id!r} was loaded after the run had ended, so it records "
                    "nothing and the run is unchanged; to record it, call init with that id or wrap the env anew"
                )
            self.problems.lose("after finish", message)
        return finished

    def flush(self, timeout_seconds: float | None) -> bool:
        hooks.notice_fork()
        self.before_flush()
        flushed = [
            writer.flush(lifecycle.patience(writer, timeout_seconds, self._earlier_error))
            for writer in list(self._writers)
        ]
        lifecycle.note_wait(all(flushed) or timeout_seconds == 0)
        self.problems.raise_pending()
        return all(flushed)

    def finish(self, timeout_seconds: float | None, error: BaseException | None = None) -> bool:
        """`error` is the exception that is on its way out, as in a `finally` block."""
        hooks.notice_fork()
        self.finished = True
        end = exit_code.end_after(None if error is self._earlier_error else error)
        if end == runs_pb2.END_FINISHED and exit_code.is_over():  # the caller is an exit handler
            end = exit_code.program_end()
        self._earlier_error = None
        stored = [
            lifecycle.finish(writer, lifecycle.patience(writer, timeout_seconds), end) for writer in list(self._writers)
        ]
        lifecycle.note_wait(all(stored) or timeout_seconds == 0)
        return all(stored)

    def _new_writer(self, settings: Settings) -> Writer:
        make = partial(Writer, settings, self._origin, self.clock, self.problems, self._seal_hooks)
        if settings.mode == "disabled":
            writer = make()
        else:
            writer = lifecycle.begin(make, self, self._sharing, wants_hooks=settings.hooks)
        self._writers.add(writer)
        self._earlier_error = sys.exc_info()[1]
        return writer

    def _copy_writer(self) -> Writer:
        if self.finished:
            return self._new_writer(replace(self.settings, mode="disabled"))
        try:
            return self._new_writer(self.settings)
        except RollbookError as error:  # the caller is a training loop, which must go on
            self.problems.notice(f"{error}. This process records to the spool; send it later with: rollbook sync")
            return self._new_writer(replace(self.settings, mode="offline"))

    def _end_writer(self, writer: Writer) -> None:
        """End a copy's writer, so that the next one counts only its own steps and losses."""
        with self._changing_writer:
            if self._writer is writer and writer.delivery is not None:
                self._writer = None
                writer.end_soon(runs_pb2.END_FINISHED, time.monotonic() + lifecycle.FINISH_SECONDS)
                writer.call(lambda: None)  # its last batch is sealed by then
                self.clock.first_step = self.clock.value
                self.problems.forget(writer.delivery.status.dropped)

    def _forget_parent(self) -> None:
        self._writer = self._sharing = None
        self._writers, self._changing_writer = weakref.WeakSet(), threading.RLock()
        self.clock.first_step = self.clock.value
        self.problems.start_afresh()


def _load(
    settings: Settings, clock: int, original: str | None, finished: bool, updated_config: dict[Any, str] | None = None
) -> Session:
    session = _session_for(settings, clock, original, finished)
    if not session.is_original:
        session.updated_config.update(updated_config or {})
    return session


def _session_for(settings: Settings, clock: int, original: str | None, finished: bool) -> Session:
    """Unpickle a session: as the run itself if `init` has it open in this process, and otherwise as a copy."""
    hooks.notice_fork()
    if original is None or settings.mode == "disabled":
        return Session(settings, clock, finished=finished)
    if opened := [session for session in _sessions_of(settings) if session.is_original and not session.finished]:
        return next((session for session in opened if session._origin == Origin(original)), opened[-1])
    if original in _started:
        writer = _started[original]()
        finished = finished or writer is None or writer.finished
    else:
        finished = finished or has_ended_in_spool(settings, original)
    return Session(settings, clock, Origin(original, now_micros(), had_ended=finished), finished)


def _sessions_of(settings: Settings) -> list[Session]:
    """The sessions in this process that record to the same run."""

    def key(settings: Settings) -> tuple[object, ...]:
        return settings.project, settings.id, str(settings.address), settings.mode == "disabled"

    sessions = (reference() for reference in _sessions.valuerefs())  # a copy, since other threads may add to them
    return [session for session in sessions if session is not None and key(session.settings) == key(settings)]


def _after_fork() -> None:
    for id, reference in list(_started.items()):
        if (writer := reference()) is not None and not writer.finished:  # only the parent will know when it ends
            del _started[id]
    for session in _sessions.values():
        session._forget_parent()


_numbers = itertools.count()
_sessions: "weakref.WeakValueDictionary[int, Session]" = weakref.WeakValueDictionary()  # oldest first
_started: "dict[str, weakref.ref[Writer]]" = {}  # the writers that `init` has made in this process, by id
hooks.on_fork(in_child=_after_fork)

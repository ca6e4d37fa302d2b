"""Ends writers: when asked, when nothing can record to them any more, at exit, and on SIGTERM.

A run is *dropped* when the last object through which this process could record to it is freed. It then ends as
finished, but not at once: in `sys.exit(main())` it is dropped a moment before the program fails.
"""

import contextlib
import gc
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rollbook._base import hooks, main_thread
from rollbook._writer import exit_code
from rollbook._writer.sharing import Sharing
from rollbook._writer.writer import SPOOLING_SECONDS, Writer
from rollbook.v1 import runs_pb2

FINISH_SECONDS = 30.0
_CTRL_C_SECONDS = 2.0
_WORKER_CTRL_C_SECONDS = 1.0  # a parent may first wait for its worker processes, and then for its own writer
_CLOSE_SECONDS = 4.0
_AFTER_CLOSE_SECONDS = 10.0  # a vector env's `close` also waits for its workers to exit
_IMPATIENT_SECONDS = 0.25  # for a server that has just let one of these short waits run out
_GRACE_SECONDS = 1.0  # a program that ends this soon after dropping a run gives it its own end
# Each writer has threads and files, so a long sweep must not pile them up.
_FEW_HELD = 3  # so many runs may be held before a garbage collection looks for dropped ones among them
_MOST_SHARED = 32  # dropped runs that stay open because another process may still record to them
_MOST_ENDING = 16  # writers that have ended, and are still waiting for the store
_ENDING_SECONDS = 5.0  # what the oldest of too many ending writers is allowed, before it spools the rest


@dataclass
class _Drop:
    """When and where a run was dropped."""

    at: float
    place: tuple[int, int] | None  # the frame and the instruction that dropped it, or None if `_collect` did
    by_exit: bool  # no Python code was running, so it was freed with the frames of an exception that ended the program


@dataclass(eq=False)
class _Watched:
    writer: Writer
    sharing: Sharing | None  # None for a copy, whose end does not decide the run's state
    wants_hooks: bool
    owner: "weakref.ref[object]"  # kept for its callback, which tells when the run is dropped
    thread: "weakref.ref[threading.Thread]" = field(default_factory=lambda: weakref.ref(threading.current_thread()))
    own_end: "runs_pb2.End" = runs_pb2.END_FINISHED  # how it ends, unless it shares a bad end of the program
    began: float = field(default_factory=time.time)
    drop: _Drop | None = None
    wait_until: float = math.inf  # the process's exit does not wait for its server beyond this

    @property
    def is_shared(self) -> bool:
        return self.sharing is not None and self.sharing.is_shared

    def end_soon(self) -> None:
        self.writer.end_soon(self.own_end, time.monotonic() + FINISH_SECONDS)


_open: dict[Writer, _Watched] = {}
_inherited: list[Writer] = []
_is_collecting = False
_fewest_held = 0  # runs since the last collection. It keeps many runs side by side from costing a collection each
_waited_in_vain_at = -math.inf


def begin(make_writer: Callable[[], Writer], owner: object, sharing: Sharing | None, *, wants_hooks: bool) -> Writer:
    """Make a writer that ends with the process, or once `owner` is freed. `sharing` is given if `init` is making it."""
    if wants_hooks:
        hooks.watch_forks()  # another thread may fork while the writer connects
    _tidy(for_new_run=sharing is not None)
    writer = make_writer()
    # `weakref.finalize` would not do, since it stops working once its own exit handler has run.
    _open[writer] = _Watched(writer, sharing, wants_hooks, weakref.ref(owner, partial(_dropped, writer)))
    exit_code.note_program()
    if wants_hooks:
        hooks.install(hooks.Listener(_at_exit, _on_sigterm, exit_code.note_exit_call, _on_thread_error))
    return writer


def finish(writer: Writer, timeout_seconds: float | None, end: "runs_pb2.End") -> bool:
    try:
        return writer.finish(timeout_seconds, end)
    finally:
        watched = _open.pop(writer, None)
        if watched is not None and watched.sharing is not None and writer.is_over:
            watched.sharing.close()
        if not any(other.wants_hooks for other in _watched()):
            hooks.remove()


def patience(writer: Writer, timeout_seconds: float | None, earlier: BaseException | None = None) -> float | None:
    """How long to wait for the store: `timeout_seconds`, but a server is given only a moment after Ctrl-C.

    `earlier` is the exception that was being handled when the writer began.
    """
    if writer.has_server and (exit_code.follows_ctrl_c(earlier) or hooks.worker_had_ctrl_c()):
        seconds = _WORKER_CTRL_C_SECONDS if hooks.in_worker() else _CTRL_C_SECONDS
        return min(_briefly(seconds), math.inf if timeout_seconds is None else timeout_seconds)
    return timeout_seconds


def note_wait(succeeded: bool) -> bool:
    """Remember a wait that ran out, so that the short waits of several writers do not add up. Returns its argument."""
    global _waited_in_vain_at
    if not succeeded:
        _waited_in_vain_at = time.monotonic()
    return succeeded


def make_safe(writer: Writer) -> None:
    """Return once killing the process would lose nothing so far: the store has it or, after a short wait, the spool."""
    seconds = patience(writer, _briefly(_CLOSE_SECONDS) if writer.has_server else FINISH_SECONDS)
    if writer.finished and (watched := _open.get(writer)):
        watched.wait_until = time.monotonic() + _AFTER_CLOSE_SECONDS
    if not note_wait(writer.join(seconds) if writer.finished else writer.flush(seconds)):
        writer.spool()


def _briefly(seconds: float) -> float:
    return _IMPATIENT_SECONDS if time.monotonic() - _waited_in_vain_at < _CLOSE_SECONDS else seconds


def _dropped(writer: Writer, _: object) -> None:
    """Called when a writer's owner is freed. That may be on any thread at any point, so it never locks or waits."""
    watched = _open.get(writer)
    if watched is None or watched.drop is not None or writer.finished:
        return
    if watched.sharing is None:
        watched.end_soon()
        return
    frame = sys._getframe().f_back
    place = None if _is_collecting else (id(frame), frame.f_lasti if frame else 0)
    watched.sharing.let_go()
    watched.drop = _Drop(time.monotonic(), place, by_exit=frame is None)
    writer.keep_asking(partial(_end_if_program_goes_on, watched, watched.drop))


def _end_if_program_goes_on(watched: _Watched, drop: _Drop) -> None:
    """On the background worker: end a dropped run, unless the program seems to be on its way to a bad end."""
    if watched.writer.finished or time.monotonic() - drop.at < _GRACE_SECONDS or watched.is_shared:
        return
    if exit_code.is_over():
        is_well = exit_code.program_end() == runs_pb2.END_FINISHED
    else:  # while the main thread handles an exception, it may be in a slow `finally` block on its way out
        is_well = main_thread.exception() is None
    if is_well:
        watched.end_soon()


def _tidy(*, for_new_run: bool) -> None:
    """Before a writer begins: forget those that have ended, and keep the number of the others within bounds."""
    global _fewest_held
    if for_new_run:
        # A cycle may be all that holds a run, and Python does not hurry to free those.
        _fewest_held = min(_fewest_held, len(_held()))
        if len(_held()) >= 2 * _fewest_held + _FEW_HELD:
            _collect()
            _fewest_held = len(_held())
        dropped = [watched for watched in _watched() if watched.drop is not None and not watched.writer.finished]
        kept = [watched for watched in dropped if watched.is_shared][-_MOST_SHARED:]
        for watched in dropped:
            if watched not in kept:
                watched.end_soon()
    ending = [watched.writer for watched in _watched() if watched.writer.finished and not watched.writer.is_over]
    for writer in ending[:-_MOST_ENDING]:
        if not writer.join(writer.ending_since + _ENDING_SECONDS - time.monotonic()) and writer.has_server:
            writer.end_soon(runs_pb2.END_FINISHED, 0.0)
        writer.join(SPOOLING_SECONDS)
    for watched in _watched():
        if watched.writer.is_over:
            finish(watched.writer, 0, runs_pb2.END_FINISHED)


def _watched() -> list[_Watched]:
    return list(_open.copy().values())


def _runs() -> list[_Watched]:
    """The writers that `init` made and that have not ended, oldest first."""
    return [watched for watched in _watched() if watched.sharing is not None and not watched.writer.finished]


def _held() -> list[_Watched]:
    return [watched for watched in _runs() if watched.drop is None]


def _collect() -> None:
    global _is_collecting
    _is_collecting = True
    try:
        gc.collect()
    finally:
        _is_collecting = False


def _end_of(watched: _Watched, end: "runs_pb2.End", by_signal: bool) -> "runs_pb2.End":
    """How a writer ends with a program that has come to `end`. It does not share a bad end if it was done before."""
    if end == runs_pb2.END_FINISHED or watched.own_end != runs_pb2.END_FINISHED:
        return watched.own_end
    if watched.sharing is None or (watched.drop is not None and watched.drop.by_exit):
        return end
    # A pool terminates its worker processes once their tasks are done, which is no failure of a run that they dropped.
    is_dismissed = by_signal and hooks.in_worker() and watched.drop is not None and not watched.is_shared
    return runs_pb2.END_FINISHED if is_dismissed or _was_replaced(watched) else end


def _was_replaced(watched: _Watched) -> bool:
    """Whether the latest run took over from this one, as in a loop over seeds, rather than running beside it."""
    latest = next((other for other in reversed(_watched()) if other.sharing is not None), watched)
    if latest.began <= watched.began:
        return False
    if watched.drop is not None:
        are_dropped_together = latest.drop is not None and latest.drop.place == watched.drop.place is not None
        return not are_dropped_together and watched.writer.last_recorded() <= latest.began
    # Something still holds it, such as the last seed's env. It may also be a run that is yet to record, or one that
    # another thread is using, or an outer run that has outlived the latest.
    is_latest_in_use = not latest.writer.finished and (latest.drop is None or latest.drop.by_exit)
    is_successor = is_latest_in_use and latest.thread == watched.thread
    return is_successor and 0 < watched.writer.last_recorded() <= latest.began


def _finish_all(end: "runs_pb2.End", *, by_signal: bool = False) -> None:
    """End all writers side by side."""
    if end != runs_pb2.END_FINISHED and _held():
        _collect()
    ends = {watched: _end_of(watched, end, by_signal) for watched in _watched()}
    began = time.monotonic()
    for watched, own_end in ends.items():
        seconds = patience(watched.writer, FINISH_SECONDS) or 0
        watched.writer.hurry(FINISH_SECONDS / 2 if by_signal else math.inf)
        watched.writer.end_soon(own_end, min(began + seconds, watched.wait_until))
    try:
        for watched in ends:
            # The code that a signal interrupts may hold a lock that a background worker needs, such as that of stderr.
            watched.writer.join(began + FINISH_SECONDS + SPOOLING_SECONDS - time.monotonic() if by_signal else None)
    finally:  # after a Ctrl-C, this stops the wait for the server and spools the rest
        for watched, own_end in ends.items():
            watched.writer.hurry(0)
            if not by_signal or watched.writer.is_over:
                finish(watched.writer, 0, own_end)


def _on_sigterm() -> None:
    _finish_all(runs_pb2.END_FAILED, by_signal=True)


def _on_thread_error() -> None:
    for watched in _runs():
        if watched.thread() is threading.current_thread() and not _was_replaced(watched):
            watched.own_end = runs_pb2.END_FAILED


def _at_exit() -> None:
    if not _open:
        return
    _finish_all(exit_code.program_end())
    if type(exit_code.uncaught()) is KeyboardInterrupt:
        # After Ctrl-C, Python kills itself with SIGINT, which is what stops a shell's loop over seeds. It does so only
        # if the last code that it ran from a string ended in a KeyboardInterrupt, and the imports of a first flush
        # have just run other code that way.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _before_fork() -> None:
    for watched in _held():
        if watched.sharing is not None:
            watched.sharing.note_fork()


def _drop_inherited() -> None:
    _inherited.extend(_open)  # freeing a channel here would touch gRPC's state, which a fork has broken
    _open.clear()
    hooks.remove()


hooks.on_fork(before=_before_fork, in_child=_drop_inherited)

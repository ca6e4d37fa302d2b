"""Finishes the writers that a program leaves open: at exit, at the end of a worker process, and on SIGTERM."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType

from rollbook._recording import exit_code, nudge
from rollbook._recording.writer import SPOOLING_SECONDS, Writer
from rollbook.v1 import runs_pb2

FINISH_SECONDS = 30.0

# With each, the exceptions that were there before it began, and so say nothing of how it ended.
_open: dict[Writer, tuple[BaseException | None, ...]] = {}
_finalizes_in: int | None = None


def watch(writer: Writer) -> None:
    global _finalizes_in
    for ended in [other for other in list(_open) if other.is_over]:
        finish(ended, 0)
    _open[writer] = _exceptions()
    exit_code.watch()
    processes = sys.modules.get("multiprocessing")
    is_worker = processes is not None and processes.parent_process() is not None
    if _in_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        # A spawned worker has its name, but no parent yet, while it imports the main module.
        if processes is not None and (is_worker or processes.current_process().name != "MainProcess"):
            nudge.start(_on_sigterm)
        signal.signal(signal.SIGTERM, _on_sigterm)
    if is_worker and _finalizes_in != os.getpid():
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, exitpriority=100)  # its workers leave by `os._exit`, which skips `atexit`
        _finalizes_in = os.getpid()


def finish(writer: Writer, timeout_seconds: float | None, end: "runs_pb2.End | None" = None) -> bool:
    """Without `end`, a writer has failed if an exception is on its way out, as in a `finally` block."""
    if end is None:
        error = sys.exc_info()[1]
        end = end_after(None if any(error is earlier for earlier in _open.get(writer, ())) else error)
    try:
        return writer.finish(timeout_seconds, end)
    finally:
        _open.pop(writer, None)
        if not _open:
            _release_hooks()


def finish_soon(writer: Writer) -> None:
    """End a writer that nothing can record to any more, without waiting: a garbage collection may be the caller."""
    if writer in _open:
        writer.end_soon(runs_pb2.END_FINISHED, time.monotonic() + FINISH_SECONDS)


def end_after(error: BaseException | None) -> "runs_pb2.End":
    clean = error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    return runs_pb2.END_FINISHED if clean else runs_pb2.END_FAILED


def _exceptions() -> tuple[BaseException | None, ...]:
    """The exception that is being handled, and the one that ended the program."""
    interactive = hasattr(sys, "ps1")  # where the last one may be from hours ago
    return sys.exc_info()[1], None if interactive else getattr(sys, "last_value", None)


def _finish_all(end: "runs_pb2.End | None", patience_seconds: float | None = None) -> None:
    """End all writers side by side. One whose thread outlasts `patience_seconds` is left as it is."""
    began, writers = time.monotonic(), dict(_open)
    for writer, earlier in writers.items():
        new = [error for error in _exceptions() if error is not None and not any(error is old for old in earlier)]
        writer.end_soon(end or end_after(new[0] if new else None), began + FINISH_SECONDS)
    try:
        for writer in writers:
            writer.join(patience_seconds and began + patience_seconds - time.monotonic())
    finally:  # after a Ctrl-C, this stops the wait for the server and spools the rest
        for writer in writers:
            if patience_seconds is None or writer.is_over:
                finish(writer, 0)


def _at_exit() -> None:
    interrupted = bool(_open) and type(_exceptions()[1]) is KeyboardInterrupt
    _finish_all(runs_pb2.END_FAILED if exit_code.is_error() else None)
    if interrupted:
        # After Ctrl-C Python dies of SIGINT, which is what stops a shell's loop over seeds. It decides so by how the
        # last code run from text ended, and the imports of a first flush have just run some.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # A handler that was installed later may call this one and then go on, so only ours ends the process.
    if signal.getsignal(signal.SIGTERM) != _on_sigterm:
        return
    try:
        # The interrupted code may hold a lock that a sealing thread needs, such as that of the standard error.
        _finish_all(runs_pb2.END_FAILED, FINISH_SECONDS + SPOOLING_SECONDS)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _release_hooks() -> None:
    exit_code.release()
    if _in_main_thread():
        if signal.getsignal(signal.SIGTERM) == _on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        nudge.stop()


def _drop_inherited() -> None:
    _open.clear()
    _release_hooks()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_drop_inherited)

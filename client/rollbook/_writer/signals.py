"""The handlers that Rollbook has while a writer is open. It takes only signals that the program leaves alone."""

import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

from rollbook._writer import main_thread, nudge

_RECENT_SECONDS = 10.0

_before_dying: Callable[[], None] | None = None
_ctrl_c_at: float | None = None


def watch(before_dying: Callable[[], None]) -> None:
    """Have a SIGTERM call `before_dying`, and then end the process as it would have."""
    global _before_dying
    _before_dying = before_dying
    if not main_thread.is_current():
        return
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        if in_worker():
            nudge.start(_on_sigterm)
        signal.signal(signal.SIGTERM, _on_sigterm)
    # Workers swallow the KeyboardInterrupt, and their parent then waits for them.
    if in_worker() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_sigint)


def release() -> None:
    if main_thread.is_current():
        if signal.getsignal(signal.SIGTERM) == _on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) == _on_sigint:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        nudge.stop()


def in_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    processes = sys.modules.get("multiprocessing")
    # A spawned worker has its name, but no parent yet, while it imports the main module.
    return processes is not None and (
        processes.parent_process() is not None or processes.current_process().name != "MainProcess"
    )


def worker_had_ctrl_c() -> bool:
    return _ctrl_c_at is not None and time.monotonic() - _ctrl_c_at < _RECENT_SECONDS


def _on_sigint(number: int, frame: FrameType | None) -> None:
    global _ctrl_c_at
    _ctrl_c_at = time.monotonic()
    signal.default_int_handler(number, frame)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # A handler that was installed later may call this one and then go on, so only ours ends the process.
    if signal.getsignal(signal.SIGTERM) != _on_sigterm or _before_dying is None:
        return
    try:
        _before_dying()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)
        if os.getpid() == 1:  # the kernel spares a container's first process every signal that it does not handle
            os._exit(128 + signal.SIGTERM)

"""Sees to it that a SIGTERM reaches the Python handler of a worker that waits for its next task.

Python runs a handler on the main thread, between two instructions. A signal that comes just as that thread begins to
wait is noted, but does not end the wait. A pool terminates a worker at that very moment, and then waits for it without
end. So a thread interrupts such waits now and then with SIGURG, which otherwise means nothing. Python runs the handlers
that are due, and goes on waiting.

`signal.set_wakeup_fd` would tell when a SIGTERM has come, but event loops need it for themselves.
"""

import gc
import queue
import signal
import sys
import threading
from types import FrameType

_PAUSE_SECONDS = 1.0
_WAITING_IN = ("multiprocessing.synchronize", "multiprocessing.connection")  # other code may not retry after a signal

_stops: "list[queue.SimpleQueue[None]]" = []  # unlike an event, these take no lock that a fork could leave held


def start() -> None:
    """On the main thread. It leaves alone a program that has its own use for SIGURG."""
    if signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        signal.signal(signal.SIGURG, _ignore)
        _stops.append(queue.SimpleQueue())
        threading.Thread(target=_nudge_until, args=(_stops[-1],), name="rollbook-nudge", daemon=True).start()


def stop() -> None:
    """On the main thread, also that of a forked child."""
    while _stops:
        _stops.pop().put(None)
    if signal.getsignal(signal.SIGURG) is _ignore:
        signal.signal(signal.SIGURG, signal.SIG_DFL)


def _ignore(*_: object) -> None:
    """Unlike `SIG_IGN`, this interrupts a wait."""


def _nudge_until(stopped: "queue.SimpleQueue[None]") -> None:
    main = threading.main_thread().ident or 0
    while True:
        try:
            return stopped.get(timeout=_PAUSE_SECONDS)
        except queue.Empty:
            if signal.getsignal(signal.SIGURG) is _ignore and _module_running_in(main) in _WAITING_IN:
                signal.pthread_kill(main, signal.SIGURG)


def _module_running_in(thread: int) -> str | None:
    collects = gc.isenabled()
    gc.disable()  # before Python 3.12, a collection within `_current_frames` can deadlock
    try:
        frame: FrameType | None = sys._current_frames().get(thread)
    finally:
        if collects:
            gc.enable()
    return None if frame is None else frame.f_globals.get("__name__")

"""Sees to it that a SIGTERM reaches the Python handler of a worker that waits for its next task.

Python runs a handler on the main thread, between two instructions. A signal that comes just as that thread begins to
wait is noted, but does not end the wait. A pool terminates a worker at that very moment, and then waits for it without
end. So a thread interrupts such waits now and then with SIGURG, which otherwise means nothing. Python runs the handlers
that are due, and goes on waiting.

`signal.set_wakeup_fd` would tell when a SIGTERM has come, but event loops need it for themselves.
"""

import queue
import signal
import threading

from rollbook._writer import main_thread

_PAUSE_SECONDS = 1.0
# These go on after a signal. Other code may not: a `connect`, for one, takes itself for done.
_WAITS = {"multiprocessing.synchronize": ("__enter__", "wait"), "multiprocessing.connection": ("_recv", "_send")}

_stops: "list[queue.SimpleQueue[None]]" = []  # unlike an event, these take no lock that a fork could leave held


def start(on_sigterm: object) -> None:
    """On the main thread. It leaves alone a program that has its own use for SIGURG, or replaces `on_sigterm`."""
    if signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        signal.signal(signal.SIGURG, _ignore)
        _stops.append(queue.SimpleQueue())
        threading.Thread(target=_nudge_until, args=(_stops[-1], on_sigterm), name="rollbook-nudge", daemon=True).start()


def stop() -> None:
    """On the main thread, also that of a forked child."""
    while _stops:
        _stops.pop().put(None)
    if signal.getsignal(signal.SIGURG) is _ignore:
        signal.signal(signal.SIGURG, signal.SIG_DFL)


def _ignore(*_: object) -> None:
    """Unlike `SIG_IGN`, this interrupts a wait."""


def _nudge_until(stopped: "queue.SimpleQueue[None]", on_sigterm: object) -> None:
    main = threading.main_thread().ident or 0
    while True:
        try:
            return stopped.get(timeout=_PAUSE_SECONDS)
        except queue.Empty:
            are_ours = signal.getsignal(signal.SIGURG) is _ignore and signal.getsignal(signal.SIGTERM) is on_sigterm
            if are_ours and _is_waiting():
                signal.pthread_kill(main, signal.SIGURG)


def _is_waiting() -> bool:
    frame = main_thread.frame()
    return frame is not None and frame.f_code.co_name in _WAITS.get(frame.f_globals.get("__name__", ""), ())

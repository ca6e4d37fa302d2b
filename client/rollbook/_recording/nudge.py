"""Sees to it that a SIGTERM reaches its Python handler.

Python runs a handler on the main thread, between two instructions. A signal that comes just as that thread begins to
wait is noted, but does not end the wait. A pool terminates a worker at that very moment, as the worker turns to wait
for another task, and then waits for it without end. So a thread hears of each SIGTERM, and interrupts the wait with
SIGURG, which otherwise means nothing.
"""

import os
import signal
import threading
import time

_PAUSE_SECONDS = 0.1
_NUDGES = 10  # one may come at the same bad moment

_writing: int | None = None  # the pipe to which Python writes the number of each signal as it comes


def start() -> None:
    """On the main thread. It leaves alone a program that has its own use for SIGURG or the wakeup descriptor."""
    global _writing
    if _writing is not None or signal.getsignal(signal.SIGURG) != signal.SIG_DFL:
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (theirs := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(theirs)
        os.close(reading)
        os.close(writing)
        return
    _writing = writing
    signal.signal(signal.SIGURG, _ignore)
    threading.Thread(target=_listen, args=(reading,), name="rollbook-nudge", daemon=True).start()


def stop() -> None:
    """On the main thread, also that of a forked child."""
    global _writing
    writing, _writing = _writing, None
    if writing is None:
        return
    if (current := signal.set_wakeup_fd(-1)) != writing:
        signal.set_wakeup_fd(current)
    if signal.getsignal(signal.SIGURG) is _ignore:
        signal.signal(signal.SIGURG, signal.SIG_DFL)
    os.close(writing)


def _ignore(*_: object) -> None:
    """Unlike `SIG_IGN`, this interrupts a wait."""


def _listen(reading: int) -> None:
    while numbers := os.read(reading, 256):
        for _ in range(_NUDGES if signal.SIGTERM in numbers else 0):
            time.sleep(_PAUSE_SECONDS)
            if signal.getsignal(signal.SIGURG) is _ignore and (main := threading.main_thread().ident):
                signal.pthread_kill(main, signal.SIGURG)
    os.close(reading)

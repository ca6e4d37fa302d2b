"""Everything that Rollbook installs in the process. Importing it installs nothing. docs/process.md lists the hooks.

Python cannot remove a fork hook, so that one stays, and so does the exit hook. `remove` takes away the others.
"""

import _sitebuiltins
import atexit
import functools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from rollbook._base import main_thread
from rollbook._base.limits import MIB

_Callback = Callable[[], object]


class Listener(NamedTuple):
    """What the hooks call."""

    at_exit: _Callback
    on_sigterm: _Callback  # the process dies of the signal afterwards
    on_exit_call: Callable[[SystemExit, FrameType], object]  # with the main thread's frame that called `sys.exit`
    on_thread_error: _Callback  # on a thread that an uncaught exception is ending


_RECENT_SECONDS = 10.0
_WAKE_SECONDS = 1.0
# The functions that are safe to interrupt, since they go on waiting after a signal. Other code may not: an interrupted
# `connect`, for one, behaves as if it had succeeded.
_WAITS = {"multiprocessing.synchronize": ("__enter__", "wait"), "multiprocessing.connection": ("_recv", "_send")}

_pid = os.getpid()  # the process that Rollbook's state belongs to
_resetting: dict[int, threading.RLock] = {}  # by process, since a fork may inherit a lock that nobody will release
_around_forks: list[tuple[_Callback, _Callback]] = []  # what to call in the parent, before a fork and after it
_in_child: list[_Callback] = []
_sees_forks = False
_listener: Listener
_exit_hooks: set[tuple[int, bool]] = set()  # each process that has one, and whether it was a worker by then
_stand_ins: dict[tuple[Any, str], tuple[Any, Any]] = {}  # for an owner's attribute: the original and its stand-in
_waker_stops: "list[queue.SimpleQueue[None]]" = []  # unlike an event, a queue has no lock that a fork could leave held
_ctrl_c_at: float | None = None


def install(listener: Listener) -> None:
    """Install every hook that is not in place yet. Only the main thread can install those for signals."""
    global _listener
    _listener = listener
    watch_forks()
    _watch_exit()
    _stand_in(sys, "exit", _reporting_exit)
    _stand_in(_sitebuiltins.Quitter, "__call__", _reporting_exit)
    _stand_in(threading, "excepthook", _reporting_thread_error)
    if main_thread.is_current():
        _watch_signals()
    _keep_freed_memory()


def remove() -> None:
    """Put back what `install` replaced, except where the program has replaced it since."""
    for (owner, name), (original, stand_in) in _stand_ins.copy().items():
        if getattr(owner, name) is stand_in:
            setattr(owner, name, original)
            _stand_ins.pop((owner, name), None)
    if main_thread.is_current():
        _swap_handler(signal.SIGTERM, _on_sigterm, signal.SIG_DFL)
        _swap_handler(signal.SIGINT, _on_sigint, signal.default_int_handler)
        _swap_handler(signal.SIGURG, _on_sigurg, signal.SIG_DFL)
        while _waker_stops:
            _waker_stops.pop().put(None)


def in_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    processes = sys.modules.get("multiprocessing")
    # A spawned worker has its name, but no parent yet, while it imports the main module.
    return processes is not None and (
        processes.parent_process() is not None or processes.current_process().name != "MainProcess"
    )


def worker_had_ctrl_c() -> bool:
    """Whether this is a worker process that has had a SIGINT in the last few seconds."""
    return _ctrl_c_at is not None and time.monotonic() - _ctrl_c_at < _RECENT_SECONDS


# Forks


def on_fork(*, before: _Callback | None = None, in_parent: _Callback = lambda: None, in_child: _Callback) -> None:
    """List what a module must do around a fork. `in_parent` undoes `before`, and is ignored without it.

    Without the fork hook, `before` and `in_parent` are never called, and `in_child` is called late, by `notice_fork`.
    So `in_child` must not rely on `before`, and a module calls `notice_fork` before it uses what `in_child` resets.
    `in_child` itself must not call it.
    """
    _in_child.append(in_child)
    if before is not None:
        _around_forks.append((before, in_parent))
        if _sees_forks:
            os.register_at_fork(before=before, after_in_parent=in_parent)


def watch_forks() -> None:
    """Install the fork hook. Python has no way to remove it."""
    global _sees_forks
    notice_fork()
    with _resetting.setdefault(_pid, threading.RLock()):
        if not _sees_forks:
            _sees_forks = True
            os.register_at_fork(after_in_child=notice_fork)
            for before, in_parent in _around_forks.copy():
                os.register_at_fork(before=before, after_in_parent=in_parent)


def sees_forks() -> bool:
    """Whether the fork hook is installed, so that a child is reset as it begins."""
    return _sees_forks


def notice_fork() -> None:
    """If this process is a fork that has not been reset yet, call every `in_child` now."""
    global _pid
    if (pid := os.getpid()) != _pid:
        with _resetting.setdefault(pid, threading.RLock()):
            if pid != _pid:
                for reset in _in_child:
                    reset()
                _pid = pid


# The program's end


class _AfterExitHandlers:
    """An argument for `atexit`, which frees it once every handler has run.

    A handler of Rollbook's own would run before those that were registered before `init`. They may still record, and
    that of `multiprocessing` waits for workers that have yet to load their copy of a run.
    """

    def __del__(self) -> None:
        _listener.at_exit()


def _watch_exit() -> None:
    processes = sys.modules.get("multiprocessing")
    has_parent = processes is not None and processes.parent_process() is not None
    if (_pid, has_parent) not in _exit_hooks:
        _exit_hooks.add((_pid, has_parent))
        atexit.register(id, _AfterExitHandlers())
        if has_parent:  # a forked worker leaves by `os._exit`, which skips `atexit`
            from multiprocessing.util import Finalize

            Finalize(None, _listener.at_exit, exitpriority=100)


@functools.cache
def before_shutdown_of(library: Any, action: _Callback) -> None:
    """Call `action` before the `shutdown` of a library that has no hook for that, and before its exit handler.

    Both stay when the last run finishes, since the library's workers may outlive it.
    """
    shutdown = library.shutdown

    @functools.wraps(shutdown)
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        try:
            action()
        finally:
            shutdown(*arguments, **keywords)

    library.shutdown = stand_in
    atexit.register(action)


def _stand_in(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    current = getattr(owner, name)
    original, _ = _stand_ins.get((owner, name), (current, None))
    if current is original:  # anything else is the stand-in, or may call it
        _stand_ins[owner, name] = original, (stand_in := functools.wraps(original)(wrap(original)))
        setattr(owner, name, stand_in)


def _reporting_exit(leave: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        try:
            return leave(*arguments, **keywords)
        except SystemExit as error:
            if main_thread.is_current() and (caller := sys._getframe().f_back) is not None:
                _listener.on_exit_call(error, caller)
            raise

    return stand_in


def _reporting_thread_error(show: Callable[[Any], object]) -> Callable[[Any], object]:
    def stand_in(arguments: Any) -> object:
        if not issubclass(arguments.exc_type, SystemExit):
            _listener.on_thread_error()
        return show(arguments)

    return stand_in


# Signals. Rollbook takes only those that the program leaves alone.


def _watch_signals() -> None:
    takes_sigterm = _swap_handler(signal.SIGTERM, signal.SIG_DFL, _on_sigterm)
    if in_worker():
        # Workers swallow the KeyboardInterrupt, and their parent then waits for them.
        _swap_handler(signal.SIGINT, signal.default_int_handler, _on_sigint)
        if takes_sigterm and _swap_handler(signal.SIGURG, signal.SIG_DFL, _on_sigurg):
            stop: queue.SimpleQueue[None] = queue.SimpleQueue()
            _waker_stops.append(stop)
            threading.Thread(target=_wake_main_thread, args=(stop,), name="rollbook-wake", daemon=True).start()


def _swap_handler(number: int, old: Any, new: Any) -> bool:
    """Give a signal the `new` handler if it has the `old` one, and return whether it had."""
    if has_old := signal.getsignal(number) is old:
        signal.signal(number, new)
    return has_old


def _on_sigint(number: int, frame: FrameType | None) -> None:
    global _ctrl_c_at
    _ctrl_c_at = time.monotonic()
    signal.default_int_handler(number, frame)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # A handler that was installed later may call this one and then go on, so the process ends only if there is none.
    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        return
    try:
        _listener.on_sigterm()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)
        if os.getpid() == 1:  # the kernel spares a container's first process every signal that it does not handle
            os._exit(128 + signal.SIGTERM)


def _on_sigurg(number: int, frame: FrameType | None) -> None:
    """Does nothing. Unlike `SIG_IGN`, it interrupts a wait."""


def _wake_main_thread(stop: "queue.SimpleQueue[None]") -> None:
    """Interrupt a worker process's wait for its next task once a second, so that Python runs pending handlers.

    A SIGTERM that comes just as the main thread begins to wait is noted, but does not end the wait. A pool terminates
    its workers at that very moment, and would then wait for them for ever. `signal.set_wakeup_fd` would tell when the
    signal has come, but event loops need it for themselves.
    """
    while True:
        try:
            return stop.get(timeout=_WAKE_SECONDS)
        except queue.Empty:
            handlers = signal.getsignal(signal.SIGURG), signal.getsignal(signal.SIGTERM)
            if handlers == (_on_sigurg, _on_sigterm) and _main_thread_waits():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


def _main_thread_waits() -> bool:
    frame = main_thread.frame()
    return frame is not None and frame.f_code.co_name in _WAITS.get(frame.f_globals.get("__name__", ""), ())


# Memory


def _keep_freed_memory() -> None:
    """Have glibc reuse what a batch frees, where it would return it to the kernel and pay for each page again.

    glibc raises its thresholds for that to the size of the largest block that has been freed. So this block, which is
    never touched, does what any array of its size would do. It overrides no setting of the user's.
    """
    np.empty(12 * MIB, np.uint8)

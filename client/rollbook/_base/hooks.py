"""Everything that Rollbook installs in the process. Importing it installs nothing. docs/process.md lists the hooks."""

import os
import threading
from collections.abc import Callable

_Callback = Callable[[], object]

_around_forks: list[tuple[_Callback | None, _Callback | None]] = []
_in_child: list[_Callback] = []
_sees_forks = False
_pid = os.getpid()  # the process that Rollbook's state belongs to
_resetting: dict[int, threading.RLock] = {}  # by process, since a fork may inherit a lock that nobody will release


def on_fork(
    before: _Callback | None = None, in_parent: _Callback | None = None, in_child: _Callback | None = None
) -> None:
    """List what a module must do around a fork.

    Without the fork hook, `before` and `in_parent` are never called, and `in_child` is called late, by `notice_fork`.
    So `in_child` must not rely on `before`, and a module calls `notice_fork` before it uses what `in_child` resets.
    `in_child` itself must not call it.
    """
    _around_forks.append((before, in_parent))
    if in_child is not None:
        _in_child.append(in_child)
    if _sees_forks:
        _register(before, in_parent)


def watch_forks() -> None:
    """Install the fork hook. Python has no way to remove it."""
    global _sees_forks
    notice_fork()
    with _resetting.setdefault(_pid, threading.RLock()):
        if not _sees_forks:
            _sees_forks = True
            os.register_at_fork(after_in_child=notice_fork)
            for before, in_parent in _around_forks.copy():
                _register(before, in_parent)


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


def _register(before: _Callback | None, in_parent: _Callback | None) -> None:
    if before is not None:
        os.register_at_fork(before=before)
    if in_parent is not None:
        os.register_at_fork(after_in_parent=in_parent)

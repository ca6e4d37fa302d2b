"""File locks that the kernel releases when their process dies, and that a forked child does not keep alive.

Where a file system has no locks, the note in the lock's file is all there is, and every holder counts as another host.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import socket
import sys
import threading
from pathlib import Path

from rollbook._base import hooks
from rollbook._log.disk import is_full, is_unsupported, sync_file

_UNLOCKED = " without a lock"  # after the host in a note
_held: "set[FileLock]" = set()
_forking = threading.RLock()  # a fork between opening a lock file and noting it would leak the lock into the child


class Locked(Exception):
    """Another holds the lock."""


class FileLock:
    def __init__(self, path: Path, role: str, *, needs_note: bool = True) -> None:
        """Take the lock, and note in its file that this host holds it, as `role`.

        Without `needs_note`, a disk that has no room for the note does not prevent it.

        Raises:
            Locked: It is held.
            FileNotFoundError: Its folder is gone.
        """
        hooks.notice_fork()
        self.path = path
        self._fd = -1
        self._is_lockless = False
        self._host_lock: socket.socket | None = None
        while not self._take():
            pass
        try:
            # An empty note means "released", so it is never empty meanwhile, and other hosts see it before any data.
            note = f"{role} {socket.gethostname()}{_UNLOCKED * self._is_lockless}"
            os.ftruncate(self._fd, os.pwrite(self._fd, note.encode(), 0))
            sync_file(self._fd)
        except OSError as error:
            if needs_note or not is_full(error):
                self._close()
                raise

    @property
    def was_removed(self) -> bool:
        """Whether its file is gone, or it was released, so that it keeps nobody out."""
        return self not in _held or is_removed(self._identity, self.path)

    def release(self, *, remove: bool) -> None:
        """Remove the file or empty it, which tells other hosts that they may take the lock."""
        hooks.notice_fork()
        with _forking:
            if self in _held:
                try:
                    if remove and not self.was_removed:  # or else the file there is another holder's
                        self.path.unlink(missing_ok=True)
                    else:
                        with contextlib.suppress(OSError):  # then it looks as if this process had been killed
                            os.ftruncate(self._fd, 0)
                finally:
                    self._close()

    def _close(self) -> None:
        with _forking:
            if self in _held:
                _held.remove(self)
                with contextlib.suppress(OSError):  # closing is not enough while an unnoticed fork has the descriptor
                    fcntl.flock(self._fd, fcntl.LOCK_UN)
                self._close_descriptors()

    def _close_descriptors(self) -> None:
        os.close(self._fd)
        if self._host_lock is not None:
            self._host_lock.close()
            self._host_lock = None

    def _take(self) -> bool:
        with _forking:
            self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            self._identity = os.fstat(self._fd)
            _held.add(self)
        try:
            self._lock()
            if not self.was_removed:
                return True
        except OSError as error:
            self._close()
            if isinstance(error, BlockingIOError) or error.errno == errno.EADDRINUSE:
                raise Locked(str(self.path)) from None
            raise
        self._close()  # its holder removed the file between our open and our lock
        return False

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if not is_unsupported(error):
                raise
            with _forking:
                self._lock_on_this_host()

    def _lock_on_this_host(self) -> None:
        """Two processes may read an empty note at the same moment, so keep out at least those that can be."""
        if _is_held_without_lock(self.path):
            raise BlockingIOError
        if sys.platform == "linux":  # a name that one socket at a time can have, and that goes with its process
            try:
                self._host_lock = socket.socket(socket.AF_UNIX)
                self._host_lock.bind(f"\0rollbook-{hashlib.sha256(bytes(self.path.resolve())).hexdigest()}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise
        self._is_lockless = True


def is_removed(identity: os.stat_result, path: Path) -> bool:
    """Whether an open file has left `path`. Writing to it would succeed, and keep nothing."""
    try:
        return not os.path.samestat(identity, os.stat(path))
    except FileNotFoundError:
        return True


def _is_held_without_lock(path: Path) -> bool:
    """By this process."""
    return any(lock._is_lockless and lock.path == path for lock in _held.copy())


def last_holder(path: Path) -> tuple[str, bool]:
    """The role of whoever took the lock and has not released it, and whether this host can tell if they live.

    A shared file system may not carry locks between hosts, so a free lock proves nothing about another host.
    """
    try:
        role, _, host = path.read_text(errors="replace").partition(" ")
    except FileNotFoundError:
        return "", True
    if host.endswith(_UNLOCKED):
        return role, _is_held_without_lock(path)
    return role, not host or (host == socket.gethostname() and _has_locks(path))


def _has_locks(path: Path) -> bool:
    """Its holder could lock the file, and yet this process may be unable to, as while NFS's lock service is down."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file.fileno(), fcntl.LOCK_UN)
    except OSError as error:
        return not is_unsupported(error)
    return True


def _drop_inherited() -> None:
    global _forking
    _forking = threading.RLock()
    while _held:
        lock = _held.pop()
        with contextlib.suppress(OSError):
            if not is_removed(os.fstat(lock._fd), lock.path):  # a child that is reset late may have reused it
                lock._close_descriptors()


hooks.on_fork(before=lambda: _forking.acquire(), in_parent=lambda: _forking.release(), in_child=_drop_inherited)

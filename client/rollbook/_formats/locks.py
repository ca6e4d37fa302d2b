"""File locks that the kernel releases when their process dies, and that a forked child does not keep alive."""

import contextlib
import fcntl
import os
import socket
import threading
from pathlib import Path

from rollbook._formats.disk import is_full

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
        self.path = path
        self._fd = -1
        while not self._take():
            pass
        try:
            # An empty note means "released", so it is never empty meanwhile, and other hosts see it before any data.
            os.ftruncate(self._fd, os.pwrite(self._fd, f"{role} {socket.gethostname()}".encode(), 0))
            os.fsync(self._fd)
        except OSError as error:
            if needs_note or not is_full(error):
                self._close()
                raise

    def release(self, *, remove: bool) -> None:
        """Remove the file or empty it, which tells other hosts that they may take the lock."""
        with _forking:
            if self in _held:
                try:
                    if remove:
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
                os.close(self._fd)

    def _take(self) -> bool:
        with _forking:
            self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            _held.add(self)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(self._fd).st_nlink:
                return True
        except OSError as error:
            self._close()
            if isinstance(error, BlockingIOError):
                raise Locked(str(self.path)) from None
            raise
        self._close()  # its holder removed the file between our open and our lock
        return False


def last_holder(path: Path) -> tuple[str, bool]:
    """The role of whoever took the lock and has not released it, and whether this host can tell if they live.

    A shared file system may not carry locks between hosts, so a free lock proves nothing about another host.
    """
    try:
        role, _, host = path.read_text(errors="replace").partition(" ")
    except FileNotFoundError:
        return "", True
    return role, host in ("", socket.gethostname())


def _drop_inherited() -> None:
    for lock in _held:
        os.close(lock._fd)
    _held.clear()
    _forking.release()


os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_drop_inherited)

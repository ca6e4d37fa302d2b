"""File locks that the kernel releases when their process dies, and that a forked child does not keep alive."""

import fcntl
import os
import socket
import threading
from pathlib import Path

_held: "set[FileLock]" = set()
_forking = threading.RLock()  # a fork between opening a lock file and noting it would leak the lock into the child


class Locked(Exception):
    """Another holds the lock."""


class FileLock:
    def __init__(self, path: Path, role: str) -> None:
        """Take the lock, and note in its file that this host holds it, as `role`.

        Raises:
            Locked: It is held.
            FileNotFoundError: Its folder is gone.
        """
        self.path = path
        self._fd = -1
        while not self._take():
            pass
        try:
            os.ftruncate(self._fd, 0)
            os.write(self._fd, f"{role} {socket.gethostname()}".encode())
        except OSError:
            self.release(remove=False)
            raise

    def release(self, *, remove: bool) -> None:
        with _forking:
            if self in _held:
                _held.remove(self)
                try:
                    if remove:
                        self.path.unlink(missing_ok=True)
                finally:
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
            self.release(remove=False)
            if isinstance(error, BlockingIOError):
                raise Locked(str(self.path)) from None
            raise
        self.release(remove=False)  # its holder removed the file between our open and our lock
        return False


def last_holder(path: Path) -> tuple[str, bool]:
    """The role of whoever last took the lock, and whether that was on this host.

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

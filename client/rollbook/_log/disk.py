"""Every change to a file goes through `Disk`, so that a test can make any of them fail."""

import contextlib
import errno
import fcntl
import os
import secrets
from pathlib import Path

_ENOTSUPP = 524  # Linux's own, which some cluster file systems let out
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, errno.ENOTTY, _ENOTSUPP)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_unsupported(error: OSError) -> bool:
    """Whether the file system lacks the call, so that trying again cannot help."""
    return error.errno in _UNSUPPORTED


def sync_file(fd: int) -> None:
    """Make a file or a folder as durable as its file system can. Some cannot sync a folder, and a few nothing."""
    # On macOS, `fsync` stops at the drive's cache.
    full = getattr(fcntl, "F_FULLFSYNC", None)
    for sync in (os.fsync,) if full is None else (lambda fd: fcntl.fcntl(fd, full), os.fsync):
        try:
            sync(fd)
            return
        except OSError as error:
            if not is_unsupported(error):
                raise


class Disk:
    def create(self, path: Path) -> int:
        """Open a new file for appending."""
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)

    def write(self, fd: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(fd, rest) :]

    def sync(self, fd: int) -> None:
        sync_file(fd)

    def truncate(self, path: Path, size: int) -> None:
        os.truncate(path, size)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def make_folder(self, path: Path) -> None:
        path.mkdir(exist_ok=True)

    def sync_path(self, path: Path) -> None:
        """Make a file's contents durable, or a folder's entries."""
        fd = os.open(path, os.O_RDONLY)
        try:
            self.sync(fd)
        finally:
            os.close(fd)

    def make_folders(self, path: Path) -> None:
        """Create `path` and what is missing above it, durably."""
        if not path.is_dir():
            self.make_folders(path.parent)
            self.make_folder(path)
            try:
                self.sync_path(path.parent)
            except OSError:
                with contextlib.suppress(OSError):
                    path.rmdir()  # or the next attempt would take it for durable
                raise

    def put(self, path: Path, data: bytes | memoryview, *, shared: bool = False) -> None:
        """Write a whole file durably. Whatever happens, `path` is as it was or has all of `data`.

        Pass `shared` if another process may be writing the same path.
        """
        self.make_folders(path.parent)
        # A fixed name lets the next attempt clear away what a crash left. pyarrow skips names with a leading dot.
        draft = path.with_name(f".{path.name}{'.' + secrets.token_hex(4) if shared else ''}.tmp")
        self.remove(draft)
        try:
            fd = self.create(draft)
            try:
                self.write(fd, data)
                self.sync(fd)
            finally:
                os.close(fd)
            self.rename(draft, path)
        except OSError:
            with contextlib.suppress(OSError):  # the first error is the one to report
                self.remove(draft)
            raise
        self.sync_path(path.parent)

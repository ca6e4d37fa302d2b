"""Every change to a file goes through `Disk`, so that a test can make any of them fail."""

import contextlib
import errno
import os
import secrets
from pathlib import Path


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class Disk:
    def create(self, path: Path) -> int:
        """Open a new file for appending."""
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)

    def write(self, fd: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(fd, rest) :]

    def sync(self, fd: int) -> None:
        os.fsync(fd)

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

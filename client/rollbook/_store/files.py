"""What a store needs of the place that holds it, and a folder as such a place. `bucket.py` has the other.

A file is named by its *key*: its path below the store's root, with `/` between names. The root's own key is empty.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from rollbook._base.errors import RollbookError
from rollbook._log.disk import Disk

if TYPE_CHECKING:
    import pyarrow as pa

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class StoreUnavailable(RollbookError, OSError):
    """A bucket did not do what was asked, which says nothing of the files in it."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # a setting is wrong, so waiting will not help


class FileInfo(NamedTuple):
    size: int
    changed_nanos: int  # since 1970, by the store's own clock. Unlike a modification time, no copy can set it


class Files(Protocol):
    is_remote: bool  # any call may take seconds, and may raise `StoreUnavailable`

    def url(self, key: str) -> str:
        """The name that a user knows the file by."""

    def arrow(self, key: str) -> tuple[pa.fs.FileSystem, str]:
        """Where pyarrow finds the file."""

    def check(self) -> None:
        """Raise `StoreUnavailable` unless files can be listed."""

    def read(self, key: str) -> bytes:
        """Raises `FileNotFoundError`. A file that is replaced meanwhile may come back cut short."""

    def open(self, key: str) -> contextlib.AbstractContextManager[pa.NativeFile]:
        """A file that is never replaced, to read ranges of. Raises `FileNotFoundError`."""

    def names(self, folder: str) -> list[str]:
        """What lies directly in a folder, sorted, but for names that start with a dot."""

    def walk(self, folder: str) -> dict[str, FileInfo]:
        """Every file below a folder, by its key."""

    def changed_nanos(self, folder: str) -> int | None:
        """When a name was last added to a folder or removed from it. None if that is not known."""

    def touch(self, key: str) -> None:
        """Make a new, empty file, which a power cut may undo."""

    def put(self, key: str, data: bytes | memoryview, *, shared: bool = False) -> None:
        """As `Disk.put`: durably, and whole or not at all."""

    def rename(self, key: str, target: str) -> None: ...

    def remove(self, key: str) -> None:
        """It need not exist."""

    def sync(self, folder: str) -> None:
        """Make durable what was renamed or removed in a folder."""

    def prune(self, folder: str) -> None:
        """Remove a folder if it is empty."""

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """As the built-in, but a few items ahead where `work` would mostly wait for these files."""


class FolderFiles:
    is_remote = False

    def __init__(self, root: Path, disk: Disk) -> None:
        self._prefix = os.path.join(root, "")
        self._disk = disk

    def url(self, key: str) -> str:
        return (self._prefix + key).rstrip("/") or "/"

    def arrow(self, key: str) -> tuple[pa.fs.FileSystem, str]:
        from pyarrow.fs import LocalFileSystem

        return LocalFileSystem(), self.url(key)

    def check(self) -> None:
        pass

    def read(self, key: str) -> bytes:
        with open(self.url(key), "rb", buffering=0) as file:
            return file.readall()

    def open(self, key: str) -> contextlib.AbstractContextManager[pa.NativeFile]:
        import pyarrow as pa

        return contextlib.closing(pa.OSFile(os.fsencode(self.url(key))))

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.url(folder)) if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, folder: str) -> dict[str, FileInfo]:
        """Other errors than these are raised, or a folder that cannot be read would pass for an empty one."""
        found, waiting = {}, [folder]
        while waiting:
            parent = waiting.pop()
            try:
                entries = list(os.scandir(self._prefix + parent))
            except (FileNotFoundError, NotADirectoryError):
                continue
            for entry in entries:
                key = f"{parent}/{entry.name}"
                try:
                    is_loop = entry.is_symlink() and _is_loop(entry)
                    if not is_loop and entry.is_dir():
                        waiting.append(key)
                        continue
                    status = entry.stat(follow_symlinks=not is_loop)
                except FileNotFoundError:
                    continue
                found[key] = FileInfo(status.st_size, status.st_ctime_ns)
        return found

    def changed_nanos(self, folder: str) -> int | None:
        try:
            return os.stat(self.url(folder)).st_ctime_ns
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def touch(self, key: str) -> None:
        self._disk.make_folders(self._path(key).parent)
        os.close(self._disk.create(self._path(key)))

    def put(self, key: str, data: bytes | memoryview, *, shared: bool = False) -> None:
        self._disk.put(self._path(key), data, shared=shared)

    def rename(self, key: str, target: str) -> None:
        self._disk.rename(self._path(key), self._path(target))

    def remove(self, key: str) -> None:
        self._disk.remove(self._path(key))

    def sync(self, folder: str) -> None:
        self._disk.sync_path(self._path(folder))

    def prune(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.url(folder))

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        return map(work, items)

    def _path(self, key: str) -> Path:
        return Path(self.url(key))


def _is_loop(link: os.DirEntry[str]) -> bool:
    """Whether a link leads to itself, or to a folder that it lies in. It then counts as a file that cannot be read."""
    try:
        return link.is_dir() and Path(link.path).parent.resolve().is_relative_to(os.path.realpath(link.path))
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return True

"""Disks that fail, fill up and lose power."""

import errno
import os
import threading
from pathlib import Path

from rollbook._log.disk import Disk


class WatchedDisk(Disk):
    """Calls `before` ahead of each operation. It really syncs nothing, which no test could tell, and is faster so."""

    def __init__(self):
        self._paths = {}

    def before(self, operation, path):
        pass

    def create(self, path):
        self.before("create", path)
        fd = super().create(path)
        self._paths[fd] = path
        return fd

    def write(self, fd, data):
        super().write(fd, data[: len(data) // 2])
        self.before("write", self._paths[fd])
        super().write(fd, data[len(data) // 2 :])

    def sync(self, fd):
        self.sync_path(self._paths[fd])

    def sync_path(self, path):
        self.before("sync", path)

    def truncate(self, path, size):
        self.before("truncate", path)
        super().truncate(path, size)

    def rename(self, source, target):
        self.before("rename", target)
        super().rename(source, target)

    def remove(self, path):
        self.before("remove", path)
        super().remove(path)

    def make_folder(self, path):
        self.before("mkdir", path)
        super().make_folder(path)


class FillingDisk(WatchedDisk):
    full = False

    def before(self, operation, path):
        if self.full and operation in ("write", "mkdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class _Node:
    def __init__(self, synced):
        self.synced = synced  # a file's bytes, or a folder's names and nodes


class MortalDisk(WatchedDisk):
    """Knows what would be left of `root` after a crash. The operations whose numbers are in `failing` fail."""

    def __init__(self, root, failing=(), on_operation=lambda: None):
        super().__init__()
        root.mkdir()
        self.operations = []
        self._root, self._failing, self._on_operation = root, failing, on_operation
        self._nodes = {root: _Node({})}
        self._lock = threading.RLock()

    def before(self, operation, path):
        with self._lock:
            self._on_operation()
            self.operations.append(operation)
            if len(self.operations) - 1 in self._failing:
                raise OSError(errno.EIO, f"{operation} failed")

    def create(self, path):
        fd = super().create(path)
        self._nodes[path] = _Node(b"")
        return fd

    def make_folder(self, path):
        super().make_folder(path)
        self._nodes[path] = _Node({})

    def rename(self, source, target):
        super().rename(source, target)
        self._nodes[target] = self._nodes.pop(source)

    def sync_path(self, path):
        super().sync_path(path)
        self._nodes[path].synced = self._entries(path) if path.is_dir() else path.read_bytes()

    def remains(self, *, names, contents):
        """Relative path to bytes, with or without the `names` and the `contents` that were never synced."""

        def walk(path, node):
            if isinstance(node.synced, bytes):
                yield path.relative_to(self._root), path.read_bytes() if contents else node.synced
            else:
                for name, child in (self._entries(path) if names else node.synced).items():
                    yield from walk(path / name, child)

        return dict(walk(self._root, self._nodes[self._root]))

    def _entries(self, folder):
        return {path.name: self._nodes[path] for path in folder.iterdir() if path in self._nodes}


def files_of(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def lasting_files_of(root):
    """Without the empty notes for catalogs, which come and go."""
    return {path: data for path, data in files_of(root).items() if "_changes" not in path.parts}


def restore(files, root: Path):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root

"""Takes a file as it is now, though the trainer may overwrite or remove it as soon as `save` returns.

A small file is copied at once. For a large one that would hold up the loop, so it gets a lease where Linux grants one:
whatever opens the file to write it then waits until the copy is done. Another process makes that copy, because a
writer such as `torch.save` waits while it holds the GIL.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path
from typing import IO

from rollbook._base import limits
from rollbook._writer.files.contents import Content, of_bytes, scratch_file

_IN_MEMORY_BYTES = limits.MIB
_AT_ONCE_BYTES = 16 * limits.MIB
_LEASE_SECONDS = 40


def check_size(size: int) -> None:
    if size > limits.FILE_BYTES:
        raise ValueError(f"it has {size:,} bytes, which passes the limit of 16 GiB a file")


def of_path(path: Path, folder: Path) -> Content:
    """`folder` takes the copy. Raises `OSError` or `ValueError`."""
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise ValueError("it is a folder; save its files, or pack it with shutil.make_archive")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is no regular file")
    check_size(status.st_size)
    with path.open("rb", buffering=0) as source:
        if status.st_size <= _IN_MEMORY_BYTES:
            return of_bytes(source.readall())
        with contextlib.ExitStack() as on_failure:
            copy = on_failure.enter_context(scratch_file(folder))
            content = _leased_copy(source, copy) if status.st_size > _AT_ONCE_BYTES else None
            if content is None:
                before = os.fstat(source.fileno())
                shutil.copyfileobj(source, copy, limits.MIB)
                if _has_changed(before, os.fstat(source.fileno())) or copy.tell() != before.st_size:
                    raise ValueError("it changed while it was read; save it once it is written")
                copy.seek(0)
                content = Content("file", lambda: copy)
            on_failure.pop_all()
            content.disk_bytes = status.st_size
            return content


def _leased_copy(source: IO[bytes], copy: IO[bytes]) -> Content | None:
    """None where there is no lease to be had, as on macOS or NFS, or for a file that is still open for writing."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return None
    try:
        fcntl.fcntl(source, fcntl.F_SETSIG, signal.SIGWINCH)  # the usual signal would end the process
        fcntl.fcntl(source, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(source, fcntl.F_SETOWN, 0)  # from here on nobody gets one
        before, name = os.fstat(source.fileno()), source.name
        # The lease lasts until the last process that has this file open closes it. Ctrl-C must not end the copy.
        copier = subprocess.Popen(["cat"], stdin=source, stdout=copy, stderr=subprocess.PIPE, start_new_session=True)
    except OSError:
        return None

    def finished() -> IO[bytes]:
        complaint = copier.communicate()[1].decode(errors="replace").strip()
        copied = os.fstat(copy.fileno())
        # The kernel breaks a lease that has kept a writer waiting for too long, by default 45 seconds.
        if copied.st_size != before.st_size or (
            copied.st_mtime - began > _LEASE_SECONDS and _was_rewritten(name, before)
        ):
            copy.close()
            raise ValueError(f"it could not be copied ({complaint or 'it changed meanwhile'})")
        copy.seek(0)
        return copy

    began = os.fstat(copy.fileno()).st_ctime
    return Content("file", finished, is_slow=True)


def _has_changed(before: os.stat_result, after: os.stat_result) -> bool:
    return (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns)


def _was_rewritten(name: str, before: os.stat_result) -> bool:
    try:
        after = os.stat(name)
    except FileNotFoundError:
        return False
    return after.st_ino == before.st_ino and _has_changed(before, after)

"""Keeps the server's memory near what it uses."""

import ctypes
import importlib
import os
import platform
import threading
import time
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # of glibc's malloc.h
_STATM = Path("/proc/self/statm")
_WATCH_SECONDS = 0.1
_ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"


def share_one_heap() -> None:
    """Have all threads allocate from one heap, unless MALLOC_ARENA_MAX says otherwise. Call it before they start.

    glibc gives threads heaps of their own, and each keeps what the largest batch that passed through it took. The
    server's threads take turns at the GIL anyway, so they gain nothing by that. That heap also keeps up to 64 MiB
    that is free: memory that is new from the kernel costs more to touch than a flush takes to fill it.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        for setting in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 20 << 20), (_M_TRIM_THRESHOLD, 64 << 20)):
            ctypes.CDLL(None).mallopt(*setting)


def give_back_beyond(size: int) -> None:
    """From now on, return the heap's holes to the kernel whenever the process is larger than that.

    Large batches leave holes of hundreds of MiB, which glibc by itself returns only from the heap's end.
    """

    def watch() -> None:
        trim, page = ctypes.CDLL(None).malloc_trim, os.sysconf("SC_PAGE_SIZE")
        while True:
            if int(_STATM.read_text().split()[1]) * page > size:
                trim(0)
            time.sleep(_WATCH_SECONDS)

    if platform.libc_ver()[0] == "glibc" and _STATM.exists():
        threading.Thread(target=watch, name="rollbook-heap", daemon=True).start()


def keep_arrow_on_the_heap() -> None:
    """Have Arrow use that heap too, unless ARROW_DEFAULT_MEMORY_POOL says otherwise. Call it before pyarrow loads.

    Its own allocator keeps tens of MiB for each thread that has flushed. It is the quicker for large scans, though, so
    the dashboard's processes must not inherit the choice.
    """
    if _ARROW_POOL not in os.environ:
        os.environ[_ARROW_POOL] = "system"
        try:
            importlib.import_module("pyarrow").default_memory_pool()  # which settles it
        finally:
            del os.environ[_ARROW_POOL]

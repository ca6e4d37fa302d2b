"""Keeps the server's memory near what it uses."""

import ctypes
import os
import platform

_M_ARENA_MAX = -8  # of glibc's malloc.h


def share_one_heap() -> None:
    """Have all threads allocate from one heap, unless MALLOC_ARENA_MAX says otherwise. Call it before they start.

    glibc gives threads heaps of their own, and each keeps what the largest batch that passed through it took. The
    server's threads take turns at the GIL anyway, so they gain nothing by that.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

"""Makes this process pass for another host."""

import contextlib
import socket
import time

import pytest


@contextlib.contextmanager
def on_host(name, ahead_seconds=0):
    """With a name of its own, and a time that may be wrong. A server in another process keeps the right one."""
    time_ns = time.time_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: name)
        if ahead_seconds:
            patch.setattr(time, "time_ns", lambda: time_ns() + ahead_seconds * 10**9)
            patch.setattr(time, "time", lambda: time.time_ns() / 1e9)
        yield

"""Waiting on a user's thread, where a signal's handler may run at any point and must find no lock held."""

import time
from collections.abc import Callable


def poll(condition: Callable[[], bool], timeout_seconds: float | None) -> bool:
    """Whether `condition` came true in time. It is noticed within about 2% of the time that this took."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if timeout_seconds is not None and waited >= timeout_seconds:
            return False
        time.sleep(min(0.0002 + waited / 50, 0.05))
    return True

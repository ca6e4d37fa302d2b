"""What the main thread is doing, as any thread can see it."""

import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


def is_current() -> bool:
    return threading.current_thread() is threading.main_thread()


def frame() -> FrameType | None:
    """Its innermost frame, if it is running any Python code."""
    found: FrameType | None = sys._getframe().f_back if is_current() else _among(sys._current_frames)
    return found


def exception() -> BaseException | None:
    """The one that it is handling."""
    found = _among(sys._current_exceptions)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    return error


def _among(by_thread: Callable[[], dict[int, Any]]) -> Any:
    # Before Python 3.12, a collection within these functions can deadlock.
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        return by_thread().get(threading.main_thread().ident or 0)
    finally:
        if must_pause:
            gc.enable()

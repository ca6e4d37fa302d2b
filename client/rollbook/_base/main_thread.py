"""What the main thread is doing, as any thread can see it."""

import gc
import sys
import threading
from collections.abc import Callable
from functools import partial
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
    calls: list[partial[Any]] = [partial(by_thread)]
    if sys.version_info < (3, 12) and gc.isenabled():
        # These functions can deadlock if a collection starts inside them. None is due just after a young one, and
        # `map` makes both calls with no Python code between them, in which another thread could make one due.
        calls.insert(0, partial(gc.collect, 0))
    *_, found = map(partial.__call__, calls)
    return found.get(threading.main_thread().ident)

"""Learns whether `sys.exit` ended the program with an error, which Python does not tell its exit handlers."""

import sys
import threading
from typing import Any, NoReturn

_replaced: Any = sys.exit
_failed = False


def watch() -> None:
    """Stand in for `sys.exit` until `release`. It raises the same exception as before."""
    global _replaced
    if type(sys.exit) is type(len):  # another's stand-in may call ours, and the two would call each other
        _replaced, sys.exit = sys.exit, _exit


def release() -> None:
    if sys.exit is _exit:
        sys.exit = _replaced


def is_error() -> bool:
    return _failed


class _Witness:
    """Travels with a `SystemExit`. If nothing catches that, Python frees it with no code of the program running."""

    def __del__(self) -> None:
        global _failed
        _failed = _failed or sys._getframe().f_back is None


def _exit(status: Any = None, /) -> NoReturn:
    try:
        _replaced(status)
    except SystemExit as error:
        if error.code not in (None, 0) and threading.current_thread() is threading.main_thread():
            vars(error)["_rollbook_witness"] = _Witness()
        raise
    raise AssertionError("sys.exit returned")

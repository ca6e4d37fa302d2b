"""Has a fork wait while a gRPC call connects.

gRPC resumes a half-made connection in a forked child, which can abort the child and break the parent's call. Turning
off its fork support would prevent that, but would hang a child that makes gRPC calls of its own.

Only that moment is waited for, since Python discards an exception that a signal handler raises within a fork's hook.
"""

import time
from collections.abc import Callable
from functools import partial

from rollbook._base import hooks
from rollbook._base.polling import poll

_MOST_SECONDS = 0.5

_holds: dict[object, float] = {}  # with each, when it lapses


def hold() -> Callable[[], object]:
    """Make forks wait until the result is called, or for half a second from now."""
    hooks.notice_fork()
    key = object()
    _holds[key] = time.monotonic() + _MOST_SECONDS
    return lambda: _holds.pop(key, None)


def _wait() -> None:
    for key, lapses in _holds.copy().items():
        poll(partial(_is_released, key), lapses - time.monotonic())


def _is_released(key: object) -> bool:
    return key not in _holds


hooks.on_fork(before=_wait, in_child=_holds.clear)

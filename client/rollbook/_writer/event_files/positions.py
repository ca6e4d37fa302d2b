"""How far a run has read each event file of a folder.

Ranks that run one script all call `init` with the same id and folder. They take turns, and keep the positions in a
small file beside the spools, so that each value is stored once whichever of them ends first. The last one removes it.
"""

import contextlib
import fcntl
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rollbook._base.polling import poll
from rollbook._base.times import SILENCE_SECONDS

_TURN_SECONDS = 5.0


class Positions:
    """Use `offsets` and `earlier` only during a `turn`. If the file cannot be used, they are this process's own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offsets: dict[str, int] = {}  # by file, where its next record begins
        self.earlier: dict[str, int] = {}  # the size of each file that was there before the run, until it grows
        self._followers: dict[str, float] = {}  # when each last took its turn
        self._id = secrets.token_hex(8)

    @property
    def is_alone(self) -> bool:
        return not self._followers.keys() - {self._id}

    @contextlib.contextmanager
    def turn(self, *, is_last: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                file = self._locked(stack)
                stack.callback(self._save, file, is_last)
                self._load(file)
            yield

    def _locked(self, stack: contextlib.ExitStack) -> TextIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            file = self.path.open("a+")
            stack.callback(_close, file)
            if not poll(lambda: _try_lock(file), _TURN_SECONDS):  # noqa: B023
                raise TimeoutError
            if os.fstat(file.fileno()).st_nlink:  # otherwise it was removed while this process waited
                return file

    def _load(self, file: TextIO) -> None:
        file.seek(0)
        with contextlib.suppress(ValueError):  # it is new, or a kill has cut it short
            followers, offsets, earlier = json.load(file)
            self._followers = {id: at for id, at in followers.items() if time.time() - at < SILENCE_SECONDS}
            if not self.is_alone or self._id in followers:
                self.offsets = offsets | {key: at for key, at in self.offsets.items() if at > offsets.get(key, 0)}
                self.earlier = {key: size for key, size in earlier.items() if key not in self.offsets}

    def _save(self, file: TextIO, is_last: bool) -> None:
        self._followers[self._id] = 0.0 if is_last else time.time()
        with contextlib.suppress(OSError):
            if is_last and self.is_alone:
                self.path.unlink()
            else:
                file.truncate(0)
                file.write(json.dumps([self._followers, self.offsets, self.earlier]))
                file.flush()


def _try_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _close(file: TextIO) -> None:
    with contextlib.suppress(OSError), file:
        fcntl.flock(file, fcntl.LOCK_UN)  # closing would not release it if a fork has inherited the file

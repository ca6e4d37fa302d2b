"""Whether another process may still record to a run of which this process has let go.

Each child that is given the run also gets the writing end of a pipe, which it never uses. The reading end shows when
the last of them has ended, in whatever way. Any other pickle may be loaded at any time, so it keeps the run shared.
"""

import os
import sys
import weakref
from typing import Any


class Sharing:
    def __init__(self) -> None:
        self._is_pickled = False
        self._reading: int | None = None
        self._writing: int | None = None
        self._spawned: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def is_shared(self) -> bool:
        """Only meaningful after `let_go`."""
        if self._is_pickled or self._reading is None:
            return self._is_pickled
        try:
            return os.read(self._reading, 1) != b""
        except OSError:  # it would block, since a child has the other end
            return True

    def note_fork(self) -> None:
        """Call this before the fork, so that the child inherits the pipe."""
        if self._reading is None:
            try:
                self._reading, self._writing = os.pipe()
                os.set_blocking(self._reading, False)
            except OSError:  # no descriptor is left, so the child's end will go unnoticed
                self._is_pickled = True

    def note_pickle(self) -> None:
        context = sys.modules.get("multiprocessing.context")
        child = context and context.get_spawning_popen()
        if not child:
            self._is_pickled = True
        elif child not in self._spawned:  # a descriptor may be passed to a child only once
            self._spawned.add(child)
            self.note_fork()
            if self._writing is not None:
                child.duplicate_for_child(self._writing)

    def let_go(self) -> None:
        """Close this process's own writing end, since it will give the run to no more children."""
        writing, self._writing = self._writing, None
        if writing is not None:
            os.close(writing)

    def close(self) -> None:
        self.let_go()
        reading, self._reading = self._reading, None
        if reading is not None:
            os.close(reading)

"""Knows whether a bucket answers, so that nothing that is in a hurry has to find out by waiting."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from rollbook._base.errors import RollbookError
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import Store
from rollbook.v1 import runs_pb2

_log = logging.getLogger("rollbook.service")

_LOOK_SECONDS = 10.0
_LOOK_AGAIN_SECONDS = 0.5  # in an outage


class StoreWatch:
    """It also reads the tombstones of the runs that are recording, which another process may write at any time."""

    def __init__(
        self, store: Store, writers: Callable[[], list[runs_pb2.Writer]], on_return: Callable[[], None]
    ) -> None:
        self.outage: str | None = None  # its cause
        self._store = store
        self._writers = writers
        self._on_return = on_return
        self._thread = threading.Thread(target=self._watch, name="rollbook-watch", daemon=True)
        self._stopped = threading.Event()
        self._woken = threading.Event()

    def start(self) -> None:
        if self._store.files.is_remote:
            self._thread.start()

    def stop(self) -> None:
        """It waits for a request that is under way, since pyarrow must not be in one when the interpreter ends."""
        self._stopped.set()
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()

    def look_again(self) -> None:
        """If there is an outage, find out now whether it is over."""
        if self.outage is not None:
            self._look()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around any use of the store. In an outage it raises `StoreUnavailable` at once."""
        if (cause := self.outage) is not None:
            raise StoreUnavailable(cause)
        try:
            yield
        except StoreUnavailable:
            self._woken.set()  # it may be about one file, so the other writers go on until the bucket is asked
            raise

    def _watch(self) -> None:
        while not self._stopped.is_set():
            if self._look():
                # One at a time: there may be thousands, and the flushes come first. Those report what fails here.
                for writer in {(writer.project, writer.run): writer for writer in self._writers()}.values():
                    if self._woken.is_set():
                        break
                    with contextlib.suppress(RollbookError), self.asking():
                        self._store.read_tombstone(writer)
            self._stopped.wait(_LOOK_AGAIN_SECONDS)
            self._woken.wait(0 if self.outage else _LOOK_SECONDS)
            self._woken.clear()

    def _look(self) -> bool:
        try:
            self._store.files.check()
        except StoreUnavailable as error:
            if self.outage is None:
                _log.error("batches wait in the journal until the store answers: %s", error)
            self.outage = str(error)
            return False
        if self.outage is not None:
            self.outage = None
            _log.warning("%s answers again", self._store.url)
            self._on_return()
        return True

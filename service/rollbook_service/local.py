"""The store in the trainer's own process: the server's ingest, behind the transport interface, with no socket."""

import concurrent.futures
import threading
from collections.abc import Iterator
from pathlib import Path

from rollbook._base import hooks
from rollbook._store.store import Store
from rollbook.v1 import service_pb2
from rollbook_service.ingest.journals import DEFAULT_FLUSH_SECONDS, GUEST, Journals
from rollbook_service.ingest.observer import Observer
from rollbook_service.ingest.record_call import FLUSHED, RecordCall

_CLOSE_SECONDS = 5.0  # for the rest of a dead process's journal; what takes longer stays for the next start

# A fork waits for a flush to end. The child would otherwise inherit, held for ever, the locks of pyarrow and of the
# imports that it makes on first use, and its own flush would hang.
_flushing = threading.RLock()
_was_forked_in_flush = False  # which can happen only without the fork hook


class FolderTransport:
    def __init__(self, root: Path) -> None:
        """Make `root` a store, and start to recover what dead processes left in it."""
        if _was_forked_in_flush:
            raise OSError("this process was forked while its parent wrote Parquet, and so cannot write any itself")
        store = Store(root)
        store.create()
        self._observer = Observer()
        self._journals = Journals(
            store,
            store.journal,
            role=GUEST,
            flush_seconds=DEFAULT_FLUSH_SECONDS,
            workers=1,
            observer=self._observer,
            flush_guard=_flushing,
        )
        self._closed = threading.Event()

    def record(self, requests: Iterator[bytes]) -> Iterator[service_pb2.RecordResponse]:
        call = RecordCall(self._journals, self._observer, is_in_process=True)
        try:
            for payload in requests:
                yield call.answer(payload)
                if (stored := call.awaited_flush()) is not None:
                    while not concurrent.futures.wait([stored], timeout=0.1).done:
                        if self._closed.is_set():
                            return
                    call.close()
                    yield FLUSHED
                    return
        finally:
            call.close()

    def close(self) -> None:
        self._closed.set()
        self._journals.close(timeout_seconds=_CLOSE_SECONDS)


def _after_fork() -> None:
    global _flushing, _was_forked_in_flush
    _was_forked_in_flush |= not _flushing.acquire(blocking=False)
    _flushing = threading.RLock()


hooks.on_fork(before=lambda: _flushing.acquire(), in_parent=lambda: _flushing.release(), in_child=_after_fork)

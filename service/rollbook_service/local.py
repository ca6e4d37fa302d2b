"""The store in the trainer's own process: the server's ingest, behind the transport interface, with no socket."""

import concurrent.futures
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from rollbook._store.store import Store
from rollbook.v1 import service_pb2
from rollbook_service.ingest.journals import DEFAULT_FLUSH_SECONDS, GUEST, Journals
from rollbook_service.ingest.observer import Observer
from rollbook_service.ingest.record_call import FLUSHED, RecordCall

_CLOSE_SECONDS = 5.0  # for the rest of a dead process's journal; what takes longer stays for the next start

# A fork waits for a flush to end. The child would otherwise inherit, held for ever, the locks of pyarrow and of the
# imports that it makes on first use, and its own flush would hang.
_flushing = threading.RLock()
os.register_at_fork(before=_flushing.acquire, after_in_parent=_flushing.release, after_in_child=_flushing.release)


class FolderTransport:
    def __init__(self, root: Path) -> None:
        """Make `root` a store, and start to recover what dead processes left in it."""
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

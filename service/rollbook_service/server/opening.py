"""Makes a store and a journal folder ready for a server, or says why they are not."""

import contextlib
from pathlib import Path

from rollbook._base import hooks
from rollbook._base.errors import RollbookError
from rollbook._log.disk import Disk, is_full
from rollbook._log.locks import FileLock, Locked
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import Store
from rollbook_service.ingest.journals import SERVER

_NOTE = "store"  # in a journal folder: the URL of the bucket that it last wrote to


def open_store(
    root: Path | str, journal: Path | None, disk: Disk, exclusive: bool, stack: contextlib.ExitStack
) -> Store:
    """With `exclusive`, the journal folder is this server's until `stack` closes. It may wait for a bucket."""
    hooks.watch_forks()  # a child of the program that serves must not keep the journal locked
    store = Store(root.resolve() if isinstance(root, Path) else root, disk, journal and journal.resolve())
    try:
        if not store.files.is_remote:
            store.create()
        disk.make_folders(store.journal)
        if exclusive:
            # It starts on a full disk too, since runs are deleted through it.
            stack.callback(FileLock(store.journal / "server.lock", SERVER, needs_note=False).release, remove=True)
        _pair(store)
    except Locked:
        cause = f"another server has the journal {store.journal}"
        raise RollbookError(f"{cause}; stop it, or pass another --journal") from None
    except StoreUnavailable:
        raise
    except OSError as error:
        raise RollbookError(f"cannot write to the store or the journal ({error}); choose another folder") from None
    return store


def _pair(store: Store) -> None:
    """A bucket that does not answer is a mistake at first, and an outage once this journal has written to it."""
    note = store.journal / _NOTE
    known = note.read_text(errors="replace").strip() if note.is_file() else None
    if known not in (None, store.url) and any(store.journal.glob("*/*.seg")):
        raise RollbookError(
            f"the journal {store.journal} holds batches for {known}; serve that store once to flush them, "
            f"or remove {note} if {store.url} is a copy of it"
        )
    if not store.files.is_remote:
        note.unlink(missing_ok=True)
        return
    try:
        store.create()
    except StoreUnavailable as error:
        if error.is_refusal or known != store.url:
            raise
    if known != store.url:
        try:
            store.disk.put(note, f"{store.url}\n".encode())
        except OSError as error:
            if not is_full(error):
                raise

"""Removes runs and tables from a store, and keeps a deleted run from coming back.

Deleting a run writes its tombstone first, and then removes its journals, parts and edits and, last, its records. The
tombstone stays for good. Deleting a table takes its parts out of each writer's record, and then removes the files.
It leaves no tombstone, so rows that arrive later are stored.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from rollbook._base.errors import BadQuery, Damaged
from rollbook._base.times import now_micros
from rollbook._log.disk import is_full
from rollbook._log.locks import Locked, last_holder
from rollbook._log.segments import LOCK_NAME, Log, segments
from rollbook._protocol.tables import STORED_TABLES
from rollbook._store import pages
from rollbook._store.store import RunFolder, Store, folder_of, is_buried, writer_of
from rollbook._transport.interface import TurnedAway
from rollbook.v1 import runs_pb2, service_pb2

# What may go while the run stays, with what goes along. A run makes no sense without the other tables.
DELETABLE = {
    "steps": ("steps", "finals"),
    "messages": ("messages",),
    "metrics": ("metrics",),
    "qtables": ("qtables",),
    "files": ("files", "file_chunks"),
}
_ROLE = "delete"
_T = TypeVar("_T")


class RunDeleted(TurnedAway):
    """A writer's run has a tombstone."""

    def __init__(self) -> None:
        super().__init__(service_pb2.TurnedAway.REASON_RUN_DELETED)


def delete(store: Store, request: service_pb2.DeleteRequest) -> service_pb2.DeleteResponse:
    """After a crash or a failure, the same request finishes the work."""
    if request.table:
        check_table(request.table)
    key = runs_pb2.Writer(project=request.run.project, run=request.run.id)
    # Before the records, which are written before any part: so no part here is of a writer that is not among them.
    files = store.run_files(key, STORED_TABLES)
    records, damaged = read_records(store, key.project, key.run)
    response = service_pb2.DeleteResponse()
    if request.table:
        response.writers_skipped = len(damaged)
        for record in records:
            _delete_tables(store, record, DELETABLE[request.table], response, request.dry_run)
        return response
    records += [runs_pb2.WriterRecord(writer={"project": key.project, "run": key.run, "id": id}) for id in damaged]
    response.files, response.size_bytes = len(files), sum(files.values())
    for path in (path for record in records for path in segments(store.journal_of(record))):
        with contextlib.suppress(FileNotFoundError):
            response.size_bytes += path.stat().st_size
            response.files += 1
    if records and not request.dry_run:
        _with_room(store, files, lambda: _bury(store, records))
        _remove(store, [*files, *store.files.walk(RunFolder.of(key.project, key.run).edits)])
        for record in records:
            _remove_journal(store, store.journal_of(record))
            remove_writer(store, record.writer)
    return response


def read_records(store: Store, project: str | None, run: str | None) -> tuple[list[runs_pb2.WriterRecord], list[str]]:
    """The sound records of one run or of all, and the ids of the writers whose records are damaged."""

    def read(key: str) -> runs_pb2.WriterRecord | str | None:
        try:
            return store.read_record(key)
        except Damaged:
            return key.rpartition("/")[2].removesuffix(".json")

    found = list(store.files.map(read, store.record_keys(project, run)))
    return [one for one in found if one and not isinstance(one, str)], [one for one in found if isinstance(one, str)]


def check_table(table: str) -> None:
    if table not in DELETABLE:
        raise BadQuery(f"{table!r} cannot be deleted by itself; choose from {', '.join(DELETABLE)}")


def delete_table(store: Store, record: runs_pb2.WriterRecord, table: str, dry_run: bool) -> service_pb2.DeleteResponse:
    """One writer's share of it."""
    response = service_pb2.DeleteResponse()
    _delete_tables(store, record, DELETABLE[table], response, dry_run)
    return response


def is_deleted(store: Store, writer: runs_pb2.Writer, *, wait: bool = True, by_time: bool = True) -> bool:
    """`wait` is that of `Store.read_tombstone`, and `by_time` that of `is_buried`."""
    return is_buried(writer, store.read_tombstone(writer, wait=wait), by_time=by_time)


def remove_writer(store: Store, writer: runs_pb2.Writer) -> None:
    """Its record goes last, so that a run stays listed, and can be deleted again, while any of it is left."""
    own = [
        key for folder in (store.owners_folder(writer), store.pages_folder(writer)) for key in store.files.walk(folder)
    ]
    _remove(store, [*_parts(store, writer, STORED_TABLES), *own])
    _remove(store, [store.record_key(writer)])
    store.note_change(writer)


def _with_room(store: Store, doomed: Iterable[str], write: Callable[[], _T]) -> _T:
    """A deletion is written down before files go, but deleting is also how room is made on a full disk."""
    try:
        return write()
    except OSError as error:
        if not is_full(error):
            raise
    _remove(store, doomed)
    return write()


def _bury(store: Store, records: list[runs_pb2.WriterRecord]) -> None:
    first, earlier = records[0].writer, runs_pb2.Tombstone()
    with contextlib.suppress(Damaged):
        earlier = store.read_tombstone(first) or earlier
    writers = sorted({*earlier.writers, *(record.writer.id for record in records)})
    deleted_at = max(now_micros(), earlier.deleted_at_micros)  # which another host may have written
    tombstone = runs_pb2.Tombstone(project=first.project, run=first.run, deleted_at_micros=deleted_at, writers=writers)
    store.write_tombstone(first, tombstone)


def _delete_tables(
    store: Store,
    listed: runs_pb2.WriterRecord,
    tables: tuple[str, ...],
    response: service_pb2.DeleteResponse,
    dry_run: bool,
) -> None:
    # Whoever holds the journal also writes the record, and would list the parts again.
    if _may_be_recording(store, listed):
        response.writers_skipped += 1
        return
    found = _parts(store, listed.writer, tables)
    # A deletion that was interrupted on a full disk leaves parts that are listed and gone.
    count = max(len(found), any(pages.flushed_rows(listed, table) for table in tables))
    if not dry_run and count and not _unlist_and_remove(store, listed, tables, found):
        response.writers_skipped += 1
        return
    response.files += count
    response.size_bytes += sum(found.values())


def _unlist_and_remove(
    store: Store, listed: runs_pb2.WriterRecord, tables: tuple[str, ...], found: Iterable[str]
) -> bool:
    """False if another process has the writer's journal."""
    with contextlib.ExitStack() as stack:
        if store.sees_journal(listed):  # or else the writer has ended, and its server is done with the record
            try:
                stack.callback(_with_room(store, found, lambda: Log(store.journal_of(listed), _ROLE, store.disk)).close)
            except Locked:
                return False
        record = store.read_record(store.record_key(listed.writer))
        parts = _parts(store, listed.writer, tables)
        if record is not None:
            pages.unlist(record, tables)
            record.deleted_tables[:] = sorted({*record.deleted_tables, *tables})
            _with_room(store, parts, lambda: store.write_record(copy.deepcopy(record)))
            _remove(store, parts)
    return True


def _may_be_recording(store: Store, record: runs_pb2.WriterRecord) -> bool:
    if not store.sees_journal(record):
        return not record.status.end
    journal = store.journal_of(record)
    return bool(segments(journal)) or not last_holder(journal / LOCK_NAME)[1]


def _parts(store: Store, writer: runs_pb2.Writer, tables: Iterable[str]) -> dict[str, int]:
    """From the folders and not from the records, which may not list them yet, or any more."""
    return {key: size for key, size in store.run_files(writer, tables).items() if writer_of(key) == writer.id}


def _remove(store: Store, keys: Iterable[str]) -> None:
    def remove(key: str) -> None:
        store.files.remove(key)
        while key.count("/") >= 3:  # up to the run's own folder
            store.files.prune(key := folder_of(key))

    deque(store.files.map(remove, keys), maxlen=0)


def _remove_journal(store: Store, folder: Path) -> None:
    """One that is held is its holder's to clear: it sees the tombstone at its next batch or flush."""
    if folder.is_dir():
        with contextlib.suppress(Locked), contextlib.closing(Log(folder, _ROLE, store.disk)):
            for path in folder.iterdir():
                if path.name != LOCK_NAME:
                    store.disk.remove(path)

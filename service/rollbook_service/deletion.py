"""Removes runs and tables from a store, and keeps a deleted run from coming back."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from rollbook._errors import BadQuery
from rollbook._formats.disk import is_full
from rollbook._formats.locks import Locked, last_holder
from rollbook._formats.log import LOCK_NAME, Log, segments
from rollbook._formats.schemas import TABLES
from rollbook._formats.store import Store
from rollbook._formats.times import now_micros
from rollbook.v1 import runs_pb2, service_pb2

# What may go while the run stays, with what goes along. A run makes no sense without the other tables.
DELETABLE = {"steps": ("steps", "finals"), "messages": ("messages",), "metrics": ("metrics",), "qtables": ("qtables",)}
_ROLE = "delete"
_T = TypeVar("_T")


class RunDeleted(Exception):
    """A writer's run has a tombstone."""


def delete(store: Store, request: service_pb2.DeleteRequest) -> service_pb2.DeleteResponse:
    """After a crash or a failure, the same request finishes the work."""
    if request.table and request.table not in DELETABLE:
        raise BadQuery(f"{request.table!r} cannot be deleted by itself; choose from {', '.join(DELETABLE)}")
    key = runs_pb2.Writer(project=request.run.project, run=request.run.id)
    # Before the records, which are written before any part: so no part here is of a writer that is not among them.
    files = list(_files(store, key, TABLES))
    records = [record for record in map(store.read_record, store.record_files(key.project, key.run)) if record]
    response = service_pb2.DeleteResponse()
    if request.table:
        for record in records:
            _delete_tables(store, record, DELETABLE[request.table], response, request.dry_run)
        return response
    _count([*files, *(segment for record in records for segment in segments(store.journal_of(record)))], response)
    if records and not request.dry_run:
        _with_room(store, files, lambda: _bury(store, records))
        _remove(store, files)
        for record in records:
            _remove_journal(store, store.journal_of(record))
            remove_writer(store, record.writer)
    return response


def is_deleted(store: Store, writer: runs_pb2.Writer) -> bool:
    tombstone = store.read_tombstone(writer)
    return tombstone is not None and (
        writer.started_at_micros <= tombstone.deleted_at_micros
        or bool({writer.id, writer.parent} & set(tombstone.writers))
    )


def files_under(root: Path) -> Iterator[Path]:
    """Unlike `rglob` before Python 3.12, it does not fail if a folder vanishes meanwhile."""
    return (Path(folder, name) for folder, _, names in os.walk(root) for name in names)


def writer_of(part: Path) -> str:
    """The id of the writer that a part, or a draft of one, is named after."""
    return part.name.lstrip(".").partition("-")[0]


def remove_writer(store: Store, writer: runs_pb2.Writer) -> None:
    """Its record goes last, so that a run stays listed, and can be deleted again, while any of it is left."""
    _remove(store, [*_parts(store, writer, TABLES), store.record_file(writer)])


def _with_room(store: Store, doomed: list[Path], write: Callable[[], _T]) -> _T:
    """A deletion is written down before files go, but deleting is also how room is made on a full disk."""
    try:
        return write()
    except OSError as error:
        if not is_full(error):
            raise
    _remove(store, doomed)
    return write()


def _bury(store: Store, records: list[runs_pb2.WriterRecord]) -> None:
    first = records[0].writer
    tombstone = store.read_tombstone(first) or runs_pb2.Tombstone(project=first.project, run=first.run)
    tombstone.deleted_at_micros = now_micros()
    tombstone.writers[:] = sorted({*tombstone.writers, *(record.writer.id for record in records)})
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
    found, counted = list(_parts(store, listed.writer, tables)), service_pb2.DeleteResponse()
    _count(found, counted)
    # A deletion that was interrupted on a full disk leaves parts that are listed and gone.
    counted.files = max(counted.files, sum(part.table in tables for part in listed.parts))
    if not dry_run and counted.files and not _unlist_and_remove(store, listed, tables, found):
        response.writers_skipped += 1
        return
    response.files += counted.files
    response.size_bytes += counted.size_bytes


def _unlist_and_remove(store: Store, listed: runs_pb2.WriterRecord, tables: tuple[str, ...], found: list[Path]) -> bool:
    """False if another process has the writer's journal."""
    try:
        log = _with_room(store, found, lambda: Log(store.journal_of(listed), _ROLE, store.disk))
    except Locked:
        return False
    with contextlib.closing(log):
        record = store.read_record(store.record_file(listed.writer))
        parts = list(_parts(store, listed.writer, tables))
        if record is not None:
            kept = [part for part in record.parts if part.table not in tables]
            del record.parts[:]
            record.parts.extend(kept)
            record.deleted_tables[:] = sorted({*record.deleted_tables, *tables})
            _with_room(store, parts, lambda: store.write_record(record))
            _remove(store, parts)
    return True


def _may_be_recording(store: Store, record: runs_pb2.WriterRecord) -> bool:
    journal = store.journal_of(record)
    if record.journal and not journal.parent.is_dir():  # on a server's own disk, where only that server can look
        return True
    return bool(segments(journal)) or not last_holder(journal / LOCK_NAME)[1]


def _files(store: Store, run: runs_pb2.Writer, tables: Iterable[str]) -> Iterator[Path]:
    """From the folders and not from the records, which may not list them yet, or any more."""
    for table in tables:
        yield from files_under(store.table_folder(run, table))


def _parts(store: Store, writer: runs_pb2.Writer, tables: Iterable[str]) -> Iterator[Path]:
    return (path for path in _files(store, writer, tables) if writer_of(path) == writer.id)


def _count(paths: Iterable[Path], response: service_pb2.DeleteResponse) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            response.size_bytes += path.stat().st_size
            response.files += 1


def _remove(store: Store, paths: Iterable[Path]) -> None:
    for path in paths:
        store.disk.remove(path)
        with contextlib.suppress(OSError):  # up to the first folder that still holds something
            for folder in path.parents[: len(path.relative_to(store.root).parts) - 3]:
                folder.rmdir()


def _remove_journal(store: Store, folder: Path) -> None:
    """One that is held is its holder's to clear: it sees the tombstone at its next batch or flush."""
    if folder.is_dir():
        with contextlib.suppress(Locked), contextlib.closing(Log(folder, _ROLE, store.disk)):
            for path in folder.iterdir():
                if path.name != LOCK_NAME:
                    store.disk.remove(path)

"""Checks that a run's files hold what was acknowledged, once, and agree with each other. It changes nothing."""

import contextlib
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator

from rollbook._base.errors import Damaged, RollbookError
from rollbook._base.limits import MIB
from rollbook._base.times import now_micros
from rollbook._catalog.source import StoreSource
from rollbook._log.crc import crc32
from rollbook._log.frames import SegmentReader
from rollbook._log.replay import DAMAGED, REFUSED, replay
from rollbook._protocol.tables import STORED_TABLES
from rollbook._reading.qtable import list_qtables, stored_key, verify_qtable
from rollbook._reading.qtable_versions import shares_in
from rollbook._reading.run_tables import RunTables
from rollbook._reading.states import HALF_DELETED, WRITERS_LOST, lost_workers
from rollbook._reading.stored_run import utc
from rollbook._reading.unflushed import Unflushed
from rollbook._reading.writers import StoredWriter
from rollbook._store.edits import read_edits
from rollbook._store.files import Files, StoreUnavailable
from rollbook._store.part_ranges import footer_ranges, listed_ranges
from rollbook._store.store import RunFolder, Store, folder_of, is_buried, is_record_key, writer_of
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.maintenance.file_checks import broken_versions
from rollbook_service.maintenance.row_checks import mismatches

_Finding = tuple[str, str]  # its kind, and its detail


def verify(
    store: Store, run: service_pb2.RunKey, unflushed: Unflushed | None = None
) -> Iterator[service_pb2.VerifyResponse]:
    """Whatever is wrong with one run, which may be live.

    With an empty id: the parts of the project, or without one of any project, that belong to no run.
    """
    if not run.id:
        yield from _check_ownerless(store, run.project or None)
        return
    unflushed = unflushed or Unflushed(store, tell=lambda _: None)  # the findings say it
    # Listed before the records are read: a part that is flushed in between is then in its record, or beyond it.
    unlisted = _parts(store.run_files(runs_pb2.Writer(project=run.project, run=run.id), STORED_TABLES))
    try:
        keys = store.record_keys(run.project, run.id)
        _, unreadable = read_edits(store, RunFolder.of(run.project, run.id), store.keys_of_runs(run.project, run.id))
    except StoreUnavailable:
        raise
    except OSError as error:
        yield service_pb2.VerifyResponse(kind="damage", detail=f"its records cannot be listed: {error}")
        return
    yield from (service_pb2.VerifyResponse(kind="damage", detail=detail) for detail in unreadable)
    for key in keys:
        own = {part for part in unlisted if writer_of(part) == writer_of(key)}
        unlisted -= own
        try:
            with contextlib.ExitStack() as stack:
                if (record := store.read_record(key)) is None:
                    continue
                if is_buried(record.writer, store.read_tombstone(record.writer)):
                    raise Damaged(HALF_DELETED)
                writer = StoredWriter(store, unflushed, key, record, stack)
                for kind, detail in _check_writer(store, unflushed, writer, own):
                    yield service_pb2.VerifyResponse(kind=kind, writer=writer_of(key), detail=detail)
        except StoreUnavailable:
            raise
        except (RollbookError, OSError) as error:
            yield service_pb2.VerifyResponse(kind="damage", writer=writer_of(key), detail=str(error))
    yield from (service_pb2.VerifyResponse(kind=kind, detail=detail) for kind, detail in _strays(store.files, unlisted))


def _check_ownerless(store: Store, project: str | None) -> Iterator[service_pb2.VerifyResponse]:
    files = store.files
    tables = [(name, table) for name in store.projects(project) for table in STORED_TABLES]
    runs = [(name, table, run) for name, table in tables for run in files.names(f"{name}/{table}")]
    recorded = {folder_of(key) for key in list(store.unwritten)} | {
        RunFolder(name, run).records
        for name in store.projects(project)
        for run, own in store.record_files_by_run(name).items()
        if not own or any(map(is_record_key, own))  # one that cannot be listed is reported with its run
    }
    for name, table, run in runs:
        if f"{name}/_writers/{run}" not in recorded:
            folder = f"{name}/{table}/{run}"
            parts = _parts([folder]) or _parts(files.walk(folder))
            yield from (service_pb2.VerifyResponse(kind=kind, detail=detail) for kind, detail in _strays(files, parts))


def _parts(keys: Iterable[str]) -> set[str]:
    return {key for key in keys if key.endswith(".parquet")}


def _strays(files: Files, keys: set[str]) -> Iterator[_Finding]:
    still_there = {key for folder in set(map(folder_of, keys)) for key in files.walk(folder)}
    for path in map(files.url, sorted(keys & still_there)):
        yield "stray", f"{path} is in no writer's record, so tools that read the folder see rows that Rollbook does not"


def _check_writer(store: Store, unflushed: Unflushed, writer: StoredWriter, parts: set[str]) -> Iterator[_Finding]:
    with contextlib.ExitStack() as stack:
        # The journal before the record: a flush lists its parts before it removes their segment.
        segments = unflushed.open(writer.record, stack)
        record = store.with_pages(store.read_record(writer.key) or writer.record)
        losses = list(_check_batches(record, segments or ()))
    may_be_flushing = not record.status.end if segments is None else bool(segments)
    listed = {store.part_key(record.writer, part): part for part in record.parts}
    unlisted = parts - set(listed)
    yield from _strays(
        store.files, unlisted - set(store.unlisted_parts(record) if unlisted and may_be_flushing else ())
    )
    broken = list(filter(None, store.files.map(lambda key: _check_part(store.files, key, listed[key]), listed)))
    for key, count in Counter(store.part_key(record.writer, part) for part in record.parts).items():
        if count > 1:
            cause = f"is listed {count} times by its writer's record and pages, so its rows are read as often"
            broken.append(("damage", f"{store.files.url(key)} {cause}"))
    yield from broken
    yield from losses
    if segments is None and record.due_at_micros:
        yield "unreachable", _beyond_reach(record, unflushed.whereabouts(record))
    if lost_workers([writer], now_micros()):
        yield "dropped", _vanished(writer.record)
    for reason, count in sorted(writer.record.status.dropped.items()):
        yield "dropped", f"{reason}: {count:,}"
    if not broken:
        yield from (("mismatch", detail) for detail in mismatches(writer, has_all_batches=not losses))
        yield from (("file", detail) for detail in broken_versions(writer))
    with contextlib.suppress(Damaged):  # which has been reported with its file
        yield from _check_qtables(StoreSource(store, unflushed=unflushed), writer)


def _last_news(record: runs_pb2.WriterRecord) -> str:
    heard = utc(record.heard_at_micros).strftime("%Y-%m-%d %H:%M:%S UTC")
    return f"up to batch {record.flushed} and its own step {record.status.clock:,}, of {heard}"


def _beyond_reach(record: runs_pb2.WriterRecord, whereabouts: str) -> str:
    return f"the store has this writer {_last_news(record)}. Whatever came later is in {whereabouts}"


def _vanished(record: runs_pb2.WriterRecord) -> str:
    return (
        f"{WRITERS_LOST}: the worker {record.writer.id} vanished, and the store has it {_last_news(record)}. "
        f"`rollbook sync` on {record.writer.host or 'its host'} sends what its spool still holds; the rest is lost"
    )


def _check_part(files: Files, key: str, part: runs_pb2.Part) -> _Finding | None:
    crc = size = 0
    path = files.url(key)
    try:
        with files.open(key) as file:
            while block := file.read(4 * MIB):
                crc, size = crc32(block, crc), size + len(block)
            is_sound = (crc, size) == (part.crc32, part.size_bytes)
            ranges = footer_ranges(file) if is_sound and listed_ranges(part) else {}
    except FileNotFoundError:
        return "missing", f"{path}, with {part.rows:,} rows of {part.table}, is gone"
    except StoreUnavailable:
        raise
    except OSError as error:
        return "damage", f"{path} cannot be read: {os.strerror(error.errno) if error.errno else error}"
    if not is_sound:
        return "damage", f"{path}, with {part.rows:,} rows of {part.table}, fails its checksum"
    for name, listed in listed_ranges(part).items():
        if (held := ranges.get(name, listed)) != listed:
            said = f"its writer's record says {listed[0]} to {listed[1]}"
            return "mismatch", f"{path} has {name}s {held[0]} to {held[1]}, and {said}"
    return None


def _check_batches(flushed: runs_pb2.WriterRecord, segments: Iterable[SegmentReader]) -> Iterator[_Finding]:
    record = runs_pb2.WriterRecord()
    record.CopyFrom(flushed)
    damage: list[str] = []
    for segment in segments:
        deque(replay(segment, record), maxlen=0)
        damage += map(str, segment.damage)
    for loss in record.losses:
        which = f"batch {loss.first}" if loss.first == loss.last else f"batches {loss.first} to {loss.last}"
        yield {REFUSED: "refused", DAMAGED: "damage"}.get(loss.reason, "gap"), f"{which}: {loss.detail}"
    for place in dict.fromkeys(damage):
        if not any(place in loss.detail for loss in record.losses):
            yield "damage", place


def _check_qtables(source: StoreSource, writer: StoredWriter) -> Iterator[_Finding]:
    own = writer.record.writer
    saved = {(share.agent, share.version) for unit in writer.units("qtables") for share in shares_in(unit)}
    if not saved:
        return
    for table in list_qtables(RunTables(source, own.project, own.run, superseded=True)):
        saved_by, agent, version = stored_key(table)
        if saved_by == own.id:
            saved.discard((agent, version))
            try:
                verify_qtable(table)
            except StoreUnavailable:
                raise
            except RollbookError as error:
                yield "qtable", str(error)
    # A live writer may be sending the rest.
    for agent, version in sorted(saved) if writer.record.status.end else ():
        yield "qtable", f"the Q-table of {agent!r} that this writer saved as version {version} is not whole"

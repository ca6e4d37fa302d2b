"""Reads one run's records and journals into its summary. What is damaged marks that run, and raises nothing."""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

from rollbook._base.errors import Damaged, RollbookError
from rollbook._columns import codec
from rollbook._protocol.tables import LATEST_MICROS
from rollbook._reading.states import HALF_DELETED, summarise
from rollbook._reading.unflushed import Unflushed
from rollbook._reading.writers import StoredWriter
from rollbook._store.edits import read_edits
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import RunFolder, Store, expects_write, is_buried, is_record_key, name_for
from rollbook.v1 import runs_pb2


class Summary(NamedTuple):
    run: runs_pb2.Run
    is_settled: bool  # it stays so until its records change


def read_summary(
    store: Store, unflushed: Unflushed, folder: RunFolder, keys: Collection[str], now_micros: int, has_tombstone: bool
) -> Summary | None:
    """`keys` lists the folder of its records. None if they are all gone. `has_tombstone`: it may have one."""

    def read(key: str) -> StoredWriter | str | None:
        try:
            with contextlib.ExitStack() as stack:
                record = store.read_record(key)
                return None if record is None else StoredWriter(store, unflushed, key, record, stack)
        except StoreUnavailable:
            raise
        except (RollbookError, OSError) as error:
            return str(error)

    found = list(store.files.map(read, sorted(filter(is_record_key, keys))))
    writers, damage = (
        [one for one in found if isinstance(one, StoredWriter)],
        [one for one in found if isinstance(one, str)],
    )
    if not writers and not damage:
        return None
    run, tombstone = None, None
    edits, unreadable = read_edits(store, folder, keys)
    damage += unreadable
    try:
        run = _checked(summarise(writers, edits, now_micros)) if writers else None
        tombstone = store.read_tombstone(writers[0].record.writer) if writers and has_tombstone else None
    except Damaged as error:
        damage.append(str(error))
    except (ValueError, TypeError):
        damage.append(f"a record in {store.files.url(folder.records)} is damaged; restore it from a copy")
    if run is None:
        project, id = map(name_for, folder)
        run = runs_pb2.Run(project=project, id=id, name=id, config="{}", writer_count=len(found))
    if any(is_buried(writer.record.writer, tombstone) for writer in writers):
        damage.insert(0, HALF_DELETED)
    is_open = run.state == runs_pb2.RUN_STATE_RUNNING or any(w.open_files or expects_write(w.record) for w in writers)
    if damage:
        run.state, run.damage = runs_pb2.RUN_STATE_DAMAGED, damage[0]
    return Summary(run, is_settled=not (is_open or damage or tombstone is not None))


def unreadable(folder: RunFolder, error: OSError) -> Summary:
    """For a run whose records cannot even be listed."""
    project, id = map(name_for, folder)
    run = runs_pb2.Run(project=project, id=id, name=id, config="{}", state=runs_pb2.RUN_STATE_DAMAGED)
    run.damage = f"its records cannot be listed: {error}"
    return Summary(run, is_settled=False)


def _checked(run: runs_pb2.Run) -> runs_pb2.Run:
    """Raises `ValueError` for what is sound JSON, and would yet break every list that shows it."""
    times = run.started_at_micros, run.ended_at_micros, run.heard_at_micros
    if max(map(abs, times)) > LATEST_MICROS or min(times) < -(2**55) or not isinstance(codec.loads(run.config), dict):
        raise ValueError
    return run

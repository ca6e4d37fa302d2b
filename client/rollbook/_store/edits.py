"""Edits of a run's name, group, tags and notes.

Each field has a file of its own beside the run's records, which no flush writes. So edits of different fields need no
lock, and of two edits of one field the last to be written holds.
"""

from collections import deque
from collections.abc import Collection

from rollbook._base.arguments import check_text
from rollbook._base.errors import BadQuery, Damaged
from rollbook._base.labels import check_notes, check_tags
from rollbook._base.times import now_micros
from rollbook._protocol.tables import LATEST_MICROS
from rollbook._store.store import RunFolder, Store, is_buried
from rollbook.v1 import runs_pb2, service_pb2

FIELDS = ("name", "group", "tags", "notes")


def write_edit(store: Store, request: service_pb2.EditRequest) -> None:
    """Raises `BadQuery` if a value is wrong or the store has no such run, and then changes nothing."""
    try:
        _check(request.edit)
    except ValueError as error:
        raise BadQuery(str(error)) from None
    folder, writers = RunFolder.of(request.run.project, request.run.id), _writers(store, request.run)
    inits = sorted({writer.parent or writer.id for writer in writers})
    store.upgrade()
    try:
        for field in filter(request.edit.HasField, FIELDS):
            values = {field: getattr(request.edit, field)}
            edit = runs_pb2.Edit(edited_at_micros=now_micros(), inits=inits, **values)
            store.write_message(_key(folder, field), edit, shared=True)
    finally:
        store.note_change(writers[0])
    if not store.record_keys(request.run.project, request.run.id):  # a deletion ran beside it
        deque(map(store.files.remove, store.files.walk(folder.edits)), maxlen=0)
        store.files.prune(folder.edits)
        store.files.prune(folder.records)
        raise _no_such_run(request.run)


def read_edits(store: Store, folder: RunFolder, keys: Collection[str]) -> tuple[dict[str, runs_pb2.Edit], list[str]]:
    """The run's edits by field, and what is wrong with those that cannot be read. `keys` lists the run's folder."""
    edits, damage = {}, []
    for field in FIELDS:
        if (key := _key(folder, field)) not in keys:
            continue
        try:
            if (edit := store.read_message(key, runs_pb2.Edit())) is not None:
                _check(edit)
                if not edit.HasField(field) or not 0 <= edit.edited_at_micros <= LATEST_MICROS:
                    raise ValueError
                edits[field] = edit
        except (Damaged, ValueError, PermissionError):
            damage.append(f"{store.files.url(key)} cannot be read; edit the run's {field} again, or remove that file")
    return edits, damage


def _key(folder: RunFolder, field: str) -> str:
    return f"{folder.edits}/{field}.json"


def _check(edit: runs_pb2.Edit) -> None:
    if edit.HasField("name"):
        check_text(edit.name, "name")
    if edit.group:
        check_text(edit.group, "group")
    check_tags(edit.tags.values)
    check_notes(edit.notes)


def _writers(store: Store, run: service_pb2.RunKey) -> list[runs_pb2.Writer]:
    records = store.files.map(store.read_record, store.record_keys(run.project, run.id))
    writers = [record.writer for record in records if record is not None]
    tombstone = store.read_tombstone(writers[0]) if writers else None
    if not (writers := [writer for writer in writers if not is_buried(writer, tombstone)]):
        raise _no_such_run(run)
    return writers


def _no_such_run(run: service_pb2.RunKey) -> BadQuery:
    return BadQuery(f"the project {run.project[:200]!r} has no run {run.id[:200]!r} to edit; it may have been deleted")

"""Whose a run is. Only its user, or an admin, may join, edit or delete it."""

from rollbook._base.errors import Damaged, Forbidden
from rollbook._store.store import Store, is_buried
from rollbook.v1 import runs_pb2
from rollbook_service.access.callers import ADMIN, WRITE, Caller


def known_writer(store: Store, caller: Caller, writer: runs_pb2.Writer) -> runs_pb2.Writer | None:
    """The writer as the store has it, or else another of its run, since all have one owner. None for a new run."""
    keys, has_damaged = store.record_keys(writer.project, writer.run), False
    for key in sorted(keys, key=lambda key: key != store.record_key(writer)):
        try:
            record = store.read_record(key)
        except Damaged:
            has_damaged = True
            continue
        # What a deletion has yet to remove is no obstacle to a new run of that id.
        if record is not None and not (writer.id and is_buried(record.writer, store.read_tombstone(writer))):
            return record.writer
    if has_damaged and caller.name:
        caller.need(ADMIN, "change a run whose records no longer say whose it is")
    return None


def check_owner(caller: Caller, known: runs_pb2.Writer, to: str) -> None:
    """A run that no named token began is open to the shared token, and to the token that has its user's name."""
    if caller.role < ADMIN and caller.name != known.owner and (known.owner or caller.name != known.user):
        whose = f"belongs to {known.owner or known.user!r}" if known.owner or known.user else "has no user"
        raise Forbidden(f"the run {known.run!r} {whose}; it takes that user's token, or the role admin, to {to} it")


def check_change(store: Store, caller: Caller, project: str, run: str, to: str) -> None:
    """`to` is a verb."""
    caller.need_project(project, WRITE)
    if caller.role < ADMIN and (known := known_writer(store, caller, runs_pb2.Writer(project=project, run=run))):
        check_owner(caller, known, to)


def sign(writer: runs_pb2.Writer, caller: Caller, known: runs_pb2.Writer | None) -> None:
    """Give a writer the user and the owner that its token makes it have."""
    if known is not None:
        check_owner(caller, known, "join")
    writer.user = caller.name or writer.user
    writer.owner = caller.name if known is None else known.owner

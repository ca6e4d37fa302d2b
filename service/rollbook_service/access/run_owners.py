"""Whose a run is. Only its user, or an admin, may join, edit or delete it.

A run belongs to its earliest writer. But a writer states its own start, so the server *signs* each one that it admits
with whose the run was then. A signed writer settles the question, and the starts count only in a run that has none.
"""

from typing import NamedTuple

from rollbook._base.errors import Damaged, Forbidden
from rollbook._reading.lifetimes import lifetimes_of
from rollbook._store.store import Store, is_buried
from rollbook.v1 import runs_pb2
from rollbook_service.access.callers import ADMIN, WRITE, Caller


class RunOwner(NamedTuple):
    token: str  # the name of the token that began the run. Empty if that had none
    user: str

    @staticmethod
    def of(writer: runs_pb2.Writer) -> "RunOwner":
        """Of the writer's run, if it is signed or the earliest."""
        return RunOwner(writer.owner, writer.run_user if is_signed(writer) else writer.user)


def is_signed(writer: runs_pb2.Writer) -> bool:
    return bool(writer.owner) or writer.HasField("run_user")


def find_owner(store: Store, caller: Caller, writer: runs_pb2.Writer) -> RunOwner | None:
    """Of the writer's run, which is the caller's if it is new. None if damage hides it."""
    keys = sorted(store.record_keys(writer.project, writer.run), key=lambda key: key != store.record_key(writer))
    # What a deletion has yet to remove is no obstacle to a new run of that id.
    tombstone = store.read_tombstone(writer) if keys and writer.id else None
    unsigned, has_damaged = [], False
    for key in keys:
        try:
            record = store.read_record(key)
        except Damaged:
            has_damaged = True
            continue
        if record is not None and not is_buried(record.writer, tombstone):
            if is_signed(record.writer):
                return RunOwner.of(record.writer)
            unsigned.append(record)
    if has_damaged:
        if caller.name:
            caller.need(ADMIN, "change a run whose records no longer say whose it is")
        return None
    if unsigned:
        return RunOwner.of(lifetimes_of(unsigned)[0].writer)
    return RunOwner(caller.name, caller.name or writer.user)


def check_owner(caller: Caller, owner: RunOwner, run: str, to: str) -> None:
    """A run that no named token began is open to the shared token, and to the token that has its user's name."""
    if caller.role < ADMIN and caller.name != owner.token and (owner.token or caller.name != owner.user):
        whose = f"belongs to {name!r}" if (name := owner.token or owner.user) else "has no user"
        raise Forbidden(f"the run {run!r} {whose}; it takes that user's token, or the role admin, to {to} it")


def check_change(store: Store, caller: Caller, project: str, run: str, to: str) -> None:
    """`to` is a verb."""
    caller.need_project(project, WRITE)
    if caller.role < ADMIN and (owner := find_owner(store, caller, runs_pb2.Writer(project=project, run=run))):
        check_owner(caller, owner, run, to)


def sign(writer: runs_pb2.Writer, caller: Caller, owner: RunOwner | None) -> None:
    """Give a writer the user that its token makes it have, and the owner of its run if that is known."""
    writer.user = caller.name or writer.user
    writer.ClearField("owner")
    writer.ClearField("run_user")
    if owner is not None:
        check_owner(caller, owner, writer.run, "join")
        writer.owner, writer.run_user = owner

"""Which journal owns a writer. It follows from facts in the store that never change, so all replicas agree."""

from rollbook._base.errors import RollbookError
from rollbook._log.replay import MISSING, add_loss
from rollbook._store.store import Store
from rollbook.v1 import runs_pb2
from rollbook.v1.replicas_pb2 import JOURNAL_STATE_ABANDONED, Replica
from rollbook_service.maintenance.deletion import RunDeleted, is_deleted
from rollbook_service.ownership.admission import as_known
from rollbook_service.ownership.election import elect
from rollbook_service.ownership.roster import Roster, describe, is_live


class UnknownWriter(Exception):
    """A writer has had batches acknowledged, and not by this store."""


def owner_of(
    store: Store, roster: Roster, writer: runs_pb2.Writer, presented: str, candidate: str, *, must_exist: bool = False
) -> Replica:
    """The writer's owner. Where it has none, or that has gone, the `candidate` journal stands for election.

    `presented` is any journal that has owned it, or empty. The owner may have gone since `roster` last looked.

    Raises:
        UnknownWriter: It `must_exist`, and does not.
        RunDeleted: It belongs to a run that was deleted.
    """
    owner = roster.recall(presented)
    if owner is not None and is_live(owner):
        return owner
    if is_deleted(store, writer) and is_deleted(
        store, as_known(store, writer, store.read_record(store.record_key(writer)))
    ):
        raise RunDeleted
    elections = store.owners_folder(writer)
    if owner is None:
        record = store.read_record(store.record_key(writer))
        if record is None and must_exist and not store.files.names(f"{elections}/first"):
            raise UnknownWriter(writer.id)
        owner = None if record is None else roster.recall(record.owner)
    while owner is None or not is_live(owner):
        folder = f"{elections}/{'first' if owner is None else f'after-{owner.journal}'}"
        elected = elect(store.files, folder, candidate)
        if (owner := roster.recall(elected)) is None:
            raise RollbookError(f"the store has no record of the journal {elected}; restore _replicas from a copy")
    return owner


def take_over(store: Store, record: runs_pb2.WriterRecord, journal: str) -> None:
    """Make `record` that of another journal, whose id is empty if it is no replica's.

    Raises:
        RollbookError: The former owner may still hold batches.
    """
    former = Roster(store).find(record.owner)
    if former is not None and is_live(former):
        raise RollbookError(f"this writer belongs to {describe(former)}; send it to the replicas' address")
    record.owner = journal
    if former is None or former.state != JOURNAL_STATE_ABANDONED or record.status.end:
        return
    # How many there were shows only with the writer's next batch, which then corrects or withdraws this.
    detail = (
        f"the journal {former.journal} at {former.address} was abandoned with whatever it held after batch "
        f"{record.flushed}; {record.status.steps:,} steps and {record.status.episodes:,} episodes, "
        f"up to step {record.status.clock:,} of the clock, had been stored"
    )
    add_loss(record, record.flushed + 1, record.flushed + 1, MISSING, detail)
    for key in store.unlisted_parts(record):  # of a flush that was cut short; some of their batches may come again
        folder, _, name = key.rpartition("/")
        store.files.rename(key, f"{folder}/.{name}.unlisted")
        store.files.sync(folder)

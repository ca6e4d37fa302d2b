"""What a replica does about the others when it records, verifies and deletes. Every method may block."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import grpc

from rollbook._base.errors import BadQuery, RollbookError
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import Store
from rollbook._transport.interface import CallFailed
from rollbook.v1 import runs_pb2, service_pb2
from rollbook.v1.replicas_pb2 import JOURNAL_STATE_ABANDONED, JOURNAL_STATE_RELEASED, Replica
from rollbook_service.ingest.journals import Journals
from rollbook_service.maintenance import deletion, verification
from rollbook_service.ownership.admission import must_be_known
from rollbook_service.ownership.membership import Membership
from rollbook_service.ownership.owners import owner_of
from rollbook_service.ownership.roster import describe, is_live
from rollbook_service.replicas.peers import Peers, Unreachable
from rollbook_service.replicas.reading import ReplicaSource


class Cluster:
    def __init__(self, store: Store, membership: Membership, peers: Peers, journals: Journals) -> None:
        self.journal = membership.journal
        self.peers = peers
        self._store = store
        self._roster = membership.roster
        self._journals = journals

    def other_owner(self, hello: service_pb2.Hello) -> Replica | None:
        """None if this replica owns the writer.

        Raises:
            CallFailed: This replica may own it no longer.
            UnknownWriter, RunDeleted, StoreUnavailable: As `owner_of`.
        """
        if hello.journal == self.journal:
            return None
        if not is_live(owner := self._roster.seen(hello.journal)):
            if (outage := self._journals.outage) is not None:
                raise StoreUnavailable(outage)
            owner = self._owner(hello.writer, hello.journal, must_exist=must_be_known(self._store, hello))
        return None if owner is None or owner.journal == self.journal else owner

    def has_changed(self, replica: Replica) -> bool:
        """Whether one that does not answer has moved or gone, as far as the store can say."""
        with contextlib.suppress(RollbookError, OSError):
            if self._journals.outage is None and (now := self._roster.find(replica.journal)) is not None:
                return (now.address, now.state) != (replica.address, replica.state)
        return False

    def source(self, tell: Callable[[str], None]) -> ReplicaSource:
        return ReplicaSource(self._store, self._roster, self.peers, self.journal, tell)

    def verify(self, run: service_pb2.RunKey) -> Iterator[service_pb2.VerifyResponse]:
        with self.source(lambda _: None).gathered([run] if run.id else [], whole=True) as gathered:
            for journal, cause in () if run.id else gathered.absent.items():
                remedy = f"start it, or if its volume is lost for good: rollbook replicas --abandon {journal}"
                yield service_pb2.VerifyResponse(kind="unreachable", detail=f"{cause}; {remedy}")
            yield from verification.verify(gathered.store, run, gathered)

    def delete(
        self, request: service_pb2.DeleteRequest, secret: str, *, passed_on: bool
    ) -> Iterator[service_pb2.DeleteResponse]:
        """The other replicas are called with the caller's own `secret`."""
        peers = replace(self.peers, token=secret)
        if request.table:
            yield from self._delete_table(request, peers, passed_on)
        elif passed_on:
            self._store.read_tombstone(runs_pb2.Writer(project=request.run.project, run=request.run.id))
        else:
            yield deletion.delete(self._store, request)
            # Only so that they refuse its writers at once. Each looks for a tombstone at every flush in any case.
            for replica in () if request.dry_run else self._others():
                with contextlib.suppress(Unreachable, CallFailed):
                    list(peers.call(replica, "Delete", request))

    def replicas(self) -> Iterator[service_pb2.ListReplicasResponse]:
        for listed in self._roster.live():
            problem = self._problem(listed)
            if is_live(replica := self._roster.find(listed.journal)):
                yield service_pb2.ListReplicasResponse(replica=replica, problem=problem)

    def abandon(self, journal: str) -> Iterator[service_pb2.AbandonResponse]:
        """After a crash or a failure, the same request finishes the work."""
        replica = self._roster.find(journal)
        if replica is None:
            raise BadQuery(f"this store has no journal {journal!r}; `rollbook replicas` lists them")
        if is_live(replica) and not self._problem(replica):
            raise BadQuery(f"{describe(replica)} answers, so it is not lost; stop it with SIGTERM, which drains it")
        if (replica := self._roster.recall(journal) or replica).state == JOURNAL_STATE_RELEASED:
            raise BadQuery(f"{describe(replica)} was drained, so it holds nothing; there is no need to abandon it")
        self._roster.retire(journal, JOURNAL_STATE_ABANDONED)
        response = service_pb2.AbandonResponse(replica=self._roster.recall(journal))
        # Adopting a writer writes its loss down, and some will never call again.
        for record in deletion.read_records(self._store, None, None)[0]:
            if record.owner == journal and not record.status.end:
                with contextlib.suppress(deletion.RunDeleted):
                    if self._owner(record.writer, journal).journal == self.journal:
                        self._journals.adopt(record.writer)
                    response.writers += 1
        yield response

    def _delete_table(
        self, request: service_pb2.DeleteRequest, peers: Peers, passed_on: bool
    ) -> Iterator[service_pb2.DeleteResponse]:
        """Until a writer has ended, only its owner may rewrite its record."""
        deletion.check_table(request.table)
        elsewhere: dict[str, tuple[Replica, list[str]]] = {}
        records, damaged = deletion.read_records(self._store, request.run.project, request.run.id)
        if damaged and not passed_on:
            yield service_pb2.DeleteResponse(writers_skipped=len(damaged))
        for record in records:
            if passed_on and record.writer.id not in request.writers:
                continue
            if not record.status.end:
                try:
                    owner = self._current_owner(record)
                except deletion.RunDeleted:
                    continue
                if owner.journal != self.journal:
                    elsewhere.setdefault(owner.journal, (owner, []))[1].append(record.writer.id)
                    continue
                record = runs_pb2.WriterRecord(writer=record.writer, parts=record.parts, pages=record.pages)
                record.journal, record.owner = str(self._store.journal), self.journal
            yield deletion.delete_table(self._store, record, request.table, request.dry_run)
        for owner, writers in elsewhere.values():
            share = service_pb2.DeleteRequest(run=request.run, table=request.table, dry_run=request.dry_run)
            share.writers.extend(writers)
            responses = []
            with contextlib.suppress(Unreachable, CallFailed):
                responses = [] if passed_on else list(peers.call(owner, "Delete", share))
            yield from responses or [service_pb2.DeleteResponse(writers_skipped=len(writers))]

    def _current_owner(self, record: runs_pb2.WriterRecord) -> Replica:
        while not is_live(owner := self._roster.find(self._owner(record.writer, record.owner).journal)):
            pass
        assert owner is not None
        return owner

    def _owner(self, writer: runs_pb2.Writer, presented: str, must_exist: bool = False) -> Replica:
        if not is_live(self._roster.seen(self.journal) or self._roster.find(self.journal)):
            raise CallFailed(grpc.StatusCode.UNAVAILABLE, "this replica's journal was abandoned")
        return owner_of(self._store, self._roster, writer, presented, self.journal, must_exist=must_exist)

    def _others(self) -> list[Replica]:
        return [replica for replica in self._roster.live() if replica.journal != self.journal]

    def _problem(self, replica: Replica) -> str:
        try:
            if replica.journal != self.journal:
                list(self.peers.ask(self._roster, replica))
        except Unreachable as error:
            return error.cause
        return ""

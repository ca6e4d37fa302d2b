"""The server's side of the `Record` call: validate, journal, sync, acknowledge. gRPC and a folder both use it."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future

import grpc
from google.protobuf.message import DecodeError

from rollbook._base import limits
from rollbook._base.errors import Forbidden, RollbookError
from rollbook._base.times import SKEW_MICROS, now_micros
from rollbook._log.disk import is_full
from rollbook._log.locks import Locked
from rollbook._protocol.batches import DecodedMessage, check_config_updates, check_status, check_writer, decode_batch
from rollbook._protocol.fields import STORED_FIELDS, check_known
from rollbook._protocol.tables import SPECS
from rollbook._protocol.wire import Malformed
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import is_lost_name
from rollbook._transport.interface import BUSY, CallFailed
from rollbook.v1 import runs_pb2, service_pb2
from rollbook.v1.replicas_pb2 import Replica
from rollbook_service.access.callers import UNCHECKED, WRITE, Caller
from rollbook_service.access.run_owners import RunOwner, find_owner, is_signed, sign
from rollbook_service.ingest.journal import Journal
from rollbook_service.ingest.journals import Journals
from rollbook_service.ingest.observer import Observer
from rollbook_service.ownership.admission import must_be_known, skew_in_folder
from rollbook_service.ownership.owners import UnknownWriter

FLUSHED = service_pb2.RecordResponse(flushed=service_pb2.Flushed())
_COMPARISONS = 3  # of the time. The first also takes as long as connecting does, and any may be held up
_OF_STREAMS = {
    name
    for name, table in SPECS.items()
    if any(table.sent_as(one.name) == "stream" and not one.nullable for one in table.columns)
}
_LOOK_SECONDS = 10.0
_NAMED_STREAMS = 100  # in a refusal or an `Ack`


class OwnedElsewhere(Exception):
    """The call is for another replica."""

    def __init__(self, owner: Replica, hello: service_pb2.Hello) -> None:
        self.owner = owner
        self.hello = hello


class RecordCall:
    """One call, fed one request at a time. Several calls may serve one writer: an old one may not know it is dead."""

    def __init__(
        self,
        journals: Journals,
        observer: Observer,
        other_owner: Callable[[service_pb2.Hello], Replica | None] | None = None,
        *,
        is_in_process: bool = False,
        caller: Caller = UNCHECKED,
        runs_have_owners: Callable[[], bool] = lambda: False,
    ) -> None:
        """A replica passes `other_owner`, which gives None for a writer of its own.

        A store that `is_in_process` has no time of its own to compare a writer's with.
        """
        self.hello = service_pb2.Hello()  # the latest
        self._other_owner = other_owner
        self._is_in_process = is_in_process
        self._caller = caller
        self._runs_have_owners = runs_have_owners
        self._comparisons = 0
        self._is_newcomer = False  # welcomed at first contact, and without a batch so far
        self._journals = journals
        self._observer = observer
        self._journal: Journal | None = None
        self._told_of_end = False
        self._looked_at = -math.inf

    @property
    def is_open(self) -> bool:
        """Whether it has its journal, so that an answer cannot wait for the store."""
        return self._journal is not None

    @property
    def journal(self) -> Journal | None:
        return self._journal

    def answer(self, payload: bytes) -> service_pb2.RecordResponse:
        """The response to a serialised `RecordRequest`. It blocks until a batch is durable.

        Raises:
            CallFailed: The call must end, with that status.
            OwnedElsewhere: Nothing has happened, and the same request may be given again.
        """
        steps = self.answer_in_steps(payload)
        try:
            while (response := next(steps)) is None:
                pass
        finally:
            self.wake_flush()
        return response

    def answer_in_steps(
        self, payload: bytes, *, is_hurried: bool = False
    ) -> Iterator[service_pb2.RecordResponse | None]:
        """As `answer`, on one thread. Call `wake_flush` after the last step.

        Before the response, it gives None once it has looked at the store, just before a sync, and just after it. The
        first step may wait for a flush, so hold no journal's lock during it.

        A server that `is_hurried` looks only every few seconds whether the run or its files have been removed.
        """
        request = service_pb2.RecordRequest()
        try:
            request.ParseFromString(payload)
        except DecodeError:
            request.Clear()
        try:
            if (journal := self._journal) is None:
                if not self._is_newcomer:
                    yield self._greet(request, payload)
                    return
                journal = self._open(self.hello)
            if not is_hurried or time.monotonic() - self._looked_at > _LOOK_SECONDS:
                self._look_at_store(journal)
            yield None
            response = service_pb2.RecordResponse()
            yield from self._acknowledge(journal, request, payload, response.ack)
            yield response
        except Locked:
            raise CallFailed(grpc.StatusCode.ABORTED, BUSY) from None
        except OSError as error:
            code = grpc.StatusCode.RESOURCE_EXHAUSTED if is_full(error) else grpc.StatusCode.UNAVAILABLE
            raise CallFailed(code, f"the store cannot be written: {error}") from error

    def wake_flush(self) -> None:
        """Have the segment flushed that an answer has completed, if any. Hold no journal's lock."""
        if self._journal is not None and self._journal.has_waiting:
            self._journals.wake()

    def awaited_flush(self) -> "Future[None] | None":
        """Once, when the writer has ended: what to wait for before sending `FLUSHED`."""
        if self._journal is None or not self._journal.ended or self._told_of_end:
            return None
        self._told_of_end = True
        return self._journal.stored

    def close(self) -> None:
        if self._journal is not None:
            journal, self._journal = self._journal, None
            self._observer.disconnected(journal.record.writer)
            self._journals.release(journal)

    def _greet(self, request: service_pb2.RecordRequest, payload: bytes) -> service_pb2.RecordResponse:
        if not request.HasField("hello"):
            raise CallFailed(grpc.StatusCode.INVALID_ARGUMENT, "the first message of a call must be a Hello")
        with _refusals(request.hello):
            check_known(request, payload)
            self.hello = hello = request.hello
            check_writer(hello.writer)
            self._caller.need_project(hello.writer.project, WRITE)
            if is_lost_name(hello.writer.project) or is_lost_name(hello.writer.run):
                raise Malformed("that name stands for a damaged run; choose another")
            if hello.acknowledged > 2**53:
                raise Malformed("acknowledged is above 2**53")
            if hello.time_micros and not self._is_in_process:
                is_off = self._comparisons or abs(now_micros() - hello.time_micros) > SKEW_MICROS
                if is_off and self._comparisons < _COMPARISONS:
                    self._comparisons += 1
                    return service_pb2.RecordResponse(store_time={"time_micros": now_micros()})
                hello.writer.skew_micros = hello.writer.skew_micros  # it is now known, even if it is 0
            elif hello.time_micros and hello.first_contact:
                hello.writer.skew_micros = skew_in_folder(self._journals.store, hello.writer)
            if self._other_owner is not None:
                if hello.first_contact and not hello.journal and not hello.acknowledged:
                    # This welcome may be lost, and another replica's taken. Only a batch shows that it was not.
                    self._is_newcomer = True
                    return self._welcome(1, False)
                if (owner := self._other_owner(hello)) is not None:
                    raise OwnedElsewhere(owner, hello)
        journal = self._open(hello)
        with journal.lock:
            return self._welcome(journal.last + 1, journal.ended)

    def _welcome(self, next: int, ended: bool) -> service_pb2.RecordResponse:
        journal, place = self._journals.id, self._journals.store.place
        welcome = service_pb2.Welcome(next=next, ended=ended, journal=journal, fields=STORED_FIELDS, place=place)
        return service_pb2.RecordResponse(welcome=welcome)

    def _open(self, hello: service_pb2.Hello) -> Journal:
        with _refusals(hello):
            sign(hello.writer, self._caller, self._run_owner(hello.writer) if self._runs_have_owners() else None)
            # Finding a writer's owner has already shown that this is its store.
            must_exist = must_be_known(self._journals.store, hello) and self._other_owner is None
            self._journal = journal = self._journals.acquire(hello.writer, must_exist=must_exist)
        self._observer.connected(journal.record.writer)
        with journal.lock:
            journal.skip_to(hello.acknowledged)
        return journal

    def _run_owner(self, writer: runs_pb2.Writer) -> RunOwner | None:
        """Only the store can say whose a run is, so while it is away a new writer waits."""
        known, outage = self._journals.writer_here(writer), self._journals.outage
        if known is not None and (is_signed(known) or outage is not None):
            return RunOwner.of(known)
        if outage is not None:
            raise StoreUnavailable(outage)
        return find_owner(self._journals.store, self._caller, writer)

    def _look_at_store(self, journal: Journal) -> None:
        began = self._looked_at = time.monotonic()
        try:
            if (word := journal.turned_away) is not None:
                journal.close_segment()  # its flush clears it away
                self._journals.wake()
                raise word
            journal.mend()
        except Exception:
            self._observer.answered("failed", time.monotonic() - began)
            raise

    def _acknowledge(
        self, journal: Journal, request: service_pb2.RecordRequest, payload: bytes, ack: service_pb2.Ack
    ) -> Iterator[None]:
        began, result = time.perf_counter(), "failed"
        try:
            with journal.lock:
                ack.number = request.batch.number if request.HasField("batch") else journal.last + 1
                if not 0 < ack.number <= journal.last + 1:
                    cause = f"batch {ack.number} came where {journal.last + 1} is next"
                    raise CallFailed(grpc.StatusCode.OUT_OF_RANGE, cause)
                is_new = ack.number > journal.last
                result = (yield from self._take(journal, request, payload, ack)) if is_new else "duplicate"
        finally:
            self._observer.answered(result, time.perf_counter() - began)

    def _take(
        self, journal: Journal, request: service_pb2.RecordRequest, payload: bytes, ack: service_pb2.Ack
    ) -> Generator[None, None, str]:
        try:
            rows = _validated(request, payload, journal)
            used = {part.message.stream for part in rows if part.size and part.table in _OF_STREAMS}
            lost = journal.lost_declarations(used.difference(stream.id for stream in request.batch.streams[:]))
            is_wide = journal.info_keys.admit(rows)
        except Malformed as error:
            ack.refusal = str(error).encode(errors="replace").decode()
            yield from journal.refuse(ack.refusal, _declared_by(request))
            return "refused"
        yield from journal.append(request.batch, payload, sum(part.nbytes for part in rows))
        if is_wide:
            journal.close_segment()
        if lost:
            ack.undeclared.extend(lost[:_NAMED_STREAMS])
        self._observer.stored(journal.record.writer, request.batch.status, rows)
        return "stored"


def _declared_by(refused: service_pb2.RecordRequest) -> list[str]:
    """As `Loss.streams`."""
    streams = refused.batch.streams
    if not refused.HasField("batch") or len(streams) > _NAMED_STREAMS:
        return [""]
    return [stream.id for stream in streams if 0 < len(stream.id) <= 2 * limits.NAME_BYTES]


@contextlib.contextmanager
def _refusals(hello: service_pb2.Hello) -> Iterator[None]:
    """Gives each reason not to take a writer its status."""
    try:
        yield
    except Malformed as error:
        raise CallFailed(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
    except Forbidden as error:
        raise CallFailed(grpc.StatusCode.PERMISSION_DENIED, str(error)) from None
    except UnknownWriter:
        cause = f"batches 1 to {hello.acknowledged} of this writer went to another store, and so must the rest"
        raise CallFailed(grpc.StatusCode.FAILED_PRECONDITION, cause) from None
    except OSError:  # a bucket's failure is a RollbookError too, and passes
        raise
    except RollbookError as error:
        raise CallFailed(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None


def _validated(request: service_pb2.RecordRequest, payload: bytes, journal: Journal) -> list[DecodedMessage]:
    if not request.HasField("batch"):
        raise Malformed("the message is not a RecordRequest with a batch")
    if len(payload) > limits.MESSAGE_BYTES:
        raise Malformed(f"the message has {len(payload):,} bytes; the limit is 64 MiB")
    if journal.ended:
        raise Malformed("this writer has ended; record with a new writer id")
    check_known(request, payload)
    check_status(request.batch.status)
    check_config_updates(request.batch)
    return list(decode_batch(request.batch))

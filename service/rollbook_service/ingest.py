"""The server's side of the `Record` call: validate, journal, sync, acknowledge. gRPC and a folder both use it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import grpc
from google.protobuf.message import DecodeError

from rollbook._errors import RollbookError
from rollbook._formats import limits
from rollbook._formats.batches import Rows, check_status, check_writer, decode_batch
from rollbook._formats.disk import is_full
from rollbook._formats.frames import FrameKind
from rollbook._formats.locks import Locked
from rollbook._formats.wire import Malformed
from rollbook._transport.interface import CallFailed
from rollbook.v1 import service_pb2
from rollbook.v1.replicas_pb2 import Replica
from rollbook_service.deletion import RunDeleted
from rollbook_service.journal import Journal
from rollbook_service.journals import Journals
from rollbook_service.observer import Observer
from rollbook_service.replicas.ownership import UnknownWriter

FLUSHED = service_pb2.RecordResponse(flushed=service_pb2.Flushed())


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
    ) -> None:
        """A replica passes `other_owner`, which gives None for a writer of its own."""
        self._other_owner = other_owner
        self._newcomer: service_pb2.Hello | None = None  # welcomed at first contact, and without a batch so far
        self._journals = journals
        self._observer = observer
        self._journal: Journal | None = None
        self._told_of_end = False

    @property
    def is_open(self) -> bool:
        """Whether it has its journal, so that an answer cannot wait for the store."""
        return self._journal is not None

    def answer(self, payload: bytes) -> service_pb2.RecordResponse:
        """The response to a serialised `RecordRequest`. It blocks until a batch is durable.

        Raises:
            CallFailed: The call must end, with that status.
            OwnedElsewhere: Nothing has happened, and the same request may be given again.
        """
        request = service_pb2.RecordRequest()
        try:
            request.ParseFromString(payload)
        except DecodeError:
            request.Clear()
        try:
            if (journal := self._journal) is None:
                if self._newcomer is None:
                    return service_pb2.RecordResponse(welcome=self._welcome(request))
                journal = self._open(self._newcomer)
            return service_pb2.RecordResponse(ack=self._acknowledge(journal, request, payload))
        except RunDeleted:
            raise CallFailed(grpc.StatusCode.NOT_FOUND, "the run was deleted") from None
        except OSError as error:
            code = grpc.StatusCode.RESOURCE_EXHAUSTED if is_full(error) else grpc.StatusCode.UNAVAILABLE
            raise CallFailed(code, f"the store cannot be written: {error}") from error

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

    def _welcome(self, request: service_pb2.RecordRequest) -> service_pb2.Welcome:
        if not request.HasField("hello"):
            raise CallFailed(grpc.StatusCode.INVALID_ARGUMENT, "the first message of a call must be a Hello")
        hello = request.hello
        with _refusals(hello):
            check_writer(hello.writer)
            if hello.acknowledged > 2**53:
                raise Malformed("acknowledged is above 2**53")
            if self._other_owner is not None:
                if hello.first_contact and not hello.journal and not hello.acknowledged:
                    # This welcome may be lost, and another replica's taken. Only a batch shows that it was not.
                    self._newcomer = hello
                    return service_pb2.Welcome(next=1, journal=self._journals.id)
                if (owner := self._other_owner(hello)) is not None:
                    raise OwnedElsewhere(owner, hello)
        journal = self._open(hello)
        with journal.lock:
            return service_pb2.Welcome(next=journal.last + 1, ended=journal.ended, journal=self._journals.id)

    def _open(self, hello: service_pb2.Hello) -> Journal:
        with _refusals(hello):
            # Finding a writer's owner has already shown that this is its store.
            must_exist = hello.acknowledged > 0 and self._other_owner is None
            self._journal = journal = self._journals.acquire(hello.writer, must_exist=must_exist)
        self._observer.connected(journal.record.writer)
        with journal.lock:
            journal.last = max(journal.last, hello.acknowledged)  # the gap, if any, shows as a loss when it is read
        return journal

    def _acknowledge(self, journal: Journal, request: service_pb2.RecordRequest, payload: bytes) -> service_pb2.Ack:
        began, result = time.perf_counter(), "failed"
        try:
            if journal.is_deleted:
                journal.roll()  # its flush clears it away
                raise RunDeleted
            with journal.lock:
                number = request.batch.number if request.HasField("batch") else journal.last + 1
                if not 0 < number <= journal.last + 1:
                    cause = f"batch {number} came where {journal.last + 1} is next"
                    raise CallFailed(grpc.StatusCode.OUT_OF_RANGE, cause)
                result, refusal = ("duplicate", "") if number <= journal.last else self._take(journal, request, payload)
        finally:
            self._observer.answered(result, time.perf_counter() - began)
            if journal.has_waiting:
                self._journals.wake()
        return service_pb2.Ack(number=number, refusal=refusal)

    def _take(self, journal: Journal, request: service_pb2.RecordRequest, payload: bytes) -> tuple[str, str]:
        try:
            rows = _validated(request, payload, journal)
            is_wide = journal.info_keys.admit(rows)
        except Malformed as error:
            journal.append(FrameKind.REFUSAL, str(error).encode(errors="replace"), ends=journal.ended)
            return "refused", str(error)
        unpacked_bytes = sum(part.nbytes for part in rows)
        journal.append(FrameKind.BATCH, payload, ends=bool(request.batch.status.end), unpacked_bytes=unpacked_bytes)
        if is_wide:
            journal.roll()
        self._observer.stored(journal.record.writer, request.batch.status, rows)
        return "stored", ""


@contextlib.contextmanager
def _refusals(hello: service_pb2.Hello) -> Iterator[None]:
    """Gives each reason not to take a writer its status."""
    try:
        yield
    except Malformed as error:
        raise CallFailed(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
    except UnknownWriter:
        cause = f"batches 1 to {hello.acknowledged} of this writer went to another store, and so must the rest"
        raise CallFailed(grpc.StatusCode.FAILED_PRECONDITION, cause) from None
    except Locked:
        raise CallFailed(grpc.StatusCode.ABORTED, "this writer's journal is in other hands for now") from None
    except OSError:  # a bucket's failure is a RollbookError too, and passes
        raise
    except RollbookError as error:
        raise CallFailed(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None


def _validated(request: service_pb2.RecordRequest, payload: bytes, journal: Journal) -> list[Rows]:
    if not request.HasField("batch"):
        raise Malformed("the message is not a RecordRequest with a batch")
    if len(payload) > limits.MESSAGE_BYTES:
        raise Malformed(f"the message has {len(payload):,} bytes; the limit is 64 MiB")
    if journal.ended:
        raise Malformed("this writer has ended; record with a new writer id")
    check_status(request.batch.status)
    return list(decode_batch(request.batch))

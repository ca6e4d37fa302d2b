"""The gRPC methods. They hand all blocking work to threads, so that one slow call holds up no other."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from rollbook._base.errors import BadQuery, RollbookError
from rollbook._reading.folder import FolderSource
from rollbook._reading.remote import WARNING, scan_responses
from rollbook._reading.source import Source
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import Store
from rollbook._transport.interface import OWNER_AWAY, CallFailed, TurnedAway
from rollbook.v1 import service_pb2
from rollbook_service.ingest.journals import Journals
from rollbook_service.ingest.observer import Observer
from rollbook_service.ingest.record_call import FLUSHED, OwnedElsewhere, RecordCall
from rollbook_service.maintenance import deletion, verification
from rollbook_service.replicas.cluster import Cluster
from rollbook_service.replicas.forwarding import forward
from rollbook_service.replicas.peers import MEANT_FOR, Unreachable
from rollbook_service.replicas.reading import journal_responses
from rollbook_service.server.access import Tokens

_log = logging.getLogger("rollbook.service")

SERVICE_NAME = service_pb2.DESCRIPTOR.services_by_name["RollbookService"].full_name
_MOST_WARNINGS = 8  # gRPC allows 8 KiB of metadata
_Item = TypeVar("_Item")
_Context = grpc.aio.ServicerContext[Any, Any]


class Methods:
    def __init__(self, journals: Journals, observer: Observer, store: Store, cluster: Cluster | None) -> None:
        """`cluster` is None for a server that is no replica."""
        self._journals = journals
        self._observer = observer
        self._store = store
        self._cluster = cluster
        self._awaited: set[str] = set()  # the journals that did not answer when last called, which has been logged
        # Threads mostly wait for a sync here. Reads have their own, so that they can never take those of ingest.
        self._ingest_threads = ThreadPoolExecutor(32, "rollbook-ingest")
        self._opening_threads = ThreadPoolExecutor(64, "rollbook-open")  # these may wait for a bucket
        self._read_threads = ThreadPoolExecutor(2, "rollbook-read")
        # One step of these may read a whole run.
        self._maintenance_threads = ThreadPoolExecutor(2, "rollbook-maintenance")
        self._deleting_threads = ThreadPoolExecutor(2, "rollbook-delete")
        # These never wait for another replica, which may be waiting for this one with all of its own.
        self._peer_threads = ThreadPoolExecutor(4, "rollbook-peer")

    def handler(self) -> grpc.GenericRpcHandler:
        def serialize(message: Any) -> bytes:
            return bytes(message.SerializeToString())

        answering: dict[str, Any] = {
            "ListRuns": self._list_runs,
            "Scan": self._scan,
            "Verify": self._verify,
            "Delete": self._delete,
            "ListReplicas": self._list_replicas,
            "Abandon": self._abandon,
            "ReadJournal": self._read_journal,
        }
        methods: dict[str, Any] = {
            name: grpc.unary_stream_rpc_method_handler(
                method, getattr(service_pb2, f"{name}Request").FromString, serialize
            )
            for name, method in answering.items()
        }
        # Record's requests stay bytes: the journal takes them as they came.
        methods["Record"] = grpc.stream_stream_rpc_method_handler(self._record, None, serialize)
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def close(self) -> None:
        """Wait for whatever may still write: batches on their way to the disk, and deletions."""
        for threads in (self._read_threads, self._maintenance_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        for threads in (self._opening_threads, self._deleting_threads, self._peer_threads):
            threads.shutdown(cancel_futures=True)
        self._ingest_threads.shutdown()

    async def _record(
        self, requests: AsyncIterator[bytes], context: _Context
    ) -> AsyncIterator[service_pb2.RecordResponse]:
        call = RecordCall(self._journals, self._observer, self._cluster.other_owner if self._cluster else None)
        answer: Future[service_pb2.RecordResponse] | None = None
        try:
            # Not `async for`: the iterator would keep each writer's last batch in memory until its next has come.
            while (payload := await context.read()) is not grpc.aio.EOF:
                while True:
                    threads = self._ingest_threads if call.is_open else self._opening_threads
                    answer = threads.submit(call.answer, payload)
                    try:
                        response = await asyncio.wrap_future(answer)
                        break
                    except OwnedElsewhere as error:
                        elsewhere = error
                    with contextlib.suppress(_OwnerChanged):
                        async with contextlib.aclosing(self._forwarded(elsewhere, requests)) as responses:
                            async for response in responses:
                                yield response
                        return
                del payload
                yield response
                if (stored := call.awaited_flush()) is not None:
                    await asyncio.wrap_future(stored)
                    yield FLUSHED
        except CallFailed as failure:
            if not (isinstance(failure, TurnedAway) and call.hello.hears_turned_away):
                await context.abort(failure.code, str(failure))
            else:
                yield service_pb2.RecordResponse(turned_away={"writer": call.hello.writer.id, "reason": failure.reason})
        finally:
            if answer is not None:  # a cancelled call's thread may still be at work
                answer.add_done_callback(lambda _: call.close())

    async def _forwarded(
        self, elsewhere: OwnedElsewhere, batches: AsyncIterator[bytes]
    ) -> AsyncGenerator[service_pb2.RecordResponse, None]:
        assert self._cluster is not None
        owner, welcomed = elsewhere.owner, False
        try:
            async with contextlib.aclosing(forward(self._cluster.peers, owner, elsewhere.hello, batches)) as responses:
                async for response in responses:
                    welcomed = True
                    self._awaited.discard(owner.journal)
                    yield response
        except Unreachable as error:
            has_changed = self._cluster.has_changed
            if not welcomed and await asyncio.wrap_future(self._opening_threads.submit(has_changed, owner)):
                raise _OwnerChanged from None
            self._observer.forward_failed(owner.journal)
            if owner.journal not in self._awaited:
                self._awaited.add(owner.journal)
                _log.warning("%s, so its writers wait", error)
            raise CallFailed(grpc.StatusCode.UNAVAILABLE, f"{OWNER_AWAY}, because {error}") from None

    async def _list_runs(
        self, request: service_pb2.ListRunsRequest, context: _Context
    ) -> AsyncIterator[service_pb2.ListRunsResponse]:
        warnings: list[str] = []

        def responses() -> Iterator[service_pb2.ListRunsResponse]:
            project, run = (getattr(request, name) if request.HasField(name) else None for name in ("project", "run"))
            yield from (service_pb2.ListRunsResponse(run=found) for found in self.source(warnings).runs(project, run))

        async for response in _streamed(responses(), self._read_threads, context, warnings):
            yield response

    async def _scan(
        self, request: service_pb2.ScanRequest, context: _Context
    ) -> AsyncIterator[service_pb2.ScanResponse]:
        warnings: list[str] = []
        responses = scan_responses(self.source(warnings), request)
        async for response in _streamed(responses, self._read_threads, context, warnings):
            yield response

    def source(self, warnings: list[str]) -> Source:
        """Return the store as this server reads it. What a read has to leave out is appended to `warnings`."""
        return FolderSource(self._store) if self._cluster is None else self._cluster.source(warnings.append)

    async def _verify(
        self, request: service_pb2.VerifyRequest, context: _Context
    ) -> AsyncIterator[service_pb2.VerifyResponse]:
        cluster = self._cluster
        responses = verification.verify(self._store, request.run) if cluster is None else cluster.verify(request.run)
        async for response in _streamed(responses, self._maintenance_threads, context):
            yield response

    async def _delete(
        self, request: service_pb2.DeleteRequest, context: _Context
    ) -> AsyncIterator[service_pb2.DeleteResponse]:
        passed_on = MEANT_FOR in dict(context.invocation_metadata() or ())

        def responses() -> Iterator[service_pb2.DeleteResponse]:
            if self._cluster is None:
                yield deletion.delete(self._store, request)
            else:
                yield from self._cluster.delete(request, passed_on=passed_on)

        async for response in _streamed(
            responses(), self._peer_threads if passed_on else self._deleting_threads, context
        ):
            yield response

    async def _list_replicas(
        self, request: service_pb2.ListReplicasRequest, context: _Context
    ) -> AsyncIterator[service_pb2.ListReplicasResponse]:
        if self._cluster is not None:
            async for response in _streamed(self._cluster.replicas(), self._maintenance_threads, context):
                yield response

    async def _abandon(
        self, request: service_pb2.AbandonRequest, context: _Context
    ) -> AsyncIterator[service_pb2.AbandonResponse]:
        if self._cluster is None:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "this server is no replica; ask one that is")
        async for response in _streamed(self._cluster.abandon(request.journal), self._deleting_threads, context):
            yield response

    async def _read_journal(
        self, request: service_pb2.ReadJournalRequest, context: _Context
    ) -> AsyncIterator[service_pb2.ReadJournalResponse]:
        if request.runs:  # or else it is only asked whether it answers, which must not wait for a thread
            async for response in _streamed(journal_responses(self._store, request), self._peer_threads, context):
                yield response


class _OwnerChanged(Exception):
    """A writer's owner did not answer, and the store has news of it."""


async def _streamed(
    responses: Iterator[_Item], threads: ThreadPoolExecutor, context: _Context, warnings: Sequence[str] = ()
) -> AsyncIterator[_Item]:
    """`warnings` is complete once there is a first response, or none."""
    try:
        item = await asyncio.wrap_future(threads.submit(next, responses, None))
        if warnings:
            await context.send_initial_metadata([(WARNING, text.encode()[:600]) for text in warnings[:_MOST_WARNINGS]])
        while item is not None:
            yield item
            item = await asyncio.wrap_future(threads.submit(next, responses, None))
    except BadQuery as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:4000])
    except CallFailed as failure:
        await context.abort(failure.code, str(failure)[:4000])
    except StoreUnavailable as error:
        await context.abort(grpc.StatusCode.ABORTED, str(error)[:4000])  # UNAVAILABLE would blame this server
    except (RollbookError, OSError) as error:
        await context.abort(grpc.StatusCode.DATA_LOSS, str(error)[:4000])


class Gate(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the token it needs, and one from a replica that meant to reach another journal."""

    def __init__(self, tokens: Tokens) -> None:
        self.journal = ""  # this server's, if it is a replica
        self._tokens = tokens

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        metadata = dict(details.invocation_metadata)
        given = metadata.get("authorization", "")
        if details.method in _FOR_ADMINS and not self._tokens.is_admin(given):
            wrong_token, no_admin = _FOR_ADMINS[details.method]
            return _refusing(grpc.StatusCode.PERMISSION_DENIED, wrong_token if self._tokens.has_admin else no_admin)
        if not details.method.startswith("/grpc.health.v1.Health/") and (refusal := self._tokens.refusal(given)):
            return _refusing(grpc.StatusCode.UNAUTHENTICATED, f"{refusal}; pass token= or set ROLLBOOK_TOKEN")
        if metadata.get(MEANT_FOR, self.journal) != self.journal:
            return _refusing(grpc.StatusCode.UNAVAILABLE, "the server at that address has another journal")
        return await continuation(details)


_FOR_ADMINS = {
    f"/{SERVICE_NAME}/Delete": (
        "deleting needs the server's admin token; set ROLLBOOK_ADMIN_TOKEN",
        "this server deletes nothing; start it with --admin-token, or delete in its folder",
    ),
    f"/{SERVICE_NAME}/Abandon": (
        "abandoning a journal needs the server's admin token; set ROLLBOOK_ADMIN_TOKEN",
        "this server abandons nothing; start it with --admin-token",
    ),
}


def _refusing(code: grpc.StatusCode, cause: str) -> Any:
    async def refuse(_: object, context: _Context) -> None:
        await context.abort(code, cause)

    return grpc.stream_stream_rpc_method_handler(refuse)

"""The gRPC methods. They hand all blocking work to threads, so that one slow call holds up no other."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from rollbook._errors import BadQuery, RollbookError
from rollbook._formats.store import Store
from rollbook._reading.folder import FolderSource
from rollbook._reading.remote import scan_responses
from rollbook._transport.interface import CallFailed
from rollbook.v1 import service_pb2
from rollbook_service import deletion, verification
from rollbook_service.access import Tokens
from rollbook_service.ingest import FLUSHED, RecordCall
from rollbook_service.journals import Journals
from rollbook_service.observer import Observer

SERVICE_NAME = service_pb2.DESCRIPTOR.services_by_name["RollbookService"].full_name
_Item = TypeVar("_Item")
_Context = grpc.aio.ServicerContext[Any, Any]


class Methods:
    def __init__(self, journals: Journals, observer: Observer, store: Store) -> None:
        self._journals = journals
        self._observer = observer
        self._store = store
        self._source = FolderSource(store)
        # Threads mostly wait for a sync here. Reads have their own, so that they can never take those of ingest.
        self._ingest_threads = ThreadPoolExecutor(32, "rollbook-ingest")
        self._read_threads = ThreadPoolExecutor(2, "rollbook-read")
        self._upkeep_threads = ThreadPoolExecutor(2, "rollbook-upkeep")  # one step of these may read a whole run

    def handler(self) -> grpc.GenericRpcHandler:
        def serialize(message: Any) -> bytes:
            return bytes(message.SerializeToString())

        methods: dict[str, Any] = {
            # Record's requests stay bytes: the journal takes them as they came.
            "Record": grpc.stream_stream_rpc_method_handler(self._record, None, serialize),
            "ListRuns": grpc.unary_stream_rpc_method_handler(
                self._list_runs, service_pb2.ListRunsRequest.FromString, serialize
            ),
            "Scan": grpc.unary_stream_rpc_method_handler(self._scan, service_pb2.ScanRequest.FromString, serialize),
            "Verify": grpc.unary_stream_rpc_method_handler(
                self._verify, service_pb2.VerifyRequest.FromString, serialize
            ),
            "Delete": grpc.unary_stream_rpc_method_handler(
                self._delete, service_pb2.DeleteRequest.FromString, serialize
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def close(self) -> None:
        """Wait for the batches that are on their way to the disk."""
        self._read_threads.shutdown(wait=False, cancel_futures=True)
        self._upkeep_threads.shutdown(wait=False, cancel_futures=True)
        self._ingest_threads.shutdown()

    async def _record(
        self, requests: AsyncIterator[bytes], context: _Context
    ) -> AsyncIterator[service_pb2.RecordResponse]:
        call = RecordCall(self._journals, self._observer)
        answer: Future[service_pb2.RecordResponse] | None = None
        try:
            async for payload in requests:
                answer = self._ingest_threads.submit(call.answer, payload)
                yield await asyncio.wrap_future(answer)
                if (stored := call.awaited_flush()) is not None:
                    await asyncio.wrap_future(stored)
                    yield FLUSHED
        except CallFailed as failure:
            await context.abort(failure.code, str(failure))
        finally:
            if answer is not None:  # a cancelled call's thread may still be at work
                answer.add_done_callback(lambda _: call.close())

    async def _list_runs(
        self, request: service_pb2.ListRunsRequest, context: _Context
    ) -> AsyncIterator[service_pb2.ListRunsResponse]:
        def responses() -> Iterator[service_pb2.ListRunsResponse]:
            project, run = (getattr(request, name) if request.HasField(name) else None for name in ("project", "run"))
            yield from (service_pb2.ListRunsResponse(run=found) for found in self._source.runs(project, run))

        async for response in _streamed(responses(), self._read_threads, context):
            yield response

    async def _scan(
        self, request: service_pb2.ScanRequest, context: _Context
    ) -> AsyncIterator[service_pb2.ScanResponse]:
        async for response in _streamed(scan_responses(self._source, request), self._read_threads, context):
            yield response

    async def _verify(
        self, request: service_pb2.VerifyRequest, context: _Context
    ) -> AsyncIterator[service_pb2.VerifyResponse]:
        async for response in _streamed(verification.verify(self._store, request.run), self._upkeep_threads, context):
            yield response

    async def _delete(
        self, request: service_pb2.DeleteRequest, context: _Context
    ) -> AsyncIterator[service_pb2.DeleteResponse]:
        def responses() -> Iterator[service_pb2.DeleteResponse]:
            yield deletion.delete(self._store, request)

        async for response in _streamed(responses(), self._upkeep_threads, context):
            yield response


async def _streamed(responses: Iterator[_Item], threads: ThreadPoolExecutor, context: _Context) -> AsyncIterator[_Item]:
    try:
        while (item := await asyncio.wrap_future(threads.submit(next, responses, None))) is not None:
            yield item
    except BadQuery as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:4000])
    except (RollbookError, OSError) as error:
        await context.abort(grpc.StatusCode.DATA_LOSS, str(error)[:4000])


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses every call that lacks the token, but for health checks, and a deletion that lacks the admin token."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        if details.method == f"/{SERVICE_NAME}/Delete" and not self._tokens.is_admin(given):
            cause = (
                "deleting needs the server's admin token; set ROLLBOOK_ADMIN_TOKEN"
                if self._tokens.has_admin
                else "this server deletes nothing; start it with --admin-token, or delete in its folder"
            )
            return _refusing(grpc.StatusCode.PERMISSION_DENIED, cause)
        if not details.method.startswith("/grpc.health.v1.Health/") and (refusal := self._tokens.refusal(given)):
            return _refusing(grpc.StatusCode.UNAUTHENTICATED, f"{refusal}; pass token= or set ROLLBOOK_TOKEN")
        return await continuation(details)


def _refusing(code: grpc.StatusCode, cause: str) -> Any:
    async def refuse(_: object, context: _Context) -> None:
        await context.abort(code, cause)

    return grpc.stream_stream_rpc_method_handler(refuse)

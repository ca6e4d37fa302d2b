"""The gRPC methods. They hand all blocking work to threads, so that one slow call holds up no other."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from rollbook._errors import BadQuery, RollbookError
from rollbook._reading.folder import FolderSource
from rollbook._reading.remote import scan_responses
from rollbook._transport.interface import CallFailed
from rollbook.v1 import service_pb2
from rollbook_service.ingest import FLUSHED, RecordCall
from rollbook_service.journals import Journals
from rollbook_service.observer import Observer

SERVICE_NAME = service_pb2.DESCRIPTOR.services_by_name["RollbookService"].full_name
_Item = TypeVar("_Item")
_Context = grpc.aio.ServicerContext[Any, Any]


class Methods:
    def __init__(self, journals: Journals, observer: Observer, source: FolderSource) -> None:
        self._journals = journals
        self._observer = observer
        self._source = source
        # Threads mostly wait for a sync here. Reads have their own, so that they can never take those of ingest.
        self._ingest_threads = ThreadPoolExecutor(32, "rollbook-ingest")
        self._read_threads = ThreadPoolExecutor(2, "rollbook-read")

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
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def close(self) -> None:
        """Wait for the batches that are on their way to the disk."""
        self._read_threads.shutdown(wait=False, cancel_futures=True)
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

        async for response in self._read(responses(), context):
            yield response

    async def _scan(
        self, request: service_pb2.ScanRequest, context: _Context
    ) -> AsyncIterator[service_pb2.ScanResponse]:
        async for response in self._read(scan_responses(self._source, request), context):
            yield response

    async def _read(self, responses: Iterator[_Item], context: _Context) -> AsyncIterator[_Item]:
        try:
            while (item := await asyncio.wrap_future(self._read_threads.submit(next, responses, None))) is not None:
                yield item
        except BadQuery as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:4000])
        except (RollbookError, OSError) as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error)[:4000])


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses every call that lacks the token, but for health checks."""

    def __init__(self, token: str) -> None:
        self._wanted = f"Bearer {token}".encode()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        matches = hmac.compare_digest(given.encode() if isinstance(given, str) else given, self._wanted)
        if matches or details.method.startswith("/grpc.health.v1.Health/"):
            return await continuation(details)

        async def refuse(_: object, context: _Context) -> None:
            cause = "the token is wrong" if given else "the server wants a token"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{cause}; pass token= or set ROLLBOOK_TOKEN")

        return grpc.stream_stream_rpc_method_handler(refuse)

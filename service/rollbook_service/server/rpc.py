"""The gRPC methods that answer one request. They hand all blocking work to threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from rollbook._base.errors import BadQuery, Damaged, Forbidden, RollbookError
from rollbook._catalog.source import StoreSource
from rollbook._protocol.fields import unknown_field
from rollbook._reading.remote import DAMAGED
from rollbook._reading.unflushed import Unflushed
from rollbook._store.edits import write_edit
from rollbook._store.files import StoreUnavailable
from rollbook._store.store import Store
from rollbook._transport.interface import CallFailed
from rollbook.v1 import service_pb2
from rollbook_service.access import named_tokens
from rollbook_service.access.callers import ADMIN, Caller
from rollbook_service.access.run_owners import check_change
from rollbook_service.access.scoped import ScopedSource
from rollbook_service.access.tokens import Tokens
from rollbook_service.maintenance import deletion, verification
from rollbook_service.memory import Pool
from rollbook_service.replicas.cluster import Cluster
from rollbook_service.replicas.peers import MEANT_FOR
from rollbook_service.replicas.reading import ReplicaSource, journal_responses
from rollbook_service.server import replies
from rollbook_service.server.gate import SERVICE_NAME, caller_of, secret_of
from rollbook_service.server.recording import Recording
from rollbook_service.server.replies import Share

_Context = grpc.aio.ServicerContext[Any, Any]
_CODES: dict[type[Exception], grpc.StatusCode] = {  # the first that fits
    BadQuery: grpc.StatusCode.INVALID_ARGUMENT,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    StoreUnavailable: grpc.StatusCode.ABORTED,  # UNAVAILABLE would blame this server
    Exception: grpc.StatusCode.DATA_LOSS,
}


@dataclass
class _Call:
    caller: Caller
    secret: str
    is_from_replica: bool
    warnings: list[str] = field(default_factory=list)  # what the answer has to leave out


class Methods:
    """Each method is a generator, so that all of it runs on the threads that `handler` gives it."""

    def __init__(self, store: Store, cluster: Cluster | None, tokens: Tokens, memory: Pool) -> None:
        """`cluster` is None for a server that is no replica. `memory` is for reads."""
        self._store = store
        self._cluster = cluster
        self._tokens = tokens
        self._memory = memory
        self._read_threads = ThreadPoolExecutor(2, "rollbook-read")
        # One step of these may read a whole run.
        self._maintenance_threads = ThreadPoolExecutor(2, "rollbook-maintenance")
        self._changing_threads = ThreadPoolExecutor(2, "rollbook-change")
        # These never wait for another replica, which may be waiting for this one with all of its own.
        self._peer_threads = ThreadPoolExecutor(4, "rollbook-peer")

    def handler(self, recording: Recording) -> grpc.GenericRpcHandler:
        def serialize(message: Any) -> bytes:
            return bytes(message.SerializeToString())

        answering: dict[str, tuple[Callable[[Any, _Call], Iterator[Share]], ThreadPoolExecutor]] = {
            "ListRuns": (self._list_runs, self._read_threads),
            "Scan": (self._scan, self._read_threads),
            "Verify": (_once(self._verify), self._maintenance_threads),
            "Edit": (_once(self._edit), self._changing_threads),
            "Delete": (_once(self._delete), self._changing_threads),
            "ListReplicas": (_once(self._list_replicas), self._maintenance_threads),
            "Abandon": (_once(self._abandon), self._changing_threads),
            "ReadJournal": (_once(self._read_journal), self._peer_threads),
            "CreateToken": (_once(self._create_token), self._changing_threads),
            "ListTokens": (_once(self._list_tokens), self._changing_threads),
            "RevokeToken": (_once(self._revoke_token), self._changing_threads),
        }
        methods: dict[str, Any] = {
            name: grpc.unary_stream_rpc_method_handler(
                partial(self._answer, *how), getattr(service_pb2, f"{name}Request").FromString, serialize
            )
            for name, how in answering.items()
        }
        # Record's requests stay bytes: the journal takes them as they came.
        methods["Record"] = grpc.stream_stream_rpc_method_handler(recording.record, None, serialize)
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def close(self) -> None:
        """Wait for whatever may still write."""
        for threads in (self._read_threads, self._maintenance_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        for threads in (self._changing_threads, self._peer_threads):
            threads.shutdown(cancel_futures=True)

    def source(self, warnings: list[str]) -> StoreSource | ReplicaSource:
        """Return the store as this server reads it. What a read has to leave out is appended to `warnings`."""
        if self._cluster is not None:
            return self._cluster.source(warnings.append)
        return StoreSource(self._store, unflushed=Unflushed(self._store, warnings.append))

    async def _answer(
        self,
        method: Callable[[Any, _Call], Iterator[Share]],
        threads: ThreadPoolExecutor,
        request: Any,
        context: _Context,
    ) -> None:
        if isinstance(request, service_pb2.ReadJournalRequest) and not request.runs:
            return  # it is only asked whether it answers, which must not wait for a thread
        is_from_replica = MEANT_FOR in dict(context.invocation_metadata() or ())
        call = _Call(await caller_of(self._tokens, context), secret_of(context), is_from_replica)
        threads = self._peer_threads if is_from_replica else threads
        memory = self._memory if threads is self._read_threads else None
        try:
            await replies.send(method(request, call), context, threads, memory, call.warnings)
        except CallFailed as failure:
            await context.abort(failure.code, str(failure)[:4000])
        except (RollbookError, OSError) as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            await context.abort(code, str(error)[:4000], (DAMAGED,) * isinstance(error, Damaged))

    def _list_runs(self, request: service_pb2.ListRunsRequest, call: _Call) -> Iterator[Share]:
        listing = ScopedSource(self.source(call.warnings), call.caller).runs(request)
        yield partial(replies.listing_responses, listing, request.takes_groups)

    def _scan(self, request: service_pb2.ScanRequest, call: _Call) -> Iterator[Share]:
        call.caller.need_to_read(request.runs)
        yield from replies.scan_shares(self.source(call.warnings).scan_in_shares(request))

    def _verify(self, request: service_pb2.VerifyRequest, call: _Call) -> Iterator[service_pb2.VerifyResponse]:
        keys = [request.run]
        if call.caller.projects is not None and not (request.run.project or request.run.id):
            keys = [service_pb2.RunKey(project=project) for project in sorted(call.caller.projects)]
        call.caller.need_to_read(keys)
        for key in keys:
            yield from verification.verify(self._store, key) if self._cluster is None else self._cluster.verify(key)

    def _edit(self, request: service_pb2.EditRequest, call: _Call) -> Iterator[service_pb2.EditResponse]:
        check_change(self._store, call.caller, request.run.project, request.run.id, "edit")
        if (complaint := unknown_field(request)) is not None:
            raise BadQuery(complaint)
        write_edit(self._store, request)
        yield service_pb2.EditResponse()

    def _delete(self, request: service_pb2.DeleteRequest, call: _Call) -> Iterator[service_pb2.DeleteResponse]:
        if not call.caller.name:  # a token that many hold is nobody's
            call.caller.need(ADMIN, "delete runs")
        check_change(self._store, call.caller, request.run.project, request.run.id, "delete")
        if self._cluster is None:
            yield deletion.delete(self._store, request)
        else:
            yield from self._cluster.delete(request, call.secret, passed_on=call.is_from_replica)

    def _list_replicas(self, _: object, call: _Call) -> Iterator[service_pb2.ListReplicasResponse]:
        yield from () if self._cluster is None else self._cluster.replicas()

    def _abandon(self, request: service_pb2.AbandonRequest, call: _Call) -> Iterator[service_pb2.AbandonResponse]:
        if self._cluster is None:
            raise BadQuery("this server is no replica; ask one that is")
        yield from self._cluster.abandon(request.journal)

    def _read_journal(self, request: service_pb2.ReadJournalRequest, call: _Call) -> Iterator[Any]:
        call.caller.need_to_read(request.runs)
        yield from journal_responses(self._store, request)

    def _create_token(self, request: service_pb2.CreateTokenRequest, call: _Call) -> Iterator[Any]:
        secret = named_tokens.create(self._store, request.token)
        self._tokens.refresh()
        yield service_pb2.CreateTokenResponse(secret=secret)

    def _list_tokens(self, _: object, call: _Call) -> Iterator[service_pb2.ListTokensResponse]:
        yield from (service_pb2.ListTokensResponse(token=token) for token in named_tokens.valid(self._store))

    def _revoke_token(self, request: service_pb2.RevokeTokenRequest, call: _Call) -> Iterator[Any]:
        named_tokens.revoke(self._store, request.name)
        self._tokens.refresh()
        yield service_pb2.RevokeTokenResponse()


def _once(method: Callable[[Any, _Call], Iterator[Any]]) -> Callable[[Any, _Call], Iterator[Share]]:
    """For a method that takes no turns at the memory, and so is never begun again."""
    return lambda request, call: iter([partial(method, request, call)])

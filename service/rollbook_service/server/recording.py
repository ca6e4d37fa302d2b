"""The gRPC method `Record`. It hands all blocking work to threads, so that one slow call holds up no other."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc

from rollbook._base import limits
from rollbook._transport.interface import OWNER_AWAY, CallFailed, TurnedAway
from rollbook.v1 import service_pb2
from rollbook_service.access.tokens import Tokens, Unknown
from rollbook_service.ingest.journals import Journals
from rollbook_service.ingest.observer import Observer
from rollbook_service.ingest.record_call import FLUSHED, OwnedElsewhere, RecordCall
from rollbook_service.memory import Memory
from rollbook_service.replicas.cluster import Cluster
from rollbook_service.replicas.forwarding import forward
from rollbook_service.replicas.peers import Unreachable
from rollbook_service.server.gate import caller_of, secret_of
from rollbook_service.server.grouping import Groups
from rollbook_service.server.requests import Guesses, Requests

_log = logging.getLogger("rollbook.service")

_COPIES_IN_A_CHECK = 3
_CROWD = 32  # calls, with fewer of which a group would seldom have two batches
_PACED_SECONDS = 0.1  # a writer whose batch came this long after its last answer has no backlog, and so no hurry
_Context = grpc.aio.ServicerContext[Any, Any]


class Recording:
    def __init__(
        self, journals: Journals, observer: Observer, cluster: Cluster | None, tokens: Tokens, memory: Memory
    ) -> None:
        """`cluster` is None for a server that is no replica."""
        self._journals = journals
        self._observer = observer
        self._cluster = cluster
        self._tokens = tokens
        self._memory = memory
        self._guesses = Guesses(memory.guessed)
        self._calls = self._answering = 0
        self._awaited: set[str] = set()  # the journals that did not answer when last called, which has been logged
        # Threads mostly wait for a sync here. Reads have their own, so that they can never take those of ingest.
        self._ingest_threads = ThreadPoolExecutor(32, "rollbook-ingest")
        self._opening_threads = ThreadPoolExecutor(64, "rollbook-open")  # these may wait for a bucket
        self._groups = Groups(self._ingest_threads)

    async def close(self) -> None:
        """Wait for the batches that are on their way to the disk."""
        self._groups.start()
        await asyncio.to_thread(self._opening_threads.shutdown, cancel_futures=True)
        await asyncio.to_thread(self._ingest_threads.shutdown)

    async def record(self, _: object, context: _Context) -> None:
        caller = await caller_of(self._tokens, context)
        requests = Requests(context, self._memory.arriving, self._guesses)
        other_owner = self._cluster.other_owner if self._cluster else None
        call = RecordCall(
            self._journals, self._observer, other_owner, caller=caller, runs_have_owners=lambda: self._tokens.has_named
        )
        answers: list[Future[service_pb2.RecordResponse]] = []  # the latest
        self._calls += 1
        try:
            answered_at = time.monotonic()
            while (payload := await requests.read()) is not None:
                self._tokens.by_digest(caller.digest)  # it may have been revoked since
                is_paced = time.monotonic() - answered_at > _PACED_SECONDS
                while True:
                    self._answering += 1
                    try:
                        response = await self._answer(call, payload, is_paced, answers)
                        break
                    except OwnedElsewhere as error:
                        elsewhere = error
                    finally:
                        self._answering -= 1
                    if await self._forward(elsewhere, requests, context):
                        return
                del payload  # or each writer's last batch would stay in memory until its next has come
                requests.release()
                await context.write(response)
                if response.HasField("welcome"):
                    requests.expect_batches()
                if (stored := call.awaited_flush()) is not None:
                    await asyncio.wrap_future(stored)
                    await context.write(FLUSHED)
                answered_at = time.monotonic()
        except Unknown as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        except CallFailed as failure:
            if not (isinstance(failure, TurnedAway) and call.hello.hears_turned_away):
                await context.abort(failure.code, str(failure))
            turned_away = service_pb2.TurnedAway(writer=call.hello.writer.id, reason=failure.reason)
            await context.write(service_pb2.RecordResponse(turned_away=turned_away))
        finally:
            self._calls -= 1
            requests.release()
            for answer in answers:  # a cancelled call's thread may still be at work
                answer.add_done_callback(lambda _: call.close())

    async def _answer(
        self, call: RecordCall, payload: bytes, is_paced: bool, answers: list[Future[service_pb2.RecordResponse]]
    ) -> service_pb2.RecordResponse:
        is_small = len(payload) <= limits.UNANNOUNCED_BYTES
        if is_small and call.is_open and (self._answering >= _CROWD or (is_paced and self._calls >= _CROWD)):
            answer, done = self._groups.submit(call, payload)
            answers[:] = [answer]
            await done
            return answer.result()
        grant = None if is_small else self._memory.checking.claim(_COPIES_IN_A_CHECK * len(payload))
        if grant is not None:
            await grant.wait()
        answer = (self._ingest_threads if call.is_open else self._opening_threads).submit(call.answer, payload)
        answers[:] = [answer]
        if grant is not None:
            answer.add_done_callback(lambda _: grant.release())
        return await asyncio.wrap_future(answer)

    async def _forward(self, elsewhere: OwnedElsewhere, requests: Requests, context: _Context) -> bool:
        """Pass the call on until it ends. False if the owner did not answer, and the store has news of it."""
        assert self._cluster is not None
        owner, welcomed = elsewhere.owner, False
        requests.pool = self._memory.forwarding
        responses = forward(self._cluster.peers, owner, elsewhere.hello, requests, secret_of(context))
        try:
            async with contextlib.aclosing(responses):
                async for response in responses:
                    if not welcomed:
                        welcomed = True
                        requests.expect_batches()
                    self._awaited.discard(owner.journal)
                    await context.write(response)
        except Unreachable as error:
            has_changed = self._cluster.has_changed
            if not welcomed and await asyncio.wrap_future(self._opening_threads.submit(has_changed, owner)):
                requests.pool = self._memory.arriving
                return False
            self._observer.forward_failed(owner.journal)
            if owner.journal not in self._awaited:
                self._awaited.add(owner.journal)
                _log.warning("%s, so its writers wait", error)
            raise CallFailed(grpc.StatusCode.UNAVAILABLE, f"{OWNER_AWAY}, because {error}") from None
        return True

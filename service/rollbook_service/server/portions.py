"""Takes the portions of distant writers, as memory allows, and gives `Record` their requests back in order.

portions.proto has the protocol.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rollbook._base import limits
from rollbook._transport.channel import RECORD
from rollbook._transport.portions import AHEAD, CALL_ID, NUMBER, PORTION_BYTES, PORTION_PARTS, STAGE
from rollbook.v1 import portions_pb2
from rollbook_service.memory import Grant, Pool

LOOKAHEAD_BYTES = 64 * 1024  # what gRPC may hold of a stream that nobody is reading
_PORTION_START = portions_pb2.Portion(number=1).SerializeToString()[:1]
_Context = grpc.aio.ServicerContext[Any, Any]


class Portions(grpc.aio.ServerInterceptor):
    """Answers `Stage`, and stands before each `Record` call that has an id. It must come after the check of tokens."""

    def __init__(self, memory: Pool) -> None:
        self._memory = memory
        self._calls: dict[str, _Requests] = {}

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        metadata = {key: str(value) for key, value in details.invocation_metadata}
        call_id = metadata.get(CALL_ID, "")
        if details.method == STAGE:
            # As a stream, so that gRPC does not read the portion before there is room for it.
            return grpc.stream_unary_rpc_method_handler(partial(self._stage, call_id, metadata.get(NUMBER, "")))
        handler = await continuation(details)
        if details.method != RECORD or not call_id:
            return handler
        record = partial(self._record, call_id, handler.stream_stream)
        return grpc.stream_stream_rpc_method_handler(record, None, handler.response_serializer)

    async def _record(self, call_id: str, record: Any, _: object, context: _Context) -> None:
        if call_id in self._calls:
            await context.abort(grpc.StatusCode.ABORTED, f"another call has this {CALL_ID}")
        requests = self._calls[call_id] = _Requests(context)
        try:
            await record(None, requests)
        finally:
            del self._calls[call_id]
            requests.end()

    async def _stage(self, call_id: str, number_text: str, _: object, context: _Context) -> bytes:
        if not (number_text.isdecimal() and len(number_text) < 20):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the metadata {NUMBER} must be a whole number")
        number, requests = int(number_text), self._calls.get(call_id)
        if requests is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "this server has no such Record call")
        try:
            if number:
                with self._room(LOOKAHEAD_BYTES):
                    await requests.wait_until_near(number)
                with contextlib.ExitStack() as stack:
                    stack.enter_context(grant := self._room(PORTION_BYTES))
                    portion = _parsed(portions_pb2.StageRequest, await context.read()).portion
                    _check(portion, number)
                    if requests.is_waiting_for(number):
                        requests.staged[number] = portion, grant
                        stack.pop_all()
        except _Refused as refusal:
            await context.abort(*refusal.args)
        return b""

    def _room(self, size: int) -> Grant:
        if (grant := self._memory.claim_now(size)) is None:
            raise _Refused(grpc.StatusCode.RESOURCE_EXHAUSTED, "there is no room; send the portion in the Record call")
        return grant


class _Refused(Exception):
    """Has a status code and a cause."""


class _Requests:
    """The context of a `Record` call, which gives whole requests only."""

    def __init__(self, context: _Context) -> None:
        self.staged: dict[int, tuple[portions_pb2.Portion, Grant]] = {}
        self._context = context
        self._taken = 0  # the number of the last portion that the call has named
        self._whole: deque[bytes] = deque()
        self._begun: list[bytes] = []  # the parts of a request that is unfinished
        self._moved = asyncio.Event()
        self._is_over = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def read(self) -> Any:
        while not self._whole:
            message = await self._context.read()
            is_portion = message is not grpc.aio.EOF and message.startswith(_PORTION_START)
            if not is_portion and not self._begun:
                return message
            try:
                if not is_portion:
                    raise _Refused(grpc.StatusCode.INVALID_ARGUMENT, f"portion {self._taken} is never finished")
                self._take(_parsed(portions_pb2.Portion, message))
            except _Refused as refusal:
                await self._context.abort(*refusal.args)
        return self._whole.popleft()

    def is_waiting_for(self, number: int) -> bool:
        return number > self._taken and number not in self.staged and not self._is_over

    async def wait_until_near(self, number: int) -> None:
        while number > self._taken + AHEAD and not self._is_over:
            await self._moved.wait()

    def end(self) -> None:
        self._is_over = True
        while self.staged:
            self.staged.popitem()[1][1].release()
        self._moved.set()

    def _take(self, portion: portions_pb2.Portion) -> None:
        if (staged := self.staged.pop(portion.number, None)) is not None:
            staged[1].release()
            portion = portion if portion.parts else staged[0]
        _check(portion, self._taken + 1)
        self._taken += 1
        self._moved.set()
        self._moved = asyncio.Event()
        for at, part in enumerate(portion.parts, 1):
            self._begun.append(part)
            if sum(map(len, self._begun)) > limits.MESSAGE_BYTES or len(self._begun) > PORTION_PARTS:
                raise _Refused(grpc.StatusCode.RESOURCE_EXHAUSTED, "a request passes the limit of 64 MiB a message")
            if at < len(portion.parts) or not portion.unfinished:
                self._whole.append(b"".join(self._begun))
                self._begun.clear()


def _parsed(kind: Any, message: Any) -> Any:
    try:
        return kind.FromString(b"" if message is grpc.aio.EOF else message)
    except DecodeError:
        raise _Refused(grpc.StatusCode.INVALID_ARGUMENT, f"a message is no {kind.__name__}") from None


def _check(portion: portions_pb2.Portion, number: int) -> None:
    if portion.number != number:
        cause = f"portion {portion.number} came in the place of portion {number}"
    elif not portion.parts:
        cause = f"portion {number} has no parts, and has not been staged"
    elif len(portion.parts) > PORTION_PARTS or portion.ByteSize() > PORTION_BYTES + 8 * PORTION_PARTS:
        cause = f"portion {number} passes the limit of 1 MiB and {PORTION_PARTS:,} parts"
    else:
        return
    raise _Refused(grpc.StatusCode.INVALID_ARGUMENT, cause)

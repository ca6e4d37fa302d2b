"""Reads the requests of a `Record` call, each only once there is the memory for it.

gRPC takes a whole message in as soon as it is asked for one, and tells its size only then. So a client announces its
large batches. For a client that does not, the size is guessed: large at first, and then that of its last batch.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rollbook._base import limits
from rollbook._transport.channel import ANNOUNCES
from rollbook.v1 import service_pb2
from rollbook_service.memory import Grant, Pool

_ANNOUNCEMENT_START = service_pb2.RecordRequest(next_bytes=1).SerializeToString()[:1]
_FIRST_GUESS_BYTES = 24 * limits.MIB
# A message that has not come by then is taken to be slow, or not on its way at all, and the others get their turn.
_GUESSED_SECONDS = 0.2
_ANNOUNCED_SECONDS = 15.0


@dataclass
class Guesses:
    """What the calls share that do not announce. Their pool is their own, so that they delay no call that does."""

    pool: Pool
    came_true_at: float = 0.0  # when a large batch last left the pool


class Requests:
    def __init__(self, context: grpc.aio.ServicerContext[Any, Any], pool: Pool, guesses: Guesses) -> None:
        self.pool = pool
        self._guesses = guesses
        self._context = context
        self._is_announcing = ANNOUNCES in [tuple(item) for item in context.invocation_metadata() or ()]
        self._guess = 0
        self._grant: Grant | None = None

    def expect_batches(self) -> None:
        """The writer has been welcomed."""
        self._guess = 0 if self._is_announcing else _FIRST_GUESS_BYTES

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (payload := await self.read()) is not None:
            yield payload
            del payload

    async def read(self) -> bytes | None:
        """None at the end. The memory stays claimed until `release`, or the next read."""
        self.release()
        payload = await (self._read_guessed() if self._guess else self._context.read())
        while payload is not grpc.aio.EOF and (size := _announced(payload)) is not None:
            self.release()
            payload = await self._read_announced(min(size, limits.MESSAGE_BYTES))
        if payload is grpc.aio.EOF:
            return None
        if not self._is_announcing and (self._guess or len(payload) > limits.UNANNOUNCED_BYTES):
            self._guess = len(payload) if len(payload) > limits.UNANNOUNCED_BYTES else 0
        return bytes(payload)

    def release(self) -> None:
        if self._grant is not None:
            self._grant.release()
            self._grant = None

    async def _read_announced(self, size: int) -> Any:
        grant = self._grant = self.pool.claim(size)
        await grant.wait()
        return await self._read_within(grant, _ANNOUNCED_SECONDS)

    async def _read_guessed(self) -> Any:
        claimed_at, guess = time.monotonic(), self._guesses.pool.claim(self._guess)
        try:
            await guess.wait()
            # Time spent behind idle calls counts, so that any number of them take no longer than one.
            idle_seconds = time.monotonic() - max(claimed_at, self._guesses.came_true_at)
            payload = await self._read_within(guess, _GUESSED_SECONDS - idle_seconds)
            if payload is not grpc.aio.EOF and len(payload) > limits.UNANNOUNCED_BYTES:
                self._grant = self.pool.claim(len(payload))
                await self._grant.wait()
                self._guesses.came_true_at = time.monotonic()
            return payload
        finally:
            guess.release()

    async def _read_within(self, grant: Grant, seconds: float) -> Any:
        lapse = asyncio.get_running_loop().call_later(seconds, grant.release)
        try:
            return await self._context.read()
        finally:
            lapse.cancel()


def _announced(payload: bytes) -> int | None:
    if len(payload) > 16 or not payload.startswith(_ANNOUNCEMENT_START):
        return None
    try:
        request = service_pb2.RecordRequest.FromString(payload)
    except DecodeError:
        return None
    return request.next_bytes if request.HasField("next_bytes") else None

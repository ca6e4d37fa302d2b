"""Passes a `Record` call on to the replica that owns its writer. It keeps nothing, so it can break at any moment."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import replace
from typing import Any

import grpc

from rollbook._transport.channel import ANNOUNCES, RECORD, announcement, failure_of
from rollbook._transport.interface import TurnedAway
from rollbook.v1 import service_pb2
from rollbook.v1.replicas_pb2 import Replica
from rollbook_service.replicas.peers import REFUSALS, Peers, Unreachable

_WELCOME_SECONDS = 10.0


async def forward(
    peers: Peers, owner: Replica, hello: service_pb2.Hello, batches: AsyncIterable[bytes], secret: str
) -> AsyncGenerator[service_pb2.RecordResponse, None]:
    """The owner's responses. It takes nothing from `batches` before the first.

    The call has the writer's own `secret`, so that the owner judges it as if it had come there.

    Raises:
        Unreachable, CallFailed
    """
    # The times have been compared, and the caller passes a TurnedAway on in the form that its client understands.
    addressed = service_pb2.Hello(
        writer=hello.writer,
        acknowledged=hello.acknowledged,
        journal=owner.journal,
        hears_turned_away=True,
        place=hello.place,
    )
    async with peers.open(owner, grpc.aio) as channel:
        try:
            # If a server refuses a call while it is being written to, gRPC loses the reason.
            async for _ in peers.knock(channel, owner):
                pass
        except grpc.RpcError as error:
            raise peers.failure(owner, error) from None
        record = channel.stream_stream(RECORD, None, service_pb2.RecordResponse.FromString)
        call = record(metadata=(*replace(peers, token=secret).metadata(owner), ANNOUNCES))

        async def write(payload: bytes) -> None:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # reading says why the call ended
                await call.write(payload)

        async def greet() -> Any:
            await write(service_pb2.RecordRequest(hello=addressed).SerializeToString())
            return await call.read()

        async def pass_on() -> None:
            async for payload in batches:
                if (first := announcement(payload)) is not None:
                    await write(first)
                await write(payload)
                del payload
            with contextlib.suppress(grpc.RpcError):
                await call.done_writing()

        passing: asyncio.Task[None] | None = None
        try:
            response = await asyncio.wait_for(greet(), _WELCOME_SECONDS)
            passing = asyncio.create_task(pass_on())
            while response is not grpc.aio.EOF:
                if response.HasField("turned_away"):
                    raise TurnedAway(response.turned_away.reason)
                yield response
                response = await call.read()
        except asyncio.TimeoutError:
            raise Unreachable(owner, f"no answer in {_WELCOME_SECONDS:.0f} s") from None
        except grpc.RpcError as error:
            raise failure_of(error) if error.code() in REFUSALS else peers.failure(owner, error) from None
        finally:
            if passing is not None:
                passing.cancel()

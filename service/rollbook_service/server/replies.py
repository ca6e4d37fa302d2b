"""Sends a streamed answer within the memory for reads. A reader that stalls gives up its turn.

An answer comes in *shares*, such as the rows of one part. A share can be made again from its start, so the server lets
go of one that its reader is slow to take, and later skips what it has sent.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import chain, islice
from typing import Any

import grpc
import pyarrow as pa

from rollbook._base.limits import MIB
from rollbook._reading.folder import ScanShare
from rollbook._reading.remote import WARNING
from rollbook._reading.source import Listing
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.memory import Grant, Pool

Share = Callable[[], Iterator[Any]]  # gives the same responses each time
_SHARE_BYTES = 96 * MIB  # about the most that one takes
_PATIENCE_SECONDS = 0.25  # for which a reader may keep others waiting, in one turn
_MESSAGE_BYTES = MIB // 2  # a stalled reader keeps one, in several copies
_WRITERS_BYTES = 32 * MIB  # in one message
_MOST_WARNINGS = 8  # gRPC allows 8 KiB of metadata
_Context = grpc.aio.ServicerContext[Any, Any]


class _Position:
    """How far an answer has come. For one thread at a time."""

    def __init__(self, shares: Iterator[Share]) -> None:
        self._shares = shares
        self._share: Share | None = None
        self._responses: Iterator[Any] | None = None
        self._sent = 0
        self.is_over = False

    def next(self) -> Any:
        """None at the end of a share."""
        if self._share is None:
            self._share, self._sent = next(self._shares, None), 0
        if self._share is None:
            self.is_over = True
            return None
        self._responses = self._responses or islice(self._share(), self._sent, None)
        if (response := next(self._responses, None)) is None:
            self._share = self._responses = None
        self._sent += 1
        return response

    def let_go(self) -> None:
        self._responses = None


async def send(
    shares: Iterator[Share], context: _Context, threads: Executor, pool: Pool | None, warnings: Sequence[str]
) -> None:
    """`warnings` may grow meanwhile. Those that it has by the first response go before that, and the others last."""
    position, stalled = _Position(shares), 0.0
    told: int | None = None
    grant: Grant | None = None

    def end_turn() -> None:
        nonlocal grant
        if grant is not None:
            position.let_go()
            grant.release()
            grant = None

    try:
        while not position.is_over:
            if pool is not None and grant is None:
                grant, stalled = pool.claim(_SHARE_BYTES), 0.0
                await grant.wait()
            response = await asyncio.wrap_future(threads.submit(position.next))
            if response is None:
                end_turn()
                continue
            if told is None and (told := len(warnings)):
                await context.send_initial_metadata(_metadata(warnings[:told]))
            writing, began = asyncio.ensure_future(context.write(response)), time.monotonic()
            del response
            try:
                while not (await asyncio.wait([writing], timeout=_PATIENCE_SECONDS if grant else None))[0]:
                    if pool is not None and pool.waiting:
                        end_turn()
                await writing
            finally:
                writing.cancel()
            stalled += time.monotonic() - began
            if pool is not None and pool.waiting and stalled > _PATIENCE_SECONDS:
                end_turn()
        context.set_trailing_metadata(_metadata(warnings[told or 0 :]))
    finally:
        if grant is not None:
            grant.release()


def _metadata(warnings: Sequence[str]) -> tuple[tuple[str, bytes], ...]:
    return tuple((WARNING, text.encode()[:600]) for text in list(dict.fromkeys(warnings))[:_MOST_WARNINGS])


def scan_shares(shares: Iterable[ScanShare]) -> Iterator[Share]:
    for share in shares:
        yield partial(_share_responses, share)


def _share_responses(share: ScanShare) -> Iterator[service_pb2.ScanResponse]:
    return chain.from_iterable(map(_piece_responses, share()))


def _piece_responses(piece: pa.Table) -> Iterator[service_pb2.ScanResponse]:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, piece.schema) as writer:
        writer.write_table(piece)
    data = sink.getvalue()
    for start in range(0, len(data), _MESSAGE_BYTES):
        stop = min(start + _MESSAGE_BYTES, len(data))
        yield service_pb2.ScanResponse(arrow=data[start:stop].to_pybytes(), ends_piece=stop == len(data))


def listing_responses(listing: Listing, takes_groups: bool) -> Iterator[service_pb2.ListRunsResponse]:
    counts = listing.run_counts
    for first, *others in _groups(listing.runs, _MESSAGE_BYTES * takes_groups):
        writers, *more_writers = list(_groups(first.writers, _WRITERS_BYTES)) or [[]]
        response = service_pb2.ListRunsResponse(run=first, more_runs=others, run_counts=counts)
        del response.run.writers[len(writers) :]
        yield response
        yield from (service_pb2.ListRunsResponse(more_writers=some) for some in more_writers)
        counts = {}


def _groups(messages: Iterable[runs_pb2.Run | runs_pb2.Writer], most_bytes: int) -> Iterator[list[Any]]:
    group, size = list[Any](), 0
    for message in messages:
        size += (own := message.ByteSize())
        if group and size > most_bytes:
            yield group
            group, size = [], own
        group.append(message)
    if group:
        yield group

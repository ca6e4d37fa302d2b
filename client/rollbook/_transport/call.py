"""The client's side of one `Record` call. Everything that sends batches to a store goes through it."""

import math
import queue
from collections.abc import Callable, Iterator

import grpc

from rollbook._base.times import SKEW_MICROS, now_micros
from rollbook._protocol.fields import STORED_FIELDS
from rollbook._transport.interface import CallFailed, ServerTooOld, Transport, TurnedAway
from rollbook.v1 import service_pb2


class Call:
    """Sends a Hello until the store has compared the time and answered with a Welcome, and then sends batches."""

    def __init__(
        self,
        transport: Transport,
        hello: service_pb2.Hello,
        batches_from: Callable[[int], Iterator[bytes]],
        *,
        on_writers_host: bool,
    ) -> None:
        """Start the call. If it cannot start, `run` says so.

        Args:
            batches_from: Gives the serialised batches, from the number that the store asks for. The transport may
                call it on another thread.
            on_writers_host: Whether this machine's time is the writer's, so that the store may compare it with its own.
        """
        self._request = service_pb2.RecordRequest(hello=hello)
        self._request.hello.hears_turned_away = True
        self._batches_from = batches_from
        self._on_writers_host = on_writers_host
        self._first_wanted: int | None = None  # known once the store has welcomed the call
        self._is_hello_wanted_again: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._quickest_micros = math.inf  # of the exchanges so far
        self._responses: Iterator[service_pb2.RecordResponse] = iter(())
        self._cause = "the server ended the call"
        try:
            self._responses = transport.record(self._requests())
        except (RuntimeError, ValueError, OSError) as error:  # no thread or process can start, or it was closed
            self._cause = str(error)

    def run(self, on_response: Callable[[service_pb2.RecordResponse], None], is_done: Callable[[], bool]) -> None:
        """Pass the store's answers to `on_response` until the call ends. No batch is sent before it has the Welcome.

        Raises:
            CallFailed: The call broke, the store refused the writer, or the call ended while `is_done` was false.
        """
        try:
            for response in self._responses:
                if response.HasField("store_time"):
                    self._compare(response.store_time.time_micros)
                    self._is_hello_wanted_again.put(True)
                    continue
                self._raise_if_refused(response)
                on_response(response)
                if response.HasField("welcome"):
                    self._first_wanted = response.welcome.next
                    self._is_hello_wanted_again.put(False)
                elif response.HasField("flushed"):
                    break
            if not is_done():
                raise CallFailed(grpc.StatusCode.UNAVAILABLE, self._cause)
        finally:
            self._is_hello_wanted_again.put(False)
            self._responses = iter(())  # Dropping the iterator cancels the call.

    def _requests(self) -> Iterator[bytes]:
        while True:
            if self._on_writers_host:
                self._request.hello.time_micros = now_micros()
            yield self._request.SerializeToString()
            if not self._is_hello_wanted_again.get():
                break
        if self._first_wanted is not None:
            yield from self._batches_from(self._first_wanted)

    def _raise_if_refused(self, response: service_pb2.RecordResponse) -> None:
        if response.HasField("turned_away") and response.turned_away.writer == self._request.hello.writer.id:
            raise TurnedAway(response.turned_away.reason)
        if response.HasField("welcome") and not set(response.welcome.fields).issuperset(STORED_FIELDS):
            raise ServerTooOld

    def _compare(self, store_time: int) -> None:
        """The store read its time between the Hello's leaving and now, so the quickest exchange tells the most."""
        sent, received = self._request.hello.time_micros, now_micros()
        if received - sent < self._quickest_micros:
            self._quickest_micros = received - sent
            may_agree = sent - SKEW_MICROS <= store_time <= received + SKEW_MICROS
            self._request.hello.writer.skew_micros = 0 if may_agree else store_time - (sent + received) // 2

"""Sends an outbox over a transport, and calls again after any break."""

import threading
import time
from collections.abc import Callable, Iterator

import grpc

from rollbook._transport.greeting import Greeting
from rollbook._transport.interface import CallFailed, Transport, TurnedAway
from rollbook._transport.outbox import Outbox
from rollbook.v1 import runs_pb2, service_pb2

_FIRST_RETRY_SECONDS = 0.05
_LAST_RETRY_SECONDS = 1.0
_LASTING_RETRY_SECONDS = 5.0


class Call:
    """One attempt to send the rest of an outbox."""

    def __init__(
        self, transport: Transport, writer: runs_pb2.Writer, outbox: Outbox, *, on_writers_host: bool = True
    ) -> None:
        self._outbox = outbox
        self._next = 0  # known once the server has welcomed the call
        self._over = False
        self._responses: Iterator[service_pb2.RecordResponse] | None = None
        self._failure = "the server ended the call"
        self._is_first_contact = outbox.spool.is_unsent
        hello = service_pb2.Hello(
            writer=writer,
            acknowledged=outbox.acknowledged,
            journal=outbox.spool.journal,
            first_contact=self._is_first_contact,
            place=outbox.spool.place,
        )
        self._greeting = Greeting(hello, on_writers_host=on_writers_host)
        try:
            self._responses = transport.record(self._requests())
        except (RuntimeError, ValueError, OSError) as error:  # no thread or process can start, or it was closed
            self._failure = str(error)

    def run(self, on_response: Callable[[service_pb2.RecordResponse], None]) -> None:
        """Return once the writer has ended and all is Parquet. `on_response` sees each response before the outbox.

        Raises:
            CallFailed: The call broke before that.
        """
        try:
            for response in self._greeting.checked(self._responses or iter(())):
                on_response(response)
                if response.HasField("flushed"):
                    self._outbox.note_flushed()
                    return
                if response.HasField("welcome"):
                    if not self._outbox.keep_welcome(response.welcome, first_contact=self._is_first_contact):
                        raise CallFailed(grpc.StatusCode.ABORTED, "the spool could not keep the journal's id")
                    self._next = response.welcome.next
                    self._outbox.acknowledge(self._next - 1)
                    self._greeting.end()
                elif response.HasField("ack"):
                    self._outbox.declarations.ask_for(response.ack.undeclared, response.ack.number)
                    self._outbox.acknowledge(response.ack.number)
            raise CallFailed(grpc.StatusCode.UNAVAILABLE, self._failure)
        finally:
            self._over = True
            self._greeting.end()
            self._outbox.wake()
            self._responses = None  # which ends the call

    def _requests(self) -> Iterator[bytes]:
        yield from self._greeting.requests()
        while (payload := self._outbox.get(self._next, lambda: self._over)) is not None:
            yield payload
            self._next += 1


class Sender:
    """The thread that does so for a live writer."""

    def __init__(
        self,
        transport: Transport,
        writer: runs_pb2.Writer,
        outbox: Outbox,
        on_failure: Callable[[CallFailed, float], None],
        on_refusal: Callable[[str], None],
    ) -> None:
        """`on_failure` is also told for how many seconds calls have failed with no batch acknowledged."""
        self.failure: CallFailed | None = None  # why there is no call at the moment
        self._transport = transport
        self._writer = writer
        self._outbox = outbox
        self._on_failure = on_failure
        self._on_refusal = on_refusal
        self._stopped = threading.Event()
        first_call = Call(transport, writer, outbox)
        threading.Thread(target=self._run, args=(first_call,), name="rollbook-send", daemon=True).start()

    @property
    def is_stuck(self) -> bool:
        """Whether waiting for it is pointless."""
        failure = self.failure
        return failure is not None and failure.lasts

    def stop(self) -> None:
        self._stopped.set()
        self._transport.close()

    def _run(self, call: Call) -> None:
        delay, failing_since, acknowledged = _FIRST_RETRY_SECONDS, None, 0
        while True:
            try:
                call.run(self._heard)
                return
            except CallFailed as error:
                failure = error
            except Exception as error:  # a bug must not end the thread: the batches would wait for ever
                failure = CallFailed(grpc.StatusCode.INTERNAL, repr(error))
            if self._stopped.is_set():
                return
            if failing_since is None or self._outbox.acknowledged > acknowledged:
                delay, failing_since, acknowledged = _FIRST_RETRY_SECONDS, time.monotonic(), self._outbox.acknowledged
            self._on_failure(failure, time.monotonic() - failing_since)
            self.failure = failure
            self._outbox.wake()
            if isinstance(failure, TurnedAway) or self._stopped.wait(
                _LASTING_RETRY_SECONDS if failure.lasts else delay
            ):
                return
            delay = min(2 * delay, _LAST_RETRY_SECONDS)
            call = Call(self._transport, self._writer, self._outbox)

    def _heard(self, response: service_pb2.RecordResponse) -> None:
        self.failure = None
        if response.ack.refusal:
            self._on_refusal(response.ack.refusal)

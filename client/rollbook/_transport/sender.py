"""Sends an outbox over a transport, and calls again after any break."""

import threading
import time
from collections.abc import Callable, Iterator

import grpc

from rollbook._transport.call import Call
from rollbook._transport.interface import CallFailed, Transport, TurnedAway
from rollbook._transport.outbox import Outbox
from rollbook.v1 import runs_pb2, service_pb2

_FIRST_RETRY_SECONDS = 0.05
_LAST_RETRY_SECONDS = 1.0
_LASTING_RETRY_SECONDS = 5.0


class Attempt:
    """One attempt to send the rest of an outbox. Making it starts the call."""

    def __init__(
        self, transport: Transport, writer: runs_pb2.Writer, outbox: Outbox, *, on_writers_host: bool = True
    ) -> None:
        self._outbox = outbox
        self._is_flushed = self._is_over = False
        self._is_first_contact = outbox.spool.is_unsent
        hello = service_pb2.Hello(
            writer=writer,
            acknowledged=outbox.acknowledged,
            journal=outbox.spool.journal,
            first_contact=self._is_first_contact,
            place=outbox.spool.place,
        )
        self._call = Call(transport, hello, self._batches_from, on_writers_host=on_writers_host)

    def run(self, on_response: Callable[[service_pb2.RecordResponse], None]) -> None:
        """Return once the writer has ended and all is Parquet. `on_response` sees each response before the outbox.

        Raises:
            CallFailed: The call broke before that.
        """

        def heard(response: service_pb2.RecordResponse) -> None:
            on_response(response)
            self._tell_outbox(response)

        try:
            self._call.run(heard, lambda: self._is_flushed)
        finally:
            self._is_over = True
            self._outbox.wake()

    def _tell_outbox(self, response: service_pb2.RecordResponse) -> None:
        if response.HasField("flushed"):
            self._is_flushed = True
            self._outbox.note_flushed()
        elif response.HasField("welcome"):
            if not self._outbox.keep_welcome(response.welcome, first_contact=self._is_first_contact):
                raise CallFailed(grpc.StatusCode.ABORTED, "the spool could not keep the journal's id")
            self._outbox.acknowledge(response.welcome.next - 1)
        elif response.HasField("ack"):
            self._outbox.declarations.ask_for(response.ack.undeclared, response.ack.number)
            self._outbox.acknowledge(response.ack.number)

    def _batches_from(self, number: int) -> Iterator[bytes]:
        while (payload := self._outbox.get(number, lambda: self._is_over)) is not None:
            yield payload
            number += 1


class Sender:
    """The thread that sends a live writer's outbox, with one attempt after another."""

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
        first = Attempt(transport, writer, outbox)
        threading.Thread(target=self._run, args=(first,), name="rollbook-send", daemon=True).start()

    @property
    def is_stuck(self) -> bool:
        """Whether waiting for it is pointless."""
        failure = self.failure
        return failure is not None and failure.lasts

    def stop(self) -> None:
        self._stopped.set()
        self._transport.close()

    def _run(self, attempt: Attempt) -> None:
        delay, failing_since, acknowledged = _FIRST_RETRY_SECONDS, None, 0
        while True:
            try:
                attempt.run(self._heard)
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
            attempt = Attempt(self._transport, self._writer, self._outbox)

    def _heard(self, response: service_pb2.RecordResponse) -> None:
        self.failure = None
        if response.ack.refusal:
            self._on_refusal(response.ack.refusal)

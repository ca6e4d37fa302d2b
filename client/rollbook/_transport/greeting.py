"""The client's side of a call until it is welcomed, and the store's answers that end a call."""

import math
import queue
from collections.abc import Iterator

from rollbook._base.times import SKEW_MICROS, now_micros
from rollbook._protocol.fields import STORED_FIELDS
from rollbook._transport.interface import ServerTooOld, TurnedAway
from rollbook.v1 import service_pb2


class Greeting:
    """Sends a Hello, and sends it again for as long as the store wants to compare the time."""

    def __init__(self, hello: service_pb2.Hello, *, on_writers_host: bool) -> None:
        self._request = service_pb2.RecordRequest(hello=hello)
        self._request.hello.hears_turned_away = True
        self._on_writers_host = on_writers_host
        self._is_wanted_again: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._quickest_micros = math.inf  # of the exchanges so far

    def requests(self) -> Iterator[bytes]:
        """It ends with `end`."""
        while True:
            if self._on_writers_host:
                self._request.hello.time_micros = now_micros()
            yield self._request.SerializeToString()
            if not self._is_wanted_again.get():
                return

    def end(self) -> None:
        """The caller has taken in the Welcome, or the call is over."""
        self._is_wanted_again.put(False)

    def checked(self, responses: Iterator[service_pb2.RecordResponse]) -> Iterator[service_pb2.RecordResponse]:
        """All responses of the call but those that are dealt with here.

        Raises:
            TurnedAway, ServerTooOld
        """
        try:
            for response in responses:
                if response.HasField("store_time"):
                    self._compare(response.store_time.time_micros)
                    self._is_wanted_again.put(True)
                elif response.HasField("turned_away") and response.turned_away.writer == self._request.hello.writer.id:
                    raise TurnedAway(response.turned_away.reason)
                elif response.HasField("welcome") and not set(response.welcome.fields).issuperset(STORED_FIELDS):
                    raise ServerTooOld
                else:
                    yield response
        finally:
            del responses  # or a traceback would keep the call open

    def _compare(self, store_time: int) -> None:
        """The store read its time between the Hello's leaving and now, so the quickest exchange tells the most."""
        sent, received = self._request.hello.time_micros, now_micros()
        if received - sent < self._quickest_micros:
            self._quickest_micros = received - sent
            may_agree = sent - SKEW_MICROS <= store_time <= received + SKEW_MICROS
            self._request.hello.writer.skew_micros = 0 if may_agree else store_time - (sent + received) // 2

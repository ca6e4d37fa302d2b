"""Keeps what a live writer has said of its streams, to say it again if the store loses it."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

_MOST_STREAMS = 4096
_MOST_BYTES = 256 * 1024  # added to one batch, which leaves the largest within the limit of a message


class Declarations:
    """A declaration is a serialised request with a `Stream` and its amendments, which merges into any batch."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_stream: OrderedDict[str, bytes] = OrderedDict()  # the one that has been idle for longest is first
        self._repeated_in: dict[str, int | None] = {}  # a batch's number, or None for the next that is sent

    def note(self, stream: str, declaration: bytes = b"") -> None:
        """The stream is in use, and this is to be added to its declaration."""
        with self._lock:
            self._by_stream[stream] = self._by_stream.pop(stream, b"") + declaration
            if len(self._by_stream) > _MOST_STREAMS:
                self._repeated_in.pop(self._by_stream.popitem(last=False)[0], None)

    def ask_for(self, streams: Iterable[str], number: int) -> None:
        """The store lacked these at that batch. A later one that is already on its way may bring them."""
        with self._lock:
            for stream in streams:
                if stream in self._by_stream and (self._repeated_in.get(stream) or 0) <= number:
                    self._repeated_in[stream] = None

    def for_batch(self, number: int) -> bytes:
        """What to add to that batch, each time that it is sent."""
        added = b""
        with self._lock:
            for stream, chosen in self._repeated_in.items():
                if chosen == number or (chosen is None and len(added) < _MOST_BYTES):
                    self._repeated_in[stream] = number
                    added += self._by_stream[stream]
        return added

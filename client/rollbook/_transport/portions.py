"""Sends a call's requests several at a time if its server is far away. portions.proto has the protocol."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc

from rollbook._base.limits import MIB
from rollbook.v1 import portions_pb2

STAGE = "/rollbook.v1.PortionService/Stage"
CALL_ID, NUMBER = "rollbook-call", "rollbook-portion"  # metadata
PORTION_BYTES = MIB
PORTION_PARTS = 1024
AHEAD = 32  # portions
_FAR_SECONDS = 0.015  # with a shorter round trip, one stream carries about what a server can store
_REFUSED_SECONDS = 2.0  # for which nothing is staged after a refusal
_STAGE_SECONDS = 120.0


@dataclass
class _UnsentPortion:
    number: int
    parts: list[bytes] = field(default_factory=list)
    size: int = 0
    unfinished: bool = False
    staging: Any = None  # the future of its Stage call, if it has one

    @property
    def is_full(self) -> bool:
        return self.size == PORTION_BYTES or len(self.parts) == PORTION_PARTS

    def message(self) -> portions_pb2.Portion:
        return portions_pb2.Portion(number=self.number, parts=self.parts, unfinished=self.unfinished)


class PortionSender:
    """For one `Record` call. It passes requests on as they are, until one has had to wait for a distant server."""

    def __init__(self, channel: grpc.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
        self.metadata = (*metadata, (CALL_ID, secrets.token_hex(16)))  # for the `Record` call
        self._stage: Any = channel.unary_unary(STAGE, portions_pb2.StageRequest.SerializeToString)
        self._began = time.monotonic()
        self._probe: Any = None
        self._is_far = False
        self._changed = threading.Condition()
        self._waiting: deque[_UnsentPortion] = deque()
        self._last_number = 0
        self._room = AHEAD  # for portions that wait
        self._stage_from = 0.0
        self._has_all = False
        self._error: Exception | None = None  # that the requests raised
        self._is_over = False

    def measure_distance(self) -> None:
        """Call it at the first response, whose own delay includes connecting and the server's disk."""
        began = time.monotonic()

        def note(probe: Any) -> None:
            self._is_far = probe.code() == grpc.StatusCode.OK and time.monotonic() - began >= _FAR_SECONDS

        if began - self._began >= _FAR_SECONDS and (probe := self._start(portions_pb2.Portion())) is not None:
            self._probe = probe  # gRPC cancels a call that nothing refers to
            probe.add_done_callback(note)

    def end(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def messages(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        """What the `Record` call sends."""
        for request in requests:
            began = time.monotonic()
            yield request
            if self._is_far and time.monotonic() - began >= _FAR_SECONDS:
                try:
                    threading.Thread(target=self._pack, args=(requests,), name="rollbook-pack", daemon=True).start()
                except RuntimeError:  # Python 3.12 starts no thread during exit
                    self._is_far = False
                else:
                    del request
                    yield from iter(self._next_message, None)
                    return

    def _next_message(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._has_all or self._is_over)
            if self._is_over or not self._waiting:
                if self._error is not None:
                    raise self._error
                return None
            portion = self._waiting.popleft()
            self._changed.notify_all()
        if portion.staging is not None:
            if portion.staging.code() == grpc.StatusCode.OK:  # which waits for it
                self._room = min(self._room + 1, AHEAD)
                return portions_pb2.Portion(number=portion.number).SerializeToString()
            self._room, self._stage_from = 2, time.monotonic() + _REFUSED_SECONDS
        return portion.message().SerializeToString()

    def _pack(self, requests: Iterator[bytes]) -> None:
        try:
            for request in requests:
                if not self._add(request):
                    return
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._has_all = True
                self._changed.notify_all()

    def _add(self, request: bytes) -> bool:
        """False if the call is over. The newest portion grows until it is full or is sent, and is staged when full."""
        start = 0
        with self._changed:
            while True:
                self._changed.wait_for(lambda: len(self._waiting) < self._room or self._is_over)
                if self._is_over:
                    return False
                if not self._waiting or self._waiting[-1].is_full:
                    self._last_number += 1
                    self._waiting.append(_UnsentPortion(self._last_number))
                portion = self._waiting[-1]
                part = request[start : start + PORTION_BYTES - portion.size]
                start += len(part)
                portion.parts.append(part)
                portion.size += len(part)
                portion.unfinished = start < len(request)
                if portion.is_full and time.monotonic() >= self._stage_from:
                    portion.staging = self._start(portion.message())
                self._changed.notify_all()
                if not portion.unfinished:
                    return True

    def _start(self, portion: portions_pb2.Portion) -> Any:
        """The future of a Stage call. None if the channel has been closed, or gRPC can start no thread."""
        metadata = (*self.metadata, (NUMBER, str(portion.number)))
        try:
            return self._stage.future(portions_pb2.StageRequest(portion=portion), _STAGE_SECONDS, metadata)
        except (ValueError, RuntimeError):
            return None

"""Copies to a store what a spool holds while its writer may still be adding to it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import grpc

from rollbook._log.frames import Frame, FrameKind, SegmentReader
from rollbook._log.segments import read_writer, segments
from rollbook._transport.greeting import Greeting
from rollbook._transport.interface import CallFailed, Transport, TurnedAway
from rollbook._transport.spool import leave_to_store, read_journal, read_place, read_target
from rollbook._transport.sync import Sent, ran_here
from rollbook.v1 import runs_pb2, service_pb2


class _Place(NamedTuple):
    """Just after a batch's frame."""

    number: int = 0
    segment: str = ""
    offset: int = 0


class Forwarder:
    """It takes no lock and changes no batch in the spool, and it never ends the writer or writes a batch off.

    So it stops before a batch that it cannot read: on a shared file system, the bytes may only be late.
    """

    def __init__(self, folder: Path) -> None:
        self.is_blocked = False  # the last attempt stopped before such a batch
        self._folder = folder
        self._writer: runs_pb2.Writer | None = None
        self._trimmed = 0  # batches that were acknowledged and removed before we first looked
        self._place = _Place()  # the store has all before it
        self._journal = ""  # that last welcomed it
        self._turned_away: TurnedAway | None = None

    def forward(self, transport: Transport) -> Sent:
        """Send the batches that are new since the last time. If there are none, it makes no call.

        Raises:
            CallFailed: The next attempt sends what this one did not.
        """
        self._writer = self._writer or read_writer(self._folder)
        sent = Sent(self._writer)
        if self._writer is not None and not self._turned_away and self._has_news():
            if read_target(self._folder)[0] != "offline":
                leave_to_store(self._folder)
            hello = service_pb2.Hello(
                writer=self._writer,
                acknowledged=self._trimmed,
                journal=self._journal or read_journal(self._folder),
                place=read_place(self._folder),
            )
            try:
                self._call(transport, Greeting(hello, on_writers_host=ran_here(self._writer)), sent)
            except TurnedAway as word:
                self._turned_away = word
        sent.turned_away = self._turned_away
        return sent

    def _has_news(self) -> bool:
        for segment, frame in self._batches(self._place):
            if not self._place.number and not segment.damage:
                self._trimmed = frame.number - 1
            return True
        return False

    def _call(self, transport: Transport, greeting: Greeting, sent: Sent) -> None:
        due, acknowledged, reached = 0, 0, self._place

        def requests() -> Iterator[bytes]:
            nonlocal due, reached
            yield from greeting.requests()
            if not due:
                return
            if due <= reached.number:  # the store has lost some, and the spool may still have them
                reached = _Place()
            self.is_blocked = False
            for segment, frame in self._batches(reached):
                if frame.number >= due:
                    if frame.number > due or (payload := segment.payload(frame)) is None:
                        self.is_blocked = True
                        return
                    yield payload
                    due += 1
                reached = _Place(frame.number, segment.path.name, frame.end)

        try:
            for response in greeting.checked(transport.record(requests())):
                if response.HasField("welcome"):
                    due, acknowledged = response.welcome.next, response.welcome.next - 1
                    self._journal = response.welcome.journal
                    greeting.end()
                elif response.HasField("ack"):
                    acknowledged = response.ack.number
                    sent.batches += 1
                    sent.note_refusal(response.ack)
        finally:
            greeting.end()
        if not due or acknowledged < reached.number:
            raise CallFailed(grpc.StatusCode.UNAVAILABLE, "the server ended the call")
        self._place = reached

    def _batches(self, after: _Place) -> Iterator[tuple[SegmentReader, Frame]]:
        for path in segments(self._folder):
            if path.name >= after.segment:
                # A segment is removed only once all of it is acknowledged.
                with contextlib.suppress(FileNotFoundError), SegmentReader(path) as segment:
                    frames = segment.frames(after.offset if path.name == after.segment else 0)
                    yield from ((segment, frame) for frame in frames if frame.kind == FrameKind.BATCH)

"""Copies to a store what a spool holds while its writer may still be adding to it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rollbook._log.frames import Frame, FrameKind, SegmentReader
from rollbook._log.segments import read_writer, segments
from rollbook._transport.call import Call
from rollbook._transport.interface import Transport, TurnedAway
from rollbook._transport.spool import leave_to_store, read_journal, read_place, read_target
from rollbook._transport.sync import Sent, ran_here
from rollbook.v1 import runs_pb2, service_pb2


class _Position(NamedTuple):
    """The position in a spool just after a batch's frame."""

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
        self._position = _Position()  # the store has all before it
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
                self._send(transport, hello, sent)
            except TurnedAway as word:
                self._turned_away = word
        sent.turned_away = self._turned_away
        return sent

    def _has_news(self) -> bool:
        for segment, frame in self._batches(self._position):
            if not self._position.number and not segment.damage:
                self._trimmed = frame.number - 1
            return True
        return False

    def _send(self, transport: Transport, hello: service_pb2.Hello, sent: Sent) -> None:
        acknowledged: int | None = None
        reached = self._position

        def batches_from(due: int) -> Iterator[bytes]:
            nonlocal reached
            if due <= reached.number:  # the store has lost some, and the spool may still have them
                reached = _Position()
            self.is_blocked = False
            for segment, frame in self._batches(reached):
                if frame.number >= due:
                    if frame.number > due or (payload := segment.payload(frame)) is None:
                        self.is_blocked = True
                        return
                    yield payload
                    due += 1
                reached = _Position(frame.number, segment.path.name, frame.end)

        def heard(response: service_pb2.RecordResponse) -> None:
            nonlocal acknowledged
            if response.HasField("welcome"):
                acknowledged, self._journal = response.welcome.next - 1, response.welcome.journal
            elif response.HasField("ack"):
                acknowledged = response.ack.number
                sent.batches += 1
                sent.note_refusal(response.ack)

        call = Call(transport, hello, batches_from, on_writers_host=ran_here(hello.writer))
        call.run(heard, lambda: acknowledged is not None and acknowledged >= reached.number)
        self._position = reached

    def _batches(self, after: _Position) -> Iterator[tuple[SegmentReader, Frame]]:
        for path in segments(self._folder):
            if path.name >= after.segment:
                # A segment is removed only once all of it is acknowledged.
                with contextlib.suppress(FileNotFoundError), SegmentReader(path) as segment:
                    frames = segment.frames(after.offset if path.name == after.segment else 0)
                    yield from ((segment, frame) for frame in frames if frame.kind == FrameKind.BATCH)

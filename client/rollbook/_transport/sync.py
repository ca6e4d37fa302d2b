"""Sends the spools that writers have left behind."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollbook._base.errors import RollbookError, warn
from rollbook._log.disk import Disk
from rollbook._log.locks import Locked, last_holder
from rollbook._log.segments import LOCK_NAME, read_writer, segments
from rollbook._transport.address import Address
from rollbook._transport.interface import Transport, TurnedAway
from rollbook._transport.outbox import Outbox
from rollbook._transport.sender import Attempt
from rollbook._transport.spool import Spool, read_target
from rollbook.v1 import runs_pb2, service_pb2


@dataclass
class Sent:
    """What became of one spool."""

    writer: runs_pb2.Writer | None  # None if no segment says whose it is
    batches: int = 0
    turned_away: TurnedAway | None = None  # why the store takes none of it
    problems: list[str] = field(default_factory=list)  # refusals, and damage with its file and offset

    def note_refusal(self, ack: service_pb2.Ack) -> None:
        if ack.refusal:
            self.problems.append(f"batch {ack.number} was refused: {ack.refusal}")


def spools(root: Path) -> Iterator[Path]:
    """The spools in `root`, or `root` itself if it is one."""
    if segments(root):
        yield root
    elif root.is_dir():
        yield from (
            root / name for name in sorted(os.listdir(root)) if (root / name).is_dir() and segments(root / name)
        )


def originals_first(folders: Iterable[Path]) -> list[Path]:
    """The order in which to send spools, since the store judges a copy by what it has of the original."""

    def is_copy(folder: Path) -> bool:
        with contextlib.suppress(RollbookError, OSError):  # sending it reports that
            return (writer := read_writer(folder)) is not None and bool(writer.parent)
        return False

    return sorted(folders, key=is_copy)


def ran_here(writer: runs_pb2.Writer) -> bool:
    return writer.host == socket.gethostname()


def send_spool(folder: Path, transport: Transport, progress: Callable[[int, int], None] | None = None) -> Sent:
    """Send a spool, wait until it is Parquet, and remove it. A writer that never ended is ended as lost.

    If the store turns the writer away, its spool is removed unsent. `progress` is told the batches acknowledged so
    far, and their total.

    Raises:
        Locked: Its writer lives, or another process is sending it.
        CallFailed: What was not acknowledged is still in the spool.
    """
    writer = read_writer(folder)
    spool = Spool(folder, writer or runs_pb2.Writer(), " ".join(read_target(folder)), Disk())
    try:
        spool.adopt()  # which clears away a spool whose first write was torn
        if writer is None and spool.last:
            return Sent(None, problems=[f"{folder} does not say whose spool it is, and stays as it is"])
        sent = Sent(writer, spool.last - spool.first + 1 if spool.last else 0)
        if spool.last:
            _send(spool, transport, sent, progress or (lambda done, total: None))
    finally:
        spool.close()
    sent.problems += map(str, spool.damage)
    return sent


def _send(spool: Spool, transport: Transport, sent: Sent, progress: Callable[[int, int], None]) -> None:
    assert sent.writer is not None
    outbox, first = Outbox(spool), spool.first
    status = service_pb2.RecordRequest.FromString(spool.read(spool.last) or b"").batch.status

    def heard(response: service_pb2.RecordResponse) -> None:
        if response.HasField("welcome"):
            # The store may have batches that the writer sent and never spooled, so the end is numbered only now.
            outbox.last = max(outbox.last, response.welcome.next - 1)
            if status.end or response.welcome.ended:
                outbox.ended = True
            else:
                status.end = runs_pb2.END_LOST
                outbox.put([], status)
        elif response.HasField("ack"):
            sent.note_refusal(response.ack)
            progress(min(max(response.ack.number - first + 1, 0), sent.batches), sent.batches)

    try:
        Attempt(transport, sent.writer, outbox, on_writers_host=ran_here(sent.writer)).run(heard)
    except TurnedAway as word:
        sent.turned_away = word
    spool.trim(spool.last if sent.turned_away else outbox.acknowledged)
    if outbox.unreadable and not spool.damage:
        sent.problems.append(f"{len(outbox.unreadable):,} batches are missing from {spool.folder}")


def send_orphans(root: Path, address: Address, transport: Transport, stopped: Callable[[], bool]) -> None:
    """Send what online writers that are known to be gone meant for `address`. What cannot be sent now stays for later.

    `transport` is the caller's own: for a folder, it is the one that holds the dead writers' journals.
    """
    meant = (folder for folder in spools(root) if read_target(folder) == ("online", str(address)))
    for folder in originals_first(meant):
        if stopped():
            return
        if not last_holder(folder / LOCK_NAME)[1]:
            continue
        with contextlib.suppress(Locked):
            sent = send_spool(folder, transport)
            if sent.turned_away:
                warn(f"the spool {folder.name} was discarded, because {sent.turned_away.cause(address)}")
            for problem in sent.problems:
                warn(f"while sending an earlier run's spool: {problem}")

"""A writer's unacknowledged batches on its own disk."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from rollbook._base.times import now_micros
from rollbook._log.disk import Disk
from rollbook._log.frames import Damage, FrameKind, SegmentReader, framed
from rollbook._log.segments import SEGMENT_BYTES, Log, segments
from rollbook.v1 import runs_pb2

TARGET_NAME = "target"  # a file beside the segments: "<mode> <url>", which says where the batches belong
# Another: the id of the replica's journal that takes them. It is empty if the store has to say which that is.
JOURNAL_NAME = "journal"
_PLACE_NAME = "place"  # another: the `Welcome.place` of the store that has its earlier batches
SENDER = "sync"  # the role in which another process than its writer holds a spool
_ROLE = "spool"


def spool_root() -> Path:
    chosen = os.environ.get("ROLLBOOK_SPOOL")
    return (Path(chosen).expanduser() if chosen else platformdirs.user_state_path("rollbook") / "spool").resolve()


def read_target(folder: Path) -> tuple[str, str]:
    """The mode and the url of the writer whose spool this is, or empty texts."""
    try:
        mode, _, url = os.fsdecode((folder / TARGET_NAME).read_bytes()).partition(" ")
    except OSError:
        return "", ""
    return mode, url


def read_journal(folder: Path) -> str:
    """The id to present for this spool's writer, or an empty text."""
    return _read_id(folder / JOURNAL_NAME)


def read_place(folder: Path) -> str:
    """The place to present, likewise."""
    return _read_id(folder / _PLACE_NAME)


def _read_id(path: Path) -> str:
    try:
        text = path.read_text(errors="replace")
    except FileNotFoundError:
        return ""
    return text if re.fullmatch(r"[0-9a-f]{16}", text) else ""


def leave_to_store(folder: Path) -> None:
    """Before sending for a live writer: keep it from choosing a journal at first contact, unless it already has."""
    with contextlib.suppress(FileExistsError):
        os.close(Disk().create(folder / JOURNAL_NAME))


@dataclass
class _SpoolSegment:
    path: Path
    first: int
    last: int
    size_bytes: int


class Spool:
    """Not thread-safe. It touches the disk only once it has a batch to keep."""

    def __init__(self, folder: Path, writer: runs_pb2.Writer, target: str, disk: Disk) -> None:
        self.folder = folder
        self.damage: list[Damage] = []
        self.journal = self.place = ""  # to present
        self.is_unsent = True  # by this process, and as far as it knows by any other
        self._writer = writer
        self._target = target
        self._disk = disk
        self._log: Log | None = None
        self._segments: list[_SpoolSegment] = []
        self._cursor: tuple[Path, int, int] | None = None  # a segment, the number last read there, and its end

    @property
    def size_bytes(self) -> int:
        return sum(segment.size_bytes for segment in self._segments)

    @property
    def first(self) -> int:
        """The lowest number that it holds, or 0. `last` is the highest."""
        return self._segments[0].first if self._segments else 0

    @property
    def last(self) -> int:
        return self._segments[-1].last if self._segments else 0

    def holds(self, number: int) -> bool:
        """Whether the file to which that batch was written is still there."""
        return any(held.first <= number <= held.last and held.path.exists() for held in self._segments)

    def adopt(self) -> None:
        """Take over what a process that is gone has left in the folder.

        Raises:
            Locked: It is not gone.
        """
        # Sending is what empties a full disk, and a second sender on another host would store nothing twice.
        self._log = Log(self.folder, SENDER, self._disk, needs_note=False)
        self.journal, self.place, self.is_unsent = read_journal(self.folder), read_place(self.folder), False
        for path in segments(self.folder):
            with SegmentReader(path) as segment:
                numbers = [frame.number for frame in segment.frames() if frame.kind == FrameKind.BATCH]
            self.damage += segment.damage
            if numbers:
                self._segments.append(_SpoolSegment(path, numbers[0], numbers[-1], segment.size))
            else:
                self._discard(path)

    def keep_place(self, place: str) -> None:
        """Note which store has welcomed the writer."""
        self.place = place
        if self._segments:
            with contextlib.suppress(OSError):  # it matters only if that store is removed
                self._disk.put(self.folder / _PLACE_NAME, place.encode())

    def keep_journal(self, journal: str, *, first_contact: bool) -> bool:
        """Note which journal has welcomed the writer. False if no batch may follow, and the store must be asked."""
        if self._log is not None:
            path = self.folder / JOURNAL_NAME
            try:
                if first_contact:
                    self._put_once(path, journal.encode())
                else:
                    self._disk.put(path, journal.encode())
            except OSError:
                if first_contact:  # any other welcome follows from what the store knows, and can be had again
                    self.journal = read_journal(self.folder)  # what others will present
                    return False
        self.journal = journal
        return True

    def append(self, batches: Sequence[tuple[int, bytes]]) -> None:
        """Make numbered batches durable.

        Raises:
            OSError: None of them was written.
        """
        if self._log is not None and not self.folder.is_dir():  # a cleaner of temporary files, say, has removed it
            self._log.close()
            self._log = None
            self._segments.clear()
        if self._log is None:
            self._log = Log(self.folder, _ROLE, self._disk)
        if not self._segments:
            self._disk.put(self.folder / TARGET_NAME, os.fsencode(self._target))
            for name, text in ((JOURNAL_NAME, self.journal), (_PLACE_NAME, self.place)):
                if text:
                    self._disk.put(self.folder / name, text.encode())
        frames = [framed(FrameKind.BATCH, number, now_micros(), payload) for number, payload in batches]
        self._log.append(self._writer, frames)
        assert self._log.segment is not None
        if not self._segments or self._segments[-1].path != self._log.segment:
            self._segments.append(_SpoolSegment(self._log.segment, batches[0][0], 0, 0))
        self._segments[-1].last, self._segments[-1].size_bytes = batches[-1][0], self._log.segment_bytes
        if self._log.segment_bytes >= SEGMENT_BYTES:
            self._log.close_segment()

    def read(self, number: int) -> bytes | None:
        """A batch, or None if it is damaged or gone. Reading in order is fast."""
        for held in self._segments:
            if held.first <= number <= held.last:
                path, before, offset = self._cursor or (None, 0, 0)
                with contextlib.suppress(FileNotFoundError), SegmentReader(held.path) as segment:
                    frames = segment.frames(offset if path == held.path and before < number else 0)
                    frame = next((frame for frame in frames if frame.number == number), None)
                    payload = None if frame is None else segment.payload(frame)
                    self.damage += [damage for damage in segment.damage if damage not in self.damage]
                    if frame is not None and payload is not None:
                        self._cursor = (held.path, number, frame.end)
                        return payload
        return None

    def trim(self, acknowledged: int) -> None:
        """Remove the segments that hold only acknowledged batches."""
        while self._log is not None and self._segments and self._segments[0].last <= acknowledged:
            path = self._segments.pop(0).path
            if path == self._log.segment:
                self._log.close_segment()
            self._discard(path)

    def close(self) -> None:
        """Unlock it. An empty spool leaves nothing behind."""
        if self._log is not None:
            if not self._segments:
                with contextlib.suppress(OSError):
                    for name in (TARGET_NAME, JOURNAL_NAME, _PLACE_NAME):
                        self._disk.remove(self.folder / name)
            self._log.close()
            self._log = None

    def _put_once(self, path: Path, data: bytes) -> None:
        """Raises `FileExistsError` if another was first. Nobody sees the file without its data.

        Where there are no links it raises another `OSError`, and so leaves the choice to the store as well.
        """
        draft = path.with_name(f".{path.name}.new")
        self._disk.put(draft, data)
        try:
            os.link(draft, path)
        finally:
            self._disk.remove(draft)
        self._disk.sync_path(self.folder)

    def _discard(self, path: Path) -> None:
        with contextlib.suppress(OSError):  # if it stays, its batches are sent again and recognised
            if any(damage.path == path for damage in self.damage):
                self._disk.rename(path, path.with_name(path.name + ".damaged"))
            else:
                self._disk.remove(path)

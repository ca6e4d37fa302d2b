"""One writer's batches on disk, as a locked folder of segments: the server's journal and the client's spool."""

import contextlib
import errno
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from rollbook._base.limits import MIB
from rollbook._log.disk import Disk
from rollbook._log.frames import FrameKind, SegmentReader, framed
from rollbook._log.locks import FileLock, is_removed
from rollbook.v1 import runs_pb2, service_pb2

SEGMENT_BYTES = 16 * MIB
LOCK_NAME = "lock"


def segments(folder: Path) -> list[Path]:
    """A log's segments, oldest first."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return [folder / name for name in sorted(names) if name.endswith(".seg") and name[:-4].isdigit()]


def _hello_frame(writer: runs_pb2.Writer) -> bytes:
    request = service_pb2.RecordRequest(hello=service_pb2.Hello(writer=writer))
    return framed(FrameKind.HELLO, 0, 0, request.SerializeToString())


def read_writer(folder: Path) -> runs_pb2.Writer | None:
    """Whose log this is, from the first segment that still says so."""
    for path in segments(folder):
        with contextlib.suppress(FileNotFoundError), SegmentReader(path) as segment:
            frame = next(segment.frames(), None)
            if frame is not None and frame.kind == FrameKind.HELLO and (payload := segment.payload(frame)):
                return service_pb2.RecordRequest.FromString(payload).hello.writer
    return None


def first_number(folder: Path) -> int | None:
    """That of the oldest batch in a log."""
    for path in segments(folder):
        with contextlib.suppress(FileNotFoundError), SegmentReader(path) as segment:
            for frame in segment.frames():
                if frame.kind != FrameKind.HELLO:
                    return frame.number
    return None


class Log:
    """Appends to a log, under its lock. It never writes to a segment that it did not start."""

    def __init__(self, folder: Path, role: str, disk: Disk, *, needs_note: bool = True) -> None:
        """Raises `Locked` if another has the log. `needs_note` is that of `FileLock`."""
        self.folder = folder
        self._disk = disk
        self._role, self._needs_note = role, needs_note
        self._lock = self._locked()
        self._serial = max((int(name[:8]) for name in os.listdir(folder) if name[:8].isdigit()), default=0)
        self._fd = -1
        self._identity: os.stat_result  # of the segment
        self.segment: Path | None = None  # the one being written
        self.segment_bytes = 0

    @property
    def was_removed(self) -> bool:
        return self._lock.was_removed

    def restore(self) -> None:
        """Make the folder again after it `was_removed`, and lock it. No segment's name is used a second time.

        Raises:
            Locked, OSError: It may be tried again.
        """
        self.close_segment()
        self._lock.release(remove=False)
        self._lock = self._locked()

    def append(self, writer: runs_pb2.Writer, frames: Iterable[bytes]) -> None:
        """Make `frames` durable. Once this returns, they survive a crash or a power cut.

        Raises:
            OSError: They are not in the log; the same frames may be tried again.
        """
        deque(self.append_in_steps(writer, frames), maxlen=0)

    def append_in_steps(self, writer: runs_pb2.Writer, frames: Iterable[bytes]) -> Iterator[None]:
        """As `append`. It pauses before the sync and after it, so that a thread can wait for several logs in a row."""
        fresh = self.segment is None
        data = b"".join((_hello_frame(writer), *frames) if fresh else frames)
        if fresh:
            self._serial += 1
            path = self.folder / f"{self._serial:08}.seg"
            self._fd = self._disk.create(path)
            self.segment = path
        try:
            self._disk.write(self._fd, data)
            yield
            self._disk.sync(self._fd)
            if fresh:
                self._disk.sync_path(self.folder)
            yield
            assert self.segment is not None
            self._identity = os.fstat(self._fd) if fresh else self._identity
            if is_removed(self._identity, self.segment):
                raise FileNotFoundError(errno.ENOENT, "something has removed it", str(self.segment))
        except OSError:
            self._retire()
            raise
        self.segment_bytes += len(data)

    def close_segment(self) -> None:
        """End the segment that is being written."""
        if self.segment is not None:
            self.segment, self.segment_bytes = None, 0
            os.close(self._fd)

    def close(self) -> None:
        """Release the log, and remove its folder if nothing is left in it."""
        self.close_segment()
        empty = False
        with contextlib.suppress(OSError):  # an empty folder that stays does no harm
            empty = os.listdir(self.folder) == [LOCK_NAME]
        self._lock.release(remove=empty)
        if empty:
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def _locked(self) -> FileLock:
        while True:
            self._disk.make_folders(self.folder)
            with contextlib.suppress(FileNotFoundError):  # its last holder has just removed the folder
                return FileLock(self.folder / LOCK_NAME, self._role, needs_note=self._needs_note)

    def _retire(self) -> None:
        """After a failed sync the kernel may have dropped the pages, so a retry in that file could succeed falsely."""
        path, size = self.segment, self.segment_bytes
        assert path is not None
        self.close_segment()
        # If this fails too, what stays is a torn tail or a whole frame, and readers take each number only once.
        with contextlib.suppress(OSError):
            if size:
                self._disk.truncate(path, size)
            else:
                self._disk.remove(path)

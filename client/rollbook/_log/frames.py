"""The framing of journal and spool segments. docs/storage.md has it byte by byte."""

import enum
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rollbook._base.errors import RollbookError
from rollbook._log.crc import crc32

# Of frames, and of a store. It must rise with each release that adds a field to a batch: an older `sync` would send
# such a spool to an older server, which refuses those batches for good.
FORMAT = 2
_MAGIC = b"RB"
_FIELDS = struct.Struct("<2sBBIQqI")  # magic, version, kind, length, number, time, the payload's CRC
HEADER_BYTES = _FIELDS.size + 4  # and the CRC of those


class FrameKind(enum.IntEnum):
    HELLO = 1  # opens every segment
    BATCH = 2
    REFUSAL = 3  # in format 1, it stands for a batch that was refused; the payload is the cause
    LOSS = 4  # likewise since then; the payload is a `Loss`


@dataclass(frozen=True, slots=True)
class Frame:
    kind: int
    number: int
    time_micros: int
    offset: int
    length: int
    crc: int

    @property
    def end(self) -> int:
        return self.offset + HEADER_BYTES + self.length


@dataclass(frozen=True)
class Damage:
    """Bytes that are no frame, and that no crash during a write explains."""

    path: Path
    offset: int

    def __str__(self) -> str:
        return f"{self.path} is damaged at offset {self.offset}"


def framed(kind: FrameKind, number: int, time_micros: int, payload: bytes) -> bytes:
    fields = _FIELDS.pack(_MAGIC, FORMAT, kind, len(payload), number, time_micros, crc32(payload))
    return b"".join((fields, crc32(fields).to_bytes(4, "little"), payload))


class SegmentReader:
    """Reads one segment, which may be growing or torn. It changes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO = path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size
        self.original_size = self.size  # more, if this is an abridged copy
        self.damage: list[Damage] = []
        self.torn_at: int | None = None  # where a last frame begins that was never written to its end

    def __enter__(self) -> "SegmentReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def frames(self, offset: int = 0) -> Iterator[Frame]:
        """The frames with a sound header. What lies between them is added to `damage`."""
        while offset < self.size:
            header = self.read(offset, HEADER_BYTES)
            frame = self._parse(header, offset)
            if len(header) < HEADER_BYTES or (frame is not None and frame.end > self.size):
                self.torn_at = offset
                return
            if frame is not None:
                yield frame
                offset = frame.end
                continue
            rest = self.read(offset, self.size - offset)
            if not rest.strip(b"\0"):  # after a power cut, a file may have its new size and not its new bytes
                self.torn_at = offset
                return
            self.damage.append(Damage(self.path, offset))
            offset += self._next_header(rest)

    def payload(self, frame: Frame) -> bytes | None:
        """The frame's payload, or None if it is damaged, which is added to `damage`."""
        payload = self.read(frame.offset + HEADER_BYTES, frame.length)
        if len(payload) < frame.length:  # its writer could not sync it, and took it back
            return None
        if crc32(payload) != frame.crc:
            self.damage.append(Damage(self.path, frame.offset))
            return None
        return payload

    def read(self, offset: int, length: int) -> bytes:
        """Of what the file held when it was opened."""
        return os.pread(self._file.fileno(), min(length, self.size - offset), offset)

    def _next_header(self, data: bytes) -> int:
        at = 0
        while (at := data.find(_MAGIC, at + 1)) >= 0:
            if self._parse(data[at : at + HEADER_BYTES], 0) is not None:
                return at
        return len(data)

    def _parse(self, header: bytes, offset: int) -> Frame | None:
        fields = header[: _FIELDS.size]
        if len(header) < HEADER_BYTES or crc32(fields) != int.from_bytes(header[_FIELDS.size :], "little"):
            return None
        magic, version, kind, length, number, time_micros, crc = _FIELDS.unpack(fields)
        if magic != _MAGIC:
            return None
        if version > FORMAT:
            raise RollbookError(f"{self.path} has format {version}, and this Rollbook reads {FORMAT}; upgrade it")
        return Frame(kind, number, time_micros, offset, length, crc)

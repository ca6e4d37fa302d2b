"""Files and media as they are read back."""

import datetime
import hashlib
import io
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollbook._base.errors import Damaged
from rollbook._base.limits import MIB
from rollbook._media.mp4 import decode_mp4
from rollbook._media.values import Histogram, Image, Media, Text, Video
from rollbook._reading.run_tables import RunTables

_TOGETHER_BYTES = 8 * MIB  # of a name's small values, which are fetched with one scan
_LONGEST_NAME_BYTES = 200


class StoredFile:
    """One version of a file. Its bytes are read when they are asked for, and are checked against `sha256`."""

    def __init__(self, tables: RunTables, row: Mapping[str, Any]) -> None:
        self.name: str = row["name"]
        self.kind: str = row["kind"]
        self.step: int = row["step"]
        self.size: int = row["size"]
        self.sha256: str = row["sha256"]
        self.saved_at: datetime.datetime = row["saved_at"]
        self._tables = tables
        self._row = row

    def __repr__(self) -> str:
        return f"<rollbook.{type(self).__name__} {self.name!r} at step {self.step:,}, {self.size:,} bytes>"

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """Its bytes, a few megabytes at a time. If they are damaged, this raises before it gives the last."""
        rows = _chunk_rows(self._tables, self._row["writer"], [self._row["file"]])
        return checked_chunks(self._row, (data for _, data in rows))

    def download(self, path: str | os.PathLike[str]) -> Path:
        """Write it, whole or not at all, and return where.

        `path` is the file to write, or a folder if it is one or ends in `/`. In a folder the file gets its own name,
        with any `/` in it as `%2F`.
        """
        target = Path(path).expanduser()
        if target.is_dir() or os.fspath(path).endswith("/"):
            target /= safe_name(self.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{secrets.token_hex(8)}.part")
        try:
            with draft.open("xb") as file:
                file.writelines(self.chunks())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        return target


class StoredMedia(StoredFile):
    """A logged histogram, image, video or text. The video of an episode also has that `stream` and `episode`."""

    def __init__(self, tables: RunTables, row: Mapping[str, Any], together: "_Together") -> None:
        super().__init__(tables, row)
        self.stream: str | None = row["stream"]
        self.episode: int | None = row["episode"]
        self._together = together

    @property
    def value(self) -> Media:
        data = self.read()
        if self.kind == "text":
            return Text(data.decode(errors="replace"))
        if self.kind == "histogram":
            return Histogram.from_bins(**json.loads(data))
        if self.kind == "image":
            return _decoded_image(data)
        details = json.loads(self._row["details"])
        return Video(decode_mp4(io.BytesIO(data), details["height"], details["width"]), details["fps"])

    def chunks(self) -> Iterator[bytes]:
        if self.size > _TOGETHER_BYTES:
            return super().chunks()
        return checked_chunks(self._row, self._together.chunks_of(self._row))


class _Together:
    """Fetches values with those that follow them, so that a loop over thousands of histograms makes few scans."""

    def __init__(self, tables: RunTables, rows: Sequence[Mapping[str, Any]]) -> None:
        self._tables, self._rows = tables, rows
        self._places = {_key(row): place for place, row in enumerate(rows)}
        self._fetched: dict[tuple[str, int], list[bytes]] = {}

    def chunks_of(self, row: Mapping[str, Any]) -> list[bytes]:
        if _key(row) not in (fetched := self._fetched):
            # The first is fetched alone, since it may be the only one that is wanted.
            numbers, room = [], _TOGETHER_BYTES if fetched else row["size"]
            for other in self._rows[self._places[_key(row)] :]:
                if other["writer"] != row["writer"] or (room := room - other["size"]) < 0:
                    break
                numbers.append(other["file"])
            fetched = {(row["writer"], number): [] for number in numbers}
            for number, data in _chunk_rows(self._tables, row["writer"], numbers):
                fetched[row["writer"], number].append(data)
            self._fetched = fetched
        return fetched[_key(row)]


def list_files(tables: RunTables, filters: Mapping[str, Any]) -> list[StoredFile]:
    return [StoredFile(tables, row) for row in tables.read("files", None, filters).to_pylist()]


def list_media(tables: RunTables, filters: Mapping[str, Any]) -> list[StoredMedia]:
    return media_of(tables, [row for row in tables.read("files", None, filters).to_pylist() if row["kind"] != "file"])


def media_of(tables: RunTables, rows: Sequence[Mapping[str, Any]]) -> list[StoredMedia]:
    """Those of some rows of `files`."""
    together = _Together(tables, rows)
    return [StoredMedia(tables, row, together) for row in rows]


def checked_chunks(row: Mapping[str, Any], chunks: Iterable[bytes]) -> Iterator[bytes]:
    """`chunks`, if they are those of this row of `files`. Otherwise it raises `Damaged` in place of the last."""
    digest, size, last = hashlib.sha256(), 0, None
    for data in chunks:
        if (size := size + len(data)) > row["size"]:  # whoever counts the bytes must never get them all
            break
        if last is not None:
            yield last
        digest.update(data)
        last = data
    if (size, digest.hexdigest()) != (row["size"], row["sha256"]):
        cause = "fails its checksum" if size == row["size"] else f"has {size:,} of its {row['size']:,} bytes"
        raise Damaged(f"the version of {row['name']!r} at step {row['step']:,} {cause}")
    if last is not None:
        yield last


def safe_name(name: str) -> str:
    """A name as that of one file in a folder. No two names give the same."""
    safe = re.sub(r"[%/\\\x00-\x1f\x7f]|^\.(?=\.?$)", lambda found: f"%{ord(found[0]):02X}", name)
    if len(raw := safe.encode()) <= _LONGEST_NAME_BYTES:
        return safe
    return f"{hashlib.sha256(raw).hexdigest()[:16]}-{raw[-_LONGEST_NAME_BYTES:].decode(errors='ignore')}"


def _key(row: Mapping[str, Any]) -> tuple[str, int]:
    return row["writer"], row["file"]


def _chunk_rows(tables: RunTables, writer: str, numbers: list[int]) -> Iterator[tuple[int, bytes]]:
    """One writer's rows come in the order in which it sent them."""
    for piece in tables.scan("file_chunks", ["file", "data"], {"writer": writer, "file": numbers}):
        yield from zip(piece["file"].to_pylist(), piece["data"].to_pylist(), strict=True)


def _decoded_image(data: bytes) -> Image | Video:
    """TensorBoard keeps a video as a GIF."""
    from PIL import Image as pillow
    from PIL import ImageSequence

    with pillow.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF"]) as image:
        if getattr(image, "n_frames", 1) == 1:
            return Image(image)
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
        return Video(frames, 1000 / (image.info.get("duration") or 100))

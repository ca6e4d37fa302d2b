"""Reads the scalars in an event file and finds its media, from any record on. It needs the `tensorboard` extra.

TensorBoard's library decodes the events. Its own loader is not used, since that cannot begin in the middle of a file,
ends at damage as if the file ended there, and imports TensorFlow if it is installed.
"""

import hashlib
import os
import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from rollbook._base.limits import MIB
from rollbook._protocol.tables import LATEST_MICROS
from rollbook._writer.event_files import summaries
from rollbook._writer.event_files.checksum import checksum
from rollbook._writer.event_files.places import Place, Record
from rollbook._writer.logged import Series

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that. The data and its checksum follow.
_CHECKSUM_BYTES = 4
_FIRST_BYTES = _HEADER.size + 9  # they end with the wall time of the first event
_GRAPHS = ("graph_def", "meta_graph_def")


class Scalars:
    """The values of one tag, in the order of the file."""

    def __init__(self) -> None:
        self.steps, self.values, self.micros = array("q"), array("d"), array("q")

    def series(self, name: str) -> Series:
        return Series(name, np.array(self.steps), np.array(self.values), np.array(self.micros))


class Purge(NamedTuple):
    """The writer said that it starts again at `step`."""

    step: int
    counts: dict[str, int]  # of the scalars that each tag had by then
    offset: int


@dataclass
class Events:
    """What a stretch of one file holds."""

    end: int  # the offset at which the next record begins
    unread_bytes: int = 0  # of the file beyond `end`
    is_broken: bool = False  # those are damaged, as opposed to a record that is not whole yet
    damaged: int = 0  # records that were passed over
    untimed: int = 0  # values whose wall time is no date. They have the time at which the file last changed.
    first_micros: int = 0
    last_micros: int = 0
    scalars: defaultdict[str, Scalars] = field(default_factory=lambda: defaultdict(Scalars))
    media: defaultdict[str, list[Place]] = field(default_factory=lambda: defaultdict(list))  # by tag
    left_out: Counter[str] = field(default_factory=Counter)  # summaries of other kinds, by kind
    malformed: Counter[tuple[str, str]] = field(default_factory=Counter)  # summaries, by tag and cause
    purges: list[Purge] = field(default_factory=list)

    def unread_text(self) -> str:
        """What to say after the file's name, if it has `unread_bytes`."""
        if self.is_broken and not self.end:
            return "does not begin as an event file does, and is left out; unpack it if it is compressed"
        cause = "is damaged" if self.is_broken else "ends in a torn record"
        return f"{cause}, so its last {self.unread_bytes:,} bytes are left out"


def malformed_text(tag: str, cause: str) -> str:
    """What to say after the file's name."""
    return f"has a summary {tag!r} that is left out, because {cause}"


def read_events(
    path: Path,
    start: int = 0,
    *,
    stop: int | None = None,
    most: tuple[int, int] | None = None,
    plugins: dict[str, str] | None = None,
) -> Events:
    """The whole records between two offsets, of which `start` is the beginning of one.

    It ends early once it has read `most` records or bytes. `plugins` keeps what a later call needs to go on from there.
    """
    events, plugins = Events(start), {} if plugins is None else plugins
    with path.open("rb", buffering=MIB) as file:
        status = os.fstat(file.fileno())
        size = status.st_size if stop is None else min(stop, status.st_size)
        most_records, most_bytes = most or (None, size)
        for length in islice(_records(file, events, size), most_records):
            data, expected = file.read(length), file.read(_CHECKSUM_BYTES)
            if (event := _decoded(data, expected)) is None:
                events.damaged += 1
            else:
                record = Record(path, events.end - _CHECKSUM_BYTES - length, length, expected)
                _add(events, event, record, plugins, status.st_mtime_ns // 1000)
            if events.end - start >= most_bytes:
                break
    events.unread_bytes = size - events.end
    return events


def record_start(path: Path, offset: int) -> int:
    """Where the record begins to which the byte at `offset` belongs."""
    events = Events(0)
    with path.open("rb") as file:
        for _ in _records(file, events, offset):
            pass
    return events.end


def fingerprint(path: Path) -> str | None:
    """Tells a file from a later one of the same name. None while it is too short for that."""
    with path.open("rb") as file:
        first = file.read(_FIRST_BYTES)
    return first.hex() if len(first) == _FIRST_BYTES else None


def _records(file: BinaryIO, events: Events, size: int) -> Iterator[int]:
    """The length of each whole record from `events.end` on, with the file at its data and `events.end` behind it."""
    lengths: dict[bytes, int] = {}  # of the headers that have been checked, since most records have one of a few
    while True:
        file.seek(events.end)
        if events.end + _HEADER.size > size or len(header := file.read(_HEADER.size)) < _HEADER.size:
            return
        if header not in lengths:
            length, expected = _HEADER.unpack(header)
            if expected != checksum(header[:8]):
                events.is_broken = True
                return
            lengths[header] = length
        if (end := events.end + _HEADER.size + lengths[header] + _CHECKSUM_BYTES) > size:
            return
        events.end = end
        yield lengths[header]


def _decoded(data: bytes, expected: bytes) -> Any:
    """The event, or None if it is damaged."""
    try:
        return event_pb2.Event.FromString(data) if checksum(data) == int.from_bytes(expected, "little") else None
    except (DecodeError, UnicodeDecodeError):
        return None


def _add(events: Events, event: Any, record: Record, plugins: dict[str, str], file_micros: int) -> None:
    is_timed = 0 <= event.wall_time < LATEST_MICROS // 1_000_000
    micros = round(event.wall_time * 1e6) if is_timed else file_micros
    events.first_micros, events.last_micros = events.first_micros or micros, max(events.last_micros, micros)
    what = event.WhichOneof("what")
    if what == "session_log" and event.session_log.status == event_pb2.SessionLog.START:
        counts = {tag: len(own.steps) for tag, own in events.scalars.items()}
        events.purges.append(Purge(event.step, counts, record.offset))
    elif what in _GRAPHS:
        events.left_out["graphs"] += 1
    for at, value in enumerate(event.summary.value):
        plugin = summaries.plugin_of(value, plugins)
        try:
            if plugin == "scalars":
                number = summaries.scalar(value)
                own = events.scalars[value.tag]
                own.steps.append(event.step)
                own.values.append(number)
                own.micros.append(micros)
            elif plugin in summaries.MEDIA_PLUGINS:
                for part, (tag, kind, data) in enumerate(summaries.media(value, plugin)):
                    digest = hashlib.sha256(data).hexdigest()
                    events.media[tag].append(Place(record, at, part, plugin, kind, event.step, micros, digest))
            else:
                events.left_out[plugin] += 1
                continue
            events.untimed += not is_timed
        except ValueError as error:
            events.malformed[value.tag, str(error)] += 1

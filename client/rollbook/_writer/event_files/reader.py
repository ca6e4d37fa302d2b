"""Reads the scalars in an event file, from any record on. It needs the `tensorboard` extra.

TensorBoard's library decodes the events and computes the checksums. Its own loader is not used, since that cannot begin
in the middle of a file, ends at damage as if the file ended there, and imports TensorFlow if it is installed.
"""

import os
import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.util.tensor_util import make_ndarray

from rollbook._protocol.tables import LATEST_MICROS
from rollbook._writer.logged import Series

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that. The data and its checksum follow.
_CHECKSUM_BYTES = 4
_FIRST_BYTES = _HEADER.size + 9  # they end with the wall time of the first event
# The checksum is computed in Python, which is too slow to spend on images that are left out anyway.
_LARGE_BYTES = 4096
_KINDS = {"histo": "histograms", "image": "images", "graph_def": "graphs", "meta_graph_def": "graphs"}


class Scalars:
    """The values of one tag, in the order of the file."""

    def __init__(self) -> None:
        self.steps, self.values, self.micros = array("q"), array("d"), array("q")

    def series(self, name: str) -> Series:
        return Series(name, np.array(self.steps), np.array(self.values), np.array(self.micros))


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
    left_out: Counter[str] = field(default_factory=Counter)  # summaries that are no scalars, by kind
    # Each step at which the writer said that it starts again, with the number of values that each tag had by then.
    purges: list[tuple[int, dict[str, int]]] = field(default_factory=list)

    def unread_text(self) -> str:
        """What to say after the file's name, if it has `unread_bytes`."""
        if self.is_broken and not self.end:
            return "does not begin as an event file does, and is left out; unpack it if it is compressed"
        cause = "is damaged" if self.is_broken else "ends in a torn record"
        return f"{cause}, so its last {self.unread_bytes:,} bytes are left out"


def read_events(path: Path, start: int = 0, *, stop: int | None = None, most_records: int | None = None) -> Events:
    """The whole records between two offsets, of which `start` is the beginning of one."""
    events = Events(start)
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        size = status.st_size if stop is None else min(stop, status.st_size)
        for length in islice(_records(file, events, size), most_records):
            event = _decoded(file.read(length), file.read(_CHECKSUM_BYTES))
            if event is None:
                events.damaged += 1
            else:
                _add(events, event, status.st_mtime_ns // 1000)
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
            length, checksum = _HEADER.unpack(header)
            if checksum != masked_crc32c(header[:8]):
                events.is_broken = True
                return
            lengths[header] = length
        if (end := events.end + _HEADER.size + lengths[header] + _CHECKSUM_BYTES) > size:
            return
        events.end = end
        yield lengths[header]


def _decoded(data: bytes, checksum: bytes) -> Any:
    """The event, or None if it is damaged."""
    try:
        event = event_pb2.Event.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None
    is_unused = len(data) > _LARGE_BYTES and all(_scalar(value) is None for value in event.summary.value)
    return event if is_unused or masked_crc32c(data) == int.from_bytes(checksum, "little") else None


def _add(events: Events, event: Any, file_micros: int) -> None:
    is_timed = 0 <= event.wall_time < LATEST_MICROS // 1_000_000
    micros = round(event.wall_time * 1e6) if is_timed else file_micros
    events.first_micros, events.last_micros = events.first_micros or micros, max(events.last_micros, micros)
    what = event.WhichOneof("what")
    if what == "session_log" and event.session_log.status == event_pb2.SessionLog.START:
        events.purges.append((event.step, {tag: len(own.steps) for tag, own in events.scalars.items()}))
    elif what in _KINDS:
        events.left_out[_KINDS[what]] += 1
    for value in event.summary.value:
        if (number := _scalar(value)) is None:
            kind = value.metadata.plugin_data.plugin_name or value.WhichOneof("value") or "empty"
            events.left_out[_KINDS.get(kind, kind)] += 1
        else:
            own = events.scalars[value.tag]
            own.steps.append(event.step)
            own.values.append(number)
            own.micros.append(micros)
            events.untimed += not is_timed


def _scalar(value: Any) -> float | None:
    """TensorFlow 2 writes a scalar as a tensor, and some writers name the plugin only with a tag's first value."""
    if (form := value.WhichOneof("value")) == "simple_value":
        return float(value.simple_value)
    plugin, tensor = value.metadata.plugin_data.plugin_name, value.tensor
    is_meant = plugin == "scalars" or not (plugin or tensor.tensor_shape.dim)
    if form != "tensor" or not is_meant or tensor.dtype == types_pb2.DT_STRING:
        return None
    try:
        return float(make_ndarray(tensor).item())
    except (TypeError, ValueError, KeyError):  # it is not one real number
        return None

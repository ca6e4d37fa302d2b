"""Where media lie in an event file. They are read again as they are sent, so a file of any size takes little memory."""

import hashlib
import io
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from rollbook._writer.event_files import summaries
from rollbook._writer.files.calls import new_header
from rollbook._writer.files.contents import Content
from rollbook._writer.files.queue import Version


class Record(NamedTuple):
    path: Path
    offset: int  # of its data
    length: int
    checksum: bytes  # tells it from a record that takes its place later


class Place(NamedTuple):
    """Of one histogram, image or text."""

    record: Record
    value: int  # among those of the record's summary
    part: int  # among the media of that value
    plugin: str
    kind: str
    step: int
    micros: int
    sha256: str

    def version(self, name: str) -> Version:
        content = Content(self.kind, self._open, takes_room=False)
        return Version(new_header(name, self.step, False, self.micros), content)

    def _open(self) -> io.BytesIO:
        try:
            data = summaries.media(_values(self.record)[self.value], self.plugin)[self.part].data
        except (DecodeError, IndexError, ValueError):
            data = None
        if data is None or hashlib.sha256(data).hexdigest() != self.sha256:
            raise ValueError(f"{self.record.path} changed while it was read")
        return io.BytesIO(data)


@lru_cache(maxsize=1)  # a record may hold hundreds of values, which are sent one after another
def _values(record: Record) -> Any:
    with record.path.open("rb", buffering=0) as file:
        file.seek(record.offset)
        return event_pb2.Event.FromString(file.read(record.length)).summary.value

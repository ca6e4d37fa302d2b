"""The versions that a writer has been given, until their last chunk is in a batch.

The background worker sends one chunk between its other tasks, and only as fast as the store or the spool takes them.
So steps wait neither for the thread nor behind a whole checkpoint.
"""

import contextlib
import hashlib
import itertools
import json
import threading
from collections.abc import Callable
from typing import IO

from rollbook._base import limits
from rollbook._base.polling import poll
from rollbook._base.problems import Problems
from rollbook._base.times import now_micros
from rollbook._writer.delivery import Delivery
from rollbook._writer.encoding import encode_file_chunk
from rollbook._writer.files.contents import Content
from rollbook.v1 import files_pb2

LOSS = "files and media"
_MOST_WAITING, _MOST_WAITING_BYTES = 256, 256 * limits.MIB


def lose(problems: Problems, name: str, cause: object) -> None:
    problems.lose(LOSS, f"{name!r} was not saved, because {cause}", topic=f"{LOSS} {str(cause)[:12]} {name}")


class Version:
    def __init__(self, header: files_pb2.FileVersion, content: Content) -> None:
        self.header, self.content = header, content
        self.is_done = False  # it is sent, or given up
        self.is_begun = False
        self.opened: IO[bytes] | Exception | None = None
        self.hash = hashlib.sha256()

    def open(self) -> None:
        try:
            self.opened = self.content.open()
        except Exception as error:
            self.opened = error


class FileQueue:
    """Any thread may call `add`, `wait_for_room` and `wait_until_sent`. The rest is the background worker's."""

    def __init__(self, delivery: Delivery, problems: Problems, wake: Callable[[], object]) -> None:
        self.was_used = False
        self._delivery = delivery
        self._problems = problems
        self._wake = wake
        self._versions: list[Version] = []
        self._current: Version | None = None
        self._numbers = itertools.count()
        self._is_closed = False

    @property
    def has_work(self) -> bool:
        """False while all that waits is being encoded or copied, or is of an episode that goes on."""
        if (current := self._current) is not None:
            return current.opened is not None
        return any(version.content.is_complete for version in self._versions)

    def add(self, version: Version) -> None:
        self.was_used = True
        self._versions.append(version)
        if self._is_closed and not version.is_done:
            self._end(version)
            lose(self._problems, version.header.name, "the run had finished")
        self._wake()

    def wait_for_room(self) -> None:
        """Values must not pile up faster than they are encoded. This never waits for a server."""

        def has_room() -> bool:
            waiting = [v.content for v in self._versions if v.content.takes_room and v.content.is_complete]
            is_few = len(waiting) < _MOST_WAITING and sum(one.memory_bytes for one in waiting) < _MOST_WAITING_BYTES
            return is_few or self._is_closed

        poll(has_room, None)

    def wait_until_sent(self, timeout_seconds: float | None) -> bool:
        waiting = [version for version in self._versions if version.content.is_complete]
        return poll(lambda: all(version.is_done for version in waiting), timeout_seconds)

    def send_some(self) -> None:
        version = self._current = self._current or next((v for v in self._versions if v.content.is_complete), None)
        if version is None:
            return
        if not version.is_begun:
            self._begin(version)
        if version.opened is not None:
            try:
                self._send_chunk(version, version.opened)
            except Exception as error:
                self._end(version)
                lose(self._problems, version.header.name, error)

    def close(self, keep_up: Callable[[], object]) -> None:
        """Send all that is left, however long that takes, since it is nowhere else. `keep_up` is called often."""

        def is_ready() -> bool:
            keep_up()
            return self.has_work

        while self._versions:
            self._versions[0].content.is_complete = True
            poll(is_ready, None)
            self.send_some()
        self._is_closed = True

    def _begin(self, version: Version) -> None:
        def open_and_wake() -> None:
            version.open()
            self._wake()

        version.is_begun, version.header.file = True, next(self._numbers)
        if version.content.is_slow:
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread during exit
                threading.Thread(target=open_and_wake, name="rollbook-media", daemon=True).start()
                return
        version.open()

    def _send_chunk(self, version: Version, file: IO[bytes] | Exception) -> None:
        header = version.header
        if isinstance(file, Exception):
            raise file
        if (cause := self._delivery.refuses_files(is_first_chunk=not header.size)) is not None:
            raise ValueError(cause)
        if data := file.read(limits.CHUNK_BYTES):
            if header.size + len(data) > limits.FILE_BYTES:
                raise ValueError("it passes the limit of 16 GiB a file")
            version.hash.update(data)
            self._delivery.send([encode_file_chunk(header.file, header.size, data)])
            header.size += len(data)
            return
        header.kind, header.sha256 = version.content.kind, version.hash.hexdigest()
        if version.content.details:
            header.details = json.dumps(version.content.details)
        self._delivery.send_message("files", header)
        status = self._delivery.status
        # A value from an event file brings its own time, which may lie ahead.
        status.recorded_at_micros = max(status.recorded_at_micros, min(header.saved_at_micros, now_micros()))
        self._end(version)

    def _end(self, version: Version) -> None:
        if version.opened is not None and not isinstance(version.opened, Exception):
            version.opened.close()
        self._versions.remove(version)
        version.is_done, self._current = True, None

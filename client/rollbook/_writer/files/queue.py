"""The versions that a writer has been given, until their last chunk is in a batch.

The background worker sends one chunk between its other tasks, and only as fast as the store or the spool takes them.
So steps wait neither for the thread nor behind a whole checkpoint.
"""

import contextlib
import hashlib
import itertools
import json
import math
import threading
import time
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
_MOST_HELD = 8
_FULL = "the spool is full of earlier files"
_MAKE_ROOM = "Raise ROLLBOOK_SPOOL_BYTES, or let the store take them"


def lose(problems: Problems, name: str, cause: object) -> None:
    problems.lose(LOSS, f"{name!r} was not saved, because {cause}", topic=f"{LOSS} {str(cause)[:12]} {name}")


class Version:
    def __init__(self, header: files_pb2.FileVersion, content: Content) -> None:
        self.header, self.content = header, content
        self.is_done = False  # it is sent, or given up
        self.is_begun = self.is_sent = False
        self.opened: IO[bytes] | Exception | None = None
        self.hash = hashlib.sha256()

    def open(self) -> None:
        try:
            self.opened = self.content.open()
        except Exception as error:
            self.opened = error


class _Waiting:
    """Versions that are sent one after another."""

    def __init__(self, most_disk_bytes: int) -> None:
        self.versions: list[Version] = []
        self.current: Version | None = None
        self._most_disk_bytes = most_disk_bytes

    @property
    def has_room(self) -> bool:
        waiting = [v.content for v in self.versions if v.content.takes_room and v.content.is_complete]
        return (
            len(waiting) < _MOST_WAITING
            and sum(one.memory_bytes for one in waiting) < _MOST_WAITING_BYTES
            and sum(one.disk_bytes for one in waiting) < self._most_disk_bytes
        )

    @property
    def first(self) -> Version | None:
        return self.current or next((one for one in self.versions if one.content.is_complete), None)


class FileQueue:
    """Files wait apart from media, so that a checkpoint is never behind videos that are still to be encoded.

    Any thread may call `add`, `hurry` and the methods that wait. The rest is the background worker's.
    """

    def __init__(self, delivery: Delivery, problems: Problems, wake: Callable[[], object]) -> None:
        self.was_used = False
        self._delivery = delivery
        self._problems = problems
        self._wake = wake
        self._files, self._media = _Waiting(2 * limits.FILE_BYTES), _Waiting(2048 * limits.MIB)
        self._numbers = itertools.count()
        self._is_closing = self._is_closed = False
        self._encodes_until = math.inf

    @property
    def has_work(self) -> bool:
        """False while all that waits is being encoded or copied, is held back, or is of an episode that goes on."""
        firsts = (waiting.first for waiting in self._moving)
        return any(one is not None and (not one.is_begun or one.opened is not None) for one in firsts)

    @property
    def _holds_files(self) -> bool:
        """The latest checkpoints matter most, so they wait for room in the spool, or for the end of the run."""
        return not self._is_closing and self._files.current is None and self._delivery.is_full_of_files

    @property
    def _moving(self) -> list[_Waiting]:
        return [self._media] if self._holds_files else [self._files, self._media]

    def add(self, version: Version) -> None:
        self.was_used = True
        self._waiting_for(version.content.kind).versions.append(version)
        if self._is_closed and not version.is_done:
            self._give_up(version, "the run had finished")
        self._wake()

    def hurry(self, seconds: float) -> None:
        """The process is about to be ended, so give up the media that still have to be encoded by then."""
        self._encodes_until = min(self._encodes_until, time.monotonic() + seconds)

    def wait_for_room(self, kind: str) -> None:
        """Values must not pile up faster than they are encoded. This never waits for a server."""
        waiting = self._waiting_for(kind)
        poll(lambda: waiting.has_room or self._is_closed or waiting not in self._moving, None)

    def wait_until_sent(self, timeout_seconds: float | None) -> bool:
        """Whether all that waits now came to be sent."""
        due = [one for one in (*self._files.versions, *self._media.versions) if one.content.is_complete]

        def is_settled() -> bool:
            is_stuck = self._holds_files and not self._delivery.is_sending
            return all(one.is_done or (is_stuck and one.content.kind == "file") for one in due)

        return poll(is_settled, timeout_seconds) and all(one.is_sent for one in due)

    def send_some(self) -> None:
        if self._holds_files:
            for older in self._files.versions[:-_MOST_HELD]:
                self._give_up(older, f"{_FULL}, and only the latest {_MOST_HELD} wait for room. {_MAKE_ROOM}")
        for waiting in self._moving:
            if (version := waiting.first) is not None:
                waiting.current = version
                try:
                    self._send_some(version)
                except Exception as error:
                    self._give_up(version, error)

    def close(self, keep_up: Callable[[], object]) -> None:
        """Send all that is left, however long that takes, since it is nowhere else. `keep_up` is called often."""

        def is_ready() -> bool:
            keep_up()
            if time.monotonic() >= self._encodes_until:
                for version in [one for one in self._media.versions if one.content.is_slow and one.opened is None]:
                    self._give_up(version, "the process was stopped before it was encoded")
            return self.has_work or not (self._files.versions or self._media.versions)

        self._is_closing = True
        while self._files.versions or self._media.versions:
            for version in self._media.versions[:1]:
                version.content.is_complete = True
            poll(is_ready, None)
            self.send_some()
        self._is_closed = True

    def _waiting_for(self, kind: str) -> _Waiting:
        return self._files if kind == "file" else self._media

    def _send_some(self, version: Version) -> None:
        if not version.is_begun:
            if version.content.kind != "file" and self._delivery.is_full_of_files:
                raise ValueError(f"{_FULL}. {_MAKE_ROOM}")
            self._begin(version)
        if version.opened is not None:
            self._send_chunk(version, version.opened)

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
        if (cause := self._delivery.refuses_chunks()) is not None:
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
        version.is_sent = True
        self._end(version)

    def _give_up(self, version: Version, cause: object) -> None:
        try:
            lose(self._problems, version.header.name, cause)
        finally:  # a strict run raises
            self._end(version)

    def _end(self, version: Version) -> None:
        if version.opened is not None and not isinstance(version.opened, Exception):
            version.opened.close()
        waiting = self._waiting_for(version.content.kind)
        waiting.versions.remove(version)
        version.is_done = True
        if waiting.current is version:
            waiting.current = None

"""Follows the event files of `init(tensorboard=)`. The background worker reads them as it seals."""

import hashlib
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollbook._base import hooks
from rollbook._base.limits import MIB
from rollbook._writer.event_files.buffers import flush_writers
from rollbook._writer.event_files.folders import Folder, event_files, metric_name
from rollbook._writer.event_files.positions import Positions
from rollbook._writer.event_files.reader import Events, fingerprint, malformed_text, read_events, record_start
from rollbook._writer.files.queue import Version
from rollbook._writer.session import Session
from rollbook._writer.writer import Writer

_REST_SECONDS = 0.5, 20.0  # between two looks, at least and at most
_REST_FACTOR = 20  # a look at a large or slow folder is followed by a rest this many times as long
_MOST_A_LOOK = 20_000, 16 * MIB  # records and bytes, of one file
_MOST_UNSENT = 1000  # media. Beyond that, the rest waits in the files, where it takes no memory.
_LOSS = "TensorBoard events"

# An event file can record to its run at any time, so the run is held here until it ends. A fork follows nothing.
_following: "dict[Follower, Session]" = {}
hooks.on_fork(in_child=_following.clear)


class Follower:
    def __init__(self, session: Session, logdir: Path) -> None:
        """Begin to follow `logdir` for a session that has started. What its files hold by now is passed over."""
        settings = session.settings
        self._logdir = logdir
        self._problems = session.problems
        self._is_resumed = settings.resume_step is not None
        key = ascii((settings.project, settings.id, str(settings.address), str(logdir)))
        self._positions = Positions(settings.spool / f"tensorboard-{hashlib.sha256(key.encode()).hexdigest()[:32]}")
        self._unchanged: dict[Path, tuple[int, int]] = {}  # the size and the time at which a file had nothing new
        self._last_steps: dict[tuple[str, str], tuple[Path, int]] = {}  # by kind and name, with the file
        self._plugins: dict[str, dict[str, str]] = {}  # by file and tag
        self._latest_media: deque[Version] = deque(maxlen=_MOST_UNSENT)
        self._look_at = 0.0
        self._must_catch_up = self._must_stop = False
        for other, its_session in _following.copy().items():
            other._give_way_to(self, its_session)
        if any(self._files()):
            flush_writers()  # what they hold is from before the run too
        with self._positions.turn():
            self._is_first = self._positions.is_alone
            self._earlier = list(self._changed_files()) if self._is_first else []
            self._positions.earlier |= {key: size for _, _, key, size in self._earlier}
        _following[self] = session
        session.on_seal(self._look)

    def catch_up(self) -> None:
        """Have the next seal take all that this process has given to its summary writers."""
        self._must_catch_up = True

    def _give_way_to(self, later: "Follower", session: Session) -> None:
        """A loop over seeds may never finish its runs, and each would take the values of all that follow it."""
        own, other = self._logdir, later._logdir
        if later._positions.path != self._positions.path and (own.is_relative_to(other) or other.is_relative_to(own)):
            self._must_stop = True
            (writer := session.writer()).call(writer.seal)
            self._problems.notice(
                f"the run {session.settings.id!r} no longer follows {own}, because a later one follows {other}; "
                "give each run a folder of its own"
            )

    def _look(self, writer: Writer, closing: bool) -> list[Any]:
        """A `SealHook`."""
        is_last = closing or self._must_stop
        is_behind = len(self._latest_media) == _MOST_UNSENT and not self._latest_media[0].is_done
        is_due = time.monotonic() >= self._look_at and not is_behind
        if self not in _following or not (is_last or self._must_catch_up or is_due):
            return []
        takes_all, self._must_catch_up = is_last or self._must_catch_up, False
        try:
            if takes_all and not flush_writers():
                message = "a summary writer could not be flushed, so the run may lack its latest values"
                self._problems.notice(f"{message}; close the writer before the run ends")
            self._tell_of_earlier_values()
            with self._positions.turn(is_last=is_last):
                self._read(writer, None if takes_all else _MOST_A_LOOK, is_last)
            if is_last and self._is_first and self._positions.is_alone and not self._positions.offsets:
                self._problems.notice(
                    f"no TensorBoard events were written in {self._logdir} during the run; "
                    "pass as tensorboard= the folder that the summary writer has"
                )
        except Exception as error:  # the rest of the seal must go on
            self._problems.lose(_LOSS, f"{self._logdir} could not be followed ({error!r}); please report this")
        if is_last:
            del _following[self]
        return []

    def _read(self, writer: Writer, most: tuple[int, int] | None, is_last: bool) -> None:
        began, positions = time.monotonic(), self._positions
        if is_last:
            self._unchanged.clear()
        files = list(self._changed_files())
        shortest, longest = _REST_SECONDS
        self._look_at = began + min(max((time.monotonic() - began) * _REST_FACTOR, shortest), longest)
        for folder, path, key, size in files:
            if positions.earlier.get(key) == size:
                continue
            try:
                if key in positions.earlier:
                    positions.offsets[key] = record_start(path, positions.earlier[key])
                    del positions.earlier[key]
                plugins = self._plugins.setdefault(key, {})
                events = read_events(path, positions.offsets.get(key, 0), most=most, plugins=plugins)
            except OSError as error:
                self._unreadable(error)
                self._unchanged.pop(path, None)
                continue
            positions.offsets[key] = events.end
            if events.unread_bytes:
                self._unchanged.pop(path, None)
            self._record(writer, folder, events)
            self._tell_of_restarts(path, folder, events)
            self._tell_of_left_out(path, events, is_last and positions.is_alone)

    def _record(self, writer: Writer, folder: Folder, events: Events) -> None:
        def name(tag: str) -> str:
            return self._problems.name(metric_name(folder, tag), "a metric's name")

        writer.log_at_seal([own.series(name(tag)) for tag, own in events.scalars.items()])
        if writer.files is not None:
            names = {tag: name(tag) for tag in events.media}
            for place, tag in sorted((place, tag) for tag, places in events.media.items() for place in places):
                self._latest_media.append(version := place.version(names[tag]))
                writer.files.add(version)

    def _files(self) -> Iterator[tuple[Folder, Path]]:
        return event_files(self._logdir, self._unreadable)

    def _changed_files(self) -> Iterator[tuple[Folder, Path, str, int]]:
        """Each with its key among the positions, and its size."""
        for folder, path in self._files():
            try:
                status = path.stat()
                if self._unchanged.get(path) != (status.st_size, status.st_mtime_ns) and (first := fingerprint(path)):
                    self._unchanged[path] = status.st_size, status.st_mtime_ns
                    yield folder, path, "/".join((*folder, path.name, first)), status.st_size
            except OSError as error:
                self._unreadable(error)

    def _unreadable(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # the trainer may make its folder later
            self._problems.notice(f"TensorBoard events cannot be read ({error}); the run lacks them while that lasts")

    def _tell_of_earlier_values(self) -> None:
        files, self._earlier = self._earlier, []
        for _, path, _, size in () if self._is_resumed else files:
            try:
                events = read_events(path, stop=size, most=(1000, MIB))
            except OSError:  # the trainer may have cleared its folder
                continue
            if events.scalars or events.media:
                self._problems.notice(
                    f"{self._logdir} had TensorBoard values before init, and the run takes only later ones. "
                    "`rollbook import` takes old files; if this run goes back to a checkpoint, pass resume_step"
                )
                return

    def _tell_of_restarts(self, path: Path, folder: Folder, events: Events) -> None:
        """Only `resume_step` can hide what a run has recorded."""
        repeats = any(any(one.counts.values()) or (one.step and not self._is_resumed) for one in events.purges)
        spans = [("scalar", tag, own.steps[0], own.steps[-1]) for tag, own in events.scalars.items()]
        spans += [(own[0].kind, tag, own[0].step, own[-1].step) for tag, own in events.media.items()]
        for kind, tag, first, last in spans:
            key = kind, metric_name(folder, tag)
            file, step = self._last_steps.get(key, (path, 0))
            repeats |= file != path and first <= step
            self._last_steps[key] = path, last
        if repeats:
            self._problems.notice(
                f"{path} repeats steps, and the run keeps the earlier values too. After a restart, call init again "
                "with the run's id and resume_step; give runs that train side by side a folder each",
                topic="repeated steps",
            )

    def _tell_of_left_out(self, path: Path, events: Events, is_final: bool) -> None:
        for kind in events.left_out:
            recorded = "TensorBoard's scalars, histograms, images and text are recorded"
            self._problems.notice(f"{recorded}; the {kind} summaries stay in its files")
        for (tag, cause), count in events.malformed.items():
            self._problems.lose(_LOSS, f"{path} {malformed_text(tag, cause)}", count, topic=f"{_LOSS} {cause[:16]}")
        if events.untimed:
            self._problems.notice(f"{path} has wall times that are no dates; those values have the file's own time")
        if events.damaged:
            self._problems.lose(_LOSS, f"{path} has damaged records, which are left out", events.damaged)
        if is_final and events.unread_bytes:
            message = f"{path} {events.unread_text()}"
            self._problems.lose(_LOSS, message, topic=message)

"""Renders every nth episode of an env. The loop's thread only writes the frames to a scratch file."""

import os
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rollbook._base import limits
from rollbook._base.errors import RollbookError
from rollbook._base.times import now_micros
from rollbook._columns.column import Array
from rollbook._episodes.options import Options
from rollbook._inspection.rendering import first_lane_renderer, frames_a_second
from rollbook._media.pixels import to_pixels
from rollbook._writer.files.calls import new_header
from rollbook._writer.files.contents import Content, encoded_video, scratch_file, video_details
from rollbook._writer.files.queue import Version
from rollbook._writer.session import Session

_LOSS = "videos"
_MOST_RAW_BYTES = 4096 * limits.MIB  # of one episode's frames


class _Clip:
    """The frames of one episode. The writer takes them as they stand if the run ends first."""

    def __init__(self, session: Session, name: str, first: Array, fps: float) -> None:
        self._clock, self._folder, self._fps = session.clock, session.settings.spool, fps
        self._files = session.writer().files
        self._pid = os.getpid()
        self._first = first
        self._frames = 0
        self._scratch = scratch_file(self._folder)
        content = Content("video", self._encoded, is_slow=True, is_complete=False)
        self._version = Version(new_header(name, 0, True, 0), content)
        self.add(first)

    @property
    def is_open(self) -> bool:
        return not self._version.content.is_complete and self._pid == os.getpid()

    def add(self, frame: Array) -> bool:
        """False if there is no room for it."""
        if frame.shape != self._first.shape:
            raise ValueError(f"its frames changed their shape from {self._first.shape} to {frame.shape}")
        if (self._frames + 1) * frame.nbytes > _MOST_RAW_BYTES:
            return False
        if self._scratch.write(np.ascontiguousarray(frame).data) != frame.nbytes:
            raise OSError(f"there is no room in {self._folder}")
        self._frames += 1
        self._version.content.disk_bytes += frame.nbytes
        self.note_step()
        return True

    def note_step(self) -> None:
        self._version.header.step, self._version.header.saved_at_micros = self._clock.value, now_micros()

    def tie(self, stream: str, episode: int) -> None:
        """On the background worker, once the episode has a number. One that is not recorded never gets any."""
        self._version.header.stream, self._version.header.episode = stream, episode
        if self._files is not None:
            self._files.add(self._version)

    def complete(self) -> None:
        self._version.content.is_complete = True

    def _encoded(self) -> IO[bytes]:
        count, first = self._frames, self._first

        def frames() -> Iterator[Array]:
            for number in range(count):
                data = os.pread(self._scratch.fileno(), first.nbytes, number * first.nbytes)
                yield np.frombuffer(data, np.uint8).reshape(first.shape)

        self._version.content.details = video_details(count, first, self._fps)
        with self._scratch:
            return encoded_video(frames(), self._fps, self._folder)


class EpisodeVideos:
    """Is told what an env, or its first lane, has just done. It counts the episodes that have a step."""

    def __init__(self, session: Session, options: Options, env: Any, *, has_lanes: bool) -> None:
        if env is None:
            raise ValueError("video_every needs the env to render; pass it as env=")
        self._every = options.video_every or 1
        self._name = f"video/{options.phase if options.name == 'env' else options.name}"
        self._env, self._has_lanes = env, has_lanes
        self._episodes = 0
        self._has_stepped = True  # in the current episode
        self._has_failed = False
        self._clip: _Clip | None = None
        self._is_full = False
        self._attempt(session, lambda: first_lane_renderer(env, has_lanes))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clip": None}

    def __del__(self) -> None:
        if getattr(self, "_clip", None):
            self.end()

    def begin(self, session: Session, *, is_in_view: bool = True) -> None:
        """An episode has begun. Unless it `is_in_view`, the env has gone on since, and it gets no video."""

        def start() -> None:
            self._clip = _Clip(session, self._name, self._render(), frames_a_second(self._env))

        self.end()
        self._has_stepped = self._is_full = False
        is_due = is_in_view and self._episodes % self._every == 0 and not self._has_failed
        if is_due and (files := session.writer().files) is not None:
            files.wait_for_room("video")
            self._attempt(session, start)

    def note_step(self) -> Callable[[str, int], None] | None:
        """Before a step is recorded. At the first of an episode with a video, it gives what must learn its number."""
        if self._has_stepped:
            return None
        self._has_stepped = True
        self._episodes += 1
        return self._clip.tie if self._clip is not None and self._clip.is_open else None

    def add_frame(self, session: Session, *, is_in_view: bool = True) -> None:
        """After a step. Unless its outcome `is_in_view`, the env has gone on to the next episode."""

        def add(clip: _Clip) -> None:
            if not is_in_view:
                clip.note_step()
            elif self._is_full or not clip.add(self._render()):
                self._is_full = True
                clip.note_step()
                session.problems.notice("an episode has over 4 GiB of frames, so its video shows only the first ones")

        if (clip := self._clip) is not None and clip.is_open:
            self._attempt(session, lambda: add(clip))

    def has_no_agent_left(self, ended: set[Any]) -> bool:
        agents = getattr(self._env, "agents", None)
        return "__all__" in ended or (agents is not None and ended.issuperset(agents))

    def end(self) -> None:
        clip, self._clip = self._clip, None
        if clip is not None and clip.is_open:
            clip.complete()

    def give_up(self, session: Session, cause: object) -> None:
        if not self._has_failed:
            self._has_failed = True
            self.end()
            session.problems.lose(_LOSS, f"this env gets no more videos, because {cause}. Its steps are recorded")

    def _render(self) -> Array:
        frame = first_lane_renderer(self._env, self._has_lanes)()
        if frame is None:
            raise ValueError("its render() returned None")
        return to_pixels(frame)

    def _attempt(self, session: Session, work: Callable[[], object]) -> None:
        try:
            work()
        except RollbookError:
            raise
        except Exception as error:  # a renderer without a display may raise anything
            self.give_up(session, error if type(error) in (ValueError, OSError) else f"rendering raised {error!r}")

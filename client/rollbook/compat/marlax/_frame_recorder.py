"""One stream of frames: from a flat list, by way of the vector recorder's blocks, to the store and the legacy file."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook._base.problems import Problems
from rollbook._capture.stream import Stream
from rollbook._capture.vector_recorder import VectorRecorder
from rollbook._columns.batched import Masked, Picks
from rollbook._columns.column import Array
from rollbook._episodes.options import EnvFacts, check_options
from rollbook._writer.session import Session
from rollbook.compat.marlax._frames import Frames, frame_width, frames_of
from rollbook.compat.marlax._legacy_file import LegacyFile, file_stem

ENV_ID = "marlax"  # marks the streams that an export rebuilds
NEXT_OBS = "next_obs"

_PHASES = {"training": "train", "testing": "eval"}
_ROOM = 2048  # frames between two looks at the backlog
_BLOCK_VALUES = 250_000
_YIELD_SECONDS = 0.001


def agent_id(index: int) -> str:
    return f"agent_{index}"


def refuse_frame(problems: Problems, cause: str) -> None:
    message = f"a frame was not recorded, because {cause}. The other frames are kept"
    problems.lose("frames", message, topic=f"frame {cause[:10]}")


class FrameRecorder(VectorRecorder):
    """The training thread only adds to `flat`. The sealing thread takes from it, whenever it drains the stream."""

    def __init__(self, session: Session, who: str, regime_idx: Any, agents: int, logs: Path | None) -> None:
        """`logs` is the folder for the legacy file, if there is to be one."""
        self.flat: list[Any] = []
        self.must_copy = False  # its frames have held views; looking at every frame would cost too much
        self.agents = agents
        self.width = frame_width(agents)
        self._regime_idx = regime_idx
        stem = file_stem(who, regime_idx)
        self._path = None if logs is None else logs / f"{stem}.parquet"
        self._file: LegacyFile | None = None
        phase = _PHASES.get(who) or session.problems.name(who or '""', "who")
        ids = list(map(agent_id, range(agents)))
        options = check_options({"name": stem, "phase": phase})
        super().__init__(session, options, EnvFacts(env_id=ENV_ID), 1, ids, "same_step", False)
        self.annotate(params={"who": who, "regime_idx": regime_idx, "agents": agents})
        self.stream = self._stream
        self.stream.feed = self._feed

    def make_room(self) -> None:
        """The slow path of a frame, taken when the stream's `room` is used up."""
        writer = self._writer
        if len(self.flat) >= 2 * _BLOCK_VALUES:
            writer.call(writer.seal)
        elif len(self.flat) >= _BLOCK_VALUES > len(self.flat) - _ROOM * self.width:
            writer.submit(writer.seal)
        writer.give_way(_YIELD_SECONDS)
        self.stream.room = _ROOM

    def end(self) -> None:
        """End the stream and its file, and wait for both."""
        if self._is_attached:
            self._writer.call(lambda: self._writer.drain(self.stream))  # the clock is up to date from here
            self._writer.close_stream(self.stream)
            self._writer.call(lambda: None)

    def _feed(self, stream: Stream) -> None:
        length = len(self.flat)  # the tracer only adds whole frames, so all before this is ours
        flat = self.flat[:length]
        del self.flat[:length]
        try:
            frames = frames_of(flat, self.agents, partial(refuse_frame, self._session.problems)) if flat else None
            if frames:
                self._record(stream, frames)
        except Exception as error:  # whatever it is, the other streams and the training loop go on
            message = f"{length // self.width:,} frames could not be recorded ({error!r}); please report this"
            self._session.problems.lose("steps (internal error)", message, length // self.width)
            frames = None
        self._write(frames, stream.retired)

    def _record(self, stream: Stream, frames: Frames) -> None:
        def by_row(by_frame: Array) -> Array:
            return np.repeat(by_frame, self.agents)

        positions = tuple((by_row(x), by_row(y)) for x, y in frames.positions)
        state = (positions, Picks(frames.places, by_row(frames.reward_loc)))
        ended = by_row(frames.terminated)
        info: dict[str, Any] = {
            name: by_row(getattr(frames, name))
            for name in ("frame_idx", "activated", "collected", "steps_without_reward")
        }
        if not frames.terminated[-1]:
            # The newest state has no row until another frame acts on it, and a crash may come first.
            info[NEXT_OBS] = Masked(state, np.arange(len(ended)) >= len(ended) - self.agents)
        self._put_steps(
            stream,
            len(frames),
            action=None,
            obs=[(len(frames), Masked(state, ~ended))],  # the engine never shows an episode's first state
            reward=np.stack(frames.rewards, axis=1).ravel(),
            terminated=ended,
            truncated=np.zeros(len(ended), bool),
            info=info,
            final_obs=state,
        )

    def _write(self, frames: Frames | None, is_last: bool) -> None:
        if self._path is None:
            return
        try:
            if frames:
                self._file = self._file or LegacyFile(self._path, self._regime_idx, self.agents)
                self._file.write(frames)
            if is_last and self._file is not None:
                self._file.finish(keep_earlier=True)
                self._path = None
        except (OSError, pa.ArrowException) as error:
            if self._file is not None:
                self._file.discard()
            path, self._path = self._path, None
            remedy = "its frames still go to the store, and `rollbook export --format marlax` rebuilds it"
            self._session.problems.lose("legacy files", f"{path} could not be written ({error}); {remedy}")

"""One stream of frames: from a flat list, by way of a vector recorder's feed, to the store and the legacy file."""

import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook import Run, VectorRecorder
from rollbook._base import hooks
from rollbook._base.problems import Problems
from rollbook._columns.column import Array
from rollbook.compat.marlax._frames import Frames, frame_width, frames_of
from rollbook.compat.marlax._legacy_file import LegacyFile, file_stem

ENV_ID = "marlax"  # marks the streams that an export rebuilds
NEXT_OBS = "next_obs"

_PHASES = {"training": "train", "testing": "eval"}
_BLOCK_VALUES = 250_000
_MOST_WAITING_SECONDS = 0.9  # a loop that keeps the GIL could delay the worker's own look, so it then waits for one

_NoteLoss = Callable[..., None]


def agent_id(index: int) -> str:
    return f"agent_{index}"


def refuse_frame(note_loss: _NoteLoss, cause: str) -> None:
    message = f"a frame was not recorded, because {cause}. The other frames are kept"
    note_loss("frames", message, topic=f"frame {cause[:10]}")


def open_stream(
    run: Run, who: str, regime_idx: Any, agents: int, logs: Path | None
) -> "tuple[VectorRecorder, FrameBuffer]":
    """`logs` is the folder for the legacy file, if there is to be one."""
    stem = file_stem(who, regime_idx)
    buffer = FrameBuffer(regime_idx, agents, None if logs is None else logs / f"{stem}.parquet")
    recorder = run.vector_recorder(
        1,
        agents=map(agent_id, range(agents)),
        autoreset="same_step",
        env=SimpleNamespace(spec=SimpleNamespace(id=ENV_ID)),
        name=stem,
        phase=_PHASES.get(who) or Problems(strict=False).name(who or '""', "who"),
    )
    recorder.annotate(params={"who": who, "regime_idx": regime_idx, "agents": agents})
    recorder.feed(buffer.take)
    return recorder, buffer


class FrameBuffer:
    """The training thread only adds whole frames to `flat`. Rollbook's background worker takes them from there."""

    def __init__(self, regime_idx: Any, agents: int, path: Path | None) -> None:
        self.flat: list[Any] = []
        self.room = 0  # the frames that the tracer may add before it looks at this buffer again
        self.agents = agents
        self.width = frame_width(agents)
        self.must_copy = False  # its frames have held views; looking at every frame would cost too much
        self.is_ending = self.has_ended = self.is_inherited = False
        self._taken_at = time.monotonic()
        self._regime_idx = regime_idx
        self._path = path
        self._file: LegacyFile | None = None
        self._held: list[Any] | None = None  # each part of the state that the next frame acts on, if that is known
        _buffers.add(self)

    @property
    def is_due(self) -> bool:
        """Whether the loop should wait for the worker to take the frames."""
        return len(self.flat) >= _BLOCK_VALUES or time.monotonic() - self._taken_at > _MOST_WAITING_SECONDS

    def take(self, note_loss: _NoteLoss, is_last: bool) -> dict[str, Any] | None:
        self._taken_at = time.monotonic()
        if is_last or self.is_ending:
            self.has_ended, self.room = True, 0
        flat = self.flat[:]
        del self.flat[: len(flat)]
        frames = frames_of(flat, self.agents, partial(refuse_frame, note_loss)) if flat else None
        self._write(frames, note_loss)
        return self._block(frames) if frames else None

    def _block(self, frames: Frames) -> dict[str, Any]:
        """The arguments of `extend`."""

        def state(parts: list[Array], rows: Any) -> Any:
            *coordinates, place = (np.repeat(part[:, None, None], self.agents, axis=2)[rows] for part in parts)
            return tuple(zip(coordinates[::2], coordinates[1::2], strict=True)), place

        ended, places = frames.terminated, np.array([*frames.places, None], object)[frames.reward_loc]
        following = [*(axis for position in frames.positions for axis in position), places]
        firsts = self._held or [part[0] for part in following]
        states = [np.insert(part, 0, first) for part, first in zip(following, firsts, strict=True)]
        has_obs = np.insert(~ended[:-1], 0, self._held is not None)  # the engine never shows an episode's first state
        self._held = None if ended[-1] else [part[-1] for part in following]
        names = ("frame_idx", "activated", "collected", "steps_without_reward")
        info: dict[str, Any] = {name: getattr(frames, name)[:, None] for name in names}
        final_obs = state(states, slice(1, None))
        if not ended[-1]:  # the newest state has no row until another frame acts on it, and a crash may come first
            info |= {NEXT_OBS: final_obs, f"_{NEXT_OBS}": np.arange(len(ended))[:, None] == len(ended) - 1}
        return {
            "obs": state(states, slice(-1)),
            "has_obs": has_obs,
            "action": None,
            "reward": np.stack(frames.rewards, axis=1)[:, None],
            "terminated": ended,
            "last_obs": None if ended[-1] else state(states, -1),
            "final_obs": final_obs,
            "info": info,
        }

    def _write(self, frames: Frames | None, note_loss: _NoteLoss) -> None:
        if self._path is None:
            return
        try:
            if frames:
                self._file = self._file or LegacyFile(self._path, self._regime_idx, self.agents)
                self._file.write(frames)
            if self.has_ended and self._file is not None:
                self._file.finish(keep_earlier=True)
                self._path = None
        except (OSError, pa.ArrowException) as error:
            if self._file is not None:
                self._file.discard()
            path, self._path = self._path, None
            remedy = "its frames still go to the store, and `rollbook export --format marlax` rebuilds it"
            note_loss("legacy files", f"{path} could not be written ({error}); {remedy}")


def _leave_to_parent() -> None:
    for buffer in _buffers:
        buffer.is_inherited, buffer.room = True, 0


_buffers: "weakref.WeakSet[FrameBuffer]" = weakref.WeakSet()
hooks.on_fork(in_child=_leave_to_parent)

"""`Rollout.render`: finds a beginning from which the env repeats the episode, and takes its frames."""

import contextlib
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from rollbook._base.errors import RollbookError
from rollbook._columns.column import Array
from rollbook._media.mp4 import encode_mp4, frame_rate, require_video
from rollbook._media.pixels import to_pixels
from rollbook._reading.episode_rows import EpisodeRows
from rollbook._reading.replay.player import Difference, Player
from rollbook._reading.replay.record import Episode, Lane
from rollbook._reading.replay.spec import MAKE, lane_spec
from rollbook._reading.run_tables import RunTables

Make = Callable[[], Any]
_Result = TypeVar("_Result")
_Take = Callable[[Iterator[Any], float], _Result]  # is given the frames and their rate, and may be called again


class Written(NamedTuple):
    frames: int
    fps: float
    last: Array


def render(
    tables: RunTables | None, rows: EpisodeRows, path: "str | os.PathLike[str] | None", make: Make | None
) -> Any:
    if path is None:
        return replay(tables, rows, make, lambda frames, _: np.array(list(frames)))
    write_video(tables, rows, target := Path(path).expanduser(), make)
    return target


def write_video(tables: RunTables | None, rows: EpisodeRows, path: Path, make: Make | None) -> Written:
    """Write the file whole, or not at all."""
    if (suffix := path.suffix.lower()) not in (".mp4", ".gif"):
        raise ValueError(f"a video's name must end in .mp4 or .gif, unlike {str(path)!r}")
    if suffix == ".mp4":
        require_video("an MP4 file, unlike a GIF,")
    if path.exists() and not path.is_file():
        raise RollbookError(f"{path} is no ordinary file, which a video could replace; pass another path")
    draft = next(filter(Path.is_dir, path.absolute().parents)) / f".{secrets.token_hex(8)}.part"

    def write(frames: Iterator[Any], fps: float) -> Written:
        last: deque[tuple[int, Array]] = deque(maxlen=1)

        def counted() -> Iterator[Array]:
            for count, frame in enumerate(frames, 1):
                if isinstance(frame, str):
                    raise RollbookError(
                        'its env draws text, which no video holds; make it with render_mode="rgb_array"'
                    )
                last.append((count, frame))
                yield frame

        with draft.open("wb") as file:
            (encode_mp4 if suffix == ".mp4" else _encode_gif)(counted(), fps, file)
        return Written(last[0][0], fps, last[0][1])

    try:
        draft.touch()  # so that a folder which takes no file is found before the long part
        written = replay(tables, rows, make, write)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return written


def replay(tables: RunTables | None, rows: EpisodeRows, make: Make | None, take: _Take[_Result]) -> _Result:
    if make is not None and (not callable(make) or hasattr(make, "step")):
        raise TypeError(f"make must be a function that returns a new env, not a {type(make).__name__}")
    try:
        if tables is None:
            raise RollbookError("this copy of it has no store; read it again with run.rollout")
        return _Replay(Lane(tables, rows), rows, make).run(take)
    except RollbookError as error:
        message = f"episode {rows.episode} of {rows.stream} cannot be rendered: {error}"
        raise RollbookError(message) from error.__cause__


class _Replay:
    def __init__(self, lane: Lane, rows: EpisodeRows, make: Make | None) -> None:
        self._lane, self._wanted = lane, rows.episode
        try:
            self._spec = spec = lane_spec(lane.stream.get("spec"), lane.number)
        except RollbookError:
            if make is None:
                raise
            self._spec = spec = None
        wrappers = spec.wrappers if spec else ()
        if make is not None:
            self._make, self._left_out = make, [wrapper for wrapper in wrappers if not wrapper.repeats]
        elif spec is not None:
            spec.registered()  # an env that is missing is the first thing to know
            self._make, self._left_out = spec.build, spec.split_wrappers()[1]
        else:
            raise RollbookError(_without_spec(lane.stream))
        self._unchecked = {change for wrapper in self._left_out for change in wrapper.changes} - {"anything"}
        self._sees_obs = "obs" not in self._unchecked and bool(rows.variants("steps", "obs"))
        # Such a wrapper may do nothing that matters, as one that only logs. Observations would show if it did more.
        self._unknown = [wrapper.name for wrapper in self._left_out if "anything" in wrapper.changes]
        if self._unknown and not self._sees_obs:
            raise RollbookError(f"its wrappers {self._unknown} cannot be built from the record; {MAKE}")

    def run(self, take: _Take[_Result]) -> _Result:
        differences = []
        for first in self._lane.beginnings(self._spec):
            try:
                # With no observations to compare, only a second play can show that the env draws on something else.
                expected = None if self._sees_obs else self._rehearse(first)
                with self._new_env() as env:
                    return take(self._frames(env, first, expected), frame_rate(getattr(env, "metadata", None)))
            except Difference as difference:
                differences.append(difference)
        cause = "It may use a generator other than np_random, or have changed since or during the run"
        if self._unknown:
            cause = f"Its wrappers {self._unknown} cannot be built from the record; {MAKE}"
        raise RollbookError(f"the env does not repeat it: {differences[0]}. {cause}") from differences[0].__cause__

    @contextlib.contextmanager
    def _new_env(self) -> Iterator[Any]:
        try:
            env = self._make()
        except Exception as error:  # a foreign env may raise anything
            raise RollbookError(f"its env could not be made ({error!r})") from error
        if not hasattr(env, "step") or hasattr(getattr(env, "unwrapped", env), "num_envs"):
            raise RollbookError(f"make must return the env of one lane, not a {type(env).__name__}")
        try:
            yield env
        finally:
            with contextlib.suppress(Exception):
                env.close()

    def _rehearse(self, first: int) -> int:
        with self._new_env() as env:
            player = Player(env, self._unchecked)
            for episode in self._lane.episodes(first):
                deque(player.play(episode), maxlen=0)
        if not (player.has_checked_score or ("reward" not in self._unchecked and _has_rewards(episode))):
            raise RollbookError(
                "no step of it can be checked, since its observations and rewards were changed or not kept, and no "
                "monitor has reported its return; choose an episode that has ended above a RecordEpisodeStatistics"
            )
        return player.digest

    def _frames(self, env: Any, first: int, digest: int | None) -> Iterator[Any]:
        player, shape = Player(env, self._unchecked), None
        for episode in self._lane.episodes(first):
            for t, _ in enumerate(player.play(episode)):
                if episode.number == self._wanted:
                    frame = _frame(env, t)
                    if np.shape(frame) != (shape := np.shape(frame) if shape is None else shape):
                        raise RollbookError(
                            f"at step {t} its frames change their shape from {shape} to {np.shape(frame)}"
                        )
                    yield frame
        if digest not in (None, player.digest):
            raise Difference(f"between step 0 and step {t - 1}, two plays of the same actions differ from each other")


def _frame(env: Any, t: int) -> Any:
    try:
        frame = env.render()
        if frame is not None:
            return frame if isinstance(frame, str) else to_pixels(frame)
    except Exception as error:  # a renderer without a display may raise anything
        raise RollbookError(f"at step {t} its env could not draw itself ({error!r})") from error
    raise RollbookError(f'at step {t} its env drew nothing; make it with render_mode="rgb_array"')


def _has_rewards(episode: Episode) -> bool:
    return any(row.reward is not None for step in episode.steps for row in step.values())


def _without_spec(stream: dict[str, Any]) -> str:
    if stream.get("lanes", 1) > 1 and stream.get("env_id"):
        return (
            "its lanes are not on record as envs of their own. A vector env that steps them all itself cannot be "
            'played again one lane at a time; record make_vec(..., vectorization_mode="sync") instead'
        )
    return f"no Gymnasium spec of its env is on record; {MAKE}"


def _encode_gif(frames: Iterable[Array], fps: float, target: IO[bytes]) -> None:
    from PIL import Image

    images = (Image.fromarray(frame).convert("RGB") for frame in frames)
    # Browsers slow down a GIF whose frames are shorter than 20 ms.
    next(images).save(target, "GIF", save_all=True, append_images=images, duration=max(20, 1000 / fps), loop=0)

"""`Rollout.render`: finds a beginning from which the env repeats the episode, and takes its frames."""

import contextlib
import os
import random
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

import numpy as np

from rollbook._base.errors import RollbookError, warn
from rollbook._columns import codec
from rollbook._columns.column import Array
from rollbook._inspection.layers import is_named, layers
from rollbook._media.mp4 import encode_mp4, frame_rate, require_video
from rollbook._media.pixels import to_pixels
from rollbook._reading.episode_rows import EpisodeRows
from rollbook._reading.replay.likeness import are_alike, thumbnail
from rollbook._reading.replay.player import Difference, Player
from rollbook._reading.replay.record import Episode, Lane
from rollbook._reading.replay.spec import MAKE, Spec, lane_spec
from rollbook._reading.run_tables import RunTables

Make = Callable[[], Any]
_Result = TypeVar("_Result")
_Take = Callable[[Iterator[Any], float], _Result]  # is given the frames and their rate, and may be called again
# The envs and wrappers of these draw from no generator but the env's, or from one that its seed sets.
_KNOWN_PACKAGES = ("gymnasium.", "ale_py.", "stable_baselines3.")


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
    if make is not None and (not callable(make) or (hasattr(make, "step") and not isinstance(make, type))):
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
        if spec is not None and spec.is_vector:
            lane.share_starts()
        wrappers = spec.wrappers if spec else ()
        self._make, self._missing = make, list[str]()
        if make is not None:
            self._left_out = [wrapper for wrapper in wrappers if not wrapper.repeats]
        elif spec is not None:
            spec.registered()  # an env that is missing is the first thing to know
            self._left_out = spec.split_wrappers()[1]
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
                shared = _global_generators()
                with self._new_env(first) as env:
                    frames = self._confirmed(self._frames(env, first, expected), first, shared, _is_known(env))
                    return take(frames, frame_rate(getattr(env, "metadata", None)))
            except Difference as difference:
                differences.append(difference)
        cause = "It may use a generator other than np_random, or have changed since or during the run"
        if self._unknown:
            cause = f"Its wrappers {self._unknown} cannot be built from the record; {MAKE}"
        elif self._missing:
            cause = f"The env that make returns lacks the recorded wrappers {self._missing}"
        raise RollbookError(f"the env does not repeat it: {differences[0]}. {cause}") from differences[0].__cause__

    @contextlib.contextmanager
    def _new_env(self, first: int) -> Iterator[Any]:
        try:
            env = self._lane_of_vector(self._spec, first) if self._spec and self._spec.is_vector else self._single_env()
        except RollbookError:
            raise
        except Exception as error:  # a foreign env may raise anything
            raise RollbookError(f"its env could not be made ({error!r})") from error
        try:
            yield env
        finally:
            with contextlib.suppress(Exception):
                env.close()

    def _single_env(self) -> Any:
        env = self._spec.build() if self._spec and not self._make else cast(Make, self._make)()
        if not hasattr(env, "step") or _lanes_of(env) is not None:
            remedy = "; its .envs[0] is one" if hasattr(getattr(env, "unwrapped", None), "envs") else ""
            raise RollbookError(f"make must return the env of one lane, not a {type(env).__name__}{remedy}")
        self._missing = self._spec.missing_from(env) if self._spec and self._make else []
        if self._missing and not self._sees_obs:
            raise RollbookError(f"the env that make returns lacks the recorded wrappers {self._missing}")
        return env

    def _lane_of_vector(self, spec: Spec, first: int) -> Any:
        from rollbook._reading.replay.one_lane import OneLane

        lanes = self._lane.stream["lanes"]
        envs = self._make() if self._make else spec.build_vector(lanes)
        if _lanes_of(envs) != lanes:
            raise RollbookError(f"its lanes share a generator, so make must return the whole vector env of {lanes}")
        env = OneLane(envs, self._lane.number, self._lane.others(first))
        return env if self._make else spec.wrap(env, [one for one in spec.split_wrappers()[0] if not one.changes])

    def _confirmed(self, frames: Iterator[Any], first: int, shared: object, is_known: bool) -> Iterator[Any]:
        """An env with another generator, global or its own, may show what no observation has. A second play tells."""
        seen = []
        for frame in frames:
            seen.append(thumbnail(frame))
            yield frame
        if not is_known or _global_generators() != shared:
            with self._new_env(first) as env:
                for t, frame in enumerate(self._frames(env, first, None)):
                    if not are_alike(thumbnail(frame), seen[t]):
                        raise Difference(f"at step {t}, two plays of the same actions draw different frames")

    def _rehearse(self, first: int) -> int:
        with self._new_env(first) as env:
            player = Player(env, self._unchecked)
            for episode in self._lane.episodes(first):
                deque(player.play(episode), maxlen=0)
        if not (player.has_checked_score or ("reward" not in self._unchecked and _has_rewards(episode))):
            raise RollbookError(
                "no step of it can be checked, since its observations and rewards were changed or not kept, and no "
                "monitor has reported its return; choose an episode that has ended above a RecordEpisodeStatistics"
            )
        if not player.has_varied_rewards:
            warn(
                f"episode {self._wanted} can be checked only by its length, since its observations were changed or not "
                "kept, and its rewards are all equal. If its env was changed since or during the run, the frames are "
                "wrong; record beneath the wrappers of observations to rule that out"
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
        if getattr(env, "render_mode", "") is not None:
            raise RollbookError(f"at step {t} its env could not draw itself ({error!r})") from error
    raise RollbookError(f'at step {t} its env drew nothing; make it with render_mode="rgb_array"')


def _is_known(env: Any) -> bool:
    *above, base = layers(env)
    inner = layers(base.whole) if is_named(base, {"OneLane"}) else [base]
    return all(type(layer).__module__.startswith(_KNOWN_PACKAGES) for layer in (*above, *inner))


def _global_generators() -> object:
    return random.getstate(), codec.dumps(np.random.get_state(legacy=False))


def _lanes_of(env: Any) -> int | None:
    return getattr(getattr(env, "unwrapped", env), "num_envs", None)


def _has_rewards(episode: Episode) -> bool:
    return any(row.reward is not None for step in episode.steps for row in step.values())


def _without_spec(stream: dict[str, Any]) -> str:
    if stream.get("lanes", 1) > 1 and stream.get("env_id"):
        return (
            "no Gymnasium spec of its lanes is on record. A vector env that steps all its lanes itself cannot be made "
            'again and drawn; record make_vec(..., vectorization_mode="sync") instead. If each lane was an env of its '
            f"own, as in a run that an older Rollbook recorded, {MAKE}"
        )
    return f"no Gymnasium spec of its env is on record; {MAKE}"


def _encode_gif(frames: Iterable[Array], fps: float, target: IO[bytes]) -> None:
    from PIL import Image

    images = (Image.fromarray(frame).convert("RGB") for frame in frames)
    # Browsers slow down a GIF whose frames are shorter than 20 ms.
    next(images).save(target, "GIF", save_all=True, append_images=images, duration=max(20, 1000 / fps), loop=0)

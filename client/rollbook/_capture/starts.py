"""Keeps the rows of `starts`: the resets from which episodes can be played again.

Most resets need no row. A replay goes back to the latest one that has a seed or a generator's state, and plays forward
through the lane's actions. A sampled stream lacks those actions, so there each episode that is kept has its own row.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rollbook._capture.env_arguments import Arguments, copy_arguments
from rollbook._capture.recorder import BaseRecorder
from rollbook._capture.single_recorder import LONE_AGENT
from rollbook._capture.stream import Stream
from rollbook._columns import codec
from rollbook._episodes.block import Lives
from rollbook._episodes.events import Annotate
from rollbook._episodes.sampling import kept_lives
from rollbook._inspection.generators import State, generator_state, state_before_reset, stop_watching, watch_resets
from rollbook._inspection.layers import innermost
from rollbook._inspection.workers import SubEnvs, answer
from rollbook.v1 import rollouts_pb2

_STEPS_APART = 10_000  # in each lane. A replay takes seconds for so many, and a row costs as much as 20 quick steps
_BLOCK = 4096  # episodes whose sampling is worked out at once


@dataclass(slots=True)
class Start:
    lane: int
    seed: Any = None
    options: Arguments | None = None
    generator: State | None = None
    expected: int | None = None  # the keeper's count for its episode


class _Rows:
    """Sends one stream's rows. It must not refer to the recorder, whose stream ends when nothing else does."""

    def __init__(self, recorder: BaseRecorder) -> None:
        self.miscount = 0  # how far the latest episode's number was from the expected one
        self._outlet = recorder._writer.outlet
        self._number, self._options = recorder._stream_number, recorder._options
        self._sent = 0

    def is_kept(self, episode: int) -> bool:
        sample, sample_by = self._options.sample, self._options.sample_by
        return sample == 1 or _kept(sample, sample_by, self._number, episode // _BLOCK)[episode % _BLOCK]

    def send(self, start: Start, stream: str, episode: int) -> None:
        """On the background worker, once the episode has a number."""
        if start.expected is not None:
            self.miscount = episode - start.expected
        if not self.is_kept(episode):
            return
        row = rollouts_pb2.Start(stream=stream, episode=episode, index=self._sent)
        if isinstance(start.seed, (int, np.integer)) and 0 <= start.seed < 2**64:
            row.seed = int(start.seed)
        elif start.seed is not None:
            row.left_out.append("seed")
        if start.options is not None:
            options, left_out = start.options.without_secrets()
            row.options = codec.dumps(options, dtypes=True)
            row.left_out.extend(left_out)
        if start.generator is not None:
            row.generator = codec.dumps(start.generator)
        self._sent += 1
        self._outlet.send_message("starts", row)


class _Keeper:
    """To know which episodes a sampled stream will keep, it counts them as the background worker will."""

    def __init__(self, recorder: BaseRecorder) -> None:
        self._recorder = recorder
        self._is_on = recorder._options.sample > 0 and recorder._session.settings.mode != "disabled"
        self._is_sampled = recorder._options.sample < 1
        self._stream: Stream | None = None
        self._rows: _Rows | None = None
        self._episodes = 0  # that have had a step

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None, "_rows": None}

    def keep(self, starts: Iterable[Start]) -> None:
        """Call it once the recorder has been told of their resets."""
        recorder = self._recorder
        for start in starts:
            recorder._find_room()
            if recorder._stream is not self._stream or self._rows is None:
                self._stream, self._rows, self._episodes = recorder._stream, _Rows(recorder), 0
            recorder._add_event(Annotate(partial(self._rows.send, start), False, [start.lane]))

    @property
    def _is_new_stream(self) -> bool:
        stream = self._recorder._stream
        return stream is not self._stream or stream.retired

    def _will_be_kept(self, expected: int) -> bool:
        """Episodes beyond a lane's quota get no number, so with quotas it cannot tell."""
        rows = self._rows
        return rows is None or self._recorder._options.quotas is not None or rows.is_kept(expected + rows.miscount)


class Starts(_Keeper):
    """For one env, whose loop resets it."""

    def __init__(self, recorder: BaseRecorder) -> None:
        super().__init__(recorder)
        self._buffer: Any = None
        # By the buffer's count of calls: where the last reset left it, and when a row is due.
        self._reset_at = self._due = 0
        self._seed: Any = None  # of the last reset
        self._was_kept = False  # that reset

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_buffer": None}

    def before_reset(self, env: Any, seed: Any, options: Any) -> Sequence[Start]:
        """What to pass to `keep` afterwards, which is mostly nothing."""
        buffer = self._recorder._buffer
        calls = buffer.calls
        if self._reset_at < calls < self._due and options is None and buffer is self._buffer and buffer.room:
            self._reset_at, self._seed, self._was_kept = calls + 1, seed, False
            return ()
        return self._starts(env, seed, options, buffer) if self._is_on else ()

    def _starts(self, env: Any, seed: Any, options: Any, buffer: Any) -> Sequence[Start]:
        calls, is_new = buffer.calls, self._is_new_stream
        is_repeated = not is_new and buffer is self._buffer and calls <= self._reset_at
        self._episodes += not is_repeated
        is_due = self._will_be_kept(self._episodes) if self._is_sampled else calls >= self._due
        starts = [Start(0, self._seed)] if is_repeated and not self._was_kept else []
        self._reset_at, self._seed, self._buffer = calls + 1, seed, buffer
        copy = _copied(options)
        self._was_kept = is_new or is_repeated or is_due or copy is not None
        if not self._was_kept:
            return ()
        self._due = 0 if self._is_sampled else calls + _STEPS_APART
        generator = answer(generator_state, env) if seed is None else None
        return [*starts, Start(0, seed, copy, generator, 0 if is_new else self._episodes)]


class LaneStarts(_Keeper):
    """For a vector env whose lanes are envs of their own. The vector env resets them, unless the loop does."""

    def __init__(self, recorder: BaseRecorder, env: Any) -> None:
        super().__init__(recorder)
        self._sub_envs = SubEnvs(innermost(env))
        self._lanes = recorder._lanes
        self._is_on = self._is_on and recorder._spec is not None
        # Each question to Gymnasium's workers goes to all of them.
        self._apart = _STEPS_APART * (1 + self._lanes // 32 * self._sub_envs.are_in_workers)
        self.steps_left = (0 if self._is_sampled else self._apart) if self._is_on else sys.maxsize
        self._due: set[int] = set()  # the lanes whose next reset gets a row
        self._is_watching = False
        self._fresh: set[int] = set()  # those whose next step is the first of an episode
        self._ended: dict[int, Start | None] = {}  # those that the next step resets

    def __getstate__(self) -> dict[str, Any]:
        """Stable-Baselines3 pickles a `VecNormalize` without the env beneath it. The next reset finds one again."""
        return super().__getstate__() | {"_sub_envs": SubEnvs(None)}

    def before_reset(self, env: Any, seeds: Any, options: Any, mask: Any = None) -> Sequence[Start]:
        """What to pass to `keep` afterwards. `seeds` and `options` are one for all, or lists with one for each lane."""
        if (base := innermost(env)) is not self._sub_envs.base:
            self._sub_envs, self._is_watching = SubEnvs(base), False
        return (self._is_on and answer(lambda _: self._starts(seeds, options, mask), None)) or ()

    def after_step(self, terminated: Any, truncated: Any) -> None:
        """The adapter counts `steps_left` down, and calls this while it is 0 or less. So most steps make no call."""
        try:
            ended = np.logical_or(terminated, truncated).nonzero()[0].tolist()
        except Exception:  # the recorder has warned of such flags
            return
        if ended or self._ended or self._fresh or not self._is_watching:
            self._look(ended)

    def _starts(self, seeds: Any, options: Any, mask: Any) -> list[Start]:
        lanes = range(self._lanes) if mask is None else np.flatnonzero(mask).tolist()
        if isinstance(seeds, (int, np.integer)):
            seeds = range(int(seeds), int(seeds) + self._lanes)
        if isinstance(options, Mapping):
            options = {name: value for name, value in options.items() if name != "reset_mask"}
        copies = list(map(_copied, options)) if isinstance(options, list) else [_copied(options)] * self._lanes
        starts = [Start(lane, None if seeds is None else seeds[lane], copies[lane]) for lane in lanes]
        # A loop that resets each lane as it ends does the work of autoreset, and needs as few rows.
        if mask is not None and not (self._is_sampled or self._is_new_stream):
            starts = [one for one in starts if one.lane in self._due or one.seed is not None or one.options]
        self._read_states([start for start in starts if start.seed is None], generator_state)
        self._ended = {lane: start for lane, start in self._ended.items() if lane not in lanes}
        self._fresh.update(lanes if self._is_sampled else ())
        if mask is not None:
            self._due.difference_update(lanes)
        return starts

    def _look(self, ended: list[int]) -> None:
        mode = self._recorder._autoreset
        if not self._is_watching:
            self._is_watching, self._due = True, set(range(self._lanes))
            if mode == "same_step":
                self._sub_envs.ask(watch_resets, range(self._lanes))
        self._episodes += len(self._fresh)
        self._fresh = set(self._ended)
        self.keep(start for start in self._ended.values() if start is not None)
        self._ended = {}
        if mode in ("same_step", "next_step"):
            starts = self._wanted(ended)
            if mode == "next_step":
                self._read_states(starts, generator_state)
                self._ended = dict.fromkeys(ended) | {start.lane: start for start in starts}
            else:
                self._read_states(starts, state_before_reset if self._is_sampled else stop_watching)
                self._fresh = set(ended)
                self.keep(starts)
        if not (self._is_sampled or self._due or self._ended):
            self._is_watching, self.steps_left = False, self._apart

    def _wanted(self, ended: list[int]) -> list[Start]:
        if self._is_sampled:
            numbered = enumerate(ended, self._episodes + len(self._fresh))
            return [Start(lane, expected=number) for number, lane in numbered if self._will_be_kept(number)]
        starts = [Start(lane) for lane in ended if lane in self._due]
        self._due.difference_update(ended)
        return starts

    def _read_states(self, starts: list[Start], question: Any) -> None:
        if starts:
            for start, state in zip(starts, self._sub_envs.ask(question, [one.lane for one in starts]), strict=True):
                start.generator = state


def _copied(options: Any) -> Arguments | None:
    if options is None or (type(options) is dict and not options):
        return None
    copy: Arguments = answer(copy_arguments, options) or Arguments({}, ["all"])
    return copy


@lru_cache(maxsize=64)
def _kept(sample: float, sample_by: str, stream_number: int, block: int) -> list[bool]:
    episodes, zeros = np.arange(_BLOCK) + block * _BLOCK, np.zeros(_BLOCK, np.int64)
    lives = Lives([LONE_AGENT], zeros, episodes, zeros, zeros)
    kept: list[bool] = kept_lives(sample, sample_by, stream_number, lives).tolist()
    return kept

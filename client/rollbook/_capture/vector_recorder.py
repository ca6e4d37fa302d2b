"""The recorder for many lanes at once."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rollbook._base.arguments import check_flag, check_text
from rollbook._base.problems import Complaints, Problems
from rollbook._capture import blocks
from rollbook._capture.autoreset import FINAL_INFO_KEY, FINAL_OBS_KEYS, NEXT_STEP_WARNING, may_reset_next, weigh
from rollbook._capture.blocks import BlockCopier, StepBlock
from rollbook._capture.buffer_reader import LaneReader
from rollbook._capture.recorder import BaseRecorder, bits
from rollbook._capture.row_layout import RowLayout, vector_layout
from rollbook._capture.single_recorder import LONE_AGENT
from rollbook._capture.sizes import size_of
from rollbook._columns import codec
from rollbook._columns.batched import Each, Shape, each_row
from rollbook._columns.column import Array
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.events import LOST_REWARD, Autoreset, Call, Observe, Reset, VectorStep
from rollbook._episodes.flags import fitted
from rollbook._episodes.infos import MONITOR_KEY
from rollbook._episodes.lanes import LaneSetup, LaneSplitter
from rollbook._episodes.options import Options, check_autoreset
from rollbook._writer.clock import Clock
from rollbook._writer.session import Session

_FEWEST_BLOCK_STEPS = (
    32  # fewer cost less as single steps, which are split into episodes together with their neighbours
)
_FLAGS_AND_INFO = bits("terminated", "truncated", "info")


class VectorRecorder(BaseRecorder):
    """Records arrays shaped `(lanes, ...)`, or `(lanes, agents, ...)`. `Run.vector_recorder` makes it.

    A dict or a tuple holds such an array in each entry; a list holds a value for each lane; a scalar is everyone's.
    """

    def __init__(
        self,
        session: Session,
        options: Options,
        env: Any,
        lanes: int,
        agents: Iterable[Hashable] | None,
        autoreset: str | None,
        team_rewards: bool,
    ) -> None:
        ids = [LONE_AGENT] if agents is None else _agent_ids(agents)
        options = replace(options, teams=options.teams.fixed(ids))
        names, teams = (
            [check_text(codec.id_text(agent), "an agent's id") for agent in ids],
            list(map(options.teams.of, ids)),
        )
        self._autoreset = check_autoreset(autoreset)
        self._waiting: Array | None = None  # the lanes that have ended, and whose next step will settle that mode
        self._setup = LaneSetup(lanes, names, teams, autoreset, options.quotas, is_inferred=autoreset is None)
        self._shape = Shape(lanes, None if agents is None else len(ids))
        self._lanes, self._lives_per_episode = lanes, len(ids)
        self._team_of_agent: Array | None = None
        if check_flag(team_rewards, "team_rewards"):
            if None in teams:
                raise ValueError(f"team_rewards needs every agent in a team; put {ids[teams.index(None)]!r} in teams=")
            self._team_of_agent = np.array([options.teams.names.index(team or "") for team in teams])
        self._has_stepped = False
        self._no_flags = np.zeros((lanes, len(ids)), bool)
        self._reward_width = len(options.teams.names) if team_rewards else len(ids)
        super().__init__(session, options, env, LaneReader(self._shape))
        if self._info_keys is not None:
            self._info_keys |= {FINAL_INFO_KEY, *(FINAL_OBS_KEYS if options.obs else ())}
            self._info_keys |= {f"_{key}" for key in self._info_keys}

    @property
    def lanes(self) -> int:
        return self._lanes

    @property
    def autoreset(self) -> str | None:
        """The mode, once it has been named or settled."""
        return self._autoreset

    def reset(
        self,
        obs: Any,
        info: Any = None,
        *,
        seed: int | Sequence[int | None] | None = None,
        mask: Any = None,
        forgotten: Array | None = None,
    ) -> None:
        """Start an episode in every lane, or in those of `mask`. One that is still open ends, as in `Recorder.reset`.

        `obs` covers all lanes. A single `seed` is lane 0's, and the others count up from it, as in Gymnasium.
        `forgotten` is as for `Recorder.reset`, with a row for each lane.
        """
        try:
            mask = None if mask is None else self._lane_mask(mask, "mask")
        except ValueError as error:
            self._of_call.lost(str(error))
            return
        if self._waiting is not None and (mask is None or (mask & self._waiting).any()):
            self._stop_waiting()
        if mask is None and self._has_stepped and self._options.quotas is not None:
            self._has_stepped = False
            self._begin_stream(Reset(forgotten=forgotten))
        info = self._batched_infos(self._copy_infos(info))
        self._add(bits("info"), Call(Reset(self._seeds(seed), mask, forgotten), obs=self._kept_obs(obs), info=info))
        self._may_be_done = True

    def step(
        self,
        action: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any = False,
        info: Any = None,
        *,
        active: Any = None,
        final_obs: Any = None,
    ) -> None:
        """Record a step of every lane, or of those that are `active`. Everything is copied before this returns.

        Args:
            obs: The observations that followed. With `autoreset="same_step"`, that of a lane which has just ended
                starts its next episode.
            reward: For each lane, or lane and agent; with `team_rewards`, for each lane and team.
            terminated, truncated: For each lane, or lane and agent. A lane ends when all its agents have a flag.
            info: A dict of arrays with optional `_key` masks, or a list of dicts.
            final_obs: With `autoreset="same_step"`, the last observations of the lanes that end. Without it, or
                its like in `info`, they are null.
        """
        self._has_stepped = True
        if active is None and final_obs is None and self._waiting is None:
            unfit = self._buffer.add(0, None, action, obs, reward, terminated, truncated, info)
            if not unfit or not self._retry(unfit, Call(None, action, obs, reward, terminated, truncated, info)):
                return
        self._find_room()
        aside, may_be_next = _FLAGS_AND_INFO, self._autoreset is None and may_reset_next(truncated, info, final_obs)
        terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        active = None if active is None else self._active(active)
        if self._autoreset is None:
            aside, reward = aside | bits("reward"), self._rewards(reward)
            self._weigh(may_be_next, terminated | truncated, reward, active)
        info, reset_info = self._copy_infos(info), None
        if final_obs is not None:
            is_needed = self._keeps_obs and (terminated.any() or truncated.any())
            final_obs = self._copy(final_obs, self._of_obs) if is_needed else None
        if info:
            given = _pop_final_obs(info)
            final_obs = given if final_obs is None and self._keeps_obs else final_obs
            if any(FINAL_INFO_KEY in each for each in ([info] if type(info) is dict else info) if each):
                info, reset_info = self._split_final_info(info, (terminated | truncated).all(axis=1))
        event = None
        if active is not None or final_obs is not None or reset_info is not None:
            event = VectorStep(active, self._shaped(final_obs, self._of_obs), self._batched_infos(reset_info))
            self._advance(self._tick * (self._lanes if active is None else int(np.count_nonzero(active))))
        self._add(
            aside, Call(event, action, self._kept_obs(obs), reward, terminated, truncated, self._batched_infos(info))
        )
        if self._options.quotas is not None and (terminated.any() or truncated.any()):
            self._may_be_done = True

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        last_obs: Any,
        final_obs: Any = None,
        info: Any = None,
    ) -> None:
        """Record a block of steps shaped `(T, lanes, ...)`, as a rollout buffer or a jitted scan holds it.

        It needs no `reset`, and episodes go on from block to block. Everything is copied before this returns.

        Args:
            obs: The observations that were acted on, unlike those of `step`.
            last_obs: Those that followed the last step, shaped `(lanes, ...)`.
            final_obs: As for `step`, for each step. It is read only where a lane ends.
            info: A dict of such blocks, or a list with each step's info.
        """
        lengths = [blocks.block_length(value) for value in (terminated, reward, action, obs, truncated)]
        given = [length for length in lengths if length is not None]
        if not given:
            self._of_call.lost("extend was given no array, and needs them shaped (T, lanes, ...)")
            return
        length = max(given, key=given.count)
        obs, last_obs, may_be_next = (
            self._kept_obs(obs),
            self._kept_obs(last_obs),
            may_reset_next(truncated, info, final_obs),
        )
        if length >= _FEWEST_BLOCK_STEPS:
            copy = partial(self._block_copier().copy, steps=length, final_obs=self._kept_obs(final_obs), info=info)
            try:
                block = copy(obs, action, reward, terminated, truncated)
            except Exception:  # whatever a foreign array raises. Step by step, each wrong value gets its own warning
                pass
            else:
                block.last_obs = self._own_copy("obs", last_obs)
                self._add_block(block, may_be_next)
                return

        def by_step(block: Any, complaints: Complaints, lost: Any = None) -> list[Any]:
            try:
                return blocks.by_step(block, length)
            except Exception as error:  # whatever a foreign array raises
                complaints.lost(str(error))
                return [lost] * length

        first, *following = *by_step(obs, self._of_obs), last_obs
        steps = zip(
            by_step(action, self._of_action),
            following,
            by_step(reward, self._of_reward, LOST_REWARD),
            by_step(terminated, self._of_flag),
            by_step(truncated, self._of_flag),
            by_step(info, self._of_info),
            by_step(final_obs, self._of_obs),
            strict=True,
        )
        if length and self._keeps_obs:
            self._add(0, Call(Observe(), obs=first))
        for *arguments, finals in steps:
            self.step(*arguments, final_obs=finals)

    def feed(self, source: Callable[[Callable[..., None], bool], Mapping[str, Any] | None]) -> None:
        """Have Rollbook fetch this stream's steps itself, for an adapter that gathers them more cheaply than `step`.

        The background worker calls `source(note_loss, is_last)` for each batch, and a last time as the stream ends. It
        returns None, or the arguments of `extend` by name, made of arrays. With them may come `has_obs`, a mask of the
        steps whose observation is known. The recorder needs an `autoreset` mode, and `source` must not refer to it.
        """
        if self._autoreset is None:
            raise ValueError("a recorder that is fed cannot settle its autoreset mode; pass autoreset=")
        self._find_room()
        self._stream.feed = partial(_fetched_block, source, self._block_copier(), self._clock, self._session.problems)

    def annotate(
        self,
        *,
        params: Mapping[Any, Any] | None = None,
        repeat: int | None = None,
        env_config: Any = None,
        metrics: Mapping[Any, Any] | None = None,
        win: bool | None = None,
        team_ranking: Sequence[int] | None = None,
        ended: bool = False,
        lane: int | None = None,
    ) -> None:
        """As `Recorder.annotate`, for the episode of one `lane`, or of each."""
        if lane is not None and not (isinstance(lane, (int, np.integer)) and 0 <= lane < self._lanes):
            message = f"annotate was given lane={lane!r}, and the lanes are 0 to {self._lanes - 1}; it is not recorded"
            self._session.problems.lose("annotations", message)
            return
        lanes = range(self._lanes) if lane is None else [int(lane)]
        self._annotate(lanes, params, repeat, env_config, metrics, win, team_ranking, ended)

    def _new_splitter(self, accumulator: Accumulator) -> LaneSplitter:
        setup = replace(self._setup, autoreset=self._autoreset)
        return LaneSplitter(setup, accumulator, self._session.problems, self._stream.position)

    def _layout_for(self, step: Call) -> RowLayout:
        # Each end has to be looked at while the mode is unknown, and for `done`.
        takes_ends = self._autoreset is not None and self._options.quotas is None
        step = step if self._team_of_agent is None else step._replace(reward=None)
        return vector_layout(step, self._shape, self._keeps_obs, self._info_keys, takes_ends)

    def _own_copy(self, field: str, value: Any) -> Any:
        if field == "reward":
            return self._rewards(value)
        complaints = self._of_obs if field == "obs" else self._of_action
        return self._shaped(self._copy(value, complaints), complaints)

    def _cut_off(self, forgotten: Array | None = None) -> None:
        if self._waiting is not None:
            self._stop_waiting()
        super()._cut_off(forgotten)

    def _weigh(self, may_be_next: bool, flags: Array, reward: Any, active: Array | None) -> None:
        """Settle the autoreset mode if these steps can. Their values are batched, and not in the buffer yet."""
        if self._waiting is None and not flags.any():
            return
        flags = flags.reshape(-1, *self._no_flags.shape)
        rewards = np.array(reward.values if isinstance(reward, Each) else reward, np.float64)
        rewards = np.broadcast_to(rewards, flags.size).reshape(flags.shape)
        mode, waiting = weigh(self._waiting, may_be_next, flags, rewards, active)
        if mode is not None or (waiting is not None and self._waiting is None):
            self._stream.add_event(Autoreset(mode))
        self._autoreset, self._waiting = mode, waiting
        if mode is not None:
            self._learn_again()
        if mode == "next_step":
            self._session.problems.notice(NEXT_STEP_WARNING)

    def _stop_waiting(self) -> None:
        """The loop did not step on from an end. That end is recorded as `same_step`, and a later one may tell more."""
        if not self._stream.retired:
            self._stream.add_event(Autoreset("same_step"))
        self._waiting = None

    def _block_copier(self) -> BlockCopier:
        ticks = self._tick * self._lanes
        return BlockCopier(self._shape, ticks, self._info_keys, self._team_of_agent, self._reward_width)

    def _add_block(self, block: StepBlock, may_be_next: bool) -> None:
        self._find_room()
        if self._autoreset is None:
            self._weigh(may_be_next, block.terminated | block.truncated, block.values["reward"], None)
        self._advance(block.ticks * block.steps)
        self._add_event(block)
        self._stream.position = block.position()
        self._has_stepped = self._may_be_done = True
        size, _ = size_of([block.obs, block.values, block.final_obs, block.terminated])
        self._pacer.after_block(self._writer, self._stream, size)

    def _shaped(self, copied: Any, complaints: Complaints) -> Any:
        try:
            return self._shape.values(copied)
        except ValueError as error:
            complaints.lost(str(error))
            return None

    def _copy_infos(self, info: Any) -> Any:
        if info is None or (type(info) is dict and not info):
            return None
        if isinstance(info, (list, tuple)) or (isinstance(info, np.ndarray) and info.ndim):
            return [None if lane is None else self._copy_info(lane) for lane in info]
        return self._copy_info(info)

    def _batched_infos(self, copied: Any) -> Any:
        try:
            return self._shape.infos(copied) if copied else None
        except ValueError as error:
            self._of_info.lost(str(error))
            return None

    def _split_final_info(self, info: dict[Any, Any] | list[Any], ended: Array) -> tuple[Any, Any]:
        """The infos of the step, and those of the resets that followed it in the lanes that have ended."""
        if isinstance(info, dict):
            info = each_row(Shape(self._lanes).infos(info), self._lanes, info=True)
        elif len(info) != self._lanes:
            return info, None
        steps = [lane or {} for lane in info]
        finals = [lane.pop(FINAL_INFO_KEY, None) for lane in steps]
        resets: list[Any] = [None] * self._lanes
        for lane in np.flatnonzero(ended).tolist():
            resets[lane], steps[lane] = steps[lane], finals[lane] if type(finals[lane]) is dict else {}
            if type(resets[lane].get(MONITOR_KEY)) is dict:  # from a monitor above the env's own resetting
                steps[lane][MONITOR_KEY] = resets[lane].pop(MONITOR_KEY)
        return steps, resets

    def _flags(self, flags: Any, name: str) -> Array:
        if flags is False or flags is None:
            return self._no_flags
        if type(flags) is np.ndarray and flags.shape == self._shape.leading and flags.dtype == bool:
            return flags.reshape(self._no_flags.shape).copy()
        try:
            return fitted(flags, bool, (self._lanes, self._lives_per_episode), name)
        except ValueError as error:
            self._of_flag.lost(str(error))
            return self._no_flags

    def _active(self, active: Any) -> Array | None:
        try:
            return self._lane_mask(active, "active")
        except ValueError as error:
            self._session.problems.lose("lane masks", f"{error}; every lane was taken as active")
            return None

    def _lane_mask(self, mask: Any, name: str) -> Array:
        return fitted(mask, bool, (self._lanes, 1), name)[:, 0]

    def _rewards(self, reward: Any) -> Any:
        if reward is None:
            return None
        teams, shape = self._team_of_agent, (self._lanes, self._reward_width)
        has_gaps = type(reward) in (list, tuple) or getattr(reward, "dtype", None) == np.dtype(object)
        try:
            rewards = fitted(reward, np.float64, shape, "it")
            missing = fitted(np.equal(np.array(reward, object), None), bool, shape, "it") if has_gaps else None  # type: ignore[call-overload]
        except ValueError as error:
            self._of_reward.lost(str(error))
            return np.full(self._no_flags.size, LOST_REWARD)
        if missing is not None and missing.any():
            rewards = np.where(missing, None, rewards)  # type: ignore[call-overload]
        rows = (rewards if teams is None else rewards[:, teams]).ravel()
        return Each(rows.tolist()) if rows.dtype == object else rows

    def _seeds(self, seed: Any) -> list[int | None] | None:
        if isinstance(seed, (int, np.integer)):
            seed = range(int(seed), int(seed) + self._lanes)
        if (isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0) and len(seed) == self._lanes:
            return list(map(self._seed, seed))
        self._seed(seed)
        return None


def _fetched_block(
    source: Callable[..., Mapping[str, Any] | None],
    copier: BlockCopier,
    clock: Clock,
    problems: Problems,
    is_last: bool,
) -> StepBlock | None:
    try:
        if not (given := dict(source(problems.lose, is_last) or ())):
            return None
        last_obs = given.pop("last_obs")
        block = copier.copy(**given, steps=len(given["terminated"]))
        block.last_obs = copier.shape.values(last_obs)
    except Exception as error:  # the source is an adapter's, and the other streams go on
        problems.lose("blocks of steps", f"steps that were fed to a recorder were not recorded, because of {error!r}")
        return None
    clock.cell[0] += block.ticks * block.steps
    return block


def _agent_ids(agents: Any) -> list[Hashable]:
    if isinstance(agents, (str, bytes)) or not isinstance(agents, Iterable):
        raise TypeError(f"agents must be a list of agent ids, not {agents!r}; for n agents, pass list(range(n))")
    ids = list(agents)
    if not ids or len(set(map(codec.id_text, ids))) < len(ids):
        raise ValueError(f"agents must have at least one id, and none twice, not {ids!r}")
    return ids


def _pop_final_obs(info: dict[Any, Any] | list[dict[Any, Any] | None]) -> Any:
    """Take final observations out of copied infos, where they do not belong."""
    found = None
    for key in FINAL_OBS_KEYS:
        if isinstance(info, dict):
            info.pop(f"_{key}", None)
            found = info.pop(key, found)
        elif any(lane and key in lane for lane in info):
            found = [lane.pop(key, None) if lane else None for lane in info]
    return found

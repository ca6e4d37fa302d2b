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
from rollbook._capture.batch_copier import BatchCopier
from rollbook._capture.blocks import StepBlock
from rollbook._capture.buffer_reader import LaneReader
from rollbook._capture.recorder import BaseRecorder, bits
from rollbook._capture.row_layout import RowLayout, layout_for
from rollbook._capture.single_recorder import LONE_AGENT
from rollbook._capture.sizes import size_of
from rollbook._columns import codec
from rollbook._columns.batched import Each, Shape
from rollbook._columns.column import Array
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.events import LOST_REWARD, Autoreset, Call, Observe, Position, Reset, VectorStep
from rollbook._episodes.lanes import LaneSetup, LaneSplitter
from rollbook._episodes.options import Options, check_autoreset
from rollbook._writer.clock import Clock
from rollbook._writer.session import Session

_FEWEST_BLOCK_STEPS = 32  # fewer cost less as single steps, which are split together with their neighbours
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
        super().__init__(session, options, env, LaneReader(self._shape))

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
            mask = None if mask is None else self._batch.lane_mask(mask, "mask")
        except ValueError as error:
            self._copy.of_call.lost(str(error))
            return
        if self._waiting is not None and (mask is None or (mask & self._waiting).any()):
            self._stop_waiting()
        if mask is None and self._extras is not None:
            self._discard_extras()
        if mask is None and self._has_stepped and self._options.quotas is not None:
            self._has_stepped = False
            self._begin_stream(Reset(forgotten=forgotten))
        info = self._batch.infos(info)
        self._add(
            bits("info"), Call(Reset(self._batch.seeds(seed), mask, forgotten), obs=self._kept_obs(obs), info=info)
        )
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
            reward: For each lane, or lane and agent; with `team_rewards`, for each lane and team. A further
                axis makes each reward a vector.
            terminated, truncated: For each lane, or lane and agent. A lane ends when all its agents have a flag.
            info: A dict of arrays with optional `_key` masks, or a list of dicts.
            final_obs: With `autoreset="same_step"`, the last observations of the lanes that end. Without it, or
                its like in `info`, they are null.
        """
        self._has_stepped, extras, self._extras = True, self._extras, None
        if active is None and final_obs is None and self._waiting is None:
            given = (None, action, obs, reward, terminated, truncated, info, extras)
            if not (unfit := self._buffer.add(0, *given)) or not self._retry(unfit, Call(*given)):
                return
        self._find_room()
        batch, aside, event = self._batch, _FLAGS_AND_INFO, None
        ends = batch.flags(terminated, "terminated"), batch.flags(truncated, "truncated")
        flags, active = ends[0] | ends[1], None if active is None else batch.active(active)
        has_ends = bool(np.count_nonzero(flags))
        if self._autoreset is None:
            aside, reward = aside | bits("reward"), batch.rewards(reward)
            self._weigh(may_reset_next(truncated, info, final_obs), flags, reward, active)
        info, reset_info, final_in_info = batch.step_infos(info, flags)
        final_obs = self._kept_obs(final_in_info if final_obs is None or not has_ends else final_obs)
        if active is not None or final_obs is not None or reset_info is not None:
            event = VectorStep(active, batch.obs(final_obs), reset_info)
            self._advance(self._tick * (self._lanes if active is None else int(np.count_nonzero(active))))
        self._add(aside, Call(event, action, self._kept_obs(obs), reward, *ends, info, extras))
        self._may_be_done |= has_ends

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
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Record a block of steps shaped `(T, lanes, ...)`, as a rollout buffer or a jitted scan holds it.

        It needs no `reset`, and episodes go on from block to block. Everything is copied before this returns.

        Args:
            obs: The observations that were acted on, unlike those of `step`.
            last_obs: Those that followed the last step, shaped `(lanes, ...)`.
            final_obs: As for `step`, for each step. It is read only where a lane ends.
            info: A dict of such blocks, or a list with each step's info.
            extras: A dict of blocks, with what `attach` takes for each step.
        """
        lengths = [blocks.block_length(value) for value in (terminated, reward, action, obs, truncated)]
        given = [length for length in lengths if length is not None]
        if not given:
            self._copy.of_call.lost("extend was given no array, and needs them shaped (T, lanes, ...)")
            return
        length = max(given, key=given.count)
        obs, last_obs, finals = map(self._kept_obs, (obs, last_obs, final_obs))
        if length >= _FEWEST_BLOCK_STEPS and self._extras is None:
            values = (obs, action, reward, terminated, truncated)
            try:
                block = blocks.copy_block(
                    self._batch, self._ticks, *values, steps=length, final_obs=finals, info=info, extras=extras
                )
            except Exception:  # whatever a foreign array raises. Step by step, each wrong value gets its own warning
                pass
            else:
                block.last_obs = self._batch.obs(last_obs)
                self._add_block(block, may_reset_next(truncated, info, final_obs))
                return

        def by_step(block: Any, complaints: Complaints, lost: Any = None) -> list[Any]:
            try:
                return blocks.by_step(block, length)
            except Exception as error:  # whatever a foreign array raises
                complaints.lost(str(error))
                return [lost] * length

        def by_step_and_key(block: Any, complaints: Complaints) -> list[Any]:
            """A key whose block is wrong costs only itself."""
            if not isinstance(block, Mapping):
                return by_step(block, complaints)
            parts = {}
            for key, part in block.items():
                try:
                    parts[key] = blocks.by_step(part, length)
                except Exception as error:  # whatever a foreign array raises
                    complaints.lost(f"for {key!r}, {error}")
            return by_step(parts, complaints)

        first, *following = *by_step(obs, self._copy.of_obs), last_obs
        steps = zip(
            by_step(action, self._copy.of_action),
            following,
            by_step(reward, self._copy.of_reward, LOST_REWARD),
            by_step(terminated, self._copy.of_flag),
            by_step(truncated, self._copy.of_flag),
            by_step_and_key(info, self._copy.of_info),
            by_step(final_obs, self._copy.of_obs),
            by_step_and_key(extras, self._copy.of_extras),
            strict=True,
        )
        if length and self._keeps_obs:
            self._add(0, Call(Observe(), obs=first))
        for *arguments, final, attached in steps:
            if attached is not None:
                self._extras = (self._extras or {}) | (self._copy.extras(attached) or {}) or None
            self.step(*arguments, final_obs=final)

    def feed(self, source: Callable[[Callable[..., None], bool], Mapping[str, Any] | None]) -> None:
        """Have Rollbook fetch this stream's steps itself, for an adapter that gathers them more cheaply than `step`.

        The background worker calls `source(note_loss, is_last)` for each batch, and a last time as the stream ends. It
        returns None, or the arguments of `extend` by name, made of arrays. With them may come `has_obs`, a mask of the
        steps whose observation is known. The recorder needs an `autoreset` mode, and `source` must not refer to it.
        """
        if self._autoreset is None:
            raise ValueError("a recorder that is fed cannot settle its autoreset mode; pass autoreset=")
        self._find_room()
        self._stream.feed = partial(
            _fetched_block, source, self._batch, self._ticks, self._clock, self._session.problems
        )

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
        given = {"params": params, "repeat": repeat, "env_config": env_config, "metrics": metrics}
        self._annotate(lanes, ended, **given, win=win, team_ranking=team_ranking)

    def _kept_info_keys(self, wanted: frozenset[Hashable]) -> frozenset[Hashable]:
        """A vector env's infos also have what a reset replaced, and a mask for each key."""
        keys = super()._kept_info_keys(wanted) | {FINAL_INFO_KEY, *(FINAL_OBS_KEYS if self._keeps_obs else ())}
        return keys | {f"_{key}" for key in keys}

    def _join(self, session: Session, position: Position | None) -> None:
        super()._join(session, position)
        self._batch = batch = BatchCopier(self._copy, self._shape, self._team_of_agent, len(self._options.teams.names))
        self._copiers = {"action": batch.action, "obs": batch.obs, "reward": batch.rewards, "extras": batch.extras}

    def _new_splitter(self, accumulator: Accumulator) -> LaneSplitter:
        setup = replace(self._setup, autoreset=self._autoreset)
        return LaneSplitter(setup, accumulator, self._session.problems, self._stream.position)

    def _layout_for(self, step: Call) -> RowLayout:
        # Each end has to be looked at while the mode is unknown, and for `done`.
        takes_ends = self._autoreset is not None and self._options.quotas is None
        step = step if self._team_of_agent is None else step._replace(reward=None)
        return layout_for(step, self._shape, self._keeps_obs, self._info_keys, takes_ends)

    def _cut_off(self, forgotten: Array | None = None) -> None:
        if self._waiting is not None:
            self._stop_waiting()
        super()._cut_off(forgotten)

    def _weigh(self, may_be_next: bool, flags: Array, reward: Any, active: Array | None) -> None:
        """Settle the autoreset mode if these steps can. Their values are batched, and not in the buffer yet."""
        if self._waiting is None and not flags.any():
            return
        flags = flags.reshape(-1, self._lanes, self._lives_per_episode)
        rewards = np.array(reward.values if isinstance(reward, Each) else reward, np.float64)
        rewards = np.fmax.reduce(np.abs(rewards), axis=1) if rewards.ndim > 1 else rewards  # of each vector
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


def _fetched_block(
    source: Callable[..., Mapping[str, Any] | None],
    batch: BatchCopier,
    ticks: int,
    clock: Clock,
    problems: Problems,
    is_last: bool,
) -> StepBlock | None:
    try:
        if not (given := dict(source(problems.lose, is_last) or ())):
            return None
        last_obs = given.pop("last_obs")
        block = blocks.copy_block(batch, ticks, **given, steps=len(given["terminated"]))
        block.last_obs = batch.obs(last_obs)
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

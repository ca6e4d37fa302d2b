"""The recorder for many lanes at once."""

import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollbook._base.arguments import check_flag, check_text
from rollbook._base.problems import Complaints
from rollbook._capture import buffers
from rollbook._capture.autoreset import FINAL_INFO_KEY, FINAL_OBS_KEYS, NEXT_STEP_WARNING, may_reset_next, weigh
from rollbook._capture.pad import FIELDS, IS_COMPILED, Form, Pad
from rollbook._capture.recorder import BaseRecorder
from rollbook._capture.single_recorder import LONE_AGENT
from rollbook._capture.stream import Stream
from rollbook._columns import codec
from rollbook._columns.batched import Each, Shape, each_row
from rollbook._columns.column import Array
from rollbook._columns.infer import fits_an_array
from rollbook._columns.plain import as_array
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.flags import ALL, as_flag
from rollbook._episodes.infos import MONITOR_KEY
from rollbook._episodes.lanes import LaneSetup, LaneSplitter
from rollbook._episodes.options import EnvFacts, Options, check_autoreset
from rollbook._episodes.tape import LOST_REWARD, Autoreset, Observe, Reset, Steps, VectorStep, event_record
from rollbook._writer.session import Session

_BOOL, _FLOATS = np.dtype(bool), {np.dtype(np.float32), np.dtype(np.float64)}
_FEWEST_BLOCK_STEPS = 32  # fewer cost less as single steps, which share one translation with their neighbours


class VectorRecorder(BaseRecorder):
    """Records arrays shaped `(lanes, ...)`, or `(lanes, agents, ...)`. `Run.vector_recorder` makes it.

    A dict or a tuple holds such an array in each entry; a list holds a value for each lane; a scalar is everyone's.
    """

    def __init__(
        self,
        session: Session,
        options: Options,
        facts: EnvFacts,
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
        self._setup = LaneSetup(lanes, names, teams, autoreset, None, options.quotas, is_inferred=autoreset is None)
        self._shape = Shape(lanes, None if agents is None else len(ids))
        self._lanes, self._lives_per_episode = lanes, len(ids)
        self._team_of_agent: Array | None = None
        if check_flag(team_rewards, "team_rewards"):
            if None in teams:
                raise ValueError(f"team_rewards needs every agent in a team; put {ids[teams.index(None)]!r} in teams=")
            self._team_of_agent = np.array([options.teams.names.index(team or "") for team in teams])
        self._has_stepped = False
        # The shape of flags and rewards that need only be copied, and the flags of a step that was given none.
        self._usual_shape = None if team_rewards else self._shape.leading
        self._no_flags = np.zeros((lanes, len(ids)), bool)
        self._step_forms: tuple[Form, ...] = ()
        self._batched_forms: set[Form] = set()  # of arrays that are batched as they are
        super().__init__(session, options, facts)
        if self._info_keys is not None:
            self._info_keys |= {FINAL_INFO_KEY, *(FINAL_OBS_KEYS if options.obs else ())}
            self._info_keys |= {f"_{key}" for key in self._info_keys}

    def reset(
        self, obs: Any, info: Any = None, *, seed: int | Sequence[int | None] | None = None, mask: Any = None
    ) -> None:
        """Start an episode in every lane, or in those of `mask`. One that is still open ends, as in `Recorder.reset`.

        `obs` covers all lanes. A single `seed` is lane 0's, and the others count up from it, as in Gymnasium.
        """
        self._reset(obs, info, seed, mask, None)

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
        stream = self._stream if self._stream.room > 0 else self._make_room()
        if IS_COMPILED and active is None and final_obs is None:
            is_usual = self._autoreset is not None or self._shows_nothing(terminated, truncated)
            if is_usual and stream.took_step(action, obs, reward, terminated, truncated, info):
                return
            if not self._step_forms:
                self._learn_forms(action, obs, reward, terminated, terminated if truncated is False else truncated)
        stream.room -= 1
        may_be_next = self._autoreset is None and may_reset_next(truncated, info, final_obs)
        terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        active = None if active is None else self._active(active)
        reward = self._rewards(reward)
        if self._autoreset is None:
            self._weigh(may_be_next, terminated | truncated, reward, active)
        ticks = self._tick * (self._lanes if active is None else int(np.count_nonzero(active)))
        self._clock.value += ticks  # with no call between reading and writing, at which another thread could step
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
        action = self._batched(action, self._of_action)
        obs = self._batched(obs, self._of_obs) if self._keeps_obs else None
        values = (action, obs, reward, terminated, truncated, self._batched_infos(info))
        stream.last = record = (event, *values, self._clock.value, time.time())
        stream.tape.extend(record)
        self._has_stepped = True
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
        lengths = [buffers.block_length(value) for value in (terminated, reward, action, obs, truncated)]
        given = [length for length in lengths if length is not None]
        if not given:
            self._of_call.lost("extend was given no array, and needs them shaped (T, lanes, ...)")
            return
        length = max(given, key=given.count)
        may_be_next = self._autoreset is None and may_reset_next(truncated, info, final_obs)
        if not self._keeps_obs:
            obs = None
        if length >= _FEWEST_BLOCK_STEPS:
            finals = final_obs if self._keeps_obs else None
            columns = self._as_columns(length, obs, action, reward, terminated, truncated, finals, info)
            if columns is not None:
                self._extend_by(length, columns, last_obs, may_be_next)
                return

        def by_step(block: Any, complaints: Complaints, lost: Any = None) -> list[Any]:
            try:
                return buffers.by_step(block, length)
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
            self._put(Observe(), self._batched(first, self._of_obs))
        for *arguments, finals in steps:
            self.step(*arguments, final_obs=finals)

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

    def _reset(self, obs: Any, info: Any, seed: Any, mask: Any, forgotten: Array | None) -> None:
        """`forgotten` is as in `Reset`."""
        try:
            mask = None if mask is None else self._lane_mask(mask, "mask")
        except ValueError as error:
            self._of_call.lost(str(error))
            return
        if self._waiting is not None and (mask is None or (mask & self._waiting).any()):
            self._stop_waiting()
        if mask is None and self._has_stepped and self._options.quotas is not None:
            self._begin_stream(forgotten)
        obs = self._batched(obs, self._of_obs) if self._keeps_obs else None
        info = self._batched_infos(self._copy_infos(info))
        self._stream.last = self._put(Reset(self._seeds(seed), mask, forgotten), obs, info)
        self._may_be_done = True

    def _begin_stream(self, forgotten: Array | None) -> None:
        """End this stream, as a reset of all lanes ends its episodes, and begin another."""
        if not self._stream.retired:
            self._mark(Reset(forgotten=forgotten))
            self._writer.close_stream(self._stream)
            self._stream.last, self._has_stepped = None, False
            self._attach()

    def _track(self, accumulator: Accumulator) -> LaneSplitter:
        setup = replace(self._setup, autoreset=self._autoreset)
        return LaneSplitter(setup, accumulator, self._session.problems, self._last_call())

    def _cut_off(self, forgotten: Array | None = None) -> None:
        if self._waiting is not None:
            self._stop_waiting()
        super()._cut_off(forgotten)

    def _shows_nothing(self, terminated: Any, truncated: Any) -> bool:
        """Whether a step surely says nothing about the autoreset mode."""
        if self._waiting is not None or type(terminated) is not np.ndarray or np.count_nonzero(terminated):
            return False
        return truncated is False or (type(truncated) is np.ndarray and not np.count_nonzero(truncated))

    def _weigh(self, may_be_next: bool, flags: Array, reward: Any, active: Array | None) -> None:
        """Settle the autoreset mode if these steps can. Their values are batched, and go on the tape after this."""
        if self._waiting is None and not flags.any():
            return
        flags = flags.reshape(-1, *self._no_flags.shape)
        rewards = np.array(reward.values if isinstance(reward, Each) else reward, np.float64)
        rewards = np.broadcast_to(rewards, flags.size).reshape(flags.shape)
        mode, waiting = weigh(self._waiting, may_be_next, flags, rewards, active)
        if mode is not None or (waiting is not None and self._waiting is None):
            self._mark(Autoreset(mode))
        self._autoreset, self._waiting = mode, waiting
        if mode == "next_step":
            self._session.problems.notice(NEXT_STEP_WARNING)

    def _stop_waiting(self) -> None:
        """The loop did not step on from an end. That end is recorded as `same_step`, and a later one may tell more."""
        if not self._stream.retired:
            self._mark(Autoreset("same_step"))
        self._waiting = None

    def _mark(self, mark: Autoreset | Reset) -> None:
        """As `_put`, and it never changes the stream, so it may come in the middle of a step."""
        self._stream.tape.extend(event_record(mark, self._clock.value, time.time()))

    def _open(self, pad: Pad) -> None:
        if pad.awaits_rows and self._step_forms:
            pad.open_rows(self._clock, self._tick * self._lanes, self._step_forms)

    def _learn_forms(self, *given: Any) -> None:
        """Take a step's `FIELDS` as the usual ones, if they are arrays that need only be copied."""
        if not self._keeps_obs or self._usual_shape is None or set(map(type, given)) != {np.ndarray}:
            return
        (_, _, reward, *flags), leading = given, self._usual_shape
        if reward.dtype in _FLOATS and all(flag.dtype == _BOOL for flag in flags):
            is_batched = all(array.shape[: len(leading)] == leading for array in given)
            has_one_each = all(array.shape == leading for array in (reward, *flags))
            if is_batched and has_one_each and all(fits_an_array(array.dtype, array.shape) for array in given):
                self._step_forms = tuple((array.dtype, array.shape) for array in given)

    def _as_call(self, row: Array) -> tuple[Any, ...]:
        action, obs, reward, terminated, truncated = (row[name][0].copy() for name in FIELDS)
        flags = (flag.reshape(self._no_flags.shape) for flag in (terminated, truncated))
        values = (self._shape.values(action), self._shape.values(obs), reward.ravel().astype(np.float64), *flags)
        return (None, *values, None, row["clock"].item(), row["time"].item())

    def _as_columns(
        self, length: int, obs: Any, action: Any, reward: Any, terminated: Any, truncated: Any, final: Any, info: Any
    ) -> dict[str, Any] | None:
        """Batched copies of a whole block, or None if it needs `step`, which also says what is wrong with a value."""
        lanes, agents, teams = self._lanes, self._lives_per_episode, self._team_of_agent

        def values(block: Any, steps: int) -> Any:
            return Shape(steps * lanes, self._shape.agents).values(buffers.as_lanes(block, steps, lanes))

        def numbers(block: Any, dtype: Any, width: int) -> Array:
            return _fitted(buffers.numbers_as_lanes(block, length, lanes), dtype, (length * lanes, width), "it")

        try:
            if info is not None:
                if type(info) is not dict or not info.keys().isdisjoint((FINAL_INFO_KEY, *FINAL_OBS_KEYS)):
                    return None
                kept = {key: part for key, part in info.items() if self._info_keys is None or key in self._info_keys}
                joined = buffers.as_lanes(kept or None, length, lanes)
                info = joined and Shape(length * lanes, self._shape.agents).infos(joined)
            if reward is not None:
                reward = numbers(reward, np.float64, agents if teams is None else len(self._options.teams.names))
                reward = (reward if teams is None else reward[:, teams]).ravel()
            return {
                "first_obs": values(buffers.steps_of(obs, slice(1)), 1),
                "obs": [(length - 1, values(buffers.steps_of(obs, slice(1, None)), length - 1))],
                "action": values(action, length),
                "reward": reward,
                "terminated": numbers(False if terminated is None else terminated, bool, agents),
                "truncated": numbers(False if truncated is None else truncated, bool, agents),
                "info": info,
                "final_obs": values(final, length),
            }
        except Exception:  # whatever a foreign array raises
            return None

    def _extend_by(self, length: int, columns: dict[str, Any], last_obs: Any, may_be_next: bool) -> None:
        first_obs = columns.pop("first_obs")
        last_obs = self._batched(last_obs, self._of_obs) if self._keeps_obs else None
        columns["obs"].append((1, last_obs))
        self._put(Observe(), first_obs)
        if self._autoreset is None:
            self._weigh(may_be_next, columns["terminated"] | columns["truncated"], columns["reward"], None)
        self._put_steps(self._stream, length, **columns)
        flags = (columns[name][-self._lanes :].copy() for name in ("terminated", "truncated"))
        self._stream.last = (None, None, last_obs, None, *flags, None, self._clock.value, time.time())
        self._has_stepped = self._may_be_done = True
        self._make_room_after(columns)

    def _put_steps(
        self,
        stream: Stream,
        count: int,
        *,
        action: Any,
        obs: list[tuple[int, Any]],
        reward: Array | None,
        terminated: Array,
        truncated: Array,
        info: Any,
        final_obs: Any,
    ) -> None:
        """Put a block on the tape, with its items as `Steps` describes them. It never waits, so a feed may call it."""
        event = Steps(count, self._tick * self._lanes, final_obs)
        ticks = event.ticks * count
        self._clock.value += ticks
        stream.tape.extend((event, action, obs, reward, terminated, truncated, info, self._clock.value, time.time()))

    def _batched(self, value: Any, complaints: Complaints) -> Any:
        if type(value) is not np.ndarray:
            return self._shaped(self._copy(value, complaints), complaints)
        if (form := (value.dtype, value.shape)) in self._batched_forms:
            return value.copy()
        batched = self._shaped(self._copy(value, complaints), complaints)
        if type(batched) is np.ndarray and (batched.dtype, batched.shape) == form and len(self._batched_forms) < 16:
            self._batched_forms.add(form)
        return batched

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
        if type(flags) is np.ndarray and flags.shape == self._usual_shape and flags.dtype is _BOOL:
            return flags.reshape(self._no_flags.shape).copy()
        try:
            return _fitted(flags, bool, (self._lanes, self._lives_per_episode), name)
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
        return _fitted(mask, bool, (self._lanes, 1), name)[:, 0]

    def _rewards(self, reward: Any) -> Any:
        if reward is None:
            return None
        if type(reward) is np.ndarray and reward.shape == self._usual_shape and reward.dtype in _FLOATS:
            return reward.ravel().astype(np.float64)
        teams = self._team_of_agent
        shape = (self._lanes, self._lives_per_episode if teams is None else len(self._options.teams.names))
        has_gaps = type(reward) in (list, tuple) or getattr(reward, "dtype", None) == np.dtype(object)
        try:
            rewards = _fitted(reward, np.float64, shape, "it")
            missing = _fitted(np.equal(np.array(reward, object), None), bool, shape, "it") if has_gaps else None  # type: ignore[call-overload]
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


def _agent_ids(agents: Any) -> list[Hashable]:
    if isinstance(agents, (str, bytes)) or not isinstance(agents, Iterable):
        raise TypeError(f"agents must be a list of agent ids, not {agents!r}; for n agents, pass list(range(n))")
    ids = list(agents)
    if not ids or len(set(map(codec.id_text, ids))) < len(ids):
        raise ValueError(f"agents must have at least one id, and none twice, not {ids!r}")
    return ids


def _fitted(value: Any, dtype: Any, shape: tuple[int, int], name: str) -> Array:
    """A copy of `value` in `shape`, from a scalar, from one for each lane, or from that shape."""
    if dtype is bool and isinstance(value, Mapping):  # as `as_flag` reads it, with a batch in each entry
        parts = [value[ALL]] if ALL in value else list(value.values()) or [False]
        every: Array = np.logical_and.reduce([_fitted(part, bool, shape, name) for part in parts])
        return every
    try:
        foreign = None if type(value) is np.ndarray else as_array(value)
        if np.iscomplexobj(value := value if foreign is None else foreign):
            raise ValueError("it is complex")
        array = np.array(value, None if dtype is bool else dtype)
        if dtype is bool:
            array = (np.vectorize(as_flag, [bool])(array) if array.dtype.kind in "OUS" else array).astype(bool)
    except Exception as error:  # whatever a foreign array raises
        raise ValueError(f"{name} is not an array of numbers ({error})") from None
    if array.size == shape[0] * shape[1] and (array.shape[:2] == shape or shape[1] == 1):
        return array.reshape(shape)
    if array.shape not in ((), shape[:1], (shape[0], 1)):
        wanted = f"({shape[0]},)" + (f" or {shape}" if shape[1] > 1 else "")
        raise ValueError(f"{name} has the shape {array.shape}, and must have {wanted}")
    return np.broadcast_to(array.reshape(-1, 1), shape).copy()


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

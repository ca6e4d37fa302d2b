"""What every recorder does: copy each call onto the tape, and leave all else to the sealing thread."""

import copy
import math
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rollbook._base import limits
from rollbook._base.arguments import as_number, as_step
from rollbook._base.errors import RollbookError
from rollbook._base.problems import Complaints
from rollbook._capture.pad import Pad
from rollbook._capture.sizes import size_of
from rollbook._capture.stream import Stream, Track
from rollbook._columns import codec
from rollbook._columns.column import Array
from rollbook._columns.plain import IMMUTABLE, plain, quick_copy
from rollbook._episodes import tape
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.flags import as_flag, as_win
from rollbook._episodes.games import Games
from rollbook._episodes.infos import RESULT_KEYS
from rollbook._episodes.options import EnvFacts, Options
from rollbook._episodes.summary import RunningSummary, Summary
from rollbook._writer.configs import annotated_config
from rollbook._writer.pacing import LOOK_SECONDS
from rollbook._writer.session import Session
from rollbook._writer.writer import Writer
from rollbook.v1 import rollouts_pb2, steps_pb2

_Self = TypeVar("_Self", bound="BaseRecorder")

_SEAL_BYTES = 3 * limits.MIB  # as recorded. Less would cost more for each step; more would not fit the cache
_MOST_ROOM = 2000  # calls between two looks at the backlog
_LEAST_TURN_SECONDS = 0.0025  # a loop that has run for less since its last look does not give way
_LARGE_CALL_BYTES = 16_384
_ENTRY_BYTES = 300  # what an entry of a dict or a list takes as Python objects, on the tape and while it is translated
_ENTRIES_SECONDS = 0.2  # enough to translate a batch of them. A loop that resumed sooner would hold a second in memory
_BACKLOG_BYTES = 32 * limits.MIB  # beyond this the loop waits for the sealing thread, never for the network


class BaseRecorder:
    """Use a recorder from one thread. It never raises into the loop, unless the run is strict."""

    _lanes = 1
    _has_lanes = True
    _autoreset: str | None = None  # of many lanes, once it is known
    _lives_per_episode = 1
    _seal_entries: float = math.inf  # so many entries of dicts and lists on the tape are a batch, whatever their bytes
    _observed: Any = None  # the latest observation that came in a call of its own
    _stream: Stream
    _may_be_done: bool  # an episode may have ended on the tape, so `done` has to look

    def __init__(self, session: Session, options: Options, facts: EnvFacts) -> None:
        self._options = options
        self._facts = facts
        self._keeps_obs = options.obs
        self._tick = int(options.phase == "train")
        named = {key for key in (options.raw_reward, options.game_over) if key is not None}
        self._info_keys = None if options.info is None else options.info | RESULT_KEYS | named
        self._annotations = 0
        self._join(session, None)
        self._attach()

    @property
    def done(self) -> bool:
        """Whether every lane has met `episodes_per_lane`. Always false without that option."""
        if self._options.quotas is None:
            return False
        stream = self._stream
        if self._may_be_done and self._is_attached:
            self._writer.call(lambda: self._writer.drain(stream))
            self._may_be_done = stream.track.done  # a birth may undo it, with no end to announce that
        return stream.track.done

    def summary(self) -> Summary:
        """Means over the episodes that completed since the last call. It is computed here, with no server."""
        if not self._is_attached:
            return self._new_summary().take()
        writer, stream, summary = self._writer, self._stream, self._summary

        def take() -> Summary:
            writer.drain(stream)
            return summary.take()

        return writer.call(take) or self._new_summary().take()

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
    ) -> None:
        """Describe the open episode or, with `ended=True` or when none is open, the last one that ended.

        Calls add up, and for Rollbook's readers `win` and `team_ranking` override the infos. Metrics are scalars
        or arrays.
        """
        self._annotate([0], params, repeat, env_config, metrics, win, team_ranking, ended)

    def close(self) -> None:
        """End open episodes, as a `reset` does. A later `reset` goes on in the same stream."""
        self._close(None)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_stream", "_writer", "_summary")}
        state["_last"] = self._last_call()
        return {name: value for name, value in state.items() if not isinstance(value, Complaints)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._join(self._session, vars(self).pop("_last"))

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        """A planner's copy of an env explores futures that never happen, so it records nothing."""
        twin = copy.copy(self)
        twin._join(self._session.disabled_copy(), twin._last_call())
        return twin

    def _close(self, forgotten: Array | None) -> None:
        """For a close by the user. `forgotten` is as in `tape.Close`."""
        self._cut_off(forgotten)
        if not self._stream.retired:
            self._session.close_stream(self._stream)

    def _cut_off(self, forgotten: Array | None = None) -> None:
        """End the open episodes."""
        self._stream.last = None
        if not self._stream.retired:
            self._stream.tape.extend(tape.event_record(tape.Close(forgotten), self._clock.value, time.time()))
            self._may_be_done = True

    def _leave_out(self, steps: int, cause: str) -> None:
        """For steps that passed a wrapper unrecorded. Open episodes end, so that none has a hole."""
        if self._stream.last is not None:
            self._cut_off()
        self._session.writer()  # a copy that records nothing else needs one to report this
        message = f"steps are not recorded, because {cause}. To record them, call a recorder from the loop"
        self._session.problems.lose("steps", message, steps, topic=cause)

    def _track(self, accumulator: Accumulator) -> Track:
        raise NotImplementedError

    def _open(self, pad: Pad) -> None:
        """Open what is still closed of `pad` to the usual calls, if it is known by now which those are."""
        raise NotImplementedError

    def _as_call(self, row: Array) -> tuple[Any, ...]:
        """One row of the pad as it would be on the tape."""
        raise NotImplementedError

    def _last_call(self) -> tuple[Any, ...] | None:
        """The latest reset or step, as it would be on the tape."""
        last = self._stream.last
        return self._as_call(self._stream.latest_row()) if last is ... else last

    def _records_to(self, session: Session) -> bool:
        return self._session.current is session

    def _join(self, session: Session, last: tuple[Any, ...] | None) -> None:
        """Belong to `session`, with no stream yet, and go on from the call `last`."""
        self._session = session
        self._clock = session.clock
        self._unsealed_bytes = 0
        self._call_size = (0, 0)  # of a step, as `size_of` gives it
        self._reset_bytes = 0  # of frames since the last look. A new level's may weigh far more than any step
        self._granted, self._looked_at = 1, time.monotonic()
        self._may_be_done = False
        self._stream = Stream(self, _NoTrack(), session.problems, last)
        self._stream.retire()
        problems = session.problems
        self._of_obs = Complaints(problems, "an observation", "observations")
        self._of_action = Complaints(problems, "an action", "actions")
        self._of_reward = Complaints(problems, "a reward", "rewards")
        self._of_flag = Complaints(problems, "an end flag", "end flags")
        self._of_info = Complaints(problems, "an info", "info values", repr_will_do=True)
        self._of_call = Complaints(problems, "a call of step or reset", "calls")

    @property
    def _is_attached(self) -> bool:
        """Whether its stream is this process's."""
        return hasattr(self, "_writer") and self._session.is_writing_with(self._writer)

    def _new_summary(self) -> RunningSummary:
        return RunningSummary(self._options.teams.names, self._lives_per_episode, self._facts.monitored)

    def _attach(self) -> None:
        """Begin a new stream."""
        if not self._is_attached:
            self._summary = self._new_summary()
        self._writer: Writer = self._session.writer()
        options, facts, outlet = self._options, self._facts, self._writer.outlet
        stream_id, number = self._writer.next_stream(options.name)
        self._writer.submit(self._summary.settle)  # episode numbers start again
        games = Games(options, facts, self._session.problems, self._has_lanes)
        accumulator = Accumulator(stream_id, number, options, games, self._summary, outlet, self._session.problems)
        self._stream = Stream(self, self._track(accumulator), self._session.problems, self._last_call())
        described = steps_pb2.Stream(
            id=stream_id,
            name=options.name,
            phase=options.phase,
            env_id=_brief(facts.env_id),
            wrappers=facts.wrappers,
            observation_space=_brief(facts.observation_space),
            action_space=_brief(facts.action_space),
            lanes=self._lanes,
            sample=options.sample,
            teams=options.teams.names,
            autoreset=self._autoreset,
            transformed=facts.transformed,
        )
        self._writer.add_stream(self._stream, described, outlet)

    def _make_room(self) -> Stream:
        """The slow path of every call, taken when the stream's `room` is used up."""
        if self._session.current is not self._session:
            self._join(self._session.current, self._last_call())
        finished = self._session.refuses("a step")
        if self._stream.retired:
            self._attach()
        stream, writer = self._stream, self._writer
        # Until there is a step to measure, come back after each call.
        if (last := self._last_call()) and last[tape.TERMINATED] is not None:
            self._call_size = size_of((*last, self._observed))
        call_bytes, entries = self._call_size
        elapsed = time.monotonic() - self._looked_at
        if call_bytes:
            call_bytes, self._reset_bytes = call_bytes + self._reset_bytes // self._granted, 0
            stream.stretch_calls = _SEAL_BYTES * 9 // 8 // call_bytes + 1
        has_waited = self._hand_over(self._granted, call_bytes, entries)
        if elapsed >= _LEAST_TURN_SECONDS and not has_waited:  # the loop keeps at least a fifth of the time
            writer.give_way(min(4 * elapsed, LOOK_SECONDS), to_copies=call_bytes >= _LARGE_CALL_BYTES)
        by_time = int(self._granted * writer.look_seconds / max(elapsed, 1e-6))
        room = max(1, min(_SEAL_BYTES // 8 // call_bytes, by_time, _MOST_ROOM)) if call_bytes else 1
        self._granted = stream.room = 1 if finished and self._session.problems.strict else room
        if self._options.quotas is None:  # with them, `done` has to hear of each end, and compiled code tells of none
            self._open(stream)
        self._looked_at = time.monotonic()
        return stream

    def _make_room_after(self, block: Any) -> None:
        """As `_make_room`, once many steps have gone onto the tape in one call."""
        self._hand_over(1, size_of([block])[0], 0)

    def _hand_over(self, calls: int, call_bytes: int, entries: int) -> bool:
        """After so many `calls` of that size, have a batch sealed if there is enough. Returns whether it waited."""
        writer, stream = self._writer, self._stream
        self._unsealed_bytes += calls * call_bytes
        taped = len(stream.tape) // tape.WIDTH
        if taped * (call_bytes + entries * _ENTRY_BYTES) + stream.held_bytes >= _BACKLOG_BYTES:
            writer.call(writer.seal)
            return True
        if taped * entries >= self._seal_entries and not writer.owes_seal:
            self._unsealed_bytes = 0
            return writer.seal_soon(is_copying=False, most_seconds=_ENTRIES_SECONDS)
        if self._unsealed_bytes < _SEAL_BYTES:
            return False
        self._unsealed_bytes = 0
        return writer.seal_soon(is_copying=call_bytes >= _LARGE_CALL_BYTES)

    def _put(self, event: Any, obs: Any = None, info: Any = None) -> tuple[Any, ...]:
        """Put a call that is no step on the tape."""
        stream = self._stream if self._stream.room > 0 else self._make_room()
        stream.room -= 1
        record = tape.event_record(event, self._clock.value, time.time(), obs, info)
        stream.tape.extend(record)
        return record

    def _copy(self, value: Any, complaints: Complaints) -> Any:
        if (quick := quick_copy(value)) is not None:
            return quick
        try:
            return plain(value, complaints)
        except RollbookError:
            raise
        except Exception as error:  # foreign objects may raise anything, and cost no more than themselves
            complaints.lost(f"copying it raised {error!r}")
            return None

    def _copy_action(self, action: Any) -> Any:
        """For a wrapper to call before the env's `step`, which may change the action in place."""
        return action if type(action) in IMMUTABLE else self._copy(action, self._of_action)

    def _copy_info(self, info: Any) -> dict[Hashable, Any] | None:
        if type(info) is dict:
            if not info:
                return None
        elif not isinstance(info, Mapping):
            self._of_info.lost(f"it is of type {type(info).__name__}, and must be a dict")
            return None
        if self._info_keys is not None:
            info = {key: value for key, value in info.items() if key in self._info_keys}
        copied: dict[Hashable, Any] | None = self._copy(info, self._of_info)
        return copied or None

    def _reward(self, reward: Any) -> float | None:
        if type(reward) is float or type(reward) is np.float64:
            return float(reward)
        try:
            return None if reward is None else as_number(reward)
        except Exception as error:  # whatever a foreign number raises
            self._of_reward.lost(str(error) if isinstance(error, ValueError) else f"reading it raised {error!r}")
            return tape.LOST_REWARD

    def _flag(self, flag: Any) -> bool:
        try:
            return as_flag(flag)
        except Exception:  # whatever a foreign array raises
            message = f"an end flag of type {type(flag).__name__} is neither true nor false, and was taken as false"
            self._session.problems.lose("end flags", f"{message}; for many lanes, use vector_recorder")
            return False

    def _seed(self, seed: Any) -> int | None:
        if seed is None or (isinstance(seed, (int, np.integer)) and 0 <= seed < 2**64):
            return None if seed is None else int(seed)
        message = f"the seed {seed!r} was not recorded, because it is no whole number from 0 to 2**64 - 1"
        self._session.problems.lose("seeds", message)
        return None

    def _annotate(
        self,
        lanes: Sequence[int],
        params: Any,
        repeat: Any,
        env_config: Any,
        metrics: Any,
        win: Any,
        team_ranking: Any,
        ended: bool,
    ) -> None:
        problems = self._session.problems
        complaints = Complaints(problems, "an annotation's value", "annotations", repr_will_do=True)

        def written(copied: Any, must_map: bool = True) -> str:
            if must_map and not isinstance(copied, dict):
                raise ValueError(f"it is of type {type(copied).__name__}, and must be a mapping")
            if len(text := codec.dumps(copied)) > limits.MESSAGE_BYTES // 16:
                raise ValueError("it passes the limit of 4 MiB of JSON")
            return text

        fields: dict[str, Any] = {}
        for name, value, convert in (
            ("params", params, lambda value: written(annotated_config(value, "params", problems))),
            ("repeat", repeat, as_step),
            ("env_config", env_config, lambda value: written(annotated_config(value, "env_config", problems), False)),
            ("metrics", metrics, lambda value: written(self._copy(value, complaints))),
            ("win", win, as_win),
            ("team_ranking", team_ranking, lambda ranks: list(map(as_step, ranks))),
        ):
            try:
                if value is not None:
                    fields[name] = convert(value)
            except RollbookError:
                raise
            except Exception as error:  # whatever a foreign value raises
                complaints.lost(f"{name} is wrong: {error}")
        self._put(tape.Annotate(rollouts_pb2.Annotation(index=self._annotations, **fields), bool(ended), lanes))
        self._annotations += 1


class _NoTrack:
    """Of the stream that a recorder has before it first records in a process."""

    done = False

    def translate(self, tape: list[Any]) -> None:
        pass


def _brief(text: str | None) -> str | None:
    return None if text is None else text[:10_000].encode(errors="replace").decode()

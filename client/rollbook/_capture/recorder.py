"""What every recorder does: copy each call into its stream's buffer, and leave all else to the background worker."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from rollbook._base import hooks
from rollbook._capture.buffer import NO_ROOM, StepBuffer
from rollbook._capture.env_spec import spec_text
from rollbook._capture.pacer import Pacer
from rollbook._capture.row_layout import RowLayout
from rollbook._capture.stream import Reader, Splitter, Stream
from rollbook._capture.value_copier import ValueCopier
from rollbook._columns.column import Array
from rollbook._columns.plain import quick_copy
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.events import Annotate, Call, Close, Position, Reset
from rollbook._episodes.games import Games
from rollbook._episodes.infos import RESULT_KEYS
from rollbook._episodes.options import Options
from rollbook._episodes.summary import RunningSummary, Summary
from rollbook._inspection.facts import describe
from rollbook._writer.session import Session
from rollbook._writer.writer import Writer
from rollbook.v1 import steps_pb2

_Self = TypeVar("_Self", bound="BaseRecorder")

_NO_LAYOUT = RowLayout.of()
_FIRST_PATIENCE = 16  # it doubles each time, so that a stream with no usual step seldom pays for learning
_OF_THIS_PROCESS = ("_stream", "_buffer", "_writer", "_summary", "_pacer", "_copy", "_copiers", "_images", "_batch")


def bits(*fields: str) -> int:
    """The mask for some fields of a `Call`, as `StepBuffer.add` takes it."""
    return sum(1 << Call._fields.index(field) for field in fields)


@cache
def _fields_in(mask: int) -> list[tuple[int, str]]:
    return [(at, field) for at, field in enumerate(Call._fields) if mask >> at & 1]


def records_to(recorder: "BaseRecorder", session: Session) -> bool:
    return recorder._session.current is session


class BaseRecorder:
    """Use a recorder from one thread. It never raises into the loop, unless the run is strict."""

    _lanes = 1
    _has_lanes = True
    _autoreset: str | None = None  # of many lanes, once it is known
    _lives_per_episode = 1
    _seal_entries: float = math.inf  # as in `Pacer`
    _spec: str | None = None  # as in the table `streams`
    _stream_number = 0
    _stream: Stream
    _buffer: StepBuffer
    _copiers: Mapping[str, Callable[[Any], Any]]  # by field: what to set aside for a value that does not fit
    # The steps in a row that have not fitted, the call of the latest, and how many make it learn the layout anew.
    _misses = _missed_at = _patience = 0
    _extras: dict[Hashable, Any] | None  # a copy of what is attached to the next step
    _may_be_done: bool  # an episode may have ended since the last drain, so `done` has to look

    def __init__(self, session: Session, options: Options, env: Any, reader: Reader) -> None:
        self._options = options
        self._facts = describe(env, options, session.problems)
        self._spec = None if session.settings.mode == "disabled" else spec_text(env, self._lanes)
        self._reader = reader
        self._keeps_obs = options.obs
        self._tick = int(options.phase == "train")
        self._ticks = self._tick * self._lanes  # of the clock, for a step of all lanes
        self._info_keys = None if options.info is None else self._kept_info_keys(options.info)
        self._annotations = 0
        self._extras = None
        self._join(session, None)
        self._open_stream()

    @property
    def done(self) -> bool:
        """Whether every lane has met `episodes_per_lane`. Always false without that option."""
        if self._options.quotas is None:
            return False
        splitter = self._stream.splitter
        if self._may_be_done and splitter is not None:
            self.drain()
            self._may_be_done = splitter.done  # a birth may undo it, with no end to announce that
        return splitter is not None and splitter.done

    def attach(self, /, **values: Any) -> None:
        """Keep what the policy computed, such as a value or a log-probability, with the next step, as its `extras`.

        Each value is shaped as that step's action is: by lane, or as a dict by agent. It is copied before this returns.
        Calls add up.
        """
        copied = quick_copy(values) or self._copy.extras(values)
        self._extras = copied if self._extras is None else self._extras | (copied or {})

    def summary(self) -> Summary:
        """Means over the episodes that completed since the last call. It is computed here, with no server."""
        if not self._has_own_stream:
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
        given = {"params": params, "repeat": repeat, "env_config": env_config, "metrics": metrics}
        self._annotate([0], ended, **given, win=win, team_ranking=team_ranking)

    def close(self, *, forgotten: Array | None = None) -> None:
        """End open episodes, as a `reset` does. A later `reset` goes on in the same stream.

        Args:
            forgotten: For each lane, the return and the length that a monitor beneath holds and has not reported.
        """
        self._cut_off(forgotten)
        if not self._stream.retired:
            self._session.close_stream(self._stream)

    def snapshot(self, action: Any) -> Any:
        """A copy to give to `step` later. An adapter takes it before the env's step, which may change the action."""
        return self._copy.action(action) if (quick := quick_copy(action)) is None else quick

    def take_attached(self) -> dict[Any, Any]:
        """Remove and return what `attach` holds, for an adapter that reorders or delays steps, to attach it again."""
        attached, self._extras = self._extras, None
        return attached or {}

    def skip(self, steps: int, cause: str) -> None:
        """Count steps that an adapter could not record, and warn with the cause. Open episodes end, to have no hole."""
        self._extras = None
        if self._stream.position is not None:
            self._cut_off()
        message = f"steps are not recorded, because {cause}. To record them, call a recorder from the loop"
        self.note_loss("steps", message, steps, topic=cause)

    def note_loss(self, reason: str, message: str, count: int = 1, *, topic: str | None = None) -> None:
        """As `Run.note_loss`."""
        self._session.writer()  # a copy that records nothing else needs one to report this
        self._session.problems.lose(reason, message, count, topic=topic)

    def describe(self, env: Any) -> None:
        """Begin a new stream for an env whose wrappers have changed. `env` is as when the recorder was made."""
        self._facts = describe(env, self._options, self._session.problems)
        self._spec = self._spec and spec_text(env, self._lanes)
        self._begin_stream(Reset())

    def drain(self) -> None:
        """Wait until the background worker has made rows of all calls so far. They need not be durable yet."""
        if self._has_own_stream:
            writer, stream = self._writer, self._stream
            writer.call(lambda: writer.drain(stream))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _OF_THIS_PROCESS}
        return state | {"_position": self._stream.position}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._join(self._session, vars(self).pop("_position"))

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        """A planner's copy of an env explores futures that never happen, so it records nothing."""
        twin = copy.copy(self)
        twin._join(self._session.disabled_copy(), twin._stream.position)
        return twin

    def _kept_info_keys(self, wanted: frozenset[Hashable]) -> frozenset[Hashable]:
        """Those that the user wants, and those that give scores and results."""
        return wanted | RESULT_KEYS | {self._options.raw_reward, self._options.game_over} - {None}

    def _new_splitter(self, accumulator: Accumulator) -> Splitter:
        raise NotImplementedError

    def _layout_for(self, step: Call) -> RowLayout:
        """The layout in which steps like this one fit best."""
        raise NotImplementedError

    def _retry(self, unfit: int, step: Call) -> int:
        """For a step that the buffer has refused: find room, or a better layout. Returns as `StepBuffer.add` does."""
        while unfit:
            if unfit == NO_ROOM:
                self._make_room()
            elif not self._has_learned_from(step):
                break
            unfit = self._buffer.add(0, *step)
        return unfit

    def _has_learned_from(self, step: Call) -> bool:
        """Whether the layout has changed. It is learned from the first step, and when many in a row have not fitted."""
        calls = self._buffer.calls
        self._misses = self._misses + 1 if calls - self._missed_at <= 2 else 1  # a reset may lie between two steps
        self._missed_at = calls
        if self._misses < self._patience:
            return False
        self._misses, self._patience = 0, max(2 * self._patience, _FIRST_PATIENCE)
        if (layout := self._layout_for(step)) == self._stream.layout:
            return False
        self._stream.change_layout(layout)
        self._buffer = self._stream.buffer
        return True

    def _learn_again(self) -> None:
        """Learn the layout from the next step that does not fit."""
        self._misses = self._missed_at = self._patience = 0

    def _add(self, is_aside: int, call: Call, unfit: int = 0) -> list[Any]:
        """Add a call to the buffer, with a copy aside of each value that does not fit. `unfit` may name some.

        Returns the call's fields as they were added.
        """
        values = list(call)
        while True:
            if unfit == NO_ROOM:
                self._make_room()
            elif unfit:
                is_aside |= unfit
                for at, field in _fields_in(unfit):
                    if values[at] is not None:
                        values[at] = self._copiers[field](values[at])
            if not (unfit := self._buffer.add(is_aside, *values)):
                return values

    def _add_event(self, event: Any) -> None:
        self._find_room()
        self._buffer.room -= 1
        self._stream.add_event(event)

    def _advance(self, steps: int) -> None:
        """Move the clock for a call that has an event. Call `_find_room` first, which may change the clock."""
        self._clock.cell[0] += steps

    def _cut_off(self, forgotten: Array | None = None) -> None:
        """End the open episodes."""
        hooks.notice_fork()
        self._stream.position = None
        if not self._stream.retired:
            self._stream.add_event(Close(forgotten))
            self._may_be_done = True

    def _begin_stream(self, reset: Reset) -> None:
        """End this stream's episodes as `reset` does, and go on in a new one."""
        hooks.notice_fork()
        if not self._stream.retired:
            self._stream.add_event(reset)
            self._writer.close_stream(self._stream)
            self._stream.position = None
            self._open_stream()

    def _join(self, session: Session, position: Position | None) -> None:
        """Belong to `session`, with no stream of its writer's yet, and go on from `position`."""
        self._session = session
        self._clock = session.clock
        self._pacer = Pacer(self._seal_entries)
        self._may_be_done = False
        self._use_stream(None, _NO_LAYOUT, position)
        self._learn_again()
        self._copy = ValueCopier(session.problems, self._info_keys)

    @property
    def _has_own_stream(self) -> bool:
        """Whether its stream is this process's."""
        hooks.notice_fork()
        return hasattr(self, "_writer") and self._session.is_writing_with(self._writer)

    def _new_summary(self) -> RunningSummary:
        return RunningSummary(self._options.teams.names, self._lives_per_episode, self._facts.monitored)

    def _open_stream(self) -> None:
        """Begin a new stream."""
        if not self._has_own_stream:
            self._summary = self._new_summary()
        self._writer: Writer = self._session.writer()
        options, facts, outlet = self._options, self._facts, self._writer.outlet
        stream_id, number = self._writer.next_stream(options.name)
        self._stream_number = number
        self._writer.submit(self._summary.settle)  # episode numbers start again
        games = Games(options, facts, self._session.problems, self._has_lanes)
        accumulator = Accumulator(stream_id, number, options, games, self._summary, outlet, self._session.problems)
        self._use_stream(self._new_splitter(accumulator), self._stream.layout, self._stream.position)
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
            spec=self._spec,
        )
        self._writer.add_stream(self._stream, described, outlet)

    def _use_stream(self, splitter: Splitter | None, layout: RowLayout, position: Position | None) -> None:
        problems = self._session.problems
        self._stream = Stream(self, self._reader, splitter, self._clock, self._ticks, problems, layout, position)
        self._buffer = self._stream.buffer  # which saves each step a lookup

    def _find_room(self) -> None:
        hooks.notice_fork()
        if self._buffer.room <= 0:
            self._make_room()

    def _make_room(self) -> None:
        """Whenever the buffer's room is used up: see that the stream is alive, and that the worker keeps up."""
        hooks.notice_fork()
        if self._session.current is not self._session:
            self._join(self._session.current, self._stream.position)
        finished = self._session.refuses("a step")
        if self._stream.retired:
            self._open_stream()
        room = self._pacer.next_room(self._writer, self._stream)
        self._buffer.room = 1 if finished and self._session.problems.strict else room

    def _discard_extras(self) -> None:
        """At a reset. They were computed from an observation that no step acts on."""
        self._extras = None
        self._copy.of_extras.lost("a reset came before its step. Call attach between the policy and the env's step")

    def _kept_obs(self, obs: Any) -> Any:
        return obs if self._keeps_obs else None

    def _annotate(self, lanes: Sequence[int], ended: bool, **given: Any) -> None:
        self._add_event(Annotate(self._copy.annotation(self._annotations, **given), bool(ended), lanes))
        self._annotations += 1


def _brief(text: str | None) -> str | None:
    return None if text is None else text[:10_000].encode(errors="replace").decode()

"""From the tape of a single or vector recorder to blocks, with no loop over steps.

Each call, or each step of a block, is an *event*, and event 0 stands for all that came before this stretch of tape.
The events are laid out lane after lane, so that "the one before" is a shift by one, and all else follows from the
end flags. Steps in the middle of an episode decide nothing, so a run of them is one entry, and most of the work is
done for each episode and not for each step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from rollbook._base.problems import Problems
from rollbook._columns.batched import row_of
from rollbook._columns.column import Array, bounds, nulls, ranges
from rollbook._columns.combine import Variants, merge, only, take
from rollbook._columns.layout import Join
from rollbook._episodes import tape as items
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.block import INTERRUPTED, OPEN, TERMINATED, TRUNCATED, Block, Lives
from rollbook._episodes.packing import Packing
from rollbook._episodes.stretch import Calls, Extension, Interleaved, Rows, Stretch
from rollbook._episodes.tape import WIDTH, Annotate, Autoreset, Close, Observe, Padded, Reset, Steps, VectorStep
from rollbook._episodes.time_limit import TimeLimit

_ABSENT, _STEP, _RESET, _CLOSE = range(4)
_TELLING_FIRST_STEPS = 4
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class LaneSetup:
    lanes: int
    names: Sequence[str]  # the agents' id texts
    teams: Sequence[str | None]
    autoreset: str | None  # None until the tape settles it
    packing: Packing | None  # for a single recorder, whose tape holds plain values and not batched ones
    quotas: Sequence[int] | None
    is_inferred: bool = False  # nobody named the autoreset mode


@dataclass
class _Events:
    """An entry for each lane and each event, or run of steps, in which it takes part, lane after lane."""

    lane: Array
    event: Array  # the last of a run
    count: Array  # of events
    kind: Array
    done: Array  # it is a step that ends its episode, or a run up to one
    completed: Array  # how many episodes the lane has completed, this event included; beyond its quota, ended
    length: Array  # of the lane's episode with this event, which is 0 unless it is a step
    at_limit: Array  # it cuts an episode, at a length that is or might have become the loop's time limit
    truncates: Array  # and that is known to be the limit
    in_doubt: Array  # a later cut may show this one to be a truncation

    # The events that are such calls instead, after event 0.
    stepped: Array
    observed: Array

    def first_event(self, at: Array) -> Array:
        first: Array = self.event[at] - self.count[at] + 1
        return first


@dataclass
class _Pieces:
    """An entry for each episode that has a part in the tape."""

    first: Array  # in `_Events`; event 0 if it began earlier
    last: Array
    lane: Array
    episode: Array
    t: Array  # of its first row here
    rows: Array
    fresh: Array
    ends_at: Array  # in `_Events`, or -1 if it stays open


class LaneSplitter:
    def __init__(
        self, setup: LaneSetup, accumulator: Accumulator, problems: Problems, last: tuple[Any, ...] | None
    ) -> None:
        """`last` is the latest call of a recorder that this one is a copy of, so as to go on from its observation."""
        self._setup = setup
        self._accumulator = accumulator
        self._problems = problems
        self._agents = len(setup.names)
        self._width = setup.lanes * self._agents
        self._quotas = np.array(setup.quotas or [_NEVER] * setup.lanes)
        self._autoreset = setup.autoreset or "same_step"  # until an episode ends, all modes give the same rows
        self._told_autoreset = setup.autoreset
        # While the mode is in doubt, what depends on it waits: last observations, and annotations of ended lanes.
        self._is_in_doubt = False
        self._held_finals: list[tuple[Lives, Variants]] = []
        self._held_annotations: list[tuple[int, Annotate]] = []
        self._unpaid_first_steps = 0  # -1 once the rewards have shown that such steps may be transitions
        self._limit = TimeLimit()
        self._lanes_in_doubt: list[int] = []  # those of the episodes which may yet be truncated
        self._owed = np.zeros(setup.lanes, np.int64)  # such episodes that its quota has yet to count
        self._episodes = 0
        self._has_actions = False
        self._waiting: list[Annotate] = []  # for episodes that have no step, and so no number, yet
        # Where each lane stands.
        self._kind = np.full(setup.lanes, _CLOSE if last is None else _RESET, np.int8)
        self._done: Array = np.zeros(setup.lanes, bool)
        self._completed = np.zeros(setup.lanes, np.int64)
        self._episode = np.full(setup.lanes, -1)
        self._last_ended = np.full(setup.lanes, -1)
        self._t = np.zeros(setup.lanes, np.int64)
        self._length = np.zeros(setup.lanes, np.int64)  # as `_t`, and beyond the quota too
        self._time = np.zeros(setup.lanes)
        self._resets: dict[int, tuple[int | None, list[Any]]] = {}
        self._obs: Variants = [] if last is None else Calls(list(last), self._width, setup.packing).obs()
        if last is not None and last[items.TERMINATED] is not None:
            self._done[:] = np.reshape(last[items.TERMINATED] | last[items.TRUNCATED], (setup.lanes, -1)).all(axis=1)
            self._kind[self._done] = _STEP

    @property
    def done(self) -> bool:
        return bool((self._completed >= self._quotas).all())

    def translate(self, tape: list[Any]) -> None:
        rows, first = None, 0
        if isinstance(padded := tape[items.EVENT], Padded):
            tape, rows, first = tape[WIDTH:], padded.rows, padded.calls_before
        marks, start = tape[items.EVENT :: WIDTH], 0
        blocks = [at for at in compress(range(len(marks)), marks) if isinstance(marks[at], (Steps, Autoreset))]
        for stop in [*blocks, len(marks)]:
            numbers = [first + start, first + stop + 1]
            own = rows[slice(*np.searchsorted(rows["calls_before"], numbers))] if blocks and rows is not None else rows
            self._translate_calls(tape[start * WIDTH : stop * WIDTH] if blocks else tape, own, first + start)
            if stop < len(marks) and isinstance(marks[stop], Autoreset):
                self._settle(marks[stop].mode)
            elif stop < len(marks):
                self._translate(Extension(tape[stop * WIDTH : (stop + 1) * WIDTH], self._width), [])
            start = stop + 1
        if self._is_in_doubt and (self._kind == _CLOSE).all():
            self._settle("same_step")

    def _settle(self, mode: str | None) -> None:
        self._autoreset, self._is_in_doubt = mode or "same_step", mode is None
        if mode is None:
            return
        if mode != self._told_autoreset:
            self._told_autoreset = mode
            self._accumulator.amend(autoreset=mode)
        for lives, obs in self._held_finals:
            self._accumulator.add_finals(lives, obs if mode == "next_step" else [])
        for lane, mark in self._held_annotations:
            if mode == "same_step" and self._completed[lane] < self._quotas[lane]:
                self._waiting.append(Annotate(mark.annotation, False, [lane]))
            elif mode == "next_step" and self._completed[lane] <= self._quotas[lane] and self._last_ended[lane] >= 0:
                self._accumulator.annotate(int(self._last_ended[lane]), mark.annotation)
        self._held_finals, self._held_annotations = [], []

    def _translate_calls(self, tape: list[Any], rows: Array | None, first: int) -> None:
        """Calls that are no blocks, the `first` of which had that number on the whole tape, and `rows` among them."""
        calls, annotations = _without_annotations(tape)
        stretch = Calls(calls, self._width, self._setup.packing)
        if rows is None or not len(rows):
            if tape:
                self._translate(stretch, annotations)
        elif not tape:
            self._translate(Rows(rows), [])
        else:
            before = rows["calls_before"].astype(np.int64) - first
            if places := [event + number for number, (event, _) in enumerate(annotations)]:
                counts = np.searchsorted(before, places, "right").tolist()
                annotations = [(event + count, mark) for (event, mark), count in zip(annotations, counts, strict=True)]
                before -= np.searchsorted(places, before)
            self._translate(Interleaved(stretch, Rows(rows), before, self._width), annotations)

    def _translate(self, stretch: Stretch, annotations: list[tuple[int, Annotate]]) -> None:
        flags = [stretch.flags(item).reshape(-1, self._agents) for item in (items.TERMINATED, items.TRUNCATED)]
        events = self._events(stretch, flags[0] | flags[1])
        pieces = self._pieces(events)
        obs = merge(
            [(0, held) for held in self._obs] + [(self._width, new) for new in stretch.obs()],
            stretch.size * self._width,
            Join.EXACT,
        )
        self._annotate([(0, waiting) for waiting in self._waiting], annotations, events, pieces, stretch.size)
        if len(pieces.first):
            block = self._block(stretch, flags, events, pieces, obs)
            if self._setup.is_inferred and self._autoreset == "same_step":
                self._check_first_steps(block)
            self._accumulator.add(block, partial(self._add_finals, block.lives, stretch, events, pieces, obs))
        elif not self._has_actions:  # an action counts even where it makes no row, as it would in a longer stretch
            self._has_actions = bool(stretch.values(items.ACTION))
        self._carry(stretch, events, pieces, obs)
        self._accumulator.settle_wins(lambda: [*self._episode.tolist(), *self._last_ended.tolist()])

    def _kinds(self, stretch: Stretch) -> Array:
        """What each event is to each lane."""
        kinds = np.full((stretch.size, self._setup.lanes), _STEP, np.int8)
        kinds[np.flatnonzero(~stretch.is_step)] = _RESET
        kinds[0] = self._kind
        for event, mark in stretch.marks.items():
            if isinstance(mark, Reset):
                kinds[event] = _RESET if mark.mask is None else _RESET * mark.mask
            elif isinstance(mark, VectorStep):
                kinds[event] = _STEP if mark.active is None else _STEP * mark.active
            else:
                kinds[event] = _CLOSE if isinstance(mark, Close) else _ABSENT
        return kinds

    def _events(self, stretch: Stretch, ends: Array) -> _Events:
        kinds, stepped = self._kinds(stretch), np.flatnonzero(stretch.is_step)
        observed = np.array([event for event, mark in stretch.marks.items() if isinstance(mark, Observe)], np.int64)
        flagged = np.zeros(kinds.shape, bool)
        flagged[0] = self._done
        steps, lanes = np.divmod(np.flatnonzero(ends.all(axis=1) if self._agents > 1 else ends), self._setup.lanes)
        flagged[stepped[steps], lanes] = True
        lane, event, count = _runs(kinds, flagged)
        kind, done = kinds[event, lane], flagged[event, lane]
        if self._autoreset == "next_step":
            after_done = _shifted(done) & (kind == _STEP) & (event > 0)
            if (after_done & done).any():  # flags on a reset step mean nothing, so in a row of them each second counts
                at = np.arange(len(done))
                done = done & ((at - np.maximum.accumulate(np.where(done & ~after_done, at, 0))) % 2 == 0)
                after_done &= _shifted(done)
            kind = np.where(after_done, _RESET, kind)
            if self._setup.is_inferred:
                self._check_reset_steps(stretch, np.searchsorted(stepped, event[after_done]), lane[after_done], ends)
        goes_on = (kind == _STEP) & ~done
        is_cut = _shifted(goes_on) & (kind != _STEP) & (event > 0)
        length = self._lengths(lane, event, count, kind == _STEP, goes_on)
        at_limit, truncates, in_doubt = np.zeros((3, len(lane)), bool)
        events = _Events(lane, event, count, kind, done, lane, length, at_limit, truncates, in_doubt, stepped, observed)
        counted, shown_late = done.astype(np.int64), []
        if is_cut.any():
            shown_late = self._judge_cuts(events, np.flatnonzero(is_cut), counted)
        self._limit.note_length(int(length.max()))
        events.completed = _running_counts(counted, event, self._completed)
        if self._setup.quotas is not None:
            self._count_for_quotas(events, is_cut, counted, shown_late)
        return events

    def _check_reset_steps(self, stretch: Stretch, steps: Array, lanes: Array, flags: Array) -> None:
        """Count as lost those of the steps that were taken for resets which, after all, have a reward or a flag."""
        if not len(steps):
            return
        cells = steps * self._setup.lanes + lanes
        rewards = only(take(stretch.values(items.REWARD), self._by_agent(cells)), len(cells) * self._agents)
        was_paid = (np.abs(rewards.filled(float)) > 0).reshape(self._agents, -1).any(axis=0)
        if count := int(np.count_nonzero(was_paid | flags[cells].any(axis=1))):
            message = (
                "a step with a reward or an end flag was not recorded, because it followed an episode's end and was "
                'taken for the reset. If this env resets in the step that ends an episode, pass autoreset="same_step"'
            )
            self._problems.lose("steps (taken for resets)", message, count)

    def _check_first_steps(self, block: Block) -> None:
        """Warn if the only steps with no reward are those that follow an end, since they are then surely resets."""
        if self._unpaid_first_steps < 0:
            return
        follows_end = block.fresh & (block.lives.episode >= self._setup.lanes)
        unpaid = np.flatnonzero(block.reward.filled(float) == 0)
        if not np.array_equal(unpaid, bounds(block.rows)[:-1][follows_end]):
            self._unpaid_first_steps = -1
            return
        self._unpaid_first_steps += len(unpaid)
        if self._unpaid_first_steps >= _TELLING_FIRST_STEPS:
            self._problems.notice(
                "only the step after each episode's end has no reward, yet it is recorded as a transition. If this env "
                'resets in that step, as those of Gymnasium 1 do, pass autoreset="next_step"'
            )

    def _lengths(self, lane: Array, event: Array, count: Array, is_step: Array, goes_on: Array) -> Array:
        """The `length` of `_Events`."""
        steps = np.where(event > 0, count * is_step, self._length[lane])
        so_far = np.cumsum(steps)
        continues = _shifted(goes_on) & is_step & (event > 0)
        lengths: Array = so_far - np.maximum.accumulate(np.where(continues, 0, so_far - steps))
        return lengths

    def _judge_cuts(self, events: _Events, at: Array, counted: Array) -> list[tuple[int, int]]:
        """Find which of the entries `at` truncate their episodes, and mark in `counted` those that do so at once.

        Returns the lane of each episode that only a later cut showed to be truncated, and that cut's event.
        """
        at = at[np.argsort(events.event[at], kind="stable")]
        event, longest = events.event[at], np.zeros(events.event.max() + 1, np.int64)
        np.maximum.at(longest, events.event, events.length)
        # With quotas, a reset of all lanes ends the stream, so no second one could come.
        calls = event if self._setup.quotas is None else np.arange(len(at))
        longest = np.maximum.accumulate(longest)[event]
        cuts = self._limit.judge(events.length[at - 1], longest, events.kind[at] == _RESET, calls)
        is_shown = cuts.shown_by >= 0
        events.at_limit[at], events.truncates[at] = cuts.at_limit, is_shown
        is_late = is_shown & (event[cuts.shown_by] > event)
        counted[at[is_shown & ~is_late]] = 1
        shown_late = list(zip(events.lane[at[is_late]].tolist(), event[cuts.shown_by[is_late]].tolist(), strict=True))
        if cuts.earlier_shown_by >= 0:
            self._accumulator.truncate_episodes_in_doubt()
            shown_late[:0] = [(lane, int(event[cuts.earlier_shown_by])) for lane in self._lanes_in_doubt]
        if cuts.in_doubt:
            self._accumulator.forget_episodes_in_doubt()
            events.in_doubt[at[cuts.in_doubt]] = True
            self._lanes_in_doubt = events.lane[at[cuts.in_doubt]].tolist()
        return shown_late

    def _count_for_quotas(
        self, events: _Events, is_cut: Array, counted: Array, shown_late: list[tuple[int, int]]
    ) -> None:
        """Add to `completed` what only a quota cares about."""
        quotas, ends = self._quotas[events.lane], (is_cut | events.done) & (events.event > 0)
        # An episode that is truncated afterwards counts at its lane's next end, so that none is recorded in part.
        owed = [(lane, 0) for lane in np.repeat(np.arange(len(self._owed)), self._owed).tolist()]
        self._owed[:] = 0
        for lane, event in owed + shown_late:
            found = np.flatnonzero(ends & (events.lane == lane) & (events.event >= event))
            if not len(found):
                self._owed[lane] += 1
            elif events.completed[found[0]] < quotas[found[0]]:
                counted[found[0]] += 1
                events.completed = _running_counts(counted, events.event, self._completed)
        # Beyond the quota each end counts, so that no annotation of an unrecorded episode goes to a recorded one.
        counted[is_cut & (events.completed - counted >= quotas)] = 1
        events.completed = _running_counts(counted, events.event, self._completed)

    def _pieces(self, events: _Events) -> _Pieces:
        carried = events.event == 0
        member = (events.kind == _STEP) & ~(carried & events.done)
        if self._setup.quotas is not None:
            member &= events.completed - events.done < self._quotas[events.lane]
        goes_on = member & _shifted(member & ~events.done) & ~carried
        first = np.flatnonzero(member & ~goes_on)
        last = np.flatnonzero(member & ~np.append(goes_on[1:], False))
        lane, fresh = events.lane[first], ~carried[first]
        episode = self._episode[lane]
        starters = np.flatnonzero(fresh)
        order = np.argsort(events.first_event(first[starters]), kind="stable")  # by start, with ties by lane
        episode[starters[order]] = self._episodes + np.arange(len(starters))
        self._episodes += len(starters)
        interrupted = ~np.append(carried[1:], True)[last]
        ends_at = np.where(events.done[last], last, np.where(interrupted, last + 1, -1))
        edges = bounds(events.count)
        rows = edges[last + 1] - edges[first + ~fresh]
        return _Pieces(first, last, lane, episode, np.where(fresh, 0, self._t[lane]), rows, fresh, ends_at)

    def _block(
        self,
        stretch: Stretch,
        flags: list[Array],
        events: _Events,
        pieces: _Pieces,
        obs: Variants,
    ) -> Block:
        lanes, agents, count = self._setup.lanes, self._agents, len(pieces.first)
        at = ranges(pieces.first + ~pieces.fresh, pieces.last - pieces.first + pieces.fresh)
        lane, event, counts = events.lane[at], events.first_event(at), events.count[at]
        own = self._by_agent(ranges(np.searchsorted(events.stepped, event) * lanes + lane, counts, lanes))
        acted_on = self._by_agent(ranges(self._obs_events(events, at - 1, event - 1) * lanes + lane, counts, lanes))
        steps = {item: stretch.values(item) for item in (items.ACTION, items.REWARD, items.INFO)}
        action = take(steps[items.ACTION], own)
        terminated, truncated = (flag.ravel()[own] for flag in flags)

        rows, ends_at = np.tile(pieces.rows, agents), np.tile(pieces.ends_at, agents)
        outcome = np.where(ends_at < 0, OPEN, INTERRUPTED)
        outcome[(ends_at >= 0) & events.truncates[ends_at]] = TRUNCATED
        ended_itself = np.tile(events.done[pieces.last], agents)
        completed = np.flatnonzero(ended_itself)
        forgotten = self._forgotten(stretch, events, pieces)
        outcome[completed] = np.where(terminated[np.cumsum(rows)[completed] - 1], TERMINATED, TRUNCATED)
        end_events = np.where(pieces.ends_at < 0, 0, events.event[pieces.ends_at])
        first_action = 0 if self._has_actions else _NEVER
        if steps[items.ACTION] and not self._has_actions:
            earliest = min(int(variant.rows[0]) for variant in steps[items.ACTION]) // self._width
            first_action, self._has_actions = int(events.stepped[earliest]), True
        before = events.event[pieces.first - pieces.fresh]
        agent, spans = np.repeat(np.arange(agents), count), np.flatnonzero(rows)
        lane = np.tile(pieces.lane, agents)
        return Block(
            lives=Lives(self._setup.names, agent, np.tile(pieces.episode, agents), lane, np.zeros(len(rows), np.int32)),
            teams=self._setup.teams,
            slot=lane * agents + agent,
            rows=rows,
            fresh=np.tile(pieces.fresh, agents),
            started_at=np.tile(self._start_times(stretch, before, events, pieces), agents),
            outcome=outcome,
            ended_itself=ended_itself,
            at_limit=(ends_at >= 0) & events.at_limit[ends_at],
            ended_at=np.tile(stretch.numbers(items.TIME, end_events), agents),
            clock=np.tile(stretch.numbers(items.CLOCK, end_events), agents),
            has_actions=np.tile(end_events >= first_action, agents),
            resets=self._block_resets(stretch, events, pieces),
            span_life=spans,
            span_t=np.tile(pieces.t, agents)[spans],
            span_rows=rows[spans],
            obs=take(obs, acted_on, share=True),
            action=action,
            reward=only(take(steps[items.REWARD], own), len(own)),
            terminated=terminated,
            truncated=truncated,
            info=only(take(steps[items.INFO], own), len(own)),
            stage=nulls(len(own)),
            in_doubt=pieces.episode[(pieces.ends_at >= 0) & events.in_doubt[pieces.ends_at]].tolist(),
            forgotten=None if forgotten is None else np.tile(forgotten, (agents, 1)),
        )

    def _forgotten(self, stretch: Stretch, events: _Events, pieces: _Pieces) -> Array | None:
        """For each piece, the return and the length that resets wiped from its monitor while it was open."""
        marks = {at: mark for at, mark in stretch.marks.items() if getattr(mark, "forgotten", None) is not None}
        if not marks:
            return None
        readings = np.concatenate([mark.forgotten for mark in marks.values()])
        event, lane = np.repeat(list(marks), self._setup.lanes), np.tile(np.arange(self._setup.lanes), len(marks))
        starts = pieces.lane * stretch.size + events.first_event(pieces.first)
        piece = np.searchsorted(starts, lane * stretch.size + event) - 1
        ends = np.where(pieces.ends_at < 0, stretch.size, events.event[pieces.ends_at])
        was_open = (piece >= 0) & (pieces.lane[piece] == lane) & (event <= ends[piece])
        sums = np.zeros((len(starts), 2))
        np.add.at(sums, piece[was_open], readings[was_open])
        return sums

    def _by_agent(self, cells: Array) -> Array:
        """From rows of lanes to rows of agents: all those of the first agent, then those of the next."""
        return cells if self._agents == 1 else (cells * self._agents + np.arange(self._agents)[:, None]).ravel()

    def _obs_events(self, events: _Events, at: Array, latest: Array | int) -> Array:
        """The event whose observation a lane holds after `at`, where `latest` is the last event since then."""
        held: Array = events.event[at]
        if len(events.observed):
            np.maximum(held, _latest(events.observed, latest), out=held)
        if self._autoreset == "same_step":
            # A lane that pauses between episodes is given its first observation while it is not active.
            ended = np.flatnonzero(events.done[at])
            held[ended] = np.maximum(held[ended], _latest(events.stepped, np.broadcast_to(latest, held.shape)[ended]))
        return held

    def _start_times(self, stretch: Stretch, before: Array, events: _Events, pieces: _Pieces) -> Array:
        times = np.where(before > 0, stretch.numbers(items.TIME, before), self._time[pieces.lane])
        unknown = np.flatnonzero(times == 0)  # a step with no reset before it
        times[unknown] = stretch.numbers(items.TIME, events.first_event(pieces.first[unknown]))
        return times

    def _block_resets(self, stretch: Stretch, events: _Events, pieces: _Pieces) -> dict[int, tuple[int | None, Any]]:
        starters = np.flatnonzero(pieces.fresh)
        before = pieces.first[starters] - 1
        if self._autoreset == "disabled" and self._obs and events.done[before].any():
            self._problems.notice("an env was stepped after its end with no reset; that is recorded as a new episode")
        return {
            agent * len(pieces.first) + int(starters[index]): (seed, info)
            for index, (seed, infos) in self._resets_at(stretch, events, before).items()
            for agent, info in enumerate(infos)
        }

    def _resets_at(self, stretch: Stretch, events: _Events, at: Array) -> dict[int, tuple[int | None, list[Any]]]:
        """For those of `at` after which an episode has a seed or a reset info: the seed, and each agent's info."""
        resets = {}
        has_more = np.zeros(stretch.size, bool)  # most events have neither, and need no look
        has_more[0] = bool(self._resets)
        has_more[list(stretch.marks)] = True
        is_reset_at = events.kind[at] == _RESET
        indexes = np.flatnonzero(has_more[events.event[at]] | (is_reset_at & stretch.has_info()[events.event[at]]))
        found = (indexes, events.event[at[indexes]], events.lane[at[indexes]], is_reset_at[indexes])
        for index, event, lane, is_reset in zip(*(column.tolist() for column in found), strict=True):
            if not event:
                if lane in self._resets:
                    resets[index] = self._resets[lane]
                continue
            mark, rows = stretch.marks.get(event), range(lane * self._agents, (lane + 1) * self._agents)
            seed = mark.seeds[lane] if isinstance(mark, Reset) and mark.seeds else None
            infos = stretch.infos(event, rows) if is_reset else None
            if not is_reset and isinstance(mark, VectorStep) and mark.reset_info is not None:
                infos = [row_of(mark.reset_info, row, True) for row in rows]
            if seed is not None or infos is not None:
                resets[index] = (seed, infos or [None] * self._agents)
        return resets

    def _add_finals(self, lives: Lives, stretch: Stretch, events: _Events, pieces: _Pieces, obs: Variants) -> None:
        last = pieces.last[pieces.ends_at >= 0]
        if not len(last):
            return
        lives = lives.take(np.tile(pieces.ends_at >= 0, self._agents))
        rows = self._by_agent(events.event[last] * self._setup.lanes + events.lane[last])
        given: Variants = []
        if self._is_in_doubt:
            held = np.tile(events.done[last], self._agents)
            self._held_finals.append((lives.take(held), take(obs, rows[held])))
            lives, rows = lives.take(~held), rows[~held]
        elif self._autoreset == "same_step":  # where the observation of a last step is already the next episode's
            was_reset = np.flatnonzero(np.tile(events.done[last], self._agents))
            given = [variant.spread(was_reset, len(rows)) for variant in stretch.final_obs(rows[was_reset])]
            rows[was_reset] = -1
        if len(rows):
            finals = merge([(0, variant) for variant in (*take(obs, rows), *given)], len(rows), Join.EXACT)
            self._accumulator.add_finals(lives, finals)

    def _annotate(
        self,
        waiting: list[tuple[int, Annotate]],
        annotations: list[tuple[int, Annotate]],
        events: _Events,
        pieces: _Pieces,
        count: int,
    ) -> None:
        self._waiting = []
        if not waiting and not annotations:
            return
        keys, ended = events.lane * count + events.event, np.flatnonzero(pieces.ends_at >= 0)
        ends = pieces.ends_at[ended]

        def piece_in(lane: int, candidates: Array, index: Any) -> int:
            found = 0 <= index < len(candidates) and pieces.lane[candidates[index]] == lane
            return int(pieces.episode[candidates[index]]) if found else -1

        everything = np.arange(len(pieces.first))
        for number, (event, mark) in enumerate(waiting + annotations):
            for lane in mark.lanes:
                at = int(np.searchsorted(keys, lane * count + event, "right")) - 1
                none_open = events.kind[at] == _CLOSE or (events.done[at] and self._autoreset != "same_step")
                last_ended = max(piece_in(lane, ended, np.searchsorted(ends, at, "right") - 1), self._last_ended[lane])
                if self._is_in_doubt and events.done[at] and not mark.ended:
                    self._held_annotations.append((lane, mark))
                elif mark.ended or (none_open and last_ended >= 0 and number >= len(waiting)):
                    if events.completed[at] > self._quotas[lane]:
                        continue
                    if last_ended < 0:
                        self._problems.lose("annotations", "annotate(ended=True) came before any episode had ended")
                    else:
                        self._accumulator.annotate(int(last_ended), mark.annotation)
                elif events.completed[at] < self._quotas[lane]:
                    episode = piece_in(lane, everything, np.searchsorted(pieces.last, at + events.done[at]))
                    if episode < 0:
                        self._waiting.append(Annotate(mark.annotation, False, [lane]))
                    else:
                        self._accumulator.annotate(episode, mark.annotation)

    def _carry(self, stretch: Stretch, events: _Events, pieces: _Pieces, obs: Variants) -> None:
        lanes = np.arange(self._setup.lanes)
        at = np.searchsorted(events.lane, lanes, "right") - 1
        between = np.flatnonzero((events.kind[at] != _STEP) | events.done[at])
        resets = self._resets_at(stretch, events, at[between])
        self._resets = {int(between[index]): reset for index, reset in resets.items()}
        cells = self._obs_events(events, at, stretch.size - 1) * len(lanes) + lanes
        self._obs = take(obs, (cells[:, None] * self._agents + np.arange(self._agents)).ravel())
        self._time = np.where(events.event[at] > 0, stretch.numbers(items.TIME, events.event[at]), self._time)
        self._kind, self._done, self._completed = events.kind[at], events.done[at], events.completed[at]
        self._length = np.where(self._done, 0, events.length[at])
        stays = pieces.ends_at < 0
        np.maximum.at(self._last_ended, pieces.lane[~stays], pieces.episode[~stays])
        self._episode[pieces.lane[stays]] = pieces.episode[stays]
        self._t[pieces.lane[stays]] = (pieces.t + pieces.rows)[stays]


def _shifted(flags: Array) -> Array:
    """For each entry, the flag of the one before."""
    return np.concatenate([[False], flags[:-1]])


def _latest(events: Array, until: Array | int) -> Array:
    """The last of `events` up to each of `until`, or 0."""
    latest: Array = np.append(events, 0)[np.searchsorted(events, until, "right") - 1]
    return latest


def _runs(kinds: Array, flagged: Array) -> tuple[Array, Array, Array]:
    """The `lane`, `event` and `count` of `_Events`, from each event's kind and end flag in each lane.

    A step joins the next one if it does not end its episode, and comes straight after another that did not.
    """
    is_step = kinds == _STEP
    goes_on = is_step & ~flagged
    goes_on[0] = False
    joins_next = np.zeros(kinds.shape, bool)
    joins_next[1:-1] = goes_on[1:-1] & goes_on[:-2] & is_step[2:]
    at = np.flatnonzero(((kinds != _ABSENT) & ~joins_next).T)
    lane, event = np.divmod(at, len(kinds))
    return lane, event, np.where(joins_next[event - 1, lane], np.diff(at, prepend=-1), 1)


def _running_counts(flags: Array, event: Array, carried: Array) -> Array:
    """The flags so far in each entry's lane, counted on from `carried` at its event 0."""
    counts, starts = np.cumsum(flags), np.flatnonzero(event == 0)
    counts += np.repeat(carried - counts[starts], np.diff(starts, append=len(event)))
    return counts


def _without_annotations(tape: list[Any]) -> tuple[list[Any], list[tuple[int, Annotate]]]:
    """The tape's other calls, and each annotation with the event that it follows."""
    marks = tape[items.EVENT :: WIDTH]
    places = [index for index in compress(range(len(marks)), marks) if isinstance(marks[index], Annotate)]
    if not places:
        return tape, []
    rest: list[Any] = []
    for start, stop in zip([-1, *places], [*places, len(marks)], strict=True):
        rest += tape[(start + 1) * WIDTH : stop * WIDTH]
    return rest, [(place - number, marks[place]) for number, place in enumerate(places)]

"""Finds the episodes in the calls of a single or a vector recorder, with no loop over steps.

The calls are laid out lane after lane, so that "the one before" is a shift by one, and all else follows from the end
flags. Steps in the middle of an episode decide nothing, so a run of them is one entry, and most of the work is done
for each episode and not for each step. Call 0 stands for all that came before the calls at hand.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rollbook._base.problems import Problems
from rollbook._columns.batched import row_of
from rollbook._columns.column import Array, bounds, ranges
from rollbook._columns.combine import Variants, merge, only, take
from rollbook._columns.layout import Join
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.block import INTERRUPTED, OPEN, TERMINATED, TRUNCATED, Block, Lives
from rollbook._episodes.events import Annotate, Autoreset, Calls, Close, Observe, Position, Reset, VectorStep
from rollbook._episodes.time_limit import TimeLimit

_ABSENT, _STEP, _RESET, _CLOSE = range(4)
_TELLING_FIRST_STEPS = 4
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class LaneSetup:
    lanes: int
    names: Sequence[str]  # the agents' id texts
    teams: Sequence[str | None]
    autoreset: str | None  # None until the calls settle it
    quotas: Sequence[int] | None
    is_inferred: bool = False  # nobody named the autoreset mode


@dataclass
class _Entries:
    """An entry for each lane and each call, or run of steps, in which it takes part, lane after lane."""

    lane: Array
    call: Array  # the last of a run
    count: Array  # of calls
    kind: Array
    done: Array  # it is a step that ends its episode, or a run up to one
    completed: Array  # how many episodes the lane has completed, this call included; beyond its quota, ended
    length: Array  # of the lane's episode with this call, which is 0 unless it is a step
    at_limit: Array  # it cuts an episode, at a length that is or might have become the loop's time limit
    truncates: Array  # and that is known to be the limit
    in_doubt: Array  # a later cut may show this one to be a truncation

    # The calls that are steps, and those that only observe, after call 0.
    stepped: Array
    observed: Array

    def first_call(self, at: Array) -> Array:
        first: Array = self.call[at] - self.count[at] + 1
        return first


@dataclass
class _Pieces:
    """An entry for each episode that has a part in the calls."""

    first: Array  # in `_Entries`; call 0 if it began earlier
    last: Array
    lane: Array
    episode: Array
    t: Array  # of its first row here
    rows: Array
    fresh: Array
    ends_at: Array  # in `_Entries`, or -1 if it stays open


class LaneSplitter:
    def __init__(self, setup: LaneSetup, accumulator: Accumulator, problems: Problems, start: Position | None) -> None:
        """`start` is where the recorder stood in its previous stream, or in the process that it was copied from."""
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
        self._kind = np.full(setup.lanes, _CLOSE if start is None else _RESET, np.int8)
        self._done: Array = np.zeros(setup.lanes, bool)
        self._completed = np.zeros(setup.lanes, np.int64)
        self._episode = np.full(setup.lanes, -1)
        self._last_ended = np.full(setup.lanes, -1)
        self._t = np.zeros(setup.lanes, np.int64)
        self._length = np.zeros(setup.lanes, np.int64)  # as `_t`, and beyond the quota too
        self._time = np.zeros(setup.lanes)
        self._resets: dict[int, tuple[int | None, list[Any]]] = {}
        self._obs: Variants = [] if start is None else start.obs
        self._done[:] = start is not None and start.ended
        self._kind[self._done] = _STEP

    @property
    def done(self) -> bool:
        return bool((self._completed >= self._quotas).all())

    def add(self, calls: Calls | Autoreset) -> None:
        if isinstance(calls, Autoreset):
            self._settle(calls.mode)
            return
        self._split(calls)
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
        for lane, event in self._held_annotations:
            if mode == "same_step" and self._completed[lane] < self._quotas[lane]:
                self._waiting.append(Annotate(event.annotation, False, [lane]))
            elif mode == "next_step" and self._completed[lane] <= self._quotas[lane] and self._last_ended[lane] >= 0:
                self._accumulator.annotate(int(self._last_ended[lane]), event.annotation)
        self._held_finals, self._held_annotations = [], []

    def _split(self, calls: Calls) -> None:
        flags = [each.reshape(-1, self._agents) for each in (calls.terminated, calls.truncated)]
        annotations = [(number, event) for number, event in calls.events.items() if isinstance(event, Annotate)]
        entries = self._entries(calls, flags[0] | flags[1])
        pieces = self._pieces(entries)
        obs = merge(
            [(0, held) for held in self._obs] + [(self._width, new) for new in calls.obs],
            calls.size * self._width,
            Join.EXACT,
        )
        self._annotate([(0, waiting) for waiting in self._waiting], annotations, entries, pieces, calls.size)
        if len(pieces.first):
            block = self._block(calls, flags, entries, pieces, obs)
            if self._setup.is_inferred and self._autoreset == "same_step":
                self._check_first_steps(block)
            self._accumulator.add(block, partial(self._add_finals, block.lives, calls, entries, pieces, obs))
        elif not self._has_actions:  # an action counts even where it makes no row, as it would among more calls
            self._has_actions = bool(calls.values["action"])
        self._carry(calls, entries, pieces, obs)
        self._accumulator.settle_wins(lambda: [*self._episode.tolist(), *self._last_ended.tolist()])

    def _kinds(self, calls: Calls) -> Array:
        """What each call is to each lane."""
        kinds = np.full((calls.size, self._setup.lanes), _STEP, np.int8)
        kinds[np.flatnonzero(~calls.is_step)] = _RESET
        kinds[0] = self._kind
        for call, event in calls.events.items():
            if isinstance(event, Reset):
                kinds[call] = _RESET if event.mask is None else _RESET * event.mask
            elif isinstance(event, VectorStep):
                kinds[call] = _STEP if event.active is None else _STEP * event.active
            else:
                kinds[call] = _CLOSE if isinstance(event, Close) else _ABSENT
        return kinds

    def _entries(self, calls: Calls, ends: Array) -> _Entries:
        kinds, stepped = self._kinds(calls), np.flatnonzero(calls.is_step)
        observed = np.array([call for call, event in calls.events.items() if isinstance(event, Observe)], np.int64)
        flagged = np.zeros(kinds.shape, bool)
        flagged[0] = self._done
        steps, lanes = np.divmod(np.flatnonzero(ends.all(axis=1) if self._agents > 1 else ends), self._setup.lanes)
        flagged[stepped[steps], lanes] = True
        lane, call, count = _runs(kinds, flagged)
        kind, done = kinds[call, lane], flagged[call, lane]
        if self._autoreset == "next_step":
            after_done = _shifted(done) & (kind == _STEP) & (call > 0)
            if (after_done & done).any():  # flags on a reset step mean nothing, so in a row of them each second counts
                at = np.arange(len(done))
                done = done & ((at - np.maximum.accumulate(np.where(done & ~after_done, at, 0))) % 2 == 0)
                after_done &= _shifted(done)
            kind = np.where(after_done, _RESET, kind)
            if self._setup.is_inferred:
                self._check_reset_steps(calls, np.searchsorted(stepped, call[after_done]), lane[after_done], ends)
        goes_on = (kind == _STEP) & ~done
        is_cut = _shifted(goes_on) & (kind != _STEP) & (call > 0)
        length = self._lengths(lane, call, count, kind == _STEP, goes_on)
        at_limit, truncates, in_doubt = np.zeros((3, len(lane)), bool)
        entries = _Entries(
            lane, call, count, kind, done, lane, length, at_limit, truncates, in_doubt, stepped, observed
        )
        counted, shown_late = done.astype(np.int64), []
        if is_cut.any():
            shown_late = self._judge_cuts(entries, np.flatnonzero(is_cut), counted)
        self._limit.note_length(int(length.max()))
        entries.completed = _running_counts(counted, call, self._completed)
        if self._setup.quotas is not None:
            self._count_for_quotas(entries, is_cut, counted, shown_late)
        return entries

    def _check_reset_steps(self, calls: Calls, steps: Array, lanes: Array, flags: Array) -> None:
        """Count as lost those of the steps that were taken for resets which, after all, have a reward or a flag."""
        if not len(steps):
            return
        cells = steps * self._setup.lanes + lanes
        rewards = only(take(calls.values["reward"], self._by_agent(cells)), len(cells) * self._agents)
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

    def _lengths(self, lane: Array, call: Array, count: Array, is_step: Array, goes_on: Array) -> Array:
        """The `length` of `_Entries`."""
        steps = np.where(call > 0, count * is_step, self._length[lane])
        so_far = np.cumsum(steps)
        continues = _shifted(goes_on) & is_step & (call > 0)
        lengths: Array = so_far - np.maximum.accumulate(np.where(continues, 0, so_far - steps))
        return lengths

    def _judge_cuts(self, entries: _Entries, at: Array, counted: Array) -> list[tuple[int, int]]:
        """Find which of the entries `at` truncate their episodes, and mark in `counted` those that do so at once.

        Returns the lane of each episode that only a later cut showed to be truncated, and that cut's call.
        """
        at = at[np.argsort(entries.call[at], kind="stable")]
        call, longest = entries.call[at], np.zeros(entries.call.max() + 1, np.int64)
        np.maximum.at(longest, entries.call, entries.length)
        # With quotas, a reset of all lanes ends the stream, so no second one could come.
        resets = call if self._setup.quotas is None else np.arange(len(at))
        longest = np.maximum.accumulate(longest)[call]
        cuts = self._limit.judge(entries.length[at - 1], longest, entries.kind[at] == _RESET, resets)
        is_shown = cuts.shown_by >= 0
        entries.at_limit[at], entries.truncates[at] = cuts.at_limit, is_shown
        is_late = is_shown & (call[cuts.shown_by] > call)
        counted[at[is_shown & ~is_late]] = 1
        shown_late = list(zip(entries.lane[at[is_late]].tolist(), call[cuts.shown_by[is_late]].tolist(), strict=True))
        if cuts.earlier_shown_by >= 0:
            self._accumulator.truncate_episodes_in_doubt()
            shown_late[:0] = [(lane, int(call[cuts.earlier_shown_by])) for lane in self._lanes_in_doubt]
        if cuts.in_doubt:
            self._accumulator.forget_episodes_in_doubt()
            entries.in_doubt[at[cuts.in_doubt]] = True
            self._lanes_in_doubt = entries.lane[at[cuts.in_doubt]].tolist()
        return shown_late

    def _count_for_quotas(
        self, entries: _Entries, is_cut: Array, counted: Array, shown_late: list[tuple[int, int]]
    ) -> None:
        """Add to `completed` what only a quota cares about."""
        quotas, ends = self._quotas[entries.lane], (is_cut | entries.done) & (entries.call > 0)
        # An episode that is truncated afterwards counts at its lane's next end, so that none is recorded in part.
        owed = [(lane, 0) for lane in np.repeat(np.arange(len(self._owed)), self._owed).tolist()]
        self._owed[:] = 0
        for lane, call in owed + shown_late:
            found = np.flatnonzero(ends & (entries.lane == lane) & (entries.call >= call))
            if not len(found):
                self._owed[lane] += 1
            elif entries.completed[found[0]] < quotas[found[0]]:
                counted[found[0]] += 1
                entries.completed = _running_counts(counted, entries.call, self._completed)
        # Beyond the quota each end counts, so that no annotation of an unrecorded episode goes to a recorded one.
        counted[is_cut & (entries.completed - counted >= quotas)] = 1
        entries.completed = _running_counts(counted, entries.call, self._completed)

    def _pieces(self, entries: _Entries) -> _Pieces:
        carried = entries.call == 0
        member = (entries.kind == _STEP) & ~(carried & entries.done)
        if self._setup.quotas is not None:
            member &= entries.completed - entries.done < self._quotas[entries.lane]
        goes_on = member & _shifted(member & ~entries.done) & ~carried
        first = np.flatnonzero(member & ~goes_on)
        last = np.flatnonzero(member & ~np.append(goes_on[1:], False))
        lane, fresh = entries.lane[first], ~carried[first]
        episode = self._episode[lane]
        starters = np.flatnonzero(fresh)
        order = np.argsort(entries.first_call(first[starters]), kind="stable")  # by start, with ties by lane
        episode[starters[order]] = self._episodes + np.arange(len(starters))
        self._episodes += len(starters)
        interrupted = ~np.append(carried[1:], True)[last]
        ends_at = np.where(entries.done[last], last, np.where(interrupted, last + 1, -1))
        edges = bounds(entries.count)
        rows = edges[last + 1] - edges[first + ~fresh]
        return _Pieces(first, last, lane, episode, np.where(fresh, 0, self._t[lane]), rows, fresh, ends_at)

    def _block(
        self,
        calls: Calls,
        flags: list[Array],
        entries: _Entries,
        pieces: _Pieces,
        obs: Variants,
    ) -> Block:
        lanes, agents, count = self._setup.lanes, self._agents, len(pieces.first)
        at = ranges(pieces.first + ~pieces.fresh, pieces.last - pieces.first + pieces.fresh)
        lane, call, counts = entries.lane[at], entries.first_call(at), entries.count[at]
        own = self._by_agent(ranges(np.searchsorted(entries.stepped, call) * lanes + lane, counts, lanes))
        acted_on = self._by_agent(ranges(self._obs_calls(entries, at - 1, call - 1) * lanes + lane, counts, lanes))
        values, actions = {name: take(given, own) for name, given in calls.values.items()}, calls.values["action"]
        terminated, truncated = (flag.ravel()[own] for flag in flags)

        rows, ends_at = np.tile(pieces.rows, agents), np.tile(pieces.ends_at, agents)
        outcome = np.where(ends_at < 0, OPEN, INTERRUPTED)
        outcome[(ends_at >= 0) & entries.truncates[ends_at]] = TRUNCATED
        ended_itself = np.tile(entries.done[pieces.last], agents)
        completed = np.flatnonzero(ended_itself)
        forgotten = self._forgotten(calls, entries, pieces)
        outcome[completed] = np.where(terminated[np.cumsum(rows)[completed] - 1], TERMINATED, TRUNCATED)
        end_calls = np.where(pieces.ends_at < 0, 0, entries.call[pieces.ends_at])
        first_action = 0 if self._has_actions else _NEVER
        if actions and not self._has_actions:
            earliest = min(int(variant.rows[0]) for variant in actions) // self._width
            first_action, self._has_actions = int(entries.stepped[earliest]), True
        before = entries.call[pieces.first - pieces.fresh]
        agent, spans = np.repeat(np.arange(agents), count), np.flatnonzero(rows)
        lane = np.tile(pieces.lane, agents)
        return Block(
            lives=Lives(self._setup.names, agent, np.tile(pieces.episode, agents), lane, np.zeros(len(rows), np.int32)),
            teams=self._setup.teams,
            slot=lane * agents + agent,
            rows=rows,
            fresh=np.tile(pieces.fresh, agents),
            started_at=np.tile(self._start_times(calls, before, entries, pieces), agents),
            outcome=outcome,
            ended_itself=ended_itself,
            at_limit=(ends_at >= 0) & entries.at_limit[ends_at],
            ended_at=np.tile(calls.time[end_calls], agents),
            clock=np.tile(calls.clock[end_calls], agents),
            has_actions=np.tile(end_calls >= first_action, agents),
            resets=self._block_resets(calls, entries, pieces),
            span_life=spans,
            span_t=np.tile(pieces.t, agents)[spans],
            span_rows=rows[spans],
            obs=take(obs, acted_on, share=True),
            action=values.pop("action"),
            reward=only(values.pop("reward"), len(own)),
            terminated=terminated,
            truncated=truncated,
            info=only(values.pop("info"), len(own)),
            others={name: only(given, len(own)) for name, given in values.items()},
            in_doubt=pieces.episode[(pieces.ends_at >= 0) & entries.in_doubt[pieces.ends_at]].tolist(),
            forgotten=None if forgotten is None else np.tile(forgotten, (agents, 1)),
        )

    def _forgotten(self, calls: Calls, entries: _Entries, pieces: _Pieces) -> Array | None:
        """For each piece, the return and the length that resets wiped from its monitor while it was open."""
        events = {at: event for at, event in calls.events.items() if getattr(event, "forgotten", None) is not None}
        if not events:
            return None
        readings = np.concatenate([event.forgotten for event in events.values()])
        call, lane = np.repeat(list(events), self._setup.lanes), np.tile(np.arange(self._setup.lanes), len(events))
        starts = pieces.lane * calls.size + entries.first_call(pieces.first)
        piece = np.searchsorted(starts, lane * calls.size + call) - 1
        ends = np.where(pieces.ends_at < 0, calls.size, entries.call[pieces.ends_at])
        was_open = (piece >= 0) & (pieces.lane[piece] == lane) & (call <= ends[piece])
        sums = np.zeros((len(starts), 2))
        np.add.at(sums, piece[was_open], readings[was_open])
        return sums

    def _by_agent(self, cells: Array) -> Array:
        """From rows of lanes to rows of agents: all those of the first agent, then those of the next."""
        return cells if self._agents == 1 else (cells * self._agents + np.arange(self._agents)[:, None]).ravel()

    def _obs_calls(self, entries: _Entries, at: Array, latest: Array | int) -> Array:
        """The call whose observation a lane holds after `at`, where `latest` is the last call since then."""
        held: Array = entries.call[at]
        if len(entries.observed):
            np.maximum(held, _latest(entries.observed, latest), out=held)
        if self._autoreset == "same_step":
            # A lane that pauses between episodes is given its first observation while it is not active.
            ended = np.flatnonzero(entries.done[at])
            held[ended] = np.maximum(held[ended], _latest(entries.stepped, np.broadcast_to(latest, held.shape)[ended]))
        return held

    def _start_times(self, calls: Calls, before: Array, entries: _Entries, pieces: _Pieces) -> Array:
        times = np.where(before > 0, calls.time[before], self._time[pieces.lane])
        unknown = np.flatnonzero(times == 0)  # a step with no reset before it
        times[unknown] = calls.time[entries.first_call(pieces.first[unknown])]
        return times

    def _block_resets(self, calls: Calls, entries: _Entries, pieces: _Pieces) -> dict[int, tuple[int | None, Any]]:
        starters = np.flatnonzero(pieces.fresh)
        before = pieces.first[starters] - 1
        if self._autoreset == "disabled" and self._obs and entries.done[before].any():
            self._problems.notice("an env was stepped after its end with no reset; that is recorded as a new episode")
        return {
            agent * len(pieces.first) + int(starters[index]): (seed, info)
            for index, (seed, infos) in self._resets_at(calls, entries, before).items()
            for agent, info in enumerate(infos)
        }

    def _resets_at(self, calls: Calls, entries: _Entries, at: Array) -> dict[int, tuple[int | None, list[Any]]]:
        """For those of `at` after which an episode has a seed or a reset info: the seed, and each agent's info."""
        resets = {}
        has_more = np.zeros(calls.size, bool)  # most calls have neither, and need no look
        has_more[0] = bool(self._resets)
        has_more[list(calls.events)] = True
        is_reset_at = entries.kind[at] == _RESET
        indexes = np.flatnonzero(has_more[entries.call[at]] | (is_reset_at & calls.has_info[entries.call[at]]))
        found = (indexes, entries.call[at[indexes]], entries.lane[at[indexes]], is_reset_at[indexes])
        for index, call, lane, is_reset in zip(*(column.tolist() for column in found), strict=True):
            if not call:
                if lane in self._resets:
                    resets[index] = self._resets[lane]
                continue
            event, rows = calls.events.get(call), range(lane * self._agents, (lane + 1) * self._agents)
            seed = event.seeds[lane] if isinstance(event, Reset) and event.seeds else None
            infos = [calls.info_at(call, row) for row in rows] if is_reset and calls.has_info[call] else None
            if not is_reset and isinstance(event, VectorStep) and event.reset_info is not None:
                infos = [row_of(event.reset_info, row, True) for row in rows]
            if seed is not None or infos is not None:
                resets[index] = (seed, infos or [None] * self._agents)
        return resets

    def _add_finals(self, lives: Lives, calls: Calls, entries: _Entries, pieces: _Pieces, obs: Variants) -> None:
        last = pieces.last[pieces.ends_at >= 0]
        if not len(last):
            return
        lives = lives.take(np.tile(pieces.ends_at >= 0, self._agents))
        rows = self._by_agent(entries.call[last] * self._setup.lanes + entries.lane[last])
        given: Variants = []
        if self._is_in_doubt:
            held = np.tile(entries.done[last], self._agents)
            self._held_finals.append((lives.take(held), take(obs, rows[held])))
            lives, rows = lives.take(~held), rows[~held]
        elif self._autoreset == "same_step":  # where the observation of a last step is already the next episode's
            was_reset = np.flatnonzero(np.tile(entries.done[last], self._agents))
            given = [variant.spread(was_reset, len(rows)) for variant in calls.final_obs(rows[was_reset])]
            rows[was_reset] = -1
        if len(rows):
            finals = merge([(0, variant) for variant in (*take(obs, rows), *given)], len(rows), Join.EXACT)
            self._accumulator.add_finals(lives, finals)

    def _annotate(
        self,
        waiting: list[tuple[int, Annotate]],
        annotations: list[tuple[int, Annotate]],
        entries: _Entries,
        pieces: _Pieces,
        count: int,
    ) -> None:
        self._waiting = []
        if not waiting and not annotations:
            return
        keys, ended = entries.lane * count + entries.call, np.flatnonzero(pieces.ends_at >= 0)
        ends = pieces.ends_at[ended]

        def piece_in(lane: int, candidates: Array, index: Any) -> int:
            found = 0 <= index < len(candidates) and pieces.lane[candidates[index]] == lane
            return int(pieces.episode[candidates[index]]) if found else -1

        everything = np.arange(len(pieces.first))
        for number, (call, event) in enumerate(waiting + annotations):
            for lane in event.lanes:
                at = int(np.searchsorted(keys, lane * count + call, "right")) - 1
                none_open = entries.kind[at] == _CLOSE or (entries.done[at] and self._autoreset != "same_step")
                last_ended = max(piece_in(lane, ended, np.searchsorted(ends, at, "right") - 1), self._last_ended[lane])
                if self._is_in_doubt and entries.done[at] and not event.ended:
                    self._held_annotations.append((lane, event))
                elif event.ended or (none_open and last_ended >= 0 and number >= len(waiting)):
                    if entries.completed[at] > self._quotas[lane]:
                        continue
                    if last_ended < 0:
                        self._problems.lose("annotations", "annotate(ended=True) came before any episode had ended")
                    else:
                        self._accumulator.annotate(int(last_ended), event.annotation)
                elif entries.completed[at] < self._quotas[lane]:
                    episode = piece_in(lane, everything, np.searchsorted(pieces.last, at + entries.done[at]))
                    if episode < 0:
                        self._waiting.append(Annotate(event.annotation, False, [lane]))
                    else:
                        self._accumulator.annotate(episode, event.annotation)

    def _carry(self, calls: Calls, entries: _Entries, pieces: _Pieces, obs: Variants) -> None:
        lanes = np.arange(self._setup.lanes)
        at = np.searchsorted(entries.lane, lanes, "right") - 1
        between = np.flatnonzero((entries.kind[at] != _STEP) | entries.done[at])
        resets = self._resets_at(calls, entries, at[between])
        self._resets = {int(between[index]): reset for index, reset in resets.items()}
        cells = self._obs_calls(entries, at, calls.size - 1) * len(lanes) + lanes
        self._obs = take(obs, (cells[:, None] * self._agents + np.arange(self._agents)).ravel())
        self._time = np.where(entries.call[at] > 0, calls.time[entries.call[at]], self._time)
        self._kind, self._done, self._completed = entries.kind[at], entries.done[at], entries.completed[at]
        self._length = np.where(self._done, 0, entries.length[at])
        stays = pieces.ends_at < 0
        np.maximum.at(self._last_ended, pieces.lane[~stays], pieces.episode[~stays])
        self._episode[pieces.lane[stays]] = pieces.episode[stays]
        self._t[pieces.lane[stays]] = (pieces.t + pieces.rows)[stays]


def _shifted(flags: Array) -> Array:
    """For each entry, the flag of the one before."""
    return np.concatenate([[False], flags[:-1]])


def _latest(entries: Array, until: Array | int) -> Array:
    """The last of `calls` up to each of `until`, or 0."""
    latest: Array = np.append(entries, 0)[np.searchsorted(entries, until, "right") - 1]
    return latest


def _runs(kinds: Array, flagged: Array) -> tuple[Array, Array, Array]:
    """The `lane`, `call` and `count` of `_Entries`, from each call's kind and end flag in each lane.

    A step joins the next one if it does not end its episode, and comes straight after another that did not.
    """
    is_step = kinds == _STEP
    goes_on = is_step & ~flagged
    goes_on[0] = False
    joins_next = np.zeros(kinds.shape, bool)
    joins_next[1:-1] = goes_on[1:-1] & goes_on[:-2] & is_step[2:]
    at = np.flatnonzero(((kinds != _ABSENT) & ~joins_next).T)
    lane, call = np.divmod(at, len(kinds))
    return lane, call, np.where(joins_next[call - 1, lane], np.diff(at, prepend=-1), 1)


def _running_counts(flags: Array, call: Array, carried: Array) -> Array:
    """The flags so far in each entry's lane, counted on from `carried` at its call 0."""
    counts, starts = np.cumsum(flags), np.flatnonzero(call == 0)
    counts += np.repeat(carried - counts[starts], np.diff(starts, append=len(call)))
    return counts

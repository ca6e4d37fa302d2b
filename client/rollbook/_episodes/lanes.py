"""Splits the calls of a single or a vector recorder into episodes, and hands their rows to the accumulator.

`lane_episodes.py` finds where the episodes lie, and explains entries and pieces. This module gathers what belongs to
each episode: its rows, its seed and reset info, its final observations and its annotations.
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
from rollbook._episodes.block import INTERRUPTED, OPEN, TERMINATED, TRUNCATED, Block, Lives, Spans
from rollbook._episodes.events import Annotate, Autoreset, Calls, Position, Reset, VectorStep
from rollbook._episodes.lane_episodes import CLOSE, NEVER, RESET, STEP, Entries, EpisodeFinder, Pieces
from rollbook._episodes.reward_vectors import is_paid, numbers_and_vectors

_TELLING_FIRST_STEPS = 4  # so many first steps without a reward are taken as a sign of a wrong autoreset mode


@dataclass(frozen=True)
class LaneSetup:
    lanes: int
    names: Sequence[str]  # the agents' id texts
    teams: Sequence[str | None]
    autoreset: str | None  # None until the calls settle it
    quotas: Sequence[int] | None
    is_inferred: bool = False  # nobody named the autoreset mode


class LaneSplitter:
    def __init__(self, setup: LaneSetup, accumulator: Accumulator, problems: Problems, start: Position | None) -> None:
        """`start` is where the recorder stood in its previous stream, or in the process that it was copied from."""
        self._setup = setup
        self._accumulator = accumulator
        self._problems = problems
        self._agents = len(setup.names)
        self._width = setup.lanes * self._agents
        self._finder = EpisodeFinder(setup.lanes, setup.quotas, accumulator, start)
        self._autoreset = setup.autoreset or "same_step"  # until an episode ends, all modes give the same rows
        self._told_autoreset = setup.autoreset  # the mode that readers know of
        # While the mode is in doubt, what depends on it waits: last observations, and annotations of ended lanes.
        self._is_in_doubt = False
        self._held_finals: list[tuple[Lives, Variants]] = []
        self._held_annotations: list[tuple[int, Annotate]] = []
        self._unpaid_first_steps = 0  # -1 once the rewards have shown that such steps may be transitions
        self._has_actions = False
        self._waiting: list[Annotate] = []  # for episodes that have no step, and so no number, yet
        # For each lane, from its latest call: the time, the clock, the seed and infos for its next episode, and the
        # observation.
        self._time, self._clock = np.zeros(setup.lanes), np.zeros(setup.lanes, np.int64)
        self._resets: dict[int, tuple[int | None, list[Any]]] = {}
        self._obs: Variants = [] if start is None else start.obs

    @property
    def done(self) -> bool:
        return bool((self._finder.completed >= self._finder.quotas).all())

    def add(self, calls: Calls | Autoreset) -> None:
        if isinstance(calls, Autoreset):
            self._settle(calls.mode)
            return
        self._split(calls)
        if self._is_in_doubt and self._finder.is_closed:
            self._settle("same_step")

    def _settle(self, mode: str | None) -> None:
        """Take `mode` for the autoreset mode, and pass on what has waited for it. None puts the mode in doubt."""
        self._autoreset, self._is_in_doubt = mode or "same_step", mode is None
        if mode is None:
            return
        if mode != self._told_autoreset:
            self._told_autoreset = mode
            self._accumulator.amend(autoreset=mode)
        for lives, obs in self._held_finals:
            self._accumulator.add_finals(lives, obs if mode == "next_step" else [])
        completed, quotas, last_ended = self._finder.completed, self._finder.quotas, self._finder.last_ended
        for lane, event in self._held_annotations:
            if mode == "same_step" and completed[lane] < quotas[lane]:
                self._waiting.append(Annotate(event.annotation, False, [lane]))
            elif mode == "next_step" and completed[lane] <= quotas[lane] and last_ended[lane] >= 0:
                self._accumulator.annotate(int(last_ended[lane]), event.annotation)
        self._held_finals, self._held_annotations = [], []

    def _split(self, calls: Calls) -> None:
        finder, flags = self._finder, (calls.terminated | calls.truncated).reshape(-1, self._agents)
        ends = np.asarray(flags.all(axis=1)) if self._agents > 1 else flags
        entries, pieces = finder.find(calls, ends, self._autoreset)
        if self._setup.is_inferred and entries.is_reset_step.any():
            self._check_reset_steps(calls, entries, flags)
        obs = merge(
            [(0, held) for held in self._obs] + [(self._width, new) for new in calls.obs],
            calls.size * self._width,
            Join.EXACT,
        )
        self._annotate(calls, entries, pieces)
        first_action = self._first_action(calls, entries)
        if len(pieces.first):
            block = self._block(calls, entries, pieces, obs, first_action)
            if self._setup.is_inferred and self._autoreset == "same_step":
                self._check_first_steps(block)
            self._accumulator.add(block, partial(self._add_finals, block.lives, calls, entries, pieces, obs))
        self._carry(calls, entries, pieces, obs)
        self._accumulator.settle_wins(lambda: [*finder.episode.tolist(), *finder.last_ended.tolist()])

    def _first_action(self, calls: Calls, entries: Entries) -> int:
        """The call that gave the stream its first action, even if it made no row. It is 0 if that came earlier."""
        if self._has_actions:
            return 0
        if not (actions := calls.values["action"]):
            return NEVER
        self._has_actions = True
        return int(entries.stepped[min(variant.rows[0] for variant in actions) // self._width])

    def _check_reset_steps(self, calls: Calls, entries: Entries, flags: Array) -> None:
        """Count as lost the steps that were taken for resets, but have a reward or an end flag."""
        at = entries.is_reset_step
        cells = np.searchsorted(entries.stepped, entries.call[at]) * self._setup.lanes + entries.lane[at]
        rewards = take(calls.values["reward"], self._by_agent(cells))
        was_paid = is_paid(rewards, len(cells) * self._agents).reshape(self._agents, -1).any(axis=0)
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
        unpaid = np.flatnonzero(~is_paid([block.reward, block.reward_vector], block.reward.size))
        if not np.array_equal(unpaid, bounds(block.rows)[:-1][follows_end]):
            self._unpaid_first_steps = -1
            return
        self._unpaid_first_steps += len(unpaid)
        if self._unpaid_first_steps >= _TELLING_FIRST_STEPS:
            self._problems.notice(
                "only the step after each episode's end has no reward, yet it is recorded as a transition. If this env "
                'resets in that step, as those of Gymnasium 1 do, pass autoreset="next_step"'
            )

    def _block(self, calls: Calls, entries: Entries, pieces: Pieces, obs: Variants, first_action: int) -> Block:
        """Each piece becomes a life for each agent: all those of the first agent, then those of the next."""
        lanes, agents, count = self._setup.lanes, self._agents, len(pieces.first)
        at = ranges(pieces.first + ~pieces.fresh, pieces.last - pieces.first + pieces.fresh)
        lane, call, counts = entries.lane[at], entries.first_call(at), entries.count[at]
        own = self._by_agent(ranges((np.cumsum(calls.is_step) - 1)[call] * lanes + lane, counts, lanes))
        acted_on = self._by_agent(ranges(self._obs_calls(entries, at - 1, call - 1) * lanes + lane, counts, lanes))
        values = {name: take(given, own) for name, given in calls.values.items()}
        reward, reward_vector = numbers_and_vectors(values.pop("reward"), len(own))
        terminated = calls.terminated.ravel()[own]

        rows, ends_at = np.tile(pieces.rows, agents), np.tile(pieces.ends_at, agents)
        outcome = np.where(ends_at < 0, OPEN, INTERRUPTED)
        outcome[(ends_at >= 0) & entries.truncates[ends_at]] = TRUNCATED
        ended_itself = np.tile(entries.done[pieces.last], agents)
        completed = np.flatnonzero(ended_itself)
        forgotten = self._forgotten(calls, entries, pieces)
        outcome[completed] = np.where(terminated[np.cumsum(rows)[completed] - 1], TERMINATED, TRUNCATED)
        end_calls = np.where(pieces.ended, entries.call[pieces.ends_at], 0)
        last_steps = entries.call[pieces.last]  # the reset that cuts an episode may come long after
        agent, spans = np.repeat(np.arange(agents), count), np.flatnonzero(rows)
        lane = np.tile(pieces.lane, agents)
        lives = Lives(self._setup.names, agent, np.tile(pieces.episode, agents), lane, np.zeros(len(rows), np.int32))
        return Block(
            lives=lives,
            teams=self._setup.teams,
            slot=lane * agents + agent,
            rows=rows,
            fresh=np.tile(pieces.fresh, agents),
            started_at=np.tile(self._start_times(calls, entries, pieces), agents),
            outcome=outcome,
            ended_itself=ended_itself,
            at_limit=(ends_at >= 0) & entries.at_limit[ends_at],
            ended_at=np.tile(np.where(last_steps > 0, calls.time[last_steps], self._time[pieces.lane]), agents),
            clock=np.tile(np.where(last_steps > 0, calls.clock[last_steps], self._clock[pieces.lane]), agents),
            has_actions=np.tile(end_calls >= first_action, agents),
            resets=self._block_resets(calls, entries, pieces),
            spans=Spans(lives, spans, np.tile(pieces.t, agents)[spans], rows[spans]),
            obs=take(obs, acted_on, share=True),
            action=values.pop("action"),
            reward=reward,
            reward_vector=reward_vector,
            terminated=terminated,
            truncated=calls.truncated.ravel()[own],
            info=only(values.pop("info"), len(own)),
            extras=only(values.pop("extras"), len(own)),
            others={name: only(given, len(own)) for name, given in values.items()},
            in_doubt=pieces.episode[pieces.ended & entries.in_doubt[pieces.ends_at]].tolist(),
            forgotten=None if forgotten is None else np.tile(forgotten, (agents, 1)),
        )

    def _forgotten(self, calls: Calls, entries: Entries, pieces: Pieces) -> Array | None:
        """For each piece, the return and the length that resets wiped from its monitor while it was open."""
        events = {at: event for at, event in calls.events.items() if getattr(event, "forgotten", None) is not None}
        if not events:
            return None
        readings = np.concatenate([event.forgotten for event in events.values()])
        call, lane = np.repeat(list(events), self._setup.lanes), np.tile(np.arange(self._setup.lanes), len(events))
        starts = pieces.lane * calls.size + entries.first_call(pieces.first)
        piece = np.searchsorted(starts, lane * calls.size + call) - 1
        ends = np.where(pieces.ended, entries.call[pieces.ends_at], calls.size)
        was_open = (piece >= 0) & (pieces.lane[piece] == lane) & (call <= ends[piece])
        sums = np.zeros((len(starts), 2))
        np.add.at(sums, piece[was_open], readings[was_open])
        return sums

    def _by_agent(self, cells: Array) -> Array:
        """The agents' rows for `cells`, each of which is one lane in one call. The first agent's rows come first."""
        return cells if self._agents == 1 else (cells * self._agents + np.arange(self._agents)[:, None]).ravel()

    def _obs_calls(self, entries: Entries, at: Array, latest: Array | int) -> Array:
        """For each of the entries `at`, the call whose observation its lane holds once the call `latest` is over."""
        held: Array = entries.call[at]
        if len(entries.observed):
            np.maximum(held, _latest(entries.observed, latest), out=held)
        if self._autoreset == "same_step":
            # A lane that pauses between episodes is given its first observation while it is not active.
            ended = np.flatnonzero(entries.done[at])
            held[ended] = np.maximum(held[ended], _latest(entries.stepped, np.broadcast_to(latest, held.shape)[ended]))
        return held

    def _start_times(self, calls: Calls, entries: Entries, pieces: Pieces) -> Array:
        """An episode starts at the time of the call before its first step."""
        before = entries.call[pieces.first - pieces.fresh]
        times = np.where(before > 0, calls.time[before], self._time[pieces.lane])
        unknown = np.flatnonzero(times == 0)  # a step with no reset before it
        times[unknown] = calls.time[entries.first_call(pieces.first[unknown])]
        return times

    def _block_resets(self, calls: Calls, entries: Entries, pieces: Pieces) -> dict[int, tuple[int | None, Any]]:
        starters = np.flatnonzero(pieces.fresh)
        before = pieces.first[starters] - 1
        if self._autoreset == "disabled" and self._obs and entries.done[before].any():
            self._problems.notice("an env was stepped after its end with no reset; that is recorded as a new episode")
        return {
            agent * len(pieces.first) + int(starters[index]): (seed, info)
            for index, (seed, infos) in self._resets_at(calls, entries, before).items()
            for agent, info in enumerate(infos)
        }

    def _resets_at(self, calls: Calls, entries: Entries, at: Array) -> dict[int, tuple[int | None, list[Any]]]:
        """The seed and each agent's reset info for an episode that follows each of the entries `at`.

        The keys index `at`. An entry that gives neither is left out.
        """
        resets = {}
        has_more = np.zeros(calls.size, bool)  # most calls have neither, and need no look
        has_more[0] = bool(self._resets)
        has_more[list(calls.events)] = True
        is_reset_at = entries.kind[at] == RESET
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

    def _add_finals(self, lives: Lives, calls: Calls, entries: Entries, pieces: Pieces, obs: Variants) -> None:
        last = pieces.last[pieces.ended]
        if not len(last):
            return
        lives = lives.take(np.tile(pieces.ended, self._agents))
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

    def _annotate(self, calls: Calls, entries: Entries, pieces: Pieces) -> None:
        """Give each annotation to its episode. Those that were waiting for one are tried again, as part of call 0."""
        annotations = [(0, event) for event in self._waiting]
        annotations += [(call, event) for call, event in calls.events.items() if isinstance(event, Annotate)]
        self._waiting = []
        if not annotations:
            return
        finder, keys, ended = self._finder, entries.lane * calls.size + entries.call, np.flatnonzero(pieces.ended)
        ends = pieces.ends_at[ended]

        def piece_in(lane: int, candidates: Array, index: Any) -> int:
            found = 0 <= index < len(candidates) and pieces.lane[candidates[index]] == lane
            return int(pieces.episode[candidates[index]]) if found else -1

        everything = np.arange(len(pieces.first))
        for call, event in annotations:
            for lane in event.lanes:
                at = int(np.searchsorted(keys, lane * calls.size + call, "right")) - 1
                none_open = entries.kind[at] == CLOSE or (entries.done[at] and self._autoreset != "same_step")
                last_ended = max(piece_in(lane, ended, np.searchsorted(ends, at, "right") - 1), finder.last_ended[lane])
                if self._is_in_doubt and entries.done[at] and not event.ended:
                    self._held_annotations.append((lane, event))
                elif event.ended or (none_open and last_ended >= 0 and call > 0):
                    if entries.completed[at] > finder.quotas[lane]:
                        continue
                    if last_ended < 0:
                        self._problems.lose("annotations", "annotate(ended=True) came before any episode had ended")
                    else:
                        self._accumulator.annotate(int(last_ended), event.annotation)
                elif entries.completed[at] < finder.quotas[lane]:
                    episode = piece_in(lane, everything, np.searchsorted(pieces.last, at + entries.done[at]))
                    if episode < 0:
                        self._waiting.append(Annotate(event.annotation, False, [lane]))
                    else:
                        self._accumulator.annotate(episode, event.annotation)

    def _carry(self, calls: Calls, entries: Entries, pieces: Pieces, obs: Variants) -> None:
        """Remember where each lane stands after these calls."""
        lanes = np.arange(self._setup.lanes)
        at = np.searchsorted(entries.lane, lanes, "right") - 1
        between = np.flatnonzero((entries.kind[at] != STEP) | entries.done[at])
        resets = self._resets_at(calls, entries, at[between])
        self._resets = {int(between[index]): reset for index, reset in resets.items()}
        cells = self._obs_calls(entries, at, calls.size - 1) * len(lanes) + lanes
        self._obs = take(obs, (cells[:, None] * self._agents + np.arange(self._agents)).ravel())
        self._time = np.where(entries.call[at] > 0, calls.time[entries.call[at]], self._time)
        self._clock = np.where(entries.call[at] > 0, calls.clock[entries.call[at]], self._clock)
        self._finder.advance(entries, pieces, at)


def _latest(calls: Array, until: Array | int) -> Array:
    """The last of `calls` up to each of `until`, or 0."""
    latest: Array = np.append(calls, 0)[np.searchsorted(calls, until, "right") - 1]
    return latest

"""Finds where the episodes of each lane begin and end in a recorder's calls, with no loop over steps.

The calls are laid out as *entries*, lane after lane, so that a shift by one gives each entry the one before it. Steps
in the middle of an episode decide nothing, so a run of them is a single entry, and most of the work is done for each
episode rather than for each step. Each lane's first entry is call 0, which stands for all its earlier calls.

An episode is *cut* if a reset or a close ends it before an end flag does. A lane's *quota* is its `episodes_per_lane`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollbook._columns.column import Array
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.events import Calls, Close, Observe, Position, Reset, VectorStep
from rollbook._episodes.time_limit import TimeLimit

ABSENT, STEP, RESET, CLOSE = range(4)  # what a call is to one lane
NEVER = np.iinfo(np.int64).max


@dataclass
class Entries:
    """Each array has an item for each call, or run of steps, in which a lane takes part, lane after lane."""

    lane: Array
    call: Array  # the last one, if the entry is a run of steps
    count: Array  # how many calls the entry stands for
    kind: Array
    is_reset_step: Array  # it was given as a step, but only reset the lane, so its `kind` is RESET
    done: Array  # its last step ends the episode
    length: Array  # of the lane's episode up to and including this entry; 0 unless the entry is a step
    completed: Array  # how many episodes the lane has completed by then. Beyond its quota, every end counts
    at_limit: Array  # it cuts an episode at a length that is, or might have become, the loop's time limit
    truncates: Array  # it cuts an episode at a length that is known to be that limit
    in_doubt: Array  # it cuts an episode that a later cut may yet show to be truncated

    # These two are not by entry. They list the calls that are steps, and those that only give an observation.
    stepped: Array
    observed: Array

    def first_call(self, at: Array) -> Array:
        first: Array = self.call[at] - self.count[at] + 1
        return first


@dataclass
class Pieces:
    """A piece is the part of one episode that lies in the calls at hand. Each array has an item for each piece."""

    first: Array  # its first entry, which is the lane's call 0 if the episode began earlier
    last: Array  # its last entry
    lane: Array
    episode: Array
    t: Array  # how many steps the episode had before this piece
    rows: Array  # how many steps it has in this piece
    fresh: Array  # the episode begins here
    ends_at: Array  # the entry that ends the episode, or -1 if it stays open

    @property
    def ended(self) -> Array:
        return self.ends_at >= 0


class EpisodeFinder:
    """For each group of calls, use `find` and then `advance`. The public arrays have an item for each lane."""

    def __init__(
        self, lanes: int, quotas: Sequence[int] | None, accumulator: Accumulator, start: Position | None
    ) -> None:
        self.quotas = np.array(quotas or [NEVER] * lanes)
        self.completed = np.zeros(lanes, np.int64)
        self.episode = np.full(lanes, -1)  # the number of the latest episode that was left open
        self.last_ended = np.full(lanes, -1)
        self._lanes = lanes
        self._has_quotas = quotas is not None
        self._accumulator = accumulator
        self._limit = TimeLimit()
        self._lanes_in_doubt: list[int] = []  # the lane of each episode that may yet turn out to be truncated
        self._owed: list[int] = []  # the lane of each episode that did turn out so, until its quota has counted it
        self._episodes = 0
        # Each lane's latest entry, which becomes its call 0.
        self._done: Array = np.full(lanes, start is not None and start.ended, bool)
        self._kind = np.where(self._done, STEP, CLOSE if start is None else RESET)
        self._length = np.zeros(lanes, np.int64)

    @property
    def is_closed(self) -> bool:
        return bool((self._kind == CLOSE).all())

    def find(self, calls: Calls, ends: Array, autoreset: str) -> tuple[Entries, Pieces]:
        """`ends` says for each step, and within it for each lane, whether the lane's episode is flagged as over."""
        entries = self._entries(calls, ends, autoreset)
        return entries, self._pieces(entries)

    def advance(self, entries: Entries, pieces: Pieces, at: Array) -> None:
        """Move on past the calls. `at` has each lane's last entry."""
        self._kind, self._done, self.completed = entries.kind[at], entries.done[at], entries.completed[at]
        self._length = np.where(self._done, 0, entries.length[at])
        ended = pieces.ended
        np.maximum.at(self.last_ended, pieces.lane[ended], pieces.episode[ended])
        self.episode[pieces.lane[~ended]] = pieces.episode[~ended]

    def _kinds(self, calls: Calls) -> Array:
        """What each call is to each lane."""
        kinds = np.full((calls.size, self._lanes), STEP, np.int8)
        kinds[np.flatnonzero(~calls.is_step)] = RESET
        kinds[0] = self._kind
        for call, event in calls.events.items():
            if isinstance(event, Reset):
                kinds[call] = RESET if event.mask is None else RESET * event.mask
            elif isinstance(event, VectorStep):
                kinds[call] = STEP if event.active is None else STEP * event.active
            else:
                kinds[call] = CLOSE if isinstance(event, Close) else ABSENT
        return kinds

    def _entries(self, calls: Calls, ends: Array, autoreset: str) -> Entries:
        kinds, stepped = self._kinds(calls), np.flatnonzero(calls.is_step)
        observed = np.array([call for call, event in calls.events.items() if isinstance(event, Observe)], np.int64)
        flagged = np.zeros(kinds.shape, bool)
        flagged[0] = self._done
        steps, lanes = np.divmod(np.flatnonzero(ends), self._lanes)
        flagged[stepped[steps], lanes] = True
        lane, call, count = _runs(kinds, flagged)
        kind, done = kinds[call, lane], flagged[call, lane]
        after_done = _shifted(done) & (kind == STEP) & (call > 0) & (autoreset == "next_step")
        if (after_done & done).any():
            # The flags of a step that only resets mean nothing, so among flagged steps in a row every second counts.
            at = np.arange(len(done))
            done = done & ((at - np.maximum.accumulate(np.where(done & ~after_done, at, 0))) % 2 == 0)
            after_done &= _shifted(done)
        kind[after_done] = RESET
        goes_on = (kind == STEP) & ~done
        is_cut = _shifted(goes_on) & (kind != STEP) & (call > 0)
        length = self._lengths(lane, call, count, kind == STEP, goes_on)
        counted, shown_late = done.astype(np.int64), []  # how many completed episodes each entry adds to its lane's
        at_limit, truncates, in_doubt = np.zeros((3, len(lane)), bool)
        entries = Entries(
            lane, call, count, kind, after_done, done, length, counted, at_limit, truncates, in_doubt, stepped, observed
        )
        if is_cut.any():
            shown_late = self._judge_cuts(entries, np.flatnonzero(is_cut), counted)
        self._limit.note_length(int(length.max()))
        entries.completed = _running_counts(counted, call, self.completed)
        if self._has_quotas:
            self._count_for_quotas(entries, is_cut, counted, shown_late)
        return entries

    def _lengths(self, lane: Array, call: Array, count: Array, is_step: Array, goes_on: Array) -> Array:
        """The `length` of `Entries`."""
        steps = np.where(call > 0, count * is_step, self._length[lane])
        so_far = np.cumsum(steps)
        continues = _shifted(goes_on) & is_step & (call > 0)
        lengths: Array = so_far - np.maximum.accumulate(np.where(continues, 0, so_far - steps))
        return lengths

    def _judge_cuts(self, entries: Entries, at: Array, counted: Array) -> list[tuple[int, int]]:
        """Find which of the cuts `at` are at the loop's time limit, and so truncate their episodes.

        Those that were known to be so when they came are marked in `counted`. For each episode that only a later cut
        showed to be truncated, this returns its lane and the call of that later cut.
        """
        at = at[np.argsort(entries.call[at], kind="stable")]
        call, longest = entries.call[at], np.zeros(entries.call.max() + 1, np.int64)
        np.maximum.at(longest, entries.call, entries.length)
        # One reset of many lanes counts once, except with quotas: there it ends the stream, so no second one can come.
        resets = np.arange(len(at)) if self._has_quotas else call
        longest = np.maximum.accumulate(longest)[call]
        cuts = self._limit.judge(entries.length[at - 1], longest, entries.kind[at] == RESET, resets)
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
        self, entries: Entries, is_cut: Array, counted: Array, shown_late: list[tuple[int, int]]
    ) -> None:
        """Correct `entries.completed` for late truncations and for ends beyond the quota."""
        quotas, ends = self.quotas[entries.lane], (is_cut | entries.done) & (entries.call > 0)
        # An episode that is truncated afterwards counts at its lane's next end, so that none is recorded in part.
        owed, self._owed = [(lane, 0) for lane in self._owed], []
        for lane, call in owed + shown_late:
            found = np.flatnonzero(ends & (entries.lane == lane) & (entries.call >= call))
            if not len(found):
                self._owed.append(lane)
            elif entries.completed[found[0]] < quotas[found[0]]:
                counted[found[0]] += 1
                entries.completed = _running_counts(counted, entries.call, self.completed)
        # Beyond the quota each end counts, so that no annotation of an unrecorded episode goes to a recorded one.
        counted[is_cut & (entries.completed - counted >= quotas)] = 1
        entries.completed = _running_counts(counted, entries.call, self.completed)

    def _pieces(self, entries: Entries) -> Pieces:
        carried = entries.call == 0
        member = (entries.kind == STEP) & ~(carried & entries.done)
        if self._has_quotas:
            member &= entries.completed - entries.done < self.quotas[entries.lane]
        goes_on = member & _shifted(member & ~entries.done) & ~carried
        first = np.flatnonzero(member & ~goes_on)
        last = np.flatnonzero(member & ~np.append(goes_on[1:], False))
        lane, fresh = entries.lane[first], ~carried[first]
        episode = self.episode[lane]
        starters = np.flatnonzero(fresh)
        order = np.argsort(entries.first_call(first[starters]), kind="stable")  # numbered by start, and then by lane
        episode[starters[order]] = self._episodes + np.arange(len(starters))
        self._episodes += len(starters)
        interrupted = ~np.append(carried[1:], True)[last]
        ends_at = np.where(entries.done[last], last, np.where(interrupted, last + 1, -1))
        t = np.where(fresh, 0, entries.length[first])
        return Pieces(first, last, lane, episode, t, entries.length[last] - t, fresh, ends_at)


def _shifted(flags: Array) -> Array:
    """For each entry, the flag of the one before."""
    return np.concatenate([[False], flags[:-1]])


def _runs(kinds: Array, flagged: Array) -> tuple[Array, Array, Array]:
    """The `lane`, `call` and `count` of `Entries`, from each call's kind and end flag in each lane.

    A step joins the next one if it does not end its episode, and comes straight after another that did not.
    """
    is_step = kinds == STEP
    goes_on = is_step & ~flagged
    goes_on[0] = False
    joins_next = np.zeros(kinds.shape, bool)
    joins_next[1:-1] = goes_on[1:-1] & goes_on[:-2] & is_step[2:]
    at = np.flatnonzero(((kinds != ABSENT) & ~joins_next).T)
    lane, call = np.divmod(at, len(kinds))
    return lane, call, np.where(joins_next[call - 1, lane], np.diff(at, prepend=-1), 1)


def _running_counts(flags: Array, call: Array, carried: Array) -> Array:
    """For each entry, the sum of `flags` in its lane so far. Each lane starts from its number in `carried`."""
    counts, starts = np.cumsum(flags), np.flatnonzero(call == 0)
    counts += np.repeat(carried - counts[starts], np.diff(starts, append=len(call)))
    return counts

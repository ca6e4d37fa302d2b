"""Finds the first difference in each pair of streams, a window of episodes at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rollbook._columns import codec, unpack
from rollbook._columns.column import Array
from rollbook._reading.run_tables import RunTables
from rollbook.analysis._diff.join import Rows, join, matches
from rollbook.analysis._diff.streams import Pair
from rollbook.analysis._diff.timeline import Timeline
from rollbook.analysis._diff.values import Comparer, Mismatch
from rollbook.analysis._diff.window import Window

STEP_COLUMNS = ("stage", "obs", "extras", "action", "reward", "reward_vector", "terminated", "truncated", "info")
_MESSAGE_COLUMNS = ("sender", "receiver", "payload")
_TOTALS = ("total_reward", "total_reward_vector")
# What happens within one step, in order. The last stands for anything in an episode whose steps were not kept.
_ORDER = (
    *("row", "lane", "stage", "obs", "reset_info", "extras", "action", "messages", "reward", "reward_vector"),
    *("terminated", "truncated", "final_obs", "info", "episode"),
)
_FIRST_WIDTH = 256  # episodes. Most runs that part do so early, and are then not read to their ends
_MOST_LIVES = 2**16  # in one window
_NEVER = np.iinfo(np.int64).max
_END_OF_EPISODE = 2**61  # a `t` after all steps, since the length of an agent's life counts only its actions
_Order = tuple[int, int, int, int, str, int]  # turn, tick, place in `_ORDER`, lane, agent and member


@dataclass
class Finding:
    """A place in a pair of streams, and what differs there."""

    pair: Pair
    order: _Order
    number: int  # of the episode, counted from the pair's `firsts`
    t: int | None
    agent: str | None
    mismatch: Mismatch
    # The clock at a tick nearby, and when the episode began and ended in the first run if that is known.
    anchor: tuple[int, int] = (-1, 0)
    times: tuple[int, int] | None = None


@dataclass
class Result:
    """What has been found in one pair."""

    pair: Pair
    timeline: Timeline
    first: Finding | None = None
    beyond: list[Finding | None] = field(default_factory=lambda: [None, None])  # where a side outlasts the other
    seed: Finding | None = None
    anchor: tuple[int, int] = (-1, 0)  # the latest tick whose clock is known, and that clock

    def is_settled(self, start: int) -> bool:
        """Whether no episode from `start` on can change the answer."""
        if self.first is None or start >= self.pair.episodes:
            return start >= self.pair.episodes
        return self.pair.streams[0].lanes == 1 or self.timeline.latest_start > self.first.order[1]


@dataclass
class Coverage:
    steps: int = 0  # rows that were compared
    observations: int = 0
    lives_without_steps: int = 0
    lone_finals: int = 0


class Search:
    def __init__(self, tables: Sequence[RunTables], comparer: Comparer, have_holes: Sequence[bool]) -> None:
        """A run has holes if it may lack lives that did happen, even in a stream that is not sampled."""
        self.tables = tables
        self.comparer = comparer
        self.have_holes = have_holes
        self.coverage = Coverage()

    def results(self, pairs: Sequence[Pair]) -> Iterator[Result]:
        """The streams of one writer are read together, since they share their files."""
        groups: dict[Any, list[Result]] = {}
        for pair in pairs:
            a, b = pair.streams
            result = Result(pair, Timeline(len(a.last_episodes), a.facts["autoreset"]))
            if a.lanes == b.lanes:
                groups.setdefault((a.writer, b.writer, pair.firsts), []).append(result)
            else:
                mismatch = Mismatch("lanes", a.lanes, b.lanes, "the streams differ in their number of lanes")
                result.first = Finding(pair, (0, 0, 0, 0, "", 0), 0, 0, None, mismatch)
                yield result
        for group in groups.values():
            start, width = 0, max(_FIRST_WIDTH, *(2 * result.pair.streams[0].lanes for result in group))
            while unsettled := [result for result in group if not result.is_settled(start)]:
                while width > 1 and _lives(unsettled, start, width) > _MOST_LIVES:
                    width //= 2
                _WindowSearch(self, unsettled, start, width).run()
                start, width = start + width, width * 8
            yield from group


def _lives(results: Sequence[Result], start: int, width: int) -> float:
    """About how many a window would have."""
    return sum(
        min(width, result.pair.episodes - start) * max(1, *(one.lives / one.episodes for one in result.pair.streams))
        for result in results
    )


class _WindowSearch:
    def __init__(self, search: Search, results: Sequence[Result], start: int, width: int) -> None:
        self._comparer, self._coverage, self._results = search.comparer, search.coverage, results
        pairs = [result.pair for result in results]
        self._window = Window(search.tables, pairs, [result.timeline for result in results], start, width)
        self._lives = self._window.lives
        self._have_holes = [
            np.array([search.have_holes[side] or pair.streams[side].facts["sample"] < 1 for pair in pairs])
            for side in (0, 1)
        ]
        self._unplaced: dict[int, tuple[Finding, int]] = {}  # with their slots

    def run(self) -> None:
        window, ignores = self._window, self._comparer.ignores
        self._compare_lives()
        columns = [name for name in STEP_COLUMNS if not ignores(name)]
        steps = (map(self._with_steps_in_both, window.read(side, "steps", columns)) for side in (0, 1))
        join(next(steps), next(steps), self._in_time, self._compare_steps, self._lone_steps)
        ends = window.end_t(0), window.end_t(1)
        if not ignores("final_obs"):
            finals = (
                map(partial(self._placed_finals, side, ends), window.read(side, "finals", ["obs"])) for side in (0, 1)
            )
            join(next(finals), next(finals), self._in_time, self._compare_finals, self._lone_finals)
        if not ignores("messages"):
            sent = (map(self._in_shared_steps, window.read(side, "messages", _MESSAGE_COLUMNS)) for side in (0, 1))
            join(next(sent), next(sent), self._in_time, self._compare_messages, self._lone_messages)
        self._place_on_clock(ends)

    def _in_time(self, rows: Rows) -> Rows:
        """Without those that happened after a difference that is already known."""
        if all(result.first is None for result in self._results):
            return rows
        limits = np.array([(_NEVER, _NEVER) if one.first is None else one.first.order[:2] for one in self._results])
        turn, (last_turn, last_tick) = self._window.turn[rows.slot], limits[self._window.pair[rows.slot]].T
        return rows.where((turn < last_turn) | ((turn == last_turn) & (self._window.ticks(rows) <= last_tick)))

    def _with_steps_in_both(self, rows: Rows) -> Rows:
        for lives in self._lives:
            if not lives.has_steps.all():
                rows = rows.where(np.append(lives.has_steps, True)[lives.find(rows.slot, rows.member)])
        return rows

    def _compare_lives(self) -> None:
        """Their seeds and reset infos; and their totals, which are all that is known where steps were not kept."""
        window, (own, other) = self._window, self._lives
        at_a, at_b = matches(own.rows, other.rows)
        a, b = own.rows.take(at_a), other.rows.take(at_b)
        self._compare(a, b, "reset_info")
        exactly = Comparer(None, frozenset(), by_type=False)
        seeds = exactly.suspects(a.values["seed"], b.values["seed"], "seed")
        self._offer(a, seeds, "row", partial(_mismatch, exactly, a, b, "seed", "seed"), into="seed")

        lengths = own.length[at_a], other.length[at_b]
        has_steps = own.has_steps[at_a] & other.has_steps[at_b]
        self._coverage.lives_without_steps += int(np.count_nonzero(~has_steps))
        # A run that stopped in the middle of a life has less of it, which is no difference.
        has_stopped = [
            ~lives.is_complete[at] & ~window.goes_on(side, a.slot, a.lane) & (lengths[side] <= lengths[1 - side])
            for side, (lives, at) in enumerate(((own, at_a), (other, at_b)))
        ]
        is_whole = ~(has_stopped[0] | has_stopped[1])
        ends = Rows(a.slot, a.member, np.minimum(*lengths) - 1, a.lane, {})
        for side in (0, 1):
            outlasts = ~has_steps & has_stopped[1 - side] & (lengths[side] > lengths[1 - side])
            self._offer_beyond(side, Rows(a.slot, a.member, ends.t + 1, a.lane, {}), outlasts)

        def offer(name: str, suspects: Array, comparer: Comparer = exactly) -> None:
            def describe(row: int) -> Mismatch | None:
                return _mismatch(comparer.for_sum(max(1, int(lengths[0][row]))), a, b, name, name, row)

            self._offer(ends, suspects, "episode", describe)

        offer("length", is_whole & ~has_steps & (lengths[0] != lengths[1]))
        if not self._comparer.ignores("terminated"):
            offer("outcome", is_whole & ~has_steps & (own.is_terminated[at_a] != other.is_terminated[at_b]))
        for name in () if self._comparer.ignores("reward") else _TOTALS:
            suspects = self._comparer.suspects(a.values[name], b.values[name], name)
            offer(name, suspects & ~has_steps & (is_whole | (lengths[0] == lengths[1])), self._comparer)
        # The steps will show where these part. Knowing that they do keeps later rows with no match from piling up.
        differ, longest = is_whole & has_steps & (lengths[0] != lengths[1]), np.maximum(*lengths)
        has_one_lane = np.array([pair.streams[0].lanes == 1 for pair in window.pairs])[window.pair[a.slot]]
        latest = Rows(a.slot, a.member, np.where(has_one_lane, _END_OF_EPISODE, longest), a.lane, {})
        self._offer(latest, differ, "episode", partial(_mismatch, exactly, a, b, "length", "length"))
        for side, (lives, at) in enumerate(((own, at_a), (other, at_b))):
            lone = lives.rows.without(at)
            lone = lone.where(~lives.has_steps[lives.find(lone.slot, lone.member)])
            self._coverage.lives_without_steps += len(lone)
            self._lone_steps(side, lone)

    def _compare_steps(self, a: Rows, b: Rows) -> None:
        self._coverage.steps += len(a)
        self._coverage.observations += a.values["obs"].count + b.values["obs"].count if "obs" in a.values else 0

        def lanes(row: int) -> Mismatch:
            return Mismatch("lane", int(a.lane[row]), int(b.lane[row]), "the episode is in different lanes")

        self._offer(a, a.lane != b.lane, "lane", lanes)
        for name in a.values:
            self._compare(a, b, name)

    def _lone_steps(self, side: int, rows: Rows) -> None:
        """Steps that only one run has are a difference if the other went on without them."""
        window, other = self._window, 1 - side
        has_step = window.last_t[other][rows.slot] >= rows.t
        went_on = has_step | window.goes_on(other, rows.slot, rows.lane)
        is_hole = self._have_holes[other][window.pair[rows.slot]] & (
            self._lives[other].find(rows.slot, rows.member) < 0
        )

        def describe(row: int) -> Mismatch:
            if has_step[row]:
                agent = window.agents[rows.member[row]]
                a, b = _by_side(side, None if agent is None else codec.id_value(agent))
                return Mismatch("agent", a, b, f"only in {'AB'[side]} does this agent take part in the step")
            if window.last_t[other][rows.slot[row]] < 0:
                return Mismatch(
                    "episode", side == 0, side == 1, f"only {'AB'[side]} has this episode, or this life in it"
                )
            cut = f"{'AB'[other]} was reset before this step, and the episode goes on in {'AB'[side]}"
            return Mismatch("reset", side == 1, side == 0, cut)

        # An agent's row may be there only for its reward, which comes after the other agents' actions.
        differs, is_placed = went_on & ~is_hole, ~has_step
        self._offer(rows, differs & is_placed, "row", describe)
        for name in (name for name in ("obs", "action") if name in rows.values):
            is_placed = is_placed | rows.values[name].is_present()
            self._offer(rows, differs & is_placed, name, describe)
        self._offer(rows, differs, "reward", describe)
        self._offer_beyond(side, rows, ~went_on | is_hole)

    def _placed_finals(self, side: int, ends: Sequence[Array], rows: Rows) -> Rows:
        """Those of the lives that ended at the same step in both runs, with that step as their `t`."""
        own, other = self._lives[side], self._lives[1 - side]
        at, theirs = own.find(rows.slot, rows.member), other.find(rows.slot, rows.member)
        kept = np.flatnonzero((at >= 0) & (theirs >= 0) & rows.values["obs"].is_present())
        kept = kept[(ends[side][at[kept]] == ends[1 - side][theirs[kept]]) & other.has_steps[theirs[kept]]]
        rows = rows.take(kept)
        return Rows(rows.slot, rows.member, ends[side][at[kept]], own.rows.lane[at[kept]], rows.values)

    def _compare_finals(self, a: Rows, b: Rows) -> None:
        self._compare(a, b, "obs", "final_obs")

    def _lone_finals(self, side: int, rows: Rows) -> None:
        self._coverage.lone_finals += len(rows)

    def _in_shared_steps(self, rows: Rows) -> Rows:
        return rows.where(rows.t <= self._window.last_t.min(axis=0)[rows.slot])

    def _compare_messages(self, a: Rows, b: Rows) -> None:
        for name in _MESSAGE_COLUMNS:
            self._compare(a, b, name, f"messages/{name}")

    def _lone_messages(self, side: int, rows: Rows) -> None:
        def describe(row: int) -> Mismatch:
            a, b = _by_side(side, tuple(_value(rows, name, row) for name in _MESSAGE_COLUMNS))
            return Mismatch("messages", a, b, f"only {'AB'[side]} has this message")

        samples = [[stream.facts["sample"] for stream in result.pair.streams] for result in self._results]
        would_be_kept = np.array([sample[1 - side] == 1 for sample in samples])
        self._offer(rows, would_be_kept[self._window.pair[rows.slot]], "messages", describe)

    def _compare(self, a: Rows, b: Rows, name: str, path: str = "") -> None:
        path = path or name
        comparer = self._comparer.for_column(name)
        suspects = comparer.suspects(a.values[name], b.values[name], path)
        self._offer(a, suspects, path.partition("/")[0], partial(_mismatch, comparer, a, b, name, path))

    def _offer_beyond(self, side: int, rows: Rows, chosen: Array) -> None:
        mismatch = Mismatch("", None, None, f"only {'AB'[side]} goes on")
        self._offer(rows, chosen, "row", lambda row: mismatch, into=side)

    def _offer(
        self,
        rows: Rows,
        suspects: Array,
        what: str,
        describe: Callable[[int], Mismatch | None],
        into: str | int = "first",
    ) -> None:
        """For each pair, keep the earliest of `suspects` that `describe` confirms, unless an earlier one is known.

        `into` names the field of `Result` that keeps it, or a side of `beyond`.
        """
        if not len(chosen := np.flatnonzero(suspects)):
            return
        window, has_agents = self._window, what != "messages"
        slot, member, lane = rows.slot[chosen], rows.member[chosen], rows.lane[chosen]
        pair, turn, tick = window.pair[slot], window.turn[slot], window.ticks(rows)[chosen]
        members, inverse = np.unique(member, return_inverse=True)
        names = [(window.agents[one] or "") if has_agents else "" for one in members.tolist()]
        by_name = np.argsort(sorted(range(len(names)), key=names.__getitem__))[inverse]
        order = np.lexsort((by_name, lane, tick, turn, pair))
        for share in np.split(order, np.flatnonzero(np.diff(pair[order])) + 1):
            result = self._results[pair[share[0]]]
            known = result.beyond[into] if isinstance(into, int) else getattr(result, into)
            for at in share:
                name, index = names[inverse[at]], 0 if has_agents else int(member[at])
                place = int(turn[at]), int(tick[at]), _ORDER.index(what), int(lane[at]), name, index
                if known is not None and place >= known.order:
                    break
                if (mismatch := describe(int(chosen[at]))) is not None:
                    t = None if what == "episode" else int(rows.t[chosen[at]])
                    found = Finding(result.pair, place, int(window.number[slot[at]]), t, name or None, mismatch)
                    self._unplaced[id(found)] = found, int(slot[at])
                    self._unplaced.pop(id(known), None)
                    if isinstance(into, int):
                        result.beyond[into] = found
                    else:
                        setattr(result, into, found)
                    break

    def _place_on_clock(self, ends: Sequence[Array]) -> None:
        window, episodes = self._window, self._window.episodes
        last_ticks = window.first_tick + episodes["length"] - 1
        known = np.flatnonzero(episodes["is_known"])
        for slot in known[np.flatnonzero(np.diff(window.pair[known], append=-1))]:
            self._results[window.pair[slot]].anchor = int(last_ticks[slot]), int(episodes["step"][slot])
        for found, slot in self._unplaced.values():
            found.anchor = self._results[window.pair[slot]].anchor
            for side, lives in reversed(list(enumerate(self._lives))):
                if len(own := np.flatnonzero(lives.rows.slot == slot)):
                    last = own[lives.step[own].argmax()]
                    found.anchor = int(window.first_tick[slot] + ends[side][last]), int(lives.step[last])
                    found.times = None if side else (int(lives.started_at[own].min()), int(lives.ended_at[last]))


def _value(rows: Rows, name: str, row: int) -> Any:
    value = unpack.values(rows.values[name].take(np.array([row])))[0]
    return codec.id_value(value) if value is not None and name in ("stage", "sender", "receiver") else value


def _mismatch(comparer: Comparer, a: Rows, b: Rows, name: str, path: str, row: int) -> Mismatch | None:
    return comparer.mismatch(_value(a, name, row), _value(b, name, row), path)


def _by_side(side: int, value: Any) -> tuple[Any, Any]:
    return (None, value) if side else (value, None)

"""Turns the blocks of any splitter into the rows of `steps`, `finals` and `episodes`, and sums up each life."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rollbook._base import limits
from rollbook._base.problems import Problems
from rollbook._columns import codec
from rollbook._columns.column import Array, Column, coded, numbers, numbers_where, records, texts
from rollbook._columns.combine import Variants, split, take
from rollbook._columns.infer import column_of
from rollbook._columns.layout import Kind
from rollbook._episodes import infos
from rollbook._episodes.block import INTERRUPTED, OPEN, Block, Lives, Spans, added
from rollbook._episodes.events import is_lost
from rollbook._episodes.flags import is_win
from rollbook._episodes.games import GAME_FIELDS, Games, Scores
from rollbook._episodes.options import Options
from rollbook._episodes.reward_vectors import VectorSums, VectorTotals
from rollbook._episodes.sampling import sampled
from rollbook._episodes.summary import Returns, RunningSummary
from rollbook._protocol.tables import OUTCOMES
from rollbook.v1 import rollouts_pb2

_OUTCOMES = texts(OUTCOMES)
# What is carried from block to block for an open life.
_LIFE = np.dtype(
    [
        ("reward", "f8"),
        ("rows", "i8"),
        ("actions", "i8"),
        ("started_at", "f8"),
        ("lost_steps", "?"),
        ("lost_reward", "?"),
        ("lacks_total", "?"),  # a reward was lost, or was a vector
        *GAME_FIELDS,
    ],
    align=True,
)


class Outlet(Protocol):
    """Where an accumulator's rows go."""

    @property
    def takes_rows(self) -> bool: ...

    @property
    def takes_steps(self) -> bool:
        """False while the spool is full."""

    def send_rows(
        self, table: str, header: Mapping[str, str], columns: Mapping[str, Column], spans: Spans | None = None
    ) -> None:
        """`header` has the fields that all the rows share."""

    def send_message(self, table: str, message: Any) -> None:
        """Send one row of a table that has a message for each row."""

    def note_scores(self, scores: Array, stream: str, is_transformed: bool) -> None:
        """Hear the scores of training episodes that have just completed, for the status line."""


@dataclass
class _Ended:
    """What `summary()` counts of lives that have ended. Each array has an entry for each."""

    episode: Array
    teams: list[str | None]  # empty if the stream has none
    total: Array
    has_total: Array
    raw: Array
    has_raw: Array
    vectors: VectorTotals | None
    length: Array
    win: Array
    sums: Mapping[str, tuple[Array, Array]]

    def returns(self, chosen: Array) -> Returns:
        vectors = self.vectors and self.vectors.take(chosen)
        return Returns(self.total[chosen & self.has_total], self.raw[chosen & self.has_raw], vectors)


class Accumulator:
    def __init__(
        self,
        stream: str,
        number: int,
        options: Options,
        games: Games,
        summary: RunningSummary,
        outlet: Outlet,
        problems: Problems,
    ) -> None:
        self._summary = summary
        self._games = games
        self._transformed = games.transformed  # as readers have been told
        self._has_withdrawn_scores = False
        # Episodes that may yet turn out to be truncated, the lives of their block, and which of those were cut.
        self._in_doubt: tuple[Sequence[int], _Ended, Array] | None = None
        self._stream = stream
        self._number = number
        self._options = options
        self._outlet = outlet
        self._problems = problems
        self._info_keys = infos.InfoFilter("info", options.info, problems)
        self._extras_keys = infos.InfoFilter("extras", None, problems)
        self._vector_sums = VectorSums(problems)
        # What is carried from block to block, by slot.
        self._open = np.zeros(1, _LIFE)  # the last stays blank, for the lives that begin
        self._open_sums: dict[str, tuple[Array, Array]] = {}  # a key's slots, and their sums
        self._open_resets: dict[int, tuple[int | None, dict[Any, Any] | None]] = {}

    def add(self, block: Block, add_finals: Callable[[], None] | None = None) -> None:
        """Account for a block, which must have at least one life.

        `add_finals` is called once `block.lives.game` is filled in, since sampling goes by it, and before any of the
        block's rows are sent.
        """
        count, stays = len(block.slot), block.outcome == OPEN
        if block.slot.max() >= len(self._open) - 1:
            self._open = np.concatenate([self._open, np.zeros(block.slot.max() + 1, _LIFE)])
        owner = np.repeat(np.arange(count), block.rows)
        info = self._info_keys.kept(block.info)
        lives = self._open.take(np.where(block.fresh, -1, block.slot))  # an index would copy a field at a time
        lives["started_at"][block.fresh] = block.started_at[block.fresh]
        if block.reward.count and (lost := is_lost(block.reward.data)).any():
            lives["lost_reward"][owner[block.reward.rows[lost]]] = True
        rewarded = owner if block.reward.present is None else owner[block.reward.present]
        lives["reward"] = added(lives["reward"], rewarded, block.reward.data)
        vectors = self._vector_sums.add(block, owner, lives)
        lives["rows"] += block.rows
        for action in block.action:
            lives["actions"] += block.rows if action.present is None else np.bincount(owner[action.rows], None, count)
        lengths = np.where(block.has_actions, lives["actions"], lives["rows"])
        lives["lacks_total"] = (
            lives["lost_reward"] if vectors is None else lives["lost_reward"] | (vectors.objectives != 0)
        )
        scores = self._games.add(block, owner, lives, lengths)
        self._note_transformed()
        block.lives.game = scores.game
        if add_finals is not None:
            add_finals()
        kept = sampled(self._options, self._number, block.lives) & ~lives["lost_steps"]
        self._drop_unless_taken(block, lives, kept)
        self._send_steps(block, info, kept)
        sums, resets = self._info_sums(block, info, owner), self._resets(block)
        self._open.put(block.slot[stays], lives.compress(stays))
        if not stays.all():
            self._end(block, np.flatnonzero(~stays), lives, lengths, scores, vectors, kept, sums, resets)

    def add_finals(self, lives: Lives, obs: Variants) -> None:
        if not self._outlet.takes_rows:
            return
        kept = np.flatnonzero(sampled(self._options, self._number, lives))
        if len(kept) < len(lives.agent):
            lives, obs = lives.take(kept), take(obs, kept)
        identity = {name: column for name, column in lives.columns.items() if name != "lane"}
        for rows, (values,) in split([obs], len(kept)):
            self._send("finals", _taken(identity, rows) | {"obs": values})

    def add_messages(self, columns: Mapping[str, Column]) -> None:
        episodes = columns["episode"].data
        nobody = np.zeros(len(episodes), np.int64)
        kept = np.flatnonzero(sampled(self._options, self._number, Lives([None], nobody, episodes, nobody, nobody)))
        if self._outlet.takes_steps:
            self._send("messages", _taken(columns, kept))
        elif self._outlet.takes_rows and len(kept):
            self._problems.lose("messages (spool full)", "messages are dropped with their steps", len(kept))

    def annotate(self, episode: int, given: "rollouts_pb2.Annotation | Callable[[str, int], None]") -> None:
        if callable(given):
            given(self._stream, episode)
            return
        annotation = rollouts_pb2.Annotation(stream=self._stream, episode=episode)
        annotation.MergeFrom(given)
        self._summary.annotate(annotation)
        self._outlet.send_message("annotations", annotation)

    def settle_wins(self, open_to_annotation: Callable[[], Iterable[int]]) -> None:
        """Have `summary()` count the wins of all episodes but those that an annotation may still change."""
        if self._summary.has_unsettled:
            self._summary.settle(but={*open_to_annotation(), *(self._in_doubt[0] if self._in_doubt else ())})

    def amend(self, **learned: Any) -> None:
        """Tell readers the fields of an `Amendment`."""
        self._outlet.send_message("amendments", rollouts_pb2.Amendment(stream=self._stream, **learned))

    def truncate_episodes_in_doubt(self) -> None:
        """Count the episodes in doubt as truncated, since their length has turned out to be the loop's time limit."""
        if self._in_doubt is not None:
            (episodes, ended, cut), self._in_doubt = self._in_doubt, None
            self._count(ended, cut)
            for episode in episodes:
                self.amend(truncated_episode=episode)

    def forget_episodes_in_doubt(self) -> None:
        """Leave the episodes in doubt as interrupted, since a longer episode has been cut after them."""
        self._in_doubt = None

    def _note_transformed(self) -> None:
        if self._transformed != self._games.transformed:
            self._transformed = self._games.transformed
            self.amend(transformed=self._transformed)
        if self._games.gave_up and not self._has_withdrawn_scores:
            self._has_withdrawn_scores, self._summary.monitored = True, False
            self.amend(withdraws_scores=True)

    def _drop_unless_taken(self, block: Block, lives: Array, kept: Array) -> None:
        """While the spool is full, a life loses its steps from here to its end, so that none has a hole."""
        if self._outlet.takes_rows and not self._outlet.takes_steps:
            lives["lost_steps"] |= kept & (block.rows > 0)
            kept &= block.rows == 0
        if dropped := int(block.rows[lives["lost_steps"]].sum()):
            message = (
                "the spool is full, so steps are dropped until it drains; episodes, metrics and Q-tables are kept. "
                "Free its disk, raise ROLLBOOK_SPOOL_BYTES, or bring the server back"
            )
            self._problems.lose("steps (spool full)", message, dropped)

    def _send_steps(self, block: Block, info: Column, kept: Array) -> None:
        if not self._outlet.takes_rows:
            return
        spans, obs, action = block.spans, block.obs, block.action
        columns = {"terminated": numbers(block.terminated), "truncated": numbers(block.truncated)}
        columns |= {**block.others, "reward": _without_lost(block.reward), "info": info}
        further = {"extras": self._extras_keys.kept(block.extras), "reward_vector": block.reward_vector}
        columns |= {name: column for name, column in further.items() if column.count}
        if not kept.all():
            chosen = np.flatnonzero(np.repeat(kept, block.rows))
            spans, columns = spans.take(chosen), _taken(columns, chosen)
            obs, action = take(obs, chosen), take(action, chosen)
        for rows, values in split([obs, action], columns["terminated"].size):
            part = _taken(columns, rows) | dict(zip(("obs", "action"), values, strict=True))
            self._send("steps", part, spans if rows is None else spans.take(rows))

    def _info_sums(self, block: Block, info: Column, owner: Array) -> dict[str, tuple[Array, Array]]:
        """For each key, every life's sum so far, and whether it has had the key."""
        count, stays = len(block.slot), block.outcome == OPEN
        life_in_slot = np.full(len(self._open), -1)
        life_in_slot[block.slot[~block.fresh]] = np.flatnonzero(~block.fresh)
        sums: dict[str, tuple[Array, Array]] = {}
        resting: dict[str, tuple[Array, Array]] = {}  # of the open lives that have no part in this block
        for key, (slots, totals) in self._open_sums.items():
            life = life_in_slot[slots]
            sums[key], resting[key] = (np.zeros(count), np.zeros(count, bool)), (slots[life < 0], totals[life < 0])
            sums[key][0][life[life >= 0]], sums[key][1][life[life >= 0]] = totals[life >= 0], True
        for key, rows, values in infos.numeric_scalars(info):
            if key not in sums and len(sums) >= limits.INFO_KEYS:
                message = f"info_sums passes the limit of {limits.INFO_KEYS:,} keys; later ones are in the steps alone"
                self._problems.lose("info sums", message)
                continue
            totals, seen = sums.get(key) or (np.zeros(count), np.zeros(count, bool))
            seen[owner[rows]] = True
            sums[key] = (added(totals, owner[rows], values), seen)
        self._open_sums = {}
        for key, (totals, seen) in sums.items():
            slots, others = resting.get(key) or (block.slot[:0], totals[:0])
            if len(slots := np.concatenate([slots, block.slot[seen & stays]])):
                self._open_sums[key] = (slots, np.concatenate([others, totals[seen & stays]]))
        return sums

    def _resets(self, block: Block) -> dict[int, tuple[int | None, dict[Any, Any] | None]]:
        """The seed and the reset info of the lives that end here and have any."""
        resets = dict(block.resets)
        if self._open_resets:
            for life in np.flatnonzero(~block.fresh & (block.outcome != OPEN)).tolist():
                if (reset := self._open_resets.pop(int(block.slot[life]), None)) is not None:
                    resets[life] = reset
        for life in [life for life in block.resets if block.outcome[life] == OPEN]:
            self._open_resets[int(block.slot[life])] = resets.pop(life)
        return resets

    def _end(
        self,
        block: Block,
        ended: Array,
        lives: Array,
        lengths: Array,
        scores: Scores,
        vectors: VectorTotals | None,
        kept: Array,
        sums: Mapping[str, tuple[Array, Array]],
        resets: Mapping[int, tuple[int | None, dict[Any, Any] | None]],
    ) -> None:
        lives, outcome = lives.take(ended), block.outcome[ended]
        teams = [block.teams[agent] for agent in block.lives.agent[ended].tolist()] if self._options.teams else []
        win, has_win, rank, has_rank = self._results(block.last_infos.take(ended), teams)
        totals, has_total, length = np.ascontiguousarray(lives["reward"]), ~lives["lacks_total"], lengths[ended]
        raw, has_raw = scores.raw[ended], scores.has_raw[ended]
        raw_length = np.nan_to_num(scores.raw_length[ended]).clip(0, 2**62).astype(np.int64)
        sums = {key: (values[ended], seen[ended]) for key, (values, seen) in sums.items()}
        vectors = vectors and vectors.take(ended)

        counted = _Ended(block.lives.episode[ended], teams, totals, has_total, raw, has_raw, vectors, length, win, sums)
        self._count(counted, outcome != INTERRUPTED)
        if block.in_doubt:
            is_cut = np.isin(counted.episode, block.in_doubt) & (outcome == INTERRUPTED)
            self._in_doubt = (block.in_doubt, counted, is_cut)
        if not self._outlet.takes_rows:
            return

        summed = [
            (self._sum_key(key), numbers_where(values, seen)) for key, (values, seen) in sums.items() if seen.any()
        ]
        columns = _taken(block.lives.columns, ended) | {
            "team": texts(block.teams).take(block.lives.agent[ended]),
            "total_reward": numbers_where(totals, has_total),
            "length": numbers(length),
            "raw_reward": numbers_where(raw, has_raw),
            "raw_length": numbers_where(raw_length, scores.has_raw_length[ended]),
            "outcome": _OUTCOMES.take(outcome),
            "win": numbers_where(win, has_win),
            "rank": numbers_where(rank, has_rank),
            "info_sums": records(Kind.INFO, summed, len(ended)),
            "has_steps": numbers(kept[ended]),
            "step": numbers(block.clock[ended].astype(np.int64)),
            "started_at": numbers((lives["started_at"] * 1e6).astype(np.int64)),
            "ended_at": numbers((block.ended_at[ended] * 1e6).astype(np.int64)),
        }
        if scores.game is not None and scores.knows_ends:
            columns["game"] = numbers(scores.game[ended].astype(np.int64))
        if vectors is not None:
            columns["total_reward_vector"] = vectors.column()
        if resets:
            having = np.flatnonzero(np.isin(ended, list(resets)))
            found = [resets[life] for life in ended[having].tolist()]
            columns["seed"] = column_of([seed for seed, _ in found], "uint64").spread(having, len(ended))
            kept_infos = coded([self._info_keys.kept_of_reset(info) for _, info in found])
            columns["reset_info"] = kept_infos.spread(having, len(ended))
        self._send("episodes", columns)

    def _count(self, ended: _Ended, chosen: Array) -> None:
        """Count the `chosen` lives as completed, in `summary()` and in the recent score."""
        summary = self._summary
        summary.monitored = summary.monitored or self._games.scores_are_raw
        returns = ended.returns(chosen)
        sums = {key: values[seen & chosen] for key, (values, seen) in ended.sums.items()}
        summary.add(returns, ended.length[chosen], sums)
        for team in dict.fromkeys(filter(None, ended.teams)):
            own = np.array([other == team for other in ended.teams]) & chosen
            summary.add_team(team, ended.episode[own], ended.returns(own), ended.win[own])
        if self._options.phase == "train" and chosen.any():
            self._outlet.note_scores(
                returns.raw if summary.monitored else returns.totals, self._stream, self._transformed
            )

    def _results(self, last_info: Column, teams: list[str | None]) -> tuple[Array, Array, Array, Array]:
        """Each life's win and rank, and whether it has them."""
        flags, has_win = infos.scalar_at(last_info, ("win",))
        win, rank, has_rank = is_win(flags), np.zeros(last_info.size, np.int64), np.zeros(last_info.size, bool)
        names = self._options.teams.names
        for life, ranking in enumerate(infos.values_at(last_info, "team_ranking") if teams else ()):
            if ranking is None or (team := teams[life]) is None:
                continue
            try:
                rank[life], has_rank[life] = dict(zip(names, ranking, strict=True))[team], True
            except (TypeError, ValueError, OverflowError, KeyError):
                remedy = "give teams as a mapping, and one whole number for each of them in its order"
                self._problems.lose("team rankings", f"the team_ranking {ranking!r} sets no rank; {remedy}")
        return np.where(has_rank, rank == 0, win), has_win | has_rank, rank, has_rank

    def _sum_key(self, key: str) -> str:
        return self._problems.name(codec.id_text(key), "a nested info key")

    def _send(self, table: str, columns: Mapping[str, Column], spans: Spans | None = None) -> None:
        header = {"stream": self._stream} | ({"phase": self._options.phase} if table in ("steps", "episodes") else {})
        self._outlet.send_rows(table, header, columns, spans)


def _without_lost(reward: Column) -> Column:
    if not reward.count or not (lost := is_lost(reward.data)).any():
        return reward
    return numbers(reward.data[~lost]).spread(reward.rows[~lost], reward.size).trimmed()


def _taken(columns: Mapping[str, Column], rows: Array | None) -> dict[str, Column]:
    return {name: column if rows is None else column.take(rows).trimmed() for name, column in columns.items()}

"""The running means behind `summary()`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollbook._columns.column import Array
from rollbook._episodes.reward_vectors import VectorTotals
from rollbook.v1 import rollouts_pb2


@dataclass(frozen=True)
class TeamSummary:
    """A team's mean score over its agents, and the share of their lives that won. None if none ended."""

    reward: Any
    win_rate: float | None


@dataclass(frozen=True)
class Summary:
    """What completed since the last `summary()`. Interrupted episodes are left out.

    Attributes:
        episodes: How many; lives, for an `agent_recorder`.
        reward: The mean score over the agents that have one, or None. Where rewards are vectors, it is an array
            with the mean of each objective.
        length: Their mean length, or None.
        info: For each numeric info key, the mean of its sum over the lives in which it appeared.
        teams: By team name.
    """

    episodes: int
    reward: Any
    length: float | None
    info: dict[str, float]
    teams: dict[str, TeamSummary]


@dataclass
class _Mean:
    total: float = 0.0
    count: int = 0

    def add(self, values: Array) -> None:
        with np.errstate(all="ignore"):
            self.total += float(values.sum())
        self.count += len(values)

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class Returns(NamedTuple):
    """Of some lives. The first two leave out those that have none."""

    totals: Array
    raw: Array
    vectors: VectorTotals | None


@dataclass
class _Scores:
    shaped: _Mean = field(default_factory=_Mean)
    raw: _Mean = field(default_factory=_Mean)
    objectives: dict[int, _Mean] = field(default_factory=lambda: defaultdict(_Mean))

    def add(self, returns: Returns) -> None:
        self.shaped.add(returns.totals)
        self.raw.add(returns.raw)
        if (vectors := returns.vectors) is not None:
            for objective in range(vectors.objectives.max(initial=0)):
                self.objectives[objective].add(vectors.sums[vectors.objectives > objective, objective])

    def value(self, monitored: bool) -> float | Array | None:
        if self.objectives and not (monitored and self.raw.count):
            return np.array([mean.value for mean in self.objectives.values()])
        return (self.raw if monitored else self.shaped).value


class RunningSummary:
    """Its memory grows with the number of info keys, teams and lanes, but not with the number of episodes."""

    def __init__(self, team_names: Sequence[str], lives_per_episode: int, monitored: bool) -> None:
        self.monitored = monitored
        self._team_names = team_names
        self._lives_per_episode = lives_per_episode
        # An annotation may still change who won an episode, so those are counted only once it no longer can.
        self._unsettled: dict[int, dict[str, _Mean]] = {}
        self._verdicts: dict[int, dict[str | None, bool]] = {}  # by episode and team; None is for any other team
        self._clear()

    @property
    def has_unsettled(self) -> bool:
        return bool(self._unsettled or self._verdicts)

    def add(self, returns: Returns, lengths: Array, info_sums: Mapping[str, Array]) -> None:
        """Count lives that have completed."""
        self._scores.add(returns)
        self._length.add(lengths)
        for key, sums in info_sums.items():
            self._info[key].add(sums)

    def add_team(self, team: str, episodes: Array, returns: Returns, won: Array) -> None:
        """Count for `team` those of its lives that have completed. `episodes` and `won` have an entry for each."""
        self._team_scores[team].add(returns)
        for episode, wins in zip(episodes.tolist(), won.tolist(), strict=True):
            result = self._unsettled.setdefault(episode, {}).setdefault(team, _Mean())
            result.total += wins
            result.count += 1

    def annotate(self, annotation: rollouts_pb2.Annotation) -> None:
        if annotation.HasField("win"):
            self._verdicts[annotation.episode] = {None: annotation.win}
        for team, rank in zip(self._team_names, annotation.team_ranking, strict=False):
            self._verdicts.setdefault(annotation.episode, {})[team] = rank == 0

    def settle(self, but: Collection[int] = ()) -> None:
        """Count the wins of all episodes but those that can still be annotated."""
        for episode in [episode for episode in self._unsettled if episode not in but]:
            self._count_wins(episode)
        self._verdicts = {episode: verdict for episode, verdict in self._verdicts.items() if episode in but}

    def take(self) -> Summary:
        for episode in list(self._unsettled):
            self._count_wins(episode)
        summary = Summary(
            episodes=self._length.count // self._lives_per_episode,
            reward=self._scores.value(self.monitored),
            length=self._length.value,
            info={key: mean.total / mean.count for key, mean in self._info.items() if mean.count},
            teams={
                team: TeamSummary(self._team_scores[team].value(self.monitored), self._wins[team].value)
                for team in dict.fromkeys((*self._team_names, *self._team_scores))
            },
        )
        self._clear()
        return summary

    def _count_wins(self, episode: int) -> None:
        verdict = self._verdicts.get(episode, {})
        for team, result in self._unsettled.pop(episode).items():
            won = verdict.get(team, verdict.get(None))
            self._wins[team].total += result.total if won is None else won * result.count
            self._wins[team].count += result.count

    def _clear(self) -> None:
        self._scores = _Scores()
        self._length = _Mean()
        self._info: dict[str, _Mean] = defaultdict(_Mean)
        self._team_scores: dict[str, _Scores] = defaultdict(_Scores)
        self._wins: dict[str, _Mean] = defaultdict(_Mean)

"""The options that `wrap` and every recorder share."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypedDict

from rollbook._base.arguments import check_choice, check_count, check_flag, check_text
from rollbook._columns import codec
from rollbook._protocol.tables import AUTORESET_MODES


class RecordOptions(TypedDict, total=False):
    name: str | None
    phase: str
    sample: float
    sample_by: str
    obs: bool
    info: bool | Sequence[Hashable]
    teams: Mapping[Any, Iterable[Hashable]] | Callable[[Any], Any] | None
    episodes_per_lane: int | Sequence[int] | None
    raw_reward: str | None
    game_over: str | None
    video_every: int | None


class WrapOptions(RecordOptions, total=False):
    autoreset: str | None


@dataclass(frozen=True)
class EnvFacts:
    """What a wrapper knows of its env."""

    env_id: str | None = None
    wrappers: tuple[str, ...] = ()  # innermost first
    observation_space: str | None = None
    action_space: str | None = None
    is_wrapped: bool = False  # these facts come from a wrapper, and not from a hand-written loop
    monitored: bool = False  # a monitor beneath supplies scores
    changed: bool = False  # the rewards were or may have been changed beneath the recorder
    transformed: bool = False  # and neither a monitor nor an info has the raw ones
    may_be_clipped: bool = False  # the only such change is a clipping to [-1, 1] that may be switched off
    has_lives: bool = False  # a wrapper seems to end an episode at each lost life
    splits_games: bool = False  # it is Atari's usual one, with no monitor beneath it


@dataclass(frozen=True)
class Teams:
    names: tuple[str, ...] = ()  # known in advance, in the order of a team ranking
    by_agent: Mapping[str, str] | None = None  # by id text
    function: Callable[[Any], Any] | None = None

    def __bool__(self) -> bool:
        return self.by_agent is not None or self.function is not None

    def of(self, agent: Hashable) -> str | None:
        team = (self.by_agent or {}).get(codec.id_text(agent)) if self.function is None else self.function(agent)
        return None if team is None else team_name(team)

    def fixed(self, agents: Sequence[Hashable]) -> "Teams":
        """For agents that are known in advance. A function's teams are then in order of their first agent."""
        if self.function is None:
            return self
        by_agent = {codec.id_text(agent): team for agent in agents if (team := self.of(agent)) is not None}
        return Teams(tuple(dict.fromkeys(by_agent.values())), by_agent)


@dataclass(frozen=True)
class Options:
    name: str
    phase: str
    sample: float
    sample_by: str
    obs: bool
    info: frozenset[Hashable] | None  # the keys to keep; None for all
    teams: Teams
    quotas: tuple[int, ...] | None  # `episodes_per_lane`, for each lane
    raw_reward: str | None  # info keys
    game_over: str | None
    video_every: int | None


def team_name(team: Any) -> str:
    """A team's name is text. One that is given as a number reads as that number."""
    return check_text(str(team) if isinstance(team, Real) else codec.id_text(team), "a team's name")


def check_options(given: Mapping[str, Any], lanes: int = 1) -> Options:
    """Raises `TypeError` or `ValueError`, with the remedy, for any wrong option."""
    known = list(RecordOptions.__annotations__)
    for option in given:
        if option not in known:
            import difflib  # only for a mistake, and so not with `import rollbook`

            near = difflib.get_close_matches(option, known, n=1)
            remedy = f"did you mean {near[0]!r}?" if near else f"the options are {', '.join(known)}"
            raise TypeError(f"there is no option {option!r}; {remedy}")
    sample = given.get("sample", 1.0)
    if isinstance(sample, bool) or not isinstance(sample, Real):
        raise TypeError(f"sample must be a number from 0 to 1, not {sample!r}")
    if not 0 <= float(sample) <= 1:
        raise ValueError(f"sample is the share of episodes whose steps are kept: pass 0 to 1, not {sample!r}")
    return Options(
        name="env" if given.get("name") is None else check_text(given["name"], "name"),
        phase=check_text(given.get("phase", "train"), "phase"),
        sample=float(sample),
        sample_by=check_choice(given.get("sample_by", "episode"), "sample_by", ("episode", "life")),
        obs=check_flag(given.get("obs", True), "obs"),
        info=_info_keys(given.get("info", True)),
        teams=_teams(given.get("teams")),
        quotas=_quotas(given.get("episodes_per_lane"), lanes),
        raw_reward=_info_key(given, "raw_reward"),
        game_over=_info_key(given, "game_over"),
        video_every=None if (every := given.get("video_every")) is None else check_count(every, "video_every", 1),
    )


def check_autoreset(mode: Any) -> str | None:
    return None if mode is None else check_choice(mode, "autoreset", AUTORESET_MODES)


def _info_key(given: Mapping[str, Any], option: str) -> str | None:
    return None if given.get(option) is None else check_text(given[option], f"{option}, the name of an info key,")


def _info_keys(info: Any) -> frozenset[Hashable] | None:
    if isinstance(info, bool):
        return None if info else frozenset()
    if not isinstance(info, (str, bytes)):
        with contextlib.suppress(TypeError):
            return frozenset(info)
    raise TypeError(f"info must be True, False or a list of keys, not {info!r}")


def _teams(teams: Any) -> Teams:
    if teams is None:
        return Teams()
    if not isinstance(teams, Mapping):
        if callable(teams):
            return Teams(function=teams)
        raise TypeError(f"teams must map each team's name to its agents, or be a function of an agent, not {teams!r}")
    by_agent: dict[str, str] = {}
    for team, agents in teams.items():
        if isinstance(agents, (str, bytes)) or not isinstance(agents, Iterable):
            raise TypeError(f"teams[{team!r}] must be a list of agent ids, not {agents!r}")
        for agent in agents:
            if by_agent.setdefault(codec.id_text(agent), team_name(team)) != team_name(team):
                raise ValueError(f"agent {agent!r} is in two teams; put it in one")
    names = tuple(map(team_name, teams))
    if len(set(names)) < len(names):
        raise ValueError(f"two of the teams {list(teams)!r} have the same name as text; rename one")
    return Teams(names, by_agent)


def _quotas(quota: Any, lanes: int) -> tuple[int, ...] | None:
    if quota is None:
        return None
    if isinstance(quota, str) or not isinstance(quota, Iterable):
        return (check_count(quota, "episodes_per_lane", least=1),) * lanes
    quotas = tuple(check_count(each, "each of episodes_per_lane") for each in quota)
    if len(quotas) != lanes:
        raise ValueError(f"episodes_per_lane has {len(quotas)} numbers for {lanes} lanes; pass one, or one for each")
    return quotas

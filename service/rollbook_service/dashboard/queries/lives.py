"""The lives of one episode: when each was there, how it ended, and why some lack their steps."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbook import Book
from rollbook._base.errors import NotFound
from rollbook._base.natural import natural_key
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.episode import OWNER, Episode, Owner
from rollbook_service.dashboard.queries.paging import Page, order_of, sorting

_PAGE_LIVES = 8
_LIFE_BYTES = 500
_RESULT = ["lane", "team", "total_reward", "total_reward_vector", "length", "outcome", "win", "step", "has_steps"]
_SORTS = ("agent", "first", "length", "total_reward")
_SPOOL_FULL = "steps (spool full)"


class Life(NamedTuple):
    agent: str
    life: int
    lost_rewards: bool  # a reward that is null is then unknown
    # Of its stored steps.
    first: int | None = None
    last: int | None = None
    rows: int = 0
    has_truncated_flag: bool = False
    # From its row of `episodes`, which an open life lacks.
    lane: int | None = None
    team: str | None = None
    total_reward: float | None = None
    total_reward_vector: list[float] | None = None
    length: int | None = None
    outcome: str | None = None
    win: bool | None = None
    step: int | None = None
    has_steps: bool | None = None

    @property
    def owner(self) -> Owner:
        return self.agent, self.life


class Lives(NamedTuple):
    all: list[Life]  # in natural order of agent, and then by number
    length: int  # the episode's, in steps
    rows: int
    most_at_once: int


def lives_of(episode: Episode) -> Lives:
    """Raises `NotFound` if the episode has no row at all."""
    lives = episode.remembered("lives", lambda: _read(episode), lambda found: _LIFE_BYTES * len(found.all))
    if not lives.all and not lives.rows:
        raise NotFound(f"run {episode.run.name!r} has no episode {episode.number} in that stream, or it is superseded")
    return lives


def listing(book: Book, arguments: Arguments) -> dict[str, Any]:
    """A page of the lives whose agent or team has `find` in its name. An agent of just that name is listed alone."""
    lives, wanted = lives_of(Episode(book, arguments)).all, arguments.text("find", "").strip().lower()
    found = [life for life in lives if life.agent.removeprefix("~").lower() == wanted] or [
        life for life in lives if wanted in life.agent.lower() or wanted in (life.team or "").lower()
    ]
    column, falling = sorting(arguments, _SORTS, "agent")
    keys = range(len(found)) if column == "agent" else [getattr(life, column) for life in found]
    page = Page.of(arguments, len(found), _PAGE_LIVES)
    order = order_of(np.array(keys, np.float64), falling)[page.rows]
    return page._asdict() | {"page": [found[at]._asdict() for at in order]}


def missing_steps(episode: Episode, life: Life) -> str | None:
    """A sentence on the steps that a life lacks. The store does not say why, so this names each possible cause."""
    if life.outcome is None or (life.has_steps and life.rows >= max(life.length or 0, 1)):
        return None
    if life.has_steps:
        return f"{'Some of its' if life.rows else 'Its'} steps were recorded, but were lost on their way to the store."
    sample = episode.stream_facts.get("sample", 1.0)
    full = "lost while the trainer's spool was full" if episode.run.dropped.get(_SPOOL_FULL) else None
    if life.rows:
        return f"Its steps after t = {life.last:,} were {full or 'lost'}."
    causes = [f"not sampled (the stream has sample={sample:g})"] if sample < 1 else []
    if sample and full:
        causes.append(full)
    # Deleting takes all the steps of a stream.
    if sample and not any(episode.scan("steps", ["episode"], episode=slice(0, None))):
        causes.append("deleted")
    return f"Its steps were {', or '.join(causes) or 'not sent by the trainer'}."


def _read(episode: Episode) -> Lives:
    ended = episode.pieces("episodes")  # first: once a life has its row, all its steps are there
    spans = _spans(episode)
    rows = episode.with_losses(episodes=ended)
    facts = {(row.pop("agent"), row.pop("life")): row for row in rows.rows("episodes", [*OWNER, *_RESULT])}
    for owner, span in spans.items():
        if owner[0] is not None:  # a step in which no agent has a part has a row too
            facts[owner] = facts.get(owner, {}) | span
    keys = {agent: natural_key(agent) for agent in {agent for agent, _ in facts}}
    owners = sorted(facts, key=lambda owner: (keys[owner[0]], owner[1]))
    lives = [Life(*owner, rows.lost_rewards(*owner), **facts[owner]) for owner in owners]
    firsts, lasts = (np.sort([facts[owner][end] for owner in owners if owner in spans]) for end in ("first", "last"))
    at_once = np.arange(1, len(firsts) + 1) - np.searchsorted(lasts, firsts)
    length = max((span["last"] + 1 for span in spans.values()), default=0)
    return Lives(lives, length, sum(span["rows"] for span in spans.values()), int(at_once.max(initial=0)))


def _spans(episode: Episode) -> dict[Owner, dict[str, Any]]:
    """What each life's steps tell. It holds one piece of them at a time."""
    of_piece = [("t", "min"), ("t", "max"), ("t", "count"), ("truncated", "any")]
    pieces = episode.scan("steps", [*OWNER, "t", "truncated"])
    if not (parts := [piece.group_by(OWNER, use_threads=False).aggregate(of_piece) for piece in pieces]):
        return {}
    of_parts = {
        "first": ("t_min", "min"),
        "last": ("t_max", "max"),
        "rows": ("t_count", "sum"),
        "has_truncated_flag": ("truncated_any", "any"),
    }
    spans = pa.concat_tables(parts).group_by(OWNER, use_threads=False).aggregate(list(of_parts.values())).to_pylist()
    return {(row["agent"], row["life"]): {name: row["_".join(how)] for name, how in of_parts.items()} for row in spans}

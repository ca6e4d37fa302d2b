"""The outline of one episode: its facts, its neighbours, and the life whose traces are shown."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, Rollout
from rollbook._base.errors import NotFound
from rollbook._reading.episode_steps import EpisodeSteps
from rollbook._reading.games import GAME_COLUMNS, scoring_rows
from rollbook._store.arrow import flat, to_numpy
from rollbook_service.dashboard.queries import life_traces, traces
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.episode import Episode, Owner, of_life
from rollbook_service.dashboard.queries.lives import Life, Lives, lives_of, missing_steps
from rollbook_service.dashboard.queries.steps import MOST_AGENTS, page_size
from rollbook_service.dashboard.queries.values import as_texts, shown


def outline(book: Book, arguments: Arguments) -> dict[str, Any]:
    """With `life`, the replay follows that life of `agent`, and runs over its steps alone unless `whole` is set.

    Otherwise it runs over the whole episode, and shows the traces of the first life of `agent`, or its `latest`.
    """
    episode = Episode(book, arguments)
    is_running = episode.run.state == "running"  # first: once it has ended, all its rows are there
    lives = lives_of(episode)
    life, is_followed = _chosen(episode, lives, arguments), arguments.has("life") and not arguments.flag("whole")
    is_alone = is_followed and lives.most_at_once > MOST_AGENTS
    own = [other.life for other in lives.all if life is not None and other.agent == life.agent]
    first, last = (life.first, life.last) if life and is_followed else (0, lives.length - 1)
    finals = _finals(episode, _ending_last(lives, life if is_followed else None, is_alone))
    result: dict[str, Any] = {
        "stream": episode.stream_facts,
        **_annotations(episode),
        "previous": _neighbour(episode, -1),
        "next": _neighbour(episode, 1),
        "length": lives.length,
        "rows": lives.rows,
        "life_count": len(lives.all),
        "is_crowded": lives.most_at_once > MOST_AGENTS,
        "life": life and life._asdict(),
        "previous_life": max((number for number in own if life and number < life.life), default=None),
        "next_life": min((number for number in own if life and number > life.life), default=None),
        "missing": life and missing_steps(episode, life),
        "is_followed": is_followed,
        "is_alone": is_alone,
        "span": None if first is None or not lives.length else [first, last],
        "is_live": is_running and any(one.outcome is None for one in ([life] if life and is_followed else lives.all)),
        # A loop's own time limit sets no flag, and truncates a life all the same.
        "cut_by_loop": [
            [one.agent, one.last]
            for one in lives.all
            if one.outcome == "truncated" and one.has_steps and not one.has_truncated_flag
        ],
        "finals": [
            {"agent": one.agent, "life": one.life, "after": one.last, "obs": shown(value)} for one, _, value in finals
        ],
        **_in_lane(episode, lives, life),
    }
    if life is None or life.first is None or life.last is None:
        return result | {"page": page_size(episode, episode.pieces("steps", t=0), lives.most_at_once), "traces": None}
    sample = list(episode.scan_life("steps", life.owner, ["t", *traces.COLUMNS], t=[life.first, life.first + 1]))
    final = [row for one, row, _ in finals if one is life] or [row for _, row, _ in _finals(episode, [life])]
    drawn = life_traces.lines(episode, arguments, life.owner, slice(life.first, life.last + 1), sample, final)
    return result | drawn | {"page": page_size(episode, sample, 1 if is_alone else lives.most_at_once)}


def _chosen(episode: Episode, lives: Lives, arguments: Arguments) -> Life | None:
    """None for an episode in which no agent has had a part."""
    if not lives.all and not arguments.has("agent") and not arguments.has("life"):
        return None
    stepped = [life for life in lives.all if life.rows] or lives.all
    agent = arguments.text("agent", stepped[0].agent if stepped else "")
    if not (own := {life.life: life for life in lives.all if life.agent == agent}):
        raise NotFound(f"episode {episode.number} has no agent {agent!r}")
    replayable = [number for number, life in own.items() if life.rows] or list(own)
    number = arguments.whole("life", replayable[-1 if arguments.flag("latest") else 0])
    if number not in own:
        raise NotFound(f"{agent!r} has no life {number} in episode {episode.number}; its last is life {max(own)}")
    return own[number]


def _annotations(episode: Episode) -> dict[str, Any]:
    rows = episode.rows(episodes=episode.pieces("episodes"), annotations=episode.pieces("annotations"))
    whole = Rollout(episode.run.id, EpisodeSteps(rows))
    notes = {"params": whole.params, "repeat": whole.repeat, "env_config": whole.env_config, "metrics": whole.metrics}
    given = {name: note for name, note in notes.items() if (note if isinstance(note, Mapping) else note is not None)}
    return {"seed": None if whole.seed is None else str(whole.seed), "annotations": as_texts(given)}


def _neighbour(episode: Episode, direction: int) -> int | None:
    """The number of the stream's nearest episode on that side, ended or open. Nearly always it is the adjacent one."""
    adjacent, tables = episode.number + direction, ("episodes", "steps")
    if adjacent < 0:
        return None
    if any(any(episode.scan(table, ["episode"], episode=adjacent)) for table in tables):
        return adjacent
    beyond = slice(adjacent, None) if direction > 0 else slice(0, adjacent)
    pieces = (piece for table in tables for piece in episode.scan(table, ["episode"], episode=beyond))
    ends: list[int] = [end for piece in pieces for end in pc.min_max(piece["episode"]).as_py().values()]
    return min(ends, key=lambda number: number * direction, default=None)


def _ending_last(lives: Lives, followed: Life | None, is_alone: bool) -> list[Life]:
    """Those whose final observations the replay's last stop shows."""
    if followed is not None:
        if not followed.has_steps:
            return []
        others = [] if is_alone else [life for life in lives.all if life.last == followed.last and life is not followed]
        return [followed, *others]
    latest = {life.agent: life for life in lives.all if life.rows}
    ended = [life for life in latest.values() if life.has_steps]
    if len(ended) < len(latest):  # the episode has no end while some agent's life has none
        return []
    chosen = {life.owner for life in sorted(ended, key=lambda life: -(life.last or 0))[:MOST_AGENTS]}
    return [life for life in ended if life.owner in chosen]


def _finals(episode: Episode, lives: list[Life]) -> list[tuple[Life, pa.Table, Any]]:
    """Each life's row of `finals`, and its observation there, if it has one that followed its last stored step."""
    wanted: dict[Owner, Life] = {life.owner: life for life in lives if life.has_steps}
    if not wanted:
        return []
    pieces = episode.pieces("finals", agent=[agent for agent, _ in wanted], life=[number for _, number in wanted])
    rows = [(life, own) for life in wanted.values() for piece in pieces if (own := of_life(piece, life.owner)).num_rows]
    found = [(life, row, episode.values("finals", [row], "obs")[0]) for life, row in rows]
    return [(life, row, value) for life, row, value in found if value is not None]


def _in_lane(episode: Episode, lives: Lives, chosen: Life | None) -> dict[str, Any]:
    """What its lane's other episodes tell: the life's `game`, if that has a score, and whether no more can come.

    That every life has ended does not settle it: agents may be born yet, and an interruption may prove a time limit.
    """
    if chosen is None or chosen.outcome is None:
        return {"game": None, "is_settled": False}
    pieces = episode.pieces("episodes", GAME_COLUMNS, episode=slice(0, None), lane=chosen.lane, agent=chosen.agent)
    if not pieces:  # they were superseded or deleted just now
        return {"game": None, "is_settled": False}
    others = pa.concat_tables(pieces)
    numbers, scoring = to_numpy(others["episode"]), scoring_rows(others)
    is_chosen = (numbers == episode.number) & (to_numpy(others["life"]) == chosen.life)
    game, last = None, int(scoring[is_chosen].max(initial=-1))
    if last >= 0 and others["outcome"][last].as_py() != "interrupted":
        episodes = np.sort(numbers[scoring == last]).tolist()
        game = {"episodes": episodes, "raw_reward": others["raw_reward"][last].as_py()}
    has_ended = all(life.outcome in ("terminated", "truncated") for life in lives.all)
    awaits_score = last < 0 and others["game"].filter(flat(is_chosen)).null_count == 0
    return {"game": game, "is_settled": has_ended and bool(numbers.max() > episode.number) and not awaits_score}

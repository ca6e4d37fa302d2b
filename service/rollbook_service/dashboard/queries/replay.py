"""One episode: its outline, and its steps a page at a time. An hour of frames is never in memory at once."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, Rollout, StoredRun
from rollbook._base.errors import NotFound
from rollbook._columns import codec, unpack
from rollbook._reading.episode_rows import EpisodeRows, note_lost_rewards
from rollbook._reading.episode_steps import EpisodeSteps
from rollbook._reading.games import GAME_COLUMNS, scoring_rows
from rollbook._reading.stored_run import tables_of
from rollbook._store.arrow import flat, to_numpy
from rollbook_service.dashboard.queries import traces
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.values import as_texts, shown, text_of

_PAGE_BYTES = 4 << 20
_PAGE_ROWS = 200
_OWNER = ["agent", "life"]
_RESULT = ["team", "total_reward", "total_reward_vector", "length", "outcome", "win", "step", "has_steps"]
_REWARDS = ["t", *_OWNER, "reward", "reward_vector"]
_Life = dict[str, Any]


class _Episode:
    def __init__(self, book: Book, arguments: Arguments) -> None:
        self.run: StoredRun = arguments.run(book)
        self.stream, self.number = arguments.text("stream"), arguments.whole("episode")

    def scan(self, table: str, columns: Sequence[str] | None = None, **filters: Any) -> Iterator[pa.Table]:
        filters = {"stream": self.stream, "episode": self.number} | filters
        return (piece for piece in tables_of(self.run).scan(table, columns, filters, True) if piece.num_rows)

    def pieces(self, table: str, columns: Sequence[str] | None = None, **filters: Any) -> list[pa.Table]:
        return list(self.scan(table, columns, **filters))

    def rows(self, **pieces: list[pa.Table]) -> EpisodeRows:
        rows = EpisodeRows(self.stream, self.number)
        rows.pieces |= pieces
        return rows

    def rollout(self, **pieces: list[pa.Table]) -> Rollout:
        """It has only these rows."""
        return Rollout(self.run.id, EpisodeSteps(self.rows(**pieces)))

    def rewards(self, steps: slice | None = None, **owner: Any) -> EpisodeRows:
        """The rows of `episodes`, and of `steps` the columns `_REWARDS`."""
        ended = self.pieces("episodes", **owner)  # first: once a life has its row, all its steps are there
        rows = self.rows(episodes=ended, steps=self.pieces("steps", _REWARDS, **owner, t=steps or slice(0, None)))
        note_lost_rewards(tables_of(self.run), [rows])
        return rows


def outline(book: Book, arguments: Arguments) -> dict[str, Any]:
    """Its lives and annotations, and one life's traces: by default those of the first agent's latest life."""
    episode = _Episode(book, arguments)
    is_running = episode.run.state == "running"  # first: once it has ended, all its rows are there
    rows = episode.rewards()
    stepped = pa.table({name: rows.column("steps", name) for name in _REWARDS})
    if not rows.lives and not stepped.num_rows:
        raise NotFound(f"run {episode.run.name!r} has no episode {episode.number} in that stream, or it is superseded")
    lives = _lives(rows, stepped)
    agents = list(dict.fromkeys(life["agent"] for life in lives))
    agent = arguments.text("agent", "") if arguments.text("agent", "") in agents else next(iter(agents), "")
    own = {life["life"]: life for life in lives if life["agent"] == agent}
    number = arguments.whole("life", max(own, default=0))
    if own and number not in own:
        raise NotFound(f"{agent!r} has no life {number} in episode {episode.number}; its last is life {max(own)}")
    chosen = own.get(number)
    whole = episode.rollout(episodes=rows.pieces["episodes"], annotations=episode.pieces("annotations"))
    notes = {"params": whole.params, "repeat": whole.repeat, "env_config": whole.env_config, "metrics": whole.metrics}
    described = episode.run.scan("streams", columns=["name", "phase", "env_id", "transformed"], stream=episode.stream)
    result: dict[str, Any] = {
        "stream": next(iter(described.read_all().to_pylist()), {}),
        "seed": None if whole.seed is None else str(whole.seed),
        "annotations": as_texts({name: note for name, note in notes.items() if note is not None and _is_given(note)}),
        "lives": lives,
        "agents": agents,
        "agent": agent,
        "life": chosen,
        "is_live": is_running and any(life["outcome"] is None for life in lives),
        "length": pc.max(stepped["t"]).as_py() + 1 if stepped.num_rows else 0,
        "rows": stepped.num_rows,
        "finals": _finals(episode, {life["agent"]: life["life"] for life in lives} | {agent: number}),
        **_in_lane(episode, rows, lives, chosen),
    }
    if chosen is None or chosen["first"] is None:
        return result | {"page": max(1, _PAGE_ROWS // max(1, len(agents))), "traces": [], "untraced": 0, "every": 1}
    return result | _traces(episode, chosen, _of_life(stepped, agent, number), len(agents))


def steps(book: Book, arguments: Arguments) -> list[dict[str, Any]]:
    """Those from `start` and below `stop`, with every agent that has a row there.

    Given an `agent` and its `life`, each also has `figures`: what that life's traces are at this very step. The
    return among them counts from the step `since`, so that a late page need not read all the rewards before it.
    """
    episode, start = _Episode(book, arguments), arguments.whole("start")
    span = slice(start, min(arguments.whole("stop"), start + _PAGE_ROWS))
    pieces = episode.pieces("steps", t=span)
    rollout = episode.rollout(steps=pieces, messages=episode.pieces("messages", t=span))
    figures = {}
    if arguments.has("agent"):
        owner = arguments.text("agent"), arguments.whole("life")
        figures = _figures(episode, pieces, span, arguments.whole("since", 0), *owner)
    found = []
    for step in rollout[span]:
        held = (step.observations, step.actions, step.rewards, step.terminations, step.truncations, step.infos)
        agents = [
            {
                "agent": codec.id_text(agent),
                "obs": shown(step.observations.get(agent)),
                "action": shown(step.actions.get(agent)),
                "reward": np.asarray(step.rewards.get(agent)).tolist(),
                "terminated": step.terminations.get(agent, False),
                "truncated": step.truncations.get(agent, False),
                "info": shown(step.infos.get(agent)),
                "extras": shown(step.extras.get(agent)),
            }
            for agent in sorted({agent for column in held for agent in column}, key=codec.id_text)
        ]
        messages = [[text_of(part) for part in message] for message in step.messages]
        stage = None if step.stage is None else text_of(step.stage)
        own = list(figures.get(step.t, {}).items())
        found.append({"t": step.t, "stage": stage, "agents": agents, "messages": messages, "figures": own})
    return found


def _is_given(note: Any) -> bool:
    return not isinstance(note, Mapping) or bool(note)


def _of_life(steps: pa.Table, agent: str, life: int) -> pa.Table:
    return steps.filter(pc.and_(pc.equal(steps["agent"], agent), pc.equal(steps["life"], life)))


def _lives(rows: EpisodeRows, stepped: pa.Table) -> list[_Life]:
    """In order of agent and number, with the `first` and `last` of their steps. An open one's results are None."""
    found = {(life["agent"], life["life"]): life for life in rows.rows("episodes", [*_OWNER, *_RESULT])}
    spans = stepped.group_by(_OWNER).aggregate([("t", "min"), ("t", "max")]).drop_null().to_pylist()
    steps = {(span["agent"], span["life"]): (span["t_min"], span["t_max"]) for span in spans}
    return [
        (found.get(owner) or dict(zip(_OWNER, owner, strict=True)) | dict.fromkeys(_RESULT))
        | dict(zip(("first", "last"), steps.get(owner, (None, None)), strict=True))
        | {"lost_rewards": rows.lost_rewards(*owner)}
        for owner in sorted(found.keys() | steps.keys())
    ]


def _in_lane(episode: _Episode, rows: EpisodeRows, lives: list[_Life], chosen: _Life | None) -> dict[str, Any]:
    """What its lane's other episodes tell: the life's `game`, if that has a score, and whether no more can come.

    That every life has ended does not settle it: agents may be born yet, and an interruption may prove a time limit.
    """
    if chosen is None or chosen["outcome"] is None:
        return {"game": None, "is_settled": False}
    lane = rows.column("episodes", "lane")[0].as_py()
    pieces = episode.pieces("episodes", GAME_COLUMNS, episode=slice(0, None), lane=lane, agent=chosen["agent"])
    if not pieces:  # they were superseded or deleted just now
        return {"game": None, "is_settled": False}
    others = pa.concat_tables(pieces)
    numbers, scoring = to_numpy(others["episode"]), scoring_rows(others)
    is_chosen = (numbers == episode.number) & (to_numpy(others["life"]) == chosen["life"])
    game, last = None, int(scoring[is_chosen].max(initial=-1))
    if last >= 0 and others["outcome"][last].as_py() != "interrupted":
        episodes = np.sort(numbers[scoring == last]).tolist()
        game = {"episodes": episodes, "raw_reward": others["raw_reward"][last].as_py()}
    has_ended = all(life["outcome"] in ("terminated", "truncated") for life in lives)
    awaits_score = last < 0 and others["game"].filter(flat(is_chosen)).null_count == 0
    return {"game": game, "is_settled": has_ended and bool(numbers.max() > episode.number) and not awaits_score}


def _finals(episode: _Episode, lives: Mapping[str, int]) -> list[dict[str, Any]]:
    """The observation after the last step of one life of each agent, if that life has ended."""
    rows = episode.rows(finals=episode.pieces("finals"))
    if not (owners := rows.rows("finals", _OWNER)):
        return []
    values = unpack.variant_values(rows.variants("finals", "obs"), len(owners))
    finals = zip(owners, values, strict=True)
    found = {
        own["agent"]: value for own, value in finals if value is not None and lives.get(own["agent"]) == own["life"]
    }
    return [{"agent": agent, "obs": shown(found[agent])} for agent in sorted(found)]


def _traces(episode: _Episode, life: _Life, rewards: pa.Table, agents: int) -> dict[str, Any]:
    """`rewards` has the life's rows."""
    owner, early = {name: life[name] for name in _OWNER}, np.sort(to_numpy(rewards["t"]))[:2].tolist()
    first = episode.pieces("steps", **owner, t=early)
    row_bytes = max(sum(piece.nbytes for piece in first) // len(early), 1)
    # Frames are by far the most to read, and have no traces.
    observed = [piece for piece in first if piece["obs"].null_count < piece.num_rows]
    has_numbers = not observed or any(next(traces.series_in(piece, "obs"), None) for piece in observed)
    columns = [column for column in traces.COLUMNS if has_numbers or column != "obs"]
    every = traces.stride(life["last"] + 1 - life["first"])
    pieces = episode.scan("steps", ["t", *columns], **owner, t=slice(life["first"], life["last"] + 1))
    found, untraced = traces.traced(pieces, columns, every)
    paid = traces.reward_series(episode.rows(steps=[rewards]), life["lost_rewards"])
    found[:0] = [traces.thinned(series, every) for pair in paid for series in pair]
    page = max(1, min(_PAGE_ROWS // agents, _PAGE_BYTES // (row_bytes * agents)))
    return {"page": page, "every": every, "traces": [series._asdict() for series in found], "untraced": untraced}


def _figures(
    episode: _Episode, page: list[pa.Table], span: slice, since: int, agent: str, life: int
) -> dict[int, dict[str, Any]]:
    """For each step of a page, the life's numbers by the names of their traces. One that is unknown is None."""
    rows = episode.rewards(slice(since, span.stop), agent=agent, life=life)
    paid, t = traces.reward_series(rows, rows.lost_rewards(agent, life)), np.sort(to_numpy(rows.column("steps", "t")))
    figures: dict[int, dict[str, Any]] = {step: {} for step in range(span.start, span.stop)}
    for (reward, returns), step in product(paid, figures):
        # The return holds between the agent's turns.
        count = int(np.searchsorted(t, step, "right"))
        is_known = count <= len(returns.values)
        figures[step][returns.name] = (returns.values[count - 1].item() if count else 0.0) if is_known else None
        figures[step] |= {reward.name: None} if count and t[count - 1] == step else {}
    # More than there are traces, since a piece may begin with keys that came too late to get one.
    most, own = 2 * traces.MOST_TRACES, [_of_life(piece, agent, life) for piece in page]
    others = (one for piece in own for name in traces.COLUMNS for one in islice(traces.series_in(piece, name), most))
    for name, steps, values in (*(reward for reward, _ in paid), *others):
        for step, value in zip(steps[steps >= span.start].tolist(), values[steps >= span.start].tolist(), strict=True):
            figures.setdefault(step, {})[name] = float(value)
    return figures

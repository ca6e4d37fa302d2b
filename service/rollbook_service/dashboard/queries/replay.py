"""One episode: its outline, and its steps a page at a time. An hour of frames is never in memory at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import Book, Rollout, StoredRun
from rollbook._errors import NotFound
from rollbook._formats import codec, unpack
from rollbook._formats.arrow import to_numpy
from rollbook._reading.episode_rows import EpisodeRows
from rollbook_service.dashboard.queries.arguments import Arguments
from rollbook_service.dashboard.queries.values import as_texts, leaves, shown, text_of

_MOST_POINTS = 2000  # of a trace
_MOST_TRACES = 64  # of one column
_MOST_TRACED_ELEMENTS = 1023
_TRACED_BYTES = 64 << 20
_PAGE_BYTES = 4 << 20
_PAGE_ROWS = 200
_LIFE = ["agent", "life", "team", "total_reward", "raw_reward", "length", "outcome", "win", "step", "has_steps"]


class _Episode:
    def __init__(self, book: Book, arguments: Arguments) -> None:
        self.run: StoredRun = arguments.run(book)
        self.stream, self.number = arguments.text("stream"), arguments.whole("episode")

    def pieces(self, table: str, columns: Sequence[str] | None = None, **filters: Any) -> list[pa.Table]:
        filters |= {"stream": self.stream, "episode": self.number}
        return [piece for piece in self.run._view(False).scan(table, columns, filters, True) if piece.num_rows]

    def rows(self, **pieces: list[pa.Table]) -> EpisodeRows:
        rows = EpisodeRows(self.stream, self.number)
        rows.pieces |= pieces
        return rows

    def rollout(self, **pieces: list[pa.Table]) -> Rollout:
        """It has only these rows."""
        return Rollout(self.run.id, self.rows(**pieces))


def outline(book: Book, arguments: Arguments) -> dict[str, Any]:
    """Its lives and annotations, and one agent's traces."""
    episode = _Episode(book, arguments)
    ended = episode.pieces("episodes")  # first: once a life has its row, all its steps are there
    stepped = episode.rows(steps=episode.pieces("steps", ["t", "agent", "reward"]))
    t, agent_of_row = to_numpy(stepped.column("steps", "t")), stepped.column("steps", "agent")
    if not ended and not len(t):
        raise NotFound(f"run {episode.run.name!r} has no episode {episode.number} in that stream, or it is superseded")
    lives = [life for piece in ended for life in piece.select(_LIFE).to_pylist()]
    agents = sorted({*agent_of_row.unique().drop_null().to_pylist(), *(life["agent"] for life in lives)})
    agent = arguments.text("agent", "") if arguments.text("agent", "") in agents else next(iter(agents), "")
    whole = episode.rollout(episodes=ended, annotations=episode.pieces("annotations"))
    notes = {"params": whole.params, "repeat": whole.repeat, "env_config": whole.env_config, "metrics": whole.metrics}
    streams = episode.run.scan("streams", columns=["name", "phase", "env_id"], stream=episode.stream).read_all()
    result: dict[str, Any] = {
        "stream": next(iter(streams.to_pylist()), {}),
        "seed": None if whole.seed is None else str(whole.seed),
        "annotations": as_texts({name: note for name, note in notes.items() if note is not None and _is_given(note)}),
        "lives": sorted(lives, key=lambda life: (life["agent"], life["life"])),
        "agents": agents,
        "agent": agent,
        "length": int(t.max()) + 1 if len(t) else 0,
        "finals": _finals(episode),
    }
    own = to_numpy(pc.equal(agent_of_row, agent).fill_null(False))
    if not own.any():
        return result | {"page": max(1, _PAGE_ROWS // max(1, len(agents))), "traces": [], "untraced": 0, "every": 1}
    order = np.argsort(t[own], kind="stable")
    rewards = to_numpy(stepped.column("steps", "reward").fill_null(0.0))[own][order]
    return result | _traces(episode, agent, t[own][order], rewards, len(agents))


def steps(book: Book, arguments: Arguments) -> list[dict[str, Any]]:
    """Those from `start` and below `stop`, with every agent that has a row there."""
    episode, start = _Episode(book, arguments), arguments.whole("start")
    span = slice(start, min(arguments.whole("stop"), start + _PAGE_ROWS))
    rollout = episode.rollout(steps=episode.pieces("steps", t=span), messages=episode.pieces("messages", t=span))
    found = []
    for step in rollout[span]:
        held = (step.observations, step.actions, step.rewards, step.terminations, step.truncations, step.infos)
        agents = [
            {
                "agent": codec.id_text(agent),
                "obs": shown(step.observations.get(agent)),
                "action": shown(step.actions.get(agent)),
                "reward": step.rewards.get(agent),
                "terminated": step.terminations.get(agent, False),
                "truncated": step.truncations.get(agent, False),
                "info": shown(step.infos.get(agent)),
            }
            for agent in sorted({agent for column in held for agent in column}, key=codec.id_text)
        ]
        messages = [[text_of(part) for part in message] for message in step.messages]
        stage = None if step.stage is None else text_of(step.stage)
        found.append({"t": step.t, "stage": stage, "agents": agents, "messages": messages})
    return found


def _is_given(note: Any) -> bool:
    return not isinstance(note, Mapping) or bool(note)


def _finals(episode: _Episode) -> list[dict[str, Any]]:
    """The observation after the last step of each agent's last life."""
    rows = episode.rows(finals=episode.pieces("finals"))
    if not (owners := rows.rows("finals", ["agent", "life"])):
        return []
    values = unpack.variant_values(rows.variants("finals", "obs"), len(owners))
    in_order = sorted(zip(owners, values, strict=True), key=lambda final: (final[0]["agent"], final[0]["life"]))
    last = {owner["agent"]: value for owner, value in in_order if value is not None}
    return [{"agent": agent, "obs": shown(value)} for agent, value in last.items()]


def _traces(episode: _Episode, agent: str, t: Any, rewards: Any, agents: int) -> dict[str, Any]:
    """`t` and `rewards` are of the agent's rows. A long episode gives every so many of them."""
    first = episode.pieces("steps", agent=agent, t=t[:2].tolist())
    row_bytes = max(sum(piece.nbytes for piece in first) // len(t[:2]), 1)
    observed = episode.rollout(steps=first).values("obs", codec.id_value(agent), drop_none=True)
    has_numbers = not observed or any(_numbers(leaf) for _, leaf in leaves(observed[0]))
    columns = ["action", "obs", "info"] if has_numbers else ["action", "info"]
    points = max(50, min(_MOST_POINTS, _TRACED_BYTES // row_bytes)) if has_numbers else _MOST_POINTS
    every = -(-len(t) // points)
    starts = np.arange(0, len(t), every)
    at = t[starts].tolist()
    with np.errstate(all="ignore"):
        # Summed, not picked, or a rare reward would vanish.
        sums = np.add.reduceat(rewards, starts)
        traces = [{"name": "reward", "values": sums}, {"name": "return", "values": np.cumsum(sums)}]
    wanted: dict[str, Any] = {"t": at} if every > 1 else {}
    rollout = episode.rollout(steps=episode.pieces("steps", ["t", "agent", *columns], agent=agent, **wanted))
    untraced = 0
    for column in columns:
        values = rollout.values(column, codec.id_value(agent))
        series, left_out = _series([values[step] if step < len(values) else None for step in at], column)
        traces += [{"name": name, "values": own} for name, own in series.items()]
        untraced += left_out
    page = max(1, min(_PAGE_ROWS // agents, _PAGE_BYTES // (row_bytes * agents)))
    return {"page": page, "t": at, "every": every, "traces": traces, "untraced": untraced}


def _series(values: list[Any], column: str) -> tuple[dict[str, list[Any]], int]:
    """A trace for each number in the values, and how many more there would be."""
    series: dict[str, list[Any]] = {}
    left_out = set()
    for point, value in enumerate(values):
        for path, leaf in leaves(value, column):
            for index, number in enumerate(_numbers(leaf)):
                name = path if isinstance(leaf, (int, float, np.generic)) else f"{path}[{index}]"
                if name not in series and len(series) < _MOST_TRACES:
                    series[name] = [None] * len(values)
                if name in series:
                    series[name][point] = number
                else:
                    left_out.add(name)
    return series, len(left_out)


def _numbers(leaf: Any) -> list[float]:
    """Those of a scalar or a vector. What has more axes is a picture instead."""
    if isinstance(leaf, tuple) and not all(isinstance(part, (int, float, np.generic)) for part in leaf):
        return []
    if not isinstance(leaf, (int, float, tuple, np.generic, np.ndarray)):
        return []
    array = np.asarray(leaf)
    is_vector = sum(side > 1 for side in array.shape) <= 1 and array.size <= _MOST_TRACED_ELEMENTS
    return list(array.astype(np.float64).ravel().tolist()) if is_vector and array.dtype.kind in "biuf" else []

"""Which episodes count as complete, and which teams won them."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns.column import Array
from rollbook._measures.numbering import Numbering
from rollbook._reading.stored_run import StoredRun
from rollbook._store.arrow import to_numpy

_WINS = pa.schema(
    dict.fromkeys(("stream", "team"), pa.string())
    | dict.fromkeys(("episode", "step", "ended_at"), pa.int64())
    | {"value": pa.float64()}
)


def team_wins(run: StoredRun, phase: str) -> pa.Table:
    """A row for each episode and each team that played in it, null included. Its `value` is 1 for a win, or else 0.

    The episodes are those that `team_report` counts.
    """
    teams, streams = Numbering(), Numbering()
    lives = read_lives(run, phase, teams, streams)
    if not lives:
        return _WINS.empty_table()
    episode, ends = episode_ends(lives)
    numbers = ends["episode"]
    ends["interrupted"][still_open(run, streams, ends)] = True
    stream_ids, found = pa.array(streams.values, pa.string()), []
    for number, team in enumerate(teams.values):
        own = lives["team"] == number
        played, won = np.zeros((2, len(ends["step"])), bool)
        played[episode[own]], won[episode[own & lives["win"]]] = True, True
        played &= ~ends["interrupted"]
        columns = [stream_ids.take(ends["stream"][played]), pa.repeat(pa.scalar(team, pa.string()), int(played.sum()))]
        columns += [numbers[played], ends["step"][played], ends["ended_at"][played], won[played].astype(float)]
        found.append(pa.table(columns, schema=_WINS))
    return pa.concat_tables(found)


def read_lives(run: StoredRun, phase: str, teams: Numbering, streams: Numbering) -> dict[str, Array]:
    """The rows of `episodes`, as numbers. Empty if there are none."""
    plain = ["episode", "lane", "step", "total_reward"]
    chunks: dict[str, list[Array]] = defaultdict(list)
    others = ["stream", "team", "win", "outcome", "ended_at", "total_reward_vector"]
    for batch in run.scan("episodes", columns=[*plain, *others], phase=phase):
        columns = {name: to_numpy(batch[name].fill_null(0)) for name in plain} | {
            "has_reward": to_numpy(batch["total_reward"].is_valid()),
            "is_lost": to_numpy(batch["total_reward"].is_null()) & to_numpy(batch["total_reward_vector"].is_null()),
            "stream": streams.of_column(batch["stream"]),
            "team": teams.of_column(batch["team"]),
            "win": to_numpy(batch["win"].fill_null(False)),
            "interrupted": to_numpy(pc.equal(batch["outcome"], "interrupted")),
            "ended_at": to_numpy(batch["ended_at"].cast(pa.int64()).fill_null(0)),
        }
        for name, values in columns.items() if batch.num_rows else ():
            chunks[name].append(values)
    return {name: np.concatenate(chunks.pop(name)) for name in list(chunks)}


def episode_ends(lives: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    """Each life's episode, and how each episode ended. It takes those columns out of `lives`, to free them."""
    key = lives["episode"] * (int(lives["stream"].max()) + 1) + lives["stream"]
    order = np.argsort(key, kind="stable")
    first = np.append(True, np.diff(key[order]) != 0)
    key[order] = np.cumsum(first) - 1
    starts = np.flatnonzero(first)
    names = ("stream", "episode", "lane", "step", "ended_at", "interrupted")
    ends = {name: np.maximum.reduceat(lives.pop(name)[order], starts) for name in names}
    return key, ends | {"lives": np.diff(starts, append=len(order))}


def still_open(run: StoredRun, streams: Numbering, ends: dict[str, Array]) -> list[int]:
    """The episodes whose steps show more lives than have ended.

    Lives end apart only in an `agent_recorder`, which has one episode at a time, so only a stream's latest can be one.
    """
    numbers, sizes, ids = ends.pop("episode"), ends.pop("lives"), streams.values
    latest = np.full(len(ids), -1)
    np.maximum.at(latest, ends["stream"], np.arange(len(numbers)))  # the episodes are in order of their number
    rows = {(ids[ends["stream"][at]], int(numbers[at])): at for at in latest.tolist() if not ends["interrupted"][at]}
    if not rows:
        return []
    life = ["stream", "episode", "agent", "life"]
    steps = run.scan("steps", columns=life, stream=[id for id, _ in rows], episode=sorted({n for _, n in rows}))
    seen = [pa.table(batch).drop_null().group_by(life, use_threads=False).aggregate([]) for batch in steps]
    if not seen:
        return []
    distinct = pa.concat_tables(seen).group_by(life, use_threads=False).aggregate([])
    counts = distinct.group_by(life[:2], use_threads=False).aggregate([("life", "count")]).to_pylist()
    found = ((rows.get((row["stream"], row["episode"])), row["life_count"]) for row in counts)
    return [at for at, count in found if at is not None and count > sizes[at]]

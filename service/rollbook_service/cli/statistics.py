"""A run's episodes and metrics, summed up for `show`."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import StoredRun
from rollbook._measures.envs import Envs, streams_of, value_name
from rollbook._measures.measures import imported_score, score_metrics, valued_episodes

_RECENT = 100


def by_phase(run: StoredRun, superseded: bool) -> list[dict[str, Any]]:
    """Statistics of the values that curves draw, for each phase and env, and apart for transformed rewards.

    The rows have `env_id`, `metric`, `objective` and `reward_lost` only if that tells something of one of them.
    """
    streams = streams_of(run, superseded)
    columns = ["stream", "phase", "outcome", "ended_at", "total_reward_vector"]
    ended = run.scan("episodes", columns=columns, superseded=superseded).read_all()
    found = []
    for phase in ended.sort_by("ended_at")["phase"].unique().to_pylist():
        envs = Envs.of_episodes(streams, phase, is_reward=True)
        own = ended.filter(pc.equal(ended["phase"], phase))
        valued = {
            metric: dict(envs.split(valued_episodes(run, metric, phase, ["stream", "ended_at"], superseded=superseded)))
            for metric in ("length", *score_metrics(own["total_reward_vector"]))
        }
        for env, lives in sorted(envs.split(own), key=lambda own: str(own[0])):
            is_cut = pc.equal(lives["outcome"], "interrupted")
            described = {"phase": phase, "env_id": env.id, "metric": value_name("score", [env.transformed])}
            for metric in score_metrics(lives.filter(pc.invert(is_cut))["total_reward_vector"]) or ["score"]:
                objective = {"objective": int(metric[6:]) if metric[6:] else None}
                figures = _summed_up(valued.get(metric, {}).get(env), valued["length"].get(env), pc.sum(is_cut).as_py())
                found.append(described | objective | figures)
    if (name := imported_score(run)) is not None:
        scores = run.metrics(name=name, columns=["step", "time", "value"], superseded=superseded)
        figures = _summed_up(scores.rename_columns({"time": "ended_at"}), None, 0)
        found.append({"phase": "train", "env_id": None, "metric": "score", "objective": None} | figures)
    telling = {
        "env_id": len({row["env_id"] for row in found}) > 1,
        "metric": any(row["metric"] != "score" for row in found),
        "objective": any(row["objective"] is not None for row in found),
        "reward_lost": any(row["reward_lost"] for row in found),
    }
    return [{name: value for name, value in row.items() if telling.get(name, True)} for row in found]


def by_metric(run: StoredRun, superseded: bool) -> list[dict[str, Any]]:
    """Each name's number of values, its last one with that one's step, and its range without NaN."""
    logged = run.metrics(columns=["name", "step", "value"], superseded=superseded)
    wanted = {
        "count": ("value", "count"),
        "step": ("step", "last"),
        "last": ("value", "last"),
        "min": ("value", "min"),
        "max": ("value", "max"),
    }
    rows = logged.group_by("name", use_threads=False).aggregate(list(wanted.values())).sort_by("name").to_pylist()
    return [{"name": row["name"]} | {name: row["_".join(source)] for name, source in wanted.items()} for row in rows]


def _summed_up(scored: pa.Table | None, timed: pa.Table | None, interrupted: int) -> dict[str, Any]:
    """`reward_lost` counts the episodes that have no score, because one of their rewards could not be kept."""
    scores, lengths = _values(scored), _values(timed)
    measures = {
        "mean": (np.mean, scores),
        "std": (np.std, scores),
        "min": (np.min, scores),
        "max": (np.max, scores),
        "last_100": (np.mean, scores[-_RECENT:]),
        "length": (np.mean, lengths),
    }
    with np.errstate(all="ignore"):
        found = {name: _measured(*measure) for name, measure in measures.items()}
    episodes = 0 if scored is None else scored.num_rows
    return {"episodes": episodes, "interrupted": interrupted, "reward_lost": episodes - len(scores)} | found


def _values(rows: pa.Table | None) -> Any:
    """Those that are known, in order of their end. The run's clock comes first, since hosts may differ on the time."""
    if rows is None:
        return np.empty(0)
    return rows.sort_by([("step", "ascending"), ("ended_at", "ascending")])["value"].drop_null().to_numpy()


def _measured(measure: Any, values: Any) -> float | None:
    return float(measure(values)) if len(values) else None

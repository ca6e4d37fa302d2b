"""A run's episodes and metrics, summed up for `show`."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import StoredRun

_RECENT = 100


def by_phase(run: StoredRun, superseded: bool) -> list[dict[str, Any]]:
    """Statistics over lives, without the interrupted, and without those that lack their stream's raw reward."""
    columns = ["stream", "phase", "outcome", "total_reward", "raw_reward", "length", "raw_length", "ended_at"]
    lives = run.episodes(columns=columns, superseded=superseded).sort_by("ended_at")
    monitored = lives["stream"].filter(lives["raw_reward"].is_valid()).unique()
    is_raw = pc.is_in(lives["stream"], monitored)
    lives = lives.append_column("score", pc.if_else(is_raw, lives["raw_reward"], lives["total_reward"]))
    phases = lives["phase"].unique().to_pylist()
    return [_of_phase(phase, lives.filter(pc.equal(lives["phase"], phase))) for phase in phases]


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


def _of_phase(phase: str, lives: pa.Table) -> dict[str, Any]:
    completed = lives.filter(pc.not_equal(lives["outcome"], "interrupted"))
    scored = completed.filter(completed["score"].is_valid())
    scores = scored["score"].to_numpy()
    lengths = pc.coalesce(scored["raw_length"], scored["length"]).to_numpy()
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
    return {"phase": phase, "episodes": len(scores), "interrupted": lives.num_rows - completed.num_rows} | found


def _measured(measure: Any, values: Any) -> float | None:
    return float(measure(values)) if len(values) else None

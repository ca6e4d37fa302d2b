"""What a book, a stored run and a rollout show in a notebook. Each shows a bounded amount, whatever its size."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook._base import notebook
from rollbook._reading.episode_steps import EpisodeSteps
from rollbook._store.arrow import to_numpy

MOST_ROWS = 10
_DRAWN_STEPS = 500


def book_card(where: str, runs: list[dict[str, Any]], count: int) -> str:
    """`runs` are the overviews of the newest."""
    header = ("project", "name", "id", "group", "tags", "state", "steps", "started")
    rows = ([(run | _shown(run))[name] for name in header] for run in runs)
    which = f"the newest {len(runs)} of {count:,} runs" if count > len(runs) else f"{count} run{'s' * (count != 1)}"
    return notebook.card(f"Runs of {where}", notebook.remark(which), notebook.table(header, rows))


def run_card(overview: Mapping[str, Any], notes: str, config: Mapping[Any, Any]) -> str:
    run = {**overview, "notes": notes} | _shown(overview)
    names = ("project", "id", "group", "tags", "notes", "state", "damage", "user", "started", "steps", "episodes")
    facts = {name: run[name] for name in (*names, "dropped")}
    return notebook.card(f"Run {run['name']}", notebook.facts(facts), notebook.config(config))


def rollout_card(run: str, steps: EpisodeSteps) -> str:
    lives = steps.rows.lives
    rows = (
        (life["agent"], life["life"], f"{life['length']:,}", _total(life), life["outcome"])
        for life in lives[:MOST_ROWS]
    )
    drawn = f"its first {_DRAWN_STEPS} steps" if steps.length > _DRAWN_STEPS else "each step"
    return notebook.card(
        f"Episode {steps.rows.episode} of {steps.rows.stream}",
        notebook.remark(f"{steps.length:,} stored steps, in run {run}"),
        notebook.table(("agent", "life", "length", "total reward", "outcome"), rows),
        notebook.remark(f"the first {MOST_ROWS} of {len(lives):,} lives") if len(lives) > MOST_ROWS else "",
        notebook.line(f"the reward of all agents in {drawn}", _first_rewards(steps)),
    )


def _shown(run: Mapping[str, Any]) -> dict[str, str]:
    return {
        "tags": ", ".join(run["tags"]),
        "started": f"{run['started_at']:%Y-%m-%d %H:%M:%S} UTC",
        "steps": f"{run['steps']:,}",
        "episodes": f"{run['episodes']:,}",
        "dropped": ", ".join(f"{reason}: {count:,}" for reason, count in run["dropped"].items()),
    }


def _total(life: Mapping[str, Any]) -> Any:
    return life["total_reward_vector"] if life["total_reward"] is None else f"{life['total_reward']:.6g}"


def _first_rewards(steps: EpisodeSteps) -> list[float]:
    """NaN for a step in which no agent has a scalar reward."""
    size = min(steps.length, _DRAWN_STEPS)
    sums, counts = np.zeros(size), np.zeros(size)
    for piece in steps.head(["t", "reward"], size) if size else ():
        t, rewards = (to_numpy(column) for column in piece.drop_null().select(["t", "reward"]).columns)
        with np.errstate(invalid="ignore", over="ignore"):
            sums += np.bincount(t, rewards, size)
        counts += np.bincount(t, minlength=size)
    return [float(total) for total in np.where(counts > 0, sums, np.nan)]

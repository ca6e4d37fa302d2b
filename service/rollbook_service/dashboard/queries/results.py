"""Who won some episodes, and what else only their lives' own rows can tell."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rollbook import StoredRun
from rollbook._base.natural import natural_key
from rollbook._reading.episode_rows import Key

_MOST_WINNERS = 3  # that are named


def results_of(run: StoredRun, keys: Collection[Key]) -> dict[Key, dict[str, Any]]:
    """Each one's `winners`, which are teams or else agents, and None if no result was recorded.

    `total_reward_vector` is the mean over its lives, if each has a vector of the same length.
    """
    lives: dict[Key, list[dict[str, Any]]] = {key: [] for key in keys}
    filters: dict[str, Any] = {"stream": list({key[0] for key in keys}), "episode": list({key[1] for key in keys})}
    columns = ["stream", "episode", "agent", "team", "win", "has_steps", "total_reward_vector"]
    for batch in run.scan("episodes", columns=columns, **filters) if keys else ():
        for life in batch.to_pylist():
            lives.get((life["stream"], life["episode"]), []).append(life)
    return {key: _result(own) for key, own in lives.items()}


def _result(lives: list[dict[str, Any]]) -> dict[str, Any]:
    winners = sorted({life["team"] or life["agent"] for life in lives if life["win"]}, key=natural_key)
    vectors = [life["total_reward_vector"] or () for life in lives]
    sizes = set(map(len, vectors))
    return {
        "winners": winners[:_MOST_WINNERS] if any(life["win"] is not None for life in lives) else None,
        "more_winners": len(winners[_MOST_WINNERS:]),
        "has_steps": any(life["has_steps"] for life in lives),
        "total_reward_vector": np.mean(vectors, axis=0).tolist() if len(sizes) == 1 and 0 not in sizes else None,
    }

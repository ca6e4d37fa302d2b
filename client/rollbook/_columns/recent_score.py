"""The recent score that a progress line and Prometheus show."""

import numpy as np

from rollbook._columns.column import Array

_WEIGHT = 0.05  # of each new episode


def smoothed(before: float | None, scores: Array) -> float | None:
    """The moving mean after `scores`. Those that are not finite are left out, or one would stay for ever."""
    scores = scores[np.isfinite(scores)]
    if not len(scores):
        return before
    kept = 0.0 if before is None else (1 - _WEIGHT) ** len(scores)
    return kept * (before or 0.0) + (1 - kept) * float(np.add.reduce(scores / len(scores)))

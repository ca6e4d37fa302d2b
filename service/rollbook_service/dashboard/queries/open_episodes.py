"""Finds the episodes of a run that have not ended, while reading few of its steps."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook import StoredRun
from rollbook._columns.column import Array
from rollbook._reading.episode_rows import Key
from rollbook._reading.games import is_among

_LIFE = ["stream", "episode", "agent", "life"]
_MOST_GAPS = 100_000  # that a filter lists
_MOST_SCANS = 8


class Stepped(NamedTuple):
    """What an episode's steps show."""

    steps: int
    lives: int
    open_lives: int  # those that have no row of `episodes`


def possibly_open(run: StoredRun, ended: Mapping[str, Array]) -> dict[Key, Stepped]:
    """Each episode that has steps and may be open, and some others.

    Episodes are numbered from 0, and lives end apart only in a stream's latest. So an open episode is that latest one,
    comes after it, or is a gap among the numbers before it.

    Args:
        ended: For each stream, the rising numbers of the episodes in which a life has ended.
    """
    found: dict[Key, Stepped] = {}
    for filters in _scans(ended):
        batches = run.scan("steps", columns=[*_LIFE, "t"], **filters)
        parts = [pa.table(batch).group_by(_LIFE, use_threads=False).aggregate([("t", "max")]) for batch in batches]
        if not parts:
            continue
        lives = pa.concat_tables(parts).group_by(_LIFE, use_threads=False).aggregate([("t_max", "max")])
        has_ended = is_among(lives, run.scan("episodes", columns=_LIFE, **filters).read_all(), _LIFE)
        lives = lives.append_column("open", pc.and_(pa.array(~has_ended), lives["agent"].is_valid()))
        totals = [("t_max_max", "max"), ("agent", "count"), ("open", "sum")]
        for row in lives.group_by(_LIFE[:2], use_threads=False).aggregate(totals).to_pylist():
            stepped = Stepped(row["t_max_max_max"] + 1, row["agent_count"], row["open_sum"])
            found[row["stream"], row["episode"]] = stepped
    return found


def _scans(ended: Mapping[str, Array]) -> Iterator[dict[str, Any]]:
    starts: dict[str, int] = {}
    gaps: dict[str, Array] = {}
    for stream, numbers in ended.items():
        starts[stream] = latest = int(numbers[-1]) if len(numbers) else 0
        if latest - len(numbers) >= _MOST_GAPS:
            starts[stream] = 0
        elif 0 < len(numbers) <= latest:
            gaps[stream] = np.setdiff1d(np.arange(latest), numbers, assume_unique=True)
    if gaps:
        yield {"stream": list(gaps), "episode": np.unique(np.concatenate(list(gaps.values())))}
    # Streams that have come about as far share a scan.
    streams = sorted(starts, key=starts.__getitem__)
    size = max(1, -(-len(streams) // _MOST_SCANS))
    for at in range(0, len(streams), size):
        yield {"stream": streams[at : at + size], "episode": slice(starts[streams[at]], None)}

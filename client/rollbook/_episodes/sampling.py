"""Which lives keep their steps. A hash decides, so that no random generator is touched and a rerun picks the same."""

import zlib
from collections.abc import Sequence

import numpy as np

from rollbook._columns.column import Array
from rollbook._episodes.options import Options


def sampled(
    options: Options, stream_number: int, game: Array, names: Sequence[str | None], agent: Array, life: Array
) -> Array:
    """For each life, whether its steps are kept. `game` is its game or its episode, and `agent` indexes `names`."""
    if options.sample in (0.0, 1.0):
        return np.full(len(game), options.sample == 1.0)
    # The stream's number counts, or a thousand streams of one episode each would all be kept, or none.
    hashes = _mixed(_mixed(np.full(len(game), stream_number, np.uint64)) ^ game.astype(np.uint64))
    if options.sample_by == "life":
        agents = np.array([zlib.crc32((name or "").encode()) for name in names], np.uint64)
        hashes = _mixed(hashes ^ (agents[agent] << np.uint64(32) | life.astype(np.uint64)))
    chosen: Array = (hashes >> np.uint64(11)) < np.uint64(options.sample * 2**53)
    return chosen


def _mixed(state: Array) -> Array:
    """SplitMix64."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = state ^ (state >> np.uint64(31))
    return mixed

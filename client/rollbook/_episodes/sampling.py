"""Which lives keep their steps. A hash decides, so that no random generator is touched and a rerun picks the same."""

import zlib

import numpy as np

from rollbook._columns.column import Array
from rollbook._episodes.block import Lives
from rollbook._episodes.options import Options


def sampled(options: Options, stream_number: int, lives: Lives) -> Array:
    """For each life, whether its steps are kept. The episodes of one game are kept or left out together."""
    return kept_lives(options.sample, options.sample_by, stream_number, lives)


def kept_lives(sample: float, sample_by: str, stream_number: int, lives: Lives) -> Array:
    game = lives.episode if lives.game is None else lives.game
    if sample in (0.0, 1.0):
        return np.full(len(game), sample == 1.0)
    # Without the stream's number in the hash, a thousand streams of one episode each would all be kept, or none.
    hashes = _mixed(_mixed(np.full(len(game), stream_number, np.uint64)) ^ game.astype(np.uint64))
    if sample_by == "life":
        agents = np.array([zlib.crc32((name or "").encode()) for name in lives.names], np.uint64)
        hashes = _mixed(hashes ^ (agents[lives.agent] << np.uint64(32) | lives.life.astype(np.uint64)))
    chosen: Array = (hashes >> np.uint64(11)) < np.uint64(sample * 2**53)
    return chosen


def _mixed(state: Array) -> Array:
    """SplitMix64."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = state ^ (state >> np.uint64(31))
    return mixed

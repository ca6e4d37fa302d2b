"""Where each life of an Atari game is an episode, only the last has the game's raw score. This finds the others."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._formats.arrow import flat, to_numpy
from rollbook._formats.column import Array

RAW_COLUMNS = frozenset({"raw_reward", "raw_length"})
_PLAYER = ["stream", "lane", "agent"]
GAME_COLUMNS = [*_PLAYER, "episode", "life", "game", "raw_reward", "raw_length", "length", "outcome"]


def scoring_rows(lives: pa.Table) -> Array:
    """For each row of `episodes`, the row that has its game's raw score, or -1. `lives` has `GAME_COLUMNS`.

    Where `game` is null, as in format 1, a game takes the terminated episodes without a score that came just before its
    last in that lane, as far as they fit in its `raw_length`.
    """
    size = lives.num_rows
    if lives["raw_reward"].null_count == size:
        return np.full(size, -1)
    lives = lives.select(GAME_COLUMNS).append_column("row", flat(np.arange(size)))
    lives = lives.sort_by([(name, "ascending") for name in (*_PLAYER, "episode", "life")])
    is_scored, place = to_numpy(lives["raw_reward"].is_valid()), np.arange(size)
    last = np.minimum.accumulate(np.where(is_scored, place, size - 1)[::-1])[::-1]  # the next row with a score

    def summed_to_last(values: Array) -> Array:
        """From each row up to `last`, without that one."""
        before: Array = np.cumsum(values) - values
        return np.asarray(before[last] - before)

    episode, length, game = (to_numpy(lives[name].fill_null(-1)) for name in ("episode", "length", "game"))
    limit = to_numpy(lives["raw_length"].fill_null(np.iinfo(np.int64).max))[last]
    is_unbroken = summed_to_last(to_numpy(pc.not_equal(lives["outcome"], "terminated")).astype(int)) == 0
    is_inferred = is_unbroken & (summed_to_last(length) + length[last] <= limit)
    is_earlier = is_scored[last] & (episode < episode[last]) & (game == game[last]) & ((game >= 0) | is_inferred)
    for name in _PLAYER:
        is_earlier &= to_numpy(pc.equal(lives[name], lives[name].take(flat(last))))
    rows, found = to_numpy(lives["row"]), np.empty(size, np.int64)
    found[rows] = np.where(is_scored | is_earlier, rows[last], -1)
    return found


def with_whole_games(lives: pa.Table, chosen: Array) -> Array:
    """The mask `chosen` of `lives`, and with it every life of the games whose scores it has."""
    scoring = scoring_rows(lives)
    return np.asarray(chosen | ((scoring >= 0) & chosen[scoring]))

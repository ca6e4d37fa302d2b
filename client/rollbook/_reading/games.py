"""Where each life of an Atari game is an episode, only the last has the game's raw score. This finds the others."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns.column import Array
from rollbook._store.arrow import flat, to_numpy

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
    game = to_numpy(lives["game"].fill_null(-1))
    begins = np.diff(game, prepend=-2) != 0
    for name in _PLAYER:
        begins[1:] |= to_numpy(pc.not_equal(lives[name][1:], lives[name][:-1]))
    group = np.cumsum(begins) - 1  # a game, or a stretch of one player's lives that have no `game`
    # A game that went on after a time limit has a score there too. Its last one counts.
    numbered = np.maximum.reduceat(np.where(is_scored, place, -1), np.flatnonzero(begins))[group]
    scoring = np.where(game >= 0, numbered, _inferred(lives, is_scored, group))
    rows, found = to_numpy(lives["row"]), np.empty(size, np.int64)
    found[rows] = np.where(scoring >= 0, rows[scoring], -1)
    return found


def is_among(rows: pa.Table, others: pa.Table, keys: list[str]) -> Array:
    found = np.zeros(rows.num_rows, bool)
    if others.num_rows and rows.num_rows:
        numbered = rows.select(keys).append_column("row", flat(np.arange(rows.num_rows)))
        found[to_numpy(numbered.join(others.select(keys), keys, join_type="left semi")["row"])] = True
    return found


def with_whole_games(lives: pa.Table, chosen: Array) -> Array:
    """The mask `chosen` of `lives`, and with it every life of the games whose scores it has."""
    scoring = scoring_rows(lives)
    return np.asarray(chosen | np.isin(scoring, scoring[chosen & to_numpy(lives["raw_reward"].is_valid())]))


def _inferred(lives: pa.Table, is_scored: Array, group: Array) -> Array:
    """As `scoring_rows`, from the order alone. `lives` are sorted."""
    size = lives.num_rows
    last = np.minimum.accumulate(np.where(is_scored, np.arange(size), size - 1)[::-1])[::-1]  # the next with a score

    def summed_to_last(values: Array) -> Array:
        """From each row up to `last`, without that one."""
        before: Array = np.cumsum(values) - values
        return np.asarray(before[last] - before)

    episode, length = to_numpy(lives["episode"]), to_numpy(lives["length"])
    limit = to_numpy(lives["raw_length"].fill_null(np.iinfo(np.int64).max))[last]
    is_earlier = is_scored[last] & (group == group[last]) & (episode < episode[last])
    is_earlier &= summed_to_last(to_numpy(pc.not_equal(lives["outcome"], "terminated")).astype(int)) == 0
    is_earlier &= summed_to_last(length) + length[last] <= limit
    return np.where(is_scored | is_earlier, last, -1)

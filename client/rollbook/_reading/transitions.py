"""An agent's rows as the arrays that a learner takes."""

from dataclasses import replace
from typing import Any

import numpy as np

from rollbook._base.errors import RollbookError
from rollbook._columns import codec, unpack
from rollbook._columns.column import Array, Column, element_counts, numbers
from rollbook._columns.combine import Variants, merge, take
from rollbook._columns.layout import NUMERIC, Join, Kind
from rollbook._reading.episode_rows import EpisodeRows
from rollbook._store.arrow import to_numpy


def transitions(episode: EpisodeRows, agent: str) -> dict[str, Any]:
    """See `Rollout.arrays`. `agent` is id text."""
    rows = episode.rows_of("steps", agent)
    rows = rows[np.argsort(to_numpy(episode.column("steps", "t"))[rows], kind="stable")]
    life, size = to_numpy(episode.column("steps", "life"))[rows], len(rows)
    action = take(episode.variants("steps", "action"), rows)
    acted = _is_present(action, size)
    has_actions = bool(acted.any()) or any(row["agent"] == agent and not row["length"] for row in episode.lives)
    entries = np.flatnonzero(acted) if has_actions else np.arange(size)
    ended = {row["life"]: row for row in episode.lives if row["agent"] == agent}
    for number, row in ended.items():
        if not row["has_steps"] or np.count_nonzero(life[entries] == number) < row["length"]:
            raise RollbookError(
                f"steps of {codec.id_value(agent)!r} are missing from episode {episode.episode} of {episode.stream}: "
                "they were not sampled, or were dropped. Choose an episode whose has_steps is true"
            )

    finals = episode.rows_of("finals", agent)
    final_of = {number: size + at for at, number in enumerate(to_numpy(episode.column("finals", "life"))[finals])}
    held = [(0, variant) for variant in take(episode.variants("steps", "obs"), rows)]
    held += [(size, variant) for variant in take(episode.variants("finals", "obs"), finals)]
    obs = merge(held, size + len(finals), Join.WIDEN)
    seen = _is_present(obs, size + len(finals))

    entry_of_row, acted_on, following = np.full(size, -1), np.full(len(entries), -1), np.full(len(entries), -1)
    for number in np.unique(life[entries]):
        mine, numbered = np.flatnonzero(life == number), np.flatnonzero(life[entries] == number)
        at = entries[numbered]
        entry_of_row[mine] = numbered[np.maximum(np.searchsorted(at, mine, "right") - 1, 0)]
        latest = np.maximum.accumulate(np.where(seen[mine], mine, -1))
        acted_on[numbered] = latest[np.searchsorted(mine, at)]
        final = final_of.get(number, -1) if number in ended else -1
        after = np.append(acted_on[numbered][1:], final if final >= 0 and seen[final] else latest[-1])
        following[numbered] = np.where(after > at, after, -1)  # an observation from before the action is not its next

    def totals(values: Array) -> Array:
        if values.ndim > 1:
            return np.stack([totals(objective) for objective in values.T], axis=1)
        return np.bincount(entry_of_row[entry_of_row >= 0], values[entry_of_row >= 0], len(entries)).astype(float)

    rewards = np.array(episode.rewards(rows)[0])
    rewards[unknown_rewards(episode, agent, rows)] = np.nan
    extras = take(episode.variants("steps", "extras"), rows[entries])
    return {
        "obs": _stacked(obs, acted_on),
        "action": _stacked(merge([(0, variant) for variant in action], size, Join.WIDEN), entries),
        "reward": totals(rewards),
        "next_obs": _stacked(obs, following),
        "next_obs_valid": following >= 0,
        "terminated": totals(to_numpy(episode.column("steps", "terminated"))[rows]) > 0,
        "truncated": totals(episode.truncated[rows]) > 0,
    } | ({"extras": stacked(_with_regular_fields(extras[0]))} if extras else {})


def unknown_rewards(episode: EpisodeRows, agent: str, rows: Array) -> Array:
    """For some of an agent's rows of `steps`, whether the reward may be one that could not be kept."""
    if not episode.column("steps", "reward").null_count:
        return np.zeros(len(rows), bool)
    life = to_numpy(episode.column("steps", "life"))[rows]
    lost = [number for number in np.unique(life).tolist() if episode.lost_rewards(agent, number)]
    return np.asarray(~episode.rewards(rows)[1] & np.isin(life, lost))


def _is_present(variants: Variants, size: int) -> Array:
    present = np.zeros(size, bool)
    for variant in variants:
        present[variant.rows] = True
    return present


def _stacked(variants: Variants, rows: Array) -> Any:
    if len(variants) > 1:
        return _objects(unpack.variant_values([variant.take(rows) for variant in variants], len(rows)))
    return stacked(_with_regular_fields(_regular(variants[0]).take(rows))) if variants else None


def regular(column: Column) -> Column:
    """With a fixed shape wherever all its values have one, at any depth."""
    return _with_regular_fields(_regular(column))


def _with_regular_fields(column: Column) -> Column:
    if not column.fields:
        return column
    fields = tuple(map(regular, column.fields))
    return replace(column, layout=replace(column.layout, fields=tuple(field.layout for field in fields)), fields=fields)


def _regular(column: Column) -> Column:
    """With a fixed shape if all its values have one, as when agents of different sizes shared a column."""
    layout = column.layout
    if layout.kind in NUMERIC and layout.varies and len(np.unique(element_counts(column))) == 1 and column.data.size:
        return numbers(column.data.reshape(column.count, *layout.shape)).spread(column.present, column.size)
    return column


def stacked(column: Column) -> Any:
    """An array with an entry for each row, or a dict or a tuple of such arrays."""
    layout = column.layout
    if layout.kind in (Kind.DICT, Kind.TUPLE):
        return unpack.record_maker(layout)([_stacked_field(field, column) for field in column.fields])
    if layout.kind is Kind.INFO:
        return {codec.id_value(key): _stacked_key(column, key) for key in dict.fromkeys(layout.keys)}
    if layout.kind in NUMERIC and not layout.varies:
        return np.require(column.filled(), requirements="W")
    return _objects(unpack.values(column))


def _stacked_key(parent: Column, key: str) -> Any:
    """The values under one key of extras. Where some steps lack it, they are objects, with None there."""
    fields = [field.spread(parent.present, parent.size) for name, field in parent.items() if name == key]
    if len(fields) == 1 and fields[0].count == parent.size:
        return stacked(fields[0])
    return _objects(unpack.variant_values(fields, parent.size))


def _stacked_field(field: Column, parent: Column) -> Any:
    spread = field.spread(parent.present, parent.size)
    # Zeros in place of a None that was recorded would be values that never were.
    return _objects(unpack.values(spread)) if field.count < field.size else stacked(spread)


def _objects(values: list[Any]) -> Array:
    objects = np.empty(len(values), object)
    for index, value in enumerate(values):
        objects[index] = value
    return objects

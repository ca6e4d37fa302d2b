"""A row for each life: how long it lasted, what it earned, and where it went."""

from collections.abc import Hashable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.arguments import is_unicode
from rollbook._base.errors import BadQuery
from rollbook._columns import codec
from rollbook._columns.column import Array
from rollbook._measures.envs import streams_of
from rollbook._measures.measures import interrupted
from rollbook._measures.numbering import Numbering
from rollbook._reading.stored_run import StoredRun, tables_of
from rollbook._store.arrow import to_numpy
from rollbook.analysis._arguments import check_run
from rollbook.analysis._captions import Caption, with_captions, with_value_names
from rollbook.analysis._step_keys import StepKey, StepLayouts
from rollbook.analysis._visits import Visits

_LIFE = ["stream", "episode", "agent", "life"]
_MOST_CATEGORIES = 4096


def lives(
    run: StoredRun,
    *,
    category: Hashable = None,
    position: Hashable = None,
    value: Hashable | list[Any] | Mapping[str, Any] = None,
    phase: str | None = None,
) -> pa.Table:
    """A row for each completed life whose steps were kept, in order of their end.

    The columns are `agent`, `team`, `lifetime`, `reward` (its sum) and `value` (its mean, or null), and then for each
    category `counts_<c>` (steps on it) and, given `position`, `unique_<c>` (distinct positions on it) and
    `explore_<c>` (unique over counts, or null). With `position` alone they are `unique` and `explore`, over all steps
    that have one. `reward` is null if one of the life's rewards was lost, and vector rewards are summed in
    `reward_vector` instead. If some rewards were changed beneath the recorder, the column `metric` calls those
    `transformed reward`.

    `1` and `1.0` are one category. Beside the text `"1"`, that number is named `~1`. Positions that are text or dicts
    take more time and memory than numbers.

    Args:
        category, position, value: Each is a key of the infos or the extras, or else a path that begins with `obs`,
            `info` or `extras`. Either goes on through nested keys, indexes and slices, as in `obs/Entity/0/1:3`. With
            a slash in front it is always a path, in case an info has a key such as `obs`. A step without the key is
            left out of its columns. `value` may also be a list of keys, or a mapping from names to keys, which gives
            a column `value_<key or name>` for each in place of `value`.
        phase: Only the lives of this phase.

    Raises:
        RollbookError: No step has one of the keys, infos and extras both have it, `value` holds no numbers, or there
            are over 4,096 categories.
    """
    check_run(run)
    filters: dict[str, Any] = {} if phase is None else {"phase": phase}
    streams = Numbering()
    ended = _ended(run, streams, filters)
    pa.default_memory_pool().release_unused()  # what follows is in NumPy, which cannot reuse the memory of that sort
    columns = {"agent": ended["agent"], "team": ended["team"], "lifetime": ended["length"]}
    values = _value_columns(value)
    vectors = ended["total_reward_vector"]
    columns["reward"] = ended["total_reward"]
    if vectors.null_count < len(vectors):
        columns["reward_vector"] = vectors
    columns |= dict.fromkeys(values, pa.nulls(ended.num_rows, pa.float64()))
    values = {name: key for name, key in values.items() if key is not None}
    if values or category is not None or position is not None:
        layouts = StepLayouts(run, filters)
        if layouts.of("info").keys or ended.num_rows:
            index = _LifeIndex(ended, streams)
            totals = _Totals(
                ended.num_rows,
                None if category is None else StepKey(layouts, category, "category"),
                None if position is None else StepKey(layouts, position, "position"),
                {name: StepKey(layouts, key, "value") for name, key in values.items()},
            )
            # As recorded, because no one column need hold the observations of all agents.
            wanted = [*_LIFE, *dict.fromkeys(key.column for key in totals.keys)]
            for piece in tables_of(run).scan("steps", wanted, filters, as_recorded=True):
                for batch in filter(len, piece.to_batches()):
                    totals.add(index.find(batch), batch)
            columns |= totals.columns()
        elif category is None and position is not None:
            columns |= {"unique": pa.array([], pa.int64()), "explore": pa.array([], pa.float64())}
    changed = {stream.id for stream in streams_of(run) if stream.env.transformed}
    is_transformed = np.array([stream in changed for stream in streams.values], bool)[to_numpy(ended["stream"])]
    table = with_value_names(pa.table(columns), "reward", ~is_transformed, is_transformed)
    lost = ended["total_reward"].null_count - (len(vectors) - vectors.null_count)
    caption = Caption(interrupted=interrupted(run, phase).num_rows, lost=lost)
    return with_captions(table, [caption], phase=phase or "")


def _value_columns(value: Any) -> dict[str, Any]:
    """The name of each column of means, to its key."""
    if not isinstance(value, (list, Mapping)):
        return {"value": value}
    named = value.items() if isinstance(value, Mapping) else zip(value, value, strict=True)
    return {f"value_{codec.id_text(name)}": key for name, key in named}


def _ended(run: StoredRun, streams: Numbering, filters: Mapping[str, Any]) -> pa.Table:
    """The lives to report, in order. A stream is its number, since its long id would be most of each row."""

    def compact(rows: pa.RecordBatch) -> pa.RecordBatch:
        rows = rows.set_column(0, "stream", pa.array(streams.of_column(rows["stream"])))
        return rows.append_column("id_length", pc.binary_length(rows["agent"]))  # so that agent 9 comes before 10

    kept = [*_LIFE, "team", "length", "total_reward", "total_reward_vector"]
    columns = [*kept, "step", "ended_at", "lane", "started_at"]
    rows = run.scan("episodes", columns=columns, has_steps=True, outcome=["terminated", "truncated"], **filters)
    ended = pa.Table.from_batches(map(compact, chain([pa.RecordBatch.from_pylist([], rows.schema)], rows)))
    keys = ("step", "ended_at", "stream", "lane", "episode", "started_at", "id_length", "agent", "life")
    order = pc.sort_indices(ended, [(name, "ascending") for name in keys])
    ended = ended.select(kept)
    return ended.take(order)


class _LifeIndex:
    """Finds the life of each step. A join would hash all the lives again for each batch."""

    def __init__(self, ended: pa.Table, streams: Numbering) -> None:
        self._streams, self._agents = streams, Numbering()
        parts = self._parts(to_numpy(ended["stream"]), ended["agent"].combine_chunks(), ended)
        self._sizes = [int(part.max(initial=0)) + 1 for part in parts]
        keys = self._keys(parts)
        order = np.argsort(keys)
        # The last entry matches no step, and gives every search a place to land.
        self._sorted, self._rows = np.append(keys[order], np.iinfo(np.int64).max), np.append(order, -1)

    def find(self, steps: pa.RecordBatch) -> Array:
        """For each step the row of its life, or -1."""
        keys = self._keys(self._parts(self._streams.of_column(steps["stream"]), steps["agent"], steps))
        at = np.searchsorted(self._sorted, keys)
        return np.where(self._sorted[at] == keys, self._rows[at], -1)

    def _parts(self, streams: Array, agents: pa.Array, rows: pa.Table | pa.RecordBatch) -> tuple[Array, ...]:
        return streams, self._agents.of_column(agents), to_numpy(rows["episode"]), to_numpy(rows["life"].fill_null(0))

    def _keys(self, parts: tuple[Array, ...]) -> Array:
        known = np.all([part < size for part, size in zip(parts, self._sizes, strict=True)], axis=0)
        return np.where(known, np.ravel_multi_index(parts, self._sizes, mode="clip"), -1)


class _Totals:
    """Sums over the steps of each life. A *cell* is a category and a life, numbered `category * lives + life`."""

    def __init__(
        self, lives: int, category: StepKey | None, position: StepKey | None, values: Mapping[str, StepKey]
    ) -> None:
        self.keys = [key for key in (category, position, *values.values()) if key is not None]
        self._lives, self._category, self._position = lives, category, position
        self._means = {name: _Mean(lives, key) for name, key in values.items()}
        self._categories, self._other_positions = Numbering(), Numbering()
        self._counts = np.zeros(lives, np.int64)  # by cell
        self._visits = Visits()

    def add(self, life: Array, steps: pa.RecordBatch) -> None:
        """`life` is -1 for the steps to leave out."""
        for mean in self._means.values():
            mean.add(life, steps)
        cell = life if self._category is None else self._count_categories(self._category, life, steps)
        for rows, positions in self._position.positions(steps, self._other_positions) if self._position else ():
            own = cell[rows] >= 0
            self._visits.add(cell[rows[own]], positions[own])
            if self._category is None:
                np.add.at(self._counts, cell[rows[own]], 1)

    def columns(self) -> dict[str, pa.Array]:
        for key in self.keys if self._lives else ():
            key.check_seen()
        columns = {name: _ratio(mean.sums, mean.counts) for name, mean in self._means.items()}
        unique = self._visits.counts(len(self._counts))
        for suffix, number in ({"": 0} if self._category is None else _suffixes(self._categories)).items():
            cells = slice(number * self._lives, (number + 1) * self._lives)
            if self._category is not None:
                columns[f"counts{suffix}"] = pa.array(self._counts[cells])
            if self._position is not None:
                columns[f"unique{suffix}"] = pa.array(unique[cells])
                columns[f"explore{suffix}"] = _ratio(unique[cells], self._counts[cells])
        return columns

    def _count_categories(self, key: StepKey, life: Array, steps: pa.RecordBatch) -> Array:
        """Returns each step's cell, or -1."""
        cell = np.full(len(life), -1)
        for rows, values, index in key.categories(steps):
            numbers = self._categories.of_values(values).astype(np.int64)
            cell[rows] = np.where(life[rows] < 0, -1, numbers[index] * self._lives + life[rows])
        if len(self._categories) > _MOST_CATEGORIES:
            raise BadQuery(f"category has over {_MOST_CATEGORIES:,} values, and each makes columns; name a coarser key")
        if (missing := len(self._categories) * self._lives - len(self._counts)) > 0:
            self._counts = np.pad(self._counts, (0, missing))
        np.add.at(self._counts, cell[cell >= 0], 1)
        return cell


class _Mean:
    """One key's sum and count in each life."""

    def __init__(self, lives: int, key: StepKey) -> None:
        key.check_numeric()
        self._key, self.sums, self.counts = key, np.zeros(lives), np.zeros(lives, np.int64)

    def add(self, life: Array, steps: pa.RecordBatch) -> None:
        for rows, values in self._key.numbers(steps):
            own = life[rows] >= 0
            with np.errstate(all="ignore"):
                np.add.at(self.sums, life[rows[own]], values[own])
            np.add.at(self.counts, life[rows[own]], 1)


def _suffixes(categories: Numbering) -> dict[str, int]:
    """The end of each category's column names, to its number. Numbers come first, by value, and then text."""
    values: list[Any] = categories.values
    texts = {value for value in values if isinstance(value, str)}
    named = []
    for number, value in enumerate(values):
        plain = int(value) if isinstance(value, float) and value.is_integer() else value
        name = str(plain)
        if not is_unicode(name) or (name in texts and not isinstance(value, str)):
            name = codec.id_text(plain)
        by_value = isinstance(value, (int, float)) and value == value
        named.append((not by_value, value if by_value else 0, name, number))
    return {f"_{name}": number for *_, name, number in sorted(named)}


def _ratio(totals: Array, counts: Array) -> pa.Array:
    return pa.array(totals / np.maximum(counts, 1), mask=counts == 0)

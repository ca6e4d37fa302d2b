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
from rollbook._columns.layout import NULL
from rollbook._reading.stored_run import StoredRun
from rollbook._store.arrow import layout_of, to_numpy
from rollbook.analysis._arguments import check_run
from rollbook.analysis._captions import Caption, with_captions, with_value_names
from rollbook.analysis._envs import streams_of
from rollbook.analysis._infos import InfoKey
from rollbook.analysis._measures import interrupted
from rollbook.analysis._numbering import Numbering
from rollbook.analysis._visits import Visits

_LIFE = ["stream", "episode", "agent", "life"]
_MOST_CATEGORIES = 4096


def lives(
    run: StoredRun,
    *,
    category: Hashable = None,
    position: Hashable = None,
    value: Hashable = None,
    phase: str | None = None,
) -> pa.Table:
    """A row for each completed life whose steps were kept, in order of their end.

    The columns are `agent`, `team`, `lifetime`, `reward` (its sum) and `value` (its mean, or null), and then for each
    category `counts_<c>` (steps on it) and, given `position`, `unique_<c>` (distinct positions on it) and
    `explore_<c>` (unique over counts, or null). With `position` alone they are `unique` and `explore`, over all steps
    that have one. `reward` is null if one of the life's rewards was lost. If some rewards were changed beneath the
    recorder, the column `metric` calls those `transformed reward`.

    `1` and `1.0` are one category. Beside the text `"1"`, that number is named `~1`. Positions that are text or dicts
    take more time and memory than numbers.

    Args:
        category, position, value: Info keys, nested ones as `a/b`. A step without the key is left out of its columns.
        phase: Only the lives of this phase.

    Raises:
        RollbookError: No step has one of the keys, `value` holds no numbers, or there are over 4,096 categories.
    """
    check_run(run)
    filters: dict[str, Any] = {} if phase is None else {"phase": phase}
    streams = Numbering()
    ended = _ended(run, streams, filters)
    pa.default_memory_pool().release_unused()  # what follows is in NumPy, which cannot reuse the memory of that sort
    columns = {"agent": ended["agent"], "team": ended["team"], "lifetime": ended["length"]}
    columns |= {"reward": ended["total_reward"], "value": pa.nulls(ended.num_rows, pa.float64())}
    named = {"category": category, "position": position, "value": value}
    named = {argument: key for argument, key in named.items() if key is not None}
    if named:
        steps = run.scan("steps", columns=[*_LIFE, "info"], **filters)
        info = layout_of(steps.schema.field("info")) or NULL
        if info.keys or ended.num_rows:
            index = _LifeIndex(ended, streams)
            totals = _Totals(
                ended.num_rows, {argument: InfoKey(info, key, argument) for argument, key in named.items()}
            )
            for batch in steps:
                totals.add(index.find(batch), batch["info"])
            columns |= totals.columns()
        elif category is None and position is not None:
            columns |= {"unique": pa.array([], pa.int64()), "explore": pa.array([], pa.float64())}
    changed = {stream.id for stream in streams_of(run) if stream.env.transformed}
    is_transformed = np.array([stream in changed for stream in streams.values], bool)[to_numpy(ended["stream"])]
    table = with_value_names(pa.table(columns), "reward", ~is_transformed, is_transformed)
    caption = Caption(interrupted=interrupted(run, phase).num_rows, lost=ended["total_reward"].null_count)
    return with_captions(table, [caption], phase=phase or "")


def _ended(run: StoredRun, streams: Numbering, filters: Mapping[str, Any]) -> pa.Table:
    """The lives to report, in order. A stream is its number, since its long id would be most of each row."""

    def compact(rows: pa.RecordBatch) -> pa.RecordBatch:
        rows = rows.set_column(0, "stream", pa.array(streams.of_column(rows["stream"])))
        return rows.append_column("id_length", pc.binary_length(rows["agent"]))  # so that agent 9 comes before 10

    kept = [*_LIFE, "team", "length", "total_reward"]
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

    def __init__(self, lives: int, keys: Mapping[str, InfoKey]) -> None:
        self._lives = lives
        self._category, self._position, self._value = keys.get("category"), keys.get("position"), keys.get("value")
        if self._value is not None:
            self._value.check_numeric()
        self._value_sums, self._value_counts = np.zeros(lives), np.zeros(lives, np.int64)
        self._categories, self._other_positions = Numbering(), Numbering()
        self._counts = np.zeros(lives, np.int64)  # by cell
        self._visits = Visits()

    def add(self, life: Array, info: pa.Array) -> None:
        """`life` is -1 for the steps to leave out."""
        for rows, values in self._value.numbers(info) if self._value else ():
            own = life[rows] >= 0
            with np.errstate(all="ignore"):
                np.add.at(self._value_sums, life[rows[own]], values[own])
            np.add.at(self._value_counts, life[rows[own]], 1)
        cell = life if self._category is None else self._count_categories(self._category, life, info)
        for rows, positions in self._position.positions(info, self._other_positions) if self._position else ():
            own = cell[rows] >= 0
            self._visits.add(cell[rows[own]], positions[own])
            if self._category is None:
                np.add.at(self._counts, cell[rows[own]], 1)

    def columns(self) -> dict[str, pa.Array]:
        columns = {"value": _ratio(self._value_sums, self._value_counts)}
        unique = self._visits.counts(len(self._counts))
        for suffix, number in ({"": 0} if self._category is None else _suffixes(self._categories)).items():
            cells = slice(number * self._lives, (number + 1) * self._lives)
            if self._category is not None:
                columns[f"counts{suffix}"] = pa.array(self._counts[cells])
            if self._position is not None:
                columns[f"unique{suffix}"] = pa.array(unique[cells])
                columns[f"explore{suffix}"] = _ratio(unique[cells], self._counts[cells])
        return columns

    def _count_categories(self, key: InfoKey, life: Array, info: pa.Array) -> Array:
        """Returns each step's cell, or -1."""
        cell = np.full(len(life), -1)
        for rows, values, index in key.categories(info):
            numbers = self._categories.of_values(values).astype(np.int64)
            cell[rows] = np.where(life[rows] < 0, -1, numbers[index] * self._lives + life[rows])
        if len(self._categories) > _MOST_CATEGORIES:
            raise BadQuery(f"category has over {_MOST_CATEGORIES:,} values, and each makes columns; name a coarser key")
        if (missing := len(self._categories) * self._lives - len(self._counts)) > 0:
            self._counts = np.pad(self._counts, (0, missing))
        np.add.at(self._counts, cell[cell >= 0], 1)
        return cell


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

"""What a stream makes of its infos: the keys that it keeps, the numbers that it adds up, and an episode's result."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rollbook._base import limits
from rollbook._base.problems import Problems
from rollbook._columns import codec, unpack
from rollbook._columns.column import Array, Column, coded, element_counts, nulls, records
from rollbook._columns.layout import NUMERIC, Kind, Layout

MONITOR_KEY = "episode"
GYMNAX_OVER, _GYMNAX_SCORE, _GYMNAX_LENGTH = "returned_episode", "returned_episode_returns", "returned_episode_lengths"
ENVPOOL_RAW, ENVPOOL_OVER, ENVPOOL_FRAME = "reward", "terminated", "elapsed_step"
ENVPOOL_KEYS = frozenset({ENVPOOL_RAW, ENVPOOL_OVER, ENVPOOL_FRAME})  # of its Atari games
ALE_FRAME, ALE_LIVES, ALE_LANE = "episode_frame_number", "lives", "env_id"
# These are read even where infos are not kept.
RESULT_KEYS = ENVPOOL_KEYS | {MONITOR_KEY, "win", "team_ranking", ALE_FRAME, ALE_LIVES, ALE_LANE}
RESULT_KEYS |= {GYMNAX_OVER, _GYMNAX_SCORE, _GYMNAX_LENGTH}


class Figures(NamedTuple):
    """What a monitor reported in each of some infos."""

    found: Array
    score: Array
    length: Array
    has_length: Array
    counts_steps: Array  # it has the form of Gymnasium's and Stable-Baselines3's, whose length is a count of steps


class InfoFilter:
    """Admits the keys of a stream's `info` or `extras`, up to the limits."""

    def __init__(self, column: str, wanted: frozenset[Hashable] | None, problems: Problems) -> None:
        self._column = column
        self._wanted = None if wanted is None else {codec.id_text(key) for key in wanted}
        self._problems = problems
        self._admitted: set[str] = set()
        self._nested: set[tuple[str, ...]] = set()  # the paths of the keys within keys
        self._as_json: set[str] = set()  # the keys that had too many of those
        self._checked: Layout | None = None

    def kept(self, info: Column) -> Column:
        """`info` as it is stored: without other keys, and null where it has none."""
        items = [(key, field) for key, field in info.items() if field.count and self._admits(key, field)]
        if not items:
            return nulls(info.size)
        packed = records(Kind.INFO, items, info.count)
        if packed.layout != self._checked:
            packed = self._within_limits(packed)
            self._notice_oddities(packed.layout, self._column)
        if all(field.present is not None for field in packed.fields):
            rows = np.unique(np.concatenate([field.rows for field in packed.fields]))
            packed = packed.take(rows).spread(rows, info.count)
        return packed.spread(info.present, info.size)

    def kept_of_reset(self, info: dict[Any, Any] | None) -> dict[Any, Any] | None:
        if info and self._wanted is not None:
            info = {key: value for key, value in info.items() if codec.id_text(key) in self._wanted}
        return info or None

    def _admits(self, key: str, field: Column) -> bool:
        if key in self._admitted:
            return True
        if self._wanted is not None and key not in self._wanted:
            return False
        if len(key.encode()) > limits.NAME_BYTES:
            limit = f"{limits.NAME_BYTES:,} bytes a name"
        elif len(self._admitted) >= limits.INFO_KEYS:
            limit = f"{limits.INFO_KEYS:,} {self._column} keys a stream"
        else:
            self._admitted.add(key)
            return True
        reason, remedy = ("info values", "; choose keys with info=[...]") if self._column == "info" else ("extras", "")
        message = f"{self._column}[{key[:60]!r}] passes the limit of {limit}, and is not recorded{remedy}"
        self._problems.lose(reason, message, field.count, topic=limit)
        return False

    def _within_limits(self, info: Column) -> Column:
        """Keep as tagged JSON the keys whose values have too many fields, or too long a key, for a struct."""
        by_key: dict[str, list[Column]] = {}
        for key, field in info.items():
            by_key.setdefault(key, []).append(field)
        weights = {key: sum(field.layout.nodes for field in fields) for key, fields in by_key.items()}
        excess = info.layout.nodes - limits.NESTED_COLUMNS
        crowded = {key for key, fields in by_key.items() if not self._admits_nested(key, fields)}
        if excess <= 0 and not crowded:
            self._checked = info.layout
            return info
        for key in sorted(weights, key=weights.__getitem__, reverse=True):
            if excess > 0 or key in crowded:
                by_key[key] = [coded(unpack.variant_values(by_key[key], info.size), dtypes=True)]
                excess -= weights[key] - 1
        return records(Kind.INFO, [(key, field) for key, fields in by_key.items() for field in fields], info.size)

    def _admits_nested(self, key: str, fields: list[Column]) -> bool:
        """Each nested key is a column of every later row too, so a dict keyed by ever new ids must not be a struct."""
        if key not in self._as_json:
            new = {path for field in fields for path in _paths(field.layout, (key,))} - self._nested
            if any(len(path[-1].encode()) > limits.NAME_BYTES for path in new):
                return False
            if len(self._nested) + len(new) <= limits.INFO_KEYS:
                self._nested |= new
                return True
            self._as_json.add(key)
            self._problems.notice(
                f"{self._column}[{key[:60]!r}] passes the limit of {limits.INFO_KEYS:,} nested keys a stream; from "
                "here on it is kept as JSON, and left out of info_sums",
                topic="nested info keys",
            )
        return False

    def _notice_oddities(self, layout: Layout, where: str) -> None:
        folded: dict[str, str] = {}
        for key, field in zip(layout.keys, layout.fields, strict=True):
            if (first := folded.setdefault(key.casefold(), key)) != key:
                self._problems.notice(
                    f"{where} has the keys {first!r} and {key!r}, which SQL cannot tell apart; both are kept, "
                    "and in tables the later one's field ends in #2",
                    topic="case of info keys",
                )
            if field.kind is Kind.INFO and not field.fields:
                message = "an info holds an empty dict, which Parquet cannot; it is kept with a null field, #empty"
                self._problems.notice(message)
            self._notice_oddities(field, f"{where}[{key!r}]")


def numeric_scalars(info: Column, path: str = "", rows: Array | None = None) -> Iterator[tuple[str, Array, Array]]:
    """Each numeric scalar that is not a monitor's: its name, as `a/b` if nested, its rows and its values."""
    rows = info.rows if rows is None else rows[info.rows]
    for key, field in info.items():
        name = path + str(codec.id_value(key))
        if field.layout.is_scalar:
            yield name, rows[field.rows], field.data
        elif field.layout.kind is Kind.INFO and not (name == MONITOR_KEY and "r" in field.layout.keys):
            yield from numeric_scalars(field, f"{name}/", rows)


def monitor_figures(info: Column) -> Figures:
    """Those of gymnax's `LogWrapper`, or else of Gymnasium's or Stable-Baselines3's monitors."""
    if GYMNAX_OVER in info.layout.keys:
        (score, found), (length, has_length) = scalar_at(info, (_GYMNAX_SCORE,)), scalar_at(info, (_GYMNAX_LENGTH,))
        is_new = scalar_at(info, (GYMNAX_OVER,))[0] != 0  # at other steps it repeats the last episode's
        return Figures(found & is_new, score, length, has_length, np.zeros(info.size, bool))
    (score, found), (length, has_length), (_, has_time) = (scalar_at(info, (MONITOR_KEY, key)) for key in "rlt")
    return Figures(found, score, length, has_length, has_length & has_time)


def scalar_at(info: Column, path: tuple[str, ...]) -> tuple[Array, Array]:
    """The number or boolean under `path` in each row, as a float, and where there is one."""
    values, found = np.zeros(info.size), np.zeros(info.size, bool)
    for field in (field for key, field in info.items() if key == path[0]):
        if len(path) > 1 and field.layout.kind is Kind.INFO:
            inner, given = scalar_at(field, path[1:])
            rows, data = np.flatnonzero(given), inner[given]
        elif len(path) == 1 and field.layout.kind in NUMERIC:
            if (element_counts(field) != 1).any():  # Gymnasium 0.29's monitor gives arrays of one number
                continue
            rows, data = field.rows, field.data.ravel()
        else:
            continue
        values[info.rows[rows]], found[info.rows[rows]] = data, True
    return values, found


def values_at(info: Column, key: str) -> list[Any]:
    """The value under `key` in each row, or None."""
    fields = [field.spread(info.present, info.size) for name, field in info.items() if name == key]
    return unpack.variant_values(fields, info.size)


def _paths(layout: Layout, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for key, field in zip(layout.keys, layout.fields, strict=True):
        yield (*path, key)
        yield from _paths(field, (*path, key))

"""A vector env's values, which hold all lanes at once.

A *batched* value has a row for each lane and agent. It is None; an array whose first axis is the rows; `Each`;
`Picks`; `Lists`; a dict or tuple of batched values; or `Masked`.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from rollbook._columns import codec
from rollbook._columns.column import Array, numbers
from rollbook._columns.combine import Variants, merge, take
from rollbook._columns.infer import (
    by_group,
    columns_of,
    dtype_and_shape,
    fits_a_record,
    fits_an_array,
    join_mode,
    record_variants,
)
from rollbook._columns.layout import Kind
from rollbook._columns.plain import plain_array


@dataclass(slots=True)
class Each:
    """A plain value for each row."""

    values: list[Any]


@dataclass(slots=True)
class Picks:
    """For each row, one of a few plain values."""

    choices: Sequence[Any]
    index: Array  # -1 for None


@dataclass(slots=True)
class Lists:
    """For each row, the list that `tolist` makes of that row of an array."""

    array: Array


@dataclass(slots=True)
class Masked:
    value: Any
    mask: Array  # the rows that have it


@dataclass(frozen=True)
class Shape:
    """Makes plain values batched."""

    lanes: int
    agents: int | None = None  # None where values have no axis for agents

    @property
    def rows(self) -> int:
        return self.lanes * (self.agents or 1)

    @property
    def leading(self) -> tuple[int, ...]:
        return (self.lanes,) if self.agents is None else (self.lanes, self.agents)

    def values(self, value: Any) -> Any:
        """Observations or actions. A list has an entry for each lane; a dict or a tuple has a batch in each entry.

        Raises:
            ValueError: The shape is wrong.
        """
        kind = type(value)
        if kind is np.ndarray and value.ndim:
            leading = self.leading
            if value.shape[: len(leading)] != leading:
                raise ValueError(f"its shape is {value.shape}, and must begin with {leading}")
            return _of_array(value if self.agents is None else value.reshape(self.rows, *value.shape[2:]))
        if value is None:
            return None
        if kind is dict:
            return {key: self.values(part) for key, part in value.items()}
        if isinstance(value, tuple) and self._has_batches(value):
            return tuple.__new__(kind, [self.values(part) for part in value])
        if not isinstance(value, (list, tuple)):
            return Each([value] * self.rows)
        if len(value) != self.lanes:
            raise ValueError(f"it has {len(value)} entries for {self.lanes} lanes")
        if self.agents is None:
            return Each(list(value))
        by_agent = Shape(self.agents)
        return Each([row for lane in value for row in each_row(by_agent.values(lane), self.agents)])

    def infos(self, info: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> Any:
        """A dict of arrays with optional `_key` masks, or a dict for each lane."""
        if not isinstance(info, dict):
            if len(info) != self.lanes or not set(map(type, info)) <= {dict, type(None)}:
                raise ValueError(f"it must be a dict of arrays, or a list of {self.lanes} dicts")
            return self._each_lane([lane or None for lane in info], None) if any(info) else None
        masks = {key[1:]: mask for key, mask in info.items() if self._is_mask(key, mask, info)}
        batched = {}
        for key, value in info.items():
            if not (type(key) is str and key[:1] == "_" and key[1:] in masks):
                part, mask = self._info_value(value, key), masks.get(key)
                batched[key] = part if mask is None else Masked(part, self.by_row(np.asarray(mask)))
        return batched

    def by_row(self, by_lane: Array) -> Array:
        return by_lane if self.agents is None else np.repeat(by_lane, self.agents, axis=0)

    def _has_batches(self, value: tuple[Any, ...]) -> bool:
        """Whether a tuple has a batch in each entry. Gymnasium gives texts, graphs and sequences an entry a lane."""
        if len(value) != self.lanes or type(value) is not tuple:
            return True
        return self._has_lanes_in_each(value, (list, np.ndarray))

    def _has_lanes_in_each(self, value: tuple[Any, ...], kinds: tuple[type, ...]) -> bool:
        leaves = list(_leaves(value))
        return bool(leaves) and all(
            type(leaf) in kinds and getattr(leaf, "ndim", 1) > 0 and len(leaf) == self.lanes for leaf in leaves
        )

    def _is_mask(self, key: Any, value: Any, info: dict[Any, Any]) -> bool:
        if type(key) is not str or key[:1] != "_" or key[1:] not in info:
            return False
        if type(value) is list:
            return len(value) == self.lanes and set(map(type, value)) <= {bool, np.bool_}
        return type(value) is np.ndarray and value.dtype == bool and value.shape == (self.lanes,)

    def _info_value(self, value: Any, key: Hashable, is_part: bool = False) -> Any:
        if type(value) is dict:
            return self.infos(value)
        if type(value) is np.ndarray and value.shape[:1] == (self.lanes,):
            splits = key != "team_ranking" and value.shape[: len(self.leading)] == self.leading
            return self.values(value) if splits else _of_array(self.by_row(value))
        if type(value) is tuple and self._has_lanes_in_each(value, (np.ndarray,)):
            has_entry_a_lane = len(value) == self.lanes and len(set(map(type, value))) == 1
            if is_part or not has_entry_a_lane:
                return tuple(self._info_value(part, key, is_part=True) for part in value)
        if type(value) in (list, tuple) and len(value) == self.lanes:
            return self._each_lane(list(value), key)
        return Each([value] * self.rows)

    def _each_lane(self, values: list[Any], key: Hashable) -> Each:
        if self.agents is None:
            return Each(values)
        return Each([self._share(value, key, agent) for value in values for agent in range(self.agents)])

    def _share(self, value: Any, key: Hashable, agent: int) -> Any:
        """One agent's part of a lane's info."""
        if type(value) is dict:
            return {inner: self._share(part, inner, agent) for inner, part in value.items()}
        splits = type(value) is np.ndarray and value.shape[:1] == (self.agents,) and key != "team_ranking"
        return value[agent] if splits else value


def row_of(batched: Any, row: int, info: bool = False) -> Any:
    """The plain value of one row. An `info` leaves out the keys that the row does not have."""
    if batched is None:
        return None
    if isinstance(batched, np.ndarray):
        return batched[row].copy()
    if isinstance(batched, Each):
        value = batched.values[row]
        return plain_array(value) if type(value) is np.ndarray else value
    if isinstance(batched, Picks):
        return batched.choices[batched.index[row]] if batched.index[row] >= 0 else None
    if isinstance(batched, Lists):
        return batched.array[row].tolist()
    if isinstance(batched, Masked):
        return row_of(batched.value, row, info) if batched.mask[row] else None
    if isinstance(batched, dict):
        parts = {key: row_of(part, row, info) for key, part in batched.items()}
        return {key: part for key, part in parts.items() if part is not None} if info else parts
    return tuple.__new__(type(batched), [row_of(part, row, info) for part in batched])


def each_row(batched: Any, rows: int, info: bool = False) -> list[Any]:
    return [row_of(batched, row, info) for row in range(rows)]


def stacked(batches: Sequence[Any], rows: int, info: bool = False) -> Variants:
    """As `columns_of`, for batched values of `rows` rows each."""
    kinds = set(map(type, batches))
    if kinds == {type(None)}:
        return []
    labels: list[Hashable] = list(
        map(dtype_and_shape if kinds == {np.ndarray} else partial(_label, info=info), batches)
    )
    return by_group(batches, labels, lambda _, group: _stacked_alike(group, rows, info), info, rows)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, tuple)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _of_array(array: Array) -> Any:
    if fits_an_array(array.dtype, array.shape[1:]):
        return array
    if array.ndim == 1 and array.dtype.kind in "OU":  # texts, which mostly repeat
        texts = array.tolist()
        index = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        return Picks(list(index), np.fromiter(map(index.__getitem__, texts), np.int64, len(texts)))
    return Each([array[row, ...] for row in range(len(array))])


def _label(batch: Any, info: bool) -> Hashable:
    kind: Any = type(batch)
    if kind is np.ndarray:
        return dtype_and_shape(batch)
    if kind is dict and not info:
        return (kind, *batch)
    return (kind, len(batch)) if isinstance(batch, tuple) else (kind,)


def _stacked_alike(batches: Sequence[Any], rows: int, info: bool) -> Variants:
    first, size = batches[0], len(batches) * rows
    if first is None:
        return []
    if isinstance(first, np.ndarray):
        return [numbers(first if len(batches) == 1 else np.concatenate(batches))]
    if isinstance(first, Lists):
        return [numbers(np.concatenate([batch.array for batch in batches]), Kind.LIST)]
    if isinstance(first, Each):
        return columns_of(list(chain.from_iterable(batch.values for batch in batches)), info)
    if isinstance(first, Picks):
        picked = (take(columns_of(batch.choices, info), batch.index) for batch in batches)
        return merge([(n * rows, part) for n, parts in enumerate(picked) for part in parts], size, join_mode(info))
    if isinstance(first, Masked):
        given = np.flatnonzero(np.concatenate([batch.mask for batch in batches]))
        variants = stacked([batch.value for batch in batches], rows, info)
        return [variant.take(given).trimmed().spread(given, size) for variant in variants]
    if isinstance(first, dict):
        keys = list(dict.fromkeys(chain.from_iterable(batches)))
        kind, names, type_name = Kind.INFO if info else Kind.DICT, list(map(codec.id_text, keys)), ""
        fields = [[batch.get(key) for batch in batches] for key in keys]
    else:
        kind, names = Kind.TUPLE, list(getattr(first, "_fields", None) or map(str, range(len(first))))
        fields, type_name = (
            list(map(list, zip(*batches, strict=True))),
            "" if type(first) is tuple else type(first).__name__,
        )
    if not info and not fits_a_record(names, type_name):
        return columns_of([value for batch in batches for value in each_row(batch, rows)])
    return record_variants(kind, names, [stacked(field, rows, info) for field in fields], size, info, type_name)

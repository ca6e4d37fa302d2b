"""Filters by column: from keyword arguments to `Filter` messages, and from those to conditions on Arrow rows."""

import datetime
import difflib
import enum
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import BadQuery
from rollbook._columns import codec
from rollbook._protocol.tables import ID_COLUMNS, TABLES, VALUE_COLUMNS
from rollbook._store.schemas import table_schema
from rollbook.v1 import service_pb2

_EPOCH = datetime.datetime.fromtimestamp(0, datetime.timezone.utc)


class RowTest(Protocol):
    """Something that a row must pass to be read."""

    @property
    def columns(self) -> Sequence[str]:
        """Those that `mask` looks at. Text may come to it as dictionaries."""

    def mask(self, table: pa.Table) -> Any: ...

    def verdict(self, statistics: Callable[[str], Any]) -> bool | None:
        """Whether all rows of a row group pass, or none. None if the statistics of its columns do not tell."""


@dataclass(frozen=True)
class Condition:
    column: str
    any_of: pa.Array | None
    start: pa.Scalar | None
    stop: pa.Scalar | None

    @property
    def columns(self) -> Sequence[str]:
        return (self.column,)

    def verdict(self, statistics: Callable[[str], Any]) -> bool | None:
        own = statistics(self.column)
        return (self._must_hold(own) or None) if self._may_hold(own) else False

    def mask(self, table: pa.Table) -> Any:
        values = table[self.column]
        if not pa.types.is_dictionary(values.type):
            return self._passes(values)
        if values.null_count:
            return self._passes(values.cast(values.type.value_type))
        # Each distinct text is tested once, and not each row.
        return pa.chunked_array([self._passes(c.dictionary).take(c.indices) for c in values.chunks], pa.bool_())

    def _passes(self, values: Any) -> Any:
        if self.any_of is not None:
            is_one_number = len(self.any_of) == 1 and pa.types.is_integer(values.type)
            if is_one_number and not (values.null_count or self.any_of.null_count):
                return pc.equal(values, self.any_of[0])  # which spares each row a hash
            return pc.is_in(values, self.any_of)
        mask = pc.is_valid(values)
        for bound, compare in ((self.start, pc.greater_equal), (self.stop, pc.less)):
            mask = mask if bound is None else pc.and_kleene(mask, compare(values, bound))
        return mask

    def _may_hold(self, statistics: Any) -> bool:
        """False if a row group with these statistics has no such row."""
        if statistics is None or not statistics.has_min_max or not isinstance(statistics.min, (int, str)):
            return True
        wants_null = self.any_of is not None and self.any_of.null_count
        return self.meets(statistics.min, statistics.max) or bool(wants_null and statistics.null_count)

    def meets(self, least: Any, most: Any) -> bool:
        """Whether some value from `least` to `most` would pass."""
        if self.any_of is None:
            return (self.start is None or most >= self.start.as_py()) and (
                self.stop is None or least < self.stop.as_py()
            )
        return bisect_left(self._rising, least) < bisect_right(self._rising, most)

    @cached_property
    def _rising(self) -> list[Any]:
        """Python orders text as Parquet does its UTF-8, and asks no call into Arrow for each row group."""
        assert self.any_of is not None
        return sorted(self.any_of.drop_null().to_pylist())

    def _must_hold(self, statistics: Any) -> bool:
        """True if every row of a row group with these statistics is such a row."""
        if statistics is None or not statistics.has_min_max or not isinstance(statistics.min, (int, str)):
            return False
        if statistics.null_count != 0 or (self.any_of is not None and statistics.min != statistics.max):
            return False
        if self.any_of is not None:
            return bool(self.any_of.index(statistics.min).as_py() >= 0)
        return (self.start is None or statistics.min >= self.start.as_py()) and (
            self.stop is None or statistics.max < self.stop.as_py()
        )


def matching(table: pa.Table, conditions: Sequence[RowTest], columns: Sequence[str] | None = None) -> pa.Table:
    """The rows that pass all `conditions`, with only `columns` if those are given."""
    kept = table if columns is None else table.select(columns)
    if not conditions:
        return kept
    mask = reduce(pc.and_, (test.mask(table) for test in conditions))
    return kept if pc.all(mask, skip_nulls=False).as_py() else kept.filter(mask)


def with_tested(columns: Iterable[str], conditions: Sequence[RowTest]) -> list[str]:
    """`columns`, and those that `conditions` test."""
    return list(dict.fromkeys((*columns, *(name for test in conditions for name in test.columns))))


def check_columns(table: str, columns: Iterable[str]) -> pa.Schema:
    """The table's schema, before the types of its values are known."""
    if table not in TABLES:
        raise BadQuery(f"there is no table {table!r}; the tables are {', '.join(TABLES)}")
    schema = table_schema(table)
    for column in columns:
        if column not in schema.names:
            near = difflib.get_close_matches(str(column), schema.names, n=1)
            hint = f"did you mean {near[0]!r}? " if near else ""
            raise BadQuery(f"{table} has no column {column!r}; {hint}its columns are {', '.join(schema.names)}")
    return schema


def to_messages(filters: Mapping[str, Any]) -> list[service_pb2.Filter]:
    """A filter is a value, a list of values, or a slice."""
    messages = []
    for column, wanted in filters.items():
        message = service_pb2.Filter(column=column)
        if isinstance(wanted, slice):
            if wanted.step is not None:
                raise BadQuery(f"the filter {column}={wanted!r} has a step; pass slice(start, stop), or a list")
            for name in ("start", "stop"):
                if (bound := getattr(wanted, name)) is not None:
                    setattr(message, name, _json(column, _plain(bound)))
        else:
            wanted = wanted.tolist() if isinstance(wanted, np.ndarray) else wanted
            is_one = isinstance(wanted, (str, bytes, enum.Enum)) or (
                column in ID_COLUMNS and isinstance(wanted, (tuple, frozenset))
            )
            values = list(map(_plain, [wanted] if is_one or not isinstance(wanted, Iterable) else wanted))
            if column in ID_COLUMNS:  # either an id, or its text as a table shows it
                texts = [value for value in values if value is None or (type(value) is str and value[:1] == "~")]
                values = [codec.id_text(value) for value in values if value is not None] + texts
            message.any_of = _json(column, values)
        messages.append(message)
    return messages


def to_condition(table: str, message: service_pb2.Filter) -> Condition:
    type = check_columns(table, [message.column]).field(message.column).type
    if message.column in VALUE_COLUMNS or pa.types.is_nested(type):
        raise BadQuery(f"{message.column} is no scalar column, so it cannot be a filter; use book.sql")

    def typed(values: Any) -> pa.Array:
        if not isinstance(values, list) or (pa.types.is_integer(type) and any(map(_has_fraction, values))):
            raise ValueError
        return pa.array(values, type)

    try:
        bounds = (
            typed([_bound(codec.loads(text), type)])[0] if text else None for text in (message.start, message.stop)
        )
        return Condition(message.column, typed(codec.loads(message.any_of)) if message.any_of else None, *bounds)
    except (ValueError, TypeError, OverflowError, pa.ArrowException):
        given = message.any_of[1:-1] or f"{message.start}:{message.stop}"
        raise BadQuery(f"{message.column} holds {type}, so it cannot be filtered by {given[:100]}") from None


def _bound(value: Any, type: pa.DataType) -> Any:
    """Whole numbers lie from a fraction, or below it, exactly as they do for its ceiling."""
    if not isinstance(value, float) or not pa.types.is_integer(type) or math.isnan(value):
        return value
    limits = np.iinfo(f"{'i' if pa.types.is_signed_integer(type) else 'u'}{type.bit_width // 8}")
    return math.ceil(min(max(value, limits.min), limits.max))


def _has_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def _plain(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, datetime.datetime):
        return (value.astimezone(datetime.timezone.utc) - _EPOCH) // datetime.timedelta(microseconds=1)
    return value.item() if isinstance(value, np.generic) else value


def _json(column: str, value: Any) -> str:
    try:
        return codec.dumps(value)
    except TypeError:
        raise BadQuery(f"the filter {column}= takes a value, a list of values or a slice, not {value!r}") from None

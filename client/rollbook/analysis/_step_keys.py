"""One key of infos, extras or observations, taken from batches of steps as numbers, as categories or as positions."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._base.errors import BadQuery, NotFound
from rollbook._columns import codec, unpack
from rollbook._columns.column import Array, Column
from rollbook._columns.layout import CODED, NULL, NUMERIC, STRINGS, Kind, Layout
from rollbook._measures.numbering import Numbering
from rollbook._reading.stored_run import StoredRun
from rollbook._reading.unify import recorded_layout
from rollbook._store.arrow import from_arrow, to_arrow, to_numpy
from rollbook.analysis._paths import columns_at, matches, named_fields

_EXACT_IN_FLOAT = 2**53
_KEYED = ("info", "extras")  # the columns in which a key is looked for


class StepLayouts:
    """The types in a run's steps, known before any step is read."""

    def __init__(self, run: StoredRun, filters: Mapping[str, Any]) -> None:
        self._run, self._filters = run, filters
        self._keyed = run.scan("steps", columns=_KEYED, **filters).schema

    def of(self, column: str) -> Layout:
        return self._obs if column == "obs" else recorded_layout(self._keyed, column) if column in _KEYED else NULL

    def listed(self) -> str:
        """All the keys, for a message."""
        fields = [*named_fields(self.of("info"))]
        fields += [(f"extras/{name}", field) for name, field in named_fields(self.of("extras"))]
        fields += [("obs", self._obs)] if self._obs != NULL else []
        fields += [(f"obs/{name}", field) for name, field in named_fields(self._obs)]
        names = dict.fromkeys(
            repr(name if "/" in name else codec.id_value(name)) + (f" ({field.label})" if field.shape else "")
            for name, field in fields
        )
        return f"the keys are {', '.join(names)}" if names else "they have no infos, extras or observations"

    @cached_property
    def _obs(self) -> Layout:
        try:
            return recorded_layout(self._run.scan("steps", columns=["obs"], **self._filters).schema, "obs")
        except BadQuery:  # agents or streams differ in type, so any path may lead somewhere
            return CODED


class StepKey:
    """Each method takes a batch of steps as they were recorded, and yields rows that have the key, with their values.

    There may be several such groups, one for each type that the key has there.

    Attributes:
        column: The column of `steps` that the batches need.
    """

    def __init__(self, layouts: StepLayouts, key: Hashable, argument: str) -> None:
        """`key` is as for `lives`.

        Raises:
            NotFound: No step has it.
            BadQuery: Infos and extras both have it.
        """
        if not isinstance(key, Hashable):
            raise TypeError(f'{argument} must be one key or path, such as "obs/Entity/0/1:3", not {key!r}')
        self._layouts, self._given, text = layouts, f"{argument}={key!r}", codec.id_text(key)
        self._path = text.split("/")
        columns = [column for column in _KEYED if any(matches(layouts.of(column), self._path))]
        if len(columns) > 1:
            raise BadQuery(
                f"{self._given} is in both infos and extras; pass {'info/' + text!r} or {'extras/' + text!r}"
            )
        self.column, *self._path = [*columns, *self._path] if columns else text.removeprefix("/").split("/")
        layout = layouts.of(self.column)
        self._found = [] if layout == NULL else [match.found for match in matches(layout, self._path)]
        if not self._found:
            raise NotFound(f"{self._given} is in no step; {layouts.listed()}")
        self._is_in_doubt = None in self._found

    def check_numeric(self) -> None:
        known = [layout for layout in self._found if layout is not None and layout.kind is not Kind.NULL]
        if known and not self._is_in_doubt and not any(map(_is_number, known)):
            labels = " and ".join(layout.label for layout in known)
            raise BadQuery(f"{self._given} holds {labels}; name a key that holds one number a step")

    def check_seen(self) -> None:
        """Call it after the last batch. A path into JSON, or into arrays that vary, cannot be checked sooner."""
        if self._is_in_doubt:
            raise NotFound(f"{self._given} has a usable value in no step; {self._layouts.listed()}")

    def numbers(self, steps: pa.RecordBatch) -> Iterator[tuple[Array, Array]]:
        """As float64. A value that is not one number is left out."""
        for column in self._columns(steps, _is_number):
            yield column.rows, column.data.ravel().astype(np.float64)

    def categories(self, steps: pa.RecordBatch) -> Iterator[tuple[Array, list[Any], Array]]:
        """As a list of hashable values, and an index into it for each row."""
        for column in self._columns(steps):
            yield column.rows, *_encoded(column)

    def positions(self, steps: pa.RecordBatch, others: Numbering) -> Iterator[tuple[Array, Array]]:
        """As matrices with a row for each, in which equal positions have equal rows, whatever type they were given in.

        Coordinates are float64. A position that floats cannot hold is one int32, its number in `others`.
        """
        for column in self._columns(steps):
            rows = column.rows
            if (matrix := _matrix(column)) is not None:
                yield rows, matrix
            elif column.layout.kind in NUMERIC and column.offsets is not None and _floats_hold(column.data):
                starts, lengths = column.offsets[:-1], np.diff(column.offsets)
                for length in np.unique(lengths).tolist():
                    own = lengths == length
                    yield rows[own], column.data[starts[own, None] + np.arange(length)].astype(np.float64)
            else:
                values, index = _encoded(column)
                points = list(map(_coordinates, values))
                widths = np.array([-1 if point is None else len(point) for point in points])
                for width in np.unique(widths).tolist():
                    chosen = np.flatnonzero(widths == width)
                    if width < 0:
                        matrix = others.of_values(values[at] for at in chosen)[:, None]
                    else:
                        matrix = np.array([points[at] for at in chosen], np.float64)
                    own = widths[index] == width
                    yield rows[own], matrix[np.searchsorted(chosen, index[own])]

    def _columns(self, steps: pa.RecordBatch, is_usable: Callable[[Layout], bool] = bool) -> Iterator[Column]:
        for column in columns_at(steps[self.column], recorded_layout(steps.schema, self.column), self._path):
            if is_usable(column.layout):
                self._is_in_doubt = False
                yield column


def _is_number(layout: Layout) -> bool:
    return layout.kind in NUMERIC and set(layout.shape) <= {1} and np.dtype(layout.dtype).kind in "biuf"


def _floats_hold(data: Array) -> bool:
    if data.dtype.kind in "iu" and data.size:
        return int(data.min()) >= -_EXACT_IN_FLOAT and int(data.max()) <= _EXACT_IN_FLOAT
    return data.dtype.kind in "biuf"


def _matrix(column: Column) -> Array | None:
    """The coordinates of the present rows, if all have the same number of them."""
    if column.layout.kind in NUMERIC and not column.layout.varies and _floats_hold(column.data):
        return column.data.reshape(column.count, column.data.size // column.count).astype(np.float64)
    if column.layout.kind is Kind.TUPLE and column.fields:
        parts = [_matrix(field) if field.count == column.count else None for field in column.fields]
        whole = [part for part in parts if part is not None]
        return np.hstack(whole) if len(whole) == len(parts) else None
    return None


def _coordinates(value: Any) -> list[float] | None:
    """As `_matrix`, for one hashable value."""
    if isinstance(value, tuple):
        parts = list(map(_coordinates, value))
        return None if None in parts else [number for part in parts for number in part or ()]
    return [value] if isinstance(value, float) or (isinstance(value, int) and abs(value) <= _EXACT_IN_FLOAT) else None


def _encoded(column: Column) -> tuple[list[Any], Array]:
    """Hashable values, and an index into them for each present row. Numbers and text are decoded once each."""
    if _is_number(column.layout):
        distinct, index = np.unique(column.data.ravel(), return_inverse=True)
        return list(map(hashable, distinct.tolist())), index
    if column.layout.kind in STRINGS:
        encoded = pc.dictionary_encode(to_arrow(column).drop_null())
        values = unpack.values(from_arrow(encoded.dictionary, column.layout))
        return list(map(hashable, values)), to_numpy(encoded.indices)
    return [hashable(value) for value in unpack.values(column) if value is not None], np.arange(column.count)


def hashable(value: Any) -> Any:
    """Lists and arrays as tuples, and dicts as frozensets of their items."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return tuple(map(hashable, value))
    if isinstance(value, (dict, set)):
        return frozenset(map(hashable, value.items() if isinstance(value, dict) else value))
    return np.nan if isinstance(value, Real) and value != value else value  # one object, so that NaN finds itself

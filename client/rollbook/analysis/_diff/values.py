"""Tells whether two recorded values differ, and where."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rollbook._columns import codec
from rollbook._columns.column import Array, Column, element_counts, nulls
from rollbook._columns.layout import NUMERIC, RECORDS, Layout

_MONITOR_KEYS = frozenset("rlt")  # an episode's return, its length, and the seconds that it took


class Mismatch(NamedTuple):
    path: str  # the column, and any keys within it, as `obs/image`
    a: Any
    b: Any
    detail: str
    element: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Comparer:
    """`suspects` looks at whole columns and misses no difference. `mismatch` decides for one pair of values."""

    tolerance: tuple[float, float] | None  # absolute and relative. With None, the sign of a zero counts too
    ignored: frozenset[str]
    by_type: bool  # equal numbers differ if their dtypes do
    in_info: bool = False
    by_keys: bool = True  # a key counts even if it holds nothing

    def for_column(self, name: str) -> "Comparer":
        """Infos and extras are widened to fit the values that are stored beside them, so their dtypes say nothing.

        Nor do they keep a key whose value is None.
        """
        is_info = name in ("info", "reset_info")
        is_exact = not is_info and name != "extras"
        return replace(self, by_type=self.by_type and is_exact, in_info=is_info, by_keys=is_exact)

    def for_sum(self, terms: int) -> "Comparer":
        """For a total, each of whose terms may be off by the absolute tolerance."""
        return (
            self if self.tolerance is None else replace(self, tolerance=(self.tolerance[0] * terms, self.tolerance[1]))
        )

    def ignores(self, path: str) -> bool:
        """A path within `obs` or `info` also covers the final observation or the reset's info."""
        return path in self.ignored or path.removeprefix("final_").removeprefix("reset_") in self.ignored

    def suspects(self, a: Column, b: Column, path: str) -> Array:
        """For each row, whether the values may differ."""
        if self.ignores(path) or not (a.count or b.count):
            return np.zeros(a.size, bool)
        kinds = {one.layout.kind for one in (a, b) if one.count}
        if len(kinds) == 1 and kinds <= set(RECORDS):
            return self._suspect_records(a, b, path)
        suspect: Array = a.is_present() | b.is_present()
        if not (a.count and b.count and self._are_alike(a.layout, b.layout)):
            return suspect
        rows = np.flatnonzero(a.is_present() & b.is_present())
        if a.offsets is not None or b.offsets is not None:
            rows = rows[element_counts(_taken(a, rows)) == element_counts(_taken(b, rows))]
        a, b = _taken(a, rows), _taken(b, rows)
        suspect[rows] = False
        if (unequal := self._unequal(a.data.ravel(), b.data.ravel())).any():
            counts = element_counts(a)
            filled = np.flatnonzero(counts)
            suspect[rows[filled]] = np.logical_or.reduceat(unequal, (np.cumsum(counts) - counts)[filled])
        return suspect

    def mismatch(self, a: Any, b: Any, path: str) -> Mismatch | None:
        if self.ignores(path) or (a is None and b is None):
            return None
        are_mappings = all(one is None or isinstance(one, Mapping) for one in (a, b))
        if are_mappings and (a or b or not self.by_keys or (a is not None and b is not None)):
            return next(filter(None, self._mismatches_of_keys(a or {}, b or {}, path)), None)
        if a is None or b is None:
            return Mismatch(path, a, b, f"only {'B' if a is None else 'A'} has a value")
        if (own := _as_numbers(a)) is not None and (other := _as_numbers(b)) is not None:
            return self._mismatch_of_numbers(own, other, Mismatch(path, a, b, "the values differ"))
        if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
            if len(a) != len(b):
                return Mismatch(path, a, b, f"the lengths differ: {len(a):,} and {len(b):,}")
            names = getattr(a, "_fields", range(len(a)))
            inner = (self.mismatch(x, y, f"{path}/{name}") for name, x, y in zip(names, a, b, strict=True))
            return next(filter(None, inner), None)
        return None if codec.dumps(a) == codec.dumps(b) else Mismatch(path, a, b, "the values differ")

    def _mismatches_of_keys(self, a: Mapping[Any, Any], b: Mapping[Any, Any], path: str) -> Iterator[Mismatch | None]:
        keys = {str(key) for key in (*a, *b)}
        for key in sorted({*a, *b}, key=codec.id_text):
            if not (self.ignores(inner := f"{path}/{key}") or self._is_wall_clock(str(key), keys)):
                yield self.mismatch(a.get(key), b.get(key), inner)
                if self.by_keys and (key in a) != (key in b) and a.get(key) is None and b.get(key) is None:
                    yield Mismatch(inner, None, None, f"only {'A' if key in a else 'B'} has this key")

    def _is_wall_clock(self, key: str, keys: Collection[str]) -> bool:
        return self.in_info and key == "t" and set(keys) >= _MONITOR_KEYS

    def _are_alike(self, a: Layout, b: Layout) -> bool:
        """Whether two values of these layouts are equal if their elements are."""
        if a.kind not in NUMERIC or b.kind not in NUMERIC:
            return a.kind is b.kind
        if a.dtype != b.dtype and (self.by_type or a.wide or b.wide):
            return False
        if len(a.shape) != len(b.shape):
            return False
        axes = [sizes for sizes in zip(a.shape, b.shape, strict=True) if sizes[0] != sizes[1] or -1 in sizes]
        return len(axes) <= 1 and all(-1 in sizes for sizes in axes)

    def _suspect_records(self, a: Column, b: Column, path: str) -> Array:
        suspect: Array = a.is_present() != b.is_present() if not self.in_info else np.zeros(a.size, bool)
        keys = dict.fromkeys((*a.layout.keys, *b.layout.keys))
        fields_a, fields_b = _fields(a), _fields(b)
        for key in keys:
            inner = f"{path}/{codec.id_value(key)}"
            if self.ignores(inner) or (self._is_wall_clock(key, keys) and _are_monitors(fields_a, fields_b)):
                continue
            if self.by_keys and (key in a.layout.keys) != (key in b.layout.keys):
                suspect |= a.is_present() | b.is_present()
                continue
            # An info's key has a field for each type of its values, of which a row has at most one.
            own, other = (fields.get(key) or [nulls(a.size)] for fields in (fields_a, fields_b))
            if len(own) == len(other) == 1:
                suspect |= self.suspects(own[0], other[0], inner)
                continue
            in_doubt = np.logical_or.reduce([field.is_present() for field in (*own, *other)])
            for x, y in ((x, y) for x in own for y in other):
                in_doubt &= self.suspects(x, y, inner) | ~(x.is_present() & y.is_present())
            suspect |= in_doubt
        return suspect

    def _mismatch_of_numbers(self, a: Array, b: Array, whole: Mismatch) -> Mismatch | None:
        if a.shape != b.shape:
            return whole._replace(detail=f"the shapes differ: {a.shape} and {b.shape}")
        if self.by_type and a.size and a.dtype != b.dtype:
            return whole._replace(detail=f"the dtypes differ: {a.dtype} and {b.dtype}")
        if not len(unequal := np.flatnonzero(self._unequal(a.ravel(), b.ravel()))):
            return None
        if not a.shape:
            return whole
        element = tuple(map(int, np.unravel_index(unequal[0], a.shape)))
        detail = f"{len(unequal):,} of {a.size:,} elements {'differs' if len(unequal) == 1 else 'differ'}"
        return whole._replace(detail=detail, element=element)

    def _unequal(self, a: Array, b: Array) -> Array:
        """For each element of two flat arrays."""
        unequal: Array = a != b
        if "f" not in (a.dtype.kind, b.dtype.kind):
            return unequal
        whole, fractions = (b, a) if a.dtype.kind == "f" else (a, b)
        if whole.dtype.kind in "iu":  # `!=` has rounded those beyond 2**53
            with np.errstate(invalid="ignore"):
                unequal |= whole != fractions.astype(whole.dtype)
        if len(at := np.flatnonzero(unequal)):
            with np.errstate(all="ignore"):
                x, y = a[at].astype(np.float64), b[at].astype(np.float64)
                agree = np.isnan(x) & np.isnan(y)
                if self.tolerance is not None:
                    allowed = self.tolerance[0] + self.tolerance[1] * np.maximum(abs(x), abs(y))
                    agree |= np.isfinite(x) & np.isfinite(y) & (abs(x - y) <= allowed)
            unequal[at[agree]] = False
        if self.tolerance is None:
            unequal |= (np.signbit(a) != np.signbit(b)) & (a == 0)
        return unequal


def _taken(column: Column, rows: Array) -> Column:
    return column if len(rows) == column.size else column.take(rows)


def _fields(record: Column) -> dict[str, list[Column]]:
    """By key, and each with a row for every row of `record`."""
    fields: dict[str, list[Column]] = {}
    for key, field in record.items() if record.count else ():
        fields.setdefault(key, []).append(field.spread(record.present, record.size))
    return fields


def _are_monitors(*records: dict[str, list[Column]]) -> bool:
    """Whether each row that has a `t` also has a monitor's other keys."""

    def counts(fields: dict[str, list[Column]]) -> Iterator[Any]:
        return (sum(field.is_present() for field in fields.get(key, ())) for key in "trl")

    return all(np.all(t <= r * length) for t, r, length in map(counts, records))


def _as_numbers(value: Any) -> Array | None:
    if not isinstance(value, (np.ndarray, np.generic, int, float, list)):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # its rows differ in length
        return None
    may_be_rounded = isinstance(value, list) and array.dtype.kind == "f" and (abs(array) >= 2.0**53).any()
    if may_be_rounded and any(type(number) is int for number in np.array(value, object).flat):
        return None
    return array if array.dtype.kind in "biuf" else None

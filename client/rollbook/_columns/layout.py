"""The type of a column, and the rules by which two types become one."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np


class Kind(enum.IntEnum):
    """The kinds of `rollbook.v1.Kind`, under the same numbers."""

    NULL = 0
    ARRAY = 1
    LIST = 2
    TEXT = 3
    BYTES = 4
    CODED = 5
    DICT = 6
    TUPLE = 7
    INFO = 8


NUMERIC = (Kind.ARRAY, Kind.LIST)
STRINGS = (Kind.TEXT, Kind.BYTES, Kind.CODED)
RECORDS = (Kind.DICT, Kind.TUPLE, Kind.INFO)
MOST_VARIANTS = 8  # of one value; more would each cost a folder of parts, or a field of `info`


class Join(enum.Enum):
    """How far `join` may go. None of the three changes a value."""

    EXACT = enum.auto()  # every value keeps its dtype and its structure
    WIDEN = enum.auto()  # numbers may take a wider dtype that holds them exactly
    FORCE = enum.auto()  # what still differs becomes tagged JSON


@dataclass(frozen=True)
class Layout:
    kind: Kind
    dtype: str = ""
    shape: tuple[int, ...] = ()  # one dimension may be -1: it varies
    keys: tuple[str, ...] = ()  # id texts, one for each of `fields`
    fields: tuple[Layout, ...] = ()
    type_name: str = ""
    wide: bool = False  # holds a whole number that float64 might round

    @property
    def varies(self) -> bool:
        """Whether the values differ in length."""
        return self.kind in STRINGS or -1 in self.shape

    @property
    def is_scalar(self) -> bool:
        return self.kind is Kind.ARRAY and not self.shape

    @cached_property
    def nodes(self) -> int:
        """The number of columns in this one, itself included."""
        return 1 + sum(field.nodes for field in self.fields)

    @property
    def label(self) -> str:
        """A short name for the type, as in `float32[4]`."""
        if self.kind in NUMERIC:
            return self.dtype + (f"[{','.join(map(str, self.shape))}]" if self.shape else "")
        return {Kind.CODED: "json", Kind.INFO: "dict"}.get(self.kind, self.kind.name.lower())

    def to_json(self) -> str:
        return json.dumps(self._to_dict(), separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes) -> Layout:
        return Layout._from_dict(json.loads(text))

    def _to_dict(self) -> dict[str, Any]:
        fields = [[key, field._to_dict()] for key, field in zip(self.keys, self.fields, strict=True)]
        parts = {"dtype": self.dtype, "shape": self.shape, "fields": fields, "name": self.type_name, "wide": self.wide}
        return {"kind": self.kind.name.lower()} | {name: part for name, part in parts.items() if part}

    @staticmethod
    def _from_dict(parts: dict[str, Any]) -> Layout:
        fields = parts.get("fields", ())
        return Layout(
            Kind[parts["kind"].upper()],
            parts.get("dtype", ""),
            tuple(parts.get("shape", ())),
            tuple(key for key, _ in fields),
            tuple(Layout._from_dict(field) for _, field in fields),
            parts.get("name", ""),
            parts.get("wide", False),
        )


NULL = Layout(Kind.NULL)
TEXT = Layout(Kind.TEXT)
CODED = Layout(Kind.CODED)


def join(a: Layout, b: Layout, how: Join) -> Layout | None:
    """The narrowest layout that holds the values of both, or None. Two infos always join, and so does FORCE."""
    if a == b or b.kind is Kind.NULL:
        return a
    if a.kind is Kind.NULL:
        return b
    joined = None
    if a.kind in NUMERIC and b.kind in NUMERIC:
        joined = _join_numeric(a, b, how)
    elif a.kind is b.kind is Kind.INFO:
        joined = _join_infos(a, b)
    elif a.kind is b.kind and a.kind in RECORDS:
        joined = _join_records(a, b, how)
    return CODED if joined is None and how is Join.FORCE else joined


def join_all(layouts: Iterable[Layout], how: Join, most: int | None = None) -> list[Layout]:
    """As few layouts as hold all of `layouts`, in order of first appearance. Null layouts add none.

    If that would be more than `most`, it is tagged JSON alone.
    """
    joined: list[Layout] = []
    for layout in dict.fromkeys(layouts):
        if layout.kind is not Kind.NULL and not _absorb(joined, range(len(joined)), layout, how):
            if len(joined) == most:
                return [CODED]
            joined.append(layout)
    return joined


def holds(target: Layout, layout: Layout, how: Join) -> bool:
    return join(target, layout, how) == target


def _absorb(joined: list[Layout], candidates: Sequence[int], layout: Layout, how: Join) -> bool:
    """Join `layout` into the first candidate that takes it. False if none does."""
    if any(holds(joined[index], layout, how) for index in candidates):
        return True
    for index in candidates:
        wider = join(joined[index], layout, how)
        if wider is not None:
            joined[index] = wider
            return True
    return False


def _join_infos(a: Layout, b: Layout) -> Layout:
    keys, fields = list(a.keys), list(a.fields)
    places: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        places.setdefault(key, []).append(index)
    for key, field in zip(b.keys, b.fields, strict=True):
        siblings = places.setdefault(key, [])
        if _absorb(fields, siblings, field, Join.WIDEN):
            continue
        is_full = len(siblings) >= MOST_VARIANTS  # all further types share a field of tagged JSON
        if not (is_full and any(fields[index] == CODED for index in siblings)):
            siblings.append(len(keys))
            keys.append(key)
            fields.append(CODED if is_full else field)
    return Layout(Kind.INFO, keys=tuple(keys), fields=tuple(fields))


def _join_records(a: Layout, b: Layout, how: Join) -> Layout | None:
    same_keys = set(a.keys) == set(b.keys) if a.kind is Kind.DICT else a.keys == b.keys
    if not same_keys or a.type_name != b.type_name:
        return None
    theirs = dict(zip(b.keys, b.fields, strict=True))
    fields = [join(field, theirs[key], how) for key, field in zip(a.keys, a.fields, strict=True)]
    found = tuple(field for field in fields if field is not None)
    return replace(a, fields=found) if len(found) == len(fields) else None


def _join_numeric(a: Layout, b: Layout, how: Join) -> Layout | None:
    if len(a.shape) != len(b.shape) or (a.kind is not b.kind and how is Join.EXACT):
        return None
    shape = tuple(mine if mine == theirs else -1 for mine, theirs in zip(a.shape, b.shape, strict=True))
    if shape.count(-1) > 1 or (-1 in shape and 0 in shape):
        return None  # a value's length would no longer tell its shape
    if a.dtype == b.dtype or _is_empty_list(b):
        dtype: str | None = a.dtype
    elif _is_empty_list(a):
        dtype = b.dtype
    else:
        dtype = None if how is Join.EXACT else _wider_dtype(a, b)
    if dtype is None:
        return None
    return Layout(a.kind if a.kind is b.kind else Kind.ARRAY, dtype, shape, wide=a.wide or b.wide)


def _is_empty_list(layout: Layout) -> bool:
    return layout.kind is Kind.LIST and layout.shape == (0,)


def _wider_dtype(a: Layout, b: Layout) -> str | None:
    kinds = {np.dtype(a.dtype).kind, np.dtype(b.dtype).kind}
    if "b" in kinds:
        return None
    promoted = np.promote_types(a.dtype, b.dtype)
    if "f" in kinds:
        return None if a.wide or b.wide else promoted.name if kinds == {"f"} else "float64"
    if promoted.kind != "f":
        return promoted.name
    unsigned = a if a.dtype == "uint64" else b
    return None if unsigned.wide else "int64"

"""Columns as `rollbook.v1.Column` messages, with every check that makes a stranger's safe to use."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._columns import changes, codec, sparse
from rollbook._columns.column import (
    EXACT_IN_FLOAT,
    Array,
    Buffer,
    Column,
    bounds,
    extremes,
    is_wide,
    nulls,
    ragged,
    records,
)
from rollbook._columns.images import ImageColumn
from rollbook._columns.layout import NUMERIC, RECORDS, STRINGS, Kind, Layout
from rollbook._columns.plain import NUMBER_DTYPES
from rollbook._columns.sparse import SparseColumn
from rollbook.v1 import columns_pb2

_MOST_CELLS = 8 * limits.MESSAGE_BYTES  # what a message could describe at one bit a cell
_MOST_EMPTY_LISTS = 1 << 22
_DATA = columns_pb2.Column.DESCRIPTOR.fields_by_name["data"]
_KINDS = {kind.value: kind for kind in Kind}
_ITEM_BYTES = {name: np.dtype(name).itemsize for name in NUMBER_DTYPES}
_STRING_LAYOUTS = {kind: Layout(kind) for kind in STRINGS}


class Malformed(ValueError):
    """A message breaks an invariant of the protos. The text names the field."""


def encode(column: Column, message: columns_pb2.Column, *, is_obs: bool = False) -> None:
    """Write `column` into the empty `message`. Observations travel packed where that pays."""
    for name, value in encode_all_but_bulk(column, message, is_obs=is_obs).items():
        setattr(message, name, bytes(value))


def encode_all_but_bulk(column: Column, message: columns_pb2.Column, *, is_obs: bool = False) -> dict[str, Buffer]:
    """As `encode`, but what belongs in `data`, `changed` and `nonzero` is returned instead, by those names."""
    if not column.count:
        return {}
    layout = column.layout
    message.kind = layout.kind.value  # type: ignore[assignment]
    if column.present is not None:
        message.present = np.packbits(column.is_present(), bitorder="little").tobytes()
    if layout.kind in RECORDS:
        message.type_name = layout.type_name
        for key, field in column.items():
            encode(field, message.fields.add(key=key), is_obs=is_obs)
        return {}
    message.dtype = layout.dtype
    message.shape.extend(layout.shape)
    if is_obs and column.offsets is None and (packed := _packed(column)):
        return packed
    if column.offsets is not None:
        message.lengths = lengths_bytes(column)
    # A bool array that is a view of other bytes may hold more than 0 and 1.
    data = column.data.view(np.uint8) != 0 if layout.dtype == "bool" else column.data
    return {"data": data.ravel().view(np.uint8).data}


def _packed(column: Column) -> dict[str, Buffer] | None:
    """As their changes, or else without their zeros."""
    if not isinstance(column, SparseColumn):
        if found := column.packed() if isinstance(column, ImageColumn) else changes.pack(column.data):
            return {"changed": found[0], "data": found[1]}
        if not sparse.is_worth_packing(column):
            return None
    return dict(zip(("nonzero", "data"), SparseColumn.of(column).packed(), strict=True))


def lengths_bytes(column: Column) -> bytes:
    return b"" if column.offsets is None else np.diff(column.offsets).astype("<u4").tobytes()


def unpacked_bytes(message: columns_pb2.Column, bulk: Mapping[str, Buffer] | None = None) -> int:
    """The bytes that the packed values in `message`, and in the columns within it, stand for.

    `bulk` is from `encode_all_but_bulk`, if `message` still lacks that.
    """
    changed, nonzero = (bulk.get(name, b"") if bulk else getattr(message, name) for name in ("changed", "nonzero"))
    own = changes.stands_for(changed) + (8 * len(nonzero) * _ITEM_BYTES.get(message.dtype, 0) if nonzero else 0)
    return own + sum(map(unpacked_bytes, message.fields[:]))


def decode(message: columns_pb2.Column, size: int, where: str, *, is_obs: bool = False) -> Column:
    """The column of `size` rows in `message`. Memory follows the message's length.

    The caller vouches for `size` and, if it `is_obs`, for its `unpacked_bytes`.

    Raises:
        Malformed: Naming `where`.
    """
    column = _decode(message, size, where, 0, is_obs)
    nodes = column.layout.nodes
    if nodes > limits.NESTED_COLUMNS:
        raise Malformed(f"{where} holds {nodes:,} columns; the limit is {limits.NESTED_COLUMNS:,}")
    if nodes * size > _MOST_CELLS:
        raise Malformed(f"{where} has {nodes * size:,} cells; the limit is {_MOST_CELLS:,}")
    return column


def scalars_decoder(layout: Layout, least: int | None, most: int | None) -> Callable[[Any, int], Column | None]:
    """For scalars of one dtype within bounds: a quick `decode` for a column without nulls. It gives None for any other.

    A small batch has some thirty such columns of a few rows each, and costs a server little else.
    """
    name, dtype, kind = layout.dtype, np.dtype(layout.dtype), int(layout.kind)
    # Beyond these a column has another layout.
    least = -EXACT_IN_FLOAT if least is None else max(least, -EXACT_IN_FLOAT)
    most = EXACT_IN_FLOAT if most is None else min(most, EXACT_IN_FLOAT)
    is_bool, is_whole, width = dtype.kind == "b", dtype.kind in "iu", dtype.itemsize

    def decode_usual(message: Any, size: int) -> Column | None:
        if len(fields := message.ListFields()) != 3:
            return None
        (_, sent_kind), (_, sent_name), (field, data) = fields
        if field is not _DATA or sent_name != name or sent_kind != kind or len(data) != size * width:
            return None
        values = np.frombuffer(data, dtype)
        if is_whole:
            low, high = (values.item(),) * 2 if size == 1 else extremes(values)
            if low < least or high > most:
                return None
        elif is_bool and data.translate(None, b"\0\1"):
            return None
        return Column(layout, size, None, values)

    return decode_usual


def check_name(text: str, where: str, *, empty: bool = True, most: int = limits.NAME_BYTES) -> None:
    if not text and not empty:
        raise Malformed(f"{where} is empty")
    if len(text.encode()) > most:
        raise Malformed(f"{where} has {len(text.encode()):,} bytes; the limit is {most:,}")


def check_id(text: str, where: str) -> None:
    """Refuse what is not id text."""
    check_name(text, where)
    try:
        hash(codec.id_value(text))
    except (ValueError, TypeError):
        raise Malformed(f"{where} starts with '~' and is not an id's JSON: {text[:60]!r}") from None


def check_empty_values(shape: Sequence[int], count: int, where: str) -> None:
    """Refuse `count` values without elements if their shape is vast: they cost no bytes here, and much as lists."""
    lists = math.prod(takewhile(lambda length: length > 0, shape))
    if lists > 1 and lists * count > _MOST_EMPTY_LISTS:
        raise Malformed(f"{where} has a shape of {lists * count:,} empty lists; the limit is {_MOST_EMPTY_LISTS:,}")


def _decode(message: columns_pb2.Column, size: int, where: str, depth: int, is_obs: bool) -> Column:
    if (kind := _KINDS.get(message.kind)) is None:
        raise Malformed(f"{where} has the unknown kind {message.kind}")
    packing = "changed" if message.changed else "nonzero" if message.nonzero else None
    if packing and not (is_obs and kind in NUMERIC and message.dtype != "bool" and -1 not in message.shape):
        raise Malformed(f"{where}.{packing} is only for observations that are numbers of a fixed shape")
    if kind is Kind.NULL:
        if message.data or message.fields:
            raise Malformed(f"{where} has values but no kind")
        return nulls(size)
    present = _present(message.present, size, where)
    count = size if present is None else len(present)
    if kind in NUMERIC:
        packed = _numeric(message, kind, count, where)
    elif kind in STRINGS:
        packed = _strings(message, kind, count, where)
    else:
        packed = _records(message, kind, count, where, depth, is_obs)
    return packed.spread(present, size)


def _present(bits: bytes, size: int, where: str) -> Array | None:
    if not bits:
        return None
    _expect(len(bits), (size + 7) // 8, where, "present")
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little"))


def _numeric(message: columns_pb2.Column, kind: Kind, count: int, where: str) -> Column:
    name, dimensions, data = message.dtype, message.shape, message.data
    if name not in NUMBER_DTYPES:
        raise Malformed(f"{where} has the unknown dtype {name[:40]!r}")
    if len(dimensions) > limits.DIMENSIONS:
        raise Malformed(f"{where} has {len(dimensions)} dimensions; the limit is {limits.DIMENSIONS}")
    shape = tuple(dimensions[:])
    if (found := _numeric_type(kind, name, shape)) is None:
        raise Malformed(f"{where} has the impossible shape {list(shape)}")
    layout, dtype, elements = found
    if -1 in shape:
        lengths = _lengths(message, count, where)
        if (lengths % elements).any():
            raise Malformed(f"{where}.lengths do not fit the shape {list(shape)}")
        _expect(len(data), int(lengths.sum()) * dtype.itemsize, where, "data")
        check_empty_values(shape, int((lengths == 0).sum()), where)
        column = ragged(np.frombuffer(data, dtype), lengths, shape, kind)
    elif nonzero := message.nonzero:
        if message.changed:
            raise Malformed(f"{where} may have changed or nonzero, and not both")
        try:
            column = SparseColumn.unpacked(nonzero, data, count, layout)
        except ValueError as error:
            raise Malformed(f"{where}.nonzero {error}") from None
    elif changed := message.changed:
        try:
            column = ImageColumn.unpacked(changed, data, count, layout)
        except ValueError as error:
            raise Malformed(f"{where}.changed {error}") from None
        if name in ("int64", "uint64") and is_wide(column.data):
            column = replace(column.decoded(), layout=replace(layout, wide=True))
    else:
        _expect(len(data), count * elements * dtype.itemsize, where, "data")
        if not data:
            check_empty_values(shape, count, where)
        values = np.ndarray((count, *shape), dtype, data)
        column = Column(replace(layout, wide=True) if is_wide(values) else layout, count, None, values)
    if name == "bool" and data.translate(None, b"\0\1"):
        raise Malformed(f"{where} has a bool that is neither 0 nor 1")
    return column


@lru_cache(maxsize=1024)
def _numeric_type(kind: Kind, name: str, shape: tuple[int, ...]) -> tuple[Layout, np.dtype[Any], int] | None:
    """The layout, the dtype, and the product of the fixed dimensions. None if no column can have that shape."""
    fixed = [length for length in shape if length != -1]
    varies = len(fixed) < len(shape)
    too_large = math.prod(max(length, 1) for length in fixed) > limits.MESSAGE_BYTES
    if len(shape) - len(fixed) > 1 or min(fixed, default=1) < varies or too_large or (kind is Kind.LIST and not shape):
        return None
    return Layout(kind, name, shape), np.dtype(name), math.prod(fixed)


def _strings(message: columns_pb2.Column, kind: Kind, count: int, where: str) -> Column:
    offsets, raw = bounds(_lengths(message, count, where)), message.data
    _expect(len(raw), int(offsets[-1]), where, "data")
    data = np.frombuffer(raw, np.uint8)
    if kind is not Kind.BYTES and not raw.isascii():
        try:
            raw.decode()
        except UnicodeDecodeError:
            raise Malformed(f"{where} is not UTF-8") from None
        if (data[offsets[offsets < len(data)]] & 0xC0 == 0x80).any():
            raise Malformed(f"{where}.lengths cut a character in two")
    return Column(_STRING_LAYOUTS[kind], count, None, data, offsets)


def _records(message: columns_pb2.Column, kind: Kind, count: int, where: str, depth: int, is_obs: bool) -> Column:
    if depth >= limits.NESTING:
        raise Malformed(f"{where.partition('[')[0]} passes the limit of {limits.NESTING} levels of nesting")
    if len(message.fields) > limits.NESTED_COLUMNS:
        raise Malformed(f"{where} holds {len(message.fields):,} columns; the limit is {limits.NESTED_COLUMNS:,}")
    check_name(message.type_name, f"{where}.type_name")
    items: list[tuple[str, Column]] = []
    by_key: dict[str, list[Column]] = {}
    for field in message.fields:
        check_id(field.key, f"a key of {where}")
        column = _decode(field, count, f"{where}[{field.key!r}]", depth + 1, is_obs)
        items.append((field.key, column))
        by_key.setdefault(field.key, []).append(column)
    for key, siblings in by_key.items():
        if len(siblings) > 1 and (kind is not Kind.INFO or _overlap(siblings, count)):
            raise Malformed(f"{where} has the key {key!r} twice in one row")
    return records(kind, items, count, message.type_name if kind is Kind.TUPLE else "")


def _overlap(siblings: list[Column], size: int) -> bool:
    total = sum(column.count for column in siblings)
    return total > size or len(np.unique(np.concatenate([column.rows for column in siblings]))) < total


def _lengths(message: columns_pb2.Column, count: int, where: str) -> Array:
    lengths = message.lengths
    _expect(len(lengths), 4 * count, where, "lengths")
    return np.frombuffer(lengths, "<u4").astype(np.int64)


def _expect(length: int, wanted: int, where: str, field: str) -> None:
    if length != wanted:
        raise Malformed(f"{where}.{field} has the wrong length: {length:,} bytes where its rows need {wanted:,}")

"""Columns as Arrow arrays, and back. A field's metadata carries its layout, so that the way back is exact.

Parquet takes many times as long over a list as over the same bytes, so a large array is *stored* as binary. Readers
give it as a list all the same, unless it is an image.

Arrays are built from buffers: `pyarrow.array` would import pandas into the training process.
"""

import json
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from rollbook._columns.column import Array, Column, bounds, element_counts, texts
from rollbook._columns.combine import combine
from rollbook._columns.layout import NUMERIC, RECORDS, Kind, Layout

LAYOUT_KEY = b"rollbook.layout"
_LARGE_ELEMENTS = 1024
_LARGE_GRID_ELEMENTS = 512  # of an array with several axes, which few would query by its elements
_PLACEHOLDER = pa.field("#empty", pa.null())  # Parquet has no struct without fields


def value_field(name: str, layout: Layout, is_stored: bool = False) -> pa.Field:
    """The field for a column of users' values: as readers give it, or as it is in a file."""
    field = _field(name, layout, is_stored)
    return field.with_metadata({**(field.metadata or {}), LAYOUT_KEY: layout.to_json()})


def layout_of(field: pa.Field) -> Layout | None:
    """The layout that `value_field` was given, or None for any other field."""
    text = (field.metadata or {}).get(LAYOUT_KEY)
    return None if text is None else Layout.from_json(text)


def as_read(rows: pa.Table) -> pa.Table:
    """Rows from a file, in the types that readers give."""
    for at, field in enumerate(rows.schema):
        if (text := (field.metadata or {}).get(LAYOUT_KEY)) and (layout := _if_stored_otherwise(text)):
            read = value_field(field.name, layout)
            if field.type != read.type:  # older files have lists
                arrays = [to_arrow(from_arrow(chunk, layout), read.type) for chunk in rows.column(at).chunks]
                rows = rows.set_column(at, read, pa.chunked_array(arrays, read.type))
    return rows


def is_stored_otherwise(field: pa.Field) -> bool:
    """Whether a field from `value_field` has another type in a file than in a reader."""
    return _if_stored_otherwise(field.metadata[LAYOUT_KEY]) is not None


@lru_cache(64)
def _if_stored_otherwise(text: bytes) -> Layout | None:
    layout = Layout.from_json(text)
    return layout if arrow_type(layout, is_stored=True) != arrow_type(layout) else None


def field_names(layout: Layout) -> list[str]:
    """A struct's field names. They differ in more than case, since DuckDB would take one for the other."""
    names, keys, taken = [], set(), set()
    for key, field in zip(layout.keys, layout.fields, strict=True):
        base = f"{key}#{field.label}" if key in keys or not key else key
        base = base.replace("\0", "\\0")  # Arrow's C interface would end the name there
        name, copies = base, 1
        while name.casefold() in taken:
            copies += 1
            name = f"{base}#{copies}"
        names.append(name)
        keys.add(key)
        taken.add(name.casefold())
    return names


def arrow_type(layout: Layout, is_stored: bool = False) -> pa.DataType:
    if layout.kind is Kind.NULL:
        return pa.null()
    if layout.kind in RECORDS:
        fields = [
            _field(name, field, is_stored) for name, field in zip(field_names(layout), layout.fields, strict=True)
        ]
        return pa.struct(fields or [_PLACEHOLDER])
    if layout.kind is Kind.BYTES or _is_image(layout) or (is_stored and _is_large(layout)):
        return pa.binary()
    if layout.kind not in NUMERIC:
        return pa.string()
    element = pa.from_numpy_dtype(np.dtype(layout.dtype))
    return list_type(element) if layout.shape else element


def list_type(element: pa.DataType) -> pa.DataType:
    return pa.list_(pa.field("element", element))


def to_arrow(column: Column, type: pa.DataType | None = None) -> pa.Array:
    """The Arrow array of `column`. `type` may be the stored one, that of a null column, or a timestamp for int64."""
    layout, size = column.layout, column.size
    type = arrow_type(layout) if type is None else type
    if not column.count:
        return pa.nulls(size, type)
    validity = None if column.present is None else _bits(column.is_present())
    if layout.kind in RECORDS:
        children = [
            to_arrow(field.spread(column.present, size), type[at].type) for at, field in enumerate(column.fields)
        ]
        return pa.Array.from_buffers(type, size, [validity], children=children or [pa.nulls(size)])
    if layout.is_scalar:
        return pa.Array.from_buffers(type, size, [validity, _buffer(column.filled())])
    if pa.types.is_list(type):
        return pa.Array.from_buffers(type, size, [validity, _edges(column)], children=[flat(column.data.ravel())])
    edges = _edges(column, column.data.itemsize)
    return pa.Array.from_buffers(type, size, [validity, edges, _buffer(column.data.ravel().view(np.uint8))])


def _edges(column: Column, width: int = 1) -> pa.Buffer:
    """The offsets of its rows, if each element takes `width` places."""
    if column.present is None and column.offsets is None and 0 < (total := column.data.size * width) < 2**31:
        return pa.py_buffer(np.arange(0, total + 1, total // column.size, dtype=np.int32))
    lengths = element_counts(column) * width
    if column.present is not None:
        lengths, packed = np.zeros(column.size, np.int64), lengths
        lengths[column.present] = packed
    return offsets(lengths)


def flat(data: Array) -> pa.Array:
    """A one-dimensional array of numbers, with no nulls."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(data.dtype), len(data), [None, _buffer(data)])


def text_array(values: Sequence[str | None]) -> pa.Array:
    return to_arrow(texts(values), pa.string())


def list_array(lengths: Sequence[int | None], elements: pa.Array) -> pa.Array:
    """Lists of consecutive `elements`, null where a length is None."""
    validity = _bits(np.array([length is not None for length in lengths], bool))
    sizes = offsets(np.array([length or 0 for length in lengths], np.int64))
    return pa.Array.from_buffers(list_type(elements.type), len(lengths), [validity, sizes], children=[elements])


def offsets(lengths: Array) -> pa.Buffer:
    edges = bounds(lengths)
    if edges[-1] >= 2**31:
        raise OverflowError("an Arrow array holds at most 2**31 elements")
    return pa.py_buffer(edges.astype(np.int32))


def from_arrow(array: pa.Array | pa.ChunkedArray, layout: Layout) -> Column:
    """The column that `to_arrow` made `array` from."""
    size = len(array)
    if array.null_count == size:
        return combine(layout, [], size)
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks)
    present = None
    if array.null_count:
        present = np.flatnonzero(to_numpy(array.is_valid()))
        array = array.drop_null()
    if layout.kind in RECORDS:
        fields = tuple(from_arrow(array.field(index), field) for index, field in enumerate(layout.fields))
        return Column(layout, size, present, np.empty(0), None, fields)
    if layout.is_scalar:
        return Column(layout, size, present, to_numpy(array))
    edges = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset).astype(np.int64)
    if pa.types.is_list(array.type):
        data = to_numpy(array.flatten())
    else:
        data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[edges[0] : edges[-1]].view(layout.dtype or np.uint8)
    if layout.varies:
        return Column(layout, size, present, data, edges - edges[0])
    return Column(layout, size, present, data.reshape(len(array), *layout.shape))


def to_numpy(array: pa.Array | pa.ChunkedArray) -> Array:
    """Numbers without nulls."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if array.null_count:
        raise ValueError("an array with nulls has no NumPy form")
    raw, stop = array.buffers()[1] or b"", array.offset + len(array)
    if array.type == pa.bool_():
        return np.unpackbits(np.frombuffer(raw, np.uint8), count=stop, bitorder="little")[array.offset :].view(bool)
    kind = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    return np.frombuffer(raw, f"{kind}{array.type.bit_width // 8}", stop)[array.offset :]


def _is_image(layout: Layout) -> bool:
    return layout.dtype == "uint8" and not layout.varies and math.prod(layout.shape) >= _LARGE_ELEMENTS


def _is_large(layout: Layout) -> bool:
    least = _LARGE_GRID_ELEMENTS if len(layout.shape) > 1 else _LARGE_ELEMENTS
    return not layout.varies and math.prod(layout.shape) >= least


def _field(name: str, layout: Layout, is_stored: bool) -> pa.Field:
    metadata = {"shape": json.dumps(layout.shape), "dtype": layout.dtype} if layout.shape else None
    return pa.field(name, arrow_type(layout, is_stored), metadata=metadata)


def _bits(mask: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def _buffer(data: Array) -> pa.Buffer:
    return _bits(data) if data.dtype == bool else pa.py_buffer(np.require(data, requirements=["C", "A"]))

"""From a writer's batches to Arrow tables: what a flush writes, and what a reader makes of a journal."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook._columns.column import Array, Column, bounds, ranges
from rollbook._columns.combine import concat
from rollbook._columns.infer import column_of
from rollbook._columns.layout import NULL, Join, Layout, join, join_all
from rollbook._protocol import qtable
from rollbook._protocol.batches import DecodedMessage, decode_batch
from rollbook._protocol.tables import SPECS, STORED_TABLES, VALUE_COLUMNS, ColumnSpec, ColumnType, TableSpec
from rollbook._store.arrow import flat, list_array, offsets, text_array, to_arrow, to_numpy
from rollbook._store.schemas import stored_schema
from rollbook.v1 import runs_pb2, service_pb2

ROW_GROUP_ROWS = 100_000
QTABLE_HEADER = ("agent", "version", "step", "saved_at", "states", "at_own_count")  # alike in all rows of a version
_QTABLE_GROUP_ROWS = 200  # a version of this size ends its row group, so that it is read, or damaged, by itself
_ROW_GROUP_CELLS = 16_000_000  # bounds memory where an info has thousands of rare keys
_ROW_GROUP_BYTES = 8 << 20  # so that one episode of images is read without all the others
_CHUNK_GROUP_BYTES = 1 << 20  # so that one image is read without all the others
_MOST_SCHEMAS = 16  # for one stream in one segment; beyond that its values are kept as tagged JSON

_Arrays = dict[str, pa.Array]
_Signature = tuple[Layout, ...]  # of the columns whose type a part keeps exactly, such as `obs` and `action`


@dataclass
class PartRows:
    """The rows of one table and schema, which become one part."""

    table: str
    schema: pa.Schema
    size: int  # about its number of rows
    # Text that repeats is dictionary-encoded here, which saves the Parquet writer from hashing each row of it.
    row_groups: Iterator[pa.Table]
    qtables: list[runs_pb2.QTableShare]


def rows_by_part(
    writer: runs_pb2.Writer, batches: Iterable[service_pb2.Batch], tables: Collection[str] = STORED_TABLES
) -> Iterator[PartRows]:
    """The rows that `batches` have for `tables`. The same batches always give the same parts."""
    by_table: dict[str, list[DecodedMessage]] = {table: [] for table in tables}
    for batch in batches:
        for rows in decode_batch(batch, tables):
            if rows.size or rows.table == "qtables":
                by_table[rows.table].append(_detached(rows))
    for table, messages in by_table.items():
        for layouts, members in _by_schema(SPECS[table], messages):
            schema = stored_schema(table, layouts)
            build = _BUILDERS.get(table, _row_messages if SPECS[table].has_one_row_per_message else _columnar)
            groups = build(members, layouts, schema)
            size = sum(rows.size for rows in members)
            shares = _qtable_shares(members) if table == "qtables" else []
            yield PartRows(table, schema, size, map(partial(_labelled, writer, schema), groups), shares)


def _qtable_shares(members: Sequence[DecodedMessage]) -> list[runs_pb2.QTableShare]:
    shares: dict[tuple[Any, ...], runs_pb2.QTableShare] = {}
    for rows in members:
        header = {name: getattr(rows.message, SPECS["qtables"].sent_as(name)) for name in QTABLE_HEADER}
        share = shares.setdefault(tuple(header.values()), runs_pb2.QTableShare(**header))
        share.rows += max(rows.size, 1)
        share.has_first |= not rows.message.first or not rows.size
    return list(shares.values())


def _detached(rows: DecodedMessage) -> DecodedMessage:
    """The same, with a copy of its message that lacks the columns. A parsed message keeps its whole batch alive."""
    decoded = {*rows.columns, "spans"}
    kept = {field.name: value for field, value in rows.message.ListFields() if field.name not in decoded}
    return replace(rows, message=type(rows.message)(**kept))


def _labelled(writer: runs_pb2.Writer, schema: pa.Schema, arrays: _Arrays) -> pa.Table:
    size = len(next(iter(arrays.values())))
    arrays |= {"run": _constant(writer.run, size), "writer": _constant(writer.id, size)}
    fields = [field.with_type(arrays[field.name].type) for field in schema]
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=pa.schema(fields))


def _by_schema(
    table: TableSpec, messages: Sequence[DecodedMessage]
) -> Iterator[tuple[dict[str, Layout], list[DecodedMessage]]]:
    """Messages that can share a schema with no value changing its type."""
    exact = table.names_of(ColumnType.OBSERVATION, ColumnType.VALUE)
    by_stream: dict[str, list[DecodedMessage]] = {}
    for rows in messages:
        by_stream.setdefault(rows.message.stream if exact else "", []).append(rows)
    groups: dict[_Signature, list[DecodedMessage]] = {}
    for members in by_stream.values():
        for signature, alike in _stream_groups(members, exact).items():
            # Another stream's shape is no reason to call this one's varying.
            home = next((other for other in groups if _join(other, signature) == other), signature)
            groups.setdefault(home, []).extend(alike)
    for signature, members in groups.items():
        layouts = dict(zip(exact, signature, strict=True))
        for name in table.names_of(ColumnType.INFO):
            layouts[name] = (join_all((rows.columns[name].layout for rows in members), Join.WIDEN) or [NULL])[0]
        yield layouts, members


def _stream_groups(members: Sequence[DecodedMessage], names: Sequence[str]) -> dict[_Signature, list[DecodedMessage]]:
    """One stream's messages, grouped by the layouts that they can share in the columns `names`."""
    signatures = [tuple(rows.columns[name].layout for name in names) for rows in members]
    joined: list[_Signature] = []
    homes: dict[_Signature, int] = {}
    for signature in dict.fromkeys(signatures):
        wider = ((index, found) for index, other in enumerate(joined) if (found := _join(other, signature)) is not None)
        homes[signature], widened = next(wider, (len(joined), signature))
        joined[homes[signature] : homes[signature] + 1] = [widened]
        if len(joined) > _MOST_SCHEMAS:
            forced = (join_all(layouts, Join.EXACT, 1) or [NULL] for layouts in zip(*signatures, strict=True))
            return {tuple(layouts[0] for layouts in forced): list(members)}
    groups: dict[_Signature, list[DecodedMessage]] = {}
    for signature, rows in zip(signatures, members, strict=True):
        groups.setdefault(joined[homes[signature]], []).append(rows)
    return groups


def _join(a: _Signature, b: _Signature) -> _Signature | None:
    joined = tuple(both for pair in zip(a, b, strict=True) if (both := join(pair[0], pair[1], Join.EXACT)) is not None)
    return joined if len(joined) == len(a) else None


def _constant(text: str, size: int) -> pa.Array:
    return _first_of(text_array([text]), size)


def _first_of(dictionary: pa.Array, size: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(flat(np.zeros(size, np.int8)), dictionary, safe=False)


def _label(members: Sequence[DecodedMessage], name: str, sizes: Sequence[int]) -> pa.DictionaryArray:
    """A text field of each message, repeated."""
    numbers: dict[str, int] = {}
    codes = [numbers.setdefault(getattr(rows.message, name), len(numbers)) for rows in members]
    return pa.DictionaryArray.from_arrays(flat(np.repeat(np.array(codes, np.int32), sizes)), text_array(list(numbers)))


def _concat(columns: Sequence[Column], layout: Layout | None = None) -> Column:
    return concat(layout or (join_all((column.layout for column in columns), Join.EXACT) or [NULL])[0], columns)


def _columns(members: Sequence[DecodedMessage], layouts: Mapping[str, Layout]) -> dict[str, Column]:
    """The columns of all `members`, joined. They are taken out of `members`, so that
    only one column at a time is in memory twice."""
    names = list(members[0].columns)
    return {name: _concat([rows.columns.pop(name) for rows in members], layouts.get(name)) for name in names}


def _slices(size: int, columns: Mapping[str, Column]) -> Iterator[slice]:
    values = [columns[name] for name in VALUE_COLUMNS if name in columns]
    cells, taken = sum(column.layout.nodes for column in values), sum(column.nbytes for column in values)
    step = max(1, min(ROW_GROUP_ROWS, _ROW_GROUP_CELLS // (cells or 1), _ROW_GROUP_BYTES * size // (taken or 1)))
    return (slice(start, start + step) for start in range(0, size, step))


def _steps(members: Sequence[DecodedMessage], layouts: Mapping[str, Layout], schema: pa.Schema) -> Iterator[_Arrays]:
    """Rows in order of stream, episode, life and step, so that a row group's statistics can rule an episode out."""
    columns = _columns(members, layouts)
    spans = {name: _concat([rows.spans[name] for rows in members]) for name in members[0].spans}
    span_counts = [rows.spans["rows"].size for rows in members]
    labels = {name: _label(members, name, span_counts) for name in SPECS["steps"].in_header}
    labels["agent"] = to_arrow(spans["agent"], pa.string()).dictionary_encode()
    agents = np.frombuffer(labels["agent"].indices.buffers()[1], np.int32, len(labels["agent"]))
    keys = (spans["t"].data, spans["life"].data, agents * spans["agent"].is_present(), spans["episode"].data)
    order = np.lexsort((*keys, to_numpy(labels["stream"].indices)))
    counts = spans["rows"].data
    sources, edges = bounds(counts), bounds(counts[order])

    def row_group(part: slice) -> _Arrays:
        # The spans that reach into this row group, and how much of each does.
        first, stop = np.searchsorted(edges, part.start, "right") - 1, np.searchsorted(edges, part.stop)
        span, cuts = order[first:stop], edges[first : stop + 1].clip(part.start, part.stop)
        skipped, lengths = cuts[:-1] - edges[first:stop][: len(span)], np.diff(cuts)
        rows = ranges(sources[span] + skipped, lengths)
        arrays = {
            name: to_arrow(column.take(rows, share=True), schema.field(name).type) for name, column in columns.items()
        }
        arrays |= {name: flat(spans[name].data[span].repeat(lengths)) for name in ("episode", "lane", "life")}
        arrays |= {name: _take_label(label, span, lengths) for name, label in labels.items()}
        return arrays | {"t": flat(ranges(spans["t"].data[span] + skipped, lengths))}

    yield from map(row_group, _slices(int(edges[-1]), columns))  # so that none is kept while the next is made


def _take_label(label: pa.DictionaryArray, rows: Array, repeats: Array | None = None) -> pa.Array:
    if len(label.dictionary) == 1 and not label.null_count:
        return _first_of(label.dictionary, len(rows) if repeats is None else int(repeats.sum()))
    return label.take(flat(rows if repeats is None else rows.repeat(repeats)))


def _columnar(members: Sequence[DecodedMessage], layouts: Mapping[str, Layout], schema: pa.Schema) -> Iterator[_Arrays]:
    columns = _columns(members, layouts)
    sizes = [rows.size for rows in members]
    labels = {name: _label(members, name, sizes) for name in SPECS[members[0].table].in_header}
    order = np.arange(sum(sizes))
    if "episode" in columns:
        order = np.lexsort((columns["episode"].data, to_numpy(labels["stream"].indices)))
    for part in _slices(len(order), columns):
        taken = {name: column.take(order[part]) for name, column in columns.items()}
        arrays = {name: _array(column, schema.field(name).type) for name, column in taken.items()}
        yield arrays | {name: _take_label(label, order[part]) for name, label in labels.items()}


def _array(column: Column, type: pa.DataType) -> pa.Array:
    return _map_array(column) if pa.types.is_map(type) else to_arrow(column, type)


def _map_array(sums: Column) -> pa.Array:
    owners = np.concatenate([np.empty(0, np.int64), *(sums.rows[field.rows] for field in sums.fields)])
    order = np.argsort(owners, kind="stable")
    key_numbers = np.repeat(np.arange(len(sums.fields)), [field.count for field in sums.fields])
    keys = text_array(sums.layout.keys).take(flat(key_numbers[order]))
    values = flat(np.concatenate([np.empty(0), *(field.data for field in sums.fields)])[order])
    edges = pa.Array.from_buffers(pa.int32(), sums.size + 1, [None, offsets(np.bincount(owners, minlength=sums.size))])
    return pa.MapArray.from_arrays(edges, keys, values)


def _scalars(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    if pa.types.is_list(type):
        elements = _scalars([element for value in values for element in value or ()], type.value_type)
        return list_array([None if value is None else len(value) for value in values], elements)
    if type == pa.string():
        return text_array(values)
    if type == pa.binary():
        buffers = [None, offsets(np.array(list(map(len, values)))), pa.py_buffer(b"".join(values))]
        return pa.Array.from_buffers(type, len(values), buffers)
    dtype = "int64" if pa.types.is_timestamp(type) else {"double": "float64"}.get(str(type), str(type))
    return to_arrow(column_of(values, dtype), type)


def _row_messages(
    members: Sequence[DecodedMessage], layouts: Mapping[str, Layout], schema: pa.Schema
) -> Iterator[_Arrays]:
    """For the tables that have few rows, and so come a message a row."""
    table = SPECS[members[0].table]

    def value(message: Any, column: ColumnSpec) -> Any:
        name = table.sent_as(column.name)
        if not column.nullable:
            return getattr(message, name)
        if pa.types.is_list(schema.field(column.name).type):  # protobuf cannot tell an empty list from none
            return list(getattr(message, name)) or None
        return getattr(message, name) if message.HasField(name) else None

    yield {
        column.name: _scalars([value(rows.message, column) for rows in members], schema.field(column.name).type)
        for column in table.columns
    }


def _file_chunks(
    members: Sequence[DecodedMessage], layouts: Mapping[str, Layout], schema: pa.Schema
) -> Iterator[_Arrays]:
    first = size = 0
    for count, rows in enumerate(members, start=1):
        if (size := size + rows.message.size) >= _CHUNK_GROUP_BYTES or count == len(members):
            yield from _row_messages(members[first:count], layouts, schema)
            first, size = count, 0


def _qtables(members: Sequence[DecodedMessage], layouts: Mapping[str, Layout], schema: pa.Schema) -> Iterator[_Arrays]:
    waiting: list[_Arrays] = []
    for count, rows in enumerate(members, start=1):
        waiting.append(_chunk(rows, schema))
        ends_version = rows.message.first + rows.size == rows.message.states
        most = _QTABLE_GROUP_ROWS if ends_version else ROW_GROUP_ROWS
        if count == len(members) or sum(len(arrays["index"]) for arrays in waiting) >= most:
            yield {name: pa.concat_arrays([arrays[name] for arrays in waiting]) for name in waiting[0]}
            waiting = []


def _chunk(rows: DecodedMessage, schema: pa.Schema) -> _Arrays:
    """A chunk's rows. An empty table has one, with a null `index`, so that its version exists."""
    chunk = rows.message
    index = np.arange(chunk.first, chunk.first + rows.size)
    first = flat(np.zeros(max(rows.size, 1), np.int32))

    def repeated(name: str, value: Any) -> pa.Array:
        return _scalars([value], schema.field(name).type).take(first)

    table = SPECS["qtables"]
    header = dict.fromkeys(table.derived) | {name: getattr(chunk, table.sent_as(name)) for name in table.in_header}
    arrays = {name: repeated(name, value) for name, value in header.items()}
    for name, column in rows.columns.items():
        arrays[name] = to_arrow(column, schema.field(name).type) if rows.size else repeated(name, None)
    if chunk.HasField("array"):
        arrays["form"] = repeated("form", qtable.array_form(chunk.array.dtype, chunk.array.shape))
    if not rows.size:
        return arrays
    if chunk.HasField("array"):
        arrays["state"] = _index_states(index, tuple(chunk.array.shape))
    else:
        forms = arrays["form"].dictionary_encode()
        actions = list(map(qtable.form_actions, forms.dictionary.to_pylist()))
        arrays["actions"] = _scalars(actions, schema.field("actions").type).take(forms.indices)
    return arrays | {"index": flat(index)}


def _index_states(index: Array, shape: tuple[int, ...]) -> pa.Array:
    """The JSON of each state of an array: its index, or the list of them if several axes make up a state."""
    if len(shape) <= 2:
        return flat(index).cast(pa.string())
    opening, comma, closing, nothing = text_array(["[", ",", "]", ""])
    axes = [flat(axis).cast(pa.string()) for axis in np.unravel_index(index, shape[:-1])]
    return pc.binary_join_element_wise(opening, pc.binary_join_element_wise(*axes, comma), closing, nothing)


_BUILDERS: dict[str, Callable[[Sequence[DecodedMessage], Mapping[str, Layout], pa.Schema], Iterator[_Arrays]]] = {
    "steps": _steps,
    "qtables": _qtables,
    "file_chunks": _file_chunks,
}

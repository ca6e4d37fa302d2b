"""Encodes rows as messages of a bounded size. Each is serialised in pieces, and any can be joined into a batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._base.problems import Complaints, Problems
from rollbook._columns.column import Column, nulls
from rollbook._episodes.block import Spans
from rollbook._protocol import qtable, splice, wire
from rollbook._protocol.splice import Pieces
from rollbook.v1 import columns_pb2, files_pb2, qtables_pb2, service_pb2

BATCH_BYTES = limits.MIB
# Encoded images take over 1/32 of their full size, so a message of this size stays within `limits.UNPACKED_BYTES`.
_MESSAGE_BYTES = 4 * limits.MIB
_LARGEST_ROW_BYTES = limits.MESSAGE_BYTES - limits.MIB // 2
_CHUNK_STATES = 16_384
# Data of this size is sent as a piece of its own. Smaller data is quicker to copy, and then keeps no large array alive.
_SPLICED_BYTES = 16_384


@dataclass(slots=True)
class EncodedMessage:
    pieces: Pieces
    size: int
    unpacked_bytes: int  # the size of its packed observations once they are decoded
    table: str
    stream: str  # the id of the stream that it is about, or empty


def encode_message(table: str, message: Any, columns: Mapping[str, Column] | None = None) -> EncodedMessage:
    """One message of a batch's `table`. `columns` are for those of its fields that are still empty."""
    large: Pieces = []
    unpacked = 0
    for name, column in (columns or {}).items():
        bulks = wire.encode_all_but_bulk(column, getattr(message, name), is_obs=name == "obs")
        unpacked += wire.unpacked_bytes(message.obs, bulks) if name == "obs" else 0
        for field, bulk in bulks.items():
            if len(bulk) >= _SPLICED_BYTES:
                large += splice.field(message, name, splice.field(columns_pb2.Column, field, [bulk]))
            else:
                setattr(getattr(message, name), field, bytes(bulk))
    batch = splice.field(service_pb2.Batch, table, [message.SerializeToString(), *large])
    pieces = splice.field(service_pb2.RecordRequest, "batch", batch)
    stream = message.id if table == "streams" else getattr(message, "stream", "")
    return EncodedMessage(pieces, splice.size(pieces), unpacked, table, stream)


def encode_file_chunk(file: int, offset: int, data: bytes) -> EncodedMessage:
    header = files_pb2.FileChunk(file=file, offset=offset, size=len(data)).SerializeToString()
    batch = splice.field(service_pb2.Batch, "file_chunks", [header, *splice.field(files_pb2.FileChunk, "data", [data])])
    pieces = splice.field(service_pb2.RecordRequest, "batch", batch)
    return EncodedMessage(pieces, splice.size(pieces), 0, "file_chunks", "")


def encode_rows(
    table: str, header: Mapping[str, str], columns: Mapping[str, Column], problems: Problems, spans: Spans | None = None
) -> Iterator[EncodedMessage]:
    """The rows of `columns` as messages for one of a batch's tables."""
    size = next(iter(columns.values())).size
    sizes = {name: max(column.nbytes, column.layout.nodes * size // 8) for name, column in columns.items()}
    total = sum(sizes.values())
    if not size:
        return
    if total <= (_MESSAGE_BYTES if size > 1 else _LARGEST_ROW_BYTES):
        message = getattr(service_pb2.Batch(), table).add(rows=size, **header)
        if spans is not None:
            message.spans.count = len(spans.life)
            for name, column in spans.columns().items():
                wire.encode(column, getattr(message.spans, name))
        encoded = encode_message(table, message, columns)
        if (total := encoded.size) <= _LARGEST_ROW_BYTES:  # keys and ids are not in the estimate
            yield encoded
            return
    if size > 1:
        for rows in np.array_split(np.arange(size), min(size, -(-total // (_MESSAGE_BYTES * 3 // 4)))):
            part = {name: column.take(rows, share=True).trimmed() for name, column in columns.items()}
            yield from encode_rows(table, header, part, problems, spans and spans.take(rows))
    else:
        name = max(sizes, key=sizes.__getitem__)
        cause = f"a value of {name} has {sizes[name]:,} bytes, which passes the limit of 64 MiB a message"
        problems.lose("values too large", f"{cause}; the rest of its row is kept")
        yield from encode_rows(table, header, {**columns, name: _without_largest(columns[name])}, problems, spans)


def _without_largest(value: Column) -> Column:
    """A column of one row without the entry that takes most of its room, or null if there is no such entry."""
    sizes = [field.nbytes for field in value.fields]
    if not sizes or max(sizes) < BATCH_BYTES:
        return nulls(1)
    fields = list(value.fields)
    largest = sizes.index(max(sizes))
    fields[largest] = _without_largest(fields[largest])
    return replace(value, fields=tuple(fields)).trimmed()


def encode_qtable(
    table: qtable.Snapshot, header: qtables_pb2.QTableChunk, problems: Problems
) -> Iterator[EncodedMessage]:
    """A version's chunks. `header` has the agent, the version, the step and the time."""
    complaints = Complaints(problems, "a Q-table's state", "Q-table states")
    header.states = table.states
    if table.offsets is None:
        header.array.dtype = table.values.dtype.name
        header.array.shape.extend(table.shape)
    first, most_states = 0, _CHUNK_STATES * (4 if table.offsets is None else 1)
    while True:
        edges = table.bounds(first, min(first + most_states, table.states))
        fitting = int(np.searchsorted(edges, edges[0] + BATCH_BYTES // 8, "right")) - 1
        stop = min(first + max(fitting, 1), table.states)
        chunk = qtables_pb2.QTableChunk()
        chunk.CopyFrom(header)
        columns = table.columns(first, stop, complaints)
        chunk.first, chunk.rows, chunk.checksum = first, stop - first, qtable.checksum(columns)
        encoded = encode_message("qtable_chunks", chunk, columns)
        if encoded.size > _LARGEST_ROW_BYTES:
            if stop - first == 1:
                raise ValueError("one state passes the limit of 64 MiB a message")
            most_states = (stop - first) // 2
            continue
        yield encoded
        if (first := stop) == table.states:
            return

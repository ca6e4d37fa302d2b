"""Columns as parcels: serialised messages of a bounded size, in pieces, any of which may be joined into a batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rollbook._formats import changes, limits, qtable, splice, wire
from rollbook._formats.column import Array, Column, nulls, numbers, ranges
from rollbook._formats.splice import Pieces
from rollbook._recording.problems import Complaints, Problems
from rollbook.v1 import columns_pb2, qtables_pb2, service_pb2

BATCH_BYTES = limits.MIB
_PARCEL_BYTES = 4 * limits.MIB  # frames weigh over 1/32 of their images, so a parcel keeps `limits.UNPACKED_BYTES`
_LARGEST_ROW_BYTES = limits.MESSAGE_BYTES - limits.MIB // 2
_CHUNK_STATES = 16_384
_SPLICED_BYTES = 16_384  # of a column. Less is quicker to copy, and keeps no larger array alive


@dataclass(slots=True)
class Parcel:
    pieces: Pieces
    size: int
    unpacked_bytes: int  # that the changes of its images stand for
    table: str
    stream: str  # that it is about, if any


@dataclass
class Spans:
    """Whose rows they are: stretches of consecutive steps, each of one of some lives."""

    lives: Mapping[str, Column]  # episode, lane, agent and life
    life: Array  # for each span, its row in `lives`
    t: Array
    rows: Array

    @staticmethod
    def of_rows(lives: Mapping[str, Column], life: Array, t: Array) -> "Spans":
        """From each row's life and step."""
        begins = np.ones(len(t), bool)
        begins[1:] = (life[1:] != life[:-1]) | (t[1:] != t[:-1] + 1)
        first = np.flatnonzero(begins)
        return Spans(lives, life[first], t[first], np.diff(first, append=len(t)))

    def take(self, rows: Array) -> "Spans":
        life, t = self._by_row
        return Spans.of_rows(self.lives, life[rows], t[rows])

    def encode(self, message: Any) -> None:
        message.count = len(self.life)
        columns = {name: column.take(self.life) for name, column in self.lives.items()}
        for name, column in (columns | {"t": numbers(self.t), "rows": numbers(self.rows)}).items():
            wire.encode(column, getattr(message, name))

    @cached_property
    def _by_row(self) -> tuple[Array, Array]:
        return np.repeat(self.life, self.rows), ranges(self.t, self.rows)


def message_parcel(table: str, message: Any, columns: Mapping[str, Column] | None = None) -> Parcel:
    """One message of a batch's `table`. `columns` are for those of its fields that are still empty."""
    large: Pieces = []
    unpacked = 0
    for name, column in (columns or {}).items():
        for field, bulk in wire.encode_all_but_bulk(column, getattr(message, name), is_obs=name == "obs").items():
            if len(bulk) >= _SPLICED_BYTES:
                large += splice.field(message, name, splice.field(columns_pb2.Column, field, [bulk]))
                unpacked += changes.stands_for(bulk) if field == "changed" else 0
            else:
                setattr(getattr(message, name), field, bytes(bulk))
        unpacked += wire.unpacked_bytes(message.obs) if name == "obs" else 0
    batch = splice.field(service_pb2.Batch, table, [message.SerializeToString(), *large])
    pieces = splice.field(service_pb2.RecordRequest, "batch", batch)
    stream = message.id if table == "streams" else getattr(message, "stream", "")
    return Parcel(pieces, splice.size(pieces), unpacked, table, stream)


def table_parcels(
    table: str, header: Mapping[str, str], columns: Mapping[str, Column], problems: Problems, spans: Spans | None = None
) -> Iterator[Parcel]:
    """The rows of `columns` as messages for one of a batch's tables."""
    size = next(iter(columns.values())).size
    sizes = {name: max(column.nbytes, column.layout.nodes * size // 8) for name, column in columns.items()}
    total = sum(sizes.values())
    if not size:
        return
    if total <= (_PARCEL_BYTES if size > 1 else _LARGEST_ROW_BYTES):
        message = getattr(service_pb2.Batch(), table).add(rows=size, **header)
        if spans is not None:
            spans.encode(message.spans)
        parcel = message_parcel(table, message, columns)
        if (total := parcel.size) <= _LARGEST_ROW_BYTES:  # keys and ids are not in the estimate
            yield parcel
            return
    if size > 1:
        for rows in np.array_split(np.arange(size), min(size, -(-total // (_PARCEL_BYTES * 3 // 4)))):
            part = {name: column.take(rows, share=True).trimmed() for name, column in columns.items()}
            yield from table_parcels(table, header, part, problems, spans and spans.take(rows))
    else:
        name = max(sizes, key=sizes.__getitem__)
        cause = f"a value of {name} has {sizes[name]:,} bytes, which passes the limit of 64 MiB a message"
        problems.lose("values too large", f"{cause}; the rest of its row is kept")
        yield from table_parcels(table, header, {**columns, name: _without_largest(columns[name])}, problems, spans)


def _without_largest(value: Column) -> Column:
    """A column of one row without the entry that takes most of its room, or null if there is no such entry."""
    sizes = [field.nbytes for field in value.fields]
    if not sizes or max(sizes) < BATCH_BYTES:
        return nulls(1)
    fields = list(value.fields)
    largest = sizes.index(max(sizes))
    fields[largest] = _without_largest(fields[largest])
    return replace(value, fields=tuple(fields)).trimmed()


def qtable_parcels(table: qtable.Snapshot, header: qtables_pb2.QTableChunk, problems: Problems) -> Iterator[Parcel]:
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
        parcel = message_parcel("qtable_chunks", chunk, columns)
        if parcel.size > _LARGEST_ROW_BYTES:
            if stop - first == 1:
                raise ValueError("one state passes the limit of 64 MiB a message")
            most_states = (stop - first) // 2
            continue
        yield parcel
        if (first := stop) == table.states:
            return

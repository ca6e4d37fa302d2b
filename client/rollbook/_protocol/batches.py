"""Takes a batch apart into checked columns. A batch that passes here can be written as Parquet."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._base.labels import check_notes, check_tags
from rollbook._columns import codec, unpack
from rollbook._columns.column import Column, element_counts, extremes, nulls
from rollbook._columns.layout import CODED, NULL, RECORDS, TEXT, Kind, Layout
from rollbook._protocol import qtable, wire
from rollbook._protocol.tables import FILE_KINDS, LATEST_MICROS, SPECS, STORED_TABLES, ColumnSpec, ColumnType
from rollbook._protocol.wire import Malformed, check_id, check_name
from rollbook.v1 import columns_pb2, files_pb2, qtables_pb2, rollouts_pb2, runs_pb2, service_pb2, steps_pb2

_CONTAINERS = (dict, list, tuple, set, frozenset)
_SHORT_TEXT_ROWS, _SHORT_TEXT_BYTES = 128, 1024
_STREAM_ID_BYTES = limits.NAME_BYTES + 100
_NUMBERS = (
    ColumnType.BOOL,
    ColumnType.INT32,
    ColumnType.INT64,
    ColumnType.UINT32,
    ColumnType.UINT64,
    ColumnType.FLOAT64,
)
# The layout in which each type is sent. An observation or an action has none, since it may be anything but an info.
_LAYOUTS = {type: Layout(Kind.ARRAY, type.value) for type in _NUMBERS} | {
    ColumnType.TIME: Layout(Kind.ARRAY, "int64"),
    ColumnType.TEXT: TEXT,
    ColumnType.ID: TEXT,
    ColumnType.JSON: CODED,
    ColumnType.FLOAT64_LIST: Layout(Kind.ARRAY, "float64", (-1,)),
    ColumnType.SUMS: Layout(Kind.INFO),
    ColumnType.INFO: Layout(Kind.INFO),
}
_Checked = tuple[tuple[ColumnSpec, Layout | None, Callable[[Any, int], Column | None] | None], ...]


def _in_checking_order(columns: Sequence[ColumnSpec]) -> _Checked:
    """Numbers that are never null come first, so that the length of their data vouches for the number of rows."""
    timed = (replace(one, least=0, most=LATEST_MICROS) if one.type is ColumnType.TIME else one for one in columns)
    ordered = sorted(timed, key=lambda column: (column.nullable, column.type not in _NUMBERS))
    return tuple((one, _LAYOUTS.get(one.type), _usual_decoder(one)) for one in ordered)


def _usual_decoder(spec: ColumnSpec) -> Callable[[Any, int], Column | None] | None:
    """What decodes the column quickly in its usual form, and gives None for any other, right or wrong."""
    if (layout := _LAYOUTS.get(spec.type)) is not None and layout.is_scalar:
        return wire.scalars_decoder(layout, spec.least, spec.most)
    if layout != TEXT:
        return None

    @lru_cache(maxsize=512)  # a writer sends the same few names again and again
    def decode_short(sent: bytes, size: int) -> Column | None:
        try:
            return _column(columns_pb2.Column.FromString(sent), spec, TEXT, size, "")
        except Malformed:
            return None

    def decode_usual(message: Any, size: int) -> Column | None:
        is_short = size <= _SHORT_TEXT_ROWS and len(sent := message.SerializeToString()) <= _SHORT_TEXT_BYTES
        return decode_short(sent, size) if is_short else None

    return decode_usual


_COLUMN_FIELDS = {name: _in_checking_order(table.column_fields) for name, table in SPECS.items()}
_SPAN_FIELDS = _in_checking_order(SPECS["steps"].span_fields)
_LABELS = {
    name: [
        one.name for one in table.plain_fields if table.sent_as(one.name) in ("stream", "phase") and not one.nullable
    ]
    for name, table in SPECS.items()
}
_FIELDS_OF_WORDS = {name: [one for one in table.plain_fields if one.words] for name, table in SPECS.items()}


@dataclass(slots=True)
class DecodedMessage:
    """One message of a batch, with its columns decoded."""

    table: str
    message: Any
    size: int
    columns: dict[str, Column]
    spans: dict[str, Column] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """About the memory that its columns take."""
        if self.table == "file_chunks":
            return int(self.message.size)
        return sum([column.nbytes for column in self.columns.values() if column.layout is not NULL])


def decode_batch(batch: service_pb2.Batch, tables: Collection[str] = STORED_TABLES) -> Iterator[DecodedMessage]:
    """The messages of `batch` for `tables`.

    Raises:
        Malformed: An invariant does not hold.
    """
    unpacked = sum(wire.unpacked_bytes(message.obs) for message in batch.steps[:] + batch.finals[:])
    if unpacked > limits.UNPACKED_BYTES:
        raise Malformed(f"its packed observations stand for {unpacked:,} bytes; the limit is 128 MiB")
    for table in tables:
        spec = SPECS[table]
        for number, message in enumerate(getattr(batch, spec.batch_field)[:]):
            where = f"{spec.batch_field}[{number}]"
            size = 1 if spec.has_one_row_per_message else message.rows
            rows = DecodedMessage(table, message, size, _columns(message, _COLUMN_FIELDS[table], size, where))
            for name in _LABELS[table]:
                most = _STREAM_ID_BYTES if name == "stream" else limits.NAME_BYTES
                check_name(getattr(message, name), f"{where}.{name}", empty=False, most=most)
            for one in _FIELDS_OF_WORDS[table]:
                if message.HasField(one.name) and getattr(message, one.name) not in one.words:
                    raise Malformed(f"{where}.{one.name} must be one of {', '.join(one.words)}")
            if table in _CHECKS:
                _CHECKS[table](rows, where)
            yield rows


def check_writer(writer: runs_pb2.Writer) -> None:
    """Raises `Malformed` unless `writer` keeps its invariants."""
    if not (0 < len(writer.id) <= 32 and set(writer.id) <= set("abcdefghijklmnopqrstuvwxyz0123456789")):
        raise Malformed(f"writer.id must be 1 to 32 small letters and digits, not {writer.id[:60]!r}")
    for name in ("project", "run", "name", "group", "parent", "user", "host", "git_commit"):
        check_name(getattr(writer, name), f"writer.{name}", empty=name not in ("project", "run"))
    check_name(writer.config, "writer.config", most=limits.CONFIG_BYTES)
    if writer.config:
        _check_json(writer.config, "writer.config", dict)
    try:
        check_tags(writer.tags)
        check_notes(writer.notes)
    except ValueError as error:
        raise Malformed(str(error)) from None
    _check_time(writer.started_at_micros, "writer.started_at_micros")
    _check_time(writer.unpickled_at_micros, "writer.unpickled_at_micros")
    _check_time(writer.started_at_micros + writer.skew_micros, "writer.started_at_micros plus skew_micros")
    if writer.ByteSize() > 2 * limits.CONFIG_BYTES:
        raise Malformed(f"writer has {writer.ByteSize():,} bytes; the limit is {2 * limits.CONFIG_BYTES:,}")


def check_status(status: runs_pb2.WriterStatus) -> None:
    """Raises `Malformed` unless `status` keeps its invariants."""
    _check_time(status.time_micros, "status.time_micros")
    _check_time(status.recorded_at_micros, "status.recorded_at_micros")
    _check_time(status.trained_at_micros, "status.trained_at_micros")
    _check_time(status.time_micros + status.skew_micros, "status.time_micros plus skew_micros")
    if status.end not in runs_pb2.End.values():
        raise Malformed(f"status.end has the unknown value {status.end}")
    if len(status.dropped) > limits.DROP_REASONS:
        raise Malformed(f"status.dropped has {len(status.dropped):,} reasons; the limit is {limits.DROP_REASONS}")
    if max(status.steps, status.episodes, *status.dropped.values()) > 2**53:
        raise Malformed("status has a count above 2**53")
    for reason in status.dropped:
        check_name(reason, "a reason in status.dropped")


def check_config_updates(batch: service_pb2.Batch) -> None:
    """Raises `Malformed` unless the batch's `config_updates`, if it has any, keep their invariants."""
    if not batch.HasField("config_updates"):
        return
    updates = batch.config_updates.updates
    if batch.status.config_batch != batch.number:
        raise Malformed("a batch with config_updates must have its own number as status.config_batch")
    if sum(len(update.values.encode()) for update in updates) > 2 * limits.CONFIG_BYTES:
        raise Malformed("config_updates pass the limit of 2 MiB")
    for number, update in enumerate(updates):
        _check_time(update.time_micros, f"config_updates.updates[{number}].time_micros")
        _check_json(update.values, f"config_updates.updates[{number}].values", dict)


def _columns(message: Any, specs: _Checked, size: int, where: str) -> dict[str, Column]:
    columns, absent = {}, nulls(size)
    for spec, layout, decode_usual in specs:
        if spec.nullable and not message.HasField(spec.name):
            columns[spec.name] = absent
        else:
            sent = getattr(message, spec.name)
            usual = decode_usual(sent, size) if decode_usual else None
            columns[spec.name] = usual or _column(sent, spec, layout, size, f"{where}.{spec.name}")
    return columns


def _column(message: Any, spec: ColumnSpec, wanted: Layout | None, size: int, where: str) -> Column:
    # Records take no bytes for a row, so they cannot vouch for `size`, and decoding them may cost memory for each.
    if wanted is not None and wanted.kind not in RECORDS and message.fields:
        raise Malformed(f"{where} must be {wanted.label}, which has no fields")
    column = wire.decode(message, size, where, is_obs=spec.type is ColumnType.OBSERVATION)
    count = column.count
    if count < size and not spec.nullable:
        raise Malformed(f"{where} must have a value in every row")
    if not count:
        return nulls(size)
    found = column.layout
    if wanted is None:
        if found.kind is Kind.INFO:
            raise Malformed(f"{where} may not be KIND_INFO")
    elif (found.kind, found.dtype, found.shape) != (wanted.kind, wanted.dtype, wanted.shape):
        raise Malformed(f"{where} must be {wanted.label} of KIND_{wanted.kind.name}, not {found.label}")
    if spec.least is not None or spec.most is not None:
        least, most = extremes(column.data)
        if spec.least is not None and least < spec.least:
            raise Malformed(f"{where} must be at least {spec.least}")
        if spec.most is not None and most > spec.most:
            raise Malformed(f"{where} must be at most {spec.most}")
    if spec.type is ColumnType.ID:
        _check_lengths(column, where)
        if b"~" in message.data:
            for text in set(unpack.raw_strings(column)):
                check_id(text.decode(), where)
    if spec.words:
        _check_words(column, spec.words, where)
    column = column.trimmed()
    if spec.type is ColumnType.SUMS:
        _check_sums(column.layout, where)
    elif spec.type is ColumnType.INFO and (keys := len(set(column.layout.keys))) > limits.INFO_KEYS:
        raise Malformed(f"{where} has {keys:,} keys; the limit is {limits.INFO_KEYS:,}")
    return column


def _check_lengths(column: Column, where: str) -> None:
    if len(column.data) > limits.NAME_BYTES and (longest := element_counts(column).max()) > limits.NAME_BYTES:
        raise Malformed(f"{where} has a value of {longest:,} bytes; the limit is {limits.NAME_BYTES:,}")


def _check_time(micros: int, where: str) -> None:
    if not 0 <= micros <= LATEST_MICROS:
        raise Malformed(f"{where} is not a time in microseconds since 1970")


def _check_json(text: str, where: str, kind: type = object) -> None:
    try:
        value = codec.loads(text)
    except ValueError as error:
        raise Malformed(f"{where} is not tagged JSON: {error}") from None
    if not isinstance(value, kind):
        raise Malformed(f"{where} must be a mapping")
    _check_value(value, where, 0)


def _check_value(value: Any, where: str, depth: int) -> None:
    if isinstance(value, np.ndarray) and not value.nbytes:
        wire.check_empty_values(value.shape, 1, where)
    if isinstance(value, _CONTAINERS):
        if depth > limits.NESTING:
            raise Malformed(f"{where} passes the limit of {limits.NESTING} levels of nesting")
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if isinstance(item, (*_CONTAINERS, np.ndarray)):
                _check_value(item, where, depth + 1)


def _check_steps(rows: DecodedMessage, where: str) -> None:
    spans = rows.message.spans
    rows.spans = _columns(spans, _SPAN_FIELDS, spans.count, f"{where}.spans")
    covered = int(np.add.reduce(rows.spans["rows"].data))
    if covered != rows.size:
        raise Malformed(f"{where}.spans cover {covered:,} rows, and the message has {rows.size:,}")


def _check_words(column: Column, words: tuple[str, ...], where: str) -> None:
    """Each row must be one of the words, which differ in length. So the lengths say what the bytes must be."""
    by_length = {len(word): word.encode() for word in words}
    lengths = element_counts(column).tolist()
    if not set(lengths) <= by_length.keys() or column.data.tobytes() != b"".join(map(by_length.__getitem__, lengths)):
        raise Malformed(f"{where} must be one of {', '.join(words)}")


def _check_sums(sums: Layout, where: str) -> None:
    if any(layout != _LAYOUTS[ColumnType.FLOAT64] for layout in sums.fields) or len(set(sums.keys)) < len(sums.keys):
        raise Malformed(f"{where} must have one float64 scalar for each key")


def _check_stream(rows: DecodedMessage, where: str) -> None:
    stream: steps_pb2.Stream = rows.message
    check_name(stream.id, f"{where}.id", empty=False, most=_STREAM_ID_BYTES)
    check_name(stream.name, f"{where}.name")
    _check_time(stream.created_at_micros, f"{where}.created_at_micros")
    if stream.lanes < 1 or not 0 <= stream.sample <= 1:
        raise Malformed(f"{where} must have at least 1 lane, and a sample from 0 to 1")
    if stream.HasField("spec"):
        check_name(stream.spec, f"{where}.spec", most=limits.CONFIG_BYTES)
        _check_json(stream.spec, f"{where}.spec", dict)


def _check_start(rows: DecodedMessage, where: str) -> None:
    start: rollouts_pb2.Start = rows.message
    if start.episode < 0:
        raise Malformed(f"{where}.episode must be at least 0")
    for name in ("options", "generator"):
        if start.HasField(name):
            _check_json(getattr(start, name), f"{where}.{name}", dict)


def _check_annotation(rows: DecodedMessage, where: str) -> None:
    annotation: rollouts_pb2.Annotation = rows.message
    if annotation.episode < 0:
        raise Malformed(f"{where}.episode must be at least 0")
    for name, kind in (("params", dict), ("env_config", object), ("metrics", dict)):
        if annotation.HasField(name):
            _check_json(getattr(annotation, name), f"{where}.{name}", kind)


def _check_chunk(rows: DecodedMessage, where: str) -> None:
    chunk: qtables_pb2.QTableChunk = rows.message
    check_name(chunk.agent, f"{where}.agent", empty=False)
    check_id(chunk.agent, f"{where}.agent")
    _check_time(chunk.saved_at_micros, f"{where}.saved_at_micros")
    if not chunk.HasField("array") and chunk.states * 8 > limits.QTABLE_BYTES:  # a state's values are float64
        raise Malformed(f"{where} has {chunk.states:,} states, which passes the limit of 2 GiB a Q-table")
    qtable.check_chunk(chunk, rows.columns, where)


def _check_file(rows: DecodedMessage, where: str) -> None:
    version: files_pb2.FileVersion = rows.message
    check_name(version.name, f"{where}.name", empty=False)
    check_name(version.stream, f"{where}.stream", most=_STREAM_ID_BYTES)
    check_name(version.details, f"{where}.details")
    _check_time(version.saved_at_micros, f"{where}.saved_at_micros")
    if version.kind not in FILE_KINDS:
        raise Malformed(f"{where}.kind must be one of {', '.join(FILE_KINDS)}")
    if min(version.file, version.episode, version.size) < 0 or version.size > limits.FILE_BYTES:
        raise Malformed(f"{where} must have a file and an episode of at least 0, and a size of 0 to 16 GiB")
    if not re.fullmatch("[0-9a-f]{64}", version.sha256):
        raise Malformed(f"{where}.sha256 must be 64 small hexadecimal digits")
    if version.HasField("details"):
        _check_json(version.details, f"{where}.details", dict)


def _check_file_chunk(rows: DecodedMessage, where: str) -> None:
    chunk: files_pb2.FileChunk = rows.message
    if not 0 < chunk.size == len(chunk.data) <= limits.CHUNK_BYTES:
        raise Malformed(f"{where}.size must be the length of its data, which must be 1 byte to 4 MiB")
    if min(chunk.file, chunk.offset) < 0 or chunk.offset + chunk.size > limits.FILE_BYTES:
        raise Malformed(f"{where} must have a file and an offset of at least 0, and end within 16 GiB")


# What a table's message must keep besides the declaration of its columns.
_CHECKS = {
    "steps": _check_steps,
    "metrics": lambda rows, where: _check_lengths(rows.columns["name"], f"{where}.name"),
    "streams": _check_stream,
    "annotations": _check_annotation,
    "starts": _check_start,
    "qtables": _check_chunk,
    "files": _check_file,
    "file_chunks": _check_file_chunk,
}

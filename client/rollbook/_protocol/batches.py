"""Takes a batch apart into checked columns. A batch that passes here can be written as Parquet."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._columns import codec, unpack
from rollbook._columns.column import Column, element_counts, extremes, nulls
from rollbook._columns.layout import CODED, RECORDS, TEXT, Kind, Layout
from rollbook._protocol import qtable, wire
from rollbook._protocol.wire import Malformed, check_id, check_name
from rollbook.v1 import qtables_pb2, rollouts_pb2, runs_pb2, service_pb2, steps_pb2

OUTCOMES = ("terminated", "truncated", "interrupted")
AUTORESET_MODES = ("same_step", "next_step", "disabled")
CLOCK_CAUSES = ("step", "given", "trainer")
_CONTAINERS = (dict, list, tuple, set, frozenset)
_STREAM_ID_BYTES = limits.NAME_BYTES + 100
_LATEST_MICROS = 253_402_300_799_999_999  # the end of the year 9999, beyond which Python has no dates


@dataclass(frozen=True)
class Rule:
    """What one column of a message must be."""

    layout: Layout | None  # None for an observation or an action, which may be anything but an info
    nullable: bool = False
    least: int | None = None
    most: int | None = None
    ids: bool = False
    is_obs: bool = False


def _scalar(dtype: str) -> Layout:
    return Layout(Kind.ARRAY, dtype)


_COUNT = Rule(_scalar("int64"), least=0)
_COUNT_OR_NULL = Rule(_scalar("int64"), nullable=True, least=0)
_SMALL_COUNT = Rule(_scalar("int32"), least=0)
_INT = Rule(_scalar("int64"))
_TIME = Rule(_scalar("int64"), least=0, most=_LATEST_MICROS)
_FLOAT = Rule(_scalar("float64"))
_FLAG = Rule(_scalar("bool"))
_ID = Rule(TEXT, ids=True)
_ID_OR_NULL = Rule(TEXT, nullable=True, ids=True)
_VALUE = Rule(None, nullable=True)
_OBS = Rule(None, nullable=True, is_obs=True)
_INFO = Rule(Layout(Kind.INFO), nullable=True)
_JSON_OR_NULL = Rule(CODED, nullable=True)


def _or_null(dtype: str) -> Rule:
    return Rule(_scalar(dtype), nullable=True)


# Each table's first column is never null, so that the length of its data vouches for the number of rows.
SPANS = {
    "episode": _COUNT,
    "lane": _SMALL_COUNT,
    "agent": _ID_OR_NULL,
    "life": _SMALL_COUNT,
    "t": Rule(_scalar("int64"), least=0, most=2**62),
    "rows": Rule(_scalar("int64"), least=1, most=2**32),
}
RULES: dict[str, dict[str, Rule]] = {
    "steps": {
        "terminated": _FLAG,
        "truncated": _FLAG,
        "stage": _ID_OR_NULL,
        "obs": _OBS,
        "action": _VALUE,
        "reward": _or_null("float64"),
        "info": _INFO,
    },
    "finals": {"episode": _COUNT, "agent": _ID, "life": _SMALL_COUNT, "obs": _OBS},
    "episodes": {
        "episode": _COUNT,
        "lane": _SMALL_COUNT,
        "agent": _ID,
        "life": _SMALL_COUNT,
        "team": Rule(TEXT, nullable=True),
        "total_reward": _or_null("float64"),
        "length": _COUNT,
        "raw_reward": _or_null("float64"),
        "raw_length": _or_null("int64"),
        "outcome": Rule(TEXT),
        "seed": _or_null("uint64"),
        "win": _or_null("bool"),
        "rank": _or_null("int64"),
        "info_sums": _INFO,
        "reset_info": _JSON_OR_NULL,
        "has_steps": _FLAG,
        "step": _INT,
        "started_at": _TIME,
        "ended_at": _TIME,
        "game": _COUNT_OR_NULL,
    },
    "messages": {
        "episode": _COUNT,
        "t": _COUNT,
        "index": _COUNT,
        "sender": _ID,
        "receiver": _ID,
        "payload": _JSON_OR_NULL,
    },
    "metrics": {
        "step": _INT,
        "name": Rule(TEXT),
        "value": _FLOAT,
        "time": _TIME,
        "nth": Rule(_scalar("int64"), nullable=True, least=-1),
    },
    "clock": {"time": _TIME, "before": _INT, "step": _INT, "cause": Rule(TEXT), "sets": _COUNT},
    "qtables": {
        "values": Rule(Layout(Kind.ARRAY, "float64", (-1,))),
        "state": _JSON_OR_NULL,
        "form": _JSON_OR_NULL,
        "exact": _JSON_OR_NULL,
    },
    "streams": {},
    "annotations": {},
    "amendments": {},
}
BATCH_FIELDS = {table: table for table in RULES} | {"qtables": "qtable_chunks"}


@dataclass(slots=True)
class Rows:
    """One message of a batch, with its columns decoded."""

    table: str
    message: Any
    size: int
    columns: dict[str, Column]
    spans: dict[str, Column] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """About the memory that its columns take."""
        return sum(column.nbytes for column in self.columns.values())


def decode_batch(batch: service_pb2.Batch, tables: Collection[str] = tuple(RULES)) -> Iterator[Rows]:
    """The messages of `batch` for `tables`.

    Raises:
        Malformed: An invariant does not hold.
    """
    unpacked = sum(wire.unpacked_bytes(message.obs) for table in (batch.steps, batch.finals) for message in table)
    if unpacked > limits.UNPACKED_BYTES:
        raise Malformed(f"its changed observations stand for {unpacked:,} bytes; the limit is 128 MiB")
    for table in tables:
        for number, message in enumerate(getattr(batch, BATCH_FIELDS[table])):
            where = f"{BATCH_FIELDS[table]}[{number}]"
            size = message.rows if RULES[table] else 1
            rows = Rows(table, message, size, _columns(message, RULES[table], size, where))
            for name in ("stream", "phase"):
                if hasattr(message, name):
                    most = _STREAM_ID_BYTES if name == "stream" else limits.NAME_BYTES
                    check_name(getattr(message, name), f"{where}.{name}", empty=False, most=most)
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


def _columns(message: Any, rules: Mapping[str, Rule], size: int, where: str) -> dict[str, Column]:
    return {name: _column(getattr(message, name), rule, size, f"{where}.{name}") for name, rule in rules.items()}


def _column(message: Any, rule: Rule, size: int, where: str) -> Column:
    # Records take no bytes for a row, so they cannot vouch for `size`, and decoding them may cost memory for each.
    if rule.layout is not None and rule.layout.kind not in RECORDS and message.fields:
        raise Malformed(f"{where} must be {rule.layout.label}, which has no fields")
    column = wire.decode(message, size, where, is_obs=rule.is_obs)
    count = column.count
    if count < size and not rule.nullable:
        raise Malformed(f"{where} must have a value in every row")
    if not count:
        return nulls(size)
    found, wanted = column.layout, rule.layout
    if wanted is None:
        if found.kind is Kind.INFO:
            raise Malformed(f"{where} may not be KIND_INFO")
    elif (found.kind, found.dtype, found.shape) != (wanted.kind, wanted.dtype, wanted.shape):
        raise Malformed(f"{where} must be {wanted.label} of KIND_{wanted.kind.name}, not {found.label}")
    if rule.least is not None or rule.most is not None:
        least, most = extremes(column.data)
        if rule.least is not None and least < rule.least:
            raise Malformed(f"{where} must be at least {rule.least}")
        if rule.most is not None and most > rule.most:
            raise Malformed(f"{where} must be at most {rule.most}")
    if rule.ids:
        _check_lengths(column, where)
        if b"~" in message.data:
            for text in set(unpack.raw_strings(column)):
                check_id(text.decode(), where)
    return column.trimmed()


def _check_lengths(column: Column, where: str) -> None:
    if len(column.data) > limits.NAME_BYTES and (longest := element_counts(column).max()) > limits.NAME_BYTES:
        raise Malformed(f"{where} has a value of {longest:,} bytes; the limit is {limits.NAME_BYTES:,}")


def _check_time(micros: int, where: str) -> None:
    if not 0 <= micros <= _LATEST_MICROS:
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


def _check_steps(rows: Rows, where: str) -> None:
    spans = rows.message.spans
    rows.spans = _columns(spans, SPANS, spans.count, f"{where}.spans")
    covered = int(rows.spans["rows"].data.sum())
    if covered != rows.size:
        raise Malformed(f"{where}.spans cover {covered:,} rows, and the message has {rows.size:,}")
    keys = len(set(rows.columns["info"].layout.keys))
    if keys > limits.INFO_KEYS:
        raise Malformed(f"{where}.info has {keys:,} keys; the limit is {limits.INFO_KEYS:,}")


def _check_words(column: Column, words: tuple[str, ...], where: str) -> None:
    """Each row must be one of the words, which differ in length. So the lengths say what the bytes must be."""
    by_length = {len(word): word.encode() for word in words}
    lengths = element_counts(column).tolist()
    if not set(lengths) <= by_length.keys() or column.data.tobytes() != b"".join(map(by_length.__getitem__, lengths)):
        raise Malformed(f"{where} must be one of {', '.join(words)}")


def _check_clock(rows: Rows, where: str) -> None:
    if rows.size:
        _check_words(rows.columns["cause"], CLOCK_CAUSES, f"{where}.cause")


def _check_episodes(rows: Rows, where: str) -> None:
    if not rows.size:
        return
    _check_words(rows.columns["outcome"], OUTCOMES, f"{where}.outcome")
    sums = rows.columns["info_sums"].layout
    if any(layout != _scalar("float64") for layout in sums.fields) or len(set(sums.keys)) < len(sums.keys):
        raise Malformed(f"{where}.info_sums must have one float64 scalar for each key")


def _check_stream(rows: Rows, where: str) -> None:
    stream: steps_pb2.Stream = rows.message
    check_name(stream.id, f"{where}.id", empty=False, most=_STREAM_ID_BYTES)
    check_name(stream.name, f"{where}.name")
    _check_time(stream.created_at_micros, f"{where}.created_at_micros")
    if stream.lanes < 1 or not 0 <= stream.sample <= 1:
        raise Malformed(f"{where} must have at least 1 lane, and a sample from 0 to 1")
    _check_autoreset(rows, where)


def _check_autoreset(rows: Rows, where: str) -> None:
    if rows.message.HasField("autoreset") and rows.message.autoreset not in AUTORESET_MODES:
        raise Malformed(f"{where}.autoreset must be one of {', '.join(AUTORESET_MODES)}")


def _check_annotation(rows: Rows, where: str) -> None:
    annotation: rollouts_pb2.Annotation = rows.message
    if annotation.episode < 0:
        raise Malformed(f"{where}.episode must be at least 0")
    for name, kind in (("params", dict), ("env_config", object), ("metrics", dict)):
        if annotation.HasField(name):
            _check_json(getattr(annotation, name), f"{where}.{name}", kind)


def _check_chunk(rows: Rows, where: str) -> None:
    chunk: qtables_pb2.QTableChunk = rows.message
    check_name(chunk.agent, f"{where}.agent", empty=False)
    check_id(chunk.agent, f"{where}.agent")
    _check_time(chunk.saved_at_micros, f"{where}.saved_at_micros")
    if not chunk.HasField("array") and chunk.states * 8 > limits.QTABLE_BYTES:  # a state's values are float64
        raise Malformed(f"{where} has {chunk.states:,} states, which passes the limit of 2 GiB a Q-table")
    qtable.check_chunk(chunk, rows.columns, where)


_CHECKS = {
    "steps": _check_steps,
    "episodes": _check_episodes,
    "metrics": lambda rows, where: _check_lengths(rows.columns["name"], f"{where}.name"),
    "streams": _check_stream,
    "annotations": _check_annotation,
    "qtables": _check_chunk,
    "clock": _check_clock,
    "amendments": _check_autoreset,
}

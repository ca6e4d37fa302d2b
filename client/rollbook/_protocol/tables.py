"""The one declaration of each table's columns. docs/tables.md says what they mean.

The checks of a batch, the Arrow schemas, the Parquet encodings and the readers all follow from it. docs/architecture.md
says how to add a column.

This module must not import pyarrow, which the SDK alone does not have.
"""

import enum
from dataclasses import dataclass, field, replace
from functools import cached_property

OUTCOMES = ("terminated", "truncated", "interrupted")
AUTORESET_MODES = ("same_step", "next_step", "disabled")
FILE_KINDS = ("file", "histogram", "image", "video", "text")
CLOCK_CAUSES = ("step", "given", "trainer")
LATEST_MICROS = 253_402_300_799_999_999  # the end of the year 9999, beyond which Python has no dates


class ColumnType(enum.Enum):
    """What a column holds. The value of a number's type is its dtype."""

    BOOL = "bool"
    INT32 = "int32"
    INT64 = "int64"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT64 = "float64"
    TIME = "microseconds since 1970 in UTC"
    TEXT = "text"
    BYTES = "bytes"
    ID = "id text"
    JSON = "tagged JSON"
    TEXT_LIST = "list of text"
    INT64_LIST = "list of int64"
    FLOAT64_LIST = "list of float64"
    SUMS = "map from text to float64"
    # The last three hold a user's values, so their Arrow types follow what was recorded.
    VALUE = "any value but an info"
    OBSERVATION = "a value that may be sent as its changes"
    INFO = "mapping whose keys may come and go"


@dataclass(frozen=True)
class ColumnSpec:
    """One column of a table. Two columns of the same name have the same type."""

    name: str
    type: ColumnType
    nullable: bool = False
    least: int | None = None
    most: int | None = None
    words: tuple[str, ...] = ()  # the only texts that it may hold, which must differ in length if sent as a `Column`
    is_internal: bool = False  # it is in the files, and readers apply it to the others without showing it
    is_added: bool = False  # older parts, such as those of format 1, lack it, and it is null there
    # These three choose how Parquet stores it.
    repeats: bool = False  # it has few distinct texts, which go in a dictionary
    rises: bool = False  # a value is near the one before, so the differences are stored
    is_searched: bool = False  # each row group has its least and greatest value, so that a filter can skip the group


@dataclass(frozen=True)
class TableSpec:
    """One table, and how a batch carries it. Unless it is listed as something else, a column is sent as a `Column`."""

    name: str
    columns: tuple[ColumnSpec, ...]  # in the order of the files, where they follow `WRITER_COLUMNS`
    order: tuple[str, ...] = ()  # the columns by which readers sort it
    is_internal: bool = False  # users cannot read it
    has_one_row_per_message: bool = False  # every column is then a plain field of the message
    in_header: tuple[str, ...] = ()  # plain fields of the message, which hold for all its rows
    in_spans: tuple[str, ...] = ()  # sent once for each of the message's `Spans`
    derived: tuple[str, ...] = ()  # not sent, but worked out from the rest
    renamed: dict[str, str] = field(default_factory=dict)  # the protos' names for it and its columns, if they differ

    def sent_as(self, name: str) -> str:
        """The name of the field that carries the table in a `Batch`, or one of its columns in its message."""
        return self.renamed.get(name, name)

    @cached_property
    def batch_field(self) -> str:
        return self.sent_as(self.name)

    @cached_property
    def plain_fields(self) -> tuple[ColumnSpec, ...]:
        return tuple(column for column in self.columns if self.has_one_row_per_message or column.name in self.in_header)

    @cached_property
    def column_fields(self) -> tuple[ColumnSpec, ...]:
        others = {*(column.name for column in self.plain_fields), *self.in_spans, *self.derived}
        return tuple(column for column in self.columns if column.name not in others)

    @cached_property
    def span_fields(self) -> tuple[ColumnSpec, ...]:
        """The `Column` fields of its `Spans`, if it has those. The last is each span's number of rows."""
        own = tuple(column for column in self.columns if column.name in self.in_spans)
        return (*own, ColumnSpec("rows", ColumnType.INT64, least=1, most=2**32)) if own else ()

    @cached_property
    def added(self) -> frozenset[str]:
        return frozenset(column.name for column in self.columns if column.is_added)

    def names_of(self, *types: ColumnType) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns if column.type in types)


_Type = ColumnType
WRITER_COLUMNS = (
    ColumnSpec("run", _Type.TEXT, repeats=True, is_searched=True),
    ColumnSpec("writer", _Type.TEXT, repeats=True),
)
_STREAM = ColumnSpec("stream", _Type.TEXT, repeats=True, is_searched=True)
_PHASE = ColumnSpec("phase", _Type.TEXT, repeats=True, is_searched=True)
_NAME = ColumnSpec("name", _Type.TEXT, repeats=True, is_searched=True)
_EPISODE = ColumnSpec("episode", _Type.INT64, least=0, rises=True, is_searched=True)
_INDEX = ColumnSpec("index", _Type.INT64, rises=True, is_searched=True)
_STEP = ColumnSpec("step", _Type.INT64, rises=True, is_searched=True)
_TIME = ColumnSpec("time", _Type.TIME, rises=True)
_LANE = ColumnSpec("lane", _Type.INT32, least=0)
_AGENT = ColumnSpec("agent", _Type.ID, repeats=True, is_searched=True)
_LIFE = ColumnSpec("life", _Type.INT32, least=0)
_OBS = ColumnSpec("obs", _Type.OBSERVATION, nullable=True)

_STEPS = TableSpec(
    "steps",
    (
        _STREAM,
        _PHASE,
        _EPISODE,
        ColumnSpec("t", _Type.INT64, least=0, most=2**62, rises=True, is_searched=True),
        _LANE,
        replace(_AGENT, nullable=True),
        _LIFE,
        ColumnSpec("stage", _Type.ID, nullable=True, repeats=True),
        _OBS,
        ColumnSpec("action", _Type.VALUE, nullable=True),
        ColumnSpec("reward", _Type.FLOAT64, nullable=True),
        ColumnSpec("terminated", _Type.BOOL),
        ColumnSpec("truncated", _Type.BOOL),
        ColumnSpec("info", _Type.INFO, nullable=True),
        ColumnSpec("extras", _Type.INFO, nullable=True, is_added=True),
        ColumnSpec("reward_vector", _Type.FLOAT64_LIST, nullable=True, is_added=True),
    ),
    order=("stream", "episode", "t", "agent"),
    in_header=("stream", "phase"),
    in_spans=("episode", "t", "lane", "agent", "life"),
)
_FINALS = TableSpec(
    "finals",
    (_STREAM, _EPISODE, _AGENT, _LIFE, _OBS),
    order=("stream", "episode", "agent", "life"),
    in_header=("stream",),
)
_EPISODES = TableSpec(
    "episodes",
    (
        _STREAM,
        _PHASE,
        _EPISODE,
        _LANE,
        _AGENT,
        _LIFE,
        ColumnSpec("team", _Type.TEXT, nullable=True, repeats=True),
        ColumnSpec("total_reward", _Type.FLOAT64, nullable=True),
        ColumnSpec("length", _Type.INT64, least=0),
        ColumnSpec("raw_reward", _Type.FLOAT64, nullable=True),
        ColumnSpec("raw_length", _Type.INT64, nullable=True),
        ColumnSpec("outcome", _Type.TEXT, words=OUTCOMES, repeats=True),
        ColumnSpec("seed", _Type.UINT64, nullable=True),
        ColumnSpec("win", _Type.BOOL, nullable=True),
        ColumnSpec("rank", _Type.INT64, nullable=True),
        ColumnSpec("info_sums", _Type.SUMS, nullable=True),
        ColumnSpec("reset_info", _Type.JSON, nullable=True),
        ColumnSpec("has_steps", _Type.BOOL),
        _STEP,
        ColumnSpec("started_at", _Type.TIME, rises=True),
        ColumnSpec("ended_at", _Type.TIME, rises=True),
        ColumnSpec("game", _Type.INT64, nullable=True, least=0, is_added=True),
        ColumnSpec("total_reward_vector", _Type.FLOAT64_LIST, nullable=True, is_added=True),
    ),
    order=("stream", "episode", "agent", "life"),
    in_header=("stream", "phase"),
)
_STREAMS = TableSpec(
    "streams",
    (
        _STREAM,
        _NAME,
        _PHASE,
        ColumnSpec("env_id", _Type.TEXT, nullable=True),
        ColumnSpec("wrappers", _Type.TEXT_LIST),
        ColumnSpec("observation_space", _Type.TEXT, nullable=True),
        ColumnSpec("action_space", _Type.TEXT, nullable=True),
        ColumnSpec("lanes", _Type.INT32),
        ColumnSpec("sample", _Type.FLOAT64),
        ColumnSpec("teams", _Type.TEXT_LIST),
        ColumnSpec("created_at", _Type.TIME),
        ColumnSpec("autoreset", _Type.TEXT, nullable=True, words=AUTORESET_MODES, is_added=True),
        ColumnSpec("transformed", _Type.BOOL, is_added=True),
        ColumnSpec("spec", _Type.JSON, nullable=True, is_added=True),
    ),
    order=("created_at", "stream"),
    has_one_row_per_message=True,
    renamed={"stream": "id", "created_at": "created_at_micros"},
)
_ANNOTATIONS = TableSpec(
    "annotations",
    (
        _STREAM,
        _EPISODE,
        _INDEX,
        ColumnSpec("params", _Type.JSON, nullable=True),
        ColumnSpec("repeat", _Type.INT64, nullable=True),
        ColumnSpec("env_config", _Type.JSON, nullable=True),
        ColumnSpec("metrics", _Type.JSON, nullable=True),
        ColumnSpec("win", _Type.BOOL, nullable=True),
        ColumnSpec("team_ranking", _Type.INT64_LIST, nullable=True),
    ),
    order=("stream", "episode", "index"),
    has_one_row_per_message=True,
)
_STARTS = TableSpec(
    "starts",
    (
        _STREAM,
        _EPISODE,
        _INDEX,
        ColumnSpec("seed", _Type.UINT64, nullable=True),
        ColumnSpec("options", _Type.JSON, nullable=True),
        ColumnSpec("generator", _Type.JSON, nullable=True),
        ColumnSpec("left_out", _Type.TEXT_LIST),
    ),
    order=("stream", "episode", "index"),
    has_one_row_per_message=True,
)
_MESSAGES = TableSpec(
    "messages",
    (
        _STREAM,
        _EPISODE,
        ColumnSpec("t", _Type.INT64, least=0, rises=True),
        replace(_INDEX, least=0),
        ColumnSpec("sender", _Type.ID, repeats=True),
        ColumnSpec("receiver", _Type.ID),
        ColumnSpec("payload", _Type.JSON, nullable=True),
        ColumnSpec("payload_type", _Type.TEXT, nullable=True, repeats=True, is_added=True),
    ),
    order=("stream", "episode", "t", "index"),
    in_header=("stream",),
)
_METRICS = TableSpec(
    "metrics",
    (
        _NAME,
        _STEP,
        ColumnSpec("value", _Type.FLOAT64),
        _TIME,
        ColumnSpec("nth", _Type.INT64, nullable=True, least=-1, is_internal=True, is_added=True),
    ),
    order=("name", "step", "time"),
)
_QTABLES = TableSpec(
    "qtables",
    (
        _AGENT,
        ColumnSpec("version", _Type.INT64, is_searched=True),
        _STEP,
        ColumnSpec("saved_at", _Type.TIME),
        replace(_INDEX, nullable=True),
        ColumnSpec("state", _Type.JSON, nullable=True),
        ColumnSpec("actions", _Type.TEXT_LIST, nullable=True),
        ColumnSpec("values", _Type.FLOAT64_LIST),
        ColumnSpec("form", _Type.JSON, nullable=True, repeats=True),
        ColumnSpec("exact", _Type.JSON, nullable=True),
        ColumnSpec("states", _Type.INT64),
        ColumnSpec("chunk", _Type.INT64),
        ColumnSpec("checksum", _Type.UINT32),
        ColumnSpec("at_own_count", _Type.BOOL, is_internal=True, is_added=True),
    ),
    order=("agent", "saved_at", "writer", "version", "index"),
    in_header=("agent", "version", "step", "saved_at", "states", "chunk", "checksum", "at_own_count"),
    derived=("index", "actions"),
    renamed={"qtables": "qtable_chunks", "saved_at": "saved_at_micros", "chunk": "first"},
)
_FILE = ColumnSpec("file", _Type.INT64, rises=True, is_searched=True)
_SIZE = ColumnSpec("size", _Type.INT64)
_FILES = TableSpec(
    "files",
    (
        _FILE,
        _NAME,
        ColumnSpec("kind", _Type.TEXT, repeats=True),
        _STEP,
        ColumnSpec("saved_at", _Type.TIME),
        _SIZE,
        ColumnSpec("sha256", _Type.TEXT),
        ColumnSpec("details", _Type.JSON, nullable=True),
        ColumnSpec("stream", _Type.TEXT, nullable=True, repeats=True),
        ColumnSpec("episode", _Type.INT64, nullable=True),
        ColumnSpec("at_own_count", _Type.BOOL, is_internal=True),
    ),
    order=("name", "step", "saved_at", "writer", "file"),
    has_one_row_per_message=True,
    renamed={"saved_at": "saved_at_micros"},
)
_FILE_CHUNKS = TableSpec(
    "file_chunks",
    (_FILE, ColumnSpec("offset", _Type.INT64), _SIZE, ColumnSpec("data", _Type.BYTES)),
    order=("writer", "file", "offset"),
    has_one_row_per_message=True,
)
_CLOCK = TableSpec(
    "clock",
    (
        _TIME,
        ColumnSpec("before", _Type.INT64),
        _STEP,
        ColumnSpec("cause", _Type.TEXT, words=CLOCK_CAUSES),
        ColumnSpec("sets", _Type.INT64, least=0),
    ),
    is_internal=True,
)
_AMENDMENTS = TableSpec(
    "amendments",
    (
        _STREAM,
        ColumnSpec("autoreset", _Type.TEXT, nullable=True, words=AUTORESET_MODES),
        ColumnSpec("transformed", _Type.BOOL, nullable=True),
        ColumnSpec("truncated_episode", _Type.INT64, nullable=True),
        ColumnSpec("withdraws_scores", _Type.BOOL, nullable=True),
    ),
    is_internal=True,
    has_one_row_per_message=True,
)

_ALL = (
    *(_STEPS, _FINALS, _EPISODES, _STREAMS, _ANNOTATIONS, _MESSAGES, _METRICS, _QTABLES, _FILES, _FILE_CHUNKS),
    *(_STARTS, _CLOCK, _AMENDMENTS),
)
SPECS = {table.name: table for table in _ALL}
STORED_TABLES = tuple(SPECS)
TABLES = tuple(name for name, table in SPECS.items() if not table.is_internal)  # those that users read


def _names_of(*types: ColumnType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for table in SPECS.values() for name in table.names_of(*types)))


VALUE_COLUMNS = _names_of(_Type.OBSERVATION, _Type.VALUE, _Type.INFO)
INFO_COLUMNS = _names_of(_Type.INFO)
ID_COLUMNS = _names_of(_Type.ID)
TIME_COLUMNS = _names_of(_Type.TIME)

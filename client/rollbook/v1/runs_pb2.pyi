from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
END_EXITED: End
END_FAILED: End
END_FINISHED: End
END_LOST: End
END_UNSPECIFIED: End
RUN_STATE_DAMAGED: RunState
RUN_STATE_EXITED: RunState
RUN_STATE_FAILED: RunState
RUN_STATE_FINISHED: RunState
RUN_STATE_LOST: RunState
RUN_STATE_RUNNING: RunState
RUN_STATE_UNSPECIFIED: RunState

class ConfigUpdate(_message.Message):
    __slots__ = ["time_micros", "values"]
    TIME_MICROS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    time_micros: int
    values: str
    def __init__(self, time_micros: _Optional[int] = ..., values: _Optional[str] = ...) -> None: ...

class ConfigUpdates(_message.Message):
    __slots__ = ["updates"]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[ConfigUpdate]
    def __init__(self, updates: _Optional[_Iterable[_Union[ConfigUpdate, _Mapping]]] = ...) -> None: ...

class Edit(_message.Message):
    __slots__ = ["edited_at_micros", "group", "inits", "name", "notes", "tags"]
    EDITED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    INITS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    edited_at_micros: int
    group: str
    inits: _containers.RepeatedScalarFieldContainer[str]
    name: str
    notes: str
    tags: Tags
    def __init__(self, name: _Optional[str] = ..., group: _Optional[str] = ..., tags: _Optional[_Union[Tags, _Mapping]] = ..., notes: _Optional[str] = ..., edited_at_micros: _Optional[int] = ..., inits: _Optional[_Iterable[str]] = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ["detail", "first", "last", "reason", "streams"]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    detail: str
    first: int
    last: int
    reason: str
    streams: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, first: _Optional[int] = ..., last: _Optional[int] = ..., reason: _Optional[str] = ..., detail: _Optional[str] = ..., streams: _Optional[_Iterable[str]] = ...) -> None: ...

class Pages(_message.Message):
    __slots__ = ["count", "deleted_through", "lost", "replaced_through", "rows", "size_bytes"]
    class DeletedThroughEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LostEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class RowsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SizeBytesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DELETED_THROUGH_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    REPLACED_THROUGH_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    count: int
    deleted_through: _containers.ScalarMap[str, int]
    lost: _containers.ScalarMap[str, int]
    replaced_through: int
    rows: _containers.ScalarMap[str, int]
    size_bytes: _containers.ScalarMap[str, int]
    def __init__(self, count: _Optional[int] = ..., rows: _Optional[_Mapping[str, int]] = ..., size_bytes: _Optional[_Mapping[str, int]] = ..., lost: _Optional[_Mapping[str, int]] = ..., deleted_through: _Optional[_Mapping[str, int]] = ..., replaced_through: _Optional[int] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ["crc32", "max_episode", "max_file", "min_episode", "min_file", "path", "qtables", "rows", "size_bytes", "table"]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    MAX_EPISODE_FIELD_NUMBER: _ClassVar[int]
    MAX_FILE_FIELD_NUMBER: _ClassVar[int]
    MIN_EPISODE_FIELD_NUMBER: _ClassVar[int]
    MIN_FILE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    QTABLES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    crc32: int
    max_episode: int
    max_file: int
    min_episode: int
    min_file: int
    path: str
    qtables: _containers.RepeatedCompositeFieldContainer[QTableShare]
    rows: int
    size_bytes: int
    table: str
    def __init__(self, table: _Optional[str] = ..., path: _Optional[str] = ..., rows: _Optional[int] = ..., size_bytes: _Optional[int] = ..., crc32: _Optional[int] = ..., min_episode: _Optional[int] = ..., max_episode: _Optional[int] = ..., qtables: _Optional[_Iterable[_Union[QTableShare, _Mapping]]] = ..., min_file: _Optional[int] = ..., max_file: _Optional[int] = ...) -> None: ...

class QTableShare(_message.Message):
    __slots__ = ["agent", "at_own_count", "has_first", "rows", "saved_at", "states", "step", "version"]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    AT_OWN_COUNT_FIELD_NUMBER: _ClassVar[int]
    HAS_FIRST_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SAVED_AT_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    agent: str
    at_own_count: bool
    has_first: bool
    rows: int
    saved_at: int
    states: int
    step: int
    version: int
    def __init__(self, agent: _Optional[str] = ..., version: _Optional[int] = ..., step: _Optional[int] = ..., saved_at: _Optional[int] = ..., states: _Optional[int] = ..., at_own_count: bool = ..., rows: _Optional[int] = ..., has_first: bool = ...) -> None: ...

class Results(_message.Message):
    __slots__ = ["env", "metrics", "phase", "problem", "score", "transformed"]
    class MetricsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ENV_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    TRANSFORMED_FIELD_NUMBER: _ClassVar[int]
    env: str
    metrics: _containers.ScalarMap[str, float]
    phase: str
    problem: str
    score: float
    transformed: bool
    def __init__(self, score: _Optional[float] = ..., phase: _Optional[str] = ..., env: _Optional[str] = ..., transformed: bool = ..., metrics: _Optional[_Mapping[str, float]] = ..., problem: _Optional[str] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ["changed_keys", "config", "damage", "down_micros", "dropped", "edited_at_micros", "ended_at_micros", "episodes", "group", "heard_at_micros", "id", "name", "notes", "project", "results", "size_bytes", "started_at_micros", "state", "steps", "tags", "user", "writer_count", "writers"]
    class DroppedEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CHANGED_KEYS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    DOWN_MICROS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    EDITED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    HEARD_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    WRITER_COUNT_FIELD_NUMBER: _ClassVar[int]
    changed_keys: _containers.RepeatedScalarFieldContainer[str]
    config: str
    damage: str
    down_micros: int
    dropped: _containers.ScalarMap[str, int]
    edited_at_micros: int
    ended_at_micros: int
    episodes: int
    group: str
    heard_at_micros: int
    id: str
    name: str
    notes: str
    project: str
    results: Results
    size_bytes: int
    started_at_micros: int
    state: RunState
    steps: int
    tags: _containers.RepeatedScalarFieldContainer[str]
    user: str
    writer_count: int
    writers: _containers.RepeatedCompositeFieldContainer[Writer]
    def __init__(self, project: _Optional[str] = ..., id: _Optional[str] = ..., name: _Optional[str] = ..., group: _Optional[str] = ..., user: _Optional[str] = ..., config: _Optional[str] = ..., state: _Optional[_Union[RunState, str]] = ..., started_at_micros: _Optional[int] = ..., ended_at_micros: _Optional[int] = ..., heard_at_micros: _Optional[int] = ..., dropped: _Optional[_Mapping[str, int]] = ..., steps: _Optional[int] = ..., episodes: _Optional[int] = ..., size_bytes: _Optional[int] = ..., writers: _Optional[_Iterable[_Union[Writer, _Mapping]]] = ..., writer_count: _Optional[int] = ..., damage: _Optional[str] = ..., results: _Optional[_Union[Results, _Mapping]] = ..., tags: _Optional[_Iterable[str]] = ..., notes: _Optional[str] = ..., edited_at_micros: _Optional[int] = ..., down_micros: _Optional[int] = ..., changed_keys: _Optional[_Iterable[str]] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ["last", "phase", "stale_seconds"]
    LAST_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STALE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    last: float
    phase: str
    stale_seconds: float
    def __init__(self, phase: _Optional[str] = ..., last: _Optional[float] = ..., stale_seconds: _Optional[float] = ...) -> None: ...

class Tags(_message.Message):
    __slots__ = ["values"]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, values: _Optional[_Iterable[str]] = ...) -> None: ...

class Tombstone(_message.Message):
    __slots__ = ["deleted_at_micros", "project", "run", "writers"]
    DELETED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    deleted_at_micros: int
    project: str
    run: str
    writers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, project: _Optional[str] = ..., run: _Optional[str] = ..., deleted_at_micros: _Optional[int] = ..., writers: _Optional[_Iterable[str]] = ...) -> None: ...

class Writer(_message.Message):
    __slots__ = ["config", "first_step", "git_commit", "group", "host", "id", "name", "notes", "owner", "parent", "project", "resume_step", "run", "run_user", "skew_micros", "started_at_micros", "tags", "unpickled_at_micros", "user", "versions"]
    class VersionsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    GIT_COMMIT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    RESUME_STEP_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    RUN_USER_FIELD_NUMBER: _ClassVar[int]
    SKEW_MICROS_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    UNPICKLED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    config: str
    first_step: int
    git_commit: str
    group: str
    host: str
    id: str
    name: str
    notes: str
    owner: str
    parent: str
    project: str
    resume_step: int
    run: str
    run_user: str
    skew_micros: int
    started_at_micros: int
    tags: _containers.RepeatedScalarFieldContainer[str]
    unpickled_at_micros: int
    user: str
    versions: _containers.ScalarMap[str, str]
    def __init__(self, id: _Optional[str] = ..., project: _Optional[str] = ..., run: _Optional[str] = ..., name: _Optional[str] = ..., group: _Optional[str] = ..., config: _Optional[str] = ..., started_at_micros: _Optional[int] = ..., resume_step: _Optional[int] = ..., parent: _Optional[str] = ..., user: _Optional[str] = ..., host: _Optional[str] = ..., git_commit: _Optional[str] = ..., versions: _Optional[_Mapping[str, str]] = ..., first_step: _Optional[int] = ..., unpickled_at_micros: _Optional[int] = ..., skew_micros: _Optional[int] = ..., owner: _Optional[str] = ..., run_user: _Optional[str] = ..., tags: _Optional[_Iterable[str]] = ..., notes: _Optional[str] = ...) -> None: ...

class WriterRecord(_message.Message):
    __slots__ = ["config_updates", "deleted_tables", "due_at_micros", "flushed", "has_placeholder", "heard_at_micros", "journal", "losses", "owner", "pages", "parts", "status", "streams", "writer"]
    CONFIG_UPDATES_FIELD_NUMBER: _ClassVar[int]
    DELETED_TABLES_FIELD_NUMBER: _ClassVar[int]
    DUE_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    HAS_PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    HEARD_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    config_updates: _containers.RepeatedCompositeFieldContainer[ConfigUpdate]
    deleted_tables: _containers.RepeatedScalarFieldContainer[str]
    due_at_micros: int
    flushed: int
    has_placeholder: bool
    heard_at_micros: int
    journal: str
    losses: _containers.RepeatedCompositeFieldContainer[Loss]
    owner: str
    pages: Pages
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    status: WriterStatus
    streams: _containers.RepeatedScalarFieldContainer[str]
    writer: Writer
    def __init__(self, writer: _Optional[_Union[Writer, _Mapping]] = ..., journal: _Optional[str] = ..., flushed: _Optional[int] = ..., status: _Optional[_Union[WriterStatus, _Mapping]] = ..., heard_at_micros: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., losses: _Optional[_Iterable[_Union[Loss, _Mapping]]] = ..., deleted_tables: _Optional[_Iterable[str]] = ..., owner: _Optional[str] = ..., due_at_micros: _Optional[int] = ..., streams: _Optional[_Iterable[str]] = ..., has_placeholder: bool = ..., pages: _Optional[_Union[Pages, _Mapping]] = ..., config_updates: _Optional[_Iterable[_Union[ConfigUpdate, _Mapping]]] = ...) -> None: ...

class WriterStatus(_message.Message):
    __slots__ = ["clock", "config_batch", "dropped", "end", "episodes", "logged_until", "recorded_at_micros", "skew_micros", "steps", "time_micros", "trained_at_micros"]
    class DroppedEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    CONFIG_BATCH_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    LOGGED_UNTIL_FIELD_NUMBER: _ClassVar[int]
    RECORDED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    SKEW_MICROS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TIME_MICROS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    clock: int
    config_batch: int
    dropped: _containers.ScalarMap[str, int]
    end: End
    episodes: int
    logged_until: int
    recorded_at_micros: int
    skew_micros: int
    steps: int
    time_micros: int
    trained_at_micros: int
    def __init__(self, time_micros: _Optional[int] = ..., recorded_at_micros: _Optional[int] = ..., clock: _Optional[int] = ..., steps: _Optional[int] = ..., episodes: _Optional[int] = ..., dropped: _Optional[_Mapping[str, int]] = ..., end: _Optional[_Union[End, str]] = ..., skew_micros: _Optional[int] = ..., trained_at_micros: _Optional[int] = ..., logged_until: _Optional[int] = ..., config_batch: _Optional[int] = ...) -> None: ...

class End(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class RunState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

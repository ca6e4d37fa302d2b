from rollbook.v1 import clock_pb2 as _clock_pb2
from rollbook.v1 import files_pb2 as _files_pb2
from rollbook.v1 import metrics_pb2 as _metrics_pb2
from rollbook.v1 import qtables_pb2 as _qtables_pb2
from rollbook.v1 import replicas_pb2 as _replicas_pb2
from rollbook.v1 import rollouts_pb2 as _rollouts_pb2
from rollbook.v1 import runs_pb2 as _runs_pb2
from rollbook.v1 import steps_pb2 as _steps_pb2
from rollbook.v1 import tokens_pb2 as _tokens_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AbandonRequest(_message.Message):
    __slots__ = ["journal"]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    journal: str
    def __init__(self, journal: _Optional[str] = ...) -> None: ...

class AbandonResponse(_message.Message):
    __slots__ = ["replica", "writers"]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    replica: _replicas_pb2.Replica
    writers: int
    def __init__(self, replica: _Optional[_Union[_replicas_pb2.Replica, _Mapping]] = ..., writers: _Optional[int] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ["number", "refusal", "undeclared"]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    UNDECLARED_FIELD_NUMBER: _ClassVar[int]
    number: int
    refusal: str
    undeclared: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, number: _Optional[int] = ..., refusal: _Optional[str] = ..., undeclared: _Optional[_Iterable[str]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ["amendments", "annotations", "clock", "config_updates", "episodes", "file_chunks", "files", "finals", "messages", "metrics", "number", "qtable_chunks", "starts", "status", "steps", "streams"]
    AMENDMENTS_FIELD_NUMBER: _ClassVar[int]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    CONFIG_UPDATES_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    FILE_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    FINALS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    QTABLE_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    amendments: _containers.RepeatedCompositeFieldContainer[_rollouts_pb2.Amendment]
    annotations: _containers.RepeatedCompositeFieldContainer[_rollouts_pb2.Annotation]
    clock: _containers.RepeatedCompositeFieldContainer[_clock_pb2.ClockSamples]
    config_updates: _runs_pb2.ConfigUpdates
    episodes: _containers.RepeatedCompositeFieldContainer[_rollouts_pb2.Episodes]
    file_chunks: _containers.RepeatedCompositeFieldContainer[_files_pb2.FileChunk]
    files: _containers.RepeatedCompositeFieldContainer[_files_pb2.FileVersion]
    finals: _containers.RepeatedCompositeFieldContainer[_steps_pb2.Finals]
    messages: _containers.RepeatedCompositeFieldContainer[_steps_pb2.Messages]
    metrics: _containers.RepeatedCompositeFieldContainer[_metrics_pb2.Metrics]
    number: int
    qtable_chunks: _containers.RepeatedCompositeFieldContainer[_qtables_pb2.QTableChunk]
    starts: _containers.RepeatedCompositeFieldContainer[_rollouts_pb2.Start]
    status: _runs_pb2.WriterStatus
    steps: _containers.RepeatedCompositeFieldContainer[_steps_pb2.Steps]
    streams: _containers.RepeatedCompositeFieldContainer[_steps_pb2.Stream]
    def __init__(self, number: _Optional[int] = ..., status: _Optional[_Union[_runs_pb2.WriterStatus, _Mapping]] = ..., streams: _Optional[_Iterable[_Union[_steps_pb2.Stream, _Mapping]]] = ..., steps: _Optional[_Iterable[_Union[_steps_pb2.Steps, _Mapping]]] = ..., finals: _Optional[_Iterable[_Union[_steps_pb2.Finals, _Mapping]]] = ..., episodes: _Optional[_Iterable[_Union[_rollouts_pb2.Episodes, _Mapping]]] = ..., annotations: _Optional[_Iterable[_Union[_rollouts_pb2.Annotation, _Mapping]]] = ..., messages: _Optional[_Iterable[_Union[_steps_pb2.Messages, _Mapping]]] = ..., metrics: _Optional[_Iterable[_Union[_metrics_pb2.Metrics, _Mapping]]] = ..., qtable_chunks: _Optional[_Iterable[_Union[_qtables_pb2.QTableChunk, _Mapping]]] = ..., file_chunks: _Optional[_Iterable[_Union[_files_pb2.FileChunk, _Mapping]]] = ..., files: _Optional[_Iterable[_Union[_files_pb2.FileVersion, _Mapping]]] = ..., clock: _Optional[_Iterable[_Union[_clock_pb2.ClockSamples, _Mapping]]] = ..., amendments: _Optional[_Iterable[_Union[_rollouts_pb2.Amendment, _Mapping]]] = ..., starts: _Optional[_Iterable[_Union[_rollouts_pb2.Start, _Mapping]]] = ..., config_updates: _Optional[_Union[_runs_pb2.ConfigUpdates, _Mapping]] = ...) -> None: ...

class CreateTokenRequest(_message.Message):
    __slots__ = ["token"]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    token: _tokens_pb2.Token
    def __init__(self, token: _Optional[_Union[_tokens_pb2.Token, _Mapping]] = ...) -> None: ...

class CreateTokenResponse(_message.Message):
    __slots__ = ["secret"]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    secret: str
    def __init__(self, secret: _Optional[str] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ["dry_run", "run", "table", "writers"]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    dry_run: bool
    run: RunKey
    table: str
    writers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, run: _Optional[_Union[RunKey, _Mapping]] = ..., table: _Optional[str] = ..., dry_run: bool = ..., writers: _Optional[_Iterable[str]] = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ["files", "size_bytes", "writers_skipped"]
    FILES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITERS_SKIPPED_FIELD_NUMBER: _ClassVar[int]
    files: int
    size_bytes: int
    writers_skipped: int
    def __init__(self, files: _Optional[int] = ..., size_bytes: _Optional[int] = ..., writers_skipped: _Optional[int] = ...) -> None: ...

class EditRequest(_message.Message):
    __slots__ = ["edit", "run"]
    EDIT_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    edit: _runs_pb2.Edit
    run: RunKey
    def __init__(self, run: _Optional[_Union[RunKey, _Mapping]] = ..., edit: _Optional[_Union[_runs_pb2.Edit, _Mapping]] = ...) -> None: ...

class EditResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Filter(_message.Message):
    __slots__ = ["any_of", "column", "start", "stop"]
    ANY_OF_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    any_of: str
    column: str
    start: str
    stop: str
    def __init__(self, column: _Optional[str] = ..., any_of: _Optional[str] = ..., start: _Optional[str] = ..., stop: _Optional[str] = ...) -> None: ...

class Flushed(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Hello(_message.Message):
    __slots__ = ["acknowledged", "first_contact", "hears_turned_away", "journal", "place", "time_micros", "writer"]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    FIRST_CONTACT_FIELD_NUMBER: _ClassVar[int]
    HEARS_TURNED_AWAY_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    TIME_MICROS_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    acknowledged: int
    first_contact: bool
    hears_turned_away: bool
    journal: str
    place: str
    time_micros: int
    writer: _runs_pb2.Writer
    def __init__(self, writer: _Optional[_Union[_runs_pb2.Writer, _Mapping]] = ..., acknowledged: _Optional[int] = ..., journal: _Optional[str] = ..., first_contact: bool = ..., time_micros: _Optional[int] = ..., hears_turned_away: bool = ..., place: _Optional[str] = ...) -> None: ...

class ListReplicasRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListReplicasResponse(_message.Message):
    __slots__ = ["problem", "replica"]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    problem: str
    replica: _replicas_pb2.Replica
    def __init__(self, replica: _Optional[_Union[_replicas_pb2.Replica, _Mapping]] = ..., problem: _Optional[str] = ...) -> None: ...

class ListRunsRequest(_message.Message):
    __slots__ = ["ids", "names", "newest", "only_running", "project", "run", "scoring", "takes_groups"]
    IDS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    ONLY_RUNNING_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    TAKES_GROUPS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    names: _containers.RepeatedScalarFieldContainer[str]
    newest: int
    only_running: bool
    project: str
    run: str
    scoring: _runs_pb2.Scoring
    takes_groups: bool
    def __init__(self, project: _Optional[str] = ..., run: _Optional[str] = ..., ids: _Optional[_Iterable[str]] = ..., names: _Optional[_Iterable[str]] = ..., only_running: bool = ..., newest: _Optional[int] = ..., scoring: _Optional[_Union[_runs_pb2.Scoring, _Mapping]] = ..., takes_groups: bool = ...) -> None: ...

class ListRunsResponse(_message.Message):
    __slots__ = ["more_runs", "more_writers", "run", "run_counts"]
    class RunCountsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MORE_RUNS_FIELD_NUMBER: _ClassVar[int]
    MORE_WRITERS_FIELD_NUMBER: _ClassVar[int]
    RUN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    more_runs: _containers.RepeatedCompositeFieldContainer[_runs_pb2.Run]
    more_writers: _containers.RepeatedCompositeFieldContainer[_runs_pb2.Writer]
    run: _runs_pb2.Run
    run_counts: _containers.ScalarMap[str, int]
    def __init__(self, run: _Optional[_Union[_runs_pb2.Run, _Mapping]] = ..., more_runs: _Optional[_Iterable[_Union[_runs_pb2.Run, _Mapping]]] = ..., more_writers: _Optional[_Iterable[_Union[_runs_pb2.Writer, _Mapping]]] = ..., run_counts: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ListTokensRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListTokensResponse(_message.Message):
    __slots__ = ["token"]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    token: _tokens_pb2.Token
    def __init__(self, token: _Optional[_Union[_tokens_pb2.Token, _Mapping]] = ...) -> None: ...

class ReadJournalRequest(_message.Message):
    __slots__ = ["runs", "tables", "whole"]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[RunKey]
    tables: _containers.RepeatedScalarFieldContainer[str]
    whole: bool
    def __init__(self, runs: _Optional[_Iterable[_Union[RunKey, _Mapping]]] = ..., whole: bool = ..., tables: _Optional[_Iterable[str]] = ...) -> None: ...

class ReadJournalResponse(_message.Message):
    __slots__ = ["data", "folder", "segment", "size_bytes", "unwritten"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    folder: str
    segment: str
    size_bytes: int
    unwritten: _runs_pb2.WriterRecord
    def __init__(self, folder: _Optional[str] = ..., segment: _Optional[str] = ..., data: _Optional[bytes] = ..., unwritten: _Optional[_Union[_runs_pb2.WriterRecord, _Mapping]] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class RecordRequest(_message.Message):
    __slots__ = ["batch", "hello", "next_bytes"]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    NEXT_BYTES_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    hello: Hello
    next_bytes: int
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., next_bytes: _Optional[int] = ...) -> None: ...

class RecordResponse(_message.Message):
    __slots__ = ["ack", "flushed", "store_time", "turned_away", "welcome"]
    ACK_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    STORE_TIME_FIELD_NUMBER: _ClassVar[int]
    TURNED_AWAY_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ack: Ack
    flushed: Flushed
    store_time: StoreTime
    turned_away: TurnedAway
    welcome: Welcome
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., ack: _Optional[_Union[Ack, _Mapping]] = ..., flushed: _Optional[_Union[Flushed, _Mapping]] = ..., store_time: _Optional[_Union[StoreTime, _Mapping]] = ..., turned_away: _Optional[_Union[TurnedAway, _Mapping]] = ...) -> None: ...

class RevokeTokenRequest(_message.Message):
    __slots__ = ["name"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class RevokeTokenResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class RunKey(_message.Message):
    __slots__ = ["id", "project"]
    ID_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    id: str
    project: str
    def __init__(self, project: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ["as_recorded", "columns", "filters", "runs", "superseded", "table"]
    AS_RECORDED_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    as_recorded: bool
    columns: _containers.RepeatedScalarFieldContainer[str]
    filters: _containers.RepeatedCompositeFieldContainer[Filter]
    runs: _containers.RepeatedCompositeFieldContainer[RunKey]
    superseded: bool
    table: str
    def __init__(self, runs: _Optional[_Iterable[_Union[RunKey, _Mapping]]] = ..., table: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., filters: _Optional[_Iterable[_Union[Filter, _Mapping]]] = ..., superseded: bool = ..., as_recorded: bool = ...) -> None: ...

class ScanResponse(_message.Message):
    __slots__ = ["arrow", "ends_piece"]
    ARROW_FIELD_NUMBER: _ClassVar[int]
    ENDS_PIECE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    ends_piece: bool
    def __init__(self, arrow: _Optional[bytes] = ..., ends_piece: bool = ...) -> None: ...

class StoreTime(_message.Message):
    __slots__ = ["time_micros"]
    TIME_MICROS_FIELD_NUMBER: _ClassVar[int]
    time_micros: int
    def __init__(self, time_micros: _Optional[int] = ...) -> None: ...

class TurnedAway(_message.Message):
    __slots__ = ["reason", "writer"]
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    REASON_FIELD_NUMBER: _ClassVar[int]
    REASON_RUN_DELETED: TurnedAway.Reason
    REASON_RUN_ENDED: TurnedAway.Reason
    REASON_UNSPECIFIED: TurnedAway.Reason
    WRITER_FIELD_NUMBER: _ClassVar[int]
    reason: TurnedAway.Reason
    writer: str
    def __init__(self, writer: _Optional[str] = ..., reason: _Optional[_Union[TurnedAway.Reason, str]] = ...) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ["run"]
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: RunKey
    def __init__(self, run: _Optional[_Union[RunKey, _Mapping]] = ...) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ["detail", "kind", "writer"]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    detail: str
    kind: str
    writer: str
    def __init__(self, kind: _Optional[str] = ..., writer: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ["ended", "fields", "journal", "next", "place"]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    ended: bool
    fields: _containers.RepeatedScalarFieldContainer[str]
    journal: str
    next: int
    place: str
    def __init__(self, next: _Optional[int] = ..., ended: bool = ..., journal: _Optional[str] = ..., fields: _Optional[_Iterable[str]] = ..., place: _Optional[str] = ...) -> None: ...

from rollbook.v1 import columns_pb2 as _columns_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Finals(_message.Message):
    __slots__ = ["agent", "episode", "life", "obs", "rows", "stream"]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    LIFE_FIELD_NUMBER: _ClassVar[int]
    OBS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    agent: _columns_pb2.Column
    episode: _columns_pb2.Column
    life: _columns_pb2.Column
    obs: _columns_pb2.Column
    rows: int
    stream: str
    def __init__(self, stream: _Optional[str] = ..., rows: _Optional[int] = ..., episode: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., agent: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., life: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., obs: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ...) -> None: ...

class Messages(_message.Message):
    __slots__ = ["episode", "index", "payload", "payload_type", "receiver", "rows", "sender", "stream", "t"]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_TYPE_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    T_FIELD_NUMBER: _ClassVar[int]
    episode: _columns_pb2.Column
    index: _columns_pb2.Column
    payload: _columns_pb2.Column
    payload_type: _columns_pb2.Column
    receiver: _columns_pb2.Column
    rows: int
    sender: _columns_pb2.Column
    stream: str
    t: _columns_pb2.Column
    def __init__(self, stream: _Optional[str] = ..., rows: _Optional[int] = ..., episode: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., t: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., index: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., sender: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., receiver: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., payload: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., payload_type: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ...) -> None: ...

class Spans(_message.Message):
    __slots__ = ["agent", "count", "episode", "lane", "life", "rows", "t"]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    LIFE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    T_FIELD_NUMBER: _ClassVar[int]
    agent: _columns_pb2.Column
    count: int
    episode: _columns_pb2.Column
    lane: _columns_pb2.Column
    life: _columns_pb2.Column
    rows: _columns_pb2.Column
    t: _columns_pb2.Column
    def __init__(self, count: _Optional[int] = ..., episode: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., lane: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., agent: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., life: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., t: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., rows: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ...) -> None: ...

class Steps(_message.Message):
    __slots__ = ["action", "extras", "info", "obs", "phase", "reward", "reward_vector", "rows", "spans", "stage", "stream", "terminated", "truncated"]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    OBS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    REWARD_VECTOR_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    action: _columns_pb2.Column
    extras: _columns_pb2.Column
    info: _columns_pb2.Column
    obs: _columns_pb2.Column
    phase: str
    reward: _columns_pb2.Column
    reward_vector: _columns_pb2.Column
    rows: int
    spans: Spans
    stage: _columns_pb2.Column
    stream: str
    terminated: _columns_pb2.Column
    truncated: _columns_pb2.Column
    def __init__(self, stream: _Optional[str] = ..., phase: _Optional[str] = ..., rows: _Optional[int] = ..., spans: _Optional[_Union[Spans, _Mapping]] = ..., stage: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., obs: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., action: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., reward: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., terminated: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., truncated: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., info: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., extras: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., reward_vector: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ...) -> None: ...

class Stream(_message.Message):
    __slots__ = ["action_space", "autoreset", "created_at_micros", "env_id", "id", "lanes", "name", "observation_space", "phase", "sample", "spec", "teams", "transformed", "wrappers"]
    ACTION_SPACE_FIELD_NUMBER: _ClassVar[int]
    AUTORESET_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    ENV_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_SPACE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    TEAMS_FIELD_NUMBER: _ClassVar[int]
    TRANSFORMED_FIELD_NUMBER: _ClassVar[int]
    WRAPPERS_FIELD_NUMBER: _ClassVar[int]
    action_space: str
    autoreset: str
    created_at_micros: int
    env_id: str
    id: str
    lanes: int
    name: str
    observation_space: str
    phase: str
    sample: float
    spec: str
    teams: _containers.RepeatedScalarFieldContainer[str]
    transformed: bool
    wrappers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., phase: _Optional[str] = ..., env_id: _Optional[str] = ..., wrappers: _Optional[_Iterable[str]] = ..., observation_space: _Optional[str] = ..., action_space: _Optional[str] = ..., lanes: _Optional[int] = ..., sample: _Optional[float] = ..., teams: _Optional[_Iterable[str]] = ..., created_at_micros: _Optional[int] = ..., autoreset: _Optional[str] = ..., transformed: bool = ..., spec: _Optional[str] = ...) -> None: ...

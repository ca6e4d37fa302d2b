from rollbook.v1 import columns_pb2 as _columns_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Amendment(_message.Message):
    __slots__ = ["autoreset", "stream", "transformed", "truncated_episode", "withdraws_scores"]
    AUTORESET_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TRANSFORMED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_EPISODE_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWS_SCORES_FIELD_NUMBER: _ClassVar[int]
    autoreset: str
    stream: str
    transformed: bool
    truncated_episode: int
    withdraws_scores: bool
    def __init__(self, stream: _Optional[str] = ..., autoreset: _Optional[str] = ..., transformed: bool = ..., truncated_episode: _Optional[int] = ..., withdraws_scores: bool = ...) -> None: ...

class Annotation(_message.Message):
    __slots__ = ["env_config", "episode", "index", "metrics", "params", "repeat", "stream", "team_ranking", "win"]
    ENV_CONFIG_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TEAM_RANKING_FIELD_NUMBER: _ClassVar[int]
    WIN_FIELD_NUMBER: _ClassVar[int]
    env_config: str
    episode: int
    index: int
    metrics: str
    params: str
    repeat: int
    stream: str
    team_ranking: _containers.RepeatedScalarFieldContainer[int]
    win: bool
    def __init__(self, stream: _Optional[str] = ..., episode: _Optional[int] = ..., index: _Optional[int] = ..., params: _Optional[str] = ..., repeat: _Optional[int] = ..., env_config: _Optional[str] = ..., metrics: _Optional[str] = ..., win: bool = ..., team_ranking: _Optional[_Iterable[int]] = ...) -> None: ...

class Episodes(_message.Message):
    __slots__ = ["agent", "ended_at", "episode", "game", "has_steps", "info_sums", "lane", "length", "life", "outcome", "phase", "rank", "raw_length", "raw_reward", "reset_info", "rows", "seed", "started_at", "step", "stream", "team", "total_reward", "total_reward_vector", "win"]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    GAME_FIELD_NUMBER: _ClassVar[int]
    HAS_STEPS_FIELD_NUMBER: _ClassVar[int]
    INFO_SUMS_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    LIFE_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    RAW_LENGTH_FIELD_NUMBER: _ClassVar[int]
    RAW_REWARD_FIELD_NUMBER: _ClassVar[int]
    RESET_INFO_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    TOTAL_REWARD_FIELD_NUMBER: _ClassVar[int]
    TOTAL_REWARD_VECTOR_FIELD_NUMBER: _ClassVar[int]
    WIN_FIELD_NUMBER: _ClassVar[int]
    agent: _columns_pb2.Column
    ended_at: _columns_pb2.Column
    episode: _columns_pb2.Column
    game: _columns_pb2.Column
    has_steps: _columns_pb2.Column
    info_sums: _columns_pb2.Column
    lane: _columns_pb2.Column
    length: _columns_pb2.Column
    life: _columns_pb2.Column
    outcome: _columns_pb2.Column
    phase: str
    rank: _columns_pb2.Column
    raw_length: _columns_pb2.Column
    raw_reward: _columns_pb2.Column
    reset_info: _columns_pb2.Column
    rows: int
    seed: _columns_pb2.Column
    started_at: _columns_pb2.Column
    step: _columns_pb2.Column
    stream: str
    team: _columns_pb2.Column
    total_reward: _columns_pb2.Column
    total_reward_vector: _columns_pb2.Column
    win: _columns_pb2.Column
    def __init__(self, stream: _Optional[str] = ..., phase: _Optional[str] = ..., rows: _Optional[int] = ..., episode: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., lane: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., agent: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., life: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., team: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., total_reward: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., length: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., raw_reward: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., raw_length: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., outcome: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., seed: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., win: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., rank: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., info_sums: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., reset_info: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., has_steps: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., step: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., started_at: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., ended_at: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., game: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., total_reward_vector: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ["episode", "generator", "index", "left_out", "options", "seed", "stream"]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    GENERATOR_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    episode: int
    generator: str
    index: int
    left_out: _containers.RepeatedScalarFieldContainer[str]
    options: str
    seed: int
    stream: str
    def __init__(self, stream: _Optional[str] = ..., episode: _Optional[int] = ..., index: _Optional[int] = ..., seed: _Optional[int] = ..., options: _Optional[str] = ..., generator: _Optional[str] = ..., left_out: _Optional[_Iterable[str]] = ...) -> None: ...

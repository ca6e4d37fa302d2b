from rollbook.v1 import columns_pb2 as _columns_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class QArray(_message.Message):
    __slots__ = ["dtype", "shape"]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class QTableChunk(_message.Message):
    __slots__ = ["agent", "array", "at_own_count", "checksum", "exact", "first", "form", "rows", "saved_at_micros", "state", "states", "step", "values", "version"]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    AT_OWN_COUNT_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SAVED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    agent: str
    array: QArray
    at_own_count: bool
    checksum: int
    exact: _columns_pb2.Column
    first: int
    form: _columns_pb2.Column
    rows: int
    saved_at_micros: int
    state: _columns_pb2.Column
    states: int
    step: int
    values: _columns_pb2.Column
    version: int
    def __init__(self, agent: _Optional[str] = ..., version: _Optional[int] = ..., step: _Optional[int] = ..., saved_at_micros: _Optional[int] = ..., states: _Optional[int] = ..., array: _Optional[_Union[QArray, _Mapping]] = ..., first: _Optional[int] = ..., rows: _Optional[int] = ..., state: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., form: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., values: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., exact: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., checksum: _Optional[int] = ..., at_own_count: bool = ...) -> None: ...

from rollbook.v1 import columns_pb2 as _columns_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClockSamples(_message.Message):
    __slots__ = ["before", "cause", "rows", "sets", "step", "time"]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    before: _columns_pb2.Column
    cause: _columns_pb2.Column
    rows: int
    sets: _columns_pb2.Column
    step: _columns_pb2.Column
    time: _columns_pb2.Column
    def __init__(self, rows: _Optional[int] = ..., time: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., before: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., step: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., cause: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., sets: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ...) -> None: ...

from rollbook.v1 import columns_pb2 as _columns_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Metrics(_message.Message):
    __slots__ = ["name", "nth", "rows", "step", "time", "value"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NTH_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: _columns_pb2.Column
    nth: _columns_pb2.Column
    rows: int
    step: _columns_pb2.Column
    time: _columns_pb2.Column
    value: _columns_pb2.Column
    def __init__(self, rows: _Optional[int] = ..., name: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., step: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., value: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., time: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ..., nth: _Optional[_Union[_columns_pb2.Column, _Mapping]] = ...) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Portion(_message.Message):
    __slots__ = ["number", "parts", "unfinished"]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    number: int
    parts: _containers.RepeatedScalarFieldContainer[bytes]
    unfinished: bool
    def __init__(self, number: _Optional[int] = ..., parts: _Optional[_Iterable[bytes]] = ..., unfinished: bool = ...) -> None: ...

class StageRequest(_message.Message):
    __slots__ = ["portion"]
    PORTION_FIELD_NUMBER: _ClassVar[int]
    portion: Portion
    def __init__(self, portion: _Optional[_Union[Portion, _Mapping]] = ...) -> None: ...

class StageResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

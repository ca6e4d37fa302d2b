from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class FileChunk(_message.Message):
    __slots__ = ["data", "file", "offset", "size"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    file: int
    offset: int
    size: int
    def __init__(self, file: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class FileVersion(_message.Message):
    __slots__ = ["at_own_count", "details", "episode", "file", "kind", "name", "saved_at_micros", "sha256", "size", "step", "stream"]
    AT_OWN_COUNT_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SAVED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    at_own_count: bool
    details: str
    episode: int
    file: int
    kind: str
    name: str
    saved_at_micros: int
    sha256: str
    size: int
    step: int
    stream: str
    def __init__(self, file: _Optional[int] = ..., name: _Optional[str] = ..., kind: _Optional[str] = ..., step: _Optional[int] = ..., at_own_count: bool = ..., saved_at_micros: _Optional[int] = ..., size: _Optional[int] = ..., sha256: _Optional[str] = ..., details: _Optional[str] = ..., stream: _Optional[str] = ..., episode: _Optional[int] = ...) -> None: ...

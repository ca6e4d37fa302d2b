from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
JOURNAL_STATE_ABANDONED: JournalState
JOURNAL_STATE_LIVE: JournalState
JOURNAL_STATE_RELEASED: JournalState
JOURNAL_STATE_UNSPECIFIED: JournalState

class Replica(_message.Message):
    __slots__ = ["address", "journal", "since_micros", "state"]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    SINCE_MICROS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    address: str
    journal: str
    since_micros: int
    state: JournalState
    def __init__(self, journal: _Optional[str] = ..., address: _Optional[str] = ..., state: _Optional[_Union[JournalState, str]] = ..., since_micros: _Optional[int] = ...) -> None: ...

class JournalState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

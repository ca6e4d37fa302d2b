from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
ROLE_ADMIN: Role
ROLE_METRICS: Role
ROLE_READ: Role
ROLE_UNSPECIFIED: Role
ROLE_WRITE: Role

class Token(_message.Message):
    __slots__ = ["created_at_micros", "name", "projects", "revoked_at_micros", "role", "sha256"]
    CREATED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROJECTS_FIELD_NUMBER: _ClassVar[int]
    REVOKED_AT_MICROS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    created_at_micros: int
    name: str
    projects: _containers.RepeatedScalarFieldContainer[str]
    revoked_at_micros: int
    role: Role
    sha256: str
    def __init__(self, name: _Optional[str] = ..., role: _Optional[_Union[Role, str]] = ..., projects: _Optional[_Iterable[str]] = ..., sha256: _Optional[str] = ..., created_at_micros: _Optional[int] = ..., revoked_at_micros: _Optional[int] = ...) -> None: ...

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

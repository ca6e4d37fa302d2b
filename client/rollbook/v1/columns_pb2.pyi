from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
KIND_ARRAY: Kind
KIND_BYTES: Kind
KIND_CODED: Kind
KIND_DICT: Kind
KIND_INFO: Kind
KIND_LIST: Kind
KIND_TEXT: Kind
KIND_TUPLE: Kind
KIND_UNSPECIFIED: Kind

class Column(_message.Message):
    __slots__ = ["changed", "data", "dtype", "fields", "key", "kind", "lengths", "nonzero", "present", "shape", "type_name"]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    NONZERO_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TYPE_NAME_FIELD_NUMBER: _ClassVar[int]
    changed: bytes
    data: bytes
    dtype: str
    fields: _containers.RepeatedCompositeFieldContainer[Column]
    key: str
    kind: Kind
    lengths: bytes
    nonzero: bytes
    present: bytes
    shape: _containers.RepeatedScalarFieldContainer[int]
    type_name: str
    def __init__(self, kind: _Optional[_Union[Kind, str]] = ..., present: _Optional[bytes] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., lengths: _Optional[bytes] = ..., fields: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., key: _Optional[str] = ..., type_name: _Optional[str] = ..., changed: _Optional[bytes] = ..., nonzero: _Optional[bytes] = ...) -> None: ...

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

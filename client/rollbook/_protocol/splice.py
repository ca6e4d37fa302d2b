"""Serialised protobuf messages in pieces, so that a large array is copied once, when a batch's pieces are joined.

The library would copy it four times on the way from NumPy to bytes. Messages merge when they are joined, so it still
writes all the rest, and only the few bytes that announce a field and its length are made here.
"""

from typing import Any, TypeAlias

from rollbook._columns.column import Buffer

Pieces: TypeAlias = list[Buffer]  # of bytes

_LENGTH_DELIMITED = 2


def size(pieces: Pieces) -> int:
    return sum(map(len, pieces))


def field(message_type: Any, name: str, value: Pieces) -> Pieces:
    """A message with only the field `name`, which holds bytes or a message, or with one entry of it if it repeats."""
    number = message_type.DESCRIPTOR.fields_by_name[name].number
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(size(value)), *value]


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)

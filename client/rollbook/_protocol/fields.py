"""The fields of the protos that this release can store, so that neither side of a call drops one in silence."""

from functools import cache
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from rollbook._protocol.wire import Malformed
from rollbook.v1 import runs_pb2, service_pb2

_QUICK_TO_MEASURE_BYTES = 100_000  # measuring a message copies it, which for a larger one is slower than a walk


def _holds_messages(field: Any) -> bool:
    return field.message_type is not None and not field.message_type.GetOptions().map_entry


def _names(*messages: Any) -> tuple[str, ...]:
    names, waiting, seen = set(), list(messages), set(messages)
    while waiting:
        message = waiting.pop()
        for field in message.fields:
            names.add(f"{message.name}.{field.name}")
            if field.enum_type is not None:
                names.update(f"{field.enum_type.name}.{value.name}" for value in field.enum_type.values)
            if _holds_messages(field) and (inner := field.message_type) not in seen:
                seen.add(inner)
                waiting.append(inner)
    return tuple(sorted(names))


# As in `Welcome.fields`.
STORED_FIELDS = (*_names(runs_pb2.Writer.DESCRIPTOR, service_pb2.Batch.DESCRIPTOR), "RecordRequest.next_bytes")


def check_known(request: service_pb2.RecordRequest, payload: bytes) -> None:
    """Raises `Malformed` if `request`, which was parsed from `payload`, has an unknown field at any depth."""
    if len(payload) <= _QUICK_TO_MEASURE_BYTES:
        size = request.ByteSize()
        request.DiscardUnknownFields()
        if request.ByteSize() == size:
            return
        request.ParseFromString(payload)
    if (complaint := unknown_field(request)) is not None:
        raise Malformed(complaint)


def unknown_field(request: Message) -> str | None:
    """What to tell the caller, if `request` has an unknown field at any depth."""
    if (unknown := _first_unknown(request)) is None:
        return None
    number, *names = unknown
    where = ".".join(reversed(names)) or "the request"
    return f"{where} has a field number {number}, which this server does not know; upgrade the server"


def _first_unknown(message: Any) -> list[str] | None:
    """Its number, then the names of the fields that hold it, from the inside out. It copies no column's bytes."""
    if len(unknown := UnknownFieldSet(message)):
        return [str(unknown[0].field_number)]
    message_type: Any = type(message)
    singular, repeated = _inner_messages(message_type)
    for name in singular:
        if message.HasField(name) and (found := _first_unknown(getattr(message, name))):
            return [*found, name]
    for name in repeated:
        for index, inner in enumerate(getattr(message, name)):
            if found := _first_unknown(inner):
                return [*found, f"{name}[{index}]"]
    return None


@cache
def _inner_messages(message_type: Any) -> tuple[list[str], list[str]]:
    """The names of the fields that hold one message, and of those that hold many."""
    names = [field.name for field in message_type.DESCRIPTOR.fields if _holds_messages(field)]
    singular = [name for name in names if isinstance(getattr(message_type(), name), Message)]
    return singular, [name for name in names if name not in singular]

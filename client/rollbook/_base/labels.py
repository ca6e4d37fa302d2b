"""Checks of a run's tags and notes, for `init`, for an edit, and for a server that is sent either."""

from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from itertools import islice
from typing import Any

from rollbook._base import limits
from rollbook._base.arguments import is_unicode


def check_tags(value: Any) -> tuple[str, ...]:
    """The tags in their order, each once. A single string is one tag."""
    if isinstance(value, str):
        value = [value]
    if isinstance(value, (bytes, bytearray, Mapping)) or not isinstance(value, Iterable):
        raise TypeError(f"tags must be a string or a list of strings, not {type(value).__name__}")
    tags = [check_tag(tag) for tag in islice(value, limits.TAGS + 1)]
    if len(tags) > limits.TAGS:
        raise ValueError(f"tags has more than the limit of {limits.TAGS}; pass fewer")
    return tuple(sorted(tags) if isinstance(value, AbstractSet) else dict.fromkeys(tags))


def check_tag(value: Any) -> str:
    tag = _check_size(value, "a tag", limits.TAG_BYTES)
    if not tag.strip() or not tag.isprintable():
        raise ValueError(f"a tag must be one line of printable text that is not blank, not {tag!r}")
    return tag


def check_notes(value: Any) -> str:
    return _check_size(value, "notes", limits.NOTES_BYTES)


def _check_size(value: Any, name: str, most_bytes: int) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {type(value).__name__}; pass a string")
    if len(value) > most_bytes or len(value.encode(errors="replace")) > most_bytes:
        raise ValueError(f"{name} may have at most {most_bytes:,} bytes; shorten the text")
    if not is_unicode(value):
        raise ValueError(f"{name} must be valid text, without a lone surrogate")
    return str.__str__(value)

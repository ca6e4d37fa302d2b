"""Reads a config from any of the usual libraries into plain values, entry by entry. It imports none of them."""

import argparse
import dataclasses
import datetime
import enum
import functools
import numbers
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook._base import limits
from rollbook._base.problems import Problems
from rollbook._columns import codec
from rollbook._columns.plain import IMMUTABLE, NATIVE_DTYPES, as_array, plain, plain_array, plain_key
from rollbook._protocol import wire
from rollbook._writer.masking import MASK, Interpolated, Path, Secret, masked

_Entries = tuple[Iterable[Any], Callable[[Any], Any]]  # the keys, and what reads the value of one
# More entries could not fit any limit on their JSON, and a foreign object may make them up for ever.
_MOST_ENTRIES = 2 * limits.MIB
_MOST_BYTES = max(limits.CONFIG_BYTES, limits.ANNOTATION_BYTES)
_MOST_NAMED = 5
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SCALARS = (enum.Enum, str, bytes, bytearray, memoryview, int, float)


@dataclass(frozen=True)
class Changes:
    """Where the copy of a config differs from it. Each item names an entry."""

    lost: tuple[str, ...] = ()
    masked: tuple[str, ...] = ()
    as_text: tuple[str, ...] = ()

    def report(self, problems: Problems, what: str = "config", reason: str = "config values") -> None:
        """One warning of each kind. Lost entries are counted under `reason`, and raise in a strict run."""
        if self.lost:
            message = f"{what} has entries that cannot be read, and are stored as null: {_listed(self.lost)}"
            problems.lose(reason, f"{message}. The rest is kept", len(self.lost), topic=f"{what} lost")
        if self.masked:
            message = f"{what} seems to hold secrets, which are stored as {MASK}: {_listed(self.masked)}"
            problems.notice(f"{message}. Leave them out, or rename an entry that is no secret", topic=f"{what} masked")
        if self.as_text:
            message = f"{what} holds objects of which only the repr is kept: {_listed(self.as_text)}"
            problems.notice(message, topic=f"{what} as text")


def read_config(config: Any) -> tuple[dict[Any, Any], Changes]:
    """The plain copy of what `init` was given, with its secrets masked.

    Raises:
        TypeError: It has no named entries.
        ValueError: It is far too large.
    """
    if isinstance(config, tuple) and hasattr(config, "_asdict"):
        config = config._asdict()
    copy, changes = _read(config)
    if copy is None:
        return {}, changes
    if not isinstance(copy, dict):
        raise TypeError(
            "config must be a mapping, a dataclass or an argparse.Namespace, or a config of OmegaConf, pydantic, "
            f"attrs, absl or ml_collections, not {type(config).__name__}; pass a dict, such as vars(config)"
        )
    return copy, changes


def annotated_config(value: Any, name: str, problems: Problems) -> Any:
    """The plain copy of `annotate`'s argument `name`, with its secrets masked. Raises `ValueError` if far too large."""
    copy, changes = _read(value)
    changes.report(problems, f"an annotation's {name}", "annotations")
    return copy


def _read(value: Any) -> tuple[Any, Changes]:
    reader = _Reader()
    copy, hidden = masked(reader.entry(lambda _: value, None, (), ()))
    return copy, Changes(tuple(reader.losses), tuple(map(_named, hidden)), tuple(reader.as_text))


class _TooLarge(ValueError):
    pass


class _Unreadable(Exception):
    """Its text says why."""


class _Reader:
    def __init__(self) -> None:
        self.losses: list[str] = []
        self.as_text: list[str] = []
        self._entries = 0
        self._bytes = 0

    def entry(self, read: Callable[[Any], Any], key: Any, path: Path, parents: tuple[Any, ...]) -> Any:
        """The plain copy of `read(key)`, or None if either step fails."""
        self._entries += 1
        if self._entries > _MOST_ENTRIES:
            raise _TooLarge(f"the config has more than {_MOST_ENTRIES:,} entries, so leave large data out")
        try:
            return self._counted(self._copy(read(key), path, parents))
        except _TooLarge:
            raise
        except Exception as error:  # foreign objects may raise anything, and cost no more than themselves
            self.losses.append(f"{_named(path)} ({_cause(error)})")
            return None

    def _counted(self, copy: Any) -> Any:
        """Refuses bytes and arrays of text that no JSON could hold, before masking has to search them."""
        if isinstance(copy, bytes) or (isinstance(copy, np.ndarray) and copy.dtype.kind in "SU"):
            self._bytes += len(copy) if isinstance(copy, bytes) else copy.nbytes
            if self._bytes > _MOST_BYTES:
                raise _TooLarge(f"the config has more than {_MOST_BYTES:,} bytes, so leave large data out")
        return copy

    def kept_as_repr(self, value: object) -> None:
        """For `plain_key`, which is given only what is plain already."""

    def lost(self, cause: str) -> None:
        raise _Unreadable(cause)

    def _copy(self, value: Any, path: Path, parents: tuple[Any, ...]) -> Any:
        kind = type(value)
        if kind in IMMUTABLE:
            return value
        if isinstance(value, _SCALARS):
            return plain(value, self)
        if any(value is parent for parent in parents):
            raise _Unreadable("it contains itself")
        if hasattr(kind, "get_secret_value"):  # pydantic
            return Secret()
        if (text := _own_text(value)) is not None:
            return text
        if (unwrap := _unwrapper(kind)) is not None:
            return self._copy(unwrap(value), path, parents)
        if not isinstance(value, Mapping) and not dataclasses.is_dataclass(value):
            if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
                return self._copy(value.tolist(), path, parents)
            if (array := _as_array(value)) is not None:
                is_boxed = array.dtype.hasobject
                return self._copy(array.tolist(), path, (*parents, value)) if is_boxed else _storable(array)
        entries = _entries(value)
        if entries is None and not isinstance(value, (Sequence, AbstractSet)):
            self.as_text.append(f"{_named(path)} ({kind.__name__})")
            return _described(value)
        if len(parents) >= limits.NESTING:
            raise _Unreadable(f"it passes the limit of {limits.NESTING} levels of nesting")
        parents = (*parents, value)
        if entries is not None:
            return self._mapping(value, entries, path, parents)
        if isinstance(value, AbstractSet):
            return (set if isinstance(value, set) else frozenset)(self._key(item, path, parents) for item in value)
        return self._sequence(value, path, parents)

    def _mapping(self, value: Any, entries: _Entries, path: Path, parents: tuple[Any, ...]) -> dict[Any, Any]:
        keys, read = entries
        sources, copy = _interpolations(value), {}
        for key in list(keys):
            name = key if type(key) is str else self._key(key, path, parents)
            if name in copy:
                self.losses.append(f"{_named((*path, name))} (another key has the same name or repr)")
            else:
                copy[name] = _traced(self.entry(read, key, (*path, name), parents), sources.get(key))
        return copy

    def _sequence(self, value: Any, path: Path, parents: tuple[Any, ...]) -> Any:
        sources = _interpolations(value)
        items = [
            _traced(self.entry(value.__getitem__, at, (*path, at), parents), sources.get(at))
            for at in range(len(value))
        ]
        if not isinstance(value, tuple):
            return items
        fields = getattr(type(value), "_fields", None)
        if type(fields) is tuple and len(fields) == len(items) and all(type(name) is str for name in fields):
            return codec.tuple_maker(type(value).__name__, fields)(items)
        return tuple(items)

    def _key(self, key: Any, path: Path, parents: tuple[Any, ...]) -> Any:
        copy = self.entry(lambda _: key, None, path, parents)
        return plain_key(copy if _is_key(copy) else masked(copy)[0], self)


def _entries(value: Any) -> _Entries | None:
    """None for what has no named entries. Only its type is asked, since some configs answer to any attribute."""
    kind = type(value)
    attribute = functools.partial(getattr, value)
    if isinstance(value, Mapping):
        return value, value.__getitem__
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)], attribute
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return vars(value), vars(value).__getitem__
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__], attribute
    if hasattr(kind, "model_fields") and hasattr(kind, "model_dump"):  # pydantic 2
        fields = [name for name, field in kind.model_fields.items() if getattr(field, "exclude", None) is not True]
        extra = value.model_extra or {}
        names = [*fields, *extra, *getattr(kind, "model_computed_fields", ())]
        return names, lambda name: extra[name] if name in extra else attribute(name)
    if hasattr(kind, "__fields__") and hasattr(kind, "parse_obj"):  # pydantic 1
        return vars(value), vars(value).__getitem__
    if hasattr(kind, "flag_values_dict"):  # absl
        return value, lambda name: value[name].value
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # ml_collections, and all else that `dict` takes
        return value.keys(), value.__getitem__
    if isinstance(value, functools.partial):
        parts = {"function": value.func, "args": list(value.args), "keywords": value.keywords}
        return parts, parts.__getitem__
    return None


def _unwrapper(kind: type) -> Callable[[Any], Any] | None:
    """For the types that stand for one value."""
    if getattr(kind, "__pydantic_root_model__", False) is True:
        return lambda model: model.root
    if hasattr(kind, "get_type") and hasattr(kind, "has_cycle"):  # ml_collections' FieldReference
        return lambda reference: reference.get()
    if hasattr(kind, "serialize") and isinstance(getattr(kind, "value", None), property):  # one flag of absl
        return lambda flag: flag.value
    return None


def _own_text(value: Any) -> str | None:
    """For the values that a text stands for without loss."""
    kind = type(value)
    if kind is dict or kind is list or kind is tuple:
        return None
    if isinstance(value, os.PathLike):
        # A path in a cloud's store would download its file for `fspath`.
        return str(value) if _overrides(kind, "__str__") else os.fsdecode(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    is_number = isinstance(value, numbers.Number) and not isinstance(value, (np.generic, complex))
    is_pydantic_url = hasattr(kind, "unicode_string")
    if is_number or is_pydantic_url or isinstance(value, (np.dtype, datetime.timedelta)):
        return str(value)
    if kind.__module__ in ("uuid", "ipaddress"):
        return str(value)
    if isinstance(value, types.ModuleType):
        return value.__name__
    return _qualified_name(value) if callable(value) else None


def _qualified_name(value: Any) -> str | None:
    """None for an object that can be called but is no function or class."""
    try:
        name, module = getattr(value, "__qualname__", None) or value.__name__, getattr(value, "__module__", None)
    except Exception:
        return None
    if not isinstance(name, str):
        return None
    return f"{module}.{name}" if isinstance(module, str) else name


def _overrides(kind: type, method: str) -> bool:
    return getattr(kind, method) is not getattr(object, method)


def _described(value: Any) -> str:
    """A repr without memory addresses, which would make the configs of two seeds of one experiment differ."""
    if not _overrides(type(value), "__repr__"):
        return f"<{_qualified_name(type(value))} object>"
    return _ADDRESS.sub("", repr(value))


def _as_array(value: Any) -> "np.ndarray[Any, Any] | None":
    if not hasattr(type(value), "__array__"):
        return None
    try:
        return as_array(value)
    except Exception:  # a traced or sparse tensor still has its repr
        return None


def _storable(array: "np.ndarray[Any, Any]") -> Any:
    """Raises for an array that the store would refuse, and the whole run with it."""
    if not array.nbytes:
        wire.check_empty_values(array.shape, 1, "it")
    copy = plain_array(array)
    if array.dtype not in NATIVE_DTYPES:
        codec.loads(codec.dumps(copy))
    return copy


def _is_key(value: Any) -> bool:
    return all(map(_is_key, value)) if isinstance(value, (tuple, frozenset)) else type(value) in IMMUTABLE


def _interpolations(container: Any) -> dict[Any, str]:
    """The entries of an OmegaConf container that are computed, as they were written."""
    library = getattr(sys.modules.get("omegaconf"), "OmegaConf", None)
    if library is None or type(container) in (dict, list) or not library.is_config(container):
        return {}
    written = library.to_container(container, resolve=False)
    items = written.items() if isinstance(written, dict) else enumerate(written or ())
    return {key: source for key, source in items if isinstance(source, str) and "${" in source}


def _traced(copy: Any, source: str | None) -> Any:
    return Interpolated(copy, source) if source and type(copy) in IMMUTABLE else copy


def _cause(error: Exception) -> str:
    if isinstance(error, _Unreadable):
        return str(error)
    try:
        return ": ".join([type(error).__name__, *masked(str(error))[0][:200].splitlines()[:1]])
    except Exception:
        return type(error).__name__


def _named(path: Path) -> str:
    names = (key if isinstance(key, str) else codec.dumps_key(key) for key in path)
    return ascii(masked("/".join(names))[0][:200]) if path else "the whole of it"


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more

"""Copies the arguments of an env, a wrapper or a reset. They will be used again, so only exact copies will do."""

import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from rollbook._base import limits
from rollbook._columns.plain import IMMUTABLE, NATIVE_DTYPES
from rollbook._writer.masking import MASK, masked

_DEEPEST = 8
_ENTRY_BYTES = 8
_MOST_NAMED = 20


class Arguments(NamedTuple):
    values: dict[Any, Any]
    left_out: list[str]  # the names of those that are not in `values` as they were given

    def without_secrets(self) -> "Arguments":
        values, paths = masked(self.values)
        names = [*self.left_out, *(str(path[0]) if path else MASK for path in paths)]
        shown = (masked(name)[0][:100].encode(errors="replace").decode() for name in names[:_MOST_NAMED])
        return Arguments(values, list(dict.fromkeys(shown)))


def copy_arguments(given: Any) -> Arguments:
    """Those that are plain and fit the limit. It takes a bounded time, and runs no code of theirs."""
    if not isinstance(given, Mapping) or len(given) * _ENTRY_BYTES > limits.ENV_ARGUMENT_BYTES:
        return Arguments({}, ["all"])
    arguments, copier = Arguments({}, []), _Copier()
    for name, value in list(given.items()):
        room = copier.room
        try:
            arguments.values[copier.copy(name, 0)] = copier.copy(value, 0)
        except (ValueError, RuntimeError):  # the second if another thread changes it
            arguments.left_out.append(name if type(name) is str else type(name).__name__)
            copier.room = room
            if len(arguments.left_out) >= _MOST_NAMED:
                break
    return arguments


class _Copier:
    def __init__(self) -> None:
        self.room = limits.ENV_ARGUMENT_BYTES

    def copy(self, value: Any, depth: int) -> Any:
        value = os.fspath(value) if isinstance(value, PurePath) else value
        kind = type(value)
        size = len(value) if kind in (str, bytes) else value.nbytes if kind is np.ndarray else 0
        self.room -= _ENTRY_BYTES + (value.bit_length() // 8 if kind is int else size)
        if self.room < 0 or depth > _DEEPEST:
            raise ValueError("it is too large")
        if kind in IMMUTABLE:
            return value
        if kind is np.ndarray and value.dtype in NATIVE_DTYPES and (value.size or value.ndim == 1):
            return value.copy()
        if kind is dict:
            return {self.copy(key, depth + 1): self.copy(item, depth + 1) for key, item in value.items()}
        if kind in (list, tuple, set, frozenset):
            return kind(self.copy(item, depth + 1) for item in value)
        raise ValueError("it is not plain")

"""Gymnasium spaces for recorded arrays. A stream keeps its spaces only as printed, which is parsed and never run."""

import ast
import re
import string
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rollbook._columns.column import Array

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\w.+-]+|\S""")
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_LONGEST_TEXT = 2**31 - 1


@dataclass
class Printed:
    """Something in brackets, with the name before them: `Discrete(3, start=1)`, `[0. 1.]`, `{'a': ...}`."""

    name: str = ""
    items: list[Any] = field(default_factory=list)
    named: dict[Any, Any] = field(default_factory=dict)


def parse_space(text: str | None, agent: Any) -> Printed:
    """The space of `agent` in what a stream says of its own. It is empty if that cannot be understood."""
    try:
        printed = _parse(deque(_TOKEN.findall(text or "")))
        printed = printed.named.get(agent) if isinstance(printed, Printed) and not printed.name else printed
    except (IndexError, TypeError, ValueError, SyntaxError, RecursionError):
        return Printed()
    return printed if isinstance(printed, Printed) else Printed()


def space_of(arrays: Any, printed: Any) -> spaces.Space[Any]:
    """The space of one entry of `arrays`: as printed wherever that has their shape, and elsewhere without bounds."""
    printed = printed if isinstance(printed, Printed) else Printed()
    if isinstance(arrays, dict):
        return spaces.Dict({key: space_of(part, printed.named.get(key)) for key, part in arrays.items()})
    if isinstance(arrays, tuple):
        parts = printed.items if printed.name == "Tuple" and len(printed.items) == len(arrays) else [None] * len(arrays)
        return spaces.Tuple(map(space_of, arrays, parts))
    if arrays.dtype == object:
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    try:
        space = _declared(printed)
    except (
        AssertionError,
        IndexError,
        OverflowError,
        TypeError,
        ValueError,
    ):  # as when long bounds are printed with ...
        space = None
    return space if space is not None and space.shape == arrays.shape[1:] else _unbounded(arrays)


def _declared(printed: Printed) -> spaces.Space[Any] | None:
    items, start = list(map(_numbers, printed.items)), _numbers(printed.named.get("start"))
    if printed.name == "Discrete":
        return spaces.Discrete(items[0], start=start or 0)
    if printed.name == "MultiDiscrete":
        return spaces.MultiDiscrete(items[0], start=start)
    if printed.name == "MultiBinary":
        return spaces.MultiBinary(items[0])
    if printed.name == "Box":
        low, high, shape, dtype = items
        low, high = (np.broadcast_to(np.array(bound, dtype), shape).copy() for bound in (low, high))
        return spaces.Box(low, high, tuple(shape), dtype)
    return None


def _unbounded(array: Array) -> spaces.Box:
    kind, dtype = array.dtype.kind, array.dtype.type
    low, high = (
        (-np.inf, np.inf) if kind == "f" else (0, 1) if kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return spaces.Box(low, high, array.shape[1:], dtype)


def _numbers(item: Any) -> Any:
    return list(map(_numbers, item.items)) if isinstance(item, Printed) else item


def _parse(tokens: deque[str]) -> Any:
    token, name = tokens.popleft(), ""
    if token.isidentifier() and tokens and tokens[0] == "(":
        token, name = tokens.popleft(), token
    if token not in _CLOSING:
        return _atom(token)
    printed = Printed(name)
    while tokens[0] != _CLOSING[token]:
        item = _parse(tokens)
        if tokens[0] in (":", "="):
            tokens.popleft()
            printed.named[tuple(item.items) if isinstance(item, Printed) else item] = _parse(tokens)
        else:
            printed.items.append(item)
        if tokens[0] == ",":
            tokens.popleft()
    tokens.popleft()
    return printed


def _atom(token: str) -> Any:
    if token[0] in "'\"" or token in ("True", "False"):
        return ast.literal_eval(token)
    if re.fullmatch(r"-?\d+", token):
        return int(token)
    try:
        return float(token)
    except ValueError:
        return token

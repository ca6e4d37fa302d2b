"""Rollouts as strict JSON."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TextIO

from rollbook._base.arguments import check_count
from rollbook._columns.strict_json import jsonable
from rollbook._reading.rollout import Rollout, Step
from rollbook.analysis._arguments import check_rollouts

_ATTRIBUTES = ("run", "stream", "episode", "agents", "seed", "params", "repeat", "env_config", "metrics")


def to_jsonl(rollouts: Iterable[Rollout], file: str | os.PathLike[str] | TextIO, *, indent: int | None = None) -> None:
    """Write each rollout as a JSON object, one at a time, and on one line unless `indent` is given.

    Its keys are the attributes of `Rollout`, and `steps`: a list of objects keyed as `rollout[t]` is. Arrays and tuples
    are lists, and non-finite numbers are the strings `"NaN"`, `"Infinity"` and `"-Infinity"`. Bytes are base64, an
    Enum is its name, and a key that is not text is its own JSON.

    Args:
        file: A path, which is overwritten, or a file that is open for text, which stays open.
    """
    checked = check_rollouts(rollouts)
    indent = None if indent is None else check_count(indent, "indent")
    if not isinstance(file, (str, os.PathLike)) and not hasattr(file, "write"):
        raise TypeError(f"file must be a path or a file that is open for text, not {type(file).__name__}")
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(open(file, "w", encoding="utf-8")) if isinstance(file, (str, os.PathLike)) else file
        for rollout in checked:
            document = {name: jsonable(getattr(rollout, name)) for name in _ATTRIBUTES}
            document["steps"] = list(map(_step, rollout))
            out.write(json.dumps(document, indent=indent, allow_nan=False) + "\n")


def _step(step: Step) -> Any:
    parts = {field.name: getattr(step, field.name) for field in fields(step)}
    return jsonable(parts | {"messages": [message._asdict() for message in step.messages]})

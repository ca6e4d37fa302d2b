"""Rollouts as strict JSON."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TextIO

from rollbook._base.arguments import check_count
from rollbook._columns.strict_json import jsonable
from rollbook._reading.rollout import Message, Rollout, Step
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
            document["steps"] = list(map(step_document, rollout))
            out.write(json.dumps(document, indent=indent, allow_nan=False) + "\n")


def step_document(step: Step) -> Any:
    """It has `extras` if there are any. A message has `payload_type` if the stored payload is not of that class."""
    parts = {field.name: getattr(step, field.name) for field in fields(step) if field.name != "extras" or step.extras}
    return jsonable(parts | {"messages": list(map(_message, step.messages))})


def _message(message: Message) -> dict[str, Any]:
    is_plain = message.payload_type in (None, type(message.payload).__name__)
    return message._asdict() | ({} if is_plain else {"payload_type": message.payload_type})

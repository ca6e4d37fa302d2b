"""Which runs are seeds of one experiment, and what that experiment is called."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rollbook._errors import BadQuery
from rollbook._formats import codec
from rollbook._formats.strict_json import jsonable
from rollbook._reading.stored_run import StoredRun, listed
from rollbook._recording.arguments import check_text

Label = str | int | float | bool | None

_ATTRIBUTES = {"run": "id", "name": "name", "project": "project", "user": "user"}


def group_labels(runs: Sequence[StoredRun], by: Any, argument: str = "by") -> list[Label]:
    """A label for each run: all numbers, all flags or all text, and None for a run that lacks the config key.

    Args:
        by: `group`, `run`, `name`, `project`, `user`, a config key, a list of those, or None.

    Raises:
        BadQuery: No run has the config key.
    """
    if by is None or not runs:
        return [None] * len(runs)
    if isinstance(by, (list, tuple)) and by:
        parts = [[_part(key, label) for label in group_labels(runs, key, argument)] for key in by]
        return [", ".join(own) for own in zip(*parts, strict=True)]
    if check_text(by, argument) == "group":
        # Nothing says that runs without a group are one experiment, and an interval over them would claim it.
        return [run.group or run.name for run in runs]
    if by in _ATTRIBUTES:
        return [getattr(run, _ATTRIBUTES[by]) for run in runs]
    key, configs = by.removeprefix("config:"), [dict(_flattened(run.config)) for run in runs]
    if not any(key in config for config in configs):
        keys = sorted({name for config in configs for name in config})
        near = difflib.get_close_matches(key, keys) or keys
        choices = f"a config key such as {listed(near)}, or " if near else ""
        raise BadQuery(f"no run's config has {key!r}; {argument} takes {choices}group, {', '.join(_ATTRIBUTES)}")
    return _of_one_type([config.get(key) for config in configs])


def grouped(labels: Sequence[Label]) -> dict[Label, list[int]]:
    """Each label's places, in order of label, with None last."""
    places: dict[Any, list[int]] = {}
    for place, label in enumerate(labels):
        places.setdefault(label, []).append(place)
    return {label: places[label] for label in sorted(places, key=lambda label: (label is None, label))}


def label_type(labels: Sequence[Label]) -> pa.DataType:
    types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
    return types.get(next((type(label) for label in labels if label is not None), str), pa.string())


def _part(key: Any, label: Label) -> str:
    return str(label) if key in ("group", "name") else f"{key}={label}"


def _flattened(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")


def _of_one_type(values: list[Any]) -> list[Label]:
    given = [value for value in values if value is not None]
    types = set(map(type, given))
    if types <= {bool} or (types == {int} and all(abs(value) < 2**63 for value in given)):
        return values
    if types <= {int, float} and all(abs(value) <= 2**53 for value in given):  # which no NaN is
        return [None if value is None else float(value) for value in values]
    return [None if value is None else _text(value) for value in values]


def _text(value: Any) -> str:
    plain = jsonable(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, sort_keys=True)
    return text if codec.is_unicode(text) else ascii(text)

"""The values of `by` and `task` for each run."""

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from rollbook._base.arguments import check_text
from rollbook._base.errors import BadQuery
from rollbook._measures.configs import flattened, value_text
from rollbook._measures.envs import Env
from rollbook._reading.stored_run import StoredRun, listed

Label = str | int | float | bool | None
Key = str | Sequence[str] | None  # what `by` and `task` take

ENV_ID = "env_id"
_ATTRIBUTES = {"run": "id", "name": "name", "project": "project", "user": "user"}


class Member(NamedTuple):
    """What a run recorded in one env. Most runs have just one."""

    run: StoredRun
    env: Env


def group_labels(members: Sequence[Member], by: Any, argument: str = "by") -> list[Label]:
    """A label for each member: all numbers, all flags or all text, and None for a run that lacks the config key.

    Args:
        by: `group`, `run`, `name`, `project`, `user`, a config key, a list of those, or None. If no config has
            `env_id`, that is the id of the env.

    Raises:
        BadQuery: No run has the config key.
    """
    if by is None or not members:
        return [None] * len(members)
    if isinstance(by, (list, tuple)) and by:
        parts = [[_part(key, label) for label in group_labels(members, key, argument)] for key in by]
        return [", ".join(own) for own in zip(*parts, strict=True)]
    if check_text(by, argument) == "group":
        # Nothing says that runs without a group are one experiment, and an interval over them would claim it.
        return [run.group or run.name for run, _ in members]
    if by in _ATTRIBUTES:
        return [getattr(run, _ATTRIBUTES[by]) for run, _ in members]
    key, configs = by.removeprefix("config:"), [dict(flattened(run.config)) for run, _ in members]
    if any(key in config for config in configs):
        return _of_one_type([config.get(key) for config in configs])
    if by == ENV_ID:
        return [env.id for _, env in members]
    keys = sorted({name for config in configs for name in config})
    near = difflib.get_close_matches(key, keys) or keys
    choices = f"a config key such as {listed(near)}, or " if near else ""
    others = ", ".join(["group", *_ATTRIBUTES, ENV_ID])
    raise BadQuery(f"no run's config has {key!r}; {argument} takes {choices}{others}")


def keys_of(by: Any) -> list[str]:
    return [key for key in (by if isinstance(by, (list, tuple)) else [by]) if isinstance(key, str)]


def config_keys(by: Any) -> list[str]:
    return [key.removeprefix("config:") for key in keys_of(by) if key != "group" and key not in _ATTRIBUTES]


def label_text(by: Any, label: Label) -> str:
    """A label as a legend has it. A bare number would not say what it is the value of."""
    key = by.removeprefix("config:") if isinstance(by, str) else ""
    if label is None:
        return f"no {key}" if key else "all runs"
    text = f"{label:.12g}" if isinstance(label, float) else str(label)
    return f"{key} = {text}" if key and not isinstance(label, str) else text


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


def _of_one_type(values: list[Any]) -> list[Label]:
    given = [value for value in values if value is not None]
    types = set(map(type, given))
    if types <= {bool} or (types == {int} and all(abs(value) < 2**63 for value in given)):
        return values
    if types <= {int, float} and all(abs(value) <= 2**53 for value in given):  # which no NaN is
        return [None if value is None else float(value) for value in values]
    return [None if value is None else value_text(value) for value in values]

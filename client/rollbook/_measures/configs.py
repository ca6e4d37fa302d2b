"""Where the configs of runs differ, apart from their seeds."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rollbook._base.arguments import is_unicode
from rollbook._columns.strict_json import jsonable
from rollbook._reading.stored_run import StoredRun

# These are matched against a key's words. `seed_steps` and `num_seeds` are settings, so "seed" anywhere will not do.
_SEEDED = r"env|envs|model|net|agent|policy|data|init|train|eval|test|np|numpy|torch|rng|random"
_SEED = re.compile(
    rf"(^|/)(?!(n|num|number|max|min|total) )([^/]* )?[a-z]*seeds?( (\d+|id|idx|index|value|offset|base|{_SEEDED}))?$"
    rf"|(^|/)seeds?/(\d+|{_SEEDED})$"
    r"|(^|/)(random state|p?rng( key)?)$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SCALARS = (str, int, float, bool)
UNSET = object()  # the value of a key that a config lacks


def flattened(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every entry at any depth, with nested keys as `a/b`."""
    for key, value in config.items() if isinstance(config, Mapping) else enumerate(config):
        yield f"{prefix}{key}", value
        if _has_entries(value):
            yield from flattened(value, f"{prefix}{key}/")


def leaves(config: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries that hold no others. A key that reads like an earlier one, as `"1"` does after `1`, gets a `~`."""
    found: dict[str, Any] = {}
    for key, value in flattened(config):
        if not _has_entries(value):
            key = key if is_unicode(key) else ascii(key)
            while key in found:
                key = f"~{key}"
            found[key] = value
    return found


def value_text(value: Any) -> str:
    plain = jsonable(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, sort_keys=True)
    return text if is_unicode(text) else ascii(text)


def differences(runs: Sequence[StoredRun], ignored: Collection[str] = ()) -> dict[str, list[str]]:
    """Each key in which the configs differ, with each run's value as text. Two values are equal if their texts are.

    Keys that name a seed are left out, and so are the `ignored` keys with all that is nested in them.
    """
    if len({run._summary.config for run in runs}) < 2:
        return {}
    found = varying([leaves(run.config) for run in runs], seeds=False)
    return {key: own for key, own in found.items() if not any(f"{key}/".startswith(f"{one}/") for one in ignored)}


def varying(configs: Sequence[Mapping[str, Any]], *, seeds: bool) -> dict[str, list[str]]:
    """As `differences`, for the `leaves` of configs. With `seeds`, the keys that name one are kept."""
    found = {}
    for key in sorted(set[str]().union(*configs)):
        values = [config.get(key, UNSET) for config in configs]
        if _are_plainly_equal(values) or (not seeds and names_seed(key, values)):
            continue
        if len(set(texts := value_texts(values))) > 1:
            found[key] = texts
    return found


def _has_entries(value: Any) -> bool:
    """A list of mappings is entered too, since each may have a seed."""
    if type(value) in _SCALARS:
        return False
    if isinstance(value, (list, tuple)):
        return any(isinstance(one, Mapping) for one in value)
    return isinstance(value, Mapping) and bool(value)


def _are_plainly_equal(values: Sequence[Any]) -> bool:
    """Most keys are, and this spares them the cost of a text."""
    first = values[0]
    return isinstance(first, (str, int, float)) and all(type(one) is type(first) and one == first for one in values)


def names_seed(key: str, values: Sequence[Any]) -> bool:
    """A flag such as `fix_seed` is a setting."""
    words = "/".join(" ".join(_WORD.findall(part)).lower() for part in re.split(r"[/.]", key))
    return bool(_SEED.search(words)) and not any(isinstance(value, bool) for value in values)


def value_texts(values: Sequence[Any]) -> list[str]:
    """1 and 1.0 are one value. Text is quoted where it would read as another value."""

    def text(value: Any) -> str:
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
        return "(not set)" if value is UNSET else value_text(int(value) if is_whole else value)

    others = {text(value) for value in values if not isinstance(value, str)}
    return [json.dumps(value) if isinstance(value, str) and value in others else text(value) for value in values]

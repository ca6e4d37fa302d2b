"""A run's config, made of the first that `init` was given and all updates, and how later attempts differ from it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from rollbook._base import limits
from rollbook._columns import codec
from rollbook._reading.lifetimes import Lifetime
from rollbook.v1 import runs_pb2

# Each writer keeps to the limit of a config, but a run may have any number of writers, and must fit in a message.
_MOST_BYTES = 8 * limits.CONFIG_BYTES
_MOST_CHANGED_KEYS = 50


def run_config(lifetimes: Sequence[Lifetime]) -> tuple[str, int]:
    """Its tagged JSON, and how many entries had no room. Raises `ValueError` or `TypeError` for a damaged record."""
    lifetimes = _since_restart(lifetimes)
    first = next((one.writer.config for one in lifetimes if _has_config(one.writer)), "{}")
    updates = [
        (update.time_micros + one.skew, update.values) for one in lifetimes for update in one.record.config_updates
    ]
    if not updates:
        return first, 0
    latest = {}
    for _, values in sorted(updates, key=lambda update: update[0]):
        latest.update(codec.loads(values))
    config, size, left_out = dict(codec.loads(first)), len(first), 0
    for key, value in latest.items():
        if (size := size + len(codec.dumps({key: value}))) <= _MOST_BYTES:
            config[key] = value
        else:
            left_out += 1
    return codec.dumps(config), left_out


def config_changes(
    writers: Sequence[runs_pb2.Writer],
) -> Iterator[tuple[runs_pb2.Writer, dict[str, Any], dict[str, Any]]]:
    """Each `init` whose config is not that of the one before it, with the entries that differ, before and after."""
    for earlier, later in pairwise(writer for writer in writers if not writer.parent and _has_config(writer)):
        if earlier.config != later.config:
            before, after = differing_entries(codec.loads(earlier.config), codec.loads(later.config))
            if before or after:
                yield later, before, after


def differing_entries(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries of each config that the other lacks or has another value for, with nested keys as `a/b`."""
    own, other = dict(_leaves(a)), dict(_leaves(b))
    same = {key for key in own.keys() & other.keys() if codec.dumps(own[key]) == codec.dumps(other[key])}
    return {key: own[key] for key in own if key not in same}, {key: other[key] for key in other if key not in same}


def changed_keys(lifetimes: Sequence[Lifetime]) -> list[str]:
    """Some of the keys that the attempts which count were given different values for."""
    changes = config_changes([one.writer for one in _since_restart(lifetimes)])
    return sorted({key for _, before, after in changes for key in before.keys() & after.keys()})[:_MOST_CHANGED_KEYS]


def _since_restart(lifetimes: Sequence[Lifetime]) -> Sequence[Lifetime]:
    """An attempt that resumes at step 0 supersedes all that the earlier ones did, and so their config too."""
    restarts = (
        at
        for at, one in enumerate(lifetimes)
        if one.resume_step == 0 and not one.writer.parent and _has_config(one.writer)
    )
    return lifetimes[max(restarts, default=0) :]


def _has_config(writer: runs_pb2.Writer) -> bool:
    return writer.config not in ("", "{}")


def _leaves(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value

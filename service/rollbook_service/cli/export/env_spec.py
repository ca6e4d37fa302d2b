"""Gymnasium's spec of the env that some streams were recorded in."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from rollbook import RollbookError
from rollbook._columns import codec
from rollbook._reading.replay.spec import Spec, specs_of


def env_spec_json(texts: Iterable[str | None]) -> str:
    """From each stream's `spec`. Whoever loads it imports its entry points, so those come from this process alone.

    Raises:
        RollbookError: No one spec gives the env as it was recorded.
    """
    by_stream = [specs_of(text)[0] for text in set(texts)]
    if not all(by_stream):
        raise RollbookError("no Gymnasium spec of the env is on record")
    distinct = {_json(spec) for specs in by_stream for spec in specs}
    if len(distinct) != 1:
        raise RollbookError("the episodes come from several envs")
    return distinct.pop()


def _json(spec: Spec) -> str:
    import gymnasium
    from gymnasium.envs.registration import WrapperSpec

    if spec.id is not None and spec.id not in gymnasium.registry:
        raise RollbookError(f"{spec.id!r} is not registered here; name the package that registers it with --import")
    bare = spec.registered()
    if left_out := spec.split_wrappers()[1]:
        raise RollbookError(f"the wrappers {[wrapper.name for wrapper in left_out]} cannot be built from the record")
    wrappers = [wrapper for wrapper in spec.wrappers if wrapper.changes]
    limit = (wrappers.pop(0).kwargs or {}) if wrappers and wrappers[0].name == "TimeLimit" else {}
    entries = tuple(WrapperSpec(one.name, f"gymnasium.wrappers:{one.name}", _as_json(one.kwargs)) for one in wrappers)
    whole = replace(
        bare,
        kwargs=_as_json(bare.kwargs),
        max_episode_steps=_as_json(limit.get("max_episode_steps")),
        additional_wrappers=entries,
        vector_entry_point=None,
    )
    if isinstance(entry := whole.entry_point, type):
        whole.entry_point = f"{entry.__module__}:{entry.__qualname__}"
    try:
        return str(whole.to_json())
    except (TypeError, ValueError) as error:
        raise RollbookError(f"Gymnasium cannot write the spec of {spec.id!r} as JSON ({error})") from None


def _as_json(value: Any) -> Any:
    """JSON has no NumPy scalars. What else it lacks is left for Gymnasium to refuse."""
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise RollbookError(f"JSON would change the keys of the argument {codec.dumps(list(value))[:100]}")
        return {key: _as_json(item) for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value

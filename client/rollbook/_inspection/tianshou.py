"""Finds the wrappers of the envs in the workers of a Tianshou vector env."""

import inspect
from types import SimpleNamespace
from typing import Any

from rollbook._inspection.layers import innermost, is_named, is_tianshou, layers, own, own_recorder, stand_in, sub_envs
from rollbook._inspection.rewards import is_monitor

_ANSWER = "_rollbook_outline"


def worker_stacks(env: Any) -> list[list[Any]]:
    """For each lane, its env's layers, outermost first. Those of another process are stand-ins."""
    base = innermost(env)
    if not is_tianshou(base):  # Tianshou's wrappers also go around EnvPool
        return []
    if local := sub_envs(base):
        return [list(layers(sub_env)) for sub_env in local]
    is_idle = not (base.is_closed or base.waiting_id)
    answers = (
        worker.get_env_attr(_Question()) if is_idle and is_named(worker, {"SubprocEnvWorker"}) else None
        for worker in base.workers
    )
    return [
        [stand_in(names[0], names[1:], **attributes) for names, attributes in answer or [(["UnknownWorker"], {})]]
        for answer in answers
    ]


class _Question:
    """In a worker, it is unpickled as the name of an attribute that describes the worker's env.

    A worker can only be asked for an attribute of its outermost wrapper. None of Gymnasium's lists the wrappers and is
    sure to pickle, and one that does not pickle ends the worker.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _answer, ()


def _answer() -> str:
    """Runs within the `recv` of a worker's loop. If it finds no env there, the worker answers None."""
    try:
        frame = inspect.currentframe()
        while frame is not None and not frame.f_globals.get("__name__", "").startswith("tianshou."):
            frame = frame.f_back
        if frame is not None:
            env = frame.f_locals["env"]
            setattr(env, _ANSWER, list(map(_outline, layers(env))))
    except Exception:  # whatever the user's env raises must not end its worker
        return f"{_ANSWER}_that_failed"
    return _ANSWER


def _outline(layer: Any) -> tuple[list[str], dict[str, Any]]:
    """The names of its classes, and the attributes by which it is described, as plain values."""
    spaces = {name: getattr(layer, name, None) for name in ("observation_space", "action_space")}
    attributes: dict[str, Any] = {name: str(space) for name, space in spaces.items() if space is not None}
    attributes["spec"] = SimpleNamespace(id=getattr(own(layer, "spec"), "id", None))
    attributes["rollbook_recorder"] = True if own_recorder(layer) else None
    if not is_monitor(layer):
        attributes["_stats_key"] = None
    return [kind.__name__ for kind in type(layer).__mro__], attributes

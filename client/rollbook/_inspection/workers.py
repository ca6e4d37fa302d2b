"""Puts a question to the sub-envs of a vector env, in this process or in its workers."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from rollbook._inspection.layers import is_named, own, sub_envs

_REPLY = "_rollbook_reply"
_OF_SUB_ENVS = {"SyncVectorEnv", "AsyncVectorEnv", "DummyVecEnv", "SubprocVecEnv"}


def worker_caller(base: Any) -> Callable[..., Sequence[Any]] | None:
    """What calls a method of each sub-env that `base` steps in another process. None unless they can be asked now."""
    caller: Callable[..., Sequence[Any]] | None = None
    if is_named(base, {"SubprocVecEnv"}) and not (base.waiting or base.closed):
        caller = base.env_method
    elif is_named(base, {"AsyncVectorEnv"}) and getattr(own(base, "_state"), "name", "") == "DEFAULT":
        caller = None if base.closed else base.call
    return caller


def has_sub_envs(base: Any) -> bool:
    """Whether each lane of that vector env is an env of its own."""
    return is_named(base, _OF_SUB_ENVS)


def has_workers(base: Any) -> bool:
    return is_named(base, {"SubprocVecEnv", "AsyncVectorEnv"})


def ask(base: Any, question: Callable[[Any], Any], lanes: Sequence[int]) -> list[Any]:
    """`question(env)` for the env of each of `lanes`, or None where it fails or cannot be put.

    `base` is the innermost layer. If it has no sub-envs, it answers for every lane itself.

    An error in a worker would end it, and so would an answer that cannot be pickled, as a spec with a lambda is. That
    rules out `get_attr`. So the question runs in the worker. It must be a function of a module, and answer with plain
    values.
    """
    if not has_sub_envs(base):
        return [answer(question, base)] * len(lanes)
    if not has_workers(base):
        envs = sub_envs(base)
        return [answer(question, envs[lane]) if lane < len(envs) else None for lane in lanes]
    try:
        if (call := worker_caller(base)) is None:
            return [None] * len(lanes)
        if is_named(base, {"SubprocVecEnv"}):
            replies = call(_MethodName(question, None), indices=list(lanes))
        else:
            everyones = call(_MethodName(question, frozenset(lanes)))
            replies = [everyones[lane] for lane in lanes]
        return [reply[0] if type(reply) is list else None for reply in replies]
    except Exception:  # a worker has died, which the loop's next call will find
        return [None] * len(lanes)


def answer(question: Callable[[Any], Any], env: Any) -> Any:
    try:
        return question(env)
    except Exception:  # a foreign env may raise anything
        return None


class _MethodName:
    """A worker only calls methods of its env, by name. This turns into such a name when the worker unpickles it."""

    def __init__(self, question: Callable[[Any], Any], lanes: frozenset[int] | None) -> None:
        self._arguments = question, lanes

    def __reduce__(self) -> tuple[Any, ...]:
        return _lend_method, self._arguments


def _lend_method(question: Callable[[Any], Any], lanes: frozenset[int] | None) -> str:
    """Gives the worker's env a method for one call, and returns its name. Failing that, it names a harmless one.

    Both libraries call `recv` from a function that holds the env as `env`.
    """
    try:
        worker = sys._getframe(2).f_locals
        env, is_asked = worker["env"], lanes is None or worker["index"] in lanes

        def reply() -> list[Any]:
            object.__delattr__(env, _REPLY)
            return [answer(question, env) if is_asked else None]

        object.__setattr__(env, _REPLY, reply)  # the env's own `__setattr__` may refuse
    except Exception:  # the worker is the user's own
        return "__str__"
    return _REPLY

"""Puts a question to the sub-envs of a vector env, in this process or in its workers."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from rollbook._inspection.layers import is_named, own, sub_envs

_ANSWERER = "_rollbook_answer"


def worker_caller(base: Any) -> Callable[..., Sequence[Any]] | None:
    """What calls a method of each sub-env that `base` steps in another process. None unless they can be asked now."""
    caller: Callable[..., Sequence[Any]] | None = None
    if is_named(base, {"SubprocVecEnv"}) and not (base.waiting or base.closed):
        caller = base.env_method
    elif is_named(base, {"AsyncVectorEnv"}) and getattr(own(base, "_state"), "name", "") == "DEFAULT":
        caller = None if base.closed else base.call
    return caller


class SubEnvs:
    """The envs within `base`, which is the innermost layer of a vector env."""

    def __init__(self, base: Any) -> None:
        self.base = base
        self._is_prepared = False

    @property
    def are_in_workers(self) -> bool:
        return is_named(self.base, {"SubprocVecEnv", "AsyncVectorEnv"})

    def ask(self, question: Callable[[Any], Any], lanes: Sequence[int]) -> list[Any]:
        """`question(sub_env)` for each of `lanes`, or None where it fails or cannot be put.

        An error in a worker would end it, and so would an answer that cannot be pickled, as a spec with a lambda is.
        So the question runs in the worker. It must be a function of a module, and answer with plain values.
        """
        if not self.are_in_workers:
            envs = sub_envs(self.base)
            return [answer(question, envs[lane]) if lane < len(envs) else None for lane in lanes]
        try:
            if (call := worker_caller(self.base)) is None:
                return [None] * len(lanes)
            if not self._is_prepared:
                call("__setattr__", _ANSWERER, _answer_in_worker)
                self._is_prepared = True
            if is_named(self.base, {"SubprocVecEnv"}):
                return list(call(_ANSWERER, question, indices=list(lanes)))
            answers = call(_ANSWERER, question, lanes=frozenset(lanes))
            return [answers[lane] for lane in lanes]
        except Exception:  # a worker has died, which the loop's next call will find
            return [None] * len(lanes)


def answer(question: Callable[[Any], Any], env: Any) -> Any:
    try:
        return question(env)
    except Exception:  # a foreign env may raise anything
        return None


def _answer_in_worker(question: Callable[[Any], Any], lanes: frozenset[int] | None = None) -> Any:
    """Neither library passes the env to what it calls. Both call from a function that holds it as `env`."""
    worker = sys._getframe(1).f_locals
    return answer(question, worker.get("env")) if lanes is None or worker.get("index") in lanes else None

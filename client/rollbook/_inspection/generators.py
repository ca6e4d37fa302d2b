"""Reads the state of an env's random generator. Each function takes one env, so that it can be put to a worker."""

from typing import Any

import numpy as np

from rollbook._base.limits import BIT_GENERATORS
from rollbook._inspection.layers import own
from rollbook._inspection.workers import answer

State = dict[str, Any]


def generator_state(env: Any) -> State | None:
    """None unless it is one of NumPy's own. An env that has none yet makes it now, as its reset would."""
    bits = env.unwrapped.np_random.bit_generator
    name = type(bits).__name__
    return dict(bits.state) if name in BIT_GENERATORS and type(bits) is getattr(np.random, name) else None


class _WatchedReset:
    """Stands in for the `reset` of a sub-env whose vector env resets it in the middle of a step."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.state: State | None = None  # before the latest reset

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.state = answer(generator_state, self.env)
        return type(self.env).reset(self.env, *arguments, **keywords)


def watch_resets(env: Any) -> None:
    """A `reset` that the user has replaced is left alone."""
    if getattr(own(env, "reset"), "__func__", None) is type(env).reset:
        object.__setattr__(env, "reset", _WatchedReset(env))


def state_before_reset(env: Any) -> State | None:
    watched = own(env, "reset")
    return watched.state if isinstance(watched, _WatchedReset) else None


def stop_watching(env: Any) -> State | None:
    """Returns as `state_before_reset` does."""
    state = state_before_reset(env)
    if isinstance(own(env, "reset"), _WatchedReset):
        object.__delattr__(env, "reset")
    return state

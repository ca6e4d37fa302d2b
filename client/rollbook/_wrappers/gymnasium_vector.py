"""Records a Gymnasium `VectorEnv`, in any autoreset mode.

>>> envs = run.wrap(gymnasium.make_vec("CartPole-v1", num_envs=8))
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces, vector

from rollbook._recording.options import check_options
from rollbook._recording.pad import IS_COMPILED
from rollbook._recording.session import Session
from rollbook._recording.vector_recorder import VectorRecorder
from rollbook._wrappers.layers import describe, layers, own
from rollbook._wrappers.passthrough import Passthrough

_IS_0_29 = not hasattr(vector, "VectorWrapper")
_Wrapper: Any = getattr(vector, "VectorEnvWrapper" if _IS_0_29 else "VectorWrapper")
_AUTORESETS = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


class RecordedVectorEnv(Passthrough, _Wrapper):  # type: ignore[misc]
    def __init__(self, env: Any, session: Session, options: Mapping[str, Any]) -> None:
        base = env.unwrapped
        checked = check_options(options, base.num_envs)
        if _IS_0_29:
            self.env = env  # its `__init__` does no more, and refuses a vector env inside a plain `Wrapper`
        else:
            super().__init__(env)
        obs_space, action_space = (getattr(env, f"single_{name}_space", None) for name in ("observation", "action"))
        facts = describe(env, obs_space, action_space, session.problems)
        self._rollbook_spaces = [None if _is_arrays(space) else space for space in (obs_space, action_space)]
        self._rollbook_pending: Any = None  # what `reset_async` or `step_async` was given
        self._rollbook_recorder = VectorRecorder(session, checked, facts, base.num_envs, None, _autoreset(env), False)

    def __del__(self) -> None:
        """Some versions close the env here, though the loop may still hold it."""

    def reset(self, **arguments: Any) -> Any:
        return self._rollbook_reset(self._rollbook_start(**arguments), self.env.reset(**arguments))

    def reset_async(self, *arguments: Any, **keywords: Any) -> None:
        start = self._rollbook_start(*arguments, **keywords)
        self.env.reset_async(*arguments, **keywords)
        self._rollbook_pending = start

    def reset_wait(self, *arguments: Any, **keywords: Any) -> Any:
        return self._rollbook_reset(self._rollbook_pending or {}, self.env.reset_wait(*arguments, **keywords))

    def step(self, actions: Any) -> Any:
        recorder = self._rollbook_recorder
        given = recorder._copy_action(actions)
        result = self.env.step(actions)
        # The recorder would do the same, for the price of two more frames.
        if IS_COMPILED and recorder._stream.took_step(given, *result):
            return result
        return self._rollbook_step(given, result)

    def step_async(self, actions: Any) -> None:
        given = self._rollbook_recorder._copy_action(actions)
        self.env.step_async(actions)
        self._rollbook_pending = given

    def step_wait(self, *arguments: Any, **keywords: Any) -> Any:
        return self._rollbook_step(self._rollbook_pending, self.env.step_wait(*arguments, **keywords))

    def close(self, **arguments: Any) -> Any:
        self._rollbook_recorder.close()
        return self.env.close(**arguments)

    def _rollbook_start(self, seed: Any = None, options: Any = None, **_: Any) -> dict[str, Any]:
        """The recorder's arguments for a reset. They are read before it, because the env pops the mask."""
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        return {"seed": _lane_seeds(self.env.unwrapped, seed, mask), "mask": mask}

    def _rollbook_reset(self, start: dict[str, Any], result: Any) -> Any:
        obs, info = result
        self._rollbook_recorder.reset(_by_lane(self._rollbook_spaces[0], obs), info, **start)
        return result

    def _rollbook_step(self, actions: Any, result: Any) -> Any:
        (obs, reward, terminated, truncated, info), (obs_space, action_space) = result, self._rollbook_spaces
        if obs_space is not None or action_space is not None:
            actions, obs = _by_lane(action_space, actions), _by_lane(obs_space, obs)
        self._rollbook_recorder.step(actions, obs, reward, terminated, truncated, info)
        return result


def _lane_seeds(base: Any, seed: Any, mask: Any) -> Any:
    if seed is None or isinstance(base, (vector.SyncVectorEnv, vector.AsyncVectorEnv)):
        return seed
    is_one = isinstance(seed, (int, np.integer))
    if type(base).__name__ == "AtariVectorEnv":  # it deals seeds out to just the lanes that it resets
        seeds = itertools.count(int(seed)) if is_one else iter(seed)
        return [next(seeds, None) if resets else None for resets in ([True] * base.num_envs if mask is None else mask)]
    return [seed] * base.num_envs if is_one else seed  # an env that steps its lanes itself has one generator for all


def _autoreset(env: Any) -> str:
    if _IS_0_29:
        return "same_step"
    # Sub-envs of one class share their metadata, into which every vector env writes its own mode.
    mode = own(list(layers(env))[-1], "autoreset_mode") or (env.metadata or {}).get("autoreset_mode")
    return _AUTORESETS.get(getattr(mode, "value", mode) or "", "next_step")


def _is_arrays(space: Any) -> bool:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return all(map(_is_arrays, space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces))
    return space is None or isinstance(space, _ARRAY_SPACES)


def _by_lane(space: Any, batch: Any) -> Any:
    """Gymnasium batches a space that is no array as a tuple with a value for each lane. The recorder wants a list."""
    if space is None:
        return batch
    if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
        return {key: _by_lane(space.spaces.get(key), part) for key, part in batch.items()}
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple) and len(batch) == len(space.spaces):
        return tuple(map(_by_lane, space.spaces, batch))
    return list(batch) if isinstance(batch, tuple) and not _is_arrays(space) else batch

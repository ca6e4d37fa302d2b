"""Records a Gymnasium `VectorEnv`, in any autoreset mode.

>>> envs = run.wrap(gymnasium.make_vec("CartPole-v1", num_envs=8))
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces, vector

from rollbook._recording.options import check_options
from rollbook._recording.session import Session
from rollbook._recording.vector_recorder import VectorRecorder
from rollbook._wrappers.layers import describe, layers

_IS_0_29 = not hasattr(vector, "VectorWrapper")
_Wrapper: Any = getattr(vector, "VectorEnvWrapper" if _IS_0_29 else "VectorWrapper")
_AUTORESETS = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


class RecordedVectorEnv(_Wrapper):  # type: ignore[misc]
    def __init__(self, env: Any, session: Session, options: Mapping[str, Any]) -> None:
        checked = check_options(options, env.num_envs)
        super().__init__(env)
        obs_space, action_space = (getattr(env, f"single_{name}_space", None) for name in ("observation", "action"))
        facts = describe(env, obs_space, action_space, session.problems)
        self._rollbook_recorder = VectorRecorder(session, checked, facts, env.num_envs, None, _autoreset(env), False)
        self._rollbook_spaces = [None if _is_arrays(space) else space for space in (obs_space, action_space)]
        self._rollbook_counts_seeds = isinstance(list(layers(env))[-1], (vector.SyncVectorEnv, vector.AsyncVectorEnv))

    def reset(self, **arguments: Any) -> Any:
        seed, options = arguments.get("seed"), arguments.get("options")
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None  # the env pops it
        obs, info = result = self.env.reset(**arguments)
        if isinstance(seed, (int, np.integer)) and not self._rollbook_counts_seeds:
            seed = [seed] * self.env.num_envs  # an env that steps its lanes itself has one generator for all
        self._rollbook_recorder.reset(_by_lane(self._rollbook_spaces[0], obs), info, seed=seed, mask=mask)
        return result

    def step(self, actions: Any) -> Any:
        recorder, (obs_space, action_space) = self._rollbook_recorder, self._rollbook_spaces
        given = recorder._copy_action(actions)
        obs, *rest = result = self.env.step(actions)
        recorder.step(_by_lane(action_space, given), _by_lane(obs_space, obs), *rest)
        return result

    def close(self, **arguments: Any) -> Any:
        self._rollbook_recorder.close()
        return self.env.close(**arguments)


def _autoreset(env: Any) -> str:
    if _IS_0_29:
        return "same_step"
    # Sub-envs of one class share their metadata, into which every vector env writes its own mode.
    own = vars(list(layers(env))[-1]).get("autoreset_mode")
    mode = own or (env.metadata or {}).get("autoreset_mode")
    return _AUTORESETS.get(getattr(mode, "value", mode) or "", "next_step")


def _is_arrays(space: Any) -> bool:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return all(map(_is_arrays, space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces))
    return space is None or isinstance(space, _ARRAY_SPACES)


def _by_lane(space: Any, batch: Any) -> Any:
    """Gymnasium batches a space that is no array as a tuple with a value for each lane. The recorder wants a list."""
    if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
        return {key: _by_lane(space.spaces.get(key), part) for key, part in batch.items()}
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple) and len(batch) == len(space.spaces):
        return tuple(map(_by_lane, space.spaces, batch))
    return list(batch) if isinstance(batch, tuple) and not _is_arrays(space) else batch

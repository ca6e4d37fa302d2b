"""Records a Gymnasium `VectorEnv`, in any autoreset mode.

>>> envs = run.wrap(gymnasium.make_vec("CartPole-v1", num_envs=8))
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces, vector

from rollbook._adapters.calls import NOT_GIVEN, ODD_STEP, action_of, argument, is_step, obs_and_info, positional
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import Passthrough
from rollbook._adapters.pools import is_pool, recorded_pool
from rollbook._capture.blocks import block_length
from rollbook._capture.starts import LaneStarts, Start
from rollbook._columns.column import Array
from rollbook._inspection.layers import innermost, is_named, own, stacks
from rollbook._inspection.rewards import Monitors

_IS_0_29 = not hasattr(vector, "VectorWrapper")
_Wrapper: Any = getattr(vector, "VectorEnvWrapper" if _IS_0_29 else "VectorWrapper")
_AUTORESETS = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
# Methods that step or reset the env without its own `step` or `reset`.
_DETOURS = ("send", "async_reset", "xla", "call")


class RecordedVectorEnv(Passthrough, _Wrapper):  # type: ignore[misc]
    def __new__(cls, env: Any = None, run: Any = None, options: Any = None, autoreset: str | None = None) -> Any:
        """EnvPool and ale-py have wrappers of their own. `pickle` and `copy` give no arguments."""
        if env is not None and is_pool(env.unwrapped):
            return recorded_pool(env, run, options, autoreset or _named_autoreset(env))
        return super().__new__(cls)

    def __init__(self, env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> None:
        base = env.unwrapped
        if _IS_0_29:
            self.env = env  # its `__init__` does no more, and refuses a vector env inside a plain `Wrapper`
        else:
            super().__init__(env)
        obs_space, action_space = (getattr(env, f"single_{name}_space", None) for name in ("observation", "action"))
        self._rollbook_spaces = [None if _is_arrays(space) else space for space in (obs_space, action_space)]
        self._rollbook_pending: Any = None  # what `reset_async` or `step_async` was given
        self._rollbook_monitors = Monitors(stacks(env), base.num_envs)
        self._rollbook_is_plain = self._rollbook_spaces == [None, None]
        self._rollbook_detour: str | None = None  # why it has lost track of the lanes, until they are all reset
        mode = autoreset or _named_autoreset(env)
        recorder = run.vector_recorder(base.num_envs, autoreset=mode, env=env, **options)
        self._rollbook_starts = LaneStarts(recorder, env)
        self.rollbook_recorder = recorder

    def __del__(self) -> None:
        """Some versions close the env here, though the loop may still hold it."""

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return partial(self._rollbook_take_detour, name) if name in _DETOURS and callable(found) else found

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        start = self._rollbook_start(arguments, keywords)
        return self._rollbook_reset(self.env.reset(*arguments, **keywords), *start)

    def reset_async(self, *arguments: Any, **keywords: Any) -> None:
        start = self._rollbook_start(arguments, keywords)
        self.env.reset_async(*arguments, **keywords)
        self._rollbook_pending = start

    def reset_wait(self, *arguments: Any, **keywords: Any) -> Any:
        return self._rollbook_reset(self.env.reset_wait(*arguments, **keywords), *self._rollbook_pending or ())

    def step(self, actions: Any = NOT_GIVEN, /, *more: Any, **keywords: Any) -> Any:
        recorder = self.rollbook_recorder
        if more or keywords or actions is NOT_GIVEN:
            arguments = positional(actions, more)
            given = recorder.snapshot(action_of(arguments, keywords))
            return self._rollbook_step(given, self.env.step(*arguments, **keywords))
        given, result = recorder.snapshot(actions), self.env.step(actions)
        if self._rollbook_is_plain and not self._rollbook_detour and type(result) is tuple and len(result) == 5:
            recorder.step(given, *result)
            starts = self._rollbook_starts
            starts.steps_left -= 1
            if starts.steps_left <= 0:
                starts.after_step(result[2], result[3])
            return result
        return self._rollbook_step(given, result)

    def step_async(self, *arguments: Any, **keywords: Any) -> None:
        given = self.rollbook_recorder.snapshot(action_of(arguments, keywords))
        self.env.step_async(*arguments, **keywords)
        self._rollbook_pending = given

    def step_wait(self, *arguments: Any, **keywords: Any) -> Any:
        return self._rollbook_step(self._rollbook_pending, self.env.step_wait(*arguments, **keywords))

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self.rollbook_recorder.close(forgotten=self._rollbook_monitors.read())
        return self.env.close(*arguments, **keywords)

    def _rollbook_take_detour(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        result = getattr(self.env, method)(*arguments, **keywords)
        recorder, called = self.rollbook_recorder, argument(arguments, keywords, 0, "name")
        if method == "async_reset" or (method == "call" and called == "reset"):
            recorder.reset(None, mask=True)
            return result
        if method == "call" and called != "step":
            return result
        self._rollbook_detour = f"the env was stepped through {'send and recv' if method == 'send' else method}"
        steps = _lanes_in(action_of(arguments, keywords)) if method == "send" else recorder.lanes
        recorder.skip(steps, self._rollbook_detour)
        return result

    def _rollbook_start(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
        """What `_rollbook_reset` needs to know from before the reset, which pops the mask and wipes the monitors."""
        options = argument(arguments, keywords, 1, "options")
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        seeds = _lane_seeds(self.env.unwrapped, argument(arguments, keywords, 0, "seed"))
        starts = self._rollbook_starts.before_reset(self.env, seeds, options, mask)
        return seeds, mask, self._rollbook_monitors.read(), starts

    def _rollbook_reset(
        self,
        result: Any,
        seeds: Any = None,
        mask: Any = None,
        before: Array | None = None,
        starts: Sequence[Start] = (),
    ) -> Any:
        (obs, info), recorder = obs_and_info(result), self.rollbook_recorder
        if type(info) is list and is_named(self.env, {"ProcConcatVec"}):
            info = _infos_of_workers(info, self.env.idx_starts, recorder.lanes)
        if mask is None:
            self._rollbook_detour = None
        forgotten = self._rollbook_monitors.forgotten_since(before)
        recorder.reset(_by_lane(self._rollbook_spaces[0], obs), info, seed=seeds, mask=mask, forgotten=forgotten)
        self._rollbook_starts.keep(starts)
        return result

    def _rollbook_step(self, actions: Any, result: Any) -> Any:
        recorder, (obs_space, action_space) = self.rollbook_recorder, self._rollbook_spaces
        if self._rollbook_detour or not is_step(result):
            recorder.skip(_lanes_in(actions), self._rollbook_detour or ODD_STEP)
            return result
        obs, reward, terminated, truncated, info = result
        if obs_space is not None or action_space is not None:
            actions, obs = _by_lane(action_space, actions), _by_lane(obs_space, obs)
        recorder.step(actions, obs, reward, terminated, truncated, info)
        starts = self._rollbook_starts
        starts.steps_left -= 1
        if starts.steps_left <= 0:
            starts.after_step(terminated, truncated)
        return result


def _lanes_in(actions: Any) -> int:
    return block_length(actions) or 1


def _infos_of_workers(info: list[Any], first_lanes: Sequence[int], lanes: int) -> list[Any]:
    """SuperSuit's reset gives a list for each worker, of pairs of a lane within it and that lane's info."""
    if not all(type(pairs) is list for pairs in info):
        return info
    by_lane = {first + lane: own for first, pairs in zip(first_lanes, info, strict=False) for lane, own in pairs}
    return list(map(by_lane.get, range(lanes)))


def _lane_seeds(base: Any, seed: Any) -> Any:
    if seed is None or isinstance(base, (vector.SyncVectorEnv, vector.AsyncVectorEnv)):
        return seed
    is_one = isinstance(seed, (int, np.integer))
    if is_one and is_named(base, {"ConcatVecEnv"}):  # SuperSuit counts up for each env, whose agents are its lanes
        return [seed + number for number, part in enumerate(base.vec_envs) for _ in range(part.num_envs)]
    if is_named(base, {"ProcConcatVec"}):  # which lane gets which seed is known only to its workers
        return None
    return [seed] * base.num_envs if is_one else seed  # an env that steps its lanes itself has one generator for all


def _named_autoreset(env: Any) -> str | None:
    if _IS_0_29:
        return "same_step" if isinstance(env.unwrapped, (vector.SyncVectorEnv, vector.AsyncVectorEnv)) else None
    # Sub-envs of one class share their metadata, into which every vector env writes its own mode.
    mode = own(innermost(env), "autoreset_mode") or (env.metadata or {}).get("autoreset_mode")
    name = getattr(mode, "value", mode)
    return name if name in _AUTORESETS.values() else _AUTORESETS.get(name or "")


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

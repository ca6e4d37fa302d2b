"""Records a TorchRL `EnvBase`, single or batched.

>>> collector = Collector(run.wrap(ParallelEnv(8, make_env)), policy, frames_per_batch=1024)
"""

import copy
import copyreg
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from tensordict import is_tensor_collection
from torchrl.envs import EnvBase

from rollbook._adapters.factory import RecorderFactory
from rollbook._base.errors import RollbookWarning
from rollbook._columns.column import Array
from rollbook._inspection import torchrl as inspection
from rollbook._inspection.layers import is_named, layers, own

_RAW_REWARD = "raw_reward"  # the info that gets each step's part of a `RewardSum`
# Common transforms put these among the observations. They are stored as infos.
_COUNTERS = (inspection.REWARD_SUM, "step_count", "is_init", "traj_count")
# TorchRL's functions that step an env only to learn about it.
_PROBES = {"check_env_specs", "auto_specs_", "init_", "init_stats"}
_REMEDY = "record its loop with run.vector_recorder(lanes, agents=...) or run.agent_recorder()"


def recorded_env(env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> Any:
    if autoreset not in (None, "disabled"):
        raise ValueError("a TorchRL env says itself when it resets; leave out autoreset=")
    if any(is_named(layer, {"AsyncEnvPool"}) for layer in layers(env)):
        raise TypeError("an AsyncEnvPool's steps return out of turn; wrap each env in the function that makes it")
    if own(env, "_torchrl_native_autoreset"):
        raise ValueError("with native_autoreset=True an episode's last observation is lost; leave that option out")
    return _twin(env, _Recording(env, run, dict(options)))


class _Keys:
    """Reads the parts of a step from an env's TensorDicts. Raises `TypeError` for an env that has no such parts."""

    def __init__(self, env: Any, named: Sequence[str]) -> None:
        self.shape, self.lanes = env.batch_size, env.batch_size.numel()
        rewards, observed = env.reward_keys, list(env.full_observation_spec.keys(True, True))
        if nested := [key for key in (*rewards, *env.done_keys) if not isinstance(key, str)]:
            raise TypeError(
                f"this env has rewards or ends for groups of agents, such as {nested[0]}; wrap the PettingZoo env "
                f"beneath it, as in PettingZooWrapper(run.wrap(env)), or {_REMEDY}"
            )
        if "reward" not in rewards:
            raise TypeError(f"this env's rewards are {rewards}; name one of them 'reward' with a RenameTransform")
        reward_shape, done_shape = env.full_reward_spec["reward"].shape, env.full_done_spec["done"].shape
        if len(reward_shape) > len(self.shape) + 1 or done_shape.numel() != self.lanes:
            raise TypeError(
                f"this env's batch is shaped {tuple(self.shape)}, its reward {tuple(reward_shape)} and its done "
                f"{tuple(done_shape)}, so it has not one of each for a lane; {_REMEDY}"
            )
        if self.shape and EnvBase._has_dynamic_specs.fget(env):  # a batched env's own says if it has no buffers
            raise TypeError("this env's lanes differ in shape; wrap each env in the function that makes it")
        self._actions = env.action_keys
        self._observed = [key for key in observed if key not in (*_COUNTERS, *named)]
        self._infos = [key for key in (*observed, *rewards) if key not in (*self._observed, "reward")]
        self._infos += [key for key in named if key not in self._infos]

    def action(self, data: Any) -> Any:
        return _lone(self._gather(data, self._actions))

    def obs(self, data: Any) -> Any:
        return _lone(self._gather(data, self._observed))

    def info(self, data: Any) -> dict[str, Any]:
        return {key: value for key in self._infos if (value := self.number(data, key)) is not None}

    def number(self, data: Any, key: str) -> Any:
        """Without the last axis of size 1 that TorchRL gives to rewards, flags and counters."""
        value = self._plain(data.get(key, None))
        has_axis = isinstance(value, np.ndarray) and value.shape[bool(self.shape) :] == (1,)
        return value[..., 0][()] if has_axis else value

    def mask(self, data: Any, key: str, default: bool) -> Array:
        flags = None if data is None else data.get(key, None)
        return np.full(self.lanes, default) if flags is None else flags.numpy(force=True).reshape(self.lanes).copy()

    def _gather(self, data: Any, keys: Sequence[Any]) -> dict[str, Any]:
        gathered: dict[str, Any] = {}
        for key in keys:
            *groups, last = (key,) if isinstance(key, str) else key
            node = gathered
            for group in groups:
                node = node.setdefault(group, {})
            node[last] = self._plain(data.get(key, None))
        return gathered

    def _plain(self, value: Any) -> Any:
        """With one axis for all lanes, or with none for a single env."""
        if value is None:
            return None
        if len(self.shape) > 1:
            value = value.flatten(0, len(self.shape) - 1)
        if is_tensor_collection(value):  # it holds texts or other objects
            return value.tolist()
        try:
            return value.numpy(force=True)
        except TypeError:  # NumPy has no bfloat16, which the recorder converts
            return value


class _Recording:
    """Makes a call of the env, and records it."""

    def __init__(self, env: Any, run: RecorderFactory, options: dict[str, Any]) -> None:
        self.env = env
        self._named = [key for key in map(options.get, ("raw_reward", "game_over")) if isinstance(key, str)]
        try:
            self._keys = _Keys(env, self._named)
        except RuntimeError as error:
            raise ValueError(
                f"this env's specs cannot be read ({error}); wrap it once it is set up, as by init_stats"
            ) from error
        found = inspection.inspect(env)
        if found.is_recorded_in_workers:
            raise ValueError("this env's workers already record it, and each step would count twice; wrap it once")
        has_sum = inspection.REWARD_SUM in env.full_observation_spec.keys()  # noqa: SIM118
        self._uses_sum = self._has_raw_sum = found.has_raw_sum and has_sum and not options.get("raw_reward")
        if self._uses_sum:
            options["raw_reward"] = _RAW_REWARD
        self._transforms = list(map(type, inspection.transforms(env)))
        self._is_followed = np.ones(self._keys.lanes, bool)  # the lanes whose every step since their reset was seen
        self._cause = ""  # why some are not
        self.recorder: Any = (
            run.vector_recorder(self._keys.lanes, autoreset="disabled", env=env, **options)
            if self._keys.shape
            else run.recorder(env=env, **options)
        )

    def reset(self, env: Any, call: Callable[..., Any], data: Any, keywords: Mapping[str, Any]) -> Any:
        mask = self._read(env, data, lambda keys: keys.mask(data, "_reset", True))
        is_whole = data is None or data.get("_reset", None) is None
        result = call(data, **keywords)
        if mask is not None:
            self._record_reset(env, result, None if is_whole else mask, keywords.get("seed"))
        return result

    def step(self, env: Any, call: Callable[[Any], Any], data: Any, following: Callable[[Any], Any]) -> Any:
        """`following` finds the step's outcome in what `call` returns."""
        given = self._read(env, data, lambda keys: self._given(keys, data))  # the env may overwrite these
        steps = data.batch_size.numel()
        result = call(data)
        if given is not None:
            action, active, earlier_sum = given
            outcome = self._read(env, None, lambda keys: self._outcome(keys, following(result), earlier_sum))
            steps = int(np.count_nonzero(active & ~self._is_followed))
            if outcome is not None and (active := active & self._is_followed).any():
                self.recorder.step(action, *outcome, **({} if active.all() else {"active": active}))
        if steps and not _is_probe():
            message = f"steps are not recorded until their lane is reset, because {self._cause}"
            self.recorder.note_loss("steps", message, steps, topic=self._cause)
        return result

    def step_and_reset(self, env: Any, data: Any) -> Any:
        """For an env that does both in its workers or in compiled code, where the two calls cannot be seen."""
        active = self._read(env, data, lambda keys: keys.mask(data, "_step", True))
        result = self.step(env, env.step_and_maybe_reset, data, lambda result: result[0].get("next"))
        if active is not None and (ended := active & self._keys.mask(result[0].get("next"), "done", False)).any():
            self._record_reset(env, result[1], ended, None)
        return result

    def _record_reset(self, env: Any, data: Any, mask: Array | None, seed: Any) -> None:
        if (start := self._read(env, data, lambda keys: (keys.obs(data), keys.info(data) or None))) is None:
            return
        self._is_followed |= True if mask is None else mask
        if self._keys.shape:
            self.recorder.reset(*start, mask=mask)
        elif mask is None or mask.all():
            self.recorder.reset(*start, seed=seed)

    def _given(self, keys: _Keys, data: Any) -> tuple[Any, Array, Any]:
        earlier_sum = keys.number(data, inspection.REWARD_SUM) if self._has_raw_sum else None
        return self.recorder.snapshot(keys.action(data)), keys.mask(data, "_step", True), copy.copy(earlier_sum)

    def _outcome(self, keys: _Keys, data: Any, earlier_sum: Any) -> tuple[Any, ...]:
        done, truncated = keys.mask(data, "done", False), keys.mask(data, "truncated", False)
        terminated = keys.mask(data, "terminated", False) if "terminated" in data else done & ~truncated
        flags: Sequence[Any] = (terminated, truncated | (done & ~terminated))
        info = keys.info(data)
        if earlier_sum is not None:
            info[_RAW_REWARD] = np.subtract(info[inspection.REWARD_SUM], earlier_sum, dtype=np.float64)
        flags = flags if keys.shape else [bool(flag[0]) for flag in flags]
        return keys.obs(data), keys.number(data, "reward"), *flags, info or None

    def _read(self, env: Any, data: Any, read: Callable[[_Keys], Any]) -> Any:
        """What `read` returns. If the call cannot be recorded, it is None, and each lane waits for its next reset."""
        if _is_probe():
            cause = "TorchRL reset the env to check it"
        elif env is not self.env:
            cause = "the env was called through a view of some of its workers"
        elif data is not None and data.batch_size != self._keys.shape:
            cause = "the env was called with a batch of another size than its own; for that, use run.vector_recorder"
        else:
            try:
                self._look_again()
                return read(self._keys)
            except Exception as error:  # the env may give anything, and the loop goes on
                cause = f"a TensorDict could not be read ({error!r})"
        self._is_followed[:], self._cause = False, cause
        return None

    def _look_again(self) -> None:
        """Programs and collectors add transforms to an env that is already wrapped. That begins a new stream."""
        if (kinds := list(map(type, inspection.transforms(self.env)))) == self._transforms:
            return
        if (keys := _Keys(self.env, self._named)).shape != self._keys.shape:
            raise TypeError("a transform has changed the env's batch size")
        self._keys, self._transforms = keys, kinds
        self._has_raw_sum = self._uses_sum and inspection.inspect(self.env).has_raw_sum
        self._is_followed[:], self._cause = False, "a transform was added in the middle of an episode"
        self.recorder.describe(self.env)


class _Recorded:
    """A second object with the env's own class and `__dict__`, which differs only in that its steps are recorded.

    TorchRL treats an env by its class, and a `TransformedEnv` around it would hide its `state_dict`. A loop calls the
    public methods, and an env above calls the private ones. Both go to the original, so that none is recorded twice.
    """

    __slots__ = ("_rollbook_env", "_rollbook_recording", "rollbook_recorder")
    _rollbook_env: Any
    _rollbook_recording: _Recording

    def reset(self, tensordict: Any = None, **keywords: Any) -> Any:
        return self._rollbook_recording.reset(self._rollbook_env, self._rollbook_env.reset, tensordict, keywords)

    def _reset(self, tensordict: Any = None, **keywords: Any) -> Any:
        return self._rollbook_recording.reset(self._rollbook_env, self._rollbook_env._reset, tensordict, keywords)

    def step(self, tensordict: Any) -> Any:
        env = self._rollbook_env
        return self._rollbook_recording.step(env, env.step, tensordict, lambda result: result.get("next"))

    def _step(self, tensordict: Any) -> Any:
        env = self._rollbook_env
        return self._rollbook_recording.step(env, env._step, tensordict, lambda result: result)

    def step_and_maybe_reset(self, tensordict: Any) -> Any:
        env = self._rollbook_env
        is_fused = type(env).step_and_maybe_reset is not EnvBase.step_and_maybe_reset
        # For a collector with `compact_obs`, a `ParallelEnv` would leave the observations out of its result.
        is_fused = is_fused and not getattr(env.collector, "_compact_next_keys", None)
        if is_fused or own(env, "_compiled_step_and_maybe_reset"):
            return self._rollbook_recording.step_and_reset(env, tensordict)
        return EnvBase.step_and_maybe_reset(self, tensordict)

    def compile(self, **keywords: Any) -> Any:
        self._rollbook_env.compile(**keywords)
        return self

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        if self._rollbook_env is self._rollbook_recording.env:  # first, since TorchRL kills a worker that is slow
            self._rollbook_recording.recorder.close()
        return self._rollbook_env.close(*arguments, **keywords)

    def _make_batched_view(self, indices: Any) -> Any:
        return _twin(self._rollbook_env._make_batched_view(indices), self._rollbook_recording)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_inplace_update":  # only a `TransformedEnv` sets it, on the env that it is put around
            _warn_of_hidden_state(self._rollbook_env)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{inspection.RECORDED}{self._rollbook_env!r})"

    def __copy__(self) -> Any:
        return copy.copy(self._rollbook_env)  # TorchRL's snapshots begin as copies, and must not share its `__dict__`

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (_own_class(self._rollbook_env),), (self._rollbook_env, self._rollbook_recording)

    def __setstate__(self, state: tuple[Any, _Recording]) -> None:
        env, recording = state
        object.__setattr__(self, "__dict__", env.__dict__)
        for name, value in zip(_Recorded.__slots__, (env, recording, recording.recorder), strict=True):
            object.__setattr__(self, name, value)

    def __del__(self) -> None:
        """The original closes itself, once nothing holds it."""


def _twin(env: Any, recording: _Recording) -> Any:
    twin = _blank(_own_class(env))
    twin.__setstate__((env, recording))
    return twin


def _blank(kind: type) -> Any:
    return object.__new__(_recorded_class(kind))


def _own_class(env: Any) -> type:
    return type(env).__bases__[-1] if isinstance(env, _Recorded) else type(env)


@cache
def _recorded_class(kind: type) -> Any:
    # An `EnvCreator` keeps its env's class, and is pickled for workers. A class says how only through its metaclass.
    metaclass = type("RecordedClass", (type(kind),), {})
    copyreg.pickle(metaclass, lambda _: (_recorded_class, (kind,)))
    return metaclass(kind.__name__, (_Recorded, kind), {"__module__": __name__})


def _is_probe() -> bool:
    frame = inspect.currentframe()
    while frame is not None and (name := frame.f_code.co_name) != "_bootstrap":  # above that lies a fork's parent
        if name in _PROBES and frame.f_globals.get("__name__", "").startswith("torchrl."):
            return True
        frame = frame.f_back
    return False


def _warn_of_hidden_state(env: Any) -> None:
    for transform in inspection.transforms(env):
        if is_named(transform, {"VecNorm", "VecNormV2", "ObservationNorm"}):
            message = (
                f"a TransformedEnv around a recorded env stays apart from it, so its state_dict lacks the "
                f"{type(transform).__name__} beneath. Add transforms with append_transform, or wrap the env last"
            )
            warnings.warn(message, RollbookWarning, stacklevel=2)


def _lone(values: dict[str, Any]) -> Any:
    """A dict with one entry is stored as that entry."""
    return values if len(values) > 1 else next(iter(values.values()), None)

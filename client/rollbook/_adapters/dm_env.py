"""Records a `dm_env.Environment`.

>>> env = run.wrap(dm_control.suite.load("cartpole", "swingup"))
"""

from collections.abc import Mapping
from typing import Any

import dm_env
import numpy as np

from rollbook._adapters.calls import action_of
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import Passthrough
from rollbook._inspection.layers import innermost
from rollbook._inspection.rewards import is_envpool

_FIRST, _MID, _LAST = dm_env.StepType.FIRST, dm_env.StepType.MID, dm_env.StepType.LAST


class RecordedEnvironment(Passthrough, dm_env.Environment):  # type: ignore[misc]
    _rollbook_inner = "_rollbook_env"  # not `env`, which the env may have itself

    def __init__(self, env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> None:
        if is_envpool(innermost(env)):
            raise TypeError(
                "EnvPool's dm_env interface gives a time limit the discount of a termination, so wrap cannot tell them "
                "apart; make the env with envpool.make_gymnasium, or record its loop with run.vector_recorder(lanes)"
            )
        if autoreset not in (None, "next_step"):
            raise ValueError("a dm_env.Environment says in each step whether it was a reset; leave out autoreset=")
        self._rollbook_env = env
        self.rollbook_recorder = run.recorder(env=env, **options)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._rollbook_env.reset(*arguments, **keywords)
        self.rollbook_recorder.reset(getattr(result, "observation", None))
        return result

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        recorder = self.rollbook_recorder
        action = recorder.snapshot(action_of(arguments, keywords))
        result = self._rollbook_env.step(*arguments, **keywords)
        try:
            obs, reward, discount, kind = result.observation, result.reward, result.discount, result.step_type
        except AttributeError:
            kind = None
        if type(kind) is not dm_env.StepType:
            kind = recorder.snapshot(kind)
            if np.ndim(kind) or kind not in (_FIRST, _MID, _LAST):
                recorder.skip(np.size(kind), "the env's step did not return the TimeStep of one env")
                return result
        if kind == _FIRST:
            recorder.reset(obs, counted=True)
        else:
            is_last = bool(kind == _LAST)
            terminated = is_last and _is_zero(recorder.snapshot(discount))
            recorder.step(action, obs, reward, terminated, is_last and not terminated, {"discount": discount})
        return result

    def observation_spec(self) -> Any:
        return self._rollbook_env.observation_spec()

    def action_spec(self) -> Any:
        return self._rollbook_env.action_spec()

    def reward_spec(self) -> Any:
        return self._rollbook_env.reward_spec()

    def discount_spec(self) -> Any:
        return self._rollbook_env.discount_spec()

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self.rollbook_recorder.close()
        return self._rollbook_env.close(*arguments, **keywords)


def _is_zero(discount: Any) -> bool:
    """Whether all its entries are, however they are nested."""
    if isinstance(discount, (dict, list, tuple)):
        return all(map(_is_zero, discount.values() if isinstance(discount, dict) else discount))
    return bool(np.all(discount == 0))

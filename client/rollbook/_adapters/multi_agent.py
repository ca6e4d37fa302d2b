"""Records an env whose `step` takes and returns dicts by agent, with `"__all__"` among its end flags.

RLlib's `MultiAgentEnv` and Phantom's `PhantomEnv` are such envs. Phantom's stages and messages are recorded too.

>>> env = run.wrap(SupplyChainEnv())
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Real
from types import CodeType, FunctionType
from typing import Any

from rollbook._adapters.calls import ODD_STEP, action_of, argument, is_set, is_step, obs_and_info
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import StandIn
from rollbook._inspection.layers import is_named, layers

_ALL = "__all__"
_MOST_ENDED = 10_000  # how many ended agents are remembered, since an endless episode has ever more


def is_multi_agent(env: Any, is_gymnasium: bool) -> bool:
    """Whether its steps will be dicts by agent. It is neither reset nor stepped to find out."""
    if not is_gymnasium:
        can_step = callable(getattr(env, "reset", None)) and callable(getattr(env, "step", None))
        return can_step and any(_is_known(layer) or _names_all(layer) for layer in layers(env))
    # An env or a wrapper that plays the other agents itself, or joins them into one, has one agent's action space.
    base = env.unwrapped
    if _is_known(base):
        return _has_one_action(base) or not _has_one_action(env)
    return not _has_one_action(env) and _names_all(base)


class RecordedMultiAgentEnv(StandIn):
    def __init__(self, env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> None:
        if autoreset not in (None, "disabled"):
            raise ValueError(
                f"a multi-agent env is reset by its loop, so autoreset cannot be {autoreset!r}; leave it out"
            )
        self._rollbook_env = env
        self._rollbook_phantom = next(filter(_is_phantom, layers(env)), None)
        self._rollbook_sent: list[Any] = []  # the messages for the next step, which include those of a reset
        self._rollbook_ended: set[Hashable] = set()  # the agents that have had no new observation since their end
        self.rollbook_recorder = run.agent_recorder(env=env, **options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{self._rollbook_env}>"

    def __getitem__(self, agent: Hashable) -> Any:
        return self._rollbook_env[agent]

    def __enter__(self) -> "RecordedMultiAgentEnv":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        self._rollbook_sent = []
        with self._rollbook_listening():
            result = self._rollbook_env.reset(*arguments, **keywords)
        self._rollbook_ended.clear()
        self.rollbook_recorder.reset(*obs_and_info(result), seed=argument(arguments, keywords, 0, "seed"))
        return result

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        recorder, ended = self.rollbook_recorder, self._rollbook_ended
        # Many loops answer every observation, even an agent's last. That action must not begin another life.
        actions = recorder.snapshot(_without(ended, action_of(arguments, keywords)))
        stage = _stage(self._rollbook_phantom)
        with self._rollbook_listening():
            result = self._rollbook_env.step(*arguments, **keywords)
        messages = list(map(_as_triple, self._rollbook_sent))
        self._rollbook_sent.clear()
        if not is_step(result) or not (isinstance(result[1], Mapping) or isinstance(result[2], Mapping)):
            recorder.skip(1, "the env's step gave no rewards or flags by agent" if is_step(result) else ODD_STEP)
            return result

        obs, reward, terminated, truncated, info = result
        flagged = _flagged(terminated) | _flagged(truncated)
        if ended:
            if isinstance(obs, Mapping):
                ended -= obs.keys() - flagged
            reward, info = _without(_unpaid(ended, reward), reward), _without(ended, info)
        recorder.step(actions, obs, reward, terminated, truncated, info, stage=stage, messages=messages or None)
        if _ALL in flagged or len(ended) > _MOST_ENDED:
            ended.clear()
        if _ALL not in flagged:
            ended |= flagged
        return result

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self.rollbook_recorder.close()
        return self._rollbook_env.close(*arguments, **keywords) if hasattr(self._rollbook_env, "close") else None

    def _rollbook_listening(self) -> Any:
        phantom = self._rollbook_phantom
        return nullcontext() if phantom is None else _listening(phantom.network.resolver, self._rollbook_sent)


def _is_known(layer: Any) -> bool:
    """Other libraries use both names for envs of other kinds."""
    is_rllib = any(
        kind.__name__ == "MultiAgentEnv" and kind.__module__.startswith("ray.") for kind in type(layer).__mro__
    )
    return is_rllib or _is_phantom(layer)


def _is_phantom(layer: Any) -> bool:
    return is_named(layer, {"PhantomEnv"}) and hasattr(getattr(layer, "network", None), "resolver")


def _has_one_action(env: Any) -> bool:
    space = getattr(env, "action_space", None)
    return space is not None and not isinstance(getattr(space, "spaces", space), Mapping)


def _names_all(layer: Any) -> bool:
    """Whether one of its methods has the text `"__all__"`, which is the only sign that a plain class gives."""

    def is_in(constant: Any) -> bool:
        if isinstance(constant, (CodeType, tuple)):
            return any(map(is_in, constant.co_consts if isinstance(constant, CodeType) else constant))
        return isinstance(constant, str) and constant == _ALL

    methods = (each for kind in type(layer).__mro__ for each in vars(kind).values() if isinstance(each, FunctionType))
    return any(is_in(getattr(inspect.unwrap(method), "__code__", None)) for method in methods)


def _stage(phantom: Any) -> Hashable:
    """The stage of the step that is about to be taken."""
    if phantom is not None and is_named(phantom, {"StackelbergEnv"}):  # it names none, and its leaders move first
        return "followers" if phantom.current_step % 2 else "leaders"
    stage: Hashable = getattr(phantom, "current_stage", None)
    return stage


@contextmanager
def _listening(resolver: Any, sent: list[Any]) -> Iterator[None]:
    """Add to `sent` each message that is pushed meanwhile.

    The resolver's own tracking is left alone. It is off by default, and an env that uses it may clear it mid-step.
    """
    earlier = vars(resolver).get("push")
    resolver.push = partial(_push, resolver.push, sent)
    try:
        yield
    finally:
        if earlier is None:
            del resolver.push
        else:
            resolver.push = earlier


def _push(push: Callable[..., Any], sent: list[Any], /, *arguments: Any, **keywords: Any) -> Any:
    sent.append(argument(arguments, keywords, 0, "message"))
    return push(*arguments, **keywords)


def _as_triple(message: Any) -> Any:
    """Anything but Phantom's `Message` is left for the recorder to judge."""
    try:
        return message.sender_id, message.receiver_id, message.payload
    except AttributeError:
        return message


def _flagged(flags: Any) -> set[Hashable]:
    by_agent = flags if isinstance(flags, Mapping) else {_ALL: flags}
    return {agent for agent, flag in by_agent.items() if is_set(flag)}


def _unpaid(agents: Set[Hashable], reward: Any) -> set[Hashable]:
    """Those of `agents` whose reward is zero."""
    given = reward.items() if isinstance(reward, Mapping) else ()
    return {agent for agent, value in given if agent in agents and isinstance(value, Real) and not value}


def _without(agents: Set[Hashable], values: Any) -> Any:
    """What is no mapping is left for the recorder to judge."""
    if not isinstance(values, Mapping) or (not agents and type(values) is dict):
        return values
    return {agent: value for agent, value in values.items() if agent not in agents}

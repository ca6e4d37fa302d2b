"""Records a PettingZoo `ParallelEnv` or `AECEnv`.

>>> env = run.wrap(tictactoe_v3.env())

The wrappers read the env's attributes, and call nothing on it that the loop did not: to observe may cost time, or
draw from the env's generator.
"""

from collections.abc import Callable, Hashable, Mapping, Set
from operator import attrgetter
from typing import Any

import numpy as np
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper  # type: ignore[import-untyped]

from rollbook._adapters.calls import NOT_GIVEN, ODD_STEP, action_of, argument, obs_and_info, positional
from rollbook._adapters.passthrough import Passthrough
from rollbook._capture.agent_recorder import AgentRecorder
from rollbook._capture.pad import IS_COMPILED
from rollbook._episodes.options import EnvFacts, Options, check_options
from rollbook._inspection.facts import describe
from rollbook._inspection.layers import layers, own
from rollbook._writer.session import Session

_MOST_FORGOTTEN_DEAD = 10_000  # ids that the env has stopped mentioning; an endless episode has ever more of them


class RecordedParallelEnv(Passthrough, BaseParallelWrapper):  # type: ignore[misc]
    agents = property(attrgetter("env.agents"))  # loops read it at every step, and `__getattr__` is slow

    def __init__(self, env: Any, session: Session, options: Mapping[str, Any], autoreset: str | None) -> None:
        checked = _checked(options, autoreset)
        super().__init__(env)
        self._rollbook_dead: set[Hashable] = set()
        self._rollbook_recorder = AgentRecorder(session, checked, _facts(env, checked, session))

    def __str__(self) -> str:
        return str(self.env)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.env.reset(*arguments, **keywords)
        obs, info = obs_and_info(result)
        present = _agents(self.env)
        self._rollbook_dead = set(obs) - present if isinstance(obs, Mapping) else set()
        self._rollbook_recorder.reset(_of(present, obs), _of(present, info), seed=_seed(arguments, keywords))
        return result

    def step(self, actions: Any = NOT_GIVEN, /, *more: Any, **keywords: Any) -> Any:
        arguments = positional(actions, more) if more or keywords or actions is NOT_GIVEN else None
        if arguments is not None:
            actions = action_of(arguments, keywords)
        env, recorder, dead = self.env, self._rollbook_recorder, self._rollbook_dead
        agents = [*getattr(env, "agents", ())]
        given = actions if type(actions) is dict and [*actions] == agents else _of(set(agents), actions)
        if type(given) is dict:
            given = recorder._copy_actions(given)
        result = env.step(actions) if arguments is None else env.step(*arguments, **keywords)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            recorder._leave_out(1, ODD_STEP)
            return result

        is_same_cast = IS_COMPILED and not dead and [*getattr(env, "agents", ())] == agents
        if is_same_cast and recorder._stream.took_agents(agents, given, obs, reward, terminated, truncated, info):
            return result
        terminated, truncated = recorder._ends(terminated), recorder._ends(truncated)
        before, after, flagged = set(agents), _agents(env), terminated.keys() | truncated.keys()
        rewarded, staying = _given(reward), after - flagged
        dead -= staying  # their ids are in use again
        ending = flagged - dead
        with_rows = (before - dead) | ending | (staying & rewarded)
        recorder.step(
            _of(with_rows, given),
            _of(with_rows | staying, obs),
            _of(with_rows, reward),
            _of(ending, terminated),
            _of(ending, truncated),
            _of(with_rows, info),
        )
        dead |= ending
        if len(dead) > len(flagged) + _MOST_FORGOTTEN_DEAD:
            dead &= flagged
        recorder._lose_rewards(rewarded - with_rows)
        return result

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self._rollbook_recorder.close()
        return self.env.close(*arguments, **keywords)


class RecordedAECEnv(Passthrough, BaseWrapper):  # type: ignore[misc]
    def __init__(self, env: Any, session: Session, options: Mapping[str, Any], autoreset: str | None) -> None:
        checked = _checked(options, autoreset)
        super().__init__(env)
        self._rollbook_owed: set[Hashable] = set()  # agents that have ended, and not yet seen their final observation
        self._rollbook_recorder = AgentRecorder(session, checked, _facts(env, checked, session), late_finals=True)

    def __str__(self) -> str:
        return str(self.env)

    def agent_iter(self, *arguments: Any, **keywords: Any) -> Any:
        return self.env.agent_iter(*arguments, **keywords)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.env.reset(*arguments, **keywords)
        self._rollbook_owed.clear()
        self._rollbook_recorder.reset(None, _of(_agents(self.env), self.env.infos), seed=_seed(arguments, keywords))
        return result

    def last(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.env.last(*arguments, **keywords)
        self._rollbook_saw(self.env.agent_selection, result[0])
        return result

    def observe(self, agent: Any) -> Any:
        obs = self.env.observe(agent)
        self._rollbook_saw(agent, obs)
        return obs

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        env, recorder, owed = self.env, self._rollbook_recorder, self._rollbook_owed
        before = _agents(env)
        if not before:  # not yet reset, or over: the env has its own words for that
            return env.step(*arguments, **keywords)
        actor, dead = env.agent_selection, _flagged(env, recorder)
        given = recorder._copy_action(action_of(arguments, keywords))
        result = env.step(*arguments, **keywords)

        flagged, after, rewards = _flagged(env, recorder), _agents(env), env.rewards
        living = (before - dead) | (after - (dead & flagged))
        ending = living & flagged
        record: Callable[..., None]
        if actor not in dead:
            rewarded, record = _given(rewards), recorder.step
            actions, with_rows = {actor: given}, {actor} | ending | (living & rewarded)
        else:
            rewarded, record = set(), recorder._step_off_the_clock
            actions, with_rows = {}, ending  # a dead step is no step, unless the env ends others in it
            if actor in owed:
                owed.remove(actor)
                recorder._observe(actor, None)
        if with_rows:
            for agent in owed & with_rows:  # its id is in use again
                owed.remove(agent)
                recorder._observe(agent, None)
            ends = _of(ending, env.terminations), _of(ending, env.truncations)
            record(actions, None, _of(with_rows, rewards), *ends, _of(with_rows, env.infos))
            owed |= ending
        recorder._lose_rewards(rewarded - with_rows)
        return result

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self._rollbook_owed.clear()
        self._rollbook_recorder.close()
        return self.env.close(*arguments, **keywords)

    def _rollbook_saw(self, agent: Hashable, obs: Any) -> None:
        if obs is None:
            return
        env, recorder, owed = self.env, self._rollbook_recorder, self._rollbook_owed
        if agent in owed:
            owed.remove(agent)
            if agent not in _agents(env) or agent in _flagged(env, recorder):
                recorder._observe(agent, obs)
                return
            recorder._observe(agent, None)  # it is alive again, and this is its new life's
        if (
            agent == getattr(env, "agent_selection", None)
            and agent in _agents(env)
            and agent not in _flagged(env, recorder)
        ):
            recorder._observe(agent, obs)


def _seed(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return argument(arguments, keywords, 0, "seed")


def _agents(env: Any) -> set[Hashable]:
    return set(getattr(env, "agents", ()))


def _flagged(env: Any, recorder: AgentRecorder) -> set[Hashable]:
    ends = (*env.terminations.items(), *env.truncations.items())
    return {agent for agent, flag in ends if flag is not False and recorder._flag(flag)}


def _of(agents: Set[Hashable], values: Any) -> Any:
    """The entries of `agents`. What is no dict is left for the recorder to judge."""
    if type(values) is dict and values.keys() == agents:
        return values
    if type(values) is not dict and not isinstance(values, Mapping):
        return values
    return {agent: value for agent, value in values.items() if agent in agents}


def _given(values: Any) -> set[Hashable]:
    """The agents whose reward is not zero."""
    if type(values) is not dict and not isinstance(values, Mapping):
        return set()
    try:
        return {agent for agent, value in values.items() if value}
    except (ValueError, RuntimeError):  # arrays of several numbers, of which the recorder will warn
        return {agent for agent, value in values.items() if np.ndim(value) or value}


def _checked(options: Mapping[str, Any], autoreset: str | None) -> Options:
    if autoreset not in (None, "disabled"):
        raise ValueError(f"a PettingZoo env is reset by its loop, so autoreset cannot be {autoreset!r}; leave it out")
    return check_options(options)


def _facts(env: Any, options: Options, session: Session) -> EnvFacts:
    return describe(env, _spaces(env, "observation_space"), _spaces(env, "action_space"), options, session.problems)


def _spaces(env: Any, method: str) -> Any:
    """Each agent's space, if the env keeps them in a dict and no wrapper may have changed them."""
    for layer in layers(env):
        if isinstance(spaces := own(layer, f"{method}s"), Mapping):
            return dict(spaces)
        owner = getattr(getattr(type(layer), method, None), "__module__", "")
        if not owner.startswith(("pettingzoo.utils.wrappers.base", "pettingzoo.utils.conversions")):
            break
    return None

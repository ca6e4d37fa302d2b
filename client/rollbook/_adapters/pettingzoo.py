"""Records a PettingZoo `ParallelEnv` or `AECEnv`.

>>> env = run.wrap(tictactoe_v3.env())

The wrappers read the env's attributes, and call nothing on it that the loop did not: to observe may cost time, or
draw from the env's generator.
"""

from collections.abc import Hashable, Mapping, Set
from operator import attrgetter
from typing import Any

import numpy as np
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper  # type: ignore[import-untyped]

from rollbook._adapters.calls import NOT_GIVEN, ODD_STEP, action_of, is_set, obs_and_info, positional, seed_and_options
from rollbook._adapters.factory import RecorderFactory
from rollbook._adapters.passthrough import Passthrough
from rollbook._capture.agent_recorder import AgentRecorder
from rollbook._capture.starts import Starts

# How many dead agents are remembered after the env has stopped mentioning them. An endless episode has ever more.
_MOST_FORGOTTEN_DEAD = 10_000


class RecordedParallelEnv(Passthrough, BaseParallelWrapper):  # type: ignore[misc]
    agents = property(attrgetter("env.agents"))  # loops read it at every step, and `__getattr__` is slow

    def __init__(self, env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> None:
        _check_autoreset(autoreset)
        super().__init__(env)
        self._rollbook_dead: set[Hashable] = set()
        recorder = run.agent_recorder(env=env, **options)
        self._rollbook_starts = Starts(recorder)
        self.rollbook_recorder = recorder

    def __str__(self) -> str:
        return str(self.env)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        seed, options = seed_and_options(arguments, keywords)
        starts = self._rollbook_starts.before_reset(self.env, seed, options)
        result = self.env.reset(*arguments, **keywords)
        obs, info = obs_and_info(result)
        present = _agents(self.env)
        self._rollbook_dead = set(obs) - present if isinstance(obs, Mapping) else set()
        self.rollbook_recorder.reset(_of(present, obs), _of(present, info), seed=seed)
        self._rollbook_starts.keep(starts)
        return result

    def step(self, actions: Any = NOT_GIVEN, /, *more: Any, **keywords: Any) -> Any:
        arguments = positional(actions, more) if more or keywords or actions is NOT_GIVEN else None
        if arguments is not None:
            actions = action_of(arguments, keywords)
        env, recorder, dead = self.env, self.rollbook_recorder, self._rollbook_dead
        agents = [*getattr(env, "agents", ())]
        is_for_all = type(actions) is dict and [*actions] == agents
        given = recorder.snapshot(actions if is_for_all else _of(set(agents), actions))
        result = env.step(actions) if arguments is None else env.step(*arguments, **keywords)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            recorder.skip(1, ODD_STEP)
            return result

        if [*getattr(env, "agents", ())] == agents and _all_go_on(agents, *result):
            if dead:
                dead.difference_update(agents)
            recorder.step(given, obs, reward, terminated, truncated, info)
            return result
        before, after, flagged = set(agents), _agents(env), _flagged(terminated, truncated)
        rewarded, staying = _given(reward), after - flagged
        dead -= staying  # their ids are in use again
        ending = flagged - dead
        with_rows = (before - dead) | ending | (staying & rewarded)
        recorder.step(
            _of(with_rows, given),
            _of(with_rows | staying, obs),
            _of(with_rows, reward),
            _of(with_rows, terminated),
            _of(with_rows, truncated),
            _of(with_rows, info),
        )
        dead |= ending
        if len(dead) > len(flagged) + _MOST_FORGOTTEN_DEAD:
            dead &= flagged
        _lose_rewards(recorder, rewarded - with_rows)
        return result

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self.rollbook_recorder.close()
        return self.env.close(*arguments, **keywords)


class RecordedAECEnv(Passthrough, BaseWrapper):  # type: ignore[misc]
    def __init__(self, env: Any, run: RecorderFactory, options: Mapping[str, Any], autoreset: str | None) -> None:
        _check_autoreset(autoreset)
        super().__init__(env)
        self._rollbook_owed: set[Hashable] = set()  # agents that have ended, and not yet seen their final observation
        recorder = run.agent_recorder(env=env, turn_based=True, **options)
        self._rollbook_starts = Starts(recorder)
        self.rollbook_recorder = recorder

    def __str__(self) -> str:
        return str(self.env)

    def agent_iter(self, *arguments: Any, **keywords: Any) -> Any:
        return self.env.agent_iter(*arguments, **keywords)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        seed, options = seed_and_options(arguments, keywords)
        starts = self._rollbook_starts.before_reset(self.env, seed, options)
        result = self.env.reset(*arguments, **keywords)
        self._rollbook_owed.clear()
        self.rollbook_recorder.reset(None, _of(_agents(self.env), self.env.infos), seed=seed)
        self._rollbook_starts.keep(starts)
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
        env, recorder, owed = self.env, self.rollbook_recorder, self._rollbook_owed
        before = _agents(env)
        if not before:  # not yet reset, or over: the env has its own words for that
            return env.step(*arguments, **keywords)
        actor, dead = env.agent_selection, _ended(env)
        given = recorder.snapshot({actor: action_of(arguments, keywords)})
        result = env.step(*arguments, **keywords)

        flagged, after, rewards = _ended(env), _agents(env), env.rewards
        living = (before - dead) | (after - (dead & flagged))
        ending = living & flagged
        if actor not in dead:
            rewarded = _given(rewards)
            actions, with_rows = given, {actor} | ending | (living & rewarded)
        else:
            rewarded = set()
            actions, with_rows = {}, ending  # a dead step is no step, unless the env ends others in it
            if actor in owed:
                owed.remove(actor)
                recorder.observe(actor, None)
        if with_rows:
            for agent in owed & with_rows:  # its id is in use again
                owed.remove(agent)
                recorder.observe(agent, None)
            ends = _of(with_rows, env.terminations), _of(with_rows, env.truncations)
            infos = _of(with_rows, env.infos)
            recorder.step(actions, None, _of(with_rows, rewards), *ends, infos, counted=actor not in dead)
            owed |= ending
        _lose_rewards(recorder, rewarded - with_rows)
        return result

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        self._rollbook_owed.clear()
        self.rollbook_recorder.close()
        return self.env.close(*arguments, **keywords)

    def _rollbook_saw(self, agent: Hashable, obs: Any) -> None:
        if obs is None:
            return
        env, recorder, owed = self.env, self.rollbook_recorder, self._rollbook_owed
        if agent in owed:
            owed.remove(agent)
            if agent not in _agents(env) or agent in _ended(env):
                recorder.observe(agent, obs)
                return
            recorder.observe(agent, None)  # it is alive again, and this is its new life's
        if agent == getattr(env, "agent_selection", None) and agent in _agents(env) and agent not in _ended(env):
            recorder.observe(agent, obs)


def _agents(env: Any) -> set[Hashable]:
    return set(getattr(env, "agents", ()))


def _all_go_on(agents: list[Hashable], obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bool:
    """Whether a step has values for just those agents, and ends none of them."""
    try:
        return [*obs] == [*reward] == [*info] == agents and not any(terminated.values()) and not any(truncated.values())
    except Exception:  # it is not the usual dicts of flags
        return False


def _flagged(*flags: Any) -> set[Hashable]:
    by_agent = (each if isinstance(each, Mapping) else {"__all__": each} for each in flags)
    return {agent for each in by_agent for agent, flag in each.items() if flag is not False and is_set(flag)}


def _ended(env: Any) -> set[Hashable]:
    return _flagged(env.terminations, env.truncations)


def _lose_rewards(recorder: AgentRecorder, agents: Set[Hashable]) -> None:
    """Count as lost the rewards that an env gave to agents with no life to hold them."""
    if agents:
        message = (
            f"a reward for {next(iter(agents))!r} was not recorded, because that agent is not alive. "
            "For it to count, the env must give it no later than the agent's end flag"
        )
        recorder.note_loss("rewards", message, len(agents), topic="rewards for the dead")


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


def _check_autoreset(autoreset: str | None) -> None:
    if autoreset not in (None, "disabled"):
        raise ValueError(f"a PettingZoo env is reset by its loop, so autoreset cannot be {autoreset!r}; leave it out")

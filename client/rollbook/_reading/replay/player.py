"""Steps an env through recorded episodes, and raises where it does not do what the record says."""

import copy
import math
import zlib
from collections.abc import Hashable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from rollbook._base.limits import BIT_GENERATORS
from rollbook._columns import codec
from rollbook._columns.plain import plain
from rollbook._reading.replay.record import Episode, Reset, Row

_LONE_AGENT = "agent"
_SCORE_TOLERANCE = 1e-4  # monitors round their returns, or add them up as float32


class Difference(Exception):
    """Its text says where and how the env left the record."""


class Player:
    def __init__(self, env: Any, unchecked: Set[str]) -> None:
        """`unchecked` has "obs" or "reward" if the env cannot be expected to give those as they were recorded."""
        self.digest = 0  # of the observations that were not compared with the record
        self.has_checked_score = False  # of the latest episode
        self._env = env
        self._unchecked = unchecked
        self._episode = self._t = 0

    def play(self, episode: Episode) -> Iterator[None]:
        """Yields when the env shows its first state, and again after each step."""
        self._episode, self._t, self.has_checked_score = episode.number, 0, False
        try:
            for reset in episode.resets:
                result = self._reset(reset)
            has_agents = hasattr(getattr(self._env, "unwrapped", self._env), "possible_agents")
            if hasattr(type(self._env), "agent_iter"):
                yield from self._play_turns(episode)
            elif not has_agents and all(step.keys() == {_LONE_AGENT} for step in episode.steps):
                yield from self._play_alone(episode, result[0])
            else:
                yield from self._play_together(episode, result[0])
        except Difference:
            raise
        except Exception as error:  # a foreign env may raise anything
            raise self._difference(f"the env raised {error!r}") from error

    def _reset(self, reset: Reset) -> Any:
        if reset.generator is not None:
            _restore(self._env.unwrapped, reset.generator)
        given = {"seed": reset.seed, "options": copy.deepcopy(reset.options)}
        return self._env.reset(**{name: value for name, value in given.items() if value is not None})

    def _play_alone(self, episode: Episode, obs: Any) -> Iterator[None]:
        total, info, has_ended = 0.0, {}, False
        for self._t, step in enumerate(episode.steps):
            row = step[_LONE_AGENT]
            self._check_obs(None, row.obs, obs)
            yield
            if row.action is None:
                raise self._difference("no action is on record")
            obs, reward, terminated, truncated, info = self._env.step(row.action)
            self._check_outcome(None, row, reward, terminated, truncated)
            total, has_ended = total + np.sum(reward), terminated or truncated
        self._check_obs(None, episode.finals.get(_LONE_AGENT), obs, "the last observation")
        if self._unchecked and has_ended and episode.score is not None:
            self._check_score(episode.score, info.get("episode"), total, len(episode.steps))
        yield

    def _play_together(self, episode: Episode, obs: Any) -> Iterator[None]:
        latest = dict(obs)
        for self._t, step in enumerate(episode.steps):
            for agent, row in step.items():
                self._check_obs(agent, row.obs, latest.get(agent))
            yield
            actions = {agent: row.action for agent, row in step.items() if row.action is not None}
            obs, rewards, terminations, truncations, _ = self._env.step(actions)
            latest.update(obs)
            self._check_outcomes(step, rewards, terminations, truncations)
        for agent, final in episode.finals.items():
            self._check_obs(agent, final, latest.get(agent), "the last observation")
        yield

    def _play_turns(self, episode: Episode) -> Iterator[None]:
        """A dead agent's turn is on record only if it ended others."""
        env = self._env
        for self._t, step in enumerate(episode.steps):
            yield
            actors = [agent for agent, row in step.items() if row.action is not None]
            while env.agents and _has_ended(env, env.agent_selection) and (actors or not _have_ended(env, step)):
                env.step(None)
            for actor in actors:
                if not _same(actor, env.agent_selection):
                    raise self._difference(f"it is the turn of {env.agent_selection!r}, and the record has {actor!r}")
                if step[actor].obs is not None:  # to observe may draw from the env's generator
                    self._check_obs(actor, step[actor].obs, env.observe(env.agent_selection))
                env.step(step[actor].action)
            self._check_outcomes(step, env.rewards, env.terminations, env.truncations)
        yield

    def _check_obs(self, agent: Hashable, recorded: Any, played: Any, what: str = "the observation") -> None:
        played = plain(played, _Quiet())
        if "obs" in self._unchecked or recorded is None:
            self.digest = zlib.crc32(codec.dumps(played).encode(), self.digest)
        elif not _same(recorded, played):
            raise self._differs(what, agent, played, recorded)

    def _check_outcomes(self, step: Mapping[Hashable, Row], rewards: Any, terminations: Any, truncations: Any) -> None:
        for agent, row in step.items():
            terminated = terminations.get(agent) or (row.terminated and terminations.get("__all__"))
            truncated = truncations.get(agent) or truncations.get("__all__")
            self._check_outcome(agent, row, rewards.get(agent, 0), terminated, truncated)

    def _check_outcome(self, agent: Hashable, row: Row, reward: Any, terminated: Any, truncated: Any) -> None:
        if row.reward is not None and "reward" not in self._unchecked:
            played = np.asarray(reward, np.float64)
            # Stable-Baselines3 passes rewards on as float32.
            if not (_same(row.reward, played) or _same(row.reward, played.astype(np.float32))):
                raise self._differs("the reward", agent, played, row.reward)
        if bool(terminated) != row.terminated:
            raise self._differs("terminated", agent, bool(terminated), row.terminated)
        if truncated and not (row.truncated or row.terminated):
            raise self._differs("truncated", agent, True, False)

    def _check_score(self, recorded: tuple[float, int], reported: Any, total: float, length: int) -> None:
        if isinstance(reported, Mapping) and {"r", "l"} <= reported.keys():
            total, length = float(np.sum(reported["r"])), int(np.sum(reported["l"]))
        elif length != recorded[1]:  # the monitor counted other steps, and this env has none
            return
        is_close = math.isclose(total, recorded[0], rel_tol=_SCORE_TOLERANCE, abs_tol=_SCORE_TOLERANCE)
        if not is_close or length != recorded[1]:
            raise self._differs("the monitor's (return, length)", None, (float(total), length), recorded)
        self.has_checked_score = True

    def _differs(self, what: str, agent: Hashable, played: Any, recorded: Any) -> Difference:
        whose = "" if agent is None else f" of {agent!r}"
        return self._difference(f"{what}{whose} is {_brief(played)}, and the record has {_brief(recorded)}")

    def _difference(self, how: str) -> Difference:
        return Difference(f"at step {self._t} of episode {self._episode}, {how}")


class _Quiet:
    """The recorder has told of what is not plain."""

    def kept_as_repr(self, value: object) -> None:
        pass

    def lost(self, cause: str) -> None:
        pass


def _restore(env: Any, state: dict[str, Any]) -> None:
    """In place if it can, since the env's parts may hold the generator too."""
    if (name := state.get("bit_generator")) not in BIT_GENERATORS:
        raise ValueError(f"{name!r} is none of NumPy's generators")
    if type(getattr(getattr(env, "np_random", None), "bit_generator", None)).__name__ != name:
        env.np_random = np.random.Generator(getattr(np.random, str(name))())
    env.np_random.bit_generator.state = state


def _has_ended(env: Any, agent: Hashable) -> bool:
    return bool(env.terminations.get(agent, True) or env.truncations.get(agent, True))


def _have_ended(env: Any, step: Mapping[Hashable, Row]) -> bool:
    return all(_has_ended(env, agent) for agent in step)


def _same(recorded: Any, played: Any) -> bool:
    """Whether they are equal, once `played` has the precision that a vector env's buffer may have given it."""
    if isinstance(recorded, dict) or isinstance(played, dict):
        is_alike = isinstance(recorded, dict) and isinstance(played, dict) and recorded.keys() == played.keys()
        return is_alike and all(_same(part, played[key]) for key, part in recorded.items())
    if isinstance(recorded, (list, tuple)) and isinstance(played, (list, tuple)):
        return len(recorded) == len(played) and all(map(_same, recorded, played))
    try:
        old, new = np.asarray(recorded), np.asarray(plain(played, _Quiet()))
    except ValueError:  # ragged, beside a value that is no list
        return False
    if old.dtype.kind not in "biuf" or new.dtype.kind not in "biuf":
        return bool(np.array_equal(old, new))
    new = new.astype(old.dtype) if old.dtype.kind == "f" else new
    return bool(np.array_equal(old, new, equal_nan=old.dtype.kind == "f"))


def _brief(value: Any) -> str:
    with np.printoptions(threshold=12, edgeitems=2, floatmode="unique"):
        text = " ".join((str(value) if isinstance(value, (np.ndarray, np.generic)) else repr(value)).split())
    return text if len(text) <= 120 else f"{text[:120]}…"

"""The recorder for one agent in one env."""

from time import time
from typing import Any

from numpy import ndarray

from rollbook._formats.plain import IMMUTABLE
from rollbook._recording.lanes import LaneSetup, LaneTrack
from rollbook._recording.ledger import Ledger
from rollbook._recording.recorder import BaseRecorder
from rollbook._recording.tape import Reset

LONE_AGENT = "agent"
_UNSEEDED = Reset()


class Recorder(BaseRecorder):
    """Records a hand-written loop with one agent. `Run.recorder` makes it.

    >>> rec.reset(*env.reset())
    >>> rec.step(action, *env.step(action))
    """

    def reset(self, obs: Any, info: Any = None, *, seed: int | None = None) -> None:
        """Start an episode. One that is still open ends as interrupted."""
        event = _UNSEEDED if seed is None else Reset([self._seed(seed)])
        obs = self._copy(obs, self._of_obs) if self._keeps_obs else None
        self._last = self._put(event, obs, None if info is None else self._copy_info(info))

    def step(
        self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any = False, info: Any = None
    ) -> None:
        """Record a transition. `obs` is the observation that followed; it, `action` and `reward` may be None.

        Everything is copied before this returns.
        """
        # This runs once for each step of a training run: the common cases are spelled out to save calls.
        stream = self._stream
        if stream.room <= 0:
            stream = self._make_room()
        stream.room -= 1
        clock = self._clock
        clock.value += self._tick
        if type(action) not in IMMUTABLE:
            action = self._copy(action, self._of_action)
        if not self._keeps_obs:
            obs = None
        elif type(obs) is ndarray and not obs.dtype.hasobject:
            obs = obs.copy()
        elif type(obs) not in IMMUTABLE:
            obs = self._copy(obs, self._of_obs)
        if type(reward) is not float:
            reward = self._reward(reward)
        if terminated is not False or truncated is not False:
            terminated, truncated = self._flag(terminated), self._flag(truncated)
            self._may_be_done |= terminated or truncated
        if info is not None:
            info = None if type(info) is dict and not info else self._copy_info(info)
        self._last = record = (None, action, obs, reward, terminated, truncated, info, clock.value, time())
        stream.tape.extend(record)

    def _track(self, ledger: Ledger) -> LaneTrack:
        teams = self._options.teams
        setup = LaneSetup(1, [LONE_AGENT], [teams.of(LONE_AGENT)], "disabled", False, self._options.quotas)
        return LaneTrack(setup, ledger, self._session.problems, self._last)

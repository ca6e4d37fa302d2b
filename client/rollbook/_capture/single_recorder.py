"""The recorder for one agent in one env."""

from functools import partial
from typing import Any

import numpy as np

from rollbook._capture.buffer_reader import LaneReader
from rollbook._capture.recorder import BaseRecorder, bits
from rollbook._capture.row_layout import RowLayout, layout_for
from rollbook._capture.value_copier import ValueCopier
from rollbook._columns.column import Array
from rollbook._columns.images import DeltaEncoder
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.events import BARE_RESET, Call, Position, Reset
from rollbook._episodes.lanes import LaneSetup, LaneSplitter
from rollbook._episodes.options import Options
from rollbook._writer.session import Session

LONE_AGENT = "agent"
_FLAGS = bits("terminated", "truncated")


class Recorder(BaseRecorder):
    """Records a hand-written loop with one agent. `Run.recorder` makes it.

    >>> rec.reset(*env.reset())
    >>> rec.step(action, *env.step(action))
    """

    def __init__(self, session: Session, options: Options, env: Any) -> None:
        super().__init__(session, options, env, LaneReader(None))

    def reset(
        self,
        obs: Any,
        info: Any = None,
        *,
        seed: int | None = None,
        forgotten: Array | None = None,
        counted: bool = False,
    ) -> None:
        """Start an episode. One that is still open ends as interrupted, or as truncated at the loop's time limit.

        Args:
            forgotten: `[[return, length]]`, if this reset wiped those from a monitor beneath before it had reported.
            counted: The env was reset by a call of its `step`. That is no transition, but it moves the clock.
        """
        self._may_be_done = True
        if counted:
            self._find_room()
            self._advance(self._tick)
            self._extras = None  # as the call's action, they have no step
        elif self._extras is not None:
            self._discard_extras()
        event = BARE_RESET if seed is None and forgotten is None else Reset([self._copy.seed(seed)], None, forgotten)
        if unfit := self._buffer.add(0, event, None, obs, None, None, None, info):
            self._add(0, Call(event, obs=obs, info=info), unfit)
            self._pacer.reset_bytes += self._images.latest_bytes

    def step(
        self, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any = False, info: Any = None
    ) -> None:
        """Record a transition. `obs` is the observation that followed; it, `action` and `reward` may be None.

        The reward may be a vector. Everything is copied before this returns.
        """
        extras, self._extras = self._extras, None
        if unfit := self._buffer.add(0, None, action, obs, reward, terminated, truncated, info, extras):
            step = Call(None, action, obs, reward, terminated, truncated, info, extras)
            if unfit := self._retry(unfit, step):
                added = self._add(0, step, unfit)
                if unfit & _FLAGS:
                    step = Call(*added)
                    self._may_be_done |= bool(step.terminated or step.truncated)

    def _join(self, session: Session, position: Position | None) -> None:
        super()._join(session, position)
        copy, self._images = self._copy, DeltaEncoder()
        self._copiers = {
            "action": copy.action,
            "obs": partial(_obs_copy, copy, self._images) if self._keeps_obs else lambda _: None,
            "reward": copy.reward,
            "terminated": copy.flag,
            "truncated": copy.flag,
            "info": copy.info,
            "extras": lambda copied: copied,
        }

    def _new_splitter(self, accumulator: Accumulator) -> LaneSplitter:
        setup = LaneSetup(1, [LONE_AGENT], [self._options.teams.of(LONE_AGENT)], "disabled", self._options.quotas)
        return LaneSplitter(setup, accumulator, self._session.problems, self._stream.position)

    def _layout_for(self, step: Call) -> RowLayout:
        if type(step.obs) is np.ndarray and self._images.takes(step.obs):
            step = step._replace(obs=None)  # so that images go aside, as their changes
        takes_ends = self._options.quotas is None  # `done` has to hear of each end
        return layout_for(step, None, self._keeps_obs, self._info_keys, takes_ends)


def _obs_copy(copy: ValueCopier, images: DeltaEncoder, obs: Any) -> Any:
    if type(obs) is not np.ndarray or not images.takes(obs):
        obs = copy.obs(obs)  # a tensor is an array only now
    return images.encode(obs) if type(obs) is np.ndarray and images.takes(obs) else obs

"""The recorder for one agent in one env."""

from time import time
from typing import Any

from numpy import dtype, ndarray

from rollbook._capture.pad import IS_COMPILED, Pad
from rollbook._capture.recorder import BaseRecorder
from rollbook._columns.column import Array
from rollbook._columns.images import Frame
from rollbook._columns.infer import dtype_and_shape, fits_an_array
from rollbook._columns.plain import IMMUTABLE
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.lanes import LaneSetup, LaneSplitter
from rollbook._episodes.options import EnvFacts, Options
from rollbook._episodes.packing import Packing
from rollbook._episodes.tape import ACTION, BARE_RESET, TERMINATED, TRUNCATED, Reset, event_record
from rollbook._writer.session import Session

LONE_AGENT = "agent"
_WHOLE, _FLOAT, _FLAG = ((dtype(name), ()) for name in ("int64", "float64", "bool"))


class Recorder(BaseRecorder):
    """Records a hand-written loop with one agent. `Run.recorder` makes it.

    >>> rec.reset(*env.reset())
    >>> rec.step(action, *env.step(action))
    """

    def __init__(self, session: Session, options: Options, facts: EnvFacts) -> None:
        self._packing = Packing()
        super().__init__(session, options, facts)

    def reset(self, obs: Any, info: Any = None, *, seed: int | None = None) -> None:
        """Start an episode. One that is still open ends as interrupted, or as truncated at the loop's time limit."""
        if IS_COMPILED and seed is None and self._stream.took_reset(obs, info):
            return
        self._reset(obs, info, seed, None)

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
        if IS_COMPILED and stream.took_step(action, obs, reward, terminated, truncated, info):
            return
        stream.room -= 1
        clock = self._clock
        clock.value += self._tick
        if type(action) not in IMMUTABLE:
            action = self._copy(action, self._of_action)
        packing = self._packing
        if type(obs) is ndarray and obs.dtype is packing.dtype and obs.shape == packing.shape:
            obs = packing.pack(obs)
        elif not self._keeps_obs:
            obs = None
        elif type(obs) is not int:
            obs = self._copy(obs, self._of_obs)
            obs = packing.packed(obs, learn=True)
        if type(reward) is not float:
            reward = self._reward(reward)
        if terminated is not False or truncated is not False:
            terminated, truncated = self._flag(terminated), self._flag(truncated)
            self._may_be_done |= terminated or truncated
        if info is not None:
            info = None if type(info) is dict and not info else self._copy_info(info)
        stream.last = record = (None, action, obs, reward, terminated, truncated, info, clock.value, time())
        stream.tape.extend(record)

    def _reset(self, obs: Any, info: Any, seed: Any, forgotten: Array | None) -> None:
        """`forgotten` is as in `Reset`."""
        event = BARE_RESET if seed is None and forgotten is None else Reset([self._seed(seed)], None, forgotten)
        obs = self._packing.packed(self._copy(obs, self._of_obs)) if self._keeps_obs else None
        if type(obs) is Frame:
            self._reset_bytes += obs.nbytes
        info = None if info is None or (type(info) is dict and not info) else self._copy_info(info)
        self._stream.last = self._put(event, obs, info)
        self._may_be_done = True

    def _reset_in_step(self, obs: Any, info: Any) -> None:
        """For a call of the env's `step` that only reset it. It is no transition, but the loop counts it."""
        self._clock.value += self._tick
        self.reset(obs, info)

    def _has_just_ended(self) -> bool:
        last = self._last_call()
        return last is not None and bool(last[TERMINATED] or last[TRUNCATED])

    def _join(self, session: Session, last: tuple[Any, ...] | None) -> None:
        super()._join(session, last)
        self._packing = self._packing.apart()  # a copy of a recorder may step on another thread

    def _open(self, pad: Pad) -> None:
        packing = self._packing
        if packing.dtype is None:
            return
        obs = (packing.dtype, packing.shape)
        if pad.awaits_tape and self._info_keys is None:
            pad.open_tape(self._clock, self._tick, (obs, packing.pack))
        if not pad.awaits_rows or packing.makes_frames:
            return
        if (last := self._last_call()) and (action := last[ACTION]) is not None:
            is_array = type(action) is ndarray and action.ndim and fits_an_array(action.dtype, action.shape)
            forms = (dtype_and_shape(action) if is_array else _WHOLE, obs, _FLOAT, _FLAG, _FLAG)
            pad.open_rows(self._clock, self._tick, forms)

    def _as_call(self, row: Array) -> tuple[Any, ...]:
        clock, at, _, is_step, _, action, _, reward, terminated, truncated = row.item()
        if is_step:
            return (None, action, row["obs"].tobytes(), reward, terminated, truncated, None, clock, at)
        return event_record(BARE_RESET, clock, at, row["obs"].tobytes())

    def _track(self, accumulator: Accumulator) -> LaneSplitter:
        teams = self._options.teams
        setup = LaneSetup(1, [LONE_AGENT], [teams.of(LONE_AGENT)], "disabled", self._packing, self._options.quotas)
        return LaneSplitter(setup, accumulator, self._session.problems, self._last_call())

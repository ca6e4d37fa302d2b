"""Matches the results of EnvPool and ale-py with the calls that they answer, and records both together."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook._adapters.calls import ODD_STEP, is_step, obs_and_info
from rollbook._adapters.some_lanes import SentExtras, mask_of, spread
from rollbook._capture.blocks import block_length
from rollbook._capture.vector_recorder import VectorRecorder
from rollbook._columns.column import Array
from rollbook._inspection.rewards import is_envpool

_ASKED_TWICE = "a lane was sent an action or a reset before its last result had been received"
_UNMATCHED = "the env's results could not be matched with the actions and lanes that it was sent"
LIFE_LOSS = "life_loss_info=True ends episodes with no reset; leave it out, or pass episodic_life=True"


@dataclass
class _Reset:
    seed: Any = None


class PoolLanes:
    """Keeps what each lane was last sent, an action or a `_Reset`, and records it once that lane's result arrives."""

    def __init__(self, recorder: VectorRecorder, base: Any) -> None:
        self.recorder = recorder
        self.all = list(range(recorder.lanes))
        self.is_ale = not is_envpool(base)
        self._is_async = base.batch_size < base.num_envs if self.is_ale else base.is_async
        self._sent: dict[int, Any] = {}
        self._extras = SentExtras(recorder)
        self._unanswered = 0  # more than `_sent` has, if a lane was sent two things
        self._unseen = set(self.all)  # the lanes that have had no result yet
        self._latest = [] if self._is_async else self.all  # the lanes of the latest result
        self._lost: str | None = None  # why it has lost track of the lanes, until they are all reset
        self._ended_games: dict[int, int] = {}  # for ale-py's lanes that have just ended, the game's first frame

    def reset(self, ids: list[int] | None, seed: Any = None, forgotten: Array | None = None) -> None:
        """Those lanes, or all, have been told to reset."""
        if ids is None:
            self._lost = self._lost if self._unanswered else None
            self.recorder.reset(None, forgotten=forgotten)
        # ale-py deals seeds out to just the lanes that it resets.
        seeds = (
            itertools.count(int(seed)) if isinstance(seed, (int, np.integer)) else iter(() if seed is None else seed)
        )
        self._note({lane: _Reset(next(seeds, None)) for lane in (self.all if ids is None else ids)})

    def send(self, actions: Any, ids: Any) -> None:
        """`actions` is a snapshot. Without `ids`, they go where the env's library sends them."""
        if ids is None and isinstance(actions, dict):
            ids = actions.get("env_id")
        ids = (self._latest if self.is_ale else self.all) if ids is None else self.listed(ids)
        self._extras.send(ids)
        try:
            self._note(dict(zip(ids, _rows(actions), strict=True)))
        except (TypeError, ValueError):
            self._lost = self._lost or _UNMATCHED

    def step(self, actions: Any, ids: Any, result: Any) -> None:
        is_usual = not (self._is_async or self._lost or self._unanswered or self._unseen)
        if is_usual and ids is None and type(actions) is not dict and is_step(result):
            self._record(self.all, actions, result, None)
        else:
            self.send(actions, ids)
            self.receive(result)

    def receive(self, result: Any) -> None:
        """The result of `recv` or `step`. Some of its rows may answer resets."""
        ids, sent = self._answered(result[-1] if isinstance(result, (tuple, list)) and result else None)
        if not is_step(result):
            self._lost = self._lost or ODD_STEP
        elif self._unseen:  # EnvPool resets a lane at its first step, or was told to before it was wrapped
            ages = self.listed(_entry(result[4], "elapsed_step"))
            sent |= {lane: _Reset() for lane, age in zip(ids, ages, strict=False) if not age and lane in self._unseen}
        self._unseen.difference_update(ids)
        if self._lost or not ids or len(sent) < len(ids):
            self.lose_track(len(ids) or block_length(result) or 1, self._lost or _UNMATCHED)
            return
        values = result if ids == self.all else spread(self.recorder, tuple(result), ids)
        if resets := {lane: sent.pop(lane) for lane, what in list(sent.items()) if type(what) is _Reset}:
            self._record_resets(resets, values[0], values[4])
        if not sent:
            return
        active = None if not resets and ids == self.all else mask_of(self.recorder, sent)
        with self._extras.received(list(sent)):
            self._record(list(sent), list(map(sent.get, self.all)), values, active)

    def receive_reset(self, result: Any, forgotten: Array | None) -> None:
        """The result of `reset`. ale-py's also has rows for the lanes that it left alone."""
        obs, info = obs_and_info(result)
        ids, sent = self._answered(info)
        self._unseen.difference_update(sent)
        steps = sum(type(what) is not _Reset for what in sent.values())
        if steps or not sent:  # it has no rewards for those steps
            self.lose_track(steps, self._lost or _UNMATCHED)
        elif not self._lost:
            obs, info = spread(self.recorder, (obs, info), ids)
            self._record_resets(sent, obs, info, forgotten)

    def lose_track(self, steps: int, cause: str) -> None:
        self._lost = cause
        self.recorder.skip(steps, cause)

    def listed(self, numbers: Any) -> list[int]:
        if numbers is None:
            return []
        found: list[int] = np.ravel(self.recorder.snapshot(numbers)).tolist()
        return found

    def _note(self, sent: dict[int, Any]) -> None:
        self._sent |= sent
        self._unanswered += len(sent)
        if self._unanswered > len(self._sent):
            self._lost = self._lost or _ASKED_TWICE

    def _answered(self, info: Any) -> tuple[list[int], dict[int, Any]]:
        """The lanes of a result's rows, and what each of them had been sent."""
        # A wrapper may have dropped the ids. A synchronous pool answers in the order in which it was asked.
        ids = self.listed(_entry(info, "env_id")) or ([] if self._is_async else list(self._sent))
        self._latest, self._unanswered = ids, max(0, self._unanswered - len(ids))
        return ids, {lane: self._sent.pop(lane) for lane in ids if lane in self._sent}

    def _record_resets(self, resets: dict[int, _Reset], obs: Any, info: Any, forgotten: Array | None = None) -> None:
        seeds = [resets[lane].seed if lane in resets else None for lane in self.all]
        self.recorder.reset(obs, info, seed=seeds, mask=mask_of(self.recorder, resets), forgotten=forgotten)
        self._ended_games = {lane: first for lane, first in self._ended_games.items() if lane not in resets}

    def _record(self, ids: list[int], actions: Any, values: Sequence[Any], active: Array | None) -> None:
        """`actions` and `values` have a row for each lane, of which those of `ids` count."""
        recorder = self.recorder
        recorder.step(actions, *values, active=active)
        if recorder.autoreset != "same_step":
            if self.is_ale:
                self._check_games(ids, values[2], values[4])
        elif self._is_async and (ended := np.logical_or(values[2], values[3])).any():
            recorder.reset(values[0], mask=ended)  # or the recorder would look for their observations in later steps

    def _check_games(self, ids: list[int], terminated: Any, info: Any) -> None:
        """An env that was not made by `make_vec` keeps no note of `life_loss_info`, and only its frames show it."""
        ends = self.listed(terminated)
        if not (self._ended_games or any(ends)):
            return
        frames, ages = (self.listed(_entry(info, key)) for key in ("frame_number", "episode_frame_number"))
        for lane in ids if frames and ages else ():
            first_frame = frames[lane] - ages[lane]
            if self._ended_games.pop(lane, None) == first_frame:
                self.recorder.note_loss("steps", f"the step after a lost life is not recorded, because {LIFE_LOSS}")
            elif ends[lane]:
                self._ended_games[lane] = first_frame


def _entry(info: Any, key: str) -> Any:
    """Of an info for all rows, or of a list with one for each."""
    if isinstance(info, list) and all(isinstance(row, Mapping) and key in row for row in info):
        return [row[key] for row in info]
    return info.get(key) if isinstance(info, Mapping) else None


def _rows(batch: Any) -> list[Any]:
    if not isinstance(batch, dict):
        return list(batch)
    return [dict(zip(batch, row, strict=True)) for row in zip(*map(_rows, batch.values()), strict=True)]

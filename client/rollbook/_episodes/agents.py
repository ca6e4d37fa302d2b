"""Finds the lives in the calls of an agent recorder: who is alive, who has a row at each step, and whose life ends."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from rollbook._base.problems import Problems
from rollbook._columns import codec
from rollbook._columns.column import coded, numbers, texts
from rollbook._columns.infer import columns_of
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.agent_rows import AgentRows
from rollbook._episodes.block import INTERRUPTED, OPEN, TERMINATED, TRUNCATED, Block, Lives, Spans
from rollbook._episodes.events import LOST_REWARD, AgentStep, Annotate, Call, Observe, Position, Reset
from rollbook._episodes.flags import ALL
from rollbook._episodes.life_counts import LifeCounts
from rollbook._episodes.options import Options
from rollbook._episodes.reward_vectors import numbers_and_vectors
from rollbook._episodes.time_limit import TimeLimit

EVERY_REWARD_LOST: dict[Hashable, float] = {ALL: LOST_REWARD}  # for rewards that came in no dict by agent
SEEN = ...  # stands for an observation that is not kept, since it still gives its agent a row
_NO_AGENTS = (ALL, "__common__")  # RLlib's keys
_ByAgent = dict[Hashable, Any]
_NOBODY: _ByAgent = {}
_MOST_LAST_REWARDS = 10_000  # how many ended lives keep their last reward, since an episode may never end


@dataclass(slots=True, eq=False)
class _Life:
    name: str | None
    team: str | None
    episode: int
    number: int
    slot: int
    started_at: float
    fresh: bool = True
    reset: tuple[int | None, Any] | None = None
    outcome: int = OPEN
    ended_itself: bool = False
    at_limit: bool = False
    ended_at: float = 0.0
    clock: int = 0
    has_actions: bool = False


class AgentSplitter:
    def __init__(
        self,
        options: Options,
        accumulator: Accumulator,
        problems: Problems,
        start: Position | None,
        late_finals: bool,
    ) -> None:
        """With `late_finals`, an agent whose life has ended observes its final observation afterwards."""
        self._teams = options.teams
        self._keeps_obs = options.obs
        self._quota = options.quotas[0] if options.quotas else None
        self._accumulator = accumulator
        self._problems = problems
        self._late_finals = late_finals
        self._episodes = self._completed = self._t = 0
        self._episode: int | None = None  # the open one, once it has a step
        self._last_ended: int | None = None
        self._was_reset = self._has_actions = False
        self._is_unrecorded = False  # the open episode has had a step, but lies beyond the quota
        self._seed: int | None = None
        self._reset_at = 0.0
        self._stepped_at = 0, 0.0  # the clock and the time of the latest step
        self._reset_infos: dict[Hashable, Any] = {}
        self._living: dict[Hashable, _Life] = {}  # the agents that have had a row and have not ended
        self._holding: dict[Hashable, Any] = dict(start.obs) if start else {}  # new observations, not yet in a row
        self._owed_finals: dict[Hashable, _Life] = {}
        self._life_counts = LifeCounts()
        self._paid: _ByAgent = {}  # the latest reward of each living agent that has had one
        self._last_rewards: OrderedDict[Hashable, Any] = OrderedDict()
        self._limit = TimeLimit()
        self._free_slots: list[int] = []
        self._slots = 1  # slot 0 is for the steps in which no agent has a row
        self._waiting: list[Annotate] = []
        # Gathered for the next block.
        self._rows = AgentRows()
        self._ended: list[_Life] = []
        self._finals: list[tuple[_Life, Any]] = []
        self._messages: list[tuple[Any, ...]] = []  # episode, t and index, and then as in the event

    @property
    def done(self) -> bool:
        return self._quota is not None and self._completed + self._all_gone >= self._quota

    @property
    def _all_gone(self) -> bool:
        """Whether the episode has had agents and has none now. It has ended, unless more are born into it."""
        return bool(self._life_counts) and not self._living and not self._holding

    def add(self, calls: Sequence[tuple[Call, int, float]]) -> None:
        """Each call comes with the count of steps and the time."""
        for call, clock, time in calls:
            event = call.event
            if event is not None and not isinstance(event, AgentStep):
                self._take_event(call, time)
            elif self._quota is None or self._completed < self._quota:
                self._step(call, clock, time)
            else:
                self._is_unrecorded = True
                if call.terminated or call.truncated:  # agents are not followed here, so any end may be the episode's
                    self._last_ended = None
        self._send()
        self._accumulator.settle_wins(
            lambda: [number for number in (self._episode, self._last_ended) if number is not None]
        )

    def _take_event(self, call: Call, time: float) -> None:
        event = call.event
        if isinstance(event, Annotate):
            self._annotate(event)
        elif isinstance(event, Observe):
            self._observe(event.agent, call.obs)
        else:
            self._cut_episode(isinstance(event, Reset))
        if isinstance(event, Reset):
            self._was_reset, self._seed, self._reset_at = True, event.seeds[0] if event.seeds else None, time
            self._holding, self._reset_infos = dict(call.obs), dict(call.info)

    def _step(self, call: Call, clock: int, time: float) -> None:
        """Add a row for each agent that has a part in the step. Its dicts hold no None, false flag or empty info."""
        event, action, reward, info = call.event, call.action, call.reward, call.info or _NOBODY
        terminated, truncated, extras = call.terminated or _NOBODY, call.truncated or _NOBODY, call.extras or _NOBODY
        if self._episode is None:
            self._begin_episode()
        assert self._episode is not None
        self._has_actions, self._stepped_at = self._has_actions or bool(action), (clock, time)
        stage, holding, living, t = event and event.stage, self._holding, self._living, self._t
        present, all_terminated, all_truncated = {**holding, **action, **reward, **info}, False, False
        if reward is EVERY_REWARD_LOST:
            reward = dict.fromkeys(chain(living, holding, action), LOST_REWARD)
            present = {**holding, **action, **reward, **info}
        if terminated or truncated:
            all_terminated, all_truncated = ALL in terminated, ALL in truncated
            present |= {**terminated, **truncated, **(living if all_terminated or all_truncated else _NOBODY)}
        self._holding = dict(call.obs)
        self._paid |= reward
        if not all(lives := list(map(living.get, present))):
            for agent in [agent for agent in present if agent not in living]:
                if self._is_born(agent, agent in holding or agent in action, reward, info, terminated, truncated):
                    self._begin_life(agent, time)
                else:
                    del present[agent]
                    self._holding.pop(agent, None)
                    self._paid.pop(agent, None)
            lives = list(map(living.get, present))
        if extras and (strangers := [agent for agent in extras if agent not in present]):
            message = f"what was attached for {strangers[0]!r} was not recorded, as that is no agent of its step"
            self._problems.lose("extras", f"{message}. Give each value as a dict by agent", len(strangers))
        if not lives:
            present, lives = {ALL: None}, [_Life(None, None, self._episode, 0, 0, time)]
            holding = action = reward = info = extras = _NOBODY
        first = self._rows.add(t, stage, present, lives, holding, action, reward, info, extras)
        if terminated or truncated:
            for row, agent in enumerate(present, first):
                is_terminated, is_truncated = all_terminated or agent in terminated, all_truncated or agent in truncated
                if is_terminated or is_truncated:
                    self._rows.flag(row, is_terminated, is_truncated)
                    if agent in living:
                        living[agent].ended_itself = True
                        self._end_life(agent, TERMINATED if is_terminated else TRUNCATED, clock, time)
        if event is not None:
            self._messages += [(self._episode, t, index, *sent) for index, sent in enumerate(event.messages)]
        self._t += 1
        if all_terminated or all_truncated:
            self._end_episode(True)

    def _is_born(
        self,
        agent: Hashable,
        takes_part: bool,
        reward: _ByAgent,
        info: _ByAgent,
        terminated: _ByAgent,
        truncated: _ByAgent,
    ) -> bool:
        """Whether a step begins a life for an id that has none. It `takes_part` if it has observed or acted."""
        if agent in _NO_AGENTS:
            if agent in reward or agent in info:
                message = f"a reward or an info under {agent!r} was not recorded, because that names no agent"
                self._problems.lose("values of no agent", message)
            return False
        if takes_part or not self._life_counts.lives(self._name(agent)):
            return True
        if ALL in terminated or ALL in truncated:  # some envs give every agent's last values once more here
            return self._is_new_reward(agent, reward.get(agent))
        if agent in terminated or agent in truncated:  # a loop with fixed keys repeats the flag, and pays the dead 0
            return bool(np.any(reward.get(agent, 0))) or agent in info
        return True

    def _is_new_reward(self, agent: Hashable, reward: Any) -> bool:
        """Whether an agent whose life has ended is given a reward other than the last one that it had."""
        if reward is None or not np.any(reward) or agent not in self._last_rewards:
            return False
        last = self._last_rewards[agent]
        return last is None or not np.array_equal(reward, last, equal_nan=True)

    def _observe(self, agent: Hashable, obs: Any) -> None:
        if agent in self._owed_finals:
            self._finals.append((self._owed_finals.pop(agent), obs))
        elif obs is not None:
            self._holding[agent] = obs

    def _begin_episode(self) -> None:
        self._episode, self._episodes, self._t = self._episodes, self._episodes + 1, 0
        for waiting in self._waiting:
            self._accumulator.annotate(self._episode, waiting.annotation)
        self._waiting = []

    def _cut_episode(self, by_reset: bool) -> None:
        """End the open episode, if there is one, at a reset or a close. It lies where its last step did."""
        if self._episode is None or self._all_gone:
            self._end_episode(self._all_gone)
            return
        episode, length = self._episode, np.array([self._t])
        cuts = self._limit.judge(length, length, np.array([by_reset]), length)
        if cuts.earlier_shown_by >= 0:
            self._accumulator.truncate_episodes_in_doubt()
            self._completed += 1
        is_truncated = bool(cuts.shown_by[0] >= 0)
        for agent, life in list(self._living.items()):
            life.at_limit = bool(cuts.at_limit[0])
            self._end_life(agent, TRUNCATED if is_truncated else INTERRUPTED, *self._stepped_at)
        self._end_episode(is_truncated)
        if cuts.in_doubt:  # the accumulator must hold it before the next cut
            self._accumulator.forget_episodes_in_doubt()
            self._send(in_doubt=[episode])

    def _end_episode(self, completed: bool) -> None:
        """Close the open episode, if there is one. All its lives must have ended."""
        self._finals += [(life, None) for life in self._owed_finals.values()]
        if self._episode is not None:
            self._last_ended, self._episode = self._episode, None
            self._completed += completed
            self._limit.note_length(self._t)
        elif self._is_unrecorded:
            self._last_ended = None  # the one that ended last was not recorded
        self._holding, self._reset_infos, self._owed_finals = {}, {}, {}
        self._was_reset, self._is_unrecorded, self._seed = False, False, None
        self._life_counts.clear()
        self._last_rewards.clear()

    def _name(self, agent: Hashable) -> str:
        return self._problems.name(codec.id_text(agent), "an agent's id")

    def _begin_life(self, agent: Hashable, time: float) -> None:
        assert self._episode is not None
        name, team = self._name(agent), None
        try:
            team = self._teams.of(agent) if self._teams else None
        except Exception as error:  # the function is the user's
            self._problems.lose("teams", f"teams({agent!r}) raised {error!r}, so that agent has no team")
        if not self._free_slots:
            self._free_slots.append(self._slots)
            self._slots += 1
        started_at = self._reset_at if self._was_reset and not self._t else time
        life = _Life(name, team, self._episode, self._life_counts.begin_life(name), self._free_slots.pop(), started_at)
        reset_info = self._reset_infos.pop(agent, None)
        if self._seed is not None or reset_info is not None:
            life.reset = (self._seed, reset_info)
        if agent in self._owed_finals:
            self._finals.append((self._owed_finals.pop(agent), None))
        self._living[agent] = life

    def _end_life(self, agent: Hashable, outcome: int, clock: int, time: float) -> None:
        life = self._living.pop(agent)
        life.outcome, life.clock, life.ended_at, life.has_actions = outcome, clock, time, self._has_actions
        self._ended.append(life)
        self._free_slots.append(life.slot)
        self._last_rewards[agent] = self._paid.pop(agent, None)
        if len(self._last_rewards) > _MOST_LAST_REWARDS:
            self._last_rewards.popitem(last=False)
        if self._late_finals and life.ended_itself:
            self._owed_finals[agent] = life
        else:
            self._finals.append((life, self._holding.pop(agent, None)))

    def _annotate(self, event: Annotate) -> None:
        beyond_quota = self._quota is not None and self._completed >= self._quota
        if self._episode is not None and (not event.ended or self._all_gone):
            self._accumulator.annotate(self._episode, event.annotation)
        elif self._last_ended is not None and (event.ended or not (self._was_reset or self._is_unrecorded)):
            self._accumulator.annotate(self._last_ended, event.annotation)
        elif not event.ended and not beyond_quota:
            self._waiting.append(event)
        elif not beyond_quota:
            self._problems.lose("annotations", "annotate(ended=True) came before any episode had ended")

    def _send(self, in_doubt: Sequence[int] = ()) -> None:
        rows, ended, finals, messages = self._rows, self._ended, self._finals, self._messages
        self._rows, self._ended, self._finals, self._messages = AgentRows(), [], [], []
        if finals:
            observations = [None if obs is SEEN else obs for _, obs in finals]
            self._accumulator.add_finals(_identities([life for life, _ in finals]), columns_of(observations))
        if messages:
            episode, t, index, sender, receiver, payload, payload_type = zip(*messages, strict=True)
            places = {"episode": episode, "t": t, "index": index}
            self._accumulator.add_messages(
                {name: numbers(np.array(values, np.int64)) for name, values in places.items()}
                | {"sender": texts(sender), "receiver": texts(receiver), "payload": coded(payload)}
                | {"payload_type": texts(payload_type)}
            )
        with_rows = dict.fromkeys(rows.lives)
        # A life that was cut with no row here is older than the others.
        if touched := [*(life for life in ended if life not in with_rows), *with_rows]:
            block = _block(touched, rows, self._keeps_obs, in_doubt)
            for life in touched:
                life.fresh, life.reset = False, None
            self._accumulator.add(block)


def _identities(lives: list[_Life]) -> Lives:
    return Lives(
        names=[life.name for life in lives],
        agent=np.arange(len(lives)),
        episode=np.array([life.episode for life in lives]),
        lane=np.zeros(len(lives), np.int32),
        life=np.array([life.number for life in lives]),
    )


def _block(lives: list[_Life], gathered: AgentRows, keeps_obs: bool, in_doubt: Sequence[int]) -> Block:
    by_life = gathered.by_life(lives, keeps_obs)
    reward, reward_vector = numbers_and_vectors(by_life.reward, len(by_life.t))
    identities = _identities(lives)
    return Block(
        lives=identities,
        teams=[life.team for life in lives],
        slot=np.array([life.slot for life in lives]),
        rows=np.bincount(by_life.life, minlength=len(lives)),
        fresh=np.array([life.fresh for life in lives]),
        started_at=np.array([life.started_at for life in lives]),
        outcome=np.array([life.outcome for life in lives]),
        ended_itself=np.array([life.ended_itself for life in lives]),
        at_limit=np.array([life.at_limit for life in lives]),
        ended_at=np.array([life.ended_at for life in lives]),
        clock=np.array([life.clock for life in lives]),
        has_actions=np.array([life.has_actions for life in lives]),
        resets={index: life.reset for index, life in enumerate(lives) if life.reset is not None},
        spans=Spans.of_rows(identities, by_life.life, by_life.t),
        obs=by_life.obs,
        action=by_life.action,
        reward=reward,
        reward_vector=reward_vector,
        terminated=by_life.terminated,
        truncated=by_life.truncated,
        info=by_life.info,
        extras=by_life.extras,
        others={"stage": by_life.stage},
        in_doubt=in_doubt,
    )

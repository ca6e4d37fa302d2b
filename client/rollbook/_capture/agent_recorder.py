"""The recorder for agents that come and go."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

from rollbook._base.problems import Complaints
from rollbook._capture.agent_copies import copy_by_agent, quick_agent_step, quick_obs
from rollbook._capture.buffer_reader import AgentReader
from rollbook._capture.recorder import BaseRecorder, bits
from rollbook._columns import codec
from rollbook._columns.plain import quick_copy
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.agents import EVERY_REWARD_LOST, SEEN, AgentSplitter
from rollbook._episodes.events import AgentStep, Call, Observe, Reset
from rollbook._episodes.flags import ALL
from rollbook._episodes.options import Options
from rollbook._writer.session import Session

_ALL_ASIDE = bits(*Call._fields)  # agents come and go, so their dicts have no fixed form
_ByAgent = Mapping[Any, Any] | None


class AgentRecorder(BaseRecorder):
    """Records dicts keyed by agent id, which is any hashable. `Run.agent_recorder` makes it.

    Any subset of agents may appear at each step. A life begins with an agent's first row and ends with its flag;
    an id that appears again begins another.
    """

    _has_lanes = False
    _seal_entries = 40_000  # with several entries for each row, this makes a fair batch; more only fragment the heap

    def __init__(self, session: Session, options: Options, env: Any, turn_based: bool) -> None:
        if options.game_over is not None:
            raise ValueError(
                "game_over= ties together the episodes of a lane, and agents that come and go have no lanes; "
                "leave it out, or record with run.vector_recorder(lanes, agents=...)"
            )
        self._turn_based = turn_based
        super().__init__(session, options, env, AgentReader())

    def reset(self, obs: _ByAgent, info: _ByAgent = None, *, seed: int | None = None) -> None:
        """Start an episode. Agents that are still alive end as interrupted."""
        if self._extras is not None:
            self._discard_extras()
        self._add(_ALL_ASIDE, Call(Reset([self._copy.seed(seed)]), obs=self._observations(obs), info=self._infos(info)))
        self._may_be_done = True

    def step(
        self,
        action: _ByAgent,
        obs: _ByAgent,
        reward: _ByAgent,
        terminated: _ByAgent | bool,
        truncated: _ByAgent | bool = False,
        info: _ByAgent = None,
        *,
        stage: Hashable = None,
        messages: Iterable[tuple[Hashable, Hashable, Any]] | None = None,
        counted: bool = True,
    ) -> None:
        """Record a step. Everything is copied before this returns.

        Args:
            obs: The observations that followed, for the agents that have a new one.
            terminated, truncated: A true `"__all__"`, or a bare True, ends every living agent and the episode.
            stage: Any hashable that names this step's stage.
            messages: A `(sender, receiver, payload)` for each message of this step.
            counted: Whether it moves the clock. A turn-based env may end agents in a call that no loop counts.
        """
        is_bare = stage is None and messages is None and counted
        if (
            is_bare
            and self._keeps_obs
            and self._extras is None
            and (copies := quick_agent_step(action, obs, reward, terminated, truncated, info))
        ):
            while self._buffer.add(_ALL_ASIDE, None, *copies):
                self._make_room()
            return
        event = None
        if not is_bare:
            event = AgentStep(None if stage is None else self._id(stage, "a stage"), self._messages(messages))
            self._find_room()
            self._advance(self._tick * counted)
        terminated, truncated = self._ends(terminated), self._ends(truncated)
        values = (
            self._each(action, self._copy.action, self._copy.of_action),
            self._observations(obs),
            self._rewards(reward),
        )
        extras = self._extras and self._take_extras(values[0])
        self._add(_ALL_ASIDE, Call(event, *values, terminated, truncated, self._infos(info), extras))
        self._may_be_done |= bool(terminated or truncated)

    def attach(self, /, **values: Any) -> None:
        """As `Recorder.attach`, with a dict by agent for each name. If just one agent acts, its bare value will do."""
        complaints = self._copy.of_extras
        copy = partial(self._copy.value, complaints=complaints)
        attached = self._extras or {}
        for name, value in values.items():
            if isinstance(value, Mapping):
                earlier = attached.get(name)
                attached[name] = (earlier if type(earlier) is dict else {}) | self._each(value, copy, complaints)
            elif value is not None:
                attached[name] = copy(value)
        self._extras = attached or None

    def observe(self, agent: Hashable, obs: Any) -> None:
        """Give the observation that an agent acts on next, where agents look only when their turn comes.

        With `turn_based=True`, an agent whose life has ended observes its final observation once, or else None.
        """
        self._pacer.observed = obs = None if obs is None else self._observation(obs)
        self._add(_ALL_ASIDE, Call(Observe(agent), obs=obs))

    def snapshot(self, action: Any) -> Any:
        """A copy of a dict of actions by agent, to give to `step` later. The ids stay as they are."""
        if type(action) is not dict:
            return action
        return (
            quick_copy(action)
            or copy_by_agent(action)
            or {agent: self._copy.action(own) for agent, own in action.items()}
        )

    def _new_splitter(self, accumulator: Accumulator) -> AgentSplitter:
        problems = self._session.problems
        return AgentSplitter(self._options, accumulator, problems, self._stream.position, self._turn_based)

    def _each(self, values: Any, copy: Callable[[Any], Any], complaints: Complaints) -> dict[Hashable, Any]:
        """A copy of a dict by agent, without what makes no row."""
        if type(values) is not dict and not isinstance(values, Mapping):
            if values is not None:
                complaints.lost(f"it came in a value of type {type(values).__name__}, and not in a dict by agent")
            return {}
        return {
            agent: copied
            for agent, value in values.items()
            if value is not None and (copied := copy(value)) is not None
        }

    def _take_extras(self, actions: dict[Hashable, Any]) -> dict[Hashable, dict[Hashable, Any]]:
        """What is attached to this step, by agent."""
        by_agent: dict[Hashable, dict[Hashable, Any]] = {}
        for name, values in self.take_attached().items():
            if type(values) is not dict:
                if len(actions) != 1:
                    self._copy.of_extras.lost(f"{name!r} is no dict by agent, and not just one agent acted")
                    continue
                values = dict.fromkeys(actions, values)
            for agent, value in values.items():
                by_agent.setdefault(agent, {})[name] = value
        return by_agent

    def _rewards(self, reward: Any) -> dict[Hashable, Any]:
        rewards = self._each(reward, self._copy.reward, self._copy.of_reward)
        return rewards if rewards or reward is None or isinstance(reward, Mapping) else EVERY_REWARD_LOST

    def _observation(self, obs: Any) -> Any:
        if not self._keeps_obs:
            return SEEN
        return self._copy.obs(obs) if (quick := quick_obs(obs)) is None else quick

    def _observations(self, obs: Any) -> dict[Hashable, Any]:
        return self._each(obs, self._observation, self._copy.of_obs)

    def _infos(self, info: Any) -> dict[Hashable, Any]:
        return self._each(info, self._agent_info, self._copy.of_info)

    def _agent_info(self, info: Any) -> dict[Hashable, Any] | None:
        # An info makes a row whether or not its keys are kept, so that `info=` changes no length.
        if type(info) is dict and not info:
            return None
        copied = self._copy.info(info)
        return {} if copied is None and isinstance(info, Mapping) and list(info.keys()) else copied

    def _ends(self, flags: Any) -> dict[Hashable, bool]:
        if type(flags) is not dict and not isinstance(flags, Mapping):
            flags = {ALL: flags}
        return {agent: True for agent, flag in flags.items() if flag is not False and self._copy.flag(flag)}

    def _id(self, key: Hashable, what: str) -> str:
        return self._session.problems.name(codec.id_text(key), what)

    def _messages(self, messages: Any) -> list[tuple[str, str, Any, str | None]]:
        complaints = Complaints(self._session.problems, "a message", "messages", repr_will_do=True)
        copies = []
        for message in messages if isinstance(messages, Iterable) else [] if messages is None else [messages]:
            try:
                sender, receiver, payload = message
                ends = self._id(sender, "a sender's id"), self._id(receiver, "a receiver's id")
                kind = None if payload is None else self._id(type(payload).__name__, "a payload's class")
                copies.append((*ends, self._copy.value(payload, complaints), kind))
            except (TypeError, ValueError):
                complaints.lost("it is not a (sender, receiver, payload)")
        return copies

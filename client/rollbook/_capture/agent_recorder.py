"""The recorder for agents that come and go."""

import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

from rollbook._base.problems import Complaints
from rollbook._capture.pad import Pad
from rollbook._capture.recorder import BaseRecorder
from rollbook._columns import codec
from rollbook._columns.plain import quick_copy
from rollbook._episodes.accumulator import Accumulator
from rollbook._episodes.agents import EVERY_REWARD_LOST, SEEN, AgentSplitter
from rollbook._episodes.flags import ALL
from rollbook._episodes.options import EnvFacts, Options
from rollbook._episodes.tape import AgentStep, Observe, Reset
from rollbook._writer.session import Session

_ByAgent = Mapping[Any, Any] | None


class AgentRecorder(BaseRecorder):
    """Records dicts keyed by agent id, which is any hashable. `Run.agent_recorder` makes it.

    Any subset of agents may appear at each step. A life begins with an agent's first row and ends with its flag;
    an id that appears again begins another.
    """

    _has_lanes = False
    _seal_entries = 40_000  # with several entries for each row, this makes a fair batch; more only fragment the heap

    def __init__(self, session: Session, options: Options, facts: EnvFacts, late_finals: bool = False) -> None:
        if options.game_over is not None:
            raise ValueError(
                "game_over= ties together the episodes of a lane, and agents that come and go have no lanes; "
                "leave it out, or record with run.vector_recorder(lanes, agents=...)"
            )
        self._late_finals = late_finals
        super().__init__(session, options, facts)

    def reset(self, obs: _ByAgent, info: _ByAgent = None, *, seed: int | None = None) -> None:
        """Start an episode. Agents that are still alive end as interrupted."""
        self._stream.last = self._put(Reset([self._seed(seed)]), self._observations(obs), self._infos(info))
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
    ) -> None:
        """Record a step. Everything is copied before this returns.

        Args:
            obs: The observations that followed, for the agents that have a new one.
            terminated, truncated: A true `"__all__"`, or a bare True, ends every living agent and the episode.
            stage: Any hashable that names this step's stage.
            messages: A `(sender, receiver, payload)` for each message of this step.
        """
        stream = self._stream if self._stream.room > 0 else self._make_room()
        stream.room -= 1
        self._clock.value += self._tick
        event = None
        if stage is not None or messages is not None:
            event = AgentStep(None if stage is None else self._id(stage, "a stage"), self._messages(messages))
        terminated, truncated = self._ends(terminated), self._ends(truncated)
        values = (
            self._each(action, self._copy_action, self._of_action),
            self._observations(obs),
            self._rewards(reward),
            terminated,
            truncated,
            self._infos(info),
        )
        stream.last = record = (event, *values, self._clock.value, time.time())
        stream.tape.extend(record)
        self._may_be_done |= bool(terminated or truncated)

    def _copy_actions(self, actions: dict[Any, Any]) -> dict[Hashable, Any]:
        return quick_copy(actions) or {agent: self._copy_action(action) for agent, action in actions.items()}

    def _open(self, pad: Pad) -> None:
        if pad.awaits_tape and self._keeps_obs:
            pad.open_tape(self._clock, self._tick)

    def _step_off_the_clock(self, *arguments: Any) -> None:
        """For a turn-based env that ends agents in a dead step, which no loop counts as a step."""
        tick, self._tick = self._tick, 0
        try:
            self.step(*arguments)
        finally:
            self._tick = tick

    def _lose_rewards(self, agents: Collection[Hashable]) -> None:
        """For rewards that an env gave to agents with no life to hold them."""
        if agents:
            message = (
                f"a reward for {next(iter(agents))!r} was not recorded, because that agent is not alive. "
                "For it to count, the env must give it no later than the agent's end flag"
            )
            self._session.problems.lose("rewards", message, len(agents), topic="rewards for the dead")

    def _observe(self, agent: Hashable, obs: Any) -> None:
        """For a turn-based env, whose agents look only when their turn comes, or once more after their end."""
        self._observed = None if obs is None else self._observation(obs)
        self._put(Observe(agent), self._observed)

    def _track(self, accumulator: Accumulator) -> AgentSplitter:
        return AgentSplitter(self._options, accumulator, self._session.problems, self._last_call(), self._late_finals)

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

    def _rewards(self, reward: Any) -> dict[Hashable, float]:
        rewards = self._each(reward, self._reward, self._of_reward)
        return rewards if rewards or reward is None or isinstance(reward, Mapping) else EVERY_REWARD_LOST

    def _observation(self, obs: Any) -> Any:
        return self._copy(obs, self._of_obs) if self._keeps_obs else SEEN

    def _observations(self, obs: Any) -> dict[Hashable, Any]:
        return self._each(obs, self._observation, self._of_obs)

    def _infos(self, info: Any) -> dict[Hashable, Any]:
        return self._each(info, self._agent_info, self._of_info)

    def _agent_info(self, info: Any) -> dict[Hashable, Any] | None:
        # An info makes a row whether or not its keys are kept, so that `info=` changes no length.
        if type(info) is dict and not info:
            return None
        copied = self._copy_info(info)
        return {} if copied is None and isinstance(info, Mapping) and list(info.keys()) else copied

    def _ends(self, flags: Any) -> dict[Hashable, bool]:
        if type(flags) is not dict and not isinstance(flags, Mapping):
            flags = {ALL: flags}
        return {agent: True for agent, flag in flags.items() if flag is not False and self._flag(flag)}

    def _id(self, key: Hashable, what: str) -> str:
        return self._session.problems.name(codec.id_text(key), what)

    def _messages(self, messages: Any) -> list[tuple[str, str, Any]]:
        complaints = Complaints(self._session.problems, "a message", "messages", repr_will_do=True)
        copies = []
        for message in messages if isinstance(messages, Iterable) else [] if messages is None else [messages]:
            try:
                sender, receiver, payload = message
                ends = self._id(sender, "a sender's id"), self._id(receiver, "a receiver's id")
                copies.append((*ends, self._copy(payload, complaints)))
            except (TypeError, ValueError):
                complaints.lost("it is not a (sender, receiver, payload)")
        return copies

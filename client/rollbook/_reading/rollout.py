"""An episode with its steps, as it is read back."""

import enum
import operator
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from rollbook._base.errors import NotFound
from rollbook._columns import codec, unpack
from rollbook._columns.column import Array
from rollbook._protocol.tables import ID_COLUMNS, VALUE_COLUMNS
from rollbook._reading.cards import rollout_card
from rollbook._reading.episode_rows import EpisodeRows
from rollbook._reading.episode_steps import EpisodeSteps
from rollbook._reading.filters import check_columns
from rollbook._reading.replay.render import render
from rollbook._reading.run_tables import RunTables
from rollbook._reading.transitions import transitions

_WINDOW_STEPS = 512
_MOST_WINDOWS = 64


class _Message(NamedTuple):
    sender: Hashable
    receiver: Hashable
    payload: Any


class Message(_Message):
    """A `(sender, receiver, payload)`, as it was given to the recorder."""

    payload_type: str | None = None  # the name of the payload's class


@dataclass(frozen=True)
class Step:
    """One step of a rollout. Each dict has the agents that have such a value there."""

    t: int
    stage: Hashable
    observations: dict[Hashable, Any]  # those acted on
    actions: dict[Hashable, Any]
    rewards: dict[Hashable, Any]  # a float, or an array for a vector
    terminations: dict[Hashable, bool]
    truncations: dict[Hashable, bool]
    infos: dict[Hashable, dict[Any, Any]]
    messages: list[Message]
    extras: dict[Hashable, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class AgentStep:
    """One step as one agent had it, under the column names of `steps`. What it lacks there is None."""

    t: int
    stage: Hashable
    agent: Hashable
    life: int | None
    obs: Any
    action: Any
    reward: Any
    terminated: bool | None
    truncated: bool | None
    info: dict[Any, Any] | None
    extras: dict[str, Any] | None = None


class Rollout:
    """A sequence of `Step`s. Values come back as they were given.

    The last step of a life that the loop's own time limit cut is truncated, though the env did not say so.

    Attributes:
        run, stream, episode: Which it is.
    """

    def __init__(self, run: str, steps: EpisodeSteps, first: int = 0, tables: RunTables | None = None) -> None:
        self.run = run
        self.stream = steps.rows.stream
        self.episode = steps.rows.episode
        self._steps = steps
        self._tables = tables  # for `render`, which reads earlier episodes too
        self._first = first  # above 0 only in a window
        self._windows: dict[int, Rollout] = {}  # a long episode's steps become Python's values a few at a time
        self._columns: dict[str, list[Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": None}  # which may hold a token

    def __repr__(self) -> str:
        return f"<rollbook.Rollout: episode {self.episode} of {self.stream}, {len(self)} steps>"

    def _repr_html_(self) -> str:
        return rollout_card(self.run, self._steps)

    def __len__(self) -> int:
        return self._steps.length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Step]:
        return map(self._step, range(len(self)))

    @overload
    def __getitem__(self, t: int) -> Step: ...
    @overload
    def __getitem__(self, t: slice) -> list[Step]: ...
    def __getitem__(self, t: int | slice) -> Step | list[Step]:
        if isinstance(t, slice):
            return list(map(self._step, range(len(self))[t]))
        if not -len(self) <= operator.index(t) < len(self):
            raise IndexError(f"there is no step {t} in a rollout of {len(self)} steps")
        return self._step(operator.index(t) % len(self))

    @property
    def agents(self) -> list[Hashable]:
        """Their ids, in order of first step."""
        return list(map(codec.id_value, self._agent_texts))

    @property
    def seed(self) -> int | None:
        return next((int(life["seed"]) for life in self._steps.rows.lives if life["seed"] is not None), None)

    @property
    def params(self) -> dict[Any, Any]:
        return dict(self._annotated.get("params", {}))

    @property
    def repeat(self) -> int | None:
        return self._annotated.get("repeat")

    @property
    def env_config(self) -> Any:
        return self._annotated.get("env_config")

    @property
    def metrics(self) -> dict[Any, Any]:
        return dict(self._annotated.get("metrics", {}))

    def values(
        self, column: str, agent: Hashable = None, *, stages: Iterable[Hashable] | None = None, drop_none: bool = False
    ) -> list[Any]:
        """A column of `steps` for one agent: an entry for every step in `stages`, None where it has no value.

        `agent` may be left out if there is only one. A `reward` that is a vector comes as an array.
        """
        check_columns("steps", [column])
        steps = self._steps_in(stages)
        if column in ("t", "stage"):
            found = steps if column == "t" else [self._stages[t] for t in steps]
        else:
            name, values = self._agent_text(agent), self._column(column)
            found = [None if (row := self._rows_at[t].get(name)) is None else values[row] for t in steps]
        return [value for value in found if value is not None] if drop_none else list(found)

    def agent_steps(self, agent: Hashable = None, *, stages: Iterable[Hashable] | None = None) -> list[AgentStep]:
        """As `values`, with all of the agent's columns in one object a step."""
        stages = None if stages is None else _listed(stages)
        own = codec.id_value(self._agent_text(agent))
        columns = {one.name: self.values(one.name, own, stages=stages) for one in fields(AgentStep)}
        columns["agent"] = [own] * len(columns["t"])
        return [AgentStep(*values) for values in zip(*columns.values(), strict=True)]

    def count_actions(
        self, agent: Hashable = None, *, stages: Iterable[Hashable] | None = None
    ) -> list[tuple[Any, int]]:
        """`(action, count)`, most frequent first, for one agent or for all. Arrays count by value, as tuples."""
        actions, wanted = self._column("action"), None if agent is None else codec.id_text(agent)
        rows = (row for t in self._steps_in(stages) for name, row in self._rows_at[t].items() if wanted in (None, name))
        return Counter(_countable(actions[row]) for row in rows if actions[row] is not None).most_common()

    def arrays(self, agent: Hashable = None) -> dict[str, Any]:
        """An agent's transitions, with an entry for each action (for each step, in a stream without actions).

        The keys are `obs`, `action`, `reward`, `next_obs`, `next_obs_valid`, `terminated` and `truncated`. A reward
        counts toward the agent's latest action, or its first. Dict and Tuple spaces give dicts and tuples of arrays;
        values that vary in shape give arrays of objects. `next_obs` is zeros where it is not valid, and what was not
        recorded at all is None. In a life that lost a reward, each transition that lacks one has NaN.

        Vector rewards give a `reward` shaped `(T, k)`. If values were attached, `extras` has an array for each name.

        Raises:
            RollbookError: Steps are missing, or there is no such agent.
        """
        name = self._agent_text(agent)
        if name not in self._agent_texts:
            raise NotFound(f"episode {self.episode} has no agent {agent!r}; its agents are {self.agents}")
        return transitions(self._rows, name)

    @overload
    def render(self, path: None = None, *, make: Callable[[], Any] | None = None) -> Array: ...
    @overload
    def render(self, path: str | os.PathLike[str], *, make: Callable[[], Any] | None = None) -> Path: ...
    def render(self, path: str | os.PathLike[str] | None = None, *, make: Callable[[], Any] | None = None) -> Any:
        """Play the episode again from its actions, and check each step against the record. See docs/render.md.

        Args:
            path: The `.mp4` or `.gif` file to write, which is then returned. Without it the frames are returned as
                one array: the reset's, and one for each step.
            make: Returns one lane's env, with its wrappers and `render_mode="rgb_array"`. By default it is built from
                the recorded spec. If the env draws text, as with `render_mode="ansi"`, the frames are texts.

        Raises:
            RollbookError: The env cannot be made, its start is not on record, or it does not repeat the episode.
                Nothing is written then.
        """
        return render(self._tables, self._rows, path, make)

    @property
    def _rows(self) -> EpisodeRows:
        return self._steps.whole()

    def _column(self, name: str) -> list[Any]:
        if name not in self._columns:
            if name in VALUE_COLUMNS:
                values = unpack.variant_values(self._rows.variants("steps", name), len(self._column("t")))
            elif name == "truncated":
                values = self._rows.truncated.tolist()
            elif name == "reward":
                numbers, vectors = self._rows.column("steps", name).to_pylist(), self._column("reward_vector")
                values = [one if many is None else np.array(many) for one, many in zip(numbers, vectors, strict=True)]
            else:
                values = self._rows.column("steps", name).to_pylist()
            self._columns[name] = list(map(_id_or_none, values)) if name in ID_COLUMNS else values
        return self._columns[name]

    @cached_property
    def _rows_at(self) -> list[dict[str | None, int]]:
        """For each step, the row of each agent."""
        steps, agents = self._column("t"), self._rows.column("steps", "agent").to_pylist()
        rows_at: list[dict[str | None, int]] = [{} for _ in range(self._first, len(self))]
        for row in sorted(range(len(steps)), key=lambda row: agents[row] or ""):
            rows_at[steps[row] - self._first][agents[row]] = row
        return rows_at

    @cached_property
    def _agent_texts(self) -> list[str]:
        stepped = self._rows.column("steps", "agent").unique().drop_null().to_pylist()
        if len(stepped) > 1:
            stepped = [name for rows in self._rows_at for name in rows if name is not None]
        return list(dict.fromkeys([*stepped, *sorted(life["agent"] for life in self._rows.lives)]))

    @cached_property
    def _stages(self) -> list[Hashable]:
        stages = self._column("stage")
        return [stages[next(iter(rows.values()))] if rows else None for rows in self._rows_at]

    @cached_property
    def _messages(self) -> dict[int, list[Message]]:
        by_step: dict[int, list[Message]] = {}
        rows = self._rows.rows("messages", ["t", "index", "sender", "receiver", "payload", "payload_type"])
        for row in sorted(rows, key=lambda row: row["index"]):
            payload = None if row["payload"] is None else codec.loads(row["payload"])
            message = Message(codec.id_value(row["sender"]), codec.id_value(row["receiver"]), payload)
            message.payload_type = row["payload_type"]
            by_step.setdefault(row["t"], []).append(message)
        return by_step

    @cached_property
    def _annotated(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        rows = self._steps.rows.rows("annotations", ["index", "params", "repeat", "env_config", "metrics"])
        for row in sorted(rows, key=lambda row: row["index"]):
            for name, stored in row.items():
                if stored is not None:
                    value, before = codec.loads(stored) if isinstance(stored, str) else stored, merged.get(name)
                    merged[name] = before | value if isinstance(before, dict) and isinstance(value, dict) else value
        return merged

    def _agent_text(self, agent: Hashable) -> str:
        if agent is not None:
            return codec.id_text(agent)
        if len(self._agent_texts) != 1:
            raise NotFound(f"episode {self.episode} has the agents {self.agents}; pass one as agent=")
        return self._agent_texts[0]

    def _steps_in(self, stages: Iterable[Hashable] | None) -> list[Any]:
        if stages is None:
            return list(range(len(self)))
        wanted = {None if stage is None else codec.id_value(codec.id_text(stage)) for stage in _listed(stages)}
        return [t for t, stage in enumerate(self._stages) if stage in wanted]

    def _step(self, t: int) -> Step:
        if len(self) <= _WINDOW_STEPS:
            return self._own_step(t)
        if (first := t - t % _WINDOW_STEPS) not in self._windows:
            if len(self._windows) >= _MOST_WINDOWS:
                del self._windows[next(iter(self._windows))]
            window = EpisodeSteps(self._steps.window(first, first + _WINDOW_STEPS))
            window.length = first + _WINDOW_STEPS  # also where steps were lost
            self._windows[first] = Rollout(self.run, window, first)
        return self._windows[first]._own_step(t)

    def _own_step(self, t: int) -> Step:
        at = t - self._first
        rows, agents = [row for name, row in self._rows_at[at].items() if name is not None], self._column("agent")
        columns = map(self._column, ("obs", "action", "reward", "terminated", "truncated", "info", "extras"))
        obs, action, reward, terminated, truncated, info, extras = (
            {agents[row]: values[row] for row in rows if values[row] is not None} for values in columns
        )
        messages = list(self._messages.get(t, ()))
        return Step(t, self._stages[at], obs, action, reward, terminated, truncated, info, messages, extras)


def _id_or_none(text: str | None) -> Hashable:
    found: Hashable = None if text is None else codec.id_value(text)
    return found


def _listed(stages: Iterable[Hashable]) -> list[Hashable]:
    return [stages] if isinstance(stages, (str, enum.Enum)) or not isinstance(stages, Iterable) else list(stages)


def _countable(action: Any) -> Hashable:
    if isinstance(action, (np.ndarray, np.generic)):
        action = action.tolist()
    if isinstance(action, dict):
        return tuple((key, _countable(part)) for key, part in action.items())
    if isinstance(action, (list, tuple)):
        return tuple(map(_countable, action))
    if action != action:
        return np.nan  # one object, since a NaN equals nothing but itself
    countable: Hashable = frozenset(action) if isinstance(action, set) else action
    return countable


def episode_rows_of(rollout: Rollout) -> EpisodeRows:
    """Return the stored rows behind a rollout. It is a function so that it stays out of the public interface."""
    return rollout._rows

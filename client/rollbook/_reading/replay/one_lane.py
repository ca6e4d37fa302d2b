"""Shows one lane of a vector env that steps all its lanes itself as an env of its own.

Such an env has one generator, so what a lane draws depends on when the others end. They get their recorded actions too.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import gymnasium
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rollbook._base.errors import RollbookError


class OneLane(gymnasium.Env[Any, Any]):
    def __init__(self, envs: Any, lane: int, others: Iterator[tuple[int, list[Any]]]) -> None:
        """`others` has the lane and the actions of the other lanes' episodes, in the order in which they began."""
        mode = envs.metadata.get("autoreset_mode", "NextStep")
        if getattr(mode, "value", mode) != "NextStep":
            raise RollbookError(
                "its vector env steps all lanes itself, and resets them in a mode other than the next step; "
                'record make_vec(..., vectorization_mode="sync") instead'
            )
        self.metadata, self.render_mode = envs.metadata, envs.render_mode
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self.whole, self._lane, self._others = envs, lane, others
        self._waiting: dict[int, deque[list[Any]]] = defaultdict(deque)  # episodes that were read early
        self._actions: list[deque[Any]] = [deque() for _ in range(envs.num_envs)]  # left in each lane's episode
        self._latest: list[Any] = []  # each lane's action
        self._ended = [False] * envs.num_envs

    @property
    def np_random(self) -> Any:
        return self.whole.unwrapped.np_random

    @np_random.setter
    def np_random(self, generator: Any) -> None:
        self.whole.unwrapped.np_random = generator

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if not self._latest:
            return self._own(self.whole.reset(seed=seed, options=options)[0]), {}
        if not self._ended[self._lane]:
            raise ValueError("the record begins an episode where the lane has not ended")
        return self.step(self._latest[self._lane])[0], {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        lanes = range(self.whole.num_envs)
        self._latest = [action if lane == self._lane else self._next_action(lane) for lane in lanes]
        batch: Any = create_empty_array(self.action_space, len(lanes))
        obs, rewards, terminated, truncated, _ = self.whole.step(concatenate(self.action_space, self._latest, batch))
        self._ended = [bool(terminated[lane] or truncated[lane]) for lane in lanes]
        return self._own(obs), rewards[self._lane], bool(terminated[self._lane]), bool(truncated[self._lane]), {}

    def render(self) -> Any:
        frames = self.whole.render()
        return None if frames is None else frames[self._lane]

    def close(self) -> None:
        self.whole.close()

    def _next_action(self, lane: int) -> Any:
        actions = self._actions[lane]
        if self._ended[lane]:
            if actions:
                raise ValueError(f"lane {lane} has ended {len(actions)} steps before its record does")
            return self._latest[lane]  # this step resets it
        while not actions and not self._waiting[lane]:
            if (episode := next(self._others, None)) is None:
                raise RollbookError(f"lane {lane} shares its vector env's generator, and its record ends too early")
            self._waiting[episode[0]].append(episode[1])
        if not actions:
            actions.extend(self._waiting[lane].popleft())
        return actions.popleft()

    def _own(self, obs: Any) -> Any:
        return next(islice(iterate(self.whole.observation_space, obs), self._lane, None))

"""The demo's training job: tabular Q-learning on Gymnasium's Taxi, recorded as any user's would be."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click
import gymnasium
import numpy as np

import rollbook

ACTIONS = ("↓", "↑", "→", "←", "pick up", "drop off")
_REPORT_EPISODES = 50
_SAVE_EPISODES = 400
_GREEDY_EPISODES = 50
_SHOWN_FRAMES = 6
_FRAME_WIDTH, _BOARD_LINES = 12, 7


@dataclass(frozen=True)
class Config:
    seed: int
    episodes: int = 2000
    alpha: float = 1.0  # Taxi is deterministic, so one visit tells all there is to know of a transition
    gamma: float = 0.99
    epsilon: float = 0.3
    epsilon_decay: float = 0.99


def env_id() -> str:
    """Each release of Gymnasium has one version of Taxi, and not all have the same."""
    return max((spec for spec in gymnasium.registry.values() if spec.name == "Taxi"), key=lambda s: s.version or 0).id


def train(run: rollbook.Run, config: Config) -> Iterator[tuple[int, float]]:
    """Learn, then play greedily in phase `eval`. Yields the episodes so far and their recent score."""
    env: Any = run.wrap(gymnasium.make(env_id()), name="train")
    choices = random.Random(config.seed)
    q = [[0.0] * len(ACTIONS) for _ in range(env.observation_space.n)]
    scores = []
    for episode in range(1, config.episodes + 1):
        epsilon = config.epsilon * config.epsilon_decay**episode
        state, _ = env.reset(seed=config.seed if episode == 1 else None)
        score, done = 0.0, False
        while not done:
            values = q[state]
            action = choices.randrange(len(ACTIONS)) if choices.random() < epsilon else values.index(max(values))
            state, reward, terminated, truncated, _ = env.step(action)
            target = reward if terminated else reward + config.gamma * max(q[state])
            values[action] += config.alpha * (target - values[action])
            score, done = score + reward, terminated or truncated
        scores.append(score)
        if episode % _SAVE_EPISODES == 0:
            run.save_qtable(np.array(q))
        if episode % _REPORT_EPISODES == 0:
            run.log({"epsilon": epsilon, "mean_value": np.max(q, axis=1).mean()})
            yield episode, float(np.mean(scores[-100:]))
    env.close()
    _play_greedily(run.wrap(gymnasium.make(env_id()), name="eval", phase="eval"), np.argmax(q, axis=1), config.seed)


def ride_as_text(rollout: rollbook.Rollout) -> list[str]:
    """Some of its frames side by side, from the first to the last, each above its step's number and action."""
    frames = rollout.render(make=lambda: gymnasium.make(env_id(), render_mode="ansi"))
    actions = ["start", *(ACTIONS[action] for action in rollout.values("action"))]
    columns = []
    for t in np.unique(np.linspace(0, len(rollout), _SHOWN_FRAMES).round().astype(int)):
        # Taxi marks the cab by a background colour alone, which a file or a pipe would lose.
        board = re.sub(r"(\x1b\[4[23]m)((?:\x1b\[[\d;]+m)*).", r"\1\2@", str(frames[t])).splitlines()[:_BOARD_LINES]
        columns.append([*board, f"{t} {actions[t]}"])
    padded = ([line + " " * (_FRAME_WIDTH - len(click.unstyle(line))) for line in column] for column in columns)
    return [" ".join(lines).rstrip() for lines in zip(*padded, strict=True)]


def _play_greedily(env: Any, policy: Any, seed: int) -> None:
    for episode in range(_GREEDY_EPISODES):
        state, _ = env.reset(seed=1000 * (seed + 1) + episode)
        done = False
        while not done:
            state, _, terminated, truncated, _ = env.step(int(policy[state]))
            done = terminated or truncated
    env.close()

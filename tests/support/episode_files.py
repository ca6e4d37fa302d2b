"""A tap that works in any process: a Gymnasium wrapper that writes each complete episode to a file."""

import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np


class EpisodeFiles(gym.Wrapper):
    def __init__(self, env, folder):
        super().__init__(env)
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def reset(self, **keywords):
        obs, info = self.env.reset(**keywords)
        self.episode = {"obs": [obs.tolist()], "action": [], "reward": []}
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        for key, value in (("obs", obs), ("action", action), ("reward", float(reward))):
            self.episode[key].append(np.asarray(value).tolist())
        if terminated or truncated:
            with open(self.folder / f"{os.getpid()}.jsonl", "a") as file:
                print(json.dumps({**self.episode, "outcome": "terminated" if terminated else "truncated"}), file=file)
        return obs, reward, terminated, truncated, info


def tapped_cartpole(folder):
    """Its limit is so short that both kinds of end are common."""
    return EpisodeFiles(gym.make("CartPole-v1", max_episode_steps=18), folder)


def tapped_episodes(folder):
    lines = (line for path in Path(folder).glob("*.jsonl") for line in path.read_text().splitlines())
    return sorted(map(json.loads, lines), key=str)


def stored_episodes(run, phase="train"):
    """Those that the env itself ended, in the form of `tapped_episodes`."""
    episodes = []
    for row in run.episodes(phase=phase, outcome=["terminated", "truncated"]).to_pylist():
        arrays = run.rollout(row["episode"], stream=row["stream"]).arrays()
        if arrays["terminated"][-1] or arrays["truncated"][-1]:
            assert row["total_reward"] == sum(arrays["reward"].tolist())
            obs = [*arrays["obs"].tolist(), arrays["next_obs"][-1].tolist()]
            action, reward = arrays["action"].tolist(), arrays["reward"].tolist()
            episodes.append({"obs": obs, "action": action, "reward": reward, "outcome": row["outcome"]})
    return sorted(episodes, key=str)


def assert_as_tapped(stored, tap, steps, **filters):
    tapped = tapped_episodes(tap)
    assert tapped
    assert stored_episodes(stored) == tapped
    assert stored.steps(**filters).num_rows == steps == max(stored.episodes(**filters)["step"].to_pylist())
    assert stored.dropped == {}

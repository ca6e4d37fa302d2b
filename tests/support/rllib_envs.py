"""Envs for RLlib that write down their own episodes, in whichever process they are stepped."""

import json
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from support.markets import FiniteStateMachineEnv


class Tap:
    def __init__(self, config):
        self.path = Path(config["folder"]) / f"{config['phase']}-{uuid.uuid4()}.jsonl"

    def write(self, value):
        with self.path.open("a") as file:
            print(json.dumps(value), file=file)


def tapped(folder, phase):
    """The episodes that have steps, each as a list of what was written for them."""
    episodes = []
    for path in Path(folder).glob(f"{phase}-*.jsonl"):
        for value in map(json.loads, path.read_text().splitlines()):
            episodes.append([]) if value is None else episodes[-1].append(value)
    return list(filter(None, episodes))


class TappedPole(gym.Wrapper):
    metadata = gym.Env.metadata

    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=25))
        self.tap = Tap(config)

    def reset(self, **keywords):
        self.tap.write(None)
        self.obs, info = self.env.reset(**keywords)
        return self.obs, info

    def step(self, action):
        before = self.obs
        self.obs, reward, terminated, truncated, _ = result = self.env.step(action)
        self.tap.write([before.tolist(), int(action), reward, bool(terminated), bool(truncated)])
        return result


class TappedMarket(MultiAgentEnv):
    """A market within RLlib's class, as Phantom puts it there. The stall takes no part."""

    def __init__(self, config):
        self.env, self.tap = FiniteStateMachineEnv(), Tap(config)
        self.agents = self.possible_agents = ["shop", "mill"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(0, 9, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.is_check = options == {}  # only RLlib's check of the env passes that
        self.tap.write(None)
        return self.seen(self.env.reset(seed)[0]), {}

    def step(self, action_dict):
        actions = {agent: int(action) for agent, action in action_dict.items()}
        obs, rewards, _, truncations, _ = self.env.step(actions)
        rewards = {agent: reward for agent, reward in rewards.items() if agent != "stall"}
        if not self.is_check:
            self.tap.write([actions, rewards])
        return self.seen(obs), rewards, {"__all__": False}, truncations, {}

    def seen(self, obs):
        return {agent: np.array([value], np.float32) for agent, value in obs.items() if agent != "stall"}

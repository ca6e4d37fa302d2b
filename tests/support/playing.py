"""Plays a Gymnasium env at random, and keeps by itself what happened."""

import copy

import gymnasium as gym
import numpy as np

import rollbook


class SpacesEnv(gym.Env):
    """Samples its observations and rewards, and ends after three steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self._t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self._t += 1
        return self.observation_space.sample(), self.np_random.normal(), self._t == 3, False, {}


def record_play(url, name, env, episodes):
    """Records that many whole episodes and the start of another. Returns the whole ones, as dicts of lists."""
    played = []
    with rollbook.init(name=name, url=url, config={"gamma": np.nan}) as run:
        env = run.wrap(env)
        env.action_space.seed(0)
        for seed in range(episodes + 1):
            kept = {"observations": [env.reset(seed=seed)[0]], "actions": []}
            played.append(kept | {"rewards": [], "terminations": [], "truncations": []})
            is_over = False
            while not is_over:
                action = env.action_space.sample()
                obs, reward, terminated, truncated, _ = env.step(action)
                for values, value in zip(
                    played[-1].values(), (obs, action, reward, terminated, truncated), strict=True
                ):
                    values.append(copy.deepcopy(value))
                is_over = terminated or truncated or seed == episodes
    return played[:-1]


def assert_same(found, values):
    """`found` is `values` stacked, in their dtype: an array, or a dict or tuple of such."""
    if isinstance(values[0], (dict, tuple)):
        assert len(found) == len(values[0])
        for key in values[0] if isinstance(values[0], dict) else range(len(values[0])):
            assert_same(found[key], [value[key] for value in values])
    elif isinstance(values[0], str):
        assert list(found) == values
    else:
        np.testing.assert_array_equal(found, np.array(values), strict=True)

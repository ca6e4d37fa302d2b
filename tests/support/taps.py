"""Taps that note what an env itself saw, and the comparison of their notes with a stored run."""

import copy
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np

import rollbook


@dataclass
class Episode:
    seed: int | None
    obs: list  # one more than the actions: the last is the final observation
    actions: list = field(default_factory=list)
    rewards: list = field(default_factory=list)
    flags: list = field(default_factory=list)

    @property
    def outcome(self):
        terminated, truncated = self.flags[-1]
        return "terminated" if terminated else "truncated" if truncated else "interrupted"


class Tap(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.noted = []

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed, options=options)
        self.noted.append(Episode(seed, [copy.deepcopy(obs)]))
        return obs, info

    def step(self, action):
        episode = self.noted[-1]
        episode.actions.append(copy.deepcopy(action))
        obs, reward, terminated, truncated, _ = result = self.env.step(action)
        episode.obs.append(copy.deepcopy(obs))
        episode.rewards.append(float(reward))
        episode.flags.append((bool(terminated), bool(truncated)))
        return result


class Counting(gym.Env):
    """Observes 0, 1, ... `length` in one array that it overwrites. The reward is the count."""

    observation_space = gym.spaces.Box(0, 1000, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=5, truncates=False, reuses=False):
        self.length, self.truncates, self.reuses = length, truncates, reuses
        self.count, self.resets = np.zeros(1, np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        self.resets += 1
        return self._obs(), {"resets": self.resets}

    def step(self, action):
        self.count += 1
        count = int(self.count[0])
        over = count == self.length
        return self._obs(), float(count), over and not self.truncates, over and self.truncates, {"count": count}

    def _obs(self):
        return self.count if self.reuses else self.count.copy()


def stored(url):
    (run,) = rollbook.open(url).runs()
    return run


def same(value, expected):
    """Equal in nesting, shape, dtype and content. A Python number equals the NumPy scalar that holds it."""
    if isinstance(expected, dict):
        return value.keys() == expected.keys() and all(same(value[key], expected[key]) for key in expected)
    if isinstance(expected, (tuple, list)):
        return isinstance(value, (tuple, list)) and len(value) == len(expected) and all(map(same, value, expected))
    if isinstance(expected, np.ndarray) and expected.ndim:
        return isinstance(value, np.ndarray) and value.dtype == expected.dtype and np.array_equal(value, expected)
    return np.ndim(value) == 0 and bool(value == expected)


def entry(batch, index):
    if isinstance(batch, dict):
        return {key: entry(part, index) for key, part in batch.items()}
    return tuple(entry(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def assert_equals_taps(run, lanes, *, reward_type=float, **filters):
    """`lanes` has each tap's `noted`. Returns the number of episodes that were compared."""
    rows = run.episodes(**filters).to_pylist()
    rollouts = {(rollout.stream, rollout.episode): rollout for rollout in run.rollouts(**filters)}
    lanes = [[episode for episode in noted if episode.actions] for noted in lanes]
    assert len(rows) == len(rollouts) == sum(map(len, lanes)) > 0
    for lane, noted in enumerate(lanes):
        for row, episode in zip([row for row in rows if row["lane"] == lane], noted, strict=True):
            rollout = rollouts[row["stream"], row["episode"]]
            arrays, rewards = rollout.arrays(), [float(reward_type(reward)) for reward in episode.rewards]
            assert same(rollout.values("obs"), episode.obs[:-1])
            assert same(rollout.values("action"), episode.actions)
            assert rollout.values("reward") == rewards
            assert list(zip(rollout.values("terminated"), rollout.values("truncated"), strict=True)) == episode.flags
            assert arrays["next_obs_valid"].all()
            assert same(entry(arrays["next_obs"], -1), episode.obs[-1])
            assert (row["length"], row["outcome"], row["seed"]) == (len(rewards), episode.outcome, episode.seed)
            assert np.isclose(row["total_reward"], sum(rewards), rtol=1e-12, atol=1e-12)
    assert run.dropped == {}
    return len(rows)


def play(env, steps, seed=0):
    """Random actions in a single env. Returns all that the loop saw."""
    env.action_space.seed(seed)
    seen = [env.reset(seed=seed)]
    for _ in range(steps):
        seen.append(env.step(env.action_space.sample()))
        if seen[-1][2] or seen[-1][3]:
            seen.append(env.reset())
    return seen


def play_vector(envs, steps, seed=0, resets_itself=True):
    envs.action_space.seed(seed)
    seen = [envs.reset(seed=seed)]
    for _ in range(steps):
        seen.append(envs.step(envs.action_space.sample()))
        if not resets_itself and (ended := seen[-1][2] | seen[-1][3]).any():
            seen.append(envs.reset(options={"reset_mask": ended}))
    return seen

"""MO-Gymnasium's envs, whose rewards are vectors, come back as a tap saw them."""

import copy

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.taps import same, stored

IDS = [
    "deep-sea-treasure-v0",
    "resource-gathering-v0",
    "fruit-tree-v0",
    "mo-mountaincar-v0",
    "minecart-v0",
    "four-room-v0",
    "breakable-bottles-v0",
    "mo-hopper-v5",
]


@pytest.fixture
def mo(require_module):
    require_module("mo_gymnasium.wrappers.vector")
    return require_module("mo_gymnasium")


class Tap(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.episodes.append({"obs": [copy.deepcopy(obs)], "reward": []})
        return obs, info

    def step(self, action):
        result = self.env.step(action)
        self.episodes[-1]["obs"].append(copy.deepcopy(result[0]))
        self.episodes[-1]["reward"].append([float(entry) for entry in result[1]])
        return result


def assert_as_tapped(run, taps):
    rows, rollouts = run.episodes().to_pylist(), list(run.rollouts())
    for lane, tap in enumerate(taps):
        own = [(row, rollout) for row, rollout in zip(rows, rollouts, strict=True) if row["lane"] == lane]
        for (row, rollout), seen in zip(own, [one for one in tap.episodes if one["reward"]], strict=True):
            assert rollout.arrays()["reward"].tolist() == seen["reward"]
            assert row["total_reward_vector"] == [sum(column) for column in zip(*seen["reward"], strict=True)]
            assert (row["total_reward"], row["raw_reward"]) == (None, None)
            assert same(rollout.values("obs"), seen["obs"][:-1])
    assert len(rows) > len(taps) and run.dropped == {}


def play(env, steps=150):
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if not hasattr(env, "num_envs") and (terminated or truncated):
            env.reset()


@pytest.mark.parametrize("id", IDS)
def test_an_env_comes_back_exactly(mo, store, id):
    tap = Tap(mo.make(id, max_episode_steps=40))
    with rollbook.init(url=store, strict=True) as run:
        play(run.wrap(tap))
    assert_as_tapped(stored(store), [tap])


@pytest.mark.filterwarnings("error::rollbook.RollbookWarning")
@pytest.mark.parametrize("lanes", [None, 2, 3])
def test_beneath_its_own_monitor_and_in_its_vector_env(mo, store, lanes):
    taps = [Tap(mo.make("deep-sea-treasure-v0")) for _ in range(lanes or 1)]
    if lanes:
        env = mo.wrappers.vector.MOSyncVectorEnv([lambda tap=tap: tap for tap in taps])
        env = mo.wrappers.vector.MORecordEpisodeStatistics(env)
    else:
        env = mo.wrappers.MORecordEpisodeStatistics(taps[0])
    with rollbook.init(url=store, strict=True) as run:
        play(env := run.wrap(env))
        mean = rollbook.recorder_of(env).summary().reward
    assert_as_tapped(stored(store), taps)
    completed = stored(store).episodes(outcome=["terminated", "truncated"])["total_reward_vector"].to_pylist()
    np.testing.assert_allclose(mean, np.mean(completed, axis=0))
    curve = rollbook.analysis.curves([stored(store)], metric="score:1", bins=1)
    assert curve["value"].to_pylist() == pytest.approx([mean[1]])


@pytest.mark.parametrize("has_monitor", [False, True])
def test_a_normalised_objective_is_called_transformed(mo, store, has_monitor):
    env = mo.make("deep-sea-treasure-v0")
    env = mo.wrappers.MONormalizeReward(mo.wrappers.MORecordEpisodeStatistics(env) if has_monitor else env, idx=0)
    with pytest.warns(rollbook.RollbookWarning, match="transformed reward"), rollbook.init(url=store) as run:
        play(run.wrap(env))
    assert stored(store).scan("streams").read_all()["transformed"].to_pylist() == [True]

"""A wrapper takes each call that its env takes, and counts the steps that it cannot record."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import rollbook
from support.taps import Counting, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")


def test_a_seed_may_be_positional_and_actions_may_be_named(store):
    envs = gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Counting] * 2))
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(envs)
        envs.reset(123)
        envs.step(actions=np.array([1, 0]))
    assert stored(store).episodes()["seed"].to_pylist() == [123, 124]
    assert stored(store).steps()["action"].to_pylist() == [1, 0]


def test_further_arguments_reach_the_env(store):
    class Tuned(Counting):
        def step(self, move, scale=1):
            obs, reward, *rest = super().step(move)
            return obs, reward * scale, *rest

        def close(self, reason):
            return reason

    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(Tuned())
        env.reset()
        assert [env.step(1, 10)[1], env.step(0, scale=100)[1], env.step(move=1)[1]] == [10, 200, 3]
        assert env.close("over") == "over"
    rows = stored(store).steps()
    assert (rows["action"].to_pylist(), rows["reward"].to_pylist()) == ([1, 0, 1], [10, 200, 3])


def test_a_step_of_another_form_is_passed_on_and_counted(store):
    class WithCost(Counting):
        def step(self, action):
            return (*super().step(action), "cost")

    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="five values"):
        env = run.wrap(WithCost())
        env.reset()
        assert [env.step(0)[-1] for _ in range(3)] == ["cost"] * 3
    assert stored(store).dropped == {"steps": 3}


def test_steps_through_call_are_counted_and_leave_no_episode_with_a_hole(store):
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="through call"):
        envs = run.wrap(SyncVectorEnv([Counting] * 2))
        assert envs.call("length") == (5, 5) and not hasattr(envs, "send")
        envs.reset()
        envs.step([0, 0])
        envs.call("step", 0)
        envs.step([0, 0])
        envs.reset()
        for _ in range(5):
            envs.step([0, 0])
    assert stored(store).dropped == {"steps": 4}
    assert stored(store).episodes()["total_reward"].to_pylist() == [1, 1, 15, 15]


def test_steps_through_the_send_of_an_unknown_vector_env_are_counted(store):
    class Sending(SyncVectorEnv):
        def send(self, actions):
            self.result = self.step(actions)

    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="send and recv"):
        envs = run.wrap(Sending([Counting] * 2))
        envs.reset()
        envs.send([0, 0])
    assert stored(store).dropped == {"steps": 2}

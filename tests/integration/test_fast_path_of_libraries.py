"""The usual steps of heavy libraries go into the buffer's rows."""

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.fast_path import assert_on_the_fast_path, stepper


def test_halfcheetah_stays_on_the_fast_path(require_module, store):
    require_module("mujoco")
    with rollbook.init(url=store, strict=True) as run:
        assert_on_the_fast_path(stepper(run.wrap(gym.wrappers.RecordEpisodeStatistics(gym.make("HalfCheetah-v5")))))


@pytest.mark.parametrize("id", ["CartPole-v1", "HalfCheetah-v5"])
def test_a_vector_step_of_stable_baselines3_stays_on_the_fast_path(require_module, store, id):
    require_module("mujoco")
    envs = require_module("stable_baselines3.common.env_util").make_vec_env(id, 2, seed=0)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(envs)
        envs.reset()
        assert_on_the_fast_path(lambda: not envs.step(np.array([envs.action_space.sample()] * 2))[2].any())

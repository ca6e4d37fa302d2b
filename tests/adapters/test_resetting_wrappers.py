"""What lies beneath the recording wrapper may reset the env by itself, or hide its monitor in another process."""

import copy
import warnings

import gymnasium as gym
import pytest

import rollbook
from support.taps import stored


class TwoSteps(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {"fresh": True}

    def step(self, action):
        self.t += 1
        return self.t, 1.0, self.t == 2, False, {"t": self.t}


class AutoResetWrapper(gym.Wrapper):
    """Behaves as the one of Gymnasium 0.29."""

    def step(self, action):
        last, *middle, last_info = self.env.step(action)
        if not any(middle[1:]):
            return last, *middle, last_info
        first, first_info = self.env.reset()
        return first, *middle, first_info | {"final_observation": last, "final_info": last_info}


@pytest.mark.parametrize(("resetter", "ends"), [(gym.wrappers.Autoreset, [2, 5, 8]), (AutoResetWrapper, [2, 4, 6])])
def test_an_env_that_resets_itself_has_the_episodes_of_one_that_is_reset(store, resetter, ends):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(gym.Wrapper(resetter(TwoSteps())))
        env.reset()
        for _ in range(ends[-1]):
            env.step(0)
            copy.deepcopy(env).step(0)
    run = stored(store)
    rows = [(row["length"], row["step"], row["reset_info"]) for row in run.episodes().to_pylist()]
    assert rows == [(2, end, '{"fresh":true}') for end in ends]
    for rollout in run.rollouts():
        assert (rollout.arrays()["obs"].tolist(), rollout.arrays()["next_obs"].tolist()) == ([0, 1], [1, 2])
        assert rollout.values("info") == [{"t": 1}, {"t": 2}]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("monitored", [False, True])
def test_a_normaliser_over_subprocesses_is_warned_about_unless_they_have_monitors(monitored):
    inner = gym.wrappers.RecordEpisodeStatistics if monitored else gym.Wrapper
    envs = gym.vector.AsyncVectorEnv([lambda: inner(TwoSteps())], context="fork")
    with rollbook.init(mode="disabled") as run, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rollbook.RollbookWarning)
        envs = run.wrap(gym.wrappers.vector.NormalizeReward(envs))
        envs.reset()
        assert envs.step([0])[0].tolist() == [1]
        envs.close()
    assert ["NormalizeReward" in str(warning.message) for warning in caught] == [True] * (not monitored)

"""Where a wrapped Gymnasium env's episodes begin and end, and what they score."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollbook
from support.taps import Counting, Tap, assert_equals_taps, play, play_vector, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")

MODES = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)


def counting(*lengths, mode=AutoresetMode.NEXT_STEP, around=lambda env: env):
    return SyncVectorEnv([lambda n=n: around(Counting(n)) for n in lengths], autoreset_mode=mode, copy=False)


def column(store, name, **filters):
    return stored(store).episodes(**filters)[name].to_pylist()


def test_next_step_autoreset_is_not_a_transition(store):
    with rollbook.init(url=store) as run:
        play_vector(run.wrap(counting(3, 3)), 8)
    assert column(store, "length") == [3, 3, 3, 3]
    assert column(store, "step") == [6, 6, 14, 14]


@MODES
@pytest.mark.parametrize("listed", [False, True], ids=["arrays", "list of dicts"])
def test_the_last_observation_and_info_are_the_episodes_and_not_the_resets(store, mode, listed):
    envs = counting(5, 7, mode=mode)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(wrappers.vector.DictInfoToList(envs) if listed else envs)
        play_vector(envs, 11, resets_itself=mode != AutoresetMode.DISABLED)
    for number, row in enumerate(stored(store).episodes(lane=0).to_pylist()[:2]):
        rollout = stored(store).rollout(row["episode"])
        assert rollout.arrays()["obs"].ravel().tolist() == [0, 1, 2, 3, 4]
        assert rollout.arrays()["next_obs"].ravel().tolist() == [1, 2, 3, 4, 5]
        assert rollout.values("info") == [{"count": count} for count in range(1, 6)]
        assert str(number + 1) in str(row["reset_info"])


def test_a_masked_reset_restarts_only_its_lanes(store):
    with rollbook.init(url=store) as run:
        envs = run.wrap(counting(4, 4, mode=AutoresetMode.DISABLED))
        play_vector(envs, 2)
        envs.reset(options={"reset_mask": np.array([False, True])})
        for _ in range(2):
            envs.step(np.zeros(2, int))
    assert column(store, "length") == [4, 2, 2]
    assert column(store, "outcome") == ["terminated", "interrupted", "interrupted"]


def test_a_reset_before_the_end_keeps_the_episode_as_interrupted(store):
    with rollbook.init(url=store) as run:
        env = run.wrap(Counting(5, truncates=True))
        play(env, 2)
        play(env, 5)
    assert (column(store, "length"), column(store, "outcome")) == ([2, 5], ["interrupted", "truncated"])


def test_buffers_that_the_env_overwrites_are_copied_in_time(store):
    class Clipping(Counting):
        action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

        def step(self, action):
            action[:] = 0
            return super().step(action)

    tap = Tap(Clipping(reuses=True))
    with rollbook.init(url=store) as run:
        play(run.wrap(tap), 12)
    assert assert_equals_taps(stored(store), [tap.noted]) == 3


def test_steps_hold_normalised_rewards_and_scores_are_the_monitors(store):
    tap = Tap(wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(Counting(5))))
    with rollbook.init(url=store) as run:
        env = run.wrap(tap)
        play(env, 10)
        assert rollbook.recorder_of(env).summary().reward == 15
    assert_equals_taps(stored(store), [tap.noted])
    assert (column(store, "raw_reward"), column(store, "raw_length")) == ([15, 15], [5, 5])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=lambda mode: mode.value)
@pytest.mark.parametrize("monitor", ["in each lane", "around all"])
@pytest.mark.parametrize("info", [True, False])
def test_a_vector_envs_scores_are_the_monitors(store, mode, monitor, info):
    if monitor == "in each lane":
        envs = counting(3, 5, mode=mode, around=wrappers.RecordEpisodeStatistics)
    else:
        envs = wrappers.vector.RecordEpisodeStatistics(counting(3, 5, mode=mode))
    with rollbook.init(url=store, strict=True) as run:
        play_vector(run.wrap(wrappers.vector.ClipReward(envs, 0, 1), info=info), 11)
    for lane, (length, score) in enumerate([(3, 6), (5, 15)]):
        assert column(store, "total_reward", lane=lane)[:2] == [length] * 2
        assert column(store, "raw_reward", lane=lane)[:2] == [score] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.NormalizeReward(Counting()),
        lambda: wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(Counting())),
        lambda: wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(Counting(), stats_key="other")),
        lambda: wrappers.vector.NormalizeReward(counting(3)),
        lambda: counting(3, around=wrappers.NormalizeReward),
    ],
    ids=["no monitor", "monitor above", "monitor under another key", "vector", "in each lane"],
)
def test_a_normaliser_with_no_monitor_beneath_it_is_warned_about(make):
    with rollbook.init(mode="disabled") as run, pytest.warns(rollbook.RollbookWarning, match="NormalizeReward"):
        run.wrap(make())


def test_each_new_evaluation_env_lies_at_its_training_step(store):
    with rollbook.init(url=store) as run:
        env = run.wrap(Counting())
        for _ in range(3):
            play(env, 100)
            evaluation = run.wrap(Counting(), phase="eval")
            play(evaluation, 5)
            evaluation.close()
    assert column(store, "step", phase="eval") == [100, 200, 300]

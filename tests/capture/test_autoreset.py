"""An autoreset mode that nobody names is settled by the calls around the first end of an episode."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollbook
from support.taps import Counting, Tap, assert_equals_taps, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")

NO, YES = np.array([False]), np.array([True])


def tapped(mode):
    taps = [Tap(Counting(3)), Tap(Counting(5, truncates=True))]
    return SyncVectorEnv([lambda tap=tap: tap for tap in taps], autoreset_mode=mode), [tap.noted for tap in taps]


def modes(store):
    return stored(store).scan("streams").read_all()["autoreset"].to_pylist()


def lengths(store):
    return stored(store).episodes()["length"].to_pylist()


class Unnamed(gym.vector.VectorEnv):
    """Passes on the calls of a vector env, and hides its mode."""

    def __init__(self, envs):
        self.reset, self.step, self.num_envs = envs.reset, envs.step, envs.num_envs
        self.metadata, self.action_space = {}, envs.action_space


@pytest.mark.parametrize("how", ["wrap", "recorder", "recorder that is flushed at each step"])
@pytest.mark.parametrize(("mode", "name"), [("NextStep", "next_step"), ("SameStep", "same_step")])
def test_wrap_and_a_recorder_store_what_the_sub_envs_saw(store, recwarn, how, mode, name):
    envs, taps = tapped(mode)
    with rollbook.init(url=store, strict=True) as run:
        if how == "wrap":
            envs = run.wrap(Unnamed(envs))
        recorder = None if how == "wrap" else run.vector_recorder(2)
        start = envs.reset()
        recorder and recorder.reset(*start)
        for _ in range(13):
            result = envs.step(actions := envs.action_space.sample())
            recorder and recorder.step(actions, *result)
            assert "flushed" not in how or run.flush()
    assert assert_equals_taps(stored(store), taps) >= 7
    assert modes(store) == [name]
    warned = [str(each.message) for each in recwarn if each.category is rollbook.RollbookWarning]
    assert ["autoreset=" in message for message in warned] == [True] * (name == "next_step")


@pytest.mark.parametrize("size", [1, 4, 40, 80])
def test_blocks_settle_the_mode_as_single_steps_do(store, size):
    count = (np.arange(81) % 41)[:, None]  # episodes of 40, each followed by a step that only resets
    following = count[1:]
    with rollbook.init(url=store, strict=True) as run, pytest.warns(rollbook.RollbookWarning, match="next_step"):
        recorder = run.vector_recorder(1)
        for start in range(0, 80, size):
            own = following[start : start + size]
            recorder.extend(count[start : start + size], own, own > 0, own == 40, own < 0, last_obs=own[-1], info={})
    assert lengths(store) == [40, 39]
    assert stored(store).rollout(0).arrays()["next_obs"][-1] == 40


@pytest.mark.parametrize(
    ("last", "following"),
    [
        ((0.0, YES, NO, {}), (1.0, NO, NO, {})),
        ((0.0, YES, NO, {}), (0.0, YES, NO, {})),
        ((0.0, YES, False, {}), (0.0, NO, False, {})),
        ((0.0, YES, NO, [{}]), (0.0, NO, NO, [{}])),
        ((0.0, YES, NO, {"final_observation": [9]}), (0.0, NO, NO, {})),
        ((0.0, YES, NO, {"returned_episode": YES}), (0.0, NO, NO, {})),
    ],
    ids=["a reward", "a flag", "no array of truncated", "a list of infos", "a final observation", "gymnax"],
)
def test_a_step_after_an_end_is_kept_unless_all_the_evidence_is_against_it(store, last, following):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(1, obs=False, info=False)
        recorder.step(0, 0, *last)
        recorder.step(0, 0, *following)
    assert (lengths(store), modes(store)) == ([1, 1], ["same_step"])


def test_the_step_after_the_loops_own_reset_is_no_evidence(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(1)
        for _ in range(3):
            recorder.reset([0], mask=YES)
            for ends in (NO, NO, YES):
                recorder.step(0, [1], 0.0, ends, NO, {})
    assert lengths(store) == [3, 3, 3]


def test_steps_that_a_wrong_guess_costs_are_counted(store):
    with pytest.warns(rollbook.RollbookWarning) as warned, rollbook.init(url=store) as run:
        recorder = run.vector_recorder(1)
        for reward, ends in [(1.0, YES), (0.0, NO), (1.0, YES), (5.0, NO)]:
            recorder.step(0, [0], reward, ends, NO, {})
    assert stored(store).dropped == {"steps (taken for resets)": 1}
    assert 'autoreset="same_step"' in str(warned[-1].message)


def test_a_copy_that_is_made_just_after_the_first_end_settles_the_mode_itself(store):
    with rollbook.init(url=store, strict=True) as run, pytest.warns(rollbook.RollbookWarning, match="next_step"):
        recorder = run.vector_recorder(1)
        recorder.step(0, [1], 1.0, YES, NO, {})
        twin = pickle.loads(pickle.dumps(recorder))
        twin.step(0, [0], 0.0, NO, NO, {})
        twin.step(0, [1], 1.0, YES, NO, {})
    assert (lengths(store), modes(store)[1]) == ([1, 1], "next_step")


def test_a_mode_that_is_named_needs_no_evidence_and_is_kept(store):
    envs, taps = tapped(AutoresetMode.NEXT_STEP)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(Unnamed(envs), autoreset="next_step")
        envs.reset()
        for _ in range(3):
            envs.step(envs.action_space.sample())
        with pytest.raises(ValueError, match="autoreset must be one of"):
            run.wrap(Counting(), autoreset="later")
    assert_equals_taps(stored(store), taps)
    assert modes(store) == ["next_step"]


class ResetsItself(gym.Wrapper):
    def __init__(self, env, mode):
        super().__init__(env)
        self.mode, self.has_ended = mode, False

    def step(self, action):
        if self.has_ended:
            self.has_ended = False
            return self.env.reset()[0], 0.0, False, False, {}
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.has_ended = terminated and self.mode == "next_step"
        if terminated and self.mode == "same_step":
            obs, info = self.env.reset()[0], {"final_obs": obs}
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_single_env_that_resets_itself_takes_the_option_too(store, mode):
    tap = Tap(Counting(3))
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(ResetsItself(tap, mode), autoreset=mode)
        env.reset()
        for _ in range(11):
            env.step(0)
    assert assert_equals_taps(stored(store), [tap.noted]) >= 3


def test_resets_that_are_taken_for_transitions_for_want_of_an_info_are_warned_about(store):
    envs, _ = tapped("NextStep")
    with pytest.warns(rollbook.RollbookWarning, match='pass autoreset="next_step"'), rollbook.init(url=store) as run:
        recorder = run.vector_recorder(2)
        recorder.reset(envs.reset()[0])
        for _ in range(20):
            recorder.step(0, *envs.step(envs.action_space.sample())[:4])

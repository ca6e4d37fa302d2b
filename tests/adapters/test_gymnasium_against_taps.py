"""What is read back from a wrapped Gymnasium env is what a tap on each sub-env saw."""

from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollbook
from support.taps import Tap, assert_equals_taps, play, play_vector, same, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")

TAXI = max(name for name in gym.registry if name.startswith("Taxi-"))
MODES = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
BOX = spaces.Box(-1, 1, (2,), np.float32)
SPACES = {
    "dict": spaces.Dict(at=BOX, kind=spaces.Discrete(4), more=spaces.Dict(bits=spaces.MultiBinary(3))),
    "tuple": spaces.Tuple([spaces.Discrete(3), BOX, spaces.MultiDiscrete([2, 5])]),  # as long as there are lanes
    "image": spaces.Box(0, 255, (32, 32, 3), np.uint8),
    "text": spaces.Text(6),
    "sequence": spaces.Sequence(BOX),
    "stacked sequence": spaces.Sequence(BOX, stack=True),
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "one of": spaces.OneOf([spaces.Discrete(3), BOX]),
    "dict with text": spaces.Dict(at=BOX, said=spaces.Text(6)),
    "a text for each lane": spaces.Tuple([spaces.Text(3)] * 3),
    "tuple with a sequence": spaces.Tuple([BOX, spaces.Sequence(spaces.Discrete(3)), spaces.Text(3)]),
}


class Sampling(gym.Env):
    """Observes samples of its space, in episodes of a few steps."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), self.np_random.random() < 0.3, False, {}


def record_vector(url, make, mode, steps):
    envs = SyncVectorEnv([lambda: Tap(make())] * 3, autoreset_mode=mode)
    with rollbook.init(url=url, strict=True) as run:
        play_vector(run.wrap(envs), steps, seed=7, resets_itself=mode != AutoresetMode.DISABLED)
        assert run.step == 3 * steps
    return assert_equals_taps(stored(url), [tap.noted for tap in envs.envs])


@pytest.mark.parametrize("name", ["CartPole-v1", TAXI])
def test_a_single_env_is_read_back_as_it_was_played(url, name):
    tap = Tap(gym.make(name, max_episode_steps=25))
    with rollbook.init(url=url, strict=True) as run:
        env = run.wrap(tap)
        play(env, 110, seed=1)
        assert run.flush()
        play(env, 110, seed=2)
    assert assert_equals_taps(stored(url), [tap.noted]) >= 10


@MODES
@pytest.mark.parametrize("name", ["CartPole-v1", TAXI])
def test_a_vector_env_is_read_back_as_each_sub_env_was_played(url, name, mode):
    assert record_vector(url, lambda: gym.make(name, max_episode_steps=25), mode, steps=90) >= 12


@MODES
def test_continuous_actions_and_rewards_are_exact(store, mode):
    assert record_vector(store, lambda: gym.make("Pendulum-v1", max_episode_steps=20), mode, steps=50) == 9


@pytest.mark.parametrize("space", SPACES)
def test_every_space_is_exact_in_a_single_env(store, space):
    tap = Tap(Sampling(SPACES[space]))
    with rollbook.init(url=store, strict=True) as run:
        play(run.wrap(tap), 15)
    assert_equals_taps(stored(store), [tap.noted])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=lambda mode: mode.value)
@pytest.mark.parametrize("space", SPACES)
def test_every_space_is_exact_in_a_vector_env(store, space, mode):
    record_vector(store, lambda: Sampling(SPACES[space]), mode, steps=8)


def test_an_env_that_steps_its_lanes_itself_is_exact(store):
    envs = gym.make_vec("CartPole-v1", num_envs=3, vectorization_mode="vector_entry_point")
    with rollbook.init(url=store, strict=True) as run:
        seen = play_vector(run.wrap(envs), 80, seed=5)
    run = stored(store)
    for lane in range(3):
        pairs = pairwise(seen)
        pairs = [(before, after) for before, after in pairs if len(before) == 2 or not before[2][lane]]
        episodes = run.episodes(lane=lane)
        arrays = [run.rollout(episode).arrays() for episode in episodes["episode"].to_pylist()]
        assert len(arrays) > 1
        assert same([obs for each in arrays for obs in each["obs"]], [before[0][lane] for before, _ in pairs])
        assert same([obs for each in arrays for obs in each["next_obs"]], [after[0][lane] for _, after in pairs])
        assert episodes["seed"].to_pylist() == [5] + [None] * (len(arrays) - 1)

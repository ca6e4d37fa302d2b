"""`wrap` takes what it knows, refuses the rest, and leaves the env as the loop knew it."""

import copy
import pickle

import gymnasium as gym
import pytest
from gymnasium import wrappers
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import SyncVectorEnv

import rollbook
from support.processes import python
from support.taps import Counting, play, play_vector, same, stored


@pytest.fixture
def run(store):
    with rollbook.init(url=store, strict=True) as run:
        yield run


def lengths(run, store):
    assert run.flush()
    return stored(store).episodes()["length"].to_pylist()


@pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_wrapped_env_passes_check_env(run, name):
    check_env(run.wrap(gym.make(name)), skip_render_check=True)
    assert run.step > 0


def test_a_seeded_run_is_the_same_with_and_without_rollbook(run):
    assert same(play(run.wrap(gym.make("CartPole-v1"), sample=0.5), 100), play(gym.make("CartPole-v1"), 100))
    wrapped, bare = (gym.make_vec("CartPole-v1", 3, vectorization_mode="sync") for _ in range(2))
    assert same(play_vector(run.wrap(wrapped), 60), play_vector(bare, 60))


def test_attributes_are_read_and_set_on_the_env(run):
    inner = Counting(5)
    env = run.wrap(inner)
    assert env.length == 5 and env._obs() == 0 and env.unwrapped is inner and not hasattr(env, "missing")
    env.length = 2
    assert inner.length == 2
    wrappers.TimeLimit(env, 9).set_wrapper_attr("length", 3)
    assert inner.length == env.get_wrapper_attr("length") == 3

    envs = run.wrap(SyncVectorEnv([Counting] * 2))
    envs.set_attr("length", [1, 2])
    assert envs.get_attr("length") == (1, 2) and len(envs.envs) == envs.num_envs == 2


def test_the_env_beneath_may_be_swapped(run, store):
    env = run.wrap(Counting(5))
    env.env = Counting(2)
    play(env, 2)
    assert lengths(run, store) == [2]


def test_a_patched_method_may_call_the_original(run, store):
    env = run.wrap(Counting(2))
    step = env.step
    env.step = lambda action: step(0)
    play(env, 2)
    assert lengths(run, store) == [2]


def test_recorder_of_looks_through_outer_wrappers(run):
    env, envs = run.wrap(Counting()), run.wrap(SyncVectorEnv([Counting]))
    assert rollbook.recorder_of(wrappers.TimeLimit(wrappers.ClipReward(env, 0, 1), 9)) is rollbook.recorder_of(env)
    assert rollbook.recorder_of(SyncVectorEnv([lambda: env])) is rollbook.recorder_of(env)
    assert isinstance(rollbook.recorder_of(wrappers.vector.ClipReward(envs, 0, 1)), rollbook.VectorRecorder)
    with pytest.raises(ValueError, match=r"run\.wrap"):
        rollbook.recorder_of(Counting())


class Batched(Counting):
    num_envs = 4


@pytest.mark.parametrize(
    "env", [object(), "CartPole-v1", None, Counting, Batched()], ids=lambda env: type(env).__name__
)
def test_anything_else_raises_and_points_to_the_recorders(run, env):
    with pytest.raises(TypeError, match="vector_recorder"):
        run.wrap(env)


def test_an_env_is_not_recorded_twice_by_one_run(run):
    env = run.wrap(Counting())
    for outer in (env, wrappers.TimeLimit(env, 9), SyncVectorEnv([lambda: env])):
        with pytest.raises(ValueError, match="wrap it once"):
            run.wrap(outer)


def test_a_wrong_option_raises_and_leaves_the_env_open(run):
    envs = SyncVectorEnv([Counting])
    with pytest.raises(TypeError, match="did you mean 'sample'"):
        run.wrap(envs, sampel=0.5)
    assert not envs.closed


def test_the_stream_describes_the_env(run, store):
    play(run.wrap(wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")), name="one"), 1)
    play_vector(run.wrap(gym.make_vec("CartPole-v1", 3, vectorization_mode="sync"), name="three"), 1)
    assert run.flush()
    one, three = rollbook.open(store).sql("select * from streams order by name").to_pylist()
    assert one["wrappers"] == ["PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "RecordEpisodeStatistics"]
    for stream, lanes in ((one, 1), (three, 3)):
        assert (stream["env_id"], stream["lanes"], stream["action_space"]) == ("CartPole-v1", lanes, "Discrete(2)")


def test_a_planners_deep_copy_records_nothing(run, store):
    env = run.wrap(Counting(3))
    env.reset()
    for count in (1, 2, 3):
        assert copy.deepcopy(env).step(0)[1] == env.step(0)[1] == count
    play_vector(copy.deepcopy(run.wrap(SyncVectorEnv([Counting]))), 9)
    assert lengths(run, store) == [3] and run.step == 3


def test_a_pickled_env_goes_on_from_its_observation(run, store):
    env = run.wrap(Counting(3))
    env.reset()
    twin_run, twin = pickle.loads(pickle.dumps((run, env)))
    for _ in range(3):
        twin.step(0)
    assert twin_run.finish()
    assert stored(store).rollout(0).arrays()["obs"].ravel().tolist() == [0, 1, 2]


def test_wrapping_a_gymnasium_env_loads_no_other_library():
    script = """
        import sys, gymnasium, rollbook
        rollbook.init(mode="disabled").wrap(gymnasium.make("CartPole-v1"))
        print(sorted({"pettingzoo", "stable_baselines3", "torch"} & set(sys.modules)))
    """
    assert python(script).stdout.strip() == "[]"

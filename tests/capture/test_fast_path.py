"""Usual steps go into the buffer's rows, whatever their nesting, and come back as they were given."""

import collections
import copy
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.exactness import assert_same
from support.fast_path import assert_on_the_fast_path, stepper
from support.taps import stored

TAXI = next(id for id in gym.registry if id.startswith("Taxi"))
Pose = collections.namedtuple("Pose", "x angle")


def with_dict_observations():
    env = gym.make("Pendulum-v1")
    space = gym.spaces.Dict(state=env.observation_space, up=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(env, lambda obs: {"state": obs, "up": int(obs[0] > 0)}, space)


ENVS = {
    "CartPole": lambda: gym.make("CartPole-v1"),
    "Taxi": lambda: gym.make(TAXI),
    "Dict": with_dict_observations,
    "lanes": lambda: gym.make_vec("CartPole-v1", 4, "sync"),
    "lanes of columns": lambda: gym.make_vec("CartPole-v1", 4, "vector_entry_point"),
    "lanes with infos": lambda: gym.make_vec(TAXI, 3, "sync"),
    "lanes of Dict": lambda: gym.vector.SyncVectorEnv([with_dict_observations] * 2),
}


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
@pytest.mark.parametrize("options", [{}, {"obs": False, "info": False}], ids=["all", "least"])
def test_a_usual_step_stays_on_the_fast_path(store, make, options):
    with rollbook.init(url=store, strict=True) as run:
        assert_on_the_fast_path(stepper(run.wrap(make(), **options)))


def test_a_stream_whose_steps_change_for_good_returns_to_the_fast_path(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.step(0, np.zeros(2), 1.0, False)
        assert_on_the_fast_path(lambda: recorder.step(0.5, (1, 2), 1, False, False, {"a": np.float32(1)}) or True)
    assert stored(store).rollout(0).values("action")[:3] == [0, 0.5, 0.5]


VALUES = {
    "int": lambda t: t - 2**62,
    "float32": lambda t: np.float32(t / 3),
    "float16": lambda t: np.float16(t / 3),
    "uint64": lambda t: np.uint64(2**64 - 1 - t),
    "int8": lambda t: np.int8(-t),
    "bool": lambda t: t % 3 == 0,
    "list": lambda t: [t, -t, 7],
    "lists": lambda t: [[t / 2, 1.0], [2.0, float("nan")]],
    "tuple": lambda t: (t, t / 2, np.arange(3, dtype=np.int16) + t),
    "named tuple": lambda t: Pose(t, np.float32(t)),
    "strided": lambda t: (np.arange(24.0).reshape(2, 3, 4) + t).transpose(2, 0, 1)[::-2],
    "dict": lambda t: {"b": {"c": np.full((2, 2), t, np.uint8), "d": (t, [True, False])}, "a": t / 2},
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_values_in_rows_come_back_as_those_that_were_set_aside(store, value):
    """Text has no form, so a stream whose first steps have text sets the next fifteen aside."""

    def record(first):
        with rollbook.init(url=store, strict=True) as run:
            recorder = run.recorder()
            recorder.step(first, first, 0.0, True, False, {"x": first})
            recorder.reset(value(0), {"x": value(0)})
            for t in range(1, 9):
                given = copy.deepcopy(value(t))
                recorder.step(given, given, [t, np.float32(t), True, np.int8(t)][t % 4], t == 8, False, {"x": given})
        found = rollbook.open(store).run(run.id)
        columns = [found.rollout(1).values(name) for name in ("obs", "action", "reward", "info")]
        return columns, found.episodes(episode=1, columns=["reset_info", "total_reward"]).to_pylist()

    in_rows = record(value(0))
    assert_same(in_rows, record("text"))
    assert in_rows[0][2] == [1, 1, 3, 4, 5, 1, 7, 8]
    np.testing.assert_equal(in_rows[0][1], [value(t) for t in range(1, 9)])


def test_lists_with_an_entry_for_each_lane_stay_on_the_fast_path_and_keep_their_lanes(store):
    steps = iter(range(1000))

    def step():
        t = next(steps)
        infos = [{"t": t, "pose": np.full(2, lane)} for lane in range(2)]
        recorder.step([t, -t], [{"x": [t, 0]}, {"x": [t, 1]}], [1, 0.5], [False, False], False, infos)
        return True

    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(2, autoreset="same_step")
        assert_on_the_fast_path(step)
    first, second = (rollout[7] for rollout in stored(store).rollouts())
    assert (first.actions, second.actions) == ({"agent": 7}, {"agent": -7})
    assert (second.observations, second.rewards) == ({"agent": {"x": [6, 1]}}, {"agent": 0.5})
    assert_same(second.infos, {"agent": {"t": 7, "pose": np.full(2, 1)}})


@pytest.mark.parametrize("steps", [3, 40])
def test_a_tuple_of_arrays_in_an_info_gives_each_lane_its_part(store, steps):
    pair = np.arange(steps * 3).reshape(steps, 3), np.zeros((steps, 3), bool)
    with rollbook.init(url=store, strict=True) as run:
        run.vector_recorder(3).extend(None, None, np.ones((steps, 3)), False, last_obs=None, info={"pair": pair})
    assert stored(store).rollout(1).values("info")[:2] == [{"pair": (1, False)}, {"pair": (4, False)}]


def test_a_tuple_with_an_array_for_each_lane_is_read_by_lane_even_if_the_arrays_are_as_long(store):
    with rollbook.init(url=store, strict=True) as run:
        run.vector_recorder(2).step(None, None, np.ones(2), False, False, {"pos": (np.array([1, 2]), np.array([3, 4]))})
    assert [rollout.values("info")[0]["pos"].tolist() for rollout in stored(store).rollouts()] == [[1, 2], [3, 4]]


def test_an_info_that_holds_itself_many_times_is_recorded_without_a_search_through_every_path(store):
    info = {}
    info.update({f"unit{n}": {"world": info, "hp": n} for n in range(200)})  # 200 ** 4 paths within the depth limit
    with pytest.warns(rollbook.RollbookWarning), rollbook.init(url=store) as run:
        run.recorder().step(0, 0, 1.0, True, False, info)
    assert stored(store).episodes()["total_reward"].to_pylist() == [1]


def test_a_wide_value_in_the_first_step_does_not_make_every_later_row_wide(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.step(0, 0, 1.0, False, False, {"map": np.ones(8000)})
        for _ in range(100):
            recorder.step(0, 0, 1.0, False, False, None)
        run.drain()
        tracemalloc.start()
        for _ in range(100):
            recorder.step(0, 0, 1.0, False, False, None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1_000_000  # a hundred wide rows would take 6.4 MB
    infos = stored(store).rollout(0).values("info")
    assert (infos[0]["map"].sum(), infos[1:]) == (8000, [None] * 200)

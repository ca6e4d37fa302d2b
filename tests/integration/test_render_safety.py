"""Keeping what `render` needs leaves a run as it was, and `render` refuses what it cannot vouch for."""

import copy
import multiprocessing
import pickle
import random
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

import rollbook
from support.filming import Drift, digests, drift, frame_of

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")


class SelfSeeding(Drift):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=7 if seed is None and self._np_random is None else seed, options=options)


class Guarded(Drift):
    def __setattr__(self, name, value):
        if name not in {"render_mode", "scale", "end", "noise", "x", "_np_random", "_np_random_seed"}:
            raise AttributeError(name)
        super().__setattr__(name, value)


def _vector(kind, make, require_module):
    if kind == "SubprocVecEnv":
        return require_module("stable_baselines3.common.vec_env").SubprocVecEnv([make] * 2, "fork")
    return getattr(gym.vector, kind)([make] * 2, autoreset_mode="SameStep")


def _observations(envs, steps=40):
    envs.reset()
    seen = [envs.step(np.array([0, step % 2]))[0] for step in range(steps)]
    envs.close()
    return np.array(seen)


def _assert_shows_its_observations(rollout, **arguments):
    arrays = rollout.arrays()
    expected = map(frame_of, [*arrays["obs"][:, 0], arrays["next_obs"][-1, 0]])
    assert digests(rollout.render(**arguments)) == digests(expected)


def test_an_env_that_seeds_itself_when_it_has_no_generator_still_does(store):
    with rollbook.init(url=store) as run:
        env = run.wrap(SelfSeeding())
        assert env.reset()[0] == SelfSeeding().reset()[0]
        env.step(1)
    _assert_shows_its_observations(rollbook.open(store).run(run.id).rollout(0), make=SelfSeeding)


@pytest.mark.parametrize("kind", ["SyncVectorEnv", "AsyncVectorEnv", "SubprocVecEnv"])
def test_sub_envs_that_seed_themselves_and_refuse_attributes_run_as_they_do_bare(kind, store, require_module):
    make = type("Both", (SelfSeeding, Guarded), {})
    with rollbook.init(url=store) as run:
        recorded = _observations(run.wrap(_vector(kind, make, require_module), sample=0.9))
    assert np.array_equal(recorded, _observations(_vector(kind, make, require_module)))
    kept = rollbook.open(store).run(run.id).rollouts(has_steps=True, outcome="terminated")
    for rollout in (kept[0], kept[-1]):
        _assert_shows_its_observations(rollout, make=make)


def test_a_worker_that_cannot_be_asked_lives_on(store):
    def worker(index, make, pipe, *others):
        class Relay:
            send = pipe.send

            def recv(self):
                return pipe.recv()

        gym.vector.async_vector_env._async_worker(index, make, Relay(), *others)

    with rollbook.init(url=store) as run:
        envs = run.wrap(gym.vector.AsyncVectorEnv([SelfSeeding] * 2, worker=worker), sample=0.9)
        assert np.array_equal(_observations(envs), _observations(gym.vector.SyncVectorEnv([SelfSeeding] * 2)))


def test_a_reset_after_a_wait_that_timed_out_does_not_wait_for_the_worker(store):
    released = multiprocessing.Event()
    stuck = type("Stuck", (Drift,), {"step": lambda self, action: released.wait() and Drift.step(self, action)})
    with rollbook.init(url=store) as run:
        envs = run.wrap(gym.vector.AsyncVectorEnv([stuck]))
        envs.reset()
        envs.step_async(np.array([0]))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.01)
        (timer := threading.Timer(20, released.set)).start()
        envs.reset_async()
        timer.cancel()
        assert not released.is_set()
        with pytest.raises(multiprocessing.TimeoutError):
            envs.reset_wait(timeout=0.01)
        envs.close(terminate=True)


def test_copies_of_a_sub_env_whose_reset_is_watched_are_envs_of_their_own(store):
    bare = gym.vector.SyncVectorEnv([SelfSeeding], autoreset_mode="SameStep")
    with rollbook.init(url=store) as run:
        envs = run.wrap(copy.deepcopy(bare), sample=0.5)
        assert envs.reset()[0] == bare.reset()[0]
        for _ in range(30):
            assert envs.step([1])[0] == bare.step([1])[0]
            inner = envs.unwrapped.envs[0]
            expected = copy.deepcopy(bare.envs[0]).reset()[0]
            assert copy.deepcopy(inner).reset()[0] == pickle.loads(pickle.dumps(inner)).reset()[0] == expected


class Noisy(gym.ObservationWrapper):
    def observation(self, obs):
        return obs + self.np_random.normal()


class Repeating(gym.ObservationWrapper):
    def observation(self, obs):
        return obs

    def step(self, action):
        self.env.unwrapped.x += 1
        return super().step(action)


def _noisy_lambda(env):
    return wrappers.TransformObservation(env, lambda obs: obs + env.np_random.normal(), None)


@pytest.mark.parametrize("wrapper", [Noisy, Repeating, _noisy_lambda])
def test_a_wrapper_of_observations_that_does_more_is_not_left_out(wrapper, store):
    """The rewards and the lengths are the same in every episode, so they would not show it."""

    def make():
        return wrapper(drift(noise="constant rewards", end=0.0, max_episode_steps=3))

    with rollbook.init(url=store) as run:
        env = run.wrap(make())
        for _ in range(2):
            env.reset()
            seen = [env.render(), *(env.step(1) and env.render() for _ in range(3))]
    rollout = rollbook.open(store).run(run.id).rollout(1)
    with pytest.raises(rollbook.RollbookError, match=r"cannot be built from the record; pass make="):
        rollout.render()
    assert digests(rollout.render(make=make)) == digests(seen)


@pytest.mark.parametrize("draw", [random.random, np.random.random, np.random.default_rng(0).random])
def test_what_only_the_frames_show_must_not_come_from_another_generator(draw, store):
    class Hidden(Drift):
        def reset(self, **keywords):
            self.goal = draw() * self.scale
            return super().reset(**keywords)

        def render(self):
            return frame_of(self.goal)

    with rollbook.init(url=store) as run:
        for name, scale in (("shown", 1), ("unused", 0)):
            env = run.wrap(Hidden(scale=scale), name=name)
            env.reset()
            env.step(1)
    stored = rollbook.open(store).run(run.id)
    with pytest.raises(rollbook.RollbookError, match="at step 0, two plays of the same actions draw different frames"):
        stored.rollout(0, "shown").render(make=Hidden)
    assert len(stored.rollout(0, "unused").render(make=partial(Hidden, scale=0))) == 2


def test_two_plays_may_differ_by_rounding_but_not_by_a_small_mark(store):
    class Painter(Drift):
        plays = 0

        def __init__(self, mark=0):
            super().__init__()
            Painter.plays += 1
            self.frame = np.full((400, 600, 3), 100, np.uint8)
            self.frame[:: Painter.plays] += 1
            self.frame[-2:, 100 * Painter.plays % 600 :][:, :2] += mark

        def render(self):
            return self.frame

    with rollbook.init(url=store) as run:
        env = run.wrap(Painter())
        env.reset()
        env.step(1)
    rollout = rollbook.open(store).run(run.id).rollout(0)
    assert len(rollout.render(make=Painter)) == 2
    with pytest.raises(rollbook.RollbookError, match="draw different frames"):
        rollout.render(make=partial(Painter, mark=100))


@pytest.mark.parametrize("sample", [1, 0.9])
def test_a_state_is_kept_though_a_lane_ends_in_the_step_in_which_it_falls_due(sample, store, monkeypatch):
    monkeypatch.setattr("rollbook._capture.starts._STEPS_APART", 10)
    with rollbook.init(url=store) as run:
        envs = gym.vector.SyncVectorEnv([partial(drift, end=1.0)] * 2, autoreset_mode="SameStep")
        _observations(run.wrap(envs, sample=sample))
    starts = rollbook.open(store).run(run.id).scan("starts").read_all()
    assert starts.num_rows >= 8 and starts["generator"].null_count == 0


def test_an_env_from_make_that_lacks_a_wrapper_is_refused(store):
    class Mirror(gym.ActionWrapper):
        def action(self, action):
            return 1 - action

    bare = partial(drift, noise="constant rewards", end=0.0)
    with rollbook.init(url=store) as run:
        for name in ("seen", "unseen"):
            env = run.wrap(Mirror(bare()), name=name, obs=name == "seen")
            env.reset()
            env.step(1)
    stored = rollbook.open(store).run(run.id)
    for name in ("seen", "unseen"):
        with pytest.raises(rollbook.RollbookError, match=r"make returns lacks the recorded wrappers \['Mirror'\]"):
            stored.rollout(0, name).render(make=bare)
    with pytest.warns(rollbook.RollbookWarning, match="can be checked only by its length"):
        stored.rollout(0, "unseen").render(make=lambda: Mirror(bare()))


def test_a_large_observation_is_shown_where_it_differs(store):
    def make(mark):
        board = np.zeros((5, 5), int)
        board[2, 3] = mark
        return wrappers.TransformObservation(drift(), lambda _: board, gym.spaces.Box(0, 9, (5, 5), int))

    with rollbook.init(url=store) as run:
        env = run.wrap(make(1))
        env.reset()
        env.step(1)
    with pytest.raises(rollbook.RollbookError, match=r"the observation at \[2, 3\] is 2, and the record has 1\."):
        rollbook.open(store).run(run.id).rollout(0).render(make=partial(make, 2))

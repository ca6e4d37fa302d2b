"""An episode that is rendered afterwards has the frames that its env drew during the run."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

import rollbook
from support.filming import Camera, Drift, digests, drift, frame_of

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")

_ENVS = {
    "CartPole": ("gymnasium", "CartPole-v1", {"max_episode_steps": 10}),
    "Taxi": ("gymnasium", max(id for id in gym.registry if id.startswith("Taxi")), {"max_episode_steps": 5}),
    "Hopper": ("mujoco", "Hopper-v5", {"max_episode_steps": 2, "width": 32, "height": 32}),
    "Pong": ("ale_py", "ALE/Pong-v5", {"max_episode_steps": 25}),  # with sticky actions
    "MiniGrid": ("minigrid", "MiniGrid-Dynamic-Obstacles-Random-5x5-v0", {"max_episode_steps": 6, "tile_size": 8}),
}
_LATE = 4  # in its lane


@pytest.fixture(autouse=True)
def _no_display(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", "osmesa"))


def _cleanrl(name, env, record=lambda env: env):
    """The wrappers of CleanRL's script for that kind of env. `record` is applied beneath them."""
    env = wrappers.RecordEpisodeStatistics(record(env))
    if name == "Hopper":
        env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.FlattenObservation(env)))
        env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
        return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))
    if name == "Pong":
        from stable_baselines3.common import atari_wrappers as atari

        env = atari.EpisodicLifeEnv(atari.MaxAndSkipEnv(atari.NoopResetEnv(env, noop_max=5), skip=2))
        env = wrappers.GrayscaleObservation(atari.ClipRewardEnv(atari.FireResetEnv(env)))
        return wrappers.FrameStackObservation(env, 4)
    return env


def _maker(name, require_module):
    module, env_id, arguments = _ENVS[name]
    require_module(module)
    return partial(gym.make, env_id, render_mode="rgb_array", **arguments)


def _play(env, episodes, seed=3):
    env.action_space.seed(0)
    for episode in range(episodes):
        env.reset(seed=None if episode else seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass


def _play_lanes(envs, episodes, seed=3):
    """Until each lane has ended so many."""
    envs.action_space.seed(0)
    envs.reset(seed=seed)
    ends = np.zeros(envs.num_envs)
    while ends.min() < episodes:
        ended = np.logical_or(*envs.step(envs.action_space.sample())[2:4])
        ends += ended
        if ended.any() and envs.unwrapped.autoreset_mode.value == "Disabled":
            envs.reset(options={"reset_mask": ended})
    envs.close()


def _in_lane(store, run, lane, nth):
    stored = rollbook.open(store).run(run.id)
    assert not stored.dropped
    return stored.rollout(stored.episodes(lane=lane)["episode"][nth].as_py())


def _assert_filmed(rollout, camera, nth, **arguments):
    frames = digests(rollout.render(**arguments))
    assert frames == camera.frames(nth)
    assert len(frames) == len(rollout) + 1 and len(set(frames)) > 1


@pytest.mark.parametrize("name", _ENVS)
def test_a_late_episode_of_a_single_env(name, store, tmp_path, require_module):
    camera = Camera(tmp_path / "frames", _LATE)
    with rollbook.init(url=store) as run, run.wrap(camera.on(_maker(name, require_module)())) as env:
        _play(env, _LATE + 1)
    _assert_filmed(_in_lane(store, run, 0, _LATE), camera, _LATE)


@pytest.mark.parametrize("name", _ENVS)
def test_a_late_episode_of_a_vector_env_above_cleanrls_wrappers(name, store, tmp_path, require_module):
    camera, bare = Camera(tmp_path / "frames", _LATE), _maker(name, require_module)

    def make():
        return _cleanrl(name, bare(max_episode_steps=50) if name == "Pong" else bare())

    with rollbook.init(url=store) as run:
        envs = gym.vector.SyncVectorEnv([make, lambda: camera.on(make())], autoreset_mode="SameStep")
        _play_lanes(run.wrap(envs), _LATE + 1)
    rollout = _in_lane(store, run, 1, _LATE)
    if name == "Pong":
        with pytest.raises(rollbook.RollbookError, match=r"NoopResetEnv.*make="):
            rollout.render()
    _assert_filmed(rollout, camera, _LATE, make=make if name == "Pong" else None)


@pytest.mark.parametrize("name", ["Hopper", "Pong"])
def test_a_recorder_beneath_cleanrls_wrappers_needs_none_of_them(name, store, tmp_path, require_module):
    camera = Camera(tmp_path / "frames", _LATE)
    bare = camera.on(_maker(name, require_module)())
    with rollbook.init(url=store) as run, _cleanrl(name, bare, run.wrap) as env:
        _play(env, _LATE + 1)
    _assert_filmed(_in_lane(store, run, 0, _LATE), camera, _LATE)


def test_sticky_actions_are_played_from_a_seed_that_a_second_reset_hid(store, tmp_path, require_module):
    camera = Camera(tmp_path / "frames", 2)
    with rollbook.init(url=store) as run, run.wrap(camera.on(_maker("Pong", require_module)())) as env:
        _play(env, 2, seed=None)
        env.reset(seed=5)
        _play(env, 2, seed=None)
    _assert_filmed(_in_lane(store, run, 0, 3), camera, 3)
    with pytest.raises(rollbook.RollbookError, match="step 0 has no seed, which sticky actions need"):
        _in_lane(store, run, 0, 1).render()


def test_a_later_life_of_a_sampled_atari_game_is_played_from_the_games_start(store, tmp_path, require_module):
    require_module("ale_py")
    atari, camera = require_module("stable_baselines3.common.atari_wrappers"), Camera(tmp_path / "frames")

    def make():
        env = wrappers.RecordEpisodeStatistics(gym.make("BreakoutNoFrameskip-v4", render_mode="rgb_array"))
        return atari.FireResetEnv(atari.EpisodicLifeEnv(atari.MaxAndSkipEnv(atari.NoopResetEnv(env), skip=16)))

    with rollbook.init(url=store) as run, run.wrap(camera.on(make()), sample=0.5) as env:
        _play(env, 20)
    kept = rollbook.open(store).run(run.id).episodes(has_steps=True).to_pylist()[-1]
    assert kept["episode"] > kept["game"] > 0
    _assert_filmed(_in_lane(store, run, 0, kept["episode"]), camera, kept["episode"], make=make)


def _lambda_drift():
    """Its spec cannot be pickled, so a worker that was asked for it would end."""
    return wrappers.TransformReward(wrappers.RecordEpisodeStatistics(drift(scale=2.0)), lambda reward: reward / 2)


def _vector_run(store, kind, mode, steps, require_module, make=_lambda_drift, **options):
    choices, makers = np.random.default_rng(0), [make] * 3
    with rollbook.init(url=store) as run:
        if mode == "sb3":
            envs = getattr(require_module("stable_baselines3.common.vec_env"), kind)
            envs = run.wrap(envs(makers, "fork") if kind == "SubprocVecEnv" else envs(makers), **options)
        else:
            envs = run.wrap(getattr(gym.vector, kind)(makers, autoreset_mode=mode), **options)
        envs.reset()
        for step in range(steps):
            flags = envs.step(choices.integers(2, size=3))[2:4]
            if step == 50:
                envs.reset()
            elif mode == "Disabled" and (ended := np.logical_or(*flags)).any():
                envs.reset(options={"reset_mask": ended})
        envs.close()
    return rollbook.open(store).run(run.id)


def _assert_shows_its_observations(rollout):
    arrays = rollout.arrays()
    assert digests(rollout.render()) == digests(map(frame_of, [*arrays["obs"][:, 0], arrays["next_obs"][-1, 0]]))


_VECTORS = [
    *((kind, mode) for kind in ("SyncVectorEnv", "AsyncVectorEnv") for mode in ("NextStep", "SameStep", "Disabled")),
    ("DummyVecEnv", "sb3"),
    ("SubprocVecEnv", "sb3"),
]


@pytest.mark.parametrize(("kind", "mode"), _VECTORS)
def test_a_vector_env_without_a_seed_is_played_from_a_recent_state(kind, mode, store, require_module, monkeypatch):
    monkeypatch.setattr("rollbook._capture.starts._STEPS_APART", 100)
    run = _vector_run(store, kind, mode, 600, require_module)
    for lane in range(3):
        Drift.steps = 0
        _assert_shows_its_observations(run.rollouts(lane=lane, outcome="terminated")[-1])
        assert Drift.steps < 2 * 200  # it is played twice
    assert run.scan("starts").read_all().num_rows <= 3 * 8


@pytest.mark.parametrize(("kind", "mode"), _VECTORS)
def test_each_episode_that_a_sampled_vector_env_keeps_is_rendered(kind, mode, store, require_module):
    run = _vector_run(store, kind, mode, 120, require_module, sample=0.3)
    kept = run.episodes(has_steps=True)["episode"].to_pylist()
    assert set(run.scan("starts").read_all()["episode"].to_pylist()) == set(kept) and len(kept) > 3
    for episode in kept:
        _assert_shows_its_observations(run.rollout(episode))


def test_each_episode_that_a_sampled_env_keeps_is_rendered(store):
    with rollbook.init(url=store) as run:
        env = run.wrap(drift(), sample=0.25)
        for _ in range(4):
            env.reset()  # this one has no step, and so no number
            _play(env, 10, seed=None)
    stored = rollbook.open(store).run(run.id)
    kept = stored.rollouts(has_steps=True)
    assert len(kept) > 5
    for rollout in kept:
        _assert_shows_its_observations(rollout)
    with pytest.raises(rollbook.RollbookError, match="not sampled"):
        stored.rollouts(has_steps=False)[0].render()


def test_a_long_run_keeps_few_states_and_plays_from_the_nearest(store):
    with rollbook.init(url=store) as run:
        _play(run.wrap(drift(end=0.0)), 720)
    stored, Drift.steps = rollbook.open(store).run(run.id), 0
    _assert_shows_its_observations(stored.rollout(719))
    assert Drift.steps < 2 * 10_000 and stored.scan("starts").read_all().num_rows == 3


def test_options_other_generators_an_autoreset_and_an_open_episode(url):
    with rollbook.init(url=url) as run:
        env = run.wrap(wrappers.Autoreset(wrappers.StickyAction(drift(), 0.5)))
        env.unwrapped.np_random = np.random.Generator(np.random.MT19937(1))
        for shift in (np.float32(0.1), 7):
            env.reset(options={"shift": shift})  # the env pops it
            for step in range(40):
                env.step(step % 2)
        env.reset()
        env.step(0)
        run.flush()
        stored = rollbook.open(url).run(run.id)
        rollouts = stored.rollouts()
        assert len(rollouts) > 3
        for rollout in rollouts:
            _assert_shows_its_observations(rollout)
        assert len(stored.rollout(len(rollouts)).render()) == 2


def test_lanes_that_differ_get_their_own_arguments(store):
    with rollbook.init(url=store) as run:
        _play_lanes(run.wrap(gym.vector.SyncVectorEnv([partial(drift, scale=scale) for scale in (1, 2, 1, 3)])), 2)
    for lane in range(4):
        _assert_shows_its_observations(_in_lane(store, run, lane, 1))


def test_wrappers_around_a_whole_vector_env(store, tmp_path, require_module):
    vec_env, camera = require_module("stable_baselines3.common.vec_env"), Camera(tmp_path / "frames", 2)
    with rollbook.init(url=store) as run:
        envs = vec_env.VecMonitor(vec_env.DummyVecEnv([drift, lambda: camera.on(drift())]))
        envs = run.wrap(vec_env.VecFrameStack(vec_env.VecNormalize(envs), 2))
        envs.seed(1)
        envs.set_options([{}, {"shift": 3}])
        envs.reset()
        for step in range(100):
            envs.step(np.array([0, step % 2]))
    _assert_filmed(_in_lane(store, run, 1, 2), camera, 2)

    make, camera = (
        partial(gym.make, "Pendulum-v1", render_mode="rgb_array", max_episode_steps=3),
        Camera(tmp_path / "b"),
    )
    with rollbook.init(url=store) as run:
        envs = wrappers.vector.RescaleAction(gym.vector.SyncVectorEnv([lambda: camera.on(make())]), 0.0, 1.0)
        _play_lanes(run.wrap(wrappers.vector.NormalizeObservation(envs)), 2)
    _assert_filmed(_in_lane(store, run, 0, 1), camera, 1)


@pytest.mark.parametrize("seed", [5, None])
def test_a_vector_env_that_steps_all_its_lanes_itself(seed, store):
    """Its loop resets it twice. The frames are those of a single CartPole that is put in the lane's state."""
    make, choices = partial(gym.make_vec, "CartPole-v1", 3, max_episode_steps=12), np.random.default_rng(0)
    single, states = gym.make("CartPole-v1", render_mode="rgb_array").unwrapped, []
    with rollbook.init(url=store) as run:
        envs = wrappers.vector.RecordEpisodeStatistics(make())
        envs = run.wrap(envs if seed else wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(envs)))
        for steps in (5, 80):
            envs.reset(seed=seed, options={"low": -0.15, "high": 0.15})
            states.append([envs.unwrapped.state[:, 1].copy()])
            for _ in range(steps):
                ended = np.logical_or(*envs.step(choices.integers(2, size=3))[2:4])
                states[-1].append(envs.unwrapped.state[:, 1].copy())
                states += [[]] * int(ended[1])
    rollout, expected = _in_lane(store, run, 1, 5), []
    for single.state in states[5]:
        expected.append(single.render())
    assert digests(rollout.render()) == digests(expected) and len(expected) == len(rollout) + 1
    assert rollbook.open(store).run(run.id).scan("starts").read_all().num_rows == 2
    if seed:
        assert digests(rollout.render(make=partial(make, render_mode="rgb_array"))) == digests(expected)
        with pytest.raises(rollbook.RollbookError, match="whole vector env of 3"):
            rollout.render(make=lambda: single)
        with pytest.raises(rollbook.RollbookError, match="does not repeat it: at step"):
            rollout.render(make=partial(make, max_episode_steps=9))


def test_a_hand_written_loop_is_rendered_from_its_seed(store):
    with rollbook.init(url=store) as run:
        env = drift()
        recorder = run.recorder(env=env)
        for seed in (4, None):
            recorder.reset(*env.reset(seed=seed), seed=seed)
            done = False
            while not done:
                result = env.step(1)
                recorder.step(1, *result)
                done = any(result[2:4])
    _assert_shows_its_observations(_in_lane(store, run, 0, 1))


def test_a_parallel_pettingzoo_env_through_make(store, require_module):
    make = partial(require_module("mpe2.simple_spread_v4").parallel_env, max_cycles=3, render_mode="rgb_array")
    with rollbook.init(url=store) as run:
        env, choices = run.wrap(make()), np.random.default_rng(0)
        for _ in range(3):
            env.reset()
            seen = [env.render()]
            while env.agents:
                env.step({agent: choices.integers(5) for agent in env.agents})
                seen.append(env.render())
    rollout = rollbook.open(store).run(run.id).rollout(2)
    assert digests(rollout.render(make=make)) == digests(seen)
    with pytest.raises(rollbook.RollbookError, match="make="):
        rollout.render()
    with pytest.raises(rollbook.RollbookError, match="at step 0 of episode 0, the reward of 'agent_0'"):
        rollout.render(make=partial(make, local_ratio=0.1))


def test_a_turn_based_pettingzoo_env_through_make(store, require_module):
    make = partial(
        require_module("pettingzoo.classic.tictactoe.tictactoe").env, render_mode="rgb_array", screen_height=90
    )
    with rollbook.init(url=store) as run:
        env, choices = run.wrap(make()), np.random.default_rng(0)
        for seed in (1, None):
            env.reset(seed=seed)
            seen = [env.render()]
            for _ in env.agent_iter():
                obs, _, terminated, _, _ = env.last()
                env.step(None if terminated else choices.choice(np.flatnonzero(obs["action_mask"])))
                seen += [] if terminated else [env.render()]
    assert digests(rollbook.open(store).run(run.id).rollout(1).render(make=make)) == digests(seen)

"""Envs of other packages, against taps."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.agent_taps import assert_equals_lives, play_parallel, play_turns
from support.processes import python
from support.taps import Tap, assert_equals_taps, play, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")

APIS = pytest.mark.parametrize(("api", "play_one"), [("parallel_env", play_parallel), ("env", play_turns)])


def test_atari_frames_are_exact(require_module, url):
    gym.register_envs(require_module("ale_py"))
    tap = Tap(gym.make("ALE/Pong-v5", max_episode_steps=60))
    with rollbook.init(url=url, strict=True) as run:
        play(run.wrap(tap), 150)
    assert assert_equals_taps(stored(url), [tap.noted]) == 3


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ataris_own_vector_env_has_its_seeds_and_final_frames(require_module, store, mode):
    options = {
        "num_envs": 2,
        "num_threads": 1,
        "max_num_frames_per_episode": 80,
        "noop_max": 0,
        "use_fire_reset": False,
    }
    envs, finals = require_module("ale_py.vector_env").AtariVectorEnv("pong", autoreset_mode=mode, **options), {}
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(envs)
        envs.reset(seed=3)
        for step in range(1, 30):
            obs, _, _, truncated, info = envs.step(np.array([2, 3]))
            for lane in np.flatnonzero(truncated):
                finals[lane] = step, info.get("final_obs", obs)[lane].copy()
    rows = stored(store).episodes().to_pylist()
    assert [row["seed"] for row in rows] == [3, 4, None, None]
    for lane, (length, final) in finals.items():
        assert rows[lane]["length"] == length
        assert np.array_equal(stored(store).rollout(lane).arrays()["next_obs"][-1], final)


@APIS
def test_simple_tags_agents_keep_their_different_spaces_and_teams(require_module, store, api, play_one):
    env = getattr(require_module("mpe2.simple_tag.simple_tag"), api)(max_cycles=25)
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(env, teams=lambda agent: agent.split("_")[0])
        episodes = [play_one(env, seed) for seed in range(3)]
    assert_equals_lives(stored(store), episodes)
    assert sorted(stored(store).episodes(episode=0)["team"].to_pylist()) == ["adversary"] * 3 + ["agent"]


@APIS
def test_knights_and_archers_who_die_early_have_shorter_lives(require_module, store, api, play_one):
    game = require_module("pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies")
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(getattr(game, api)(spawn_delay=2, max_zombies=30))
        episodes = [play_one(env, seed) for seed in range(2)]
    assert any(len({len(life.actions) for life in lives.values()}) > 1 for lives in episodes)
    assert_equals_lives(stored(store), episodes)


OLD_GYMNASIUM = """
    import pickle, sys
    import gymnasium as gym, rollbook
    from support.taps import Tap, play, play_vector

    def make():
        return Tap(gym.make("CartPole-v1", max_episode_steps=15))

    assert gym.__version__ == "0.29.1"
    single, lanes, monitored = make(), gym.vector.SyncVectorEnv([make] * 2), gym.vector.SyncVectorEnv([make] * 2)
    remote = gym.vector.AsyncVectorEnv([lambda: gym.wrappers.RecordEpisodeStatistics(make())] * 2, context="fork")
    with rollbook.init(url=sys.argv[1], strict=True) as run:
        play(run.wrap(single, name="single"), 50)
        play_vector(run.wrap(lanes, name="sync"), 50)
        play_vector(run.wrap(gym.wrappers.RecordEpisodeStatistics(monitored), name="monitored"), 50)
        play_vector(gym.vector.VectorEnvWrapper(run.wrap(remote, name="async")), 50)
    taps = {"single": [single.noted], "async": remote.get_attr("noted")}
    taps |= {"sync": lanes.get_attr("noted"), "monitored": monitored.get_attr("noted")}
    with open("taps.pickle", "wb") as file:
        pickle.dump(taps, file)
"""


@pytest.mark.package_index
def test_gymnasium_0_29_is_recorded_exactly(store, tmp_path):
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "old", "gymnasium==0.29.1"]
    subprocess.run([sys.executable, "-m", *install], check=True, timeout=100)
    path = os.pathsep.join(map(str, [tmp_path / "old", Path(__file__).parents[1]]))
    done = python(OLD_GYMNASIUM, store, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0 and "rollbook:" not in done.stderr, done.stderr
    run = stored(store)
    for name, taps in pickle.loads(Path("taps.pickle").read_bytes()).items():
        assert_equals_taps(run, taps, stream=name)
        if name in ("monitored", "async"):
            rows = [row for row in run.episodes(stream=name).to_pylist() if row["outcome"] != "interrupted"]
            assert [row["raw_reward"] for row in rows] == [row["length"] for row in rows] != []

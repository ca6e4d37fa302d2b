"""Episodes and scores of SuperSuit, ale-py, EnvPool and Stable-Baselines3, against what their loops saw."""

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo import ParallelEnv

import rollbook
from support.taps import Counting, play, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")


def column(store, name, **filters):
    return stored(store).episodes(**filters)[name].to_pylist()


def streams(store, name):
    return stored(store).scan("streams").read_all()[name].to_pylist()


class Pair(ParallelEnv):
    """Two agents count to five. Only the last step has a reward."""

    metadata, render_mode, possible_agents = {"name": "pair"}, None, ["a", "b"]

    def observation_space(self, agent):
        return Counting.observation_space

    def action_space(self, agent):
        return Counting.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.count = ["a", "b"], 0
        return self.each(np.zeros(1, np.float32)), {"a": {"name": "a"}, "b": {}}

    def step(self, actions):
        self.count += 1
        is_over = self.count == 5
        self.agents = [] if is_over else self.agents
        values = (np.full(1, self.count, np.float32), 7.0 * is_over, is_over, False)
        return *map(self.each, values), {"a": {}, "b": {}}

    def each(self, value):
        return dict.fromkeys("ab", value)


@pytest.mark.parametrize("workers", [0, 2])
def test_supersuit_loses_no_step(require_module, store, recwarn, workers):
    supersuit = require_module("supersuit")
    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(Pair()), 2, num_cpus=workers)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(envs)
        envs.reset(seed=3)
        for _ in range(20):
            envs.step(np.zeros(4, int))
        envs.close()
    assert (column(store, "length"), column(store, "total_reward")) == ([5] * 16, [7.0] * 16)
    assert column(store, "seed")[:4] == ([None] * 4 if workers else [3, 3, 4, 4])
    assert stored(store).rollout(15).arrays()["next_obs"].ravel().tolist() == [1, 2, 3, 4, 5]
    assert (streams(store, "autoreset"), streams(store, "env_id")) == (["same_step"], ["pair"])
    assert '"a"' in column(store, "reset_info")[2]
    is_warned = any("cannot be asked" in str(warning.message) for warning in recwarn)
    assert streams(store, "transformed") == [is_warned] == [workers > 0]


@pytest.mark.parametrize("vectorised", [False, True])
def test_supersuits_reward_wrappers_are_found(require_module, store, vectorised):
    supersuit = require_module("supersuit")
    env = supersuit.clip_reward_v0(Pair())
    if vectorised:
        env = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), 2)
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="transformed reward"):
        run.wrap(env)
    assert streams(store, "transformed") == [True]


def until_ends(envs, count, step=None):
    """Plays one lane until it has had so many ends. Returns the result of each step."""
    rng, results = np.random.default_rng(0), []
    while sum(result[2][0] for result in results) < count:
        results.append(envs.step(actions := rng.integers(6, size=1)))
        step and step(actions, *results[-1])
    return results


@pytest.mark.parametrize("how", ["make_vec", "make_vec without clipping", "class without clipping", "recorder"])
def test_ales_clipped_rewards_are_no_scores(require_module, store, recwarn, how):
    gym.register_envs(require_module("ale_py"))
    options = {"num_envs": 1, "episodic_life": True} | ({"reward_clipping": False} if "without" in how else {})
    if "class" in how:
        envs = require_module("ale_py.vector_env").AtariVectorEnv("space_invaders", **options)
    else:
        envs = gym.make_vec("ALE/SpaceInvaders-v5", **options)
    with rollbook.init(url=store) as run:
        recorder = run.vector_recorder(1, obs=False) if how == "recorder" else None
        envs = envs if recorder else run.wrap(envs, obs=False)
        envs.reset(seed=0)
        until_ends(envs, 2, recorder and recorder.step)
    assert streams(store, "transformed") == ["without" not in how]
    is_warned = any("reward_clipping=False" in str(warning.message) for warning in recwarn)
    assert is_warned == (how != "make_vec without clipping")


@pytest.mark.parametrize("how", ["wrap", "recorder"])
def test_envpools_games_have_their_raw_scores(require_module, store, how):
    make = require_module("envpool").make_gymnasium
    envs = make("SpaceInvaders-v5", num_envs=1, episodic_life=True, reward_clip=True, seed=1)
    with rollbook.init(url=store, strict=True) as run:
        options = {"obs": False, "info": False, "autoreset": "next_step"}
        recorder = run.vector_recorder(1, **options) if how == "recorder" else None
        envs = envs if recorder else run.wrap(envs, **options)
        envs.reset()
        results = until_ends(envs, 6, recorder and recorder.step)
    over = np.flatnonzero([result[4]["terminated"][0] for result in results])
    first, second, _ = map(sum, np.split([result[4]["reward"][0] for result in results], over + 1))
    assert column(store, "raw_reward") == [None, None, first, None, None, second]
    assert first + second > sum(column(store, "total_reward")) > 0
    assert (column(store, "game"), streams(store, "transformed")) == ([0, 0, 0, 3, 3, 3], [False])


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpools_calls_for_some_lanes_are_recorded(require_module, store):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(require_module("envpool").make_gymnasium("CartPole-v1", num_envs=3))
        envs.reset()
        envs.step(np.array([0, 0, 0]))
        fresh, _ = envs.reset(np.array([2]))
        envs.step(np.array([1, 0]), np.array([2, 1]))
    rows = stored(store).steps().to_pylist()
    assert [(row["lane"], row["t"], row["action"]) for row in rows] == [
        (0, 0, 0),
        (1, 0, 0),
        (1, 1, 0),
        (2, 0, 0),
        (2, 0, 1),
    ]
    assert rows[-1]["obs"] == fresh[0].tolist()


def test_atari_lives_with_no_monitor_add_up_to_games(require_module, store):
    gym.register_envs(require_module("ale_py"))
    lives = require_module("stable_baselines3.common.atari_wrappers").EpisodicLifeEnv
    with rollbook.init(url=store, strict=True) as run:
        play(run.wrap(lives(gym.make("ALE/Breakout-v5")), obs=False), 500)
    assert column(store, "game")[:6] == [0] * 5 + [5]
    assert column(store, "raw_reward")[:5] == [None] * 4 + [sum(column(store, "total_reward")[:5])]


@pytest.mark.parametrize("monitor", ["beneath", "above", "beneath and above"])
def test_a_change_in_a_stable_baselines3_worker_is_found(require_module, store, recwarn, monitor):
    vec_env = require_module("stable_baselines3.common.vec_env")
    clipped = require_module("stable_baselines3.common.atari_wrappers").ClipRewardEnv
    monitored = require_module("stable_baselines3.common.monitor").Monitor
    envs = vec_env.SubprocVecEnv(
        [lambda: clipped(monitored(Counting()) if "beneath" in monitor else Counting())], "fork"
    )
    with rollbook.init(url=store) as run:
        envs = run.wrap(vec_env.VecMonitor(envs) if "above" in monitor else envs)
        envs.reset()
        for _ in range(5):
            envs.step(np.zeros(1, int))
        envs.env_method("step", 0)
        envs.close()
    is_warned = any("ClipRewardEnv changes" in str(warning.message) for warning in recwarn)
    assert streams(store, "transformed") == [is_warned] == ["above" in monitor]
    assert stored(store).dropped == {"steps": 1}


def test_a_normaliser_that_is_switched_on_after_wrapping_is_found(require_module, store):
    vec_env = require_module("stable_baselines3.common.vec_env")
    with rollbook.init(url=store) as run:
        envs = run.wrap(vec_env.VecNormalize(vec_env.DummyVecEnv([Counting]), norm_reward=False))
        envs.norm_reward = True
        with pytest.warns(rollbook.RollbookWarning, match="VecNormalize"):
            envs.reset()
    assert streams(store, "transformed") == [False, True]


def test_a_tensordict_is_stored_and_not_counted_as_dropped(require_module, store):
    torch, tensordict = require_module("torch"), require_module("tensordict")
    obs = tensordict.TensorDict({"position": torch.arange(3.0)}, batch_size=[3])
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(3)
        recorder.reset(obs)
        recorder.step(0, obs, 1.0, True)
    assert stored(store).steps()["obs"].to_pylist() == [{"position": lane} for lane in range(3)]
    assert stored(store).dropped == {}


def test_envpools_tasks_and_lanes_of_two_ids_are_told_apart(require_module, store):
    envpool = require_module("envpool")
    with rollbook.init(url=store) as run:
        for task in ("CartPole-v1", "Pong-v5", "Breakout-v5"):
            run.wrap(envpool.make_gymnasium(task, num_envs=1))
        run.wrap(gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v0"), lambda: gym.make("CartPole-v1")]))
    ids = ["envpool/CartPole", "envpool/Atari/pong", "envpool/Atari/breakout", "CartPole-v0 + CartPole-v1"]
    assert streams(store, "env_id") == ids

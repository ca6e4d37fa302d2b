"""Tianshou's vector envs, collectors and trainer, against a tap in each worker."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.episode_files import assert_as_tapped, stored_episodes, tapped_cartpole, tapped_episodes

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")
KINDS = ["DummyVectorEnv", "SubprocVectorEnv", "ShmemVectorEnv"]


@pytest.fixture(scope="module")
def envs(require_module):
    return require_module("tianshou.env")


@pytest.fixture(scope="module")
def data(require_module):
    return require_module("tianshou.data")


@pytest.fixture
def new_algorithm(require_module):
    def new_algorithm():
        require_module("torch").manual_seed(0)
        np.random.seed(0)
        reinforce = require_module("tianshou.algorithm.modelfree.reinforce")
        network = require_module("tianshou.utils.net.common").Net(state_shape=4, action_shape=2, hidden_sizes=[8])
        policy = reinforce.DiscreteActorPolicy(actor=network, action_space=gym.spaces.Discrete(2))
        return reinforce.Reinforce(
            policy=policy, optim=require_module("tianshou.algorithm.optim").AdamOptimizerFactory()
        )

    return new_algorithm


def streams(stored):
    return [row for batch in stored.scan("streams") for row in batch.to_pylist()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_collectors_steps_and_episodes_are_stored_as_the_tap_saw_them(
    kind, envs, data, new_algorithm, run, read, tap
):
    env = run.wrap(getattr(envs, kind)([partial(tapped_cartpole, tap)] * 3))
    env.seed(0)
    collector = data.Collector(new_algorithm(), env, data.VectorReplayBuffer(1000, 3))
    collector.reset()
    returns = [*collector.collect(n_step=60).returns, *collector.collect(n_episode=7).returns]
    assert rollbook.recorder_of(env).summary().reward == pytest.approx(np.mean(returns))
    env.close()

    stored = read()
    assert_as_tapped(stored, tap, collector.collect_step)
    (stream,) = streams(stored)
    assert (stream["env_id"], stream["action_space"], stream["transformed"]) == ("CartPole-v1", "Discrete(2)", False)
    assert stream["wrappers"][-2:] == ["TimeLimit", "EpisodeFiles"]


def test_lanes_may_be_stepped_and_reset_in_any_order(envs, run, read, tap):
    env, random, steps = run.wrap(envs.DummyVectorEnv([partial(tapped_cartpole, tap)] * 4)), np.random.default_rng(0), 0
    env.reset(seed=5)
    env.step([1], 2)
    env.reset(2)
    for _ in range(80):
        lanes = random.permutation(4)[: random.integers(1, 5)]
        rollbook.recorder_of(env).attach(lane=lanes, state=(lanes, -lanes))
        _, _, terminated, truncated, _ = env.step(action=random.integers(2, size=len(lanes)), id=lanes)
        steps += len(lanes)
        if (ended := terminated | truncated).any():
            env.reset(env_id=lanes[ended])

    stored = read()
    assert_as_tapped(stored, tap, steps + 1)
    assert np.array_equal((extras := stored.rollout(1).arrays()["extras"])["state"][1], -extras["lane"])
    rows = [row for row in stored.steps(columns=["lane", "extras"]).to_pylist() if row["extras"]]
    assert len(rows) == steps and all(row["extras"]["lane"] == row["lane"] for row in rows)
    first = stored.episodes(lane=2).to_pylist()[0]
    assert (first["length"], first["outcome"], first["seed"]) == (1, "interrupted", 5)


@pytest.mark.parametrize("mode", [{"wait_num": 2}, {"timeout": 0.0001}])
@pytest.mark.filterwarnings("ignore:Using async setting")
def test_an_asynchronous_step_is_stored_with_its_own_action(mode, envs, data, new_algorithm, run, read, tap):
    env = run.wrap(envs.SubprocVectorEnv([partial(tapped_cartpole, tap)] * 3, **mode))
    env.seed(0)
    algorithm = new_algorithm()

    # This collector fails, with or without Rollbook, on a policy whose result has no `policy` or no `state`.
    def complete(_, __, result):
        result.update(policy={"act": result.act.numpy()}, state=np.zeros((len(result.act), 1)))
        rollbook.recorder_of(env).attach(chosen=result.act)

    algorithm.policy.register_forward_hook(complete)
    collector = data.AsyncCollector(algorithm, env, data.VectorReplayBuffer(1000, 3))
    collector.reset()
    collector.collect(n_step=150)
    steps = collector.collect_step + len(env.waiting_id)
    while env.waiting_id:
        env.step(None)
    env.close()
    assert_as_tapped(stored := read(), tap, steps)
    assert stored.steps()["extras"].to_pylist() == [{"chosen": act} for act in stored.steps()["action"].to_pylist()]


def test_a_training_is_stored_exactly_and_is_the_same_without_rollbook(
    envs, data, new_algorithm, require_module, run, read, tmp_path
):
    def trained(wrap, name):
        algorithm, marks = new_algorithm(), []
        train = wrap(envs.SubprocVectorEnv([partial(tapped_cartpole, tmp_path / name)] * 2))
        test = wrap(envs.DummyVectorEnv([partial(tapped_cartpole, tmp_path / f"{name}-eval")] * 2), phase="eval")
        train.seed(0)
        test.seed(10)
        parameters = require_module("tianshou.trainer").OnPolicyTrainerParams(
            training_collector=data.Collector(algorithm, train, data.VectorReplayBuffer(1000, 2)),
            test_collector=data.Collector(algorithm, test),
            max_epochs=2,
            epoch_num_steps=120,
            collection_step_num_env_steps=60,
            test_step_num_episodes=3,
            test_fn=lambda _, step: marks.append(step or 0),
            show_progress=False,
            verbose=False,
        )
        result = algorithm.run_training(parameters)
        train.close()
        return result.train_step, marks, [weights.tolist() for weights in algorithm.parameters()]

    steps, marks, weights = trained(run.wrap, "tap")
    stored = read()
    assert_as_tapped(stored, tmp_path / "tap", steps, phase="train")
    assert stored_episodes(stored, "eval") == tapped_episodes(tmp_path / "tap-eval")
    assert stored.episodes(phase="eval")["step"].to_pylist() == np.repeat(marks, 3).tolist()
    assert marks == [0, 120, 240]
    assert trained(lambda env, **_: env, "bare") == (steps, marks, weights)


def test_the_recorder_sees_normalised_observations_only_from_above(envs, run, read):
    def make():
        return envs.DummyVectorEnv([partial(gym.make, "CartPole-v1")] * 2)

    above, beneath = run.wrap(envs.VectorEnvNormObs(make()), name="above"), run.wrap(make(), name="beneath")
    normalised = envs.VectorEnvNormObs(beneath)
    normalised.set_obs_rms(above.get_obs_rms())
    above.update_obs_rms = normalised.update_obs_rms = False
    above.obs_rms.mean = 1.0
    for env in (above, normalised):
        seen = env.reset(seed=0)[0]
        env.step(np.ones(2, int))
    assert isinstance(above, envs.VectorEnvNormObs)
    assert rollbook.recorder_of(normalised) is rollbook.recorder_of(beneath)

    stored = read()
    assert stored.steps(stream="above")["obs"].to_pylist() == seen.tolist()
    assert stored.steps(stream="beneath")["obs"].to_pylist()[0] == gym.make("CartPole-v1").reset(seed=0)[0].tolist()


def test_dict_observations_and_infos_come_back(envs, run, read):
    def make():
        lake = gym.make("FrozenLake-v1", is_slippery=False)
        return gym.wrappers.TransformObservation(lake, lambda place: {"place": place}, None)

    env = run.wrap(envs.DummyVectorEnv([make] * 2))
    env.reset()
    env.step([2, 1])
    env.step([1], [1])
    steps = read().steps(lane=1, columns=["obs", "info"]).to_pylist()
    assert steps == [{"obs": {"place": place}, "info": {"prob": 1.0}} for place in (0, 4)]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_changed_reward_in_a_worker_is_marked_unless_a_monitor_has_the_raw_one(kind, envs, run, read):
    def make(monitor):
        env = monitor(gym.make("CartPole-v1", max_episode_steps=4))
        return gym.wrappers.TransformReward(env, lambda reward: reward / 2)  # which does not pickle

    monitored = run.wrap(getattr(envs, kind)([partial(make, gym.wrappers.RecordEpisodeStatistics)]), name="monitored")
    with pytest.warns(rollbook.RollbookWarning, match="TransformReward changes the rewards"):
        bare = run.wrap(getattr(envs, kind)([partial(make, lambda env: env)]), name="bare")
    for env in (monitored, bare):
        env.reset()
        for t in range(4):
            env.step([t % 2])
        env.close()

    stored = read()
    assert {row["name"]: row["transformed"] for row in streams(stored)} == {"monitored": False, "bare": True}
    assert stored.episodes(stream="monitored", columns=["total_reward", "raw_reward"]).to_pylist() == [
        {"total_reward": 2.0, "raw_reward": 4.0}
    ]


def test_workers_that_cannot_be_asked_mark_the_stream(envs, run):
    env = envs.SubprocVectorEnv([partial(gym.make, "CartPole-v1")] * 2, wait_num=1)
    env.reset()
    env.step([0], [0])
    env.waiting_id.append(1)  # as if it were still stepping
    with pytest.warns(rollbook.RollbookWarning, match="cannot be asked.*inside its worker"):
        run.wrap(env).close()


@pytest.mark.parametrize("kind", KINDS[:2])
def test_envs_may_be_wrapped_in_their_workers_but_not_twice(kind, envs, data, new_algorithm, run, read, tap):
    env = getattr(envs, kind)([lambda: run.wrap(tapped_cartpole(tap))] * 2)
    outside = run.wrap(envs.DummyVectorEnv([partial(gym.make, "CartPole-v1")]))
    for recorded in (env, outside, envs.VectorEnvNormObs(outside)):
        with pytest.raises(ValueError, match="wrap it once"):
            run.wrap(recorded)
    data.Collector(new_algorithm(), env, data.VectorReplayBuffer(1000, 2)).collect(n_step=60, reset_before_collect=True)
    env.close()
    assert_as_tapped(read(), tap, 60)


def test_a_pickled_env_goes_on_recording(envs, run, read):
    env = pickle.loads(pickle.dumps(run.wrap(envs.DummyVectorEnv([partial(gym.make, "CartPole-v1")] * 2))))
    env.reset()
    env.step([0, 1])
    assert read().steps()["action"].to_pylist() == [0, 1]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_lanes_with_several_agents_are_refused_and_the_remedy_works(kind, envs, require_module, run, read):
    game = require_module("pettingzoo.classic.tictactoe.tictactoe").env
    env = getattr(envs, kind)([lambda: envs.PettingZooEnv(game())])
    with pytest.raises(TypeError, match=r"PettingZooEnv\(run.wrap\(env\)\)"):
        run.wrap(env)
    env.close()

    env = getattr(envs, kind)([lambda: envs.PettingZooEnv(run.wrap(game()))])
    env.reset()
    for move in (0, 3, 1, 4, 2):
        env.step([move])
    env.close()
    assert read().episodes()["total_reward"].to_pylist() == [1.0, -1.0]

"""RLlib's callback, against envs that write down their own episodes.

Ray listens on every interface and looks up a public address, so these run only where loopback is the only network.
"""

import os
import signal
import tempfile
import threading

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.docs import BLOCK, ROOT

pytestmark = pytest.mark.timeout(900)
STEPS = "num_env_steps_sampled_lifetime"


@pytest.fixture(scope="module")
def _ray_settings(require_module, loopback_only):
    # Not pytest's folder, which is too deep for the name of a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            patch.delenv(name)
        settings = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "AWS_EC2_METADATA_DISABLED": "true"}
        for name, value in (settings | {"OMP_NUM_THREADS": "1"}).items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        on_sigterm, ray = signal.getsignal(signal.SIGTERM), require_module("ray")
        patch.setattr(require_module("ray.tune.trainable.trainable"), "DEFAULT_STORAGE_PATH", folder)
        patch.setattr(ray, "shutdown", ray.shutdown)  # so that the callback's wrapper is taken off afterwards
        try:
            yield ray
        finally:
            ray.shutdown()
            signal.signal(signal.SIGTERM, on_sigterm)


@pytest.fixture(autouse=True)
def ray(_ray_settings):
    if not _ray_settings.is_initialized():
        _ray_settings.init("local", num_cpus=3, include_dashboard=False, object_store_memory=200 * 2**20)
    return _ray_settings


@pytest.fixture
def envs(require_module):
    return require_module("support.rllib_envs")


@pytest.fixture
def callback(require_module):
    return require_module("rollbook.compat.rllib").callback


@pytest.fixture
def ppo(require_module, envs, tmp_path):
    """Makes a small config. Its envs write to `tmp_path`."""

    def make(env=envs.TappedPole, **env_runners):
        config = (
            require_module("ray.rllib.algorithms.ppo")
            .PPOConfig()
            .environment(env, env_config={} if isinstance(env, str) else {"folder": str(tmp_path), "phase": "train"})
            .env_runners(**{"num_env_runners": 0, "num_envs_per_env_runner": 2} | env_runners)
            .training(train_batch_size_per_learner=160, minibatch_size=40, num_epochs=1)
            .rl_module(model_config={"fcnet_hiddens": [8]})
            .evaluation(evaluation_duration=3, evaluation_config={"env_config": {"phase": "eval"}})
            .debugging(seed=0)
        )
        if env is envs.TappedMarket:
            config.multi_agent(policies={"shop", "mill"}, policy_mapping_fn=lambda agent, *_, **__: agent)
        return config

    return make


def train(config, iterations=2):
    algo = config.build_algo()
    if config.evaluation_parallel_to_training:
        # RLlib's own lock does nothing, so it can raise when an evaluation adds metrics while training reads them.
        algo.metrics._threading_lock = threading.RLock()
    results = [algo.train() for _ in range(iterations)]
    algo.stop()
    return results


def whole(store, run):
    stored = rollbook.open(store).run(run.id)
    assert (stored.state, stored.dropped) == ("finished", {})
    return stored


def pole_episodes(stored, phase):
    def row(step):
        values = step.actions, step.rewards, step.terminations, step.truncations
        return [step.observations["agent"].tolist(), *(each["agent"] for each in values)]

    return sorted(list(map(row, rollout)) for rollout in stored.rollouts(phase=phase))


def market_episodes(stored, phase):
    return [[[step.actions, step.rewards] for step in rollout] for rollout in stored.rollouts(phase=phase)]


def in_order(episodes):
    return sorted(episodes, key=lambda episode: [sorted(each.items()) for step in episode for each in step])


def logged(stored, name):
    return [(row["step"], row["value"]) for row in stored.metrics().to_pylist() if row["name"] == name]


def ends(stored, phase):
    return sorted(row["step"] for row in stored.episodes(phase=phase).to_pylist() if row["outcome"] != "interrupted")


def test_remote_env_runners_store_what_their_envs_saw(ppo, callback, envs, server, store, tmp_path):
    config = ppo(num_env_runners=2)
    config.evaluation(evaluation_interval=1, evaluation_num_env_runners=1, evaluation_parallel_to_training=True)
    with rollbook.init(url=server.url) as run:
        results = train(config.callbacks(callback(run)))
    stored, steps = whole(store, run), [result[STEPS] for result in results]
    for phase in ("train", "eval"):
        assert pole_episodes(stored, phase) == sorted(envs.tapped(tmp_path, phase))
    episodes = stored.episodes(phase="train")
    assert sorted(episodes["total_reward"].to_pylist()) == sorted(map(len, envs.tapped(tmp_path, "train")))
    assert len(episodes["writer"].unique()) == 2
    assert max(episodes["step"].to_pylist()) == stored.steps(phase="train").num_rows == steps[-1]
    means = [result["env_runners"]["episode_return_mean"] for result in results]
    assert logged(stored, "env_runners/episode_return_mean") == list(zip(steps, means, strict=True))
    evaluated = ends(stored, "eval")
    assert len(evaluated) >= 6 and evaluated[2] <= steps[0] <= evaluated[-3] <= evaluated[-1] <= steps[1]
    assert {row["env_id"] for batch in stored.scan("streams") for row in batch.to_pylist()} == {"TappedPole"}


@pytest.mark.parametrize(("env", "mode"), [("TappedPole", "sync"), ("TappedPole", "async"), ("TappedMarket", "sync")])
def test_a_seeded_run_learns_the_same_and_evaluations_lie_at_their_step(ppo, callback, envs, store, env, mode):
    def learned(results):
        losses = [{name: own.get("total_loss") for name, own in result["learners"].items()} for result in results]
        parts = [part["env_runners"] for result in results for part in (result, result["evaluation"])]
        return losses, [(part["episode_return_mean"], part[STEPS]) for part in parts]

    config = ppo(getattr(envs, env), gym_env_vectorize_mode=mode).evaluation(evaluation_interval=1)
    expected = train(config)
    with rollbook.init(url=store, strict=True) as run:
        results = train(config.callbacks(callback(run)))
    assert learned(results) == learned(expected)
    stored, steps = whole(store, run), [result[STEPS] for result in results]
    assert run.step == steps[-1] and sorted(set(ends(stored, "eval"))) == steps
    means = [result["evaluation"]["env_runners"]["episode_return_mean"] for result in results]
    assert logged(stored, "evaluation/env_runners/episode_return_mean") == list(zip(steps, means, strict=True))


def test_sub_envs_in_processes_of_their_own_are_stored_exactly(ppo, callback, envs, store, tmp_path):
    with rollbook.init(url=store, strict=True) as run:
        train(ppo(gym_env_vectorize_mode="async").callbacks(callback(run)))
    assert pole_episodes(whole(store, run), "train") == sorted(envs.tapped(tmp_path, "train"))


def test_a_vector_entry_point_keeps_rllibs_count_and_takes_options(ppo, callback, store):
    config = ppo("CartPole-v1", gym_env_vectorize_mode="vector_entry_point").evaluation(evaluation_config=None)
    with rollbook.init(url=store, strict=True) as run:
        (result,) = train(config.callbacks(callback(run, obs=False)), 1)
    stored = whole(store, run)
    assert stored.steps().num_rows == result[STEPS] == run.step
    assert len(ends(stored, "train")) == result["env_runners"]["num_episodes"]
    assert set(stored.rollout(0).values("obs")) == {None}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_evaluation_on_the_training_envs_has_its_phase(ppo, callback, envs, store, tmp_path, mode):
    with rollbook.init(url=store, strict=True) as run:
        algo = ppo(gym_env_vectorize_mode=mode).callbacks(callback(run)).build_algo()
        first, evaluation, last = algo.train(), algo.evaluate()["env_runners"], algo.train()
        algo.stop()
    stored = whole(store, run)
    assert sorted(pole_episodes(stored, "train") + pole_episodes(stored, "eval")) == sorted(envs.tapped(tmp_path, "*"))
    assert stored.steps(phase="eval").num_rows == evaluation["num_env_steps_sampled"]
    assert stored.steps(phase="train").num_rows == last[STEPS]
    assert set(stored.episodes(phase="eval")["step"].to_pylist()) == {first[STEPS]}


def test_a_checkpoint_loads_after_its_run_and_goes_on_in_a_resumed_one(ppo, callback, store, tmp_path):
    with rollbook.init(id="a", url=store) as run:
        algo = ppo().callbacks(callback(run)).build_algo()
        saved_at, checkpoint = algo.train()[STEPS], algo.save_to_path(tmp_path / "checkpoint")
        algo.train()
        algo.stop()
    rows = whole(store, run).steps().num_rows
    with pytest.warns(rollbook.RollbookWarning, match="loaded after the run had ended"):
        loaded = type(algo).from_checkpoint(checkpoint)
        loaded.train()
        loaded.stop()
    assert whole(store, run).steps().num_rows == rows
    with rollbook.init(id="a", url=store, resume_step=saved_at) as run:
        loaded = type(algo).from_checkpoint(checkpoint)
        steps = [saved_at] + [loaded.train()[STEPS] for _ in range(2)]
        loaded.stop()
    assert logged(whole(store, run), STEPS) == list(zip(steps, steps, strict=True))


def test_rllib_takes_a_wrapped_env_from_a_creator(ppo, require_module, envs, store, tmp_path):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(envs.TappedMarket({"folder": tmp_path, "phase": "train"}))
        assert isinstance(env, envs.MultiAgentEnv) and env.possible_agents == ["shop", "mill"]
        assert env.get_action_space("shop") == gym.spaces.Discrete(3)
        require_module("ray.tune").register_env("market", lambda config: run.wrap(envs.TappedMarket(config)))
        (result,) = train(ppo(envs.TappedMarket).environment("market"), 1)
    assert in_order(market_episodes(whole(store, run), "train")) == in_order(envs.tapped(tmp_path, "train"))
    assert run.step == result[STEPS]


def test_setups_that_cannot_be_recorded_are_refused_by_name(ppo, callback, require_module, envs, store):
    class OwnRunner(require_module("ray.rllib.env.single_agent_env_runner").SingleAgentEnvRunner):
        def make_env(self):
            self.env, self.num_envs = gym.wrappers.vector.DictInfoToList(gym.make_vec("CartPole-v1", 2)), 2

    def same_step(config):
        return gym.vector.AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2, autoreset_mode="SameStep")

    with rollbook.init(url=store) as run:
        register = require_module("ray.tune").register_env
        register("wrapped", lambda config: run.wrap(envs.TappedPole(config)))
        register("same step", same_step)
        old = ppo().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        for config, words in [
            (old, "old API stack"),
            (ppo(env_runner_cls=OwnRunner), "cannot record OwnRunner"),
            (ppo().environment("wrapped"), "take run.wrap out of the env creator"),
            (ppo().evaluation(evaluation_duration_unit="timesteps"), "set evaluation_interval"),
            (ppo(gym_env_vectorize_mode="vector_entry_point").environment("same step"), "NEXT_STEP"),
        ]:
            with pytest.raises(ValueError, match=words):
                config.callbacks(callback(run)).build_algo()
        for arguments, options, words in [((None,), {}, "takes the run"), ((run,), {"phase": "a"}, "takes no phase")]:
            with pytest.raises(TypeError, match=words):
                callback(*arguments, **options)
        with pytest.raises(ValueError, match="sample"):
            callback(run, sample=2)
    assert whole(store, run).steps().num_rows == 0


def test_one_of_tunes_trials_records_and_a_second_is_refused(ppo, callback, require_module, store, tmp_path):
    tune = require_module("ray.tune")
    with rollbook.init(url=store) as run:
        trials = tune.Tuner(
            "PPO",
            param_space=ppo().callbacks(callback(run)),
            tune_config=tune.TuneConfig(num_samples=2),
            run_config=tune.RunConfig(stop={"training_iteration": 2}, storage_path=str(tmp_path), verbose=0),
        ).fit()
    (error,), (trained,) = trials.errors, [trial for trial in trials if not trial.error]
    assert "another of Tune's trials" in str(error)
    stored = whole(store, run)
    assert (
        logged(stored, STEPS)[-1] == (stored.steps().num_rows, trained.metrics[STEPS]) == (trained.metrics[STEPS],) * 2
    )


def test_the_pages_example_runs():
    ((_, _, source),) = BLOCK.findall((ROOT / "docs/trainers/rllib.md").read_text())
    exec(source, names := {})
    stored = whole("rollbook-data", names["run"])
    assert max(stored.episodes()["step"].to_pylist()) == names["result"][STEPS] == 512


def test_a_shutdown_without_stop_loses_nothing_of_multi_agent_env_runners(ray, ppo, callback, envs, store, tmp_path):
    with rollbook.init(url=store) as run:
        algo = ppo(envs.TappedMarket, num_env_runners=2).callbacks(callback(run)).build_algo()
        result = [algo.train() for _ in range(2)][-1]
        ray.shutdown()
    stored, expected = whole(store, run), envs.tapped(tmp_path, "train")
    assert in_order(market_episodes(stored, "train")) == in_order(expected)
    episodes = stored.episodes(agent="shop")
    returns = [sum(rewards.get("shop", 0) for _, rewards in episode) for episode in expected]
    assert sorted(episodes["total_reward"].to_pylist()) == sorted(returns)
    assert np.max(episodes["step"]) == result[STEPS] and len(episodes["writer"].unique()) == 2
    for step in (step for rollout in stored.rollouts() for step in rollout):
        ((agent, action),) = step.actions.items()
        assert step.stage == {"shop": "order", "mill": "deliver"}[agent]
        assert [(message.sender, message.payload["units"]) for message in step.messages] == [(agent, action)]

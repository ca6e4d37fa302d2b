"""Stable-Baselines3's vector envs, algorithms and callbacks, with the real library."""

import copy
import csv
import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.examples import run_example
from support.taps import Counting, Tap, assert_equals_taps, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")


@pytest.fixture
def sb3(require_module):
    """The names of its modules, in one place."""
    modules = ["", *(f".common.{name}" for name in ("callbacks", "env_checker", "env_util", "evaluation", "logger"))]
    modules += [".common.atari_wrappers", ".common.monitor", ".common.vec_env"]
    require_module("torch").set_num_threads(1)
    return SimpleNamespace(
        **{
            name: value
            for module in modules
            for name, value in vars(require_module(f"stable_baselines3{module}")).items()
        }
    )


def ppo(sb3, env):
    return sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=1)


def cartpoles(sb3, **options):
    return sb3.make_vec_env("CartPole-v1", n_envs=2, env_kwargs={"max_episode_steps": 20}, **options)


def drive(envs, steps):
    envs.reset()
    for step in range(steps):
        envs.step(np.full(envs.num_envs, step % 2))


def test_the_final_observation_and_last_info_are_the_episodes_and_truncation_is_a_flag(sb3, url):
    with rollbook.init(url=url, strict=True) as run:
        envs = sb3.DummyVecEnv([lambda: Counting(5), lambda: Counting(5, truncates=True)])
        envs.seed(40)
        drive(run.wrap(sb3.VecCheckNan(envs)), 10)
    rows = stored(url).episodes().to_pylist()
    assert [row["outcome"] for row in rows] == ["terminated", "truncated"] * 2
    assert [row["seed"] for row in rows] == [40, 41, None, None]
    assert [str(resets) in str(row["reset_info"]) for row, resets in zip(rows, [1, 1, 2, 2], strict=True)] == [True] * 4
    for rollout in stored(url).rollouts():
        assert rollout.arrays()["obs"].ravel().tolist() == [0, 1, 2, 3, 4]
        assert rollout.arrays()["next_obs"].ravel().tolist() == [1, 2, 3, 4, 5]
        assert rollout.values("info") == [{"count": count} for count in range(1, 6)]


def test_ppo_is_recorded_as_the_taps_saw_it_though_it_edits_rewards_and_never_closes(sb3, url):
    envs = cartpoles(sb3, wrapper_class=Tap)
    with rollbook.init(url=url, strict=True) as run:
        ppo(sb3, run.wrap(envs)).learn(256)
        assert run.step == 256
    assert_equals_taps(stored(url), [tap.noted for tap in envs.envs])
    assert "truncated" in stored(url).episodes()["outcome"].to_pylist()  # where PPO adds a value to the reward


@pytest.mark.parametrize("where", ["no normaliser", "above the normaliser", "beneath the normaliser"])
def test_ppos_scores_are_its_monitors(sb3, store, where):
    base = cartpoles(sb3)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(sb3.VecNormalize(base) if where == "above the normaliser" else base)
        ppo(sb3, sb3.VecNormalize(envs) if where == "beneath the normaliser" else envs).learn(256)
    for lane, monitor in enumerate(base.envs):
        rows = [row for row in stored(store).episodes(lane=lane).to_pylist() if row["outcome"] != "interrupted"]
        assert [row["raw_reward"] for row in rows] == monitor.get_episode_rewards() != []
        assert [row["raw_length"] for row in rows] == monitor.get_episode_lengths()
        assert (rows[0]["total_reward"] != rows[0]["raw_reward"]) == (where == "above the normaliser")


def test_a_seeded_ppo_learns_the_same_weights_with_and_without_rollbook(sb3, store):
    bare = ppo(sb3, sb3.VecNormalize(cartpoles(sb3))).learn(256)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(sb3.VecNormalize(cartpoles(sb3)))
        recorded = ppo(sb3, envs).learn(256, callback=rollbook.compat.sb3.Callback(run))
    assert np.array_equal(recorded.policy.parameters_to_vector(), bare.policy.parameters_to_vector())


@pytest.mark.parametrize("train", ["bare", "above", "beneath"])
@pytest.mark.parametrize("evaluation", ["bare", "above", "beneath"])
def test_evaluation_gets_the_normalisers_statistics_wherever_each_env_is_wrapped(sb3, store, train, evaluation):
    def make(where, **options):
        normaliser = sb3.VecNormalize(run.wrap(cartpoles(sb3), **options) if where == "beneath" else cartpoles(sb3))
        return normaliser, run.wrap(normaliser, **options) if where == "above" else normaliser

    with rollbook.init(url=store, strict=True) as run:
        (source, envs), (target, eval_envs) = make(train), make(evaluation, phase="eval")
        eval_envs.training = False
        callbacks = [rollbook.compat.sb3.Callback(run), sb3.EvalCallback(eval_envs, eval_freq=64, verbose=0)]
        ppo(sb3, envs).learn(128, callback=callbacks)
    assert np.array_equal(target.obs_rms.mean, source.obs_rms.mean) and source.obs_rms.count > 128
    steps = set(stored(store).episodes(phase="eval")["step"].to_pylist())
    assert steps == (set() if evaluation == "bare" else {128})


def test_episodes_per_lane_keeps_the_episodes_that_evaluate_policy_counts(sb3, store):
    model = ppo(sb3, cartpoles(sb3))
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(cartpoles(sb3, seed=2), phase="eval", episodes_per_lane=3)
        scores = [
            score
            for _ in range(2)
            for score in sb3.evaluate_policy(model, envs, 6, False, return_episode_rewards=True)[0]
        ]
    assert sorted(stored(store).episodes()["raw_reward"].to_pylist()) == sorted(scores)


def test_the_env_keeps_its_kind_and_attributes_and_can_be_saved_and_copied(sb3, store):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(sb3.VecNormalize(sb3.DummyVecEnv([lambda: sb3.Monitor(Counting(3))])))
        assert isinstance(envs, sb3.VecEnv) and sb3.is_vecenv_wrapped(envs, sb3.VecNormalize)
        assert envs.env_is_wrapped(sb3.Monitor) == [True] and envs.get_attr("length") == [3]
        outer = sb3.VecCheckNan(envs)
        assert outer.obs_rms is envs.obs_rms and rollbook.recorder_of(outer) is rollbook.recorder_of(envs)
        envs.save("normaliser.pickle")
        assert type(sb3.VecNormalize.load("normaliser.pickle", envs.venv)) is sb3.VecNormalize

        plain = run.wrap(sb3.DummyVecEnv([Counting]))
        drive(copy.deepcopy(plain), 10)
        twin_run, twin = pickle.loads(pickle.dumps((run, plain)))
        drive(twin, 5)
        assert twin_run.finish()
    assert stored(store).episodes()["length"].to_pylist() == [5]


def test_subprocess_envs_are_recorded_and_their_monitors_are_found(sb3, store):
    forked = {"vec_env_cls": sb3.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    envs = cartpoles(sb3, wrapper_class=Tap, seed=5, **forked)
    unmonitored = sb3.SubprocVecEnv([Counting], start_method="fork")
    with rollbook.init(url=store, strict=True) as run:
        wrapped = run.wrap(sb3.VecNormalize(envs, norm_obs=False, norm_reward=False))
        drive(wrapped, 50)
        run.wrap(sb3.VecNormalize(envs))
        with pytest.warns(rollbook.RollbookWarning, match="VecNormalize"):
            run.wrap(sb3.VecNormalize(unmonitored)).close()
        taps = envs.get_attr("noted")
        wrapped.close()
    assert_equals_taps(stored(store), taps)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_wrapped_normaliser_is_copied_without_its_subprocesses(sb3, store, duplicate):
    envs = cartpoles(sb3, vec_env_cls=sb3.SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    with rollbook.init(url=store, strict=True) as run:
        wrapped = run.wrap(sb3.VecNormalize(envs))
        drive(wrapped, 3)
        twin = duplicate(wrapped)
        assert twin.obs_rms.mean.tolist() == wrapped.obs_rms.mean.tolist()
        drive(wrapped, 3)
        wrapped.close()
    assert stored(store).steps().num_rows == 12


def test_a_wrapped_single_env_passes_check_env_and_trains(sb3, store):
    tap = Tap(gym.make("Pendulum-v1", max_episode_steps=20))
    with rollbook.init(url=store, strict=True) as run:
        sb3.check_env(run.wrap(gym.make("CartPole-v1"), phase="check"))
        model = ppo(sb3, run.wrap(tap)).learn(64)
        assert rollbook.recorder_of(model.get_env()).summary().episodes == 3
        model.save("model.zip")
    assert_equals_taps(stored(store), [tap.noted], phase="train")


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_the_callback_logs_each_scalar_that_the_csv_logger_writes_once(sb3, store, algorithm):
    class Noting(sb3.BaseCallback):
        def _on_step(self):
            self.logger.record("note", "text is no scalar")
            self.logger.record("weights", np.zeros(3), exclude="csv")
            return True

    model = ppo(sb3, cartpoles(sb3)) if algorithm == "PPO" else sb3.DQN("MlpPolicy", cartpoles(sb3), seed=1)
    model.set_logger(sb3.configure("log", ["csv"]))
    with rollbook.init(url=store, strict=True) as run:
        callbacks = [rollbook.compat.sb3.Callback(run), Noting()]
        for _ in range(2):
            model.learn(128, callback=callbacks, reset_num_timesteps=False)
        assert run.step == 256
    with open("log/progress.csv") as file:
        written = {
            (name, int(row["time/total_timesteps"])): float(value)
            for row in csv.DictReader(file)
            for name, value in row.items()
            if value and name != "note"
        }
    logged = stored(store).metrics().to_pylist()
    assert len(logged) == len(written) and any(name == "train/loss" for name, _ in written)
    assert {(row["name"], row["step"]): row["value"] for row in logged} == pytest.approx(written)


def test_the_callback_logs_as_media_what_tensorboard_would_show(sb3, store, require_module):
    torch, figure = require_module("torch"), require_module("matplotlib.figure").Figure((1, 2), dpi=20)
    require_module("av")
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)

    class Noting(sb3.BaseCallback):
        def _on_rollout_end(self):
            record = self.logger.record
            record("view", sb3.Image(pixels.transpose(2, 1, 0), "CWH"), exclude="stdout")
            record("batch", sb3.Image(torch.full((2, 1, 4, 5), 1.5), "NCHW"))
            record("film", sb3.Video(torch.zeros(1, 6, 3, 16, 32), fps=5))
            record("plot", sb3.Figure(figure, close=True))
            record("note", "hello")
            record("weights", torch.ones(3, 4, requires_grad=True))
            record("hidden", "hello", exclude=("csv", "tensorboard"))
            record("wrong", sb3.Image(pixels, "HW"))

        def _on_step(self):
            return True

    with pytest.warns(rollbook.RollbookWarning, match="'wrong' was not saved"), rollbook.init(url=store) as run:
        ppo(sb3, cartpoles(sb3)).learn(128, callback=[rollbook.compat.sb3.Callback(run), Noting()])
    assert {one.step for one in stored(store).media()} == {128}
    media = {one.name: one.value for one in stored(store).media()}
    assert media.keys() == {"view", "batch", "film", "plot", "note", "weights"}
    assert np.array_equal(media["view"].array, pixels) and media["batch"].array.tolist() == [[255] * 10] * 4
    assert (media["film"].frames.shape, media["film"].fps) == ((6, 16, 32, 3), 5)
    assert (media["plot"].array.shape[:2], media["note"], media["weights"].counts.sum()) == ((40, 20), "hello", 12)


@pytest.mark.parametrize("wrapped", [True, False])
def test_the_callbacks_steps_go_on_over_each_learn_and_each_init(sb3, store, wrapped):
    for _ in range(2):
        with rollbook.init(id="r", url=store, strict=True) as run:
            env = sb3.make_vec_env("CartPole-v1")
            model = sb3.PPO("MlpPolicy", run.wrap(env) if wrapped else env, n_steps=32, batch_size=32, n_epochs=1)
            for _ in range(2):
                model.learn(64, callback=rollbook.compat.sb3.Callback(run))
    assert stored(store).metrics(name="time/fps")["step"].to_pylist() == list(range(32, 257, 32))


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_model_from_an_older_checkpoint_does_not_move_the_clock_back(sb3, store, wrapped):
    with rollbook.init(id="r", url=store, strict=True) as run:
        model = sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=32, n_epochs=1)
        model.learn(32, callback=rollbook.compat.sb3.Callback(run)).save("checkpoint")
        model.learn(64, callback=rollbook.compat.sb3.Callback(run))
    with rollbook.init(id="r", url=store, strict=True) as run:
        env = sb3.make_vec_env("CartPole-v1")
        model = sb3.PPO.load("checkpoint", run.wrap(env) if wrapped else env)
        model.learn(64, callback=rollbook.compat.sb3.Callback(run), reset_num_timesteps=False)
    assert stored(store).metrics(name="time/fps")["step"].to_pylist() == [32, 64, 96, 128, 160]


def test_the_callback_refuses_what_is_no_run(sb3):
    with pytest.raises(TypeError, match=r"rollbook\.init"):
        rollbook.compat.sb3.Callback("run")


def test_atari_lives_are_episodes_and_scores_are_whole_games(sb3, require_module, store):
    gym.register_envs(require_module("ale_py"))
    monitor = sb3.Monitor(gym.make("ALE/Breakout-v5"))
    tap = Tap(sb3.ClipRewardEnv(sb3.EpisodicLifeEnv(monitor)))
    with rollbook.init(url=store, strict=True) as run:
        envs, rng = run.wrap(sb3.DummyVecEnv([lambda: tap])), np.random.default_rng(0)
        envs.seed(0)
        envs.reset()
        while len(monitor.get_episode_rewards()) < 2:
            envs.step(rng.integers(4, size=1))
        summary = rollbook.recorder_of(envs).summary()
    assert assert_equals_taps(stored(store), [tap.noted]) == 10
    first, second = monitor.get_episode_rewards()
    assert stored(store).episodes()["raw_reward"].to_pylist() == [None] * 4 + [first] + [None] * 4 + [second]
    assert summary.reward == (first + second) / 2


def test_the_ppo_example_stores_training_evaluations_and_losses(sb3):
    _, run = run_example("sb3_ppo.py")
    assert run.steps(phase="train", columns=["t"]).num_rows == 4096
    evaluations = run.episodes(phase="eval")
    assert evaluations["step"].to_pylist() == [2048] * 3 + [4096] * 3
    means = np.reshape(evaluations["raw_reward"].to_pylist(), (2, 3)).mean(axis=1)
    assert run.metrics(name="eval/mean_reward")["value"].to_pylist() == pytest.approx(means)
    assert run.metrics(name="train/loss").num_rows == 3


@pytest.mark.parametrize("where", ["outside", "each env"])
def test_the_callback_attaches_the_values_and_log_probs_of_ppos_buffer_and_changes_nothing(sb3, store, where):
    from rollbook.compat.sb3 import Callback

    bare = ppo(sb3, cartpoles(sb3)).learn(128)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(cartpoles(sb3)) if where == "outside" else cartpoles(sb3, wrapper_class=run.wrap)
        saver = sb3.CheckpointCallback(40, "checkpoints")
        model = ppo(sb3, envs).learn(128, callback=[Callback(run), saver])
    assert (model.policy.parameters_to_vector() == bare.policy.parameters_to_vector()).all()
    assert not model.policy._forward_hooks
    rows = stored(store).steps().to_pylist()
    lanes = sorted({(row["stream"], row["lane"]) for row in rows})
    extras = [row["extras"] for lane in lanes for row in rows if (row["stream"], row["lane"]) == lane]
    buffer = model.rollout_buffer  # which training has flattened, lane after lane
    assert [one["value"] for one in extras] == buffer.values.ravel().tolist()
    assert [one["log_prob"] for one in extras] == buffer.log_probs.ravel().tolist()


def test_seeds_and_reset_infos_are_found_beneath_another_runs_wrapper(sb3, store):
    with rollbook.init(id="inner", url=store) as inner, rollbook.init(id="outer", url=store) as outer:
        lakes = sb3.make_vec_env("FrozenLake-v1", 2, seed=3, env_kwargs={"max_episode_steps": 1})
        envs = outer.wrap(inner.wrap(sb3.VecCheckNan(lakes)))
        envs.reset()
        for _ in range(2):
            envs.step(np.zeros(2, int))
    found = rollbook.open(store).run("outer").episodes()
    assert found["seed"].to_pylist() == [3, 4, None, None]
    assert found["reset_info"].to_pylist() == ['{"prob":1}'] * 4

"""TorchRL's envs and collectors, against a tap beneath them."""

import copy
import multiprocessing
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.episode_files import assert_as_tapped, stored_episodes, tapped_cartpole, tapped_episodes

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")


@pytest.fixture(scope="module")
def torch(require_module):
    return require_module("torch")


@pytest.fixture(scope="module")
def envs(require_module):
    return require_module("torchrl.envs")


@pytest.fixture(scope="module")
def collectors(require_module):
    return require_module("torchrl.collectors")


@pytest.fixture(scope="module")
def made(envs, require_module):
    return require_module("support.torchrl_envs")


@pytest.fixture(autouse=True)
def _forks():
    """A spawned worker takes seconds to import TorchRL, so only one test has one."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def scores(stored):
    """Whether a stream with steps is marked as transformed, and the raw reward of each complete episode."""
    episodes = stored.episodes(outcome="terminated")
    streams = [row for batch in stored.scan("streams") for row in batch.to_pylist()]
    is_marked = any(row["transformed"] for row in streams if row["stream"] in episodes["stream"].to_pylist())
    return is_marked, episodes["raw_reward"].to_pylist()


@pytest.fixture
def arranged(envs, made, run, tap):
    plain, recorded = partial(made.cartpole, tap), partial(made.cartpole, tap, run)

    def counted(env):
        return envs.TransformedEnv(env, envs.Compose(envs.RewardSum(), envs.StepCounter(), envs.InitTracker()))

    return {
        "single": recorded,
        "transforms beneath": lambda: run.wrap(counted(plain())),
        "transforms above": lambda: counted(recorded()),
        "serial": lambda: run.wrap(envs.SerialEnv(3, plain)),
        "in serial": lambda: envs.SerialEnv(3, recorded),
        "serial of serials": lambda: run.wrap(envs.SerialEnv(2, partial(envs.SerialEnv, 2, plain))),
        "parallel": lambda: run.wrap(envs.ParallelEnv(2, lambda: counted(plain()))),
        "parallel without buffers": lambda: run.wrap(envs.ParallelEnv(2, plain, use_buffers=False)),
        "transforms above parallel": lambda: counted(run.wrap(envs.ParallelEnv(2, plain))),
        "in parallel": lambda: envs.ParallelEnv(2, envs.EnvCreator(recorded)),
    }


@pytest.mark.parametrize(
    "arrangement",
    [
        "single",
        "transforms beneath",
        "transforms above",
        "serial",
        "in serial",
        "serial of serials",
        "parallel",
        "parallel without buffers",
        "transforms above parallel",
        "in parallel",
    ],
)
def test_rollouts_are_stored_as_the_tap_saw_them(arrangement, arranged, envs, torch, read, tap):
    torch.manual_seed(0)
    env = arranged[arrangement]()
    env.set_seed(0)
    if arrangement != "in parallel":  # a worker cannot know why it is stepped
        envs.check_env_specs(env)
    steps = env.rollout(30).numel() + env.rollout(45, break_when_any_done=False).numel()
    env.close()

    stored = read()
    assert_as_tapped(stored, tap, steps)
    assert {row["env_id"] for batch in stored.scan("streams") for row in batch.to_pylist()} == {"CartPole-v1"}


def test_paused_lanes_and_partial_resets_touch_only_their_own_lanes(envs, made, torch, run, read, tap):
    torch.manual_seed(0)
    env = run.wrap(envs.SerialEnv(3, partial(made.cartpole, tap)))
    env.set_seed(0)
    env.rollout(30, break_when_all_done=True)
    lengths = [len(episode["reward"]) for episode in tapped_episodes(tap)]
    assert len(set(lengths)) > 1

    data = env.reset()
    for t in range(25):
        _, data = env.step_and_maybe_reset(env.rand_action(data))
        if t == 2:
            data = env.reset(data.set("_reset", torch.tensor([[False], [True], [False]])))
    env.close()

    stored = read()
    assert_as_tapped(stored, tap, sum(lengths) + 75)
    assert stored.episodes(outcome="interrupted", lane=1)["length"][0].as_py() == 3


def test_a_gymnasium_vector_env_beneath_keeps_its_last_observations(envs, run, read, tap):
    lanes = gym.vector.SyncVectorEnv([partial(tapped_cartpole, tap)] * 2, autoreset_mode="SameStep")
    env = run.wrap(envs.GymWrapper(lanes, categorical_action_encoding=True))
    env.set_seed(0)
    env.rollout(40, break_when_any_done=False)
    env.close()

    stored = read()
    finals = [row["obs"] for batch in stored.scan("finals") for row in batch.to_pylist()]
    finals = [obs["observation"] if isinstance(obs, dict) else obs for obs in finals]
    ends = [episode["obs"][-1] for episode in tapped_episodes(tap)]
    assert len(ends) >= 4
    assert all(end in finals for end in ends)
    assert stored.steps().num_rows == 80


def train(torch, collector, network, evaluate):
    """A policy gradient on the steps that keep the pole up. Returns the count of steps at each evaluation."""
    optimizer, frames, marks = torch.optim.Adam(network.parameters(), 0.01), 0, []
    for batch in collector:
        chosen = torch.distributions.Categorical(logits=network(batch["observation"])).log_prob(batch["action"])
        optimizer.zero_grad()
        (chosen * batch["next", "terminated"].squeeze(-1)).mean().backward()
        optimizer.step()
        collector.update_policy_weights_()
        frames += batch.numel()
        marks.append(frames)
        evaluate()
    collector.shutdown()
    return marks


@pytest.fixture
def new_policy(torch, require_module):
    def new_policy():
        torch.manual_seed(0)
        network = torch.nn.Linear(4, 2)
        module = require_module("tensordict.nn").TensorDictModule(network, ["observation"], ["logits"])
        actor = require_module("torchrl.modules").ProbabilisticActor
        return network, actor(module, in_keys=["logits"], distribution_class=torch.distributions.Categorical)

    return new_policy


@pytest.mark.parametrize("kind", ["parallel env", "sync workers"])
def test_a_training_is_stored_exactly_and_is_the_same_without_rollbook(
    kind, envs, collectors, made, torch, new_policy, run, read, tmp_path
):
    def trained(run, tap):
        network, policy = new_policy()
        wrap = (lambda env, **_: env) if run is None else run.wrap
        sizes = {"frames_per_batch": 60, "total_frames": 180}
        if kind == "parallel env":
            collector = collectors.Collector(wrap(envs.ParallelEnv(2, partial(made.cartpole, tap))), policy, **sizes)
        else:
            collector = collectors.MultiSyncCollector([partial(made.cartpole, tap, run)] * 2, policy, **sizes)
        collector.set_seed(0)
        collector.reset()  # seeding has reset the envs, and the collector would act on the observations from before
        test = wrap(made.cartpole(tmp_path / "eval"), phase="eval")
        test.set_seed(1)
        marks = train(torch, collector, network, lambda: test.rollout(30, policy))
        return marks, network.weight.tolist(), torch.get_rng_state().tolist()

    marks, *result = trained(run, tmp_path / "tap")
    stored = read()
    assert stored_episodes(stored) == tapped_episodes(tmp_path / "tap")
    assert stored_episodes(stored, "eval") == tapped_episodes(tmp_path / "eval")
    assert stored.steps(phase="train").num_rows == max(stored.episodes(phase="train")["step"].to_pylist()) == 180
    assert stored.episodes(phase="eval")["step"].to_pylist() == marks == [60, 120, 180]
    assert stored.dropped == {}
    assert list(trained(None, tmp_path / "bare")[1:]) == result
    assert tapped_episodes(tmp_path / "bare") == tapped_episodes(tmp_path / "tap")


def test_asynchronous_workers_lose_nothing_at_shutdown(collectors, made, torch, new_policy, run, read, tap):
    network, policy = new_policy()
    makers = [partial(made.cartpole, tap, run)] * 2
    collector = collectors.MultiAsyncCollector(makers, policy, frames_per_batch=40, total_frames=160)
    collector.set_seed(0)
    train(torch, collector, network, lambda: None)

    stored = read()
    steps = stored.steps().num_rows
    assert steps in (160, 200, 240)  # each worker may have collected a batch that nobody took
    assert_as_tapped(stored, tap, steps)


@pytest.mark.parametrize("kind", ["Corridor", "SlowToClose"])
def test_a_worker_that_is_killed_or_never_closes_its_env_loses_nothing(kind, collectors, made, run, read):
    collector = collectors.MultiSyncCollector([lambda: run.wrap(getattr(made, kind)())] * 2, frames_per_batch=16)
    next(iter(collector))
    collector.shutdown(timeout=4)

    stored = read()
    assert stored.episodes()["total_reward"].to_pylist() == [12.0] * 4
    assert stored.dropped == {}


def test_a_spawned_worker_records_and_an_env_creators_trial_step_does_not(envs, made, run, read, tap):
    env = envs.ParallelEnv(1, envs.EnvCreator(partial(made.cartpole, tap, run)), mp_start_method="spawn")
    env.rollout(30, break_when_any_done=False)
    env.close()
    assert_as_tapped(read(), tap, 30)


@pytest.mark.parametrize("option", [{"compact_obs": True}, {"max_frames_per_traj": 100}])
def test_a_collectors_options_do_not_change_the_record(option, envs, collectors, made, run, read, tap):
    env = run.wrap(envs.ParallelEnv(2, partial(made.cartpole, tap)))
    collector = collectors.Collector(env, frames_per_batch=50, total_frames=50, **option)
    list(collector)
    collector.shutdown()
    assert_as_tapped(read(), tap, 50)


def test_a_compiled_env_is_recorded(made, run, read, tap):
    env = run.wrap(made.cartpole(tap)).compile(warmup=1000)
    env.rollout(40, break_when_any_done=False)
    assert_as_tapped(read(), tap, 40)


CHANGERS = {
    "RewardScaling": lambda envs, made: envs.RewardScaling(0.0, 0.5),
    "RewardClipping": lambda envs, made: envs.RewardClipping(-1, 1),
    "VecNormV2": lambda envs, made: envs.VecNormV2(["reward"], ["reward"]),
    "VecNorm": lambda envs, made: envs.VecNorm(["reward"]),
    "SignTransform": lambda envs, made: envs.SignTransform(["reward"]),
    "Halve": lambda envs, made: made.Halve(),
    "_CallableTransform": lambda envs, made: lambda data: data.apply(lambda value: value),
}


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("name", CHANGERS)
def test_a_changed_reward_is_marked_unless_a_sum_beneath_has_the_raw_one(name, is_batched, envs, made, store):
    def scored(*order):
        def make():
            parts = [envs.RewardSum() if part == "sum" else CHANGERS[name](envs, made) for part in order]
            return envs.TransformedEnv(made.Corridor(), envs.Compose(*parts))

        with rollbook.init("torchrl", url=str(store)) as run:
            run.wrap(envs.SerialEnv(1, make) if is_batched else make()).rollout(8, break_when_any_done=False)
        return scores(rollbook.open(store).run(run.id))

    assert scored("sum", "change") == (False, [12.0, 12.0])
    with pytest.warns(rollbook.RollbookWarning, match=f"{name} may change the rewards.*RewardSum"):
        assert scored("change", "sum") == (True, [None, None])


def test_the_raw_sum_comes_from_the_workers_of_a_parallel_env(envs, made, run, read):
    env = run.wrap(envs.ParallelEnv(2, partial(made.scaled, True)))
    env.rollout(8, break_when_any_done=False)
    env.close()
    stored = read()
    assert scores(stored) == (False, [12.0] * 4)
    assert stored.episodes()["total_reward"].to_pylist() == [6.0] * 4


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_gymnasium_wrapper_that_changes_rewards_is_found(is_batched, envs, run):
    def make():
        monitored = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
        return envs.GymWrapper(gym.wrappers.NormalizeReward(monitored))

    with pytest.warns(rollbook.RollbookWarning, match="NormalizeReward may change the rewards"):
        run.wrap(envs.SerialEnv(2, make) if is_batched else make())


def test_raw_reward_names_a_key_of_the_tensordict(envs, made, run, read):
    keep = envs.RenameTransform(["reward"], ["pay"], create_copy=True)
    env = envs.TransformedEnv(made.Corridor(), envs.Compose(keep, made.Halve()))
    run.wrap(env, raw_reward="pay").rollout(4)
    assert scores(read()) == (False, [12.0])


def test_a_transform_that_is_added_after_wrap_is_noticed(envs, made, run, read):
    env = run.wrap(envs.TransformedEnv(made.Corridor(), envs.StepCounter()))
    env.append_transform(envs.RewardScaling(0.0, 0.5))
    with pytest.warns(rollbook.RollbookWarning, match="RewardScaling may change the rewards"):
        env.rollout(4)
    assert scores(read()) == (True, [None])


def test_counters_are_infos_and_a_step_counters_limit_is_a_truncation(envs, made, run, read):
    counters = envs.Compose(envs.RewardSum(), envs.StepCounter(3), envs.DoubleToFloat())
    run.wrap(envs.TransformedEnv(made.Corridor(), counters)).rollout(9)
    stored = read()
    assert stored.episodes()["outcome"].to_pylist() == ["truncated"]
    assert stored.steps()["obs"].to_pylist() == [[0.0], [1.0], [2.0]]
    assert stored.steps()["info"].to_pylist()[-1] == {"episode_reward": 9.0, "step_count": 3}


def test_statistics_for_a_normaliser_above_are_gathered_unrecorded(envs, made, run, read):
    env = envs.TransformedEnv(run.wrap(made.Corridor()), envs.ObservationNorm(in_keys=["place"]))
    env.transform.init_stats(8)
    env.rollout(4)
    assert read().episodes(columns=["length", "step"]).to_pylist() == [{"length": 4, "step": 4}]


def test_a_normaliser_beneath_must_have_its_statistics_first(envs, made, run, read, tap):
    env = envs.TransformedEnv(made.cartpole(tap), envs.ObservationNorm(in_keys=["observation"]))
    with pytest.raises(ValueError, match="as by init_stats"):
        run.wrap(env)
    env.transform.init_stats(30)
    env = run.wrap(env)
    data = env.rollout(5)
    assert np.array_equal(read().rollout(0).arrays()["obs"], data["observation"].numpy())


def test_the_env_keeps_its_class_state_and_attributes(envs, made, run):
    inner = envs.TransformedEnv(made.Corridor(), envs.ObservationNorm(1.0, 2.0, in_keys=["place"]))
    env = run.wrap(inner)
    env.note = "set on both"
    assert isinstance(env, envs.TransformedEnv)
    assert (env.transform, inner.note) == (inner.transform, "set on both")
    assert env.state_dict().keys() == inner.state_dict().keys() == {"loc", "scale", "standard_normal"}
    with pytest.warns(rollbook.RollbookWarning, match="state_dict lacks the ObservationNorm"):
        envs.TransformedEnv(env, envs.StepCounter())


def test_a_pickled_env_records_and_a_copy_does_not(envs, made, run, read):
    env = run.wrap(envs.TransformedEnv(made.Corridor(), envs.StepCounter()))
    for other in (pickle.loads(pickle.dumps(env)), copy.deepcopy(env), copy.copy(env)):
        assert other.rollout(9).numel() == 4
    assert read().steps().num_rows == 4


def test_steps_that_cannot_be_followed_are_counted(envs, made, run, read):
    env = run.wrap(envs.SerialEnv(2, made.Corridor))
    data = env.reset()
    with pytest.warns(rollbook.RollbookWarning, match="a view of some of its workers"):
        env[0].rollout(2)
    env.rand_step(data)
    env.rollout(4)
    stored = read()
    assert (stored.dropped, stored.episodes()["length"].to_pylist()) == ({"steps": 4}, [4, 4])


def test_the_recorder_is_found_and_a_second_wrap_is_refused(envs, made, run):
    env = run.wrap(made.Corridor())
    above = envs.TransformedEnv(env, envs.StepCounter())
    above.rollout(4)
    assert rollbook.recorder_of(above) is rollbook.recorder_of(env)
    assert rollbook.recorder_of(above).summary().reward == 12
    in_workers = envs.ParallelEnv(2, lambda: run.wrap(made.Corridor()))
    beneath = envs.GymWrapper(run.wrap(gym.make("CartPole-v1")))
    for recorded in (env, above, in_workers, beneath):
        with pytest.raises(ValueError, match="wrap it once"):
            run.wrap(recorded)
    assert in_workers.is_closed  # looking at it has started no workers


def test_envs_that_cannot_be_recorded_rightly_are_refused_with_the_remedy(envs, made, run):
    with pytest.raises(TypeError, match=r"groups of agents.*agent_recorder"):
        run.wrap(made.Corridor(group="agents"))
    with pytest.raises(TypeError, match=r"its reward \(3, 1\).*agents="):
        run.wrap(made.Corridor(reward_shape=(3, 1)))
    with pytest.raises(ValueError, match="leave out autoreset="):
        run.wrap(made.Corridor(), autoreset="same_step")
    pool = envs.AsyncEnvPool([made.Corridor] * 2, backend="threading")
    with pytest.raises(TypeError, match="wrap each env in the function that makes it"):
        run.wrap(pool)
    pool.close()

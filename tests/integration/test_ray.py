"""`to_ray`, the example with actors, and RLlib's reader, on one Ray cluster of two nodes.

Ray listens on every interface and looks up a public address, so these run only where loopback is the only network.
"""

import os
import re
import shutil
import signal
import tempfile
from types import SimpleNamespace

import duckdb
import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rollbook
from rollbook.analysis import to_ray
from rollbook_service import cli
from support.examples import run_example
from support.minio import KEY, SECRET
from support.playing import SpacesEnv, assert_same, record_play

pytestmark = pytest.mark.timeout(600)
ONE_ACTOR = {"concurrency": 1, "num_cpus": 0}


@pytest.fixture(scope="module")
def ray(require_module, loopback_only):
    """Ray, connected to two nodes of one CPU each."""
    # Not pytest's folder, which is too deep for the name of a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in [name for name in os.environ if name.startswith(("ROLLBOOK_", "AWS_", "RAY_"))]:
            patch.delenv(name)
        settings = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "ROLLBOOK_SPOOL": f"{folder}/spool"}
        settings |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        for name, value in settings.items():
            patch.setenv(name, value)
        on_sigterm, ray = signal.getsignal(signal.SIGTERM), require_module("ray")
        cluster = require_module("ray.cluster_utils").Cluster(shutdown_at_exit=False)
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, object_store_memory=200 * 2**20, include_dashboard=False)
            patch.setenv("RAY_ADDRESS", cluster.address)
            ray.init(log_to_driver=False)
            require_module("ray.data").DataContext.get_current().enable_progress_bars = False
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()
            signal.signal(signal.SIGTERM, on_sigterm)


def collected(dataset):
    return pa.concat_tables(dataset.iter_batches(batch_format="pyarrow", batch_size=None))


def values(dataset, column):
    return sorted(collected(dataset)[column].to_pylist())


def play(run, rewards, obs=0, **info):
    recorder = run.recorder()
    for reward in rewards:
        recorder.reset(obs)
        recorder.step(1, obs, reward, True, info=info)
    return recorder


# First, since its job displaces the warm workers that the others share.
def test_the_examples_actors_record_one_run_and_its_reduction_equals_duckdbs(ray):
    printed, run = run_example("ray_actors.py")
    episodes = run.episodes()
    assert (episodes.num_rows, len(episodes["writer"].unique())) == (200, 2)
    clock = sorted(episodes["step"].to_pylist())
    assert clock[-1] == sum(episodes["length"].to_pylist())
    assert values(to_ray(rollbook.open(), "episodes", columns=["step"]), "step") == clock
    expected = duckdb.sql(
        "select action, count(*), avg(obs[3]) from 'rollbook-data/cartpole/steps/**/*.parquet' group by 1 order by 1"
    ).fetchall()
    found = re.findall(r"action (\d): (\d+) steps, at a mean tilt of (\S+)", printed)
    np.testing.assert_allclose(np.array(found, float), expected, rtol=0, atol=1e-9)


def test_a_reduction_on_two_nodes_equals_duckdbs_on_the_same_files(ray, store):
    rng = np.random.default_rng(0)
    for seed in range(8):
        with rollbook.init("p", id=f"run-{seed % 2}", url=store) as run:
            recorder = run.vector_recorder(8, phase="eval" if seed == 7 else "train")
            recorder.reset(np.zeros((8, 3), np.float32))
            obs, ended = rng.random((2000, 8, 3), np.float32), rng.random((2000, 8)) < 0.05
            rewards = rng.integers(-64, 64, (2000, 8)) / 8  # their sums are exact in any order
            recorder.extend(obs, rng.integers(4, size=(2000, 8)), rewards, ended, last_obs=obs[0])

    def reduced(steps):
        import ray

        sums = steps.group_by(["run", "action"]).aggregate([("reward", "sum"), ([], "count_all")])
        return sums.append_column("node", pa.repeat(ray.get_runtime_context().get_node_id(), len(sums)))

    columns = ["run", "action", "reward"]
    steps = to_ray(rollbook.open(store), "steps", columns=columns, phase="train", episode=slice(10, None))
    assert steps.schema().names == columns
    sums = collected(steps.map_batches(reduced, batch_format="pyarrow", batch_size=None))
    assert set(sums["node"].to_pylist()) == {node["NodeID"] for node in ray.nodes()} and len(ray.nodes()) == 2
    found = sums.group_by(["run", "action"]).aggregate([("reward_sum", "sum"), ("count_all", "sum")])
    expected = duckdb.sql(
        f"select run, action, sum(reward), count(*) from '{store}/p/steps/**/*.parquet' "
        "where phase = 'train' and episode >= 10 group by all order by all"
    ).fetchall()
    assert sorted(tuple(row.values()) for row in found.to_pylist()) == expected and len(expected) == 8


def test_it_has_what_the_reader_has_of_a_live_resumed_run_whose_types_drift(ray, url):
    with rollbook.init(id="a", url=url) as run:
        play(run, [1.0, 2.0, 3.0], obs=7, food=1).annotate(win=True)
        run.save_qtable(np.eye(2), step=1)
    with rollbook.init(id="other", url=url) as run:
        play(run, [9.0], obs=np.zeros(2))
    with rollbook.init(id="a", url=url, resume_step=2) as run:
        play(run, [4.0], obs=0.5, food="none", late=True)
        assert run.flush()
        book = rollbook.open(url)
        steps = collected(to_ray(book, "steps", run="a")).sort_by("reward")
        assert steps.select(["reward", "obs"]).to_pydict() == {"reward": [1, 2, 4], "obs": [7, 7, 0.5]}
        assert steps["info"].to_pylist()[1:] == [
            {"food": 1, "food#text": None, "late": None},
            {"food": None, "food#text": "none", "late": True},
        ]
        assert steps.equals(book.run("a").steps(), check_metadata=True)
        won = collected(to_ray(book, "episodes", superseded=True, win=True))
        assert won.select(["total_reward", "info_sums"]).to_pylist() == [
            {"total_reward": 3, "info_sums": [("food", 1)]}
        ]
        assert values(to_ray(book, "qtables", columns=["values"]), "values") == [[0, 1], [1, 0]]
        with pytest.raises(rollbook.RollbookError, match="Add a filter such as run='a'"):
            to_ray(book, "steps")


def test_workers_read_a_bucket(ray, minio, store):
    for resume_step, rewards in ((None, [1.0, 2.0]), (1, [3.0])):
        with rollbook.init(id="a", url=store, resume_step=resume_step) as run:
            play(run, rewards)
    bucket = minio.bucket()
    pyarrow.fs.copy_files(str(store), bucket.removeprefix("s3://"), destination_filesystem=minio.filesystem())
    shutil.rmtree(store)
    assert values(to_ray(rollbook.open(bucket), "steps"), "reward") == [1, 3]


def test_other_columns_and_row_groups_are_not_read(ray, store):
    for reward in (1.0, 2.0):
        with rollbook.init("p", id="a", url=store) as run:
            play(run, [reward] * int(reward), obs=np.arange(9.0))
    for path in store.glob("p/steps/**/*.parquet"):
        group = pq.read_metadata(path).row_group(0)
        with path.open("r+b") as file:
            for column in map(group.column, range(group.num_columns)):
                if group.num_rows == 1 or column.path_in_schema.startswith("obs"):
                    file.seek(column.dictionary_page_offset or column.data_page_offset)
                    file.write(b"\xff" * column.total_compressed_size)
    book = rollbook.open(store)
    assert values(to_ray(book, "steps", columns=["reward"], episode=1), "reward") == [2]
    with pytest.raises(Exception, match="is damaged"):
        collected(to_ray(book, "steps", columns=["obs"], episode=1))


def test_no_rows_keep_their_columns_and_a_node_without_the_folder_says_so(ray, store):
    with rollbook.init(id="a", url=store) as run:
        play(run, [1.0])
    book = rollbook.open(store)
    for empty in (to_ray(book, "steps", phase="eval"), to_ray(book, "messages"), to_ray(book, "steps", run=[])):
        assert empty.count() == 0 and "episode" in empty.schema().names
    steps = to_ray(book, "steps")
    shutil.rmtree(store)
    with pytest.raises(Exception, match="mount it on every node"):
        steps.take_all()


def transitions(require_module, folder):
    """What RLlib makes of the export before its connectors see it: an episode of one step for each row."""
    offline = require_module("ray.rllib.offline.offline_data")
    config = require_module("ray.rllib.algorithms.bc").BCConfig().offline_data(input_=os.path.abspath(folder))
    batch = offline.OfflineData(config).data.take_batch(1000)
    return offline.OfflinePreLearner._map_to_episodes(SimpleNamespace(config=config), batch)["episodes"]


def test_rllib_reads_the_recorded_transitions(ray, require_module, store):
    played = record_play(store, "a", SpacesEnv(spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Box(-1, 1, (2,))), 4)
    assert cli.run(["export", "a", "--format", "rllib", "--out", "out", "--url", str(store)]) == 0
    found = transitions(require_module, "out")
    assert len(found) == 12 and len({step.id_ for step in found}) == 4
    for number, expected in enumerate(played):
        steps = found[3 * number : 3 * number + 3]
        assert_same([step.get_observations(0) for step in steps], expected["observations"][:-1])
        assert_same([step.get_observations(1) for step in steps], expected["observations"][1:])
        assert_same([step.get_actions(0) for step in steps], expected["actions"])
        assert_same([step.get_rewards(0) for step in steps], expected["rewards"])
        assert_same([step.is_terminated for step in steps], expected["terminations"])
        assert_same([step.is_truncated for step in steps], expected["truncations"])


def test_rllib_flattens_nested_observations_as_it_would_the_envs_own(ray, require_module, store):
    space = spaces.Dict(b=spaces.Box(0, 1, (2, 3)), a=spaces.Tuple([spaces.Box(0, 1, (1,)) for _ in range(11)]))
    (played,) = record_play(store, "a", SpacesEnv(space, spaces.Discrete(2)), 1)
    assert cli.run(["export", "a", "--format", "rllib", "--out", "out", "--url", str(store)]) == 0
    flatten = require_module("ray.rllib.utils.numpy").flatten_inputs_to_1d_tensor
    found = [flatten(step.get_observations(0), batch_axis=False) for step in transitions(require_module, "out")]
    assert_same(found, [flatten(obs, batch_axis=False) for obs in played["observations"][:-1]])


def test_rllib_clones_a_policy_from_the_export(ray, require_module, store, tmp_path, monkeypatch):
    monkeypatch.setattr(require_module("ray.tune.trainable.trainable"), "DEFAULT_STORAGE_PATH", str(tmp_path))
    env = gym.make("CartPole-v1")
    record_play(store, "a", env, 8)
    assert cli.run(["export", "a", "--format", "rllib", "--out", "out", "--url", str(store)]) == 0
    config = (
        require_module("ray.rllib.algorithms.bc")
        .BCConfig()
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .offline_data(input_=os.path.abspath("out"), dataset_num_iters_per_learner=1, map_batches_kwargs=ONE_ACTOR)
        .training(train_batch_size_per_learner=64)
    )
    algorithm = config.build_algo()
    try:
        learned = algorithm.train()["learners"]["default_policy"]
    finally:
        algorithm.stop()
    assert learned["num_module_steps_trained"] >= 64
    assert learned["policy_loss"] == pytest.approx(np.log(2), abs=0.2)  # of guessing one of two actions

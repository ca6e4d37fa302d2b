"""examples/gymnax_scan.py and docs/trainers/jax.md with the real gymnax, against a NumPy tap of the scans' outputs."""

import importlib.util
import os
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import rollbook
from rollbook.analysis import curves
from support.docs import BLOCK, ROOT


@pytest.fixture(scope="module")
def jax(require_module):
    require_module("gymnax")
    jax = require_module("jax")
    jax.config.update("jax_disable_most_optimizations", True)  # they take longer than these short scans do
    yield jax
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="module")
def trained(jax, tmp_path_factory):
    """The example after its `main`, its stored runs, and copies of what its two jitted functions returned."""
    spec = importlib.util.spec_from_file_location("gymnax_scan", ROOT / "examples/gymnax_scan.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    folder, trainings, tests = tmp_path_factory.mktemp("gymnax"), [], []

    def tapped(function, outputs):
        def call(learners):
            returned = function(learners)
            outputs.append(copied(jax, returned))
            return returned

        return call

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", rollbook.RollbookWarning)
        for name in [name for name in os.environ if name.startswith("ROLLBOOK_")]:
            patch.delenv(name)
        patch.setenv("ROLLBOOK_SPOOL", str(folder / "spool"))
        patch.chdir(folder)
        patch.setattr(example, "train", tapped(example.train, trainings))
        patch.setattr(example, "evaluate", tapped(example.evaluate, tests))
        example.main()
    runs = sorted(rollbook.open(folder / "rollbook-data").runs(), key=lambda run: run.config["seed"])
    assert [(run.state, run.dropped, run.group) for run in runs] == [("finished", {}, "gradient")] * 3
    return SimpleNamespace(example=example, runs=runs, trainings=trainings, tests=tests)


def copied(jax, tree):
    def copy(leaf):
        return np.array(jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf)

    return jax.tree.map(copy, tree)


def joined(jax, blocks, seed):
    """One seed's blocks as one."""
    return jax.tree.map(lambda *leaves: np.concatenate([leaf[seed] for leaf in leaves]), *blocks)


def ended_episodes(block):
    """The lane and the steps of each episode that ended, in order of lane and time."""
    for lane, ends in enumerate((block["terminated"] | block["truncated"]).T):
        stops = (np.flatnonzero(ends) + 1).tolist()
        for first, stop in zip([0, *stops], stops, strict=False):
            yield lane, slice(first, stop)


def assert_stored(run, block, scale):
    """Every step, and every ended episode with its last observation, is the block's."""
    length, lanes = block["reward"].shape
    rows = run.steps(phase="train").sort_by([(name, "ascending") for name in ("lane", "episode", "t")])
    for name in ("obs", "action", "reward", "terminated", "truncated"):
        given = block[name].swapaxes(0, 1).reshape(length * lanes, -1)
        np.testing.assert_array_equal(np.array(rows[name].to_pylist()).reshape(given.shape), given)

    ended = {"phase": "train", "outcome": ["terminated", "truncated"]}
    stored = sorted(
        zip(run.episodes(**ended).to_pylist(), run.rollouts(**ended), strict=True), key=lambda s: s[0]["lane"]
    )
    assert stored
    for (episode, rollout), (lane, span) in zip(stored, ended_episodes(block), strict=True):
        rewards, last = block["reward"][span, lane].astype(float), (span.stop - 1, lane)
        assert (episode["lane"], episode["length"], episode["raw_length"]) == (lane, len(rewards), len(rewards))
        assert (episode["total_reward"], episode["step"]) == (np.cumsum(rewards)[-1], span.stop * lanes)
        assert episode["raw_reward"] == block["info"]["returned_episode_returns"][last]
        assert episode["raw_reward"] == pytest.approx(rewards.sum() / scale, rel=1e-4)
        assert episode["outcome"] == ("terminated" if block["terminated"][last] else "truncated")
        np.testing.assert_array_equal(rollout.arrays()["next_obs"][-1], block["final_obs"][last], strict=True)


@pytest.mark.parametrize("seed", range(3))
def test_each_seeds_run_has_its_steps_and_true_scores(jax, trained, seed):
    block = joined(jax, [block for _, block, *_ in trained.trainings], seed)
    assert block["terminated"].any() and (block["truncated"] & ~block["terminated"]).any()
    assert_stored(trained.runs[seed], block, trained.example.REWARD_SCALE)


def test_it_learns_and_its_curves_end_at_its_own_count_of_steps(trained):
    learners, *_ = trained.trainings[-1]
    for run, count in zip(trained.runs, learners["step"], strict=True):
        assert run.steps(phase="train").num_rows == max(run.episodes(phase="train")["step"].to_pylist()) == count
        assert curves([run], metric="loss")["step"][-1].as_py() == count
        assert curves([run], phase="eval")["step"][-1].as_py() == count
        first, *_, last = curves([run], bins=12).to_pylist()
        assert last["step"] == max(run.episodes(phase="train", outcome=["terminated", "truncated"])["step"].to_pylist())
        assert first["value"] < 80 and last["value"] > 150


def test_losses_lie_at_the_steps_of_their_updates(jax, trained):
    for seed, run in enumerate(trained.runs):
        losses, counts = joined(jax, [outputs[2:] for outputs in trained.trainings], seed)
        for name in ("loss", "entropy"):
            stored = run.metrics(name=name, columns=["step", "value"]).to_pydict()
            assert stored == {"step": counts.tolist(), "value": losses[name].tolist()}


def test_evaluations_have_one_episode_of_each_lane_at_their_training_step(jax, trained):
    for seed, run in enumerate(trained.runs):
        expected = [
            (learners["step"][seed], lane, span.stop)
            for (learners, *_), block in zip(trained.trainings, trained.tests, strict=True)
            for lane, span in ended_episodes(joined(jax, [block], seed))
            if span.start == 0
        ]
        stored = run.episodes(phase="eval").to_pylist()
        assert len(stored) == trained.example.BLOCKS * trained.example.LANES
        assert sorted((row["step"], row["lane"], row["raw_reward"]) for row in stored) == expected


def test_it_gives_the_same_results_without_rollbook(jax, trained):
    learners = trained.example.start(jax.numpy.array(trained.example.SEEDS))
    for recorded in trained.trainings:
        outputs = trained.example.train(learners)
        jax.tree.map(np.testing.assert_array_equal, copied(jax, outputs), recorded)
        learners = outputs[0]


@pytest.mark.filterwarnings("error::rollbook.RollbookWarning")
def test_the_pages_example_stores_its_scan_and_so_does_an_info_that_is_passed_whole(jax):
    ((_, _, source),) = BLOCK.findall((ROOT / "docs/trainers/jax.md").read_text())
    page = {}
    exec(source, page)
    _, (*steps, info) = jax.lax.scan(page["step"], page["first"], jax.random.split(jax.random.key(1), 256))
    with rollbook.init("whole") as whole:
        whole.vector_recorder(8).extend(*steps, last_obs=page["last_obs"], info=info)

    block = dict(zip(("obs", "action", "reward", "terminated", "truncated"), steps, strict=True))
    block = copied(jax, block | {"info": info, "final_obs": info["final_observation"]})
    for run in (page["run"], whole):
        assert_stored(rollbook.open().run(run.id), block, 0.1)

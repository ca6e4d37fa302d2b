"""The recipe of docs/trainers/hydra.md, run as the page gives it."""

import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from rollbook.analysis import compare
from support.docs import BLOCK, ROOT

BLOCKS = {language: source for _, language, source in BLOCK.findall((ROOT / "docs/trainers/hydra.md").read_text())}


@pytest.fixture
def train(require_module):
    require_module("hydra")
    Path("train.py").write_text(BLOCKS["python"])
    Path("config.yaml").write_text(BLOCKS["yaml"])
    return lambda *arguments: subprocess.run(
        [sys.executable, "train.py", *arguments], capture_output=True, text=True, timeout=100
    )


def lengths_without_rollbook(seed, steps, noise):
    env, rng, lengths = gym.make("CartPole-v1"), np.random.default_rng(seed), [0]
    obs, _ = env.reset(seed=seed)
    for _ in range(steps):
        obs, _, *flags, _ = env.step(rng.integers(2) if rng.random() < noise else int(obs[2] + obs[3] > 0))
        lengths[-1] += 1
        if any(flags):
            obs, _ = env.reset()
            lengths.append(0)
    return [length for length in lengths if length]


def test_a_sweep_that_changes_directory_fills_one_store_with_seeds_as_groups(train):
    done = train(*shlex.split(BLOCKS["sh"])[2:], "hydra.job.chdir=true")
    assert done.returncode == 0 and "rollbook:" not in done.stderr, done.stderr
    assert len(list(Path("multirun").rglob("overrides.yaml"))) == 6
    assert list(Path().rglob("rollbook-data")) == [Path("rollbook-data")]
    runs = rollbook.open().runs()
    assert [(run.group, run.state, run.config) for run in runs] == [
        (f"noise={noise}", "finished", {"seed": seed, "steps": 2000, "noise": noise})
        for noise in (0.4, 0.9)
        for seed in range(3)
    ]
    for run in runs:
        episodes = run.episodes()
        assert episodes["total_reward"].to_pylist() == lengths_without_rollbook(**run.config)
        assert episodes["step"][-1].as_py() == run.steps().num_rows == 2000
    means = {row["group"]: row for row in compare(runs, last=0.5).to_pylist() if row["stat"] == "mean"}
    assert [row["n_runs"] for row in means.values()] == [3, 3]
    assert means["noise=0.4"]["value"] > means["noise=0.9"]["value"]


def test_only_the_job_that_raises_reads_failed(train):
    done = train("--multirun", "noise=0.1,loud,0.2")
    assert done.returncode == 1 and "TypeError" in done.stderr
    states = [(run.config["noise"], run.state) for run in rollbook.open().runs()]
    assert states == [(0.1, "finished"), ("loud", "failed"), (0.2, "finished")]


def test_a_single_job_goes_to_the_server_that_the_variable_names(train, server, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_URL", server.url)
    assert train("hydra.job.chdir=true").returncode == 0
    assert [(run.group, run.state) for run in rollbook.open(server.url).runs()] == [("default", "finished")]
    assert not list(Path().rglob("rollbook-data"))

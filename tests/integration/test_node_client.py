"""The Node client of examples/node, installed as a user would, against a real server."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rollbook
from rollbook.analysis import curves

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.package_index, pytest.mark.timeout(300)]

REPLAY = """
import { readFileSync } from "node:fs";
import { init } from "./rollbook.js";

const { episodes, failed } = JSON.parse(readFileSync(0, "utf8"));
const run = await init({ project: "replay", group: "ü" });
await Promise.all(episodes.map(({ steps, final }) => run.episode(steps, final)));
await run.finish({ failed });
"""


@pytest.fixture(scope="module")
def node(require_program, tmp_path_factory):
    """Runs a script in an installed copy of the example, with settings as variables."""
    program, clone = require_program("node"), tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "protos", clone / "protos")
    folder = shutil.copytree(ROOT / "examples/node", clone / "examples/node", ignore=lambda *_: ["node_modules"])
    install = [require_program("npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    done = subprocess.run(install, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder / "replay.js").write_text(REPLAY)

    def run(script, given=None, **settings):
        options = {"env": os.environ | settings, "input": json.dumps(given), "timeout": 100}
        return subprocess.run([program, folder / script], capture_output=True, text=True, **options)

    return run


def test_the_example_stores_a_finished_run_that_verifies_and_has_a_curve(node, server, command):
    done = node("corridor.js", ROLLBOOK_URL=server.url)
    assert (done.returncode, done.stderr) == (0, "")
    (run,) = rollbook.open(server.url).runs()
    assert (run.name, run.state, run.dropped, run.config["cells"]) == ("node", "finished", {}, 8)
    assert command("verify", "--url", server.url)[0] == 0

    episodes = run.episodes().to_pylist()
    assert len(episodes) == 60 and {episode["outcome"] for episode in episodes} == {"terminated", "truncated"}
    for episode, rollout in zip(episodes, run.rollouts(), strict=True):
        arrays = rollout.arrays()
        moved = np.maximum(0, arrays["obs"][:, 0] + 2 * arrays["action"] - 1)
        np.testing.assert_array_equal(arrays["next_obs"], np.c_[moved, 1 + np.arange(episode["length"])])
        np.testing.assert_array_equal(arrays["reward"], np.where(moved == 7, 1, -0.1))
        assert episode["total_reward"] == np.cumsum(arrays["reward"])[-1]

    clock = np.cumsum([episode["length"] for episode in episodes]).tolist()
    assert run.metrics()["step"].to_pylist() == [episode["step"] for episode in episodes] == clock
    curve = curves([run], bins=5).to_pylist()
    assert curve[-1]["step"] == clock[-1] == run.steps().num_rows
    assert curve[0]["value"] < curve[-1]["value"] == pytest.approx(1 - 6 * 0.1)


def played(rng, length, flag):
    steps = [
        {"obs": rng.normal(size=3).tolist(), "action": int(rng.integers(-(2**52), 2**52)), "reward": rng.normal()}
        | {name: name == flag and t == length - 1 for name in ("terminated", "truncated")}
        for t in range(length)
    ]
    return {"steps": steps, "final": rng.normal(size=3).tolist()}


@pytest.mark.parametrize("state", ["finished", "failed"])
def test_rollouts_come_back_exactly(node, server, command, state):
    rng, outcomes = np.random.default_rng(0), {1: "terminated", 2000: "truncated", 9: "interrupted"}
    episodes = [played(rng, length, outcome) for length, outcome in outcomes.items()]
    done = node("replay.js", {"episodes": episodes, "failed": state == "failed"}, ROLLBOOK_URL=server.url)
    assert done.returncode == 0, done.stderr
    (run,) = rollbook.open(server.url).runs()
    assert (run.state, run.group, run.episodes()["outcome"].to_pylist()) == (state, "ü", list(outcomes.values()))
    assert command("verify", "--url", server.url)[0] == 0
    for episode, rollout in zip(episodes, run.rollouts(), strict=True):
        arrays = rollout.arrays()
        for name in episode["steps"][0]:
            np.testing.assert_array_equal(
                arrays[name], np.array([step[name] for step in episode["steps"]]), strict=True
            )
        assert arrays["next_obs"][-1].tolist() == episode["final"]


def test_a_refused_batch_is_an_error_that_gives_the_cause(node, server):
    episode = played(np.random.default_rng(0), 2, "terminated")
    episode["steps"][1]["obs"].pop()
    done = node("replay.js", {"episodes": [episode]}, ROLLBOOK_URL=server.url)
    assert done.returncode == 1 and "the server refused batch 2" in done.stderr and "obs" in done.stderr


def test_it_presents_the_token(node, serve):
    url = serve("--token", "open-sesame").url
    done = node("corridor.js", ROLLBOOK_URL=url)
    assert done.returncode == 1 and "UNAUTHENTICATED" in done.stderr
    assert node("corridor.js", ROLLBOOK_URL=url, ROLLBOOK_TOKEN="open-sesame").returncode == 0
    assert [run.state for run in rollbook.open(url, token="open-sesame").runs()] == ["finished"]

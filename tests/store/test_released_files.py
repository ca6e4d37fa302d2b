"""The files, media, edits, large arrays and starts of format 2 stay readable, from tests/data/format-2-files."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from rollbook_service import cli
from support.exactness import assert_same

DATA = Path(__file__).parents[1] / "data" / "format-2-files"


@pytest.fixture(autouse=True)
def _stored(store, spool):
    shutil.copytree(DATA / "store", store)
    shutil.copytree(DATA / "spool", spool)


def lake_frames():
    env = gym.make("FrozenLake-v1", map_name="8x8", render_mode="rgb_array")
    env.unwrapped.np_random = np.random.default_rng(3)
    env.reset()
    frames = [env.render()]
    for action in (2, 2, 1, 2):
        env.step(action)
        frames.append(env.render())
    return np.stack(frames)


def assert_as_recorded(run):
    labels = (run.name, run.group, list(run.tags), run.notes)
    is_edited = run.id == "parquet"
    assert labels == (
        ("renamed", "regrouped", ["paper"], "Edited.") if is_edited else (run.id, None, ["baseline"], "A note.")
    )
    assert run.config == {"lr": 0.1, "parameters": 4610}

    grids = np.zeros((3, 13, 13, 5), np.float32)
    grids[:, 0, 0, 0], grids[[0, 1, 2], [0, 1, 2], 2, 3] = -0.0, [0.5, 1.5, 2.5]
    wide = np.add.outer(range(3), range(1024)).astype(np.int16)
    large = run.rollout(0, "large")
    assert_same(large.arrays()["obs"], {"grid": grids[:2], "wide": wide[:2]})
    assert_same(large.arrays()["next_obs"], {"grid": grids[1:], "wide": wide[1:]})
    assert large.values("extras") == [{"value": 0.25}, {"value": 0.5}]

    assert np.array_equal(run.rollout(0, "lake").render(), lake_frames())

    assert [(file.name, file.step, file.read()) for file in run.files()] == [("model.pt", 3, b"\x00the weights")]
    histogram, image, text = (media.value for media in run.media())
    assert (histogram.counts.tolist(), histogram.edges.tolist()) == ([1, 2], [0.0, 0.5, 1.0])
    assert (image.array.tolist(), text.text) == ([[0, 255], [7, 9]], "left, then up")


def test_its_parts_and_its_journal_are_read_as_they_are(url):
    for id in ("parquet", "journal"):
        assert_as_recorded(rollbook.open(url).run(id))


def test_its_journal_is_recovered_and_its_spool_is_sent(store, spool):
    assert cli.run(["sync", "--recover", "--url", str(store)]) == 0
    assert [*store.rglob("*.seg"), *spool.iterdir()] == []
    for id in ("parquet", "journal", "spool"):
        assert_as_recorded(rollbook.open(store).run(id))
    assert cli.run(["verify", "--url", str(store)]) == 0

"""Wrote `store` and `spool` beside it, with Rollbook 0.2: `python write.py FOLDER`.

They stand for what users have on their disks, so never write them again. Each run has the rest of format 2: files,
media, edits, large arrays, and what rendering needs.
"""

import contextlib
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollbook


def observation(t):
    grid = np.zeros((13, 13, 5), np.float32)
    grid[t, 2, 3], grid[0, 0, 0] = t + 0.5, -0.0
    return {"grid": grid, "wide": np.arange(1024, dtype=np.int16) + t}


def start(id, **options):
    run = rollbook.init("files", id=id, config={"lr": 0.1}, tags=["baseline"], notes="A note.", strict=True, **options)
    run.config.update({"parameters": 4610})

    large = run.recorder(name="large")
    large.reset(observation(0))
    for t in (1, 2):
        large.attach(value=t / 4)
        large.step(t, observation(t), 1.0, t == 2)

    lake = run.wrap(gym.make("FrozenLake-v1", map_name="8x8", max_episode_steps=4), name="lake")
    lake.unwrapped.np_random = np.random.default_rng(3)
    lake.reset()
    for action in (2, 2, 1, 2):
        lake.step(action)

    run.save(b"\x00the weights", name="model.pt", step=3)
    media = {
        "histogram": rollbook.Histogram.from_bins([1, 2], [0.0, 0.5, 1.0]),
        "image": rollbook.Image(np.array([[0, 255], [7, 9]], np.uint8)),
        "text": rollbook.Text("left, then up"),
    }
    run.log(media, step=4)
    return run


def main(folder):
    socket.gethostname = lambda: "node-1"
    os.environ.update(ROLLBOOK_USER="ada", ROLLBOOK_SPOOL="spool")
    start("parquet", url="store").finish()
    rollbook.open("store").run("parquet").update(name="renamed", group="regrouped", tags=["paper"], notes="Edited.")
    start("spool", mode="offline", url="grpc://rollbook.invalid").finish()
    with start("journal", url="store") as run:
        assert run.flush()
        for name in ("store", "spool"):  # as a `kill -9` would leave them
            shutil.copytree(name, folder / name)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(scratch)
        main(destination)

"""Wrote `store` and `spool` beside it, with Rollbook 0.2: `python write.py FOLDER`.

They stand for what users have on their disks, so never write them again. Each run has all that format 1's has, and a
second `init` with what format 2 adds.
"""

import contextlib
import os
import runpy
import shutil
import socket
import sys
import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollbook
from rollbook_service import cli

start = runpy.run_path(str(Path(__file__).parents[1] / "format-1" / "write.py"))["start"]
PROJECT = "Format 1"  # as `start` names it


def go_on(id, **options):
    run = rollbook.init(PROJECT, id=id, **options)
    timed = run.recorder(name="timed")
    for _ in range(2):
        timed.reset(0)
        for t in range(3):
            timed.step(0, t + 1, 1.0, False)
        timed.reset(0)
        assert run.flush()  # so that the first episode is sent as interrupted, and amended

    arcade = run.recorder(name="arcade", raw_reward="points", game_over="over")
    for points, over in [(50, False), (20, True)]:
        arcade.reset(0)
        arcade.step(0, 1, 1.0, True, info={"points": points, "over": over})

    settled = run.vector_recorder(1, name="settled")
    settled.reset(np.zeros(1))
    assert run.flush()  # so that the stream is sent before its mode is known
    for reward, end in [(1.0, True), (0.0, False), ([1, 2], True)]:
        settled.step(np.zeros(1), np.zeros(1), [reward], np.array([end]), np.array([False]), {})

    scaled = run.wrap(gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), np.sign), name="scaled", phase="eval")
    scaled.reset(seed=0)
    scaled.step(0)

    run.log({"later": 1.0})
    run.save_qtable(np.ones((1, 1)), agent="later")
    return run


def main(folder):
    socket.gethostname = lambda: "node-1"
    os.environ.update(ROLLBOOK_USER="ada", ROLLBOOK_SPOOL="spool")
    warnings.simplefilter("ignore", rollbook.RollbookWarning)
    offline = {"mode": "offline", "url": "grpc://rollbook.invalid"}
    for id, options in [("parquet", {"url": "store"}), ("spool", offline)]:
        start(id, **options).finish()
        go_on(id, **options).finish()
    with rollbook.init(PROJECT, id="deleted", **offline) as late, rollbook.init(PROJECT, id="deleted", url="store"):
        late.log({"loss": 1.0})
    assert cli.run(["delete", "deleted", "--yes", "--url", "store"]) == 0
    start("journal", url="store").finish()
    with go_on("journal", url="store") as run:
        assert run.flush()
        for name in ("store", "spool"):  # as a `kill -9` would leave them
            shutil.copytree(name, folder / name)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(scratch)
        main(destination)

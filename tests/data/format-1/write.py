"""Wrote `store` and `spool` beside it, with the first release: `python write.py FOLDER`.

They stand for what users have on their disks, so never write them again. A new format gets a folder of its own.
"""

import collections
import contextlib
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np

import rollbook
from rollbook_service import cli

Point = collections.namedtuple("Point", "x y")
TAGGED = {
    "float": [float("nan"), float("inf"), -float("inf")],
    "complex": 1 - 2j,
    "bytes": b"\x00\xff",
    "text": "\ud800",
    "int": 2**3000,
    "tuple": (1, "a"),
    "namedtuple": Point(1, 2),
    "set": {1, 2},
    "frozenset": frozenset({(3, 4)}),
    "dict": {(0, 1): None},
    "array": np.array([[1, 2]], np.int16),
    "packed array": np.array(["ab", "c"]),
}


def observation(t):
    return {
        "array": np.array([[t, 0.5]], np.float32),
        "image": np.full((32, 32), t, np.uint8),
        "varying": np.arange(t + 1, dtype=np.int16),
        "list": [t, 7],
        "text": "é" * t,
        "bytes": bytes([t]),
        "tuple": (t == 1, np.uint64(2**64 - 1)),
        "coded": [np.float32(t), "a"],
        "null": None,
    }


def record(run):
    single = run.recorder(name="single")
    single.reset(observation(0), {"level": 3}, seed=7)
    single.step(1, observation(1), 0.5, False, False, {"lives": 2, "mixed": 1})
    single.step(0, observation(2), -2.0, True, False, {"mixed": "one", "win": True})
    single.annotate(params={"size": (2, 3)}, repeat=1, metrics={"cost": 1.5})

    vector = run.vector_recorder(2, name="vector", phase="eval")
    vector.reset(np.array([10, 20]))
    vector.step(np.array([0, 1]), np.array([11, 21]), np.array([1.0, 2.0]), False)
    vector.step(np.array([2, 3]), np.array([0, 0]), 4.0, [True, False], [False, True], final_obs=np.array([12, 22]))

    agents = run.agent_recorder(name="agents", teams={"red": ["a"], "blue": [("b", 1)]})
    agents.reset({"a": 1.5, ("b", 1): 2.5})
    rewards, messages = {"a": 1.0, ("b", 1): -1.0}, [("a", ("b", 1), TAGGED)]
    agents.step({"a": 4, ("b", 1): 5}, {"a": 3.5, ("b", 1): 4.5}, rewards, True, stage="bid", messages=messages)

    run.log({"loss": 0.25, "grad": {"norm": float("inf")}}, step=5)
    run.save_qtable(np.array([[0.5, 1], [2, -3]], np.float32), agent="array")
    run.save_qtable({(0, 1): {"left": 0.5, "right": 2}, "end": {"left": -1.0}}, agent="mapping")


def start(id, **options):
    run = rollbook.init("Format 1", id=id, group="kept", config={"alpha": 0.1, "shape": (2, 3)}, strict=True, **options)
    record(run)
    return run


def main(folder):
    socket.gethostname = lambda: "node-1"
    os.environ.update(ROLLBOOK_USER="ada", ROLLBOOK_SPOOL="spool")
    offline = {"mode": "offline", "url": "grpc://rollbook.invalid"}
    start("parquet", url="store").finish()
    start("spool", **offline).finish()
    with (
        rollbook.init("Format 1", id="deleted", **offline) as late,
        rollbook.init("Format 1", id="deleted", url="store"),
    ):
        late.log({"loss": 1.0})
    assert cli.run(["delete", "deleted", "--yes", "--url", "store"]) == 0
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

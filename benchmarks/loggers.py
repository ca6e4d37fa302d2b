"""The same values under each logger. contenders.py runs these in that logger's own environment.

Each is timed from opening its files to closing them, and what it kept is read back and checked.
"""

import contextlib
import json
import os
import sqlite3
from pathlib import Path

import numpy as np
from harness import seconds

NAMES = [f"losses/loss_{number}" for number in range(10)]  # about what a trainer logs after an update


def log_rollbook(rows, folder):
    """Through the server that ROLLBOOK_URL names, in whose store `folder` is a project."""
    import rollbook

    with rollbook.init(folder.name) as run:
        for step, values in enumerate(rows):
            run.log(values, step=step)


def read_rollbook(folder):
    import pyarrow.parquet as pq

    return [
        tuple(row.values()) for row in pq.read_table(folder / "metrics").select(["step", "name", "value"]).to_pylist()
    ]


def log_tensorboard(rows, folder):
    """PyTorch's `SummaryWriter` writes through the same queue and file class, and would need all of PyTorch here."""
    from tensorboard.summary import Writer

    writer = Writer(str(folder))
    for step, values in enumerate(rows):
        for name, value in values.items():
            writer.add_scalar(name, value, step)
    writer.close()


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    events = (event for path in folder.iterdir() for event in EventFileLoader(str(path)).Load())
    return [(event.step, one.tag, make_ndarray(one.tensor).item()) for event in events for one in event.summary.value]


def log_trackio(rows, folder):
    import trackio

    trackio.init(folder.name, auto_log_gpu=False, auto_log_cpu=False)
    for step, values in enumerate(rows):
        trackio.log(values, step=step)
    trackio.finish()


def read_trackio(folder):
    path = next(Path(os.environ["HOME"]).rglob(f"{folder.name}.db"))
    with contextlib.closing(sqlite3.connect(path)) as database:
        rows = database.execute("select step, metrics from metrics").fetchall()
    return [(step, name, value) for step, values in rows for name, value in json.loads(values).items()]


LOGGERS = {
    "rollbook_values": (log_rollbook, read_rollbook),
    "tensorboard": (log_tensorboard, read_tensorboard),
    "trackio": (log_trackio, read_trackio),
}


def logged(name, steps, folder, bare_first):
    """The seconds that so many values take. They are float32s, which is all that TensorBoard keeps."""
    (log, read), folder = LOGGERS[name], Path(folder)
    numbers = np.random.default_rng(0).random((steps // len(NAMES), len(NAMES)), np.float32).tolist()
    rows = [dict(zip(NAMES, row, strict=True)) for row in numbers]
    taken = seconds(lambda: log(rows, folder))
    if sorted(read(folder)) != [(step, *item) for step, row in enumerate(rows) for item in row.items()]:
        raise SystemExit(f"{name} did not keep the {steps:,} values as they were logged")
    return {"recorded": taken}

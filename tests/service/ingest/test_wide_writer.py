"""A writer that outruns one flush worker has its next segments encoded ahead by the other."""

import numpy as np
import pyarrow.parquet as pq

import rollbook
from rollbook_service.cli import run as command


def test_every_row_of_several_segments_is_stored_once_and_in_its_place(server, store):
    lanes, steps, rng = 700, 640, np.random.default_rng(0)
    obs, ends = rng.random((steps + 1, lanes, 32), np.float32), rng.random((steps, lanes)) < 0.01
    with rollbook.init(url=server.url, strict=True) as run:
        recorder = run.vector_recorder(lanes)
        recorder.reset(obs[0])
        for t in range(steps):
            recorder.step(np.full(lanes, t), obs[t + 1], 1.0, ends[t])
    parts = list(store.glob("*/steps/*/*/*.parquet"))
    assert len(parts) >= 4
    table = pq.read_table(parts, columns=["action", "lane", "t", "obs"])
    at, lane = table["action"].to_numpy(), table["lane"].to_numpy()
    assert (np.bincount(at * lanes + lane, minlength=steps * lanes) == 1).all()
    assert (table["obs"].combine_chunks().flatten().to_numpy().reshape(-1, 32) == obs[at, lane]).all()
    began = np.maximum.accumulate(np.vstack([np.zeros(lanes, int), ends[:-1]]) * np.arange(steps)[:, None])
    assert (table["t"].to_numpy() == at - began[at, lane]).all()
    assert command(["verify", "--url", str(store)]) == 0

"""The rate of a wide vector recorder through gRPC to Parquet, as a share of that of pyarrow alone."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import CLOSE_PAIRS, alternate, check_rows, ratio, scratch, seconds, server

import rollbook

LANES = 1024
EPISODE_STEPS = 200


def measure(quick):
    steps, random = 32 if quick else 2048, np.random.default_rng(0)
    obs = random.standard_normal((steps + 1, LANES, 4), np.float32)
    action = random.integers(2, size=(steps, LANES))
    reward = np.ones((steps, LANES))
    terminated = random.random((steps, LANES)) < 1 / EPISODE_STEPS

    with scratch() as store, server(store) as remote:

        def pyarrow_alone():
            observations = pa.FixedSizeListArray.from_arrays(obs[:-1].ravel(), 4)
            scalars = {"action": action.ravel(), "reward": reward.ravel(), "terminated": terminated.ravel()}
            pq.write_table(pa.table({"obs": observations, **scalars}), store / "alone.parquet", compression="zstd")

        def recorded():
            ids = []

            def record():
                with rollbook.init("bench", url=remote.url) as run:
                    recorder = run.vector_recorder(LANES)
                    recorder.reset(obs[0])
                    for t in range(steps):
                        recorder.step(action[t], obs[t + 1], reward[t], terminated[t])
                ids.append(run.id)

            taken = seconds(record)
            check_rows(store, ids[0], steps * LANES)
            return taken

        pairs = alternate(lambda: seconds(pyarrow_alone), recorded, quick, CLOSE_PAIRS)
    return [
        ratio(f"{LANES:,} lanes through gRPC to Parquet, share of pyarrow's rate", pairs, at_least=0.4, stretch=0.8)
    ]

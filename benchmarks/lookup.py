"""The time to read one episode out of 20 million steps, over that of a full scan, through the public reader."""

import numpy as np
from harness import alternate, check_rows, ratio, scratch, seconds

import rollbook

EPISODE_STEPS = 200
BLOCK_STEPS = 2**17


def record(store, lanes, steps):
    """A run with 4 float32 observations. Returns its id, its number of steps, and the length of each episode."""
    random, shape = np.random.default_rng(0), (BLOCK_STEPS // lanes, lanes)
    blocks = -(-steps // BLOCK_STEPS)
    with rollbook.init("bench", url=store, strict=True) as run:
        recorder, last = run.vector_recorder(lanes), random.random((lanes, 4), np.float32)
        for _ in range(blocks):
            obs = random.random((shape[0] + 1, lanes, 4), np.float32)
            obs[0], last = last, obs[-1]
            ends = random.random(shape) < 1 / EPISODE_STEPS
            recorder.extend(obs[:-1], random.integers(2, size=shape), np.ones(shape), ends, last_obs=last)
        run.finish(timeout=None)
    check_rows(store, run.id, blocks * BLOCK_STEPS)
    lengths = rollbook.open(store).run(run.id).episodes(columns=["length"])["length"].to_numpy()
    return run.id, blocks * BLOCK_STEPS, lengths


def compare(lanes, steps, quick):
    """Each read opens the store anew, and each lookup is of another episode, so that no cache could help."""
    random = np.random.default_rng(1)
    with scratch() as store:
        run_id, steps, lengths = record(store, lanes, steps)

        def one_episode():
            episode = random.integers(len(lengths))
            if len(rollbook.open(store).run(run_id).rollout(episode).arrays()["obs"]) != lengths[episode]:
                raise SystemExit(f"episode {episode} did not come back with its {lengths[episode]} steps")

        def full_scan():
            if (found := sum(map(len, rollbook.open(store).run(run_id).scan("steps")))) != steps:
                raise SystemExit(f"a scan gave {found:,} steps of {steps:,}")

        pairs = alternate(lambda: seconds(one_episode), lambda: seconds(full_scan), quick)
    name = f"one episode out of {steps:,} steps of {lanes:,} lanes, over a full scan"
    return ratio(name, pairs, unit="%", at_most=5, stretch=1)


def measure(quick):
    yield compare(1024, 1 if quick else 20_000_000, quick)

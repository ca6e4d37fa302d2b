"""The time that recording adds to single steps, out to the slowest: whether sealing a batch causes a hitch."""

import statistics
import time

import gymnasium as gym
import numpy as np
from harness import alternate, check_rows, duration, result, scratch, server, spread

import rollbook

PERCENTILES = {"median": 50, "99th percentile": 99, "99.9th percentile": 99.9, "slowest": 100}


def step_seconds(env, actions):
    """From the end of each step, with its reset if any, to the end of the next. So no pause goes unseen."""
    clock, times = time.perf_counter, [0.0] * (len(actions) + 1)
    env.reset(seed=0)
    times[0] = clock()
    for number, action in enumerate(actions, start=1):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
        times[number] = clock()
    return np.diff(times)


def measure(quick):
    actions = np.random.default_rng(0).integers(2, size=2_000 if quick else 100_000).tolist()
    with scratch() as store, server(store) as remote:

        def recorded():
            with rollbook.init("bench", url=remote.url) as run:
                taken = step_seconds(run.wrap(gym.make("CartPole-v1")), actions)
            check_rows(store, run.id, len(actions))
            return taken

        pairs = alternate(recorded, lambda: step_seconds(gym.make("CartPole-v1"), actions), quick)
    # Both loops play the same episodes. A step's own cost is its median over the bare loops, and what a bare loop
    # takes beyond that is the machine's noise.
    own = np.median([bare for _, bare in pairs], axis=0)
    for name, percentile in PERCENTILES.items():
        added, noise = ([np.percentile(taken - own, percentile) for taken in side] for side in zip(*pairs, strict=True))
        added = [1e6 * seconds for seconds in added]
        note = f"{spread(added)} loops of {len(actions):,}; {duration(statistics.median(noise))} in a bare loop"
        yield result(f"added to a CartPole step, gRPC: {name}", statistics.median(added), "µs", note=note)

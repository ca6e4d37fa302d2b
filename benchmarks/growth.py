"""The time for each step, and peak memory, at ten times the steps.

The env only repeats steps that CartPole took, so that nearly all the time is Rollbook's and no growth hides in it.
"""

import itertools
import subprocess
import sys

import gymnasium as gym
import numpy as np
from harness import alternate, check_rows, peak_mib, ratio, result, scratch, seconds, server

import rollbook

LEVEL = {"at_most": 1.2, "stretch": 1.05}
EPISODES = 1_000


class Repeating(gym.Env):
    def __init__(self, episodes):
        env, random, self._episodes = gym.make("CartPole-v1"), np.random.default_rng(0), []
        self.observation_space, self.action_space = env.observation_space, env.action_space
        for seed in range(episodes):
            first, steps = env.reset(seed=seed), []
            while not (steps and any(steps[-1][2:4])):
                steps.append(env.step(random.integers(2)))
            self._episodes.append((first, steps))
        self._episodes = itertools.cycle(self._episodes)

    def reset(self, *, seed=None, options=None):
        first, steps = next(self._episodes)
        self._steps = iter(steps)
        return first

    def step(self, action):
        return next(self._steps)


def record(env, url, run_id, steps):
    with rollbook.init("bench", id=run_id, url=url) as run:
        env = run.wrap(env)
        env.reset()
        for step in range(steps):
            _, _, terminated, truncated, _ = env.step(step & 1)
            if terminated or truncated:
                env.reset()


def time_for_a_step(few, quick):
    env, numbers = Repeating(10 if quick else EPISODES), itertools.count()
    with scratch() as store, server(store) as remote:

        def each(steps):
            run_id = str(next(numbers))
            taken = seconds(lambda: record(env, remote.url, run_id, steps))
            check_rows(store, run_id, steps)
            return taken / steps

        pairs = alternate(lambda: each(10 * few), lambda: each(few), quick)
    return ratio(f"time for each step, gRPC, {10 * few:,} steps over {few:,}", pairs, **LEVEL)


def peaks(steps):
    """In MiB, of fresh processes."""
    with scratch() as store, scratch() as folder, server(store) as remote:
        trainers = {}
        for name, url in (("the trainer, gRPC", remote.url), ("the trainer, in-process", folder)):
            trainers[name] = subprocess.Popen([sys.executable, __file__, url, str(steps)], stdout=subprocess.PIPE)
        answers = {name: trainer.communicate()[0] for name, trainer in trainers.items()}
        for stored in (store, folder):
            check_rows(stored, "run", steps)
        return {name: float(answer) for name, answer in answers.items()} | {"the server": peak_mib(remote.pid)}


def measure(quick):
    yield time_for_a_step(200 if quick else 100_000, quick)
    few = 200 if quick else 1_000_000  # enough to fill a journal segment, whose flush makes the peak
    low, high = peaks(few), peaks(10 * few)
    for name in low:
        label, note = f"{10 * few:,} steps over {few:,}", f"{high[name]:.0f} MiB over {low[name]:.0f} MiB"
        yield result(f"peak memory, {name}, {label}", high[name] / low[name], "times", note=note, **LEVEL)


if __name__ == "__main__":
    steps = int(sys.argv[2])
    record(Repeating(min(steps // 20, EPISODES)), sys.argv[1], "run", steps)
    print(peak_mib())

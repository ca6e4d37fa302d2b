"""A trainer's memory stays level as an episode that never ends grows: the peaks of a long and a short process."""

import subprocess
import sys

import numpy as np
from harness import at_once, check_rows, peak_mib, result, scratch, server

import rollbook

LEVEL = 1.15
LIVING = 100
LIFETIME = 2


def endless_episode(run, steps):
    recorder, obs = run.recorder(), np.zeros(16, np.float32)
    recorder.reset(obs)
    for step in range(steps):
        obs[0] = step
        recorder.step(step % 4, obs, 1.0, False, False, {"cost": 0.5})
    return steps


def short_lives(run, lives):
    """`LIVING` agents at a time, each with an id that is never used again."""
    recorder, obs = run.agent_recorder(teams=lambda agent: agent % 4), np.zeros(16, np.float32)
    recorder.reset(dict.fromkeys(range(LIVING), obs))
    for first in range(0, lives, LIVING):
        agents = range(first, first + LIVING)
        for age in range(1, LIFETIME + 1):
            dies = age == LIFETIME
            born = range(first + LIVING, first + 2 * LIVING) if dies else ()
            recorder.step(
                dict.fromkeys(agents, 1),
                dict.fromkeys((*agents, *born), obs),
                dict.fromkeys(agents, 1.0),
                dict.fromkeys(agents, dies),
                info={agent: {"food": age} for agent in agents},
            )
    return lives * LIFETIME


def fresh_peak_mib(loop, size, url, store):
    """Of a fresh process that records `loop` through the server."""
    run_id = f"{loop.__name__}-{size}"
    command = [sys.executable, __file__, loop.__name__, str(size), url, run_id]
    rows, peak = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    check_rows(store, run_id, int(rows))
    return float(peak)


def measure(quick):
    cases = (
        (endless_episode, "steps of one episode", 1_000 if quick else 100_000),
        (short_lives, "short lives in one episode", 200 if quick else 50_000),
    )
    jobs = [(loop, factor * size) for factor in (10, 1) for loop, _, size in cases]
    with scratch() as store, server(store) as serving:
        peaks = dict(zip(jobs, at_once(lambda job: fresh_peak_mib(*job, serving.url, store), jobs), strict=True))
    for loop, what, size in cases:
        small, large = peaks[loop, size], peaks[loop, 10 * size]
        note = f"{large:.0f} MiB for {10 * size:,}, {small:.0f} MiB for {size:,}"
        yield result(f"peak memory, ten times the {what}", large / small, "times", at_most=LEVEL, note=note)


if __name__ == "__main__":
    name, size, url, run_id = sys.argv[1:]
    with rollbook.init("memory", id=run_id, url=url, strict=True) as run:
        rows = {"endless_episode": endless_episode, "short_lives": short_lives}[name](run, int(size))
        run.finish(timeout=None)
    print(rows, peak_mib())

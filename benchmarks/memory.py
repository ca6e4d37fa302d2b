"""A trainer's memory stays level as an episode that never ends grows: the peaks of a long and a short process."""

import resource
import subprocess
import sys

import numpy as np
from harness import check_rows, result, scratch, server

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


def peak_bytes():
    try:  # on Linux, ru_maxrss starts from the parent's size
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))
    except FileNotFoundError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_mib(loop, size, url, store):
    """Of a fresh process that records `loop` through the server."""
    run_id = f"{loop.__name__}-{size}"
    command = [sys.executable, __file__, loop.__name__, str(size), url, run_id]
    rows, peak = map(int, subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split())
    check_rows(store, run_id, rows)
    return peak / 2**20


def measure(quick: bool) -> list[dict]:
    results = []
    with scratch() as store, server(store) as serving:
        for loop, what, size in (
            (endless_episode, "steps of one episode", 1_000 if quick else 100_000),
            (short_lives, "short lives in one episode", 200 if quick else 50_000),
        ):
            small, large = (peak_mib(loop, count, serving.url, store) for count in (size, 10 * size))
            note = f"{large:.0f} MiB for {10 * size:,}, {small:.0f} MiB for {size:,}"
            name = f"peak memory, ten times the {what}"
            results.append(result(name, large / small, "times", at_most=LEVEL, note=note))
    return results


if __name__ == "__main__":
    name, size, url, run_id = sys.argv[1:]
    with rollbook.init("memory", id=run_id, url=url, strict=True) as run:
        rows = {"endless_episode": endless_episode, "short_lives": short_lives}[name](run, int(size))
        run.finish(timeout=None)
    print(rows, peak_bytes())

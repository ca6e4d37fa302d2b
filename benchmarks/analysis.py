"""The peak memory of `lives` and `team_report`, and how their time grows with the number of steps."""

import json
import subprocess
import sys
import time

import numpy as np
from harness import check_rows, peak_mib, result, scratch

import rollbook
from rollbook.analysis import lives, team_report

LANES = 500
TEAMS = {"red": ["r"], "blue": ["b"]}
EPISODE_STEPS = 10
CALLS = {
    "lives": lambda run: int(np.sum(lives(run, category="tile", position="pos", value="value")["lifetime"])),
    "team_report": lambda run: team_report(run, every=100)["episodes"][-1].as_py(),
}


def record(store, steps):
    """A hard case: hardly a position repeats, half the lanes have short lives, and half have one that spans the run.

    Returns the run's id, and what each analysis must count.
    """
    random, shape, episodes = np.random.default_rng(0), (LANES, len(TEAMS)), 0
    with rollbook.init("bench", url=store, strict=True) as run:
        recorder = run.vector_recorder(LANES, agents=["r", "b"], teams=TEAMS)
        for remaining in reversed(range(steps // (LANES * len(TEAMS)))):
            ends = (random.random(LANES) < 1 / EPISODE_STEPS) & (np.arange(LANES) % 2 == 0) | (remaining == 0)
            info = {"tile": random.integers(5, size=shape), "pos": random.integers(4096, size=(*shape, 2))}
            info |= {"value": random.random(shape), "team_ranking": random.random(shape).argsort()}
            recorder.step(None, None, random.random(shape), ends, info=info)
            episodes += int(ends.sum())
        run.finish(timeout=None)
    check_rows(store, run.id, steps)
    return run.id, {"lives": steps, "team_report": episodes}


def analyse(name, store, run_id, expected):
    """The least CPU seconds of two calls, and the peak MiB, in a fresh process."""
    command = [sys.executable, __file__, name, store, run_id]
    answer, seconds, peak = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if answer != expected[name]:
        raise SystemExit(f"{name} counted {answer:,} where {expected[name]:,} were recorded")
    return seconds, peak


def measure(quick):
    steps = 100_000 if quick else 10_000_000
    with scratch() as store:
        small, large = record(store, steps // 10), record(store, steps)
        for name in CALLS:
            (before, _), (after, peak) = analyse(name, store, *small), analyse(name, store, *large)
            yield result(
                f"{name}, peak memory for {steps:,} steps", peak, "MiB", at_most=1024, note="the whole process"
            )
            growth, note = (
                f"{name}, time for {steps:,} steps over {steps // 10:,}",
                f"{after:.3g} s over {before:.3g} s",
            )
            yield result(growth, after / before, "times", at_most=15, note=note)


if __name__ == "__main__":
    name, store, run_id = sys.argv[1:]
    run, times = rollbook.open(store).run(run_id), []
    for _ in range(2):
        began = time.process_time()
        answer = CALLS[name](run)
        times.append(time.process_time() - began)
    print(json.dumps([answer, min(times), peak_mib()]))

"""The time of a recorded loop over that of a bare one, with `init` and `finish`, default options and syncing on.

Beside each ratio stands the CPU time that recording a row takes in the trainer and in the server, which is steadier.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import loops
from harness import CLOSE_PAIRS, PAIRS, alternate, check_rows, cpu_of, duration, ratio, result, scratch, server

import rollbook

# Each loop's name, steps, bound and further bound.
LOOPS = (
    ("Taxi", loops.taxi, 60_000, 1.25, 1.1),
    ("MPE simple_spread", loops.simple_spread, 5_000, 1.15, 1.05),
    ("16 lanes of CartPole", loops.sixteen_lanes, 12_000, 1.15, 1.05),
    ("Stable-Baselines3, 8 CartPoles", loops.stable_baselines3, 12_000, 1.3, 1.1),
    ("8 HalfCheetahs", loops.half_cheetahs, 3_000, 1.15, 1.05),
    ("Humanoid", loops.humanoid, 5_000, 1.15, 1.05),
    ("native vector CartPole, 1,024 lanes", loops.native_vector, 5_000, 2.3, 1.5),
    ("MAgent2 battle", loops.battle, 2_000, 3.0, 1.5),
)


class Cost(NamedTuple):
    """In seconds."""

    wall: float
    trainer_cpu: float
    server_cpu: float


def cost_of(work, server_pid):
    def now():
        return time.perf_counter(), time.process_time(), cpu_of(server_pid) if server_pid else 0

    began = now()
    work()
    return Cost(*(last - first for first, last in zip(began, now(), strict=True)))


def compare(name, loop, url, store, quick, server_pid=None, **target):
    """The ratio's result, and the bytes that a step takes on disk in all tables."""
    rows, ids = loop.rows(), []

    def bare():
        env = loop.make()
        return cost_of(lambda: loop.play(env, loop.actions), None)

    def recorded():
        env = loop.make()

        def record():
            with rollbook.init("bench", url=url) as run:
                loop.play(run.wrap(env), loop.actions)
            ids.append(run.id)

        cost = cost_of(record, server_pid)
        check_rows(store, ids[-1], rows)
        return cost

    costs = alternate(recorded, bare, quick, CLOSE_PAIRS if target else PAIRS)
    pairs = [(first.wall, second.wall) for first, second in costs]
    added = statistics.median(first.trainer_cpu - second.trainer_cpu for first, second in costs)
    note = f"CPU for a row: {duration(added / rows)} in the trainer"
    if server_pid:  # a mean, since the kernel counts another process's time in hundredths of a second
        note += f", {duration(statistics.mean(first.server_cpu for first, _ in costs) / rows)} in the server"
    # Where other tenants share the processor, this is the better guess at what an undisturbed machine would give.
    note += f"; fastest over fastest {min(first for first, _ in pairs) / min(second for _, second in pairs):.2f}"
    measured = ratio(f"{name}, recorded over bare", pairs, note=note, **target)
    return measured, sum(path.stat().st_size for path in store.glob(f"bench/*/{ids[-1]}/**/*.parquet")) / rows


def without_compiled_capture(url, store, quick, server_pid):
    """The results of CartPole and MPE, from a process of their own, since the choice is made at import."""
    command = [sys.executable, __file__, json.dumps([url, str(store), quick, server_pid])]
    return json.loads(subprocess.check_output(command, env=os.environ | {"ROLLBOOK_PURE_PYTHON": "1"}))


def measure(quick):
    share = 100 if quick else 1
    with scratch() as store, server(store) as remote:
        through_grpc, cartpole = (remote.url, store, quick, remote.pid), loops.cartpole(100_000 // share)
        single, size = compare("CartPole, gRPC", cartpole, *through_grpc, at_most=1.3, stretch=1.1)
        yield single
        yield result("CartPole, a step on disk, all tables", size, "bytes", at_most=18, stretch=15)
        yield compare("CartPole, in-process", cartpole, store, store, quick)[0]
        yield from without_compiled_capture(*through_grpc)
        pong = loops.atari(8_000 // share)
        frames, size = compare("Atari Pong, gRPC", pong, *through_grpc, at_most=1.2, stretch=1.05)
        yield frames
        yield result("Atari Pong, a frame on disk, all tables", size, "bytes", at_most=2000)
        for name, loop, steps, must, stretch in LOOPS:
            yield compare(f"{name}, gRPC", loop(steps // share), *through_grpc, at_most=must, stretch=stretch)[0]


if __name__ == "__main__":
    url, store, quick, server_pid = json.loads(sys.argv[1])
    share = 100 if quick else 1
    pure = {"CartPole": loops.cartpole(100_000 // share), "MPE simple_spread": loops.simple_spread(5_000 // share)}
    where = (url, Path(store), quick, server_pid)
    print(json.dumps([compare(f"{name}, gRPC, pure Python", loop, *where)[0] for name, loop in pure.items()]))

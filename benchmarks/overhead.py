"""The time of a recorded loop over that of a bare one, with `init` and `finish`, default options and syncing on.

Actions are drawn beforehand, so that the bare loop is nothing but the env.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import CLOSE_PAIRS, PAIRS, alternate, check_rows, ratio, result, scratch, seconds, server

import rollbook


@dataclass
class Loop:
    make: Callable
    play: Callable  # takes an env and `actions`, and returns the number of rows that it gives
    actions: list


def play_single(env, actions):
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return len(actions)


def play_vector(envs, actions):
    envs.reset(seed=0)
    ends = []
    for action in actions:
        _, _, terminated, truncated, _ = envs.step(action)
        ends.append((terminated, truncated))
    return np.size(actions) - np.any(ends[:-1], axis=1).sum()  # the step after an end is a reset


def play_parallel(env, actions):
    env.reset(seed=0)
    for action in actions:
        env.step(action)
        if not env.agents:
            env.reset()
    return sum(map(len, actions))


def drawn(choices, size):
    return np.random.default_rng(0).integers(choices, size=size)


def cartpole(steps):
    return Loop(lambda: gym.make("CartPole-v1"), play_single, drawn(2, steps).tolist())


def atari(steps):
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return Loop(lambda: gym.make("ALE/Pong-v5"), play_single, drawn(6, steps).tolist())


def sixteen_lanes(steps):
    return Loop(lambda: gym.make_vec("CartPole-v1", 16, "sync"), play_vector, list(drawn(2, (steps, 16))))


def simple_spread(steps):
    from mpe2 import simple_spread_v4

    agents = simple_spread_v4.parallel_env().possible_agents
    actions = [dict(zip(agents, row, strict=True)) for row in drawn(5, (steps, len(agents))).tolist()]
    return Loop(simple_spread_v4.parallel_env, play_parallel, actions)


def compare(name, loop, url, store, quick, **target):
    """The ratio's result, and the bytes that a step takes on disk in all tables."""
    rows, ids = loop.play(loop.make(), loop.actions), []

    def bare():
        env = loop.make()
        return seconds(lambda: loop.play(env, loop.actions))

    def recorded():
        env = loop.make()

        def record():
            with rollbook.init("bench", url=url) as run:
                loop.play(run.wrap(env), loop.actions)
            ids.append(run.id)

        taken = seconds(record)
        check_rows(store, ids[-1], rows)
        return taken

    pairs = alternate(recorded, bare, quick, CLOSE_PAIRS if target else PAIRS)
    # Where other tenants share the processor, this is the better guess at what an undisturbed machine would give.
    note = f"fastest over fastest {min(first for first, _ in pairs) / min(second for _, second in pairs):.2f}"
    measured = ratio(f"{name}, recorded over bare", pairs, note=note, **target)
    return measured, sum(path.stat().st_size for path in store.glob(f"bench/*/{ids[-1]}/**/*.parquet")) / rows


def without_compiled_capture(url, store, quick):
    """CartPole's result, from a process of its own, since the choice is made at import."""
    command = [sys.executable, __file__, json.dumps([url, str(store), quick])]
    return json.loads(subprocess.check_output(command, env=os.environ | {"ROLLBOOK_PURE_PYTHON": "1"}))


def measure(quick):
    share = 100 if quick else 1
    with scratch() as store, server(store) as remote:
        through_grpc = (remote.url, store, quick)
        single, size = compare("CartPole, gRPC", cartpole(100_000 // share), *through_grpc, at_most=1.3, stretch=1.1)
        yield single
        yield result("CartPole, a step on disk, all tables", size, "bytes", at_most=18, stretch=15)
        yield compare("CartPole, in-process", cartpole(100_000 // share), store, store, quick)[0]
        yield without_compiled_capture(*through_grpc)
        frames, size = compare("Atari Pong, gRPC", atari(8_000 // share), *through_grpc, at_most=1.2, stretch=1.05)
        yield frames
        yield result("Atari Pong, a frame on disk, all tables", size, "bytes", at_most=2000)
        for name, loop in (
            ("MPE simple_spread, gRPC", simple_spread(5_000 // share)),
            ("16 lanes of CartPole, gRPC", sixteen_lanes(12_000 // share)),
        ):
            yield compare(name, loop, *through_grpc, at_most=1.15, stretch=1.05)[0]


if __name__ == "__main__":
    url, store, quick = json.loads(sys.argv[1])
    loop = cartpole(1_000 if quick else 100_000)
    print(json.dumps(compare("CartPole, gRPC, pure Python", loop, url, Path(store), quick)[0]))

"""The time of a recorded loop over that of a bare one, with `init` and `finish`, default options and syncing on."""

import gymnasium as gym
import numpy as np
from harness import alternate, check_rows, ratio, result, scratch, seconds, server

import rollbook


def play_single(env, actions):
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return len(actions)


def compare(name, make, play, actions, url, store, quick, **target):
    """`play` returns the number of rows that it gives."""
    rows = play(make(), actions)

    def bare():
        env = make()
        return seconds(lambda: play(env, actions))

    def recorded():
        env, ids = make(), []

        def record():
            with rollbook.init("bench", url=url) as run:
                play(run.wrap(env), actions)
            ids.append(run.id)

        taken = seconds(record)
        check_rows(store, ids[0], rows)
        return taken

    return ratio(name, alternate(recorded, bare, quick), **target)


def measure(quick):
    # The actions are drawn beforehand, so that the bare loop is nothing but the env.
    actions = np.random.default_rng(0).integers(2, size=2_000 if quick else 100_000).tolist()
    cartpole = (lambda: gym.make("CartPole-v1"), play_single, actions)
    with scratch() as store, server(store) as remote:
        results = [
            compare("CartPole, recorded over bare, gRPC", *cartpole, remote.url, store, quick, at_most=1.6),
            compare("CartPole, recorded over bare, in-process", *cartpole, store, store, quick),
        ]
        run = rollbook.open(store).runs()[0]
        size = sum(path.stat().st_size for path in store.glob(f"bench/*/{run.id}/**/*.parquet"))
    return [*results, result("CartPole, a step on disk, all tables", size / len(actions), "bytes")]

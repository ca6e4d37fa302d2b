"""What it costs a CartPole run to keep what `render` needs: the env's spec, and the rows of `starts`.

A share of 1% is lost in the noise of two whole runs. So the added time is also taken from runs that have the same
resets and rows, and only one step of an instant env between two resets. All record to a folder, so that the CPU time
of this process has that of storing too.
"""

import contextlib
import statistics
import time
from unittest import mock

import gymnasium as gym
import numpy as np
from harness import CLOSE_PAIRS, alternate, duration, ratio, result, scratch
from overhead import drawn, play_single

import rollbook
from rollbook._capture import recorder, starts


class Instant(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, {}


def instant():
    env = Instant()
    env.spec = gym.spec("CartPole-v1")
    return gym.wrappers.TimeLimit(env, 500)


@contextlib.contextmanager
def keeping_nothing():
    no_starts = mock.patch.object(starts.Starts, "before_reset", lambda self, env, seed, options: ())
    with no_starts, mock.patch.object(recorder, "spec_text", lambda env, lanes: None):
        yield


def record(store, env, actions, setting=None):
    """The CPU time, and the run."""
    with setting or contextlib.nullcontext():
        began = time.process_time()
        with rollbook.init("bench", url=store) as run:
            play_single(run.wrap(env), actions)
        return time.process_time() - began, rollbook.open(store).run(run.id)


def size(store, run):
    return sum(path.stat().st_size for path in store.glob(f"bench/*/{run.id}/**/*.parquet"))


def rows(run):
    return run.scan("starts").read_all().num_rows


def measure(quick):
    actions = drawn(2, 2_000 if quick else 100_000).tolist()
    with scratch() as store:

        def cartpole(setting=None):
            return record(store, gym.make("CartPole-v1"), actions, setting)

        both = alternate(cartpole, lambda: cartpole(keeping_nothing()), quick)
        (_, kept), (_, lacking) = both[0]
        pairs = [(first[0], second[0]) for first, second in both]
        episodes = len(kept.episodes())
        if rows(lacking) or not rows(kept):
            raise SystemExit("the run that keeps nothing has rows of starts, or the other has none")
        # An episode is two calls of the recorder: a reset and a step.
        apart = 2 * episodes // rows(kept) + 2

        def short(setting):
            taken, run = record(store, instant(), [0] * episodes, setting)
            return taken, rows(run)

        dense = alternate(
            lambda: short(mock.patch.object(starts, "_STEPS_APART", apart)),
            lambda: short(keeping_nothing()),
            quick,
            CLOSE_PAIRS,
        )
        if dense[0][0][1] < rows(kept):
            raise SystemExit("the short runs have fewer rows of starts than CartPole's")
        added = statistics.median(first[0] - second[0] for first, second in dense)
        whole = np.median([second for _, second in pairs])
        note = f"{duration(max(added, 0))} of {duration(whole)}; {episodes:,} resets, {rows(kept)} rows"
        yield result("CartPole, CPU time added for render", 100 * added / whole, "%", at_most=1, note=note)
        yield ratio("CartPole, whole runs with it over without", pairs)
        more = size(store, kept) - size(store, lacking)
        note = f"{more:,} of {size(store, lacking):,} bytes"
        yield result("CartPole, bytes added for render", 100 * more / size(store, lacking), "%", at_most=1, note=note)

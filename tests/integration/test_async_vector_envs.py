"""Sub-envs in other processes, recorded from outside and from within. Each case is a script, as a user's is."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from support.taps import assert_equals_taps, stored

SCRIPT = """
import functools, pickle, sys
import gymnasium as gym
import rollbook
from support.taps import Tap, play_vector

def make(run=None, name=None):
    env = Tap(gym.make("CartPole-v1", max_episode_steps=15))
    return env if run is None else run.wrap(env, name=name)

if __name__ == "__main__":
    url, where, context, mode = sys.argv[1:]
    with rollbook.init(url=url, strict=True) as run:
        makers = [functools.partial(make, run if where == "inside" else None, f"lane{lane}") for lane in range(2)]
        envs = gym.vector.AsyncVectorEnv(makers, context=context, autoreset_mode=mode)
        envs = envs if where == "inside" else run.wrap(envs)
        play_vector(envs, 35, seed=3, resets_itself=mode != "Disabled")
        envs.reset_async(seed=11)
        envs.reset_wait()
        for _ in range(3):
            envs.step_async(envs.action_space.sample())
            envs.step_wait(timeout=60)
        with open("taps.pickle", "wb") as file:
            pickle.dump(envs.get_attr("noted"), file)
        envs.close()
"""


def taps_after(*arguments):
    Path("train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "train.py", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "rollbook:" not in done.stderr, done.stderr
    return pickle.loads(Path("taps.pickle").read_bytes())


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_an_async_vector_env_is_read_back_as_each_sub_env_was_played(store, mode):
    taps = taps_after(store, "outside", "fork", mode)
    assert assert_equals_taps(stored(store), taps) >= 8


@pytest.mark.parametrize(
    ("url", "context"), [("folder", "fork"), ("grpc", "fork"), ("grpc", "spawn")], indirect=["url"]
)
def test_envs_that_are_wrapped_inside_each_subprocess_arrive_once(url, context):
    taps = taps_after(url, "inside", context, "NextStep")
    run = stored(url)
    counts = [assert_equals_taps(run, [noted], stream=f"lane{lane}") for lane, noted in enumerate(taps)]
    assert run.episodes().num_rows == sum(counts) and run.state == "finished"

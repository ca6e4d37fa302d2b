"""One clock over real processes: workers of vector envs, a real PPO, offline spools, and a host that is behind."""

import textwrap
from pathlib import Path
from subprocess import run as run_process
from sys import executable

import numpy as np
import pytest

import rollbook
from support.processes import python, rollbook_command

WORKERS = """
    import sys

    import gymnasium as gym

    import rollbook

    def limited():
        return gym.make("CartPole-v1", max_episode_steps=5)

    if __name__ == "__main__":
        with rollbook.init(id="r", url=sys.argv[1]) as run:
            makers = [lambda: run.wrap(limited())] * 4
            envs = gym.vector.AsyncVectorEnv(makers, context=sys.argv[2], autoreset_mode="SameStep")
            test = run.wrap(limited(), phase="eval")
            envs.reset(seed=0)
            for _ in range(2):
                for _ in range(250):
                    envs.step(envs.action_space.sample())
                test.reset()
                while not any(test.step(0)[2:4]):
                    pass
                run.log({"loss": 0})
            envs.close()
"""

PPO = """
    import sys

    import gymnasium as gym
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    import rollbook
    from rollbook.compat.sb3 import Callback

    torch.set_num_threads(1)
    for id in ("outside", "inside", "inside with callback", "offline"):
        with rollbook.init(id=id, url=sys.argv[1], mode="offline" if id == "offline" else "online") as run:
            inside = (lambda env: env) if id == "outside" else run.wrap
            envs = SubprocVecEnv([lambda: inside(gym.make("CartPole-v1"))] * 4, start_method="fork")
            envs = run.wrap(envs) if id == "outside" else envs
            test = DummyVecEnv([lambda: run.wrap(gym.make("CartPole-v1", max_episode_steps=30), phase="eval")])
            callbacks = [EvalCallback(test, eval_freq=400, n_eval_episodes=2, verbose=0, warn=False)]
            callbacks += [Callback(run)] * (id == "inside with callback")
            PPO("MlpPolicy", envs, n_steps=512, batch_size=512, n_epochs=2, seed=0).learn(8192, callback=callbacks)
            envs.close()
"""

ATTEMPT = """
    import sys, time

    url, behind, resume_step, reward = sys.argv[1], float(sys.argv[2]), eval(sys.argv[3]), float(sys.argv[4])
    seconds, nanoseconds = time.time, time.time_ns
    time.time, time.time_ns = lambda: seconds() - behind, lambda: nanoseconds() - int(behind * 1e9)

    import rollbook

    with rollbook.init(id="r", url=url, resume_step=resume_step) as run:
        recorder = run.recorder()
        for _ in range(10):
            recorder.reset(0)
            for step in range(100):
                recorder.step(0, 0, reward, step == 99)
        run.save_qtable({0: reward})
"""


def sorted_steps(run, **filters):
    return sorted(run.episodes(**filters)["step"].to_pylist())


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_envs_in_four_workers_share_the_clock_with_evaluations_and_logs(url, start_method):
    Path("train.py").write_text(textwrap.dedent(WORKERS))
    done = run_process([executable, "train.py", url, start_method], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "rollbook:" not in done.stderr, done.stderr
    run = rollbook.open(url).run("r")
    # The four workers take each step side by side, in any order.
    assert sorted_steps(run, phase="train") == pytest.approx(np.arange(20, 2001, 20).repeat(4), abs=3)
    assert sorted_steps(run, phase="eval") == run.metrics()["step"].to_pylist() == [1000, 2000]
    assert (run.state, run.dropped) == ("finished", {})


@pytest.mark.timeout(300)
def test_ppo_gives_one_curve_wherever_its_envs_are_wrapped(require_module, server):
    require_module("stable_baselines3")
    done = python(PPO, server.url)
    assert done.returncode == 0, done.stderr
    assert rollbook_command("sync", "--url", server.url).returncode == 0
    book = rollbook.open(server.url)

    def episodes(id):
        rows = book.run(id).episodes(phase="train", outcome=["terminated", "truncated"], columns=["step", "length"])
        return np.array(sorted(zip(*rows.to_pydict().values(), strict=True), key=lambda row: row[::-1]))

    expected = episodes("outside")
    assert len(expected) > 100
    for id in ("inside", "inside with callback", "offline"):
        assert episodes(id)[:, 1].tolist() == expected[:, 1].tolist(), id
        assert episodes(id)[:, 0] == pytest.approx(expected[:, 0], abs=0.002 * 8192), id
        evaluated = sorted_steps(book.run(id), phase="eval", outcome=["terminated", "truncated"])
        assert evaluated == pytest.approx(np.arange(1600, 8192, 1600).repeat(2), abs=0.002 * 8192), id
    assert book.run("inside with callback").metrics(name="time/fps")["step"].to_pylist() == [2048, 4096, 6144, 8192]


@pytest.mark.parametrize(("resume_step", "first_kept"), [(500, 5), (None, 10)])
def test_a_second_attempt_on_a_host_that_is_behind_still_comes_second(url, monkeypatch, resume_step, first_kept):
    monkeypatch.setenv("ROLLBOOK_PURE_PYTHON", "1")  # compiled code would read the true time
    for arguments in ((0, None, 1), (60, resume_step, 2)):
        done = python(ATTEMPT, url, *arguments)
        assert (done.returncode, done.stderr) == (0, "")
    run = rollbook.open(url).run("r")
    assert run.episodes()["total_reward"].to_pylist() == [100] * first_kept + [200] * 10
    assert run.episodes()["step"].to_pylist() == list(range(100, 100 * first_kept + 1001, 100))
    assert (run.qtable().table, run.qtable().step) == ({0: 2}, 100 * first_kept + 1000)

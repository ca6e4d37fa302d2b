"""The loops that `overhead` times. Actions are drawn beforehand, so that a bare loop is nothing but the env."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np


@dataclass
class Loop:
    make: Callable
    play: Callable  # takes an env and `actions`. Without `count`, it returns the number of rows that it gives
    actions: list
    count: Callable | None = None  # as `play`, where counting the rows would slow the timed loop

    def rows(self):
        return (self.count or self.play)(self.make(), self.actions)


def play_single(env, actions):
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return len(actions)


def play_vector(envs, actions):
    envs.reset(seed=0)
    for action in actions:
        envs.step(action)


def count_vector(envs, actions):
    envs.reset(seed=0)
    ends = sum(np.count_nonzero(np.logical_or(*envs.step(action)[2:4])) for action in actions[:-1])
    return len(actions) * envs.num_envs - ends  # the step after an end is a reset


def vector(name, lanes, mode, actions):
    return Loop(lambda: gym.make_vec(name, lanes, mode), play_vector, actions, count_vector)


def play_vec_env(envs, actions):
    envs.seed(0)
    envs.reset()
    for action in actions:
        envs.step(action)
    return len(actions) * envs.num_envs


def play_parallel(env, actions):
    """Only the living agents act."""
    env.reset(seed=0)
    rows = 0
    for action in actions:
        if len(agents := env.agents) < len(action):
            action = {agent: action[agent] for agent in agents}
        rows += len(action)
        env.step(action)
        if not env.agents:
            env.reset()
    return rows


def drawn(choices, size):
    return np.random.default_rng(0).integers(choices, size=size)


def torques(size, most):
    return list(np.random.default_rng(0).uniform(-most, most, size).astype(np.float32))


def by_agent(agents, choices, steps):
    return [dict(zip(agents, row, strict=True)) for row in drawn(choices, (steps, len(agents))).tolist()]


def cartpole(steps):
    return Loop(lambda: gym.make("CartPole-v1"), play_single, drawn(2, steps).tolist())


def taxi(steps):
    return Loop(lambda: gym.make("Taxi-v4"), play_single, drawn(6, steps).tolist())


def humanoid(steps):
    return Loop(lambda: gym.make("Humanoid-v5"), play_single, torques((steps, 17), 0.4))


def atari(steps):
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return Loop(lambda: gym.make("ALE/Pong-v5"), play_single, drawn(6, steps).tolist())


def sixteen_lanes(steps):
    return vector("CartPole-v1", 16, "sync", list(drawn(2, (steps, 16))))


def half_cheetahs(steps):
    return vector("HalfCheetah-v5", 8, "sync", torques((steps, 8, 6), 1))


def native_vector(steps):
    return vector("CartPole-v1", 1024, "vector_entry_point", list(drawn(2, (steps, 1024))))


def stable_baselines3(steps):
    from stable_baselines3.common.env_util import make_vec_env

    return Loop(lambda: make_vec_env("CartPole-v1", 8), play_vec_env, list(drawn(2, (steps, 8))))


def simple_spread(steps):
    from mpe2 import simple_spread_v4

    agents = simple_spread_v4.parallel_env().possible_agents
    return Loop(simple_spread_v4.parallel_env, play_parallel, by_agent(agents, 5, steps))


def battle(steps):
    from magent2.environments import battle_v4

    return Loop(battle_v4.parallel_env, play_parallel, by_agent(battle_v4.parallel_env().possible_agents, 21, steps))

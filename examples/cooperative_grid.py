"""Two agents learn to meet on a grid, with tabular Q-learning, logged through the MARLAX tracer.

One of them must first step on the centre, which reveals a corner. Both are rewarded when they stand on it together.

    python examples/cooperative_grid.py --log-path grid-logs
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq

from rollbook.compat.marlax import Tracer

SIZE, CENTRE, PATIENCE = 3, (1, 1), 20
CORNERS = {"ul": (0, 2), "dr": (2, 0)}
MOVES = {"stay": (0, 0), "up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0)}


class Agent:
    def __init__(self):
        self.q_table = defaultdict(lambda: dict.fromkeys(MOVES, 0.0))

    def choose(self, state, epsilon, rng):
        values = self.q_table[state]
        return rng.choice(list(MOVES)) if rng.random() < epsilon else max(values, key=values.get)

    def learn(self, state, action, reward, next_state, terminated, alpha=0.2, gamma=0.9):
        target = reward + (0.0 if terminated else gamma * max(self.q_table[next_state].values()))
        self.q_table[state][action] += alpha * (target - self.q_table[state][action])


class Grid:
    def __init__(self, agents, rng):
        self.agents, self.rng = agents, rng

    def reset(self):
        self.positions = tuple((self.rng.randrange(SIZE), self.rng.randrange(SIZE)) for _ in self.agents)
        self.reward_loc, self.waited = None, 0
        return self.positions, self.reward_loc

    def step(self, actions):
        self.positions = tuple(
            (min(max(x + dx, 0), SIZE - 1), min(max(y + dy, 0), SIZE - 1))
            for (x, y), (dx, dy) in zip(self.positions, map(MOVES.get, actions), strict=True)
        )
        activated = self.reward_loc is None and CENTRE in self.positions
        if activated:
            self.reward_loc = self.rng.choice(list(CORNERS))
        collected = set(self.positions) == {CORNERS.get(self.reward_loc)}
        self.waited = 0 if collected else self.waited + 1
        info = {
            "activated": activated,
            "collected": collected,
            "terminated": collected or self.waited >= PATIENCE,
            "steps_without_reward": self.waited,
        }
        return (self.positions, self.reward_loc), [99 if collected else -1] * len(self.agents), info


def play(env, logger, who, frames):
    training = who == "training"
    logger._init_logger(100_000, 0, who)
    state = env.reset()
    for step in range(frames):
        epsilon = 1 - step / frames if training else 0.0
        actions = [agent.choose(state, epsilon, env.rng) for agent in env.agents]
        next_state, rewards, info = env.step(actions)
        logger._log_frame(step, next_state, rewards, info)
        if training:
            for agent, action, reward in zip(env.agents, actions, rewards, strict=True):
                agent.learn(state, action, reward, next_state, info["collected"])
        state = env.reset() if info["terminated"] else next_state
    logger._flush_logger()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--log-path", type=Path, default=Path("grid-logs"))
    parser.add_argument("--frames", type=int, default=100_000, help="of training")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)

    tracer = Tracer(arguments.log_path)
    env = Grid([Agent(), Agent()], rng)
    play(env, tracer, "training", arguments.frames)
    tracer.export_agents(env)

    # This half could be another script, on another day.
    tracer = Tracer(arguments.log_path)
    play(Grid(tracer.import_agents(Agent), rng), tracer, "testing", 2_000)

    frames = pq.read_table(arguments.log_path / "logs" / "testing_0.parquet").to_pydict()
    met, episodes = sum(frames["collected"]), sum(frames["terminated"])
    print(f"The agents met in {met} of {episodes} test episodes. Their frames are in {arguments.log_path / 'logs'}.")


if __name__ == "__main__":
    main()

"""Frames and agents for the tracer's tests, and the columns that its files must have."""

import random
from collections import defaultdict
from types import SimpleNamespace

import pyarrow.parquet as pq

ACTIONS = ["stay", "up", "down", "left", "right"]


class Agent:
    def __init__(self):
        self.q_table = self.first_table = defaultdict(lambda: dict.fromkeys(ACTIONS, 0.0))


def env_of(tables):
    return SimpleNamespace(agents=[SimpleNamespace(q_table=table) for table in tables])


def numbered_tables(count, offset=0.0):
    """Each agent's differs from the others', and its states are in no sorted order."""
    states = [(((3, 1), (0, 2)), "ul"), (((0, 0), (9, 9)), None)]
    return [
        {state: {action: agent + offset + n / 8 for n, action in enumerate(ACTIONS)} for state in states}
        for agent in range(count)
    ]


def frame(step=0, positions=((1, 2), (3, 4)), reward_loc=None, rewards=(-1, -1), **info):
    """The arguments of one `_log_frame`."""
    usual = {"activated": False, "collected": False, "terminated": False, "steps_without_reward": 0}
    return step, (positions, reward_loc), list(rewards), usual | info


def random_frames(count, agents=2, seed=0, ends=0.1):
    rng = random.Random(seed)
    return [
        frame(
            step,
            tuple((rng.randrange(11), rng.randrange(11)) for _ in range(agents)),
            rng.choice([None, None, "ul", "dr", "", "é"]),
            [rng.choice([-1, 99, 0.1]) for _ in range(agents)],
            activated=rng.random() < 0.5,
            collected=rng.random() < 0.5,
            terminated=rng.random() < ends,
            steps_without_reward=rng.randrange(50),
        )
        for step in range(count)
    ]


def log(tracer, frames, regime_idx=0, who="training", flush_every=1000):
    tracer._init_logger(flush_every, regime_idx, who)
    for arguments in frames:
        tracer._log_frame(*arguments)
    tracer._flush_logger()


def expected_columns(frames, regime_idx=0):
    """Names and values, in order."""
    columns = defaultdict(list)
    for step, (positions, reward_loc), rewards, info in frames:
        row = {"regime_idx": regime_idx, "frame_idx": step, "reward_loc": reward_loc}
        row |= {key: info[key] for key in ("activated", "collected", "terminated", "steps_without_reward")}
        for number, (x, y) in enumerate(positions, start=1):
            row |= {f"a{number}x": x, f"a{number}y": y}
        row |= {f"r{number}": reward for number, reward in enumerate(rewards, start=1)}
        for name, value in row.items():
            columns[name].append(value)
    return list(columns.items())


def file_columns(path):
    with open(path, "rb") as file:
        return list(pq.read_table(file).to_pydict().items())

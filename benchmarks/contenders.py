"""The same CartPole loop under each recorder. peers.py runs this file in that recorder's own environment.

Each recorder keeps every observation, action, reward and end, and is timed from opening its files to closing them.
Libraries are imported where they are used, because no environment has them all; the first pair is a warm-up.
"""

import json
import os
import sys
import warnings
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import seconds
from loggers import LOGGERS, logged


def play(env, actions, **reset):
    env.reset(seed=0, **reset)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset(**reset)


def transitions(env, actions):
    """The observation that each action was taken on, the action, and what came of it."""
    obs, _ = env.reset(seed=0)
    for action in actions:
        after, reward, terminated, truncated, _ = env.step(action)
        yield obs, action, reward, terminated, truncated, after
        obs = env.reset()[0] if terminated or truncated else after


def random_actions(steps):
    return np.random.default_rng(0).integers(2, size=steps).tolist()


@cache
def played(steps):
    return np.array([[*obs, action] for obs, action, *_ in transitions(gym.make("CartPole-v1"), random_actions(steps))])


def record_statistics(env, actions, folder):
    play(gym.wrappers.RecordEpisodeStatistics(env), actions)


def record_rollbook(env, actions, folder):
    """Through the server that ROLLBOOK_URL names, in whose store `folder` is a project."""
    import rollbook

    with rollbook.init(folder.name) as run:
        play(run.wrap(env), actions)


def read_rollbook(folder):
    import pyarrow.parquet as pq

    rows = pq.read_table(folder / "steps").sort_by([("episode", "ascending"), ("t", "ascending")])
    return np.column_stack([rows["obs"].combine_chunks().flatten().to_numpy().reshape(-1, 4), rows["action"]])


def record_rerun_log(env, actions, folder):
    """One `log` a step, with all its values: an entity for each, or `AnyValues`, takes two to five times as long."""
    import rerun as rr

    with rr.RecordingStream("bench") as stream:
        stream.save(folder / "steps.rrd")
        stream.set_log_time_enabled(False)
        stream.set_log_tick_enabled(False)
        for step, (obs, *scalars, after) in enumerate(transitions(env, actions)):
            stream.set_time("step", sequence=step)
            stream.log("steps", rr.Scalars(np.array([*obs.tolist(), *scalars])))
            if scalars[-1] or scalars[-2]:
                stream.log("finals", rr.Scalars(after))


def record_rerun_columns(env, actions, folder):
    """The loop keeps each episode in a list itself, and hands it over whole."""
    import rerun as rr

    with rr.RecordingStream("bench") as stream:
        stream.save(folder / "steps.rrd")
        rows = []
        for step, (obs, *scalars, after) in enumerate(transitions(env, actions), start=1):
            rows.append([*obs.tolist(), *scalars])
            ended = scalars[-1] or scalars[-2]
            if ended or step == len(actions):
                rows.append([*after.tolist(), *[np.nan] * len(scalars)])
                times = rr.TimeColumn("step", sequence=np.arange(step + 1 - len(rows), step + 1))
                stream.send_columns("steps", [times], rr.Scalars.columns(scalars=np.array(rows)))
                rows = []


def read_rerun(folder):
    from rerun.chunk import RrdReader

    times, rows = [], []
    for chunk in RrdReader(folder / "steps.rrd").stream():
        if chunk.entity_path == "/steps":
            batch = chunk.to_record_batch()
            times.append(batch["step"].to_numpy())
            rows.append(batch["Scalars:scalars"].flatten().to_numpy().reshape(len(batch), -1))
    times, rows = np.concatenate(times), np.concatenate(rows)
    acted = ~np.isnan(rows[:, 4])
    return rows[acted][np.argsort(times[acted]), :5]


def record_envlogger(env, actions, folder):
    import dm_env
    import envlogger

    class Adapter(dm_env.Environment):
        """EnvLogger takes only these. A discount of 0 tells a termination from a truncation."""

        seed = 0

        def reset(self):
            obs, _ = env.reset(seed=self.seed)
            self.seed = None
            return dm_env.restart(obs)

        def step(self, action):
            obs, reward, terminated, truncated, _ = env.step(action)
            kind = dm_env.termination if terminated else dm_env.truncation if truncated else dm_env.transition
            return kind(reward, obs)

        def observation_spec(self):
            return dm_env.specs.Array((4,), np.float32)

        def action_spec(self):
            return dm_env.specs.DiscreteArray(2)

    with envlogger.EnvLogger(Adapter(), data_directory=str(folder)) as logged:
        logged.reset()
        for action in actions:
            if logged.step(action).last():
                logged.reset()


def read_envlogger(folder):
    import envlogger

    with envlogger.Reader(str(folder)) as reader:
        pairs = list(pairwise(reader.steps))
    return np.array([[*step.timestep.observation, then.action] for step, then in pairs if not then.timestep.first()])


def record_minari(env, actions, folder):
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    collector = minari.DataCollector(env)
    # Or it would seed every episode afresh, which takes time and gives other episodes than the bare loop's.
    play(collector, actions, options={"minari_autoseed": False})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it asks for an author and a link
        collector.create_dataset("bench-v0")
    collector.close()


def read_minari(folder):
    import minari

    episodes = minari.MinariDataset(folder / "bench-v0" / "data").iterate_episodes()
    return np.concatenate([np.column_stack([episode.observations[:-1], episode.actions]) for episode in episodes])


# How each records, and how it reads back a row of observation and action for each step.
CONTENDERS = {
    "statistics": (record_statistics, None),
    "rollbook": (record_rollbook, read_rollbook),
    "rerun_log": (record_rerun_log, read_rerun),
    "rerun_columns": (record_rerun_columns, read_rerun),
    "envlogger": (record_envlogger, read_envlogger),
    "minari": (record_minari, read_minari),
}


def pair(name, steps, folder, bare_first):
    """The seconds of a recorded and of a bare loop, and the bytes of the recording, which is read back and checked."""
    (record, read), folder = CONTENDERS[name], Path(folder)
    actions = random_actions(steps)
    loops = {
        "recorded": partial(record, gym.make("CartPole-v1"), actions, folder),
        "bare": partial(play, gym.make("CartPole-v1"), actions),
    }
    answer = {side: seconds(loops[side]) for side in sorted(loops, reverse=not bare_first)}
    if read is not None and not np.array_equal(read(folder), played(steps)):
        raise SystemExit(f"{name} did not keep the {steps:,} steps as they were played")
    return answer | {"bytes": sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())}


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for request in map(json.loads, sys.stdin):
        print(json.dumps((logged if request["name"] in LOGGERS else pair)(**request)), file=answers, flush=True)

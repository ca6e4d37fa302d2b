"""Ray actors record CartPole into one run, and Ray Data then reduces its steps across the cluster's nodes.

By itself it starts Ray on this machine and records into ./rollbook-data. On a cluster, set RAY_ADDRESS, and set
ROLLBOOK_URL to a server, or to a folder that every node has.
"""

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

import rollbook
from rollbook.analysis import to_ray

config = {"players": 2, "episodes": 100, "epsilon": 0.3}


@ray.remote(num_cpus=1, scheduling_strategy="SPREAD")
class Player:
    def __init__(self, run, seed):
        self.run = run  # a copy, which joins the run as a writer of its own
        self.env = run.wrap(gym.make("CartPole-v1"), name=f"player-{seed}")
        self.rng = np.random.default_rng(seed)

    def play(self, episodes):
        for _ in range(episodes):
            obs, _ = self.env.reset(seed=int(self.rng.integers(2**31)))
            done = False
            while not done:
                explores = self.rng.random() < config["epsilon"]
                action = int(self.rng.integers(2) if explores else obs[2] + obs[3] > 0)
                obs, _, terminated, truncated, _ = self.env.step(action)
                done = terminated or truncated

    def finish(self):
        """Ray kills an actor without running its exit handlers, so each one finishes its own writer."""
        return self.run.finish()


def tilts(steps):
    """Each node reduces its own blocks to a row for each action, and only those rows travel."""
    tilt = pc.list_element(steps["obs"], 2).cast(pa.float64())
    rows = pa.table({"action": steps["action"], "tilt": tilt})
    return rows.group_by("action").aggregate([("tilt", "sum"), ("tilt", "count")])


ray.init()
with rollbook.init("cartpole", name="ray-actors", config=config) as run:
    players = [Player.remote(run, seed) for seed in range(config["players"])]
    ray.get([player.play.remote(config["episodes"]) for player in players])
    ray.get([player.finish.remote() for player in players])
    del players  # frees their CPUs for the reduction

steps = to_ray(rollbook.open(), "steps", run=run.id, columns=["obs", "action"], phase="train")
sums = pa.Table.from_pylist(steps.map_batches(tilts, batch_format="pyarrow", batch_size=None).take_all())
totals = sums.group_by("action").aggregate([("tilt_sum", "sum"), ("tilt_count", "sum")])
for row in totals.sort_by("action").to_pylist():
    count = row["tilt_count_sum"]
    print(f"action {row['action']}: {count} steps, at a mean tilt of {row['tilt_sum_sum'] / count:.9f}")

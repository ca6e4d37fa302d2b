"""Records a search for a CartPole policy, and then clones the best tenth of its episodes straight from the store."""

import gymnasium as gym
import numpy as np

import rollbook

BEST_TENTH = "ntile(10) over (order by total_reward desc) = 1"


def play(env, weights, seed):
    """The score of one episode under a linear policy."""
    obs, _ = env.reset(seed=seed)
    score, done = 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(int(obs @ weights > 0))
        score, done = score + reward, terminated or truncated
    return score


with rollbook.init("cartpole", name="cross-entropy") as run:
    env, rng = run.wrap(gym.make("CartPole-v1")), np.random.default_rng(0)
    mean, spread = np.zeros(4), np.ones(4)
    for generation in range(5):
        tried = rng.normal(mean, spread, (40, 4))
        order = np.argsort([play(env, weights, 40 * generation + at) for at, weights in enumerate(tried)])
        mean, spread = tried[order[-8:]].mean(axis=0), tried[order[-8:]].std(axis=0)

book = rollbook.open()
batches = book.transitions(run.id, batch_size=256, where=BEST_TENTH)

weights = np.zeros(4)  # of a logistic regression from the observation to the action
for _epoch in range(10):
    for batch in batches:
        pushes_right = 1 / (1 + np.exp(-batch["obs"] @ weights))
        # A least-squares step, since the four observations differ widely in scale and go together.
        weights += np.linalg.lstsq(batch["obs"], batch["action"] - pushes_right, rcond=None)[0]

scores = np.sort(book.run(run.id).episodes()["total_reward"].to_numpy())
clone = np.mean([play(gym.make("CartPole-v1"), weights, seed) for seed in range(1000, 1020)])
print(f"the run scores {scores.mean():.0f}, its best tenth {scores[-20:].mean():.0f}, and the clone {clone:.0f}")

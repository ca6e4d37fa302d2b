"""Tabular Q-learning on FrozenLake, with every step, episode and a few Q-tables recorded."""

import gymnasium as gym
import numpy as np

import rollbook

config = {"episodes": 600, "alpha": 0.5, "gamma": 0.95, "epsilon": 0.1, "seed": 0}

with rollbook.init("frozen-lake", name="q-learning", config=config) as run:
    env = run.wrap(gym.make("FrozenLake-v1", is_slippery=False))
    rng = np.random.default_rng(config["seed"])
    q = np.ones((env.observation_space.n, env.action_space.n))  # optimism makes it try every move

    for episode in range(config["episodes"]):
        state, _ = env.reset(seed=config["seed"] if episode == 0 else None)
        done = False
        while not done:
            explores = rng.random() < config["epsilon"]
            action = int(rng.integers(env.action_space.n) if explores else q[state].argmax())
            next_state, reward, terminated, truncated, _ = env.step(action)
            target = reward + (0 if terminated else config["gamma"] * q[next_state].max())
            q[state, action] += config["alpha"] * (target - q[state, action])
            state, done = next_state, terminated or truncated

        if (episode + 1) % 200 == 0:
            run.save_qtable(q)
            run.log({"start_value": q[0].max()})
            print(f"episode {episode + 1}: mean score {rollbook.recorder_of(env).summary().reward:.2f}")

stored = rollbook.open().run(run.id)
print("moves of the last episode:", stored.rollout(config["episodes"] - 1).values("action"))

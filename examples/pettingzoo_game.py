"""Two random players at PettingZoo's tic-tac-toe, and who won how often."""

import numpy as np
from pettingzoo.classic.tictactoe import tictactoe

import rollbook

with rollbook.init("tic-tac-toe", name="random-players") as run:
    env = run.wrap(tictactoe.env())
    rng = np.random.default_rng(0)

    for game in range(50):
        env.reset(seed=game)
        for _agent in env.agent_iter():
            obs, reward, terminated, truncated, info = env.last()
            over = terminated or truncated
            env.step(None if over else int(rng.choice(np.flatnonzero(obs["action_mask"]))))

stored = rollbook.open().run(run.id)
for player in env.possible_agents:
    returns = stored.episodes(agent=player)["total_reward"].to_pylist()
    print(f"{player} won {returns.count(1)} of {len(returns)} games")
print("the first game:", [step.actions for step in stored.rollout(0)])

"""Loops over PettingZoo envs that note each agent's transitions as a learner would, and their comparison with a run."""

import copy
from collections import defaultdict

import numpy as np

from support.taps import Episode, entry, same


def _choose(env, agent, obs, rng):
    if isinstance(obs, dict) and "action_mask" in obs:
        return int(rng.choice(np.flatnonzero(obs["action_mask"])))
    return int(rng.integers(env.action_space(agent).n))


def play_parallel(env, seed):
    """One episode. Returns each agent's life."""
    rng, (obs, _), lives = np.random.default_rng(seed), env.reset(seed=seed), {}
    while env.agents:
        actions = {agent: _choose(env, agent, obs[agent], rng) for agent in env.agents}
        for agent in [agent for agent in actions if agent not in lives]:
            lives[agent] = Episode(seed, [copy.deepcopy(obs[agent])])
        obs, rewards, terminated, truncated, _ = env.step(actions)
        for agent, action in actions.items():
            life = lives[agent]
            life.actions.append(action)
            life.obs.append(copy.deepcopy(obs[agent]))
            life.rewards.append(float(rewards[agent]))
            life.flags.append((bool(terminated[agent]), bool(truncated[agent])))
    return lives


def play_turns(env, seed):
    """One episode, noted from `last()` alone: its reward is all that came since the agent's previous action."""
    rng, lives = np.random.default_rng(seed), defaultdict(lambda: Episode(seed, []))
    env.reset(seed=seed)
    for agent in env.agent_iter():
        obs, reward, terminated, truncated, _ = env.last()
        life = lives[agent]
        life.obs.append(copy.deepcopy(obs))
        if life.actions:
            life.rewards.append(float(reward) + (life.rewards.pop() if len(life.rewards) > len(life.flags) else 0))
            life.flags.append((bool(terminated), bool(truncated)))
        else:
            life.rewards.append(float(reward))  # from before its first action, toward which it counts
        if terminated or truncated:
            env.step(None)
        else:
            life.actions.append(_choose(env, agent, obs, rng))
            env.step(life.actions[-1])
    return dict(lives)


def assert_equals_lives(run, episodes):
    """`episodes` has what `play_parallel` or `play_turns` returned for each."""
    for number, lives in enumerate(episodes):
        rollout, rows = run.rollout(number), run.episodes(episode=number).to_pylist()
        assert sorted(row["agent"] for row in rows) == sorted(lives)
        for row in rows:
            life, arrays = lives[row["agent"]], rollout.arrays(row["agent"])
            steps = range(len(life.actions))
            assert (row["length"], row["outcome"], row["seed"]) == (len(steps), life.outcome, life.seed)
            assert same([entry(arrays["obs"], t) for t in steps], life.obs[:-1])
            assert same([entry(arrays["next_obs"], t) for t in steps], life.obs[1:])
            assert arrays["next_obs_valid"].all()
            assert arrays["action"].tolist() == life.actions
            assert np.allclose(arrays["reward"], life.rewards, rtol=1e-12, atol=1e-12)
            assert list(zip(arrays["terminated"], arrays["truncated"], strict=True)) == life.flags
    assert run.dropped == {}

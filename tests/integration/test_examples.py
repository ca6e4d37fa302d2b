"""The examples run, and store what they say. The one that needs torch is with Stable-Baselines3's tests."""

import gymnasium as gym

from support.examples import run_example


def test_q_learning_stores_a_table_that_reaches_the_goal():
    _, run = run_example("q_learning.py")
    assert (run.episodes().num_rows, len(run.qtables()), run.metrics().num_rows) == (600, 3, 3)
    env, policy = gym.make("FrozenLake-v1", is_slippery=False), run.qtable().policy()
    state, _ = env.reset()
    for _ in range(6):
        state, reward, *_ = env.step(int(policy[state]))
    assert reward == 1


def test_the_pettingzoo_game_stores_legal_zero_sum_games():
    printed, run = run_example("pettingzoo_game.py")
    assert run.episodes().num_rows == 100 and "of 50 games" in printed
    for rollout in run.rollouts():
        moves = [move for step in rollout for move in step.actions.values()]
        assert 5 <= len(set(moves)) == len(moves) == len(rollout)
        assert sum(rollout.arrays(player)["reward"].sum() for player in rollout.agents) == 0


def test_the_hand_written_loop_stores_births_and_deaths():
    _, run = run_example("hand_written_loop.py")
    lives = run.episodes().to_pylist()
    assert {life["outcome"] for life in lives} == {"terminated", "truncated"} and len(lives) > 3 * 5
    rollouts = list(run.rollouts())
    assert [rollout.seed for rollout in rollouts] == [0, 1, 2, 3, 4]
    for life in lives:
        if life["outcome"] == "terminated":
            energy = rollouts[life["episode"]].arrays(int(life["agent"].removeprefix("~")))["next_obs"]
            assert energy[-1] == 0 and energy[:-1].all()


def test_behaviour_cloning_reaches_the_score_of_the_best_tenth():
    printed, run = run_example("behaviour_cloning.py")
    scores = sorted(run.episodes()["total_reward"].to_pylist())
    best_tenth = sum(scores[-20:]) / 20
    assert len(scores) == 200 and best_tenth > 1.4 * sum(scores) / 200
    assert float(printed.split()[-1]) >= best_tenth

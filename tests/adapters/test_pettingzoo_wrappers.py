"""PettingZoo's parallel and turn-based envs, with agents that are born and die."""

import copy
import pickle
from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.test.example_envs import generated_agents_env_v0, generated_agents_parallel_v0
from pettingzoo.utils import BaseWrapper, aec_to_parallel, parallel_to_aec

import rollbook
from support.agent_taps import assert_equals_lives, play_parallel, play_turns
from support.taps import stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning", "ignore::UserWarning:pettingzoo")

STAYS = {"ant": [(0, 6)], "bee": [(0, 2)], "cat": [(1, 4)]}


class Meadow(ParallelEnv):
    """Each agent is present for its stays, from one step count to another. It sees the count, and earns 1 a step.

    With `repeats`, the dead stay in every dict, with their last flag and a reward of `pension`.
    """

    metadata: ClassVar = {"name": "meadow", "render_modes": []}
    render_mode = None

    def __init__(self, stays=STAYS, repeats=False, pension=0.0):
        self.pension = pension
        self.stays, self.repeats, self.possible_agents = stays, repeats, list(stays)
        self.observation_spaces = dict.fromkeys(stays, spaces.Discrete(100))
        self.action_spaces = dict.fromkeys(stays, spaces.Discrete(3))

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, self._present(0)
        self.ever = list(self.agents)
        return dict.fromkeys(self.agents, 0), {agent: {"t": 0} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        before, self.agents = self.agents, self._present(self.t)
        self.ever += self.agents
        told = list(dict.fromkeys(self.ever if self.repeats else before + self.agents))
        return (
            dict.fromkeys(told, self.t),
            {agent: 1.0 if agent in before else self.pension * (agent not in self.agents) for agent in told},
            {agent: agent not in self.agents for agent in told},
            dict.fromkeys(told, False),
            {agent: {"t": self.t} for agent in told},
        )

    def _present(self, t):
        return [agent for agent, stays in self.stays.items() if any(start <= t < end for start, end in stays)]


class Spy(BaseWrapper):
    """Notes each method that is called on it."""

    def __init__(self, env):
        super().__init__(env)
        self.calls = []

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        if callable(found) and not name.startswith("_"):
            self.calls.append(name)
        return found


def lives(run):
    columns = ["agent", "life", "length", "total_reward", "outcome"]
    return sorted(tuple(row[name] for name in columns) for row in run.episodes().to_pylist())


def play_moves(env, moves, look=lambda env: env.last()):
    env.reset()
    moves = iter(moves)
    for agent in env.agent_iter():
        look(env)
        env.step(None if env.terminations[agent] or env.truncations[agent] else next(moves))


SECOND_PLAYER_WINS = [0, 3, 1, 4, 8, 5]


def test_a_win_by_the_second_player_returns_minus_one_and_one_once_each(url):
    with rollbook.init(url=url, strict=True) as run:
        play_moves(run.wrap(tictactoe.env()), SECOND_PLAYER_WINS)
        assert run.step == 6
    run = stored(url)
    assert lives(run) == [("player_1", 0, 3, -1, "terminated"), ("player_2", 0, 3, 1, "terminated")]
    rollout = run.rollout(0)
    assert [list(step.actions.values()) for step in rollout] == [[move] for move in SECOND_PLAYER_WINS]
    assert rollout.arrays("player_1")["reward"].tolist() == [0, 0, -1]
    assert run.steps().num_rows == 7


def test_games_of_tic_tac_toe_give_the_transitions_that_each_player_saw(store):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(tictactoe.env())
        games = [play_turns(env, seed) for seed in range(6)]
    assert_equals_lives(stored(store), games)


def test_an_illegal_move_ends_the_game_for_both(store):
    with rollbook.init(url=store, strict=True) as run:
        play_moves(run.wrap(tictactoe.env()), [0, 1, 0])
    assert lives(stored(store)) == [("player_1", 0, 2, -1, "terminated"), ("player_2", 0, 1, 0, "terminated")]


LOOKS = {
    "last": lambda env: env.last(),
    "never": lambda env: env.last(observe=False),
    "at everyone twice": lambda env: [env.observe(agent) for agent in env.possible_agents * 2],
}


@pytest.mark.parametrize("look", LOOKS)
def test_the_wrapper_calls_nothing_that_the_loop_did_not_and_looking_makes_no_rows(store, look):
    bare, beneath = Spy(tictactoe.raw_env()), Spy(tictactoe.raw_env())
    play_moves(bare, SECOND_PLAYER_WINS, LOOKS[look])
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(beneath, episodes_per_lane=1)
        play_moves(env, SECOND_PLAYER_WINS, LOOKS[look])
        assert rollbook.recorder_of(env).done
    assert beneath.calls == bare.calls
    run = stored(store)
    assert [life[:3] for life in lives(run)] == [("player_1", 0, 3), ("player_2", 0, 3)]
    assert run.steps().num_rows == 7
    assert run.rollout(0).arrays("player_1")["next_obs_valid"].tolist() == [look != "never"] * 3


def test_a_game_that_is_left_at_its_last_move_is_complete(store):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(tictactoe.env())
        for moves in (SECOND_PLAYER_WINS, [0, 1, 2]):
            env.reset()
            for move in moves:
                env.last()
                env.step(move)
    assert stored(store).episodes()["outcome"].to_pylist() == ["terminated"] * 2 + ["interrupted"] * 2


@pytest.mark.parametrize("repeats", [False, True])
def test_agents_that_are_born_and_die_each_have_one_life(url, repeats):
    with rollbook.init(url=url, strict=True) as run:
        env = run.wrap(Meadow(repeats=repeats))
        episodes = [play_parallel(env, seed) for seed in range(2)]
    assert_equals_lives(stored(url), episodes)
    assert stored(url).steps().num_rows == 2 * (6 + 2 + 3)


@pytest.mark.parametrize("repeats", [False, True])
def test_an_id_that_is_used_again_is_a_new_life(store, repeats):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(Meadow({"ant": [(0, 7)], "bee": [(0, 2), (4, 7)]}, repeats))
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.possible_agents, 1))  # the dead are sent actions too
    expected = [("ant", 0, 7, 7), ("bee", 0, 2, 2), ("bee", 1, 3, 3)]
    assert lives(stored(store)) == [(*life, "terminated") for life in expected]


def test_rewards_for_the_dead_are_warned_about_and_counted(store):
    with pytest.warns(rollbook.RollbookWarning, match="'bee'.* not alive") as caught, rollbook.init(url=store) as run:
        episode = play_parallel(run.wrap(Meadow(repeats=True, pension=0.5)), 0)
    assert len(caught) == 1 and stored(store).dropped == {"rewards": 4 + 2}
    expected = [(name, 0, *[len(life.actions)] * 2, "terminated") for name, life in sorted(episode.items())]
    assert lives(stored(store)) == expected


class Duel(AECEnv):
    """The first move ends `a`. With `late_reward`, `b` then moves and pays it; else `a`'s closing step ends `b`."""

    def __init__(self, late_reward):
        self.late_reward = late_reward

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = ["a", "b"], "a"
        self.rewards, self.infos = {"a": 0, "b": 0}, {"a": {}, "b": {}}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}

    def step(self, action):
        agent = self.agent_selection
        if action is None:
            self.agents.remove(agent)
            self.terminations["b"], self.agent_selection = True, "b"
        else:
            self.terminations[agent] = True
            self.rewards["a"] = 5 * (agent == "b")
            self.agent_selection = "b" if self.late_reward and agent == "a" else "a"


def test_a_closing_step_that_ends_another_agent_does_not_move_the_clock(store):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(Duel(late_reward=False))
        for _ in range(2):
            play_moves(env, [1], look=id)
        assert run.step == 2
    assert stored(store).episodes()["step"].to_pylist() == [1, 1, 2, 2]
    assert set(lives(stored(store))) == {("a", 0, 1, 0, "terminated"), ("b", 0, 0, 0, "terminated")}


def test_a_reward_after_an_agents_end_in_turns_is_warned_about_and_counted(store):
    with pytest.warns(rollbook.RollbookWarning, match="'a'.* not alive"), rollbook.init(url=store) as run:
        play_moves(run.wrap(Duel(late_reward=True)), [1, 1], look=id)
    assert stored(store).dropped == {"rewards": 1}


def test_agents_that_are_born_and_die_in_turns_each_have_one_life(store):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(parallel_to_aec(Meadow()))
        episodes = [play_turns(env, seed) for seed in range(2)]
        assert run.step == 2 * (6 + 2 + 3)
    assert_equals_lives(stored(store), episodes)


def test_an_id_that_is_used_again_in_turns_is_a_new_life(store):
    with rollbook.init(url=store, strict=True) as run:
        play_moves(run.wrap(parallel_to_aec(Meadow({"ant": [(0, 7)], "bee": [(0, 2), (4, 7)]}))), [1] * 12)
    expected = [("ant", 0, 7, 7), ("bee", 0, 2, 2), ("bee", 1, 3, 3)]
    assert lives(stored(store)) == [(*life, "terminated") for life in expected]
    assert stored(store).rollout(0).arrays("bee")["next_obs"].tolist() == [1, 2, 5, 6, 7]


def test_an_env_may_be_converted_after_it_is_wrapped(store):
    with rollbook.init(url=store, strict=True) as run:
        play_turns(parallel_to_aec(run.wrap(Meadow())), 0)
        env = aec_to_parallel(run.wrap(parallel_to_aec(Meadow({"dog": [(0, 3)], "elk": [(0, 3)]}))))
        play_parallel(env, 0)
        assert rollbook.recorder_of(env).summary().episodes == 2
    expected = [("ant", 6), ("bee", 2), ("cat", 3), ("dog", 3), ("elk", 3)]
    assert lives(stored(store)) == [(agent, 0, length, length, "terminated") for agent, length in expected]


def test_generated_agents_earn_what_the_loop_saw(store):
    earned = {}
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(generated_agents_parallel_v0.parallel_env())
        env.reset(seed=3)
        for _ in range(60):
            _, rewards, *_ = env.step(dict.fromkeys(env.agents, 0))
            earned |= {agent: earned.get(agent, 0) + reward for agent, reward in rewards.items()}
    totals = [(agent, total) for agent, _, _, total, _ in lives(stored(store)) if total]
    assert totals == sorted((agent, total) for agent, total in earned.items() if total)
    assert "terminated" in stored(store).episodes()["outcome"].to_pylist()


@pytest.mark.parametrize("make", [tictactoe.env, generated_agents_env_v0.env])
def test_a_wrapped_aec_env_passes_api_test(store, make):
    with rollbook.init(url=store, strict=True) as run:
        api_test(run.wrap(make()), num_cycles=20)
    assert stored(store).steps(columns=["t"]).num_rows > 0


@pytest.mark.parametrize("make", [Meadow, generated_agents_parallel_v0.parallel_env])
def test_a_wrapped_parallel_env_passes_parallel_api_test(store, make):
    with rollbook.init(url=store, strict=True) as run:
        parallel_api_test(run.wrap(make()), num_cycles=20)
    assert stored(store).steps(columns=["t"]).num_rows > 0


def test_the_env_keeps_its_attributes_and_its_complaints(store):
    with rollbook.init(url=store, strict=True) as run:
        inner = Meadow()
        env = run.wrap(inner)
        env.repeats = True
        assert inner.repeats and env._present(0) == ["ant", "bee"] and str(env) == "meadow"
        game = run.wrap(tictactoe.env())
        with pytest.raises(AssertionError, match="reset"):
            game.step(0)


def test_the_stream_names_the_env_its_wrappers_and_its_spaces(store):
    with rollbook.init(url=store) as run:
        play_turns(run.wrap(tictactoe.env()), 0)
    (stream,) = rollbook.open(store).sql("select * from streams").to_pylist()
    assert stream["env_id"].startswith("tictactoe") and stream["wrappers"][-1] == "OrderEnforcingWrapper"
    assert stream["action_space"] == "{'player_1': Discrete(9), 'player_2': Discrete(9)}"


@pytest.mark.parametrize(("make", "play"), [(Meadow, play_parallel), (lambda: parallel_to_aec(Meadow()), play_turns)])
def test_a_deep_copy_records_nothing_and_a_pickled_one_records(store, make, play):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(make())
        play(copy.deepcopy(env), 0)
        twin_run, twin = pickle.loads(pickle.dumps((run, env)))
        episode = play(twin, 1)
        assert twin_run.finish()
    assert_equals_lives(stored(store), [episode])
    assert stored(store).episodes().num_rows == 3


def test_a_reward_that_is_a_matrix_costs_only_itself(store):
    class ManyObjectives(Meadow):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, {agent: np.full((2, 2), reward) for agent, reward in rewards.items()}, *rest

    with pytest.warns(rollbook.RollbookWarning, match="a reward"), rollbook.init(url=store) as run:
        env = run.wrap(ManyObjectives())
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, 0))
    assert [life[2] for life in lives(stored(store))] == [6, 2, 3]

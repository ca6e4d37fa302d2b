"""Envs that step dicts by agent, with `"__all__"` among their flags."""

import copy
import dataclasses
import pickle

import gymnasium as gym
import pytest

import rollbook
from support.markets import FiniteStateMachineEnv, GymnasiumRace, Order, PhantomEnv, Race, StackelbergEnv


@pytest.fixture
def run(store):
    with rollbook.init(url=store, strict=True) as run:
        yield run


def stored(run, store):
    run.finish()
    return rollbook.open(store).run(run.id)


def play(env, seed=0):
    """One episode, in which every observation is answered. Returns each step's actions and results."""
    obs, _ = env.reset(seed=seed)
    steps, is_over = [], False
    while not is_over:
        actions = {agent: seen + 1 for agent, seen in obs.items()}
        obs, _, terminated, truncated, _ = result = env.step(actions)
        steps.append(copy.deepcopy((actions, result)))
        is_over = terminated["__all__"] or truncated is True or truncated["__all__"]
    return steps


def lives(found):
    rows = found.episodes().to_pylist()
    return sorted((row["episode"], row["agent"], row["length"], row["total_reward"], row["outcome"]) for row in rows)


@pytest.mark.parametrize(
    ("kind", "stages"),
    [
        (PhantomEnv, [None, None]),
        (FiniteStateMachineEnv, ["order", "deliver"]),
        (StackelbergEnv, ["leaders", "followers"]),
    ],
)
def test_a_phantom_env_is_stored_with_its_stages_and_messages(run, store, kind, stages):
    bare, env = kind(), run.wrap(kind())
    expected = [play(bare, seed) for seed in range(3)]
    assert [play(env, seed) for seed in range(3)] == expected
    assert run.step == 18
    found = stored(run, store)
    rollouts = found.rollouts()
    assert [rollout.seed for rollout in rollouts] == [0, 1, 2]
    assert [step.stage for rollout in rollouts for step in rollout] == stages * 9
    assert [tuple(message)[:3] for rollout in rollouts for step in rollout for message in step.messages] == [
        (sent.sender_id, sent.receiver_id, dataclasses.asdict(sent.payload))
        for sent in bare.network.resolver.every_message
    ]
    assert [len(step.messages) for step in rollouts[0]] == [2, 1, 2, 1, 1, 1]
    for rollout, steps in zip(rollouts, expected, strict=True):
        assert rollout.values("action", "shop") == [actions.get("shop") for actions, _ in steps]
        assert rollout.values("reward", "mill") == [result.rewards.get("mill") for _, result in steps]
    assert [life for life in lives(found) if life[1] == "stall"] == [
        (episode, "stall", 1, steps[1][1].rewards["stall"], "terminated") for episode, steps in enumerate(expected)
    ]


@pytest.mark.parametrize("enable_tracking", [False, True])
def test_the_resolver_is_left_as_it_would_be_without_the_wrapper(run, enable_tracking):
    bare, env = PhantomEnv(enable_tracking), run.wrap(PhantomEnv(enable_tracking))
    for each in (bare, env):
        play(each)
        with pytest.raises(AttributeError):
            each.step(None)
    assert vars(env.network.resolver) == vars(bare.network.resolver)
    assert len(env.network.resolver.tracked_messages) == 8 * enable_tracking


def test_messages_are_kept_if_a_reset_sends_them_or_the_env_clears_its_tracking(run, store):
    class Tidy(PhantomEnv):
        def reset(self, seed=None, options=None):
            self.network.send("shop", "mill", Order(99))
            return super().reset(seed)

        def step(self, actions):
            result = super().step(actions)
            self.network.resolver.clear_tracked_messages()
            return result

    play(run.wrap(Tidy(enable_tracking=True)))
    rollout = stored(run, store).rollout(0)
    assert [len(step.messages) for step in rollout] == [3, 1, 2, 1, 1, 1]
    assert rollout[0].messages[0].payload == {"units": 99}


def test_the_wrapper_passes_for_the_env_and_survives_copying(run, store):
    bare = FiniteStateMachineEnv()
    with run.wrap(bare) as env:
        assert isinstance(env, FiniteStateMachineEnv) and not isinstance(env, StackelbergEnv)
        assert env.unwrapped is bare and env["shop"] == "the shop" and env.current_stage == "order"
        env.tax = 2
        assert bare.tax == 2
        outer = gym.wrappers.OrderEnforcing(env)
        assert play(copy.deepcopy(env)) == play(pickle.loads(pickle.dumps(env))) == play(outer)
        assert rollbook.recorder_of(outer).summary().episodes == 3
        with pytest.raises(ValueError, match="wrap it once"):
            run.wrap(outer)
    assert [sum(len(step.messages) for step in rollout) for rollout in stored(run, store).rollouts()] == [8, 8]


@pytest.mark.parametrize("make", [Race, GymnasiumRace, lambda: gym.wrappers.OrderEnforcing(GymnasiumRace())])
def test_an_ended_agent_that_is_still_mentioned_has_one_life(run, store, make):
    env = run.wrap(make())
    assert play(env) == play(env) == play(make())
    env.close()
    each = [("~1", 1, 1.0, "terminated"), ("~3", 3, 9.0, "terminated")]
    assert lives(stored(run, store)) == [(episode, *life) for episode in range(2) for life in each]


def test_an_id_that_observes_again_begins_another_life(run, store):
    class Respawning(Race):
        def step(self, action_dict):
            obs, _, ends, truncated, _ = super().step(action_dict)
            return obs, {1: float(self.t != 2), 3: 1.0}, ends | {1: self.t == 1}, truncated, {}

    play(run.wrap(Respawning()))
    assert [life[1:4] for life in lives(stored(run, store))] == [("~1", 1, 1.0), ("~1", 1, 1.0), ("~3", 3, 3.0)]


def test_a_time_limit_around_a_phantom_env_truncates_everyone(run, store):
    play(run.wrap(gym.wrappers.TimeLimit(FiniteStateMachineEnv(), 3)))
    found = stored(run, store)
    assert [step.stage for step in found.rollout(0)] == ["order", "deliver", "order"]
    assert [life[4] for life in lives(found)] == ["truncated", "truncated", "terminated"]


class OneSeat(gym.Wrapper):
    """The shop's view of a market, in which the others always choose 1."""

    action_space = gym.spaces.Discrete(3)

    def reset(self, **keywords):
        return self.env.reset(**keywords)[0]["shop"], {}

    def step(self, action):
        self.env.step({"shop": action})
        obs, rewards, _, truncated, _ = self.env.step({"mill": 1})
        return obs["shop"], rewards["shop"], False, truncated["__all__"], {}


def test_a_wrapper_that_plays_the_others_makes_a_single_agent_env(run, store):
    env = run.wrap(OneSeat(PhantomEnv()))
    env.reset(seed=0)
    total = sum(env.step(0)[1] for _ in range(3))
    assert lives(stored(run, store)) == [(0, "agent", 3, total, "truncated")]


@pytest.mark.parametrize("result", [({1: 0}, {1: 1.0}, {"__all__": False}, {}), (0, 1.0, False, False, {})])
def test_a_step_of_another_form_is_counted_as_dropped(store, result):
    class Odd(Race):
        def step(self, action_dict):
            return result

    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="steps are not recorded"):
        env = run.wrap(Odd())
        env.reset()
        assert env.step({1: 0}) is result
    assert rollbook.open(store).run(run.id).dropped == {"steps": 1}


def test_what_cannot_be_recorded_is_refused(run):
    class MultiAgentEnv:  # as other libraries name their envs that step lists
        def reset(self):
            return [0]

        def step(self, actions):
            return [0], [0.0], [False], [{}]

    with pytest.raises(TypeError, match=r"does not take a MultiAgentEnv; .*agent_recorder.*RLlib and Phantom"):
        run.wrap(MultiAgentEnv())
    with pytest.raises(ValueError, match="reset by its loop"):
        run.wrap(Race(), autoreset="same_step")

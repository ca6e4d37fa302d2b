"""A rollout gives back each step as it was recorded."""

import enum

import numpy as np
import pyarrow as pa
import pytest

import rollbook
from rollbook import RollbookError

Stage = enum.Enum("Stage", ["BUY", "SELL"])
SHOP, MILL = ("shop", 1), 7


@pytest.fixture
def market(url):
    """The shop acts at steps 0 and 2 and the mill at step 1. Each is paid on the other's turn."""
    with rollbook.init(url=url, strict=True) as run:
        recorder = run.agent_recorder()
        recorder.reset({SHOP: 10}, seed=3)
        recorder.annotate(params={"price": None}, repeat=1, metrics={"a": 1})
        order = [(SHOP, MILL, {"units": 2}), (MILL, SHOP, None)]
        recorder.step({SHOP: np.array([1, 2])}, {MILL: 20}, {MILL: 0.5}, {}, stage=Stage.BUY, messages=order)
        recorder.step({MILL: np.array([0, 0])}, {SHOP: 11}, {SHOP: 1.0, MILL: None}, {}, stage=Stage.SELL)
        last = ({SHOP: np.array([1, 2])}, {SHOP: 12}, {SHOP: 2.0, MILL: 4.0}, {"__all__": True}, {}, {SHOP: {"k": 1}})
        recorder.step(*last, stage=Stage.BUY)
        recorder.annotate(metrics={"b": np.arange(2)}, env_config={"size": (1, 2)})
    return rollbook.open(url).run(run.id).rollout(0)


def test_steps_have_their_stage_messages_and_values_by_agent(market):
    assert (len(market), set(market.agents), market.seed) == (3, {SHOP, MILL}, 3)
    assert (market.params, market.repeat, market.env_config) == ({"price": None}, 1, {"size": (1, 2)})
    assert market.metrics["a"] == 1 and market.metrics["b"].tolist() == [0, 1]
    assert [step.observations for step in market] == [{SHOP: 10}, {MILL: 20}, {SHOP: 11}]
    assert [step.rewards for step in market[:2]] == [{MILL: 0.5}, {SHOP: 1.0}]
    assert [step.stage for step in market[::-1]] == ["BUY", "SELL", "BUY"]
    assert (market[-1].terminations, market[-1].infos) == ({SHOP: True, MILL: True}, {SHOP: {"k": 1}})
    assert market[0].messages == [(SHOP, MILL, {"units": 2}), (MILL, SHOP, None)]
    assert market[0].messages[0].receiver == MILL and market[1].messages == []
    with pytest.raises(IndexError):
        market[3]


def test_values_and_agent_steps_have_an_entry_for_every_step(market):
    assert market.values("reward", MILL) == [0.5, None, 4.0]
    assert market.values("obs", SHOP, drop_none=True) == [10, 11]
    assert market.values("obs", MILL, stages=[Stage.SELL]) == [20]
    steps = [(step.t, step.agent, step.obs, step.reward) for step in market.agent_steps(SHOP)]
    assert steps == [(0, SHOP, 10, None), (1, SHOP, None, 1.0), (2, SHOP, 11, 2.0)]
    with pytest.raises(RollbookError, match="agent="):
        market.values("obs")
    with pytest.raises(RollbookError, match="did you mean 'reward'"):
        market.values("rewards", SHOP)


def test_array_actions_are_counted_and_not_acting_is_no_action(market):
    assert market.count_actions() == [((1, 2), 2), ((0, 0), 1)]
    assert market.count_actions(MILL) == [((0, 0), 1)]


def test_stages_may_be_a_generator(market):
    assert market.values("obs", SHOP, stages=iter(["BUY"])) == [10, 11]
    assert [step.obs for step in market.agent_steps(SHOP, stages=iter(["BUY"]))] == [10, 11]
    assert market.count_actions(stages=iter(["BUY"])) == [((1, 2), 2)]


def test_a_reward_counts_toward_the_latest_action_or_the_first(market):
    shop, mill = ({key: value.tolist() for key, value in market.arrays(agent).items()} for agent in (SHOP, MILL))
    assert shop == {
        "obs": [10, 11],
        "action": [[1, 2], [1, 2]],
        "reward": [1.0, 2.0],
        "next_obs": [11, 12],
        "next_obs_valid": [True, True],
        "terminated": [False, True],
        "truncated": [False, False],
    }
    assert (mill["obs"], mill["reward"], mill["next_obs_valid"], mill["terminated"]) == ([20], [4.5], [False], [True])
    with pytest.raises(RollbookError, match="no agent 'nobody'"):
        market.arrays("nobody")


def test_nested_spaces_give_nested_arrays_across_batches_and_while_open(url):
    def obs(t):
        return {"image": np.full((32, 32, 3), t, np.uint8), "pair": (np.float16(t), np.array([t, -t], np.int8))}

    with rollbook.init(url=url) as run:
        recorder = run.recorder()
        recorder.reset(obs(0))
        for t in range(2):
            recorder.step(t, obs(t + 1), 1.0, False)
            run.flush()
        stored = rollbook.open(url).run(run.id)
        assert stored.rollout(0).arrays()["next_obs_valid"].tolist() == [True, False]
        recorder.step(2, obs(3), 1.0, False, True)
    arrays = stored.rollout(0).arrays()
    for key, first in (("obs", 0), ("next_obs", 1)):
        given = [obs(t) for t in range(first, first + 3)]
        np.testing.assert_array_equal(arrays[key]["image"], np.stack([one["image"] for one in given]), strict=True)
        for at in (0, 1):
            np.testing.assert_array_equal(
                arrays[key]["pair"][at], np.stack([one["pair"][at] for one in given]), strict=True
            )
    assert arrays["truncated"].tolist() == [False, False, True] and arrays["obs"]["image"].flags.writeable


def test_arrays_raises_if_steps_are_missing_and_gives_none_for_what_was_left_out(store):
    with rollbook.init(url=store) as run:
        for options in ({"name": "unsampled", "sample": 0.0}, {"name": "blind", "obs": False}):
            recorder = run.recorder(**options)
            recorder.reset(0), recorder.step(1, 0, 1.0, True)
    stored = rollbook.open(store).run(run.id)
    with pytest.raises(RollbookError, match="stream="):
        stored.rollout(0)
    with pytest.raises(RollbookError, match="missing"):
        stored.rollout(0, "unsampled").arrays()
    blind = stored.rollout(0, "blind").arrays()
    assert blind["obs"] is None and blind["action"].tolist() == [1]


def test_many_rollouts_come_in_the_order_asked_for(url):
    for id, sign in (("a", 1), ("b", -1)):
        with rollbook.init(url=url, id=id) as run:
            recorder = run.recorder()
            for episode in range(40):
                recorder.reset(0), recorder.step(sign * episode, 0, episode, True)
    book = rollbook.open(url)
    rollouts = book.run("a").rollouts(episode=slice(2, None))
    assert [rollout.values("action") for rollout in rollouts] == [[episode] for episode in range(2, 40)]
    assert (rollouts[-1].episode, [rollout.episode for rollout in rollouts[:2]]) == (39, [2, 3])
    keys = book.sql("select run, stream, episode from episodes order by total_reward desc, run limit 4")
    assert [rollout[0].actions["agent"] for rollout in book.rollouts(keys)] == [39, -39, 38, -38]
    assert len(book.rollouts(keys[:0])) == len(book.run("a").rollouts(phase="eval")) == 0
    partly = book.rollouts(keys[:2].set_column(2, "episode", pa.array([1, 99])))
    assert partly[0].episode == 1
    with pytest.raises(RollbookError, match="no episode 99"):
        partly[1]
    with pytest.raises(RollbookError, match="columns run, stream and episode"):
        book.rollouts(keys.drop_columns(["run"]))


def test_a_field_that_is_sometimes_none_is_not_filled_with_zeros(store):
    with rollbook.init(url=store) as run:
        recorder = run.recorder()
        recorder.reset({"edges": np.ones(2), "n": 1})
        recorder.step(0, {"edges": None, "n": 2}, 0.0, False)
        recorder.step(0, {"edges": np.ones(2), "n": 3}, 0.0, True)
    obs = rollbook.open(store).run(run.id).rollout(0).arrays()["obs"]
    assert (obs["edges"][0].tolist(), obs["edges"][1], obs["n"].tolist()) == ([1, 1], None, [1, 2])

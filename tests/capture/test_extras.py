"""What a policy computed is kept with the next step."""

import enum
import json

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo.classic.tictactoe import tictactoe

import rollbook
from support.exactness import assert_same
from support.fast_path import assert_on_the_fast_path, stepper
from support.taps import stored


def test_attached_values_are_copied_go_with_the_next_step_alone_and_are_never_summed(url):
    with rollbook.init(url=url, strict=True) as run:
        recorder, hidden = run.recorder(info=["kept"]), np.zeros(2, np.float32)
        recorder.reset(0)
        for t in range(50):
            hidden[:] = t
            recorder.attach(value=t / 2, self=t)
            recorder.attach(hidden=hidden)
            hidden[:] = -1
            recorder.step(t, t + 1, 1.0, t == 49, False, {"kept": 1})
        recorder.reset(0)
        recorder.step(0, 1, 1.0, True)
    run = stored(url)
    expected = {"value": np.arange(50) / 2, "self": np.arange(50), "hidden": np.repeat(np.arange(50.0), 2)}
    assert_same(
        run.rollout(0).arrays()["extras"], expected | {"hidden": expected["hidden"].reshape(50, 2).astype("f4")}
    )
    assert run.rollout(0)[3].extras["agent"]["value"] == run.rollout(0).agent_steps()[3].extras["value"] == 1.5
    assert "extras" not in run.rollout(1).arrays() and run.rollout(1).values("extras") == [None]
    assert run.episodes()["info_sums"].to_pylist() == [[("kept", 50.0)], []]
    summed = rollbook.open(url).sql("select sum(extras.value) as total from steps")
    assert summed.to_pylist() == [{"total": 612.5}]


def test_a_name_that_some_steps_lack_or_whose_type_changes_keeps_each_value(store):
    given = [{"q": 1.5}, None, {"q": "n/a", "note": {"why": "explore"}}, {"q": 2.5}]
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        for extras in given:
            recorder.attach(**extras or {})
            recorder.step(0, 0, 0.0, False)
    rollout = stored(store).rollout(0)
    assert rollout.values("extras") == given
    assert rollout.arrays()["extras"]["q"].tolist() == [1.5, None, "n/a", 2.5]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_lane_gets_its_part_and_a_step_that_only_resets_gets_none(store, mode):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(gym.make_vec("CartPole-v1", 2, "sync", vector_kwargs={"autoreset_mode": mode}))
        obs, _ = envs.reset(seed=0)
        for _ in range(100):
            rollbook.recorder_of(envs).attach(seen=obs, state=(obs[:, :2], obs[:, 2:]), epsilon=0.1)
            obs, *_ = envs.step(np.ones(2, int))
    rollouts = list(stored(store).rollouts())
    assert len(rollouts) > 10
    for arrays in (rollout.arrays() for rollout in rollouts):
        obs, size = arrays["obs"], len(arrays["obs"])
        assert_same(arrays["extras"], {"seen": obs, "state": (obs[:, :2], obs[:, 2:]), "epsilon": np.full(size, 0.1)})


@pytest.mark.parametrize("steps", [3, 64])
@pytest.mark.parametrize("agents", [None, ["a", "b"]])
def test_a_block_has_extras_for_each_step(store, steps, agents):
    shape = (steps, 3) if agents is None else (steps, 3, 2)
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    extras = {"value": values, "q": np.stack([values, -values], axis=-1)}
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(3, agents=agents)
        recorder.extend(values, values, np.ones(shape), False, last_obs=values[0], extras=extras)
    for lane, rollout in enumerate(stored(store).rollouts()):
        own = (slice(None), lane) if agents is None else (slice(None), lane, 1)
        assert_same(rollout.arrays(agents and "b")["extras"], {name: block[own] for name, block in extras.items()})


def test_agents_get_their_own_whatever_their_ids(store):
    Side = enum.Enum("Side", "BUY SELL")
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.agent_recorder()
        recorder.reset({Side.BUY: 0, (1, 2): 0})
        recorder.attach(value={Side.BUY: 1.0, (1, 2): 2.0}, q={(1, 2): np.ones(2)})
        recorder.step({Side.BUY: 0, (1, 2): 0}, {Side.BUY: 0}, {}, {})
        recorder.step({Side.BUY: 0}, {}, {}, True)
    rollout = stored(store).rollout(0)
    assert rollout.values("extras", Side.BUY) == [{"value": 1.0}, None]
    assert_same(rollout.values("extras", (1, 2)), [{"value": 2.0, "q": np.ones(2)}, None])


def test_in_a_game_of_turns_a_bare_value_is_the_movers(store):
    with rollbook.init(url=store, strict=True) as run:
        game = run.wrap(tictactoe.env())
        game.reset(seed=0)
        for move, _ in enumerate(game.agent_iter()):
            _, _, terminated, *_ = game.last()
            if not terminated:
                rollbook.recorder_of(game).attach(move=move)
            game.step(None if terminated else move)
    for player, moves in (("player_1", [0, 2, 4, 6]), ("player_2", [1, 3, 5])):
        assert stored(store).rollout(0).arrays(player)["extras"]["move"].tolist() == moves


def wrong_lanes(run):
    recorder = run.vector_recorder(2)
    recorder.attach(value=np.zeros(3), good=np.ones(2))
    recorder.step(np.zeros(2), None, np.ones(2), False)


def no_such_agent(run):
    recorder = run.agent_recorder()
    recorder.attach(good={"a": 1.0, "b": 1.0})
    recorder.step({"a": 0}, {}, {}, {})


def bare_for_two(run):
    recorder = run.agent_recorder()
    recorder.attach(value=1.0, good={"a": 1.0})
    recorder.step({"a": 0, "b": 0}, {}, {}, {})


def reset_first(run):
    recorder = run.recorder()
    recorder.attach(value=1.0)
    recorder.reset(0)
    recorder.attach(good=1.0)
    recorder.step(0, 0, 0.0, False)


@pytest.mark.parametrize(
    ("record", "words"),
    [(wrong_lanes, "shape"), (no_such_agent, "'b'"), (bare_for_two, "by agent"), (reset_first, "a reset came")],
)
def test_what_belongs_to_no_step_is_counted_and_costs_only_itself(store, record, words):
    with pytest.warns(rollbook.RollbookWarning, match=words), rollbook.init(url=store) as run:
        record(run)
    assert stored(store).dropped == {"extras": 1}
    assert stored(store).steps()["extras"][0].as_py() == {"good": 1.0}


@pytest.mark.parametrize("lanes", [(), (4,)])
def test_attached_steps_stay_on_the_fast_path(store, lanes):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(gym.make_vec("CartPole-v1", 4, "sync") if lanes else gym.make("CartPole-v1"))
        step, recorder, value = stepper(env), rollbook.recorder_of(env), np.ones(lanes, np.float32)[()]
        assert_on_the_fast_path(lambda: recorder.attach(value=value, q=np.ones((*lanes, 2))) or step())


def test_the_commands_show_and_export_extras_and_the_class_of_a_payload(store, command, tmp_path):
    class Order(dict):
        pass

    with rollbook.init(name="r", url=store, strict=True) as run:
        recorder = run.agent_recorder()
        recorder.attach(value=0.625)
        recorder.step({"a": 0}, {}, {}, True, messages=[("a", "b", Order(size=2)), ("a", "b", 3), ("a", "b", None)])
    messages = stored(store).rollout(0)[0].messages
    assert messages == [("a", "b", {"size": 2}), ("a", "b", 3), ("a", "b", None)]
    assert [message.payload_type for message in messages] == ["Order", "int", None]
    assert rollbook.open(store).sql("select payload_type from messages order by index")[0][0].as_py() == "Order"
    shown = command("show", "r", "--episode", 0, "--url", store)[1]
    assert "0.625" in shown and "Order" in shown
    (step,) = json.loads(command("show", "r", "--episode", 0, "--json", "--url", store)[1])["steps"]
    assert (step["extras"], step["messages"][0]["payload_type"]) == ({"a": {"value": 0.625}}, "Order")
    for kind, options in (("csv", ["--table", "steps"]), ("jsonl", [])):
        assert command("export", "r", "--format", kind, *options, "--out", tmp_path / kind, "--url", store)[0] == 0
        assert "0.625" in (tmp_path / kind).read_text()


def test_each_agents_policy_may_attach_by_itself(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.agent_recorder()
        for agent, value in (("a", 1.0), ("b", 2.0)):
            recorder.attach(value={agent: value})
        recorder.step({"a": 0, "b": 0}, {}, {}, True)
    assert stored(store).rollout(0)[0].extras == {"a": {"value": 1.0}, "b": {"value": 2.0}}


@pytest.mark.parametrize("steps", [4, 40])
@pytest.mark.parametrize("column", ["extras", "info"])
def test_a_block_of_another_length_costs_only_its_own_key(store, column, steps):
    ones = np.ones((steps, 2))
    given = {column: {"good": ones, "value": np.ones((steps + 1, 2))}}
    with pytest.warns(rollbook.RollbookWarning, match="for 'value', its block"), rollbook.init(url=store) as run:
        run.vector_recorder(2).extend(ones, ones, ones, ones == 0, last_obs=ones[0], **given)
    assert stored(store).steps()[column].to_pylist() == [{"good": 1.0}] * 2 * steps

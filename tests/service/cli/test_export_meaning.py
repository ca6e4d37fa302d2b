"""Readers and exports keep what an episode means: whole games, unknown and transformed rewards, and time limits."""

import csv
import json
import math

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from support import raw_client as raw
from support.games import record_games

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")


@pytest.fixture
def export(command, store):
    def run(format_name, *more):
        status, out, err = command(
            "export", "r", "--url", store, "--force", "--out", "out", "--format", format_name, *more
        )
        assert status == 0, err
        return out

    return run


@pytest.fixture
def chosen(export):
    def episodes(where):
        export("parquet", "--table", "episodes", "--where", where)
        return sorted(pq.read_table("out")["episode"].to_pylist())

    return episodes


def stored(store):
    return rollbook.open(store).run("r")


def play(recorder, rewards, ends=True):
    recorder.reset(0)
    for t, reward in enumerate(rewards, 1):
        recorder.step(0, t, reward, ends and t == len(rewards))


def test_choosing_by_raw_reward_takes_whole_games(store, chosen):
    with rollbook.init(id="r", url=store) as run:
        record_games(recorder := run.recorder(), [10.0, 210.0, 30.0, 40.0])
        play(recorder, [1.0])  # the first life of a game that never ends
    assert chosen("raw_reward = (select max(raw_reward) from episodes)") == [3, 4, 5]
    assert chosen("ntile(4) over (order by RAW_REWARD desc) = 1") == [3, 4, 5]
    assert chosen("ntile(4) over (order by raw_reward desc) = 4") == [0, 1, 2]
    assert chosen("episode = 5 -- whatever its raw_reward") == [5]
    assert [rollout.episode for rollout in stored(store).rollouts(raw_reward=slice(40, None))] == [3, 4, 5, 9, 10, 11]


def test_a_game_has_only_the_lives_of_its_own_lane(store):
    with rollbook.init(id="r", url=store) as run:
        recorder = run.vector_recorder(2, autoreset="same_step")
        recorder.reset(np.zeros(2))
        for scores in ([None, None], [7.0, None], [None, 9.0], [8.0, None]):
            infos = [{} if score is None else {"episode": {"r": score, "l": 3}} for score in scores]
            recorder.step(np.zeros(2), np.zeros(2), 1.0, True, info=infos)
    games = {score: [rollout.episode for rollout in stored(store).rollouts(raw_reward=score)] for score in (7, 8, 9)}
    assert games == {7: [0, 2], 8: [4, 6], 9: [1, 3, 5]}


def test_games_that_were_stored_without_a_number_are_told_from_their_order(server, store, chosen):
    # Episode 1 was cut short, and episode 4 does not fit in the length of the game that follows it.
    lives = [{}, {"outcome": "interrupted"}, {}, {"raw": (50.0, 99)}, {}, {}, {"raw": (70.0, 6)}, {}]
    rows = [raw.episodes(episode=number) for number in range(len(lives))]
    for row, life in zip(rows, lives, strict=True):
        row.outcome.CopyFrom(raw.texts([life.get("outcome", "terminated")]))
        if "raw" in life:
            row.raw_reward.CopyFrom(raw.numbers("float64", life["raw"][:1]))
            row.raw_length.CopyFrom(raw.numbers("int64", life["raw"][1:]))
    with raw.Call(server.url, raw.writer(run="r")) as call:
        assert not call.send(streams=raw.whole_batch().streams, episodes=rows)
        call.finish()
    assert (chosen("raw_reward = 50"), chosen("raw_reward = 70")) == ([2, 3], [5, 6])


def test_a_game_that_was_interrupted_is_not_chosen_for_what_it_had_scored(store, chosen):
    with rollbook.init(id="r", url=store) as run:
        recorder = run.recorder(raw_reward="points", game_over="over")
        for points, ends, is_over in [(1, True, False), (2, True, True), (50, True, False), (60, False, False)]:
            recorder.reset(0)
            recorder.step(0, 0, 1.0, ends, info={"points": points, "over": is_over})
        recorder.reset(0)
    assert chosen("raw_reward > 0") == [0, 1]


def test_a_lost_reward_is_no_number_and_an_agent_that_was_given_none_has_zero(store):
    with rollbook.init(id="r", url=store) as run:
        recorder = run.agent_recorder()
        recorder.reset({"a": 0, "b": 0})
        for rewards in ({"a": 1.0}, {"a": "much", "b": 2.0}, {"a": 4.0}):
            recorder.step({"a": 0, "b": 0}, {"a": 0, "b": 0}, rewards, {})
        assert run.flush()
        np.testing.assert_equal(stored(store).rollout(0).arrays("a")["reward"], [1, math.nan, 4])
    rollout = stored(store).rollout(0)
    np.testing.assert_equal(rollout.arrays("a")["reward"], [1, math.nan, 4])
    assert rollout.arrays("b")["reward"].tolist() == [0, 2, 0]


def test_a_lost_reward_is_null_in_tables_unranked_and_left_out_of_datasets(store, export, chosen, command):
    with rollbook.init(id="r", url=store) as run:
        recorder = run.recorder()
        for rewards in ([-1.0, None], [-1.0, "much"], ["much"], [-2.0, math.nan], [-3.0]):
            play(recorder, rewards)
    assert chosen("ntile(3) over (order by nullif(total_reward, 'NaN'::double) desc) = 1") == [0]
    assert chosen("total_reward is null") == [1, 2]
    export("csv", "--table", "episodes")
    with open("out") as file:
        assert [row["total_reward"] for row in csv.DictReader(file)] == ["-1.0", "", "", "NaN", "-3.0"]
    export("jsonl", "--where", "episode = 1")
    with open("out") as file:
        assert [step["rewards"] for step in json.load(file)["steps"]] == [{"agent": -1.0}, {}]
    _, out, _ = command("export", "r", "--url", store, "--format", "rllib", "--out", "rllib", "--keep-incomplete")
    assert "2 with a reward that could not be kept" in out
    np.testing.assert_equal(pq.read_table("rllib")["rewards"].to_pylist(), [-1, 0, -2, math.nan, -3])
    status, out, _ = command("verify", "--url", store)
    assert (status, out) == (1, "default/r: dropped: rewards: 2\nChecked 1 run: 1 problem\n")


def test_the_last_step_before_a_loops_own_time_limit_is_truncated(store, export, command):
    with rollbook.init(id="r", url=store) as run:
        recorder = run.recorder()
        for length in (3, 3, 3, 1):
            play(recorder, [1.0] * length, ends=False)
    cut = [False, False, True]
    assert not any(stored(store).steps()["truncated"].to_pylist())
    assert [rollout.arrays()["truncated"].tolist() for rollout in stored(store).rollouts()] == [cut] * 3 + [[False]]
    export("parquet")
    assert pq.read_table("out")["truncated"].to_pylist() == cut * 3
    export("jsonl")
    with open("out") as file:
        assert [[step["truncations"]["agent"] for step in json.loads(line)["steps"]] for line in file] == [cut] * 3
    assert command("export", "r", "--url", store, "--format", "rllib", "--out", "rllib")[0] == 0
    assert pq.read_table("rllib")["truncateds"].to_pylist() == cut * 3


def test_an_export_names_the_streams_whose_rewards_are_transformed(store, export):
    with rollbook.init(id="r", url=store) as run:
        play(run.recorder(phase="eval"), [1.0])
        env = run.wrap(gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=1), np.sign), name="sign")
        env.reset()
        env.step(0)
    assert "transformed reward, which is not the env's own: 'sign." in export("jsonl")
    assert "transformed" not in export("jsonl", "--where", "phase = 'eval'")

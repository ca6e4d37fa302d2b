"""Minari and TensorBoard read their exports. RLlib's needs a cluster, so it is in test_ray.py."""

import json
import math
import os

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rollbook
from rollbook_service import cli
from support.counting import record_steps
from support.playing import SpacesEnv, assert_same, record_play


@pytest.fixture
def export(store):
    return lambda *arguments: cli.run(["export", *map(str, arguments), "--url", str(store)])


@pytest.fixture
def minari(require_module, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return require_module("minari")


def assert_episodes(dataset, played):
    assert (dataset.total_episodes, dataset.total_steps) == (len(played), sum(len(one["rewards"]) for one in played))
    for episode, expected in zip(dataset.iterate_episodes(), played, strict=True):
        for name, values in expected.items():
            assert_same(getattr(episode, name), values)


def test_minari_loads_the_chosen_episodes_by_the_datasets_id(minari, store, export, capsys):
    env = gym.make("CartPole-v1", max_episode_steps=20)
    played = record_play(store, "a", env, 12)
    assert export("a", "--format", "minari", "--out", "datasets/cartpole/long-v0", "--where", "length != 20") == 0
    assert "Left out 1 incomplete episode: 1 interrupted." in capsys.readouterr().out
    seeds = [seed for seed, one in enumerate(played) if len(one["rewards"]) != 20]
    assert 0 < len(seeds) < 12 and list(minari.list_local_datasets()) == ["cartpole/long-v0"]
    dataset = minari.load_dataset("cartpole/long-v0")
    assert_episodes(dataset, [played[seed] for seed in seeds])
    assert (dataset.spec.observation_space, dataset.spec.action_space) == (env.observation_space, env.action_space)
    described = dataset.storage.get_episode_metadata(range(len(seeds)))
    assert [(one["seed"], one["episode"]) for one in described] == [(seed, seed) for seed in seeds]
    assert dataset.storage.metadata["rollbook"]["env_ids"] == ["CartPole-v1"]

    assert export("a", "--format", "minari", "--out", "datasets/cartpole/long-v0") == 1
    assert export("a", "--format", "minari", "--out", "datasets/cartpole/long-v0", "--force") == 0
    assert_episodes(minari.load_dataset("cartpole/long-v0"), played)


def test_minari_has_every_kind_of_space_and_images_to_the_bit(minari, store, export):
    observation_space = spaces.Dict(
        {
            "image": spaces.Box(0, 255, (40, 40, 3), np.uint8),
            "it's": spaces.Box(np.array([[-1.5, 0], [-np.inf, 1e-9]]), np.array([[2, 3], [4, np.inf]]), dtype=float),
            "pair": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])]),
        }
    )
    action_space = spaces.MultiDiscrete([2, 30], start=[1, 0])
    played = record_play(store, "a", SpacesEnv(observation_space, action_space), 2)
    assert export("a", "--format", "minari", "--out", "any name") == 0
    dataset = minari.MinariDataset("any name/data")
    assert_episodes(dataset, played)
    assert (dataset.spec.observation_space, dataset.spec.action_space) == (observation_space, action_space)


def test_minari_has_values_whose_space_is_not_printed_in_full(minari, store, export):
    long = spaces.Box(-np.arange(1, 2000, dtype=np.float32), np.float32(1))
    played = record_play(store, "a", SpacesEnv(long, spaces.Text(5, charset="ab)'")), 2)
    assert export("a", "--format", "minari", "--out", "out") == 0
    dataset = minari.MinariDataset("out/data")
    assert_episodes(dataset, played)
    assert dataset.observation_space == spaces.Box(-np.inf, np.inf, (1999,), np.float32)


def test_minari_has_infos_that_come_and_go(minari, store, export):
    with rollbook.init(name="a", url=store) as run:
        recorder = run.recorder()
        recorder.reset(0, {"lives": 3})
        recorder.step(1, 1, 0.0, False, info={"lives": 2, "a/b": "x", "mixed": 0.5, "deep": {"at": np.ones(2)}})
        recorder.step(1, 2, 0.0, True, info={"lives": 1, "mixed": 2**53 + 1})
    assert export("a", "--format", "minari", "--out", "out") == 0
    infos = minari.MinariDataset("out/data")[0].infos
    assert infos["lives"].tolist() == [3, 2, 1] and "_lives" not in infos
    assert infos["~a%2Fb"].tolist() == [b"", b"x", b""] and infos["_~a%2Fb"].tolist() == [False, True, False]
    assert list(map(json.loads, infos["mixed"])) == [None, 0.5, 2**53 + 1]
    assert infos["deep"]["at"].tolist() == [[0, 0], [1, 1], [0, 0]]


def test_minari_has_an_episode_for_each_life_of_a_game_in_turns(minari, require_module, store, export):
    game, moves, rewards = require_module("pettingzoo.classic.tictactoe_v3").env(), {}, {}
    with rollbook.init(name="a", url=store) as run:
        env = run.wrap(game)
        env.reset(seed=0)
        for agent in env.agent_iter():
            obs, rewards[agent], terminated, _, _ = env.last()
            action = None if terminated else int(np.flatnonzero(obs["action_mask"])[0])
            moves.setdefault(agent, []).append((obs, action))
            env.step(action)
    assert export("a", "--format", "minari", "--out", "out") == 0
    dataset = minari.MinariDataset("out/data")
    assert dataset.action_space == spaces.Discrete(9)
    for episode, (agent, own) in zip(dataset.iterate_episodes(), moves.items(), strict=True):
        assert_same(episode.observations, [obs for obs, _ in own])
        assert_same(episode.actions, [action for _, action in own[:-1]])
        assert episode.rewards[-1] == rewards[agent] != 0 and episode.terminations[-1]


def test_a_reused_agent_id_gives_two_episodes(minari, store, export):
    with rollbook.init(name="a", url=store) as run:
        recorder = run.agent_recorder()
        recorder.reset({0: 0, 1: 10})
        recorder.step({0: 1, 1: 2}, {0: 1, 1: 11}, {1: 1.0}, {1: True})
        recorder.step({0: 1}, {0: 2, 1: 20}, {}, {})
        recorder.step({0: 1, 1: 3}, {0: 3, 1: 21}, {1: 2.0}, {"__all__": True})
    assert export("a", "--format", "minari", "--out", "out") == 0
    found = [episode.observations.tolist() for episode in minari.MinariDataset("out/data").iterate_episodes()]
    assert found == [[0, 1, 2, 3], [10, 11], [20, 21]]


def test_a_final_observation_is_made_up_only_on_request_and_only_after_a_termination(minari, store, export, capsys):
    with rollbook.init(name="a", url=store) as run:
        recorder = run.vector_recorder(2)
        recorder.reset(np.array([1, 11]))
        recorder.step(np.array([0, 0]), np.array([2, 12]), 1.0, False)
        recorder.step(np.array([0, 0]), np.array([7, 7]), 1.0, np.array([True, False]), np.array([False, True]))
    assert export("a", "--format", "minari", "--out", "out") == 1
    assert "2 without a final observation" in capsys.readouterr().err and not os.path.exists("out")
    assert export("a", "--format", "minari", "--out", "out", "--keep-incomplete") == 0
    terminated, truncated = minari.MinariDataset("out/data").iterate_episodes()
    assert (terminated.observations.tolist(), terminated.terminations.tolist()) == ([1, 2, 0], [False, True])
    assert (truncated.observations.tolist(), truncated.truncations.tolist()) == ([11, 12], [True])


@pytest.mark.parametrize("format_name", ["minari", "rllib"])
@pytest.mark.parametrize(
    ("observations", "words"),
    [
        ([np.zeros(2), np.zeros(2), np.zeros(3), np.zeros(3)], "choose with --where"),
        ([np.zeros(2), np.zeros(3)], "arrays of one shape"),
        ([None, None], "1 without all observations"),
        ([None, 1.0], "1 without all observations"),
    ],
)
def test_what_a_dataset_cannot_hold_is_refused_whole(minari, store, export, capsys, format_name, observations, words):
    with rollbook.init(name="a", url=store) as run:
        recorder = run.recorder()
        for first, last in zip(observations[::2], observations[1::2], strict=True):
            recorder.reset(first)
            recorder.step(1, last, 1.0, True)
    assert export("a", "--format", format_name, "--out", "out") == 1
    assert words in capsys.readouterr().err and set(os.listdir()) <= {"store", "spool"}


def test_tensorboard_reads_scores_and_metrics_on_the_clock(require_module, store, export):
    accumulators = require_module("tensorboard.backend.event_processing.event_multiplexer")
    with rollbook.init(name="lanes", url=store) as run:
        recorder = run.vector_recorder(2)
        recorder.reset(np.zeros(2))
        for rewards in ([1.0, 3.0], [5.0, math.nan]):
            recorder.step(np.zeros(2), np.zeros(2), np.array(rewards), True, info={"food": np.array([2, 4])})
        recorder.step(np.zeros(2), np.zeros(2), 99.0, False)
        run.log({"loss": 0.25, "episodes/train/score": 7}, step=9)
        run.log({"loss": math.inf}, step=3)
    with rollbook.init(name="../teams", url=store) as run:
        recorder = run.agent_recorder(phase="eval", teams={"red": ["a"], "blue": ["b"]})
        recorder.reset({"a": 0, "b": 0})
        recorder.step({"a": 0, "b": 0}, {"a": 0, "b": 0}, {"a": 1.0, "b": 4.0}, {"__all__": True})
        recorder.annotate(team_ranking=[1, 0])
    with rollbook.init(name="scaled", url=store) as run:
        monitored = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=4))
        env = run.wrap(gym.wrappers.TransformReward(monitored, lambda reward: reward / 10))
        env.reset(seed=0)
        for _ in range(4):
            env.step(0)
    assert export("lanes", "../teams", "scaled", "--format", "tensorboard", "--out", "out") == 0

    read = accumulators.EventMultiplexer().AddRunsFromDirectory("out").Reload()
    teams, lanes, scaled = (
        {tag: [(point.step, point.value) for point in read.Scalars(name, tag)] for tag in tags["scalars"]}
        for name, tags in sorted(read.Runs().items(), key=lambda item: ("teams" not in item[0], item[0]))
    )
    np.testing.assert_equal(
        lanes,
        {
            "episodes/train/score": [(2, 2), (4, math.nan)],
            "episodes/train/length": [(2, 1), (4, 1)],
            "episodes/train/info/food": [(2, 3), (4, 3)],
            "episodes/train/score (logged)": [(9, 7)],
            "loss": [(3, math.inf), (9, 0.25)],
        },
    )
    assert (teams["episodes/eval/score"], teams["episodes/eval/teams/blue/score"]) == ([(0, 2.5)], [(0, 4)])
    assert [teams[f"episodes/eval/teams/{team}/win_rate"] for team in ("red", "blue")] == [[(0, 0)], [(0, 1)]]
    assert scaled["episodes/train/score"] == [(4, 4)]


@pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")
def test_no_export_makes_up_a_lost_reward_or_calls_a_transformed_one_a_score(
    minari, require_module, store, export, capsys
):
    with rollbook.init(name="a", url=store) as run:
        for rewards in ([2.0, 3.0], [5.0, "much"]):
            game, given = gym.make("CartPole-v1", max_episode_steps=2), iter(rewards)
            env = run.wrap(gym.wrappers.TransformReward(game, lambda _, given=given: next(given)))
            env.reset(seed=0)
            env.step(0)
            env.step(1)
    for format_name in ("minari", "tensorboard"):
        assert export("a", "--format", format_name, "--out", format_name) == 0
        assert "1 with a reward that could not be kept" in capsys.readouterr().out
    dataset = minari.MinariDataset("minari/data")
    assert [episode.rewards.tolist() for episode in dataset.iterate_episodes()] == [[2, 3]]
    assert next(iter(dataset.storage.get_episode_metadata([0])))["transformed_reward"]
    read = require_module("tensorboard.backend.event_processing.event_accumulator").EventAccumulator("tensorboard/a")
    assert read.Reload().Tags()["scalars"] == ["episodes/train/length", "episodes/train/transformed_reward"]
    assert [(point.step, point.value) for point in read.Scalars("episodes/train/transformed_reward")] == [(2, 5)]


def test_the_best_atari_game_is_exported_with_all_its_lives(minari, require_module, store, export):
    gym.register_envs(require_module("ale_py"))
    atari = require_module("stable_baselines3.common.atari_wrappers")
    monitored = gym.wrappers.RecordEpisodeStatistics(gym.make("ALE/Breakout-v5", obs_type="ram"))
    games, lives, rng = [], [], np.random.default_rng(0)
    with rollbook.init(name="a", url=store) as run:
        env = run.wrap(atari.ClipRewardEnv(atari.EpisodicLifeEnv(monitored)))
        env.reset(seed=0)
        while len(games) < 3:
            lives.append([])
            terminated = False
            while not terminated:
                lives[-1].append(int(rng.integers(4)))
                _, _, terminated, _, info = env.step(lives[-1][-1])
            if env.unwrapped.ale.game_over():
                games.append((info["episode"]["r"], lives))
                lives = []
            env.reset()
    best = "row_number() over (order by raw_reward desc, episode) = 1"
    assert export("a", "--format", "minari", "--out", "out", "--where", best) == 0
    found = [episode.actions.tolist() for episode in minari.MinariDataset("out/data").iterate_episodes()]
    assert len(found) == 5 and found == max(games, key=lambda game: game[0])[1]


def test_tensorboard_has_a_restarted_run_on_one_clock(require_module, store, export):
    for _ in range(2):
        with rollbook.init(id="a", url=store) as run:
            record_steps(run.recorder(), 0, 3)
    assert export("a", "--format", "tensorboard", "--out", "out") == 0
    read = require_module("tensorboard.backend.event_processing.event_accumulator").EventAccumulator("out/a").Reload()
    assert [point.step for point in read.Scalars("episodes/train/score")] == [3, 6]


def record_extras(store):
    """Two episodes of two steps. Only the second has `q`, and only at its last step."""
    with rollbook.init(name="a", url=store, strict=True) as run:
        recorder = run.recorder()
        for episode, t in np.ndindex(2, 2):
            if not t:
                recorder.reset(0)
            recorder.attach(action_logp=-0.5 - t, t=10 + t, **{"q": np.array([1.0, 2.0])} if episode and t else {})
            recorder.step(1, t + 1, 1.0, t == 1)


def test_minari_has_extras_beside_the_observation_that_was_acted_on(minari, store, export):
    record_extras(store)
    assert export("a", "--format", "minari", "--out", "out") == 0
    infos = minari.MinariDataset("out/data")[1].infos
    assert infos["_extras"].tolist() == [True, True, False]
    assert infos["extras"]["action_logp"][:2].tolist() == [-0.5, -1.5]
    assert infos["extras"]["q"][infos["extras"]["_q"]].tolist() == [[1, 2]]


def test_rllib_has_a_column_for_each_extra(store, export):
    record_extras(store)
    assert export("a", "--format", "rllib", "--out", "out") == 0
    assert pq.read_table("out/transitions.parquet", columns=["t", "extras/t", "action_logp", "q"]).to_pydict() == {
        "t": [0, 1, 0, 1],
        "extras/t": [10, 11, 10, 11],
        "action_logp": [-0.5, -1.5, -0.5, -1.5],
        "q": [None, None, None, [1, 2]],
    }


def test_rllib_takes_a_hidden_state_that_begins_in_mid_episode_and_names_a_text(store, export, capsys):
    for name, state in (("a", (np.zeros(2), np.ones(2))), ("b", "text")):
        with rollbook.init(name=name, url=store) as run:
            recorder = run.recorder()
            for episode, t in np.ndindex(2, 2):
                if not t:
                    recorder.reset(0)
                recorder.attach(state=state if episode or t else None)
                recorder.step(1, t + 1, 1.0, t == 1)
    assert export("a", "--format", "rllib", "--out", "out") == 0
    assert pq.read_table("out/transitions.parquet")["state"].to_pylist() == [None, *[{"0": [0, 0], "1": [1, 1]}] * 3]
    assert export("b", "--format", "rllib", "--out", "refused") == 1
    assert "the extra 'state'" in capsys.readouterr().err


def test_tensorboard_has_a_curve_for_each_objective_and_minari_refuses_them(
    minari, require_module, store, export, capsys
):
    with rollbook.init(name="a", url=store) as run:
        recorder = run.recorder()
        recorder.reset(0)
        recorder.step(0, 1, [2.0, -3.0], True)
    assert export("a", "--format", "minari", "--out", "refused") == 1
    assert "vector rewards" in capsys.readouterr().err and not os.path.exists("refused")
    assert export("a", "--format", "tensorboard", "--out", "out") == 0
    assert "Left out" not in capsys.readouterr().out
    events = require_module("tensorboard.backend.event_processing.event_multiplexer").EventMultiplexer()
    (name,) = events.AddRunsFromDirectory("out").Reload().Runs()
    assert [events.Scalars(name, f"episodes/train/score:{at}")[0].value for at in range(2)] == [2, -3]

"""Seeds are runs that differ only by seed, and a table says what its values are and what it leaves out."""

import json
import math

import gymnasium
import pytest

import rollbook
from rollbook.analysis import compare, curves, lives, team_report
from rollbook.analysis._charts import Charts
from support.scores import columns, play, send_episodes

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")
TASKS = {"Small-v0": 20, "Middle-v0": 400, "Large-v0": 14_000}


class Constant(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, id, score):
        self.spec, self.score = gymnasium.envs.registration.EnvSpec(id), score

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.score, True, False, {}


def play_in(run, id, score, **options):
    env = run.wrap(Constant(id, score), **options)
    env.reset()
    env.step(0)


def record(store, score, **described):
    with rollbook.init(url=store, **described) as run:
        play(run.recorder(), 1, score)


def lines(store, **arguments):
    """Each line's label, value and number of runs, which the table and the dashboard's chart must agree on."""
    runs = rollbook.open(store).runs()
    found = columns(curves(runs, bins=1, stat="mean", resamples=10, **arguments), "group", "value", "n_runs")
    chart = Charts().chart(runs, **{"metric": "score", "bins": 1, "stat": "mean"} | arguments)
    assert {(line.group, line.value[0], line.n_runs[0]) for line in chart.lines} == set(found)
    return found


def test_a_group_of_three_tasks_has_a_line_for_each_unless_task_says_otherwise(store):
    for id, score in TASKS.items():
        with rollbook.init(url=store, group="ppo") as run:
            play_in(run, id, score)
            run.log({"x": score})
    expected = [(f"ppo, {id}", score, 1) for id, score in sorted(TASKS.items())]
    assert lines(store) == lines(store, metric="x") == expected
    assert [label for label, _, _ in lines(store, by=None)] == [f"all runs, {id}" for id in sorted(TASKS)]
    runs = rollbook.open(store).runs()
    assert columns(compare(runs), "group", "value", "n_runs")[::3] == expected
    suite = compare(runs, task="env_id", normalize={id: (0, 2 * score) for id, score in TASKS.items()})
    assert columns(suite, "group", "value", "n_runs") == [("ppo", 0.5, 3)] * 3


def test_one_run_that_is_evaluated_on_three_tasks_has_a_line_for_each(store):
    with rollbook.init(url=store, name="ppo") as run:
        play_in(run, "Small-v0", 1)
        for id, score in TASKS.items():
            play_in(run, id, score, phase="eval")
    assert lines(store) == [("ppo", 1, 1)]
    assert lines(store, phase="eval") == [(f"ppo, {id}", score, 1) for id, score in sorted(TASKS.items())]


def test_show_sums_up_each_env_apart(store, command):
    with rollbook.init(url=store) as run:
        for id, score in TASKS.items():
            play_in(run, id, score)
    phases = json.loads(command("show", run.id, "--url", store, "--json")[1])["phases"]
    assert {row["env_id"]: row["mean"] for row in phases} == TASKS


def test_a_seed_whose_env_has_no_id_stays_with_the_others(store):
    record(store, 1, group="g")
    with rollbook.init(url=store, group="g") as run:
        play_in(run, "Small-v0", 3)
    assert lines(store) == [("g", 2, 2)]


def test_runs_of_one_name_and_no_group_are_labelled_by_the_keys_that_differ(store):
    for lr, seed, score in [(0.1, 0, 1), (0.1, 1, 3), (0.001, 0, 50)]:
        record(store, score, name="dqn", config={"lr": lr, "seed": seed, "gamma": 0.9, "clip": math.nan})
    assert lines(store) == [("dqn, lr=0.001", 50, 1), ("dqn, lr=0.1", 2, 2)]
    assert lines(store, by="lr") == [(0.001, 50, 1), (0.1, 2, 2)]
    runs = rollbook.open(store).runs()
    assert columns(compare(runs, task="lr", resamples=10), "group", "value")[1] == ("dqn", 26)
    with pytest.warns(rollbook.RollbookWarning, match="runs that differ in 'lr' are pooled as seeds in 'dqn'"):
        assert curves(runs, by="name")["n_runs"].to_pylist() == [3]
    assert Charts().chart(runs, "score", by="name").lines[0].differing == ["lr"]


def test_only_keys_that_name_a_seed_may_differ(store):
    seeds = ["seed", "SEED", "env_seed", "envSeed", "seed_env", "env.seed", "seed2", "seeds", "random_state"]
    settings = ["num_seeds", "seed_steps", "num_seed_frames", "speed", "seeding"]
    for value in (1, 2):
        config = dict.fromkeys(seeds + settings, value) | {"fix_seed": value == 1, "whole": [1, 1.0][value - 1]}
        config |= {"trainer": {"seed": value}, "envs": [{"seed": value}], "kind": [1, "1"][value - 1]}
        record(store, value, name="n", config=config | ({"extra": None} if value == 1 else {}))
    keys = [{part.partition("=")[0] for part in label.split(", ")[1:]} for label, _, _ in lines(store)]
    assert keys == [{*settings, "fix_seed", "kind", "extra"}] * 2


def test_a_run_without_a_group_joins_no_group_of_its_name(store):
    record(store, 1, group="ppo")
    record(store, 2, name="ppo")
    record(store, 3, group="ppo, no group")
    assert [(value, runs) for _, value, runs in lines(store)] == [(1, 1), (2, 1), (3, 1)]


def test_a_suites_mean_and_median_are_over_the_tasks_means(store):
    for task, scores in {"a": [0, 0, 0, 4], "b": [10], "c": [100]}.items():
        for score in scores:
            record(store, score, group="g", config={"task": task, "lr": ord(task)})
    table = compare(rollbook.open(store).runs(), task="task", resamples=1000)
    assert columns(table, "stat", "value") == [("iqm", 3.5), ("mean", 37), ("median", 10)]
    assert columns(table, "low", "high")[2] == (10, 10)


def test_the_final_value_is_over_all_seeds_whatever_the_range(store):
    for steps, final in [(10, 90), (20, 96), (40, 20)]:
        with rollbook.init(url=store, group="g") as run:
            for step in range(1, steps + 1):
                run.log({"x": final if step > 0.9 * steps else 0}, step)
    for span in ({}, {"start": 2, "stop": 5}, {"start": 30}):
        (line,) = Charts().chart(rollbook.open(store).runs(), "x", stat="median", **span).lines
        assert (line.final, len(line.members)) == (90, 3)
    rollbook.init(url=store, group="g").finish()
    assert Charts().chart(rollbook.open(store).runs(), "x").absent == 1


def test_interrupted_episodes_are_counted_once_however_many_agents_they_had(store):
    with rollbook.init(url=store) as run:
        play(run.recorder(), 1, 1)
        for _ in range(2):
            run.agent_recorder().step({"a": 0, "b": 0}, None, {"a": 1, "b": 1}, False)
    runs = rollbook.open(store).runs()
    assert [Charts().chart(runs, "score", **span).interrupted for span in ({}, {"stop": 1})] == [2, 0]


def test_a_transformed_reward_is_called_so_and_shares_no_line_with_a_score(server, command):
    send_episodes(server.url, "true", [210])
    send_episodes(server.url, "clipped", [12], transformed=True)
    with pytest.warns(rollbook.RollbookWarning, match="have a transformed reward.*'clipped'"):
        assert lines(server.url) == [("g", 210, 1), ("g, transformed reward", 12, 1)]
    assert lines(server.url, metric="length") == [("g", 1, 2)]
    book = rollbook.open(server.url)
    clipped = book.run("clipped")
    for table in (curves(clipped), compare(clipped), lives(clipped), team_report(clipped, every=1)):
        assert set(table["metric"].to_pylist()) == {"transformed reward"}
    assert "metric" not in curves(book.run("true")).column_names
    out = command("show", "clipped", "--url", server.url)[1]
    assert ("Transformed rewards" in out, "score" in out.lower()) == (True, False)


def test_an_episode_that_lost_a_reward_is_no_number_anywhere(server, command):
    send_episodes(server.url, "r", [4, None, None, None, 8])
    run = rollbook.open(server.url).run("r")
    with pytest.warns(rollbook.RollbookWarning, match="a reward was lost.*3 in 'r'"):
        assert lines(server.url) == [("g", 6, 1)]
        assert compare(run, metric="team:reward", last=1)["value"].to_pylist() == [6] * 3
        report = team_report(run, every=2)
    assert columns(report, "reward", "top_reward") == [(4, 4), (None, 4), (8, 8)]
    assert lives(run)["reward"].to_pylist() == [4, None, None, None, 8]
    (phase,) = json.loads(command("show", "r", "--url", server.url, "--json")[1])["phases"]
    assert [phase[name] for name in ("episodes", "reward_lost", "mean", "min", "last_100")] == [5, 3, 6, 4, 6]


def test_the_lives_of_a_game_that_is_not_over_have_no_score(server, command):
    send_episodes(server.url, "early", [1, 2], games=[0, 0])
    send_episodes(server.url, "late", [1, 2, 3], games=[0, 0, 2], raw=[None, 70, None])
    book = rollbook.open(server.url)
    assert [curves(book.run(id))["value"].to_pylist() for id in ("early", "late")] == [[], [70]]
    shown = (json.loads(command("show", id, "--url", server.url, "--json")[1]) for id in ("early", "late"))
    assert [run["phases"][0]["mean"] for run in shown] == [None, 70]

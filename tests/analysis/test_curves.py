"""`curves`, `compare` and the dashboard's charts, on runs that are small enough to work out by eye."""

import json
import math

import numpy as np
import pytest

import rollbook
from rollbook._measures.measures import valued_episodes
from rollbook.analysis import compare, curves, team_report
from rollbook.analysis._charts import Charts
from support.scores import columns, play


def test_the_last_share_starts_just_after_its_edge_and_runs_without_a_group_stand_alone(store):
    for name, config in (("one", {"lr": 1}), ("two", {})):
        with rollbook.init(url=store, name=name, config=config) as run:
            for step in range(0, 101, 10):
                run.log({"x": step, "same": 0.1}, step)
    runs = rollbook.open(store).runs()
    for last, mean in ((0.1, 100), (0.9, 60), (1, 50)):
        assert columns(compare(runs, metric="x", last=last), "group", "value", "low")[::3] == [
            ("one", mean, None),
            ("two", mean, None),
        ]
    table = curves(runs, metric="x", by="lr", bins=2)
    assert columns(table, "group", "step", "value") == [(1, 50, 25), (1, 100, 80), (None, 50, 25), (None, 100, 80)]
    with pytest.warns(rollbook.RollbookWarning, match="runs that differ in 'lr' are pooled"):
        assert columns(curves(runs, metric="same", by=None, bins=10), "value", "low", "high")[-1] == (0.1, 0.1, 0.1)


def test_a_live_resumed_run_shows_its_second_attempt_and_its_evaluations_at_their_training_step(url):
    with rollbook.init(url=url, id="r") as run:
        recorder = run.recorder()
        for score in (1, 2, 99, 99):
            play(recorder, 5, score)
    with rollbook.init(url=url, id="r", resume_step=10) as run:
        play(run.recorder(), 5, 3)
        play(run.recorder(phase="eval"), 2, 40)
        assert run.flush()
        runs = rollbook.open(url).runs()
        assert columns(curves(runs, bins=3), "step", "value") == [(5, 1), (10, 2), (15, 3)]
        assert columns(curves(runs, phase="eval"), "step", "value") == [(15, 40)]
        assert compare(runs)["value"].to_pylist() == [3, 3, 3]


def test_scores_and_lengths_are_the_monitors_in_the_streams_that_have_one(store):
    with rollbook.init(url=store) as run:
        monitored, plain = run.recorder(), run.recorder()
        play(monitored, 2, 1)  # a lost life, in a game that goes on
        play(monitored, 2, 1, {"episode": {"r": 500.0, "l": 16}})
        play(plain, 4, 7)
    (stored,) = rollbook.open(store).runs()
    assert columns(curves(stored, bins=4), "step", "value") == [(4, 500), (8, 7)]
    assert columns(curves(stored, bins=4, metric="length"), "step", "value") == [(4, 16), (8, 4)]
    assert Charts().chart([stored], "score", stop=2).lines == []
    assert columns(valued_episodes(stored, "score", "train", ["episode"], 1, 4), "episode", "value") == [(1, 500)]


def test_values_that_are_not_finite_are_left_out_with_a_warning(store):
    for scores in ([1, math.nan, math.inf, 1.5e308], [3, 5, -math.inf, 1.7e308]):
        with rollbook.init(url=store, name="wild", group="g") as run:
            recorder = run.recorder()
            for score in scores:
                play(recorder, 1, score)
    runs = rollbook.open(store).runs()
    with pytest.warns(rollbook.RollbookWarning, match="left out: 3 in 'wild'"):
        table = curves(runs, bins=4)
    expected = [(1, 2, 1, 3), (2, 5, None, None), (4, pytest.approx(1.6e308), 1.5e308, 1.7e308)]
    assert columns(table, "step", "value", "low", "high") == expected
    chart = Charts().chart(runs, "score")
    assert chart.nonfinite == 3
    assert json.loads(json.dumps(chart.lines[0].plain(), allow_nan=False))["low"] == [1, None, 1.5e308]


def test_team_curves_agree_with_the_team_report(store):
    random = np.random.default_rng(0)
    with rollbook.init(url=store) as run:
        teams = {"red": ["r1", "r2"], "blue": ["b"]}
        recorder = run.vector_recorder(1, agents=["r1", "r2", "b", "referee"], teams=teams)
        for step in range(25):
            info = [{"team_ranking": random.permutation(2).tolist()}]
            recorder.step(None, None, random.random((1, 4)), np.array([step % 2 == 1]), info=info)
    (stored,) = rollbook.open(store).runs()
    report = team_report(stored, every=3).sort_by([("team", "ascending"), ("step", "ascending")])
    for name in ("reward", "top_reward", "win_rate"):
        table = curves(stored, metric=f"team:{name}", bins=4)
        assert columns(table, "team", "step") == columns(report, "team", "step")
        assert table["value"].to_pylist() == pytest.approx(report[name].to_pylist())
    wins = compare(stored, metric="team:win_rate", last=1)
    assert sum(wins["value"].to_pylist()[::3]) == pytest.approx(1)
    assert Charts().offered([stored]) == (["train"], [], [], ["blue", "red"], ["score"])


def test_charts_follow_a_run_that_grows_or_is_resumed_and_stay_within_2000_points(store):
    charts = Charts()

    def line():
        return charts.chart(rollbook.open(store).runs(), "log:x", bins=5000).lines[0]

    with rollbook.init(url=store, id="r") as run:
        for stop in (2000, 2001):
            for step in range(1, stop + 1) if stop == 2000 else [stop]:
                run.log({"x": 1}, step)
            assert run.flush()
            assert (len(line().step), line().step[-1]) == ({2000: 2000, 2001: 1001}[stop], stop)
    assert line().step[-1] == 2001
    with rollbook.init(url=store, id="r", resume_step=2) as run:
        run.log({"x": 5}, 3)
    assert line().value.tolist() == [1, 1, 5]


def test_runs_with_no_episode_yet_give_empty_tables_or_a_warning(store):
    with rollbook.init(url=store) as run:
        play(run.recorder(), 3, 1, ends=False)
    for runs in ([], rollbook.open(store).runs()):
        assert (curves(runs).num_rows, compare(runs).num_rows, Charts().chart(runs, "score").lines) == (0, 0, [])
    with rollbook.init(url=store) as other:
        play(other.recorder(), 3, 1)
    with pytest.warns(rollbook.RollbookWarning, match=f"no value of 'score', and are left out: '{run.name}'"):
        assert compare(rollbook.open(store).runs())["n_runs"].to_pylist() == [1, 1, 1]

"""`curves`, `compare` and the dashboard's charts, against plain loops and SciPy."""

import json
import math
import statistics
from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

import rollbook
from rollbook.analysis import compare, curves, team_report
from rollbook.analysis._charts import Charts
from rollbook.analysis._measures import valued_episodes

STATS = {
    "iqm": lambda values, axis=-1: stats.trim_mean(values, 0.25, axis=axis),
    "mean": lambda values, axis=-1: np.mean(values, axis=axis),
    "median": lambda values, axis=-1: np.median(values, axis=axis),
}


def play(recorder, length, score, last_info=None, ends=True):
    recorder.reset(0)
    for t in range(1, length + 1):
        last = t == length
        recorder.step(
            0, t, score * last if math.isfinite(score) else score, last and ends, info=(last and last_info) or None
        )


def columns(table, *names):
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two methods on three tasks, and each run's episodes as `(step, score, length)`. Some seeds die early."""
    folder, random, episodes = tmp_path_factory.mktemp("sweep"), np.random.default_rng(0), {}
    plan = [("a", task) for task in "xxxxyyyyzzzzz"] + [("b", task) for task in "xyyz"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_SPOOL", str(folder / "spool"))
        for number, (method, task) in enumerate(plan):
            config = {"task": task, "optim": {"lr": 10 if method == "a" else 2.5}, "layers": [number % 2, 8]}
            with rollbook.init(url=folder / "store", id=f"r{number}", group=method, config=config) as run:
                recorder, own = run.recorder(), episodes.setdefault(run.id, [])
                for length in random.integers(1, 6, 8 if number % 5 == 4 else 20).tolist():
                    score = float(random.normal(10 * "xyz".index(task), 3 + number))
                    play(recorder, length, score, {"bonus": 2 * score})
                    own.append((run.step, score, length))
                    run.log({"loss": -score, "score": 7})
                play(recorder, 30, 1e6, ends=False)
    return rollbook.open(folder / "store").runs(), episodes


def bin_means(sweep, edge_of, value_of=lambda score, length: score):
    """For each group and right edge, its runs' means."""
    runs, episodes = sweep
    found = defaultdict(list)
    for run in runs:
        own = defaultdict(list)
        for step, score, length in episodes[run.id]:
            if (edge := edge_of(step)) is not None:
                own[edge].append(value_of(score, length))
        for edge, values in own.items():
            found[run.group, edge].append(statistics.fmean(values))
    return dict(sorted(found.items()))


def equal_bins(sweep, bins):
    width = Fraction(max(step for own in sweep[1].values() for step, _, _ in own), bins)
    return lambda step: float(math.ceil(step / width) * width)


def final_scores(sweep, group, last):
    runs, episodes = sweep
    by_task = defaultdict(list)
    for run in (run for run in runs if run.group == group):
        own = episodes[run.id]
        by_task[run.config["task"]].append(statistics.fmean(s for at, s, _ in own if at > own[-1][0] * (1 - last)))
    return by_task


def assert_scipy_agrees(row, strata, stat, ci):
    """Each bound lies where SciPy's own resamples put that percentile, to within their noise."""

    def pooled(*samples, axis):
        return STATS[stat](np.concatenate(samples, axis=axis), axis)

    options = {"n_resamples": 20_000, "method": "percentile", "random_state": np.random.default_rng(1)}
    resampled = stats.bootstrap(strata, pooled, **options).bootstrap_distribution
    assert row["value"] == pytest.approx(pooled(*strata, axis=0))
    for bound, share in ((row["low"], (1 - ci) / 2), (row["high"], (1 + ci) / 2)):
        least, most = np.quantile(resampled, [share - 0.01, share + 0.01])
        assert least - 1e-9 <= bound <= most + 1e-9


@pytest.mark.parametrize(("stat", "bins"), [("iqm", 7), ("mean", 200), ("median", 1)])
def test_a_curve_is_the_statistic_of_each_runs_mean_in_equal_bins(sweep, stat, bins):
    table, expected = curves(sweep[0], stat=stat, bins=bins, resamples=10), bin_means(sweep, equal_bins(sweep, bins))
    assert table.column_names == ["group", "step", "value", "low", "high", "n_runs"]
    assert columns(table, "group", "step") == list(expected)
    assert table["value"].to_pylist() == pytest.approx([STATS[stat](means) for means in expected.values()])
    assert table["n_runs"].to_pylist() == list(map(len, expected.values()))
    assert all((low is None) == (high is None) == (n == 1) for low, high, n in columns(table, "low", "high", "n_runs"))


@pytest.mark.parametrize(
    ("metric", "value_of"),
    [
        ("length", lambda score, length: length),
        ("info:bonus", lambda score, length: 2 * score),
        ("loss", lambda score, length: -score),
        ("log:score", lambda score, length: 7),
    ],
)
def test_lengths_info_sums_and_logged_values_have_curves(sweep, metric, value_of):
    expected = bin_means(sweep, equal_bins(sweep, 5), value_of)
    table = curves(sweep[0], metric=metric, stat="mean", bins=5, resamples=10)
    assert table["value"].to_pylist() == pytest.approx(list(map(statistics.fmean, expected.values())))


@pytest.mark.parametrize(("stat", "ci"), [("iqm", 0.95), ("mean", 0.8), ("median", 0.9)])
def test_a_curves_intervals_agree_with_scipy(sweep, stat, ci):
    expected = bin_means(sweep, equal_bins(sweep, 2))
    for row in curves(sweep[0], stat=stat, ci=ci, bins=2).to_pylist():
        assert_scipy_agrees(row, [np.array(expected[row["group"], row["step"]])], stat, ci)


@pytest.mark.parametrize("task", [None, "task"])
def test_compare_agrees_with_scipy_and_resamples_within_tasks(sweep, task):
    table = compare([run for run in sweep[0] if run.group == "a"], task=task, last=0.25)
    assert table.column_names == ["group", "stat", "value", "low", "high", "n_runs"]
    assert columns(table, "group", "stat", "n_runs") == [("a", stat, 13) for stat in STATS]
    strata = list(map(np.array, final_scores(sweep, "a", 0.25).values()))
    for row in table.to_pylist():
        assert_scipy_agrees(row, strata if task else [np.concatenate(strata)], row["stat"], 0.95)


def test_scores_are_normalized_by_task_and_one_seed_a_task_gives_no_interval(sweep):
    runs, scales = [sweep[0][at] for at in (13, 14, 16)], {"x": (0, 2), "y": (10, 20), "z": (5, -5)}
    finals = final_scores((runs, sweep[1]), "b", 1)
    expected = statistics.fmean((finals[task][0] - zero) / (one - zero) for task, (zero, one) in scales.items())
    table = compare(runs, task="task", last=1, normalize=scales)
    assert columns(table, "value", "low", "high")[1] == (pytest.approx(expected), None, None)
    with pytest.warns(rollbook.RollbookWarning, match="not all run on the same tasks"):
        compare([*runs, sweep[0][0]], task="task")


def test_an_interval_depends_on_the_seed_and_on_its_own_runs_alone(sweep):
    runs = sweep[0]
    first = compare(runs, resamples=500).to_pylist()[:3]
    assert compare([*runs[12::-1], runs[0]], resamples=500).to_pylist() == first
    assert compare(runs[:13], resamples=500, seed=1).to_pylist() != first


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("optim/lr", [(2.5, 2), (10, 2)]),
        ("layers", [("[0, 8]", 2), ("[1, 8]", 2)]),
        ("run", [("r0", 1), ("r1", 1), ("r13", 1), ("r14", 1)]),
        (["group", "task"], [("a, task=x", 2), ("b, task=x", 1), ("b, task=y", 1)]),
        (None, [(None, 4)]),
    ],
)
def test_runs_are_grouped_by_any_config_key(sweep, by, expected):
    runs = [sweep[0][at] for at in (14, 13, 1, 0)]
    assert columns(curves(runs, by=by, bins=1, resamples=10), "group", "n_runs") == expected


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
    assert Charts().offered([stored]) == (["train"], [], [], ["blue", "red"])


@pytest.mark.parametrize(("bins", "start", "stop"), [(1, 0, None), (9, 0, None), (10_000, 0, None), (6, 13, 47)])
def test_a_charts_points_are_the_statistic_over_the_steps_that_they_cover(sweep, bins, start, stop):
    chart = Charts().chart(sweep[0], "score", bins=bins, start=start, stop=stop, each_run=True)
    spans = {span for line in chart.lines for span in zip(line.after, line.step, strict=True)}

    def edge_of(step):
        if start <= step <= (stop or step):
            (edge,) = (edge for after, edge in spans if after < step <= edge)
            return edge

    expected = bin_means(sweep, edge_of)
    assert min(bins, 50) / 2 <= len(spans) <= bins
    assert [(line.group, step) for line in chart.lines for step in line.step] == list(expected)
    values = [value for line in chart.lines for value in line.value]
    assert values == pytest.approx(list(map(STATS["iqm"], expected.values())))
    each = [value for line in chart.run_lines for value in line.value]
    assert sorted(each) == pytest.approx(sorted(mean for means in expected.values() for mean in means))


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


def test_runs_with_no_episode_yet_give_empty_tables(store):
    with rollbook.init(url=store) as run:
        play(run.recorder(), 3, 1, ends=False)
    for runs in ([], rollbook.open(store).runs()):
        assert (curves(runs).num_rows, compare(runs).num_rows, Charts().chart(runs, "score").lines) == (0, 0, [])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (curves, {"metric": "los"}, "no run has the metric 'los'; they have 'loss'"),
        (curves, {"metric": "bonus"}, "they have 'info:bonus'"),
        (curves, {"metric": "team:wins"}, "team:win_rate"),
        (curves, {"phase": "test"}, "in phase 'test'; they have 'train'"),
        (curves, {"by": "optim.lr"}, "such as 'optim/lr'"),
        (curves, {"by": 3}, "by must be text"),
        (curves, {"bins": 0}, "bins must be a whole number from 1"),
        (curves, {"stat": "max"}, "one of 'iqm', 'mean', 'median'"),
        (curves, {"ci": 95}, "above 0 and below 1"),
        (curves, {"runs": ["r0"]}, r"pass rollbook.open\(url\).runs\(\)"),
        (compare, {"last": 0}, "above 0 and at most 1"),
        (compare, {"task": "env"}, "no run's config has 'env'; task takes"),
        (compare, {"normalize": {"x": (0, 1)}}, "pass task="),
        (compare, {"task": "task", "normalize": {"y": (0, 1)}}, "for the task 'x'"),
    ],
)
def test_a_mistake_names_its_remedy(sweep, function, arguments, message):
    with pytest.raises((TypeError, ValueError, rollbook.RollbookError), match=message):
        function(**{"runs": sweep[0][:1]} | arguments)

"""Statistics over the seeds of a sweep agree with plain loops, and their intervals with SciPy's."""

import itertools
import math
import statistics
from collections import defaultdict
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import rollbook
from rollbook.analysis import compare, curves
from rollbook.analysis._charts import Charts
from rollbook_service.server import Settings, serving_in_thread
from support.scores import columns, play

pytestmark = pytest.mark.filterwarnings("ignore:rollbook. runs that differ in")
STATS = {
    "iqm": lambda values: statistics.fmean(sorted(values)[len(values) // 4 : len(values) - len(values) // 4]),
    "mean": statistics.fmean,
    "median": statistics.median,
}


@pytest.fixture
def stats(require_module):
    return require_module("scipy.stats")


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


def assert_scipy_agrees(stats, row, strata, stat, ci):
    """Each bound lies where SciPy's own resamples put that percentile, to within their noise."""

    def pooled(*samples, axis):
        statistic = partial(stats.trim_mean, proportiontocut=0.25) if stat == "iqm" else getattr(np, stat)
        if stat != "iqm" and len(samples) > 1:  # the paper takes these two over the tasks' means
            samples = [sample.mean(axis=axis, keepdims=True) for sample in samples]
        return statistic(np.concatenate(samples, axis=axis), axis=axis)

    options = {"n_resamples": 20_000, "method": "percentile", "random_state": np.random.default_rng(1)}
    resampled = stats.bootstrap(strata, pooled, **options).bootstrap_distribution
    assert row["value"] == pytest.approx(pooled(*strata, axis=0))
    for bound, share in ((row["low"], (1 - ci) / 2), (row["high"], (1 + ci) / 2)):
        least, most = np.quantile(resampled, [share - 0.01, share + 0.01])
        assert least - 1e-9 <= bound <= most + 1e-9


@pytest.mark.parametrize(("stat", "ci"), [("iqm", 0.95), ("mean", 0.8), ("median", 0.9)])
def test_a_curves_intervals_agree_with_scipy(stats, sweep, stat, ci):
    expected = bin_means(sweep, equal_bins(sweep, 2))
    for row in curves(sweep[0], stat=stat, ci=ci, bins=2).to_pylist():
        assert_scipy_agrees(stats, row, [np.array(expected[row["group"], row["step"]])], stat, ci)


@pytest.mark.parametrize("task", [None, "task"])
def test_compare_agrees_with_scipy_and_resamples_within_tasks(stats, sweep, task):
    table = compare([run for run in sweep[0] if run.group == "a"], task=task, last=0.25)
    assert table.column_names == ["group", "stat", "value", "low", "high", "n_runs"]
    assert columns(table, "group", "stat", "n_runs") == [("a", stat, 13) for stat in ("iqm", "mean", "median")]
    strata = list(map(np.array, final_scores(sweep, "a", 0.25).values()))
    for row in table.to_pylist():
        assert_scipy_agrees(stats, row, strata if task else [np.concatenate(strata)], row["stat"], 0.95)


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


def test_a_bucket_gives_the_curves_that_a_folder_does(minio, tmp_path):
    bucket = f"{minio.bucket()}/rl"
    with serving_in_thread(Settings(bucket, tmp_path / "journal", port=0, http_port=0)) as server:
        for url, seed in itertools.product((server.url, tmp_path / "store"), range(4)):
            with rollbook.init(url=url, group="g") as run:
                recorder = run.recorder()
                for length in range(1, 6):
                    play(recorder, length, seed * length)
    in_bucket, in_folder = (curves(rollbook.open(url).runs(), bins=3) for url in (bucket, tmp_path / "store"))
    assert in_bucket == in_folder
    assert in_bucket["value"].to_pylist() == [2.25, 5.25, 7.5]

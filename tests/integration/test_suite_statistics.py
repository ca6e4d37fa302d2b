"""A suite's curves, profiles, improvements and score matrix agree with rliable, and can be drawn."""

import csv
import io
import itertools
import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

import rollbook
from rollbook.analysis import compare, curves, performance_profile, plot, probability_of_improvement, score_matrix
from support.docs import ROOT
from support.processes import python
from support.scores import columns, play

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")
SCALES = {"ant": (-8, 24), "bee": (100, 1124), "dog": (0.5, 4.5)}
SUITE = {"task": "game", "normalize": SCALES}
THRESHOLDS = [-1, 0.5, 1, 1.5, 2, 2.75, 9]
APART = str(ROOT / ".tools/rliable")
# By group, seed, task and episode. Sixteenths make every sum exact, and leave many ties. The tasks lie far apart,
# so resampling across them would give much wider intervals.
NORMALIZED = {
    group: np.random.default_rng(seeds).integers(least, least + 20, (seeds, 3, 2)) / 16 + np.arange(3)[:, None]
    for group, seeds, least in [("new", 5, 4), ("old", 4, 0)]
}
FINAL = {group: scores[..., -1] for group, scores in NORMALIZED.items()}
CSV = "task,zero,one\nant,-8,24\nbee,100,1124\ndog,0.5,4.5\n"
RLIABLE = """
    import json, sys
    import numpy as np
    from rliable import library, metrics

    asked = json.loads(sys.argv[1])
    final, early = ({name: np.array(scores) for name, scores in asked[key].items()} for key in ("final", "early"))
    # A bound must lie between those of a narrower and a wider interval, which the same resamples give.
    def estimates(scores, statistic, reps):
        found, resampled = {}, []
        def kept(*sample):
            resampled.append(statistic(*sample))
            return resampled[-1]
        for name in scores:
            np.random.seed(0)
            resampled.clear()
            value = library.get_interval_estimates({name: scores[name]}, kept, reps=reps)[0][name]
            found[name] = [value.tolist(), *np.quantile(resampled, [0.05, 0.15, 0.85, 0.95], axis=0).tolist()]
        return found

    def aggregates(scores):
        return np.array([f(scores) for f in (metrics.aggregate_iqm, metrics.aggregate_mean, metrics.aggregate_median)])
    def improvement(x, y):
        return np.array([metrics.probability_of_improvement(x, y)])
    pair = [final["new"], final["old"]]
    print(json.dumps({
        "final": estimates(final, aggregates, 400),
        "early": estimates(early, aggregates, 400),
        "profile": estimates(final, lambda scores: library.score_distributions(scores, asked["thresholds"]), 400),
        "improvement": estimates({"new": pair}, improvement, 200),
        "reverse": metrics.probability_of_improvement(*pair[::-1]),
    }))
"""


@pytest.fixture(scope="module", autouse=True)
def by_rliable():
    """It takes seconds, and needs a process with an older pandas, so it works while the other tests run."""
    asked = {"final": FINAL, "early": {"new": NORMALIZED["new"][..., 0]}, "thresholds": THRESHOLDS}
    env = os.environ | {"PYTHONPATH": APART, "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(python, RLIABLE, json.dumps(asked, default=np.ndarray.tolist), env=env)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_SPOOL", str(folder / "spool"))
        for group, scores in NORMALIZED.items():
            for seed, (at, task) in itertools.product(range(len(scores)), reversed(list(enumerate(SCALES)))):
                config, (zero, one) = {"game": task, "level": at / 2, "seed": seed}, SCALES[task]
                with rollbook.init(
                    url=folder / "store", id=f"{group}-{task}-{seed}", group=group, config=config
                ) as run:
                    recorder = run.recorder()
                    for score in scores[seed, at]:
                        play(recorder, 1, zero + (one - zero) * score)
    return folder / "store"


@pytest.fixture(scope="module")
def runs(folder):
    return rollbook.open(folder).runs()


@pytest.fixture
def few(runs):
    """One seed of each task."""
    return [run for run in runs if run.group == "old" and run.config["seed"] == 0]


def without(runs, *prefixes):
    return [run for run in runs if not run.id.startswith(prefixes)]


def test_tasks_weigh_equally_however_many_seeds_they_have(runs):
    uneven = without(runs, "new-ant-0", "new-ant-1", "new-ant-2", "new-dog", "old-dog")
    new, old = [FINAL["new"][3:, 0], FINAL["new"][:, 1]], [FINAL["old"][:, 0], FINAL["old"][:, 1]]
    profile = performance_profile(uneven, **SUITE).filter(pc.field("group") == "new")
    assert profile["threshold"].to_pylist() == sorted({score for task in new + old for score in task})
    shares = [statistics.mean(np.mean(task > cut) for task in new) for cut in profile["threshold"].to_pylist()]
    assert profile["value"].to_pylist() == pytest.approx(shares)
    wins = [[Fraction(int(x > y) + int(x >= y), 2) for x in xs for y in ys] for xs, ys in zip(new, old, strict=True)]
    improvement = probability_of_improvement(uneven, **SUITE)
    assert improvement["value"][0].as_py() == pytest.approx(float(statistics.mean(map(statistics.mean, wins))))
    assert probability_of_improvement(uneven[::-1], **SUITE) == improvement
    with pytest.raises(rollbook.RollbookError, match="'new' has 5 in 'bee' and only 2 in 'ant'"):
        score_matrix(uneven, **SUITE)


def test_a_missing_task_is_named_and_single_seeds_have_no_interval(runs):
    lacking = [run for run in without(runs, "old-bee") if run.config["seed"] == 0]
    for function in (score_matrix, probability_of_improvement):
        with pytest.raises(rollbook.RollbookError, match="'old' has none in 'bee'"):
            function(lacking, **SUITE)
    for function in (performance_profile, curves):
        with pytest.warns(rollbook.RollbookWarning, match="not all run on the same tasks"):
            assert set(columns(function(lacking, **SUITE), "low", "high")) == {(None, None)}
    assert [len(function([])) for function in (score_matrix, performance_profile, probability_of_improvement)] == [
        0
    ] * 3


def test_a_suites_curve_ends_with_its_shortest_task_and_a_panel_has_its_own_bins(store, require_module):
    require_module("matplotlib")
    for group, game, length in [("a", "long", 2), ("b", "long", 2), ("b", "short", 1)]:
        with rollbook.init(url=store, group=group, config={"game": game}) as run:
            recorder = run.recorder()
            for score in (1, 3):
                play(recorder, length, score * length)
    runs = rollbook.open(store).runs()
    with pytest.warns(rollbook.RollbookWarning, match="suite's curves: 1, for want of 'short'"):
        assert columns(curves(runs[1:], task="game", bins=2), "step", "value", "n_runs") == [(2, 2, 2)]
    table = curves(runs, by=["game", "group"], task="game", bins=2)
    assert columns(table, "group", "task", "step", "value")[2:] == [
        ("b", "long", 2, 2),
        ("b", "long", 4, 6),
        ("b", "short", 1, 1),
        ("b", "short", 2, 3),
    ]
    long, short = plot(table, "panels.svg").axes
    assert (long.get_title(), short.get_title()) == ("long", "short")
    assert [(line.get_color(), line.get_xydata().tolist()) for line in short.lines] == [
        (long.lines[1].get_color(), [[1, 1], [2, 3]])
    ]
    assert columns(curves(runs[:1], by=["group", "env_id"], bins=1), "group", "task", "value") == [("a", None, 4)]


def test_teams_are_set_against_the_same_team(store):
    for group, red in [("a", 1), ("b", 2)]:
        with rollbook.init(url=store, group=group) as run:
            recorder = run.agent_recorder(teams={"red": ["r"], "blue": ["b"]})
            recorder.step({"r": 0, "b": 0}, None, {"r": red, "b": 5}, True)
    runs = rollbook.open(store).runs()
    table = probability_of_improvement(runs, metric="team:reward")
    assert columns(table, "group", "team", "value") == [
        ("a", "blue", 0.5),
        ("a", "red", 0),
        ("b", "blue", 0.5),
        ("b", "red", 1),
    ]
    assert score_matrix(runs, metric="team:reward")["b", "red"].tolist() == [[2]]


def test_the_figures_show_the_tables_numbers(runs, require_module):
    require_module("matplotlib")
    pair = [run for run in runs if run.config["game"] in ("ant", "bee")]
    profile = performance_profile(pair, **SUITE)
    (panel,) = plot(profile, "profile.svg").axes
    assert [tuple(xy) for line in panel.lines for xy in line.get_xydata()] == columns(profile, "threshold", "value")
    assert (panel.get_xlabel(), panel.lines[0].get_drawstyle()) == ("normalized score", "steps-post")
    improvement = probability_of_improvement(pair, **SUITE)
    ((group, other, low, high),) = columns(improvement.filter(pc.field("value") > 0.5), "group", "other", "low", "high")
    (panel,) = plot(improvement, "improvement.svg").axes
    assert [label.get_text() for label in panel.get_yticklabels()] == [f"{group} > {other}"]
    assert [(bar.get_x(), bar.get_width()) for bar in panel.patches] == [pytest.approx((low, high - low))]
    ant, bee = plot(score_matrix(pair, **SUITE), "matrix.svg").axes
    assert (ant.get_title(), bee.get_title()) == ("ant", "bee")
    assert [line.get_xdata().tolist() for line in bee.lines] == [scores[:, 1].tolist() for scores in FINAL.values()]


def test_the_command_prints_what_the_functions_give(command, folder, runs):
    Path("scales.csv").write_text(CSV)
    pair = [run for run in runs if run.config["seed"] == 0 and run.config["game"] == "ant"]
    common = ["plot", *(run.id for run in pair), "--url", folder, "--task", "game", "--normalize", "scales.csv"]
    for arguments, table in [
        ("--x time --bins 3", curves(pair, **SUITE, x="time", bins=3)),
        ("--kind compare", compare(pair, **SUITE)),
        ("--kind profile --thresholds 0 1 3", performance_profile(pair, **SUITE, thresholds=[0, 0.5, 1])),
        ("--kind improvement --last 1", probability_of_improvement(pair, **SUITE, last=1)),
    ]:
        status, out, _ = command(*common, *arguments.split(), "--json")
        assert (status, json.loads(out)) == (0, table.to_pylist())
    rows = list(csv.reader(io.StringIO(command(*common, "--kind", "matrix", "--csv")[1])))
    assert rows == [["group", "task", "run", "value"], *([g, "ant", f"{g}-ant-0", str(FINAL[g][0, 0])] for g in FINAL)]
    for arguments, message in [
        ("--kind matrix --x time", "pass --kind curves"),
        ("--normalize scales.csv", "pass --task too"),
        ("--task game --normalize absent.csv", "does not exist"),
        ("--kind profile --thresholds 0 inf 3", "two finite scores"),
    ]:
        status, _, errors = command("plot", "--url", folder, "--json", *arguments.split())
        assert (status, message in errors) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n").replace(",", " , "),
        "Reference scores\n\n" + CSV.replace(",", "\t").replace("-", "\N{MINUS SIGN}") + "\nmean\tn/a\n",
        'Human;Game;Random score;Source\n24;ant;-8;a\n1124;"bee";100\n;;;\n4,5;dog;0,5;\n4.5;dog;0.5',
        "\ufeff " + json.dumps(SCALES, indent=1).replace("\n", "\r\n"),
        json.dumps({task: {"one": str(one), "zero": zero} for task, (zero, one) in SCALES.items()}),
    ],
)
def test_a_file_of_scores_is_read_however_it_was_saved(few, text):
    Path("scales").write_bytes(text.encode())
    assert score_matrix(few, task="game", normalize="scales")["old"].tolist() == FINAL["old"][:1].tolist()


def test_a_file_names_tasks_that_are_numbers(few):
    rows = [f"{at / 2:g},{zero},{one}" for at, (zero, one) in enumerate(SCALES.values())]
    Path("scales.csv").write_text("\n".join(["task,zero,one", *rows]))
    assert score_matrix(few, task="level", normalize=Path("scales.csv"))["old"].tolist() == FINAL["old"][:1].tolist()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CSV.encode("utf-16"), "not text in UTF-8"),
        (b"dog,0,4", "begin it with the line task,zero,one"),
        (b"task,min,random,max", "'min', 'random', each of which could be 'zero'"),
        (b"task,zero,one\nDog,0,4", "no scores for the task 'dog'; it has 'Dog'"),
        (b"task,zero,one\ndog,0,5,4", "line 2 of scales has 4 cells"),
        (b"task,zero,one\ndog,nan,4", "line 2 of scales has 'nan' as a score of 'dog'"),
        (b"task;zero;one\ndog;0;1.234", "'1.234', whose mark may stand for thousands"),
        (b"task,zero,one\ndog,4,4", "two different scores for the task 'dog'"),
        (b'{"dog": [0, 4], "dog": [0, 5]}', "more than once"),
        (b'{"dog": [0, 4],}', "is not JSON"),
        (b'{"dog": 4}', "two different scores"),
        (b'{"dog": [0, 1e-320]}', "too large for a float"),
        (b"[0, 4]", "holds a list"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(runs, data, message):
    Path("scales").write_bytes(data)
    with pytest.raises(rollbook.RollbookError, match=message):
        score_matrix(runs[:1], task="game", normalize="scales")


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (curves, {"x": "wall"}, "one of 'step', 'time'"),
        (curves, {"normalize": SCALES}, "pass task="),
        (curves, {"task": "game", "normalize": [0, 1]}, "must map each task to two scores"),
        (performance_profile, {"thresholds": 50}, "must be a list of scores"),
        (performance_profile, {"thresholds": []}, "is empty"),
        (performance_profile, {"thresholds": [0, float("nan")]}, "one is nan"),
        (probability_of_improvement, {}, "needs two groups, and the runs make 'new'"),
    ],
)
def test_a_mistake_names_its_remedy(runs, function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(runs[:1], **arguments)


def assert_agrees(table, expected):
    """The values are equal. The bounds of 80% lie within those of rliable's 70% and 90%."""
    value, least_low, most_low, least_high, most_high = map(np.array, expected)
    low, high = table["low"].to_numpy(), table["high"].to_numpy()
    assert table["value"].to_pylist() == value.tolist()
    assert np.all((least_low - 1e-12 <= low) & (low <= most_low + 1e-12))
    assert np.all((least_high - 1e-12 <= high) & (high <= most_high + 1e-12))


def test_the_statistics_agree_with_rliable(require_module, runs, by_rliable):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(APART)
        require_module("rliable")  # which is empty, so its pandas stays out of this process
    matrix = score_matrix(runs, **SUITE)
    assert matrix.tasks == list(SCALES)
    assert {group: scores.tolist() for group, scores in matrix.items()} == {g: s.tolist() for g, s in FINAL.items()}
    done = by_rliable.result()
    assert done.returncode == 0, done.stderr
    expected = json.loads(done.stdout)

    aggregates = compare(runs, **SUITE, ci=0.8, resamples=5000)
    profiles = performance_profile(runs, **SUITE, ci=0.8, thresholds=THRESHOLDS)
    for group in FINAL:
        assert_agrees(aggregates.filter(pc.field("group") == group), expected["final"][group])
        assert_agrees(profiles.filter(pc.field("group") == group), expected["profile"][group])
    for at, stat in enumerate(["iqm", "mean", "median"]):
        curve = curves(without(runs, "old"), **SUITE, ci=0.8, bins=2, stat=stat, resamples=5000)
        assert_agrees(curve, np.array([expected["early"]["new"], expected["final"]["new"]])[..., at].T)
    improvement = probability_of_improvement(runs, **SUITE, ci=0.8)
    assert columns(improvement, "group", "other", "n_runs", "n_other") == [
        ("new", "old", 15, 12),
        ("old", "new", 12, 15),
    ]
    assert_agrees(improvement[:1], expected["improvement"]["new"])
    forward, reverse = improvement.to_pylist()
    assert (reverse["value"], reverse["low"]) == (expected["reverse"], pytest.approx(1 - forward["high"]))

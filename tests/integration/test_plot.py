"""`plot` and `rollbook plot`: what is in the figure, and what is in the file."""

import csv
import io
import json
import math
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import rollbook
from rollbook.analysis import compare, curves, lives, plot, team_report
from rollbook_service import cli
from support.scores import play, record_uneven_seeds, send_episodes

HOSTILE = ["_$\\frac$ <b>&\x1b", "=1+1"]


@pytest.fixture(autouse=True)
def _matplotlib(require_module):
    require_module("matplotlib")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two groups with a seed that dies early, and in another project a game of two teams."""
    folder = tmp_path_factory.mktemp("plot")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_SPOOL", str(folder / "spool"))
        for group, scores in [(0, [1, 2, 3, 4]), (0, [3, 4, 5]), (1, [9, 8, 7, 6])]:
            with rollbook.init("solo", url=folder / "store", group=HOSTILE[group], config={"lr": group}) as run:
                recorder = run.recorder()
                for score in scores:
                    recorder.reset(0)
                    recorder.step(0, 0, score, True)
        with rollbook.init("arena", url=folder / "store", name="game", group=HOSTILE[1]) as run:
            recorder = run.agent_recorder(teams={"red": ["r"], "blue": ["b"]})
            for number in range(4):
                infos = {"r": {"tile": "grass", "pos": 0}, "b": {"tile": "sand", "pos": 1}}
                recorder.step({"r": 0, "b": 0}, None, {"r": number, "b": -number}, True, info=infos)
                recorder.annotate(team_ranking=[0, 1] if number else [1, 0])
    return folder / "store"


@pytest.fixture
def seeds(folder):
    return rollbook.open(folder, project="solo").runs()


@pytest.fixture
def command(folder, capsys):
    def run(*arguments):
        return cli.run(["plot", "--url", str(folder), *arguments]), *capsys.readouterr()

    return run


def texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def points(line):
    return [(x, y) for x, y in line.get_xydata().tolist() if not math.isnan(y)]


def test_a_curve_shows_its_band_and_where_a_seed_ended_and_names_stay_text(seeds):
    (panel,) = plot(curves(seeds, bins=4), "new/figure.svg", title="$5 or $6").axes
    assert [points(line) for line in panel.lines] == [
        [(1, 9), (2, 8), (3, 7), (4, 6)],
        [(1, 2), (2, 3), (3, 4)],
        [(3, 4), (4, 4)],
    ]
    bands = {tuple(xy) for shape in panel.collections for path in shape.get_paths() for xy in path.vertices.tolist()}
    assert bands == {(1, 1), (2, 2), (3, 3), (1, 3), (2, 4), (3, 5)}
    labels = {"$5 or $6", "=1+1 (n = 1)", "_$\\frac$ <b>&\\x1b (n = 2)", "after a seed ended", "score (IQM, 95% CI)"}
    assert labels <= set(texts("new/figure.svg"))


def test_the_legend_has_the_final_score_of_all_seeds_and_a_line_is_dotted_without_some(store):
    record_uneven_seeds(store)
    table = curves(rollbook.open(store).runs(), bins=5, stat="median", resamples=10)
    figure = plot(table, "uneven.svg")
    legend = ["strong (n = 5)\nfinal 92", "weak (n = 5)\nfinal 32", "after a seed ended"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == legend
    solid, dotted = figure.axes[0].lines[:2]
    assert (points(solid), points(dotted)[0], points(dotted)[-1]) == ([(2, 92)], (2, 92), (10, 20))
    assert (solid.get_linestyle(), dotted.is_dashed()) == ("-", True)
    # Rows that only the last seed reaches must not pass for those of all five.
    late = plot(table.filter(pc.field("step") > 8), "late.svg")
    assert [points(line) for line in late.axes[0].lines[:2]] == [[], [(10, 20)]]
    assert late.legends[0].get_texts()[0].get_text() == legend[0]


def test_a_long_label_keeps_the_key_that_tells_it_from_another(store):
    for first, middle in [(0, 0), (0, 1), (1, 0)]:
        config = {"agent/exploration_steps": first, "lr": middle, "replay/priority_exponent": first}
        with rollbook.init(url=store, name="dqn", config=config) as run:
            play(run.recorder(), 1, 1)
    legend = plot(curves(rollbook.open(store).runs()), "long.svg").legends[0]
    assert ["lr=1" in text.get_text() for text in legend.get_texts()] == [False, True, False]


def test_a_figure_names_its_phase_the_keys_that_it_pools_and_the_interrupted(store):
    for lr in (0.1, 0.001):
        with rollbook.init(url=store, group="g", config={"lr": lr, "seed": lr}) as run:
            recorder = run.recorder(phase="eval")
            play(recorder, 1, 1)
            play(recorder, 1, 1, ends=False)
    for function in (curves, compare):
        with pytest.warns(rollbook.RollbookWarning, match="runs that differ in 'lr' are pooled as seeds in 'g'"):
            plot(function(rollbook.open(store).runs(), phase="eval", resamples=10), "notes.svg")
        written = " ".join(texts("notes.svg"))
        assert "Pooled runs differ in 'lr'. 2 interrupted episodes are left out." in written
        assert "score in eval" in written


@pytest.mark.parametrize("kind", ["curves", "compare", "teams", "lives"])
def test_the_command_calls_a_transformed_reward_so_in_its_figure_and_its_table(server, capsys, kind):
    send_episodes(server.url, "clipped", [12, 14], transformed=True)
    assert cli.run(["plot", "--url", server.url, "--kind", kind, "--out", "a.svg", "--csv"]) == 0
    assert {row["metric"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))} == {"transformed reward"}
    assert "transformed reward" in texts("a.svg")
    assert not [text for text in texts("a.svg") if "score" in text]


def test_a_comparison_has_a_bar_for_each_interval_and_its_pdf_is_fit_to_submit(seeds):
    table = compare(seeds, by="lr", resamples=1000)
    panels = plot(table, "one.pdf").axes
    assert [panel.get_title() for panel in panels] == ["IQM", "mean", "median"]
    assert [label.get_text() for label in panels[0].get_yticklabels()] == ["lr = 0 (n = 2)", "lr = 1 (n = 1)"]
    assert [(bar.get_x(), bar.get_width()) for bar in panels[1].patches] == [(4, 1)]
    data = Path("one.pdf").read_bytes()
    assert data.startswith(b"%PDF")
    assert (b"/FontFile2" in data, b"/Type3" in data, b"CreationDate" in data) == (True, False, False)


def test_team_reports_and_lives_have_a_line_for_each_team(folder):
    run = rollbook.open(folder).run("game")
    reward, wins = plot(team_report(run, every=2), "teams.svg").axes
    assert [points(line) for line in reward.lines[::2]] == [[(2, 0.5), (4, 2.5)], [(2, -0.5), (4, -2.5)]]
    assert [points(line) for line in wins.lines[:2]] == [[(2, 0.5), (4, 1)], [(2, 0.5), (4, 0.75)]]
    panels = plot(lives(run, category="tile", position="pos"), "lives.svg").axes
    assert [panel.get_ylabel() for panel in panels] == ["lifetime", "reward", "explore: grass", "explore: sand"]
    assert [[y for _, y in points(line)] for line in panels[1].lines] == [[0, -1, -2, -3], [0, 1, 2, 3]]
    assert {"red", "blue"} <= set(texts("lives.svg"))


@pytest.mark.filterwarnings("error")
def test_values_that_cannot_be_drawn_break_no_figure():
    values = [1.0, math.nan, math.inf, -1.7e308, 2.0, None]
    table = {"group": [None] * 6, "step": range(6), "value": values, "low": values, "high": [None] * 6}
    (panel,) = plot(pa.table(table | {"n_runs": [1] * 6}), "wild.PNG", size=(2, 1.5)).axes
    assert points(panel.lines[0]) == [(0, 1), (4, 2)]
    assert panel.lines[0].get_markevery() == [True, False, False, False, True, False]
    header = Path("wild.PNG").read_bytes()[:24]
    assert (header[1:4], np.frombuffer(header[16:], ">u4").tolist()) == (b"PNG", [600, 450])


def test_a_mistake_writes_nothing_and_names_its_remedy(seeds, monkeypatch):
    table = curves(seeds, resamples=10)
    for arguments, message in [
        ({"path": "figure.jpg"}, "end it with .png, .svg or .pdf"),
        ({"table": table[:0]}, "no rows"),
        ({"table": table.select(["step"])}, "curves, compare, team_report and lives"),
        ({"table": seeds}, r"such as curves\(runs\) gives"),
        ({"size": 3}, "a width and a height"),
        ({"columns": ["value"]}, "filter its rows"),
        ({"table": lives(seeds[0]), "columns": ["age"]}, "it has 'lifetime', 'reward'"),
    ]:
        with pytest.raises((TypeError, rollbook.RollbookError), match=message):
            plot(**{"table": table, "path": "figure.png"} | arguments)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install '.\[plot\]'"):
        plot(table, "figure.png")
    assert not list(Path().iterdir())


def test_the_command_draws_and_prints_what_the_functions_give(command, seeds):
    status, out, _ = command("--project", "solo", "--bins", "2", "--stat", "mean", "--out", "a.svg", "--json")
    assert (status, json.loads(out)) == (0, curves(seeds, bins=2, stat="mean").to_pylist())
    assert "score (mean, 95% CI)" in texts("a.svg")
    _, out, _ = command(HOSTILE[1], "--project", "solo", "--kind", "compare", "--last", "0.5", "--csv")
    assert list(csv.reader(io.StringIO(out)))[1] == ["'=1+1", "iqm", "6.5", "", "", "1"]
    _, out, _ = command("game", "--kind", "teams", "--json")
    assert [row["win_rate"] for row in json.loads(out) if row["team"] == "red"] == [0, 1, 1, 1]
    done = command("game", "--kind", "lives", "--category", "tile", "--column", "counts_sand", "--out", "b.svg")
    assert done == (0, "Drew 1 run in b.svg.\n", "")
    assert "counts: sand" in texts("b.svg")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "pass --out"),
        ("--json --every 3", 2, "pass --kind teams"),
        ("--out a.gif", 1, "end it with .png"),
        ("--json", 1, "has runs in the projects 'arena', 'solo'; pass --project"),
        ("gane --json", 1, "it has 'game'"),
        ("game --json --ci 95", 1, "ci is a share"),
        ("game --json --kind teams --every 0", 1, "every must be"),
        ("--kind lives --json", 1, "draws one run"),
    ],
)
def test_the_command_fails_in_one_line(command, arguments, status, message):
    found, out, err = command(*arguments.split())
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert message in err

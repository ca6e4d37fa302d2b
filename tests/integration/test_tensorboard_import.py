"""`rollbook import`."""

import gzip
import json
import math
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import rollbook
from rollbook.analysis import compare, curves
from support.dashboard import ask
from support.event_files import media_of, metrics_by_run, text, write_events

LOGS = Path("logs")
BEGAN = 1_600_000_000


@pytest.fixture(autouse=True)
def _needs_tensorboard(require_module):
    require_module("tensorboard")


@pytest.fixture
def imported(command, store):
    def run(*options, folder=LOGS, url=store, status=0):
        done = command("import", folder, "--format", "tensorboard", "--url", url, *options)
        assert done[0] == status, done
        return done[1] + done[2]

    return run


def test_each_folder_is_a_run_whose_values_keep_their_wall_times(imported, url):
    write_events(LOGS / "dqn/seed0/a", BEGAN, ("loss", 5, 0.5), ("loss", 5, 0.5), ("loss", 2, 1))
    write_events(LOGS / "dqn/seed1/a", BEGAN, ("loss", 1, math.inf))
    write_events(LOGS / "a", BEGAN, ("top", 0, 1))
    (LOGS / "dqn/latest").symlink_to("seed1")
    (LOGS / "dqn/loop").symlink_to("..")
    assert "dqn/seed0: 3 new values, 1 tag" in imported("--project", "old", "--group", "dqn", url=url)
    assert metrics_by_run(url) == {
        "logs": {"top": [(0, 1)]},
        "dqn/seed0": {"loss": [(2, 1), (5, 0.5), (5, 0.5)]},
        "dqn/seed1": {"loss": [(1, math.inf)]},
    }
    run = rollbook.open(url).run("dqn/seed0")
    assert (run.project, run.group, run.state, run.dropped) == ("old", "dqn", "finished", {})
    assert [time.timestamp() - BEGAN for time in run.metrics()["time"].to_pylist()] == [3, 1, 2]


@pytest.mark.filterwarnings("error::rollbook.RollbookWarning")
def test_an_imported_baseline_and_a_recorded_run_stand_in_one_comparison(imported, command, server):
    for seed, final in enumerate((30, 50)):
        write_events(LOGS / f"{seed}/a", BEGAN, ("return", 10, 1), ("return", 100, final), ("loss", 100, 9))
    imported("--group", "old", "--score", "return", url=server.url)
    with rollbook.init(group="new", url=server.url) as run:
        env = run.wrap(gym.make("CartPole-v1", max_episode_steps=5))
        for _ in range(20):
            env.reset()
            for t in range(5):
                env.step(t % 2)

    runs = rollbook.open(server.url).runs()
    means = [row for row in compare(runs).to_pylist() if row["stat"] == "mean"]
    assert {row["group"]: (row["value"], row["n_runs"]) for row in means} == {"new": (5, 1), "old": (40, 2)}
    assert [row["value"] for row in curves(runs, bins=2).to_pylist() if row["group"] == "old"] == [1, 40]
    (shown,) = json.loads(command("show", "0", "--json", "--url", server.url)[1])["phases"]
    assert (shown["phase"], shown["episodes"], shown["max"]) == ("train", 2, 30)
    old = [[run.project, run.id] for run in runs if run.group == "old"]
    assert ask(server.http_url, "metrics", runs=old)["scores"] == ["score"]
    assert command("export", "0", "--format", "tensorboard", "--out", "again", "--url", server.url)[0] == 0
    imported(folder="again", url="copy")
    assert [own["episodes/train/score"] for own in metrics_by_run("copy").values()] == [[(10, 1), (100, 30)]]


def test_links_and_other_files_among_the_events_change_no_value(imported, store):
    path = write_events(LOGS / "run/a", BEGAN, ("x", 1, 1))
    (LOGS / "files").mkdir()
    (LOGS / "files" / path.name).symlink_to(path.resolve())
    path.with_name(f"{path.name}.gone").symlink_to("missing")
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    for name in (f"._{path.name}", "tfevents_notes.txt"):
        path.with_name(name).write_text("a few words, and no events")
    said = imported()
    assert metrics_by_run(store) == {"run": {"x": [(1, 1)]}}
    assert "a link to a file that is missing" in said and "unpack it" in said
    assert "._" not in said and "notes" not in said


def test_importing_again_adds_only_what_is_new_even_after_a_move(imported, url):
    write_events(LOGS / "run/a", BEGAN, ("x", 1, 1), ("nan", 1, math.nan))
    imported(url=url)
    assert "0 new values" in imported(url=url)
    assert len(rollbook.open(url).run("run").writers) == 1
    write_events(LOGS / "run/a", BEGAN + 10, ("x", 1, 1), ("x", 2, 2), ("y", 0, 3))
    shutil.move(LOGS, "moved")
    assert "3 new values" in imported(folder="moved/run", url=url)
    stored = metrics_by_run(url)["run"]
    assert (stored["x"], stored["y"], len(stored["nan"])) == ([(1, 1), (1, 1), (2, 2)], [(0, 3)], 1)


def test_a_folder_that_is_used_anew_is_another_run_and_a_copy_is_not(imported, store):
    write_events(LOGS / "run/a", BEGAN, ("x", 1, 1))
    shutil.copytree(LOGS / "run", LOGS / "z/run")
    imported()
    shutil.rmtree(LOGS)
    write_events(LOGS / "run/a", BEGAN + 100, ("x", 1, 2))
    imported()
    assert [run.metrics()["value"].to_pylist() for run in rollbook.open(store).runs()] == [[1], [2]]


@pytest.mark.parametrize("imports_between", [False, True])
@pytest.mark.parametrize(
    ("restart", "expected"),
    [
        ([("x", 2, 7), ("x", 2, 8)], {"x": [(0, 1), (1, 1), (2, 7), (2, 8)], "rare": [(1, 5), (3, 5)]}),
        ([2, ("x", 3, 7)], {"x": [(0, 1), (1, 1), (3, 7)], "rare": [(1, 5)]}),
        ([0, ("x", 1, 7)], {"x": [(1, 7)]}),
        ([("x", 2, 1)], {"x": [(0, 1), (1, 1), (2, 1)], "rare": [(1, 5), (3, 5)]}),
        ([("x", 4, 7)], {"x": [(0, 1), (1, 1), (2, 1), (3, 1), (4, 7)], "rare": [(1, 5), (3, 5)]}),
    ],
    ids=["repeated steps", "purge_step", "purge of all", "the same values", "no overlap"],
)
def test_a_restart_replaces_the_steps_that_it_repeats(imported, store, restart, expected, imports_between):
    write_events(LOGS / "z", BEGAN, *[("x", step, 1) for step in range(4)], ("rare", 1, 5), ("rare", 3, 5))
    if imports_between:
        imported()
    write_events(LOGS / "a", BEGAN + 100, *restart)
    imported()
    assert metrics_by_run(store) == {"logs": expected}
    writers = rollbook.open(store).run("logs").writers
    assert "0 new values" in imported()
    assert rollbook.open(store).run("logs").writers == writers


@pytest.mark.parametrize("imports_between", [False, True])
@pytest.mark.parametrize(
    ("restart", "expected"),
    [
        ([("note", 2, text("new"))], {"note": [(1, b"old"), (2, b"new")], "rare": [(3, b"old")], "x": [(3, 1)]}),
        ([("x", 2, 7)], {"note": [(1, b"old"), (2, b"old"), (3, b"old")], "rare": [(3, b"old")], "x": [(2, 7)]}),
        ([2, ("note", 4, text("undone")), 3, ("note", 3, text("new"))], {"note": [(1, b"old"), (3, b"new")]}),
    ],
    ids=["of media", "of scalars", "purge_step"],
)
def test_a_restart_replaces_media_as_it_does_scalars(imported, store, restart, expected, imports_between):
    notes = [("note", step, text("old")) for step in (1, 2, 3)]
    write_events(LOGS / "z", BEGAN, *notes, ("rare", 3, text("old")), ("x", 3, 1))
    if imports_between:
        imported()
    write_events(LOGS / "a", BEGAN + 100, *restart)
    assert "replaced by a restart" in imported()
    assert "0 new values" in imported()
    run = rollbook.open(store).run("logs")
    assert media_of(run) | metrics_by_run(store)["logs"] == expected
    assert run.media("note")[0].saved_at.timestamp() == BEGAN + 1


def test_files_written_side_by_side_are_all_kept_and_a_purge_works_within_a_file(imported, store):
    write_events(LOGS / "ranks/a", BEGAN, ("x", 0, 1), ("x", 1, 1), ("x", 2, 1))
    write_events(LOGS / "ranks/b", BEGAN + 1, ("x", 0, 2))
    write_events(LOGS / "one/a", BEGAN, 0, ("x", 0, 1), ("x", 1, 1), ("x", 2, 1), 1, ("x", 1, 2))
    assert "2 replaced by a restart" in imported()
    assert metrics_by_run(store) == {"ranks": {"x": [(0, 1), (0, 2), (1, 1), (2, 1)]}, "one": {"x": [(0, 1), (1, 2)]}}


@pytest.mark.parametrize("missing_bytes", [1, 10, 30])
def test_a_torn_last_record_is_reported_and_taken_once_it_is_whole(imported, store, missing_bytes):
    path = write_events(LOGS / "a", BEGAN, ("x", 1, 1), ("x", 2, 2))
    whole = path.read_bytes()
    path.write_bytes(whole[:-missing_bytes])
    assert "ends in a torn record" in imported()
    assert metrics_by_run(store) == {"logs": {"x": [(1, 1)]}}
    path.write_bytes(whole)
    assert "torn" not in imported()
    assert metrics_by_run(store) == {"logs": {"x": [(1, 1), (2, 2)]}}


def test_damage_is_reported_and_never_stored_as_a_value(imported, store):
    first_end = write_events(LOGS / "a", BEGAN, ("x", 1, 1)).stat().st_size
    path = write_events(LOGS / "a", BEGAN, ("x", 2, 2))
    write_events(LOGS / "a", 10**12, ("x", 3, 3))  # milliseconds, by mistake
    data = bytearray(path.read_bytes())
    data[first_end - 5] ^= 1
    path.write_bytes(data + bytes(40))
    said = imported()
    assert "damaged records, which are left out: 1" in said and "is damaged, so its last 40 bytes" in said
    assert "no dates" in said
    assert metrics_by_run(store) == {"logs": {"x": [(2, 2), (3, 3)]}}


def test_a_folder_without_events_or_a_missing_tag_gets_a_list_of_what_there_is(imported, store):
    LOGS.mkdir()
    assert "is empty" in imported(status=1)
    (LOGS / "progress.csv").touch()
    assert "has no event files, in it or below; it holds 'progress.csv'" in imported(status=1)
    write_events(LOGS / "blank/a", BEGAN)
    assert "no values" in imported(status=1)
    write_events(LOGS / "one/a", BEGAN, ("charts/return", 1, 1), ("loss", 1, 1))
    write_events(LOGS / "two/a", BEGAN, ("loss", 1, 1))
    assert "no run has the tag 'return'; pass as --score one of 'charts/return', 'loss'" in imported(
        "--score", "return", status=1
    )
    assert "project" in imported("--project", "", status=1)
    assert not store.exists()
    said = imported("--score", "charts/return")
    assert "and so no score: 'two'" in said and "no values, and are left out: 'blank'" in said


def test_a_later_import_can_give_a_group_and_a_score_but_not_change_them(imported, store):
    write_events(LOGS / "a", BEGAN, ("x", 1, 1), ("y", 1, 2))
    imported()
    imported("--group", "old", "--score", "x")
    assert "score x" in imported()
    assert "imported with --score 'x'" in imported("--score", "y", status=1)
    assert "imported with --group 'old'" in imported("--group", "new", status=1)
    run = rollbook.open(store).run("logs")
    assert (run.group, run.config, run.metrics().num_rows) == ("old", {"imported_score": "x"}, 2)


def test_without_tensorboard_both_ways_name_the_extra(imported, store, monkeypatch):
    LOGS.mkdir()
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "'.[tensorboard]'" in imported(status=1)
    with pytest.raises(rollbook.RollbookError, match=r"\[tensorboard\]"):
        rollbook.init(url=store, tensorboard=LOGS)
    assert rollbook.init(mode="disabled", tensorboard=LOGS).finish()
    assert not store.exists()

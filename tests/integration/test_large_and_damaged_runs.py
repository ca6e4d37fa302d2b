"""A long writer, a long episode, a resumed run and a large config cost what they return, and damage stays put."""

import errno
import json
import os
import pickle
import random
import shutil
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook._log.disk import Disk
from rollbook._reading import episode_rows
from rollbook._store import pages
from rollbook._store.store import Store
from rollbook.analysis import compare, curves
from rollbook_service.ingest.flush import restore_record
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import flip, record_steps
from support.dashboard import ask
from support.processes import eventually


@pytest.fixture
def server(store, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_ADMIN_TOKEN", "root")
    with serving_in_thread(Settings(store, port=0, http_port=0, admin_token="root", flush_seconds=0.01)) as running:
        yield running


def record(url, id, project="p", **options):
    with rollbook.init(project, id=id, url=url, **options) as run:
        record_steps(run.recorder(), 0, 3)


def test_a_writers_record_stays_short_and_all_its_parts_and_losses_are_found(server, store, command):
    sizes = []
    with raw.Call(server.url) as call:
        call.send(streams=[raw.stream()])
        for number in range(40):
            assert call.send(steps=[raw.steps()], finals=[{"rows": 1}])
            call.send(
                steps=[raw.steps(episode=number)], episodes=[raw.episodes(episode=number)], metrics=[raw.metrics()]
            )
            eventually(lambda: not list(store.glob("_journal/*/*.seg")))
            sizes.append((store / "raw/_writers/r1/w1.json").stat().st_size)
        call.finish()
    assert max(sizes[20:]) < 1.1 * max(sizes[:20]) < 25_000
    run = rollbook.open(store).run("r1")
    assert (run.steps().num_rows, run.rollout(3).values("reward"), run.dropped) == (
        120,
        [1, 2, 4],
        {"batches refused": 40},
    )
    assert {problem["kind"] for problem in json.loads(command("verify", "--url", store, "--json")[1])["problems"]} == {
        "refused"
    }
    (listed,) = json.loads(command("runs", "--url", store, "--json")[1])
    assert (listed["steps"], listed["size_bytes"]) == (
        120,
        sum(path.stat().st_size for path in store.rglob("*.parquet")),
    )

    assert command("delete", "r1", "--table", "steps", "--url", store, "--yes")[0] == 0
    assert (run.steps().num_rows, run.metrics().num_rows) == (0, 40)
    (page := store / "raw/_pages/r1/w1/00000001.json").unlink()
    with pytest.raises(rollbook.RollbookError, match=f"{page} is missing"):
        run.metrics()
    assert command("delete", "r1", "--url", store, "--yes")[0] == 0
    assert [path.name for path in store.glob("raw/**/*") if path.is_file() and path.stat().st_size] == ["r1.json"]


def lives_of(rows):
    return sorted(
        zip(*(rows[name].to_pylist() for name in ("stream", "episode", "agent", "life")), strict=True), key=str
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_resumed_run_shows_just_the_steps_of_the_lives_that_ended_by_its_checkpoint(store, seed):
    dice = random.Random(seed)
    with rollbook.init("p", id="r", url=store) as run:
        lanes, agents, alive = run.vector_recorder(3, autoreset="same_step"), run.agent_recorder(), ["a", "b"]
        lanes.reset(np.zeros(3))
        agents.reset(dict.fromkeys(alive, 0))
        for _ in range(60):
            if seed % 3 != 1:
                lanes.step(np.zeros(3), np.zeros(3), np.ones(3), np.array([dice.random() < 0.2 for _ in range(3)]))
            if seed % 3 != 2:
                ends = {agent: dice.random() < 0.2 for agent in alive}
                after = [agent for agent in "abc" if not ends.get(agent, dice.random() < 0.5)] or ["d"] * (
                    "d" not in alive
                )
                agents.step(
                    dict.fromkeys(alive, 0), dict.fromkeys([*alive, *after], 0), dict.fromkeys(alive, 1.0), ends
                )
                alive = [agent for agent in {*alive, *after} if not ends.get(agent)]
                if not alive or dice.random() < 0.05:
                    agents.reset(dict.fromkeys(alive := ["a", "b"], 0))
        last = run.step
    if seed >= 3:  # as if it had been killed before it closed the open lives
        (path,), (own,) = store.glob("p/episodes/r/*.parquet"), store.glob("p/_writers/r/*.json")
        rows, stored = pq.read_table(path), json.loads(own.read_text())
        lives = rows.to_pylist()
        latest = {(one["stream"], one["lane"]): one["episode"] for one in lives}
        is_open = [
            one["outcome"] == "interrupted" and latest[one["stream"], one["lane"]] == one["episode"] for one in lives
        ]
        pq.write_table(rows := rows.filter(~np.array(is_open)), path)
        next(part for part in stored["parts"] if part["table"] == "episodes")["rows"] = rows.num_rows
        own.write_text(json.dumps(stored))
    stored = rollbook.open(store).run("r")
    ended, steps = stored.episodes(), lives_of(stored.steps())
    for cutoff in (last, last - 1, last // 2, 1):
        rollbook.init("p", id="r", url=store, resume_step=cutoff).finish()
        shown = set(lives_of(ended.filter([step <= cutoff for step in ended["step"].to_pylist()])))
        assert lives_of(stored.steps()) == [life for life in steps if life in shown or cutoff == last]
        assert stored.scan("steps", columns=["reward"]).read_all().num_rows == len(lives_of(stored.steps()))


def test_one_step_of_a_long_episode_is_read_without_the_others(url, monkeypatch):
    monkeypatch.setattr(episode_rows, "_EAGER_BYTES", 1 << 16)
    size, count = 300_000, np.arange(300_001)[:, None]
    with rollbook.init("p", id="r", url=url) as run:
        recorder, is_last = run.vector_recorder(1), count[:-1] == size - 1
        recorder.extend(count[:-1], -count[:-1], count[:-1] / 2, is_last, last_obs=count[-1])
    stored = rollbook.open(url).run("r")
    tracemalloc.start()
    rollout = stored.rollout(0)
    last, peak = rollout[-1], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(rollout), last.t, last.actions, last.terminations) == (
        size,
        size - 1,
        {"agent": 1 - size},
        {"agent": True},
    )
    assert peak < 40 << 20
    assert [step.observations["agent"] for step in rollout[510:515]] == list(range(510, 515))
    assert np.array_equal(pickle.loads(pickle.dumps(rollout)).arrays()["obs"], count[:-1, 0])


def test_only_the_last_step_of_a_long_life_that_the_loops_limit_cut_is_truncated(store):
    with rollbook.init("p", id="r", url=store) as run:
        recorder = run.recorder()
        for _ in range(3):
            recorder.reset(0)
            for t in range(1100):
                recorder.step(t, t, 1.0, False)
        recorder.reset(0)
    rollout = rollbook.open(store).run("r").rollout(1)
    assert [step.t for step in rollout if step.truncations["agent"]] == [1099]


def test_a_large_config_and_many_writers_are_listed_and_queried_through_a_server(server, store):
    record(store, "r")
    (path,) = store.glob("p/_writers/r/*.json")
    for number in range(76):
        writer = {"id": f"w{number}", "project": "p", "run": "r", "started_at_micros": number + 1}
        writer["config"] = json.dumps({"rank": number, "text": "\N{GRINNING FACE}" * 225_000}, ensure_ascii=False)
        stored = json.dumps({"writer": writer, "status": {"end": "END_FINISHED"}}, ensure_ascii=False)
        path.with_name(f"w{number}.json").write_bytes(stored.encode())
    book = rollbook.open(server.url)
    (run,) = book.runs()
    assert [writer["config"].get("rank") for writer in run.writers] == [*range(76), None]
    assert book.sql("select count(*) as n from steps join runs using (run)")["n"].to_pylist() == [3]


@pytest.mark.parametrize(
    "text", ["", "{}", "[1]", '{"writer": {"id": "w", "project": "x", "run": "y", "config": "["}}']
)
def test_a_damaged_record_marks_its_run_alone_which_can_be_deleted(url, store, command, text):
    record(url, "sound", "My Project")
    record(url, "Broken Run", "My Project")
    (path,) = store.glob("*/_writers/broken*/*.json")
    path.write_text(text)
    book = rollbook.open(url)
    damaged, sound = book.runs()
    assert (damaged.state, sound.state, book.run("Broken Run").state) == ("damaged", "finished", "damaged")
    with pytest.raises(rollbook.RollbookError, match=f"is damaged: .*{path.parent}"):
        damaged.steps()
    with pytest.raises(rollbook.RollbookError, match="is damaged"):
        book.sql("from steps where run = 'Broken Run'")
    for read in (lambda: book.sql("from episodes"), lambda: curves(book.runs(), bins=1)):
        with pytest.warns(rollbook.RollbookWarning, match="damaged runs are left out"):
            assert read().num_rows == 1
    assert command("verify", "--url", url)[0] == 1
    assert command("delete", damaged.id if text else "Broken Run", "--url", url, "--yes")[0] == 0
    assert [run.id for run in book.runs()] == ["sound"]
    assert not list(store.glob("*/steps/broken*"))


def test_the_dashboard_lists_a_damaged_run_and_draws_the_others(server, store):
    for id in "ab":
        record(server.url, id)
    next(store.glob("p/_writers/a/*.json")).write_text("")
    assert [(run["id"], run["state"]) for run in ask(server.http_url, "runs")["runs"]] == [
        ("a", "damaged"),
        ("b", "finished"),
    ]
    assert len(ask(server.http_url, "curve", runs=[["p", "a"], ["p", "b"]], metric="score")["lines"]) == 1


@pytest.mark.parametrize("removals", [0, 2, 5])
def test_a_deletion_that_is_cut_short_marks_its_run_alone_and_can_be_finished(store, command, monkeypatch, removals):
    for id in "ab":
        record(store, id)
    book, remove, left = rollbook.open(store), Disk.remove, iter(range(removals))
    assert len(book.runs()) == 2

    def crash(disk, path):
        if path.suffix in (".parquet", ".json") and next(left, None) is None:
            raise KeyboardInterrupt
        remove(disk, path)

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "remove", crash)
        assert command("delete", "a", "--url", store, "--yes")[0] == 130
    assert [run.state for run in book.runs()] == ["damaged", "finished"]
    with pytest.warns(rollbook.RollbookWarning, match="damaged runs are left out: 'a'"):
        assert book.sql("from steps").num_rows == 3
    assert "delete it again" in command("verify", "--url", store)[1]
    assert command("delete", "a", "--url", store, "--yes")[0] == 0
    assert [run.id for run in book.runs()] == ["b"]


def test_a_corrupt_q_table_costs_only_its_own_version_and_the_latest_reads_no_other(url, store, command):
    tables = np.random.default_rng(0).random((3, 500, 4))
    with rollbook.init("p", id="r", url=store) as run:
        for table in tables:
            run.save_qtable(table)
    (path,) = store.glob("p/qtables/r/*.parquet")
    group = pq.read_metadata(path).row_group(1)
    values = next(group.column(at) for at in range(group.num_columns) if "values" in group.column(at).path_in_schema)
    flip(path, values.data_page_offset + 500)
    first, second, third = (stored := rollbook.open(url).run("r")).qtables()
    assert np.array_equal([first.table, third.table], tables[::2])
    with pytest.raises(rollbook.RollbookError, match="is damaged"):
        second.to_arrow()
    findings = json.loads(command("verify", "--url", url, "--json")[1])["problems"]
    assert [problem["kind"] for problem in findings] == ["damage", "qtable"]

    with rollbook.init("p", id="r", url=store) as run:
        run.save_qtable(tables[0])
    shutil.copy(__file__, path)
    assert (stored.qtable().version, stored.qtable().table.tolist()) == (3, tables[0].tolist())
    assert command("show", "r", "--url", url)[0] == 0
    assert command("delete", "r", "--table", "qtables", "--url", url, "--yes")[0] == 0
    assert stored.qtables() == []


def test_deleting_by_age_spares_a_damaged_run_and_says_so(store, command):
    for id in ("a", "b", "b", "c"):
        record(store, id)
    for id in "ab":
        next(store.glob(f"p/_writers/{id}/*.json")).write_text("")
    listing = command("runs", "--url", store)[1]
    assert ("unknown" in listing, " d ago" in listing) == (True, False)
    for arguments in ([], ["a", "b"], ["--table", "steps"]):
        status, _, error = command("delete", *arguments, "--older-than", "0s", "--url", store, "--yes")
        assert (status, "damaged runs stay" in error, "'a', 'b'" in error) == (0, True, True)
    assert [run.id for run in rollbook.open(store).runs()] == ["a", "b"]
    assert len(list(store.glob("p/steps/*/*/*.parquet"))) == 3


def record_in_pages(store, monkeypatch):
    """The run `r1`, with a part for each of 7 values. Returns its record."""
    monkeypatch.setattr(pages, "_PAGE_ENTRIES", 2)
    monkeypatch.setattr("rollbook_service.ingest.journal.SEGMENT_BYTES", 1)
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server, raw.Call(server.url) as call:
        for step in range(7):
            call.send(metrics=[raw.metrics(step=step)])
        call.finish()
    return Store(store).read_record("raw/_writers/r1/w1.json")


@pytest.mark.parametrize("takes_effect", [False, True])
def test_a_record_that_is_restored_changes_no_page_so_a_failure_doubles_no_row(store, monkeypatch, takes_effect):
    class Full(Disk):
        def put(self, path, data, **options):
            if takes_effect or "_writers" not in path.parts:
                super().put(path, data, **options)
            if "_writers" in path.parts:
                raise OSError(errno.ENOSPC, "full")

    known = record_in_pages(store, monkeypatch)
    before, run = {path: path.read_bytes() for path in store.glob("raw/_pages/*/*/*")}, rollbook.open(store).run("r1")
    with pytest.raises(OSError, match="full"):
        restore_record(Store(store, Full()), known)
    assert run.metrics()["step"].to_pylist() == list(range(7))
    assert restore_record(Store(store), known).pages.count == 4 + takes_effect
    assert [path.read_bytes() == data for path, data in before.items()] == [True] * 3
    for path in before:
        path.unlink()
    assert run.metrics()["step"].to_pylist() == list(range(7))


def test_verify_reports_a_part_that_is_listed_twice(store, monkeypatch, command):
    record_in_pages(store, monkeypatch)
    shutil.copy(store / "raw/_pages/r1/w1/00000001.json", store / "raw/_pages/r1/w1/00000002.json")
    status, out, _ = command("verify", "--url", store)
    assert (status, out.count("is listed 2 times")) == (1, 2)


def test_a_store_of_format_1_is_upgraded_before_it_gets_a_page(store, monkeypatch, command):
    record(store, "r")
    (marker := store / "_format.json").write_text('{"format": 1}')
    monkeypatch.setattr(pages, "_PAGE_ENTRIES", 1)
    assert command("delete", "r", "--table", "steps", "--url", store, "--yes")[0] == 0
    assert (len(list(store.glob("p/_pages/r/*/*"))), json.loads(marker.read_text())) == (1, {"format": 2})


@pytest.mark.parametrize(
    ("url", "harm"), [("folder", "missing page"), ("folder", "empty part"), ("grpc", "empty page")], indirect=["url"]
)
def test_reads_of_many_runs_leave_out_the_whole_of_one_whose_page_or_part_is_damaged(url, store, monkeypatch, harm):
    monkeypatch.setattr(pages, "_PAGE_ENTRIES", 1)
    for id in "abbc":
        record(store, id)
    path = max(store.glob("p/episodes/b/*.parquet" if harm == "empty part" else "p/_pages/b/*/*.json"))
    path.unlink() if harm == "missing page" else path.write_bytes(b"")
    book = rollbook.open(url)
    for read, expected in (
        (lambda: book.sql("select run from episodes order by run")["run"], ["a", "c"]),
        (lambda: book.sql("select (select count(*) from steps) as n from episodes")["n"], [6, 6]),
        (lambda: curves(book.runs(), by=None, bins=1)["n_runs"], [2]),
        (lambda: compare(book.runs(), by=None, resamples=2)["n_runs"][:1], [2]),
    ):
        with pytest.warns(rollbook.RollbookWarning, match="damaged runs are left out: 'b';"):
            assert read().to_pylist() == expected
    run = book.run("b")
    for read in (run.episodes, lambda: curves(run), lambda: book.sql("from episodes where run in ('a', 'b')")):
        with pytest.raises(rollbook.RollbookError, match=path.name):
            read()


@pytest.mark.parametrize("harm", ["loop", "link to its folder", "unreadable folder"])
def test_a_run_whose_records_cannot_be_listed_marks_itself_alone(store, command, monkeypatch, harm):
    def scandir(path, listing=os.scandir):
        if str(path) == str(folder):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return listing(path)

    for id in "ab":
        record(store, id)
    book, folder = rollbook.open(store), store / "p/_writers/a"
    assert len(book.runs()) == 2
    with monkeypatch.context() as patch:
        if harm == "unreadable folder":  # the tests may run as root, whom no mode keeps out
            patch.setattr(os, "scandir", scandir)
        else:
            (folder / "x.json").symlink_to("x.json" if harm == "loop" else ".")
        assert [(run.id, run.state) for run in book.runs()] == [("a", "damaged"), ("b", "finished")]
        with pytest.warns(rollbook.RollbookWarning, match="damaged runs are left out: 'a'"):
            assert book.sql("from steps").num_rows == 3
        assert command("verify", "--url", store)[1].endswith("Checked 2 runs: 1 problem\n")
    assert command("delete", "a", "--url", store, "--yes")[0] == 0
    assert [run.id for run in book.runs()] == ["b"]

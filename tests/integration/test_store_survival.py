"""A store through crashes, restarts, full disks and copies, with a live trainer."""

import shutil
import threading

import pytest

import rollbook
from rollbook_service import cli
from rollbook_service.server import Settings, serving_in_thread
from support.counting import globbed, read, record_steps
from support.disks import FillingDisk, files_of
from support.processes import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*takes no batches")


def test_a_server_killed_under_a_live_trainer_loses_and_doubles_nothing(serve, store, tmp_path):
    arguments = ("--journal", tmp_path / "journal", "--flush-seconds", 1)
    server = serve(*arguments)
    run, stop, count = rollbook.init(url=server.url, id="r"), threading.Event(), 0

    def train():
        nonlocal count
        recorder = run.recorder()
        while not stop.wait(0.01):
            record_steps(recorder, count, count + 10)
            count += 10
            run.flush(0.05)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(2):
            eventually(lambda before=count: count > before + 100)
            durable = count
            assert run.flush()
            server.kill()
            found = read(rollbook.open(store).run("r"))
            assert len(found) >= durable
            assert found == list(range(len(found)))
            server = serve(*arguments, port=server.port)
    finally:
        stop.set()
        trainer.join()
    assert run.finish()
    assert globbed(store) == read(rollbook.open(store).run("r")) == list(range(count))
    assert rollbook.open(store).run("r").dropped == {}
    assert not list(store.rglob("*.seg"))


def test_a_full_disk_pushes_back_and_recovers_with_no_restart(store):
    disk = FillingDisk()
    with serving_in_thread(Settings(store, port=0, http_port=0, disk=disk)) as server:
        run = rollbook.init(url=server.url, id="r")
        recorder = run.recorder()
        record_steps(recorder, 0, 10)
        assert run.flush()
        disk.full = True
        record_steps(recorder, 10, 20)
        assert not run.flush(0.5)
        assert read(rollbook.open(store).run("r")) == list(range(10))
        disk.full = False
        assert run.finish()
    assert globbed(store) == list(range(20))


def test_a_reader_sees_each_row_once_while_flushes_go_on(store):
    with serving_in_thread(Settings(store, port=0, http_port=0, flush_seconds=0.01)) as server:
        run, durable, stop = rollbook.init(url=server.url, id="r"), 0, threading.Event()
        assert run.flush()

        def train():
            nonlocal durable
            while not stop.is_set():
                run.log({"n": durable})
                durable += run.flush()

        trainer = threading.Thread(target=train)
        trainer.start()
        try:
            while len(list(store.rglob("*.parquet"))) < 25:
                at_least = durable
                found = read(rollbook.open(store).run("r"), "metrics", "value")
                assert len(found) >= at_least
                assert found == list(range(len(found)))
        finally:
            stop.set()
            trainer.join()
        assert run.finish()


def test_starting_again_on_a_folder_deletes_and_replaces_nothing(store):
    store.mkdir()
    (store / "notes.txt").write_text("mine")
    with rollbook.init(url=store, id="r") as run:
        record_steps(run.recorder(), 0, 5)
    before = files_of(store)
    with (
        serving_in_thread(Settings(store, port=0, http_port=0)) as server,
        rollbook.init(url=server.url, id="r") as run,
    ):
        record_steps(run.recorder(), 5, 10)
    assert before.items() < files_of(store).items()
    assert globbed(store) == list(range(10))


def test_copying_one_store_into_another_merges_them(tmp_path):
    for number, name in enumerate(("a", "b")):
        with rollbook.init(url=tmp_path / name, id="shared") as run:
            record_steps(run.recorder(), 5 * number, 5 * number + 5)
        rollbook.init(url=tmp_path / name, id=name).finish()
    for _ in range(2):
        shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
    book = rollbook.open(tmp_path / "b")
    assert {run.id for run in book.runs()} == {"a", "b", "shared"}
    assert read(book.run("shared")) == globbed(tmp_path / "b") == list(range(10))


def test_a_folder_that_cannot_be_read_does_not_pass_for_empty(store):
    rollbook.init("p", id="r", url=str(store)).finish()
    (store / "lost+found").symlink_to("lost+found")  # a loop, since permissions do not stop root
    assert [run.id for run in rollbook.open(str(store)).runs()] == ["r"]
    assert cli.run(["verify", "--url", str(store)]) == 0
    shutil.rmtree(store / "p/_writers")
    (store / "p/_writers").symlink_to("_writers")
    with pytest.raises(OSError, match="p/_writers"):
        rollbook.open(str(store)).runs()
    assert cli.run(["verify", "--url", str(store)]) == 1


def test_a_store_of_a_newer_format_is_refused_and_left_alone(store):
    store.mkdir()
    (store / "_format.json").write_text('{"format": 3}')
    for use in (
        lambda: rollbook.init(url=store),
        lambda: rollbook.open(store).runs(),
        serving_in_thread(Settings(store, port=0, http_port=0)).__enter__,
    ):
        with pytest.raises(rollbook.RollbookError, match=r"format 3.*upgrade"):
            use()
    assert [path.name for path in store.iterdir()] == ["_format.json"]


def test_any_name_stays_inside_the_store(url, store):
    names = ["../../outside", "/", "A", "a", "_journal", "nul\0", "é" * 400]
    for name in names:
        with rollbook.init(name, id=name, url=url) as run:
            run.log({"n": 1})
    assert [(run.project, run.id) for run in rollbook.open(store).runs()] == [(name, name) for name in names]
    assert globbed(store, "metrics", "value") == [1] * len(names)

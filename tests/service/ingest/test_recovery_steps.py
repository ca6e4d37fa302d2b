"""What people do after a failure: resume from a checkpoint, send a spool, and make room."""

import errno
import os

import pytest

import rollbook
from rollbook._log.disk import Disk
from rollbook_service import cli
from rollbook_service.server import Settings, serving_in_thread
from support.counting import record_steps


def test_a_metric_at_the_checkpoint_is_replaced_only_if_it_is_logged_there_again(url):
    with rollbook.init(url=url, id="r") as first:
        for step in (199, 200, 201):
            first.log({"loss": 1, "eval": 1}, step=step)
    with rollbook.init(url=url, id="r", resume_step=200) as second:
        for step in (200, 201):
            second.log({"loss": 2}, step=step)
        assert second.flush()
        stored = rollbook.open(url).run("r")
        assert stored.metrics(name="loss", columns=["value"])["value"].to_pylist() == [1, 2, 2]
    assert stored.metrics(name="loss")["step"].to_pylist() == [199, 200, 201]
    assert stored.metrics(name="eval")["step"].to_pylist() == [199, 200]
    assert len(stored.metrics(superseded=True)) == 8


def test_the_command_that_sends_one_spool_may_be_repeated(store, spool, capsys):
    with rollbook.init(url=store, id="r", mode="offline") as run:
        run.log({"loss": 1})
    (folder,) = spool.iterdir()
    assert [cli.run(["sync", str(folder), "--url", str(store)]) for _ in range(2)] == [0, 0]
    assert "sent already" in capsys.readouterr().out
    assert len(rollbook.open(store).run("r").metrics()) == 1


@pytest.mark.parametrize("room_is_taken", [False, True])
@pytest.mark.parametrize("table", [[], ["--table", "steps"]])
def test_deleting_makes_room_on_a_full_disk(store, monkeypatch, table, room_is_taken):
    with rollbook.init("p", url=store, id="r") as run:
        record_steps(run.recorder(), 0, 3)
    write, taken = Disk.write, room_is_taken

    def write_if_room(disk, fd, data):
        if taken or any(store.glob("p/steps/**/*.parquet")):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(disk, fd, data)

    monkeypatch.setattr(Disk, "write", write_if_room)
    command = ["delete", "r", *table, "--url", str(store), "--yes"]
    if taken:
        assert cli.run(command) == 1
        taken = False
    assert cli.run(command) == 0
    assert [len(stored.steps()) for stored in rollbook.open(store).runs()] == ([0] if table else [])
    assert cli.run(["verify", "--url", str(store)]) == 0


def no_room(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_spool_is_sent_from_a_full_disk(store, spool, monkeypatch):
    with rollbook.init(url=store, id="r", mode="offline") as run:
        run.log({"loss": 1})
    (lock,) = spool.glob("*/lock")
    inode, pwrite = lock.stat(), os.pwrite
    monkeypatch.setattr(
        os, "pwrite", lambda fd, *rest: no_room() if os.path.samestat(os.fstat(fd), inode) else pwrite(fd, *rest)
    )
    assert cli.run(["sync"]) == 0
    assert (len(rollbook.open(store).run("r").metrics()), list(spool.iterdir())) == (1, [])


def test_a_server_starts_on_a_full_disk(store, monkeypatch):
    rollbook.init(url=store, id="r").finish()
    monkeypatch.setattr(os, "pwrite", no_room)
    monkeypatch.setattr(Disk, "write", no_room)
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        assert [run.id for run in rollbook.open(server.url).runs()] == ["r"]

"""Hosts that disagree on the time, and copies that come after their run's end."""

import json
import pickle
import secrets
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support.disks import lasting_files_of
from support.hosts import on_host
from support.processes import ServerProcess, eventually, python


class Place(NamedTuple):
    url: str
    folder: Path


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """In a process of its own, which keeps the right time."""
    folder = tmp_path_factory.mktemp("served")
    server = ServerProcess(folder)
    yield Place(server.url, folder)
    server.kill()


@pytest.fixture(params=["folder", "grpc"])
def place(request, store):
    return Place(str(store), store) if request.param == "folder" else request.getfixturevalue("served")


@pytest.fixture
def id():
    return secrets.token_hex(4)


def log(run, value, *steps):
    for step in steps:
        run.log({"x": value}, step=step)


def logged(url, id):
    rows = rollbook.open(url).run(id).metrics()
    return sorted(zip(rows["step"].to_pylist(), rows["value"].to_pylist(), strict=True))


def skews(folder, id):
    """In seconds."""
    records = (json.loads(path.read_text()) for path in folder.glob(f"*/_writers/{id}/*.json"))
    return sorted(int(record["status"].get("skew_micros", 0)) / 1e6 for record in records)


def delete(command, folder, id):
    assert command("delete", id, "--yes", "--url", folder)[0] == 0


@pytest.mark.parametrize(("first", "second"), [(0, -60), (60, 0), (0, 3600)])
def test_a_resume_supersedes_the_first_attempt_whichever_host_is_wrong(place, id, first, second):
    with on_host("a", first), rollbook.init(id=id, url=place.url) as run:
        log(run, 1, 400, 600, 700)
    with on_host("b", second), rollbook.init(id=id, url=place.url, resume_step=500) as run:
        log(run, 2, 600)
    assert logged(place.url, id) == [(400, 1), (600, 2)]


def test_on_a_folder_a_resume_comes_after_what_a_killed_attempt_left_in_its_journal(store, tmp_path):
    with rollbook.init(id="r", url=tmp_path / "live") as run:
        time.sleep(0.1)  # so that its record, which has only its start, would not do
        log(run, 1, 400, 600)
        assert run.flush()
        shutil.copytree(tmp_path / "live", store)
    for lock in store.glob("_journal/*/lock"):
        lock.write_text("guest a")
    with on_host("b", -60), rollbook.init(id="r", url=store, resume_step=500) as run:
        log(run, 2, 600)
    assert logged(store, "r") == [(400, 1), (600, 2)]


@pytest.mark.parametrize("ahead", [-60, 0, 7200])
def test_a_server_learns_the_skew_of_a_short_run_and_of_a_spool_from_its_own_host(served, id, ahead, command):
    with on_host("node", ahead):
        for mode in ("online", "offline"):
            rollbook.init(id=id, url=served.url, mode=mode).finish()
        assert command("sync")[0] == 0
    assert skews(served.folder, id) == [pytest.approx(-ahead, abs=0.5 if ahead else 0)] * 2


def test_the_time_of_the_host_that_syncs_says_nothing_of_another_hosts_spool(served, id, command):
    rollbook.init(id=id, url=served.url, mode="offline").finish()
    with on_host("login", -60):
        assert command("sync")[0] == 0
    assert skews(served.folder, id) == [0]


def test_writers_that_agree_have_no_skew_on_a_folder(store):
    with rollbook.init(id="r", url=store) as first:
        assert first.flush()
        with on_host("b"):
            rollbook.init(id="r", url=store).finish()
    assert skews(store, "r") == [0, 0]


def test_a_server_that_is_slow_to_answer_is_not_taken_for_one_with_another_time(serve, store):
    server = serve()
    server.process.send_signal(signal.SIGSTOP)
    run = rollbook.init(id="r", url=server.url)
    time.sleep(2.5)
    server.process.send_signal(signal.SIGCONT)
    assert run.finish()
    assert skews(store, "r") == [0]


def test_a_new_run_of_a_deleted_id_is_kept_with_its_forks_and_a_late_spool_is_not(place, id, command):
    script = """
        import multiprocessing, sys, time
        time_ns = time.time_ns
        time.time_ns, time.time = lambda: time_ns() - 60 * 10**9, lambda: time_ns() / 1e9 - 60
        import rollbook

        with rollbook.init(id=sys.argv[2], url=sys.argv[1]) as run:
            worker = multiprocessing.get_context("fork").Process(target=lambda: run.log({"x": 2}, step=1))
            worker.start()
            worker.join()
            run.log({"x": 2}, step=2)
    """
    rollbook.init(id=id, url=place.url).finish()
    with rollbook.init(id=id, url=place.url, mode="offline") as late:
        log(late, 1, 0)
    delete(command, place.folder, id)
    assert "rollbook" not in python(script, place.url, id).stderr
    assert "Discarded" in command("sync")[1]
    assert logged(place.url, id) == [(1, 2), (2, 2)]


def test_a_late_spool_from_a_host_that_is_ahead_is_discarded_by_a_server(served, id, command):
    rollbook.init(id=id, url=served.url).finish()
    with on_host("node", 60):
        rollbook.init(id=id, url=served.url, mode="offline").finish()
    delete(command, served.folder, id)
    with on_host("node", 60):
        assert "Discarded" in command("sync")[1]


def test_such_a_new_run_outlives_a_killed_server_and_may_be_finished_from_another_host(serve, store, command):
    server = serve()
    rollbook.init(id="r", url=server.url).finish()
    delete(command, store, "r")
    with on_host("node", -60):
        run = rollbook.init(id="r", url=server.url)
        log(run, 2, 1)
        assert run.flush()
        server.kill()
        log(run, 2, 2)
        with pytest.warns(rollbook.RollbookWarning, match="safe in the spool"):
            assert not run.finish(0)
    serve(port=server.port)
    assert "Sent" in command("sync")[1]
    assert (logged(store, "r"), skews(store, "r")) == ([(1, 2), (2, 2)], [pytest.approx(60, abs=0.5)])


LOADER = """
    import pickle, sys, time
    time_ns, ahead = time.time_ns, int(sys.argv[1])
    time.time_ns, time.time = lambda: time_ns() + ahead * 10**9, lambda: time_ns() / 1e9 + ahead
    if ahead:
        import socket
        socket.gethostname = lambda: "elsewhere"
    recorder = pickle.loads(open("recorder.pickle", "rb").read())
    print("loaded", flush=True)
    sys.stdin.read()
    recorder.reset(0)
    recorder.step(0, 1, 1.0, True)
"""


def pickled(run):
    Path("recorder.pickle").write_bytes(pickle.dumps(run.recorder()))


@pytest.mark.parametrize("ahead", [0, -60])
def test_a_copy_that_is_unpickled_after_its_run_has_ended_changes_nothing(place, id, spool, ahead):
    with rollbook.init(id=id, url=place.url) as run:
        pickled(run)
    # A server removes the writer's journal a moment after it has reported the flush.
    eventually(lambda: not list(place.folder.glob(f"_journal/*.{id}.*")))
    before = lasting_files_of(place.folder)
    done = python(LOADER, ahead, input="")
    assert (done.returncode, done.stderr.count("RollbookWarning"), "had ended" in done.stderr) == (0, 1, True)
    eventually(lambda: lasting_files_of(place.folder) == before)
    assert not list(spool.rglob("*.seg"))


def test_a_replica_on_a_bucket_keeps_nothing_of_a_late_copy(minio, tmp_path):
    bucket = minio.bucket()
    with serving_in_thread(Settings(bucket, tmp_path / "journal", port=0, http_port=0)) as server:
        with rollbook.init(id="r", url=server.url) as run:
            pickled(run)
        assert python(LOADER, 0, input="").stderr.count("had ended") == 1
    stored = rollbook.open(bucket).run("r")
    assert (stored.episodes().num_rows, stored.state, list(tmp_path.glob("journal/*/*.seg"))) == (0, "finished", [])


def test_a_copy_that_was_unpickled_in_time_is_kept_although_its_host_is_ahead(served, id):
    with rollbook.init(id=id, url=served.url) as run:
        pickled(run)
        command = [sys.executable, "-c", textwrap.dedent(LOADER), "60"]
        loader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert loader.stdout.readline() == b"loaded\n"
    assert loader.communicate(b"", 60)[1] == b""
    assert rollbook.open(served.url).run(id).episodes().num_rows == 1


def test_sync_discards_the_spool_of_a_late_copy_and_keeps_that_of_a_worker(place, id, spool, tmp_path, command):
    with rollbook.init(id=id, url=place.url, mode="offline") as run:
        pickled(run)
        assert python(LOADER, 60, input="").stderr == ""
    shutil.move(spool, tmp_path / "aside")  # or the copy would see for itself that its original has ended
    python(LOADER, 0, input="")
    shutil.copytree(tmp_path / "aside", spool, dirs_exist_ok=True)
    status, output, _ = command("sync")
    assert (status, output.count("Sent"), output.count("had ended"), list(spool.iterdir())) == (0, 2, 1, [])
    assert rollbook.open(place.url).run(id).episodes().num_rows == 1

"""This release beside the real code of the first, which comes from the repository's history."""

import json
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import read, record_steps
from support.disks import files_of
from support.processes import python, rollbook_command

ROOT = Path(__file__).parents[2]
RELEASE = "2a1a110"
TRAINER = """
    import sys, rollbook
    from rollbook_service import cli

    assert rollbook.__version__.startswith("0.1")
    with rollbook.init(id="old", url=sys.argv[1]) as run:
        recorder = run.recorder()
        recorder.reset(0)
        for number in range(5):
            recorder.step(number, number + 1, 1.0, number == 4)
        run.log({"loss": 0.5})
    doomed = rollbook.init(id="doomed", url=sys.argv[1])
    assert doomed.flush()
    assert cli.run(["delete", "doomed", "--yes", "--url", sys.argv[1], "--admin-token", "admin"]) == 0
    doomed.log({"loss": 0.5})
    assert not doomed.finish()
"""


@pytest.fixture(scope="module")
def released(require_program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    git = [require_program("git"), "-C", ROOT, "archive", RELEASE, "client", "service"]
    archive = subprocess.run(git, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this checkout lacks the commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return os.pathsep.join(str(folder / name) for name in ("client", "service"))


@pytest.fixture
def old(released):
    """The environment of a process that runs the first release."""
    return os.environ | {"PYTHONPATH": released}


def marker(store):
    return json.loads((store / "_format.json").read_text())["format"]


def assert_whole(url, run):
    stored = rollbook.open(url).run(run)
    assert (read(stored), stored.state, stored.dropped) == (list(range(5)), "finished", {})


def test_its_client_records_to_this_server_and_hears_of_a_deletion(old, store, spool):
    with serving_in_thread(Settings(store, port=0, http_port=0, admin_token="admin")) as server:
        done = python(TRAINER, server.url, env=old)
    assert (done.returncode, "the run was deleted" in done.stderr) == (0, True), done.stderr
    assert_whole(store, "old")
    assert rollbook.open(store).run("old").metrics()["step"].to_pylist() == [5]
    assert not list(spool.rglob("*.seg"))


def test_a_run_waits_in_the_spool_until_its_server_is_upgraded(old, serve, store, spool, command):
    server = serve(env=old)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = rollbook.init(id="new", url=server.url)
        record_steps(run.recorder(), 0, 5)
        assert not run.flush(None)
        assert not run.finish(None)
    first, last = (str(warning.message) for warning in caught)
    assert ("upgrade" in first, "upgrade" in last, "rollbook sync" in last) == (True, False, True)

    before = files_of(spool)
    status, _, errors = command("sync")
    assert (status, "upgrade" in errors, files_of(spool)) == (1, True, before)
    refused = rollbook_command("sync", env=old)
    assert (refused.returncode, "has format 2" in refused.stderr, files_of(spool)) == (1, True, before)
    assert (server.stop(), marker(store), list(store.rglob("*.parquet"))) == (0, 1, [])

    with serving_in_thread(Settings(store, port=server.port, http_port=0)):
        assert command("sync")[0] == 0
    assert_whole(store, "new")
    (record,) = store.glob("*/_writers/new/*.json")
    assert (json.loads(record.read_text())["writer"]["first_step"], marker(store)) == ("0", 2)


def test_among_mixed_replicas_a_run_goes_only_to_an_owner_that_can_store_it(old, serve, store, tmp_path, command):
    older = serve("--journal", tmp_path / "a", "--advertise", "127.0.0.1", env=old)
    with serving_in_thread(Settings(store, tmp_path / "b", port=0, http_port=0, advertise="127.0.0.1")) as newer:
        for name in ("of-older", "of-newer"):
            with rollbook.init(id=name, mode="offline") as run:
                recorder = run.recorder()
                record_steps(recorder, 0, 3)
                assert run.flush()
                (folder,) = (tmp_path / "spool").glob(f"*.{name}.*")
                # The replica that is asked first becomes the owner.
                status = command("sync", folder, "--url", older.url if name == "of-older" else newer.url)[0]
                assert status == (name == "of-older")
                record_steps(recorder, 3, 5)
        assert command("sync", folder, "--url", older.url)[0] == 0
        assert_whole(newer.url, "of-newer")
        status, _, errors = command("sync", "--url", newer.url)
        assert (status, "upgrade" in errors) == (1, True)

        with raw.Call(older.url) as call:  # an older client, which either may serve
            assert not call.send(raw.whole_batch())
        with raw.Call(newer.url, journal=call.welcome.journal) as call:
            assert not call.send(steps=[raw.steps(episode=1)])
        assert older.stop() == 0
        with raw.Call(newer.url, journal=call.welcome.journal) as call:
            assert not call.send(steps=[raw.steps(episode=2)])
        assert command("sync", "--url", newer.url)[0] == 0
        assert_whole(newer.url, "of-older")
        assert rollbook.open(newer.url).run("r1").steps().num_rows == 9


def test_its_store_stays_format_1_until_something_is_recorded(old, store, command):
    shutil.copytree(ROOT / "tests/data/format-1/store", store, ignore=shutil.ignore_patterns("_journal"))
    (store / "_journal").mkdir()
    before = files_of(store)
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        for url in (store, server.url):
            assert rollbook.open(url).run("parquet").episodes().num_rows == 5
            assert command("verify", "parquet", "--url", url)[0] == command("sync", "--url", url)[0] == 0
    assert files_of(store) == before
    with rollbook.init(url=store) as run:
        assert (run.flush(), marker(store)) == (True, 2)
    assert "has format 2" in rollbook_command("runs", "--url", store, env=old).stderr


def test_a_run_whose_large_arrays_it_stored_as_lists_goes_on_with_binary_ones(old, store):
    trainer = """
        import sys, numpy as np, rollbook

        with rollbook.init(id="grid", url=sys.argv[1]) as run:
            recorder = run.recorder()
            recorder.reset(np.eye(32, dtype="float32") * int(sys.argv[2]))
            recorder.step(0, None, 1.0, True)
    """
    for scale, environment in (("1", old), ("2", os.environ)):
        assert python(trainer, store, scale, env=environment).returncode == 0
    assert sorted(str(pq.read_table(folder)["obs"].type)[:4] for folder in store.glob("*/steps/*/*")) == [
        "bina",
        "list",
    ]
    sums = rollbook.open(store).sql("select list_sum(obs) as sum from steps order by sum")
    assert sums["sum"].to_pylist() == [32, 64]

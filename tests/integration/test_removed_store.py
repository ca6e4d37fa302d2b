"""Something removes a store, or its journal, under a live run. Recording goes on, and the gap is counted."""

import json
import shutil

import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import globbed, read, record_steps
from support.processes import eventually


def serving(store, *journal, **settings):
    return serving_in_thread(Settings(store, *journal, **{"port": 0, "http_port": 0} | settings))


def start(url):
    run = rollbook.init(id="r", url=url, config={"lr": 0.1})
    recorder = run.recorder(name="walker")
    record_steps(recorder, 0, 5)
    assert run.flush()
    return run, recorder


def assert_has(store, steps):
    stored = rollbook.open(store).run("r")
    assert (read(stored), globbed(store), stored.state, stored.config) == (steps, steps, "finished", {"lr": 0.1})
    assert list(stored.dropped) == ["batches missing"]
    assert globbed(store, "streams", "name") == ["walker"]
    assert stored.rollout(1, "walker").arrays()["action"].tolist() == list(range(5, 10))
    assert json.loads((store / "_format.json").read_text()) == {"format": 2}


@pytest.mark.parametrize("removed", [".", "_journal", "_journal/*/*.seg"])
def test_the_rest_of_a_run_is_stored_after_a_removal(url, store, spool, removed, command):
    run, recorder = start(url)
    (segment,) = store.glob("_journal/*/*.seg")
    segment.unlink() if removed.endswith(".seg") else shutil.rmtree(store / removed)
    record_steps(recorder, 5, 10)
    assert run.finish()
    assert_has(store, list(range(5, 10)))
    assert not list(spool.rglob("*.seg"))
    status, output, _ = command("verify", "--url", url)
    assert (status, "gap" in output) == (1, True)


@pytest.mark.parametrize(("removed", "first"), [("store", 5), ("journal", 0)])
def test_parts_go_with_the_store_and_outlive_the_journal(store, tmp_path, removed, first):
    with serving(store, tmp_path / "journal", flush_seconds=0.01) as server:
        run, recorder = start(server.url)
        eventually(lambda: not list(tmp_path.glob("journal/*/*.seg")))
        shutil.rmtree(tmp_path / removed)
        record_steps(recorder, 5, 10)
        assert run.finish()
    stored = rollbook.open(store).run("r")
    assert (read(stored), bool(stored.dropped)) == (list(range(first, 10)), bool(first))
    assert globbed(store, "streams", "name") == ["walker"]


def test_a_bucket_that_is_emptied_lists_no_part_that_is_gone(minio, tmp_path):
    bucket = minio.bucket()
    with serving(bucket, tmp_path / "journal", flush_seconds=0.01) as server:
        run, recorder = start(server.url)
        eventually(lambda: not list(tmp_path.glob("journal/*/*.seg")))
        minio.filesystem().delete_dir_contents(bucket.removeprefix("s3://"))
        record_steps(recorder, 5, 10)
        assert run.finish()
        stored = rollbook.open(bucket).run("r")
        assert (read(stored), stored.state, list(stored.dropped)) == ([*range(5, 10)], "finished", ["batches missing"])


@pytest.mark.parametrize("lost", [3, 1], ids=["removed", "cut short"])
def test_the_gap_is_counted_exactly_even_if_the_writer_never_returns(store, lost):
    with serving(store) as server, raw.Call(server.url) as call:
        for step in range(3):
            assert not call.send(metrics=[raw.metrics(step=step)])
        (segment,) = store.rglob("*.seg")
        shutil.rmtree(store) if lost == 3 else segment.write_bytes(segment.read_bytes()[:-1])
    assert server.drained
    assert rollbook.open(store).run("r1").dropped == {"batches missing": lost}


def test_a_run_goes_on_in_a_store_that_was_made_anew_and_not_in_another(store, tmp_path, command):
    with serving(store) as server:
        run, recorder = start(server.url)
    port = int(server.url.rpartition(":")[2])
    shutil.rmtree(store)
    with serving(tmp_path / "another", port=port), pytest.warns(rollbook.RollbookWarning, match="another store"):
        record_steps(recorder, 5, 10)
        assert not run.finish()
    with serving(store, port=port):
        assert command("sync")[0] == 0
    stored = rollbook.open(store).run("r")
    assert (read(stored), stored.state, list(stored.dropped)) == (list(range(5, 10)), "finished", ["batches missing"])
    assert stored.rollout(1).arrays()["action"].tolist() == list(range(5, 10))

"""`rollbook sync` on a login node, beside writers on nodes that share its file system and have no network."""

import contextlib
import fcntl
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollbook
from rollbook._log.frames import SegmentReader
from rollbook._transport.address import parse_address
from rollbook._transport.connect import connect
from rollbook._transport.forward import Forwarder
from rollbook_service import cli
from support.counting import globbed, record_steps
from support.hosts import on_host
from support.processes import eventually


@pytest.fixture
def sync(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert cli.run(["sync", "--json", *map(str, arguments)]) == 0
        return [outcome["result"] for outcome in json.loads(capsys.readouterr().out)]

    return run


@pytest.fixture
def no_shared_locks(monkeypatch):
    """As between the hosts of some clusters: taking a lock always succeeds."""
    monkeypatch.setattr(fcntl, "flock", lambda fd, operation: None)


def start(url, steps, **options):
    run = rollbook.init(url=url, id="r", **{"mode": "offline", **options})
    recorder = run.recorder()
    record_steps(recorder, 0, steps)
    assert run.flush()
    return run, recorder


def stored(url):
    run = rollbook.open(url).run("r")
    return run.state, run.steps()["obs"].to_pylist(), run.dropped


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def delete(store):
    assert cli.run(["delete", "r", "--yes", "--url", str(store)]) == 0


def test_a_spool_that_was_released_is_sent_and_removed_from_any_host(sync, store, spool):
    with on_host("node"):
        assert start(store, 5)[0].finish()
    assert sync() == ["sent"]
    assert (stored(store), list(spool.iterdir())) == (("finished", list(range(5)), {}), [])


def test_another_hosts_live_run_is_forwarded_and_its_spool_is_untouched(sync, url, store, spool, no_shared_locks):
    with on_host("node"):
        run, recorder = start(url, 5)
    before = contents(spool)
    assert sync() == sync() == ["forwarded"]
    assert (stored(url), contents(spool)) == (("running", list(range(5)), {}), before)
    record_steps(recorder, 5, 9)
    assert run.finish()
    assert sync() == ["sent"]
    assert (stored(url)[0], globbed(store), list(spool.iterdir())) == ("finished", list(range(9)), [])


def test_only_recover_ends_a_writer_that_died_on_another_host(sync, store, spool, tmp_path):
    with on_host("node"):
        run, _ = start(store, 5)
        left = shutil.copytree(spool, tmp_path / "left")
        run.finish()
    assert (sync(left), stored(store)[0]) == (["forwarded"], "running")
    assert (sync(left, "--recover"), list(left.iterdir())) == (["sent"], [])
    assert stored(store) == ("lost", list(range(5)), {})


def test_following_reads_only_what_is_new_and_makes_no_part_for_each_sweep(url, store, spool, monkeypatch):
    run, recorder = start(url, 1)
    forwarder, offsets, frames = Forwarder(next(spool.iterdir())), [], SegmentReader.frames

    def watched(segment, offset=0):
        if spool in segment.path.parents:
            offsets.append(offset)
        return frames(segment, offset)

    with contextlib.closing(connect(parse_address(url))) as transport:
        assert forwarder.forward(transport).batches
        monkeypatch.setattr(SegmentReader, "frames", watched)
        for number in range(1, 4):
            size = next(spool.glob("*/*.seg")).stat().st_size
            offsets.clear()
            assert forwarder.forward(None).batches == 0  # it needs no call
            record_steps(recorder, number, number + 1)
            assert run.flush()
            assert forwarder.forward(transport).batches
            assert set(offsets) == {size}
        assert (stored(url), list(store.rglob("*.parquet"))) == (("running", [0, 1, 2, 3], {}), [])
    run.finish()


@pytest.mark.parametrize("place", [5, 40], ids=["header", "payload"])
def test_bytes_that_reach_the_login_node_late_are_waited_for_and_not_written_off(sync, store, spool, place):
    run, recorder = start(store, 1)
    segment = next(spool.glob("*/*.seg"))
    offset = segment.stat().st_size + place
    for number in (1, 2):
        record_steps(recorder, number, number + 1)
        assert run.flush()
    whole = segment.read_bytes()
    segment.write_bytes(whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :])
    assert (sync(), stored(store)) == (["forwarded"], ("running", [0], {}))
    segment.write_bytes(whole)
    assert (sync(), stored(store)) == (["forwarded"], ("running", [0, 1, 2], {}))
    run.finish()


def test_syncs_at_once_beside_a_live_writer_store_each_row_once(url, store, spool):
    run, recorder = start(url, 1)
    with ThreadPoolExecutor(3) as pool:
        for number in range(1, 5):
            statuses = pool.map(cli.run, [["sync"]] * 3)
            record_steps(recorder, number, number + 1)
            assert run.flush()
            assert list(statuses) == [0, 0, 0]
        assert run.finish()
        assert list(pool.map(cli.run, [["sync"]] * 3)) == [0, 0, 0]
    assert (stored(url), globbed(store)) == (("finished", list(range(5)), {}), list(range(5)))
    assert not list(spool.rglob("*.seg"))


def test_two_hosts_do_not_write_one_journal(sync, store, spool, no_shared_locks):
    run, _ = start(store, 5)
    with contextlib.closing(connect(parse_address(store))) as transport:
        Forwarder(next(spool.iterdir())).forward(transport)
        before = contents(store)
        with on_host("second-login-node"):
            assert set(sync()) == {"skipped"}
        assert contents(store) == before
    run.finish()


def test_the_spool_of_a_deleted_run_is_discarded_once_its_writer_has_ended(sync, url, store, spool):
    run, recorder = start(url, 5)
    assert sync() == ["forwarded"]
    delete(store)
    record_steps(recorder, 5, 9)
    assert run.flush()
    assert (sync(), bool(list(spool.iterdir()))) == (["skipped"], True)
    assert run.finish()
    assert (sync(), list(spool.iterdir()), rollbook.open(url).runs()) == (["discarded"], [], [])


def test_a_live_writer_whose_run_was_deleted_is_told_so_and_keeps_no_spool(url, store, spool):
    run, recorder = start(url, 5, mode="online")
    delete(store)
    with pytest.warns(Warning, match="deleted") as caught:
        record_steps(recorder, 5, 9)
        assert not run.flush()
        assert not run.finish()
    assert not [warning for warning in caught if "sync" in str(warning.message) or "spool" in str(warning.message)]
    assert not list(spool.rglob("*.seg"))
    eventually(lambda: not rollbook.open(url).runs() and not list(store.rglob("*.seg")))

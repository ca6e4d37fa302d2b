"""A server that is down, frozen or unwilling: training goes on, and the spool keeps the rest."""

import contextlib
import gc
import os
import shlex
import shutil
import signal
import socket
import threading

import numpy as np
import pytest

import rollbook
from rollbook._log.locks import Locked
from rollbook._transport.address import parse_address
from rollbook._transport.connect import connect
from rollbook._transport.sync import send_spool, spools
from rollbook_service.server import Settings, serving_in_thread
from support.counting import flip, frames_of, globbed, read, record_steps
from support.disks import files_of, lasting_files_of, restore
from support.processes import eventually, rollbook_command

pytestmark = pytest.mark.filterwarnings("ignore:.*takes no batches")


class Outage:
    """A loopback port of the test's own, which refuses connections until a server starts on it."""

    def __init__(self, store, stack):
        self._store, self._stack = store, stack
        self._socket = stack.enter_context(socket.socket())
        self._socket.bind(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        self.url = f"grpc://127.0.0.1:{self.port}"

    def end(self):
        self._socket.close()
        self._stack.enter_context(serving_in_thread(Settings(self._store, port=self.port, http_port=0)))


@pytest.fixture
def outage(store):
    with contextlib.ExitStack() as stack:
        yield Outage(store, stack)


def sync(spool, store):
    with contextlib.closing(connect(parse_address(store))) as transport:
        return [problem for folder in spools(spool) for problem in send_spool(folder, transport).problems]


def record_offline(count):
    with rollbook.init(mode="offline", id="r") as run:
        for number in range(count):
            run.log({"counted": number})
            assert run.flush()


def test_a_server_that_is_down_at_init_gets_everything_when_it_comes(outage, store, spool):
    run = rollbook.init(url=outage.url)
    recorder = run.recorder()
    record_steps(recorder, 0, 10)
    assert not run.flush(0.1)
    eventually(lambda: list(spool.glob("*/*.seg")))
    record_steps(recorder, 10, 20)
    outage.end()
    assert run.finish()
    assert globbed(store) == list(range(20))
    assert not list(spool.iterdir())


def test_with_a_frozen_server_finish_is_false_and_its_warning_has_a_command_that_works(serve, store, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_SPOOL", "a spool's folder")
    server = serve()
    run = rollbook.init(url=server.url, id="r")
    recorder = run.recorder()
    record_steps(recorder, 0, 10)
    assert run.flush()
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    record_steps(recorder, 10, 20)
    assert not run.flush(0.1)
    with pytest.warns(rollbook.RollbookWarning, match="safe in the spool") as caught:
        assert not run.finish(0.1)
    server.process.send_signal(signal.SIGCONT)
    program, *arguments = shlex.split(str(caught[-1].message).partition("send it with: ")[2])
    assert (program, rollbook_command(*arguments).returncode) == ("rollbook", 0)
    assert globbed(store) == list(range(20))
    assert rollbook.open(store).run("r").state == "finished"


def test_a_proxy_for_the_internet_is_not_used(server, outage, monkeypatch):
    for name in ("https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{outage.port}")
    for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert rollbook.init(url=server.url).finish()


def test_a_wrong_token_warns_at_once_and_the_next_init_sends_what_waited(store, spool):
    with serving_in_thread(Settings(store, port=0, http_port=0, token="right-token")) as server:
        with pytest.warns(rollbook.RollbookWarning) as caught:
            run = rollbook.init(url=server.url, token="wrong-token")
            record_steps(run.recorder(), 0, 10)
            assert not run.flush(None)
            assert ["the token is wrong" in str(warning.message) for warning in caught] == [True]
            assert not run.finish(None)
        assert not any(b"wrong-token" in data for data in files_of(spool).values())
        assert rollbook.init(url=server.url, token="right-token").finish()
    assert globbed(store) == list(range(10))


def test_offline_touches_only_the_spool_and_syncing_twice_stores_once(store, spool, tmp_path):
    with rollbook.init(url=store, mode="offline", id="r") as run:
        record_steps(run.recorder(), 0, 10)
        assert run.flush()
        with pytest.raises(Locked):
            sync(spool, tmp_path / "other")
    assert not store.exists()
    kept = files_of(spool)
    assert rollbook.init(url=store).finish()
    assert files_of(spool) == kept
    for _ in range(2):
        assert sync(restore(kept, spool), store) == []
        assert globbed(store) == list(range(10))
        assert not list(spool.iterdir())


def test_a_disabled_run_writes_nothing(tmp_path):
    with rollbook.init(mode="disabled") as run:
        record_steps(run.recorder(), 0, 10)
        run.log({"n": 1})
        assert run.flush()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("place", [5, 40], ids=["header", "payload"])
@pytest.mark.parametrize("value", [0, 1])
def test_damage_in_a_spool_costs_one_batch_and_is_shown_with_the_run(store, spool, value, place):
    record_offline(3)
    (segment,) = spool.glob("*/*.seg")
    frame = [frame for frame in frames_of(segment.read_bytes()) if b"counted" in frame.payload][value]
    flip(segment, frame.start + place)
    assert set(sync(spool, store)) == {f"{segment} is damaged at offset {frame.start}"}
    assert globbed(store, "metrics", "value") == [number for number in range(3) if number != value]
    assert rollbook.open(store).run("r").dropped == {"batches damaged in the spool": 1}


@pytest.mark.parametrize(("cut", "kept"), [(10, None), (-10, [0, 1])])
def test_a_torn_spool_is_sent_as_far_as_it_goes(store, spool, cut, kept):
    record_offline(2)
    (segment,) = spool.glob("*/*.seg")
    segment.write_bytes(segment.read_bytes()[:cut])
    assert sync(spool, store) == []
    assert globbed(store, "metrics", "value") == (kept or [])
    assert [run.state for run in rollbook.open(store).runs()] == (["lost"] if kept else [])
    assert not list(spool.iterdir())


def test_a_spool_that_is_deleted_under_its_writer_is_a_counted_loss(outage, store, spool):
    run = rollbook.init(url=outage.url, id="r")
    run.log({"n": 0})
    segment = eventually(lambda: [path for path in spool.glob("*/*.seg") if path.stat().st_size])[0]
    run.recorder().summary()  # which waits until the background worker has finished that write
    shutil.rmtree(segment.parent)
    with pytest.warns(rollbook.RollbookWarning, match="vanished"):
        outage.end()
        assert not run.flush()
        run.finish()
    assert rollbook.open(store).run("r").dropped["batches damaged in the spool"] >= 1


def test_finish_does_not_call_a_deleted_spool_safe(spool):
    run = rollbook.init(mode="offline")
    run.log({"n": 0})
    assert run.flush()
    shutil.rmtree(spool)
    run.log({"n": 1})
    with pytest.warns(rollbook.RollbookWarning, match="vanished"):
        assert not run.finish()
    assert list(spool.glob("*/*.seg"))


def test_nothing_is_acknowledged_into_files_that_were_deleted(store, spool):
    run = rollbook.init(url=store, id="r")
    assert run.flush()
    shutil.rmtree(store)
    run.log({"n": 1})
    assert run.flush()
    assert read(rollbook.open(store).run("r"), "metrics", "value") == [1]
    assert run.finish()


def record_everything(run, recorder, first):
    record_steps(recorder, first, first + 10)
    run.log({"n": first})
    run.save_qtable({0: float(first)})


def assert_only_steps_were_dropped(store):
    run = rollbook.open(store).run("r")
    assert read(run) == [*range(10), *range(20, 30)]
    assert run.episodes()["has_steps"].to_pylist() == [True, False, True]
    assert read(run, "metrics", "value") == [0, 10, 20]
    assert run.qtable(version=1).table == {0: 10.0}
    assert run.dropped == {"steps (spool full)": 10}


def test_a_full_spool_drops_steps_keeps_the_rest_and_recovers(outage, store, spool, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_SPOOL_BYTES", "100")
    run = rollbook.init(url=outage.url, id="r")
    recorder = run.recorder()
    record_everything(run, recorder, 0)
    eventually(lambda: any(path.stat().st_size for path in spool.glob("*/*.seg")))
    with pytest.warns(rollbook.RollbookWarning, match="spool is full"):
        record_everything(run, recorder, 10)
        recorder.summary()
    outage.end()
    assert run.flush()
    eventually(lambda: not list(spool.glob("*/*.seg")))
    record_everything(run, recorder, 20)
    assert run.finish()
    assert_only_steps_were_dropped(store)


def test_without_a_spool_batches_wait_in_bounded_memory_and_then_steps_are_dropped(outage, store, spool):
    spool.write_text("a file is in the way")
    with pytest.warns(rollbook.RollbookWarning) as caught:
        run = rollbook.init(url=outage.url, id="r")
        recorder = run.recorder()
        record_everything(run, recorder, 0)
        recorder.summary()
        run.save_qtable(np.zeros((9000, 1000)), agent="large")
        run.flush(0)
        record_steps(recorder, 10, 20)
        recorder.summary()
        outage.end()
        assert run.flush(100)
        record_steps(recorder, 20, 30)
        assert run.finish()
    assert any("spool cannot be written" in str(warning.message) for warning in caught)
    assert globbed(store) == [*range(10), *range(20, 30)]
    assert rollbook.open(store).run("r").dropped == {"steps (spool full)": 10}


def test_what_reached_neither_server_nor_spool_is_called_lost(outage, spool):
    spool.write_text("a file is in the way")
    run = rollbook.init(url=outage.url)
    with pytest.warns(rollbook.RollbookWarning) as caught:
        assert not run.finish(0)
    assert "batches are lost" in str(caught[-1].message)


def test_a_flush_after_every_step_and_many_short_streams_give_a_few_files(url, store):
    with rollbook.init(url=url) as run:
        for number in range(30):
            record_steps(run.recorder(), number, number + 1)
            assert run.flush()
    assert globbed(store) == list(range(30))
    assert len(lasting_files_of(store)) <= 8


def test_short_runs_leave_threads_and_open_files_level(url):
    def after_runs(count):
        for _ in range(count):
            with rollbook.init(url=url) as run:
                run.log({"n": 1})

    def in_use():
        gc.collect()
        threads = [thread for thread in threading.enumerate() if "ingest" not in thread.name]  # the server's pool
        return np.array([len(threads), len(os.listdir("/dev/fd"))])

    after_runs(3)
    before = in_use()
    after_runs(30)
    eventually(lambda: all(in_use() <= before + 3))

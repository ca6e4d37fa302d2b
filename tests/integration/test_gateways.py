"""No status discards data, since a proxy may have sent it."""

import grpc
import pytest

import rollbook
from rollbook._transport import sender
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import read, record_steps
from support.gateway import gateway
from support.processes import eventually, python

NOT_FOUND = grpc.StatusCode.NOT_FOUND


def segments(spool):
    return {path: path.read_bytes() for path in spool.glob("*/*.seg")}


def assert_whole(url, steps, run="r"):
    stored = rollbook.open(url).run(run)
    assert (read(stored), stored.state, stored.dropped) == (list(range(steps)), "finished", {})


def test_sync_keeps_a_spool_and_fails_whatever_status_a_gateway_answers(server, spool, command):
    with rollbook.init(id="r", mode="offline") as run:
        record_steps(run.recorder(), 0, 5)
    before = segments(spool)
    with gateway(server.url) as proxy:
        for proxy.status in set(grpc.StatusCode) - {grpc.StatusCode.OK}:
            status, _, errors = command("sync", "--url", proxy.url)
            assert (status, "stays in the spool" in errors, segments(spool)) == (1, True, before), proxy.status
        proxy.status = None
        assert command("sync", "--url", proxy.url)[0] == 0
    assert_whole(server.url, 5)


def test_following_a_live_spool_goes_on_after_a_missing_route(server, command):
    with gateway(server.url, NOT_FOUND) as proxy, rollbook.init(id="r", mode="offline") as run:
        record_steps(run.recorder(), 0, 5)
        assert run.flush()
        assert command("sync", "--url", proxy.url)[0] == 1
        proxy.status = None
        assert command("sync", "--url", proxy.url)[0] == 0
        assert read(rollbook.open(server.url).run("r")) == list(range(5))


def test_a_live_run_is_stored_whole_once_its_route_is_back(server, monkeypatch):
    monkeypatch.setattr(sender, "_LASTING_RETRY_SECONDS", 0.05)
    with gateway(server.url) as proxy:
        run = rollbook.init(id="r", url=proxy.url)
        recorder = run.recorder()
        record_steps(recorder, 0, 5)
        assert run.flush()
        proxy.status = NOT_FOUND
        with pytest.warns(rollbook.RollbookWarning, match="wait in the spool"):
            for first in (5, 10):
                record_steps(recorder, first, first + 5)
                assert not run.flush()
        proxy.status = None
        eventually(run.flush)
        assert run.finish()
    assert_whole(server.url, 15)


def test_a_forked_worker_and_the_next_init_leave_their_spools(server, spool, command):
    script = """
        import multiprocessing, sys, rollbook

        def work():
            recorder = run.recorder()
            recorder.reset(0)
            recorder.step(0, 1, 1.0, True)

        with rollbook.init(id="r", url=sys.argv[1]) as run:
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start()
            worker.join()
    """
    with gateway(server.url, NOT_FOUND) as proxy:
        assert python(script, proxy.url).stderr.count("safe in the spool") == 2
        before, refused = segments(spool), proxy.refused
        with pytest.warns(rollbook.RollbookWarning), rollbook.init(id="next", url=proxy.url):
            eventually(lambda: proxy.refused >= refused + 2)  # its own call, and that for an earlier spool
        assert before.items() < segments(spool).items()
    assert command("sync", "--url", server.url)[0] == 0
    assert_whole(server.url, 1)


def test_a_replica_passes_on_its_peers_word_and_not_the_status_of_a_proxy_between_them(store, tmp_path, command):
    def replica(name, advertise):
        return serving_in_thread(Settings(store, tmp_path / name, port=0, http_port=0, advertise=advertise))

    with (
        gateway() as mesh,
        replica("a", mesh.url.removeprefix("grpc://")) as owner,
        replica("b", "127.0.0.1") as other,
    ):
        mesh.behind = owner.url
        with raw.Call(owner.url) as call:
            assert not call.send(metrics=[raw.metrics()])
        journal, mesh.status = call.welcome.journal, NOT_FOUND
        with pytest.raises(grpc.RpcError) as error, raw.Call(other.url, journal=journal):
            pass
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE

        mesh.status = None
        assert command("delete", "r1", "--yes", "--url", store)[0] == 0
        with raw.Call(other.url, journal=journal, hears_turned_away=True) as call:
            word = call.greeting.turned_away
        assert (word.writer, word.reason) == ("w1", word.REASON_RUN_DELETED)
        with pytest.raises(grpc.RpcError) as error, raw.Call(other.url, journal=journal):  # as a client of 0.1
            pass
        assert error.value.code() == NOT_FOUND

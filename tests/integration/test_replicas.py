"""Replicas over one folder, in this process. tests/integration/test_replica_failures.py kills real ones."""

import contextlib
import json
import shutil
import warnings

import grpc
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook_service import cli
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.minio import free_port
from support.processes import eventually


class Replicas:
    def __init__(self, store, folder):
        self._store, self._folder, self._running = store, folder, {}
        self.http_urls = {}

    def start(self, name, **settings):
        stack = contextlib.ExitStack()
        settings = {"port": 0, "advertise": "127.0.0.1", "admin_token": "admin"} | settings
        server = stack.enter_context(
            serving_in_thread(Settings(self._store, self._folder / name, http_port=0, **settings))
        )
        self._running[name], self.http_urls[name] = stack, server.http_url
        return server.url

    def drain(self, *names):
        for name in names or list(self._running):
            self._running.pop(name).close()

    def holders(self):
        return sorted({path.parts[-3] for path in self._folder.glob("*/*/*.seg")})


@pytest.fixture
def replicas(store, tmp_path):
    all_of_them = Replicas(store, tmp_path / "journals")
    yield all_of_them
    all_of_them.drain()


def log(call, *steps):
    for step in steps:
        assert not call.send(number=step, metrics=[raw.metrics(step=step)])


def in_parquet(store):
    return sorted(
        step for path in store.glob("*/metrics/*/*.parquet") for step in pq.read_table(path)["step"].to_pylist()
    )


def logged(url, run="r1"):
    return rollbook.open(url).run(run).metrics()["step"].to_pylist()


@pytest.mark.parametrize("keeps_id", [True, False], ids=["with the journal's id", "an older client"])
def test_a_writer_stays_with_one_journal_until_that_is_released(replicas, store, keeps_id):
    a, b, c = (replicas.start(name) for name in "abc")
    with raw.Call(a, first_contact=keeps_id) as call:
        log(call, 1, 2)
    first = call.welcome.journal
    presented = {"journal": first} if keeps_id else {}
    with raw.Call(b, **presented) as call:  # as if both acknowledgements had been lost
        assert (call.welcome.next, call.welcome.journal) == (3, first)
        log(call, 2, 3)
    assert replicas.holders() == ["a"]

    replicas.drain("a")
    with raw.Call(b, **presented) as call:
        assert call.welcome.next == 4
        log(call, 3, 4)
    heir = call.welcome.journal
    for url in (c, replicas.start("a")):  # the volume is back, and the writer has not noted its new owner
        with raw.Call(url, **presented) as call:
            assert call.welcome.journal == heir != first
            log(call, call.next)
        assert replicas.holders() == ["b"]
    with raw.Call(c, **presented) as call:
        call.finish()
    assert in_parquet(store) == [1, 2, 3, 4, 5, 6]
    assert cli.run(["verify", "--url", c]) == 0


def test_a_first_welcome_that_is_not_taken_leaves_no_claim(replicas, store):
    a, b = replicas.start("a"), replicas.start("b")
    with raw.Call(a, first_contact=True), raw.Call(b, first_contact=True) as call:
        log(call, 1)
        replicas.drain("a")
        call.finish()
    assert in_parquet(store) == [1]


def test_every_replica_reads_all_that_is_acknowledged(replicas, store, tmp_path):
    a, b = replicas.start("a"), replicas.start("b")
    with raw.Call(a, raw.writer("w1")) as one, raw.Call(b, raw.writer("w2")) as two:
        assert not one.send(raw.whole_batch())
        log(two, 1, 2)
        late = replicas.start("c")
        for url in (a, b, late):
            book = rollbook.open(url)
            (run,) = book.runs()
            assert logged(url) == [1, 2, 3]
            assert run.rollout(0).values("reward") == [1.0, 2.0, 4.0]
            assert run.qtable().table.tolist() == [[1, 2], [3, 4]]
            assert book.sql("select count(*) as n from steps")["n"].to_pylist() == [3]
        assert cli.run(["verify", "--url", late]) == 0
        assert in_parquet(store) == []
    eventually(lambda: not list(tmp_path.glob("journals/*/reads/*")))


def test_a_spool_presents_the_id_that_its_writer_was_given(replicas, store, spool):
    a, b = replicas.start("a"), replicas.start("b")
    run = rollbook.init(id="r1", url=a)
    run.log({"x": 0}, step=1)
    assert run.flush()
    (owner,) = {json.loads(path.read_text())["owner"] for path in store.glob("*/_writers/*/*.json")}
    replicas.drain("a")
    run.log({"x": 0}, step=2)
    with pytest.warns(rollbook.RollbookWarning, match="rollbook sync"):
        assert not run.finish(timeout=0.1)
    assert [path.read_text() for path in spool.glob("*/journal")] == [owner]
    assert cli.run(["sync", "--url", b]) == 0
    assert (in_parquet(store), list(spool.iterdir())) == ([1, 2], [])


def test_a_live_spool_may_be_synced_through_any_replica(replicas, store):
    urls = [replicas.start(name) for name in "ab"]
    with rollbook.init(id="r1", mode="offline") as run:
        for step in range(3):
            run.log({"x": 0}, step=step)
            assert run.flush()
            assert cli.run(["sync", "--url", urls[step % 2]]) == 0
        assert replicas.holders() == ["a"]
    assert cli.run(["sync", "--url", urls[1]]) == 0
    assert in_parquet(store) == [0, 1, 2]


def test_a_writer_whose_spool_was_forwarded_before_its_first_contact_joins_that_owner(replicas, store, spool):
    b, port = replicas.start("b"), free_port()
    run = rollbook.init(id="r1", url=f"127.0.0.1:{port}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*takes no batches")
        run.log({"x": 0}, step=1)
        (segment,) = eventually(lambda: list(spool.glob("*/*.seg")))
        segment.with_name("lock").write_text("spool another-host")
        eventually(lambda: cli.run(["sync", "--url", b]) or replicas.holders())
        replicas.start("a", port=port)
        run.log({"x": 0}, step=2)
        assert run.flush()
    assert replicas.holders() == ["b"]
    assert run.finish()
    assert in_parquet(store) == [1, 2]


def test_a_writer_of_another_store_is_refused(replicas):
    with pytest.raises(grpc.RpcError, match="went to another store"):
        raw.Call(replicas.start("a"), acknowledged=3, journal="0123456789abcdef").__enter__()


def test_deleting_through_one_replica_reaches_the_writers_of_another(replicas, store, monkeypatch, capsys):
    monkeypatch.setenv("ROLLBOOK_ADMIN_TOKEN", "admin")
    monkeypatch.setenv("ROLLBOOK_TOKEN", "user")
    a, b = replicas.start("a", flush_seconds=0.1, token="user"), replicas.start("b", token="user")
    user = [("authorization", "Bearer user")]
    with raw.Call(a, raw.writer("silent"), user) as call:
        log(call, 1)
    with raw.Call(a, raw.writer("live"), user) as call:
        log(call, 1, 2)
        eventually(lambda: in_parquet(store) == [1, 1, 2])
        eventually(lambda: cli.run(["delete", "r1", "--table", "metrics", "-y", "--url", b]) or logged(b) == [1, 2])
        assert "1 writer stay" in capsys.readouterr().err
        assert cli.run(["delete", "r1", "-y", "--url", b]) == 0
        with pytest.raises(grpc.RpcError, match="deleted"):
            log(call, 3)
    assert rollbook.open(a).runs() == rollbook.open(b).runs() == []
    replicas.drain()
    left = [path.name for path in store.glob("raw/**/*") if path.is_file() and path.stat().st_size]
    assert left == ["r1.json"]  # the tombstone


def test_a_replica_with_another_token_counts_as_out_of_reach(replicas, monkeypatch, caplog):
    a, b = replicas.start("a", token="old"), replicas.start("b", token="new")
    with raw.Call(a, metadata=[("authorization", "Bearer old")]) as call:
        log(call, 1)
        monkeypatch.setenv("ROLLBOOK_TOKEN", "new")
        with pytest.warns(rollbook.RollbookWarning, match="give all replicas the same tokens.*left out"):
            assert logged(b) == []
        for _ in range(2):
            with pytest.raises(grpc.RpcError) as refused:
                raw.Call(b, metadata=[("authorization", "Bearer new")], journal=call.welcome.journal).__enter__()
            assert refused.value.code() == grpc.StatusCode.UNAVAILABLE  # the writer's own token is good
    assert raw.scrape(replicas.http_urls["b"], "new")["rollbook_forward_failures_total", call.welcome.journal] == 2
    assert caplog.text.count("give all replicas the same tokens), so its writers wait") == 1


def test_a_volume_restored_from_before_its_release_stores_nothing_again(replicas, store, tmp_path):
    with raw.Call(replicas.start("a")) as call:
        log(call, 1)
        shutil.copytree(tmp_path / "journals/a", tmp_path / "journals/restored")
        log(call, 2)
    replicas.drain("a")
    replicas.start("restored")
    replicas.drain()
    assert in_parquet(store) == [1, 2]
    assert len(list(tmp_path.glob("journals/restored/abandoned-*/*/*.seg"))) == 1


def test_only_a_journal_that_does_not_answer_can_be_abandoned(replicas, monkeypatch, capsys):
    a, b = replicas.start("a"), replicas.start("b")
    assert cli.run(["replicas", "--url", a, "--json"]) == 0
    listed = {f"grpc://{one['address']}": one for one in json.loads(capsys.readouterr().out)}
    assert {url: one["problem"] for url, one in listed.items()} == {a: None, b: None}

    def refusal(journal):
        assert cli.run(["replicas", "--url", a, "--yes", "--abandon", journal]) == 1
        return capsys.readouterr().err

    assert "ROLLBOOK_ADMIN_TOKEN" in refusal(listed[b]["journal"])
    monkeypatch.setenv("ROLLBOOK_ADMIN_TOKEN", "admin")
    assert "answers, so it is not lost" in refusal(listed[b]["journal"])
    assert "has no journal" in refusal("../_format")
    replicas.drain("b")
    assert "was drained" in refusal(listed[b]["journal"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--advertise 127.0.0.1", "pass --journal"),
        ("--advertise 0.0.0.0 --journal j", "no address of one server"),
        ("--advertise grpc://127.0.0.1:1 --journal j", "write it as host or host:port"),
        ("--peer-name rollbook", "pass --tls-cert"),
        ("--drain-seconds nan", "from 0 to"),
    ],
)
def test_a_bad_setting_fails_at_the_start(arguments, cause, capsys):
    assert cli.run(["serve", "--port", "0", "--http-port", "0", *arguments.split()])
    assert cause in capsys.readouterr().err

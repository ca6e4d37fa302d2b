"""Replicas as real processes, which are killed, frozen, drained and lost."""

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from collections import Counter

import grpc
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook_service import cli
from support import raw_client as raw
from support.dashboard import ask
from support.haproxy import Haproxy
from support.minio import free_port
from support.processes import eventually

WRITERS = 20
PATIENCE = 120


class Trainer(threading.Thread):
    """Its actions count 0, 1, 2, ..., so that any row that is lost or doubled shows."""

    def __init__(self, number, url):
        super().__init__(daemon=True)
        self.recording = rollbook.init("lab", id=f"run-{number}", url=url)
        self.steps = 0
        self.stopped = threading.Event()

    def run(self):
        recorder = self.recording.recorder()
        while not self.stopped.wait(0.2):
            recorder.reset(0.0)
            for t in range(10):
                recorder.step(self.steps, 0.0, 1.0, t == 9)
                self.steps += 1


def acknowledged(trainers):
    """Wait until each has recorded more, and that is acknowledged."""
    before = [trainer.steps for trainer in trainers]
    eventually(lambda: all(trainer.steps > count + 10 for trainer, count in zip(trainers, before, strict=True)))
    assert all(trainer.recording.flush(timeout=PATIENCE) for trainer in trainers)


def writers_of(replica):
    return raw.scrape(replica.http_url, os.environ.get("ROLLBOOK_TOKEN"))[("rollbook_writers",)]


@pytest.fixture
def train():
    """Starts that many more trainers, and gives all so far."""
    trainers = []

    def train(count, url):
        for _ in range(count):
            trainers.append(Trainer(len(trainers), url))
            trainers[-1].start()
        return trainers

    yield train
    for trainer in trainers:
        trainer.stopped.set()
        trainer.join()
        trainer.recording.finish(timeout=0)


@pytest.fixture
def start(serve, tmp_path):
    """Starts the replica with that journal, on the port that it had before."""
    ports = {}

    def start(name, *arguments):
        port = ports.setdefault(name, free_port())
        return serve("--journal", tmp_path / name, "--advertise", "127.0.0.1", *arguments, port=port)

    return start


@pytest.mark.timeout(400)
@pytest.mark.filterwarnings("ignore:.*takes no batches")
def test_no_row_is_lost_or_doubled_behind_a_proxy(minio, start, train, require_program, tmp_path, monkeypatch):
    require_program("haproxy")
    monkeypatch.setenv("ROLLBOOK_TOKEN", "sesame")
    bucket = minio.bucket()
    flags = ("--store", bucket, "--drain-seconds", PATIENCE)
    a, b, c = start("a", *flags, "--flush-seconds", 1), start("b", *flags), start("c", *flags)
    with Haproxy(tmp_path, [a.port, b.port, c.port]) as proxy:
        trainers = train(WRITERS - 2, proxy.url)
        acknowledged(trainers)
        assert all(map(writers_of, (a, b, c)))

        owned = writers_of(a)
        a.kill()
        a = start("a", *flags)
        acknowledged(trainers)
        eventually(lambda: writers_of(a) == owned)  # most of them through another replica

        minio.stop()
        trainers = train(2, proxy.url)
        acknowledged(trainers)
        c.process.send_signal(signal.SIGTERM)  # its drain has to outlast the outage
        time.sleep(2)
        assert c.process.poll() is None
        minio.start()
        assert c.process.wait(PATIENCE) == 0
        shutil.rmtree(tmp_path / "c")

        acknowledged(trainers)
        eventually(lambda: writers_of(a) + writers_of(b) == WRITERS)
        for trainer in trainers:
            trainer.stopped.set()
        for trainer in trainers:
            trainer.join()
            assert trainer.recording.flush(timeout=PATIENCE)
        assert all(any(tmp_path.glob(f"{name}/*/*.seg")) for name in "ab")  # so the read needs both journals
        read = rollbook.open(proxy.url).sql("select run, count(*), count(distinct action) from steps group by run")
        assert set(zip(*read.to_pydict().values(), strict=True)) == {
            (trainer.recording.id, trainer.steps, trainer.steps) for trainer in trainers
        }
        assert all(trainer.recording.finish(timeout=PATIENCE) for trainer in trainers)
        assert cli.run(["verify", "--url", proxy.url]) == 0
    assert (a.stop(), b.stop()) == (0, 0)

    files, stored = minio.filesystem(), Counter()
    for info in files.get_file_info(pyarrow.fs.FileSelector(f"{bucket[5:]}/lab/steps", recursive=True)):
        if info.path.endswith(".parquet"):
            rows = pq.read_table(info.path, columns=["run", "action"], filesystem=files)
            stored.update(zip(rows["run"].to_pylist(), rows["action"].to_pylist(), strict=True))
    recorded = Counter((trainer.recording.id, step) for trainer in trainers for step in range(trainer.steps))
    lost, doubled = (recorded - stored).total(), (stored - recorded).total()
    print(f"{recorded.total():,} rows recorded, {lost} lost, {doubled} doubled")
    assert (lost, doubled) == (0, 0)


def log(call, *steps):
    for step in steps:
        status = {"clock": step, "time_micros": raw.NOW}
        assert not call.send(number=step, metrics=[raw.metrics(step=step)], status=status)


def logged(url, run):
    return rollbook.open(url).run(run).metrics()["step"].to_pylist()


def problems(url, capsys):
    capsys.readouterr()
    cli.run(["verify", "--json", "--url", url])
    return [(found["run"], found["kind"], found["detail"]) for found in json.loads(capsys.readouterr().out)["problems"]]


def test_a_lost_volume_is_reported_and_then_abandoned(start, store, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ROLLBOOK_ADMIN_TOKEN", "admin")
    returning, dead = raw.writer("w1", run="returning"), raw.writer("w2", run="dead")
    a = start("a")
    with raw.Call(a.url, returning) as one, raw.Call(a.url, dead) as two:
        log(one, 1, 2)
        log(two, 1)
    assert a.stop() == 0
    a, b = start("a"), start("b")
    with raw.Call(a.url, returning) as one, raw.Call(a.url, dead) as two:
        log(one, 3, 4, 5)
        log(two, 2)
        a.kill()
    journal = one.welcome.journal
    shutil.move(tmp_path / "a", tmp_path / "mislaid")
    a = start("a")  # at the same address, on an empty volume

    with pytest.warns(rollbook.RollbookWarning, match=f"{journal}.*cannot be reached.*left out"):
        assert logged(b.url, "returning") == [1, 2]
    for replica in (a, b):
        with pytest.raises(grpc.RpcError, match=f"has to wait.*{journal}"):
            raw.Call(replica.url, returning, journal=journal, acknowledged=5).__enter__()
    with pytest.warns(rollbook.RollbookWarning, match="cannot be reached"):
        found = problems(b.url, capsys)
    assert [(run, kind) for run, kind, _ in found] == [(run, "unreachable") for run in (None, "dead", "returning")]
    assert f"rollbook replicas --abandon {journal}" in found[0][2]
    assert "up to batch 2 and its own step 2" in found[2][2]

    assert cli.run(["replicas", "--url", b.url, "--abandon", journal, "--yes"]) == 0
    assert "2 unfinished writers" in capsys.readouterr().out
    with raw.Call(a.url, returning, journal=journal, acknowledged=5) as call:
        log(call, 6)
        call.finish()
    assert logged(a.url, "returning") == [1, 2, 6]
    assert rollbook.open(a.url).run("returning").dropped == {"batches missing": 3}
    (_, *first), (_, *second) = problems(str(store), capsys)
    assert first[0] == second[0] == "gap"
    assert first[1].startswith(f"batch 2: the journal {journal}")
    assert second[1].startswith(f"batches 3 to 5: the journal {journal}")

    # The volume turns up after all. Nothing of it is stored unasked, and a writer that never went on can be saved.
    assert start("mislaid").stop() == 0
    assert logged(b.url, "dead") == [1]
    assert cli.run(["sync", str(tmp_path / f"mislaid/abandoned-{journal}"), "--recover", "--url", b.url]) == 0
    assert (logged(b.url, "dead"), logged(b.url, "returning")) == ([1, 2], [1, 2, 6])
    assert [run for run, _, _ in problems(b.url, capsys)] == ["returning"]


def test_a_replica_that_starts_during_an_outage_still_forwards(minio, start, tmp_path):
    flags = ("--store", minio.bucket())
    a, b = start("a", *flags), start("b", *flags)
    with raw.Call(a.url, first_contact=True) as call:
        log(call, 1)
    journal = call.welcome.journal
    eventually((tmp_path / "b/peers").exists)
    minio.stop()
    b.kill()
    b = start("b", *flags)
    with (
        raw.Call(b.url, journal=journal, acknowledged=1) as call,
        raw.Call(a.url, raw.writer("w2"), first_contact=True) as new,
    ):
        log(call, 2)
        log(new, 1)
        minio.start()
        assert eventually(lambda: answer(b.url)) == [1, 1, 2]


def answer(url):
    with contextlib.suppress(rollbook.RollbookError):  # the bucket may take a moment more
        return logged(url, "r1")


def test_the_dashboard_lists_what_only_another_replica_holds(start, tmp_path):
    a, b = start("a"), start("b")
    with raw.Call(a.url, first_contact=True) as call:
        assert not call.send(raw.whole_batch())
        (run,) = ask(b.http_url, "runs")["runs"]
        (segment,) = tmp_path.glob("a/*/*.seg")
        assert (run["id"], run["steps"], run["size_bytes"]) == ("r1", 3, segment.stat().st_size)


def test_a_frozen_replica_holds_up_no_read_and_stops_once_it_was_abandoned(start, store, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_ADMIN_TOKEN", "admin")
    a, b = start("a"), start("b")
    with raw.Call(a.url) as call:
        log(call, 1)
    journal = call.welcome.journal
    a.process.send_signal(signal.SIGSTOP)
    with pytest.warns(rollbook.RollbookWarning, match="cannot be reached"):
        assert [run.id for run in rollbook.open(b.url).runs()] == ["r1"]
    assert cli.run(["replicas", "--url", b.url, "--abandon", journal, "--yes"]) == 0
    with raw.Call(b.url, journal=journal) as call:  # the writer never heard that batch 1 was taken
        log(call, 1, 2)
        call.finish()
    a.process.send_signal(signal.SIGCONT)
    assert a.process.wait(60) == 1
    assert [pq.read_table(path)["step"].to_pylist() for path in store.glob("raw/metrics/*/*.parquet")] == [[1, 2]]
    assert cli.run(["verify", "--url", b.url]) == 0

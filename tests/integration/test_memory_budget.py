"""Writers and readers wait their turn for memory, and a crowd is answered in groups. `make bench` has the peaks."""

import contextlib
import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pyarrow as pa
import pytest

import rollbook
from rollbook._log.disk import Disk
from rollbook.v1 import service_pb2, service_pb2_grpc
from rollbook_service.cli import serve
from rollbook_service.ingest import journal, journals, record_call
from rollbook_service.server import Settings, recording, serving_in_thread
from support import raw_client as raw
from support.counting import globbed
from support.processes import eventually

MIB = 1 << 20


class HeldDisk(Disk):
    """Holds up the syncs of journals while `is_free` is not set."""

    def __init__(self):
        self.is_free = threading.Event()
        self.is_free.set()

    def sync(self, fd):
        self.is_free.wait(60)


def memory(server, kind, use):
    return raw.scrape(server.http_url)[f"rollbook_memory_{kind}", use]


def large_steps(size):
    steps = raw.steps([1.0])
    steps.obs.CopyFrom(raw.numbers("uint8", [], [size]))
    steps.obs.data = bytes(size)
    return steps


@pytest.mark.parametrize("announces", [True, False])
def test_large_batches_beyond_the_budget_stay_with_their_writers_until_there_is_room(store, announces):
    disk, size, ready = HeldDisk(), 10 * MIB, threading.Barrier(7)

    def write(number):
        with raw.Call(server.url, raw.writer(f"w{number}"), [("rollbook-announces", "1")] * announces) as call:
            ready.wait(60)
            ready.wait(60)
            if announces:
                call.announce(size)
            assert not call.send(streams=[raw.stream()], steps=[large_steps(size)])

    settings = Settings(store, port=0, http_port=0, memory=256 * MIB, disk=disk)
    with serving_in_thread(settings) as server, ThreadPoolExecutor(6) as threads:
        writers = [threads.submit(write, number) for number in range(6)]
        ready.wait(60)
        disk.is_free.clear()
        ready.wait(60)
        try:
            eventually(
                lambda: (
                    memory(server, "claimed_bytes", "checking")
                    and memory(server, "waiting", "arriving") + memory(server, "waiting", "guessed") >= 4
                )
            )
            assert memory(server, "claimed_bytes", "arriving") <= 24 * MIB
        finally:
            disk.is_free.set()
        assert [writer.result() for writer in writers] == [None] * 6
        eventually(lambda: not memory(server, "claimed_bytes", "arriving"))
    assert globbed(store) == [0] * 6


def test_the_sdk_announces_a_large_batch(store):
    disk = HeldDisk()
    with (
        serving_in_thread(Settings(store, port=0, http_port=0, disk=disk)) as server,
        rollbook.init(url=server.url) as run,
    ):
        assert run.flush()
        disk.is_free.clear()
        run.save_qtable(np.random.default_rng(0).random((20_000, 4)))
        try:
            assert 640_000 < eventually(lambda: run.flush(0) or memory(server, "claimed_bytes", "arriving")) < MIB
        finally:
            disk.is_free.set()


def test_readers_that_stall_hold_up_no_other_and_later_get_every_row_once(store):
    obs = np.random.default_rng(0).random((400_001, 1, 4), np.float32)
    with rollbook.init("p", id="r", url=store) as run:
        zeros = np.zeros((400_000, 1))
        run.vector_recorder(1).extend(obs[:-1], np.arange(400_000)[:, None], zeros, zeros > 0, last_obs=obs[-1])
    request = service_pb2.ScanRequest(runs=[{"project": "p", "id": "r"}], table="steps", columns=["action", "obs"])
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    with (
        serving_in_thread(Settings(store, port=0, http_port=0, memory=256 * MIB)) as server,
        contextlib.ExitStack() as stack,
    ):
        channels = [stack.enter_context(grpc.insecure_channel(server.url[7:], options)) for _ in range(3)]
        calls = [service_pb2_grpc.RollbookServiceStub(channel).Scan(request) for channel in channels]
        received = [[next(call), next(call)] for call in calls]
        assert rollbook.open(server.url).run("r").steps(columns=["t"]).num_rows == 400_000
        for call, responses in zip(calls, received, strict=True):
            actions, piece = [], b""
            for response in (*responses, *call):
                piece += response.arrow
                if response.ends_piece:
                    actions, piece = actions + pa.ipc.open_stream(piece).read_all()["action"].to_pylist(), b""
            assert sorted(actions) == list(range(400_000))


class FailingDisk(Disk):
    """Fails the sync of every segment that it has been told of."""

    def __init__(self):
        self.failing, self._names = set(), {}

    def create(self, path):
        self._names[fd := super().create(path)] = path.parent.name.rpartition(".")[2]
        return fd

    def sync(self, fd):
        if self._names.get(fd) in self.failing:
            self.failing.clear()
            raise OSError(errno.EIO, "it failed")


def test_in_a_crowd_a_failed_sync_a_refusal_and_a_second_call_concern_only_their_own_writers(store):
    disk, ids = FailingDisk(), [f"w{number}" for number in (*range(40), 2)]

    def send(call, id):
        try:
            return call.send(number=2, metrics=[raw.metrics(int(id[1:])) if id != "w1" else {"rows": 1}])
        except grpc.RpcError as error:
            return error.code()

    with serving_in_thread(Settings(store, port=0, http_port=0, disk=disk)) as server, contextlib.ExitStack() as stack:
        calls = [stack.enter_context(raw.Call(server.url, raw.writer(id))) for id in ids]
        assert not any(call.send(number=1) for call in calls)
        time.sleep(0.2)
        disk.failing.add("w0")
        with ThreadPoolExecutor(len(ids)) as threads:
            failed, refused, *others = threads.map(send, calls, ids)
    assert (failed, "must have a value" in refused, set(others)) == (grpc.StatusCode.UNAVAILABLE, True, {""})
    assert globbed(store, "metrics", "value") == list(range(2, 40))


def test_a_size_may_be_written_as_people_and_kubernetes_do(command):
    sizes = {
        "512MiB": 512 * MIB,
        "512Mi": 512 * MIB,
        " 2 gib ": 2048 * MIB,
        "1.5G": 1_500_000_000,
        "300mb": 300_000_000,
    }
    assert {text: serve.command.make_context("serve", ["--memory", text]).params["memory"] for text in sizes} == sizes
    for text, cause in (("512", "at least 256MiB"), ("lots", "is no size"), ("-1GiB", "is no size")):
        status, _, error = command("serve", "--memory", text)
        assert (status, cause in error) == (2, True)


def test_a_group_holds_no_journals_lock_while_it_may_wait_for_a_flush_or_for_the_list_of_journals(store, monkeypatch):
    monkeypatch.setattr(recording, "_CROWD", 0)
    monkeypatch.setattr(record_call, "_LOOK_SECONDS", -1)
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 1)
    known, held = set(), {"mend": [], "wake": []}

    def watch(kind, name):
        def watched(self):
            known.update([self] * (name == "mend"))
            held[name].append(any(one.lock._is_owned() for one in known.copy()))
            original(self)

        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, watched)

    watch(journal.Journal, "mend")
    watch(journals.Journals, "wake")
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server, contextlib.ExitStack() as stack:
        calls = [stack.enter_context(raw.Call(server.url, raw.writer(f"w{number}"))) for number in range(4)]
        with ThreadPoolExecutor(4) as threads:
            assert not any(threads.map(lambda call: call.send(metrics=[raw.metrics()]), calls))
    assert {name: set(found) for name, found in held.items()} == {"mend": {False}, "wake": {False}}


@pytest.mark.parametrize("announces", [True, False])
def test_idle_clients_that_do_not_announce_hold_up_no_other(server, announces):
    with contextlib.ExitStack() as stack:
        for number in range(30):
            stack.enter_context(raw.Call(server.url, raw.writer(f"idle{number}")))
        call = stack.enter_context(raw.Call(server.url, metadata=[("rollbook-announces", "1")] * announces))
        began = time.monotonic()
        if announces:
            call.announce(MIB)
        assert not call.send(streams=[raw.stream()], steps=[large_steps(MIB if announces else 1)])
        assert time.monotonic() - began < 2

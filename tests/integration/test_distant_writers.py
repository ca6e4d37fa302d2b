"""A distant writer sends several portions at once: all arrives exactly, and the server holds a bounded amount."""

import contextlib
import queue

import grpc
import numpy as np
import pytest

import rollbook
from rollbook.v1 import portions_pb2, service_pb2
from rollbook_service.server import Settings, portions, serving_in_thread
from support import raw_client as raw
from support.counting import globbed
from support.distance import Distance

MIB = 1 << 20
Code = grpc.StatusCode


@pytest.fixture
def server(request, store):
    """With so many MiB of memory. Staged portions get 8% of what is beyond the first 128."""
    memory = getattr(request, "param", 1024) * MIB
    with serving_in_thread(Settings(store, port=0, http_port=0, memory=memory)) as running:
        yield running


@pytest.fixture
def staged(monkeypatch):
    """The numbers of the portions that the server has been left."""
    numbers, take = [], portions._Requests._take

    def watched(self, portion):
        numbers.extend([portion.number] * (not portion.parts))
        take(self, portion)

    monkeypatch.setattr(portions._Requests, "_take", watched)
    return numbers


@pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")
@pytest.mark.parametrize(
    ("case", "server"), [("live", 1024), ("synced", 1024), ("little room", 166), ("cut", 1024)], indirect=["server"]
)
def test_large_and_small_batches_arrive_exactly(server, store, staged, command, case):
    frames = np.random.default_rng(0).integers(0, 256, (7, 5 * MIB // 2), np.uint8)
    with Distance(server.url, 12 * MIB if case == "cut" else float("inf")) as far:
        run = rollbook.init(id="r", url=far.url, mode="offline" if case == "synced" else "online")
        (recorder := run.recorder()).reset(frames[0])
        for t in range(6):
            recorder.step(t, frames[t + 1], 1.0, t == 5)
            for step in range(5 * t, 5 * t + 5):
                run.log({"n": step}, step=step)
                run.flush(timeout=None if case == "synced" else 0)
        assert run.finish(timeout=100)
        if case == "synced":
            assert command("sync", "--url", far.url)[0] == 0
    assert staged
    assert bool(far.cuts) == (case == "cut")
    assert (globbed(store), globbed(store, "metrics", "value")) == (list(range(6)), list(range(30)))
    assert np.array_equal(rollbook.open(store).run("r").rollout(0).arrays()["obs"], frames[:6])


class Call:
    """A `Record` call that has been welcomed, with its portions made by hand."""

    def __init__(self, channel, id):
        self.metadata, self._requests = [("rollbook-call", id)], queue.Queue()
        self._stage = channel.unary_unary("/rollbook.v1.PortionService/Stage")
        record = channel.stream_stream(
            "/rollbook.v1.RollbookService/Record", None, service_pb2.RecordResponse.FromString
        )
        self.responses = record(iter(self._requests.get, None), metadata=self.metadata, timeout=60)
        self.send(service_pb2.RecordRequest(hello={"writer": raw.writer(id=id)}))
        assert next(self.responses).HasField("welcome")

    def send(self, message):
        self._requests.put(message.SerializeToString())

    def stage(self, number, *parts):
        request = portions_pb2.StageRequest(portion={"number": number, "parts": parts}).SerializeToString()
        return self._stage.future(request, 60, [*self.metadata, ("rollbook-portion", str(number))])

    def close(self):
        self._requests.put(None)
        with contextlib.suppress(grpc.RpcError):
            list(self.responses)


def batch(number):
    return service_pb2.RecordRequest(batch={"number": number, "metrics": [raw.metrics(number)]}).SerializeToString()


@pytest.mark.parametrize("server", [128 + 1205], indirect=True)
def test_the_server_holds_as_many_portions_as_its_memory_allows_and_frees_those_of_one_that_ends(server):
    with raw.channel_to(server.url) as channel:
        *full, late = calls = [Call(channel, f"w{number}") for number in range(4)]
        assert {call.stage(number, b"x").code() for call in full for number in range(1, 33)} == {Code.OK}
        assert late.stage(1, batch(1)).code() == Code.RESOURCE_EXHAUSTED
        late.send(portions_pb2.Portion(number=1, parts=[batch(1)]))
        assert next(late.responses).ack.number == 1
        full[0].close()
        assert full[0].stage(0).code() == Code.NOT_FOUND
        assert late.stage(2, batch(2), batch(3)).code() == Code.OK
        too_early = late.stage(34, b"x")
        with pytest.raises(grpc.FutureTimeoutError):
            too_early.result(0.2)
        late.send(portions_pb2.Portion(number=2))
        assert [next(late.responses).ack.number for _ in range(2)] == [2, 3]
        assert too_early.code() == Code.OK
        assert late.stage(3, bytes(2 * MIB)).code() == Code.INVALID_ARGUMENT
        for call in calls:
            call.close()


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ([{"number": 1}], "has not been staged"),
        ([{"number": 2, "parts": [b"x"]}], "in the place of portion 1"),
        ([{"number": 1, "parts": [b"x"], "unfinished": True}, {}], "never finished"),
        ([{"number": 1, "parts": [b""] * 1025}], "1,024 parts"),
        ([{"number": n, "parts": [bytes(MIB)], "unfinished": True} for n in range(1, 66)], "64 MiB"),
    ],
)
def test_a_wrong_portion_ends_the_call_with_its_cause(server, sent, cause):
    with raw.channel_to(server.url) as channel, contextlib.closing(Call(channel, "w")) as call:
        for fields in sent:
            call.send(portions_pb2.Portion(**fields))
        with pytest.raises(grpc.RpcError) as error:
            next(call.responses)
    assert cause in error.value.details()


def test_portions_reach_the_replica_that_owns_the_writer(store, tmp_path):
    def replica(name):
        return serving_in_thread(Settings(store, tmp_path / name, port=0, http_port=0, advertise="127.0.0.1"))

    with replica("a") as owner, replica("b") as other, raw.channel_to(other.url) as channel:
        with raw.Call(owner.url, raw.writer(id="w")) as first:
            first.send(metrics=[raw.metrics(1)])
        with contextlib.closing(Call(channel, "w")) as call:
            assert call.stage(1, batch(2), batch(3)).code() == Code.OK
            call.send(portions_pb2.Portion(number=1))
            assert [next(call.responses).ack.number for _ in range(2)] == [2, 3]
    assert globbed(store, "metrics", "value") == [1, 2, 3]

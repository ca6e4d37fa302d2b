"""A client written from the protos alone, as a trainer in another language would write one."""

import queue
import struct
import urllib.request
import zlib

import grpc
from prometheus_client.parser import text_string_to_metric_families

from rollbook.v1 import columns_pb2, metrics_pb2, qtables_pb2, rollouts_pb2, runs_pb2, service_pb2, steps_pb2
from rollbook.v1.columns_pb2 import Column

NOW = 1_700_000_000_000_000
STREAM = "env.w1.0"
_CODES = {"bool": "?", "uint8": "B", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}


def numbers(dtype, values, shape=(), **more):
    data = struct.pack(f"<{len(values)}{_CODES[dtype]}", *values)
    return Column(kind=columns_pb2.KIND_ARRAY, dtype=dtype, shape=shape, data=data, **more)


def lengths(counts):
    return struct.pack(f"<{len(counts)}I", *counts)


def texts(values, kind=columns_pb2.KIND_TEXT, **more):
    raw = [value.encode() for value in values]
    return Column(kind=kind, data=b"".join(raw), lengths=lengths([len(item) for item in raw]), **more)


def writer(id="w1", project="raw", run="r1", **more):
    return runs_pb2.Writer(id=id, project=project, run=run, started_at_micros=NOW, **more)


def stream(id=STREAM):
    return steps_pb2.Stream(id=id, name="env", phase="train", lanes=1, sample=1, created_at_micros=NOW)


def steps(rewards=(1.0, 2.0, 4.0), episode=0):
    """One whole episode, in which step t observes [t, -t] and takes action t."""
    rows = len(rewards)
    spans = steps_pb2.Spans(
        count=1,
        episode=numbers("int64", [episode]),
        lane=numbers("int32", [0]),
        agent=texts(["agent"]),
        life=numbers("int32", [0]),
        t=numbers("int64", [0]),
        rows=numbers("int64", [rows]),
    )
    return steps_pb2.Steps(
        stream=STREAM,
        phase="train",
        rows=rows,
        spans=spans,
        obs=numbers("float32", [x for t in range(rows) for x in (t, -t)], [2]),
        action=numbers("int64", range(rows)),
        reward=numbers("float64", rewards),
        terminated=numbers("bool", [t == rows - 1 for t in range(rows)]),
        truncated=numbers("bool", [False] * rows),
        info=Column(
            kind=columns_pb2.KIND_INFO, fields=[texts(["go"], key="note", present=b"\1".ljust(-(-rows // 8), b"\0"))]
        ),
    )


def episodes(total=7.0, length=3, episode=0):
    return rollouts_pb2.Episodes(
        stream=STREAM,
        phase="train",
        rows=1,
        episode=numbers("int64", [episode]),
        lane=numbers("int32", [0]),
        agent=texts(["agent"]),
        life=numbers("int32", [0]),
        total_reward=numbers("float64", [total]),
        length=numbers("int64", [length]),
        outcome=texts(["terminated"]),
        has_steps=numbers("bool", [True]),
        step=numbers("int64", [length]),
        started_at=numbers("int64", [NOW]),
        ended_at=numbers("int64", [NOW + 1]),
    )


def metrics(value=0.5, step=3, name="loss"):
    return metrics_pb2.Metrics(
        rows=1,
        name=texts([name]),
        step=numbers("int64", [step]),
        value=numbers("float64", [value]),
        time=numbers("int64", [NOW]),
    )


def qtable():
    """The float32 array [[1, 2], [3, 4]]."""
    values = numbers("float64", [1, 2, 3, 4], [-1], lengths=lengths([2, 2]))
    return qtables_pb2.QTableChunk(
        agent="agent",
        saved_at_micros=NOW,
        states=2,
        array=qtables_pb2.QArray(dtype="float32", shape=[2, 2]),
        rows=2,
        values=values,
        checksum=zlib.crc32(values.lengths + values.data),
    )


def whole_batch():
    """Something for every table."""
    one = {"stream": STREAM, "rows": 1, "episode": numbers("int64", [0])}
    return service_pb2.Batch(
        status=runs_pb2.WriterStatus(time_micros=NOW, clock=3, steps=3, episodes=1),
        streams=[stream()],
        steps=[steps()],
        finals=[
            steps_pb2.Finals(
                **one, agent=texts(["agent"]), life=numbers("int32", [0]), obs=numbers("float32", [3, -3], [2])
            )
        ],
        episodes=[episodes()],
        annotations=[rollouts_pb2.Annotation(stream=STREAM, params='{"size":{"$tuple":[4,4]}}')],
        messages=[
            steps_pb2.Messages(
                **one,
                t=numbers("int64", [1]),
                index=numbers("int64", [0]),
                sender=texts(["agent"]),
                receiver=texts(["~7"]),
                payload=texts(['"hello"'], columns_pb2.KIND_CODED),
            )
        ],
        metrics=[metrics()],
        qtable_chunks=[qtable()],
    )


def channel_to(url):
    return grpc.insecure_channel(url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)])


class Call:
    """One `Record` call, a message at a time. Use it in a `with`."""

    def __init__(self, url, who=None, metadata=(), **hello):
        self._channel, self._requests = channel_to(url), queue.Queue()
        record = self._channel.stream_stream(
            "/rollbook.v1.RollbookService/Record", None, service_pb2.RecordResponse.FromString
        )
        self._responses = record(iter(self._requests.get, None), metadata=metadata)
        self._hello = service_pb2.Hello(writer=who or writer(), **hello)

    def __enter__(self):
        try:
            hello = service_pb2.RecordRequest(hello=self._hello)
            self.greeting = self.send_bytes(hello.SerializeToString())
            self.welcome = self.greeting.welcome
        except grpc.RpcError:
            self.__exit__()
            raise
        self.next = self.welcome.next
        return self

    def __exit__(self, *error):
        self._requests.put(None)
        self._channel.close()

    def send_bytes(self, payload):
        self._requests.put(payload)
        return next(self._responses)

    def announce(self, size):
        self._requests.put(service_pb2.RecordRequest(next_bytes=size).SerializeToString())

    def send(self, batch=None, **fields):
        """Give the batch the next number unless it has one, and return its refusal, which is empty if it was stored."""
        request = service_pb2.RecordRequest(batch=batch or service_pb2.Batch(**fields))
        request.batch.number = request.batch.number or self.next
        self.ack = ack = self.send_bytes(request.SerializeToString()).ack
        assert ack.number == request.batch.number
        self.next = max(self.next, ack.number + 1)
        return ack.refusal

    def finish(self):
        """End the writer, and wait until all is Parquet."""
        assert not self.send(status=runs_pb2.WriterStatus(time_micros=NOW, end=runs_pb2.END_FINISHED))
        assert next(self._responses).HasField("flushed")


def http_get(url, token=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        return response.read().decode()


def scrape(http_url, token=None):
    """Each sample's name, then its label values in order of label name, to its value."""
    families = text_string_to_metric_families(http_get(f"{http_url}/metrics", token))
    samples = [sample for family in families for sample in family.samples]
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for s in samples}

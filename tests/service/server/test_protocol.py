"""The gRPC protocol, as a client that has only the protos meets it."""

import json
import math
from pathlib import Path

import grpc
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook.v1 import columns_pb2, service_pb2, service_pb2_grpc
from rollbook.v1.columns_pb2 import KIND_DICT, KIND_INFO, KIND_LIST, KIND_TEXT, Column
from support import raw_client as raw
from support.processes import python
from support.raw_client import Call, lengths, numbers, texts


def parquet(store, table, column):
    return [
        value
        for part in sorted(store.glob(f"*/{table}/**/*.parquet"))
        for value in pq.read_table(part)[column].to_pylist()
    ]


def changed(path, value):
    """A whole batch, with the field at a dotted path replaced."""
    message = batch = raw.whole_batch()
    *parents, name = path.split(".")
    for parent in parents:
        message = getattr(message, parent)
        message = message[0] if hasattr(message, "add") else message
    message.ClearField(name)
    message.MergeFrom(type(message)(**{name: value}))
    return batch


def nested(depth):
    column = numbers("int64", [1, 2, 3], key="k")
    for _ in range(depth):
        column = Column(kind=KIND_DICT, key="k", fields=[column])
    return column


def info_of(keys):
    return Column(kind=KIND_INFO, fields=[numbers("uint8", [1, 2, 3], key=f"k{n}") for n in range(keys)])


@pytest.mark.parametrize("flushed", [False, True])
def test_a_hand_built_batch_lands_and_reads_back(server, flushed):
    with Call(server.url, raw.writer(name="by hand", config='{"lr":0.1}')) as call:
        assert call.welcome.next == 1
        assert call.send(raw.whole_batch()) == ""
        if flushed:
            call.finish()
        run = rollbook.open(server.url).run("by hand")
        assert (run.config, run.state) == ({"lr": 0.1}, "finished" if flushed else "running")
        rollout = run.rollout(0)
        arrays = rollout.arrays()
        assert arrays["obs"].dtype == np.float32
        assert arrays["obs"].tolist() == [[0, 0], [1, -1], [2, -2]]
        assert arrays["next_obs"][-1].tolist() == [3, -3]
        assert (arrays["action"].tolist(), arrays["reward"].tolist()) == ([0, 1, 2], [1, 2, 4])
        assert rollout[0].infos == {"agent": {"note": "go"}}
        assert rollout[1].messages == [("agent", 7, "hello")]
        assert rollout.params == {"size": (4, 4)}
        assert run.metrics()["value"].to_pylist() == [0.5]
        assert run.qtable().table.tolist() == [[1, 2], [3, 4]]


def test_the_read_calls_need_only_the_protos_and_arrow(server):
    with Call(server.url) as call, raw.channel_to(server.url) as channel:
        call.send(raw.whole_batch())
        stub = service_pb2_grpc.RollbookServiceStub(channel)
        assert [(found.run.id, found.run.steps) for found in stub.ListRuns(service_pb2.ListRunsRequest())] == [
            ("r1", 3)
        ]
        request = service_pb2.ScanRequest(
            runs=[{"project": "raw", "id": "r1"}], table="steps", filters=[{"column": "t", "start": "1"}]
        )
        pieces = [pa.ipc.open_stream(response.arrow).read_all() for response in stub.Scan(request)]
        assert pieces[0].num_rows == 0
        assert pa.concat_tables(pieces)["reward"].to_pylist() == [2, 4]
        for bad in ({"table": "../steps"}, {"columns": ["nope"]}, {"filters": [{"column": "t", "any_of": "[1"}]}):
            with pytest.raises(grpc.RpcError) as error:
                list(stub.Scan(service_pb2.ScanRequest(**{"runs": request.runs, "table": "steps"} | bad)))
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT, bad


def test_a_resend_is_acknowledged_and_not_stored_again(server, store):
    with Call(server.url) as call:
        assert call.send(number=1, metrics=[raw.metrics(1.0)]) == ""
        assert call.send(number=1, metrics=[raw.metrics(-1.0)]) == ""
    with Call(server.url) as call:
        assert call.welcome.next == 2
        assert call.send(number=1, metrics=[raw.metrics(-2.0)]) == ""
        assert call.send(number=2, metrics=[raw.metrics(2.0)]) == ""
        call.finish()
    with Call(server.url) as call:
        assert call.welcome.ended
    assert parquet(store, "metrics", "value") == [1.0, 2.0]


def test_a_skipped_number_ends_the_call_and_stores_nothing(server):
    with Call(server.url) as call, pytest.raises(grpc.RpcError) as error:
        call.send(number=2, metrics=[raw.metrics()])
    assert error.value.code() == grpc.StatusCode.OUT_OF_RANGE
    with Call(server.url) as call:
        assert call.welcome.next == 1


MALFORMED = [
    ("steps.rows", 4, "wrong length"),
    ("steps.obs.data", b"\0" * 23, "obs.data has the wrong length"),
    ("steps.obs.dtype", "object", "unknown dtype"),
    ("steps.obs.dtype", ">f4", "unknown dtype"),
    ("steps.obs.kind", 99, "unknown kind"),
    ("steps.obs.kind", columns_pb2.KIND_UNSPECIFIED, "no kind"),
    ("steps.obs.shape", [-2], "shape"),
    ("steps.obs.shape", [-1, -1], "shape"),
    ("steps.obs.shape", [1] * 17, "dimensions"),
    ("steps.obs.present", b"\7\0", "present"),
    ("steps.obs", numbers("uint8", [1, 2, 3], [-1, 2], lengths=lengths([1, 1, 1])), "lengths"),
    ("steps.obs", Column(kind=KIND_TEXT, data=b"a\xff\xfe", lengths=lengths([1, 1, 1])), "UTF-8"),
    ("steps.obs", Column(kind=KIND_TEXT, data="aé".encode(), lengths=lengths([1, 1, 1])), "character"),
    ("steps.obs", Column(kind=KIND_DICT, fields=[nested(0), nested(0)]), "twice"),
    ("steps.obs", info_of(1), "KIND_INFO"),
    ("steps.info", Column(kind=KIND_INFO, fields=[nested(0), nested(0)]), "twice"),
    ("steps.reward", numbers("float32", [1, 2, 3]), "reward must be"),
    ("steps.terminated.data", b"\0\0\2", "bool"),
    ("steps.truncated", Column(), "every row"),
    ("steps.phase", "", "phase is empty"),
    ("steps.spans.rows", numbers("int64", [2]), "cover"),
    ("steps.spans.episode", numbers("int64", [-1]), "at least 0"),
    ("steps.spans.agent", texts(["~{"]), "id"),
    ("episodes.outcome", texts(["terminatex"]), "outcome"),
    ("episodes.ended_at", numbers("int64", [2**62]), "ended_at"),
    ("streams.lanes", 0, "lane"),
    ("streams.sample", math.nan, "sample"),
    ("annotations.params", "[1]", "mapping"),
    ("annotations.env_config", '{"$pickle":"x"}', "tagged JSON"),
    ("qtable_chunks.checksum", 1, "checksum"),
    ("qtable_chunks.array.shape", [2, 3], "shape"),
    ("qtable_chunks.first", 1, "states"),
    ("status.end", 9, "status.end"),
    ("status.skew_micros", 2**62, "skew_micros"),
]
# A few hundred bytes each, which claim gigabytes.
HUGE = [
    ("steps.rows", 2**32 - 1, "wrong length"),
    ("steps.spans.count", 2**32 - 1, "wrong length"),
    ("steps.spans.rows", numbers("int64", [2**32]), "cover"),
    ("steps.obs.shape", [2**20, 2**20], "shape"),
    ("steps.obs.shape", [2**62, 4], "shape"),
    ("steps.obs", Column(kind=KIND_LIST, dtype="int64", shape=[2**26, 0]), "shape"),
    ("steps.obs", Column(kind=KIND_LIST, dtype="int64", shape=[2**26, -1], lengths=lengths([0, 0, 0])), "shape"),
    ("steps.obs", Column(kind=KIND_TEXT, lengths=lengths([2**32 - 1] * 3)), "wrong length"),
    ("steps", [{"rows": 2**32 - 1, "terminated": {"kind": KIND_INFO, "fields": [{"kind": KIND_DICT}, {}]}}], "fields"),
    ("annotations.env_config", '{"$array":{"dtype":"int8","shape":[1000000000,0],"data":[]}}', "shape"),
]
OVER_LIMITS = [
    ("qtable_chunks.array.shape", [2**29 + 1, 1], "limit of 2 GiB"),
    ("qtable_chunks", [{"agent": "agent", "states": 2**40}], "limit of 2 GiB"),
    ("steps.obs", nested(33), "limit of 32 levels"),
    ("annotations.env_config", "[" * 40 + "]" * 40, "limit of 32 levels"),
    ("steps.info", info_of(4097), "limit is 4,096"),
    ("streams.name", "é" * 501, "limit is 1,000"),
    ("steps.spans.agent", texts(["a" * 1001]), "limit is 1,000"),
    ("metrics.name", texts(["a" * 1001]), "limit is 1,000"),
]


@pytest.mark.parametrize("cases", [MALFORMED, HUGE, OVER_LIMITS], ids=["malformed", "huge", "over a limit"])
def test_a_bad_batch_is_refused_whole_with_its_cause_and_the_stream_goes_on(server, store, cases):
    with Call(server.url) as call:
        for number, (path, value, cause) in enumerate(cases):
            assert cause in call.send(changed(path, value)), path
            assert call.send(metrics=[raw.metrics(step=number)]) == ""
        call.finish()
    assert parquet(store, "metrics", "step") == list(range(len(cases)))
    assert parquet(store, "steps", "t") == []
    assert sum(rollbook.open(store).run("r1").dropped.values()) == len(cases)


@pytest.mark.parametrize(
    ("path", "value"),
    [("steps.obs", nested(32)), ("steps.info", info_of(4096)), ("streams.name", "é" * 500)],
    ids=["nesting", "info keys", "name"],
)
def test_what_just_meets_a_limit_is_stored(server, path, value):
    with Call(server.url) as call:
        assert call.send(changed(path, value)) == ""
        call.finish()
    assert rollbook.open(server.url).run("r1").steps().num_rows == 3


UNKNOWN_FIELD = b"\xf8\x07\x01"  # the number 127, with the value 1


@pytest.mark.parametrize("rows", [3, 20_000], ids=["small", "large"])
def test_a_field_that_the_server_does_not_know_is_refused_at_any_depth(server, store, rows):
    places = {
        "batch": lambda batch: batch,
        "batch.status": lambda batch: batch.status,
        "batch.episodes[0]": lambda batch: batch.episodes[0],
        "batch.steps[0].spans.t": lambda batch: batch.steps[0].spans.t,
        "batch.steps[0].info.fields[0]": lambda batch: batch.steps[0].info.fields[0],
    }
    with Call(server.url) as call:
        for where, place in places.items():
            batch = changed("steps", [raw.steps([1.0] * rows)])
            place(batch).MergeFromString(UNKNOWN_FIELD)
            assert call.send(batch).startswith(f"{where} has a field number 127")
        assert call.send(changed("steps", [raw.steps([1.0] * rows)])) == ""
    run = rollbook.open(store).run("r1")
    assert (run.steps().num_rows, run.dropped) == (rows, {"batches refused": len(places)})


def test_a_welcome_names_what_can_be_stored_and_a_hello_with_more_is_refused(server):
    newer = raw.writer()
    newer.MergeFromString(UNKNOWN_FIELD)
    with pytest.raises(grpc.RpcError, match="upgrade the server"), Call(server.url, newer):
        pass
    assert rollbook.open(server.url).runs() == []
    with Call(server.url) as call:
        assert {"Writer.first_step", "Episodes.game", "Column.changed", "End.END_EXITED"} < set(call.welcome.fields)


def test_bytes_that_are_no_batch_use_up_a_number(server):
    with Call(server.url) as call:
        for number, payload in enumerate([b"\xff\xff\xff", b"", b"\x0a\x00"], start=1):
            ack = call.send_bytes(payload).ack
            assert (ack.number, "batch" in ack.refusal) == (number, True)
        assert call.send(number=4, metrics=[raw.metrics()]) == ""


def test_a_message_over_64_mib_ends_only_its_call(server):
    with Call(server.url) as call, pytest.raises(grpc.RpcError) as error:
        call.send_bytes(bytes(64 * 2**20 + 1))
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(64 * 2**20) in error.value.details()
    with Call(server.url) as call:
        assert call.send(raw.whole_batch()) == ""


def test_a_bad_hello_ends_the_call_with_its_cause_and_leaves_no_run(server):
    for fields, cause in [
        ({"id": "../../w"}, "writer.id"),
        ({"id": ""}, "writer.id"),
        ({"project": ""}, "writer.project"),
        ({"run": "r" * 1001}, "limit is 1,000"),
        ({"skew_micros": -2 * raw.NOW}, "skew_micros"),
        ({"config": "[]"}, "mapping"),
        ({"config": '{"a":NaN}'}, "tagged JSON"),
        ({"config": '{"a":' * 40 + "1" + "}" * 40}, "limit of 32 levels"),
        ({"config": json.dumps({"a": "x" * 2**20})}, "limit is 1,048,576"),
    ]:
        with pytest.raises(grpc.RpcError) as error, Call(server.url, raw.writer(**fields)):
            pass
        assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in error.value.details()
    assert rollbook.open(server.url).runs() == []


def test_the_deepest_config_that_the_sdk_sends_is_taken(server):
    config = {}
    for _ in range(50):
        config = {"a": config}
    with pytest.warns(rollbook.RollbookWarning):
        run = rollbook.init(url=server.url, config=config)
    assert run.finish()


def test_no_name_leaves_the_store(server, store, tmp_path):
    names = ["..", ".", "../out", str(tmp_path / "out"), "a/b", "a\\b", "a\0b", "_journal", "A", "a", "a\n", "é" * 500]
    for name in names:
        with Call(server.url, raw.writer(project=name, run=name)) as call:
            batch = changed("steps.stream", name)
            batch.streams.append(raw.stream(name))
            assert call.send(batch) == ""
            call.finish()
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert len(list(store.glob("*/metrics/*/*.parquet"))) == len(names)
    assert sorted((run.project, run.id) for run in rollbook.open(store).runs()) == sorted((n, n) for n in names)


def test_the_client_in_the_docs_records(server):
    page = (Path(__file__).parents[3] / "docs/service.md").read_text()
    source = page.partition("```python\n")[2].partition("```")[0]
    done = python(source.replace("127.0.0.1:7655", server.url.removeprefix("grpc://")), env={"no_proxy": "127.0.0.1"})
    assert "flushed" in done.stdout, done.stderr
    assert rollbook.open(server.url).run("first").metrics()["value"].to_pylist() == [0.25]

"""Whatever a client sends is stored or refused. What is stored becomes Parquet and reads, and the server lives."""

import json
import random

import grpc
import pyarrow.parquet as pq
import pytest
from google.protobuf.message import DecodeError

import rollbook
from rollbook.v1 import columns_pb2 as kinds
from rollbook.v1 import service_pb2
from rollbook.v1.columns_pb2 import Column
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw

TABLES = ("steps", "finals", "episodes", "streams", "annotations", "messages", "metrics")
WIDTHS = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "float16": 2,
    "int32": 4,
    "float32": 4,
    "int64": 8,
    "uint64": 8,
    "float64": 8,
}
WORDS = ["", "a", "A", "0", "1", "a#int64", "~1", "~[1,2]", '~"~"', "~", "é", "a.b", "#empty", "null", "float64", "{}"]
NUMBERS = [0, 1, 2, 3, -1, 7, 8, 255, 2**31 - 1, 2**32 - 1, 2**53, 2**63 - 1, -(2**63)]
TAGS = ["$float", "$complex", "$bytes", "$tuple", "$set", "$frozenset", "$dict", "$array", "$other", "plain"]


def any_column(rng, rows, depth=0, kind=None):
    """A column that keeps its own invariants, of any kind."""
    kind = rng.choice([0, 1, 1, 1, 2, 3, 4, 5] + [6, 7, 8] * (depth < 3)) if kind is None else kind
    column = Column(kind=kind)
    if kind and rows and rng.random() < 0.4:
        bits = rng.getrandbits(rows)
        column.present, rows = bits.to_bytes(-(-rows // 8), "little"), bits.bit_count()
    if kind in (kinds.KIND_ARRAY, kinds.KIND_LIST):
        column.dtype = rng.choice(list(WIDTHS))
        shape, size = rng.choice(
            [([], 1), ([], 1), ([2], 2), ([0], 0), ([2, 0], 0), ([1, 3], 3), ([-1], 1), ([2, -1], 2)]
        )
        counts = [size * (rng.randrange(3) if -1 in shape else 1) for _ in range(rows)]
        column.shape.extend(shape)
        column.lengths = raw.lengths(counts) if -1 in shape else b""
        most = 2 if column.dtype == "bool" else 256
        column.data = bytes(rng.randrange(most) for _ in range(sum(counts) * WIDTHS[column.dtype]))
    elif kind in (kinds.KIND_TEXT, kinds.KIND_BYTES, kinds.KIND_CODED):
        column.MergeFrom(raw.texts(rng.choices(WORDS, k=rows), kind))
    elif kind:
        for key in rng.choices(WORDS, k=rng.randrange(4)):
            column.fields.append(any_column(rng, rows, depth + 1))
            column.fields[-1].key = key
    return column


def arbitrary(rng):
    batch = raw.whole_batch()
    for column in (batch.steps[0].obs, batch.steps[0].action):
        column.CopyFrom(any_column(rng, 3))
    batch.steps[0].info.CopyFrom(any_column(rng, 3, kind=kinds.KIND_INFO))
    batch.finals[0].obs.CopyFrom(any_column(rng, 1))
    return batch


def with_a_field_changed(rng):
    message = batch = raw.whole_batch()
    while True:
        field = rng.choice([field for field in message.DESCRIPTOR.fields if field.name not in ("number", "end")])
        value = getattr(message, field.name)
        if rng.random() < 0.1:
            message.ClearField(field.name)
        elif isinstance(value, Column) and rng.random() < 0.4:
            value.CopyFrom(any_column(rng, getattr(message, "rows", 1) if hasattr(message, "stream") else 1))
        elif hasattr(value, "add") or hasattr(value, "DESCRIPTOR"):
            message = value if hasattr(value, "DESCRIPTOR") else value[0] if value else value.add()
            continue
        else:
            for new in rng.sample([*NUMBERS, *WORDS, rng.randbytes(8), rng.randbytes(1), 0.5], len(NUMBERS)):
                try:
                    value.append(new) if hasattr(value, "append") else setattr(message, field.name, new)
                    break
                except (TypeError, ValueError, AttributeError):
                    continue  # protobuf itself cannot hold that here
        return batch


def with_bytes_changed(rng):
    while True:
        data = bytearray(raw.whole_batch().SerializeToString())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])
        try:
            batch = service_pb2.Batch.FromString(bytes(data))
        except DecodeError:
            continue
        batch.number = batch.status.end = 0
        return batch


def any_json(rng, depth=0):
    kind = rng.randrange(5 if depth < 4 else 1)
    if kind == 0:
        return rng.choice([*WORDS, *NUMBERS, None, True, 0.5, "NaN", "AAAA", "\ud800", 10**400])
    if kind == 1:
        return [any_json(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 2:
        dtype = rng.choice([*WIDTHS, "O", "|O", "<U0", "V8", "(2,)i1", "i4,,", [["a", "|O"]], [], None, 3])
        shape = rng.choice([[], [0], [-1], [3], [2**40], [2**40, 0], "a", None])
        return {"$array": {"dtype": dtype, "shape": shape, rng.choice(["data", "base64"]): any_json(rng, 3)}}
    return {rng.choice(TAGS): any_json(rng, depth + 1)}


def with_any_json(rng):
    batch = raw.whole_batch()
    text = json.dumps(any_json(rng))
    if rng.random() < 0.5:
        batch.annotations[0].env_config = text
    else:
        batch.steps[0].spans.agent.CopyFrom(raw.texts(["~" + text]))
    return batch


@pytest.mark.parametrize("make", [arbitrary, with_a_field_changed, with_bytes_changed, with_any_json])
@pytest.mark.parametrize(("writers", "batches"), [(1, 120), (12, 3)], ids=["one long writer", "short writers"])
def test_each_batch_is_stored_or_refused_and_what_is_stored_reads(store, make, writers, batches):
    rng = random.Random(f"{make.__name__} {writers}")
    expected, refusals = dict.fromkeys(TABLES, 0), 0
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        for number in range(writers):
            with raw.Call(server.url, raw.writer(run=f"r{number}")) as call:
                for batch in (make(rng) for _ in range(batches)):
                    refused = bool(call.send(batch))
                    refusals += refused
                    for table in () if refused else TABLES:
                        expected[table] += sum(getattr(message, "rows", 1) for message in getattr(batch, table))
    assert 0 < refusals < writers * batches
    assert server.drained
    parts = {table: list(store.glob(f"raw/{table}/**/*.parquet")) for table in TABLES}
    assert {table: sum(pq.ParquetFile(part).read().num_rows for part in parts[table]) for table in TABLES} == expected
    runs = rollbook.open(store).runs()
    assert sum(sum(run.dropped.values()) for run in runs) == refusals
    assert sum(run.steps(columns=["t", "reward", "info"]).num_rows for run in runs) == expected["steps"]
    assert sum(run.episodes().num_rows for run in runs) == expected["episodes"]


def test_each_config_is_stored_or_refused(server):
    rng, stored = random.Random(0), 0
    for number in range(80):
        try:
            with raw.Call(server.url, raw.writer(run=f"r{number}", config=json.dumps({"a": any_json(rng)}))):
                stored += 1
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
    assert 0 < stored < 80
    assert [list(run.config) for run in rollbook.open(server.url).runs()] == [["a"]] * stored

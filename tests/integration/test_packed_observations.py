"""Observations that travel without their zeros, where something makes Rollbook unpack them."""

import json
import tracemalloc

import numpy as np
import pyarrow.parquet as pq

import rollbook
from rollbook.v1 import columns_pb2
from support import raw_client as raw


def test_empty_views_of_several_lengths_take_a_bounded_share_of_the_trainers_memory(spool):
    obs = {agent: np.zeros(2047 - agent % 2) for agent in range(100)}
    each = dict.fromkeys(obs, 1.0)
    with rollbook.init(mode="offline", strict=True) as run:
        recorder = run.agent_recorder()
        recorder.reset(obs)
        tracemalloc.start()
        try:
            for _ in range(70):
                recorder.step(each, obs, each, False)
            recorder.drain()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 240 * 2**20  # to unpack them all in one seal takes over 300 MiB


def test_another_clients_broken_json_beside_a_packed_value_does_not_fail_the_flush(server, store):
    """A stream with too many types is kept as JSON, for which its values are unpacked."""
    messages = [raw.steps(episode=episode) for episode in range(20)]
    for number, steps in enumerate(messages):
        grid = columns_pb2.Column(key="grid", kind="KIND_ARRAY", dtype="int8", shape=[128], nonzero=bytes(48))
        broken = raw.texts(["{"] * 3, columns_pb2.KIND_CODED)
        broken.key = f"note {number}"
        steps.obs.CopyFrom(columns_pb2.Column(kind="KIND_DICT", fields=[grid, broken]))
    with raw.Call(server.url) as call:
        assert not call.send(streams=[raw.stream()], steps=messages)
        call.finish()
    found = list(map(json.loads, pq.read_table(next(store.glob("*/steps/*/*")))["obs"].to_pylist()))
    assert [one["grid"]["$array"]["data"] for one in found] == [[0] * 128] * 60
    assert found[-1]["note 19"] == "{"


def test_packed_bytes_that_are_mostly_not_zeros_take_a_few_times_their_size_to_flush(server, store):
    """The second message is not packed, and is joined to the first."""
    values = np.random.default_rng(0).integers(-9, 9, (5, 2**21), np.int8)
    messages = [raw.steps(episode=episode) for episode in range(2)]
    packed, form = values[:3], {"kind": "KIND_ARRAY", "dtype": "int8", "shape": [2**21]}
    nonzero = np.packbits(packed != 0, bitorder="little").tobytes()
    messages[0].obs.CopyFrom(columns_pb2.Column(**form, nonzero=nonzero, data=packed[packed != 0].tobytes()))
    messages[1].obs.CopyFrom(columns_pb2.Column(**form, present=b"\3", data=values[3:].tobytes()))
    with raw.Call(server.url) as call:
        assert not call.send(streams=[raw.stream()], steps=messages)
        tracemalloc.start()
        try:
            call.finish()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    found = pq.read_table(next(store.glob("*/steps/*/*")))["obs"].to_pylist()
    assert found == [*map(bytes, values), None]
    assert peak < 6 * values.nbytes  # with a place for each kept element, it takes over 9 times

"""Large arrays travel without their zeros, and are stored as binary. They must come back as exactly as any value."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook.v1 import columns_pb2
from support import raw_client as raw
from support.exactness import assert_same, play
from support.taps import stored

AGENTS = ("red", "blue", 3)


def views(count=16, shape=(13, 13, 5), dtype="float32", values=(1, 2, 100), seed=0):
    """Mostly zeros. Now and then all are, or none is."""
    rng = np.random.default_rng(seed)
    shares = rng.choice([0, 0.03, 0.3, 1], count, p=[0.1, 0.8, 0.05, 0.05])
    zero, values = np.zeros((), dtype), np.array(values, dtype)
    return [np.where(rng.random(shape) < share, rng.choice(values, shape), zero) for share in shares]


def with_strangers(given):
    given[3:15:2] = [7, b"ab", given[0][:7], given[1].astype(np.int8), given[2][::-1], given[4].astype(">f4")]
    return given


CASES = {
    "floats": views(values=(-0.0, np.nan, np.inf, 1e-45, 0.5)),
    "bytes, with no spare bits": views(shape=(128,), dtype="uint8"),
    "halves": views(shape=(1029,), dtype="float16", values=(-0.0, 1)),
    "64-bit integers": views(shape=(27, 19), dtype="int64", values=(2**62 + 1, -1, 2**32)),
    "too large to pack as it is copied": views(shape=(13, 13, 41)),
    "bools": views(dtype="bool"),
    "with strangers": with_strangers(views()),
    "in a dict": [{"map": {"near": view}, "both": (view, 1), "list": [view, "a"]} for view in views()],
    "in a dict that is kept as JSON": [{"k" * 2000: {"near": view}} for view in views(6)],
}


@pytest.mark.parametrize("case", CASES)
def test_agents_views_come_back_as_given_before_and_after_a_flush_and_from_a_pickle(store, case):
    given = CASES[case]
    seen = [{agent: given[(t + at) % len(given)] for at, agent in enumerate(AGENTS)} for t in range(len(given) + 1)]
    each = dict.fromkeys(AGENTS, 1.0)

    def check(streams):
        for agent in AGENTS:
            found = [list(rollout.values("obs", agent=agent)) for rollout in stored(store).rollouts()]
            assert_same(found, [[obs[agent] for obs in seen[:-1]]] * streams)

    with rollbook.init(url=store, strict=True) as run:
        recorder = run.agent_recorder()
        recorder.reset(seen[0])
        twin_run, twin = pickle.loads(pickle.dumps((run, recorder)))
        for one in (recorder, twin):
            for t, obs in enumerate(seen[1:], 1):
                one.step(each, obs, each, t == len(given))
            if one is recorder:
                assert run.flush()
                check(1)
        assert twin_run.finish()
    check(2)


def test_mostly_empty_views_take_a_fraction_of_their_size_in_the_spool(store, spool, command):
    given = np.array(views(400)).reshape(50, 8, 13, 13, 5)
    with rollbook.init(mode="offline", strict=True) as run:
        recorder = run.vector_recorder(8, autoreset="disabled")
        recorder.reset(given[0])
        for obs in [*given[1:], given[0]]:
            recorder.step(np.zeros(8), obs, np.ones(8), False)
    assert sum(path.stat().st_size for path in spool.rglob("*.seg")) < given.nbytes / 4
    assert command("sync", "--url", store)[0] == 0
    assert_same([rollout.arrays()["obs"] for rollout in stored(store).rollouts()], list(given.swapaxes(0, 1)))


def test_files_have_large_arrays_as_binary_and_readers_give_lists(store):
    grids, vector = views(4), np.arange(1023.0)
    infos = [{"grid": grids[0], "vector": vector}, None, {"grid": grids[1]}, {"vector": vector}]
    with rollbook.init(url=store, strict=True) as run:
        play(run, obs=grids, action=[np.arange(1024, dtype=np.int16)] * 4, info=infos)

    (folder,) = store.glob("*/steps/*/*")
    rows = pq.read_table(folder)
    assert rows["obs"].to_pylist() == [grid.tobytes() for grid in grids]
    assert (rows.schema.field("obs").metadata[b"dtype"], rows["action"].type) == (b"float32", pa.binary())
    assert rows["info"][0].as_py() == {"grid": grids[0].tobytes(), "vector": vector.tolist()}

    assert stored(store).steps()["obs"].to_pylist() == [grid.ravel().tolist() for grid in grids]
    found = rollbook.open(store).sql("select list_sum(info.grid) as sum, action[3] as third from steps order by t")
    assert found.to_pydict() == {"sum": [grids[0].sum(), None, grids[1].sum(), None], "third": [2] * 4}


def without_zeros(**other):
    """Three values of 130 elements."""
    nonzero = b"\x02" + bytes(16) + bytes(17) + bytes(16) + b"\x02"
    fields = {"kind": "KIND_ARRAY", "dtype": "int16", "shape": [130], "data": b"\x05\0\x07\0", "nonzero": nonzero}
    return columns_pb2.Column(**fields | other)


def test_another_clients_values_without_zeros_are_unpacked_or_refused_with_the_cause(server, store):
    wrong = [
        ("obs", without_zeros(nonzero=bytes(50)), "obs.nonzero has the wrong length"),
        ("obs", without_zeros(shape=[2**26]), "obs.nonzero has the wrong length"),
        ("obs", without_zeros(present=b"\0"), "obs.nonzero has the wrong length"),
        ("obs", without_zeros(data=b"\x05\0"), "needs 4 bytes of data"),
        ("obs", without_zeros(nonzero=bytes(50) + b"\x06"), "beyond the last element"),
        ("obs", without_zeros(shape=[127]), "at least 128 elements"),
        ("obs", without_zeros(shape=[-1]), "only for observations that are numbers"),
        ("obs", without_zeros(changed=b"\0"), "not both"),
        ("obs", without_zeros(dtype="float64", nonzero=bytes(2**21 + 1)), "the limit is 128 MiB"),
        ("action", without_zeros(), "only for observations"),
    ]
    with raw.Call(server.url) as call:
        for name, column, cause in [*wrong, ("obs", without_zeros(), "")]:
            steps = raw.steps()
            getattr(steps, name).CopyFrom(column)
            refusal = call.send(streams=[raw.stream()], steps=[steps])
            assert cause in refusal if cause else not refusal
        call.finish()
    found = pq.read_table(next(store.glob("*/steps/*/*")))["obs"].to_pylist()
    assert found == [[0, 5] + [0] * 128, [0] * 130, [0] * 129 + [7]]

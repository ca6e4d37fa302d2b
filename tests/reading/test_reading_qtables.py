"""A Q-table comes back as it was saved, whole or not at all."""

import collections
import enum
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook._log.frames import SegmentReader

NAN, INF = math.nan, math.inf
DTYPES = ["bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
Move = enum.Enum("Move", ["UP", "DOWN"])


def extremes(dtype):
    if dtype == "bool":
        return np.array([[True, False]])
    if "float" in dtype:
        return np.array([[NAN, INF, -INF], [-0.0, np.finfo(dtype).max, np.finfo(dtype).tiny]], dtype)
    return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [np.iinfo(dtype).max - 1, 3]], dtype)


TABLES = [
    *map(extremes, DTYPES),
    *(np.arange(math.prod(shape)).reshape(shape) for shape in [(5,), (2, 3, 4), (2, 1, 2, 1, 3), (0,), (0, 4), (3, 0)]),
    np.arange(12.0).reshape(3, 4).T[::2],
    {},
    {"z": 1.5, "a": 2, "m": True, "n": np.float32(0.1), "big": 2**53 + 1, "huge": -(10**30) - 1, "nan": NAN},
    {(((0, 1), (2, 3)), None): {"up": 0.5, "down": -INF}, (((0, 1), (2, 3)), "ud"): {"up": NAN, "down": -0.0}},
    {0: {"a": 1.0, "b": 2.0}, 1: {"b": 1.0, "a": 2.0}, 2: {}},
    {0: {"a": 0, "b": 0.5}, 1: {"a": 0.5, "b": 2**63 + 1}},
    {0: {0: 1.0, 1: 2.0}, 1: {False: 1.0, True: 2.0}, 2: {(0, "x"): 1.0, None: 2.0, "~": 3.0, "": 4.0}},
    {(): [1, 2.5], ((),): (3, 4), b"\0": [], frozenset([1]): [NAN], INF: [2**60 + 1, INF], "a,{},b": [0.0]},
    {"1": 1.0, 1: 2.0, 1.5: 3.0, None: 4.0, "\ud800é\n": 5.0, 2**70: 6.0},
    {3: np.array([1, 2], np.float16), 1: np.array([3, 4], np.float16)},
    {3: np.array([2**64 - 1], np.uint64), 1: np.array([5], np.uint64)},
    {0: np.ones((2, 2), bool), 1: np.array([2**62 + 1]), 2: np.array(1.5), 3: np.empty(0), 4: 1.0},
    {0: {}, 1: {}},
    {(1,): 1, "[1]": 2},
    {(1, 2): 1, ("a,b",): 2},
    {(1,): 1, (): 2},
    {((),): 1},
    {(): 1, (1,): 2, (1, (2, ())): 3, ((1, 2), 3): 4, 5: 5},
]


def shown(value):
    """Text that differs wherever a type, an order or a value does."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{value.tolist()}"
    return [(repr(key), shown(item)) for key, item in value.items()] if isinstance(value, dict) else repr(value)


def saved(url, *tables):
    with rollbook.init(url=url, strict=True) as run:
        for table in tables:
            run.save_qtable(table)
    return rollbook.open(url).run(run.id).qtables()


def test_every_kind_of_table_comes_back_as_saved_live_and_finished(url):
    with rollbook.init(url=url, strict=True) as run:
        for table in TABLES:
            run.save_qtable(table)
        run.flush()
        stored = rollbook.open(url).run(run.id)
        assert [shown(version.table) for version in stored.qtables()[::6]] == list(map(shown, TABLES[::6]))
    assert [shown(version.table) for version in stored.qtables()] == list(map(shown, TABLES))


def test_enums_numpy_keys_and_defaultdicts_come_back_plain(url):
    table = collections.defaultdict(lambda: collections.defaultdict(float))
    table[np.int64(1), Move.UP][Move.DOWN] += 1
    table[np.str_("s"), np.float32(0.5)][np.uint8(2)] += 2
    assert repr(saved(url, table)[0].table) == repr({(1, "UP"): {"DOWN": 1.0}, ("s", 0.5): {2: 2.0}})


def test_states_that_are_stored_alike_are_never_merged_silently(store):
    (version,) = saved(store, {Move.UP: 1.0, "UP": 2.0})
    with pytest.raises(rollbook.RollbookError, match="to_arrow"):
        _ = version.table
    assert version.to_arrow()["values"].to_pylist() == [[1.0], [2.0]]


@pytest.mark.parametrize("make", [lambda: np.zeros((1, 1)), lambda: {0: {0: 0.0}}, lambda: {0: np.zeros(1)}])
def test_a_table_is_copied_on_the_way_in_and_out(store, make):
    table = make()
    with rollbook.init(url=store) as run:
        run.save_qtable(table)
        table[0][0] = 1
    version = rollbook.open(store).run(run.id).qtable()
    version.table[0][0] = 2
    assert version.table[0][0] == 0


def test_versions_count_for_each_agent_across_writers(url):
    for writer in range(2):
        with rollbook.init(url=url, id="r") as run:
            for agent, value in ((1, 10), ("~1", 20), (("a", 2), 30), (1, 40)):
                run.save_qtable({0: value + writer}, agent=agent, step=writer)
    stored = rollbook.open(url).run("r")
    assert [(q.version, q.step, q.table[0]) for q in stored.qtables() if q.agent == 1] == [
        (0, 0, 10),
        (1, 0, 40),
        (2, 1, 11),
        (3, 1, 41),
    ]
    assert (stored.qtable("~1").table, stored.qtable(("a", 2), 0).table) == ({0: 21}, {0: 30})
    with pytest.raises(rollbook.RollbookError, match="agent=: 1, '~1'"):
        stored.qtable()
    with pytest.raises(rollbook.RollbookError, match="versions 0 to 3"):
        stored.qtable(1, 4)


def test_a_table_of_many_chunks_and_segments_is_whole(url, store):
    table = np.random.default_rng(0).random((10_000, 320))
    assert np.array_equal(saved(url, table)[0].table, table)
    assert len(list(store.glob("*/qtables/*/*.parquet"))) > 1


def test_a_version_that_has_not_all_arrived_is_not_shown(store, tmp_path):
    with rollbook.init(url=store, id="r") as run:
        run.save_qtable({0: 1.0})
        run.save_qtable(np.ones((3_000, 300)))
        run.flush()
        copy = tmp_path / "copy"
        for path in filter(lambda path: path.is_file(), store.rglob("*")):
            target = copy / path.relative_to(store)
            target.parent.mkdir(parents=True, exist_ok=True)
            data = path.read_bytes()
            if len(data) > 2**20:
                with SegmentReader(path) as segment:
                    data = data[: max(frame.offset for frame in segment.frames() if frame.length > 10_000)]
            target.write_bytes(data)
    book = rollbook.open(copy)
    assert [version.table for version in book.run("r").qtables()] == [{0: 1.0}]
    assert book.sql("from qtables").num_rows == 1


def test_a_version_whose_values_were_changed_is_refused(store):
    (version,) = saved(store, np.ones((2, 2)))
    (path,) = store.glob("*/qtables/*/*.parquet")
    rows = pq.read_table(path)
    changed = pa.array([[1.0, 1.0], [1.0, 2.0]], rows["values"].type)
    pq.write_table(rows.set_column(rows.column_names.index("values"), "values", changed), path)
    for read in (lambda: version.table, version.to_arrow, version.policy):
        with pytest.raises(rollbook.RollbookError, match="checksum"):
            read()


def test_the_policy_is_the_first_best_action(store):
    array, mapping, numbers = saved(
        store,
        np.array([[[1, 3, 3], [NAN, -INF, -INF]], [[NAN, NAN, NAN], [0, -1, INF]]]),
        {"s": {"b": 1, "a": 1.0}, 1: [NAN, 0, 2], 2: np.array([[0, 1], [5, 5]]), 3: {}, 4: [2**60, 2**60 + 1]},
        {0: 1.0},
    )
    assert array.policy().tolist() == [[1, 1], [0, 2]]
    assert mapping.policy() == {"s": "b", 1: 2, 2: (1, 0), 3: None, 4: 1}
    with pytest.raises(rollbook.RollbookError, match="no policy"):
        numbers.policy()


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (np.array([[1, NAN], [2, 3]]), np.array([[1, NAN], [2, 4]]), [("1", 1, 3, 4)]),
        (np.ones((1, 1)), np.ones((2, 2)), [("0", 1, None, 1), ("1", 0, None, 1), ("1", 1, None, 1)]),
        (
            {(0, None): {"a": 1.0, "b": 2.0}, "old": {"a": 5.0}},
            {"new": {"c": 6.0}, (0, None): {"b": 2.0, "a": 0.0}},
            [('"new"', "c", None, 6), ("[0,null]", "a", 1, 0), ('"old"', "a", 5, None)],
        ),
        ({0: 2**53, 1: 1.0}, {0: 2**53 + 1, 1: 1}, [("0", None, 2**53, 2**53)]),
        ({}, {0: [1.0]}, [("0", 0, None, 1)]),
        ({0: [1.0]}, {}, [("0", 0, 1, None)]),
    ],
)
def test_a_diff_has_the_values_that_differ(store, before, after, expected):
    old, new = saved(store, before, after)
    found = new.diff(old)
    assert found.column_names == ["state", "action", "before", "after"]
    assert [tuple(row.values()) for row in found.to_pylist()] == expected


def test_to_arrow_has_a_row_for_each_state(store):
    empty, grid = (version.to_arrow() for version in saved(store, {}, np.arange(8.0).reshape(2, 2, 2)))
    assert empty.num_rows == 0 and empty.schema == grid.schema
    assert grid["state"].to_pylist() == ["[0,0]", "[0,1]", "[1,0]", "[1,1]"]
    assert pc.list_flatten(grid["values"]).to_pylist() == list(range(8))


def test_parts_of_states_that_are_equal_but_of_other_types_come_back_as_they_were(store):
    table = {((part, 2), number): 0.5 for number, part in enumerate([1, 1.0, True, 0.0, -0.0, 0, False, 1])}
    with rollbook.init(url=store, id="r") as run:
        run.save_qtable(table)
    assert repr(rollbook.open(store).run("r").qtable().table) == repr(table)

"""Awkward values and types that drift: what can be kept is, and what cannot costs one warning and itself."""

import dataclasses
import enum
import json
import math
import warnings
from collections import namedtuple
from collections.abc import Mapping

import numpy as np
import pytest

import rollbook
from support.exactness import assert_same, play


@pytest.fixture
def record(store):
    """Plays one episode, or calls a function of the run. Returns the stored run."""

    def record(loop=None, *, warned=0, dropped=None, url=store, **values):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with rollbook.init(url=url) as run:
                loop(run) if loop else play(run, **values)
        assert len(caught) == warned, [str(warning.message) for warning in caught]
        stored = rollbook.open(url).run(run.id)
        assert (stored.state, stored.dropped) == ("finished", dropped or {})
        return stored

    return record


def nest(levels, innermost=1):
    return innermost if not levels else {"in": nest(levels - 1, innermost)}


def test_each_row_holds_its_own_values_when_the_loop_reuses_buffers(record):
    def loop(run):
        buffer, reward, info = np.zeros(2), np.zeros(()), {"seen": [], "deep": {"array": np.zeros(1)}}
        recorder = run.recorder()
        recorder.reset(buffer)
        for t in (1, 2, 3):
            buffer[:] = reward[...] = info["deep"]["array"][:] = t
            info["seen"].append(t)
            recorder.step(buffer, buffer, reward, t == 3, False, info)
            reward *= 100

    rollout = record(loop).rollout(0)
    assert [obs[0] for obs in rollout.values("obs")] == [0, 1, 2]
    assert [action[0] for action in rollout.values("action")] == rollout.values("reward") == [1, 2, 3]
    assert [(info["seen"], info["deep"]["array"][0]) for info in rollout.values("info")] == [
        ([1], 1),
        ([1, 2], 2),
        ([1, 2, 3], 3),
    ]


GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
PIXELS = np.random.default_rng(0).integers(0, 256, 210 * 160 * 3, np.uint8)
KEPT = {
    "three bytes": PIXELS[:3],
    "stacked frames": PIXELS[: 84 * 84 * 4].reshape(84, 84, 4),
    "screen": PIXELS.reshape(210, 160, 3),
    "float16": np.array([0.1, 65504, np.nan], np.float16),
    "float16 scalar": np.float16(0.1),
    "largest uint64": np.uint64(2**64 - 1),
    "beyond float64": 2**53 + 1,
    "huge ints": (2**64, -(2**63) - 1, 10**5000, {10**5000: 1}),
    "fortran order": np.asfortranarray(GRID),
    "strided": GRID[::-2, 1::2].T,
    "broadcast": np.broadcast_to(np.int8(3), (2, 2)),
    "big-endian": GRID.astype(">f4"),
    "zero-size": (np.zeros(0), np.zeros((0, 3), np.int8), np.zeros((2, 0), bool), np.zeros((0, 10**9))),
    "many dimensions": np.ones((1,) * 20),
    "empty containers": ([], (), "", b"", set(), [[]]),
    "text arrays": (np.array(["a", "bcd"]), np.array([b"a", b"\0b"])),
    "complex": (np.array([1 + 2j], np.complex64), 1j),
    "times": (np.array(["2020-01-01", "NaT"], "datetime64[D]"), np.array([3], "timedelta64[ms]")),
    "structured": np.array([(1, [2.0, 3.0])], [("a", "i2"), ("b", "f4", 2)]),
    "long double": (np.ones(2, np.longdouble) / 3, np.longdouble(1) / 3),
    "lone surrogates": ("\ud800", "\ud83d\ude00", {"\udfff": 1}),
    "NUL": {"a\0b": "c\0d", "a\0c": 1},
    "long key": {"k" * 5000: np.float32(1)},
    "odd keys": {"": 1, "~": 2, None: 3, (1, "a"): 4, b"b": 5, math.nan: 6, "$float": 7, frozenset([1]): 8},
    "many keys": {f"k{n}": n for n in range(1100)},
    "deep": nest(30, np.ones(2)),
    "long type name": namedtuple("N" * 1001, "a")(1),
    "list of NumPy scalars": [np.float32(0.1), np.float32(2)],
}


@pytest.mark.parametrize("name", KEPT)
def test_an_awkward_value_is_kept_as_obs_action_and_info(record, name):
    value = KEPT[name]
    stored = record(obs=[value, None, value], action=[None, value, value], info=[{"it": value}, None, {"other": 1}])
    rollout = stored.rollout(0)
    assert_same(rollout.values("obs"), [value, None, value])
    assert_same(rollout.values("action"), [None, value, value])
    assert_same(rollout.values("info"), [{"it": value}, None, {"other": 1}])
    assert stored.steps().num_rows == 3


def test_a_vector_recorder_keeps_every_awkward_value(record, url):
    def loop(run):
        for value in KEPT.values():
            lanes = np.stack([value, value]) if isinstance(value, np.ndarray) else [value, value]
            recorder = run.vector_recorder(2)
            recorder.reset(lanes, {"it": lanes})
            recorder.step(lanes, lanes, 0.0, True, info={"it": lanes}, final_obs=lanes)

    rollouts = record(loop, url=url).rollouts(episode=1)
    for value, rollout in zip(KEPT.values(), rollouts, strict=True):
        assert_same([rollout.values(name)[0] for name in ("obs", "action", "info")], [value, value, {"it": value}])


def test_32_levels_of_nesting_are_kept_and_the_33rd_is_not(record):
    stored = record(obs=[nest(32), nest(33), 0], info=[nest(32)] * 3, warned=1, dropped={"observations": 1})
    assert stored.rollout(0).values("obs") == [nest(32), nest(32, None), 0]
    assert stored.rollout(0).values("info") == [nest(32)] * 3


def test_lanes_whose_sequences_are_all_empty_get_empty_sequences(record):
    def loop(run):
        recorder = run.vector_recorder(2)
        recorder.reset(((), ()))
        recorder.step(("left", "right"), None, 0.0, True)

    rollout = record(loop).rollout(1)
    assert (rollout.values("obs"), rollout.values("action")) == ([()], ["right"])


def test_a_batch_of_dicts_with_too_many_fields_for_a_struct_is_kept(record):
    def loop(run):
        recorder = run.vector_recorder(1)
        recorder.reset({group: dict.fromkeys(range(1000), np.ones(1, np.int8)) for group in range(17)})
        recorder.step(0, None, 0.0, True)

    expected = {group: dict.fromkeys(range(1000), np.int8(1)) for group in range(17)}
    assert_same(record(loop).rollout(0).values("obs"), [expected])


def test_non_finite_numbers_differ_from_each_other_and_from_null(record):
    numbers = [math.nan, math.inf, -math.inf]

    def loop(run):
        play(run, reward=[*numbers, None], info=[{"x": number} for number in [*numbers, None]])
        for step, number in enumerate(numbers):
            run.log({"x": number}, step)
        run.save_qtable({"state": numbers})
        recorder = run.agent_recorder(name="talk")
        recorder.step({"a": 0}, None, None, True, messages=[("a", "b", [*numbers, None])])

    stored = record(loop)
    steps = stored.steps(columns=["reward", "info"]).slice(0, 4)
    assert_same(steps["reward"].to_pylist(), [*numbers, None])
    assert_same(steps["info"].to_pylist(), [*({"x": number} for number in numbers), None])
    assert_same(stored.metrics(name="x")["value"].to_pylist(), numbers)
    assert_same(stored.qtable().table, {"state": numbers})
    (payload,) = [text for batch in stored.scan("messages") for text in batch["payload"].to_pylist()]
    assert json.loads(payload) == [{"$float": "NaN"}, {"$float": "Infinity"}, {"$float": "-Infinity"}, None]


class Move(enum.IntEnum):
    LEFT = 0


@dataclasses.dataclass
class Position:
    x: int
    inner: object = None


def test_values_with_a_plain_equivalent_come_back_as_that(record):
    pairs = [
        ("north", "north"),
        (np.str_("north"), "north"),
        (np.array("north"), "north"),
        (np.array(3), 3),
        (np.array(0.5, np.float32), np.float32(0.5)),
        (np.complex128(1j), 1j),
        ({np.int64(1): "a", (np.uint8(2), 3): "b"}, {1: "a", (2, 3): "b"}),
        (Move.LEFT, "LEFT"),
        (Position(1, "p"), {"x": 1, "inner": "p"}),
        (bytearray(b"ab"), b"ab"),
        (range(2), [0, 1]),
        (np.array([1, "a", None], object), [1, "a", None]),
        (np.ma.array([1, 2], mask=[False, True]), [1, None]),
    ]
    given, expected = map(list, zip(*pairs, strict=True))
    rollout = record(obs=given, action=given, info=[{"it": value} for value in given]).rollout(0)
    assert_same(rollout.values("obs"), expected)
    assert_same(rollout.values("action"), expected)
    assert_same([info["it"] for info in rollout.values("info")], expected, dtypes=False)


class Custom:
    def __repr__(self):
        return "<custom>"


class Closed(Mapping):
    def __iter__(self):
        raise OSError("closed")

    __getitem__ = __len__ = __iter__


def cycle():
    value = {"n": 1}
    value["self"] = value
    return value


def dataclass_cycle():
    position = Position(1)
    position.inner = position
    return position


LOST = {"info values": 3}
ODD_INFOS = {
    "empty dict": ({"odd": {}}, {"odd": {}}, None),
    "custom object": ({"odd": Custom()}, {"odd": "<custom>"}, None),
    "keys that differ in case": ({"x": 1, "X": 2, "y": 3, "Y": 4}, {"x": 1, "X": 2, "y": 3, "Y": 4}, None),
    "cycle": ({"odd": cycle()}, {"odd": {"n": 1}}, LOST),
    "dataclass cycle": ({"odd": dataclass_cycle()}, {"odd": {"x": 1}}, LOST),
    "raises when read": ({"odd": Closed()}, {}, LOST),
    "too deep": ({"odd": [nest(40)]}, {"odd": [nest(30, None)]}, LOST),
    "key too long": ({"k" * 1001: 1}, {}, LOST),
    "keys with one name": ({"odd": {Move.LEFT: 1, "LEFT": 1}}, {"odd": {"LEFT": 1}}, LOST),
    "two NaN keys": ({"odd": {float("nan"): 1, float("nan"): 1}}, {"odd": {math.nan: 1}}, LOST),
}


@pytest.mark.parametrize("name", ODD_INFOS)
def test_an_odd_info_value_costs_one_warning_and_nothing_else(record, name):
    given, kept, dropped = ODD_INFOS[name]
    stored = record(info=[{"t": t} | given for t in range(3)], flush_after=[0], warned=1, dropped=dropped)
    assert_same(stored.rollout(0).values("info"), [{"t": t} | kept for t in range(3)])
    assert stored.episodes()["total_reward"].to_pylist() == [3]


def test_a_strict_run_raises_for_a_value_that_it_cannot_keep(store):
    with rollbook.init(url=store, strict=True) as run, pytest.raises(rollbook.RollbookError, match="contains itself"):
        play(run, info=[{"odd": cycle()}])


def test_info_keys_beyond_the_limit_cost_only_themselves(record):
    stored = record(info=[{f"k{n}": True for n in range(4100)}], warned=1, dropped={"info values": 4})
    assert stored.rollout(0).values("info") == [{f"k{n}": True for n in range(4096)}]


def test_a_dict_keyed_by_ever_new_ids_is_kept_without_a_column_for_each(record):
    infos = [{"by_id": {f"{t}-{n}": "x" for n in range(size)}} for t, size in enumerate([5, 4092, 5])]
    stored = record(info=infos, flush_after=range(3), warned=1)
    assert stored.rollout(0).values("info") == infos
    assert [field.name for field in stored.steps()["info"].type] == ["by_id", "by_id#json"]


def test_ids_that_are_too_long_are_shortened_and_stay_distinct(record):
    agents = ["a" * 2000, "a" * 2001, ("\ud800",) * 500]

    def loop(run):
        run.agent_recorder().step({agent: n for n, agent in enumerate(agents)}, None, None, True)

    rollout = record(loop, warned=1).rollout(0)
    assert sorted(rollout[0].actions.values()) == [0, 1, 2]


def test_an_observation_of_6_mb_arrives_whole(record, url):
    obs = [np.resize(PIXELS, 6_000_000), np.zeros(1, np.uint8)]
    assert_same(record(obs=obs, url=url).rollout(0).values("obs"), obs)


def test_a_value_of_70_mb_costs_only_itself(record):
    vast = np.zeros(70_000_000, np.uint8)
    stored = record(obs=[vast, 1], info=[None, {"vast": vast, "n": 1}], warned=1, dropped={"values too large": 2})
    rollout = stored.rollout(0)
    assert [rollout.values(name) for name in ("obs", "reward", "info")] == [[None, 1], [1, 1], [None, {"n": 1}]]


@pytest.mark.parametrize("flush_after", [(), (1,), range(6)])
def test_an_info_key_is_kept_where_it_was_given_and_null_elsewhere(record, flush_after):
    infos = [{"a": 0}, {"a": 1, "early": 1}, {"a": 2, "late": "x"}, {}, {"a": 4}, {"last": True}]
    stored = record(info=infos, flush_after=flush_after)
    assert stored.rollout(0).values("info") == [info or None for info in infos]
    nothing = dict.fromkeys(["a", "early", "late", "last"])
    assert stored.steps()["info"].to_pylist() == [nothing | info if info else None for info in infos]


DRIFTS = {
    "None, then text": ([None, None, "a", "b"], ["x"]),
    "whole numbers, then fractions": ([1, 2, 0.5, 3], ["x"]),
    "a whole number that a float would round": ([2**53 + 1, 1, 0.5, 0.25], ["x", "x#float64"]),
    "a number, then text": ([1, 2, "a", 3], ["x", "x#text"]),
    "a flag, then a number": ([True, False, 2, 3], ["x", "x#int64"]),
    "a number, then a dict": ([1, 2, {"y": 1}, {"z": "a"}], ["x", "x#dict"]),
}


@pytest.mark.parametrize("flush_after", [(), (1,)])
@pytest.mark.parametrize("name", DRIFTS)
def test_a_type_that_drifts_loses_nothing(record, name, flush_after):
    values, fields = DRIFTS[name]
    stored = record(obs=values, info=[{"x": value} for value in values], flush_after=flush_after)
    rollout = stored.rollout(0)
    assert_same(rollout.values("obs"), values)
    assert rollout.values("info") == [None if value is None else {"x": value} for value in values]
    assert [field.name for field in stored.steps()["info"].type] == fields


def test_a_new_type_in_every_batch_makes_few_folders_and_fields(record, store):
    values = [(np.int8(1),) * length for length in range(1, 21)]
    stored = record(obs=values, info=[{"x": value} for value in values], flush_after=range(20))
    assert_same(stored.rollout(0).values("obs"), values)
    assert_same(stored.rollout(0).values("info"), [{"x": value} for value in values])
    assert len(list(store.glob("default/steps/*/*"))) == 1
    assert stored.steps()["info"].type.num_fields == 9
    assert stored.steps()["action"].to_pylist() == [0] * 20

"""What each release wrote stays readable: a store, an unflushed journal and spools, from tests/data."""

import collections
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rollbook
from rollbook_service import cli
from support.exactness import assert_same

DATA = Path(__file__).parents[1] / "data"
INF = float("inf")
B = ("b", 1)
PAYLOAD = {
    "float": [float("nan"), INF, -INF],
    "complex": 1 - 2j,
    "bytes": b"\x00\xff",
    "text": "\ud800",
    "int": 2**3000,
    "tuple": (1, "a"),
    "namedtuple": collections.namedtuple("Point", "x y")(1, 2),
    "set": {1, 2},
    "frozenset": frozenset({(3, 4)}),
    "dict": {(0, 1): None},
    "array": np.array([[1, 2]], np.int16),
    "packed array": np.array(["ab", "c"]),
}
SECOND_OBSERVATION = {
    "array": np.array([[1, 0.5]], np.float32),
    "image": np.ones((32, 32), np.uint8),
    "varying": np.array([0, 1], np.int16),
    "list": [1, 7],
    "text": "é",
    "bytes": b"\x01",
    "tuple": (True, np.uint64(2**64 - 1)),
    "coded": [np.float32(1), "a"],
    "null": None,
}


@pytest.fixture(autouse=True, params=[1, 2])
def version(request, store, spool):
    shutil.copytree(DATA / f"format-{request.param}" / "store", store)
    shutil.copytree(DATA / f"format-{request.param}" / "spool", spool)
    return request.param


def rows(table, *columns):
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True))


def assert_as_recorded(run, version):
    is_first = version == 1
    assert (run.project, run.group, run.user, run.dropped) == (
        "Format 1",
        "kept",
        "ada",
        {} if is_first else {"rewards": 1},
    )
    assert run.config == {"alpha": 0.1, "shape": (2, 3)}
    episodes = run.episodes() if is_first else run.episodes(stream=["single", "vector", "agents"])
    assert rows(episodes, "phase", "agent", "team", "total_reward", "length", "outcome", "seed", "win") == [
        ("train", "agent", None, -1.5, 2, "terminated", 7, True),
        ("eval", "agent", None, 5.0, 2, "terminated", None, None),
        ("eval", "agent", None, 6.0, 2, "truncated", None, None),
        ("train", "a", "red", 1.0, 1, "terminated", None, None),
        ("train", '~["b",1]', "blue", -1.0, 1, "terminated", None, None),
    ]

    single = run.rollout(0, "single")
    assert_same(single[1].observations, {"agent": SECOND_OBSERVATION})
    assert_same(single.values("info"), [{"lives": 2, "mixed": 1}, {"mixed": "one", "win": True}])
    assert (single.values("action"), single.values("reward")) == ([1, 0], [0.5, -2.0])
    assert (single.params, single.repeat, single.metrics) == ({"size": (2, 3)}, 1, {"cost": 1.5})

    assert rows(run.steps(stream="vector"), "episode", "t", "lane", "obs", "action", "reward") == [
        (0, 0, 0, 10, 0, 1.0),
        (0, 1, 0, 11, 2, 4.0),
        (1, 0, 1, 20, 1, 2.0),
        (1, 1, 1, 21, 3, 4.0),
    ]
    assert run.rollout(1, "vector").arrays()["next_obs"].tolist() == [21, 22]

    step = run.rollout(0, "agents")[0]
    assert (step.observations, step.actions, step.stage) == ({"a": 1.5, B: 2.5}, {"a": 4, B: 5}, "bid")
    assert_same([tuple(message) for message in step.messages], [("a", B, PAYLOAD)])

    later = [] if is_first else [("later", 14, 1.0)]
    assert rows(run.metrics(), "name", "step", "value") == [("grad/norm", 5, INF), *later, ("loss", 5, 0.25)]
    assert_same(run.qtable("array").table, np.array([[0.5, 1], [2, -3]], np.float32))
    assert_same(run.qtable("mapping").table, {(0, 1): {"left": 0.5, "right": 2}, "end": {"left": -1.0}})
    if not is_first:
        assert_has_what_format_2_adds(run)


def assert_has_what_format_2_adds(run):
    episodes = run.episodes(stream=["timed", "arcade", "settled"])
    assert rows(episodes, "step", "outcome", "total_reward", "raw_reward", "game") == [
        (6, "truncated", 3.0, None, None),
        (9, "truncated", 3.0, None, None),
        (10, "terminated", 1.0, None, 0),
        (11, "terminated", 1.0, 70.0, 0),
        (12, "terminated", 1.0, None, None),
        (14, "terminated", None, None, None),
    ]
    streams = rows(run.scan("streams").read_all(), "name", "autoreset", "transformed")
    assert {("settled", "next_step", False), ("scaled", None, True)} <= set(streams)
    assert run.qtable("later").step == 14


def test_its_parts_and_its_journal_are_read_as_they_are(url, version):
    runs = {run.id: run for run in rollbook.open(url).runs()}
    assert (sorted(runs), runs["parquet"].state) == (["journal", "parquet"], "finished")
    assert_as_recorded(runs["parquet"], version)
    assert_as_recorded(runs["journal"], version)


def test_its_journal_is_recovered_its_spool_is_sent_and_its_tombstone_holds(store, spool, capsys, version):
    assert cli.run(["sync", "--recover", "--json", "--url", str(store)]) == 0
    results = [outcome["result"] for outcome in json.loads(capsys.readouterr().out)]
    assert results == ["recovered", "discarded", *["sent"] * version]
    assert [*store.rglob("*.seg"), *spool.iterdir()] == []
    runs = {run.id: run for run in rollbook.open(store).runs()}
    assert (sorted(runs), runs["spool"].state) == (["journal", "parquet", "spool"], "finished")
    for run in runs.values():
        assert_as_recorded(run, version)
    assert cli.run(["verify", "--json", "--url", str(store)]) == (0 if version == 1 else 1)
    # Each run of format 2 has a reward that could not be kept.
    assert [problem["kind"] for problem in json.loads(capsys.readouterr().out)["problems"]] == ["dropped"] * 3 * (
        version - 1
    )


@pytest.mark.parametrize("version", [1], indirect=True)
def test_a_run_of_format_1_goes_on_from_where_it_stood(store):
    with rollbook.init("Format 1", id="parquet", url=store) as run:
        recorder = run.recorder(name="later")
        recorder.reset(0)
        recorder.step(0, 0, 1.0, True)
    stored = rollbook.open(store).run("parquet")
    before = rollbook.open(DATA / "format-1" / "store").run("parquet").episodes()
    assert rows(stored.episodes(), "step", "game") == [*rows(before, "step", "game"), (4, None)]
    assert [row["transformed"] for row in stored.scan("streams").read_all().to_pylist()] == [None] * 3 + [False]


@pytest.mark.parametrize("version", [1], indirect=True)
def test_a_column_that_a_part_lacks_can_be_a_filter_without_being_read(store):
    run = rollbook.open(store).run("parquet")
    assert run.episodes(columns=["length"], game=0).num_rows == 0
    assert run.episodes(columns=["length"], game=None) == run.episodes(columns=["length"])

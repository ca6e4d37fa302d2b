"""`run.log` with arrays of steps, with vectors, and with summaries."""

import sys
from collections import namedtuple

import numpy as np
import pytest

import rollbook


def logged(url):
    by_name = {}
    for row in rollbook.open(url).runs()[0].metrics().to_pylist():
        by_name.setdefault(row["name"], []).append((row["step"], row["value"]))
    return by_name


def test_arrays_have_a_value_for_each_step_and_are_copied_at_the_call(url):
    steps, loss, heads = np.array([10, 20, 30]), np.array([0.5, 0.25, 0.125]), np.arange(6.0).reshape(3, 2)
    with rollbook.init(url=url, strict=True) as run:
        run.log({"loss": loss, "q": {"head": heads}, "won": [True, False, True], "column": loss[:, None]}, step=steps)
        run.log({"loss": 2.0}, step=40)
        steps[:], loss[:], heads[:] = 0, 0, 0
    assert logged(url) == {
        "loss": [(10, 0.5), (20, 0.25), (30, 0.125), (40, 2.0)],
        "column": [(10, 0.5), (20, 0.25), (30, 0.125)],
        "q/head/0": [(10, 0), (20, 2), (30, 4)],
        "q/head/1": [(10, 1), (20, 3), (30, 5)],
        "won": [(10, 1), (20, 0), (30, 1)],
    }


@pytest.mark.parametrize(
    ("steps", "stored"),
    [
        (range(3), [0, 1, 2]),
        (np.float32([0.5, 1.5, 2.4]), [1, 2, 2]),
        (np.uint64([2**60 + 1]), [2**60 + 1]),
        (np.arange(0), []),
    ],
)
def test_an_array_of_steps_is_rounded_as_single_steps_are(store, steps, stored):
    with rollbook.init(url=store, strict=True) as run:
        run.log({"x": np.ones(len(steps))}, step=steps)
    assert [step for step, _ in logged(store).get("x", [])] == stored


def test_a_vector_beside_one_step_or_none_has_a_name_for_each_entry(store):
    with rollbook.init(url=store, strict=True) as run:
        run.log({"wide": np.arange(64)}, step=7)
        run.log({"pair": [1, 2]})
        run.log({"pair": (3, 4)})
        run.log({"pair": [[5, 6]], "one": 1.0}, step=np.array([9]))
    assert logged(store) == {f"wide/{index}": [(7, index)] for index in range(64)} | {
        "pair/0": [(0, 1), (1, 3), (9, 5)],
        "pair/1": [(0, 2), (1, 4), (9, 6)],
        "one": [(9, 1)],
    }


def test_a_summary_and_a_named_tuple_log_their_fields(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(1, agents=["a"], teams={"red": ["a"]})
        recorder.step(None, None, [[3.0]], [True], info=[{"win": True}])
        summary = recorder.summary()
        run.log(summary)
        run.log({"again": summary, "empty": recorder.summary(), "loss": namedtuple("Loss", "actor critic")(1, 2)})
    fields = {"episodes": 1, "reward": 3, "length": 1, "info/win": 1, "teams/red/reward": 3, "teams/red/win_rate": 1}
    expected = fields | {f"again/{name}": value for name, value in fields.items()}
    expected |= {"empty/episodes": 0, "loss/actor": 1, "loss/critic": 2}
    assert logged(store) == {name: [(1, value)] for name, value in expected.items()}


@pytest.mark.parametrize(
    ("bad", "step", "cause"),
    [
        (np.ones(65), 1, "65 numbers, and a vector may have 64"),
        (np.ones((2, 3)), None, r"shape \(2, 3\), and one step takes"),
        (np.ones(3), [1, 2], r"shape \(3,\), and step has the length 2"),
        (1.0, [1, 2], "is one number, and step has the length 2"),
        (np.ones((2, 65)), [1, 2], r"shape \(2, 65\), and each step takes"),
        (np.ones((2, 2, 2)), [1, 2], r"shape \(2, 2, 2\), and each step takes"),
        (np.array([1j, 2]), [1, 2], "more than real numbers"),
        ([1, None], [1, 2], "more than real numbers"),
        ([[1], [2, 3]], [1, 2], "cannot be read as an array"),
        (np.ma.array([1, 2], mask=[False, True]), [1, 2], "masked"),
    ],
)
def test_an_array_that_does_not_fit_is_counted_with_its_cause_and_the_others_are_kept(store, bad, step, cause):
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match=f"'bad' was not.*{cause}"):
        run.log({"bad": bad, "good": np.ones(np.shape(step))}, step)
    assert list(logged(store)) == ["good"]
    assert rollbook.open(store).run(run.id).dropped == {"metrics": 1}


@pytest.mark.parametrize("steps", [[1, np.nan], [1, 2**62], ["1", "2"], np.ones((2, 2))])
def test_bad_steps_lose_the_call(store, steps):
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="not recorded, because step"):
        run.log({"x": [1, 2]}, steps)
    assert logged(store) == {}


def test_a_long_array_takes_no_python_work_for_each_value(store):
    values, lines = np.random.default_rng(0).random((150_000, 2)), []

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    with rollbook.init(url=store, strict=True) as run:
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            run.log({"x": values}, step=np.arange(len(values)))
        finally:
            sys.settrace(earlier)
    assert len(lines) < 2_000
    stored = rollbook.open(store).run(run.id).metrics(name="x/1")
    assert np.array_equal(stored["value"], values[:, 1]) and np.array_equal(stored["step"], np.arange(len(values)))

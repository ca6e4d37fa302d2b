"""Recorders with wrong options, bad values, many threads, and nowhere to write."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollbook


class Hostile:
    """Fails however it is looked at."""

    def _fail(self, *arguments, **options):
        raise KeyError("no")

    __bool__ = __float__ = __array__ = item = _fail


@pytest.mark.parametrize("make", ["recorder", "vector_recorder", "agent_recorder"])
@pytest.mark.parametrize(
    ("options", "error", "remedy"),
    [
        ({"sampel": 0.5}, TypeError, "did you mean 'sample'"),
        ({"colour": 1}, TypeError, "the options are name, phase"),
        ({"sample": 10}, ValueError, "pass 0 to 1"),
        ({"sample": float("nan")}, ValueError, "pass 0 to 1"),
        ({"sample_by": "step"}, ValueError, "'episode', 'life'"),
        ({"phase": 1}, TypeError, "pass a string"),
        ({"obs": "no"}, TypeError, "True or False"),
        ({"info": "cost"}, TypeError, "a list of keys"),
        ({"info": [["cost"]]}, TypeError, "a list of keys"),
        ({"teams": ["red"]}, TypeError, "map each team's name to its agents"),
        ({"teams": {"red": "r1"}}, TypeError, "a list of agent ids"),
        ({"teams": {"red": [1], "blue": [1]}}, ValueError, "put it in one"),
        ({"teams": {1: ["a"], "1": ["b"]}}, ValueError, "rename one"),
        ({"episodes_per_lane": 0}, ValueError, "from 1"),
        ({"episodes_per_lane": [1, 1, 1]}, ValueError, "one for each"),
    ],
)
def test_a_wrong_option_raises_at_once_with_the_remedy(make, options, error, remedy):
    with rollbook.init(mode="disabled") as run, pytest.raises(error, match=remedy):
        getattr(run, make)(*[2] * (make == "vector_recorder"), **options)


@pytest.mark.parametrize(
    ("arguments", "error", "remedy"),
    [
        ({"lanes": 0}, ValueError, "from 1"),
        ({"agents": 3}, TypeError, r"list\(range\(n\)\)"),
        ({"agents": ["a", "a"]}, ValueError, "none twice"),
        ({"autoreset": True}, ValueError, "'same_step', 'next_step', 'disabled'"),
        ({"agents": ["a", "b"], "teams": {"red": ["a"]}, "team_rewards": True}, ValueError, "put 'b' in teams="),
    ],
)
def test_a_wrong_vector_layout_raises_at_once_with_the_remedy(arguments, error, remedy):
    with rollbook.init(mode="disabled") as run, pytest.raises(error, match=remedy):
        run.vector_recorder(**{"lanes": 2} | arguments)


ROW = {"action": 1, "obs": 2, "reward": 3.0, "terminated": False, "truncated": False, "info": {"k": 4}}
BAD_VALUES = [
    ("single", "reward", "much"),
    ("single", "reward", np.zeros((2, 2))),
    ("single", "reward", Hostile()),
    ("single", "terminated", np.ones(2)),
    ("single", "truncated", Hostile()),
    ("single", "info", [1]),
    ("vector", "action", np.zeros(3)),
    ("vector", "obs", [1, 2, 3]),
    ("vector", "reward", np.zeros((2, 2, 2))),
    ("vector", "reward", Hostile()),
    ("vector", "terminated", np.ones(3)),
    ("vector", "info", [{}]),
    ("vector", "info", np.array(3)),
    ("vector", "active", [True]),
    ("agents", "action", 1),
    ("agents", "reward", {"a": "much"}),
    ("agents", "terminated", {"a": np.ones(2)}),
    ("agents", "info", {"a": 3}),
    ("agents", "messages", [("a", "b")]),
]


def started(run, kind):
    """A recorder that has been reset, and the arguments of a good step."""
    if kind == "agents":
        recorder, step = run.agent_recorder(), {name: {"a": value} for name, value in ROW.items()}
    else:
        recorder, step = run.recorder() if kind == "single" else run.vector_recorder(2), ROW
    recorder.reset(step["obs"])
    return recorder, step


@pytest.mark.parametrize(("kind", "name", "bad"), BAD_VALUES)
def test_a_bad_value_costs_one_warning_and_only_that_value(store, kind, name, bad):
    with pytest.warns(rollbook.RollbookWarning) as warned, rollbook.init(url=store) as run:
        recorder, step = started(run, kind)
        for change in ({name: bad}, {name: bad}, {}, {}):
            recorder.step(**step | change)
    stored = rollbook.open(store).run(run.id)
    spoilt = ROW | ({name: None} if ROW.get(name) else {})
    expected = [ROW, spoilt, spoilt, ROW] if name == "obs" else [spoilt, spoilt, ROW, ROW]
    assert stored.steps(columns=list(ROW), lane=0).to_pylist() == expected
    assert [warning.category for warning in warned].count(rollbook.RollbookWarning) == 1
    assert sum(stored.dropped.values()) == 2


@pytest.mark.parametrize(("kind", "name", "bad"), BAD_VALUES)
def test_a_strict_run_raises_at_the_call_with_a_bad_value(kind, name, bad):
    with rollbook.init(mode="disabled", strict=True) as run:
        recorder, step = started(run, kind)
        with pytest.raises(rollbook.RollbookError):
            recorder.step(**step | {name: bad})


def test_a_block_of_another_length_costs_only_itself(store):
    with pytest.warns(rollbook.RollbookWarning, match="3 steps"), rollbook.init(url=store) as run:
        ones = np.ones((2, 1))
        run.vector_recorder(1).extend(ones, ones, np.ones((3, 1)), ones == 0, last_obs=ones[0])
    rows = rollbook.open(store).run(run.id).steps(columns=["obs", "action", "reward"])
    assert rows.to_pylist() == [{"obs": 1.0, "action": 1.0, "reward": None}] * 2


def test_a_bad_seed_or_annotation_costs_only_itself(store):
    with pytest.warns(rollbook.RollbookWarning), rollbook.init(url=store) as run:
        recorder = run.vector_recorder(1)
        recorder.reset([5], seed=-1)
        recorder.annotate(params={"a": 1}, repeat="first", win=Hostile())
        recorder.annotate(params={"b": 2}, lane=1)
        recorder.step(0, [6], 1.0, True)
    stored = rollbook.open(store).run(run.id)
    rollout = stored.rollout(0)
    assert (rollout.seed, rollout.params, rollout.repeat, len(rollout)) == (None, {"a": 1}, None, 1)
    assert stored.dropped == {"annotations": 3, "seeds": 1}


def test_a_teams_function_that_raises_costs_only_the_team(store):
    with pytest.warns(rollbook.RollbookWarning, match="has no team"), rollbook.init(url=store) as run:
        run.agent_recorder(teams={"a": "red"}.__getitem__).step({"a": 0, "b": 0}, {}, {}, True)
    assert rollbook.open(store).run(run.id).episodes()["team"].to_pylist() == ["red", None]


def test_many_threads_with_a_recorder_each_lose_no_step_and_no_tick(store):
    def play(number):
        recorder = run.vector_recorder(1, name=f"t{number}") if number % 2 else run.recorder(name=f"t{number}")
        extra, episodes = {"active": [True]} if number % 2 else {}, 0
        for step in range(1000):
            if step % 10 == 0:
                recorder.reset(number)
            recorder.step(step, number, 1.0, step % 10 == 9, **extra)
            episodes += recorder.summary().episodes if step % 333 == 0 else 0
        return episodes

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with rollbook.init(url=store, strict=True) as run, ThreadPoolExecutor(6) as pool:
            assert list(pool.map(play, range(6))) == [100] * 6
    finally:
        sys.setswitchinterval(interval)
    assert run.step == 6000
    for number in range(6):
        steps = rollbook.open(store).run(run.id).steps(stream=f"t{number}")
        assert steps["action"].to_pylist() == list(range(1000))
        assert set(steps["obs"].to_pylist()) == {number}


@pytest.mark.parametrize("kind", ["single", "vector", "agents"])
def test_disabled_mode_answers_every_call_and_writes_nothing(tmp_path, kind):
    with rollbook.init(mode="disabled") as run:
        options, step = {"episodes_per_lane": 1}, ROW | {"terminated": True}
        if kind == "agents":
            recorder, step = run.agent_recorder(**options), {name: {"a": value} for name, value in step.items()}
        else:
            recorder = run.recorder(**options) if kind == "single" else run.vector_recorder(1, **options)
        recorder.reset(step["obs"], seed=1)
        assert not recorder.done
        recorder.step(**step)
        recorder.annotate(params={"a": 1}, ended=True)
        assert recorder.done
        assert recorder.summary() == rollbook.Summary(1, 3.0, 1.0, {"k": 4.0}, {})
        recorder.close()
        run.log({"loss": 1})
        run.save_qtable(np.zeros((2, 2)))
        assert run.flush()
        assert run.step == 1
    assert list(tmp_path.iterdir()) == []


def growth(record, calls):
    """The bytes that a second lot of `calls` adds to what is held, and the most that was held at once."""
    tracemalloc.start()
    try:
        held = []
        for _ in range(2):
            for _ in range(calls):
                record()
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        return held[1] - held[0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("carrier", ["observation", "message"])
def test_disabled_mode_holds_few_of_its_steps_at_once(carrier):
    frame = np.zeros(100_000, np.uint8)
    with rollbook.init(mode="disabled") as run:
        single, agents = run.recorder(), run.agent_recorder()
        calls = {
            "observation": lambda: single.step(0, frame, 0.0, False),
            "message": lambda: agents.step({"a": 0}, {}, {}, False, messages=[("a", "b", frame)]),
        }
        _, peak = growth(calls[carrier], 300)
    assert peak < 200 * frame.nbytes


def test_annotated_wins_are_not_held_for_ever():
    def episodes():
        recorder.step(None, None, 0.0, True)
        recorder.annotate(win=True, ended=True)
        recorder.summary()

    with rollbook.init(mode="disabled") as run:
        recorder = run.vector_recorder(100)
        added, _ = growth(episodes, 15)
    assert added < 100_000

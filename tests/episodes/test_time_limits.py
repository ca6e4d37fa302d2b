"""A loop's own time limit is a truncation."""

import numpy as np
import pytest
from gymnasium import wrappers

import rollbook
from support.taps import Counting, play, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")

KINDS = pytest.mark.parametrize("kind", ["single", "vector", "agents"])


def recorder_of(run, kind, **options):
    """A recorder, and what plays one episode of some length on it."""
    if kind == "vector":
        recorder = run.vector_recorder(1, **options)
    else:
        recorder = (run.recorder if kind == "single" else run.agent_recorder)(**options)

    def given(value):
        return {"a": value} if kind == "agents" else value

    def episode(length, terminates=False):
        recorder.reset(given(0), **({"mask": [True]} if kind == "vector" else {}))
        for t in range(1, length + 1):
            recorder.step(given(0), given(t), given(1.0), given(terminates and t == length))

    return recorder, episode


def column(store, name):
    return stored(store).episodes()[name].to_pylist()


@KINDS
@pytest.mark.parametrize("flushes", [False, True])
def test_every_episode_that_is_cut_at_the_limit_is_truncated_and_counted(store, kind, flushes):
    with rollbook.init(url=store, strict=True) as run:
        recorder, episode = recorder_of(run, kind)
        for length, terminates in [(7, False), (4, True), (2, False), (7, False), (7, False)]:
            episode(length, terminates)
            assert not flushes or run.flush()
        summary = recorder.summary()
    assert column(store, "outcome") == ["truncated", "terminated", "interrupted", "truncated", "truncated"]
    assert (summary.episodes, summary.reward) == (3, 6.0)
    assert not any(stored(store).steps()["truncated"].to_pylist())


@KINDS
@pytest.mark.parametrize("lengths", [[7, 7], [9, 7, 7, 7], [5, 6, 7, 3]], ids=str)
def test_one_cut_or_a_longer_episode_makes_no_limit(store, kind, lengths):
    with rollbook.init(url=store, strict=True) as run:
        _, episode = recorder_of(run, kind)
        for length in lengths:
            episode(length)
    assert set(column(store, "outcome")) == {"interrupted"}


@KINDS
def test_truncated_episodes_meet_a_quota(store, kind):
    with rollbook.init(url=store, strict=True) as run:
        recorder, episode = recorder_of(run, kind, episodes_per_lane=3)
        done = [episode(7) or recorder.done for _ in range(5)]
    assert done == [False, False, False, True, True]  # the next reset is what cuts an episode
    assert column(store, "outcome") == ["truncated"] * 3


def test_a_longer_episode_that_is_open_in_another_lane_makes_no_limit(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(2)
        for t in range(1, 13):
            recorder.step(0, t, 1.0, False)
            if t % 3 == 0:
                recorder.reset(0, mask=np.array([True, False]))
    assert set(column(store, "outcome")) == {"interrupted"}


@pytest.mark.parametrize(
    ("around", "score"),
    [
        (lambda env: env, None),
        (wrappers.RecordEpisodeStatistics, 28),
        (lambda env: wrappers.ClipReward(wrappers.RecordEpisodeStatistics(env), 0, 1), 28),
    ],
    ids=["bare", "monitored", "clipped above a monitor"],
)
def test_a_time_limit_around_the_wrapper_keeps_each_episodes_score(store, around, score):
    with rollbook.init(url=store, strict=True) as run:
        env = wrappers.TimeLimit(run.wrap(around(Counting(100))), 7)
        play(env, 21)
        assert rollbook.recorder_of(env).summary().reward == 28
    assert (column(store, "outcome"), column(store, "raw_reward")) == (["truncated"] * 3, [score] * 3)


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize(
    ("lengths", "outcomes"), [([5, 9], ["interrupted"] * 6), ([5, 5, 5], ["truncated"] * 9)], ids=["once", "twice"]
)
def test_one_reset_of_many_lanes_shows_no_limit_and_a_second_does(store, flushes, lengths, outcomes):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(3)
        for length in lengths:
            recorder.reset(0)
            assert not flushes or run.flush()
            for t in range(length):
                recorder.step(0, t, 1.0, False)
    assert column(store, "outcome") == outcomes


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("kind", ["single", "vector", "agents"])
def test_an_evaluation_that_the_next_one_cuts_lies_where_it_ran(store, kind, flushes):
    with rollbook.init(url=store) as run:
        make = {"single": run.recorder, "agents": run.agent_recorder}.get(kind, lambda **o: run.vector_recorder(1, **o))
        training, evaluation, value = run.recorder(), make(phase="eval"), {"a": 1} if kind == "agents" else 1
        for _ in range(3):
            for t in range(10):
                training.step(0, 0, 0, t == 9)
            evaluation.reset(value)
            for _ in range(4):
                evaluation.step(value, value, value, False)
            if flushes:
                run.flush()
    episodes = rollbook.open(store).run(run.id).episodes(phase="eval", columns=["step", "outcome"])
    assert episodes.to_pylist() == [{"step": step, "outcome": "truncated"} for step in (10, 20, 30)]

"""What the metrics say of runs that diverge, fail, are killed and are resumed. The clock is the test's."""

import itertools
import math
import random

import pytest
from prometheus_client import CollectorRegistry

from rollbook._protocol.batches import decode_batch
from rollbook.v1 import service_pb2
from rollbook_service.server import Settings, serving_in_thread
from rollbook_service.server.monitoring import Monitor
from support import raw_client as raw
from support.episode_rows import many_episodes
from support.processes import eventually


class Watched:
    def __init__(self):
        self.now = 0.0
        self._registry = CollectorRegistry()
        self._monitor = Monitor(self._registry, lambda: self.now)

    def send(self, id="w1", run="r1", parent="", resume_step=None, **fields):
        batch = service_pb2.Batch(**fields)
        writer = raw.writer(id, run=run, parent=parent, resume_step=resume_step)
        self._monitor.stored(writer, batch.status, list(decode_batch(batch)))

    def value(self, name):
        return self._registry.get_sample_value(f"rollbook_run_{name}", {"project": "raw", "run": "r1"})

    def incidents(self):
        (family,) = (one for one in self._registry.collect() if one.name == "rollbook_incident_timestamp_seconds")
        return {(sample.labels["run"], sample.labels["kind"]): sample.value for sample in family.samples}


@pytest.fixture
def watched():
    return Watched()


@pytest.mark.parametrize(
    "content",
    [{"steps": [raw.steps([math.nan])]}, {"metrics": [raw.metrics(math.inf)]}, {"episodes": [raw.episodes(math.nan)]}],
    ids=["reward", "logged value", "episode without its steps"],
)
def test_a_run_that_diverges_and_dies_between_scrapes_is_seen_for_an_hour(watched, content):
    watched.now = 5
    watched.send(**content, status={"end": "END_FAILED"})
    watched.now = 3600
    assert watched.value("steps_total") is None
    assert watched.incidents() == {("r1", "nonfinite"): 5, ("r1", "failed"): 5}
    watched.now = 3606
    assert watched.incidents() == {}


@pytest.mark.parametrize(
    ("parent", "end", "kinds"),
    [
        ("", "END_FINISHED", []),
        ("", "END_LOST", ["lost"]),
        ("", "END_EXITED", ["exited"]),
        ("w0", "END_FAILED", []),
        ("w0", "END_LOST", ["dropped"]),
    ],
)
def test_the_end_of_a_writer_is_the_incident_that_a_reader_would_show(watched, parent, end, kinds):
    watched.send(parent=parent, steps=[raw.steps()], episodes=[raw.episodes()], status={"end": end})
    assert [kind for _, kind in watched.incidents()] == kinds


def test_drops_are_an_incident_when_they_happen_and_not_when_a_new_server_hears_of_them(watched):
    watched.send(run="new", steps=[raw.steps()], status={"steps": 3, "dropped": {"metrics": 1}})
    watched.send(steps=[raw.steps()], status={"steps": 900, "dropped": {"metrics": 4}})
    watched.now = 15
    watched.send(status={"steps": 900, "dropped": {"metrics": 4}})
    assert watched.incidents() == {("new", "dropped"): 0}
    watched.send(status={"steps": 900, "dropped": {"metrics": 5}})
    assert watched.incidents() == {("new", "dropped"): 0, ("r1", "dropped"): 15}


def test_the_newest_incidents_are_kept_when_there_are_too_many(watched):
    for number in range(1100):
        watched.send(run=str(number), status={"end": "END_FAILED"})
    assert {run for run, _ in watched.incidents()} == set(map(str, range(100, 1100)))


@pytest.mark.parametrize(
    ("writers", "stays"),
    [
        ([("w1", "", None)], True),
        ([("w1", "", None), ("w2", "w1", "END_FINISHED")], True),
        ([("w1", "", None), ("w2", "", "END_FINISHED")], False),
        ([("w2", "w1", None), ("w1", "", "END_FINISHED")], False),
        ([("w2", "w1", None)], False),
    ],
    ids=["killed", "outlived by a worker", "resumed to its end", "a killed worker", "a worker on another replica"],
)
def test_a_silent_run_keeps_its_series_only_if_it_is_lost(watched, writers, stays):
    for id, parent, end in writers:
        watched.send(id, parent=parent, status={"end": end})
    watched.now = 59
    assert watched.value("last_seen_timestamp_seconds") == 0
    watched.now = 3000
    assert watched.value("last_seen_timestamp_seconds") == (0 if stays else None)


def test_a_learners_failure_stays_the_latest_news_beside_an_evaluator_until_it_is_resumed(watched):
    watched.send("evaluator")
    watched.send("learner", status={"clock": 10, "end": "END_FAILED"})
    for watched.now, id in ((15, "evaluator"), (30, "another")):
        watched.send(id)
        assert watched.incidents() == {("r1", "failed"): watched.value("last_seen_timestamp_seconds")}
    watched.now = 40
    watched.send("of a checkpoint", resume_step=5, status={"clock": 5, "episodes": 1, "trained_at_micros": 0})
    watched.now = 45
    watched.send("again", resume_step=10)
    assert (watched.incidents(), watched.value("last_seen_timestamp_seconds")) == ({("r1", "failed"): 40}, 45)


@pytest.mark.parametrize("evaluator_begins", ["beside it", "after it"])
def test_a_killed_learner_keeps_its_series_though_an_evaluator_ends_cleanly(watched, evaluator_begins):
    if evaluator_begins == "beside it":
        watched.send("evaluator")
    watched.send("learner", status={"clock": 10})
    watched.send("evaluator", status={"end": "END_FINISHED"})
    watched.now = 3000
    assert watched.value("last_seen_timestamp_seconds") == 0


def test_a_worker_that_falls_silent_is_one_drop_even_if_sync_ends_it_later(watched):
    watched.send("worker", parent="w1")
    watched.now = 61
    watched.send()
    assert watched.value("dropped_total") == 1
    assert watched.incidents() == {("r1", "dropped"): 61}
    watched.send("worker", parent="w1", status={"end": "END_LOST"})
    assert watched.value("dropped_total") == 1


def test_workers_that_are_cut_off_with_their_whole_run_are_no_drop(watched):
    watched.send()
    watched.send("worker", parent="w1")
    watched.now = 61
    assert (watched.value("dropped_total"), watched.incidents()) == (0, {})


def test_an_episode_without_a_total_is_no_score_and_no_incident(watched):
    unknown, some = raw.episodes(), many_episodes([0.0, 8.0], numbers=[1, 2])
    unknown.ClearField("total_reward")
    some.total_reward.CopyFrom(raw.numbers("float64", [8.0], present=b"\2"))
    watched.send(episodes=[unknown])
    assert (watched.value("episodes_total"), watched.value("score")) == (1, None)
    watched.send(episodes=[some])
    assert (watched.value("score"), watched.incidents()) == (pytest.approx(8), {})


@pytest.mark.parametrize("known", ["at once", "later"])
def test_a_transformed_reward_is_no_score(watched, known):
    stream = {"id": raw.STREAM, "name": "env", "phase": "train", "lanes": 1, "sample": 1}
    game = raw.episodes(2.0)
    game.raw_reward.CopyFrom(raw.numbers("float64", [12.0]))  # the sum over its lives, for want of a raw one
    watched.send(streams=[stream | {"transformed": known == "at once"}], episodes=[game])
    if known == "later":
        watched.send(amendments=[{"stream": raw.STREAM, "transformed": True}], episodes=[game])
    assert watched.value("score") is None
    assert watched.value("transformed_reward") == pytest.approx(12)


@pytest.mark.parametrize("transformed", ["never", "at once", "later"])
def test_a_restarted_server_knows_which_streams_have_a_transformed_reward(store, transformed):
    settings, stream = Settings(store, port=0, http_port=0), raw.stream()
    stream.transformed = transformed == "at once"
    with serving_in_thread(settings) as server, raw.Call(server.url) as call:
        amendments = [{"stream": raw.STREAM, "transformed": True}] * (transformed == "later")
        assert not call.send(streams=[stream], amendments=amendments)
    right, wrong = ("score", "transformed_reward")[:: 1 if transformed == "never" else -1]
    with serving_in_thread(settings) as server, raw.Call(server.url) as call:

        def figure_after_an_episode():
            assert not call.send(episodes=[raw.episodes(7.0, episode=next(episodes))])
            series = raw.scrape(server.http_url)
            assert (f"rollbook_run_{wrong}", "raw", "r1") not in series
            return series.get((f"rollbook_run_{right}", "raw", "r1"))

        episodes = itertools.count()
        assert eventually(figure_after_an_episode) == pytest.approx(7)


def test_a_game_is_scored_at_its_end_and_not_by_its_lives(watched):
    first, last = raw.episodes(3.0), raw.episodes(2.0, episode=1)
    for life in (first, last):
        life.game.CopyFrom(raw.numbers("int64", [0]))
    last.raw_reward.CopyFrom(raw.numbers("float64", [210.0]))
    watched.send(episodes=[first])
    assert watched.value("score") is None
    watched.send(episodes=[last])
    assert watched.value("score") == pytest.approx(210)


def test_the_deviation_is_that_of_the_episodes_in_the_score_once_there_are_enough(watched):
    generator = random.Random(0)
    scores = [generator.gauss(-1e9, 30) for _ in range(60)]
    for score in scores:
        assert watched.value("score_stddev") is None
        watched.send(episodes=[raw.episodes(score)])
    weights = [0.95**59] + [0.05 * 0.95**age for age in reversed(range(59))]
    mean = math.fsum(weight * score for weight, score in zip(weights, scores, strict=True))
    variance = math.fsum(weight * (score - mean) ** 2 for weight, score in zip(weights, scores, strict=True))
    assert watched.value("score") == pytest.approx(mean, abs=1e-3)
    assert watched.value("score_stddev") == pytest.approx(math.sqrt(variance), rel=1e-4)


def test_a_team_counts_as_one_episode_with_the_mean_of_its_agents(watched):
    watched.send(episodes=[raw.episodes(0.0)])
    watched.send(episodes=[many_episodes([10.0, 30.0, math.nan, 20.0], numbers=[1] * 4)])
    assert watched.value("score") == pytest.approx(0.05 * 20)


@pytest.mark.filterwarnings("error")
def test_scores_whose_squares_overflow_break_nothing(watched):
    for score in [1.0] * 60 + [1e308, -1e308, 1.0]:
        watched.send(episodes=[raw.episodes(score)])
    assert math.isfinite(watched.value("score"))
    assert watched.value("score_stddev") != math.inf

"""`curves(x="time")` counts the seconds in which a run trained, and no others."""

import time

import rollbook
from rollbook.analysis import curves, plot
from rollbook.v1 import runs_pb2
from support import raw_client
from support.scores import columns, play


def send(url, id, began, values, phase="train", ahead=0, **more):
    """A writer that logs `x` at each `(second, step, value)`, and ends an episode there unless `phase` is None.

    It calls `init` at `began`, and wraps its env a second later. Its host's time is `ahead` seconds ahead.
    """

    def micros(second):
        return raw_client.NOW + (second + ahead) * 10**6

    def column(number):
        return raw_client.numbers("int64", [number])

    stream, episodes, metrics = raw_client.stream(f"env.{id}.0"), [], []
    stream.phase, stream.created_at_micros = phase or "", micros(began + 1)
    for number, (second, step, value) in enumerate(values):
        episodes.append(episode := raw_client.episodes(value, 1, number))
        episode.stream, episode.phase = stream.id, stream.phase
        episode.step.CopyFrom(column(step))
        episode.ended_at.CopyFrom(column(micros(second)))
        metrics.append(raw_client.metrics(value, step, "x"))
        metrics[-1].time.CopyFrom(column(micros(second)))
    writer = raw_client.writer(id, skew_micros=-ahead * 10**6, **more)
    writer.started_at_micros = micros(began)
    status = runs_pb2.WriterStatus(time_micros=micros(values[-1][0]), clock=values[-1][1], end=runs_pb2.END_FINISHED)
    with raw_client.Call(url, writer) as call:
        played = {"streams": [stream], "episodes": episodes} if phase else {}
        assert not call.send(metrics=metrics, status=status, **played)


def along_time(url, seconds, **arguments):
    """In bins of a second, if the last value lies at `seconds`."""
    return columns(curves(rollbook.open(url).runs(), x="time", bins=seconds, **arguments), "time", "value")


def test_downtime_and_superseded_work_do_not_count_on_any_host(server):
    send(server.url, "first", 0, [(3, 10, 1), (6, 20, 2), (50, 30, -1)], ahead=3600)
    send(server.url, "second", 1000, [(1005, 30, 3)], resume_step=20, ahead=-60)
    send(server.url, "third", 2000, [(2002, 40, 4)])
    expected = [(2, 1), (5, 2), (9, 3), (10, 4)]
    assert along_time(server.url, 10) == along_time(server.url, 10, metric="x") == expected
    assert along_time(server.url, 10, metric="team:win_rate") == [(second, 0) for second, _ in expected]


def test_ranks_and_workers_that_overlap_count_once(server, store):
    send(server.url, "rank0", 0, [(3, 10, 1), (7, 30, 3)])
    send(server.url, "rank1", 2, [(5, 20, 2), (9, 40, 4)])
    # Its `init` was idle until then, and had not ended.
    send(server.url, "worker", 15, [(21, 50, 5)], parent="rank1")
    assert along_time(store, 20) == [(2, 1), (4, 2), (6, 3), (8, 4), (20, 5)]


def test_a_later_evaluator_lies_where_training_reached_its_step(server):
    send(server.url, "learner", 0, [(3, 10, 0), (11, 30, 0)])
    send(server.url, "evaluator", 500, [(510, 10, 1), (520, 20, 2), (530, 30, 3)], phase="eval")
    assert along_time(server.url, 10, phase="eval") == [(2, 1), (6, 2), (10, 3)]


def test_a_run_without_an_env_counts_from_init_or_from_an_older_value(server):
    send(server.url, "imported", 900, [(0, 1, 1), (4, 2, 2)], phase=None)
    send(server.url, "offline", 1000, [(1003, 3, 3)], phase=None, ahead=60)
    assert along_time(server.url, 7, metric="x") == [(1, 1), (4, 2), (7, 3)]


def test_a_real_run_takes_as_long_as_a_stopwatch_says(store, require_module):
    require_module("matplotlib")
    watched = 0
    for attempt in range(2):
        with rollbook.init(url=store, id="run") as run:
            began = time.monotonic()
            play(run.recorder(), 1, 0)
            time.sleep(0.1)
            run.log({"x": attempt})
            watched += time.monotonic() - began
        time.sleep(0.1)
    table = curves(rollbook.open(store).runs(), metric="x", x="time", bins=1)
    assert 0.2 <= table["time"][0].as_py() <= watched + 0.01
    (panel,) = plot(table, "time.svg").axes
    assert panel.get_xlabel() == "seconds of training"
    assert panel.lines[0].get_xydata().tolist() == [[table["time"][0].as_py(), 0.5]]

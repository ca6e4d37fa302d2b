"""`verify` names the rows that a client left out, and the workers that vanished."""

import json
import shutil

import numpy as np
import pytest

import rollbook
from rollbook.v1 import runs_pb2
from support import raw_client as raw

STREAMS = raw.whole_batch().streams


@pytest.fixture
def details(command):
    def find(url):
        status, out, _ = command("verify", "--url", url, "--json")
        found = [problem["detail"] for problem in json.loads(out)["problems"]]
        assert status == bool(found)
        return found

    return find


def edit_record(store, change):
    (path,) = store.glob("*/_writers/*/*.json")
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def unflagged(episode):
    steps = raw.steps(episode=episode)
    steps.terminated.CopyFrom(raw.numbers("bool", [False] * 3))
    return steps


def test_steps_that_end_without_a_row_of_episodes_are_named_once_no_more_can_come(server, details):
    with raw.Call(server.url) as call:
        steps = [raw.steps(), raw.steps(episode=1), unflagged(2), unflagged(3)]
        assert not call.send(streams=STREAMS, steps=steps, episodes=[raw.episodes()])
        assert details(server.url) == []
        call.finish()
    (detail,) = details(server.url)
    assert "no row of episodes" in detail
    assert detail.endswith(f"2, such as agent in episode 1 of {raw.STREAM}; agent in episode 2 of {raw.STREAM}")


def test_rows_of_a_stream_that_was_never_declared_are_named(server, store, details):
    with raw.Call(server.url) as call:
        assert not call.send(streams=STREAMS, steps=[raw.steps()], episodes=[raw.episodes()])
        call.finish()
    # As format 1 stored them. A server now refuses such rows.
    shutil.rmtree(store / "raw/streams")
    edit_record(store, lambda record: record.update(parts=[p for p in record["parts"] if p["table"] != "streams"]))
    (detail,) = details(store)
    assert f"no row of streams for '{raw.STREAM}', which rows of steps, episodes name" in detail


def test_a_total_that_is_left_out_and_a_wrong_count_at_an_exit_are_found(server, details):
    episodes = raw.episodes()
    episodes.ClearField("total_reward")
    exited = runs_pb2.WriterStatus(time_micros=raw.NOW, end=runs_pb2.END_EXITED, steps=5)
    with raw.Call(server.url) as call:
        assert not call.send(streams=STREAMS, steps=[raw.steps()], episodes=[episodes], status=exited)
    count, total = details(server.url)
    assert "sent 5 rows of steps" in count and "have no total_reward" in total


@pytest.mark.parametrize("is_worker", [False, True])
def test_a_vanished_worker_is_reported_and_an_agent_that_waits_for_its_lane_is_not(store, details, is_worker):
    with rollbook.init(url=store) as run:
        recorder = run.vector_recorder(1, agents=["a", "b"], autoreset="same_step")
        recorder.reset(np.zeros((1, 2)))
        recorder.step(np.zeros((1, 2)), np.zeros((1, 2)), 1.0, np.array([[True, False]]))

    def vanish(record):
        """As if it was killed before it could end the episode."""
        record["parts"] = [part for part in record["parts"] if part["table"] != "episodes"]
        record["status"]["end"] = "END_LOST"
        record["status"].pop("episodes")
        record["writer"]["parent"] = "learner" * is_worker

    shutil.rmtree(store / "default/episodes")
    edit_record(store, vanish)
    assert [detail.partition(":")[0] for detail in details(store)] == ["writers lost"] * is_worker

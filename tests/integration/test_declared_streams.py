"""Rows of a stream that was never declared are refused, and good rows never are."""

import shutil

import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import flip, frames_of, read, record_steps
from support.processes import eventually


def serving(store, *journal, **settings):
    return serving_in_thread(Settings(store, *journal, port=0, http_port=0, **settings))


def assert_only_the_declared_is_taken(call):
    stray = raw.steps()
    stray.stream = "other"
    for _ in range(2):
        assert "'other', which is not declared" in call.send(steps=[stray])
    assert call.send(steps=[raw.steps(episode=call.next)]) == ""


def test_each_table_with_a_stream_needs_it_declared(server):
    whole = raw.whole_batch()
    whole.amendments.add(stream=raw.STREAM, transformed=True)
    with raw.Call(server.url) as call:
        for table in ("steps", "finals", "episodes", "annotations", "messages", "amendments"):
            assert "not declared" in call.send(**{table: getattr(whole, table)}), table
        assert call.send(whole) == ""
    with raw.Call(server.url, raw.writer("w2")) as call:
        assert "not declared" in call.send(steps=[raw.steps()])
    assert rollbook.open(server.url).run("r1").dropped == {"batches refused": 7}


def test_a_declaration_holds_over_reconnects_flushes_restarts_and_replicas(store, tmp_path):
    with serving(tmp_path / "first") as server:
        with raw.Call(server.url) as call:
            assert call.send(streams=[raw.stream()]) == ""
        with raw.Call(server.url) as call:
            assert_only_the_declared_is_taken(call)
        shutil.copytree(tmp_path / "first", store)  # as a kill leaves it
    with serving(store, flush_seconds=0.01) as server, raw.Call(server.url) as call:
        assert_only_the_declared_is_taken(call)
        eventually(lambda: not list(store.rglob("*.seg")))
        assert_only_the_declared_is_taken(call)
    for name in "ab":
        with serving(store, tmp_path / name, advertise="127.0.0.1") as server, raw.Call(server.url) as call:
            assert_only_the_declared_is_taken(call)
    assert rollbook.open(store).run("r1").steps().num_rows == 15


def test_while_the_bucket_is_away_only_a_writer_that_is_known_whole_is_judged(minio, tmp_path):
    with serving(minio.bucket(), tmp_path / "journal", flush_seconds=0.01) as server:
        with raw.Call(server.url, first_contact=True) as call:
            assert call.send(streams=[raw.stream()]) == ""
        eventually(lambda: not list(tmp_path.glob("journal/*.w1")))
        minio.stop()
        with raw.Call(server.url, journal=call.welcome.journal, acknowledged=1) as call:
            assert call.send(steps=[raw.steps()]) == ""
        with raw.Call(server.url, raw.writer("w2"), first_contact=True) as call:
            assert call.send(streams=[raw.stream()]) == ""
            assert_only_the_declared_is_taken(call)
        minio.start()
        eventually(lambda: not list(tmp_path.glob("journal/*/*.seg")))
        assert rollbook.open(server.url).run("r1").steps().num_rows == 6


@pytest.mark.parametrize("fate", ["refused", "damaged in the journal", "missing", "lost by the writer"])
def test_rows_are_taken_although_the_batch_that_declared_their_stream_is_not_there(store, tmp_path, fate):
    with serving(tmp_path / "first") as server, raw.Call(server.url) as call:
        declaring = {"streams": [raw.stream()], "status": {"end": 9 if fate == "refused" else 0}}
        assert bool(call.send(**({} if fate == "lost by the writer" else declaring))) == (fate == "refused")
        assert call.send(metrics=[raw.metrics()]) == ""
        shutil.copytree(tmp_path / "first", store)
    (segment,) = store.rglob("*.seg")
    if fate == "missing":
        segment.unlink()
    elif fate == "damaged in the journal":
        flip(segment, frames_of(segment.read_bytes())[1].end - 1)
    for episode in range(2):  # from the journal, and then from the record
        with serving(store) as server, raw.Call(server.url, acknowledged=2) as call:
            assert call.send(steps=[raw.steps(episode=episode)]) == ""
            assert call.ack.undeclared == [raw.STREAM]
    assert rollbook.open(store).run("r1").steps().num_rows == 6


def test_rows_are_synced_although_the_spool_has_lost_their_declaration(store, spool, command):
    with rollbook.init(id="r", url=store, mode="offline") as run:
        recorder = run.recorder()
        assert run.flush()
        record_steps(recorder, 0, 5)
    (segment,) = spool.glob("*/*.seg")
    flip(segment, next(frame for frame in frames_of(segment.read_bytes())[1:] if b"train" in frame.payload).end - 1)
    assert "damaged" in command("sync")[2]
    stored = rollbook.open(store).run("r")
    assert (read(stored), stored.dropped) == (list(range(5)), {"batches damaged in the spool": 1})
    assert stored.rollout(0).arrays()["action"].tolist() == list(range(5))

"""`verify` and `delete`, on a folder and through a server."""

import io
import json
import math
import os
import shutil
import time
import zlib

import grpc
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import flip, frames_of, globbed, read, record_steps
from support.processes import eventually

ADMIN = "root-sesame"


@pytest.fixture
def server(store, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_ADMIN_TOKEN", ADMIN)
    with serving_in_thread(Settings(store, port=0, http_port=0, admin_token=ADMIN)) as running:
        yield running


@pytest.fixture
def problems(command):
    """What `verify` finds, as pairs of kind and detail. Its exit status must agree."""

    def find(url, *names):
        status, out, _ = command("verify", "--url", url, "--json", *names)
        found = [(problem["kind"], problem["detail"]) for problem in json.loads(out)["problems"]]
        assert status == bool(found)
        return found

    return find


def record(url, id, first=0, **options):
    with rollbook.init("p", id=id, url=url, **options) as run:
        record_steps(run.recorder(), first, first + 3)
        run.log({"loss": 1.0})


def files(folder):
    """Without the empty notes for catalogs."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.parent.name != "_changes"}


def has_segments(store):
    return any(name.endswith(".seg") for _, _, names in os.walk(store) for name in names)


def ids(url):
    return [run.id for run in rollbook.open(url).runs()]


def play_every_kind(run):
    record_steps(run.recorder(), 0, 5)
    sampled = run.recorder(name="sampled", sample=0.5)
    for first in range(0, 40, 2):
        record_steps(sampled, first, first + 2)
    odd = run.recorder(name="odd")
    for action, rewards in [(None, [1.0, 2.0]), (1, [math.nan, 1.0]), (None, [math.inf, -math.inf]), (1, [None, None])]:
        odd.reset(0)
        for t, reward in enumerate(rewards):
            odd.step(action, 0, reward, t == 1)
    odd.reset(0)
    odd.step(1, 0, 1.0, False)  # stays open
    rng = np.random.default_rng(0)
    lanes = run.vector_recorder(3, agents=["a", "b"], sample=0.6, sample_by="life", autoreset="next_step")
    lanes.reset(np.zeros((3, 2)))
    for _ in range(30):
        lanes.step(np.ones((3, 2), int), np.zeros((3, 2)), rng.normal(size=(3, 2)).astype("f4"), rng.random(3) < 0.3)
    agents = run.agent_recorder(name="agents")
    agents.reset({"a": 0, "b": 0})
    agents.step({"a": 1}, {"b": 1}, {"a": 1.0, "b": 0.5}, {})
    agents.step({}, {}, {}, {})
    agents.step({"b": 1}, {"c": 1}, {"a": 2.0}, {"a": True})
    agents.step({"b": 1}, {"a": 0}, {"c": 1.0}, {"__all__": True})
    for table in (np.eye(3), {"s": {"up": 1.0}}, {}):
        run.save_qtable(table)


def test_sound_runs_of_every_kind_are_whole_live_ended_and_resumed(url, store, problems, command):
    with rollbook.init("p", id="r", url=url, strict=True) as run:
        play_every_kind(run)
        assert run.flush()
        assert problems(url) == []
    with rollbook.init("p", id="r", url=url, resume_step=2, strict=True) as run:
        play_every_kind(run)
    before = files(store / "p")
    assert command("verify", "--url", url) == (0, "Checked 1 run: all is whole\n", "")
    assert files(store / "p") == before


def test_a_missing_a_flipped_and_a_stray_part_are_each_named(url, store, problems, command):
    for id in "abcde":
        record(url, id)
    gone, flipped, copied, unowned = (next(store.glob(f"p/steps/{id}/*/*.parquet")) for id in "abcd")
    gone.unlink()
    flip(flipped, 20)
    stray = shutil.copy(copied, copied.with_name("copy.parquet"))
    shutil.rmtree(store / "p/_writers/d")
    found = problems(url)
    for kind, path in [("missing", gone), ("damage", flipped), ("stray", stray), ("stray", unowned)]:
        assert [found_kind for found_kind, detail in found if str(path) in detail] == [kind]
    assert problems(url, "e") == []
    status, out, _ = command("verify", "--url", url, "a")
    assert status == 1
    assert out.startswith(f"p/a: missing: {gone}")
    assert out.endswith("Checked 1 run: 1 problem\n")


def test_a_damaged_record_is_named(url, store, problems):
    record(url, "a")
    record(url, "b")
    (path,) = store.glob("p/_writers/a/*.json")
    path.write_text("{")
    ((kind, detail),) = problems(url)
    assert (kind, str(path) in detail) == ("damage", True)
    assert problems(url, "b") == []


@pytest.mark.filterwarnings("ignore:.*rows there are missing")
def test_damage_in_a_journal_is_named_by_file_and_offset_before_and_after_its_flush(server, store, problems):
    with raw.Call(server.url) as call:
        for step in range(3):
            call.send(metrics=[raw.metrics(step=step)])
        (segment,) = store.glob("_journal/*/*.seg")
        frame = frames_of(segment.read_bytes())[2]
        flip(segment, frame.start + 40)
        live = problems(server.url)
        call.finish()
    for ((kind, detail),) in (live, problems(store)):
        assert kind == "damage"
        assert all(text in detail for text in ("batch 2", str(segment), f"offset {frame.start}"))


def test_gaps_refusals_and_drops_are_listed(server, problems):
    with raw.Call(server.url) as call:
        assert call.send(metrics=[{"rows": 1}])
    hello = service_pb2.RecordRequest(hello={"writer": raw.writer(), "acknowledged": 4})
    status = {"time_micros": raw.NOW, "end": "END_FINISHED", "dropped": {"steps": 1200}}
    requests = [hello, service_pb2.RecordRequest(batch={"number": 5, "status": status})]
    with raw.channel_to(server.url) as channel:
        record = channel.stream_stream("/rollbook.v1.RollbookService/Record")
        list(record(request.SerializeToString() for request in requests))
    found = [(kind, detail.partition(":")[0]) for kind, detail in problems(server.url)]
    assert found == [("refused", "batch 1"), ("gap", "batches 2 to 4"), ("dropped", "steps")]


def test_rows_that_disagree_are_found(server, problems):
    partial = raw.qtable()
    partial.states, partial.array.shape[0] = 4, 4
    ended = runs_pb2.WriterStatus(time_micros=raw.NOW, end=runs_pb2.END_FINISHED, steps=5)
    cases = {
        "length": {"steps": [raw.steps()], "episodes": [raw.episodes(length=4)]},
        "total_reward": {"steps": [raw.steps()], "episodes": [raw.episodes(total=7.001)]},
        "no steps": {"episodes": [raw.episodes()]},
        "more than one row": {"steps": [raw.steps()], "episodes": [raw.episodes()] * 2},
        "sent 5 rows of steps": {"steps": [raw.steps()], "episodes": [raw.episodes()], "status": ended},
        "Q-table": {"qtable_chunks": [partial]},
    }
    for number, (word, fields) in enumerate(cases.items()):
        with raw.Call(server.url, raw.writer(run=f"r{number}")) as call:
            assert call.send(streams=raw.whole_batch().streams, **fields) == ""
            if "status" not in fields:
                call.finish()
        ((kind, detail),) = problems(server.url, f"r{number}")
        assert kind == ("qtable" if "qtable_chunks" in fields else "mismatch")
        assert word in detail


def test_a_q_table_that_changed_before_its_part_was_written_fails_its_own_checksum(store, problems):
    with rollbook.init("p", id="a", url=store) as run:
        run.save_qtable(np.eye(2))
    (part,), (path,) = store.glob("p/qtables/a/*.parquet"), store.glob("p/_writers/a/*.json")
    rows = pq.ParquetFile(part).read()
    field = rows.schema.field("values")
    changed = pa.array([[1.0, 0.0], [0.0, 2.0]], field.type)
    pq.write_table(rows.set_column(rows.schema.get_field_index("values"), field, changed), part)
    stored = json.loads(path.read_text())
    stored["parts"][0] |= {"crc32": zlib.crc32(part.read_bytes()), "size_bytes": part.stat().st_size}
    path.write_text(json.dumps(stored))
    ((kind, detail),) = problems(store)
    assert (kind, "fails its checksum" in detail) == ("qtable", True)


def test_a_run_goes_only_after_a_yes_and_others_stay_as_they_were(url, store, command, problems, monkeypatch):
    record(url, "ab", 10)
    others = files(store / "p")
    record(url, "a")
    before = files(store / "p")
    status, out, _ = command("delete", "a", "--url", url, "--dry-run")
    assert (status, "Would delete 1 run" in out) == (0, True)
    for answer in ("", "n\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert command("delete", "a", "--url", url)[0] == 1
    assert command("delete", "--url", url, "--yes")[0] == 2
    assert command("delete", "a", "nothing", "--url", url, "--yes")[0] == 1
    assert files(store / "p") == before
    part = next(store.glob("p/steps/a/*/*.parquet"))
    shutil.copy(part, part.with_name("stray.parquet"))
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert command("delete", "a", "--url", url)[0] == 0
    after = files(store / "p")
    assert after.pop(store / "p/_deleted/a.json")
    assert after == others
    record(url, "a", 20)
    assert read(rollbook.open(url).run("a")) == [20, 21, 22]
    assert problems(url) == []


def test_old_runs_lose_a_table_and_keep_the_rest(url, store, command, problems):
    record(url, "old")
    record(url, "new", 10)
    (path,) = store.glob("p/_writers/old/*.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"heard_at_micros": int((time.time() - 31 * 86400) * 1e6)})
    )
    delete = ("delete", "--url", url, "--table", "steps", "--yes", "--older-than")
    assert command(*delete, "soon")[0] == 2
    assert command(*delete, "32d")[1] == "Nothing to delete\n"
    assert "Deleted the steps of 1 run" in command(*delete, "30d")[1]
    assert globbed(store) == [10, 11, 12]
    assert not (store / "p/finals/old").exists()
    old = rollbook.open(url).run("old")
    assert (old.steps().num_rows, old.episodes().num_rows, old.metrics().num_rows) == (0, 1, 1)
    assert problems(url) == []
    assert command(*delete, "30d")[1] == "Nothing to delete\n"


def test_a_live_writers_table_stays(url, command):
    with rollbook.init("p", id="a", url=url) as run:
        record_steps(run.recorder(), 0, 3)
        assert run.flush()
        _, out, err = command("delete", "a", "--url", url, "--table", "steps", "--yes")
        assert "Deleted" not in out
        assert "1 writer stay" in err
    assert read(rollbook.open(url).run("a")) == [0, 1, 2]


def test_a_late_sync_does_not_bring_a_run_back(url, store, spool, command):
    record(url, "a")
    record(url, "a", 10, mode="offline")
    assert command("delete", "a", "--url", url, "--yes")[0] == 0
    assert command("sync", "--url", url)[0] == 0
    assert (ids(url), globbed(store), list(spool.rglob("*.seg"))) == ([], [], [])


@pytest.mark.filterwarnings("ignore:.*deleted")
def test_a_live_writer_does_not_bring_a_run_back(url, store, command):
    with rollbook.init("p", id="a", url=url) as run:
        record_steps(recorder := run.recorder(), 0, 3)
        assert run.flush()
        assert command("delete", "a", "--url", url, "--yes")[0] == 0
        assert ids(url) == []
        record_steps(recorder, 3, 6)
        assert not run.flush()
    eventually(lambda: not has_segments(store))
    assert (ids(url), globbed(store)) == ([], [])


@pytest.mark.parametrize("deleted", ["while its server lived", "after its server died"])
def test_recovering_a_journal_does_not_bring_a_run_back(server, store, tmp_path, command, deleted):
    with raw.Call(server.url) as call:
        call.send(raw.whole_batch())
        if deleted == "while its server lived":
            assert command("delete", "r1", "--url", store, "--yes")[0] == 0
        crashed = shutil.copytree(store, tmp_path / "crashed")
    assert has_segments(crashed)
    if deleted == "after its server died":
        assert command("delete", "r1", "--url", crashed, "--yes")[0] == 0
    with serving_in_thread(Settings(crashed, port=0, http_port=0)):
        eventually(lambda: not has_segments(crashed))
    assert (ids(crashed), globbed(crashed)) == ([], [])


def test_a_deleted_runs_series_go(url, server, command):
    with raw.Call(server.url) as doomed, raw.Call(server.url, raw.writer(run="r2")) as other:
        doomed.send(raw.whole_batch())
        other.send(raw.whole_batch())
        assert ("rollbook_run_steps_total", "raw", "r1") in raw.scrape(server.http_url)
        assert command("delete", "r1", "--url", url, "--yes")[0] == 0
        assert {key[2] for key in raw.scrape(server.http_url) if key[0].startswith("rollbook_run_")} == {"r2"}
        with pytest.raises(grpc.RpcError) as error:
            doomed.send()
        assert error.value.code() == grpc.StatusCode.NOT_FOUND

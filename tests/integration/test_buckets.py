"""A store in a real S3 bucket: it reads as a folder does, outlasts outages, and names a wrong setting."""

import concurrent.futures
import json
import pickle
import shutil
import subprocess
import threading
import time

import grpc
import numpy as np
import pyarrow.dataset
import pyarrow.fs
import pytest

import rollbook
from rollbook._store.bucket import BucketFiles
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import read, record_steps
from support.minio import SECRET, Minio, free_port
from support.processes import eventually
from support.s3_proxy import S3Proxy

pytestmark = pytest.mark.filterwarnings("ignore:.*takes no batches")


@pytest.fixture
def store(minio):
    return f"{minio.bucket()}/lab/rl"


@pytest.fixture
def proxy(minio, monkeypatch):
    """Ask for it before `server`."""
    with S3Proxy(minio) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture
def server(store, tmp_path):
    with serving_in_thread(Settings(store, tmp_path / "journal", port=0, http_port=0, admin_token="root")) as running:
        yield running


def objects(minio, url):
    found = minio.filesystem().get_file_info(pyarrow.fs.FileSelector(url[5:], recursive=True, allow_not_found=True))
    return sorted(info.path for info in found if info.is_file)


def in_parquet(minio, store, run):
    """The actions of a run of the project `p`, as pyarrow alone finds them."""
    parts = [path for path in objects(minio, f"{store}/p/steps/{run}") if path.endswith(".parquet")]
    tables = pyarrow.dataset.dataset(parts, filesystem=minio.filesystem()).to_table()
    return sorted(tables["action"].to_pylist()) if parts else []


def logged(url, run):
    return read(rollbook.open(url).run(run), "metrics", "value")


def record(url, id, count=3):
    with rollbook.init("p", id=id, url=url) as run:
        record_steps(run.recorder(), 0, count)
        run.log({"loss": 1.0})
        run.save_qtable(np.eye(2))


def test_a_bucket_reads_as_its_server_does_with_every_command(minio, server, store, command, tmp_path):
    record(server.url, "a", 5)
    record(server.url, "Seed/1")
    assert in_parquet(minio, store, "a") == list(range(5))
    book, served = rollbook.open(store + "/"), rollbook.open(server.url)
    assert [(run.id, run.state) for run in book.runs()] == [("a", "finished"), ("Seed/1", "finished")]
    assert book.run("a").steps().equals(served.run("a").steps())
    assert read(pickle.loads(pickle.dumps(book)).run("a")) == list(range(5))
    assert book.run("a").qtable().table.tolist() == [[1, 0], [0, 1]]
    assert len(book.run("Seed/1").rollout(0)) == 3
    query = "select run, count(*) n from steps group by run order by n"
    assert book.sql(query).to_pylist() == [{"run": "Seed/1", "n": 3}, {"run": "a", "n": 5}]
    for arguments in (["runs"], ["show", "a"], ["sql", query], ["verify"], ["delete", "a", "--dry-run"]):
        answers = [
            command(*arguments, "--json", "--url", url, *["--admin-token", "root"] * ("delete" in arguments))
            for url in (store, server.url)
        ]
        assert answers[0] == answers[1]
        assert answers[0][0] == 0
    assert command("diff", "a", "a", "--url", store, "--url-b", server.url)[0] == 0
    assert command("export", "a", "--format", "jsonl", "--out", tmp_path / "a.jsonl", "--url", store)[0] == 0
    assert (tmp_path / "a.jsonl").stat().st_size


def test_an_outage_costs_old_new_and_returning_writers_no_acknowledgement(minio, server, store, caplog):
    old = rollbook.init("p", id="old", url=server.url)
    record_steps(recorder := old.recorder(), 0, 5)
    assert old.flush()
    with raw.Call(server.url) as call:
        call.send(metrics=[raw.metrics(1.0)])
    handshake = {"journal": call.welcome.journal, "acknowledged": 1}
    minio.stop()
    new = rollbook.init("p", id="new", url=server.url)
    record_steps(new.recorder(), 0, 7)
    record_steps(recorder, 5, 10)
    assert old.flush()
    assert new.flush()
    with raw.Call(server.url, **handshake) as call, concurrent.futures.ThreadPoolExecutor() as threads:
        assert call.next == 2
        assert call.send(metrics=[raw.metrics(2.0)]) == ""
        finished = threads.submit(call.finish)
        eventually(lambda: raw.scrape(server.http_url)["rollbook_flush_failures_total",])
        raw.http_get(f"{server.http_url}/readyz")
        with pytest.raises(rollbook.RollbookError, match=f"{store}.*connect"):
            rollbook.open(server.url).runs()
        assert not finished.done()
        minio.start()
        eventually(lambda: "answers again" in caplog.text)
        assert read(rollbook.open(server.url).run("new")) == list(range(7))
    assert old.finish()
    assert new.finish()
    assert (in_parquet(minio, store, "old"), in_parquet(minio, store, "new")) == (list(range(10)), list(range(7)))
    assert logged(store, "r1") == [1, 2]
    assert [run.dropped for run in rollbook.open(store).runs()] == [{}] * 3
    assert caplog.text.count("batches wait in the journal") == 1


def test_a_bucket_that_hangs_holds_up_no_writer_and_no_probe(proxy, server, store):
    released = threading.Event()
    with raw.Call(server.url) as early:
        proxy.before = lambda request: not released.wait()
        try:
            assert early.send(metrics=[raw.metrics(1.0)]) == ""
            with raw.Call(server.url, raw.writer(run="r2"), first_contact=True) as late:
                assert late.send(metrics=[raw.metrics(2.0)]) == ""
                assert raw.scrape(server.http_url)["rollbook_batches_total", "stored"] == 2
                raw.http_get(f"{server.http_url}/readyz")
                released.set()
                late.finish()
        finally:
            released.set()
        early.finish()
    assert (logged(store, "r1"), logged(store, "r2")) == ([1], [2])


def test_a_writer_whose_record_cannot_be_written_yet_is_readable_through_its_server(proxy, server):
    proxy.before = lambda request: request.startswith("PUT")
    with raw.Call(server.url, first_contact=True) as call:
        call.send(metrics=[raw.metrics(1.0)])
        assert logged(server.url, "r1") == [1]
        proxy.before = lambda request: False
        call.finish()


def test_a_server_restarts_in_an_outage_and_stores_resent_batches_once(proxy, store, tmp_path, command):
    settings = Settings(store, tmp_path / "journal", port=0, http_port=0, flush_seconds=0.1)
    with serving_in_thread(settings) as server:
        with raw.Call(server.url) as call:
            for value in (1.0, 2.0):
                call.send(metrics=[raw.metrics(value)])
        journal = call.welcome.journal
        eventually(lambda: not list(settings.journal.glob("raw.*")))
        proxy.before = lambda request: True
        with raw.Call(server.url, journal=journal) as call:
            assert call.next == 1  # neither the writer nor the journal remembers more
            for value in (1.0, 2.0, 3.0):
                assert call.send(metrics=[raw.metrics(value)]) == ""
    assert not server.drained
    status, _, err = command(
        "serve", "--store", store + "2", "--journal", settings.journal, "--port", 0, "--http-port", 0
    )
    assert (status, f"holds batches for {store};" in err) == (1, True)
    with serving_in_thread(settings) as server, raw.Call(server.url, journal=journal) as call:
        assert call.next == 4
        proxy.before = lambda request: False
        call.finish()
    assert logged(store, "r1") == [1, 2, 3]
    assert command("verify", "--url", store)[0] == 0


@pytest.mark.parametrize("failing", ["?uploads", "partNumber=2", "_writers"])
def test_a_flush_that_fails_midway_shows_no_broken_part_and_is_repeated(minio, proxy, server, store, failing):
    frames = np.random.default_rng(0).integers(0, 256, (3, 4 << 20), np.uint8)  # a part that goes in two pieces
    run = rollbook.init("p", id="a", url=server.url)
    (recorder := run.recorder()).reset(frames[0])
    for t in range(3):
        recorder.step(t, frames[t + 1] if t < 2 else None, 1.0, t == 2)
    assert run.flush()
    proxy.before = lambda request: failing in request and request.startswith(("PUT", "POST"))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        finished = threads.submit(run.finish)
        try:
            eventually(lambda: raw.scrape(server.http_url)["rollbook_flush_failures_total",])
            assert in_parquet(minio, store, "a") == ([0, 1, 2] if failing == "_writers" else [])
            assert read(rollbook.open(server.url).run("a")) == [0, 1, 2]
        finally:
            proxy.before = lambda request: False
        assert finished.result()
    assert in_parquet(minio, store, "a") == [0, 1, 2]
    assert np.array_equal(rollbook.open(store).run("a").rollout(0).arrays()["obs"], frames)


def test_reading_one_run_asks_for_nothing_of_the_others(proxy, server, store):
    for id in ("a", "ab", "b"):
        record(server.url, id)
    proxy.requests.clear()
    assert read(rollbook.open(store, project="p").run("a")) == [0, 1, 2]
    listed = {request.partition("prefix=")[2].partition("&")[0] for request in proxy.requests if "?" in request}
    assert listed == {"lab/rl/_check/", "lab/rl/p/_writers/a/"}
    assert not [request for request in proxy.requests if "/ab/" in request or "/b/" in request]
    assert {request.split()[0] for request in proxy.requests} == {"GET", "HEAD"}


def test_a_query_over_many_runs_fetches_their_parts_together(proxy, server, store):
    for count, id in enumerate("abc", 1):
        record(server.url, id, count)
    together = threading.Barrier(3, timeout=30)
    proxy.before = lambda request: request.startswith("GET") and "/episodes/" in request and together.wait() < 0
    assert rollbook.open(store).sql("select length from episodes order by run")["length"].to_pylist() == [1, 2, 3]


def test_a_record_that_grows_between_two_requests_is_not_taken_for_damaged(minio, proxy, server, store):
    record(server.url, "a")
    (path,), files = objects(minio, f"{store}/p/_writers"), minio.filesystem()

    def replace_once(request):
        if request == f"GET /{path}":
            proxy.before = lambda request: False
            stored = json.loads(files.open_input_stream(path).read())
            stored["writer"]["name"] = "a longer name"
            with files.open_output_stream(path) as stream:
                stream.write(json.dumps(stored, indent=4).encode())

    proxy.before = replace_once
    assert rollbook.open(store).run("a").name == "a longer name"


def test_threads_that_begin_together_connect_once(store, monkeypatch):
    """A file system that is made while a request is under way stops every thread until that is answered."""
    made, make = [], BucketFiles._new_system

    def slowly(files, use):
        made.append(use)
        time.sleep(0.05)
        return make(files, use)

    monkeypatch.setattr(BucketFiles, "_new_system", slowly)
    files = BucketFiles(store)
    assert list(files.map(files.names, "abcdefgh")) == [[]] * 8
    assert len(made) == len(set(made))


def test_a_reader_without_the_journal_says_what_it_lacks(proxy, store, tmp_path, command):
    journal = tmp_path / "journal"
    with serving_in_thread(Settings(store, journal, port=0, http_port=0)) as server, raw.Call(server.url) as call:
        call.send(metrics=[raw.metrics(1.0)])
        proxy.before = lambda request: request.startswith("PUT") and ".parquet" in request
    journal.rename(tmp_path / "elsewhere")
    with pytest.warns(rollbook.RollbookWarning, match="run 'r1' are still in its server's journal"):
        assert logged(store, "r1") == []
    status, out, _ = command("verify", "--url", store)
    assert (status, "unreachable: the store has this writer up to batch 0" in out) == (1, True)
    proxy.before = lambda request: False
    (tmp_path / "elsewhere").rename(journal)
    with serving_in_thread(Settings(store, journal, port=0, http_port=0)):
        eventually(lambda: not list(journal.glob("*/*.seg")))
    shutil.rmtree(journal)
    assert logged(store, "r1") == [1]
    status, out, err = command("verify", "--url", store)
    assert status == 0, out + err


def test_a_writer_is_running_until_its_next_flush_is_overdue(minio, store, command):
    files, now = minio.filesystem(), time.time()
    for run, due_in in {"due": 300, "overdue": -100, "drained": None}.items():
        stored = {"writer": {"id": "w", "project": "p", "run": run}, "journal": "/nowhere"}
        stored |= {"heard_at_micros": int((now - 600) * 1e6), "due_at_micros": due_in and int((now + due_in) * 1e6)}
        with files.open_output_stream(f"{store[5:]}/p/_writers/{run}/w.json") as stream:
            stream.write(json.dumps(stored).encode())
    states = {run.id: run.state for run in rollbook.open(store).runs()}
    assert states == {"due": "running", "overdue": "lost", "drained": "lost"}
    assert command("delete", "--older-than", "5m", "--url", store, "--yes")[0] == 0
    assert [run.id for run in rollbook.open(store).runs()] == ["due"]


def test_verify_names_damaged_objects_and_does_not_take_an_outage_for_damage(minio, proxy, server, store, command):
    record(server.url, "a")
    files = minio.filesystem()
    (gone,), (cut,), (copied,) = (objects(minio, f"{store}/p/{table}") for table in ("steps", "metrics", "episodes"))
    files.delete_file(gone)
    files.copy_file(copied, cut)
    files.copy_file(copied, stray := f"{store[5:]}/p/episodes/nobody/x.parquet")
    _, out, err = command("verify", "--url", store, "--json")
    assert out, err
    found = json.loads(out)["problems"]
    assert sorted((problem["kind"], problem["detail"].split()[0].rstrip(",")) for problem in found) == [
        ("damage", f"s3://{cut}"),
        ("missing", f"s3://{gone}"),
        ("stray", f"s3://{stray}"),
    ]
    with pytest.raises(rollbook.RollbookError, match=f"s3://{gone} is missing"):
        rollbook.open(store).run("a").steps()
    proxy.before = lambda request: request.startswith("GET") and copied in request
    for arguments in (["verify"], ["sql", "from episodes"]):
        status, out, err = command(*arguments, "--url", store)
        assert (status, "damage" in out + err, f"cannot read s3://{copied}" in err) == (1, False, True)


@pytest.mark.filterwarnings("ignore:.*deleted")
def test_deleting_in_the_bucket_removes_runs_and_tables_and_stops_their_writers(minio, server, store, command, spool):
    record(server.url, "a")
    record(server.url, "ab")
    with rollbook.init("p", id="a", url=server.url, mode="offline") as late:
        late.log({"loss": 2.0})
    with raw.Call(server.url, raw.writer(project="p")) as call:
        call.send(raw.whole_batch())
        assert command("delete", "a", "r1", "--url", store, "--yes")[0] == 0
        with pytest.raises(grpc.RpcError) as error:
            eventually(lambda: call.send(metrics=[raw.metrics()]))
        assert error.value.code() == grpc.StatusCode.NOT_FOUND
    assert "Discarded" in command("sync")[1]
    assert "Deleted the steps of 1 run" in command("delete", "ab", "--table", "steps", "--url", store, "--yes")[1]
    assert [(run.id, run.steps().num_rows, run.metrics().num_rows) for run in rollbook.open(store).runs()] == [
        ("ab", 0, 1)
    ]
    assert not [path for path in objects(minio, store) if "/a/" in path or "/r1/" in path or "/steps/" in path]
    assert command("verify", "--url", store)[0] == 0


def test_a_wrong_setting_fails_at_start_with_its_cause(minio, store, command, monkeypatch, tmp_path):
    def errors(url, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"AWS_{name}", value)
            serve = ("serve", "--store", url, "--journal", tmp_path / "journal", "--port", 0, "--http-port", 0)
            answers = [command(*serve), command("runs", "--url", url)]
        assert all(status and not out and err.count("\n") == 1 and SECRET not in err for status, out, err in answers)
        return [err for _, _, err in answers]

    def fails(cause, url=store, **variables):
        assert [err for err in errors(url, **variables) if cause not in err] == []

    fails("NETWORK_CONNECTION", ENDPOINT_URL=f"http://127.0.0.1:{free_port()}")
    assert "there is no store at" in command("runs", "--url", store)[2]
    with serving_in_thread(Settings(store, tmp_path / "journal", port=0, http_port=0)):
        pass  # from here on a bucket that does not answer would be an outage
    fails("bucket does not exist", "s3://no-such-bucket")
    fails("Access Key Id you provided does not exist", ACCESS_KEY_ID="nobody")
    fails("signature we calculated does not match", SECRET_ACCESS_KEY="wrong")
    fails("check the scheme", ENDPOINT_URL=minio.endpoint.replace("http", "https"))
    fails("AWS_ENDPOINT_URL must be", ENDPOINT_URL=minio.endpoint.removeprefix("http://"))
    fails("AWS_CA_BUNDLE is", CA_BUNDLE=str(tmp_path / "nothing.pem"))
    fails("takes no credentials", f"s3://key:{SECRET}@bucket")
    fails("no valid bucket", "s3://")
    fails("no valid bucket", f"{store}/../other")
    with pytest.raises(ValueError, match="only through a server"):
        rollbook.init(url=store)


def test_a_certificate_must_be_trusted(minio, require_program, command, monkeypatch, tmp_path):
    (certs := tmp_path / "certs").mkdir()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout private.key -out public.crt"
    names = "-subj /CN=minio -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require_program("openssl"), *request.split(), *names.split()], cwd=certs, check=True)
    with Minio(tmp_path / "secure", certs) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.endpoint)
        settings = Settings(secure.bucket(), tmp_path / "journal", port=0, http_port=0)
        with pytest.raises(rollbook.RollbookError, match=r"certificate.*AWS_CA_BUNDLE"):
            serving_in_thread(settings).__enter__()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certs / "public.crt"))
        with serving_in_thread(settings) as server:
            record(server.url, "a")
        assert read(rollbook.open(settings.store).run("a")) == [0, 1, 2]

"""`rollbook serve` as an operator meets it: probes, metrics, flags, refusals to start, and the drain."""

import math
import os
import re
import signal
import socket
import threading
import urllib.error

import grpc
import pyarrow.parquet as pq
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client import CollectorRegistry

import rollbook
from rollbook._log.disk import Disk
from rollbook.v1 import runs_pb2
from rollbook_service.cli import serve as serve_module
from rollbook_service.server import Settings, serving_in_thread
from rollbook_service.server.monitoring import MOST_RUNS, Monitor
from support import raw_client as raw
from support.processes import eventually, rollbook_command

SERVICE = "rollbook.v1.RollbookService"


def health(url, service=""):
    with raw.channel_to(url) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service)).status


def stored_steps(store):
    return sum(pq.read_metadata(part).num_rows for part in store.glob("*/steps/**/*.parquet"))


def test_probes_and_reflection_answer(server):
    assert health(server.url) == health(server.url, SERVICE) == health_pb2.HealthCheckResponse.SERVING
    assert raw.http_get(f"{server.http_url}/healthz") == "ok\n"
    assert raw.http_get(f"{server.http_url}/readyz") == "ready\n"
    with raw.channel_to(server.url) as channel:
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in reflected.get_services()
        methods = reflected.FindFileContainingSymbol(SERVICE).service[0].method
        assert {"Record", "ListRuns", "Scan"} <= {method.name for method in methods}


def test_a_token_guards_every_call_but_not_the_probes(serve):
    server = serve(env=os.environ | {"ROLLBOOK_TOKEN": "sesame\n"})
    for metadata in ([], [("authorization", "Bearer sesam")]):
        with pytest.raises(grpc.RpcError) as error, raw.Call(server.url, metadata=metadata):
            pass
        assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(rollbook.RollbookError, match="token"):
        rollbook.open(server.url).runs()
    with raw.Call(server.url, metadata=[("authorization", "Bearer sesame")]) as call:
        assert call.send(raw.whole_batch()) == ""
    assert rollbook.open(server.url, token="sesame").run("r1").steps().num_rows == 3
    assert health(server.url) == health_pb2.HealthCheckResponse.SERVING
    assert "sesame" not in raw.http_get(f"{server.http_url}/metrics", "sesame")


def test_metrics_count_what_happened_and_a_run_leaves_them_when_it_ends(server):
    project = 'a "quoted"\nname\\'
    with raw.Call(server.url, raw.writer(project=project)) as call:
        call.send(raw.whole_batch())
        call.send(number=1)
        assert call.send(metrics=[{"rows": 1}])
        no_rewards = raw.steps(episode=2)
        no_rewards.ClearField("reward")
        odd = [raw.steps([math.nan, 1.0], episode=1), no_rewards]
        call.send(steps=odd, metrics=[raw.metrics(math.inf)], status={"dropped": {"spool full": 5}})
        live = raw.scrape(server.http_url)
        call.finish()
    rows = {table: live["rollbook_rows_received_total", project, table] for table in ("steps", "episodes", "metrics")}
    assert rows == {"steps": 8, "episodes": 1, "metrics": 2}
    results = {result: live["rollbook_batches_total", result] for result in ("stored", "duplicate", "refused")}
    assert results == {"stored": 2, "duplicate": 1, "refused": 1}
    of_run = {key[0].removeprefix("rollbook_run_"): value for key, value in live.items() if key[1:] == (project, "r1")}
    assert of_run.pop("last_seen_timestamp_seconds") >= live["process_start_time_seconds",]
    assert of_run == {"steps_total": 8, "episodes_total": 1, "score": 7, "nonfinite_total": 2, "dropped_total": 5}
    assert (live["rollbook_writers",], live["rollbook_ack_seconds_count",]) == (1, 4)
    assert live["rollbook_journal_bytes",] > 0
    assert live["rollbook_disk_free_bytes",] > 0

    eventually(lambda: raw.scrape(server.http_url)["rollbook_writers",] == 0)
    eventually(lambda: raw.scrape(server.http_url)["rollbook_flush_seconds_count",] >= 1)
    ended = raw.scrape(server.http_url)
    assert not [key for key in ended if key[0].startswith("rollbook_run_")]
    assert (ended["rollbook_journal_bytes",], ended["rollbook_flush_failures_total",]) == (0, 0)


def test_a_failed_flush_is_counted_and_tried_again(store):
    with serving_in_thread(Settings(store, port=0, http_port=0, flush_seconds=0.1)) as server:
        with raw.Call(server.url) as call:
            (store / "raw" / "steps").write_text("in the way")
            call.send(raw.whole_batch())
        eventually(lambda: raw.scrape(server.http_url)["rollbook_flush_failures_total",])
        (store / "raw" / "steps").unlink()
    assert (server.drained, stored_steps(store)) == (True, 3)


def test_live_run_series_are_capped_and_silent_runs_are_forgotten():
    registry, now = CollectorRegistry(), [0.0]
    monitor = Monitor(registry, lambda: now[0])

    def series():
        samples = [sample for family in registry.collect() for sample in family.samples]
        return [sample.labels["run"] for sample in samples if sample.name == "rollbook_run_steps_total"]

    for number in range(MOST_RUNS + 50):
        monitor.stored(raw.writer(run=f"r{number}"), runs_pb2.WriterStatus(), [])
    assert len(series()) == MOST_RUNS
    now[0] += 3601
    monitor.stored(raw.writer(run="r0"), runs_pb2.WriterStatus(), [])
    assert series() == ["r0"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_the_journal_to_parquet_while_a_writer_is_connected(serve, store, number):
    server = serve()
    with raw.Call(server.url) as call:
        call.send(raw.whole_batch())
        assert stored_steps(store) == 0
        server.process.send_signal(number)
        assert server.process.wait(60) == 0
    assert stored_steps(store) == 3
    assert not list(store.rglob("*.seg"))


def test_during_the_drain_it_is_alive_and_not_ready(store):
    stalled, go_on, seen = threading.Event(), threading.Event(), []

    class SlowDisk(Disk):
        def rename(self, source, target):
            if target.suffix == ".parquet":
                stalled.set()
                go_on.wait(60)
            super().rename(source, target)

    def probe(http_url):
        stalled.wait(60)
        try:
            seen.append(raw.http_get(f"{http_url}/healthz"))
            raw.http_get(f"{http_url}/readyz")
        except urllib.error.HTTPError as error:
            seen.append(error.code)
        finally:
            go_on.set()

    with serving_in_thread(Settings(store, port=0, http_port=0, disk=SlowDisk())) as server:
        threading.Thread(target=probe, args=(server.http_url,), daemon=True).start()
        with raw.Call(server.url) as call:
            call.send(raw.whole_batch())
    assert (seen, stored_steps(store)) == (["ok\n", 503], 3)


def refusal(*arguments):
    done = rollbook_command("serve", "--port", 0, "--http-port", 0, *arguments)
    assert (done.returncode != 0, done.stdout, done.stderr.count("\n")) == (True, "", 1), done.stderr
    return done.stderr


def test_a_second_server_on_the_same_port_or_journal_exits_and_says_why(server, store):
    assert re.search("in use.*--port", refusal("--port", server.url.rpartition(":")[2]))
    for http_port, cause in [(server.http_url.rpartition(":")[2], "in use.*--http-port"), (0, "another.*--journal")]:
        settings = Settings(store, port=0, http_port=int(http_port))
        with pytest.raises(rollbook.RollbookError, match=cause), serving_in_thread(settings):
            pass
    with raw.Call(server.url) as call:
        assert call.send(raw.whole_batch()) == ""


def test_it_refuses_to_listen_beyond_loopback_without_a_token(store, monkeypatch):
    def no_socket(*arguments, **options):
        raise AssertionError("it tried to listen")

    monkeypatch.setattr(socket, "create_server", no_socket)  # so that a broken guard still opens nothing
    for host in ("0.0.0.0", "::", ""):
        settings = Settings(store, host=host, port=0, http_port=0)
        with pytest.raises(rollbook.RollbookError, match=r"--token.*--no-auth"), serving_in_thread(settings):
            pass
    assert not store.exists()


def test_every_flag_has_its_variable(monkeypatch):
    given = {
        "store": "here",
        "journal": "there",
        "host": "localhost",
        "port": "1",
        "http_port": "2",
        "flush_seconds": "3.5",
        "token": "sesame",
        "admin_token": "root",
        "metrics_token": "scrape",
        "memory": "300000000",
        "tls_cert": "cert.pem",
        "tls_key": "key.pem",
        "no_auth": "True",
        "advertise": "this-one",
        "peer_ca": "ca.pem",
        "peer_name": "all",
        "drain_seconds": "4.5",
    }
    for name, value in given.items():
        monkeypatch.setenv(f"ROLLBOOK_{name.upper()}", value)
    parsed = serve_module.command.make_context("serve", []).params
    assert {name: str(value) for name, value in parsed.items()} == given
    assert serve_module.command.make_context("serve", ["--port", "9"]).params["port"] == 9

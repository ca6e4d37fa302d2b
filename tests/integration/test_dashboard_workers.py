"""Queries run beside the server, not in it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support import dashboard
from support.counting import read, record_steps
from support.processes import eventually


def test_queries_that_never_end_hold_up_neither_ingest_nor_the_drain(store, tmp_path, monkeypatch):
    def spinning():
        return [int(path.stem) for path in tmp_path.glob("*.pid")]

    dashboard.read_with(monkeypatch, dashboard.spinning_reader, store, tmp_path)
    (tmp_path / "spin").touch()
    with ThreadPoolExecutor() as browsers, serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        answers = [browsers.submit(dashboard.answer, server.http_url, "runs") for _ in range(2)]
        eventually(lambda: len(spinning()) == 2, seconds=90)
        with rollbook.init(id="a", url=server.url) as run:
            record_steps(run.recorder(), 0, 100)
            assert run.flush()
        assert read(rollbook.open(server.url).run("a")) == list(range(100))

        # As the kernel would, for want of memory.
        os.kill(spinning()[0], signal.SIGKILL)
        status, reply = eventually(lambda: [answer.result() for answer in answers if answer.done()])[0]
        assert status == 503
        assert "Recording goes on" in reply["error"]
        (tmp_path / "spin").unlink()
        assert [run["id"] for run in dashboard.ask(server.http_url, "runs")["runs"]] == ["a"]
    assert server.drained
    assert [answer.result()[0] for answer in answers] == [503, 503]


def test_a_worker_starts_with_the_first_query_and_ends_with_the_server(serve, tmp_path, require_module):
    psutil = require_module("psutil")
    server = serve()
    process = psutil.Process(server.process.pid)
    assert dashboard.request(server.http_url, "GET", "/")[0].status == 200
    assert process.children() == []
    for _ in range(2):
        assert dashboard.ask(server.http_url, "runs")["runs"] == []
    (worker,) = process.children()
    assert worker.nice() >= min(process.nice() + 10, 19)
    server.kill()

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)

"""`rollbook sync --follow` as a process, beside a trainer on another host."""

import signal
import socket
import subprocess

import rollbook
from support.counting import globbed, read, record_steps
from support.processes import COMMAND, eventually


def test_follow_shows_a_live_run_and_stores_it_in_one_part_when_it_ends(url, store, spool, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node")
    run = rollbook.init(url=url, id="r", mode="offline")
    recorder = run.recorder()
    with subprocess.Popen([*COMMAND, "sync", "--follow"], stdout=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: list(store.glob("*/_writers/r/*.json")))
            for stop in (5, 10, 15):
                record_steps(recorder, stop - 5, stop)
                eventually(lambda stop=stop: read(rollbook.open(url).run("r")) == list(range(stop)))
                assert rollbook.open(url).run("r").state == "running"
            assert run.finish()
            eventually(lambda: not list(spool.iterdir()))
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0].count("Forwarded") == 1
        finally:
            process.kill()
    assert (rollbook.open(url).run("r").state, globbed(store)) == ("finished", list(range(15)))
    assert len(list(store.glob("*/steps/**/*.parquet"))) == 1

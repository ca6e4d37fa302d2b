"""The loop does not wait for the spool's disk until its backlog is full."""

import os
import threading

import rollbook


def test_a_loop_of_many_agents_goes_on_while_the_disk_hangs(store, monkeypatch):
    sync, is_back, waits = os.fsync, threading.Event(), []

    def hang(fd):
        waits.append(is_back.wait(20))
        sync(fd)

    agents = dict.fromkeys(range(100), 1.0)
    with rollbook.init(url=store, mode="offline") as run:
        recorder = run.agent_recorder()
        recorder.reset(agents)
        assert run.flush()
        monkeypatch.setattr(os, "fsync", hang)
        for _ in range(300):  # two batches, and less than the backlog
            recorder.step(agents, agents, agents, False)
        is_back.set()
    assert waits
    assert all(waits)

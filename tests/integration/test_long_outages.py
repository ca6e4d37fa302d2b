"""Faults that take real time: exit timeouts, what `kill -9` can cost, and growth."""

import os
import signal
import subprocess
import sys
import time

import pytest

import rollbook
from support.counting import globbed, record_steps
from support.processes import eventually, rollbook_command

TRAINER = """
import itertools, os, signal, sys, time
import rollbook

signal.signal(signal.SIGINT, signal.default_int_handler)
recorder = rollbook.init(url=sys.argv[1], id="r").recorder()
recorder.reset(0)
for number in itertools.count():
    recorder.step(number, 0, 0.0, False)
    os.write(1, f"{time.monotonic()}\\n".encode())
    time.sleep(0.01)
"""


@pytest.fixture
def stalled(serve, store):
    """A trainer whose server has frozen under it, and that server."""
    server = serve()
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER, server.url], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as trainer:
        try:
            eventually(lambda: [run for run in rollbook.open(store).runs() if run.steps().num_rows])
            server.process.send_signal(signal.SIGSTOP)
            os.waitpid(server.process.pid, os.WUNTRACED)
            yield trainer, server
        finally:
            trainer.kill()


def synced(server, store):
    server.process.send_signal(signal.SIGCONT)
    assert rollbook_command("sync", "--url", server.url).returncode == 0
    steps = globbed(store)
    assert steps == list(range(len(steps)))
    return len(steps)


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]], ids=["sigterm", "ctrl-c twice"])
def test_a_trainer_ends_while_its_server_is_frozen_and_says_where_the_data_is(stalled, store, signals):
    trainer, server = stalled
    for number in signals:
        time.sleep(2)
        trainer.send_signal(number)
    steps, errors = trainer.communicate(timeout=45 if len(signals) == 1 else 15)
    assert "send it with: rollbook sync" in errors
    assert synced(server, store) >= len(steps.split())
    assert rollbook.open(store).run("r").state == "failed"


def test_kill_9_loses_at_most_two_seconds_even_with_a_frozen_server(stalled, store):
    trainer, server = stalled
    time.sleep(5)
    trainer.kill()
    times = list(map(float, trainer.communicate()[0].split()))
    assert times[-1] - times[min(synced(server, store), len(times) - 1)] <= 2
    assert rollbook.open(store).run("r").state == "lost"


def test_many_processes_record_on_one_folder(store):
    script = """
import sys, rollbook
for number in range(int(sys.argv[2]), 60, 6):
    with rollbook.init(url=sys.argv[1], id="r") as run:
        run.log({"n": number})
"""
    commands = [[sys.executable, "-c", script, str(store), str(first)] for first in range(6)]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 6
    assert globbed(store, "metrics", "value") == list(range(60))


def test_a_thousand_short_streams_give_a_few_files(store):
    run = rollbook.init(url=store)
    for number in range(1000):
        record_steps(run.recorder(), number, number + 1)
    assert run.finish(None)
    assert globbed(store) == list(range(1000))
    # Even a run's only writer keeps a part of `clock`, since it cannot know that no other will join.
    tables = sorted(part.relative_to(store / "default").parts[0] for part in store.rglob("*.parquet"))
    assert tables == ["clock", "episodes", "finals", "steps", "streams"]


def test_a_forked_writer_outlasts_a_restart_of_its_server(serve, store):
    script = """
import os, sys, rollbook
run = rollbook.init(url=sys.argv[1])
if not (child := os.fork()):
    for number in range(3):
        run.log({"n": number})
        print(run.flush(3 if number == 1 else 60), flush=True)
        input()
    sys.exit(not run.finish())
sys.exit(os.waitpid(child, 0)[1] != 0 or not run.finish())
"""
    server = serve()
    command = [sys.executable, "-c", script, server.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as trainer:
        assert trainer.stdout.readline() == "True\n"
        assert server.stop() == 0
        trainer.stdin.write("\n")
        assert trainer.stdout.readline() == "False\n"
        serve(port=server.port)
        assert trainer.communicate("\n\n")[0] == "True\n"
    assert trainer.returncode == 0
    assert globbed(store, "metrics", "value") == [0, 1, 2]

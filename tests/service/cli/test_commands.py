"""`runs`, `show`, `sql` and `sync`, and how every command fails."""

import csv
import io
import json
import math
import os
import pty
import signal
import socket
import subprocess
import sys
from typing import NamedTuple

import click
import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook_service import cli
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.processes import COMMAND, eventually, python

HOSTILE = "[bold]x[/] \x1b]0;title\x07\x9b2J :smile:\nnext"
SHOWN = r"[bold]x[/] \x1b]0;title\x07\x9b2J :smile:\nnext"


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        return Done(cli.run(list(map(str, arguments))), *capsys.readouterr())

    return run


def play(recorder, rewards, last_info=None, ends=True):
    recorder.reset(np.zeros(2, np.float32))
    for t, reward in enumerate(rewards, start=1):
        last = t == len(rewards)
        recorder.step(t, np.full(2, t, np.float32), reward, last and ends, info=last_info if last else None)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A store of three runs, which tests only read."""
    folder = tmp_path_factory.mktemp("recorded")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("ROLLBOOK_MODE", "ROLLBOOK_RUN_ID"):
            patch.delenv(name, raising=False)
        patch.setenv("ROLLBOOK_SPOOL", str(folder / "spool"))
        patch.setenv("ROLLBOOK_USER", "ada")
        config = {"lr": 0.1, "clip": math.inf, "size": (4, 4), "note": None}
        with rollbook.init("maze", id="a1", name="first", group="g", config=config, url=folder) as run:
            plain, monitored = run.recorder(name="plain"), run.recorder(name="monitored", phase="eval")
            play(plain, [1, 2])
            play(plain, [1, 2, 3, 4])
            play(plain, [100], ends=False)
            play(monitored, [0.5])
            play(monitored, [0.5], {"episode": {"r": 40.0, "l": 2}})
            for step, loss in enumerate([3.0, 1.0, 2.0, math.nan]):
                run.log({"loss": loss}, step=step)
            run.save_qtable(np.eye(2), step=1)
            run.save_qtable(np.eye(2), step=2)
        with (
            pytest.raises(KeyError),
            rollbook.init("maze", id="a2", name=HOSTILE, config={HOSTILE: HOSTILE}, url=folder),
        ):
            raise KeyError
        with rollbook.init("talk", id="b1", name="pair", url=folder) as run:
            agents = run.agent_recorder()
            agents.reset({"ann": 0, 7: 1})
            ends = {"ann": True, 7: True}
            agents.step({"ann": "up", 7: "down"}, {}, {"ann": -math.inf, 7: 1}, ends, messages=[("ann", 7, b"hi")])
    return folder


def test_runs_lists_and_filters(command, recorded):
    first = command("runs", "--url", recorded, "--json").json[0]
    expected = {"name": "first", "id": "a1", "state": "finished", "steps": 9, "episodes": 5, "user": "ada"}
    assert {name: first[name] for name in expected} == expected
    assert first["size_bytes"] == sum(part.stat().st_size for part in recorded.glob("maze/*/a1/**/*.parquet"))
    for filters, ids in [
        ([], ["a1", "a2", "b1"]),
        (["--project", "talk"], ["b1"]),
        (["--group", "g"], ["a1"]),
        (["--state", "failed"], ["a2"]),
        (["--state", "running"], []),
    ]:
        assert [run["id"] for run in command("runs", "--url", recorded, "--json", *filters).json] == ids
    line = command("runs", "--url", recorded).out.splitlines()[1]
    assert line.split()[:8] == ["maze", "first", "a1", "g", "finished", "9", "5", "ada"]


def test_a_live_run_is_shown_through_a_server_with_its_drops(command, server):
    with raw.Call(server.url) as call:
        call.send(status={"dropped": {"spool full": 1234}})
        for arguments in (["runs"], ["show", "r1"]):
            out = command(*arguments, "--url", server.url).out
            assert "running" in out
            assert "spool full: 1,234" in out


def test_show_scores_leave_out_the_interrupted_and_prefer_a_monitors(command, recorded):
    shown = command("show", "first", "--url", recorded, "--json").json
    phases = {phase.pop("phase"): phase for phase in shown["phases"]}
    assert phases["train"] == {
        "episodes": 2,
        "interrupted": 1,
        "length": 3,
        "mean": 6.5,
        "std": 3.5,
        "min": 3,
        "max": 10,
        "last_100": 6.5,
    }
    assert (phases["eval"]["episodes"], phases["eval"]["mean"]) == (1, 40)
    assert shown["config"] == {"lr": 0.1, "clip": "Infinity", "size": [4, 4], "note": None}
    assert shown["metrics"] == [{"name": "loss", "count": 4, "step": 3, "last": "NaN", "min": 1, "max": 3}]
    assert [(saved["version"], saved["step"]) for saved in shown["qtables"]] == [(0, 1), (1, 2)]
    assert [stream["name"] for stream in shown["streams"]] == ["plain", "monitored"]
    lines = [line.split() for line in command("show", "a1", "--url", recorded).out.splitlines()]
    assert ["train", "2", "1", "6.5", "3.5", "3", "10", "6.5", "3"] in lines
    assert ["loss", "4", "3", "NaN", "1", "3"] in lines


def test_show_prints_a_rollout(command, recorded):
    arguments = ("show", "first", "--url", recorded, "--episode", 0, "--stream", "plain")
    steps = command(*arguments, "--json").json["steps"]
    assert [(step["observations"]["agent"], step["rewards"]["agent"]) for step in steps] == [([0, 0], 1), ([1, 1], 2)]
    assert command(*arguments).out.splitlines()[-1].split() == ["1", "[1.0,", "1.0]", "2", "2.0", "terminated"]
    lines = [line.split() for line in command("show", "pair", "--url", recorded, "--episode", 0).out.splitlines()]
    assert ["0", "ann", "0", "up", "-Infinity", "terminated"] in lines
    assert ["0", "7", "1", "down", "1.0", "terminated"] in lines
    assert ["0", "ann", "7", "aGk=", "bytes"] in lines


def test_sql_json_is_strict_and_loses_no_column(command, recorded):
    query = """select 'nan'::double a, 'inf'::double b, ['-inf'::double] c, null::double d, sum(length) e, 1 e,
        map {'k': 1.5} f, date '2020-01-02' g, 18446744073709551615::ubigint h from episodes where run = 'a1'"""
    assert command("sql", query, "--url", recorded, "--json").json == [
        {"a": "NaN", "b": "Infinity", "c": ["-Infinity"], "d": None, "e": 9, "e_1": 1}
        | {"f": {"k": 1.5}, "g": "2020-01-02", "h": 2**64 - 1}
    ]
    assert command("sql", "select 1 where false", "--url", recorded, "--json").json == []


@pytest.mark.parametrize("table", ["runs", "steps", "finals", "episodes", "streams", "messages", "metrics", "qtables"])
def test_sql_prints_every_table(command, recorded, table):
    rows = command("sql", f"from {table}", "--url", recorded, "--project", "maze", "--json").json
    assert (
        len(command("sql", f"from {table}", "--url", recorded, "--project", "maze").out.splitlines()) == len(rows) + 1
    )


def test_csv_text_is_never_a_formula_and_numbers_stay_numbers(command, recorded):
    query = """select '=1+1' "@a", '-2' b, -2 c, '-inf'::double d, null e, 'x,"y"' || chr(10) f, ' +1' g"""
    out = command("sql", query, "--url", recorded, "--csv").out
    assert list(csv.reader(io.StringIO(out))) == [
        ["'@a", "b", "c", "d", "e", "f", "g"],
        ["'=1+1", "'-2", "-2", "-Infinity", "", 'x,"y"\n', "' +1"],
    ]


def test_users_text_stays_text_and_a_pipe_gets_all_of_it(command, recorded):
    for arguments in (["runs"], ["show", "a2"], ["sql", "select name from runs"]):
        out = command(*arguments, "--url", recorded).out
        assert SHOWN in out
        assert all(line.isprintable() for line in out.split("\n"))
    assert command("runs", "--url", recorded, "--json").json[1]["name"] == HOSTILE
    assert "x" * 5000 in command("sql", "select repeat('x', 5000)", "--url", recorded).out


def test_a_narrow_terminal_gets_fewer_columns_and_no_wrapped_line(store, command, monkeypatch):
    rollbook.init("taxi", name="q-learning-seed0", group="q-learning", url=store).finish()
    monkeypatch.setenv("COLUMNS", "80")
    assert "group" in command("runs", "--url", store).out
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    header, row = click.unstyle(command("runs", "--url", store).out).splitlines()
    assert header.split()[:5] == ["project", "name", "id", "state", "steps"]
    assert max(len(header), len(row)) <= 80


def test_a_terminal_gets_no_escape_from_a_value_and_long_cells_are_cut(recorded):
    ours, theirs = pty.openpty()
    arguments = ["sql", "select name, repeat('y', 500) long from runs", "--url", recorded]
    subprocess.run([*COMMAND, *arguments], stdout=theirs, check=True, env=os.environ | {"COLUMNS": "120"})
    os.write(theirs, b"\0")
    shown = b""
    while not shown.endswith(b"\0"):
        shown += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert SHOWN.encode() in shown
    assert b"\x07" not in shown
    assert max(map(len, shown.decode().splitlines())) == 120


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["rnus"], "try runs"),
        (["--nope"], "rollbook --help"),
        (["runs", "--state", "asleep"], "rollbook runs --help"),
        (["runs", "--url"], "rollbook runs --help"),
        (["runs", "--url", "missing"], "no store"),
        (["runs", "--url", "ftp://x"], "grpc://host:port"),
        (["runs", "--project", ""], "project"),
        (["show"], "RUN"),
        (["show", "frist"], "'first'"),
        (["show", ""], "name"),
        (["show", "first", "--episode", "0"], "--stream"),
        (["show", "first", "--episode", "99"], "no episode 99"),
        (["show", "first", "--stream", "plain"], "--episode"),
        (["sql", "selct 1"], "syntax"),
        (["sql", "select 'infinity'::timestamp"], "cast it"),
        (["sql", "from nope"], "episodes"),
        (["sql", "select 1", "--csv", "--json"], "choose one"),
        (["sync", "missing"], "no folder"),
        (["demo", "--url", "grpc://127.0.0.1:1"], "folder"),
        (["serve", "--port", "65536"], "--port"),
        (["serve", "--flush-seconds", "nan"], "at least"),
        (["serve", "--store", "ftp://bucket"], "pass a folder"),
    ],
)
def test_an_error_is_one_line_with_its_remedy(command, recorded, monkeypatch, arguments, words):
    monkeypatch.setenv("ROLLBOOK_URL", str(recorded))
    done = command(*arguments)
    assert (done.status != 0, done.out, done.err.count("\n")) == (True, "", 1)
    assert words in done.err
    assert "unexpected" not in done.err


def test_a_broken_pipe_is_quiet(recorded):
    arguments = [*COMMAND, "sql", "from range(200000)", "--csv", "--url", recorded]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"range"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)


def record_offline(url, id="away"):
    with rollbook.init(id=id, url=url, mode="offline") as run:
        play(run.recorder(), [1, 2, 3])


def rewards_in(store):
    return [x for part in store.glob("*/steps/**/*.parquet") for x in pq.read_table(part)["reward"].to_pylist()]


def test_sync_sends_each_spool_where_it_belongs_once(command, server, store, tmp_path):
    record_offline(server.url, "to-server")
    record_offline(tmp_path / "other", "to-folder")
    assert [outcome["result"] for outcome in command("sync", "--json").json] == ["sent", "sent"]
    assert command("sync", "--json").json == []
    assert rewards_in(store) == rewards_in(tmp_path / "other") == [1, 2, 3]


def test_sync_keeps_a_spool_that_it_cannot_send_and_url_sends_it_elsewhere(command, store, spool):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        record_offline(f"grpc://127.0.0.1:{closed.getsockname()[1]}")
        done = command("sync")
    assert (done.status, done.err.count("\n"), "stays in the spool" in done.err) == (1, 1, True)
    assert command("sync", spool, "--url", store).status == 0
    assert rewards_in(store) == [1, 2, 3]


def test_sync_forwards_a_live_writers_spool(command, store):
    with rollbook.init(url=store, mode="offline") as run:
        play(run.recorder(), [1, 2, 3])
        assert run.flush()
        assert [outcome["result"] for outcome in command("sync", "--json").json] == ["forwarded"]
    assert command("sync").status == 0
    assert (rewards_in(store), rollbook.open(store).runs()[0].state) == ([1, 2, 3], "finished")


@pytest.mark.parametrize("mode", ["offline", "online"], ids=["spool", "journal"])
def test_sync_takes_what_another_host_left_only_with_recover(command, store, tmp_path, mode):
    script = """
        import os, socket, sys, rollbook
        socket.gethostname = lambda: "another-host"
        run = rollbook.init(url=sys.argv[1], mode=sys.argv[2])
        recorder = run.recorder()
        recorder.reset(0)
        recorder.step(0, 1, 5.0, True)
        os._exit(not run.flush())
    """
    assert python(script, store, mode).returncode == 0
    done = command("sync", "--url", store)
    assert (done.status, "--recover" in done.out, bool(list(tmp_path.rglob("*.seg")))) == (0, True, True)
    assert command("sync", "--url", store, "--recover").status == 0
    assert rewards_in(store) == [5]
    assert not list(tmp_path.rglob("*.seg"))


def test_a_ctrl_c_that_lands_in_a_finaliser_still_ends_the_command():
    program = """
import signal, sys, time
from rollbook_service import cli

class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def sleep(seconds, sleep=time.sleep):
    Interrupted()
    sleep(seconds)

time.sleep, sys.argv[1:] = sleep, ["sync", "--follow"]
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.stderr, done.returncode) == (b"", 128 + signal.SIGINT)


def test_sync_follow_sends_what_appears_and_ends_quietly_on_ctrl_c(store):
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        process = subprocess.Popen([*COMMAND, "sync", "--follow"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            assert b"Nothing waits" in process.stdout.readline()
            record_offline(server.url)
            eventually(lambda: rewards_in(store) == [1, 2, 3])
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 128 + signal.SIGINT)
        finally:
            process.kill()

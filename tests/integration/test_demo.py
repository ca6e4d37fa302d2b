"""`rollbook demo`."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from rollbook_service import cli
from rollbook_service.cli import demo, output, taxi


@pytest.mark.timeout(300)
def test_the_demo_learns_and_what_it_suggests_runs(tmp_path, capsys):
    program = Path(sys.executable).with_name("rollbook")
    # Settings for the user's own jobs must not send the demo elsewhere, merge its runs or switch it off.
    theirs = {"ROLLBOOK_URL": "elsewhere", "ROLLBOOK_RUN_ID": "theirs", "ROLLBOOK_MODE": "disabled", "PATH": os.defpath}
    theirs["ROLLBOOK_QUIET"] = ""
    done = subprocess.run([program, "demo"], capture_output=True, text=True, env=os.environ | theirs)
    assert (done.returncode, done.stderr) == (0, "")
    late = duckdb.sql(
        """select avg(total_reward) filter (phase = 'train' and episode >= 1900),
        avg(total_reward) filter (phase = 'eval')
        from 'rollbook-data/taxi/episodes/*/*.parquet' group by run"""
    ).fetchall()
    assert len(late) == 3
    for trained, greedy in late:
        assert min(trained, greedy) > 0
        assert f"{trained:+.1f}" in done.stdout
    versions = duckdb.sql("select count(distinct version) from 'rollbook-data/taxi/qtables/*/*.parquet' group by run")
    assert versions.fetchall() == [(5,)] * 3

    best, worst = re.findall(r"ride of \S+, played again: episode [\d,]+, \d+ steps, (\S+)\n.*\+-{9}\+", done.stdout)
    assert int(best) > 0 > int(worst) and done.stdout.count("@") == 12
    suggestions, _, dashboard = done.stdout.partition("\nNext\n")[2].partition("\n\n")
    assert shlex.split(dashboard.splitlines()[-1])[1:] == ["serve", "--store", "rollbook-data"]
    first, *others = suggestions.splitlines()
    pasted = subprocess.run(first, shell=True, capture_output=True, text=True, env=os.environ | theirs)
    assert "q-learning-seed2" in pasted.stdout
    assert others
    for line in others:
        assert cli.run(shlex.split(line)[1:]) == 0, capsys.readouterr().err


def test_a_second_demo_adds_runs_with_names_of_their_own_beside_a_server(server, store, monkeypatch, capsys):
    whole = taxi.Config
    monkeypatch.setattr(demo, "_SEEDS", (0,))
    monkeypatch.setattr(taxi, "Config", lambda seed: whole(seed, episodes=50))
    for _ in range(2):
        assert cli.run(["demo", "--url", str(store)]) == 0
    capsys.readouterr()
    assert cli.run(["sql", "select name from runs order by started_at", "--csv", "--url", str(store)]) == 0
    assert capsys.readouterr().out.split() == ["name", "q-learning-seed0", "q-learning-2-seed0"]


def test_a_suggestion_names_the_program_as_the_shell_can_find_it(tmp_path, monkeypatch):
    program = tmp_path / ".venv/bin/rollbook"
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    monkeypatch.setattr(sys, "argv", [str(program)])
    monkeypatch.delenv("MAKELEVEL", raising=False)
    assert output.command_text("show", "a b") == ".venv/bin/rollbook show 'a b'"
    monkeypatch.setenv("PATH", str(program.parent))
    assert output.command_text("runs") == "rollbook runs"

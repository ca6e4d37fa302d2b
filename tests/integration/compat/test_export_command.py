"""`rollbook export`."""

import json
import math
import os
import pickle

import pytest

import rollbook
from rollbook_service import cli
from support.marlax import Agent, env_of, expected_columns, file_columns, log, numbered_tables, random_frames
from support.processes import rollbook_command


def export(url, *arguments):
    return cli.run(["export", *map(str, arguments), "--url", str(url)])


def record(url, name, rewards):
    with rollbook.init(name=name, url=url) as run:
        recorder = run.recorder()
        for reward in rewards:
            recorder.reset(0)
            recorder.step(1, 2, reward, True)


def test_jsonl_has_a_strict_line_for_each_rollout_of_each_run(url, tmp_path):
    record(url, "a", [1.0, math.nan])
    record(url, "b", [3.0])
    done = rollbook_command("export", "b", "a", "b", "--format", "jsonl", "--out", "new/all.jsonl", "--url", url)
    assert (done.returncode, done.stderr) == (0, "")
    lines = (tmp_path / "new" / "all.jsonl").read_text().splitlines()
    assert [json.loads(line)["steps"][0]["rewards"]["agent"] for line in lines] == [3.0, 1.0, "NaN"]
    assert os.listdir(tmp_path / "new") == ["all.jsonl"]


def test_jsonl_replaces_a_file_only_by_force(store, tmp_path, capsys):
    record(store, "a", [1.0])
    out = tmp_path / "a.jsonl"
    out.write_text("mine")
    assert export(store, "a", "--format", "jsonl", "--out", out) == 1
    assert "--force" in capsys.readouterr().err and out.read_text() == "mine"
    assert export(store, "a", "--format", "jsonl", "--out", out, "--force") == 0
    assert json.loads(out.read_text())["episode"] == 0


def test_an_export_that_fails_leaves_the_old_file(store, tmp_path):
    record(store, "a", [1.0])
    next(store.glob("*/steps/*/*/*.parquet")).write_bytes(b"damaged")
    (tmp_path / "out").mkdir()
    out = tmp_path / "out" / "a.jsonl"
    out.write_text("mine")
    assert export(store, "a", "--format", "jsonl", "--out", out, "--force") == 1
    assert os.listdir(out.parent) == ["a.jsonl"] and out.read_text() == "mine"


def test_marlax_writes_plain_pickles_of_the_latest_agents(new_tracer, tracer_url, tmp_path):
    tracer, out = new_tracer(), tmp_path / "out"
    tracer.export_agents(env_of(numbered_tables(12)))
    assert export(tracer_url, "experiment", "--format", "marlax", "--out", out) == 0
    found = [pickle.loads((out / "qvals" / f"agent_{number}.pkl").read_bytes()) for number in range(12)]
    assert found == numbered_tables(12)
    tracer.export_agents(env_of(numbered_tables(2, 50)))
    assert export(tracer_url, "experiment", "--format", "marlax", "--out", out, "--force") == 0
    assert [agent.q_table for agent in new_tracer(out).import_agents(Agent)] == numbered_tables(2, 50)


def test_marlax_writes_nothing_if_it_would_replace_anything(new_tracer, log_path, capsys):
    frames, tracer = random_frames(5), new_tracer()
    log(tracer, frames)
    tracer.export_agents(env_of(numbered_tables(1)))
    file = log_path / "logs" / "training_0.parquet"
    file.write_text("mine")
    arguments = (log_path / "rollbook", "experiment", "--format", "marlax", "--out", log_path)
    assert export(*arguments) == 1
    assert "training_0.parquet" in capsys.readouterr().err
    assert file.read_text() == "mine" and not (log_path / "qvals").exists()
    assert export(*arguments, "--force") == 0
    assert file_columns(file) == expected_columns(frames)


def test_marlax_gives_each_of_several_runs_a_folder(new_tracer, store, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_URL", str(store))
    for seed in range(2):
        log(new_tracer(tmp_path / f"seed_{seed}"), random_frames(5, seed=seed))
    assert export(store, "seed_0", "seed_1", "--format", "marlax", "--out", "out") == 0
    for seed in range(2):
        path = tmp_path / "out" / f"seed_{seed}" / "logs" / "training_0.parquet"
        assert file_columns(path) == expected_columns(random_frames(5, seed=seed))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a", "--format", "marlax", "--out", "out"], "no frames or agents from a MARLAX tracer"),
        (["a", "absent", "--format", "jsonl", "--out", "out"], "no run with the id or name 'absent'"),
        (["a", "--format", "jsonl", "--out", "."], "is a folder"),
        (["a", "--format", "jsonl", "--out", "store/_format.json/out"], "cannot write to"),
        (["a", "--format", "xml", "--out", "out"], "jsonl"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(store, tmp_path, capsys, arguments, words):
    record(store, "a", [1.0])
    assert export(store, *arguments) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and not (tmp_path / "out").exists()

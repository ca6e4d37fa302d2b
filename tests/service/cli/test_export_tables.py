"""`rollbook export` to Parquet, CSV and JSON lines: what is chosen, what is left out, and what is refused."""

import csv
import json
import math
import os
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook_service import cli


@pytest.fixture
def export(store, capsys):
    """Runs the command, and returns its status and all that it printed."""

    def run(*arguments, url=store):
        status = cli.run(["export", *map(str, arguments), "--url", str(url)])
        return status, "".join(capsys.readouterr())

    return run


def record(url, name, rewards, **options):
    """An episode of two steps for each reward, and then one that is interrupted."""
    with rollbook.init(name=name, url=url) as run:
        recorder = run.recorder(**options)
        for reward in rewards:
            recorder.reset(np.zeros((2, 2), np.float32))
            recorder.step(0, np.full((2, 2), 0.1, np.float32), 0.0, False)
            recorder.step(1, np.ones((2, 2), np.float32), reward, True)
        recorder.reset(np.zeros((2, 2), np.float32))
        recorder.step(0, np.ones((2, 2), np.float32), 0.0, False)
        run.log({"loss": 0.5})


def record_pair(store):
    """Agents with different spaces. `b` lives twice in episode 0, and is interrupted in episode 1."""
    with rollbook.init(name="pair", url=store) as run:
        recorder, both = run.agent_recorder(), {"a": 0, "b": "text"}
        recorder.reset(both)
        recorder.step({"a": 1, "b": 1}, both, {"a": 1.0, "b": 2.0}, {"b": True}, messages=[("a", "b", "hi")])
        recorder.step({"a": 1}, both, {"a": 1.0}, {})
        recorder.step({"a": 1, "b": 1}, both, {"a": 1.0, "b": 20.0}, {"__all__": True})
        recorder.reset(both)
        recorder.step({"a": 1, "b": 1}, both, {"a": 5.0, "b": 2.0}, {"a": True}, messages=[("a", "b", "bye")])


def lines(path):
    with open(path, encoding="utf-8") as file:
        return list(map(json.loads, file))


def test_parquet_has_the_steps_of_complete_episodes_as_recorded(url, export):
    record(url, "a", [1.0, math.inf])
    record(url, "b", [3.0])
    status, printed = export("a", "b", "--format", "parquet", "--out", "new/steps.parquet", url=url)
    assert status == 0 and "6 rows of steps of 2 runs" in printed
    assert "Left out 2 incomplete episodes: 2 interrupted." in printed
    steps = pq.read_table("new/steps.parquet")
    assert steps["reward"].to_pylist() == [0, 1, 0, math.inf, 0, 3]
    assert steps["obs"].to_pylist() == [[0] * 4, [np.float32(0.1)] * 4] * 3
    assert steps.schema.field("obs").metadata[b"shape"] == b"[2, 2]"
    assert os.listdir("new") == ["steps.parquet"] and not [name for name in os.listdir() if name.startswith(".")]


@pytest.mark.parametrize(
    "where",
    [
        "ntile(10) over (order by total_reward desc) = 1",
        "total_reward > (select quantile_cont(total_reward, 0.9) from episodes) -- of these runs alone",
    ],
)
def test_the_best_tenth_is_one_command(store, export, where):
    rewards = np.random.default_rng(0).permutation(19) + 1.0
    record(store, "a", rewards)
    record(store, "better", [100.0] * 9)
    status, printed = export("a", "--format", "jsonl", "--out", "best", "--where", where)
    assert status == 0 and "Left out" not in printed
    assert [line["episode"] for line in lines("best")] == np.flatnonzero(rewards > 17).tolist()


def test_an_interrupted_episode_takes_no_place_in_the_best_tenth(store, export):
    record(store, "a", [-5.0, math.nan, -2.0, -3.0])
    where = "ntile(10) over (order by nullif(total_reward, 'NaN'::double) desc) = 1"
    _, printed = export("a", "--format", "jsonl", "--out", "best", "--where", where)
    assert [line["episode"] for line in lines("best")] == [2] and "1 interrupted" in printed
    export("a", "--format", "jsonl", "--out", "any", "--where", where, "--keep-incomplete")
    assert [line["episode"] for line in lines("any")] == [4]


def test_rllib_gets_the_widest_dtype_and_tensors_that_arrow_can_read(store, export):
    flags = np.array([True, False])
    for name, action in (("narrow", np.float32(0.5)), ("wide", 0.1), ("whole", 1)):
        with rollbook.init(name=name, url=store) as run:
            recorder = run.recorder()
            for terminated in (True, False):
                recorder.reset(flags)
                recorder.step(action, flags, 1.0, terminated)
    _, printed = export("narrow", "wide", "--format", "rllib", "--out", "out")
    assert "Exported 2 episodes" in printed and "Left out 2 incomplete episodes" in printed
    rows = pq.read_table("out")
    assert rows["actions"].to_pylist() == [0.5, 0.1]
    assert rows["obs"].combine_chunks().to_numpy_ndarray().tolist() == [[1, 0], [1, 0]]
    status, printed = export("wide", "whole", "--format", "rllib", "--out", "mixed")
    assert status == 1 and "float64" in printed and "int64" in printed and not os.path.exists("mixed")


def test_a_condition_may_use_infos_and_other_tables(store, export):
    with rollbook.init(name="a", url=store) as run:
        for name in ("arena", "garden"):
            recorder = run.recorder(name=name)
            for info in ({}, {"collisions": 0}, {"collisions": 2}):
                recorder.reset(name)
                recorder.step(1, name, 1.0, True, info=info)
    where = "info_sums['collisions'] > 0 and stream in (select stream from streams where name = 'arena')"
    assert export("a", "--format", "parquet", "--out", "out", "--table", "finals", "--where", where)[0] == 0
    assert pq.read_table("out", columns=["episode", "obs"]).to_pylist() == [{"episode": 2, "obs": "arena"}]


def test_open_and_unsampled_episodes_are_counted_and_can_be_kept(store, export):
    with rollbook.init(name="live", url=store) as run:
        for sample in (0.0, 1.0):
            recorder = run.recorder(sample=sample)
            recorder.reset(0)
            recorder.step(1, 1, 1.0, True)
        recorder.reset(0)
        recorder.step(1, 1, 2.0, False)
        assert run.flush()
        _, printed = export("live", "--format", "parquet", "--out", "whole")
        assert "Left out 2 incomplete episodes: 1 without all steps, 1 not ended." in printed
        assert "Left out" not in export("live", "--format", "parquet", "--out", "all", "--keep-incomplete")[1]
        assert "Left out" not in export("live", "--format", "parquet", "--out", "ended", "--table", "episodes")[1]
    assert pq.read_table("whole")["reward"].to_pylist() == [1]
    assert pq.read_table("all")["reward"].to_pylist() == [1, 2]
    assert sorted(pq.read_table("ended")["has_steps"].to_pylist()) == [False, True]


def test_what_a_resumed_run_has_replaced_is_not_exported(store, export):
    for resume_step, rewards in ((None, [1.0, 2.0]), (1, [3.0])):
        with rollbook.init(id="a", url=store, resume_step=resume_step) as run:
            recorder = run.recorder()
            for reward in rewards:
                recorder.reset(0)
                recorder.step(1, 1, reward, True)
    assert "Left out" not in export("a", "--format", "parquet", "--out", "out")[1]
    assert pq.read_table("out")["reward"].to_pylist() == [1, 3]


def test_with_several_agents_a_table_has_the_chosen_lives_and_jsonl_whole_episodes(store, export):
    record_pair(store)
    status, printed = export("pair", "--format", "parquet", "--out", "out")
    assert status == 1 and "no one column can hold" in printed and "--where" in printed
    status, printed = export("pair", "--format", "parquet", "--out", "b", "--where", "agent = 'b' and total_reward < 9")
    assert status == 0 and "Left out 1 incomplete life: 1 interrupted." in printed
    assert pq.read_table("b", columns=["obs", "reward"]).to_pylist() == [{"obs": "text", "reward": 2}]
    export("pair", "--format", "parquet", "--out", "said", "--table", "messages", "--where", "total_reward = 20")
    assert pq.read_table("said")["payload"].to_pylist() == ['"hi"']
    _, printed = export("pair", "--format", "jsonl", "--out", "out", "--where", "agent = 'a'")
    assert "Left out 1 incomplete episode: 1 interrupted." in printed
    assert [(line["episode"], line["agents"]) for line in lines("out")] == [(0, ["a", "b"])]


def test_csv_keeps_shapes_and_digits_and_text_stays_text(store, export):
    obs = np.array([[0.1, math.nan], [-math.inf, 1e-30]], np.float32)
    with rollbook.init(name="a", url=store) as run:
        recorder = run.recorder(phase="=1+1")
        recorder.reset(obs)
        recorder.step('@cmd,"x"\n', obs, -0.1, True, info={"big": 2**63 - 1})
        run.log({"-loss": -1.5})
    assert export("a", "--format", "csv", "--out", "steps")[0] == 0
    assert export("a", "--format", "csv", "--out", "metrics", "--table", "metrics")[0] == 0
    with open("steps", newline="") as steps, open("metrics", newline="") as metrics:
        (step,), (metric,) = csv.DictReader(steps), csv.DictReader(metrics)
    assert (step["phase"], step["action"], step["reward"]) == ("'=1+1", '\'@cmd,"x"\n', "-0.1")
    assert np.array(json.loads(step["obs"]), np.float32).tobytes() == obs.tobytes()
    assert json.loads(step["info"]) == {"big": 2**63 - 1}
    assert (metric["name"], metric["value"]) == ("'-loss", "-1.5")


def test_a_mistake_is_one_line_and_writes_nothing(store, export, monkeypatch):
    record(store, "a", [1.0])
    os.mkfifo("pipe")
    for module in ("minari", "tensorboard"):
        monkeypatch.setitem(sys.modules, module, None)
    for arguments, words in [
        (["csv", "--where", "rewrd > 1"], "total_reward"),
        (["csv", "--where", "length >"], "--where must be a condition"),
        (["csv", "--where", "length"], "true or false"),
        (["csv", "--where", " "], "--where is empty"),
        (["jsonl", "--where", "length > 99"], "no episode passes --where"),
        (["parquet", "--where", "length = 1"], "1 interrupted; --keep-incomplete"),
        (["csv", "--table", "metrics", "--where", "true"], "belong to none"),
        (["csv", "--table", "stepz"], "'steps'"),
        (["jsonl", "--table", "steps"], "is for parquet, csv"),
        (["marlax", "--where", "true"], "takes no --where"),
        (["minari"], "pip install '.[minari]'"),
        (["tensorboard"], "pip install '.[tensorboard]'"),
        (["csv", "--force", "--out", "pipe"], "a device or a pipe"),
    ]:
        status, printed = export("a", "--out", "new/out", "--format", *arguments)
        assert status and words in printed and len(printed.splitlines()) == 1, printed
        assert set(os.listdir()) <= {"store", "spool", "pipe"}

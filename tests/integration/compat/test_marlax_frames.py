"""Frames through the tracer: into the legacy files, into the store, and from the store into the same files again."""

import gc
import json
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook.compat.marlax import Tracer
from rollbook.compat.marlax._stored_frames import StoredFrames, frame_streams
from rollbook_service import cli
from support.marlax import Agent, env_of, expected_columns, file_columns, frame, log, numbered_tables, random_frames
from support.processes import eventually, python

TESTS = Path(__file__).parents[2]


def stored(log_path, url=None):
    return rollbook.open(url or log_path / "rollbook").run(json.loads((log_path / "rollbook.json").read_text())["run"])


def rebuilt(log_path, url=None):
    """The `logs` folder of an export."""
    url, out = str(url or log_path / "rollbook"), log_path.parent / "rebuilt"
    assert cli.run(["export", stored(log_path, url).id, "--format", "marlax", "--out", str(out), "--url", url]) == 0
    return out / "logs"


def script(text, log_path):
    head = f"import sys; sys.path.insert(0, {str(TESTS)!r})\nimport os, signal, time\nfrom support.marlax import *\n"
    return head + f"from rollbook.compat.marlax import Tracer\ntracer = Tracer({str(log_path)!r})\n" + text


def test_the_cases_give_their_columns_in_the_files_and_in_an_export(new_tracer, log_path, tracer_url):
    streams = json.loads((TESTS / "data" / "cases" / "frames.json").read_text())["streams"]
    tracer = new_tracer()
    for stream in streams:
        frames = [
            (
                given["step"],
                (tuple(map(tuple, given["positions"])), given["reward_loc"]),
                given["rewards"],
                given["info"],
            )
            for given in stream["frames"]
        ]
        log(tracer, frames, stream["regime_idx"], stream["who"])
    for folder in (log_path / "logs", rebuilt(log_path, tracer_url)):
        assert len(os.listdir(folder)) == len(streams)
        for stream in streams:
            found = pd.read_parquet(folder / f"{stream['who']}_{stream['regime_idx']}.parquet")
            found = found.astype(object).where(found.notna(), None).to_dict("list")
            assert list(found.items()) == list(stream["expected"].items())
    assert (log_path / "rollbook").exists() == (not tracer_url.startswith("grpc"))


@pytest.mark.parametrize(
    ("count", "agents", "ends"), [(1, 1, 0), (1, 2, 1), (300, 1, 0.5), (50, 3, 1), (400, 12, 0.1), (30_000, 2, 0.001)]
)
def test_generated_frames_come_back_in_order(new_tracer, log_path, count, agents, ends):
    frames = random_frames(count, agents, ends=ends)
    log(new_tracer(), frames, regime_idx=3)
    for folder in (log_path / "logs", rebuilt(log_path)):
        assert file_columns(folder / "training_3.parquet") == expected_columns(frames, 3)


@pytest.mark.parametrize("ends", [0, 0.05, 0.6])
def test_an_export_is_the_same_wherever_its_windows_are_cut(new_tracer, log_path, ends):
    frames, tracer = random_frames(60, ends=ends), new_tracer()
    log(tracer, frames)
    tracer.close()
    run = stored(log_path)
    windows = list(StoredFrames(run, frame_streams(run)[0], window_rows=14))
    expected = dict(expected_columns(frames))
    assert max(map(len, windows)) <= 7
    assert np.concatenate([window.frame_idx for window in windows]).tolist() == expected["frame_idx"]
    assert np.concatenate([window.positions[1][0] for window in windows]).tolist() == expected["a2x"]


def test_a_frame_is_a_step_whose_state_is_the_observation_that_followed(new_tracer, log_path, tracer_url):
    states = [(((n, 1), (2, n)), place) for n, place in enumerate([None, "ul", "ul", "dr"])]
    frames = [frame(10 * n, *state, (n, -n), terminated=n == 2) for n, state in enumerate(states)]
    log(new_tracer(), frames, who="testing")
    run = stored(log_path, tracer_url)
    columns = ["phase", "episode", "agent", "length", "total_reward", "outcome"]
    assert [tuple(row.values()) for row in run.episodes(columns=columns).to_pylist()] == [
        ("eval", 0, "agent_0", 3, 3.0, "terminated"),
        ("eval", 0, "agent_1", 3, -3.0, "terminated"),
        ("eval", 1, "agent_0", 1, 3.0, "interrupted"),
        ("eval", 1, "agent_1", 1, -3.0, "interrupted"),
    ]
    rollout = run.rollout(0, "testing_0")
    assert rollout.values("obs", "agent_1") == [None, *states[:2]]
    assert [info["frame_idx"] for info in rollout.values("info", "agent_1")] == [0, 10, 20]
    assert rollout.params == {"who": "testing", "regime_idx": 0, "agents": 2}
    finals = run.scan("finals", agent="agent_0").read_all().sort_by("episode")["obs"].to_pylist()
    assert [(final["0"]["0"]["0"], final["1"]) for final in finals] == [(2, "ul"), (3, "dr")]


@pytest.mark.parametrize("regime_idx", [-1, np.int32(7), 2.5, "late", None])
def test_any_steps_and_regime_are_rebuilt(new_tracer, log_path, regime_idx):
    frames = [frame(step) for step in (5, 5, -3, 2**63 - 1, np.int16(4), 1e3, 0)]
    log(new_tracer(), frames, regime_idx)
    for folder in (log_path / "logs", rebuilt(log_path)):
        assert file_columns(folder / f"training_{regime_idx}.parquet") == expected_columns(frames, regime_idx)


def test_who_is_any_text_and_never_leaves_the_folder(new_tracer, log_path):
    names = ["Mon essai é", "../up", "/abs", "a/b", "a%2Fb", "", "nul\0\n", "x" * 3000, "x" * 3001, "\udcff", "[*]"]
    tracer = new_tracer()
    with pytest.warns(rollbook.RollbookWarning, match="kept shortened"):
        for number, who in enumerate(names):
            log(tracer, [frame(number)], who=who)
    assert sorted(os.listdir(log_path)) == ["logs", "rollbook", "rollbook.json"]
    files = {path.name: dict(file_columns(path))["frame_idx"] for path in (log_path / "logs").iterdir()}
    assert sorted(files.values()) == [[number] for number in range(len(names))]
    assert files["Mon essai é_0.parquet"] == [0] and not any("earlier" in name for name in files)
    assert {path.name: dict(file_columns(path))["frame_idx"] for path in rebuilt(log_path).iterdir()} == files
    assert [rollout.params["who"] for rollout in stored(log_path).rollouts()] == names


def test_values_are_copied_at_the_call(new_tracer, log_path):
    tracer, positions, rewards, info = new_tracer(), np.zeros((2, 2), np.int8), np.zeros(2, np.float32), frame()[3]
    tracer._init_logger(10, 0)
    for step in range(3):
        positions[:], rewards[:], info["activated"] = step, step / 2, np.bool_(step == 1)
        tracer._log_frame(step, (positions, np.str_("ul")), rewards, info)
    tracer._flush_logger()
    found = dict(file_columns(log_path / "logs" / "training_0.parquet"))
    assert (found["a2y"], found["r1"], found["activated"]) == ([0, 1, 2], [0, 0.5, 1], [False, True, False])


def test_non_finite_rewards_stay_distinct(new_tracer, log_path):
    log(new_tracer(), [frame(rewards=(math.nan, math.inf)), frame(rewards=(-math.inf, -0.0))])
    for folder in (log_path / "logs", rebuilt(log_path)):
        found = dict(file_columns(folder / "training_0.parquet"))
        assert repr((found["r1"], found["r2"])) == "([nan, -inf], [inf, -0.0])"


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (frame(1.5), "its step is 1.5"),
        (frame(positions=((1, 2), (3, "4"))), "its coordinate is '4'"),
        (frame(reward_loc=["ul"]), "its reward_loc is"),
        (frame(rewards=(None, 1)), "its reward is None"),
        (frame(collected="no"), "its collected is 'no'"),
        (frame(rewards=(1,)), "2 positions and 1 rewards"),
        (frame(positions=((1, 2),), rewards=(1,)), "has 2 agents, not 1"),
        (frame(positions=((1, 2, 3), (4,))), "it is not"),
        ((*frame()[:3], {}), "activated"),
    ],
)
def test_a_wrong_frame_is_named_and_counted_and_costs_no_other(new_tracer, log_path, wrong, cause):
    good = random_frames(4)
    with pytest.warns(rollbook.RollbookWarning, match=re.escape(cause)):
        log(new_tracer(), [*good[:2], wrong, *good[2:]])
    assert file_columns(log_path / "logs" / "training_0.parquet") == expected_columns(good)
    assert stored(log_path).dropped == {"frames": 1}


def test_a_frame_outside_a_stream_says_what_to_call(new_tracer):
    with pytest.warns(rollbook.RollbookWarning, match="call _init_logger first"):
        new_tracer()._log_frame(*frame())


def test_a_tracer_is_truthy_and_writes_nothing_until_it_records(new_tracer, log_path):
    tracer = new_tracer()
    tracer._flush_logger()
    assert tracer and not log_path.exists()


def test_flushing_twice_is_harmless_and_a_new_stream_ends_the_last(new_tracer, log_path):
    tracer = new_tracer()
    tracer._init_logger(10, 0)
    tracer._log_frame(*frame())
    log(tracer, [frame()], 1)
    tracer._flush_logger()
    log(tracer, [], 2)
    assert sorted(os.listdir(log_path / "logs")) == ["training_0.parquet", "training_1.parquet"]


def test_a_later_tracer_joins_the_run_and_its_clock(new_tracer, log_path, tracer_url):
    first = new_tracer()
    log(first, random_frames(7))
    log(new_tracer(), [frame(terminated=True)], who="testing")
    copy = pickle.loads(pickle.dumps(first))
    log(copy, [frame(terminated=True)], 1)
    copy.close()
    (run,) = rollbook.open(tracer_url).runs()
    assert run.name == "experiment"
    assert run.episodes(stream=["testing_0", "training_1"], agent="agent_0")["step"].to_pylist() == [7, 8]


def test_legacy_files_can_be_turned_off(new_tracer, log_path):
    frames = random_frames(5)
    log(new_tracer(legacy_files=False), frames)
    assert not (log_path / "logs").exists()
    assert file_columns(rebuilt(log_path) / "training_0.parquet") == expected_columns(frames)


def test_a_legacy_file_that_cannot_be_written_costs_no_frame(new_tracer, log_path):
    log_path.mkdir()
    (log_path / "logs").write_text("a file where the folder should be")
    frames = random_frames(5)
    with pytest.warns(rollbook.RollbookWarning, match="rollbook export --format marlax"):
        log(new_tracer(), frames)
    assert file_columns(rebuilt(log_path) / "training_0.parquet") == expected_columns(frames)


def test_the_constructor_deletes_nothing(new_tracer, log_path):
    first = new_tracer()
    log(first, [frame()])
    first.export_agents(env_of(numbered_tables(2)))
    first.close()
    (log_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in log_path.rglob("*") if path.is_file()}
    second = new_tracer()
    assert {path: path.read_bytes() for path in log_path.rglob("*") if path.is_file()} == before
    assert [agent.q_table for agent in second.import_agents(Agent)] == numbered_tables(2)


def test_the_first_chunk_does_not_fix_the_types(new_tracer, log_path):
    early, late = [frame(0), frame(1)], [frame(2, reward_loc="ul", rewards=(0.25, -1))]
    tracer = new_tracer()
    tracer._init_logger(2, 0)
    for arguments in early:
        tracer._log_frame(*arguments)
    tracer.export_agents(env_of([]))  # it flushes, so these are a chunk of their own
    tracer._log_frame(*late[0])
    log(tracer, early, 1)
    for folder in (log_path / "logs", rebuilt(log_path)):
        assert file_columns(folder / "training_0.parquet") == expected_columns(early + late)
        assert pq.read_schema(folder / "training_1.parquet") == pq.read_schema(folder / "training_0.parquet")


def test_logging_a_regime_again_keeps_the_earlier_files(new_tracer, log_path):
    attempts = [random_frames(5, seed=seed) for seed in range(3)]
    for frames in attempts:
        log(new_tracer(), frames)
    names = ["training_0.earlier-1.parquet", "training_0.earlier-2.parquet", "training_0.parquet"]
    for folder in (log_path / "logs", rebuilt(log_path)):
        assert sorted(os.listdir(folder)) == names
        assert [file_columns(folder / name) for name in names] == list(map(expected_columns, attempts))


def test_a_crash_leaves_no_unreadable_file_and_every_frame_can_be_rebuilt(new_tracer, log_path, tracer_url):
    earlier, frames = random_frames(3, seed=1), random_frames(500, ends=0.01)
    log(new_tracer(), earlier)
    text = "tracer._init_logger(10**9, 0)\nfor f in random_frames(500, ends=0.01): tracer._log_frame(*f)\ninput()"
    with subprocess.Popen([sys.executable, "-c", script(text, log_path)], stdin=subprocess.PIPE) as trainer:
        try:  # nothing flushes, and the loop is idle
            eventually(lambda: stored(log_path, tracer_url).steps(columns=["t"]).num_rows == 2 * 503, 60)
        finally:
            trainer.kill()
    assert [file_columns(path) for path in (log_path / "logs").glob("*.parquet")] == [expected_columns(earlier)]
    assert not frames[-1][3]["terminated"]
    assert file_columns(rebuilt(log_path, tracer_url) / "training_0.parquet") == expected_columns(frames)
    log(new_tracer(), earlier, 1)
    assert sorted(os.listdir(log_path / "logs")) == ["training_0.parquet", "training_1.parquet"]


@pytest.mark.parametrize(
    ("ending", "code"),
    [("raise KeyError", 1), ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM)],
)
def test_a_script_that_ends_without_flushing_keeps_its_file(log_path, ending, code):
    text = f"tracer._init_logger(10**9, 0)\nfor f in random_frames(50): tracer._log_frame(*f)\n{ending}"
    assert python(script(text, log_path)).returncode == code
    assert file_columns(log_path / "logs" / "training_0.parquet") == expected_columns(random_frames(50))
    assert stored(log_path).state == "failed"


def test_a_forked_child_has_a_stream_of_its_own_and_leaves_the_parents_file_alone(log_path):
    text = (
        "tracer._init_logger(10, 0)\ntracer._log_frame(*frame(0))\ntracer.export_agents(env_of([]))\n"
        "tracer._log_frame(*frame(1))\n"
        "if not os.fork():\n    tracer._log_frame(*frame(100))\n    sys.exit()\n"
        "os.wait()\ntracer._log_frame(*frame(2))"
    )
    assert python(script(text, log_path)).returncode == 0
    found = {path.name: dict(file_columns(path))["frame_idx"] for path in (log_path / "logs").iterdir()}
    assert found == {"training_0.parquet": [0, 1, 2], "training_0.earlier-1.parquet": [100]}


def test_a_tracer_that_is_dropped_finishes_its_run_and_its_file(log_path):
    threads = set(threading.enumerate())
    tracer = Tracer(log_path)
    tracer._init_logger(10, 0)
    tracer._log_frame(*frame())
    del tracer
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert stored(log_path).state == "finished"
    assert file_columns(log_path / "logs" / "training_0.parquet") == expected_columns([frame()])


def test_offline_writes_the_files_and_keeps_the_agents_at_hand(new_tracer, log_path, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_MODE", "offline")
    frames, tracer = random_frames(20), new_tracer()
    log(tracer, frames)
    for count in (3, 2):
        tracer.export_agents(env_of(numbered_tables(count, count)))
    tracer.close()
    assert file_columns(log_path / "logs" / "training_0.parquet") == expected_columns(frames)
    assert [agent.q_table for agent in new_tracer().import_agents(Agent)] == numbered_tables(2, 2)
    assert not (log_path / "rollbook").exists()
    assert cli.run(["sync"]) == 0
    assert file_columns(rebuilt(log_path) / "training_0.parquet") == expected_columns(frames)


def test_disabled_writes_nothing_and_every_call_works(new_tracer, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_MODE", "disabled")
    tracer, tables = new_tracer(), numbered_tables(2)
    log(tracer, random_frames(20))
    tracer.export_agents(env_of(tables))
    tables[0].clear()
    assert [agent.q_table for agent in tracer.import_agents(Agent)] == numbered_tables(2)
    assert not os.listdir(tmp_path)


def test_the_cooperative_grid_example_learns_to_meet(log_path):
    example = TESTS.parent / "examples" / "cooperative_grid.py"
    command = [sys.executable, example, "--log-path", log_path, "--frames", "60000"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    met, episodes = map(int, re.search(r"met in (\d+) of (\d+)", printed).groups())
    assert met > 0.9 * episodes
    assert stored(log_path).episodes(phase="eval", agent="agent_0", outcome="terminated").num_rows == episodes


def test_views_of_a_buffer_that_the_engine_reuses_are_copied_at_the_call(new_tracer, log_path):
    tracer, frames = new_tracer(), random_frames(30)
    step, rewards = np.array(0), np.zeros((len(frames[0][2]), 1))
    tracer._init_logger(10, 0)
    for step[...], state, rewards[:, 0], info in frames:
        tracer._log_frame(step, state, rewards, info)
    tracer._flush_logger()
    assert file_columns(log_path / "logs" / "training_0.parquet") == expected_columns(frames)

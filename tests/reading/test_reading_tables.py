"""Runs and their tables, from a folder and from a server, live and finished."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import rollbook
from rollbook import RollbookError
from support.processes import python


def play(recorder, lengths, obs=float):
    for length in lengths:
        recorder.reset(obs(0))
        for t in range(length):
            recorder.step(t, obs(t + 1), 1.0, t == length - 1)


def listed(table, *columns):
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True))


def test_runs_are_found_by_id_name_group_and_state(url):
    for project, id, name in [("p", "b", "same"), ("p", "a", "same"), ("q", "a", "other"), ("q", "c", "b")]:
        rollbook.init(project, id=id, name=name, group=project, config={"k": (1, id)}, url=url).finish()
    with pytest.raises(KeyError), rollbook.init("q", id="bad", url=url):
        raise KeyError
    with rollbook.init("q", id="live", url=url) as run:
        with pytest.warns(rollbook.RollbookWarning):
            run.log({"x": object()})
        run.flush()
        book = rollbook.open(url)
        (live,) = book.runs(state="running")
        assert (live.id, list(live.dropped.values())) == ("live", [1])
    assert (live.state, book.run("bad").state) == ("finished", "failed")
    assert [run.id for run in book.runs(group="p")] == ["b", "a"]
    assert (book.run("b").name, book.run("other").config) == ("same", {"k": (1, "a")})
    assert rollbook.open(url, project="q").run("b").id == "c"
    assert rollbook.open(url, project="none").runs() == []
    for asked, words in [("same", "'b', 'a'"), ("a", "'p', 'q'"), ("othre", "'other'")]:
        with pytest.raises(RollbookError, match=words):
            book.run(asked)


def test_a_missing_store_is_an_error_and_is_not_made(store):
    with pytest.raises(RollbookError, match="no store"):
        rollbook.open(store)
    assert not store.exists()


def test_rows_come_in_order_live_and_finished(url):
    with rollbook.init(url=url) as run:
        first, second = run.vector_recorder(2, agents=["y", "x"], name="z"), run.recorder(name="a")
        play(second, [2])
        first.reset(np.zeros((2, 2)))
        for t in range(2):
            first.step(np.zeros((2, 2)), np.zeros((2, 2)), 1.0, t == 1)
            run.log({"b": t, "a": t}, step=5 - t)
            run.flush()
        stored = rollbook.open(url).run(run.id)
        live = [stored.steps(), stored.episodes(), stored.metrics()]
    assert [stored.steps(), stored.episodes(), stored.metrics()] == live
    vector = [(episode, t, agent) for episode in (0, 1) for t in (0, 1) for agent in "xy"]
    assert listed(live[0], "episode", "t", "agent") == [*vector, (0, 0, "agent"), (0, 1, "agent")]
    assert listed(live[1], "episode", "agent") == [(0, "x"), (0, "y"), (1, "x"), (1, "y"), (0, "agent")]
    assert listed(live[2], "name", "step", "value") == [("a", 4, 1), ("a", 5, 0), ("b", 4, 1), ("b", 5, 0)]
    assert stored.steps(columns=["reward", "t"]) == live[0].select(["reward", "t"])


def test_every_kind_of_filter_picks_its_rows(url):
    with rollbook.init(url=url) as run:
        play(run.recorder(name="main"), [1, 2, 3])
        play(run.recorder(name="test", phase="eval"), [4])
    stored = rollbook.open(url).run(run.id)
    everything = stored.episodes()
    tomorrow = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days=1)
    for filters, lengths in [
        ({"phase": "eval"}, [4]),
        ({"stream": "main", "episode": [0, 2, 9]}, [1, 3]),
        ({"stream": everything["stream"][3]}, [4]),
        ({"episode": np.int64(1)}, [2]),
        ({"episode": np.array(1)}, [2]),
        ({"episode": range(1, 3)}, [2, 3]),
        ({"agent": everything["agent"].unique()}, [1, 2, 3, 4]),
        ({"step": slice(1, 6)}, [1, 2]),
        ({"step": slice(3, 1e6), "phase": "train"}, [2, 3]),
        ({"total_reward": slice(None, 2.5)}, [1, 2]),
        ({"ended_at": slice(tomorrow, None)}, []),
        ({"team": None, "has_steps": True}, [1, 2, 3, 4]),
        ({"episode": []}, []),
        ({"agent": 7}, []),
    ]:
        found = stored.episodes(**filters)
        assert (found["length"].to_pylist(), found.schema) == (lengths, everything.schema), filters
    assert stored.steps(episode=99).schema == stored.steps().schema
    for wrong, words in [
        ({"epsiode": 1}, "did you mean 'episode'"),
        ({"episode": "one"}, "int64"),
        ({"episode": 0.5}, "int64"),
        ({"obs": 1}, "book.sql"),
        ({"t": slice(0, 4, 2)}, "has a step"),
        ({"columns": "t"}, "list"),
    ]:
        with pytest.raises(RollbookError, match=words):
            stored.steps(**wrong)


def test_spaces_that_differ_name_the_filter_that_parts_them(url):
    with rollbook.init(url=url) as run:
        play(run.recorder(name="flat"), [2])
        play(run.recorder(name="nested"), [1], obs=lambda t: {"x": t})
    with rollbook.init(url=url) as mixed:
        recorder, obs = mixed.agent_recorder(), {1: np.ones(2), 2: {"x": 1}}
        recorder.reset(obs)
        recorder.step({1: 0, 2: 1}, obs, {1: 1.0, 2: 2.0}, {"__all__": True})
    book = rollbook.open(url)
    for id, column, filters, expected in [
        (run.id, "stream", {"stream": "nested"}, [{"x": 0}]),
        (mixed.id, "agent", {"agent": 1}, [[1, 1]]),
    ]:
        with pytest.raises(RollbookError, match=f"filter such as {column}="):
            book.run(id).steps()
        assert book.run(id).steps(**filters)["obs"].to_pylist() == expected
    assert book.run(run.id).steps(columns=["action"])["action"].to_pylist() == [0, 1, 0]
    assert book.sql("select sum(reward) as r from steps")["r"].to_pylist() == [6]
    assert book.run(mixed.id).rollout(0)[0].observations[2] == {"x": 1}


def test_writers_whose_types_drift_read_as_one(url):
    for obs, info in [(1, {"a": 1}), (0.5, {"a": "x", "b": 2})]:
        with rollbook.init(url=url, id="r") as run:
            recorder = run.recorder()
            recorder.reset(obs)
            recorder.step(0, obs, 0, True, False, info)
    steps = rollbook.open(url).run("r").steps()
    assert steps["obs"].to_pylist() == [1, 0.5]
    assert [set(info.values()) - {None} for info in steps["info"].to_pylist()] == [{1}, {"x", 2}]


@pytest.mark.parametrize("harm", ["missing", "cut", "flipped", "swapped"])
def test_a_harmed_part_is_an_error_that_names_the_file(url, store, harm):
    for writer in (1, 2):
        with rollbook.init(url=url, id="r") as run:
            run.log({f"m{number}": number for number in range(writer * 50)})
    other, path = sorted(store.glob("*/metrics/r/*.parquet"), key=lambda path: path.stat().st_size)
    data = path.read_bytes()
    flipped = data[:4] + bytes(byte ^ 1 for byte in data[4:200]) + data[200:]
    path.write_bytes({"cut": data[:-9], "flipped": flipped}.get(harm, other.read_bytes()))
    if harm == "missing":
        path.unlink()
    book = rollbook.open(url)
    for read in (book.run("r").metrics, lambda: list(book.run("r").scan("metrics")), lambda: book.sql("from metrics")):
        with pytest.raises(RollbookError, match=path.name):
            read()


def test_a_scan_holds_a_part_at_a_time(store):
    for _ in range(6):
        with rollbook.init(url=store, id="r") as run:
            play(run.recorder(), [10], obs=lambda t: np.full(100_000, t, np.uint8))
    before, most, total = pa.total_allocated_bytes(), 0, 0
    for batch in rollbook.open(store).run("r").scan("steps", columns=["obs"]):
        most, total = max(most, pa.total_allocated_bytes() - before), total + batch.nbytes
    assert total > 6_000_000 > 1.5 * most


@pytest.mark.parametrize("text", ["../Up", "a.b/c\\'\" %s *\n", "~_日本語"])
def test_any_text_is_a_name(url, text):
    with rollbook.init(text, id=text, name=text + "!", url=url, strict=True) as run:
        play(run.recorder(name=text, phase=text), [1])
        run.log({text: 1})
    stored = rollbook.open(url, project=text).run(text + "!")
    assert (stored.project, stored.id) == (text, text)
    assert listed(stored.steps(stream=text), "run", "phase") == [(text, text)]
    assert listed(stored.metrics(name=text), "name") == [(text,)]


def test_reading_changes_nothing(store):
    def state():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in store.parent.rglob("*")}

    script = """
        import os, sys, rollbook
        run = rollbook.init(url=sys.argv[1], id="r")
        run.log({"x": 1}), run.save_qtable({0: 1}), run.flush()
        os._exit(0)
    """
    assert python(script, store).returncode == 0
    before, book = state(), rollbook.open(store)
    assert (book.run("r").metrics().num_rows, book.run("r").qtable().table, len(book.sql("from metrics"))) == (
        1,
        {0: 1},
        1,
    )
    assert state() == before


def test_a_flush_keeps_the_order_of_info_keys_where_a_long_part_comes_before_a_short_one(store):
    with rollbook.init(url=store) as run:
        recorder = run.recorder()
        for dtype, key, count in (("f4", "first", 12_000), ("f8", "second", 50)):
            recorder.reset(np.zeros(2, dtype))
            for t in range(count):
                recorder.step(1, np.zeros(2, dtype), 1.0, t == count - 1, info={key: t})
            assert run.flush()
    infos = rollbook.open(store).run(run.id).steps().schema.field("info").type
    assert [field.name for field in infos] == ["first", "second"]


def test_more_live_writers_than_open_files_are_read(store):
    script = """
        import os, sys, rollbook
        for number in range(90):
            run = rollbook.init(url=sys.argv[1], id=f"r{number % 2}")
            recorder = run.recorder()
            recorder.reset(0), recorder.step(number, 0, 1.0, True), run.flush()
        os._exit(0)
    """
    assert python(script, store).returncode == 0
    script = """
        import resource, sys, rollbook
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        book = rollbook.open(sys.argv[1])
        print(len(book.runs()), book.sql("select sum(action)::int from steps")[0][0])
    """
    done = python(script, store)
    assert done.stdout == f"2 {sum(range(90))}\n", done.stderr


def attempt(url, label, resume_step, episodes):
    """Episodes of two steps, each with a metric and a Q-table at its end, then one step of another."""
    with rollbook.init(url=url, id="r", resume_step=resume_step) as run:
        recorder = run.recorder()
        for _ in range(episodes):
            recorder.reset(0)
            recorder.step(label, 1, label, False), recorder.step(label, 2, label, True)
            recorder.annotate(repeat=label)
            run.log({"m": label}), run.save_qtable({0: label})
        recorder.reset(0), recorder.step(label, 1, 0, False)


def test_a_chain_of_resumes_hides_what_each_replaced_everywhere(url):
    attempt(url, 1, None, 4)
    attempt(url, 2, 6, 2)
    attempt(url, 3, 4, 2)
    attempt(url, 4, 6, 1)
    book = rollbook.open(url)
    stored, labels = book.run("r"), [1, 1, 3, 4]
    assert listed(stored.metrics(), "step", "value") == [(2, 1), (4, 1), (6, 3), (8, 4)]
    assert stored.episodes()["step"].to_pylist() == [2, 4, 6, 8, 9]
    assert stored.steps(columns=["action"])["action"].to_pylist() == [1, 1, 1, 1, 3, 3, 4, 4, 4]
    assert [version.table[0] for version in stored.qtables()] == labels
    assert [rollout.repeat for rollout in stored.rollouts()] == [*labels, None]
    assert stored.rollout(1, stream=stored.episodes()["stream"][0].as_py()).repeat == 1
    with pytest.raises(RollbookError, match="no episode 3"):
        stored.rollout(3)
    assert len(stored.rollout(3, superseded=True)) == 2
    assert len(stored.qtables(superseded=True)) == len(stored.metrics(superseded=True)) == 9
    for table, shown, kept in [("steps", 9, 22), ("episodes", 5, 13), ("annotations", 4, 9), ("qtables", 4, 9)]:
        query = f"select count(*) from {table}"
        assert [book.sql(query, superseded=flag)[0][0].as_py() for flag in (False, True)] == [shown, kept]


def test_steps_are_hidden_with_their_episode_even_if_the_clock_was_set_back(store):
    with rollbook.init(url=store, id="r") as run:
        play(run.recorder(), [1, 5])
        run.flush()
        run.set_step(0)
    rollbook.init(url=store, id="r", resume_step=3).finish()
    stored = rollbook.open(store).run("r")
    assert len(stored.steps()) == len(stored.episodes()) == 1


def test_a_writer_that_records_after_the_resume_is_not_superseded(url):
    with rollbook.init(url=url, id="r") as worker:
        worker.log({"m": 1}, step=10)
        rollbook.init(url=url, id="r", resume_step=0).finish()
        worker.log({"m": 1}, step=11)
    assert rollbook.open(url).run("r").metrics()["step"].to_pylist() == [10, 11]


def test_annotations_override_win_and_rank(url):
    with rollbook.init(url=url) as run:
        recorder = run.vector_recorder(1, agents=["a", "b"], teams={"red": ["a"], "blue": ["b"]})
        zeros = np.zeros((1, 2))
        recorder.reset(zeros)
        for _ in range(2):
            recorder.step(zeros, zeros, 0.0, True, False, [{"team_ranking": [0, 1]}])
        recorder.annotate(team_ranking=[1, 0], ended=True, lane=0)
        alone = run.recorder()
        alone.reset(0), alone.step(0, 0, 0, True, False, {"win": True})
        alone.annotate(win=True), alone.annotate(win=False)
    book = rollbook.open(url)
    expected = [(True, 0), (False, 1), (False, 1), (True, 0), (False, None)]
    assert listed(book.run(run.id).episodes(), "win", "rank") == expected
    assert listed(book.run(run.id).episodes(win=True), "episode", "agent") == [(0, "a"), (1, "b")]
    assert listed(book.sql("select agent from episodes where rank = 0 and episode = 1"), "agent") == [("b",)]

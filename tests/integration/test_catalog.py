"""The catalog answers as the files do, whatever happens to them or to it, and small reads stay small."""

import json
import math
import os
import random
import shutil
import time

import pytest

import rollbook
from rollbook._book.book import source_of
from rollbook._catalog import refresh
from rollbook._reading.source import find_runs
from rollbook._reading.stored_run import state_name
from rollbook.analysis import compare
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import record_steps
from support.processes import python
from support.s3_proxy import S3Proxy

TICK_SECONDS = 0.02
NAMES = ["red", "green", "blue"]
ELSEWHERE = """
import sys, rollbook
with rollbook.init("p", id=sys.argv[2], name="green", url=sys.argv[1]) as run:
    run.log({"loss": 9.0})
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """A file is trusted soon after it changes, or these tests would never get an answer from the catalog."""
    monkeypatch.setattr(refresh, "_RACE_SECONDS", TICK_SECONDS)
    monkeypatch.setenv("ROLLBOOK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def record(url, id, name=None, project="p", steps=2, loss=1.0, **options):
    with rollbook.init(project, id=id, name=name, url=url, **options) as run:
        record_steps(run.recorder(), 0, steps)
        run.log({"loss": loss})


def in_files(store):
    """Each run's project, id, name, state and steps, in order of start, from the JSON alone."""
    found = []
    for folder in store.glob("*/_writers/*"):
        texts = [path.read_text() for path in folder.glob("*.json")]
        records = sorted(map(json.loads, filter(None, texts)), key=lambda one: int(one["writer"]["started_at_micros"]))
        name = next((one["writer"]["name"] for one in records if "name" in one["writer"]), folder.name)
        steps = sum(int(one["status"].get("steps", 0)) for one in records)
        started = int(records[0]["writer"]["started_at_micros"]) if records else 0
        if texts:
            found.append((started, folder.parts[-3], folder.name, name, "finished" if all(texts) else "damaged", steps))
    return [run[1:] for run in sorted(found)]


def facts(runs):
    return [(run.project, run.id, run.name, state_name(run), run.steps) for run in runs]


def results(source):
    return {(run.project, run.id): run.results for run in find_runs(source, None, scoring={"last": 0.1})}


@pytest.mark.parametrize("seed", range(4))
def test_its_answers_are_those_of_the_files_whatever_is_done_behind_its_back(
    url, store, tmp_path, command, monkeypatch, seed
):
    dice, others = random.Random(f"{seed}{url[0]}"), (tmp_path / f"other{number}" for number in range(100))

    def make(url=url):
        id, resume = f"r{dice.randrange(6)}", dice.choice([{}, {"resume_step": 1}])
        record(url, id, dice.choice([None, *NAMES]), dice.choice("ppq"), dice.randrange(2, 9), dice.random(), **resume)

    def copy_in():
        make(other := next(others))
        shutil.copytree(
            other, store, dirs_exist_ok=True, ignore=dice.choice([None, shutil.ignore_patterns("_deleted")])
        )

    def some(pattern):
        return dice.choice(sorted(store.glob(pattern)) or [tmp_path / "nothing"])

    def delete():
        if (folder := some("*/_writers/*")).exists():
            assert command("delete", folder.name, "--project", folder.parts[-3], "--url", store, "--yes")[0] == 0

    def remove_by_hand():
        shutil.rmtree(some("*/_writers/*"), ignore_errors=True)

    def from_another_process():
        assert python(ELSEWHERE, store, f"r{dice.randrange(6)}").returncode == 0

    make()
    changes = [make] * 5 + [copy_in, delete, remove_by_hand] * 2 + [from_another_process] * (seed == 0)
    source = source_of(rollbook.open(url))
    for change in dice.sample(changes, len(changes)):
        change()
        time.sleep(2 * TICK_SECONDS)
        expected, name = in_files(store), dice.choice(NAMES)
        # The narrow questions come first, since a list of all runs looks at every file.
        assert facts(find_runs(source, None, newest=3)) == expected[-3:]
        assert facts(find_runs(source, None, names=[name])) == [run for run in expected if run[2] == name]
        if dice.random() < 0.4:
            assert facts(find_runs(source, None)) == expected
            kept = results(source)
            with monkeypatch.context() as patch:
                patch.setenv("ROLLBOOK_CACHE", str(next(others)))
                assert kept == results(source_of(rollbook.open(store)))
    some("*/_writers/*/*.json").write_text("")
    assert facts(find_runs(source, None)) == in_files(store)


def test_it_follows_a_live_run_and_a_lost_one_that_comes_back(server, store):
    source = source_of(rollbook.open(store))
    with raw.Call(server.url, raw.writer(name="n")) as call:
        for steps in (1, 2):
            call.send(status={"time_micros": raw.NOW, "steps": steps})
            time.sleep(2 * TICK_SECONDS)
            for wanted in ({"names": ["n"]}, {"newest": 1}, {"only_running": True}, {}):
                assert facts(find_runs(source, None, **wanted)) == [("raw", "r1", "n", "running", steps)]
    lost = {"writer": {"id": "w", "project": "raw", "run": "r2"}, "heard_at_micros": 1}
    (store / "raw/_writers/r2").mkdir()
    (store / "raw/_writers/r2/w.json").write_text(json.dumps(lost))
    time.sleep(2 * TICK_SECONDS)
    assert [run.id for run in rollbook.open(store).runs(state="lost")] == ["r2"]
    with raw.Call(server.url, raw.writer("w", run="r2")) as call:
        call.send(status={"time_micros": raw.NOW})
        assert {run.id for run in find_runs(source, None, only_running=True)} == {"r1", "r2"}


def test_results_are_the_final_score_of_compare_and_each_metrics_last_value(url):
    with rollbook.init("p", id="a", url=url) as run:
        train, evaluate = run.recorder(), run.recorder(phase="eval")
        for episode in range(20):
            record_steps(train, 0, episode + 1)
            record_steps(evaluate, 0, 30 - episode)
        for step, loss in ((5, 1.0), (9, math.inf), (7, 3.0)):
            run.log({"loss": loss, "rate": step}, step=step)
    record(url, "b", steps=4)
    book = rollbook.open(url)
    found = results(source_of(book))
    for id, phase in (("a", "eval"), ("b", "train")):
        expected = compare([book.run(id)], phase=phase, resamples=2)["value"][0].as_py()
        assert (found["p", id].score, found["p", id].phase) == (expected, phase)
    assert dict(found["p", "a"].metrics) == {"loss": math.inf, "rate": 9}


def test_a_catalog_that_is_deleted_damaged_or_cannot_be_written_costs_only_a_rebuild(store, cache, monkeypatch):
    for number, name in enumerate(NAMES):
        record(store, f"r{number}", name)
    time.sleep(2 * TICK_SECONDS)
    book, dice = rollbook.open(store), random.Random(0)
    expected, before = in_files(store), {path: path.stat().st_mtime_ns for path in store.rglob("*")}

    def check():
        assert book.run("green").id == "r1"
        assert facts(find_runs(source_of(book), None)) == expected
        assert [one.score for one in results(source_of(book)).values()] == [2, 2, 2]

    check()
    (path,) = cache.glob("*/*.sqlite")
    sound = path.read_bytes()
    used = [at for at, byte in enumerate(sound) if byte]
    flipped = (sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :] for at in dice.sample(used, 60))
    for data in (b"", b"not a database" * 500, sound[: len(sound) // 2], *flipped):
        path.write_bytes(data)
        check()
    shutil.rmtree(cache)
    check()
    monkeypatch.setenv("ROLLBOOK_CACHE", os.devnull)
    check()
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before


def test_in_a_bucket_a_question_about_one_run_costs_the_same_among_more_runs(minio, monkeypatch, tmp_path):
    monkeypatch.setattr(refresh, "_RACE_SECONDS", -5)  # these files change only by being added
    store, files, costs = minio.bucket(), minio.filesystem(), []

    def add(numbers):
        for number in numbers:
            writer = {"id": "w", "project": "p", "run": f"r{number}", "started_at_micros": number}
            with files.open_output_stream(f"{store[5:]}/p/_writers/r{number}/w.json") as stream:
                stream.write(json.dumps({"writer": writer, "status": {"end": "END_FINISHED"}}).encode())

    with S3Proxy(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with serving_in_thread(Settings(store, tmp_path / "journal", port=0, http_port=0)) as server:
            record(server.url, "a", "wanted")
            book = rollbook.open(server.url)
            for numbers in (range(1, 4), range(4, 40)):
                add(numbers)
                assert book.run(f"r{numbers[-1]}").state == "finished"
                assert len(book.runs()) == numbers[-1] + 1
                proxy.requests.clear()
                assert book.run("wanted").id == "a"
                assert book.sql("from episodes join runs using (run) where name = 'wanted'").num_rows == 1
                assert len(find_runs(source_of(book), None, newest=2)) == 2
                costs.append(sum("/p/" in request for request in proxy.requests))
            # A reader on another host learns of a new run from its note.
            monkeypatch.setenv("ROLLBOOK_CACHE", str(tmp_path / "elsewhere"))
            direct = source_of(rollbook.open(store))
            assert [run.id for run in find_runs(direct, "p", newest=1)] == ["a"]
            record(server.url, "b", "wanted")
            proxy.requests.clear()
            assert [run.id for run in find_runs(direct, "p", names=["wanted"])] == ["a", "b"]
            assert not any("_writers/r" in request or request.endswith("_writers/") for request in proxy.requests)
    assert costs[0] == costs[1] > 0


SPARING = [
    "from episodes where run = 'a'",
    "from episodes where run like 'a%' and length > 0",
    "from episodes join runs using (run) where name = 'red'",
    "from runs r join episodes e on e.run = r.run where r.config->>'rate' = '1' and e.length > 0",
    "from episodes e, runs r where r.run = e.run and (r.name = 'red' or r.name = 'pink')",
    "from episodes where run in (select run from runs where config->>'rate' < '2')",
    "from episodes where run = (select run from runs order by started_at limit 1)",
    "from episodes join streams using (run) join runs using (run) where runs.name <> 'green'",
]
NEEDING = {
    "from episodes join runs using (run) where name = 'red' or length > 0": 2,
    "from episodes, runs where name = 'red'": 2,
    "from episodes e join runs r on e.run <> r.run where r.name = 'red'": 1,
    "from episodes left join runs using (run) where name is not null": 2,
    "from metrics where name = 'loss'": 2,
    "from episodes where user = current_user": 2,
    "with runs as (select 'b' as run, 'red' as name) from episodes join runs using (run) where name = 'red'": 1,
    "from episodes e where exists (select 1 from runs r where r.run <> e.run and name = 'red')": 1,
    "from episodes where run = 'a' union all from episodes": 3,
    "from episodes where run in (select max(run) from metrics)": 1,
}


def test_sql_opens_only_the_runs_that_its_conditions_can_match(url, store, recwarn):
    record(url, "a", "red", config={"rate": 1})
    record(url, "b", "green", config={"rate": 2})
    book = rollbook.open(url)
    assert {query: book.sql(query).num_rows for query in NEEDING} == NEEDING
    for path in store.glob("p/*/b/**/*.parquet"):
        path.unlink()
    assert {query: book.sql(query).num_rows for query in SPARING} == dict.fromkeys(SPARING, 1)
    assert not [warning for warning in recwarn if warning.category is rollbook.RollbookWarning]
    with pytest.warns(rollbook.RollbookWarning, match="damaged runs are left out: 'green'"):
        assert book.sql("from episodes").num_rows == 1


def test_a_table_macro_sees_every_run_and_row(store):
    for id in "ab":
        record(store, id)
    book = rollbook.open(store)
    assert book.sql("from histogram(runs, state)").to_pylist()[0]["count"] == 2
    counted = "select sum(count)::int as n from histogram(steps, action), steps where run = 'a' and t = 0"
    assert book.sql(counted)["n"].to_pylist() == [4]


def test_a_query_may_use_a_key_or_a_type_that_only_other_runs_have(store):
    for group in ("g1", "g2"):
        with rollbook.init("p", id=group, group=group, url=store) as run:
            (recorder := run.recorder()).reset([1.0, 2.0])
            recorder.step(0, [3.0, 4.0], 1.0, True, info={group: 5.0})
    book = rollbook.open(store)
    for query in (
        "select avg(info.g2) as x from steps join runs using (run) where run_group = 'g1'",
        "select avg(info.g2) as x from steps where run = 'g1'",
        "select avg(obs[1]) as x from steps join runs using (run) where name = 'none'",
    ):
        assert book.sql(query).to_pylist() == [{"x": None}]
    with pytest.raises(rollbook.RollbookError, match="g3"):
        book.sql("select avg(info.g3) from steps where run = 'g1'")

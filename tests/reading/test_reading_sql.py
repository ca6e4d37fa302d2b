"""SQL gives what DuckDB gives over the plain files, whatever is spared from reading."""

import math

import duckdb
import numpy as np
import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support.processes import python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("sql")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_SPOOL", str(root / "spool"))
        for number, id in enumerate(["a", "it's"]):
            with rollbook.init(
                "p", id=id, group="g", config={"seed": number}, url=root / "store", mode="online"
            ) as run:
                for phase in ("train", "eval"):
                    recorder = run.recorder(name=phase, phase=phase)
                    for episode in range(3):
                        recorder.reset(np.zeros(2, np.float32))
                        for t in range(episode + 2):
                            obs = np.full(2, t + 1, np.float32)
                            recorder.step(t % 2, obs, float(t + number), t == episode + 1, False, {"x": t})
                for step, value in enumerate([1.0, 7.0, math.nan, math.inf]):
                    run.log({"loss": value, "a\nb": 2, "it's": 3}, step=step)
    return root / "store"


@pytest.fixture(scope="module", params=["folder", "grpc"])
def book(request, folder):
    if request.param == "folder":
        yield rollbook.open(folder)
    else:
        with serving_in_thread(Settings(folder, port=0, http_port=0)) as server:
            yield rollbook.open(server.url)


@pytest.fixture(scope="module")
def plain(folder):
    with duckdb.connect() as connection:
        connection.execute("set TimeZone = 'UTC'")
        for table in ("steps", "finals", "episodes", "metrics", "streams"):
            connection.execute(f"create table {table} as from read_parquet('{folder}/p/{table}/**/*.parquet')")
        yield connection


def rows(table):
    return sorted(map(repr, zip(*(column.to_pylist() for column in table.columns), strict=True)))


QUERIES = [
    "select count(*) from steps",
    "from steps where episode = 1 and run in ('a', 'nobody')",
    "select t from STEPS s where S.Episode in (0, 2) and phase = 'eval'",
    "select t from steps where run = 'it''s' and episode = 1",
    "select value from metrics where name = e'a\\nb'",
    "select value from metrics where name = $$it's$$",
    "select value from metrics where name = 'LOSS' collate nocase",
    "select step from metrics where value > 5",
    "select step from metrics where value = 'nan'::double",
    "select step from metrics where not value < 5",
    "select t from steps where episode = 1 or t = 3",
    "select t from steps where episode = '1' and t = 1.0 and lane not in (1)",
    "select t from steps where stream = 'train'",
    "select obs[1], info.x from steps where info.x = 1 and action = 1",
    "select obs[1] from steps where episode = 99",
    "select a.t, b.t from steps a join steps b using (run, stream) where a.episode = 0 and b.episode = 2",
    "select a.t, b.episode from steps a, steps b where a.stream = b.stream and a.t = b.t and a.episode = 0",
    "select e.length, s.t from episodes e left join steps s on s.stream = e.stream and s.t = 3 where e.episode = 1",
    "select count(*) from episodes natural join steps",
    "select length from episodes e anti join steps s on s.stream = e.stream and s.t = e.length where episode = 2",
    "with steps as (select episode + 1 as episode from finals) select * from steps where episode = 1",
    "with x as (from steps) select reward from x where t = 1 union all select reward from steps where t = 2",
    "select t, (select max(t) from steps) from steps where episode = 0",
    "select length from episodes e where exists (select 1 from steps where stream = e.stream and t = e.length)",
    "select columns('rew.*') from steps where t = 0",
    "select #5 from steps",
    "select s from steps s where t = 3",
    "select a from steps s(a, episode, c, d, t) where t = 1",
    "select t from steps where episode = 0 union all select t from query_table('steps')",
    "select t from steps where episode = 0 union all from query('select max(episode) from steps')",
    "select t, sum(reward) over (partition by stream order by episode, t) from steps qualify episode = 1",
    "pivot (select run, phase, length from episodes) on phase using sum(length)",
    "from metrics pivot (count(*) for name in ('loss') group by run) where run = 'a'",
    "select column_name from (describe steps)",
    "select column_name, column_type from (describe select reward, obs from steps)",
    "select count(*) from (select distinct * from finals)",
    "select 1; select count(*) from steps where t = 0",
    "select t from (select t, count(*) over (partition by stream) as n from steps) where n > 1",
]
if not duckdb.__version__.startswith("1."):  # Python 3.10 gets DuckDB 1, which lacks this syntax
    QUERIES += [
        "select s.to_json() from steps s where t = 3",
        "select x.* from steps s, lateral (select s.*) x where s.t = 3",
        "select count(*) from steps, lateral (select steps.*) x(a, b, c, d, e) where e = 1",
    ]


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_gives_what_duckdb_gives_over_the_files(book, plain, query):
    assert rows(book.sql(query)) == rows(plain.sql(query).to_arrow_table())


def test_runs_joins_the_other_tables(book):
    found = book.sql(
        "select run, run_group, state, config->>'seed' as seed, sum(length)::int as n "
        "from runs join episodes using (run) group by all order by run"
    )
    assert [list(row.values()) for row in found.to_pylist()] == [
        ["a", "g", "finished", "0", 18],
        ["it's", "g", "finished", "1", 18],
    ]


def test_the_tables_can_be_listed_described_and_copied(book, tmp_path):
    assert {"runs", "steps", "qtables"} <= set(book.sql("show tables")["name"].to_pylist())
    assert book.sql("describe metrics")["column_name"].to_pylist() == ["run", "writer", "name", "step", "value", "time"]
    book.sql("copy (select t from steps where run = 'a' and episode = 0 order by t) to 'out.csv' (header false)")
    assert (tmp_path / "out.csv").read_text().split() == ["0", "0", "1", "1"]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("selec 1", "syntax"),
        ("from stepz", "tables are runs, steps"),
        ("select rewrd from steps", "rewrd"),
        ("", "empty"),
    ],
)
def test_a_wrong_query_is_one_line(book, query, words):
    with pytest.raises(rollbook.RollbookError, match=words) as caught:
        book.sql(query)
    assert "\n" not in str(caught.value)


def test_an_empty_store_has_every_table(url, store):
    store.mkdir(exist_ok=True)
    for table in ("runs", "steps", "finals", "episodes", "streams", "annotations", "messages", "metrics", "qtables"):
        found = rollbook.open(url).sql(f"from {table}")
        assert found.num_rows == 0 and "run" in found.column_names


def test_float16_is_read_exactly_from_a_live_run(url):
    with rollbook.init(url=url) as run:
        recorder = run.recorder()
        recorder.reset(np.array([0.1], np.float16))
        recorder.step(np.float16(0.3), np.zeros(1, np.float16), 1.0, True, False, {"h": np.float16(0.7)})
        run.flush()
        found = rollbook.open(url).sql("select obs[1] as o, action, info.h from steps").to_pylist()
    assert list(found[0].values()) == [float(np.float16(number)) for number in (0.1, 0.3, 0.7)]


def test_a_limit_leaves_nothing_running_at_exit_and_needs_neither_pandas_nor_pytz(url):
    with rollbook.init(url=url, id="r") as run:
        run.save_qtable({1: 2.0})
    for _ in range(12):
        with rollbook.init(url=url, id="r") as run:
            run.log({f"m{number}": 1 for number in range(500)})
    script = """
        import sys

        class Absent:
            def find_spec(self, name, *rest):
                if name in ("pandas", "pytz"):
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Absent())
        import rollbook

        book = rollbook.open(sys.argv[1])
        print(book.run("r").qtable().table, book.sql("from runs")["started_at"][0].as_py().year > 2000)
        print(book.sql("from metrics where value > 0 limit 1").num_rows)
    """
    done = python(script, url)
    assert (done.returncode, done.stdout, done.stderr) == (0, "{1: 2.0} True\n1\n", "")

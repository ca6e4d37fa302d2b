"""pandas, Polars and DuckDB read the parts without Rollbook, and find what Rollbook's reader finds."""

import json
from collections import Counter
from pathlib import Path

import duckdb
import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbook
from support.docs import BLOCK, ROOT
from support.exactness import canonical, play

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")


def with_pandas(folder):
    frame = pd.read_parquet(folder, dtype_backend="pyarrow")
    assert pd.read_parquet(folder).shape == frame.shape
    return pa.Table.from_pandas(frame, preserve_index=False)


def with_polars(folder):
    return pl.read_parquet(f"{folder}/*.parquet").to_arrow()


def with_duckdb(folder):
    with duckdb.connect() as connection:
        connection.execute("set TimeZone = 'UTC'")
        return connection.read_parquet(f"{folder}/*.parquet").to_arrow_table()


READERS = pytest.mark.parametrize("read", [with_pandas, with_polars, with_duckdb])


def rows(table):
    return Counter(repr(canonical(row)) for row in table.to_pylist(maps_as_pydicts="strict"))


def folders(store, table):
    return sorted({path.parent for path in store.glob(f"default/{table}/**/*.parquet")})


def nest(levels):
    return {"in": nest(levels - 1)} if levels else [1]


IMAGE = np.arange(32 * 32 * 3).astype(np.uint8).reshape(32, 32, 3)
# What is given, and what a reader that knows nothing of Rollbook finds.
CELLS = {
    "array": (np.array([[1.5, np.nan], [np.inf, -np.inf]], np.float32), [1.5, np.nan, np.inf, -np.inf]),
    "half": (np.array([0.5, 2], np.float16), [0.5, 2.0]),
    "half_scalar": (np.float16(0.5), 0.5),
    "uint64": (np.uint64(2**64 - 1), 2**64 - 1),
    "int64": (2**53 + 1, 2**53 + 1),
    "flags": (np.array([True, False]), [True, False]),
    "image": (IMAGE, IMAGE.tobytes()),
    "pixel": (IMAGE[0, 0], [0, 1, 2]),
    "empty": (np.zeros((0, 2)), []),
    "text": ("a\0é", "a\0é"),
    "tuple": ((1, None, "a"), {"0": 1, "1": None, "2": "a"}),
    "empty_tuple": ((), {"#empty": None}),
    "keys": ({"k": 1, "K": 2, "a.b": 3, "\0": 4, 5: 5}, {"k": 1, "K#2": 2, "a.b": 3, "\\0": 4, "~5": 5}),
    "json": ([1, "a"], '[1,"a"]'),
    "deep": (nest(30), nest(30)),
}


@READERS
def test_each_kind_of_value_is_an_ordinary_column(store, read):
    given, found = ({name: pair[side] for name, pair in CELLS.items()} for side in (0, 1))
    with rollbook.init(url=store) as run:
        play(run, obs=[given, None, dict.fromkeys(given)], action=[None, np.ones(2), None])
    (folder,) = folders(store, "steps")
    table = read(folder)
    assert canonical(table["obs"].to_pylist()) == canonical([found, None, dict.fromkeys(found)])
    assert table["action"].to_pylist() == [None, [1, 1], None]
    assert table["info"].to_pylist() == table["stage"].to_pylist() == [None] * 3


@READERS
def test_every_info_key_is_a_field(store, read):
    infos = [{"x": 1, "X": True}, {"x": "text", "empty": {}}, None, {"late": np.float16(2), "x": 0.5}]
    with rollbook.init(url=store) as run:
        play(run, info=infos, flush_after=[0, 2])
    (folder,) = folders(store, "steps")
    nothing = dict.fromkeys(["x", "X#2", "x#text", "empty", "late"])
    assert read(folder)["info"].to_pylist() == [
        nothing | {"x": 1, "X#2": True},
        nothing | {"x#text": "text", "empty": {"#empty": None}},
        None,
        nothing | {"late": 2, "x": 0.5},
    ]


@READERS
def test_every_table_of_two_writers_agrees_with_the_reader(store, read):
    for writer in range(2):
        with rollbook.init(id="both", url=store) as run:
            recorder = run.agent_recorder(teams={"red": ["a"], "blue": [1]})
            recorder.reset({"a": np.ones(2), 1: np.zeros(2)}, {"a": {"level": writer}}, seed=2**64 - 1)
            recorder.annotate(params={"p": 1}, metrics={"m": np.ones(2)}, team_ranking=[0, 1], repeat=writer)
            recorder.step({"a": 1}, {"a": np.ones(2)}, {"a": np.nan}, {}, stage="s", messages=[("a", 1, {"hi": b""})])
            recorder.step({1: 0}, {1: np.ones(2)}, {1: 2}, True, info={1: {"n": 1, "deep": {"m": 0.5}}})
            run.log({"loss": -np.inf})
            run.save_qtable(np.eye(2))
            run.save_qtable({(0, 1): {"left": 0.5}}, agent=1)
    stored = rollbook.open(store).run("both")
    for table in ("steps", "finals", "episodes", "streams", "annotations", "messages", "metrics", "qtables"):
        (folder,) = folders(store, table)
        found, expected = read(folder), pa.Table.from_batches(stored.scan(table))
        if table == "episodes":  # the reader alone lets annotations override these
            found, expected = (side.drop_columns(["win", "rank"]) for side in (found, expected))
        if "step" in expected.column_names:  # the files have each writer's own count, and what the reader needs
            found, expected = (side.select(expected.column_names).drop_columns("step") for side in (found, expected))
        assert found.num_rows >= 2
        assert rows(found) == rows(expected), table


@READERS
def test_types_that_cannot_share_a_column_get_a_folder_each(store, read):
    with rollbook.init(url=store) as run:
        play(run, obs=[1, "a", np.ones(2), 2, {"k": 1}])
    found = {row["t"]: row["obs"] for folder in folders(store, "steps") for row in read(folder).to_pylist()}
    assert found == {0: 1, 1: "a", 2: [1, 1], 3: 2, 4: {"k": 1}}


def test_a_field_names_its_shape_and_dtype(store):
    with rollbook.init(url=store) as run:
        play(run, obs=[{"image": IMAGE}] * 2, action=[np.ones((1, 2), np.int8), np.ones((3, 2), np.int8)])
    schema = pq.read_table(folders(store, "steps")[0]).schema
    image, action = schema.field("obs").type.field("image"), schema.field("action")
    assert (image.type, action.type.value_type) == (pa.binary(), pa.int8())
    assert (json.loads(image.metadata[b"shape"]), image.metadata[b"dtype"]) == ([32, 32, 3], b"uint8")
    assert (json.loads(action.metadata[b"shape"]), action.metadata[b"dtype"]) == ([-1, 2], b"int8")


def test_images_make_small_row_groups(store):
    with rollbook.init(url=store) as run:
        play(run, obs=[np.full((210, 160, 3), t, np.uint8) for t in range(140)])
    files = [pq.ParquetFile(path).metadata for path in store.glob("default/steps/**/*.parquet")]
    sizes = [file.row_group(group).num_rows for file in files for group in range(file.num_row_groups)]
    assert sum(sizes) == 140
    assert max(sizes) * 210 * 160 * 3 <= 8 << 20


def wander(run, env_id, steps):
    env = run.wrap(gym.make(env_id))
    env.reset(seed=0)
    env.action_space.seed(0)
    for step in range(steps):
        if any(env.step(env.action_space.sample() if step % 2 else 0)[2:4]):
            env.reset()
        assert step % 100 or run.flush()


TAXI = next(env_id for env_id in gym.registry if env_id.startswith("Taxi"))


@pytest.mark.parametrize("env_id", ["CartPole-v1", TAXI])
def test_a_typical_project_is_one_schema_that_a_plain_glob_reads(store, env_id):
    for id in ("a", "a", "b"):
        with rollbook.init(id=id, url=store) as run:
            wander(run, env_id, 250)
    assert [folder.parent.name for folder in folders(store, "steps")] == ["a", "b"]
    pattern = f"{store}/default/steps/**/*.parquet"
    expected = rows(rollbook.open(store).sql("from steps"))
    assert expected.total() == 750
    assert rows(duckdb.read_parquet(pattern).to_arrow_table()) == expected
    assert rows(pl.read_parquet(pattern).to_arrow()) == expected
    assert len(pd.read_parquet(store / "default" / "steps")) == 750


def test_duckdb_unites_folders_whose_infos_differ_by_name(store):
    for info in (None, {"a": 1}, {"b": "x", "a": 0.5}):
        with rollbook.init(url=store) as run:
            play(run, info=[info])
    query = "select info.a, info.b from read_parquet(?, union_by_name = true) order by 1"
    found = duckdb.execute(query, [f"{store}/default/steps/**/*.parquet"]).fetchall()
    assert found == [(0.5, "x"), (1, None), (None, None)]


def test_the_lines_in_the_docs_read_every_row_and_key_of_infos_that_drift():
    (example,) = [source for _, _, source in BLOCK.findall((ROOT / "docs" / "tables.md").read_text())]
    exec(example, names := {})
    assert len({Path(file).parent for file in names["files"]}) == 2
    for infos in (names["by_pandas"]["info"], names["by_polars"]["info"], names["by_duckdb"].pl()["info"]):
        assert {(info["lives"], info.get("coins")) for info in infos} == {(3, None), (2, 0.5)}

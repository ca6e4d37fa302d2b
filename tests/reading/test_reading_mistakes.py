"""What a newcomer tries first either works, or is answered with the way to do it."""

import math
import re
import shutil

import pytest

import rollbook
from rollbook import RollbookError


def record(url):
    with rollbook.init("p", id="r", url=url) as run:
        for step in range(5):
            run.log({"loss": 1.0}, step=step)


def test_a_slice_of_whole_numbers_may_have_any_real_bounds(url):
    record(url)
    run = rollbook.open(url).run("r")
    for start, stop in [(0.5, 3.5), (-0.5, 3.0), (3.6, math.inf), (-math.inf, 0.1), (1e30, math.inf)]:
        expected = [step for step in range(5) if start <= step < stop]
        assert run.metrics(step=slice(start, stop))["step"].to_pylist() == expected
    assert run.steps(lane=slice(0.5, math.inf)).num_rows == 0
    with pytest.raises(RollbookError, match="cannot be filtered"):
        run.metrics(step=slice(math.nan, None))


def test_a_folder_just_above_or_inside_a_store_points_to_the_store(tmp_path):
    store = tmp_path / "rollbook-data"
    record(store)
    for beside in (tmp_path, store / "p"):
        with pytest.raises(RollbookError, match=re.escape(f"pass {store} as the url")):
            rollbook.open(beside)
    shutil.copytree(store / "p", tmp_path / "p")
    assert [run.id for run in rollbook.open(tmp_path).runs()] == ["r"]


@pytest.mark.parametrize("query", ["select rewards from steps", "select s.rewards from steps s"])
def test_an_unknown_column_in_sql_lists_the_columns_that_there_are(tmp_path, query):
    with pytest.raises(RollbookError, match=r'"rewards".* steps has run, .* reward, '):
        rollbook.open(tmp_path).sql(query)


def test_rollout_keys_that_are_no_table_are_refused_with_the_remedy(tmp_path):
    with pytest.raises(RollbookError, match="must be a table of run, stream and episode"):
        rollbook.open(tmp_path).rollouts([("r", "s", 0)])


def test_each_stream_whose_tuples_disagree_is_named(store):
    with rollbook.init(url=store, id="r") as run:
        for name, obs in (("short", (1,)), ("long", (1, 2))):
            recorder = run.recorder(name=name)
            recorder.reset(obs)
            recorder.step(0, obs, 1.0, True)
    with pytest.raises(RollbookError) as caught:
        rollbook.open(store).run("r").steps()
    assert "tuple for stream 'short." in str(caught.value) and "tuple for stream 'long." in str(caught.value)

"""`analysis.to_dataframe` and `analysis.to_jsonl`."""

import enum
import io
import json
import math
import random
import sys
from collections import defaultdict
from statistics import mean

import numpy as np
import pandas as pd
import pytest

import rollbook
from rollbook.analysis import to_dataframe, to_jsonl


class Role(enum.Enum):
    SHOP = 1


@pytest.fixture
def sweep(store):
    """Records a rollout for each `(params, metrics)`, with repeats numbered downwards."""

    def record(*annotations):
        with rollbook.init(url=store, strict=True) as run:
            recorder = run.recorder()
            for number, (params, metrics) in enumerate(annotations):
                recorder.step(0, None, 1, True)
                recorder.annotate(params=params, metrics=metrics, repeat=len(annotations) - number)
        return rollbook.open(store).run(run.id).rollouts()

    return record


def strictly(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.parametrize("seed", range(3))
def test_a_generated_sweep_agrees_with_a_plain_model(sweep, seed):
    rng, given, groups = random.Random(seed), [], defaultdict(list)
    for _ in range(40):
        price, policy = rng.choice([2.0, 10.0, -1.5]), rng.choice(["greedy", "fair"])
        metrics = {"profit": rng.randint(-9, 9), "sold_out": rng.random() < 0.5}
        given.append(({"price": price + rng.choice([0, 1e-9]), "policy": policy}, metrics))
        groups[price, policy].append(metrics)
    frame = to_dataframe(iter(sweep(*given)), precision=3)
    assert (frame.index.names, frame.index.tolist()) == (["price", "policy"], sorted(groups))
    assert frame.dtypes.tolist() == [np.float64, np.float64]
    for name in ("profit", "sold_out"):
        assert frame[name].tolist() == pytest.approx([mean(own[name] for own in groups[key]) for key in sorted(groups)])


def test_rounded_params_sort_as_numbers_and_unrounded_ones_stay_apart(sweep):
    rollouts = sweep(*(({"p": p}, {"m": 1}) for p in (10.0, 2.000000001, 2.0, 9)))
    assert to_dataframe(rollouts, precision=3).index.tolist() == [2, 9, 10]
    assert to_dataframe(rollouts).index.tolist() == [2, 2.000000001, 9, 10]


def test_repeats_keep_their_own_rows_in_order_when_not_averaged(sweep):
    frame = to_dataframe(sweep(({"p": 2}, {"m": 1}), ({"p": 1}, {"m": 2}), ({"p": 2}, {"m": 3})), average_repeats=False)
    assert list(frame["m"].items()) == [(1, 2), (2, 3), (2, 1)]


def test_array_metrics_are_averaged_by_element(sweep):
    stocks = [(1, np.uint8([200, 2])), (1, np.uint8([250, 4])), (2, np.uint8([5, 6]))]
    frame = to_dataframe(sweep(*(({"p": p}, {"stock": stock}) for p, stock in stocks)))
    assert [cell.tolist() for cell in frame["stock"]] == [[225, 3], [5, 6]]


def test_rollouts_with_a_none_param_are_kept(sweep):
    frame = to_dataframe(sweep(({"cap": None}, {"m": 1}), ({"cap": 5}, {"m": 2}), ({}, {"m": 4})))
    assert list(frame["m"].items()) == [(5, 2), (None, 2.5)]
    frame = to_dataframe(sweep(({"a": 1, "cap": None}, {"m": 1}), ({"a": 1, "cap": "low"}, {"m": 2})))
    assert frame["m"].tolist() == [2, 1] and frame.index[0] == (1, "low") and pd.isna(frame.index[1][1])


def test_params_of_any_types_sort_together(sweep):
    values = ["b", [1, 2.00001], math.nan, 3, np.array([1, 2]), {"k": 1}, math.nan]
    frame = to_dataframe(sweep(*(({"p": p}, {"m": m}) for m, p in enumerate(values))), precision=2)
    assert list(map(str, frame.index)) == ["3", "nan", "b", "(1, 2.0)", "(('k', 1),)"]
    assert frame["m"].tolist() == [3, 4, 0, 2.5, 5]


def test_a_param_and_a_metric_may_share_a_name(sweep):
    frame = to_dataframe(sweep(({"price": 1}, {"price": 10}), ({"price": 1}, {"price": 20})))
    assert (frame.index.name, list(frame["price"].items())) == ("price", [(1, 15)])


def test_a_mean_is_over_the_rollouts_that_have_the_metric_and_hides_no_nan(sweep):
    frame = to_dataframe(sweep(({}, {"rare": 4, "bad": 1, "note": "x"}), ({}, {"bad": math.nan, "note": "x"})))
    assert frame["rare"].tolist() == [4] and frame["note"].tolist() == ["x"] and math.isnan(frame["bad"][0])


def test_a_metric_without_a_mean_names_the_remedy(sweep):
    rollouts = sweep(({}, {"stock": np.ones(2)}), ({}, {"stock": np.ones(3)}))
    with pytest.raises(rollbook.RollbookError, match=r"'stock' has no mean.*average_repeats=False"):
        to_dataframe(rollouts)
    assert list(map(len, to_dataframe(rollouts, average_repeats=False)["stock"])) == [3, 2]


def test_an_empty_run_gives_an_empty_frame_and_an_empty_file(sweep, tmp_path):
    assert to_dataframe(sweep()).empty
    to_jsonl(sweep(), tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == ""


def test_missing_pandas_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        to_dataframe([])


def test_json_is_strict_with_enum_and_tuple_ids_and_non_finite_numbers(url, tmp_path):
    with rollbook.init(url=url, strict=True) as run:
        recorder = run.agent_recorder()
        recorder.reset({Role.SHOP: np.float32([math.inf, 1])}, seed=7)
        messages, infos = [(Role.SHOP, (1, 2), {"bid": -math.inf})], {(1, 2): {"note": "a\nb\u2028"}}
        recorder.step({Role.SHOP: 3}, None, {(1, 2): math.nan}, True, info=infos, stage=Role.SHOP, messages=messages)
        recorder.annotate(params={"p": (1, None)}, repeat=2, env_config={"n": 1}, metrics={"m": np.array([math.nan])})
    rollouts = rollbook.open(url).run(run.id).rollouts()
    to_jsonl(rollouts, tmp_path / "out.jsonl")
    (line,) = (tmp_path / "out.jsonl").read_text().splitlines()
    step = {"t": 0, "stage": "SHOP", "observations": {"SHOP": ["Infinity", 1]}, "actions": {"SHOP": 3}}
    step |= {"rewards": {"[1,2]": "NaN"}, "infos": {"[1,2]": {"note": "a\nb\u2028"}}}
    step |= {"terminations": {"SHOP": True, "[1,2]": True}, "truncations": {"SHOP": False, "[1,2]": False}}
    step["messages"] = [{"sender": "SHOP", "receiver": [1, 2], "payload": {"bid": "-Infinity"}}]
    expected = {"run": run.id, "stream": rollouts[0].stream, "episode": 0, "agents": ["SHOP", [1, 2]], "seed": 7}
    expected |= {"params": {"p": [1, None]}, "repeat": 2, "env_config": {"n": 1}, "metrics": {"m": ["NaN"]}}
    assert strictly(line) == expected | {"steps": [step]}


def test_each_rollout_is_written_before_the_next_is_read(sweep):
    out, lines_before = io.StringIO(), []

    def watched(rollouts):
        for rollout in rollouts:
            lines_before.append(out.getvalue().count("\n"))
            yield rollout

    to_jsonl(watched(sweep(*[({}, {})] * 3)), out)
    assert lines_before == [0, 1, 2]
    assert [strictly(line)["episode"] for line in out.getvalue().splitlines()] == [0, 1, 2]


def test_indented_json_holds_the_same(sweep):
    rollouts, compact, indented = sweep(({"p": 1}, {"m": 2})), io.StringIO(), io.StringIO()
    to_jsonl(rollouts, compact)
    to_jsonl(rollouts, indented, indent=2)
    assert indented.getvalue().startswith('{\n  "run"')
    assert strictly(indented.getvalue()) == strictly(compact.getvalue())


def test_wrong_arguments_leave_an_existing_file_alone(sweep, tmp_path):
    rollouts, path = sweep(({}, {})), tmp_path / "out.jsonl"
    path.write_text("kept")
    with pytest.raises(TypeError, match=r"pass run\.rollouts\(\)"):
        to_jsonl(rollouts[0], path)
    with pytest.raises(ValueError, match="indent"):
        to_jsonl(rollouts, path, indent=-1)
    with pytest.raises(TypeError, match="file must be a path"):
        to_jsonl(rollouts, None)
    assert path.read_text() == "kept"

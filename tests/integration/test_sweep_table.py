"""The sweep table in `book.table()` and `rollbook runs`, against plain Python and SciPy."""

import csv
import io
import itertools
import json
import math

import numpy as np
import pytest
from scipy import stats

import rollbook
from rollbook import analysis
from rollbook_service.server import Settings, serving_in_thread
from support.dashboard import MARKUP
from support.scores import columns, play
from support.sweep import WINNERS, final_scores, record_sweep

SCORES = final_scores()
RUNS = {
    f"{env[:4]}-{algo}-{lr}-{seed}": {"env": env, "algo": algo, "lr": lr, "seed": seed, "score": score}
    for (env, algo, lr), scores in SCORES.items()
    for seed, score in enumerate(scores)
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_SPOOL", str(tmp_path_factory.mktemp("spool")))
        patch.delenv("ROLLBOOK_MODE", raising=False)
        record_sweep(store)
    rollbook.open(store).run("Cart-ppo-0.01-3").update(tags=["Keep", "long tag"])
    return store


def record(url, id, scores, **arguments):
    """`scores` has those of each phase."""
    with rollbook.init("p", id=id, url=url, **arguments) as run:
        for phase, own in scores.items():
            recorder = run.recorder(phase=phase)
            for score in own:
                play(recorder, 1, score)


def printed(command, url, *arguments):
    code, out, err = command("runs", "--url", url, *arguments)
    assert code == 0, err
    return out


def listed(command, url, *arguments):
    return json.loads(printed(command, url, *arguments, "--json"))


def test_the_table_has_each_runs_score_config_and_last_metrics_from_a_folder_and_a_server(sweep):
    table = rollbook.open(sweep).table()
    names = ["run", "state", "steps", "score", "env", "config/algo", "config/optim/lr", "config/seed", "metric/loss"]
    assert columns(table, *names) == [
        (
            id,
            "finished",
            10,
            run["score"],
            run["env"],
            run["algo"],
            run["lr"],
            run["seed"],
            run["lr"] * 100 + run["seed"],
        )
        for id, run in RUNS.items()
    ]
    with serving_in_thread(Settings(sweep, port=0, http_port=0)) as server:
        book = rollbook.open(server.url)
        assert book.table() == table
        some = book.table(book.runs()[:3][::-1], last=0.5)
    assert columns(some, "run", "score") == [(id, RUNS[id]["score"] / 5) for id in list(RUNS)[:3][::-1]]


def test_the_table_of_a_bucket_prefers_eval_and_has_a_row_for_a_run_without_a_score(minio, tmp_path):
    bucket = minio.bucket()
    with serving_in_thread(Settings(bucket, journal=tmp_path / "journal", port=0, http_port=0)) as server:
        record(server.url, "both", {"train": [1, 2], "eval": [7]}, group="g")
        record(server.url, "trained", {"train": [3, 4]})
        record(server.url, "idle", {})
    book = rollbook.open(bucket)
    assert columns(book.table(), "run", "group", "score", "phase") == [
        ("both", "g", 7, "eval"),
        ("trained", None, 4, "train"),
        ("idle", None, None, None),
    ]
    assert book.table(phase="train", last=1)["score"].to_pylist() == [1.5, 3.5, None]
    assert book.table([]).num_rows == 0


def test_a_config_key_of_mixed_types_loses_no_value(store, command):
    mixed = [1, "1", True, 1.5, [1, "a"], math.inf, "Infinity", None]
    for number, value in enumerate(mixed):
        config = {"mixed": value, "large": [2**53 + 1, 0.5][number % 2], "real": [1, 0.5][number % 2]}
        record(store, f"r{number}", {}, config=config | {"wide": 2**64 + number, "a/b": "flat", "a": {"b": "nested"}})
    table = rollbook.open(store).table().to_pydict()
    assert repr([text and json.loads(text) for text in table["config/mixed"]]) == repr(mixed)
    assert list(map(json.loads, table["config/large"])) == [2**53 + 1, 0.5] * 4
    assert list(map(json.loads, table["config/wide"])) == [2**64 + number for number in range(8)]
    assert table["config/real"] == [1, 0.5] * 4
    assert {table["config/a/b"][0], table["config/~a/b"][0]} == {"flat", "nested"}
    assert len(listed(command, store, "--by", "mixed")) == len(mixed)
    assert len(printed(command, store, "--sort", "mixed").splitlines()) == len(mixed) + 1
    assert [run["id"] for run in listed(command, store, "--filter", f"wide={2**64 + 3}")] == ["r3"]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"last": 0}, ValueError, "above 0"),
        ({"last": "all"}, TypeError, "a number"),
        ({"phase": ""}, ValueError, "phase"),
        ({"runs": ["a"]}, TypeError, r"book.runs\(\)"),
    ],
)
def test_a_wrong_argument_is_named(sweep, arguments, error, words):
    with pytest.raises(error, match=words):
        rollbook.open(sweep).table(**arguments)


@pytest.mark.parametrize(
    ("terms", "passes"),
    [
        ("lr<0.01", lambda run: run["lr"] < 0.01),
        ("optim.lr=3e-4", lambda run: run["lr"] == 0.0003),
        ("seed < 1  algo == PPO", lambda run: run["seed"] < 1 and run["algo"] == "ppo"),
        ("seed=0,1 -dqn", lambda run: run["seed"] in (0, 1) and run["algo"] != "dqn"),
        ("seed!=0, 4 -config:optim/lr>=0.001", lambda run: run["seed"] not in (0, 4) and run["lr"] < 0.001),
        ('score>-800 env="maze-v0"', lambda run: run["score"] > -800 and run["env"] == "Maze-v0"),
        ("metric/loss>=4.5", lambda run: run["lr"] * 100 + run["seed"] >= 4.5),
        ('tag=keep tag="long tag"', lambda run: run is RUNS["Cart-ppo-0.01-3"]),
        ("-tag=keep", lambda run: run is not RUNS["Cart-ppo-0.01-3"]),
    ],
)
def test_a_filter_keeps_the_runs_that_pass(sweep, command, terms, passes):
    found = listed(command, sweep, "--filter", terms)
    assert [run["id"] for run in found] == [id for id, run in RUNS.items() if passes(run)] != []


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        ("sed=1", "no run has the config key 'sed'; the nearest are 'seed'"),
        ("loss<1", "write metric/loss"),
        ("lr=0.5", "config/optim/lr is '0.0003', '0.001', '0.01'"),
        ("lr<fast", "needs one number"),
        ("lr=", "needs a value"),
        ("seed=0 seed=1", "the other terms leave passes 'seed=1'"),
        ("tag=gone", "tag is 'Keep', 'long tag'"),
    ],
)
def test_a_filter_that_leaves_nothing_says_why(sweep, command, terms, reason):
    _, out, err = command("runs", "--url", sweep, "--filter", terms)
    assert (out, reason in err) == ("", True), err


def test_the_list_shows_what_was_swept_and_sorts_by_any_column(sweep, command):
    header, *lines = printed(command, sweep, "--sort", "-score", "--metric", "loss", "--limit", 9).splitlines()
    assert " ".join(header.split()).endswith("score env phase algo optim/lr seed loss size last heard")
    assert [line.split()[1] for line in lines] == sorted(RUNS, key=lambda id: -RUNS[id]["score"])[:9]
    found = listed(command, sweep, "--sort", "-lr")
    assert [run["id"] for run in found] == sorted(RUNS, key=lambda id: -RUNS[id]["lr"])
    for arguments, words in [
        (["--sort", "nope"], "no run has the config key 'nope'"),
        (["--by", "alg"], "'algo'"),
        (["--metric", "los"], "'loss'"),
        (["--last", "2"], "at most 1"),
        (["--csv", "--json"], "choose one"),
    ]:
        code, _, err = command("runs", "--url", sweep, *arguments)
        assert (code != 0, words in err) == (True, True), err


def test_groups_have_scipys_iqm_and_the_interval_of_compare(sweep, command):
    groups = listed(command, sweep, "--by", "all-but-seed")
    assert groups == listed(command, sweep, "--by", "algo", "--by", "lr")
    keys = [(group["env"], *group["by"].values()) for group in groups]
    assert keys == sorted(SCORES, key=lambda key: (key[0], -stats.trim_mean(SCORES[key], 0.25)))
    assert {key[0]: key[1:] for key, group in zip(keys, groups, strict=True) if group["best"]} == WINNERS
    for key, group in zip(keys, groups, strict=True):
        assert (group["n_runs"], group["iqm"]) == (5, pytest.approx(stats.trim_mean(SCORES[key], 0.25)))
        every_resample = stats.trim_mean(np.array(list(itertools.product(SCORES[key], repeat=5))), 0.25, axis=1)
        for bound, shares in ((group["low"], [0.02, 0.03]), (group["high"], [0.97, 0.98])):
            least, most = np.quantile(every_resample, shares)
            assert least - 1e-9 <= bound <= most + 1e-9
    book = rollbook.open(sweep)
    compared = analysis.compare([book.run(id) for id in groups[0]["runs"]], by=None)
    assert ("iqm", groups[0]["low"], groups[0]["high"]) in columns(compared, "stat", "low", "high")


def test_a_group_never_spans_envs_or_phases_and_names_what_it_pools(sweep, store, command):
    groups = listed(command, sweep, "--by", "algo")
    assert [(group["n_runs"], group["pooled"]) for group in groups] == [(15, ["optim/lr"])] * 4
    for id, scores in {"a": {"train": [1]}, "b": {"train": [3]}, "c": {"train": [5], "eval": [90]}, "d": {}}.items():
        record(store, id, scores, group="g", config={"out": id, "actor": {"lr": 1}, "critic": {"lr": 2}})
    groups = listed(command, store, "--by", "group")
    assert [(group["phase"], group["iqm"], group["runs"]) for group in groups] == [
        ("eval", 90, ["c"]),
        ("train", 2, ["b", "a"]),
        (None, None, ["d"]),
    ]
    assert "no two have the same out" in command("runs", "--url", store, "--by", "all-but-seed")[2]
    assert "'actor/lr', 'critic/lr'" in command("runs", "--url", store, "--filter", "lr=1")[2]


def test_users_text_is_never_a_formula_in_csv(store, command):
    record(store, "a", {"train": [-2]}, name=MARKUP, group="@g", config={"k": "-1+1"})
    record(store, "b", {"train": [-3]}, group="@g", config={"k": -1})
    runs = list(csv.DictReader(io.StringIO(printed(command, store, "--csv"))))
    assert [(run["name"], run["score"], run["config/k"]) for run in runs] == [
        (f"'{MARKUP}", "-2.0", "'-1+1"),
        ("b", "-3.0", "-1"),
    ]
    (group,) = csv.DictReader(io.StringIO(printed(command, store, "--by", "group", "--csv")))
    assert (group["group"], group["iqm"], group["pooled"]) == ("'@g", "-2.5", "k")


def test_a_run_counts_under_the_setting_that_earned_its_score_or_the_table_says_otherwise(tmp_path, command):
    def attempt(id, lr, **options):
        with rollbook.init(id=id, url=tmp_path / "own", config={"lr": lr}, **options) as run:
            recorder = run.recorder()
            recorder.reset(0)
            recorder.step(0, 0, lr, True)
            if id == "crashed":
                raise KeyError

    attempt("redone", 0.1), attempt("redone", 0.5, resume_step=0)
    attempt("resumed", 0.2), attempt("resumed", 0.3, resume_step=1)
    with pytest.raises(KeyError):
        attempt("crashed", 0.4)
    assert rollbook.open(tmp_path / "own").table()["config/lr"].to_pylist() == [0.5, 0.2, 0.4]
    said = " ".join(command("runs", "--url", tmp_path / "own", "--by", "lr")[2].split())
    assert ("had reached: 'crashed';" in said, said.endswith("under their first: 'resumed'")) == (True, True), said
    assert "lrr" in command("runs", "--url", tmp_path / "own", "--filter", "lrr!=0.1")[2]

"""A reward with several objectives is kept whole, summed for each, and never passed off as one number."""

import json
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbook
from rollbook import analysis
from rollbook.analysis._captions import captions_of
from support.dashboard import ask
from support.fast_path import assert_on_the_fast_path
from support.taps import stored


def record(url, name="r", **options):
    """Four episodes, of which the nth has n + 1 steps that each pay (1, -n)."""
    with rollbook.init("p", id=name, url=url, strict=True) as run:
        recorder = run.recorder(**options)
        for episode in range(4):
            recorder.reset(0)
            for t in range(episode + 1):
                recorder.step(0, t + 1, np.array([1, -episode], np.float32), t == episode)
        return recorder.summary()


def test_vectors_come_back_in_steps_episodes_arrays_and_the_summary(url):
    summary = record(url, teams={"all": ["agent"]})
    run = stored(url)
    assert run.episodes()["total_reward_vector"].to_pylist() == [[1, 0], [2, -2], [3, -6], [4, -12]]
    assert run.episodes()["total_reward"].null_count == 4 and run.steps()["reward"].null_count == 10
    assert run.steps(episode=1)["reward_vector"].to_pylist() == [[1, -1]] * 2
    assert run.rollout(2).arrays()["reward"].tolist() == [[1, -2]] * 3
    assert run.rollout(2)[0].rewards["agent"].tolist() == run.rollout(2).values("reward")[0].tolist() == [1, -2]
    assert summary.reward.tolist() == summary.teams["all"].reward.tolist() == [2.5, -5]
    assert run.dropped == {}


STEP = st.tuples(st.lists(st.floats(-1e6, 1e6, width=32), min_size=12, max_size=12), st.booleans(), st.booleans())


@settings(max_examples=40)
@given(st.lists(STEP, min_size=1, max_size=40), st.sampled_from(["steps", "lists", "block", "agents"]), st.booleans())
def test_each_lifes_total_is_its_vectors_added_in_order(tmp_path_factory, steps, form, drains):
    store = tmp_path_factory.mktemp("store")
    rewards = np.array([step[0] for step in steps], np.float32).reshape(-1, 2, 2, 3)  # by lane, agent and objective
    ends = np.array([step[1:] for step in steps])
    with rollbook.init(url=store, strict=True) as run:
        if form == "agents":
            lanes = [run.agent_recorder(name=str(lane)) for lane in range(2)]
        else:
            recorder = run.vector_recorder(2, agents=["a", "b"], autoreset="same_step")
        if form == "block":
            recorder.extend(None, np.zeros((len(steps), 2, 2)), rewards, ends, last_obs=None)
        for paid, ended in zip(rewards, ends, strict=True) if form != "block" else ():
            if form == "agents":
                for lane, own in enumerate(lanes):
                    own.step({"a": 0, "b": 0}, {}, dict(zip("ab", paid[lane], strict=True)), bool(ended[lane]))
            else:
                recorder.step(np.zeros((2, 2)), None, paid.tolist() if form == "lists" else paid, ended)
            if drains:
                run.drain()
    rows = stored(store).episodes().to_pylist()
    for lane, agent in np.ndindex(2, 2):
        totals, is_fresh = [], True
        for paid, ended in zip(rewards[:, lane, agent].tolist(), ends[:, lane], strict=True):
            before = [0.0] * 3 if is_fresh else totals.pop()
            totals.append([total + one for total, one in zip(before, paid, strict=True)])
            is_fresh = ended
        own = [row for row in rows if (int(row["stream"][0]) if form == "agents" else row["lane"]) == lane]
        assert [row["total_reward_vector"] for row in own if row["agent"] == "ab"[agent]] == totals


@pytest.mark.parametrize(
    ("rewards", "total", "vector", "dropped"),
    [
        ([[1, 2], 0, None, (3, 4)], None, [4, 6], {}),
        ([np.array([1.0]), 2.0], 3, None, {}),
        ([[1, 2], 5.0], None, None, {"reward totals": 1}),
        ([[1, 2], [1, 2, 3], [1, 2]], None, None, {"reward totals": 1}),
        ([[1, 2], "much", [1, 2]], None, None, {"rewards": 1}),
        ([np.ones((2, 2))], None, None, {"rewards": 1}),
        ([np.ones(1025)], None, None, {"rewards": 1}),
    ],
)
@pytest.mark.parametrize("drains", [False, True])
def test_a_life_has_a_total_only_if_its_rewards_add_up(store, command, rewards, total, vector, dropped, drains):
    with warnings.catch_warnings(record=True) as warned, rollbook.init(url=store) as run:
        warnings.simplefilter("always")
        recorder = run.recorder()
        for t, reward in enumerate(rewards):
            recorder.step(0, 0, reward, t == len(rewards) - 1)
            if drains:
                run.drain()
        recorder.reset(0)
        recorder.step(0, 0, 7.0, True)
    first, second = stored(store).episodes().to_pylist()
    assert (first["total_reward"], first["total_reward_vector"], second["total_reward"]) == (total, vector, 7)
    assert stored(store).dropped == dropped and len(warned) == len(dropped)
    assert "lives that" not in command("verify", "--url", store)[1]


def test_an_unnamed_autoreset_mode_is_settled_by_any_objective(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder, no = run.vector_recorder(2), np.zeros(2, bool)
        recorder.step(np.zeros(2), np.zeros(2), np.ones((2, 3)), ~no, no, {})
        recorder.step(np.zeros(2), np.zeros(2), np.array([[0, 1, -1.0]] * 2), no, no, {})
        assert recorder.autoreset == "same_step"


def test_vectors_stay_on_the_fast_path(store):
    with rollbook.init(url=store, strict=True) as run:
        single, lanes = run.recorder(), run.vector_recorder(2, autoreset="same_step")
        no, paid = np.zeros(2, bool), np.ones((2, 3), np.float32)
        assert_on_the_fast_path(lambda: single.step(0, 0, paid[0], False) or lanes.step(no, no, paid, no, no) or True)


def test_a_curve_draws_one_objective_and_a_plain_score_names_the_choices(store, command):
    record(store)
    runs = rollbook.open(store).runs()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert set(analysis.compare(runs, metric="score:1", last=1)["value"].to_pylist()) == {-5}
        assert set(analysis.curves(runs, metric="score:0", bins=1)["value"].to_pylist()) == {2.5}
        for metric in ("score", "score:2"):
            with pytest.raises(rollbook.RollbookError, match="'score:0', 'score:1'"):
                analysis.curves(runs, metric=metric)
    shown = json.loads(command("show", "r", "--json", "--url", store)[1])
    assert [(row["objective"], row["mean"], row["length"]) for row in shown["phases"]] == [(0, 2.5, 2.5), (1, -5, 2.5)]
    assert command("verify", "--url", store)[0] == 0


def test_a_vector_is_no_raw_score_and_the_warning_says_so(store):
    with pytest.warns(rollbook.RollbookWarning, match="wrap the env before"), rollbook.init(url=store) as run:
        run.recorder(raw_reward="raw").step(0, 0, np.ones(2), True, info={"raw": np.full(2, 5.0)})
    assert stored(store).episodes()["total_reward_vector"].to_pylist() == [[1, 1]]
    assert stored(store).scan("streams").read_all()["transformed"].to_pylist() == [True]


def test_lives_have_their_totals_and_none_counts_as_lost(store):
    record(store)
    table = analysis.lives(stored(store))
    assert table["reward_vector"].to_pylist() == [[n + 1, -n * (n + 1)] for n in range(4)]
    assert [caption.lost for caption in captions_of(table)] == [0]


def test_the_dashboard_offers_each_objective_and_replays_them(server):
    record(server.url)
    assert ask(server.http_url, "metrics", runs=[["p", "r"]])["scores"] == ["score:0", "score:1"]
    episode = {"run": ["p", "r"], "stream": stored(server.url).rollout(2).stream, "episode": 2}
    outline = ask(server.http_url, "episode", **episode)
    assert (outline["life"]["total_reward_vector"], outline["life"]["lost_rewards"]) == ([3, -6], False)
    assert {one["name"]: one["values"] for one in outline["traces"]}["return[1]"] == [-2, -4, -6]
    step = ask(server.http_url, "steps", **episode, start=1, stop=2, agent="agent", life=0)[0]
    assert (step["agents"][0]["reward"], dict(step["figures"])["return[1]"]) == ([1, -2], -4)


def test_an_export_that_has_one_number_for_a_reward_refuses_by_name(store, command, tmp_path):
    record(store)
    status, _, errors = command("export", "r", "--format", "rllib", "--out", tmp_path / "out", "--url", store)
    assert status == 1 and "RLlib" in errors and "vector rewards" in errors and not (tmp_path / "out").exists()
    assert command("export", "r", "--format", "jsonl", "--out", tmp_path / "lines", "--url", store)[0] == 0
    assert json.loads((tmp_path / "lines").read_text().splitlines()[1])["steps"][0]["rewards"] == {"agent": [1, -1]}

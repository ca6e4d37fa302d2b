"""The dashboard's JSON routes give what was recorded. The page itself is tested in tests/integration."""

import base64
import math
import statistics
import zlib

import numpy as np
import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support import dashboard
from support.dashboard import MARKUP

SEEDS = range(4)
EPISODES = 40
LONG = 4100
FRAMES = np.random.default_rng(0).integers(256, size=(4, 40, 30, 3), dtype=np.uint8)
WIDE = 2**63 - 1


def score(seed, episode):
    return (episode * 37 + seed * 11) % 101 + seed / 8


def record_seeds(store):
    """Episode `n` is one step long, and so ends at step `n + 1`."""
    for seed in SEEDS:
        config = {"seed": seed, "half": seed // 2, "net": {"width": WIDE}, MARKUP: math.inf}
        with rollbook.init("seeds", id=f"s{seed}", group="all", config=config, url=store) as run:
            recorder = run.recorder(sample=0.5)
            for episode in range(EPISODES):
                recorder.reset(0)
                recorder.step(0, 0, score(seed, episode), True, info={"coins": episode})
                run.log({"rare": 1.0}, step=1000 * episode + 200 * seed + 1)
                run.log({"died": 1.0} if seed == 0 or episode < 10 else {}, step=1000 * episode)
            recorder.reset(0)
            recorder.step(0, 0, 1e6, False)  # interrupted


def record_oddities(store):
    with rollbook.init("odd", id="frames", name=MARKUP, url=store) as run:
        recorder = run.recorder(name="frames")
        recorder.reset(FRAMES[0], seed=WIDE)
        for t, reward in enumerate([1.0, math.nan, -math.inf]):
            recorder.step(np.float32(0.1), FRAMES[t + 1], reward, t == 2, info={MARKUP: MARKUP, "wide": WIDE})
        recorder.reset(FRAMES[0])
        recorder.step(np.float32(0.1), FRAMES[0], 5.0, True)
        long = run.recorder(name="long", phase="long")
        long.reset(np.array([0.0, 0.0]))
        for t in range(LONG):
            long.step(t, np.array([t + 1.0, -t - 1.0]), float(t == 1000), t == LONG - 1)
        run.save_qtable({"a": {"x": 1.0, "y": 0.0}, "b": {"x": 1.0, "y": 2.0}, "gone": {"x": 1.0}, "same": {"x": 1.0}})
        run.save_qtable({"same": {"x": 1.0}, "a": {"x": 1.0, "y": 3.0}, "b": {"x": math.nan, "y": 2.0}, "new": {}})
        q = np.arange(360.0).reshape(120, 3)
        run.save_qtable(q, agent=7)
        q[[5, 110], 0] += [1.0, 9.0]
        run.save_qtable(q, agent=7)
    with rollbook.init("odd", id="talk", url=store) as run:
        recorder = run.agent_recorder(name="talk", teams={"red": ["a"], "blue": [("b", 1)]})
        recorder.reset({"a": 1, ("b", 1): 2})
        recorder.step({"a": 3}, {"a": 4}, {"a": 0.5}, {}, stage="day", messages=[("a", ("b", 1), {"say": MARKUP})])
        recorder.step({("b", 1): 5}, {("b", 1): 6}, {("b", 1): 2.0}, {"__all__": True})
        recorder.annotate(team_ranking=[1, 0], params={"map": "small"})


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_SPOOL", str(tmp_path_factory.mktemp("spool")))
        patch.delenv("ROLLBOOK_MODE", raising=False)
        record_seeds(store)
        record_oddities(store)
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        yield server.http_url


@pytest.fixture
def ask(address):
    return lambda query, **arguments: dashboard.ask(address, query, **arguments)


ALL_SEEDS = [["seeds", f"s{seed}"] for seed in SEEDS]
FRAMES_RUN, TALK_RUN = ["odd", "frames"], ["odd", "talk"]


def episode_of(ask, run, name):
    stream = next(stream["stream"] for stream in ask("run", run=run)["streams"] if stream["name"] == name)
    return {"run": run, "stream": stream, "episode": 0}


def pixels_of(picture):
    """Those of an unfiltered PNG with one chunk of data."""
    png = base64.b64decode(picture["url"].removeprefix("data:image/png;base64,"))
    rows = np.frombuffer(zlib.decompress(png[png.index(b"IDAT") + 4 :]), np.uint8).reshape(picture["height"], -1)
    return rows[:, 1:].reshape(picture["height"], picture["width"], -1)


def test_the_list_has_every_run_with_its_config_exactly(ask):
    runs = {run["id"]: run for run in ask("runs")["runs"]}
    assert list(runs) == ["s0", "s1", "s2", "s3", "frames", "talk"]
    assert (runs["s3"]["state"], runs["s3"]["group"], runs["s3"]["episodes"]) == ("finished", "all", EPISODES + 1)
    assert dict(runs["s3"]["config"]) == {"seed": "3", "half": "1", "net/width": str(WIDE), MARKUP: "inf"}
    assert runs["frames"]["name"] == MARKUP


@pytest.mark.parametrize(
    ("stat", "oracle"), [("mean", statistics.mean), ("iqm", lambda values: statistics.mean(sorted(values)[1:3]))]
)
def test_a_curve_is_the_statistic_of_the_seeds_means(ask, stat, oracle):
    (line,) = ask("curve", runs=ALL_SEEDS, metric="score", bins=10, stat=stat)["lines"]
    assert (line["after"][1:], line["step"][-1], len(line["step"])) == (line["step"][:-1], EPISODES, 10)
    for at, (after, step) in enumerate(zip(line["after"], line["step"], strict=True)):
        means = [statistics.mean(score(seed, n) for n in range(max(after, 0), step)) for seed in SEEDS]
        assert line["value"][at] == pytest.approx(oracle(means))
        assert min(means) <= line["low"][at] < line["high"][at] <= max(means)


def test_bins_widen_until_seeds_meet_in_them_but_not_for_seeds_that_died(ask):
    def seeds_at_each_point(metric, fit):
        return ask("curve", runs=ALL_SEEDS, metric=metric, bins=256, fit=fit)["lines"][0]["n_runs"]

    assert max(seeds_at_each_point("log:rare", fit=False)) <= 2
    assert statistics.median(seeds_at_each_point("log:rare", fit=True)) == 4
    assert seeds_at_each_point("log:died", fit=True) == [4] * 10 + [1] * 30


def test_runs_are_grouped_as_asked_and_one_seed_has_no_interval(ask):
    halves = ask("curve", runs=[*ALL_SEEDS[:3], ["seeds", "deleted"]], metric="info:coins", by="config:half", start=39)
    pair, alone = halves["lines"]
    assert (pair["runs"], pair["low"]) == (ALL_SEEDS[:2], [38, 39])
    assert (alone["step"], alone["value"], alone["low"], alone["n_runs"]) == ([39, 40], [38, 39], [None] * 2, [1, 1])


def test_runs_of_two_projects_are_never_seeds_of_one_line(ask):
    lines = ask("curve", runs=[*ALL_SEEDS, TALK_RUN], metric="length", by="user")["lines"]
    assert [line["runs"] for line in lines] == [[TALK_RUN], ALL_SEEDS]


def test_what_is_not_finite_is_counted_beside_a_curve_and_is_the_worst_episode(ask):
    curve = ask("curve", runs=[FRAMES_RUN], metric="score")
    assert ([line["value"] for line in curve["lines"]], curve["nonfinite"]) == ([[5.0]], 1)
    found = ask("episodes", runs=[FRAMES_RUN], metric="score")
    assert [life["value"] for life in found["best"] + found["worst"]] == [5.0, "NaN"]


def test_a_point_lists_its_best_and_worst_episodes(ask):
    found = ask("episodes", runs=ALL_SEEDS, metric="score", start=31, stop=50, each=3)
    rising = sorted((score(seed, n), f"s{seed}", n) for seed in SEEDS for n in range(30, EPISODES))
    best, worst = ([(one["value"], one["run"], one["episode"]) for one in found[end]] for end in ("best", "worst"))
    assert (found["count"], best, worst) == (len(rising), rising[:-4:-1], rising[:3])

    kept = ask("episodes", runs=ALL_SEEDS, metric="score", start=31, stop=50, each=100, replayable=True)
    assert 0 < found["replayable"] < found["count"]
    assert [life["has_steps"] for life in kept["best"] + kept["worst"]] == [True] * found["replayable"]


def test_teams_have_curves_and_episodes_of_their_own(ask):
    assert ask("metrics", runs=[TALK_RUN])["teams"] == ["blue", "red"]
    rates = ask("curve", runs=[TALK_RUN], metric="team:win_rate")["lines"]
    assert {line["team"]: line["value"] for line in rates} == {"red": [0], "blue": [1]}
    red = ask("episodes", runs=[TALK_RUN], metric="team:reward", team="red")
    assert [(life["agent"], life["value"]) for life in red["best"] + red["worst"]] == [("a", 0.5)]


def test_a_replay_has_every_pixel_and_digit(ask):
    episode = episode_of(ask, FRAMES_RUN, "frames")
    outline, steps = ask("episode", **episode), ask("steps", **episode, start=0, stop=10)
    own = [step["agents"][0] for step in steps]
    seen = [pixels_of(one["obs"][0]["pictures"][0]) for one in [*own, *outline["finals"]]]
    np.testing.assert_array_equal(seen, FRAMES)
    assert [(one["reward"], one["terminated"]) for one in own] == [(1, False), ("NaN", False), ("-Infinity", True)]
    assert own[0]["action"][0]["text"] == "0.1"
    assert {leaf["name"]: leaf["text"] for leaf in own[0]["info"]} == {MARKUP: MARKUP, "wide": str(WIDE)}
    assert (outline["length"], outline["seed"]) == (3, str(WIDE))


def test_a_long_episode_has_few_points_and_loses_no_reward(ask):
    episode = episode_of(ask, FRAMES_RUN, "long")
    outline = ask("episode", **episode)
    traces, t = {trace["name"]: trace["values"] for trace in outline["traces"]}, outline["traces"][2]["t"]
    assert (outline["length"], t[0], t[-1]) == (LONG, 0, LONG - 1) and len(t) <= 2000
    assert traces["action"] == t
    assert traces["obs[0]"] == [-value for value in traces["obs[1]"]] == [*t, LONG]
    assert (sum(traces["reward"]), traces["return"][-1]) == (1, 1)
    last = ask("steps", **episode, start=LONG - 2, stop=LONG + 50)
    assert [(step["t"], step["agents"][0]["action"][0]["text"]) for step in last] == [(4098, "4098"), (4099, "4099")]


def test_each_agent_has_its_own_steps_and_messages_are_kept(ask):
    episode = episode_of(ask, TALK_RUN, "talk")
    first, second = ask("steps", **episode, start=0, stop=2)
    acted = [{one["agent"]: one["action"][0]["text"] for one in s["agents"] if one["action"]} for s in (first, second)]
    assert acted == [{"a": "3"}, {'~["b",1]': "5"}]
    assert (first["stage"], first["messages"][0][:2], second["messages"]) == ("day", ["a", '["b", 1]'], [])
    outline = ask("episode", **episode, agent='~["b",1]')
    assert (outline["traces"][1]["values"][-1], outline["annotations"]) == (2, [["params/map", "small"]])


def test_two_versions_of_a_mapping_differ_by_state(ask):
    found = ask("qtable", run=FRAMES_RUN, agent="agent", version=1, against=0, show="changed")
    greedy = {row["state"]: [row[s] and row[s]["greedy"] for s in ("before", "after")] for row in found["page"]}
    assert greedy == {"'a'": ["x", "y"], "'b'": ["y", "y"], "'gone'": ["x", None]}
    assert (found["states"], found["changed"], found["turned"], found["not_finite"]) == (4, 3, 1, 1)
    assert found["map"]["value"] == [1, 3, 2, "NaN"]


def test_an_arrays_states_are_paged_ordered_and_found(ask):
    def states(**arguments):
        return [row["state"] for row in ask("qtable", run=FRAMES_RUN, agent="~7", version=1, **arguments)["page"]]

    assert [(agent, len(saved)) for agent, saved in ask("qtables", run=FRAMES_RUN)["agents"]] == [
        ("agent", 2),
        ("~7", 2),
    ]
    assert states(offset=10**6) == list(map(str, range(100, 120)))
    assert states(order="value")[:2] == ["119", "118"]
    assert states(against=0, show="changed", order="change") == ["110", "5"]
    assert states(against=0, show="policy") == ["110"]
    assert states(find="11") == ["11"]


@pytest.mark.parametrize(
    ("query", "arguments", "status", "cause"),
    [
        ("sql", {}, 404, "no query 'sql'"),
        ("run", {"run": ["odd", "../seeds"]}, 404, "has no run"),
        ("run", {"run": ["odd", "\ud800"]}, 400, "its project and its id"),
        ("curve", {"runs": "all", "metric": "score"}, 400, "runs must be a list"),
        ("curve", {"runs": ALL_SEEDS, "metric": ""}, 400, "metric must have"),
        ("curve", {"runs": ALL_SEEDS, "metric": "score", "bins": 0}, 400, "bins must be"),
        ("curve", {"runs": ALL_SEEDS, "metric": "score", "start": 5, "stop": 4}, 400, "ends before it starts"),
        ("curve", {"runs": ALL_SEEDS, "metric": "score", "by": "config:sed"}, 400, "'seed'"),
        ("episode", {"run": FRAMES_RUN, "stream": "frames", "episode": 99}, 404, "no episode 99"),
        ("episode", {"run": FRAMES_RUN, "stream": "frames", "episode": 10**30}, 400, "episode must be"),
        ("qtable", {"run": FRAMES_RUN, "agent": "agent", "version": 2}, 404, "no Q-table version 2"),
    ],
)
def test_a_bad_query_is_told_its_fault(address, query, arguments, status, cause):
    got, reply = dashboard.answer(address, query, **arguments)
    assert got == status
    assert cause in reply["error"]


def test_only_json_of_a_sane_size_is_taken(address):
    def status(body, kind="application/json"):
        return dashboard.request(address, "POST", "/api/runs", body, content_type=kind)[0].status

    assert [status("{}", "text/plain"), status("{"), status("[]"), status(" " * (2**20 + 1))] == [415, 400, 400, 413]

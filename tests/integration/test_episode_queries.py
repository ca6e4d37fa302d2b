"""What the dashboard's queries say of episodes, lives, values and Q-tables."""

import collections
import math

import numpy as np
import pytest

import rollbook
from rollbook.v1 import runs_pb2
from rollbook_service import cli
from rollbook_service.server import Settings, serving_in_thread
from support import dashboard, raw_client
from support.scores import play

VALUES = {
    "growing": lambda t: list(range(max(t - 1, 0))),
    "arrays": lambda t: [np.array([t]), np.array([1.0, -t])],
    "nested": lambda t: [[0, 1], [t, 3]],
    "mixed": lambda t: ["a", {"x": t}],
    "keys": lambda t: {1: t, "1": -t},
    "wide": lambda t: np.arange(2000) + 10_000 * t,
    "text": lambda t: "x" * 5000 + "end",
    **{str(shape): lambda t, shape=shape: np.zeros(shape) for shape in [(8, 8, 111), (111, 8, 8), (10, 9, 90)]},
}
Place = collections.namedtuple("Place", ["row", "name"])
STATES = [(1, 2), (1, 20), (7,), ("a b", True, None), ("ab", True, None), Place(-3, "x"), frozenset([4]), 1.5, "1.5"]


def record_values(store):
    with rollbook.init("p", id="values", url=store) as run:
        for name, value_at in VALUES.items():
            recorder = run.recorder(name=name)
            recorder.reset(value_at(0))
            for t in range(4):
                recorder.step(0, value_at(t + 1), 1.0, t == 3)
        run.save_qtable({state: {1: 0.0, "1": 1.0} for state in STATES})


def record_critics(store):
    with rollbook.init("p", id="critic", url=store, config={"gamma": 0.5, "scheduler": {"gamma": 0.1}}) as run:
        for name, rewards in {"plain": [1.0, 2.0, 4.0], "lost": [1.0, "?", 4.0], "vector": [[1, 8]] * 3}.items():
            recorder = run.recorder(name=name)
            recorder.reset(0)
            for t, reward in enumerate(rewards):
                recorder.attach(value=np.ones(2 if name == "vector" else 1))
                recorder.step(0, 0, reward, t == 2)
        recorder = run.agent_recorder(name="turns")
        recorder.reset({"a": 0})
        for t, (mover, other) in enumerate(["ab", "ba"] * 2):
            recorder.attach(value=0.0)
            recorder.step({mover: 0}, {other: 0}, {"a": 2.0**t}, t == 3)
    with rollbook.init("p", id="torn", url=store, config={"a": {"gamma": 0.5}, "b": {"gamma": 0.1}}) as run:
        play(run.recorder(), 1, 1.0)


def record_matches(store):
    """Red wins every fourth match, and every tenth is a draw. A match takes one step."""
    with rollbook.init("p", id="matches", url=store) as run:
        recorder = run.agent_recorder(teams={"red": ["r0", "r1"], "blue": ["b"]})
        nothing = dict.fromkeys(["r0", "r1", "b"], 0)
        for match in range(128):
            recorder.reset(nothing)
            recorder.step(nothing, nothing, {"r0": 3.0 * match}, True)
            recorder.annotate(team_ranking=[-1, -1] if match % 10 == 9 else [1, 0] if match % 4 else [0, 1])


def record_phases(store):
    for id, sample in {"phases": 1.0, "sampled": 0.5, "deleted": 1.0}.items():
        with rollbook.init("p", id=id, url=store) as run:
            recorder = run.recorder(sample=sample)
            for episode in range(120):
                play(recorder, 1 + episode % 3, math.nan if episode == 5 else episode * 37 % 120)
            if id == "phases":
                play(run.recorder(name="exam", phase="eval"), 1, 500.0)
    assert not cli.run(["delete", "deleted", "--table", "steps", "--yes", "--url", str(store)])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_SPOOL", str(tmp_path_factory.mktemp("spool")))
        patch.delenv("ROLLBOOK_MODE", raising=False)
        for record in (record_values, record_matches, record_phases):
            record(store)
        with pytest.warns(rollbook.RollbookWarning, match="reward"):
            record_critics(store)
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        yield server


@pytest.fixture
def ask(served):
    return lambda query, run, **more: dashboard.ask(served.http_url, query, run=["p", run], runs=[["p", run]], **more)


@pytest.fixture
def ask_of(ask):
    """Asks about an episode of the stream of that name."""

    def ask_of(query, run, name="env", episode=0, **more):
        (stream,) = (stream["stream"] for stream in ask("run", run)["streams"] if stream["name"] == name)
        return ask(query, run, stream=stream, episode=episode, **more)

    return ask_of


def points(line):
    return dict(zip(line["t"], line["values"], strict=True))


def traces_of(outline):
    return {line["name"]: points(line) for line in outline["traces"]}


def test_a_runs_episodes_are_paged_sorted_and_filtered(ask):
    def listed(column="episode", **arguments):
        return [row[column] for row in ask("run_episodes", "phases", **arguments)["page"]]

    assert listed(phase="train") == list(range(119, 69, -1))
    assert listed(sort="episode", phase="train", offset=10**9) == list(range(100, 120))
    assert listed("total_reward", sort="-total_reward")[:3] == [500, 119, 118]
    assert listed("total_reward", sort="total_reward", offset=100)[-2:] == [500, "NaN"]
    assert listed("length", sort="-length") == [3] * 40 + [2] * 10
    assert (listed("name", phase="eval"), listed(outcome="open")) == (["exam"], [])
    some = ask("run_episodes", "sampled", replayable=True)
    assert 0 < some["matches"] == some["replayable"] < some["count"] == 120
    match = ask("run_episodes", "matches", sort="episode")["page"][8]
    assert [match[name] for name in ("lives", "total_reward", "winners", "step")] == [3, 8, ["red"], 9]


def test_open_and_interrupted_episodes_are_listed_and_have_their_neighbours(served, ask, ask_of):
    def listed():
        return {(r["name"], r["episode"]): (r["outcome"], r["length"]) for r in ask("run_episodes", "live")["page"]}

    with rollbook.init("p", id="live", url=served.url) as run:
        only = run.recorder(name="only")
        play(only, 2, 0.0, ends=False)
        lanes = run.vector_recorder(2, name="lanes", autoreset="same_step", obs=False)
        lanes.reset(np.zeros(2))
        for t in range(3):
            lanes.step(np.zeros(2), np.zeros(2), np.ones(2), np.array([False, t < 2]))
        agents = run.agent_recorder(name="agents", sample=0.5, sample_by="life")  # more have ended than have steps
        nothing = dict.fromkeys(range(100), 0)
        agents.reset(nothing)
        agents.step(nothing, nothing, {}, dict.fromkeys(range(80), True))
        assert run.flush()
        opened = {("only", 0): 2, ("lanes", 0): 3, ("lanes", 3): 1, ("agents", 0): 1}
        ended = {("lanes", 1): ("terminated", 1), ("lanes", 2): ("terminated", 1)}
        assert listed() == {key: ("open", steps) for key, steps in opened.items()} | ended
        outlines = [ask_of("episode", "live", "lanes", episode) for episode in (0, 2, 3)]
        assert [(one["previous"], one["next"]) for one in outlines] == [(None, 1), (1, 3), (2, None)]
    assert listed() == {key: ("interrupted", steps) for key, steps in opened.items()} | ended


def test_a_win_rate_rests_on_enough_matches_and_lists_who_won(ask):
    curve = ask("curve", "matches", metric="team:win_rate", bins=32, fit=True)
    (red,) = (line for line in curve["lines"] if line["team"] == "red")
    assert (curve["per_point"], red["step"], red["value"]) == (32, [32, 64, 96, 128], [0.25] * 4)
    assert ask("curve", "matches", metric="team:win_rate", bins=32)["per_point"] == 4
    found = ask("matches", "matches", team="red", start=1, stop=12, each=3)
    assert (found["won_count"], found["others_count"]) == (3, 9)
    assert [(row["episode"], row["winners"]) for row in found["won"]] == [(8, ["red"]), (4, ["red"]), (0, ["red"])]
    assert [(row["episode"], row["winners"]) for row in found["others"]] == [(11, ["blue"]), (10, ["blue"]), (9, [])]


@pytest.mark.parametrize(
    ("run", "name", "more", "phase", "count"),
    [
        ("phases", "eval/mean_reward", {}, "eval", 1),
        ("phases", "charts/test_return", {}, "eval", 1),
        ("phases", "retrieval/loss", {}, "train", 120),
        ("phases", "train/loss", {"phase": "eval"}, "train", 120),
        ("phases", "eval/mean_reward", {"listed_phase": "train"}, "train", 120),
        ("sampled", "eval/mean_reward", {}, "eval", 0),
    ],
)
def test_a_logged_point_lists_the_episodes_of_the_phase_in_its_name(ask, run, name, more, phase, count):
    found = ask("episodes", run, metric=f"log:{name}", **more)
    assert (found["phase"], found["count"]) == (phase, count)


@pytest.mark.parametrize(
    ("name", "trace", "expected"),
    [
        ("growing", "obs[1]", {3: 1, 4: 1}),
        ("arrays", "obs[1][1]", {t: -t for t in range(5)}),
        ("nested", "obs[1][0]", {t: t for t in range(5)}),
        ("mixed", "obs[1]/x", {t: t for t in range(5)}),
        ("keys", 'obs/"1"', {t: -t for t in range(5)}),
    ],
)
def test_the_numbers_in_a_list_have_traces_that_end_with_the_final_observation(ask_of, name, trace, expected):
    assert traces_of(ask_of("episode", "values", name))[trace] == expected


def test_every_element_and_character_can_be_reached(ask_of):
    own = {"agent": "agent", "life": 0}
    assert ask_of("episode", "values", "wide")["untraced"] == 2000 - 64
    found = traces_of(ask_of("episode", "values", "wide", find="[1999"))
    assert found == {"obs[1999]": {t: 1999 + 10_000 * t for t in range(5)}}
    (step,) = ask_of("steps", "values", "wide", start=1, stop=2, find="[1999", **own)
    assert (dict(step["figures"])["obs[1999]"], step["agents"][0]["obs"][0]["is_cut"]) == (11_999, True)
    for at, first in (({"t": 1}, 11_990), ({}, 41_990)):
        lines = ask_of("value", "values", "wide", column="obs", offset=100, **at, **own)["lines"]
        assert lines[-1] == ["[1990]", list(map(str, range(first, first + 10)))]
    lines = ask_of("value", "values", "text", column="obs", t=0, **own)["lines"]
    assert "".join(text for _, (text,) in lines) == VALUES["text"](0)


@pytest.mark.parametrize(("shape", "plane"), [((8, 8, 111), (8, 8)), ((111, 8, 8), (8, 8)), ((10, 9, 90), (10, 9))])
def test_a_board_is_cut_into_its_planes(ask_of, shape, plane):
    whole = ask_of("value", "values", str(shape), agent="agent", life=0, column="obs", t=0)["pictures"]
    assert [(picture["height"], picture["width"]) for picture in whole] == [plane] * max(shape)
    (leaf,) = ask_of("steps", "values", str(shape), start=0, stop=1)[0]["agents"][0]["obs"]
    assert (leaf["pictures"], leaf["planes"]) == (whole[:16], max(shape))


@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        ("plain", {}, [{0: 3, 1: 4, 2: 4}]),
        ("plain", {"discount": 1}, [{0: 7, 1: 6, 2: 4}]),
        ("lost", {}, [{2: 4}]),
        ("vector", {}, [{0: 1.75, 1: 1.5, 2: 1}, {0: 14, 1: 12, 2: 8}]),
        ("turns", {"agent": "a"}, [{0: (1 + 2) + (4 + 8) / 2, 2: 4 + 8}]),
    ],
)
def test_a_value_is_drawn_against_the_discounted_return_that_followed(ask_of, name, more, expected):
    outline = ask_of("episode", "critic", name, **more)
    assert [points(pair["followed"]) for pair in outline["compared"]] == expected
    steps = ask_of("steps", "critic", name, start=0, stop=1, **{"agent": "agent", "life": 0} | more)
    assert dict(steps[0]["figures"])[outline["compared"][0]["followed"]["name"]] == expected[0].get(0)


def test_the_discount_is_the_outermost_of_the_config_unless_those_disagree(ask_of):
    found = [ask_of("episode", *stream)["discount"] for stream in [("critic", "plain"), ("torn",), ("phases",)]]
    assert [(one["value"], one["key"], len(one["candidates"])) for one in found] == [
        (0.5, "gamma", 2),
        (1, None, 2),
        (1, None, 0),
    ]


def test_steps_that_are_missing_are_called_unsampled_deleted_or_lost(served, ask, ask_of):
    unsampled = next(row["episode"] for row in ask("run_episodes", "sampled")["page"] if not row["has_steps"])
    outline = ask_of("episode", "sampled", episode=unsampled)
    assert (outline["span"], outline["missing"]) == (None, "Its steps were not sampled (the stream has sample=0.5).")
    assert ask_of("episode", "deleted")["missing"] == "Its steps were deleted."
    assert ask_of("episode", "phases")["missing"] is None

    cut, whole = raw_client.episodes(length=9), raw_client.episodes(episode=1)
    cut.has_steps.CopyFrom(raw_client.numbers("bool", [False]))
    status = runs_pb2.WriterStatus(time_micros=raw_client.NOW, dropped={"steps (spool full)": 6})
    with raw_client.Call(served.url, raw_client.writer(project="p", run="full")) as call:
        assert not call.send(
            streams=[raw_client.stream()], steps=[raw_client.steps()], episodes=[cut, whole], status=status
        )
    assert [ask_of("episode", "full", episode=episode)["missing"] for episode in (0, 1)] == [
        "Its steps after t = 2 were lost while the trainer's spool was full.",
        "Its steps were recorded, but were lost on their way to the store.",
    ]


def test_a_crowds_lives_are_in_natural_order_and_a_followed_one_keeps_its_messages(served, ask_of):
    nothing = {f"a{number}": 0 for number in range(60)}
    with rollbook.init("p", id="talk", url=served.url) as run:
        recorder = run.agent_recorder()
        recorder.reset(nothing)
        rewards = {agent: float(number % 59) for number, agent in enumerate(nothing)}
        recorder.step(nothing, nothing, rewards, True, messages=[(agent, "all", "hi") for agent in nothing])
    assert [life["agent"] for life in ask_of("lives", "talk", offset=8)["page"]] == [f"a{n}" for n in range(8, 16)]
    assert [life["agent"] for life in ask_of("lives", "talk", sort="-total_reward")["page"]][:2] == ["a58", "a57"]
    (step,) = ask_of("steps", "talk", start=0, stop=1, agent="a59", life=0, alone=True)
    assert ([row["agent"] for row in step["agents"]], step["more_agents"]) == (["a59"], 59)
    assert (step["messages"][-1], step["more_messages"]) == (["a59", "all", "hi"], 10)


def test_a_state_is_found_as_python_prints_it_and_actions_keep_their_types(ask):
    def found(text):
        return [row["state"] for row in ask("qtable", "values", agent="agent", version=0, find=text)["page"]]

    for state in STATES:
        assert found(repr(state)) == [repr(tuple(state) if isinstance(state, tuple) else state)]
    assert found("(np.int64(1), np.int64(2))") == found("[1,2]") == found("1, 2") == ["(1, 2)"]
    assert (found("(1, "), len(found("True, None)")), found("((((")) == (["(1, 2)", "(1, 20)"], 2, [])
    after = ask("qtable", "values", agent="agent", version=0)["page"][0]["after"]
    assert (after["values"], after["greedy"]) == ([["~1", 0], ["1", 1]], "1")


@pytest.mark.parametrize(
    ("query", "arguments", "status", "cause"),
    [
        ("episode", {"agent": "nobody"}, 404, "has no agent 'nobody'"),
        ("episode", {"life": 3}, 404, "has no life 3"),
        ("episode", {"discount": 1.5}, 400, "discount must be a number from 0 to 1"),
        ("lives", {"episode": 7}, 404, "no episode 7"),
        ("value", {"agent": "agent", "life": 0, "column": "run"}, 400, "column must be one of"),
        ("run_episodes", {"sort": "up"}, 400, "sort must be one of"),
        ("run_episodes", {"outcome": "won"}, 400, "outcome must be one of"),
        ("qtable", {"agent": "other", "version": 0}, 404, "no Q-table of the agent 'other'"),
    ],
)
def test_a_bad_query_is_told_its_fault(served, query, arguments, status, cause):
    subject = {"run": ["p", "values"], "stream": "wide", "episode": 0}
    got, reply = dashboard.answer(served.http_url, query, **subject | arguments)
    assert (got, cause in reply["error"]) == (status, True)

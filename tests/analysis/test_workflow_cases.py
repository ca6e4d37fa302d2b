"""Stored inputs, with the values that the loggers which Rollbook replaces compute from them."""

import json
from pathlib import Path

import numpy as np
import pytest

import rollbook


def case(name):
    return json.loads((Path(__file__).parents[1] / "data" / "cases" / f"{name}.json").read_text())


def check_summary(summary, expected):
    assert summary.episodes == expected["episodes"]
    assert (summary.reward, summary.length) == pytest.approx((expected["reward"], expected["length"]))
    assert summary.info == pytest.approx(expected["info"])


def test_lives_in_a_persistent_world(url):
    given = case("lives")
    with rollbook.init(url=url, strict=True) as run:
        recorder = run.agent_recorder()
        for tick in given["ticks"]:
            infos = {
                row["agent"]: {"tile": row["tile"], "pos": tuple(row["pos"]), "value": row["value"]} for row in tick
            }
            rewards, deaths = ({row["agent"]: row[key] for row in tick} for key in ("reward", "dead"))
            recorder.step(None, None, rewards, deaths, info=infos)
        assert recorder.summary().length == pytest.approx(given["mean_lifetime"])
    table = rollbook.analysis.lives(rollbook.open(url).run(run.id), category="tile", position="pos", value="value")
    assert table.to_pylist() == [
        pytest.approx(life | {"agent": f"~{life['agent']}", "team": None}) for life in given["expected"]
    ]


def test_rollouts_with_stages_and_messages(url):
    given = case("rollouts")
    with rollbook.init(url=url, strict=True) as run:
        recorder = run.agent_recorder()
        for rollout in given["rollouts"]:
            steps = rollout["steps"]
            recorder.reset(steps[0]["observations"])
            for step, following in zip(steps, [*(step["observations"] for step in steps[1:]), None], strict=True):
                extras = {"stage": step["stage"], "messages": step["messages"]}
                recorder.step(step["actions"], following, step["rewards"], step["terminations"], **extras)
            recorder.annotate(params=rollout["params"], repeat=rollout["repeat"], metrics=rollout["metrics"])
    rollouts = rollbook.open(url).run(run.id).rollouts()
    for rollout, expected in zip(rollouts, given["rollouts"], strict=True):
        for query in expected["queries"]:
            found = rollout.values(
                query["column"], query["agent"], stages=query["stages"], drop_none=query["drop_none"]
            )
            assert found == query["expected"]
        assert [list(map(list, step.messages)) for step in rollout] == [step["messages"] for step in expected["steps"]]
    frame = rollbook.analysis.to_dataframe(rollouts, precision=3)
    assert frame.reset_index().to_dict("records") == given["dataframe_precision_3"]


def test_means_at_each_log_interval(url):
    given = case("aggregates")
    with rollbook.init(url=url, strict=True) as run:
        recorder = run.vector_recorder(given["lanes"])
        summaries = []
        for step in given["steps"]:
            recorder.step(None, None, step["reward"], step["done"], info=step["info"])
            if "expected" in step:
                summaries.append(recorder.summary())
                check_summary(summaries[-1], step["expected"])
    assert len(summaries) > 1
    stored = rollbook.open(url).run(run.id).episodes(outcome="terminated")
    assert stored.num_rows == sum(sum(step["done"]) for step in given["steps"])


def test_evaluation_counts_the_first_episode_of_each_lane(url):
    given = case("aggregates")
    with rollbook.init(url=url, strict=True) as run:
        recorder, steps = run.vector_recorder(given["lanes"], phase="eval", episodes_per_lane=1), iter(given["steps"])
        while not recorder.done:
            step = next(steps)
            recorder.step(None, None, step["reward"], step["done"], info=step["info"])
        check_summary(recorder.summary(), given["first_episode_per_lane"])
    stored = rollbook.open(url).run(run.id).episodes()
    assert np.mean(stored["total_reward"].to_pylist()) == given["first_episode_per_lane"]["reward"]


@pytest.mark.parametrize("phase", ["train", "eval"])
@pytest.mark.parametrize("given", case("teams")["cases"], ids=["agent rewards", "team rewards", "one team"])
def test_team_windows(url, given, phase):
    agents = sorted(agent for members in given["teams"].values() for agent in members)
    with rollbook.init(url=url, strict=True) as run:
        options = {"agents": agents, "teams": given["teams"], "team_rewards": given["team_rewards"], "phase": phase}
        recorder = run.vector_recorder(given["lanes"], **options)
        for step in given["steps"]:
            recorder.step(None, None, step["reward"], step["done"], info=step["info"], active=step["active"])
    report = rollbook.analysis.team_report(rollbook.open(url).run(run.id), every=given["every"], phase=phase)
    full = [row for row in report.drop_columns("step").to_pylist() if row["episodes"] % given["every"] == 0]
    assert full == [pytest.approx(row) for row in given["expected"]]
    assert report.num_rows - len(full) in (0, len(given["teams"]))

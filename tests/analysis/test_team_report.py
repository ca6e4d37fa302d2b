"""`analysis.team_report`, against a plain model and against what went wrong in a home-made task runner."""

import math
import runpy
from pathlib import Path
from statistics import mean

import numpy as np
import pytest

import rollbook
from rollbook.analysis import team_report

COLUMNS = ["team", "episodes", "step", "reward", "top_reward", "win_rate", "mean_win_rate"]
DUEL = {"agents": ["r", "b"], "teams": {"red": ["r"], "blue": ["b"]}}


def report(store, **arguments):
    return team_report(rollbook.open(store).runs()[0], **arguments).to_pydict()


def play(run, rng, teams, annotated, team_rewards, aligned, phase):
    """Returns the clock, each team's rewards and the ranking of each episode, in order of end."""
    lanes, episodes = 4, []
    agents = sorted(agent for members in teams.values() for agent in members)
    team_of = [number for agent in agents for number, members in enumerate(teams.values()) if agent in members]
    recorder = run.vector_recorder(lanes, agents=agents, teams=teams, team_rewards=team_rewards, phase=phase)
    sums, active, clock = np.zeros((lanes, len(agents))), np.ones(lanes, bool), run.step
    for _ in range(40):
        rewards = rng.integers(-8, 8, (lanes, len(teams) if team_rewards else len(agents))) / 4
        done = (rng.random(lanes) < 0.3) | ~active
        rankings = [
            [None, [-1] * len(teams), rng.permutation(len(teams)).tolist()][min(rng.integers(5), 2)] for _ in done
        ]
        infos = [{} if annotated or ranking is None else {"team_ranking": ranking} for ranking in rankings]
        recorder.step(None, None, rewards, done, info=infos, active=active)
        clock += int(active.sum()) * (phase == "train")
        sums[active] += (rewards[:, team_of] if team_rewards else rewards)[active]
        for lane in np.flatnonzero(done & active):
            if annotated and rankings[lane]:
                recorder.annotate(team_ranking=rankings[lane], lane=lane, ended=True)
            episodes.append((clock, [sums[lane, members].tolist() for members in teams.values()], rankings[lane]))
            sums[lane] = 0
        active = ~done if aligned and not done.all() else np.ones(lanes, bool)
    return episodes, recorder.summary().teams


def modelled(windows, teams):
    rows, completed = [], 0
    for window in windows:
        completed += len(window)
        for number, team in enumerate(teams):
            earlier = [row for row in rows if row["team"] == team]
            reward = mean(reward for _, rewards, _ in window for reward in rewards[number])
            rate = mean(ranking is not None and ranking[number] == 0 for _, _, ranking in window)
            top, rates = max([reward, *(row["reward"] for row in earlier)]), [row["win_rate"] for row in earlier]
            values = [team, completed, window[-1][0], reward, top, rate, mean([*rates, rate])]
            rows.append(dict(zip(COLUMNS, values, strict=True)))
    return [pytest.approx(row) for row in rows]


@pytest.mark.parametrize("seed", range(8))
def test_generated_training_and_test_runs_agree_with_a_plain_model(store, seed):
    rng, kind = np.random.default_rng(seed), [bool(seed & bit) for bit in (1, 2, 4)]
    teams = [{"z": [0, 3], "a": [1, 2, 4]}, {"z": [2], "m": [0], "a": [1]}, {"solo": [0, 1]}][seed % 3]
    trained, tests = [], []
    with rollbook.init(url=store, strict=True) as run:
        for _ in range(3):
            trained += play(run, rng, teams, *kind, "train")[0]
            tests.append(play(run, rng, teams, *kind, "eval"))
    stored = rollbook.open(store).run(run.id)
    for every in (1, 7, 1000):
        windows = [trained[start : start + every] for start in range(0, len(trained), every)]
        assert team_report(stored, every=every).to_pylist() == modelled(windows, teams)
    tested = team_report(stored, every=None, phase="eval").to_pylist()
    assert tested == modelled([episodes for episodes, _ in tests], teams)
    summarised = [(team.reward, team.win_rate) for _, summary in tests for team in summary.values()]
    assert summarised == [pytest.approx((row["reward"], row["win_rate"])) for row in tested]


def test_a_nan_is_never_the_top_reward(store):
    with rollbook.init(url=store) as run:
        recorder = run.recorder()
        for reward in (math.nan, 1, math.nan, 3, 2):
            recorder.step(0, None, reward, True)
    found = report(store, every=1)
    assert found["top_reward"] == [None, 1, 1, 3, 3]
    assert list(map(math.isnan, found["reward"])) == [True, False, True, False, False]


def test_several_teams_without_a_ranking_have_not_won(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(1, **DUEL)
        recorder.step(None, None, [[1, 2]], True)
        assert [team.win_rate for team in recorder.summary().teams.values()] == [0, 0]
    found = report(store, every=1)
    assert (found["team"], found["reward"], found["win_rate"]) == (["red", "blue"], [1, 2], [0, 0])


def test_without_teams_all_agents_are_one_and_the_last_partial_window_is_reported(url):
    with rollbook.init(url=url, strict=True) as run:
        recorder = run.vector_recorder(1, agents=["a", "b"])
        recorder.step(None, None, [[1, 2]], True, info=[{"win": True}])
        recorder.step(None, None, [[3, 4]], True)
        recorder.step(None, None, [[0, 1]], True, info=[{"win": False}])
        recorder.annotate(win=True, ended=True)
        recorder.step(None, None, [[9, 9]], False)
    expected = [[None, None], [2, 3], [2, 3], [2.5, 0.5], [2.5, 2.5], [0.5, 1], [0.5, 0.75]]
    assert report(url, every=2) == dict(zip(COLUMNS, expected, strict=True))


def test_an_unaligned_test_run_counts_short_episodes_no_more_often(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder, t = run.vector_recorder(2, phase="eval", episodes_per_lane=2, **DUEL), 0
        while not recorder.done:
            t += 1
            infos = [{"team_ranking": [0, 1]}, {"team_ranking": [1, 0]}]
            recorder.step(None, None, 1.0, [True, t % 10 == 0], info=infos)
        assert [team.win_rate for team in recorder.summary().teams.values()] == [0.5, 0.5]
    found = report(store, every=None, phase="eval")
    assert (found["episodes"], found["reward"], found["win_rate"]) == ([4, 4], [5.5, 5.5], [0.5, 0.5])


def test_a_team_wins_though_a_member_fell_and_an_interrupted_episode_does_not_count(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.agent_recorder(teams=lambda agent: {"r": "red", "b": "blue"}.get(agent[0]))
        for is_played_out in (True, False):
            recorder.reset(None)
            recorder.step(None, None, {"r1": 1, "r2": 3, "b1": 5, "umpire": 100}, {"r1": True})
            if is_played_out:
                recorder.step(None, None, None, True, info={"r2": {"win": True}})
    found = report(store, every=5)
    assert (found["team"], found["episodes"]) == (["blue", "red"], [1, 1])
    assert (found["reward"], found["win_rate"]) == ([5, 2], [0, 1])


@pytest.mark.parametrize("every", [None, 3])
def test_no_completed_episode_gives_an_empty_table_with_its_columns(url, every):
    with rollbook.init(url=url, strict=True) as run:
        assert run.flush()
        assert report(url, every=every) == {name: [] for name in COLUMNS}
        run.vector_recorder(1, **DUEL).step(None, None, 1, False)
    assert report(url, every=every) == {name: [] for name in COLUMNS}


@pytest.mark.parametrize("every", [0, -1, 2.5, "4", True])
def test_a_window_must_be_a_whole_number_of_episodes(store, every):
    rollbook.init(url=store).finish()
    with pytest.raises((TypeError, ValueError), match="every must be a whole number"):
        report(store, every=every)


def test_the_two_teams_example_learns_to_win(store, monkeypatch, capsys):
    monkeypatch.setenv("ROLLBOOK_URL", str(store))
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "two_teams.py"), run_name="__main__")
    assert "mean_win_rate" in capsys.readouterr().out
    run = rollbook.open(store).runs()[0]
    assert run.dropped == {}
    assert not np.isnan(run.steps(columns=["action"])["action"].to_numpy()).any()
    red = [row for row in team_report(run, every=None, phase="eval").to_pylist() if row["team"] == "red"]
    assert [row["episodes"] for row in red] == [32 * test for test in range(1, 6)]
    assert red[0]["win_rate"] < 0.5 and red[-1]["win_rate"] > 0.75


def test_an_episode_counts_only_once_all_its_lives_have_ended(url):
    def rows():
        assert run.flush()
        return team_report(rollbook.open(url).run(run.id), every=1).select(["episodes", "reward"]).to_pydict()

    with rollbook.init(url=url) as run:
        recorder = run.agent_recorder()
        for done, expected in enumerate([[], [3.0]]):
            recorder.reset({"a": 0, "b": 0})
            recorder.step({"a": 0, "b": 0}, {"b": 1}, {"a": 1, "b": 2}, {"a": True})
            assert rows()["reward"] == expected
            recorder.step({"b": 0}, None, {"b": 3}, {"b": True})
            assert rows() == {"episodes": list(range(1, done + 2)), "reward": [*expected, 3.0]}

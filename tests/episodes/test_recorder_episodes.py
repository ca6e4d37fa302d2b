"""Where episodes and lives begin and end, and what their rows say."""

import numpy as np
import pytest

import rollbook

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")


@pytest.fixture
def run(store):
    with rollbook.init(url=store, strict=True) as recording:
        yield recording


@pytest.fixture
def read(run, store):
    """Finishes the run, and gives some columns of a table as tuples, or one column as values."""

    def columns(table, *names, **filters):
        assert run.finish()
        stored = rollbook.open(store).run(run.id)
        if table in ("steps", "episodes"):
            rows = getattr(stored, table)(**filters)
        else:
            rows = stored.scan(table, **filters).read_all()
            rows = rows.sort_by("created_at" if table == "streams" else "episode")
        values = [rows[name].to_pylist() for name in names]
        return values[0] if len(names) == 1 else list(zip(*values, strict=True))

    return columns


def test_next_step_autoreset_is_not_a_transition(run, read):
    recorder = run.vector_recorder(2, autoreset="next_step")
    recorder.reset([0, 0])
    for step in range(1, 9):
        recorder.step([step, step], [step % 4] * 2, 1.0, step % 4 == 3)
    assert read("episodes", "length", "total_reward") == [(3, 3.0)] * 4
    assert read("steps", "obs", "action", lane=1) == [(0, 1), (1, 2), (2, 3), (0, 5), (1, 6), (2, 7)]
    assert read("finals", "obs") == [3] * 4
    assert run.step == 16


LAST_STEPS = {
    "argument": {"info": {"says": ["last"]}, "final_obs": np.array([5])},
    "Gymnasium 1": {
        "info": {
            "says": np.array(["reset"], object),
            "final_obs": np.array([5], object),
            "_final_obs": np.array([True]),
            "final_info": {"says": np.array(["last"], object), "_says": np.array([True])},
            "_final_info": np.array([True]),
        }
    },
    "Gymnasium 0.29": {
        "info": {
            "says": np.array(["reset"], object),
            "final_observation": np.array([5], object),
            "final_info": np.array([{"says": "last"}], object),
        }
    },
    "Gymnasium as a list": {"info": [{"says": "reset", "final_obs": 5, "final_info": {"says": "last"}}]},
    "Stable-Baselines3": {"info": [{"says": "last", "terminal_observation": 5}]},
}


@pytest.mark.parametrize("style", LAST_STEPS)
def test_same_step_autoreset_keeps_the_last_observation_and_info_apart_from_the_resets(run, read, style):
    recorder = run.vector_recorder(1)
    recorder.reset(np.array([0]))
    for seen in (1, 2, 3, 4):
        recorder.step(0, np.array([seen]), 1.0, False)
    recorder.step(0, np.array([0]), 1.0, True, **LAST_STEPS[style])
    recorder.step(0, np.array([1]), 1.0, False)
    assert read("steps", "episode", "obs") == [(0, 0), (0, 1), (0, 2), (0, 3), (0, 4), (1, 0)]
    assert read("finals", "obs") == [5, 1]
    assert read("steps", "info") == [None] * 4 + [{"says": "last"}, None]


def test_a_same_step_final_that_is_not_given_is_null_and_never_the_resets(run, read):
    recorder = run.vector_recorder(1)
    recorder.reset([4])
    recorder.step(0, [0], 1.0, True)
    assert read("finals", "episode", "obs") == [(0, None)]


@pytest.mark.parametrize("autoreset", ["disabled", "same_step"])
def test_a_masked_reset_restarts_only_its_lanes(run, read, autoreset):
    recorder = run.vector_recorder(3, autoreset=autoreset)
    recorder.reset([0, 10, 20], seed=7)
    recorder.step(0, [1, 11, 21], 1.0, [False, False, autoreset == "same_step"])
    recorder.reset([100, -1, -1], mask=[True, False, False], seed=[3, None, None])
    recorder.step(0, [101, 12, 22], 1.0, True)
    assert [read("steps", "obs", lane=lane) for lane in range(3)] == [[0, 100], [10, 11], [20, 21]]
    assert read("episodes", "outcome", "seed", lane=0) == [("interrupted", 7), ("terminated", 3)]
    assert read("episodes", "length", "seed", lane=1) == [(2, 8)]


def test_a_reset_before_the_end_keeps_the_episode_as_interrupted(run, read):
    recorder = run.recorder()
    for rewards in ([1.0, 2.0], [], [8.0]):
        recorder.reset(0)
        for reward in rewards:
            recorder.step(0, 1, reward, reward == 8.0, reward == 8.0)
    assert recorder.summary().reward == 8.0
    assert read("episodes", "episode", "total_reward", "outcome") == [(0, 3.0, "interrupted"), (1, 8.0, "terminated")]


def test_turns_give_each_player_its_return_once_and_only_moves_count(run, read):
    recorder = run.agent_recorder()
    recorder.reset({"x": 0})
    for turn, (player, other) in enumerate(["xo", "ox", "xo", "ox", "xo"]):
        recorder.step({player: turn}, {other: turn + 1}, {}, {})
    recorder.step({"o": 5}, {}, {"x": -1, "o": 1}, {"x": True, "o": True})
    recorder.step({"x": None}, {}, {}, {"x": True})
    assert read("episodes", "agent", "total_reward", "length") == [("o", 1.0, 3), ("x", -1.0, 3)]


def test_each_life_has_its_own_length_and_one_end(run, read):
    recorder = run.agent_recorder()
    recorder.reset({"old": 0, 1: 0})
    recorder.step({"old": 0, 1: 0}, {"old": 1, 1: 1}, {1: 5.0}, {1: True})
    recorder.step({"old": 0}, {"old": 2, "young": 0}, {}, {1: True, "old": False})
    recorder.step({"old": 0, "young": 0}, {"old": 3, "young": 1, 1: 0}, {}, {})
    recorder.step({"old": 0, 1: 0}, {}, {1: 7.0}, {}, {"__all__": True})
    assert recorder.summary().episodes == 4
    assert read("episodes", "agent", "life", "length", "total_reward", "outcome") == [
        ("old", 0, 4, 0.0, "truncated"),
        ("young", 0, 1, 0.0, "truncated"),
        ("~1", 0, 1, 5.0, "terminated"),
        ("~1", 1, 1, 7.0, "truncated"),
    ]


def test_an_id_is_known_again_after_thousands_of_others(run, read):
    recorder = run.agent_recorder(sample=0)
    for agents in (range(5000), [3]):
        recorder.step(dict.fromkeys(agents, 0), {}, {}, dict.fromkeys(agents, True))
    assert read("episodes", "life", agent=3) == [0, 1]


def test_a_step_with_no_agent_keeps_its_stage_and_completes_nothing(run, read):
    recorder = run.agent_recorder(episodes_per_lane=1)
    recorder.reset({})
    recorder.step({"a": None}, {}, {"a": None}, {"a": False}, info={"a": {}}, stage="setup")
    run.flush()
    assert not recorder.done
    assert read("steps", "t", "agent", "stage") == [(0, None, "setup")]
    assert read("episodes", "agent") == []


def test_scores_are_the_monitors_and_steps_hold_what_the_agent_saw(run, read):
    recorder = run.recorder(info=False)
    for info in ({"lives": 2}, {"lives": 1}, {"episode": {"r": np.float32(700), "l": 3, "t": 0.1}}):
        recorder.reset(0)
        recorder.step(0, 1, 1.0, True, False, info)
    assert recorder.summary().reward == 700
    assert read("steps", "reward", "info") == [(1.0, None)] * 3
    assert read("episodes", "raw_reward", "raw_length", "info_sums") == [(None, None, [])] * 2 + [(700.0, 3, [])]


def test_each_evaluation_lies_at_its_training_step(run, read):
    training = run.vector_recorder(100)
    training.reset(None)
    for _ in range(3):
        for _ in range(100):
            training.step(None, None, 0.0, False)
        evaluation = run.recorder(phase="eval")
        evaluation.reset(0)
        evaluation.step(0, 1, 1.0, True)
    assert read("episodes", "step", phase="eval") == [10_000, 20_000, 30_000]


def test_a_paused_lane_records_nothing_until_all_start_again(run, read):
    recorder = run.vector_recorder(2)
    recorder.reset([0, 0])
    recorder.step([1.0, 1.0], [1, 1], 1.0, [True, False])
    recorder.step([np.nan, 1.0], [50, 60], 1.0, [True, True], active=[False, True])
    recorder.step([1.0, 1.0], [51, 61], 1.0, True)
    assert read("steps", "episode", "lane", "obs") == [(0, 0, 0), (1, 1, 0), (1, 1, 1), (2, 0, 50), (3, 1, 60)]
    assert run.step == 5


def test_wins_and_ranks_come_from_the_last_info_unless_annotated(run, read):
    teams = {"red": ["r1", "r2"], "blue": ["b"]}
    recorder = run.vector_recorder(1, agents=["r1", "r2", "b"], teams=teams, team_rewards=True)
    recorder.reset(None)
    for ranking in ([0, 1], [-1, -1], [0, 1], [0, 1]):
        recorder.step(None, None, [[2.0, 6.0]], True, info=[{"team_ranking": ranking}])
    recorder.annotate(team_ranking=[1, 0], ended=True)
    summary = recorder.summary()
    assert (summary.episodes, summary.reward) == (4, pytest.approx(10 / 3))
    assert [(team.reward, team.win_rate) for team in summary.teams.values()] == [(2.0, 0.5), (6.0, 0.25)]
    assert read("episodes", "win", "rank", agent="r2") == [(True, 0), (False, -1), (True, 0), (False, 1)]


def test_only_a_boolean_win_on_the_last_step_counts(run, read):
    recorder = run.recorder()
    for last in ({"win": np.True_}, {"win": False}, {"win": "yes"}, {}):
        recorder.reset(0)
        recorder.step(0, 0, 0.0, False, False, {"win": True})
        recorder.step(0, 0, 0.0, True, False, last)
    assert read("episodes", "win") == [True, False, None, None]


def test_teams_may_be_a_function_of_the_id(run, read):
    recorder = run.agent_recorder(teams=lambda agent: agent[0] or None)
    recorder.step({}, {}, {("wolf", 1): 2.0, ("wolf", 2): 4.0, ("hare", 1): 1.0, ("", 0): 9.0}, True)
    assert {name: team.reward for name, team in recorder.summary().teams.items()} == {"wolf": 3.0, "hare": 1.0}
    assert read("episodes", "team") == [None, "hare", "wolf", "wolf"]


def test_evaluation_counts_each_lanes_first_episode_and_starts_again_at_a_reset(run, read):
    recorder = run.vector_recorder(2, phase="eval", episodes_per_lane=1)
    for _ in range(2):
        recorder.reset(None)
        steps = 0
        while not recorder.done:
            steps += 1
            recorder.step(0, None, 1.0, [True, steps == 5])
        summary = recorder.summary()
        assert (steps, summary.episodes, summary.length) == (5, 2, 3.0)
    assert read("episodes", "episode", "length") == [(0, 1), (1, 5)] * 2
    assert len(set(read("episodes", "stream"))) == 2


def test_a_summary_of_no_episode_has_no_means(run):
    assert run.recorder().summary() == rollbook.Summary(0, None, None, {}, {})


def test_sampling_keeps_whole_episodes_and_every_episodes_row(run, read):
    before = np.random.get_state()[1].copy()
    recorder = run.recorder(sample=0.25)
    for episode in range(400):
        recorder.reset(0)
        recorder.step(0, 1, 1.0, False)
        if episode % 50 == 0:
            recorder.summary()
        recorder.step(0, 2, 1.0, True)
    episodes = read("episodes", "episode", "has_steps", "length")
    kept = [episode for episode, has_steps, _ in episodes if has_steps]
    assert [length for *_, length in episodes] == [2] * 400
    assert 70 <= len(kept) <= 130
    assert read("steps", "episode", "t") == [(episode, t) for episode in kept for t in (0, 1)]
    assert read("finals", "episode") == kept
    assert (np.random.get_state()[1] == before).all()


def test_sampling_by_life_keeps_some_lives_of_one_episode_and_summarises_all(run, read):
    recorder, agents = run.agent_recorder(sample=0.1, sample_by="life"), [f"a{n:03}" for n in range(1000)]
    for ends in (False, True):
        recorder.step(dict.fromkeys(agents, 0), {}, {}, dict.fromkeys(agents, ends))
    assert recorder.summary().episodes == 1000
    kept = read("episodes", "agent", has_steps=True)
    assert 60 <= len(kept) <= 140
    assert read("steps", "agent") == kept * 2


def test_a_rerun_samples_the_same_episodes(store):
    def kept():
        with rollbook.init(url=store) as run:
            run.vector_recorder(64, sample=0.5).step(0, None, 0.0, True)
        return rollbook.open(store).run(run.id).steps()["episode"].to_pylist()

    assert [] != kept() == kept()


def test_without_observations_all_else_is_kept(run, read):
    single, vector = run.recorder(obs=False), run.vector_recorder(1, obs=False)
    agents = run.agent_recorder(obs=False)
    single.reset(object())
    single.step(1, object(), 2.0, True)
    vector.reset([object()])
    vector.step([1], [object()], 2.0, True, info=[{"terminal_observation": 9}])
    agents.reset({"a": object(), "watches": object()})
    agents.step({"a": 1}, {"a": object()}, {"a": 2.0}, True)
    assert read("steps", "obs", "action", "info") == [(None, 1, None)] * 3 + [(None, None, None)]
    assert read("finals", "obs") == [None] * 4


@pytest.mark.parametrize("kind", ["single", "masked", "dicts", "agents"])
@pytest.mark.parametrize(("keys", "kept"), [(False, None), (["cost"], {"cost": 2.0})])
def test_only_the_chosen_info_keys_are_kept_and_a_win_still_counts(run, read, kind, keys, kept):
    info = {"cost": 2.0, "other": object(), "win": True}
    if kind == "single":
        run.recorder(info=keys).step(0, 0, 0.0, True, False, info)
    elif kind == "agents":
        run.agent_recorder(info=keys).step({"a": 0}, {}, {}, True, False, {"a": info})
    else:
        arrays = {key: np.array([value]) for key, value in info.items()} | {"_cost": np.array([True])}
        run.vector_recorder(1, info=keys).step(0, 0, 0.0, True, False, [info] if kind == "dicts" else arrays)
    assert read("steps", "info") == [kept]
    assert read("episodes", "win", "info_sums") == [(True, list((kept or {}).items()))]


def test_each_recorder_describes_its_stream(run, read):
    run.recorder()
    run.vector_recorder(8, name="arena", phase="eval", sample=0.5)
    assert read("streams", "name", "phase", "lanes", "sample") == [("env", "train", 1, 1.0), ("arena", "eval", 8, 0.5)]
    first, second = read("streams", "stream", "writer")
    assert (first[0], second[0]) == (f"env.{first[1]}.0", f"arena.{first[1]}.1")


def test_a_block_stores_what_its_steps_one_by_one_would(run, read):
    rng = np.random.default_rng(0)
    obs, finals = ({"x": rng.random((7, 3, 2), np.float32), "n": (rng.integers(9, size=(7, 3)),)} for _ in range(2))
    action, reward, ends = rng.integers(4, size=(6, 3)), rng.random((6, 3)), rng.random((6, 3)) < 0.3

    def at(block, index):
        return {"x": block["x"][index], "n": (block["n"][0][index],)}

    steps, blocks = run.vector_recorder(3, name="steps"), run.vector_recorder(3, name="blocks")
    steps.reset(at(obs, 0))
    for t in range(6):
        steps.step(action[t], at(obs, t + 1), reward[t], ends[t], info={"r": reward[t]}, final_obs=at(finals, t))
    for part in (slice(0, 4), slice(4, 4), slice(4, 6)):
        extras = {"last_obs": at(obs, part.stop), "final_obs": at(finals, part), "info": {"r": reward[part]}}
        blocks.extend(at(obs, part), action[part], reward[part], ends[part], **extras)
    for table, columns in {
        "steps": ("episode", "t", "lane", "obs", "action", "reward", "terminated", "info"),
        "finals": ("episode", "obs"),
        "episodes": ("episode", "length", "total_reward", "outcome", "info_sums"),
    }.items():
        assert [] != read(table, *columns, stream="blocks") == read(table, *columns, stream="steps")


def test_a_loop_may_change_its_values_after_the_call(run, read):
    obs, reward, ends, info = np.zeros((1, 1)), np.zeros(1), np.zeros(1, bool), {"seen": np.zeros(1)}
    recorder = run.vector_recorder(1, autoreset="disabled")
    recorder.reset(obs)
    for step in (1, 2):
        obs[:], reward[:], ends[:], info["seen"][:] = step, step, step == 2, step
        recorder.step(reward, obs, reward, ends, False, info)
    obs[:], reward[:], ends[:], info["seen"][:] = 9, 9, False, 9
    assert read("steps", "obs", "action", "reward", "terminated", "info") == [
        ([0.0], 1.0, 1.0, False, {"seen": 1.0}),
        ([1.0], 2.0, 2.0, True, {"seen": 2.0}),
    ]


@pytest.mark.parametrize("cut", [False, True])
def test_length_does_not_depend_on_where_batches_are_cut(run, read, cut):
    recorder = run.vector_recorder(1, autoreset="next_step")
    for action, ends in ((None, True), (1, False), (None, True)):
        recorder.step(action, None, 0.0, ends)
        if cut:
            recorder.summary()
    assert read("episodes", "length") == [1, 0]

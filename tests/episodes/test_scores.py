"""Scores are raw or are called transformed, games are whole, and no number is made up."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rollbook
from support.taps import Counting, Tap, play, play_vector, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")

Monitor = wrappers.RecordEpisodeStatistics


def column(store, name, **filters):
    return stored(store).episodes(**filters)[name].to_pylist()


def transformed(store):
    return stored(store).scan("streams").read_all()["transformed"].to_pylist()


class Halved(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2


class Lives(gym.Wrapper):
    """Ends an episode at every second step, and resets only when the game is over."""

    is_over = True

    def step(self, action):
        self.obs, reward, self.is_over, _, info = self.env.step(action)
        info |= {"points": reward, "over": self.is_over}
        return self.obs, reward, self.is_over or info["count"] % 2 == 0, False, info

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.is_over else (self.obs, {})


class Named(Counting):
    def __str__(self):
        return "Counter of five"


def forked(make):
    return AsyncVectorEnv([make], context="fork")


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.TransformReward(Counting(), np.sign),
        lambda: Halved(Counting()),
        lambda: Monitor(Halved(Counting())),
        lambda: wrappers.vector.TransformReward(SyncVectorEnv([Counting]), np.sign),
        lambda: SyncVectorEnv([Counting, lambda: Halved(Counting())]),
        lambda: forked(lambda: Halved(Counting())),
        lambda: forked(lambda: Monitor(Halved(Counting()))),
        lambda: forked(lambda: Halved(Monitor(Counting(), stats_key="other"))),
        lambda: forked(lambda: Halved(Named())),
    ],
    ids=["function", "subclass", "monitor above", "vector", "one lane", "worker", "worker's monitor", "key", "name"],
)
def test_a_changed_reward_with_no_raw_one_is_marked_and_warned_about(store, make):
    with rollbook.init(url=store) as run:
        with pytest.warns(rollbook.RollbookWarning, match="transformed reward.*monitor"):
            env = run.wrap(make())
        (play_vector if hasattr(env, "num_envs") else play)(env, 12)
        env.close()
    assert transformed(store) == [True]


def test_a_monitor_beneath_the_change_is_found_in_a_worker(store):
    with rollbook.init(url=store) as run:
        envs = run.wrap(forked(lambda: Halved(Monitor(Counting()))))
        play_vector(envs, 5)
        envs.close()
    assert (transformed(store), column(store, "raw_reward")) == ([False], [15])


@pytest.mark.parametrize("info", [True, False])
@pytest.mark.parametrize("source", ["options", "monitor"])
def test_the_lives_of_a_game_share_its_number_and_the_last_has_its_score(store, source, info):
    options = {"raw_reward": "points", "game_over": "over"} if source == "options" else {}
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(Halved(Lives(Counting(6) if options else Monitor(Counting(6)))), info=info, **options)
        env.reset()
        for t in range(14):
            if env.step(0)[2]:
                env.reset()
            assert t % 5 or run.flush()
        assert rollbook.recorder_of(env).summary().reward == 21
    assert column(store, "game") == [0, 0, 0, 3, 3, 3, 6]
    assert column(store, "raw_reward") == [None, None, 21, None, None, 21, None]
    assert (column(store, "raw_length")[2], transformed(store)) == (6, [False])


def test_clipped_lives_are_not_shown_as_scores_before_a_game_has_ended(store):
    with rollbook.init(url=store) as run:
        play(run.wrap(Halved(Lives(Monitor(Counting(6))))), 4)
    assert transformed(store) == [True]


def test_episodes_that_end_above_a_monitor_are_not_taken_for_lives(store):
    class EndsEarly(gym.Wrapper):
        def step(self, action):
            obs, reward, _, truncated, info = self.env.step(action)
            return obs, reward, info["count"] == 2, truncated, info

    with rollbook.init(url=store) as run:
        play(run.wrap(EndsEarly(Monitor(Counting()))), 6)
    assert (column(store, "game"), column(store, "total_reward")) == ([None] * 3, [3] * 3)


def test_sampling_takes_whole_games(store):
    with rollbook.init(url=store) as run:
        play(run.wrap(Lives(Counting(6)), game_over="over", sample=0.5), 120)
    kept = np.reshape(column(store, "has_steps"), (20, 3))
    assert (kept.all(axis=1) == kept.any(axis=1)).all() and 0 < kept.sum() < 60
    assert stored(store).scan("finals").read_all().num_rows == kept.sum()
    assert column(store, "raw_reward") == [None, None, 21] * 20


def test_a_raw_reward_key_that_no_info_has_is_warned_about(store):
    with pytest.warns(rollbook.RollbookWarning, match="'pionts'"), rollbook.init(url=store) as run:
        play(run.wrap(Halved(Counting()), raw_reward="pionts"), 5)
    assert (transformed(store), column(store, "raw_reward")) == ([True], [None])


def test_agents_have_their_own_raw_rewards(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.agent_recorder(raw_reward="points")
        for ends in (False, True):
            recorder.step({}, {}, {"a": 1, "b": 1}, ends, info={"a": {"points": 5}, "b": {"points": 7}})
        with pytest.raises(ValueError, match="game_over"):
            run.agent_recorder(game_over="over")
    assert column(store, "raw_reward") == [10, 14]


@pytest.mark.parametrize("steps", [8, 40])
def test_gymnaxs_log_wrapper_gives_the_scores_beneath_a_scale(store, steps):
    ends = (np.arange(1, steps + 1) % 4 == 0)[:, None]
    returns = 70.0 * np.cumsum(ends, axis=0)  # it repeats the last episode's until the next one ends
    info = {"returned_episode": ends, "returned_episode_returns": returns, "returned_episode_lengths": 4 + 0 * ends}
    with rollbook.init(url=store, strict=True) as run:
        run.vector_recorder(1, info=False).extend(ends, ends, 0.25, ends, last_obs=ends[0], info=info)
    assert column(store, "raw_reward") == [70.0 * game for game in range(1, steps // 4 + 1)]


@pytest.mark.parametrize("how", ["wrapped", "wrapped and scaled", "recorder"])
def test_a_partial_reset_does_not_shorten_the_scores_of_a_vector_monitor(store, how):
    taps = [Tap(Counting(3)), Tap(Counting(7))]
    envs = SyncVectorEnv([lambda tap=tap: tap for tap in taps], autoreset_mode="Disabled")
    envs = wrappers.vector.RecordEpisodeStatistics(envs)
    with rollbook.init(url=store, strict=True) as run:
        if how == "recorder":
            recorder = run.vector_recorder(2, autoreset="disabled")
            recorder.reset(*envs.reset())
            for _ in range(21):
                recorder.step(0, *(result := envs.step([0, 0])))
                if result[2].any():
                    recorder.reset(*envs.reset(options={"reset_mask": result[2]}), mask=result[2])
        else:
            envs = wrappers.vector.TransformReward(envs, np.sign) if "scaled" in how else envs
            play_vector(run.wrap(envs), 21, resets_itself=False)
    for lane, tap in enumerate(taps):
        played = [episode.rewards for episode in tap.noted if episode.rewards]
        assert column(store, "raw_reward", lane=lane) == list(map(sum, played))
        assert column(store, "raw_length", lane=lane) == list(map(len, played))


@pytest.mark.parametrize("kind", ["single", "vector", "block", "agents", "agents without a dict"])
def test_a_reward_that_cannot_be_kept_makes_the_total_null(store, kind):
    teams = {"us": ["agent"]}
    with pytest.warns(rollbook.RollbookWarning, match="a reward"), rollbook.init(url=store) as run:
        recorder = {"s": run.recorder, "a": run.agent_recorder}.get(kind[0], lambda **o: run.vector_recorder(1, **o))
        recorder = recorder(teams=teams)
        for reward, ends in [(1.0, False), ([[1, 2], [3, 4]], False), (1.0, True), (5.0, True)]:
            if kind == "block":
                recorder.extend([0], [0], np.ravel(reward), [ends], last_obs=0)
            elif kind == "agents" or (kind[0] == "a" and np.ndim(reward) == 0):
                recorder.step({"agent": 0}, {}, {"agent": reward}, ends)
            else:
                recorder.step({"agent": 0} if kind[0] == "a" else 0, None, reward, ends)
        summary = recorder.summary()
    assert column(store, "total_reward") == [None, 5.0]
    assert stored(store).steps()["reward"].to_pylist() == [1.0, None, 1.0, 5.0]
    assert (summary.episodes, summary.reward, summary.teams["us"].reward) == (2, 5.0, 5.0)


FLAGS = {
    "dict": lambda end: {"shop": False, "__all__": end},
    "dict of agents": lambda end: {"shop": True, "customer": end},
    "list": lambda end: [end],
    "tuple": lambda end: (end,),
    "list of dicts": lambda end: [{"__all__": end}],
}


@pytest.mark.parametrize("flag", FLAGS.values(), ids=FLAGS)
def test_no_container_is_an_end_for_being_filled(store, flag):
    class Shop(Counting):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward, flag(terminated), flag(truncated), info

    with rollbook.init(url=store, strict=True) as run:
        env, lanes, agents = run.wrap(Shop()), run.vector_recorder(1), run.agent_recorder()
        env.reset()
        for _ in range(5):
            _, _, terminated, truncated, _ = env.step(0)
            lanes.step(0, 0, 1.0, terminated, truncated)
            agents.step({"a": 0}, {}, {}, {"a": terminated}, {"a": truncated})
    assert (column(store, "length"), column(store, "outcome")) == ([5] * 3, ["terminated"] * 3)


def test_a_number_is_a_win_from_one_up_and_a_container_is_none(store):
    with pytest.warns(rollbook.RollbookWarning, match="win is wrong"), rollbook.init(url=store) as run:
        recorder = run.recorder()
        for win in (1, np.float32(1), 0, -1, 0.5, {"red": False}):
            recorder.step(0, 0, 0.0, True, info={"win": win})
        recorder.annotate(win={"red": False})
    assert column(store, "win") == [True, True, False, False, False, None]


@pytest.mark.parametrize(("last_reward", "lives"), [(3.0, [(3.0, 1)]), (8.0, [(3.0, 1), (8.0, 0)])])
def test_the_last_values_of_an_ended_agent_may_be_repeated_at_the_end(store, last_reward, lives):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.agent_recorder()
        recorder.reset({"a": 0, "b": 0})
        recorder.step({"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 3.0, "b": 1.0}, {"a": True})
        rewards, infos = {"a": last_reward, "b": 1.0}, {"a": {"stock": 2}}
        recorder.step({"b": 0}, {"a": 1, "b": 2}, rewards, {"__all__": True}, info=infos)
    rows = stored(store).episodes(agent="a").to_pylist()
    assert [(row["total_reward"], row["length"]) for row in rows] == lives


class StopsEarly(gym.Wrapper):
    """Ends two episodes in three at their second step."""

    episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        return self.env.reset(**arguments)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or (info["count"] == 2 and self.episodes % 3 != 1), truncated, info


@pytest.mark.parametrize("flushes", [False, True])
def test_episodes_that_a_monitor_misses_keep_their_scores_if_nothing_changes_the_rewards(store, flushes):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(StopsEarly(Monitor(Counting())))
        for steps in (5, 2, 2) * 2:
            env.reset()
            for _ in range(steps):
                env.step(0)
            assert not flushes or run.flush()
        assert rollbook.recorder_of(env).summary().reward == 7
    assert (column(store, "raw_reward"), column(store, "game")) == ([15, 3, 3] * 2, list(range(6)))


def test_a_monitor_that_misses_many_changed_episodes_gives_no_score(store):
    with pytest.warns(rollbook.RollbookWarning, match="no whole figure"), rollbook.init(url=store) as run:
        env = run.wrap(Halved(StopsEarly(Monitor(Counting()))))
        for steps in (5, 2, 2) * 2:
            env.reset()
            for _ in range(steps):
                env.step(0)
            assert run.flush()
        assert rollbook.recorder_of(env).summary().reward == 3.5
    assert (transformed(store), column(store, "raw_reward")) == ([True], [None] * 6)
    (row,) = rollbook.analysis.curves([stored(store)], bins=1).to_pylist()
    assert (row["value"], row["metric"]) == (3.5, "transformed reward")


def test_an_ended_agent_that_goes_on_being_paid_nothing_begins_no_life(store):
    with pytest.warns(rollbook.RollbookWarning, match="__common__"), rollbook.init(url=store) as run:
        recorder = run.agent_recorder()
        for t in range(4):
            actions, ends = {"a": 0} | ({} if t else {"b": 0}), {"b": True, "__all__": t == 3}
            recorder.step(actions, {}, {"a": 1.0, "b": 0.0 if t else 2.0}, ends, info={"__common__": {"day": t}})
    assert (column(store, "total_reward"), stored(store).dropped) == ([4, 2], {"values of no agent": 4})


def test_a_complex_reward_of_a_lane_is_lost_and_not_cut_to_its_real_part(store):
    with pytest.warns(rollbook.RollbookWarning, match="complex"), rollbook.init(url=store) as run:
        run.vector_recorder(1).step(0, 0, np.array([1 + 2j]), True)
    assert column(store, "total_reward") == [None]

"""EnvPool and ale-py's vector env, through `send`, `recv` and `step`, against what their loops saw."""

import json
import tracemalloc
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.processes import python
from support.taps import Episode, assert_equals_taps, entry, same, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning", "ignore:.*precision lowered")

SMALL_FRAMES = {"img_height": 32, "img_width": 32, "stack_num": 2, "num_threads": 1}


@pytest.fixture
def make(require_module):
    return require_module("envpool").make_gymnasium


@pytest.fixture
def make_ale(require_module):
    gym.register_envs(require_module("ale_py"))
    return lambda game, **options: gym.make_vec(f"ALE/{game}-v5", reward_clipping=False, **SMALL_FRAMES, **options)


class Loop:
    """Acts at random, and keeps each lane's episodes as a trainer would."""

    def __init__(self, envs, actions, names_lanes=True, seed=None):
        self.envs, self.actions, self.names_lanes, self.seed = envs, actions, names_lanes, seed
        self.rng, self.steps, self.results = np.random.default_rng(0), 0, []
        self.noted, self.infos, self.taken = defaultdict(list), defaultdict(list), {}

    def play(self, calls, how):
        if how == "async_reset":
            self.envs.async_reset()
            ids = self.see(self.envs.recv())
        else:
            obs, info = self.envs.reset(seed=self.seed)
            ids = self.see((obs, None, None, None, info))
        for _ in range(calls):
            actions = self.rng.integers(self.actions, size=len(ids))
            self.taken.update(zip(ids.tolist(), actions.tolist(), strict=True))
            arguments = (actions, ids) if self.names_lanes else (actions,)
            if how == "step":
                result = self.envs.step(*arguments)
            else:
                self.envs.send(*arguments)
                actions[:] = -1
                result = self.envs.recv()
            ids = self.see(result)
        return self

    def see(self, result):
        obs, rewards, terminated, truncated, info = result
        self.results.append(result)
        for row, lane in enumerate(info["env_id"].tolist()):
            noted, seen = self.noted[lane], entry(obs, row)
            if lane not in self.taken:
                noted.append(Episode(None if self.seed is None else self.seed + lane, [seen]))
                continue
            action, episode = self.taken.pop(lane), noted[-1]
            self.steps += 1
            if episode.flags and any(episode.flags[-1]):
                noted.append(Episode(None, [seen]))
                continue
            flags = bool(terminated[row]), bool(truncated[row])
            is_reset = any(flags) and "final_obs" in info
            episode.actions.append(action)
            episode.obs.append(info["final_obs"][row] if is_reset else seen)
            episode.rewards.append(float(rewards[row]))
            episode.flags.append(flags)
            self.infos[lane].append(entry(info, row))
            if is_reset:
                noted.append(Episode(None, [seen]))
        return info["env_id"]

    def assert_is_stored(self, store, at_least):
        run = stored(store)
        assert assert_equals_taps(run, [self.noted[lane] for lane in sorted(self.noted)]) >= at_least
        assert max(run.episodes()["step"].to_pylist()) == self.steps


@pytest.mark.parametrize("how", ["async_reset", "send", "step"])
@pytest.mark.parametrize("batch", [5, 2])
def test_envpool_is_recorded_however_it_is_called(make, store, how, batch):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(make("CartPole-v1", num_envs=5, batch_size=batch, max_episode_steps=20))
        loop = Loop(envs, 2).play(100, how)
        ended = [episode for noted in loop.noted.values() for episode in noted if any(map(any, episode.flags))]
        assert rollbook.recorder_of(envs).summary().episodes == len(ended)
    loop.assert_is_stored(store, 8)
    assert loop.steps == 100 * batch - (5 - batch)
    assert stored(store).scan("streams").read_all().select(["lanes", "autoreset"]).to_pylist() == [
        {"lanes": 5, "autoreset": "next_step"}
    ]


def test_nested_observations_of_some_lanes_are_recorded(make, store):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(make("MiniGrid-Empty-5x5-v0", num_envs=3, batch_size=2, max_episode_steps=10))
        loop = Loop(envs, 3).play(30, "async_reset")
    loop.assert_is_stored(store, 5)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(("batch", "how"), [(3, "send"), (2, "send"), (1, "step")])
def test_ale_is_recorded_however_it_is_called(make_ale, store, mode, batch, how):
    envs = make_ale("Breakout", num_envs=3, batch_size=batch, autoreset_mode=mode, max_num_frames_per_episode=60)
    with rollbook.init(url=store, strict=True) as run:
        loop = Loop(run.wrap(envs), 4, names_lanes=False, seed=7).play(120 // batch, how)
    loop.assert_is_stored(store, 6)


def test_a_reset_of_some_of_ales_lanes_leaves_the_others_alone(make_ale, store):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(make_ale("Breakout", num_envs=2))
        envs.reset(seed=1)
        envs.step(np.array([1, 1]))
        fresh, _ = envs.reset(seed=9, options={"reset_mask": np.array([False, True])})
        envs.step(np.array([2, 3]))
    rows = stored(store).episodes().to_pylist()
    assert [(row["lane"], row["length"], row["seed"]) for row in rows] == [(0, 2, 1), (1, 1, 2), (1, 1, 9)]
    assert same(stored(store).rollout(2).values("obs"), [fresh[1]])


def test_whole_games_have_their_raw_scores_in_an_asynchronous_pool(make, store):
    envs = make("SpaceInvaders-v5", num_envs=2, batch_size=1, episodic_life=True, reward_clip=True, **SMALL_FRAMES)
    with rollbook.init(url=store, strict=True) as run:
        loop = Loop(run.wrap(envs), 6).play(2000, "async_reset")
    rows = stored(store).episodes().to_pylist()
    for lane, infos in loop.infos.items():
        over = np.flatnonzero([info["terminated"] for info in infos])
        scores = list(map(sum, np.split([info["reward"] for info in infos], over + 1)))[:-1]
        lives = [row for row in rows if row["lane"] == lane]
        assert [row["raw_reward"] for row in lives if row["raw_reward"] is not None] == scores
        assert len({row["game"] for row in lives[:3]}) == 1
        assert lives[2]["raw_reward"] > sum(row["total_reward"] for row in lives[:3]) > 0
    assert stored(store).scan("streams").read_all()["transformed"].to_pylist() == [False]


class RecordEpisodeStatistics(gym.Wrapper):
    """A plain wrapper around a whole pool, as training scripts write for themselves."""

    def reset(self, **keywords):
        self.episode_returns, self.episode_lengths = np.zeros(len(self.env)), np.zeros(len(self.env), int)
        return super().reset(**keywords)

    def step(self, actions, ids):
        obs, reward, terminated, truncated, info = self.env.step(actions, ids)
        lanes = info["env_id"]
        self.episode_returns[lanes] += reward
        self.episode_lengths[lanes] += 1
        info = info | {"r": self.episode_returns[lanes]}
        self.episode_returns[lanes[terminated]] = self.episode_lengths[lanes[terminated]] = 0
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize("place", ["beneath", "above"])
@pytest.mark.parametrize("batch", [4, 2])
def test_a_scripts_own_wrapper_may_lie_on_either_side(make, store, place, batch):
    envs = make("CartPole-v1", num_envs=4, batch_size=batch)
    with rollbook.init(url=store, strict=True) as run:
        envs = RecordEpisodeStatistics(run.wrap(envs)) if place == "above" else run.wrap(RecordEpisodeStatistics(envs))
        assert isinstance(envs, gym.Env) and not isinstance(envs, gym.vector.VectorEnv) and not hasattr(envs, "send")
        loop = Loop(envs, 2).play(100, "step")
        returns = np.concatenate([result[4]["r"][result[2]] for result in loop.results[1:]])
        assert rollbook.recorder_of(envs).summary().reward == pytest.approx(returns.mean())
    loop.assert_is_stored(store, 5)


@pytest.mark.parametrize("place", ["beneath", "above"])
def test_gymnasiums_vector_wrappers_may_lie_on_either_side(make, store, place):
    def wrappers(envs):
        return gym.wrappers.vector.ClipReward(gym.wrappers.vector.RecordEpisodeStatistics(envs), 0, 0.5)

    envs = make("CartPole-v1", num_envs=3)
    with rollbook.init(url=store, strict=True) as run:
        envs = wrappers(run.wrap(envs)) if place == "above" else run.wrap(wrappers(envs))
        loop = Loop(envs, 2, names_lanes=False).play(100, "step")
        returns = np.concatenate(
            [result[4]["episode"]["r"][result[2]] for result in loop.results if "episode" in result[4]]
        )
        assert rollbook.recorder_of(envs).summary().reward == pytest.approx(returns.mean())
    assert set(stored(store).steps()["reward"].to_pylist()) == {1.0 if place == "above" else 0.5}


def test_a_wrapped_pool_looks_and_behaves_as_the_pool_does(make, store):
    bare = make("CartPole-v1", num_envs=3, seed=5)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(make("CartPole-v1", num_envs=3, seed=5))
        assert isinstance(envs, gym.Env) and isinstance(envs, gym.vector.VectorEnv)
        assert (len(envs), envs.num_envs, envs.config, envs.spec.config) == (3, 3, bare.config, bare.spec.config)
        assert (envs.action_space, envs.is_async) == (bare.action_space, False)
        assert same(Loop(envs, 2).play(50, "async_reset").results, Loop(bare, 2).play(50, "async_reset").results)


def test_actions_may_name_their_lanes_in_a_dict(make, store):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(make("CartPole-v1", num_envs=3))
        envs.reset()
        envs.step({"action": np.array([1, 0], np.int32), "env_id": np.array([2, 0], np.int32)})
    rows = stored(store).steps().to_pylist()
    assert [(row["lane"], row["action"]["action"]) for row in rows] == [(0, 0), (2, 1)]


@pytest.mark.parametrize("before", ["nothing", "async_reset"])
def test_a_reset_that_the_wrapper_did_not_see_is_no_transition(make, store, before):
    envs = make("CartPole-v1", num_envs=2)
    if before == "async_reset":
        envs.async_reset()
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(envs)
        first = (envs.step(np.array([0, 0])) if before == "nothing" else envs.recv())[0]
        envs.step(np.array([1, 1]))
    assert stored(store).steps()["obs"].to_pylist() == first.tolist()


def test_each_evaluation_counts_its_episodes_again_and_lies_at_its_training_step(make, store):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(make("CartPole-v1", num_envs=2))
        test = run.wrap(make("CartPole-v1", num_envs=4, batch_size=2), phase="eval", episodes_per_lane=1)
        for _ in range(2):
            Loop(envs, 2).play(10, "send")
            test.async_reset()
            while not rollbook.recorder_of(test).done:
                test.send(np.zeros(2, int), test.recv()[4]["env_id"])
            test.recv(), test.recv()
    rows = stored(store).episodes(phase="eval").to_pylist()
    assert sorted((row["step"], row["lane"]) for row in rows) == [
        (step, lane) for step in (20, 40) for lane in range(4)
    ]


def test_a_step_of_some_lanes_does_not_copy_the_frames_of_all(make, store):
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(make("Pong-v5", num_envs=8, batch_size=1, num_threads=1))
        Loop(envs, 6).play(8, "async_reset")
        ids, peaks = envs.recv()[4]["env_id"], []
        for _ in range(5):
            rollbook.recorder_of(envs).drain()
            tracemalloc.start()
            obs, *_, info = envs.step(np.zeros(1, int), ids)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            ids = info["env_id"]
    assert min(peaks) < 2 * obs.nbytes


def test_a_reset_of_lanes_that_are_still_stepping_is_counted_until_all_are_reset_again(make, store):
    envs = make("CartPole-v1", num_envs=4, batch_size=2, num_threads=1)
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="before its last result"):
        envs = run.wrap(envs)
        envs.async_reset()
        envs.recv()
        envs.async_reset()
        for _ in range(3):
            envs.recv()
        loop = Loop(envs, 2).play(5, "async_reset")
    assert (stored(store).dropped, stored(store).steps().num_rows) == ({"steps": 6}, loop.steps)


@pytest.mark.parametrize("flaw", ["five values", "could not be matched"])
def test_results_that_a_wrapper_beneath_has_cut_down_are_counted(make, store, flaw):
    class Cutting(gym.Wrapper):
        def step(self, actions, ids):
            obs, reward, terminated, truncated, info = self.env.step(actions, ids)
            self.ids = info["env_id"]
            return (
                (obs, reward, terminated, info) if flaw == "five values" else (obs, reward, terminated, truncated, {})
            )

    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match=flaw):
        envs = run.wrap(Cutting(make("CartPole-v1", num_envs=4, batch_size=2)))
        envs.ids = envs.reset()[1]["env_id"]
        for _ in range(3):
            envs.step(np.zeros(2, int), envs.ids)
    assert stored(store).dropped == {"steps": 6}


def test_compiled_steps_are_counted(make, store):
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="xla"):
        assert len(run.wrap(make("CartPole-v1", num_envs=3)).xla()) == 4
    assert stored(store).dropped == {"steps": 3}


def test_pools_that_cannot_be_recorded_are_refused_with_the_remedy(require_module, make, make_ale):
    with rollbook.init(mode="disabled") as run:
        with pytest.raises(TypeError, match="make_gymnasium"):
            run.wrap(require_module("envpool").make_dm("CartPole-v1", num_envs=1))
        with pytest.raises(ValueError, match="agents="):
            run.wrap(make("TicTacToe-v1", num_envs=2))
        with pytest.raises(ValueError, match="episodic_life=True"):
            run.wrap(make_ale("Breakout", num_envs=1, life_loss_info=True))


def test_make_gym_is_recorded_too(require_module, store):
    with rollbook.init(url=store, strict=True) as run:
        loop = Loop(run.wrap(require_module("envpool").make_gym("CartPole-v1", num_envs=2)), 2).play(30, "step")
    loop.assert_is_stored(store, 2)


@pytest.mark.parametrize("option", ["life_loss_info", "episodic_life"])
def test_ales_ends_with_no_reset_are_counted(require_module, store, recwarn, option):
    envs = require_module("ale_py.vector_env").AtariVectorEnv("breakout", 1, **SMALL_FRAMES, **{option: True})
    with rollbook.init(url=store) as run:
        envs = run.wrap(envs)
        envs.reset(seed=0)
        assert sum(envs.step(np.array([1]))[2][0] for _ in range(60)) == 2
    assert stored(store).dropped == ({"steps": 2} if option == "life_loss_info" else {})


WORKERS = """
    import json, multiprocessing, sys

    import envpool
    import numpy as np

    import rollbook

    def climb(run, seed):
        envs = run.wrap(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2, seed=seed))
        rng, returns, steps = np.random.default_rng(seed), [], 0
        best, record, tried, sums = np.zeros(4), 0, rng.normal(size=(4, 4)), np.zeros(4)
        envs.async_reset()
        for call in range(302):  # the last two only collect what is under way
            obs, reward, terminated, truncated, info = envs.recv()
            ids = info["env_id"]
            sums[ids] += reward
            for lane in ids[terminated | truncated]:
                returns.append(sums[lane])
                if sums[lane] > record:
                    best, record = tried[lane].copy(), sums[lane]
                tried[lane], sums[lane] = best + rng.normal(size=4), 0
            if call < 300:
                envs.send(((tried[ids] * obs).sum(axis=1) > 0).astype(int), ids)
                steps += len(ids)
        envs.close()
        return returns, steps

    with rollbook.init(url=sys.argv[1]) as run:
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(json.dumps(pool.starmap(climb, [(run, 1), (run, 2)])))
        run.log({"over": 1})
"""


def test_two_workers_that_train_on_pools_share_one_clock(require_module, store):
    require_module("envpool")
    done = python(WORKERS, store)
    assert done.returncode == 0, done.stderr
    returns, steps = zip(*json.loads(done.stdout), strict=True)
    rows = [row for row in stored(store).episodes().to_pylist() if row["outcome"] != "interrupted"]
    assert sorted(row["total_reward"] for row in rows) == sorted(returns[0] + returns[1]) != []
    assert stored(store).metrics()["step"].to_pylist() == [sum(steps)]
    assert stored(store).dropped == {}


def test_what_is_attached_to_a_send_is_stored_with_its_own_action(require_module, store):
    random = np.random.default_rng(0)
    with rollbook.init(url=store, strict=True) as run:
        envs = run.wrap(require_module("envpool").make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))
        envs.async_reset()
        for _ in range(200):
            lanes, actions = envs.recv()[4]["env_id"], random.integers(2, size=2)
            rollbook.recorder_of(envs).attach(lane=lanes, action=actions)
            envs.send(actions, lanes)
    steps = rollbook.open(store).run(run.id).steps()
    assert steps.num_rows > 300
    assert steps["extras"].to_pylist() == steps.select(["lane", "action"]).to_pylist()


def test_a_loop_that_restarts_the_game_after_each_life_is_warned(require_module, store):
    pool = require_module("envpool").make_gymnasium("Breakout-v5", num_envs=1, episodic_life=True, reward_clip=True)
    with pytest.warns(rollbook.RollbookWarning, match="episodic_life=False"), rollbook.init(url=store) as run:
        envs = run.wrap(pool)
        for _ in range(5):
            envs.reset(np.array([0]))
            while not envs.step(np.ones(1, int))[2][0]:
                pass

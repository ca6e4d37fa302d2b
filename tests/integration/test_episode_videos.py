"""`video_every`: each video shows the episode that it is tied to, a frame a step."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest

import rollbook
from rollbook import RollbookWarning


@pytest.fixture(autouse=True)
def _pyav(require_module):
    require_module("av")


class Counter(gymnasium.Env):
    """It observes the number of its episode and of its step, and draws both as shades of grey."""

    observation_space, action_space = gymnasium.spaces.Box(0, 99, (2,), np.int64), gymnasium.spaces.Discrete(1)

    def __init__(self, render_mode="rgb_array", first=0, breaks_at=None):
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
        self.render_mode, self.episode, self.breaks_at, self.renders = render_mode, first - 1, breaks_at, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.episode, self.t]), {}

    def step(self, action):
        self.t += 1
        return np.array([self.episode, self.t]), 1.0, self.t == 3 + self.episode % 3, False, {}

    def render(self):
        self.renders += 1
        if self.episode == self.breaks_at:
            raise RuntimeError("no display")
        return np.repeat(np.array([self.episode, self.t], np.uint8) * 10, 32)[None, :, None].repeat(32, 0).repeat(3, 2)


def shown(video):
    return (video.value.frames[:, 16, [16, 48], 0] / 10).round().astype(int).tolist()


def check(run, episodes, has_last_frame=True):
    """The env's own numbers of the episodes that have a video, and that each video has its rollout's observations."""
    videos = run.media("video/train")
    assert [shown(video)[0][0] for video in videos] == episodes
    for video in videos:
        seen = run.steps(stream=video.stream, episode=video.episode)["obs"].to_pylist()
        assert (shown(video)[: len(seen)], video.value.fps) == (seen, 10)
        assert len(shown(video)) - len(seen) in ((1,) if has_last_frame else (0, 1))
    assert run.dropped == {}


def test_a_single_env_with_cut_episodes_and_an_open_one_at_the_end(run, read):
    env = run.wrap(bare := Counter(), video_every=2)
    env.reset()  # which has no step, and so is no episode
    for most in (9, 9, 2, 9, 1):
        env.reset()
        next((None for _ in range(most) if env.step(0)[2]), None)
    stored = read()
    check(stored, [1, 3, 5])
    assert [(video.episode, video.step) for video in stored.media()] == [(0, 4), (2, 11), (4, 16)]
    assert bare.renders == 1 + 5 + 3 + 2


@pytest.mark.parametrize("kind", ["SyncVectorEnv", "AsyncVectorEnv"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_shows_its_first_lane(run, read, kind, mode):
    makers = [Counter, lambda: Counter(first=10)]
    envs = run.wrap(getattr(gymnasium.vector, kind)(makers, autoreset_mode=mode), video_every=2)
    envs.reset()
    for _ in range(23 if mode == "NextStep" else 19):
        if (ended := envs.step(np.zeros(2, int))[2]).any() and mode == "Disabled":
            envs.reset(options={"reset_mask": ended})
    envs.close()
    check(read(), [0, 2, 4], has_last_frame=mode != "SameStep")


@pytest.mark.parametrize("kind", ["DummyVecEnv", "SubprocVecEnv"])
def test_stable_baselines3(run, read, kind, require_module):
    makers, options = [Counter, lambda: Counter(first=10)], {"start_method": "fork"} if kind == "SubprocVecEnv" else {}
    envs = run.wrap(getattr(require_module("stable_baselines3.common.vec_env"), kind)(makers, **options), video_every=3)
    envs.reset()
    for _ in range(17):
        envs.step(np.zeros(2, int))
    envs.close()
    check(read(), [0, 3], has_last_frame=False)


def test_agents_get_a_frame_for_each_step(run, read, require_module, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    spread = require_module("mpe2.simple_spread.simple_spread").parallel_env(max_cycles=4, render_mode="rgb_array")
    env, last = run.wrap(spread, video_every=2, name="spread"), []
    for seed in range(3):
        env.reset(seed=seed)
        while env.agents:
            env.step(dict.fromkeys(env.agents, 1))
        last.append(env.render())
    videos = read().media("video/spread")
    assert [(video.episode, len(video.value.frames)) for video in videos] == [(0, 5), (2, 5)]
    distances = [np.abs(videos[1].value.frames[-1] - frame.astype(int)).mean() for frame in last]
    assert np.argmin(distances) == 2


def test_copies_add_no_frames_to_the_original(run, read):
    env = run.wrap(Counter(), video_every=1)
    env.reset()
    env.step(0)
    planner = copy.deepcopy(env)
    planner.step(0)
    planner.reset()
    pickle.dumps(env)
    env.step(0)
    env.step(0)
    check(read(), [0])


@pytest.mark.parametrize(
    ("env", "cause", "videos"), [(Counter(None), "render_mode is None", 0), (Counter(breaks_at=1), "no display", 1)]
)
def test_an_env_that_cannot_render_costs_one_warning_and_its_videos(store, env, cause, videos):
    with pytest.warns(RollbookWarning, match=cause) as caught, rollbook.init(id="r", url=store) as run:
        env = run.wrap(env, video_every=1)
        for _ in range(3):
            env.reset()
            while not env.step(0)[2]:
                pass
    run = rollbook.open(store).run("r")
    assert (len(caught), len(run.media()), run.steps().num_rows) == (1, videos, 12)


def test_an_evaluations_video_lies_where_it_was_played(run, store, require_module, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    spread = require_module("mpe2.simple_spread.simple_spread").parallel_env(max_cycles=2, render_mode="rgb_array")
    agents = run.wrap(spread, video_every=1, phase="eval", name="agents")
    cut = run.wrap(Counter(), video_every=1, phase="eval", name="cut")
    for step in (1000, 2000):
        run.set_step(step)
        agents.reset(), cut.reset(), cut.step(0)
        while agents.agents:
            agents.step(dict.fromkeys(agents.agents, 1))
    run.flush()
    found = [(video.name, video.step) for video in rollbook.open(store).run(run.id).media()]
    assert found == [("video/agents", 1000), ("video/agents", 2000), ("video/cut", 1000)]


def test_an_env_that_resets_in_the_same_step_shows_nothing_of_the_next_episode(run, read):
    class Resetting(Counter):
        def step(self, action):
            obs, reward, ended, truncated, _ = super().step(action)
            return self.reset()[0] if ended else obs, reward, ended, truncated, {"final_obs": obs} if ended else {}

    env = run.wrap(Resetting(), video_every=9, autoreset="same_step")
    env.reset()
    for _ in range(5):
        env.step(0)
    [video] = read().media()
    assert (video.step, shown(video)) == (3, [[0, 0], [0, 1], [0, 2]])

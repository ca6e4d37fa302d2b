"""What `render` writes and refuses, and what else uses the recorded spec."""

import copy
import gc
import json
import pickle
import shlex
import sys
import threading
from functools import partial
from urllib.parse import urlencode

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from PIL import Image

import rollbook
from rollbook._base.polling import poll
from support.filming import Drift, drift

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")


def _record(url, env, episodes=2, options=None, id=None, **more):
    with rollbook.init("films", id=id, url=url, strict=not more.pop("is_warned", False)) as run:
        env = run.wrap(env, **more)
        for episode in range(episodes):
            env.reset(seed=None if episode else 1, options=copy.copy(options))
            while not any(env.step(1)[2:4]):
                pass
    return rollbook.open(url).run(run.id)


def _spec(run):
    return json.loads(run.scan("streams").read_all()["spec"][0].as_py())["envs"][0]


def _refusal(rollout, tmp_path, **arguments):
    """The error. It leaves a file that was there as it was, and adds none."""
    (folder := tmp_path / "videos").mkdir(exist_ok=True)
    (folder / "a.gif").write_text("earlier")
    with pytest.raises(rollbook.RollbookError) as raised:
        rollout.render(folder / "a.gif", **arguments)
    assert [path.read_text() for path in folder.iterdir()] == ["earlier"]
    return str(raised.value)


def test_the_command_writes_a_video_and_saves_it_without_changing_the_run(url, command, tmp_path, require_module):
    require_module("av")
    with pytest.raises(KeyError), rollbook.init("films", name="crash", url=url) as run:
        env = run.wrap(gym.make("CartPole-v1"), phase="eval")
        for _ in range(2):
            env.reset()
            for _ in range(4):
                env.step(0)
        raise KeyError
    book, facts = rollbook.open(url), "select state, ended_at from runs"
    before = book.sql(facts).to_pylist()
    arguments = ("render", "crash", "--episode", 1, "--url", url, "--out")
    assert command(*arguments, tmp_path / "new" / "a.gif")[0] == 0
    assert Image.open(tmp_path / "new" / "a.gif").size == (600, 400) and not book.run("crash").media()
    assert "--force" in command(*arguments, tmp_path / "new" / "a.gif")[2]
    assert "must end in .mp4" in command(*arguments, tmp_path / "a.txt")[2]
    assert command(*arguments, tmp_path / "a.mp4", "--save")[0] == 0

    rollout, (video,) = book.run("crash").rollout(1), book.run("crash").media("video/eval")
    assert (video.stream, video.episode, video.value.fps) == (rollout.stream, 1, 50)
    assert video.read() == (tmp_path / "a.mp4").read_bytes()
    assert np.abs(video.value.frames.astype(int) - rollout.render()).mean() < 2
    assert book.sql(facts).to_pylist() == before and before[0]["state"] == "failed"
    assert command("verify", "--url", url)[0] == 0


def test_an_env_that_is_not_registered_is_named_and_comes_from_the_users_module(store, command, tmp_path, monkeypatch):
    run = _record(store, drift())
    monkeypatch.delitem(gym.registry, "Drift-v0")
    monkeypatch.setattr(sys, "path", sys.path[:])
    arguments = ("render", run.id, "--episode", 1, "--url", store, "--force", "--out", tmp_path / "a.gif")
    status, _, error = command(*arguments)
    assert status == 1 and "'Drift-v0' is not installed" in error and "--import" in error
    (tmp_path / "own_envs.py").write_text("from support.filming import drift\ndrift()\n")
    assert command(*arguments, "--import", "own_envs")[0] == command(*arguments, "--make", "own_envs:drift")[0] == 0
    assert "no function 'other'" in command(*arguments, "--make", "own_envs:other")[2]
    assert "cannot be imported" in command(*arguments, "--import", "no_such_module")[2]


def test_a_difference_is_named_with_its_step(store, tmp_path):
    rollout = _record(store, drift(end=0.0), episodes=1).rollout(0)
    refusal = partial(_refusal, rollout, tmp_path)
    assert "at step 0 of episode 0, the reward is" in refusal(make=partial(drift, scale=2.0, end=0.0))
    assert "at step 0 of episode 0, terminated is True" in refusal(make=partial(drift, end=1.0))
    assert "at step 6 of episode 0, truncated is True" in refusal(make=partial(drift, end=0.0, max_episode_steps=7))
    assert "drew nothing" in refusal(make=lambda: type("Blind", (Drift,), {"render": lambda self: None})())
    assert "could not be made (ZeroDivisionError" in refusal(make=lambda: 1 / 0)
    assert "read it again" in _refusal(pickle.loads(pickle.dumps(rollout)), tmp_path)


def test_an_env_that_draws_on_another_generator_is_found_out(store, tmp_path):
    noisy = partial(drift, noise="global", end=0.0)
    assert "at step 1 of episode 0, the observation is" in _refusal(_record(store, noisy()).rollout(1), tmp_path)
    for run in (_record(store, wrappers.NormalizeObservation(noisy())), _record(store, noisy(), obs=False)):
        assert "two plays of the same actions differ" in _refusal(run.rollout(0), tmp_path)


def test_beneath_normalisers_the_monitors_return_is_checked(store, tmp_path):
    def normalised(env):
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))

    rollout = _record(store, normalised(wrappers.RecordEpisodeStatistics(drift())), episodes=1).rollout(0)
    assert len(rollout.render()) == len(rollout) + 1
    assert "the monitor's (return, length) is" in _refusal(rollout, tmp_path, make=partial(drift, scale=1.1))
    unmonitored = _record(store, normalised(drift()), is_warned=True).rollout(0)
    assert "no step of it can be checked" in _refusal(unmonitored, tmp_path)


def test_an_episode_with_no_seed_or_state_is_refused(store, tmp_path):
    env = drift()
    env.unwrapped.np_random = np.random.Generator(type("Own", (np.random.PCG64,), {})())
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(env)
        env.reset()
        env.step(0)
        lanes = run.wrap(gym.make_vec("CartPole-v1", 2), name="native")
        lanes.reset(seed=0)
        lanes.step(np.zeros(2, int))
    stored = rollbook.open(store).run(run.id)
    assert "step 0 has no seed or generator state on record" in _refusal(stored.rollout(0, "env"), tmp_path)
    assert 'vectorization_mode="sync"' in _refusal(stored.rollout(0, "native"), tmp_path)


@pytest.mark.parametrize(
    "changed",
    [
        {"id": "planted:Drift-v0"},
        {"id": "GymV26Environment-v0", "kwargs": {"env_id": "planted:Drift-v0"}},
        {"wrappers": [{"name": "planted:Wrapper", "changes": ["anything"], "kwargs": {}}]},
        {"wrappers": [{"name": "RecordVideo", "changes": ["anything"], "kwargs": {"video_folder": "imported"}}]},
        {"wrappers": 3},
    ],
)
def test_nothing_that_a_record_names_is_imported(changed, store, tmp_path, monkeypatch, command, require_module):
    require_module("minari")
    (tmp_path / "planted.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = {"id": "Drift-v0", "kwargs": {"scale": 5}, "left_out": [], "needs_seed": False, "wrappers": []} | changed
    monkeypatch.setattr("rollbook._capture.recorder.spec_text", lambda *_: json.dumps({"envs": [spec]}))
    run = _record(store, drift())
    assert "make=" in _refusal(run.rollout(0), tmp_path)
    status, printed, _ = command("export", run.id, "--format", "minari", "--out", tmp_path / "a-v0", "--url", store)
    assert status == 0 and "recover_environment will not work" in printed
    assert "env_spec" not in json.loads((tmp_path / "a-v0" / "data" / "metadata.json").read_text())
    assert not (tmp_path / "imported").exists()


def test_secrets_in_arguments_and_options_are_masked(store, tmp_path):
    env = drift(api_key="hunter2-a", server="https://me:hunter2-b@host/", scale=2.0)
    run = _record(store, env, options={"password": "hunter2-c"})
    stored = [run.scan(table).read_all().to_pylist() for table in ("streams", "starts")]
    assert "hunter2" not in repr(stored)
    assert _spec(run)["kwargs"] == {"api_key": "***", "server": "https://me:***@host/", "scale": 2.0}
    assert "['api_key', 'server'] are not on record" in _refusal(run.rollout(0), tmp_path)
    assert "step 0 of episode 0 was given ['password']" in _refusal(run.rollout(0), tmp_path, make=drift)


def test_odd_arguments_cost_only_themselves(store):
    class Hostile:
        def __repr__(self):
            raise SystemExit

    loop = []
    loop.append(loop)
    odd = {"lock": threading.Lock(), "loop": loop, "huge": np.zeros(10**7), "long": [0] * 10**6, "bad": Hostile()}
    env = drift(scale=np.float32(2), text="\ud800")
    env.unwrapped.spec.kwargs |= odd
    run = _record(store, env, options=odd | {1: 2, "\ud800": Hostile()})
    assert _spec(run)["left_out"] == list(odd) and list(_spec(run)["kwargs"]) == ["scale", "text"]
    assert len(run.episodes()) == 2

    env = drift(scale=np.float32(2))
    env.unwrapped.spec.kwargs["lock"] = odd["lock"]
    assert len(_record(store, env).rollout(1).render(make=partial(drift, scale=np.float32(2)))) > 1


def test_a_run_whose_env_is_dropped_after_a_reset_still_ends(store):
    run = rollbook.init(url=store)
    run.wrap(drift()).reset()
    run.drain()
    id, run = run.id, None
    gc.collect()
    assert poll(lambda: [one.state for one in rollbook.open(store).runs() if one.id == id] == ["finished"], 20)


def test_minari_recovers_the_env_of_an_export(store, command, tmp_path, monkeypatch, require_module):
    minari = require_module("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("CartPole-v1", sutton_barto_reward=True, max_episode_steps=7)
    run = _record(store, wrappers.FrameStackObservation(wrappers.RecordEpisodeStatistics(env), 2))
    assert command("export", run.id, "--format", "minari", "--out", tmp_path / "pole-v0", "--url", store)[0] == 0
    dataset = minari.load_dataset("pole-v0")
    episode, recovered = dataset[0], dataset.recover_environment()
    assert np.array_equal(recovered.reset(seed=1)[0], episode.observations[0])
    for t, action in enumerate(episode.actions):
        obs, reward, _, truncated, _ = recovered.step(action)
        assert np.array_equal(obs, episode.observations[t + 1])
        assert (reward, truncated) == (episode.rewards[t], episode.truncations[t]) == (0, t == 6)

    other = _record(store, wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2))
    arguments = ("--format", "minari", "--out", tmp_path / "both-v0", "--url", store)
    assert "come from several envs" in command("export", run.id, other.id, *arguments)[1]
    assert minari.load_dataset("both-v0").env_spec is None


def test_the_dashboard_gives_the_command_and_then_shows_its_video(server, command, page, expect, require_module):
    require_module("av")
    run = _record(server.url, drift(), id="-it's $(touch a) <b>", name="a;b")
    where = {"project": "films", "run": run.id, "stream": run.rollout(1).stream, "episode": 1}
    page.goto(f"{server.http_url}/#/episode?{urlencode(where)}")
    page.get_by_text("Make a video of this episode").click()
    program, name, *arguments = shlex.split(page.locator(".render-command pre").inner_text())
    assert (program, arguments[-1]) == ("rollbook", run.id)
    assert command(name, "--url", server.url, *arguments)[0] == 0
    page.reload()
    expect(page.locator(".episode-video canvas")).to_have_attribute("data-frame", "0")
    expect(page.locator(".render-command")).to_have_count(0)

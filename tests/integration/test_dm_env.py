"""A `dm_env.Environment`, hand-written and from dm_control, against what its loop saw."""

import copy
import json

import numpy as np
import pytest

import rollbook
from support.processes import python
from support.taps import Episode, assert_equals_taps, same, stored

pytestmark = pytest.mark.filterwarnings("error::rollbook.RollbookWarning")


@pytest.fixture
def scripted(require_module):
    """Makes an env whose every episode has the given rewards and discounts."""
    dm_env = require_module("dm_env")

    class Scripted(dm_env.Environment):
        env, is_closed = "an attribute of its own", False

        def __init__(self, *steps):
            self.steps, self.t = steps, None

        def reset(self):
            self.t = 0
            return dm_env.restart(self.observe())

        def step(self, action):
            if self.t in (None, len(self.steps)):
                return self.reset()
            if isinstance(action, dict):
                action["push"][:] = 0
            self.t += 1
            kind = dm_env.StepType.LAST if self.t == len(self.steps) else dm_env.StepType.MID
            return dm_env.TimeStep(kind, *self.steps[self.t - 1], self.observe())

        def observe(self):
            return {"t": np.int32(self.t), "body": (np.full(2, self.t, np.float32), {"alive": True})}

        def observation_spec(self):
            return {"t": dm_env.specs.Array((), np.int32)}

        def action_spec(self):
            return {"push": dm_env.specs.Array((2,), float)}

        def reward_spec(self):
            return dm_env.specs.Array((), np.float32)

        def close(self):
            self.is_closed = True

    return Scripted


def noted(env, actions):
    """The episodes of a loop that only ever calls `step`."""
    episodes = []
    for action in actions:
        kept, result = copy.deepcopy(action), env.step(action)
        if result.first():
            episodes.append(Episode(None, [result.observation]))
            continue
        episodes[-1].obs.append(result.observation)
        episodes[-1].actions.append(kept)
        episodes[-1].rewards.append(result.reward)
        episodes[-1].flags.append((result.last() and result.discount == 0, result.last() and result.discount != 0))
    return episodes


def test_a_step_before_any_reset_or_after_an_end_is_a_reset_that_moves_the_clock(scripted, store):
    with rollbook.init(url=store, strict=True) as run:
        actions = [{"push": np.array([t, 0.5])} for t in range(8)]
        episodes = noted(run.wrap(scripted((1.0, 1.0), (2.0, 0.0))), actions)
    assert assert_equals_taps(stored(store), [episodes]) == 3
    assert stored(store).episodes()["step"].to_pylist() == [3, 6, 8]


@pytest.mark.parametrize(
    ("discount", "outcome"),
    [
        (0.0, "terminated"),
        (np.zeros((), np.float32), "terminated"),
        ({"a": np.zeros(2), "b": (0.0, 0)}, "terminated"),
        (1.0, "truncated"),
        (0.5, "truncated"),
        (None, "truncated"),
        ({"a": np.array([0.0, 1.0]), "b": 0.0}, "truncated"),
    ],
)
def test_only_a_last_discount_of_zero_terminates(scripted, store, discount, outcome):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(scripted((1.0, discount)))
        env.reset()
        env.step(0)
    assert stored(store).episodes()["outcome"].to_pylist() == [outcome]


def test_every_discount_is_kept_and_a_reward_may_be_none(scripted, store):
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(scripted((None, 0.9), (2.0, 0.0), (3.0, 1.0), (None, 0.25)))
        env.reset()
        while not env.step(0).last():
            pass
    rows = stored(store).steps().to_pylist()
    assert [(row["reward"], row["info"]["discount"]) for row in rows] == [(None, 0.9), (2, 0), (3, 1), (None, 0.25)]
    assert [(row["length"], row["total_reward"]) for row in stored(store).episodes().to_pylist()] == [(4, 5)]


def test_a_wrapped_env_looks_as_the_env_does(require_module, scripted, store):
    bare = scripted((1.0, 1.0), (1.0, 0.0))
    with rollbook.init(url=store, strict=True) as run, run.wrap(bare) as env:
        assert isinstance(env, require_module("dm_env").Environment) and env.env == bare.env
        for spec in ("observation_spec", "action_spec", "reward_spec", "discount_spec"):
            assert getattr(env, spec)() == getattr(bare, spec)()
        env.reset()
        env.step(action=1)
        copy.deepcopy(env).step(0)
        with pytest.raises(ValueError, match="wrap it once"):
            run.wrap(env)
        with pytest.raises(ValueError, match="leave out autoreset"):
            run.wrap(scripted(), autoreset="same_step")
    assert bare.is_closed
    assert stored(store).steps()["action"].to_pylist() == [1]


def test_the_steps_of_a_batched_env_are_counted(scripted, store):
    class Batched(scripted):
        def step(self, action):
            return super().step(action)._replace(step_type=np.ones(3, int))

    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="TimeStep of one env"):
        env = run.wrap(Batched((np.ones(3), np.ones(3))))
        env.reset()
        assert env.step(np.zeros(3)).step_type.tolist() == [1, 1, 1]
    assert (stored(store).dropped, stored(store).episodes().num_rows) == ({"steps": 3}, 0)


def test_dm_control_is_recorded_and_unchanged(require_module, store, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    load = require_module("dm_control.suite").load
    bare, env = (load("cartpole", "swingup", {"random": 3, "time_limit": 0.2}) for _ in range(2))
    actions = np.random.default_rng(0).uniform(-1, 1, (50, 1))
    with rollbook.init(url=store, strict=True) as run:
        env = run.wrap(env)
        seen = noted(env, actions)
        assert env.physics.time() > 0
    expected = noted(bare, actions)
    assert same([episode.obs for episode in seen], [episode.obs for episode in expected])
    assert assert_equals_taps(stored(store), [expected]) == 3
    assert stored(store).episodes()["outcome"].to_pylist() == ["truncated", "truncated", "interrupted"]


WORKERS = """
    import json, multiprocessing, sys

    import numpy as np
    from dm_control import suite

    import rollbook

    def load(seed):
        return suite.load("cartpole", "balance", {"random": seed, "time_limit": 0.3})

    def play(env, weights):
        step, total, length = env.reset(), 0.0, 0
        while not step.last():
            step = env.step(np.tanh([weights @ np.concatenate(list(step.observation.values()))]))
            total, length = total + step.reward, length + 1
        return total, length

    def work(env, weights):
        with env:
            return [play(env, each) for each in weights]

    with rollbook.init(url=sys.argv[1]) as run, multiprocessing.get_context("fork").Pool(2) as pool:
        envs, test = [run.wrap(load(seed)) for seed in range(2)], run.wrap(load(9), phase="eval")
        rng, best, played, tested = np.random.default_rng(0), np.zeros(5), [], []
        for generation in range(2):
            tried = best + rng.normal(size=(2, 3, 5))
            results = sum(pool.starmap(work, zip(envs, tried)), [])
            best = tried.reshape(-1, 5)[np.argmax([total for total, _ in results])]
            played += results
            tested.append((play(test, best)[0], sum(length for _, length in played)))
    print(json.dumps([played, tested]))
"""


def test_two_workers_that_train_on_dm_control_share_one_clock(require_module, store, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    require_module("dm_control")
    done = python(WORKERS, store)
    assert done.returncode == 0, done.stderr
    played, tested = json.loads(done.stdout)
    train, test = (stored(store).episodes(phase=phase).to_pylist() for phase in ("train", "eval"))
    assert np.allclose(sorted([row["total_reward"], row["length"]] for row in train), sorted(played), rtol=1e-12)
    assert np.allclose([[row["total_reward"], row["step"]] for row in test], tested, rtol=1e-12)
    assert max(row["step"] for row in train) == tested[-1][1] == 360
    assert stored(store).dropped == {}


def test_the_recorder_is_found_beneath_dm_controls_wrappers(require_module, monkeypatch, store):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    with rollbook.init(url=store) as run:
        env = run.wrap(require_module("dm_control.suite").load("cartpole", "swingup"))
        scaled = require_module("dm_control.suite.wrappers.action_scale").Wrapper(env, -1, 1)
        assert rollbook.recorder_of(scaled) is rollbook.recorder_of(env)
        with pytest.raises(ValueError, match="wrap it once"):
            run.wrap(scaled)

"""Usual values go into a buffer's rows, and others aside. Mixed in any order, each is stored as given."""

import copy
import enum
import functools
import gc
import pickle
import random
import sys
import threading
import weakref

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from support.exactness import assert_same
from support.taps import stored

UNUSUAL = {
    "action": [None, True, 2**64, -(2**63) - 1, 0.5, np.int32(3), "left"],
    "obs": [None, 4, np.ones(3), np.ones(4, np.float32), np.arange(6, dtype=np.float32)[::2]],
    "reward": [None, 2, np.float32(0.25)],
    "info": [{"cost": 1.5}],
}


@pytest.mark.parametrize("share", [0, 0.03, 0.5])
def test_usual_and_unusual_calls_are_stored_in_their_order(store, share):
    rng, episodes = random.Random(1), []

    def some(name, usual):
        return rng.choice(UNUSUAL[name]) if rng.random() < share else usual

    def some_obs():
        return some("obs", np.array([rng.random(), np.nan, -0.0], np.float32))

    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        for number in range(30):
            obs, seed, rows = some_obs(), number if rng.random() < share else None, []
            recorder.reset(obs, seed=seed)
            for left in reversed(range(rng.randint(1, 12))):
                if rng.random() < 0.3:
                    recorder.annotate(metrics={f"left {left}": number})
                    rows.append({f"left {left}": number})
                action = some("action", rng.choice([-1, 2**63 - 1, -(2**63), np.int64(5)]))
                reward = some("reward", rng.choice([-1.0, np.float64(0.1)]))
                rows.append((obs, action, reward, info := some("info", {})))
                ends = [not left and number % 2 == 0, np.bool_(not left and number % 2)]
                recorder.step(action, obs := some_obs(), reward, *ends, info)
                if rng.random() < 0.02:
                    recorder.summary()
            episodes.append((seed, rows, run.step))
    run = stored(store)
    assert run.episodes()["outcome"].to_pylist() == ["terminated", "truncated"] * 15
    assert run.episodes()["step"].to_pylist() == [clock for *_, clock in episodes]
    for rollout, (seed, rows, _) in zip(run.rollouts(), episodes, strict=True):
        obs, actions, rewards, infos = zip(*(row for row in rows if isinstance(row, tuple)), strict=True)
        assert rollout.seed == seed
        assert (rollout.metrics or {}) == {key: row[key] for row in rows if isinstance(row, dict) for key in row}
        assert_same([rollout.values("obs"), rollout.values("action")], [list(obs), list(actions)])
        assert rollout.values("reward") == list(rewards)
        assert [info or {} for info in rollout.values("info")] == list(infos)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.dtype(">f8"), bool])
def test_actions_that_are_arrays_are_stored_as_given_in_a_reused_buffer(store, dtype):
    rng, buffer, actions = np.random.default_rng(0), np.zeros(3, dtype), []
    strangers = [1, 0.5, None, np.ones(2, dtype), np.ones(3, np.float16), np.arange(6).astype(dtype)[::2]]
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(np.array([0]))
        for t in range(80):
            buffer[:] = rng.integers(3, size=3)
            action = strangers[t // 10 - 1] if t % 10 == 0 and 0 < t <= 60 else buffer
            recorder.step(action, np.array([t + 1]), 1.0, False)
            is_array = isinstance(action, np.ndarray)
            actions.append(action.astype(action.dtype.newbyteorder("=")) if is_array else action)
    assert_same(stored(store).rollout(0).values("action"), actions)


@pytest.mark.parametrize("lanes", [1, 3, 1024, 3000])
def test_a_vector_recorder_that_is_seldom_given_truncated_keeps_each_lanes_steps(store, lanes):
    rng = np.random.default_rng(0)
    obs, reward = rng.random((41, lanes, 4), np.float32), rng.random((40, lanes))
    terminated, truncated = rng.random((2, 40, lanes)) < 0.1
    truncated[np.arange(40) % 7 != 6] = False
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(lanes)
        recorder.reset(obs[0])
        for t in range(40):
            flags = [terminated[t], truncated[t]][: 1 + (t % 7 == 6)]
            recorder.step(np.full(lanes, t), obs[t + 1], reward[t], *flags)
    steps = stored(store).steps().sort_by([("action", "ascending"), ("lane", "ascending")])
    for name, given in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
        np.testing.assert_array_equal(steps[name].to_numpy(), given.ravel())
    np.testing.assert_array_equal(steps["obs"].combine_chunks().flatten().to_numpy(), obs[:-1].ravel())


@pytest.mark.parametrize("depth", [1, 7, 8, 9, 20])
def test_an_info_is_copied_at_every_depth(store, depth):
    def nested(leaves):
        return functools.reduce(lambda inner, level: {"in": inner, level: (level, "text")}, range(depth), leaves)

    def leaves():
        return {"list": [1, 2], "array": np.arange(6.0).reshape(2, 3).T, "pair": (np.ones(2, np.int8), None)}

    given = leaves()
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(0)
        recorder.step(0, 1, 1.0, True, False, nested(given))
        given["list"].append(3)
        given["array"][:] = given["pair"][0][:] = -1
        given.clear()
    assert_same(stored(store).rollout(0).values("info"), [nested(leaves())])


@pytest.mark.parametrize("shape", [(3,), (72, 80, 3)])
@pytest.mark.parametrize("keys", [None, ["lives"]])
def test_steps_with_infos_are_stored_as_given_from_reused_buffers(store, shape, keys):
    obs, action, info, wanted = np.zeros(shape, np.uint8), np.zeros(2), {"pose": np.zeros(2)}, []
    odd = enum.Enum("Odd", ["ONE"]).ONE
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder(info=keys or True)
        recorder.reset(obs)
        for t in range(400):
            before = obs.copy()
            obs.flat[t % obs.size] += 1
            action[:] = info["pose"][:] = t
            info.update(lives=t, mood=odd if t % 50 == 20 else "calm")
            given, kept = {10: (None, None), 30: (odd, "ONE"), 40: (t, t)}.get(t % 50, (action, action.copy()))
            recorder.step(given, obs, np.float64(t), np.bool_(t == 399), False, info)
            whole = {"pose": np.full(2, float(t)), "lives": t, "mood": "ONE" if t % 50 == 20 else "calm"}
            wanted.append((before, kept, float(t), {key: whole[key] for key in keys or whole}))
        assert run.step == 400
    rollout = stored(store).rollout(0)
    for column, values in zip(("obs", "action", "reward", "info"), zip(*wanted, strict=True), strict=True):
        assert_same(rollout.values(column), list(values))
    assert stored(store).episodes()["outcome"].to_pylist() == ["terminated"]


def test_a_copy_goes_on_from_where_it_was_made(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(np.array([0]))
        for t in range(1, 20):
            recorder.step(0, np.array([t]), 1.0, False)
            if t == 10:
                twin = copy.copy(recorder)
        twin.step(0, np.array([-1]), 1.0, True)
    found = sorted(rollout.arrays()["obs"].ravel().tolist() for rollout in stored(store).rollouts())
    assert found == [list(range(19)), [10]]


def test_calls_keep_their_order_while_another_thread_flushes(store):
    interval, over = sys.getswitchinterval(), threading.Event()
    sys.setswitchinterval(1e-5)
    try:
        with rollbook.init(url=store, strict=True) as run:
            flusher = threading.Thread(target=lambda: [run.flush() for _ in iter(over.is_set, True)])
            flusher.start()
            recorder = run.recorder()
            recorder.reset(np.array([0]))
            for t in range(20_000):
                recorder.step(t, np.array([t + 1]), 1.0, False, False, {"t": t} if t % 3 == 0 else {})
            over.set()
            flusher.join()
    finally:
        over.set()
        sys.setswitchinterval(interval)
    steps = stored(store).steps()
    assert steps["action"].to_pylist() == [obs for (obs,) in steps["obs"].to_pylist()] == list(range(20_000))


@pytest.mark.parametrize("agents", [None, ["a", "b"]])
@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_a_vector_recorders_arrays_are_stored_as_lists_of_them_are(store, agents, autoreset):
    leading = (3,) if agents is None else (3, 2)

    def record(given):
        rng = np.random.default_rng(0)

        def some_step():
            ends = np.broadcast_to(rng.random(3) < 0.2, leading[::-1]).T
            return rng.integers(9, size=leading), rng.random((*leading, 2), np.float32), ends

        with rollbook.init(url=store, strict=True) as run:
            recorder = run.vector_recorder(3, agents=agents, autoreset=autoreset)
            recorder.reset(some_step()[1])
            for t in range(200):
                action, obs, ends = some_step()
                rare = rng.choice(12)
                more = {0: {"info": {"cost": np.ones(3)}}, 1: {"final_obs": -obs}, 2: {"active": rng.random(3) < 0.5}}
                reward, flags = given(rng.random(leading, np.float32)), np.ascontiguousarray(ends)
                recorder.step(
                    action, obs.astype(float) if rare == 3 else obs, reward, flags, flags & False, **more.get(rare, {})
                )
                if rare == 4:
                    recorder.annotate(repeat=t, lane=1)
                elif rare == 5:
                    recorder.reset(obs, mask=rng.random(3) < 0.5)
                elif t % 90 == 50:
                    block = np.ones((32, *leading, 2), np.float32)
                    recorder.extend(block, np.zeros((32, *leading), int), block[..., 0], False, last_obs=obs)
            twin_run, twin = pickle.loads(pickle.dumps((run, recorder)))
            twin.step(action, obs, reward, True)
            assert twin_run.finish()
        columns, found = ("obs", "action", "reward", "terminated", "info"), rollbook.open(store).run(run.id)
        rollouts = [
            (rollout.repeat, [rollout.values(name, agent) for name in columns for agent in rollout.agents])
            for rollout in found.rollouts()
        ]
        parts = (pq.read_table(part, columns=["episode", "obs"]) for part in store.glob(f"*/finals/{run.id}/*/*"))
        finals = sorted(repr(row) for part in parts for row in part.to_pylist())
        return rollouts, finals, found.episodes(columns=["lane", "length", "outcome", "step"]).to_pylist()

    assert_same(record(lambda reward: reward), record(lambda reward: reward.tolist()))


@pytest.mark.parametrize("every", [5, 16_385, 50_000])
def test_a_long_backlog_keeps_its_order_and_its_annotations(store, every):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(np.array([0]))
        for t in range(45_000):
            if t % 4_096 == 0:
                recorder.annotate(repeat=t)
            recorder.step(t, np.array([t + 1]), 1.0, t % 4_096 == 4_095, False, {} if t % every else {"t": t})
            if t % 4_096 == 4_095:
                recorder.reset(np.array([t + 1]))
    steps = stored(store).steps()
    assert steps["action"].to_pylist() == [obs for (obs,) in steps["obs"].to_pylist()] == list(range(45_000))
    assert [info["t"] for info in steps["info"].drop_null().to_pylist()] == list(range(0, 45_000, every))
    assert [rollout.repeat for rollout in stored(store).rollouts()] == list(range(0, 45_000, 4_096))


def test_flush_with_no_time_to_spare_says_when_all_is_durable(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(np.array([0]))
        recorder.step(0, np.array([1]), 1.0, False)
        assert run.flush()
        assert any(run.flush(0) for _ in range(20))


def test_a_recorder_whose_agent_ids_lead_back_to_it_is_freed(store):
    class Agent:
        def __repr__(self):
            return "agent"

    agent = Agent()
    with rollbook.init(url=store) as run:
        agent.recorder = run.agent_recorder()
        agent.recorder.reset({agent: 0})
        agent.recorder.step({agent: 1}, {agent: 1}, {agent: 1.0}, True)
    alive = weakref.ref(agent)
    del agent, run
    gc.collect()
    assert alive() is None

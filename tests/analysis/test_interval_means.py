"""`summary()` as the aggregator of a vector loop, against a plain model and the faults of home-made ones."""

import random
from collections import Counter
from statistics import mean

import numpy as np
import pytest

import rollbook


@pytest.fixture
def run(store):
    with rollbook.init(url=store, strict=True) as run:
        yield run


@pytest.mark.parametrize("seed", range(6))
def test_generated_loops_agree_with_a_plain_model(run, seed):
    rng, lanes, quota = random.Random(seed), 1 + seed, [None, 3][seed % 2]
    recorder = run.vector_recorder(lanes, episodes_per_lane=quota)
    sums, ended, counts = [{} for _ in range(lanes)], [], Counter()
    for t in range(80):
        rewards, dones = [rng.randint(-4, 4) / 4 for _ in sums], [rng.random() < 0.15 for _ in sums]
        draws = [{"cost": rng.choice([1, 0.25]), "success": rng.random() < 0.5, "hits": np.int8(100)} for _ in sums]
        infos = [{key: value for key, value in draw.items() if rng.random() < 0.3} for draw in draws]
        recorder.step(None, None, rewards, dones, info=infos)
        for lane, info in enumerate(infos):
            for key, value in (info | {"reward": rewards[lane], "length": 1}).items():
                sums[lane][key] = sums[lane].get(key, 0) + float(value)
            if dones[lane]:
                counts[lane] += 1
                ended += [sums[lane]] if quota is None or counts[lane] <= quota else []
                sums[lane] = {}
        if t % 9 == 8:
            summary, keys = recorder.summary(), {key for episode in ended for key in episode}
            means = {key: mean(episode[key] for episode in ended if key in episode) for key in keys}
            expected = (len(ended), means.pop("reward", None), means.pop("length", None))
            assert (summary.episodes, summary.reward, summary.length) == pytest.approx(expected)
            assert summary.info == pytest.approx(means)
            ended = []


def test_evaluation_reports_every_key_and_counts_again_the_second_time(run):
    recorder = run.vector_recorder(2, phase="eval", episodes_per_lane=1)
    for scale in (1, 10):
        recorder.reset(None)
        t = 0
        while not recorder.done:
            t += 1
            recorder.step(None, None, scale, [True, t == 3], info=[{"a": scale, "b": 2 * scale}] * 2)
        summary = recorder.summary()
        assert (summary.episodes, summary.reward, summary.info) == (2, 2 * scale, {"a": 2 * scale, "b": 4 * scale})


def test_a_key_absent_from_the_last_step_does_not_leak_into_the_next_episode(run):
    recorder = run.vector_recorder(1)
    for cost in (5, 1):
        recorder.step(None, None, 0, False, info=[{"cost": cost}])
        recorder.step(None, None, 0, True, info=[{}])
        assert recorder.summary().info == {"cost": cost}


def test_text_nested_infos_and_terminal_observations_do_no_harm(run):
    recorder = run.vector_recorder(1)
    info = {"level": "cave", "parts": {"speed": 2, "name": "x"}, "path": [1, 2], "terminal_observation": 7.0}
    recorder.step(None, None, 0, True, info=[info])
    assert recorder.summary().info == {"parts/speed": 2}


def test_reused_buffers_change_no_past_value(run):
    recorder, rewards, dones, cost = run.vector_recorder(1), np.zeros(1), np.zeros(1, bool), np.zeros(())
    infos = [{"cost": cost}]
    for t in (1, 2, 3, 100):
        rewards[:], dones[:], cost[...] = t, t == 3, 10 * t
        recorder.step(None, None, rewards, dones, info=infos)
    summary = recorder.summary()
    assert (summary.episodes, summary.reward, summary.length, summary.info) == (1, 6, 3, {"cost": 60})

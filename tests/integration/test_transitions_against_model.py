"""`Book.transitions` gives what a plain model makes of `arrays()`, for seeded recordings and every option."""

import itertools
import random

import numpy as np
import pytest

import rollbook
from support.transitions import assert_same_samples, given, lives_of, modelled

SPACES = {
    "number": lambda n: n,
    "box": lambda n: np.array([n, -n], np.float32),
    "dict": lambda n: {"at": np.array([n, 1]), "seen": (n % 3, np.float32(n)), "mission": f"go to {n}"},
    "sequence": lambda n: np.arange(n, n + 1 + n % 3),
    "one_of": lambda n: f"#{n}" if n % 2 else np.array([n, 0]),
    "widening": lambda n: np.full(2, n, np.float64 if n % 5 == 0 else np.float32),
}


def single(run, rng, new, pay, extras):
    """With every kind of end, and a loop's own time limit. It stops in the middle of an episode."""
    recorder = run.recorder()
    for end in [*rng.sample(["terminated", "truncated", "limit", "limit", "reset"], 5), "none"]:
        recorder.reset(new())
        length = 45 if end == "limit" else rng.randint(1, 30)
        for t in range(1, length + 1):
            if extras:
                recorder.attach(value=rng.random(), q=np.full(2, t))
            recorder.step(t, new(), pay(), t == length and end == "terminated", t == length and end == "truncated")
        yield


def lanes(run, rng, new, pay, extras):
    """Episodes that overlap in time. Some truncations come without their final observation."""
    recorder = run.vector_recorder(4, autoreset="same_step")
    recorder.reset([new() for _ in range(4)])
    for t in range(45):
        terminated, truncated = ([rng.random() < 0.04 for _ in range(4)] for _ in range(2))
        if extras:
            recorder.attach(value=np.full(4, t / 2), q=np.full((4, 2), t))
        final = {"final_obs": [new() for _ in range(4)]} if t % 3 else {}
        rewards = np.array([pay() for _ in range(4)])
        recorder.step(np.arange(4) + t, [new() for _ in range(4)], rewards, terminated, truncated, **final)
        if t % 8 == 7:
            yield


def agents(run, rng, new, pay, extras):
    """They take turns at random, are paid between their turns, act twice on one observation, die and are born again."""
    recorder, names = run.agent_recorder(), ["a", "b", "c"]
    for episode in range(2):
        recorder.reset({name: new() for name in names})
        unborn = set()
        for t in range(length := rng.randint(20, 60)):
            living = [name for name in names if name not in unborn]
            actions = {name: t for name in living if rng.random() < {"a": 0.8, "b": 0.4, "c": 0.1}[name]}
            seen = {name: new() for name in names if rng.random() < 0.5}
            rewards = {name: pay() for name in living if rng.random() < 0.6}
            dead = {name: True for name in living if rng.random() < 0.04}
            if extras and actions:
                recorder.attach(value=dict.fromkeys(actions, t / 2), q=dict.fromkeys(actions, np.full(2, t)))
            recorder.step(actions, seen, rewards, dead, episode == 0 and t == length - 1)
            unborn = (unborn - seen.keys()) | dead.keys()
            if t % 15 == 14:
                yield


def rollouts_where(book, where):
    return book.rollouts(
        book.sql(f"select distinct run, stream, episode from steps where {where or 'true'} order by all")
    )


def least_memory(book, **options):
    """So that every episode is cut into windows."""
    with pytest.raises(ValueError, match="these batches need") as refusal:
        book.transitions(memory=1, **options)
    return int(str(refusal.value).partition("need ")[2].partition(";")[0].replace(",", ""))


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr("rollbook._store.part_rows.ROW_GROUP_ROWS", 40)
    monkeypatch.setattr("rollbook_service.ingest.journal.SEGMENT_BYTES", 1000)


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize("seed", range(12))
def test_each_transition_comes_once_as_the_model_has_it(store, seed, recwarn):
    rng, numbers = random.Random(seed), itertools.count(1)
    loop, space = (single, lanes, agents)[seed % 3], list(SPACES.values())[seed // 2]
    is_vector, extras, is_live = (rng.random() < 0.3 for _ in range(3))

    def pay():
        return np.array([rng.randint(-8, 8) / 4, 1.0]) if is_vector else rng.randint(-8, 8) / 4

    with rollbook.init(url=store) as run:
        for _ in loop(run, rng, lambda: space(next(numbers)), pay, extras):
            run.flush()
        run.flush() if is_live else run.finish()
        book = rollbook.open(store)
        where = None if is_live else rng.choice([None, None, "episode % 3 != 1", "agent != 'b'"])
        lives = list(lives_of(rollouts_where(book, where), ["agent", "a", "c"] if where == "agent != 'b'" else None))
        for transition in (transition for life in lives for transition in life if is_vector):
            transition["reward"] = transition["reward"] + np.zeros(2)  # an agent that was never paid has a plain 0
        for is_tight in (False, True):
            returns = {"n_step": rng.choice([1, 2, 3, 7, 20]), "gamma": rng.choice([0.5, 0.5, 1, 0])}
            returns["length"] = rng.choice([None, None, 1, 4, 9])
            options = returns | {"batch_size": rng.choice([1, 3, 8]), "shuffle": rng.random() < 0.6, "seed": seed}
            options["where"] = where
            if is_tight:
                options["memory"] = least_memory(book, **options) + rng.choice([10_000, 20_000])
            count = rng.choice([1, 2, 3])
            shards = [list(book.transitions(shard=(index, count), **options)) for index in range(count)]
            found, expected = [given(batches) for batches in shards], modelled(lives, **returns)

            assert_same_samples([sample for shard in found for sample in shard], expected)
            assert max(map(len, found)) - min(map(len, found)) <= 1
            assert all(len(batch["reward"]) == options["batch_size"] for own in shards for batch in own[:-1])
            if count == 1 and not options["shuffle"] and loop is not agents:
                assert found[0] == expected
    assert all(
        is_live and "still grow" in str(one.message) for one in recwarn if one.category is rollbook.RollbookWarning
    )

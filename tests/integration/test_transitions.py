"""`Book.transitions`: what it chooses, how it mixes, where it reads from, and what it refuses."""

import pickle
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import rollbook
from rollbook import RollbookError, RollbookWarning
from rollbook_service.server import Settings, serving_in_thread
from support.games import record_games
from support.transitions import assert_same_samples, given, lives_of, modelled


@pytest.fixture(autouse=True)
def _no_other_warning(recwarn):
    yield
    assert [str(warning.message) for warning in recwarn if warning.category is RollbookWarning] == []


def episode(recorder, actions, reward=1.0, obs=float, ends=True):
    """Each step acts on `obs(action)`."""
    actions = list(actions)
    recorder.reset(obs(actions[0]))
    for action in actions:
        recorder.step(action, obs(action + 1), reward, ends and action == actions[-1])


def counting(url, steps, first=0, length=50, **options):
    """A run of one lane, whose actions and observations count up from `first`."""
    with rollbook.init(url=url, **options) as run:
        numbers = np.arange(first, first + steps)[:, None]
        ends = numbers % length == length - 1
        run.vector_recorder(1).extend(numbers * 1.0, numbers, np.ones(numbers.shape), ends, last_obs=numbers[-1] + 1.0)


def actions(batches):
    return [action for batch in batches for action in batch["action"].tolist()]


def chosen(url, *runs, **options):
    return sorted(actions(rollbook.open(url).transitions(*runs, batch_size=16, **options)))


def test_returns_bootstrap_through_a_truncation_and_not_through_a_termination(run, read, store):
    recorder = run.recorder()
    for first, flags in ((0, (True, False)), (10, (False, True))):
        recorder.reset(first)
        recorder.step(0, first + 1, 1.0, False)
        recorder.step(0, first + 2, 2.0, False)
        recorder.step(0, first + 3, 4.0, *flags)
    read()
    (batch,) = rollbook.open(store).transitions(batch_size=8, n_step=2, gamma=0.5, shuffle=False)
    assert {key: values.tolist() for key, values in batch.items()} == {
        "obs": [0, 1, 2, 10, 11, 12],
        "action": [0] * 6,
        "reward": [2, 4, 4] * 2,
        "next_obs": [2, 3, 3, 12, 13, 13],
        "next_obs_valid": [True] * 6,
        "terminated": [False, True, True, False, False, False],
        "truncated": [False, False, False, False, True, True],
        "discount": [0.25, 0, 0, 0.25, 0.25, 0.5],
    }


def test_each_batch_mixes_runs_and_early_and_late_episodes_of_a_store_larger_than_memory(store):
    for number in range(3):
        counting(store, 30_000, 30_000 * number)
    batches = rollbook.open(store).transitions(batch_size=256, memory="2MiB")
    found = np.array(actions(batches))
    assert sorted(found.tolist()) == list(range(90_000))
    halves = found[: 90_000 // 256 * 256].reshape(-1, 256) // 15_000  # of each run
    assert np.mean([len(set(batch)) == 6 for batch in halves.tolist()]) > 0.95
    assert abs(np.corrcoef(found, np.arange(90_000))[0, 1]) < 0.1
    assert np.mean(np.abs(np.diff(found)) <= 50) < 0.02


def test_a_seed_gives_the_order_of_each_pass(store):
    counting(store, 500)
    first, same, other = (rollbook.open(store).transitions(batch_size=7, seed=seed) for seed in (1, 1, 2))
    passes = [actions(first), actions(first)]
    assert passes == [actions(same), actions(same)]
    assert len({*map(tuple, passes), tuple(actions(other))}) == 3
    assert repr(first) == "<rollbook.Transitions: 500 transitions, in batches of 7>"


def test_shards_with_different_seeds_still_share_out_every_transition(store):
    counting(store, 2000)
    shards = [chosen(store, shard=(index, 3), seed=index, memory="400KiB") for index in range(3)]
    assert sorted(np.concatenate(shards).tolist()) == list(range(2000))


@pytest.mark.parametrize("memory", ["512MiB", "8MiB"])
def test_each_shard_of_a_small_store_has_early_and_late_episodes(store, memory):
    counting(store, 40_000)
    shards = [chosen(store, shard=(index, 5), seed=index, memory=memory) for index in range(5)]
    assert sorted(np.concatenate(shards).tolist()) == list(range(40_000))
    for shard in shards:
        assert np.bincount(np.array(shard) // 4000, minlength=10).tolist() == pytest.approx([800] * 10, rel=0.2)


@pytest.mark.parametrize("where", ["ntile(4) over (order by total_reward desc) = 1", "random() < 0.25"])
def test_ties_and_chance_choose_the_same_lives_however_their_rows_are_stored(tmp_path, monkeypatch, where):
    def record(store):
        with rollbook.init(url=store) as run:
            recorder = run.vector_recorder(4, autoreset="same_step")
            recorder.reset(np.zeros(4))
            for t in range(1, 21):  # so episodes end in another order than they begin, and all score 0
                recorder.step(4 * t + np.arange(4), np.zeros(4), 0.0, t % np.array([20, 2, 5, 1]) == 0)
                run.flush()
        return chosen(store, where=where)

    from_one_part = record(tmp_path / "one")
    monkeypatch.setattr("rollbook_service.ingest.journal.SEGMENT_BYTES", 1000)
    assert record(tmp_path / "many") == from_one_part


def test_a_pass_that_is_left_early_leaves_no_thread(store):
    counting(store, 20_000)
    batches = iter(rollbook.open(store).transitions(batch_size=8, memory="1MiB"))
    others = set(threading.enumerate())
    next(batches)
    own = set(threading.enumerate()) - others
    del batches
    for thread in own:
        thread.join(60)
    assert own and not any(thread.is_alive() for thread in own)


def test_an_episode_of_images_that_is_larger_than_memory_stays_within_it(run, read, store):
    def image(number):
        return {"pixels": np.full((64, 64, 3), number % 251, np.uint8), "depth": np.full((32, 32), number, np.float32)}

    episode(run.recorder(), range(1500), obs=image)  # 24 MB
    read()
    batches, found = rollbook.open(store).transitions(batch_size=16, n_step=3, memory="8MiB"), []
    held, arrow = [], pa.total_allocated_bytes()
    tracemalloc.start()  # which sees NumPy's arrays, and not Arrow's
    try:
        for batch in batches:
            found += batch["action"].tolist()
            held.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - arrow)
            for key, numbers in (("obs", batch["action"]), ("next_obs", np.minimum(batch["action"] + 3, 1500))):
                pixels, depth = batch[key]["pixels"], batch[key]["depth"]
                assert (pixels.dtype, pixels.shape[1:], depth.dtype) == (np.uint8, (64, 64, 3), np.float32)
                assert (numbers % 251 == pixels.T).all() and (numbers == depth.T).all()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(found) == list(range(1500))
    # Arrow's own threads may free a row group a moment late.
    assert peak < 8 * 2**20 and 4 * 2**20 < np.quantile(held, 0.8) < 8 * 2**20


def test_where_chooses_lives_and_does_not_rank_those_that_were_interrupted(run, read, store):
    train, test = run.recorder(), run.recorder(name="test", phase="eval")
    for number in range(10):
        episode(train, range(10 * number, 10 * number + 3), reward=-1.0 - number)
    episode(train, [100], reward=0.0, ends=False)
    episode(test, [200, 201], reward=-9.0)
    read()
    assert len(chosen(store)) == 33
    assert chosen(store, where="phase = 'eval'") == [200, 201]
    assert chosen(store, where="phase = 'train' and episode > 8") == [90, 91, 92, 100]
    assert chosen(store, where="rank() over (order by total_reward desc) <= 2") == [0, 1, 2, 10, 11, 12]


def test_a_raw_score_chooses_every_life_of_its_game(run, read, store):
    record_games(run.recorder(game_over="episode"), [5, 50])
    read()
    assert chosen(store, where="raw_reward > 10") == [0, 0, 0, 1, 1, 1]


def test_runs_are_given_by_object_name_or_id_and_count_once(store):
    counting(store, 3, name="one")
    counting(store, 3, 10, id="two")
    one = rollbook.open(store).run("one")
    assert chosen(store, "two") == [10, 11, 12]
    assert chosen(store, one) == chosen(store, ["one", one, one.id]) == [0, 1, 2]
    counting(store.parent / "other", 3)
    with pytest.raises(RollbookError, match="has no run with the id"):
        chosen(store.parent / "other", one)


def test_a_sampled_run_gives_the_episodes_that_have_steps_and_says_so(run, read, store):
    recorder = run.recorder(sample=0.5)
    for number in range(20):
        episode(recorder, [2 * number, 2 * number + 1])
    kept = read().episodes(has_steps=True)["episode"].to_pylist()
    with pytest.warns(RollbookWarning, match=f"{20 - len(kept)} of 20 chosen lives are left out"):
        assert chosen(store) == [2 * number + step for number in kept for step in (0, 1)]
    assert len(chosen(store, where="has_steps")) == 2 * len(kept)


def test_what_a_resumed_run_has_superseded_is_left_out(store):
    counting(store, 40, length=10, id="job")
    counting(store, 20, 100, length=10, id="job", resume_step=20)
    assert chosen(store) == [*range(20), *range(100, 120)]


def test_a_live_run_gives_what_it_had_when_its_lives_were_chosen(run, store):
    episode(recorder := run.recorder(), [0, 1], ends=False)
    run.flush()
    batches = rollbook.open(store).transitions(batch_size=4, shuffle=False)
    with pytest.warns(RollbookWarning, match="still grow"):
        rollbook.open(store).transitions(batch_size=4, shard=(0, 2))
    recorder.step(2, 3.0, 1.0, True)
    run.finish()
    (batch,) = batches
    assert (batch["next_obs_valid"].tolist(), batch["discount"].tolist()) == ([True, False], [0.99, 0])


def test_each_player_of_a_turn_based_game_gets_the_reward_of_the_last_move(run, read, store, require_module):
    env, rng = run.wrap(require_module("pettingzoo.classic.tictactoe.tictactoe").env()), np.random.default_rng(0)
    for game in range(6):
        env.reset(seed=game)
        for _ in env.agent_iter():
            obs, _, terminated, _, _ = env.last()
            env.step(None if terminated else int(rng.choice(np.flatnonzero(obs["action_mask"]))))
    rollouts, book = read().rollouts(), rollbook.open(store)
    for player in env.possible_agents:
        batches = list(book.transitions(batch_size=5, where=f"agent = '{player}'", n_step=2, gamma=0.5))
        assert_same_samples(given(batches), modelled(lives_of(rollouts, [player]), 2, 0.5))
        assert any(batch["reward"].any() for batch in batches)


def test_a_reward_that_was_lost_is_nan_in_each_return_that_needs_it(run, read, store):
    recorder = run.recorder()
    recorder.reset(0)
    with pytest.warns(RollbookWarning):
        for t, reward in enumerate([1.0, 1.0, "a lot", 1.0]):
            recorder.step(t, t + 1, reward, t == 3)
        read()
    (batch,) = rollbook.open(store).transitions(batch_size=4, n_step=2, gamma=1, shuffle=False)
    np.testing.assert_array_equal(batch["reward"], [2, np.nan, np.nan, 1])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"obs": lambda n: np.zeros(3)}, r"obs is float64\[2\] for run 'a' and float64\[3\] for run 'b'"),
        ({"obs": lambda n: {"x": n}}, r"obs is float64\[2\] for run 'a' and dict\(x: int64\) for run 'b'"),
        ({"obs": lambda n: np.zeros(2), "reward": np.ones(2)}, "reward is a number for run 'a' and 2 objectives"),
    ],
)
def test_runs_with_different_spaces_are_refused_together_and_read_apart(store, other, cause):
    for id, first, options in (("a", 0, {"obs": lambda n: np.zeros(2)}), ("b", 5, other)):
        with rollbook.init(id=id, url=store) as run:
            episode(run.recorder(), [first], **options)
    with pytest.raises(RollbookError, match=f"{cause}.*where=\"run = 'a'\""):
        chosen(store)
    assert (chosen(store, where="run = 'a'"), chosen(store, "b")) == ([0], [5])


def test_agents_of_different_sizes_each_get_arrays_of_their_own_shape(run, read, store):
    recorder, obs = run.agent_recorder(), {"fox": np.ones(2), "hen": np.ones(3)}
    recorder.reset(obs)
    for t in range(3):
        recorder.step(dict.fromkeys(obs, t), obs, dict.fromkeys(obs, 1.0), t == 2)
    read()
    with pytest.raises(RollbookError, match=r"float64\[2\] for agent 'fox' and float64\[3\] for agent 'hen'"):
        chosen(store)
    (batch,) = rollbook.open(store).transitions(batch_size=8, where="agent = 'hen'")
    assert batch["obs"].tolist() == batch["next_obs"].tolist() == [[1, 1, 1]] * 3


def test_all_batches_have_the_dtype_that_holds_every_run(store):
    for dtype in (np.float32, np.float64):
        with rollbook.init(url=store) as run:
            episode(run.recorder(), [0], obs=dtype)
    assert [batch["obs"].dtype for batch in rollbook.open(store).transitions(batch_size=1)] == [np.float64] * 2


@pytest.mark.parametrize("memory", ["1MiB", "16KiB"])
def test_a_stream_without_observations_is_never_given_zeros_for_them(run, read, store, memory):
    episode(run.recorder(), [0, 1])
    episode(run.recorder(name="blind", obs=False), range(10, 40))
    read()
    with pytest.warns(RollbookWarning, match="lack steps, actions or observations.*'blind"):
        assert chosen(store, memory=memory) == [0, 1]
    batch, _ = rollbook.open(store).transitions(batch_size=16, where="stream like 'blind%'", memory=memory)
    assert batch["obs"] is batch["next_obs"] is None


def test_extras_have_the_keys_of_the_chosen_lives(run, read, store):
    for name, attached in (("train", {"value": 0.5}), ("test", {"q": 2}), ("plain", {})):
        recorder = run.recorder(name=name, phase=name)
        recorder.reset(0)
        recorder.attach(**attached)
        recorder.step(0, 1, 1.0, True)
    read()
    batches = (rollbook.open(store).transitions(batch_size=4, where=f"phase = '{name}'") for name in ("test", "plain"))
    (test,), (plain,) = batches
    assert test["extras"] == {"q": np.array([2])} and "extras" not in plain
    (both,) = rollbook.open(store).transitions(batch_size=4, shuffle=False)
    assert both["extras"]["value"].tolist() == [0.5, None, None]


def test_a_stream_without_actions_has_a_transition_for_each_step(run, read, store):
    recorder = run.recorder()
    recorder.reset(0)
    for t in range(3):
        recorder.step(None, t + 1, 1.0, t == 2)
    expected = modelled(lives_of(read().rollouts()))
    assert given(rollbook.open(store).transitions(batch_size=2, shuffle=False)) == expected and len(expected) == 3


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be"),
        ({"batch_size": 10**12}, ValueError, "these batches need"),
        ({"n_step": 1.5}, TypeError, "n_step must be a whole number"),
        ({"gamma": float("nan")}, ValueError, "gamma must be from 0 to 1"),
        ({"length": 0}, ValueError, "length must be"),
        ({"shuffle": "no"}, TypeError, "shuffle must be True or False"),
        ({"shard": (2, 2)}, ValueError, "no shard 2 of 2"),
        ({"shard": 1}, TypeError, "shard must be a pair"),
        ({"memory": "lots"}, ValueError, "is no size"),
        ({"memory": 512}, ValueError, "memory is 512 bytes"),
        ({"where": {"phase": "eval"}}, TypeError, "where must be SQL text"),
        ({"where": "score > 1"}, RollbookError, "where must be a condition on episodes"),
        ({"where": "length >"}, RollbookError, "is not one expression"),
        ({"where": "true) from episodes; select 1 from episodes where (true"}, RollbookError, "is not one expression"),
        ({"where": "false) or (true"}, RollbookError, "is not one expression"),
        ({"where": "unnest([1, 2]) > 0"}, RollbookError, "unnest gives an episode several rows"),
        ({"where": "length"}, RollbookError, "must be true or false"),
        ({"where": "length > 99"}, RollbookError, "no episode with steps passes"),
        ({"runs": [3]}, TypeError, "runs must be stored runs"),
        ({"runs": []}, RollbookError, "there are no transitions"),
    ],
)
def test_a_wrong_argument_is_refused_at_the_call(store, options, error, cause):
    counting(store, 3)
    with pytest.raises(error, match=cause):
        rollbook.open(store).transitions(**{"batch_size": 4} | options)


@pytest.fixture(params=["folder", "server", "bucket"])
def anywhere(request, store, tmp_path):
    """The URL of a store with 600 transitions."""
    if request.param == "folder":
        counting(store, 600)
        yield store
        return
    root = request.getfixturevalue("minio").bucket() if request.param == "bucket" else store
    with serving_in_thread(Settings(root, tmp_path / "journal", port=0, http_port=0)) as server:
        counting(server.url, 600)
        yield server.url if request.param == "server" else root


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_data_loaders_forked_workers_share_out_each_pass_from_any_store(anywhere, require_module):
    batches = rollbook.open(anywhere).transitions(batch_size=32, memory="200KiB")
    assert sorted(actions(pickle.loads(pickle.dumps(batches)))) == list(range(600))
    torch = require_module("torch")  # which may be imported after the call
    loader = torch.utils.data.DataLoader(batches, None, num_workers=2, multiprocessing_context="fork", timeout=100)
    first, second = list(loader), list(loader)
    assert isinstance(first[0]["obs"], torch.Tensor)
    assert sorted(actions(first)) == sorted(actions(second)) == list(range(600))
    assert actions(first) != actions(second)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_that_persist_give_each_pass_whole_and_mixed_even_after_one_was_left(store, require_module):
    counting(store, 2000)
    batches = rollbook.open(store).transitions(batch_size=250)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True, "timeout": 100}
    loader = require_module("torch").utils.data.DataLoader(batches, None, **options)
    assert len({action // 500 for action in next(iter(loader))["action"].tolist()}) == 4
    first, second = actions(loader), actions(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(2000))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_spawned_workers_share_out_a_shard(store, require_module):
    counting(store, 600)
    own, other = (rollbook.open(store).transitions(batch_size=32, shard=(index, 2)) for index in range(2))
    loader = require_module("torch").utils.data.DataLoader(own, None, num_workers=2, multiprocessing_context="spawn")
    assert Counter(actions(loader) + actions(other)) == Counter(range(600))

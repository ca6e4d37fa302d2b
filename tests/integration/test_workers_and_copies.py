"""What becomes of a wrapped env in a worker that is killed, and of one that is pickled and loaded again."""

import pickle
import signal
import warnings

import gymnasium as gym
import pytest

import rollbook
from support.counting import globbed
from support.trainers import trainer

FUNCTIONS = """
    import gymnasium as gym

    def play(env, steps):
        env.reset(seed=0)
        for step in range(steps):
            env.step(step % 2)

    def close_and_die(env):
        play(env, 10)
        env.close()
        receive(signal.SIGKILL)
"""


def wrapped(run):
    return run.wrap(gym.make("CartPole-v1"))


def play(env, steps):
    env.reset(seed=0)
    for step in range(steps):
        env.step(step % 2)


def stored(store):
    """The run's state, its number of steps, and what it lost."""
    run = rollbook.open(store).run("r")
    return run.state, run.steps().num_rows, run.dropped


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_is_killed_after_closing_its_env_loses_nothing(url, store, method):
    body = f"""
        with rollbook.init(url=sys.argv[1], id="r") as run:
            env = run.wrap(gym.make("CartPole-v1"))
            assert exit_code_of_worker(close_and_die, env, method={method!r}) == -signal.SIGKILL
    """
    code, errors = trainer(body, url, functions=FUNCTIONS)
    assert code == 0, errors
    assert stored(store) == ("finished", 10, {})


def test_a_worker_that_calls_init_has_its_steps_stored_when_close_returns(server, store):
    body = """
        make = lambda: rollbook.init(url=sys.argv[1], id="r").wrap(gym.make("CartPole-v1"))
        assert exit_code_of_worker(lambda: close_and_die(make())) == -signal.SIGKILL
    """
    code, errors = trainer(body, server.url, functions=FUNCTIONS)
    assert code == 0, errors
    assert stored(store)[1] == 10


def test_a_worker_that_records_again_after_a_close_counts_each_step_and_loss_once(store):
    body = """
        def twice(run):
            first, second = run.recorder(), run.recorder()
            run.log({"bad": "text"})
            record(first, 0, 5)
            record(second, 5, 10)
            first.close()
            second.step(10, 11, 1.0, True)
            second.close()
            assert second.summary().episodes == 1
            record(first, 11, 20)
            run.log({"last": 1})
        with rollbook.init(url=sys.argv[1], id="r") as run:
            assert exit_code_of_worker(twice, run) == 0
    """
    code, errors = trainer(body, store)
    assert code == 0, errors
    assert (globbed(store), stored(store)) == (list(range(20)), ("finished", 20, {"metrics": 1}))
    assert len(set(globbed(store, column="writer"))) == 2
    assert rollbook.open(store).run("r").metrics()["step"].to_pylist() == [20]


def test_closing_in_a_worker_spools_if_the_server_is_frozen(serve, store, command):
    server = serve()
    server.process.send_signal(signal.SIGSTOP)
    body = """
        run = rollbook.init(url=sys.argv[1], id="r")
        began = time.monotonic()
        assert exit_code_of_worker(close_and_die, run.wrap(gym.make("CartPole-v1"))) == -signal.SIGKILL
        assert time.monotonic() - began < 20
        run.finish(0)
    """
    code, errors = trainer(body, server.url, functions=FUNCTIONS)
    assert code == 0, errors
    server.process.send_signal(signal.SIGCONT)
    assert command("sync", "--url", server.url)[0] == 0
    assert stored(store) == ("finished", 10, {})


def test_only_a_worker_that_is_killed_with_its_env_open_is_counted_as_lost(store, command):
    body = """
        def die(run):
            work(run, 10)
            run.flush()
            receive(signal.SIGKILL)
        with start(mode="offline") as run:
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.starmap(work, [(run, 20), (run, 30)])
            exit_code_of_worker(die, run)
    """
    code, errors = trainer(body, store)
    assert code == 0, errors
    command("sync", "--url", store)
    assert stored(store) == ("finished", 40, {"writers lost": 1})


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("mode", ["online", "offline"])
def test_a_worker_that_is_killed_before_it_reaches_the_store_is_counted_as_lost(serve, store, command, method, mode):
    server = serve()
    functions = """
        def die(run):
            work(run, 10)
            receive(signal.SIGKILL)
    """
    body = f"""
        with start(mode={mode!r}) as run:
            run.flush()
            os.kill({server.process.pid}, signal.SIGSTOP)
            exit_code_of_worker(die, run, method={method!r})
            os.kill({server.process.pid}, signal.SIGCONT)
    """
    code, errors = trainer(body, server.url, functions=functions)
    assert code == 0, errors
    if mode == "offline":
        command("sync", "--url", server.url)
    assert stored(store)[::2] == ("finished", {"writers lost": 1})


def test_a_script_that_ends_before_its_spawned_worker_has_begun_keeps_the_workers_steps(server, store):
    body = "multiprocessing.get_context('spawn').Process(target=work, args=(start(), 10)).start()"
    assert trainer(body, server.url) == (0, "")
    assert stored(store) == ("finished", 20, {})


def test_an_env_that_is_unpickled_at_home_is_flushed_and_finished_with_its_run(url, store):
    with rollbook.init(url=url, id="r") as run:
        other, env = pickle.loads(pickle.dumps((run, wrapped(run))))
        play(env, 10)
        assert run.flush()
        assert (run.step, stored(store)) == (10, ("running", 10, {}))
        assert other.finish()
        play(env, 5)
    assert stored(store) == ("finished", 15, {})


@pytest.mark.parametrize("loaded", ["before init", "after init"])
def test_an_env_from_a_checkpoint_records_to_the_attempt_that_resumes(store, loaded):
    with rollbook.init(url=store, id="r") as run:
        play(env := wrapped(run), 10)
        checkpoint = pickle.dumps(env)
    env = pickle.loads(checkpoint) if loaded == "before init" else None
    with rollbook.init(url=store, id="r", resume_step=10) as run:
        play(env or pickle.loads(checkpoint), 5)
        assert run.step == 15
    assert stored(store) == ("finished", 15, {})


def test_an_env_that_is_loaded_after_its_run_ended_in_this_process_changes_nothing(store):
    with rollbook.init(url=store, id="r") as run:
        play(env := wrapped(run), 10)
        checkpoint = pickle.dumps(env)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        play(env := pickle.loads(checkpoint), 5)
        env.close()
    assert ["after the run had ended" in str(warning.message) for warning in caught] == [True]
    assert stored(store) == ("finished", 10, {})


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_an_env_that_another_program_loads_after_its_run_ended_changes_nothing(url, store, spool, command, mode):
    with rollbook.init(url=url, id="r", mode=mode) as run, open("checkpoint", "wb") as file:
        play(env := wrapped(run), 10)
        pickle.dump(env, file)
    body = """
        env = pickle.load(open("checkpoint", "rb"))
        for _ in range(2):
            play(env, 5)
            env.close()
    """
    code, errors = trainer(body, url, functions=FUNCTIONS)
    assert (code, errors.count("rollbook: ")) == (0, 1), errors
    assert "ended" in errors
    assert command("sync", "--url", url)[0] == 0
    assert stored(store) == ("finished", 10, {})
    assert len(rollbook.open(store).run("r").episodes()) == 1
    assert not list(spool.glob("*"))

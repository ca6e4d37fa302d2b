"""A run that nothing can record to any more ends by itself, and no other does."""

import gc
import time

import gymnasium as gym
import pytest

import rollbook
from support.counting import globbed, read
from support.processes import eventually
from support.trainers import trainer

SEEDS = {
    "in a loop": """
        for seed in "012":
            run = start(seed)
            if seed == "2": {last}
    """,
    "in cycles": """
        import gc
        gc.disable()
        def train(seed):
            cycle = [start(seed).recorder()]
            cycle.append(cycle)
            if seed == "2": {last}
        for seed in "012":
            train(seed)
    """,
    "with the last seed's env still held": """
        for seed in "012":
            run = start(seed)
            if seed == "2": {last}
            recorder = run.recorder()
    """,
    "with every model kept": """
        models = []
        for seed in "012":
            models.append(start(seed).recorder())
            if seed == "2": {last}
    """,
    "with workers and checkpoints": """
        def main():
            for seed in "012":
                run = start(seed)
                pickle.dumps(run)
                exit_code_of_worker(time.sleep, 0)
                if seed == "2": {last}
        main()
    """,
}


def states(store):
    return {run.id: run.state for run in rollbook.open(store).runs()}


@pytest.mark.parametrize(("last", "state"), [("1 / 0", "failed"), ("raise SystemExit(1)", "exited")])
@pytest.mark.parametrize("seeds", SEEDS)
def test_only_the_last_seed_is_to_blame_for_how_the_program_ends(server, store, seeds, last, state):
    code, errors = trainer(SEEDS[seeds].format(last=last), server.url)
    assert (code, states(store)) == (1, {"0": "finished", "1": "finished", "2": state}), errors
    assert globbed(store) == sorted([*range(10)] * 3)


@pytest.mark.parametrize("last", ["return 1", "raise SystemExit(1)"])
def test_runs_that_were_open_side_by_side_share_the_programs_end(server, store, last):
    trainer(f"def main():\n    a, b = start('a'), start('b')\n    {last}\nsys.exit(main())", server.url)
    assert states(store) == {"a": "exited", "b": "exited"}


STILL_IN_USE = {
    "it has recorded since": "a, b = start('a'), start('b'); work(a, 10)",
    "it is yet to record": "a, b = rollbook.init(url=sys.argv[1], id='a'), start('b')",
    "it has outlived the later one": "a = start('a'); start('b')",
}


@pytest.mark.parametrize("why", STILL_IN_USE)
def test_a_held_run_that_no_later_one_has_replaced_fails_with_the_program(server, store, why):
    trainer(f"{STILL_IN_USE[why]}; 1 / 0", server.url)
    assert states(store) == {"a": "failed", "b": "failed"}


@pytest.mark.parametrize("then", ["pass", "start('later')", "time.sleep(2.5)"])
def test_an_exception_that_ends_a_thread_fails_the_run_that_the_thread_had_open(server, store, then):
    body = f"""
        import threading
        def seeds():
            for seed in "01":
                run = start(seed)
            1 / 0
        main = start("main")
        thread = threading.Thread(target=seeds)
        thread.start()
        thread.join()
        {then}
    """
    code, errors = trainer(body, server.url)
    assert code == 0 and "ZeroDivisionError" in errors
    assert [states(store)[id] for id in ("main", "0", "1")] == ["finished", "finished", "failed"]


@pytest.mark.parametrize("first", ["dropped", "held", "closed late"])
def test_a_resume_supersedes_the_open_episode_of_an_attempt_that_ends_after_it(server, store, first):
    body = f"""
        def attempt(episodes, open_steps, **arguments):
            recorder = rollbook.init(url=sys.argv[1], id="r", **arguments).recorder()
            for length in [10] * episodes + [open_steps] * bool(open_steps):
                recorder.reset(0)
                for step in range(length):
                    recorder.step(0, 0, 1.0, step == 9)
            return recorder
        recorder = attempt(5, 7)
        if {first!r} == "dropped": del recorder
        resumed = attempt(0, 0, resume_step=30)
        if {first!r} == "closed late": recorder.close()
        time.sleep(0.1)
        record(resumed, 0, 5)
    """
    code, errors = trainer(body, server.url)
    assert code == 0, errors
    run = rollbook.open(store).run("r")
    assert (run.episodes()["step"].to_pylist(), run.steps().num_rows) == ([10, 20, 30, 35], 35)


def test_a_run_ends_once_its_last_recorder_env_or_timer_is_gone(server, store):
    makers = {
        "recorder": lambda run: run.recorder(),
        "env": lambda run: run.wrap(gym.make("CartPole-v1")),
        "timer": lambda run: run.timer("t"),
        "nothing": lambda run: None,
    }
    held = {id: make(rollbook.init(url=server.url, id=id)) for id, make in makers.items()}
    held["env"].reset()
    held["env"].step(0)
    eventually(lambda: states(store).get("nothing") == "finished")
    time.sleep(1)
    assert states(store) == {"recorder": "running", "env": "running", "timer": "running", "nothing": "finished"}
    held.clear()
    gc.collect()
    eventually(lambda: set(states(store).values()) == {"finished"})
    assert read(rollbook.open(store).run("env")) == [0]
    assert eventually(lambda: globbed(store)) == [0]  # the end is in the journal a moment before the steps are Parquet


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_run_stays_open_for_as_long_as_a_worker_has_it(server, store, method):
    functions = """
        def later(run, go):
            go.wait()
            work(run, 10)
    """
    body = f"""
        state = lambda: rollbook.open(sys.argv[1]).run("r").state
        context = multiprocessing.get_context({method!r})
        go = context.Event()
        child = context.Process(target=later, args=(start(), go), daemon=True)
        child.start()
        time.sleep(2.5)
        assert state() == "running"
        go.set()
        child.join()
        while state() == "running":
            time.sleep(0.05)
    """
    code, errors = trainer(body, server.url, functions=functions)
    assert (code, states(store)) == (0, {"r": "finished"}), errors
    assert globbed(store) == list(range(20))


def test_the_runs_of_a_pools_tasks_are_finished_though_the_pool_is_terminated(server, store):
    body = "with multiprocessing.get_context('fork').Pool(2) as pool: pool.map(seed, '012')"
    code, errors = trainer(body, server.url, functions="def seed(id): start(id)")
    assert (code, states(store)) == (0, dict.fromkeys("012", "finished")), errors


def test_a_long_sweep_does_not_pile_up_threads_or_files(server, store):
    body = """
        import gc, resource, threading
        gc.disable()
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for seed in range(150):
            cycle = [start(str(seed))]
            cycle.append(cycle)
            assert threading.active_count() < 128
    """
    code, errors = trainer(body, server.url)
    assert (code, errors) == (0, "")
    assert list(states(store).values()) == ["finished"] * 150
    assert len(globbed(store)) == 1500

"""A run that nothing can record to any more ends by itself, and no other does."""

import gc
import time

import gymnasium as gym
import pytest

import rollbook
from support.counting import globbed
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
    assert globbed(store) == [0]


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

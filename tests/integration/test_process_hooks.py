"""What Rollbook changes in its process: nothing at import, and nothing with `hooks=False`."""

import signal

import pytest

import rollbook
from support.counting import globbed
from support.processes import python
from support.trainers import trainer

# The libraries that Rollbook imports have hooks of their own, so a registration counts by who makes it.
LOOK = """
import _sitebuiltins, atexit, gc, os, signal, sys, threading

calls = []

def spy(module, name):
    original = getattr(module, name)
    def call(*arguments, **keywords):
        if sys._getframe(1).f_globals["__name__"].startswith("rollbook"):
            calls.append(name)
        return original(*arguments, **keywords)
    setattr(module, name, call)

for module, name in ((atexit, "register"), (os, "register_at_fork"), (gc, "disable"), (gc, "freeze")):
    spy(module, name)

def look():
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "exits": (sys.exit, _sitebuiltins.Quitter.__call__),
        "exception hooks": (sys.excepthook, threading.excepthook),
        "collector": (gc.isenabled(), gc.get_threshold(), list(gc.callbacks)),
    }

before = look()
"""


def test_importing_changes_nothing_in_the_process():
    script = """
import rollbook, rollbook.compat.marlax, rollbook_service.local
rollbook.open, rollbook.analysis
assert (look(), calls, threading.active_count()) == (before, [], 1), calls
"""
    done = python(LOOK + script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("arguments", ["hooks=False", "mode='disabled'"])
def test_a_run_without_hooks_changes_nothing_in_the_process(url, arguments):
    script = f"""
import rollbook
with rollbook.init(url=sys.argv[1], {arguments}) as run:
    run.recorder().reset(0)
    run.save_qtable({{0: 1.0}})
    assert run.flush()
    assert (look(), calls) == (before, []), calls
"""
    done = python(LOOK + script, url)
    assert done.returncode == 0, done.stderr


def test_the_end_of_the_last_run_puts_back_all_that_can_be(store):
    script = """
import rollbook
def run_once():
    with rollbook.init(url=sys.argv[1], id="r") as run:
        run.save_qtable({0: 1.0})
        changed = [name for name, value in look().items() if value != before[name]]
        assert changed == ["signals", "exits", "exception hooks"], changed
    assert rollbook.open(sys.argv[1]).run("r").qtable().table == {0: 1.0}
    assert look() == before
    return list(calls)
assert run_once() == run_once()
assert set(calls) == {"register", "register_at_fork"}
"""
    done = python(LOOK + script, store)
    assert done.returncode == 0, done.stderr


def test_an_exit_handler_that_was_registered_before_init_can_still_record(url, store):
    body = "import atexit\natexit.register(lambda: work(run, 10))\nrun = start()"
    assert trainer(body, url) == (0, "")
    assert (rollbook.open(store).run("r").state, globbed(store)) == ("finished", list(range(20)))


def test_without_hooks_sigterm_is_left_to_the_program(server, store):
    body = "run = start(hooks=False); run.flush(); receive(signal.SIGTERM)"
    assert trainer(body, server.url)[0] == -signal.SIGTERM
    assert rollbook.open(store).run("r").state == "running"  # until it has been silent for a minute


FORK = """
    with start(hooks=False) as run:
        recorder, timer = run.recorder(), run.timer("t")
        run.flush()
        record(recorder, 10, 20)
        with timer:
            run.log({{"parent": 1}})
        if not (child := os.fork()):
            {child}
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        record(recorder, 30, 40)
"""
CHILDREN = {
    "the parent's recorder": "record(recorder, 20, 30); assert run.finish()",
    "a new recorder": "work(run, 20); assert run.finish()",
    "a summary first": "recorder.summary(); work(run, 20); assert run.finish()",
    "a timer first": "assert timer.count == 0; work(run, 20); assert run.finish()",
    "an init of its own": "own = rollbook.init(url=sys.argv[1], id='r', hooks=False); work(own, 20); own.finish()",
}


@pytest.mark.parametrize("child", CHILDREN)
def test_without_hooks_a_fork_and_its_parent_each_store_their_own_steps_once(url, store, child):
    code, errors = trainer(FORK.format(child=CHILDREN[child]), url)
    assert code == 0, errors
    run = rollbook.open(store).run("r")
    assert (run.state, run.dropped, globbed(store)) == ("finished", {}, list(range(40)))
    assert sorted(run.metrics()["name"].to_pylist()) == ["parent", "time/t/mean", "time/t/total"]


def test_without_hooks_a_fork_that_does_not_finish_is_counted_as_lost(store, command):
    code, errors = trainer(FORK.format(child="work(run, 20)").replace("False", "False, mode='offline'"), store)
    assert code == 0, errors
    command("sync", "--url", store)
    assert rollbook.open(store).run("r").dropped == {"writers lost": 1}


def test_without_hooks_an_idle_fork_does_not_keep_its_parents_spool_locked(store):
    body = """
        import subprocess
        run = start(hooks=False, mode="offline")
        run.flush()
        if not (child := os.fork()):
            time.sleep(60)
        try:
            run.finish()
            subprocess.run([sys.executable, "-m", "rollbook_service", "sync", "--url", sys.argv[1]], check=True)
            assert not os.listdir(os.environ["ROLLBOOK_SPOOL"])
        finally:
            os.kill(child, signal.SIGKILL)
    """
    code, errors = trainer(body, store)
    assert code == 0, errors
    assert globbed(store) == list(range(10))

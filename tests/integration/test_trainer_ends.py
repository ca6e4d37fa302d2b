"""Every way in which a trainer ends, and every way in which it becomes several processes."""

import signal
import subprocess
import sys
import textwrap
import threading

import pytest

import rollbook
from support.counting import globbed, read, record_steps
from support.processes import eventually

PRELUDE = """
import copy, multiprocessing, os, pickle, signal, sys, time
import rollbook

def record(recorder, first, stop):
    recorder.reset(first)
    for number in range(first, stop):
        recorder.step(number, number + 1, 1.0, False)

def work(run, first):
    record(run.recorder(), first, first + 10)

def start():
    run = rollbook.init(url=sys.argv[1], id="r")
    work(run, 0)
    return run

def exit_code_of_worker(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
    return child.exitcode

def receive(number):
    os.kill(os.getpid(), number)
    time.sleep(60)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
"""


@pytest.fixture
def trainer(tmp_path):
    """Runs a script to its end, and returns its exit code and what it wrote to the standard error."""

    def run(body, url):
        (tmp_path / "trainer.py").write_text(PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))
        ended = subprocess.run([sys.executable, "trainer.py", str(url)], capture_output=True, text=True, timeout=100)
        return ended.returncode, ended.stderr

    return run


ENDS = {
    "finish": ("start().finish()", 0, "finished"),
    "no finish": ("start()", 0, "finished"),
    "exception": ("start(); 1 / 0", 1, "failed"),
    "exception in with": ("with start(): 1 / 0", 1, "failed"),
    "finish in finally": ("run = start()\ntry: 1 / 0\nfinally: run.finish()", 1, "failed"),
    "exit 0": ("start(); sys.exit(0)", 0, "finished"),
    "exit 3": ("start(); sys.exit(3)", 3, "failed"),
    "exit 3 caught": ("start()\ntry: sys.exit(3)\nexcept SystemExit: pass", 0, "finished"),
    "ctrl-c": ("start(); receive(signal.SIGINT)", -signal.SIGINT, "failed"),
    "sigterm": ("start(); receive(signal.SIGTERM)", -signal.SIGTERM, "failed"),
    "sigterm handled": (
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)); start(); receive(signal.SIGTERM)",
        143,
        "failed",
    ),
    "sigterm survived": (
        "start(); old = signal.signal(signal.SIGTERM, lambda *a: old(*a)); signal.raise_signal(signal.SIGTERM)",
        0,
        "finished",
    ),
}


@pytest.mark.parametrize(
    ("end", "through"),
    [*((end, "grpc") for end in ENDS), *((end, "folder") for end in ("no finish", "ctrl-c", "sigterm"))],
)
def test_all_steps_are_stored_and_the_state_is_true(trainer, store, request, end, through):
    body, code, state = ENDS[end]
    exit_code, errors = trainer(body, store if through == "folder" else request.getfixturevalue("server").url)
    run = rollbook.open(store).run("r")
    assert (exit_code, run.state) == (code, state), errors
    assert "rollbook:" not in errors
    assert globbed(store) == list(range(10))
    assert run.episodes()["outcome"].to_pylist() == ["interrupted"]


def test_after_kill_9_the_next_init_recovers_the_journal_and_the_spool(trainer, store, spool):
    body = """
        from rollbook._formats.disk import Disk
        run = start()
        assert run.flush()
        write = Disk.write
        def stall_the_store(disk, fd, data):
            while threading.current_thread().name == "rollbook-send":
                time.sleep(1)
            write(disk, fd, data)
        import pathlib, threading
        Disk.write = stall_the_store
        recorder = run.recorder()
        record(recorder, 10, 20)
        spool = pathlib.Path(os.environ["ROLLBOOK_SPOOL"])
        while not any(b"last" in path.read_bytes() for path in spool.glob("*/*.seg")):
            run.log({"last": 1})
            time.sleep(0.1)
        receive(signal.SIGKILL)
    """
    assert trainer(body, store)[0] == -signal.SIGKILL
    assert (globbed(store), read(rollbook.open(store).run("r"))) == ([], list(range(10)))
    assert rollbook.init(url=store).finish()
    assert globbed(store) == list(range(20))
    assert rollbook.open(store).run("r").state == "lost"
    assert not list(spool.iterdir())


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_process_has_its_rows_stored_once(trainer, url, store, method):
    body = f"""
        context = multiprocessing.get_context({method!r})
        with start() as run:
            child = context.Process(target=work, args=(run, 10))
            child.start()
            with context.Pool(1) as pool:
                pool.starmap(work, [(run, 20), (run, 30)])
            child.join()
            assert child.exitcode == 0
            work(run, 40)
    """
    code, errors = trainer(body, url)
    assert code == 0, errors
    assert "rollbook:" not in errors
    assert globbed(store) == list(range(50))
    assert rollbook.open(store).run("r").state == "finished"


@pytest.mark.parametrize("wait", ["tasks.get", "get_behind_another_worker"])
def test_a_worker_ends_on_a_sigterm_that_does_not_interrupt_its_wait(trainer, store, wait):
    """A pool's SIGTERM can come just before the wait begins. One that another thread receives has the same effect."""
    body = f"""
        import threading
        tasks = multiprocessing.SimpleQueue()
        def get_behind_another_worker():
            threading.Thread(target=tasks.get, daemon=True).start()
            time.sleep(0.1)
            tasks.get()
        def wait(run):
            work(run, 10)
            threading.Timer(0.3, signal.raise_signal, [signal.SIGTERM]).start()
            {wait}()
        with start() as run:
            child = multiprocessing.get_context("fork").Process(target=wait, args=(run,))
            child.start()
            child.join(15)
            code = child.exitcode
            child.kill()
            assert code == -signal.SIGTERM
    """
    code, errors = trainer(body, store)
    assert code == 0, errors
    assert globbed(store) == list(range(20))


def test_a_worker_keeps_its_wakeup_descriptor_and_its_waits_and_has_its_signals_back(trainer, store):
    body = """
        import ctypes
        def look():
            with start():
                assert signal.set_wakeup_fd(-1) == -1
                assert ctypes.CDLL(None).sleep(3) == 0  # native code, which gives up at any signal
                began = time.monotonic()
                assert not multiprocessing.Event().wait(1.5)
                assert time.monotonic() - began >= 1.4
            assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL
        assert exit_code_of_worker(look) == 0
    """
    code, errors = trainer(body, store)
    assert code == 0, errors


def test_a_worker_that_takes_sigterm_for_itself_gets_no_signals_while_it_waits(trainer, store):
    body = """
        import threading
        def wait():
            with start():
                signal.signal(signal.SIGTERM, print)
                heard, told = os.pipe2(os.O_NONBLOCK)
                os.write(told, b"!")
                signal.set_wakeup_fd(told)
                tasks = multiprocessing.SimpleQueue()
                threading.Timer(2.5, tasks.put, [None]).start()
                tasks.get()
                assert os.read(heard, 100) == b"!"
        assert exit_code_of_worker(wait) == 0
    """
    code, errors = trainer(body, store)
    assert code == 0, errors


def test_a_fork_waits_for_a_call_that_is_connecting_but_not_for_ever(trainer, store):
    body = """
        import socket
        silent = socket.create_server(("127.0.0.1", 0))
        began = time.monotonic()
        run = rollbook.init(url=f"grpc://127.0.0.1:{silent.getsockname()[1]}")
        if not (child := os.fork()):
            os._exit(0)
        assert time.monotonic() - began >= 0.5
        os.waitpid(child, 0)
        run.finish(0)
    """
    code, errors = trainer(body, store)
    assert code == 0, errors


def test_a_plain_fork_goes_on_with_an_inherited_recorder_and_does_not_end_its_parent(trainer, url, store):
    body = """
        with start() as run:
            recorder = run.recorder()
            record(recorder, 10, 20)
            if not (child := os.fork()):
                record(recorder, 20, 30)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            record(recorder, 30, 40)
    """
    code, errors = trainer(body, url)
    assert code == 0, errors
    assert globbed(store) == list(range(40))


def test_a_recorder_unpickled_at_home_uses_the_runs_writer_and_a_deep_copy_of_a_recorder_records_nothing(
    trainer, server, store
):
    body = """
        run = start()
        recorder = run.recorder()
        record(pickle.loads(pickle.dumps(recorder)), 10, 20)
        record(copy.deepcopy(recorder), 100, 110)
        work(copy.deepcopy(run), 20)
    """
    assert trainer(body, server.url)[0] == 0
    assert globbed(store) == list(range(30))
    assert len(set(globbed(store, column="writer"))) == 1


def test_many_writers_make_one_run_that_is_running_until_the_last_ends(url, store):
    last = rollbook.init(url=url, id="r")
    assert last.flush()

    def work(first):
        with rollbook.init(url=url, id="r") as run:
            record_steps(run.recorder(), first, first + 10)

    threads = [threading.Thread(target=work, args=(first,)) for first in range(0, 120, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [run.state for run in rollbook.open(url).runs()] == ["running"]
    assert last.finish()
    assert [run.state for run in rollbook.open(url).runs()] == ["finished"]
    assert globbed(store) == list(range(120))


def test_an_idle_loop_has_its_steps_stored_without_a_flush(url, store):
    with rollbook.init(url=url, id="r") as run:
        record_steps(recorder := run.recorder(), 0, 5)
        eventually(lambda: [read(found) for found in rollbook.open(url).runs()] == [list(range(5))])
        recorder.close()


def test_recording_after_finish_warns_once_and_changes_nothing(store):
    run = rollbook.init(url=store)
    recorder = run.recorder()
    record_steps(recorder, 0, 5)
    assert run.finish()
    with pytest.warns(rollbook.RollbookWarning, match="after the run had finished") as caught:
        record_steps(recorder, 5, 10)
        run.log({"n": 1})
        run.save_qtable({0: 1.0})
    assert len(caught) == 1
    assert run.flush()
    assert run.finish()
    assert globbed(store) == list(range(5))

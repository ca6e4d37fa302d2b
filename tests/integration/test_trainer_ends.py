"""Every way in which a trainer ends, and every way in which it becomes several processes."""

import signal
import subprocess
import sys
import threading
import time

import pytest

import rollbook
from support.counting import globbed, read, record_steps
from support.processes import eventually
from support.trainers import trainer, trainer_command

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
def test_all_steps_are_stored_and_the_state_is_true(store, request, end, through):
    body, code, state = ENDS[end]
    exit_code, errors = trainer(body, store if through == "folder" else request.getfixturevalue("server").url)
    run = rollbook.open(store).run("r")
    assert (exit_code, run.state) == (code, state), errors
    assert "rollbook:" not in errors
    assert globbed(store) == list(range(10))
    assert run.episodes()["outcome"].to_pylist() == ["interrupted"]


MAIN = "def main():\n    run = start()\n    {}\n"
EXITS = {
    "main returns 1": (MAIN.format("return 1") + "sys.exit(main())", 1, "exited"),
    "main returns 1 to a variable": (MAIN.format("return 1") + "code = main(); sys.exit(code)", 1, "failed"),
    "main returns 1 before a slow finally": (
        MAIN.format("return 1") + "try: sys.exit(main())\nfinally: time.sleep(2.5)",
        1,
        "exited",
    ),
    "main returns": (MAIN.format("return 1") + "main()", 0, "finished"),
    "main raises": (MAIN.format("1 / 0") + "main()", 1, "failed"),
    "main raises SystemExit": (MAIN.format("raise SystemExit(1)") + "main()", 1, "exited"),
    "a generator holds the run": (MAIN.format("yield") + "for _ in main(): 1 / 0", 1, "failed"),
    "SystemExit": ("run = start(); raise SystemExit(1)", 1, "exited"),
    "SystemExit with no number in with": ("with start(): raise SystemExit('')", 1, "failed"),
    "from sys import exit": ("from sys import exit\nrun = start(); exit(1)", 1, "exited"),
    "exit(1)": ("run = start(); exit(1)", 1, "failed"),
    "quit() through finally": ("run = start()\ntry: quit()\nfinally: time.sleep(0)", 0, "finished"),
    "exit 0 turned into 1": (
        MAIN.format("try: sys.exit(0)\n    except SystemExit: raise SystemExit(1)") + "main()",
        1,
        "exited",
    ),
    "argparse": ("import argparse\nrun = start(); argparse.ArgumentParser().parse_args(['-x'])", 2, "failed"),
    "click succeeds": ("import click\n@click.command()\n" + MAIN.format("pass") + "main([])", 0, "finished"),
    "click fails": (
        "import click\n@click.command()\n" + MAIN.format("raise click.ClickException('no')") + "main([])",
        1,
        "failed",
    ),
    "finish at exit": ("import atexit\natexit.register(start().finish); raise SystemExit(1)", 1, "exited"),
    "finish at exit after an exception": ("import atexit\natexit.register(start().finish); 1 / 0", 1, "failed"),
    "finish in a destructor": (
        "class Logger:\n    def __del__(self): self.run.finish()\n"
        + MAIN.format("logger = Logger(); logger.run = run; sys.exit(1)")
        + "main()",
        1,
        "failed",
    ),
}


def logged_run(store, id="r"):
    """The state of a run and its actions."""
    run = rollbook.open(store).run(id)
    return run.state, read(run)


@pytest.mark.parametrize("exit", EXITS)
def test_only_a_program_that_ends_well_reads_finished(server, store, exit):
    body, code, state = EXITS[exit]
    exit_code, errors = trainer(body, server.url)
    assert (exit_code, *logged_run(store)) == (code, state, list(range(10))), errors
    assert "rollbook:" not in errors and "Exception ignored" not in errors


@pytest.mark.parametrize(("last", "state"), [("pass", "finished"), ("raise SystemExit(1)", "exited")])
def test_a_module_that_is_run_by_name_ends_as_a_script_does(server, store, last, state):
    trainer(f"run = start(); {last}", server.url, launch=("-m", "trainer"))
    assert logged_run(store)[0] == state


def test_the_code_that_an_absl_main_returns_is_not_taken_for_success(require_module, server, store):
    require_module("absl")
    assert trainer("from absl import app\napp.run(lambda _: start() and 1)", server.url)[0] == 1
    assert logged_run(store)[0] == "exited"


@pytest.mark.parametrize(("last", "state"), [("", "finished"), ("exit(1)", "failed")])
def test_a_mistake_at_a_prompt_is_not_how_the_run_ends(server, store, last, state):
    typed = f"import rollbook\nrun = rollbook.init(url={server.url!r}, id='r')\n1 / 0\n{last}\n"
    subprocess.run([sys.executable, "-i"], input=typed, capture_output=True, text=True, timeout=100)
    assert rollbook.open(store).run("r").state == state


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_calls_init_ends_its_run_by_its_own_exit_code(server, store, method):
    functions = """
        def job(last):
            run = start(last)
            exec(last)
    """
    ends = {"pass": "finished", "raise SystemExit": "finished", "raise SystemExit(1)": "failed", "1 / 0": "failed"}
    body = f"""
        jobs = [multiprocessing.get_context({method!r}).Process(target=job, args=(last,)) for last in {list(ends)}]
        for child in jobs:
            child.start()
    """
    assert trainer(body, server.url, functions=functions)[0] == 0
    assert {run.id: run.state for run in rollbook.open(store).runs()} == ends


def test_sigterm_ends_a_trainer_that_is_its_containers_first_process(require_program, server, store):
    contained = [require_program("unshare"), "--pid", "--fork", "--kill-child"]
    if subprocess.run([*contained, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a PID namespace")
    command = trainer_command("run = start(); assert os.getpid() == 1; receive(signal.SIGTERM)", server.url)
    assert subprocess.run([*contained, *command], timeout=50).returncode == 128 + signal.SIGTERM
    assert logged_run(store) == ("failed", list(range(10)))


INTERRUPTED = {
    "with": "with start(): wait()",
    "finish in finally": "run = start()\ntry: wait()\nfinally: run.flush(); run.finish()",
    "at exit": "run = start(); wait()",
    "an exit of its own": "run = start()\ntry: wait()\nexcept KeyboardInterrupt: sys.exit(130)",
}


def test_one_ctrl_c_does_not_wait_for_a_frozen_server_and_leaves_the_rest_in_the_spool(serve, store, command):
    server = serve()
    server.process.send_signal(signal.SIGSTOP)
    functions = "def wait(): print(flush=True); time.sleep(60)"
    children = []
    for name, body in INTERRUPTED.items():
        started = trainer_command(body.replace("start()", f"start({name!r})"), server.url, functions=functions)
        children.append(subprocess.Popen(started, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        children[-1].stdout.readline()
    began = time.monotonic()
    for child in children:
        child.send_signal(signal.SIGINT)
    assert all("safe in the spool" in child.communicate(timeout=100)[1] for child in children)
    assert time.monotonic() - began < 5
    server.process.send_signal(signal.SIGCONT)
    assert command("sync", "--url", server.url)[0] == 0
    assert [logged_run(store, name) for name in INTERRUPTED] == [("failed", list(range(10)))] * len(INTERRUPTED)


def test_after_kill_9_the_next_init_recovers_the_journal_and_the_spool(store, spool):
    body = """
        from rollbook._log.disk import Disk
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
def test_every_process_has_its_rows_stored_once(url, store, method):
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
def test_a_worker_ends_on_a_sigterm_that_does_not_interrupt_its_wait(store, wait):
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


def test_a_worker_keeps_its_wakeup_descriptor_and_its_waits_and_has_its_signals_back(store):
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


def test_a_worker_that_takes_sigterm_for_itself_gets_no_signals_while_it_waits(store):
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


def test_a_fork_waits_for_a_call_that_is_connecting_but_not_for_ever(store):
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


def test_a_plain_fork_goes_on_with_an_inherited_recorder_and_does_not_end_its_parent(url, store):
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


def test_a_recorder_unpickled_at_home_uses_the_runs_writer_and_a_deep_copy_of_a_recorder_records_nothing(server, store):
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

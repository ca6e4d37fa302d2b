"""Small training scripts, run as processes to their end."""

import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = """
import copy, multiprocessing.pool, os, pickle, signal, sys, time
import rollbook

def record(recorder, first, stop):
    recorder.reset(first)
    for number in range(first, stop):
        recorder.step(number, number + 1, 1.0, False)

def work(run, first):
    record(run.recorder(), first, first + 10)

def start(id="r", **arguments):
    run = rollbook.init(url=sys.argv[1], id=id, **arguments)
    work(run, 0)
    return run

def exit_code_of_worker(target, *arguments, method="fork"):
    child = multiprocessing.get_context(method).Process(target=target, args=arguments)
    child.start()
    child.join()
    return child.exitcode

def receive(number):
    os.kill(os.getpid(), number)
    time.sleep(60)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
"""


def trainer_command(body, url, *, functions="", launch=("trainer.py",)):
    """Write `trainer.py` in the working directory, with `body` as its main block, and return the command for it."""
    prelude = PRELUDE.replace("if __name__", f"{textwrap.dedent(functions)}\nif __name__")
    Path("trainer.py").write_text(prelude + textwrap.indent(textwrap.dedent(body), "    "))
    return [sys.executable, *launch, str(url)]


def trainer(body, url, **options):
    """Run a script to its end, and return its exit code and what it wrote to the standard error."""
    ended = subprocess.run(trainer_command(body, url, **options), capture_output=True, text=True, timeout=100)
    return ended.returncode, ended.stderr

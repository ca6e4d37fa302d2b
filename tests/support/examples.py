"""Runs a file of examples/ as a user would, in the working directory."""

import os
import subprocess
import sys
from pathlib import Path

import rollbook


def run_example(name):
    """What it printed, and the run that it stored."""
    path = Path(__file__).parents[2] / "examples" / name
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # the threads of torch crawl on a busy machine
    done = subprocess.run([sys.executable, path], env=environment, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0 and "rollbook:" not in done.stderr, done.stderr
    (run,) = rollbook.open().runs()
    assert (run.state, run.dropped) == ("finished", {})
    return done.stdout, run

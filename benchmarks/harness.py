"""What the benchmarks share: results, side-by-side timing, and a real server."""

import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAIRS = 15


def result(name, value, unit="", *, at_most=None, at_least=None, note=""):
    """One line of the table."""
    target, met = "", None
    if at_most is not None:
        target, met = f"at most {at_most:g}", bool(value <= at_most)
    if at_least is not None:
        target, met = f"at least {at_least:g}", bool(value >= at_least)
    return {"name": name, "value": float(value), "unit": unit, "target": target, "met": met, "note": note}


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def alternate(first, second, quick):
    """Both functions' results, from pairs of calls that take turns to go first, after one pair to warm up."""
    pairs = []
    for number in range(2 if quick else PAIRS + 1):
        if number % 2:
            pairs.append((first(), second()))
        else:
            pairs.append((second(), first())[::-1])
    return pairs[1:]


def ratio(name, pairs, **target):
    """The median of `first / second` over timed `pairs`, with its range."""
    ratios = [first / second for first, second in pairs]
    times = " over ".join(f"{statistics.median(side):.3g} s" for side in zip(*pairs, strict=True))
    note = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(pairs)} pairs; {times}"
    return result(name, statistics.median(ratios), "times", note=note, **target)


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="rollbook-bench-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def server(store, *arguments):
    """`rollbook serve` as a process on free loopback ports. It has a `url`."""
    command = [sys.executable, "-m", "rollbook_service", "serve", "--store", store, "--port", 0, "--http-port", 0]
    with subprocess.Popen(list(map(str, [*command, *arguments])), stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = re.search(r"grpc://\S+:\d+", process.stdout.readline())[0]
            yield process
        finally:
            process.terminate()


def check_rows(store, run_id, expected):
    """A fast recorder that loses steps is worth nothing, so each timed run is counted, from its files alone."""
    import pyarrow.parquet as pq

    found = sum(pq.read_metadata(path).num_rows for path in store.glob(f"*/steps/{run_id}/*/*.parquet"))
    if found != expected:
        raise SystemExit(f"run {run_id} stored {found:,} steps of {expected:,}")

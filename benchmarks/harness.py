"""What the benchmarks share: results, side-by-side timing, and a real server."""

import contextlib
import math
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PAIRS = 15
CLOSE_PAIRS = 31  # for a ratio that is near its bound: a shared host may be half as fast for seconds on end


class Unavailable(Exception):
    """A benchmark cannot run on this machine, through no fault of Rollbook's."""


def result(name, value, unit="", *, at_most=None, at_least=None, stretch=None, note=""):
    """One line of the table. `at_most` or `at_least` must hold; `stretch` is a further bound on the same side."""
    must, side = (at_most, "at most") if at_least is None else (at_least, "at least")

    def judged(bound):
        if bound is None:
            return None
        return {"side": side, "bound": bound, "met": bool(value <= bound if at_least is None else value >= bound)}

    row = {"name": name, "value": float(value), "unit": unit, "note": note}
    return row | {"must": judged(must), "stretch": judged(stretch)}


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def alternate(first, second, quick, count=PAIRS):
    """Both functions' results, from pairs of calls that take turns to go first, after one pair to warm up."""
    pairs = []
    for number in range(2 if quick else count + 1):
        if number % 2:
            pairs.append((first(), second()))
        else:
            pairs.append((second(), first())[::-1])
    return pairs[1:]


def at_once(function, *arguments):
    """As `map`, on a thread for each core. For processes whose memory is wanted, and not their time."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(function, *arguments))


def ratio(name, pairs, *, unit="times", note="", **target):
    """The median of `first / second` over timed `pairs`, with its range. The `unit` may be "%"."""
    ratios = [first / second * (100 if unit == "%" else 1) for first, second in pairs]
    times = " over ".join(duration(statistics.median(side)) for side in zip(*pairs, strict=True))
    note = "; ".join(filter(None, (f"{spread(ratios)} pairs", times, note)))
    return result(name, statistics.median(ratios), unit, note=note, **target)


def spread(values):
    return f"{figure(min(values))} to {figure(max(values))} in {len(values)}"


def figure(value):
    """Three significant digits, and no exponent."""
    if abs(value) >= 100 or not value or not math.isfinite(value):
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 0.1 else ("ms", 1e3) if seconds >= 1e-4 else ("µs", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def peak_mib(pid="self"):
    """The most memory that a process has had resident."""
    try:  # on Linux, ru_maxrss starts from the parent's size
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    except FileNotFoundError:
        if pid != "self":
            raise Unavailable("another process's peak memory is read from /proc, which is not here") from None
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def cpu_of(pid):
    """The seconds of CPU time that a process has taken. NaN where there is no /proc."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except FileNotFoundError:
        return math.nan
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="rollbook-bench-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def server(store, *arguments):
    """`rollbook serve` as a process on free loopback ports. It has a `url` and an `http_url`."""
    command = [sys.executable, "-m", "rollbook_service", "serve", "--store", store, "--port", 0, "--http-port", 0]
    with subprocess.Popen(list(map(str, [*command, *arguments])), stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (found := re.search(r"(grpc://\S+:\d+).*?(http://\S+:\d+)", process.stdout.readline())):
                raise SystemExit("the server did not start")
            process.url, process.http_url = found.groups()
            yield process
        finally:
            process.terminate()


def check_rows(store, run_id, expected):
    """A fast recorder that loses steps is worth nothing, so each timed run is counted, from its files alone."""
    import pyarrow.parquet as pq

    found = sum(pq.read_metadata(path).num_rows for path in store.glob(f"*/steps/{run_id}/*/*.parquet"))
    if found != expected:
        raise SystemExit(f"run {run_id} stored {found:,} steps of {expected:,}")

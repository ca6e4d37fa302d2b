"""Runs the benchmarks, and prints one table. docs/benchmarks.md says what each one measures.

A benchmark is a module whose `measure(quick)` returns or yields `harness.result`s. Each runs in a process of its own,
so that none inherits another's heap, and one that fails costs no other its results.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing.connection
import os
import platform
import sys
import tempfile
import time
import traceback
from pathlib import Path

from harness import Unavailable, figure
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

BENCHMARKS = (
    "overhead",
    "render",
    "attach",
    "ingest",
    "peers",
    "latency",
    "startup",
    "lookup",
    "transitions",
    "catalog",
    "long_runs",
    "writers",
    "budget",
    "distance",
    "growth",
    "memory",
    "qtables",
    "checkpoints",
    "tracer",
    "analysis",
    "curves",
    "outage",
    "chaos",
)
COMPILED = ("_columns._copies", "_capture._buffer")  # which they use, whatever ROLLBOOK_PURE_PYTHON is here
ROOT = Path(__file__).resolve().parents[1]


def work(name, quick, pipe):
    """In the benchmark's own process: send each result as it comes, and then how it ended."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(ROLLBOOK_SPOOL=f"{folder}/spool", ROLLBOOK_CACHE=f"{folder}/cache")
            for row in importlib.import_module(name).measure(quick):
                pipe.send(row)
        pipe.send(("done", ""))
    except Unavailable as error:
        pipe.send(("unavailable", str(error)))
    except ModuleNotFoundError as error:
        pipe.send(("unavailable", f"{error.name} is not installed; install it with: make install-all"))
    except SystemExit as error:  # a benchmark's own check
        pipe.send(("failed", str(error)))
    except Exception as error:
        traceback.print_exc()
        pipe.send(("failed", f"{type(error).__name__}: {error}"))
    except KeyboardInterrupt:
        pass


class Report:
    """The results so far. Each change is printed and saved at once."""

    def __init__(self, path, names, quick):
        self.path, self.quick = path, quick
        is_compiled = all(importlib.util.find_spec(f"rollbook.{name}") for name in COMPILED)
        self.machine = (
            f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}, "
            f"{'with' if is_compiled else 'WITHOUT'} the compiled capture"
        )
        self.outcomes = {name: {"state": "unfinished", "reason": ""} for name in names}
        self.results = []
        path.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    def add(self, name, row):
        self.results.append({"benchmark": name} | row)
        print(f"{name}: {row['name']}: {amount(row)}", row["note"] and f"({row['note']})", file=sys.stderr)
        self._save()

    def end(self, name, state, reason, seconds):
        self.outcomes[name] = {"state": state, "reason": reason, "seconds": round(seconds, 1)}
        print(f"{name}: {state} after {seconds:.0f} s{reason and ': '}{reason}", file=sys.stderr)
        self._save()

    def _save(self):
        saved = {"machine": self.machine, "quick": self.quick, "benchmarks": self.outcomes, "results": self.results}
        self.path.write_text(json.dumps(saved, indent=1) + "\n")


def run(report):
    """One benchmark at a time. A quick run times nothing, so it takes one for each core, from the slow end."""
    context, waiting, running = multiprocessing.get_context("spawn"), list(report.outcomes), {}
    while waiting or running:
        while waiting and len(running) < ((os.cpu_count() or 1) if report.quick else 1):
            name, (ours, theirs) = waiting.pop(-1 if report.quick else 0), context.Pipe(duplex=False)
            print(f"{name}: measuring", file=sys.stderr)
            process = context.Process(target=work, args=(name, report.quick, theirs))
            process.start()
            theirs.close()
            running[ours] = name, process, time.monotonic()
        for pipe in multiprocessing.connection.wait(running):
            name, process, began = running[pipe]
            try:
                message = pipe.recv()
            except EOFError:
                message = None
            if isinstance(message, dict):
                report.add(name, message)
            else:
                process.join()
                state, reason = message or ("failed", f"its process ended with status {process.exitcode}")
                report.end(name, state, reason, time.monotonic() - began)
                del running[pipe]


def amount(row):
    value = f"{row['value']:,.0f}" if row["value"].is_integer() else figure(row["value"])
    return f"{value} {row['unit']}".strip()


def verdict(target, quick, missed, style):
    if target is None:
        return Text()
    bound = Text(f"{'≤' if target['side'] == 'at most' else '≥'} {target['bound']:,g}")
    return bound if quick else bound.append(*((" met", "green") if target["met"] else (f" {missed}", style)))


def table(report):
    figures = (Column(name, no_wrap=True) for name in ("value", "must", "stretch"))
    title = report.machine + ("; a quick run, whose figures mean nothing" if report.quick else "")
    rows = Table("measure", *figures, "note", title=Text(title), box=box.SIMPLE_HEAD)
    for name, outcome in report.outcomes.items():
        for row in (row for row in report.results if row["benchmark"] == name):
            must = verdict(row["must"], report.quick, "MISSED", "bold red")
            stretch = verdict(row["stretch"], report.quick, "not met", "yellow")
            rows.add_row(Text(row["name"]), Text(amount(row)), must, stretch, Text(row["note"], "dim"))
        if outcome["state"] != "done":
            rows.add_row(name, Text(outcome["state"].upper(), "bold red"), "", "", Text(outcome["reason"]))
        rows.add_section()
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="leave that one out")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks that they run, and measures nothing")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="where the results go; by default build/bench/<time>.json"
    )
    arguments = parser.parse_args()
    if unknown := {*arguments.names, *arguments.skip} - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")

    path = arguments.json or ROOT / "build" / "bench" / time.strftime("%Y-%m-%d-%H%M%S.json")
    names = [name for name in arguments.names or BENCHMARKS if name not in arguments.skip]
    try:
        report = Report(path, names, arguments.quick)
    except OSError as error:
        parser.error(f"cannot write {path}: {error.strerror}; choose another --json")
    for name in [name for name in os.environ if name.startswith("ROLLBOOK_")]:
        del os.environ[name]
    os.environ["ROLLBOOK_QUIET"] = "1"
    with contextlib.suppress(KeyboardInterrupt):  # what was measured until then is still shown
        run(report)

    Console(width=None if sys.stdout.isatty() else 220).print(table(report))
    print(f"The results are in {path}")
    sys.exit(any(outcome["state"] in ("failed", "unfinished") for outcome in report.outcomes.values()))


if __name__ == "__main__":
    main()

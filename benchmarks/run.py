"""Runs the benchmarks, and prints one table. docs/benchmarks.md says what each one measures.

A benchmark is a module whose `measure(quick)` returns or yields `harness.result`s. Each runs in a process of its own,
so that none inherits another's heap, and one that fails costs no other its results.
"""

import argparse
import importlib
import json
import multiprocessing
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
    "ingest",
    "peers",
    "latency",
    "startup",
    "lookup",
    "writers",
    "memory",
    "qtables",
    "tracer",
    "analysis",
    "outage",
    "chaos",
)
ROOT = Path(__file__).resolve().parents[1]


def work(name, quick, pipe):
    """In the benchmark's own process: send each result as it comes, and then how it ended."""
    try:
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


def run(name, quick, on_result):
    """Returns the benchmark's state, and the reason if that is not "done"."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(name, quick, theirs))
    process.start()
    theirs.close()
    try:
        while isinstance(message := ours.recv(), dict):
            on_result(message)
        return message
    except EOFError:
        process.join()
        return "failed", f"its process ended with status {process.exitcode}"
    except KeyboardInterrupt:
        return "interrupted", "by Ctrl-C"
    finally:
        process.join()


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
    title = report["machine"] + ("; a quick run, whose figures mean nothing" if report["quick"] else "")
    rows = Table("measure", *figures, "note", title=Text(title), box=box.SIMPLE_HEAD)
    for name, outcome in report["benchmarks"].items():
        for row in (row for row in report["results"] if row["benchmark"] == name):
            must = verdict(row["must"], report["quick"], "MISSED", "bold red")
            stretch = verdict(row["stretch"], report["quick"], "not met", "yellow")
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
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"
    report = {"machine": machine, "quick": arguments.quick, "benchmarks": {}, "results": []}

    def save():
        path.write_text(json.dumps(report, indent=1) + "\n")

    def add(row):
        report["results"].append({"benchmark": name} | row)
        print(f"  {row['name']}: {amount(row)}", f"({row['note']})" if row["note"] else "", file=sys.stderr)
        save()

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save()
    except OSError as error:
        parser.error(f"cannot write {path}: {error.strerror}; choose another --json")
    for name in [name for name in os.environ if name.startswith("ROLLBOOK_")]:
        del os.environ[name]
    for name in dict.fromkeys(name for name in arguments.names or BENCHMARKS if name not in arguments.skip):
        print(f"measuring {name}", file=sys.stderr)
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as os.environ["ROLLBOOK_SPOOL"]:
            state, reason = run(name, arguments.quick, add)
        report["benchmarks"][name] = {"state": state, "reason": reason, "seconds": round(time.monotonic() - began, 1)}
        print(f"  {state} after {time.monotonic() - began:.0f} s{reason and ': '}{reason}", file=sys.stderr)
        save()
        if state == "interrupted":
            break

    Console(width=None if sys.stdout.isatty() else 220).print(table(report))
    print(f"The results are in {path}")
    sys.exit(any(outcome["state"] in ("failed", "interrupted") for outcome in report["benchmarks"].values()))


if __name__ == "__main__":
    main()

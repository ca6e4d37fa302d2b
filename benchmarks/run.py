"""Runs the benchmarks, and prints one table. docs/benchmarks.md says what each one measures."""

import argparse
import importlib
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

BENCHMARKS = ("overhead", "ingest", "memory", "qtables", "tracer", "analysis", "outage", "chaos")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks that they run, and measures nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")

    for name in [name for name in os.environ if name.startswith("ROLLBOOK_")]:
        del os.environ[name]
    results = []
    with tempfile.TemporaryDirectory() as os.environ["ROLLBOOK_SPOOL"]:
        for name in arguments.names or BENCHMARKS:
            print(f"measuring {name}", file=sys.stderr)
            results += importlib.import_module(name).measure(arguments.quick)

    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"
    table = Table("measure", "value", "target", "", "note", title=machine)
    for row in results:
        verdict = "" if arguments.quick else {True: "met", False: "MISSED", None: ""}[row["met"]]
        table.add_row(
            *map(Text, (row["name"], f"{row['value']:.3g} {row['unit']}", row["target"], verdict, row["note"]))
        )
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()

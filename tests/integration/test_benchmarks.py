"""The benchmarks run, and their own counts of what was stored hold. Their figures mean nothing at this size."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.timeout(600)


def quick_run(*arguments, folder=BENCHMARKS):
    """The process, and the report that it saved."""
    command = [sys.executable, folder / "run.py", "--quick", "--json", "out.json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    return done, json.loads(Path("out.json").read_text())


def skip_outside_ci_if_unavailable(report):
    reasons = [outcome["reason"] for outcome in report["benchmarks"].values() if outcome["state"] == "unavailable"]
    if reasons and os.environ.get("CI") != "true":
        pytest.skip("; ".join(reasons))
    assert not reasons


def test_every_benchmark_runs_in_its_quick_form():
    done, report = quick_run("--skip", "peers")
    assert done.returncode == 0, done.stderr
    skip_outside_ci_if_unavailable(report)
    assert {result["benchmark"] for result in report["results"]} == set(report["benchmarks"]) != set()
    assert all(math.isfinite(result["value"]) for result in report["results"])


@pytest.mark.package_index
def test_each_peer_keeps_the_steps_that_were_played():
    done, report = quick_run("peers")
    assert done.returncode == 0, done.stderr
    skip_outside_ci_if_unavailable(report)
    sizes = {result["name"].rpartition(": ")[2] for result in report["results"] if result["unit"] == "bytes"}
    assert sizes >= {"Rollbook through gRPC", "Rerun", "EnvLogger", "Minari"}
    assert sum(result["must"] is not None for result in report["results"]) == 1


def test_a_benchmark_that_fails_or_cannot_run_costs_no_results(tmp_path):
    for name in ("run.py", "harness.py"):
        (tmp_path / name).write_text((BENCHMARKS / name).read_text())
    endings = {
        "overhead": "raise SystemExit('3 steps [are] missing')",
        "ingest": "import os; os._exit(7)",
        "lookup": "import a_library_that_is_missing",
        "writers": "yield result('rate', 0.5, at_least=0.4, stretch=0.8)",
    }
    for name, ending in endings.items():
        first = f"yield result('{name} began', 2, at_most=1)"
        (tmp_path / f"{name}.py").write_text(f"from harness import result\ndef measure(quick):\n {first}\n {ending}\n")

    done, report = quick_run(*endings, folder=tmp_path)

    assert done.returncode == 1
    assert [outcome["state"] for outcome in report["benchmarks"].values()] == [
        "failed",
        "failed",
        "unavailable",
        "done",
    ]
    results = {result["name"]: result for result in report["results"]}
    met = {name: result["must"]["met"] for name, result in results.items()}
    assert met == {f"{name} began": False for name in endings} | {"rate": True}
    assert results["rate"]["stretch"] == {"side": "at least", "bound": 0.8, "met": False}
    for shown in ("3 steps [are] missing", "status 7", "a_library_that_is_missing is not installed", "writers began"):
        assert shown in done.stdout

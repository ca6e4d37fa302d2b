"""The benchmarks run, and their own counts of what was stored hold. Their figures mean nothing at this size."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "benchmarks" / "run.py"


@pytest.mark.timeout(600)
def test_every_benchmark_runs_in_its_quick_form(tmp_path):
    done = subprocess.run([sys.executable, RUN, "--quick", "--json", "out.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert len(results) >= done.stderr.count("measuring ") > 0
    assert all(math.isfinite(result["value"]) for result in results)

"""The three lines of docs/trainers/cleanrl.md, in a script laid out as CleanRL's are."""

import os
import re

from support.docs import ROOT
from support.event_files import metrics_of
from support.examples import run_example
from support.processes import python


def test_three_lines_record_the_scripts_own_scores_and_change_no_result(require_module):
    require_module("torch.utils.tensorboard")
    lines = (ROOT / "examples/cleanrl_style.py").read_text().splitlines()
    added = [line.removesuffix("  # added") for line in lines if line.endswith("  # added")]
    assert added == re.findall(r"^\+(.*)", (ROOT / "docs/trainers/cleanrl.md").read_text(), re.MULTILINE)

    printed, run = run_example("cleanrl_style.py")
    own = [(int(step), float(score)) for step, score in re.findall(r"global_step=(\d+), episodic_return=(.*)", printed)]
    episodes = run.episodes(outcome=["terminated", "truncated"]).to_pylist()
    assert len(own) > 10 and sorted((row["step"], row["raw_reward"]) for row in episodes) == sorted(own)
    assert any(row["total_reward"] != row["raw_reward"] for row in episodes)
    logged = metrics_of(run)
    assert sorted(logged["charts/episodic_return"]) == sorted(own)
    assert [step for step, _ in logged["losses/value_loss"]] == list(range(32, 2049, 32))
    assert run.steps().num_rows == max(run.episodes()["step"].to_pylist()) == 2048
    assert (run.group, run.config["seed"]) == ("a2c", 1)

    bare = "\n".join(line for line in lines if not line.endswith("  # added"))
    assert python(bare, env=os.environ | {"OMP_NUM_THREADS": "1"}).stdout == printed

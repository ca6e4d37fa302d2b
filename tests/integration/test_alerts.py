"""`promtool test rules` fires and clears each alert, and raises no other.

A story about runs is played to the service's own `Monitor`, so the rules meet the series that a server would give.
"""

import json
import math
import random
import re
import subprocess
from collections import defaultdict

import pytest
from prometheus_client import CollectorRegistry

from rollbook._protocol.batches import decode_batch
from rollbook.v1 import service_pb2
from rollbook_service.server.monitoring import MOST_RUNS, Monitor
from support import raw_client as raw
from support.chart import CHART, ROOT
from support.episode_rows import many_episodes

RULES = CHART / "files" / "alerts.yaml"
ALERTS = re.findall(r"- alert: Rollbook(\w+)", RULES.read_text())
MINUTES = 100  # of each story, with a scrape and an evaluation in each
STEPS = raw.steps()


class Replica:
    def __init__(self):
        self.seconds = 0
        self.restart()

    def restart(self):
        self.monitor = Monitor(CollectorRegistry(), lambda: self.seconds)

    def hear(self, writer="w1", parent="", run="r1", scores=(), steps=(STEPS,), **status):
        batch = service_pb2.Batch(steps=steps, episodes=[many_episodes(scores)] if scores else [], status=status)
        self.monitor.stored(raw.writer(writer, run=run, parent=parent), batch.status, list(decode_batch(batch)))


def played(story):
    """The series of two replicas, when `story(minute, first, second)` is called before each scrape."""
    replicas, values = [Replica(), Replica()], defaultdict(dict)
    for minute in range(MINUTES + 1):
        for replica in replicas:
            replica.seconds = 60 * minute
        story(minute, *replicas)
        for number, replica in enumerate(replicas):
            for sample in (sample for family in replica.monitor.collect() for sample in family.samples):
                labels = "".join(f',{name}="{value}"' for name, value in sample.labels.items())
                values[f'{sample.name}{{job="rollbook",instance="{number}"{labels}}}'][minute] = sample.value
    return {
        series: " ".join(f"{known[minute]:f}" if minute in known else "stale" for minute in range(MINUTES + 1))
        for series, known in values.items()
    }


def killed(minute, first, second):
    if minute <= 10:
        first.hear()


def cut_off_for_a_while(minute, first, second):
    if not 10 < minute < 30:
        first.hear()


def killed_and_resumed_on_another_replica(minute, first, second):
    killed(minute, first, second)
    if 20 <= minute <= 30:
        second.hear("w2", end="END_FINISHED" if minute == 30 else None)


def killed_and_found_by_sync(minute, first, second):
    killed(minute, first, second)
    if minute == 20:
        first.hear(end="END_LOST")


def finishes_and_kills_its_workers(minute, first, second):
    if minute <= 10:
        first.hear("w2", parent="w1")
        second.hear("w3", parent="w1")
        first.hear(end="END_FINISHED" if minute == 10 else None)


def hangs(minute, first, second):
    first.hear(steps=[] if 10 < minute < 60 else [STEPS])


def never_steps(minute, first, second):
    first.hear(steps=[])


def steps_on_one_replica_and_waits_on_the_other(minute, first, second):
    first.hear(steps=[STEPS] * (minute == 0))
    second.hear("w2", parent="w1")


def diverges_and_dies_between_scrapes(minute, first, second):
    if minute == 10:
        first.hear(steps=[raw.steps([math.nan])], end="END_FAILED")


def is_preempted_and_resumed(minute, first, second):
    if minute <= 10:
        first.hear(end="END_FAILED" if minute == 10 else None)
    elif 13 <= minute <= 15:
        second.hear("w2", end="END_FINISHED" if minute == 15 else None)


def drops_steps_before_the_server_restarts(minute, first, second):
    if minute == 50:
        first.restart()
    first.hear(dropped={"steps (spool full)": 100 * min(max(minute - 9, 0), 5)}, episodes=minute)


def scores(level, spread=0.0):
    """20 episodes a minute on each replica, whose scores are normal about `level(minute)`."""
    generator = random.Random(0)

    def story(minute, first, second):
        for writer, replica in (("w1", first), ("w2", second)):
            replica.hear(writer, steps=[], scores=[generator.gauss(level(minute), spread) for _ in range(20)])

    return story


def learns(start, best, then):
    """It reaches its best in minute 20, and is at `then` from minute 40 to 70."""
    return lambda minute: then if 40 <= minute < 70 else start + (best - start) * min(minute / 20, 1)


def collapses_while_the_server_restarts(minute, first, second):
    if minute == 40:
        first.restart()
    first.hear(scores=[learns(20, 500, 20)(minute)] * 20)


def rarely_scores(minute, first, second):
    generator = random.Random(minute)
    first.hear(scores=[float(generator.random() < 0.02) for _ in range(5)])


def of_a_replica(**series):
    return {f'rollbook_{name}{{job="rollbook",instance="0"}}': values for name, values in series.items()}


def batches(result, values):
    return {f'rollbook_batches_total{{job="rollbook",instance="0",result="{result}"}}': values}


def unforwarded(journal, instance, values):
    return {f'rollbook_forward_failures_total{{job="rollbook",instance="{instance}",journal="{journal}"}}': values}


def disk(free):
    return of_a_replica(disk_free_bytes=free, disk_size_bytes="1000x100")


def live_runs(count, instance):
    series = 'rollbook_run_last_seen_timestamp_seconds{{job="rollbook",instance="{0}",project="p",run="{0}.{1}"}}'
    return {series.format(instance, number): "_x92 5520+60x6 stale" for number in range(count)}


UP = 'up{job="rollbook",instance="0"}'
COLLAPSE = {"ScoreCollapsed": (45, 60, 75)}

# Each story, with the alerts that it raises: a minute before one fires, a minute while it does, and a minute after.
STORIES = {
    "killed": (killed, {"RunSilent": (12, 15, 71)}),
    "cut off for a while": (cut_off_for_a_while, {"RunSilent": (12, 15, 30)}),
    "killed and resumed on another replica": (killed_and_resumed_on_another_replica, {"RunSilent": (12, 15, 35)}),
    "killed and found by sync": (killed_and_found_by_sync, {"RunSilent": (12, 15, 20), "RunFailed": (19, 20, 30)}),
    "finishes and kills its workers": (finishes_and_kills_its_workers, {"RunDropping": (10, 12, 22)}),
    "hangs": (hangs, {"RunStalled": (35, 45, 60)}),
    "never steps": (never_steps, {}),
    "steps on one replica and waits on the other": (steps_on_one_replica_and_waits_on_the_other, {}),
    "diverges and dies": (diverges_and_dies_between_scrapes, {"RunNotFinite": (9, 10, 20), "RunFailed": (9, 10, 20)}),
    "preempted and resumed": (is_preempted_and_resumed, {"RunFailed": (9, 10, 17)}),
    "drops steps": (drops_steps_before_the_server_restarts, {"RunDropping": (9, 10, 50)}),
    "a positive score collapses": (scores(learns(20, 500, 100), 30), COLLAPSE),
    "a negative score collapses": (scores(learns(-1200, -150, -1100), 100), COLLAPSE),
    "a score collapses through zero": (scores(learns(-21, 20, -15), 2), COLLAPSE),
    "a small score far from zero collapses": (scores(learns(1000, 1000.1, 1000), 0.01), COLLAPSE),
    "a score collapses while the server restarts": (collapses_while_the_server_restarts, COLLAPSE),
    "a negative score doubles, far above its start": (scores(learns(-1200, -150, -300), 20), {}),
    "a score falls for five minutes": (scores(lambda minute: 20 if minute < 10 or 40 <= minute < 45 else 500), {}),
    "a score wanders about zero": (scores(lambda minute: 0.2 if minute < 30 else -0.2, 1), {}),
    "a score is constant": (scores(lambda minute: -200), {}),
    "a reward is rare": (rarely_scores, {}),
    "a replica is down": ({UP: "1x9 0x19 1x70"}, {"Down": (14, 15, 30)}),
    "a replica restarts": ({UP: "1x9 0x2 1x87"}, {}),
    "no replica is left": ({UP: "1x9 stale _x19 1x70"}, {"Down": (14, 15, 31)}),
    "a replica left without draining": (
        unforwarded("a", 0, "_x9 0+60x30 1800x60") | unforwarded("a", 1, "_x9 0+60x30 1800x60"),
        {"WritersWaiting": (19, 22, 43)},
    ),
    "replicas drain one after another": (
        unforwarded("a", 0, "0+60x5 300x95")
        | unforwarded("b", 0, "_x5 0+60x5 300x90")
        | unforwarded("c", 0, "_x10 0+60x5 300x85"),
        {},
    ),
    "flushes fail": (of_a_replica(flush_failures_total="0x9 0+6x30 180x60"), {"FlushesFailing": (20, 22, 46)}),
    "one flush fails": (of_a_replica(flush_failures_total="0x9 1x90"), {}),
    "flushes fall behind": (
        of_a_replica(backlog_bytes="0+2e7x40 8e8-2e7x40 0x20"),
        {"BacklogGrowing": (15, 25, 50)},
    ),
    "many flushes are due at once": (of_a_replica(backlog_bytes="0x14 4e9 2e9 0x12 4e9 2e9 0x70"), {}),
    "the disk fills fast": (disk("900-10x70 900x30"), {"DiskFilling": (50, 60, 72)}),
    "the disk is nearly full": (disk("90x30 900x70"), {"DiskFilling": (4, 5, 31)}),
    "the disk is mostly used, and level": (disk("200x100"), {}),
    "the journal cannot be written": (batches("failed", "0x9 0+9x20 180x70"), {"BatchesFailing": (14, 17, 33)}),
    "a batch is refused": (batches("refused", "0x9 1x90"), {"BatchesRefused": (9, 10, 21)}),
    "too many runs": (live_runs(MOST_RUNS, 0), {"RunsUnwatched": (96, 97, 99)}),
    "as many runs on two replicas": (live_runs(MOST_RUNS // 2, 0) | live_runs(MOST_RUNS // 2, 1), {}),
}


def firing(minute, selector, names):
    samples = [{"labels": f'{{alertname="Rollbook{name}"}}', "value": 1} for name in names]
    return {"expr": f"count by (alertname) ({selector})", "eval_time": f"{minute}m", "exp_samples": samples}


@pytest.fixture
def promtool_test(require_program, tmp_path):
    def run(series, **expectations):
        inputs = [{"series": name, "values": values} for name, values in ({UP: "1x100"} | series).items()]
        test = {"interval": "1m", "input_series": inputs, **expectations}
        suite = {"rule_files": [str(RULES)], "evaluation_interval": "1m", "tests": [test]}
        (tmp_path / "test.yaml").write_text(json.dumps(suite))
        done = subprocess.run(
            [require_program("promtool"), "test", "rules", "test.yaml"], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.mark.parametrize(("story", "raised"), STORIES.values(), ids=STORIES)
def test_a_story_fires_and_clears_its_alerts_and_no_other(promtool_test, story, raised):
    # Each fires once for the run or the replica, however many series are behind it.
    checks = [firing(MINUTES, 'count_over_time(ALERTS{alertstate="firing"}[1d])', raised)]
    for name, (before, during, after) in raised.items():
        selector = f'ALERTS{{alertstate="firing",alertname="Rollbook{name}"}}'
        checks += [firing(before, selector, []), firing(during, selector, [name]), firing(after, selector, [])]
        checks.append(firing(MINUTES, f"count_over_time({selector}[{(MINUTES - after) * 60 + 30}s])", []))
    promtool_test(played(story) if callable(story) else story, promql_expr_test=checks)


def test_another_jobs_series_raise_nothing(promtool_test):
    series = played(killed) | played(diverges_and_dies_between_scrapes) | disk("0x100") | {UP: "0x100"}
    foreign = {name.replace('job="rollbook"', 'job="other"'): values for name, values in series.items()}
    promtool_test(foreign, promql_expr_test=[firing(MINUTES, "count_over_time(ALERTS[1d])", [])])


def test_an_alert_names_its_run_and_what_to_do(promtool_test):
    labels = {"job": "rollbook", "project": "raw", "run": "r1", "severity": "warning"}
    annotations = {
        "summary": "Run raw/r1 went silent",
        "description": "Nothing was heard for 5m 0s, and it did not end. Its trainer was killed or cannot reach the "
        "service. Check the job; rollbook sync on its host sends what is in the spool.",
    }
    alerts = [{"exp_labels": labels, "exp_annotations": annotations}]
    expected = {"eval_time": "15m", "alertname": "RollbookRunSilent", "exp_alerts": alerts}
    promtool_test(played(killed), alert_rule_test=[expected])


def test_every_alert_has_a_story_and_is_documented():
    assert {name for _, raised in STORIES.values() for name in raised} == set(ALERTS)
    documented = re.findall(r"^\| `Rollbook(\w+)`", (ROOT / "docs" / "monitoring.md").read_text(), re.MULTILINE)
    assert documented == ALERTS

"""The dashboard's reply for a curve over 100 runs and 10 million episodes, beside a bare DuckDB aggregate."""

import contextlib
import http.client
import itertools
import json
from urllib.parse import urlsplit

import duckdb
import numpy as np
from harness import alternate, ratio, result, scratch, seconds, server

import rollbook

LANES = 40  # few enough that episodes end at more steps than a line may have points
GROUPS = 10
POINTS = 2000


def record(store, runs, episodes):
    """Runs of so many episodes, most of one step so that they are quick to make. Some end interrupted."""
    random, steps = np.random.default_rng(0), episodes // LANES * 5 // 4
    for number in range(runs):
        with rollbook.init("bench", id=f"run-{number}", group=f"g{number % GROUPS}", url=store, strict=True) as run:
            ends = random.permuted(np.tile(np.arange(steps)[:, None] % 5 > 0, LANES), axis=0)
            rewards = random.normal(np.linspace(0, 1 + number % GROUPS, steps)[:, None], 1, ends.shape)
            recorder = run.vector_recorder(LANES, sample=0)
            recorder.extend(None, None, rewards, ends, last_obs=None)
            run.finish(timeout=None)


def measure(quick):
    runs, episodes = (4, 100 * LANES) if quick else (100, 100_000)
    with scratch() as store, duckdb.connect() as connection:
        record(store, runs, episodes)
        files = [str(path) for path in store.glob("bench/episodes/*/*.parquet")]
        completed = "from read_parquet($files) where outcome != 'interrupted'"
        [(count, largest)] = connection.execute(f"select count(*), max(step) {completed}", {"files": files}).fetchall()
        if count != runs * episodes:
            raise SystemExit(f"the store has {count:,} completed episodes of {runs * episodes:,}")

        def bare():
            """Each run's mean in a bin, and no more: it is told the width, filters nothing and resamples nothing."""
            query = "select run, step // $width, avg(total_reward) from read_parquet($files) group by all"
            connection.sql(query, params={"files": files, "width": -(-largest // POINTS)}).to_arrow_table()

        with server(store) as process:
            keys, replies = [["bench", f"run-{number}"] for number in range(runs)], []

            def curve(bins):
                body = json.dumps({"runs": keys, "metric": "score", "by": "group", "bins": bins, "stat": "iqm"})
                with contextlib.closing(http.client.HTTPConnection(urlsplit(process.http_url).netloc)) as client:
                    client.request("POST", "/api/curve", body, {"content-type": "application/json"})
                    response = client.getresponse()
                    replies.append(response.read())
                if response.status != 200:
                    raise SystemExit(f"the dashboard answered {response.status}: {replies[-1][:200]}")

            # The server remembers ended runs by the number of bins, so asking for another each time makes it read.
            fresh = itertools.count(POINTS - 1, -1)
            cold = alternate(lambda: seconds(lambda: curve(next(fresh))), lambda: seconds(bare), quick)
            again = alternate(lambda: seconds(lambda: curve(10 * POINTS)), lambda: seconds(bare), quick)

        lines = json.loads(replies[-1])["result"]["lines"]
        check(connection, files, lines)
    subject = f"a curve over {runs} runs and {count:,} episodes"
    yield ratio(f"{subject}, over a bare DuckDB aggregate", cold, at_most=3, note="through HTTP, from the files")
    yield ratio("the same curve asked for again, over that aggregate", again)
    yield result("its most points a line", max(len(line["step"]) for line in lines), "points", at_most=POINTS)


def check(connection, files, lines):
    """A quick reply that is wrong is worth nothing, so one line's last point is worked out from the files alone."""
    line = lines[0]
    query = """select avg(total_reward) as mean from read_parquet($files)
        where outcome != 'interrupted' and step > $after and step <= $step and list_contains($runs, run)
        group by run order by mean"""
    point = {"after": line["after"][-1], "step": line["step"][-1], "runs": [run for _, run in line["runs"]]}
    means = connection.execute(query, {"files": files} | point).fetchall()
    expected = np.mean(means[len(means) // 4 : len(means) - len(means) // 4])
    if not np.isclose(line["value"][-1], expected):
        raise SystemExit(f"the curve ends at {line['value'][-1]}, and the files say {expected}")

"""A real Prometheus scrapes a real server. CI runs this with loopback as its only network."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import urllib.parse
from functools import partial

import gymnasium as gym
import pyarrow.parquet as pq
import pytest

import rollbook
from support import raw_client as raw
from support.chart import CHART, ROOT
from support.processes import eventually
from support.raw_client import http_get

TOKEN = "sesame"


@contextlib.contextmanager
def scraping(program, http_url, folder):
    """Yields a function that gives the values of a PromQL query, by their `table` label.

    The configuration is the Compose file's, but for the server's address, the token's folder and a faster pace.
    """
    config = (ROOT / "deploy" / "prometheus.yaml").read_text().replace("15s", "1s")
    (folder / "rollbook_token").write_text(TOKEN)
    config = config.replace("/run/secrets", str(folder))
    (folder / "prometheus.yml").write_text(config.replace("rollbook:7656", http_url.removeprefix("http://")))
    shutil.copy(CHART / "files" / "alerts.yaml", folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        try:
            answer = http_get(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        except OSError:  # it is still starting
            return None
        return {row["metric"].get("table"): float(row["value"][1]) for row in json.loads(answer)["data"]["result"]}

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    process = subprocess.Popen([program, *flags], cwd=folder)
    try:
        yield query
    finally:
        process.kill()
        process.wait()


def test_prometheus_counts_the_rows_that_are_stored(require_program, serve, store, tmp_path):
    prometheus, promtool = require_program("prometheus"), require_program("promtool")
    server = serve("--token", TOKEN)
    with scraping(prometheus, server.http_url, tmp_path) as query:
        with rollbook.init('cart "pole"\n', url=server.url, token=TOKEN) as run:
            env = run.wrap(gym.make("CartPole-v1"))
            env.reset(seed=0)
            for step in range(500):
                if any(env.step(step % 2)[2:4]):
                    env.reset()
            run.log({"loss": 0.5})
            run.save_qtable({"a": [1.0, 2.0], "b": [3.0, 4.0]})
            assert run.flush()
            eventually(lambda: query("rollbook_run_steps_total") == {None: 500}, 60)
            exposed = http_get(f"{server.http_url}/metrics", TOKEN)
        stored = {}
        for part in store.glob("*/*/**/*.parquet"):
            table = part.relative_to(store).parts[1]
            stored[table] = stored.get(table, 0) + pq.read_metadata(part).num_rows
        assert (stored["steps"], stored["metrics"], stored["qtables"]) == (500, 1, 2)
        eventually(lambda: query("rollbook_rows_received_total") == stored)
        eventually(lambda: query("rollbook_run_steps_total") == {})
    assert "rollbook_run_score{" in exposed
    checked = subprocess.run([promtool, "check", "metrics"], input=exposed, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_the_alerts_the_dashboard_and_the_docs_name_the_metrics_that_a_server_has(require_program, serve, tmp_path):
    server = serve()
    rules, dashboard = ((CHART / "files" / name).read_text() for name in ("alerts.yaml", "grafana-dashboard.json"))
    with scraping(require_program("prometheus"), server.http_url, tmp_path) as query, raw.Call(server.url) as call:
        call.send(streams=[raw.stream()], steps=[raw.steps([float("nan")])], episodes=[raw.episodes()] * 60)
        shaped, episode = raw.stream(f"{raw.STREAM}-shaped"), raw.episodes()
        shaped.transformed, episode.stream = True, shaped.id
        assert not call.send(streams=[shaped], episodes=[episode])
        exposed = {key[0] for key in raw.scrape(server.http_url)}
        assert set(re.findall(r"(?<!:)\b(?:rollbook|process)_\w+", rules + dashboard)) <= exposed
        documented = re.findall(r"^\| `(rollbook_\w+)", (ROOT / "docs" / "monitoring.md").read_text(), re.MULTILINE)
        families = {re.sub("_(bucket|count|sum)$", "", name) for name in exposed if name.startswith("rollbook_")}
        assert set(documented) == families

        eventually(lambda: query('ALERTS{alertname="RollbookRunNotFinite",alertstate="firing",run="r1"}'), 60)
        eventually(lambda: query("run:rollbook_score:highest") == {None: pytest.approx(7)})
        for panel in json.loads(dashboard)["panels"]:
            for target in panel.get("targets", []):
                expression = target["expr"].replace("$project", "raw").replace("$__rate_interval", "1m")
                # No run has been silent for a minute, so that panel is asked without its threshold.
                eventually(partial(query, expression.removesuffix(" > 60")))

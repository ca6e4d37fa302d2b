"""The dashboard's list of runs, in Chromium."""

import json
import re

import pytest

import rollbook
from rollbook.v1 import runs_pb2
from support import raw_client
from support.dashboard import answer, ask
from support.scores import play
from support.sweep import find_the_best_of_a_sweep

pytestmark = pytest.mark.timeout(300)


def record(url, project, id, score, **arguments):
    with rollbook.init(project, id=id, url=url, **arguments) as run:
        play(run.recorder(), 1, score)


def test_one_view_and_one_link_find_the_best_of_a_sweep(server, page, expect):
    find_the_best_of_a_sweep(page, expect, server.url, server.http_url)


def test_among_very_many_runs_the_first_page_loads_only_what_it_shows(server, store, page, expect):
    """The copies name parts that are not there, so scoring one that is not shown would bring a warning."""
    record(store, "many", "real", 1)
    rollbook.init("many", id="empty", url=store).finish()
    unreadable, readable = (
        json.loads(next(store.glob(f"many/_writers/{id}/*.json")).read_text()) for id in ("real", "empty")
    )
    for part in unreadable["parts"]:
        part["path"] += ".gone"
    for number in range(2998):
        copy = readable if number >= 2800 else unreadable
        copy["writer"] |= {"run": f"copy{number}", "started_at_micros": 10**15 + number}
        (folder := store / f"many/_writers/copy{number}").mkdir()
        (folder / f"{copy['writer']['id']}.json").write_text(json.dumps(copy))

    responses = []
    page.on("response", lambda response: "/api/" in response.url and responses.append(response))
    page.goto(server.http_url)
    newest = ["empty", "real", *(f"copy{number}" for number in range(2997, 2799, -1))]
    expect(page.locator("td.name")).to_have_text(newest[:100])
    expect(page.locator(".tally")).to_have_text("3,000 runs")
    replies = [response.json() for response in list(responses)]
    assert {run["id"] for reply in replies for run in reply["result"]["runs"]} == set(newest[:100])
    assert [warning for reply in replies for warning in reply["warnings"]] == []
    page.get_by_role("button", name="Next").click()
    expect(page.locator("td.name")).to_have_text(newest[100:])
    expect(page.locator(".notice")).to_have_count(0)
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".notice")).to_contain_text("these runs cannot be read")


def test_ticks_groups_and_filters_keep_to_their_project(server, store, page, expect):
    for id, score, config in [("r", 1, {"a": 1, "b": "x"}), ("s", 2, {"a": 1, "b": "y"}), ("t", 3, {"a": 2, "b": "y"})]:
        record(store, "one", id, score, config=config, tags=["best one"] * (id == "t"))
    record(store, "two/2", "r", 40, config={"c": 1})
    legend = page.locator(".chart").first.locator(".legend button")
    page.goto(server.http_url)
    page.get_by_label("Select r", exact=True).first.check()
    expect(page.locator("tbody input:checked")).to_have_count(1)
    page.get_by_label("Select s", exact=True).check()
    page.get_by_role("link", name="Curves of 2 selected").click()
    expect(legend).to_have_text(["one / s2", "two/2 / r40"])

    page.get_by_label("Project").select_option("one")
    page.get_by_label("Group by").select_option("config:a")
    page.get_by_label("Key 2").select_option("config:b")
    expect(legend).to_have_text(["a = 1, b = x1", "a = 1, b = y2", "a = 2, b = y3"])
    page.get_by_label("Project").select_option("two/2")
    expect(legend).to_have_text(["r40"])
    expect(page.locator(".caution")).to_contain_text("Not grouped by “a” or “b”")

    page.goto(f"{server.http_url}/#/runs?project=one&q=a%3D3")
    expect(page.locator(".state")).to_contain_text("No run passes 'a=3'; config/a is '1', '2'.")
    page.get_by_role("link", name="clear it").click()
    expect(page.locator("td.name > :first-child")).to_have_text(["t", "s", "r"])
    page.get_by_role("link", name="best one").click()
    expect(page.locator("td.name > :first-child")).to_have_text(["t"])

    next(store.glob("one/_writers/s/*.json")).write_text("{")
    page.get_by_label("Filter").fill("")
    page.get_by_label("State").select_option("damaged")
    expect(page.locator("td.name")).to_have_text(["s"])
    expect(page.locator("td .badge.damaged")).to_have_attribute("title", re.compile("_writers"))


def test_a_resumed_runs_rate_leaves_out_the_time_that_it_was_down(server):
    for id, start, seconds, steps in [("w1", -4000, 10, 300), ("w2", -100, 30, 500)]:
        started = raw_client.NOW + start * 10**6
        writer = raw_client.writer(id)
        writer.started_at_micros = started
        with raw_client.Call(server.url, writer) as call:
            status = runs_pb2.WriterStatus(
                time_micros=started + seconds * 10**6, steps=steps, end=runs_pb2.END_FINISHED
            )
            assert not call.send(status=status)
    assert [run["rate"] for run in ask(server.http_url, "table")["runs"]] == [pytest.approx(800 / 40)]
    for wrong in ({"by": [1]}, {"offset": -1}, {"picked": [[]]}, {"q": "x" * 20_000}, {"phase": ""}):
        assert answer(server.http_url, "table", **wrong)[0] == 400
    assert ask(server.http_url, "table", offset=10**9, sort="up")["offset"] == 0

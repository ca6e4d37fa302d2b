"""Lives, legends, downloads and Q-tables in Chromium. Any console error, dialog or outside request fails."""

import csv

import numpy as np
import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support.crowd import follow_one_life
from support.dashboard import MARKUP

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving_in_thread(Settings(tmp_path_factory.mktemp("store"), port=0, http_port=0)) as server:
        yield server


def test_one_life_is_followed_among_200_agents_whose_ids_return(served, page, expect):
    follow_one_life(page, expect, served.url, served.http_url)


def test_a_chart_names_all_its_lines_gives_their_numbers_and_is_left_in_peace(served, page, expect):
    teams = {name: [number] for number, name in enumerate([MARKUP, " -1,\n2", *(f"team {n}" for n in range(2, 20))])}
    nothing = dict.fromkeys(range(20), 0)
    with rollbook.init("charts", id="r", url=served.url) as run:
        recorder = run.agent_recorder(teams=teams)
        recorder.reset(nothing)
        recorder.step(nothing, nothing, {number: -number / 3 for number in nothing}, True)
        recorder.annotate(team_ranking=[1] * 19 + [0])
    page.goto(f"{served.http_url}/#/curves?project=charts&run=r&find=w")
    chart = page.locator(".chart").first
    expect(chart.locator(".legend .label")).to_have_count(6)
    chart.get_by_role("button", name="List all 20 lines").click()
    expect(chart.locator(".legend .label")).to_have_text(list(teams))
    assert chart.locator(".legend").evaluate("legend => legend.scrollHeight <= legend.clientHeight")

    with page.expect_download() as download:
        chart.get_by_role("button", name="Download Reward as CSV").click()
    with download.value.path().open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    defused = {("'" if number < 2 else "") + name: -number / 3 for name, (number,) in teams.items()}
    assert {row["line"]: float(row["value"]) for row in rows} == defused
    assert (download.value.suggested_filename, rows[0]["last_step"], rows[0]["low"]) == ("Reward.csv", "1", "")

    rate = page.locator("[data-metric='team:win_rate']")
    expect(rate.locator(".notes")).to_have_text("A run has about 1 match in a point")
    rate.locator(".area").press("Enter")
    expect(page.locator(".episodes td.winner")).to_have_text(["team 19"])
    rate.locator(".area").focus()
    page.evaluate("location.hash = '#/runs'")
    expect(page.locator(".chart")).to_have_count(0)


def test_an_open_episode_has_a_link_and_says_that_its_return_is_cut(served, page, expect):
    with rollbook.init("open", id="r", url=served.url) as run:
        recorder = run.recorder()
        recorder.reset(np.arange(600))
        for _ in range(2):
            recorder.attach(value=1.0)
            recorder.step(0, np.arange(600), 2.0, False)
        assert run.flush()
        page.goto(f"{served.http_url}/#/curves?project=open&run=r")
        page.get_by_role("link", name="List its open and interrupted episodes").click()
        page.locator("tr").filter(has_text="2 steps so far").get_by_role("link").click()
        expect(page.locator(".compared b")).to_have_text(["1", "4"])
        expect(page.locator(".value-notes")).to_contain_text("config names no discount")
        expect(page.locator(".value-notes .cut")).to_contain_text("cut after t = 1, because the life is still open")
        page.get_by_role("link", name="Show all").click()
        expect(page.locator(".whole-value td").last).to_have_text("599")


def test_a_q_table_tells_close_values_and_like_names_apart_and_knows_its_agents(served, page, expect):
    with rollbook.init("tables", id="r", url=served.url) as run:
        run.save_qtable({(0, 1): {1: 1000.01, "1": 1000.04}})
    page.goto(f"{served.http_url}/#/qtable?project=tables&run=r&agent=other")
    expect(page.locator(".state strong")).to_have_text("This run has no Q-table of the agent other")
    page.locator(".state").get_by_role("link", name="agent").click()
    expect(page.locator(".qtable th")).to_have_text(["State", "Greedy", "Action 1", '"1"'])
    expect(page.locator(".qtable td")).to_have_text(["(0, 1)", '"1"', "1000.01", "1000.04"])
    page.goto(f"{served.http_url}/#/qtable?project=tables&run=r&version=4")
    expect(page.locator(".state strong")).to_have_text("This Q-table has no version 4")
    expect(page.get_by_role("button", name="Sign out")).to_be_hidden()  # this server wants no token

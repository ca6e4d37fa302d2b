"""The replay in Chromium: lives, live episodes, long traces, and rewards that are unknown or transformed."""

import re
from urllib.parse import urlencode

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support.games import record_games

pytestmark = pytest.mark.timeout(300)
NONE = "\N{EN DASH}"


@pytest.fixture
def replay(page, server):
    """Opens an episode of the only stream of the run `r`."""

    def go(episode=0, **more):
        (stream,) = rollbook.open(server.url).run("r").scan("streams").read_all()["stream"].to_pylist()
        address = urlencode({"project": "p", "run": "r", "stream": stream, "episode": episode} | more)
        page.goto(f"{server.http_url}/#/episode?{address}")

    return go


def start(server):
    return rollbook.init("p", id="r", url=server.url)


def fact(page, name):
    return page.locator(".episode-heading dl > div").filter(has=page.get_by_text(name, exact=True)).locator("dd")


def trace(page, name):
    return page.locator(".trace").filter(has=page.get_by_text(name, exact=True))


def live(recorder, rewards, end="terminated"):
    """A life of the hare with these rewards, beside a fox that goes on. The hare observes and does what it earns."""
    recorder.step({"fox": 0}, {"fox": 0, "hare": rewards[0]}, {"fox": 0.0}, {})
    for left, reward in reversed(list(enumerate(reversed(rewards)))):
        ends = [{"hare": not left and end == flag} for flag in ("terminated", "truncated")]
        recorder.step({"fox": 0, "hare": reward}, {"fox": 0, "hare": reward}, {"fox": 0.0, "hare": reward}, *ends)


def test_a_click_on_a_life_shows_that_life_though_its_id_is_used_eight_times(server, page, expect):
    with start(server) as run:
        recorder = run.agent_recorder()
        recorder.reset({"fox": 0})
        for life in range(8):
            live(
                recorder,
                [100.0, 20.0, 3.0] if life == 2 else [1.0, 1.0 + life],
                "truncated" if life == 2 else "terminated",
            )
    page.goto(f"{server.http_url}/#/curves?project=p&run=r&metric=score&at=0-1000")
    page.locator(".best a").first.click()
    expect(fact(page, "Outcome")).to_have_text("truncated")
    expect(fact(page, "Return")).to_have_text("123")
    expect(fact(page, "Length")).to_have_text("3")
    expect(page.locator("output")).to_contain_text("t = 7 /")
    assert [page.get_by_role("slider").get_attribute(end) for end in ("min", "max")] == ["7", "10"]
    for returned in ("100", "120", "123"):
        expect(trace(page, "return").locator("b")).to_have_text(returned)
        page.keyboard.press("ArrowRight")
    expect(trace(page, "return").locator(".muted")).to_have_text("100 to 123")

    page.get_by_role("button", name="Choose among 9 lives").click()
    page.locator(".lives").get_by_role("link", name="hare").first.click()
    expect(fact(page, "Outcome")).to_have_text("terminated")
    expect(fact(page, "Return")).to_have_text("2")
    page.keyboard.press("End")
    expect(page.locator(".agent.chosen code")).to_have_text("1.0")  # the final observation of this life


def test_a_live_episode_goes_on_while_its_ids_die_and_return(server, page, expect, replay):
    with start(server) as run:
        recorder = run.agent_recorder()
        recorder.reset({"a": 0, "b": 0})
        recorder.step({"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 1.0, "b": 1.0}, {"a": True, "b": True})
        assert run.flush()
        replay()
        expect(fact(page, "Outcome")).to_have_text("terminated")

        def go_on(steps):
            for _ in range(steps):
                recorder.step({"a": 0, "b": 0}, {"a": 2, "b": 2}, {"a": 5.0, "b": 5.0}, {})
            assert run.flush()

        go_on(3)
        expect(page.locator("output")).to_have_text("t = 0 / 4")
        expect(fact(page, "Outcome")).to_have_text("still open")
        expect(page.get_by_role("slider")).to_have_attribute("max", "3")  # the living have no final observation
        page.get_by_role("button", name="Play").click()
        expect(page.locator("output")).to_have_text("t = 3 / 4")
        go_on(2)
        expect(page.locator("output")).to_have_text("t = 5 / 6")
        expect(trace(page, "return").locator("b")).to_have_text("25")
        expect(page.locator(".agent .badge")).to_have_count(0)
        recorder.step({"a": 0, "b": 0}, {"a": 3, "b": 3}, {"a": 5.0}, {}, {"__all__": True})
    expect(fact(page, "Outcome")).to_have_text("truncated")
    expect(fact(page, "Return")).to_have_text("30")
    expect(page.locator("output")).to_have_text("end / 7")


def test_a_long_replay_shows_each_steps_own_figures_and_keeps_its_peaks(server, page, expect, replay):
    with start(server) as run:
        recorder = run.recorder()
        recorder.reset(np.zeros(1))
        for t in range(4423):
            obs = np.array([{1233: 900.0, 3000: -70.0}.get(t + 1, 0.0)])
            recorder.step(t, obs, 2.0, t == 4422, info={"late": 5} if t == 4421 else None)
    replay()
    expect(trace(page, "obs[0]").locator(".muted")).to_have_text("-70 to 900")
    expect(trace(page, "action").locator("path").last).to_have_attribute("d", re.compile(r"H999\.8V6\.0h0\.2$"))
    for t, obs, late in [(1232, 0, NONE), (1233, 900, NONE), (1234, 0, NONE), (4421, 0, "5"), (4422, 0, NONE)]:
        page.get_by_role("slider").fill(str(t))
        expect(page.locator(".trace b")).to_have_text(["2", str(2 * t + 2), str(t), str(obs), late])


@pytest.mark.filterwarnings("ignore:.*a reward was not recorded")
def test_a_reward_that_could_not_be_kept_is_unknown(server, page, expect, replay):
    with start(server) as run:
        recorder = run.recorder()
        recorder.reset(0)
        for t, reward in enumerate([1.0, "much", 4.0]):
            recorder.step(0, 0, reward, t == 2)
    replay()
    expect(fact(page, "Return")).to_have_text("unknown")
    for reward, returned in [("1", "1"), ("unknown", "unknown"), ("4", "unknown")]:
        expect(page.locator(".part.reward code")).to_have_text(reward)
        expect(page.locator(".trace b")).to_have_text([reward, returned, "0", "0"])
        page.keyboard.press("ArrowRight")


@pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")
def test_a_transformed_reward_is_called_so_and_a_loops_time_limit_truncates(server, page, expect, replay):
    with start(server) as run:
        env = run.wrap(gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward / 2))
        for _ in range(4):
            env.reset(seed=0)
            for t in range(3):
                env.step(t % 2)
    replay(t=2)
    expect(fact(page, "Transformed reward")).to_have_text("1.5")
    expect(trace(page, "transformed return").locator("b")).to_have_text("1.5")
    expect(page.locator(".agent .badge")).to_have_text("truncated")
    assert "score" not in page.locator("#view").inner_text().lower()


def test_each_life_of_a_game_leads_to_the_others(server, page, expect, replay):
    with start(server) as run:
        record_games(run.recorder(), [5.0, 210.0])
    replay(3)
    expect(fact(page, "Raw score of the game")).to_have_text("210")
    expect(fact(page, "Episodes of the game")).to_have_text("#3 #4 #5")
    page.get_by_role("link", name="#5").click()
    expect(page.locator("h2")).to_have_text("Episode 5")


def test_each_objective_has_a_chart_and_a_trace_and_a_step_shows_its_extras(server, page, expect, replay):
    with start(server) as run:
        recorder = run.recorder()
        recorder.reset(0)
        for t in range(3):
            recorder.attach(value=0.25 + t)
            recorder.step(0, t + 1, [1.0, -2.0], t == 2)
    replay(t=1)
    expect(fact(page, "Return")).to_have_text(re.compile(r"^3, .6$"))
    expect(trace(page, "return[1]").locator("b")).to_have_text(re.compile(r"^.4$"))
    expect(page.locator(".part.reward code")).to_have_text(re.compile(r"^1, .2$"))
    expect(page.locator(".part.extras code")).to_have_text("1.25")
    page.goto(f"{server.http_url}/#/")
    page.get_by_role("link", name="r", exact=True).click()
    expect(page.get_by_text("Score of objective 1", exact=True)).to_be_visible()
    expect(page.get_by_text("Score", exact=True)).to_have_count(0)

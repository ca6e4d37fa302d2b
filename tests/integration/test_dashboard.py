"""The dashboard in Chromium, used as a person would use it. Any console error, dialog or outside request fails."""

import math
import re

import gymnasium
import numpy as np
import pytest

import rollbook
from rollbook.v1 import runs_pb2
from rollbook_service.server import Settings, serving_in_thread
from support import dashboard, raw_client
from support.counting import record_steps
from support.dashboard import MARKUP
from support.scores import play, record_uneven_seeds, send_episodes

pytestmark = pytest.mark.timeout(300)
FRAME = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)


def record_cartpole(store):
    """Each run's episodes, as lists of the observation acted on and the action."""
    played = {}
    for group, seed in [("left", 0), ("left", 1), ("left", 2), ("right", 0)]:
        name, random = f"{group}-{seed}", np.random.default_rng(seed)
        config = {"seed": seed, "bias": 0.4 if group == "left" else 0.6}
        with rollbook.init("poles", id=name, group=group, config=config, url=store) as run:
            env = run.wrap(gymnasium.make("CartPole-v1"))
            for episode in range(30):
                steps, (obs, _), done = [], env.reset(seed=100 * seed + episode), False
                while not done:
                    steps.append((obs, int(random.random() < config["bias"])))
                    with run.timer("step"):
                        obs, _, done, _, _ = env.step(steps[-1][1])
                played.setdefault(name, []).append(steps)
                run.log({"episode": episode})
            run.save_qtable(np.array([[1.0, 0.0], [1.0, 2.0], [5.0, 5.0]]))
            run.save_qtable(np.array([[1.0, 4.0], [1.5, 2.0], [5.0, 5.0]]))
    return played


def record_markup(store):
    config = {MARKUP: MARKUP, "rate": math.nan}
    with rollbook.init(MARKUP, id=MARKUP, name=MARKUP, group=MARKUP, config=config, url=store) as run:
        recorder = run.agent_recorder(teams={MARKUP: [MARKUP], "other": ["camera"]})
        for reward in (math.nan, math.inf, 1.0, 2.0):
            recorder.reset({MARKUP: np.array([math.nan, 1.0]), "camera": FRAME})
            recorder.step(
                {MARKUP: MARKUP, "camera": 0},
                {MARKUP: np.array([math.inf, 1.0]), "camera": FRAME},
                {MARKUP: reward, "camera": 0.0},
                {"__all__": True},
                info={MARKUP: {MARKUP: 1.0, "text": MARKUP}},
                stage=MARKUP,
                messages=[(MARKUP, "camera", MARKUP)],
            )
            run.log({MARKUP: reward, "never": math.nan, "huge": 1e308, "tiny": 1e-30 * run.step})
        run.save_qtable({MARKUP: {MARKUP: math.nan, "b": -math.inf}})
        with pytest.warns(rollbook.RollbookWarning):
            run.log({"text": "no number"})


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_SPOOL", str(tmp_path_factory.mktemp("spool")))
        patch.delenv("ROLLBOOK_MODE", raising=False)
        record_markup(store)
        played = record_cartpole(store)
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        yield server.http_url, played


def forgive(problems, cause):
    """The browser itself logs each request that fails."""
    problems[:] = [text for text in problems if not re.match(f"Failed to load resource: .*({cause})", text)]


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_role("heading", name=title, exact=True))


def test_from_the_list_to_a_curve_to_an_episode_to_a_step(page, expect, recorded):
    address, played = recorded
    page.goto(address)
    page.get_by_label("Filter").fill("bias<0.5 -seed=7")
    expect(page.locator("td.name")).to_have_text(["left-2", "left-1", "left-0"])
    page.get_by_role("link", name="Curves of 3 runs").click()
    expect(page.locator(".chart h3")).to_have_text(["Score", "Length", "episode", "time/step/mean", "time/step/total"])
    score = chart(page, "Score")
    expect(score.locator(".js-fill")).to_have_count(1)
    score.locator(".area").click()

    first, last = map(int, re.findall(r"\d+", page.locator(".episodes h2").inner_text().replace(",", "")))
    ends = {name: np.cumsum(list(map(len, episodes))) for name, episodes in played.items() if "left" in name}
    there = sorted(len(played[name][n]) for name in ends for n, end in enumerate(ends[name]) if first <= end <= last)
    half = len(there) // 2
    expect(page.locator(".best td.value")).to_have_text(list(map(str, there[half:][::-1])))
    expect(page.locator(".worst td.value")).to_have_text(list(map(str, there[:half])))
    point = page.url

    number, name = page.locator(".best tbody tr").first.locator("td").all_inner_texts()[:2]
    steps = played[name][int(number.removeprefix("#"))]
    page.locator(".best a").first.click()
    page.get_by_role("slider").fill("5")
    expect(page.locator(".agent h3")).to_have_text("Step 5")
    page.wait_for_url(re.compile("t=5"))
    page.reload()
    expect(page.locator(".part.action code")).to_have_text(str(steps[5][1]))
    shown = page.locator(".part.obs code").inner_text().strip("[]").split(", ")
    np.testing.assert_array_equal(np.array(shown, np.float32), steps[5][0])
    page.get_by_label("Speed").select_option("60")
    page.get_by_role("button", name="Play").click()
    expect(page.locator("output")).to_have_text(f"end / {len(steps)}")
    expect(page.get_by_role("button", name="Play")).to_be_visible()

    page.go_back()
    expect(page.locator(".best td.value").first).to_have_text(str(there[-1]))
    assert page.url == point


def test_the_keyboard_alone_gets_as_far(page, expect, recorded):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(60):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail("Tab never gets there")

    address, played = recorded
    page.goto(address)
    expect(page.get_by_label("Filter")).to_be_visible()
    page.keyboard.type("/right")
    expect(page.locator("td.name")).to_have_count(1)
    tab_to(page.get_by_role("link", name="right-0", exact=True))
    page.keyboard.press("Enter")
    tab_to(chart(page, "Score").locator(".area"))
    expect(chart(page, "Score").locator(".js-fill")).to_have_count(0)  # one seed has no band
    page.keyboard.press("Home")
    page.keyboard.press("Enter")
    tab_to(page.locator(".episodes").get_by_role("link", name="#0"))
    page.keyboard.press("Enter")
    expect(page.locator(".agent h3")).to_have_text("Step 0")
    page.keyboard.press("End")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".agent header")).to_have_text(f"Step {len(played['right-0'][0]) - 1}terminated")

    # Leaving wins over a step whose address is not yet written, as happens during play.
    page.evaluate(
        """() => {
            document.querySelector("[aria-label='Previous step']").click();
            location.hash = "#/runs";
            document.body.click();
        }"""
    )
    expect(page.get_by_label("Filter")).to_be_visible()
    assert page.url.endswith("#/runs")


def test_dragging_zooms_in_on_finer_points_and_back_undoes_it(page, expect, recorded):
    page.goto(f"{recorded[0]}/#/curves?project=poles&by=config:bias")
    score = chart(page, "Score")
    expect(score.locator(".legend .label")).to_have_text(["bias = 0.4", "bias = 0.6"])
    area, plot = score.locator(".area"), score.locator(".plot")
    area.drag_to(area, source_position={"x": 100, "y": 50}, target_position={"x": 200, "y": 50})
    start, stop = (int(re.search(f"{name}=(\\d+)", page.url)[1]) for name in ("from", "to"))
    page.wait_for_function(
        "([plot, start, stop]) => plot.data.at(-1).x.every((step) => start <= step && step <= stop)",
        arg=[plot.element_handle(), start, stop],
    )
    page.go_back()
    page.wait_for_function("([plot, stop]) => plot.data.at(-1).x.at(-1) > stop", arg=[plot.element_handle(), stop])


def test_the_legend_has_the_final_score_of_all_seeds_and_a_line_is_dotted_without_some(server, store, page, expect):
    record_uneven_seeds(store)
    page.goto(f"{server.http_url}/#/curves?project=uneven&stat=median")
    score = chart(page, "Score")
    expect(score.locator(".legend button")).to_have_text(["strong92", "weak32"])
    expect(score.locator(".notes")).to_have_text("where seeds are missing")
    expect(score.locator(".js-line").first).to_be_attached()
    dotted, solid = score.locator(".plot").evaluate("plot => plot.data.slice(2, 4)")
    assert (solid["line"]["dash"], solid["y"]) == ("solid", [92, 92, *[None] * 8])
    assert (dotted["line"]["dash"] != "solid", list(filter(None, dotted["x"]))) == (True, list(range(2, 11)))


def test_unlike_runs_have_lines_of_their_own_and_the_phase_outlasts_other_views(server, store, page, expect):
    for lr, id in [(0.1, "CartPole-v1"), (0.001, "CartPole-v1"), (0.001, "Acrobot-v1")]:
        with rollbook.init(name="dqn", config={"lr": lr}, url=store) as run:
            env = run.wrap(gymnasium.make(id, max_episode_steps=3), phase="eval")
            env.reset()
            for _ in range(3):
                env.step(0)
            recorder = run.recorder()
            play(recorder, 1, 50)
            play(recorder, 1, 50, ends=False)
    page.goto(f"{server.http_url}/#/curves")
    expect(chart(page, "Score in train").locator(".notes")).to_have_text("3 interrupted episodes left out")
    page.get_by_label("Phase").select_option("eval")
    score = chart(page, "Score in eval")
    labels = ["dqn, lr=0.001, Acrobot-v1", "dqn, lr=0.1, CartPole-v1", "dqn, lr=0.001, CartPole-v1"]
    tabs = page.locator("#sections")
    for way in (None, tabs.get_by_role("link", name="Curves"), page.get_by_role("link", name="Curves of 3 runs")):
        if way:
            tabs.get_by_role("link", name="Runs").click()
            way.click()
        expect(score.locator(".legend .label")).to_have_count(3)
        assert set(score.locator(".legend .label").all_inner_texts()) == set(labels)
        expect(page).to_have_title(re.compile("^Curves in eval"))

    page.get_by_label("Group by").select_option("name")
    expect(score.locator(".legend button")).to_have_text(["dqn, Acrobot-v1-3", "dqn, CartPole-v13"])
    expect(score.locator(".notes")).to_have_text("Pooled runs differ in lr")
    expect(score.locator(".point")).to_have_count(2)
    score.locator(".area").press("Enter")
    expect(page.locator(".episodes td.value")).to_have_text(["-3"])
    page.locator(".episodes td a").click()
    page.locator(".run-header .tabs").get_by_role("link", name="Curves").click()
    expect(score.locator(".legend b")).to_have_text(["-3"])


def test_a_transformed_reward_is_never_called_a_score(server, page, expect):
    send_episodes(server.url, "true", [210])
    send_episodes(server.url, "clipped", [12, None], transformed=True)
    page.goto(f"{server.http_url}/#/curves")
    both = chart(page, "Score and transformed reward")
    expect(both.locator(".legend button")).to_have_text(["g210", "g, transformed reward12"])
    expect(both.locator(".notes")).to_have_text("1 with a lost reward left out")
    page.get_by_label("Filter").fill("clipped")
    expect(chart(page, "Transformed reward").locator(".point")).to_have_count(1)  # the keys work once it is drawn
    chart(page, "Transformed reward").locator(".area").press("Enter")
    expect(page.locator(".episodes th.value")).to_have_text("Transformed reward")


def test_the_list_shows_and_filters_exited_runs_and_lost_writers(server, page, expect, command):
    rollbook.init("raw", name="whole", url=server.url).finish()
    for writer, end in [({"id": "w1"}, runs_pb2.END_EXITED), ({"id": "w2", "parent": "w1"}, runs_pb2.END_LOST)]:
        with raw_client.Call(server.url, raw_client.writer(**writer)) as call:
            assert not call.send(status=runs_pb2.WriterStatus(time_micros=raw_client.NOW, end=end))
    page.goto(server.http_url)
    expect(page.locator("td.name")).to_have_count(2)
    page.get_by_label("State").select_option("exited")
    expect(page.locator("td .badge")).to_have_text(["exited", "1 writer lost"])
    for arguments in (("runs", "--state", "exited"), ("show", "r1")):
        printed = str(command(*arguments, "--url", server.url))
        assert ("exited" in printed, "writers lost: 1" in printed, "whole" in printed) == (True, True, False)


def test_a_q_tables_versions_policy_and_changes(page, expect, recorded):
    page.goto(f"{recorded[0]}/#/curves?project=poles&run=left-0")
    page.get_by_role("link", name="Q-tables").click()
    expect(page.locator("td.policy")).to_have_text(["0 → 1", "1", "0"])
    page.get_by_label("Show", exact=True).select_option("changed")
    expect(page.locator(".q")).to_have_text(["1", "4+4", "1.5+0.5", "2"])
    page.get_by_label("Version", exact=True).select_option("0")
    expect(page.locator(".q")).to_have_text(["1", "0", "1", "2", "5", "5"])
    page.locator("canvas").click(position={"x": 10, "y": 10})
    expect(page.locator(".q")).to_have_text(["1", "0"])


def test_markup_stays_text_and_what_is_not_finite_breaks_nothing(page, expect, recorded):
    def assert_no_markup():
        assert page.locator("img[src=x]").count() == 0

    page.goto(recorded[0])
    row = page.locator("tr").filter(has=page.locator("td.name", has_text=MARKUP))
    expect(row.locator("td.text")).to_contain_text([MARKUP, MARKUP])
    page.get_by_label("Group by").select_option(f"config:{MARKUP}")
    page.get_by_label("Key 2").select_option("config:rate")
    expect(page.locator("th.config")).to_contain_text([MARKUP, "rate"])
    expect(page.locator(".group").first.locator("td.config")).to_contain_text([MARKUP, "NaN"])
    assert_no_markup()
    page.get_by_label("Group by").select_option("run")
    assert_no_markup()
    row.locator(".badge.lost").click()
    expect(page.get_by_role("heading", name="What could not be recorded")).to_be_visible()
    expect(page.locator("h1")).to_have_text(MARKUP)
    page.get_by_role("link", name="Q-tables").click()
    expect(page.locator(".q")).to_have_text(["NaN", "-∞"])
    assert_no_markup()

    page.locator(".tabs").get_by_role("link", name="Curves").click()
    expect(chart(page, "Win rate").locator(".legend .label")).to_have_text([MARKUP, "other"])
    for title in ("huge", "tiny"):
        chart(page, title).scroll_into_view_if_needed()
        expect(chart(page, title).locator(".point")).to_have_count(4)
    expect(chart(page, "never")).to_contain_text("All of them are NaN or infinite")
    expect(chart(page, "Score")).to_contain_text("2 NaN or ∞ left out")
    chart(page, "Score").locator(".area").press("Home")
    page.keyboard.press("Enter")
    expect(page.locator(".worst td.value")).to_have_text(["NaN"])
    assert_no_markup()
    page.locator(".worst a").click()
    expect(page.locator(".agent.chosen code")).to_have_text(["[nan, 1.0]", MARKUP, "NaN", "1.0", MARKUP])
    expect(page.locator(".messages td")).to_have_text([MARKUP, "camera", MARKUP])
    assert_no_markup()
    pixels = page.locator(".agent img").evaluate(
        """async (image) => {
            await image.decode();
            const canvas = new OffscreenCanvas(48, 32).getContext("2d");
            canvas.drawImage(image, 0, 0);
            return [...canvas.getImageData(0, 0, 48, 32).data];
        }"""
    )
    np.testing.assert_array_equal(np.reshape(pixels, (32, 48, 4))[..., :3], FRAME)


def test_light_and_dark_follow_the_system_until_one_is_chosen(page, recorded):
    def is_dark():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].partition(",")[0]) < 128

    page.goto(recorded[0])
    page.get_by_role("button", name="Dark theme").wait_for()
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    page.get_by_role("button", name="Light theme").wait_for()
    assert is_dark()
    page.get_by_role("button", name="Light theme").click()
    page.reload()
    page.get_by_role("button", name="Dark theme").wait_for()
    assert not is_dark()


def test_an_address_that_leads_nowhere_says_what_to_do(page, expect, recorded, problems):
    page.goto(recorded[0])
    for fragment, advice in [
        ("nowhere", "Go to the list of runs"),
        ("runs?q=nothing&sort=up&limit=-1", "Change the filter"),
        ("run?run=deleted", "Choose one from the list"),
        ("curves?project=poles&from=999999&points=x&stat=y&at=z", "a wider range of steps"),
        ("episode?run=left-0&stream=none&episode=3", "has no episode 3"),
    ]:
        page.goto(f"{recorded[0]}/#/{fragment}")
        expect(page.locator(".state").first).to_contain_text(advice)
    forgive(problems, "404")


def test_a_live_run_advances_and_troubles_come_and_go(page, expect, store, tmp_path, monkeypatch, problems):
    note = tmp_path / "note"
    dashboard.read_with(monkeypatch, dashboard.warning_reader, store, note)
    page.add_init_script("{ const later = setTimeout; setTimeout = (call, wait) => later(call, Math.min(wait, 200)); }")
    with serving_in_thread(Settings(store, port=0, http_port=0)) as server:
        page.goto(server.http_url)
        expect(page.locator(".state")).to_contain_text("No runs yet")
        with rollbook.init(name="live", url=server.url) as run:
            recorder = run.recorder()
            record_steps(recorder, 0, 100)
            assert run.flush()
            page.get_by_role("link", name="live", exact=True).click()
            expect(page.locator(".run-header .badge")).to_have_text("running")
            expect(chart(page, "Score").locator(".legend b")).to_have_text("100")
            note.write_text("a replica cannot be reached")
            record_steps(recorder, 0, 250)
            run.log({"loss": 0.5})
            assert run.flush()
            expect(chart(page, "Score").locator(".legend b")).to_have_text("250")
            expect(chart(page, "Score").locator(".point")).to_have_count(2)
            expect(chart(page, "loss").locator(".legend b")).to_have_text("0.5")
            expect(page.locator(".notice")).to_have_text("a replica cannot be reached")
            note.unlink()
        expect(page.locator(".run-header .badge")).to_have_text("finished")
        expect(page.locator(".notice")).to_have_count(0)
        assert problems == []

        note.mkdir()  # reading it fails, as a bucket that is away would
        page.get_by_label("Detail").select_option("512")
        expect(chart(page, "Score").get_by_role("button", name="Try again")).to_be_visible()
        expect(page.locator(".notice")).to_contain_text("Is a directory")
        note.rmdir()
        expect(page.locator(".state.failed, .notice, .chart.stale")).to_have_count(0)
    expect(page.locator(".notice")).to_contain_text("What you see may be out of date")
    expect(chart(page, "Score").locator(".point")).to_have_count(2)
    page.close()
    forgive(problems, "ERR_CONNECTION|ERR_EMPTY|500|503")


def test_a_link_survives_signing_in_the_token_is_in_no_address_and_one_can_sign_out(serve, page, expect, problems):
    """`serve` comes first, so that the page is closed before its server is killed."""
    server, asked, methods = serve("--token", "sesame"), [], []
    page.on("request", lambda sent: asked.append(sent.url))
    page.on("request", lambda sent: sent.is_navigation_request() and methods.append(sent.method))
    rollbook.init("private", id="kept", url=server.url, token="sesame").finish()
    page.goto(f"{server.http_url}/#/run?project=private&run=kept")
    for token in ("wrong", "sesame"):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        if token == "wrong":
            expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
    expect(page.locator("h1")).to_have_text("kept")
    assert "sesame" not in "".join(asked) + page.content()
    assert page.evaluate("document.cookie") == ""

    page.go_back()
    page.reload()  # which would send a form again, if the history had one
    expect(page.locator("h1")).to_have_text("kept")
    assert methods.count("POST") == 2
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert (page.get_by_role("alert").count(), page.context.cookies()) == (0, [])
    forgive(problems, "401")

"""Media and files in Chromium. Any console error, dialog or outside request fails."""

import numpy as np
import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support.dashboard import MARKUP
from support.videos import frame, play_a_video, record_episodes, shown_frame

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving_in_thread(Settings(tmp_path_factory.mktemp("store"), port=0, http_port=0)) as server:
        yield server


def test_a_video_shows_the_frame_of_each_step_and_a_checkpoint_arrives_whole(served, page, expect):
    play_a_video(page, expect, served.url, served.http_url)


def test_the_slider_shows_each_name_at_its_step_and_follows_a_live_run_beside_another(served, page, expect):
    with rollbook.init("slider", id="other", name="other", url=served.url) as run:
        run.log({"said": rollbook.Text("from the other")}, step=15)
    with rollbook.init("slider", id="r", url=served.url) as run:
        for step in range(0, 200, 10):
            run.log({"seen": rollbook.Image(frame(step)), "weights": rollbook.Histogram([step, step + 1])}, step=step)
        for text in ("first", "second"):
            run.log({"said": rollbook.Text(text)}, step=20)
        assert run.flush()
        asked = []
        page.on("request", lambda sent: sent.url.endswith("/media_version") and asked.append(sent))
        page.goto(f"{served.http_url}/#/media?project=slider&run=r")
        steps, said = page.locator(".media-card footer b"), page.locator(".media-card").last
        expect(steps).to_have_text(["step 190", "step 190", "step 20"])
        assert len(asked) == 3
        run.log({"seen": rollbook.Image(frame(200))}, step=200)
        assert run.flush()
        expect(steps.first).to_have_text("step 200")

    page.get_by_role("slider").fill("1")
    expect(steps).to_have_text(["step 10", "step 10"])
    expect(said).to_contain_text("The first is at step 20.")
    expect(page.locator(".bars .x span")).to_have_text(["10", "2 values", "11"])
    expect(page.locator(".spread .y span")).to_have_text(["191", "0"])
    expect(image := page.locator(".media-card img")).to_have_css("image-rendering", "pixelated")
    assert shown_frame(image) == 10
    for text in ("first", "second"):  # they share a step
        said.get_by_label("Later version").click()
        expect(said.locator("pre")).to_have_text(text)

    page.goto(f"{served.http_url}/#/curves?project=slider&run=r&run=other")
    page.get_by_role("link", name="Media", exact=True).click()
    expect(page.locator(".media-card pre")).to_have_text(["second", "from the other"])
    expect(page.locator(".media-card").nth(1)).to_contain_text("This run has no image of this name.")


def test_names_and_texts_stay_text(served, page, expect):
    names = ["../../x", MARKUP, "two\r\nlines; 'é\"", "x" * 1000]
    with rollbook.init("a&b=c", id="r #?", url=served.url, strict=True) as run:
        for step, name in enumerate(names):
            run.save(name.encode(), name=name, step=-step + 9)
        run.log({MARKUP: rollbook.Text(f"{MARKUP}\n<script>alert(1)</script>"), "long": rollbook.Text("é" * 90_000)})
    page.goto(f"{served.http_url}/#/files?project=a%26b%3Dc&run=r+%23%3F")
    expect(page.locator("td.name")).to_have_count(len(names))
    assert page.locator("td.name").all_text_contents() == names
    assert page.evaluate("document.body.scrollWidth <= innerWidth")
    for link, name in zip(page.locator(".files a").all(), names, strict=True):
        with page.expect_download() as download:
            link.click()
        assert download.value.path().read_bytes() == name.encode()
        assert not set(download.value.suggested_filename) & set("/\r\n")

    page.get_by_role("link", name="Media", exact=True).click()
    expect(page.locator(".media-card h2")).to_have_text([MARKUP, "long"])
    expect(page.locator("pre")).to_have_text([f"{MARKUP}\n<script>alert(1)</script>", "é" * 20_000])
    expect(page.locator(".media-card").last).to_contain_text("This is the start of 180 kB.")
    expect(page.locator("main :is(img, script)")).to_have_count(0)


def test_an_episode_whose_steps_were_not_kept_still_has_its_video(served, page, expect):
    with rollbook.init("unsampled", id="r", url=served.url) as run:
        record_episodes(run, 1, video_every=1, sample=0)
        run.log({"logged": rollbook.Video(np.stack([frame(7)] * 2))})
    page.goto(f"{served.http_url}/#/media?project=unsampled&run=r")
    expect(page.locator(".media-card video")).to_have_count(2)
    page.get_by_role("link", name="Episode #").click()
    expect(page.locator(".episode-video video")).to_have_js_property("readyState", 4)

"""Plays an episode's video beside its traces and downloads a checkpoint, in a browser and as a person would."""

import numpy as np

import rollbook

STEPS = 70  # more than two key frames
CHECKPOINT = np.random.default_rng(0).bytes(9 << 20)  # three chunks
# Each of a frame's eight stripes is a bit of its number, which survives a lossy encoding.
_SHOWN_FRAME = """(picture) => {
    const context = new OffscreenCanvas(8, 1).getContext("2d");
    context.imageSmoothingEnabled = false;
    context.drawImage(picture, 0, 0, 8, 1);
    const { data } = context.getImageData(0, 0, 8, 1);
    return [...Array(8).keys()].reduce((sum, bit) => sum + (data[4 * bit] > 127 ? 2 ** bit : 0), 0);
}"""


def frame(number):
    bits = (number >> np.arange(8)) & 1
    return np.tile((255 * bits).astype(np.uint8).repeat(16)[None, :, None], (63, 1, 3))


class Counter:
    """Its picture shows 100 times its episode, plus the steps that it has taken."""

    render_mode, number = "rgb_array", 0

    def __init__(self):
        self.metadata = {"render_fps": 29.97}

    def render(self):
        return frame(self.number)


def record_episodes(run, episodes, **options):
    recorder = run.recorder(env=(env := Counter()), **options)
    for episode in range(episodes):
        env.number = 100 * episode % 200
        recorder.reset(env.number)
        for t in range(STEPS):
            env.number += 1
            recorder.step(t, env.number, 1.0, t == STEPS - 1)


def shown_frame(picture):
    """The number in the pixels of a canvas, a video or an image."""
    return picture.evaluate(_SHOWN_FRAME)


def play_a_video(page, expect, grpc_url, http_url):
    """It records the project `videos`. The caller's `page` watches the console."""
    with rollbook.init("videos", id="videos", url=grpc_url, strict=True) as run:
        record_episodes(run, 4, video_every=3)
        run.save(CHECKPOINT, name="model.pt")
    page.goto(f"{http_url}/#/episodes?project=videos&run=videos")
    expect(page.locator("tr:has(.badge.video) a")).to_have_text(["#3", "#0"])

    page.get_by_role("link", name="Media", exact=True).click()
    video = page.locator(".media-card video")
    expect(video).to_have_js_property("readyState", 4)
    video.evaluate("video => { video.muted = true; return video.play(); }")
    expect(video).not_to_have_js_property("currentTime", 0)
    assert 100 <= shown_frame(video) <= 100 + STEPS
    page.get_by_role("link", name="Episode #3").click()

    canvas, slider, obs = page.locator(".episode-video canvas"), page.get_by_role("slider"), page.locator(".agent code")

    def expect_step(t):
        expect(canvas).to_have_attribute("data-frame", str(t))
        expect(obs.first).to_have_text(str(100 + t))
        assert shown_frame(canvas) == 100 + t

    expect_step(0)
    for t in (59, 60, 29, 1, 31):
        slider.fill(str(t))
        expect_step(t)
    canvas.evaluate(
        f"""canvas => new MutationObserver(() => {{
            (window.played ??= []).push([Number(canvas.dataset.frame), ({_SHOWN_FRAME})(canvas)]);
        }}).observe(canvas, {{ attributeFilter: ["data-frame"] }})"""
    )
    page.get_by_label("Speed").select_option("60")
    page.get_by_role("button", name="Play").click()
    expect_step(STEPS)
    played = page.evaluate("window.played")
    assert len(played) > 2
    assert played == sorted([t, 100 + t] for t, _ in played)

    page.get_by_role("link", name="Files", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download model.pt").click()
    assert (download.value.suggested_filename, download.value.path().read_bytes() == CHECKPOINT) == ("model.pt", True)

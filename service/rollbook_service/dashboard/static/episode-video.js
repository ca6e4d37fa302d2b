// An episode's video in a replay. It never runs by its own clock: it seeks to each step, so it cannot drift from the traces.

import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { count } from "./format.js";
import { VideoSource, downloadLink } from "./stored-files.js";
import { placeholder } from "./widgets.js";

const offer = (command) =>
  command &&
  h(
    "details",
    { class: "card render-command", key: "command" },
    h("summary", {}, "Make a video of this episode"),
    h("pre", {}, command),
    h("p", { class: "muted" }, "Run it where the env is installed, with ROLLBOOK_URL set to this store. If a package registers the env, name it, as in --import ale_py."),
  );

/** Returns what looks for the video, given the run's version and whether the episode has no steps to replay. */
export function episodeVideo(element, subject, playhead, signal) {
  const query = new Query("episode_video", signal, draw);
  const source = new VideoSource(signal, draw);
  const decoder = h("video", { preload: "auto", playsinline: true, onloadeddata: seek, onseeked: paint, onerror: source.onError });
  let [isAlone, sought] = [false, null];
  const found = () => query.result?.version;
  const isTimed = () => found().fps && found().frames;

  playhead.observe(draw);
  signal.addEventListener("abort", () => decoder.removeAttribute("src"));

  function draw() {
    const version = found();
    if (!version || !(playhead.range || isAlone)) return render(element, playhead.range && (query.error ? placeholder(query) : offer(query.result?.command)));
    source.want(subject.run, version);
    const isInStep = playhead.range && isTimed();
    const isOver = isInStep && playhead.t >= version.frames;
    const picture = isInStep
      ? h("canvas", { "data-over": isOver, role: "img", "aria-label": "The video's frame at this step" })
      : h("video", { src: source.url, controls: true, playsinline: true, onerror: source.onError });
    const caption = isOver ? `The video has no frame after t = ${count(version.frames - 1)}.` : version.name;
    const footer = h("figcaption", {}, h("span", { class: "muted label" }, caption), downloadLink(subject.run, version));
    render(element, h("figure", { class: "card episode-video" }, source.placeholder() ?? picture, footer));
    if (isInStep && source.url && decoder.src !== source.url) [decoder.src, sought] = [source.url, null];
    seek();
  }

  /** One seek at a time, and then one to wherever the playhead has got to. */
  function seek() {
    const canvas = element.querySelector("canvas");
    if (!canvas || !playhead.range || sought !== null || decoder.readyState < decoder.HAVE_CURRENT_DATA) return;
    const frame = Math.min(playhead.t, found().frames - 1);
    if (canvas.dataset.frame === String(frame)) return;
    sought = frame;
    decoder.currentTime = (frame + 0.5) / found().fps; // its middle, which no rounding takes for a neighbour
  }

  function paint() {
    const canvas = element.querySelector("canvas");
    if (canvas && sought !== null) {
      // The encoder adds a row or a column to an odd side.
      canvas.width = Math.min(found().width ?? Infinity, decoder.videoWidth);
      canvas.height = Math.min(found().height ?? Infinity, decoder.videoHeight);
      canvas.getContext("2d").drawImage(decoder, 0, 0);
      canvas.classList.toggle("small", canvas.width < canvas.clientWidth && canvas.height < canvas.clientHeight);
      canvas.dataset.frame = sought;
    }
    sought = null;
    seek();
  }

  return (runVersion, hasNoSteps) => {
    isAlone = hasNoSteps;
    if (!found()) query.want(subject, runVersion);
  };
}

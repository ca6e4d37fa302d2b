// One name of one run in the media view: the version that the slider's step shows, and the way to those around it.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { bytes, count, moment, plural } from "./format.js";
import { bars, spread } from "./histogram.js";
import { keyOf } from "./runs.js";
import { VideoSource, downloadLink } from "./stored-files.js";
import { button, placeholder, sentence } from "./widgets.js";

/** Null stands for the latest. */
export const chosenStep = () => (/^-?\d{1,18}$/.test(address.param("step") ?? "") ? Number(address.param("step")) : null);

/** Several versions may share a step, as an evaluation's videos do. The name `of` then shows its `nth`. */
export const goTo = (step, of = null, nth = null) => address.set({ step, of, nth });

const note = (text) => h("div", { class: "state", key: "note" }, h("p", {}, text));

/** A picture that is shown larger than it is keeps its pixels sharp. */
function markIfSmall({ target }) {
  const [width, height] = [target.naturalWidth ?? target.videoWidth, target.naturalHeight ?? target.videoHeight];
  target.classList.toggle("small", width < target.clientWidth && height < target.clientHeight);
}

export class MediaCard {
  element = h("section", { class: "card media-card" });
  #ending = new AbortController();
  #query = new Query("media_version", this.#ending.signal, () => this.#draw());
  #history = new Query("histograms", this.#ending.signal, () => this.#draw());
  #video = new VideoSource(this.#ending.signal, () => this.#draw());
  #unreadable = null; // the address of an image that the browser could not decode
  #facts = null;

  constructor(run, kind, name) {
    Object.assign(this, { run, kind, name });
  }

  /** It asks again only when `count` or `writers` says that the name's versions may have changed. */
  update(facts) {
    this.#facts = facts;
    this.#draw();
  }

  end() {
    this.#ending.abort();
    this.element.remove();
  }

  #draw() {
    const [{ kind, name, run }, { count: versions, writers, isCompared }, query] = [this, this.#facts, this.#query];
    const [subject, stamp] = [{ run: keyOf(run), kind, name }, `${versions} ${writers}`];
    // While the slider moves, each answer is awaited and shown, and the steps in between are never asked for.
    if (versions && !query.isLoading) query.want({ ...subject, step: chosenStep(), nth: address.param("of") === name ? address.wholeParam("nth") : null }, stamp);
    if (versions > 1 && kind === "histogram") this.#history.want(subject, stamp);
    const missing = versions ? placeholder(query, `the ${kind}`) : note(`This run has no ${kind} of this name.`);
    const owner = isCompared && h("a", { class: "label", href: address.link("media", { project: run.project, run: run.id, step: chosenStep() }), title: run.name }, run.name);
    render(
      this.element,
      h("header", {}, h("h2", { class: "label", title: name }, name), owner),
      h("div", { class: query.isOutdated && !missing ? "shown stale" : "shown" }, missing ?? this.#content(query.result)),
      !missing && this.#footer(query.result),
    );
  }

  #content({ version, content, later }) {
    if (!version) return note(later ? `The first is at step ${count(later.step)}.` : "It has been deleted.");
    if (content.problem) return note(sentence(content.problem));
    if (this.kind === "image") return this.#image(content.url);
    if (this.kind === "histogram") return [bars(content), this.#history.result?.length > 1 && spread(this.#history.result, version.step, goTo)];
    if (this.kind === "text") {
      const rest = content.is_cut && h("p", { class: "muted" }, `This is the start of ${bytes(version.size)}. The download has all of it.`);
      return [h("pre", { tabindex: 0 }, content.text), rest];
    }
    const source = this.#video;
    source.want(keyOf(this.run), version);
    return source.placeholder() ?? h("video", { key: source.url, src: source.url, controls: true, loop: true, playsinline: true, onloadedmetadata: markIfSmall, onerror: source.onError });
  }

  #image(url) {
    if (url === this.#unreadable) return note("The browser cannot read this image, but you can download it.");
    const onerror = () => {
      this.#unreadable = url;
      this.#draw();
    };
    return h("img", { src: url, alt: this.name, onload: markIfSmall, onerror });
  }

  #footer({ version, place, count: versions, earlier, later }) {
    const move = (label, to, name) => button(label, () => goTo(to.step, this.name, to.nth), { class: "quiet", disabled: !to, "aria-label": name });
    const episode = version?.episode != null && version.stream && { project: this.run.project, run: this.run.id, stream: version.stream, episode: version.episode };
    return h(
      "footer",
      {},
      move("←", earlier, "Earlier version"),
      move("→", later, "Later version"),
      version && h("b", { title: moment(version.saved_at) }, `step ${count(version.step)}`),
      h("span", { class: "muted" }, version ? `${count(place + 1)} of ${count(versions)}` : plural(versions, "version")),
      h("span", { class: "links" }, episode && h("a", { href: address.link("episode", episode) }, `Episode #${version.episode}`), version && downloadLink(keyOf(this.run), version)),
    );
  }
}

// One agent's numbers over a whole episode, each as a small line with the replay's cursor on it.

import { h, render } from "./dom.js";
import { agentName, clamp, count, extent, nearest, number, share } from "./format.js";

export class Traces {
  #episode = null;
  #values = [];

  /** `onSeek` is given the step that a pointer asks for. */
  constructor(element, onSeek) {
    Object.assign(this, { element, onSeek });
  }

  draw(episode, t) {
    if (episode !== this.#episode || !this.element.firstChild) this.#build(episode);
    if (!episode.traces.length) return;
    this.element.style.setProperty("--cursor", `${100 * clamp(share(t, [0, episode.length]), 0, 1)}%`);
    const at = nearest(episode.t, t);
    const isAtPoint = episode.every > 1 || episode.t[at] === t;
    episode.traces.forEach((trace, place) => {
      this.#values[place].firstChild.data = isAtPoint || (trace.name === "return" && t > episode.t[at]) ? number(trace.values[at]) : "–";
    });
  }

  #build(episode) {
    this.#episode = episode;
    const seek = (event) => {
      if (!(event.buttons & 1)) return;
      const box = event.currentTarget.getBoundingClientRect();
      event.currentTarget.setPointerCapture(event.pointerId);
      this.onSeek(Math.floor(clamp((event.clientX - box.left) / box.width, 0, 1) * episode.length));
    };
    const trace = ({ name, values }) => {
      const range = extent(values);
      const { line, faults } = paths(episode.t.map((t) => (1000 * t) / episode.length), (1000 * episode.every) / episode.length, values, range);
      const picture = h("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", "aria-hidden": "true" }, h("path", { class: "faults", d: faults }), h("path", { d: line }));
      return h(
        "div",
        { class: "trace", key: name },
        h("header", {}, h("span", { class: "label", title: name }, name), h("span", { class: "muted" }, range[0] < range[1] && `${number(range[0], 3)} to ${number(range[1], 3)}`), h("b", {}, "–")),
        h("div", { class: "strip", onpointerdown: seek, onpointermove: seek }, picture),
      );
    };
    const notes = [
      episode.every > 1 && `One point for every ${count(episode.every)} steps, with their rewards summed.`,
      episode.untraced > 0 && `${count(episode.untraced)} more numbers have no trace; each step shows them.`,
    ].filter(Boolean);
    const title = episode.agents.length > 1 ? `${agentName(episode.agent)} over the episode` : "Over the episode";
    const content = [h("h3", {}, title), notes.length > 0 && h("p", { class: "muted" }, notes.join(" ")), h("div", { class: "traces" }, episode.traces.map(trace))];
    render(this.element, episode.traces.length > 0 && h("section", { class: "card padded" }, content));
    this.#values = [...this.element.querySelectorAll(".trace b")];
  }
}

/** The line through the finite values, and an upright stroke at each NaN or infinity. The last value is held for `width`. */
function paths(xs, width, values, range) {
  let [line, faults, isDrawing] = ["", "", false];
  const isDiscrete = values.every((value) => value === null || Number.isInteger(value));
  values.forEach((value, at) => {
    if (value === null) return;
    const x = xs[at].toFixed(1);
    if (!Number.isFinite(value)) {
      faults += `M${x} 0V100`;
      isDrawing = false;
      return;
    }
    const y = (94 - 88 * share(value, range)).toFixed(1);
    line += isDrawing ? (isDiscrete ? `H${x}V${y}` : `L${x} ${y}`) : `M${x} ${y}h0`;
    isDrawing = true;
  });
  return { line: isDrawing ? `${line}h${width.toFixed(1)}` : line, faults };
}

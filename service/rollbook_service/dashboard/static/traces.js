// The numbers of one life, each as a small line with the replay's cursor on it.

import { h, render } from "./dom.js";
import { agentName, clamp, count, extent, number, share } from "./format.js";

export class Traces {
  #episode = null;
  #values = [];

  /** `onSeek` is given the step that a pointer asks for. */
  constructor(element, onSeek) {
    Object.assign(this, { element, onSeek });
  }

  /** The bold figures are those of `step`, which is step `t` if that has come: a thinned line may lack them. */
  draw(episode, t, step) {
    if (episode !== this.#episode || !this.element.firstChild) this.#build(episode);
    if (!episode.traces.length) return;
    const { first, last } = episode.life;
    this.element.style.setProperty("--cursor", `${100 * clamp(share(t, [first, last + 1]), 0, 1)}%`);
    const figures = new Map(first <= t && t <= last ? step?.figures : []);
    if (step?.isFinal) figures.set("return", episode.life.lost_rewards ? null : episode.traces[1].values.at(-1));
    episode.traces.forEach(({ name }, place) => {
      this.#values[place].firstChild.data = figures.get(name) === null ? "unknown" : number(figures.get(name));
    });
  }

  #build(episode) {
    this.#episode = episode;
    if (!episode.traces.length) return render(this.element);
    const { first, last, life, lost_rewards: hasLostRewards } = episode.life;
    const span = last + 1 - first;
    const seek = (event) => {
      if (!(event.buttons & 1)) return;
      const box = event.currentTarget.getBoundingClientRect();
      event.currentTarget.setPointerCapture(event.pointerId);
      this.onSeek(clamp(first + Math.floor(((event.clientX - box.left) / box.width) * span), first, last));
    };
    const trace = ({ name, t: steps, values }) => {
      const label = episode.stream.transformed && /^(reward|return)(\[\d+])?$/.test(name) ? `transformed ${name}` : name;
      const range = extent(values);
      const { line, faults } = paths(steps.map((t) => (1000 * (t - first)) / span), 1000 / span, values, range);
      const picture = h("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", "aria-hidden": "true" }, h("path", { class: "faults", d: faults }), h("path", { d: line }));
      return h(
        "div",
        { class: "trace", key: name },
        h("header", {}, h("span", { class: "label", title: label }, label), h("span", { class: "muted" }, range[0] < range[1] && `${number(range[0], 3)} to ${number(range[1], 3)}`), h("b", {}, "–")),
        h("div", { class: "strip", onpointerdown: seek, onpointermove: seek }, picture),
      );
    };
    const notes = [
      episode.every > 1 && `A line has the lowest and the highest value of every ${count(episode.every)} steps. The bold figure is this step's.`,
      hasLostRewards && episode.traces[1].t.at(-1) !== last && "A reward could not be kept, so the return is unknown from the first step that has none.",
      episode.untraced > 0 && `${count(episode.untraced)} more numbers have no trace; each step shows them.`,
    ].filter(Boolean);
    const isWhole = span === episode.length;
    const hasOtherLives = episode.lives.some((other) => other.agent === episode.agent && other.life !== life);
    const when = isWhole ? "over the episode" : `from t = ${count(first)} to ${count(last)}`;
    const title = isWhole && episode.agents.length === 1 ? "Over the episode" : `${agentName(episode.agent)}${hasOtherLives ? `, life ${life},` : ""} ${when}`;
    const content = [h("h3", {}, title), notes.length > 0 && h("p", { class: "muted" }, notes.join(" ")), h("div", { class: "traces" }, episode.traces.map(trace))];
    render(this.element, h("section", { class: "card padded" }, content));
    this.#values = [...this.element.querySelectorAll(".trace b")];
  }
}

/** The line through the finite values, and an upright stroke at each NaN or infinity. The last value is held for `width`. */
function paths(xs, width, values, range) {
  let [line, faults, isDrawing] = ["", "", false];
  const isDiscrete = values.every((value) => Number.isInteger(value));
  values.forEach((value, at) => {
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

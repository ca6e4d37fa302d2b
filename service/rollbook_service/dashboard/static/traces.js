// The numbers of one life, each as a small line with the replay's cursor on it.

import * as address from "./address.js";
import { h, render } from "./dom.js";
import { clamp, count, digitsWithin, extent, lifeName, number, share } from "./format.js";
import { discountField, valueNotes } from "./value-notes.js";
import { search } from "./widgets.js";

const FEW_TRACES = 12; // need no filter

export class Traces {
  #built = [];
  #figures = []; // for each bold figure: its trace's name, its digits and its element

  /** `onSeek` is given the step that a pointer asks for. */
  constructor(element, onSeek) {
    Object.assign(this, { element, onSeek });
  }

  /** The bold figures are those of `step`, which is step `t` if that has come: a thinned line may lack them. */
  draw(episode, t, step) {
    if (!episode.traces) return render(this.element);
    const inputs = [episode, address.param("find"), address.param("discount")];
    if (!this.element.firstChild || inputs.some((input, at) => input !== this.#built[at])) this.#build(episode);
    this.#built = inputs;
    const { first, last } = episode.life;
    this.element.style.setProperty("--cursor", `${100 * clamp(share(t, [first, last + 1]), 0, 1)}%`);
    const figures = new Map(step?.isFinal || (first <= t && t <= last) ? step?.figures : []);
    for (const { name, digits, element } of this.#figures) element.textContent = figures.get(name) === null ? "unknown" : number(figures.get(name), digits);
  }

  #build(episode) {
    this.#figures = [];
    const { life, traces, compared, untraced, every } = episode;
    const notes = [
      every > 1 && `A line has the lowest and the highest value of every ${count(every)} steps. The bold figure is this step's.`,
      episode.has_unknown_rewards && "A reward could not be kept, so the return is unknown from the first step that has none.",
      episode.has_value && !compared.length && "The value and the reward differ in shape, so the value is not drawn against the return.",
      untraced > 0 && `${count(untraced)} more numbers have no trace here. Find one by its name.`,
      !traces.length && "No trace has that in its name.",
    ].filter(Boolean);
    const when = life.last + 1 - life.first === episode.length ? "over the episode" : `from t = ${count(life.first)} to ${count(life.last)}`;
    const title = episode.life_count === 1 && when === "over the episode" ? "Over the episode" : `${lifeName(life)}, ${when}`;
    const hasFilter = traces.length > FEW_TRACES || address.param("find") || document.activeElement.closest(".traces-heading");
    const values = compared.length > 0 && [
      h("header", { class: "traces-heading" }, h("h3", {}, "Value against the return that followed"), discountField(episode)),
      compared.map(({ value, followed }) => this.#trace(episode, [value, followed])),
      valueNotes(episode),
    ];
    const plain = [
      h("header", { class: "traces-heading" }, h("h3", {}, title), hasFilter && search("Traces", "find", "find a trace")),
      notes.length > 0 && h("p", { class: "muted" }, notes.join(" ")),
      h("div", { class: "traces" }, traces.map((one) => this.#trace(episode, [one]))),
    ];
    render(this.element, h("div", { class: "stack" }, values && h("section", { class: "card padded compared", key: "compared" }, values), h("section", { class: "card padded" }, plain)));
    this.element.querySelectorAll(".trace b").forEach((element, at) => (this.#figures[at].element = element));
  }

  /** A strip with one line, or with two on one scale. */
  #trace({ life: { first, last }, stream }, lines) {
    const span = last + 1 - first;
    const seek = (event) => {
      if (!(event.buttons & 1)) return;
      const box = event.currentTarget.getBoundingClientRect();
      event.currentTarget.setPointerCapture(event.pointerId);
      this.onSeek(clamp(first + Math.floor(((event.clientX - box.left) / box.width) * span), first, last));
    };
    const range = extent(lines.flatMap((line) => line.values));
    const digits = digitsWithin(range);
    this.#figures.push(...lines.map(({ name }) => ({ name, digits })));
    const label = ({ name }) => {
      const text = stream.transformed && /^(reward|(discounted )?return)(\[\d+])?$/.test(name) ? `transformed ${name}` : name;
      return h("span", { class: "label", title: text }, text);
    };
    const ends = h("span", { class: "muted" }, range[0] < range[1] && range.map((end) => number(end, digits - 1)).join(" to "));
    const keyed = (line, at) => h("span", { class: `line-${at}` }, h("i", { class: "swatch" }), label(line), h("b"));
    const drawn = lines.map(({ t, values }, at) => {
      const { line, faults } = paths(t.map((step) => (1000 * (step - first)) / span), 1000 / span, values, range);
      return [h("path", { class: "faults", d: faults }), h("path", { class: `line-${at}`, d: line })];
    });
    return h(
      "div",
      { class: "trace", key: lines[0].name },
      h("header", {}, lines.length > 1 ? [lines.map(keyed), ends] : [label(lines[0]), ends, h("b")]),
      h("div", { class: "strip", onpointerdown: seek, onpointermove: seek }, h("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", "aria-hidden": "true" }, drawn)),
    );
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

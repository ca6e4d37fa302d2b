// One metric's card: its curves, its legend, and a cursor that a pointer or the keyboard moves.

import * as address from "./address.js";
import { Query } from "./api.js";
import { downloadCsv } from "./chart-csv.js";
import { h, render } from "./dom.js";
import { clamp, count, distinctly, naturally, nearest, number, plural } from "./format.js";
import { legend, swatch } from "./legend.js";
import { MARGIN, axesOf, erase, loadPlotly, plot } from "./plot.js";
import { theme } from "./theme.js";
import { button, empty, failure, loading, placeholder } from "./widgets.js";

const DRAG_PIXELS = 8;
const MOST_READ_OUT = 8;
export const WIN_RATE = "team:win_rate";
const KEYS = "Left and right move along the curve, up and down choose a line, Enter lists the episodes there, plus and minus zoom.";

export class Chart {
  #lines = [];
  #axes = null;
  #cursor = null; // a line's place and a step
  #drag = null; // two steps
  #pointedAt = null; // the key of the line that the legend singles out
  #plotted = [];
  #isInSight = false;
  #script = { isLoaded: false, error: null };
  #settings = null;

  /** `onAnswer` is called when new curves have come. */
  constructor(metric, name, signal, onAnswer) {
    Object.assign(this, { metric, name });
    this.query = new Query("curve", signal, onAnswer);
    this.head = h("header");
    this.canvas = h("div", { class: "plot", "aria-hidden": "true" });
    this.overlay = h("div", { class: "overlay" });
    this.message = h("div", { class: "message" });
    this.legend = h("div", { class: "legend" });
    this.notes = h("div", { class: "notes" });
    this.area = h("div", { class: "area", tabindex: 0, role: "application", ...this.#handlers() }, this.overlay);
    this.area.style.inset = `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px`;
    const frame = h("div", { class: "frame" }, this.canvas, this.area, this.message);
    this.element = h("section", { class: "card chart", "data-metric": metric }, this.head, frame, this.legend, this.notes);
    // A run may log hundreds of names, so only the cards in sight are read.
    const sight = new IntersectionObserver((entries) => this.#redraw((this.#isInSight = entries.at(-1).isIntersecting)), { rootMargin: "200px" });
    const size = new ResizeObserver(() => this.#redraw());
    sight.observe(this.element);
    size.observe(frame);
    signal.addEventListener("abort", () => {
      [this.#settings, this.#axes] = [null, null]; // its events still come while it is taken off the page
      sight.disconnect();
      size.disconnect();
      erase(this.canvas);
    });
    loadPlotly().then(() => (this.#script.isLoaded = true), (error) => (this.#script.error = error)).then(() => this.#redraw());
  }

  /** `request`, `binsOf` and `version` make the query, `styled` gives a line its `key`, `label`, `colour` and `dash`, and `namedPhase` is for the title. */
  draw(settings) {
    this.#settings = settings;
    this.#redraw();
  }

  get lines() {
    return this.#styled(this.query.result?.lines ?? []).sort((a, b) => naturally(a.key, b.key));
  }

  /** What the values are, and of which phase. */
  get title() {
    const name = valueName(this.name, this.query.result?.lines ?? []);
    const phase = !this.metric.startsWith("log:") && this.#settings.namedPhase;
    return phase ? `${name} in ${phase}` : name;
  }

  #styled(lines) {
    return lines.map((line) => this.#settings.styled(line, this.query.result.groups));
  }

  #redraw() {
    if (!this.#settings) return;
    const { request, binsOf, version, scale } = this.#settings;
    if (this.#isInSight || address.param("metric") === this.metric) this.query.want({ ...request, metric: this.metric, bins: binsOf(this.metric) }, version);
    const { result } = this.query;
    const hidden = address.params("hide");
    const isShown = (line) => !hidden.includes(line.key);
    const all = this.lines;
    this.#lines = all.filter(isShown);
    const problem = this.#problem(all);
    this.#axes = problem ? null : axesOf(this.#lines, [request.start, request.stop], scale, this.metric === WIN_RATE ? [0, 1] : []);
    this.element.classList.toggle("stale", this.query.isOutdated && !problem);
    this.element.classList.toggle("blank", !!problem);
    this.element.classList.toggle("large", address.params("large").includes(this.metric));
    render(this.message, problem);
    render(this.head, this.#heading(result, scale));
    render(this.legend, legend(this.query.error ? [] : all, this.metric, (key) => this.#drawOverlay((this.#pointedAt = key))));
    render(this.notes, result && !this.query.error && notes(result, this.#lines, this.metric));
    this.area.setAttribute("aria-label", `${this.title}. ${KEYS}`);
    const inputs = [result, theme(), scale, String(hidden), String(this.#axes?.x), this.canvas.clientWidth, this.canvas.clientHeight];
    if (!problem && this.#isInSight && inputs.some((input, at) => input !== this.#plotted[at])) {
      this.#plotted = inputs;
      plot(this.canvas, this.#lines, this.#styled(result.run_lines).filter(isShown), this.#axes);
    }
    this.#drawOverlay();
  }

  #problem(all) {
    if (this.#script.error) return failure(this.#script.error);
    const waiting = placeholder(this.query, "the curve") ?? (this.#script.isLoaded ? null : loading("the curve"));
    if (waiting || this.#lines.length) return waiting;
    if (all.length) return empty("All lines are hidden", "Press one in the legend to show it.");
    const { nonfinite, lost } = this.query.result;
    const cause = nonfinite ? "All of them are NaN or infinite." : lost ? "Each episode lost a reward." : "Try another phase, or a wider range of steps.";
    return empty("No values here", cause);
  }

  #heading(result, scale) {
    const large = address.params("large");
    const isLarge = large.includes(this.metric);
    const toggle = () => address.set({ large: isLarge ? large.filter((one) => one !== this.metric) : [...large, this.metric] });
    const download = () => downloadCsv(this.title, this.#lines, this.#styled(result.run_lines).filter((own) => this.#lines.some((line) => line.key === own.key)));
    const hasNoWins = this.metric === WIN_RATE && result?.lines.length > 0 && result.lines.every((line) => line.value.every((value) => value === 0));
    return [
      h("h3", { title: this.title }, this.title),
      hasNoWins && h("span", { class: "muted", key: "wins", title: "A result comes from win or team_ranking, in the last info or in annotate" }, "no wins"),
      result?.nonfinite > 0 && h("span", { class: "badge lost", key: "nan" }, `${count(result.nonfinite)} NaN or ∞ left out`),
      scale === "log" && this.#axes?.isLog === false && h("span", { class: "muted", key: "log" }, "linear: not all above 0"),
      button("CSV", download, { class: "quiet", key: "csv", "aria-label": `Download ${this.title} as CSV`, disabled: !this.#axes || this.query.isOutdated }),
      button(isLarge ? "Shrink" : "Enlarge", toggle, { class: "quiet", "aria-label": `${isLarge ? "Shrink" : "Enlarge"} ${this.title}` }),
    ];
  }

  #drawOverlay() {
    const singled = this.#axes && this.#lines.length > 1 && this.#lines.find((line) => line.key === this.#pointedAt);
    this.element.classList.toggle("singling", !!singled);
    if (!this.#axes) return render(this.overlay);
    const percent = (part) => `${100 * clamp(part, 0, 1)}%`;
    const span = (kind, steps) => {
      const [from, to] = steps.map(this.#axes.across).toSorted((a, b) => a - b);
      return to >= 0 && from <= 1 && h("div", { class: kind, key: kind, style: { left: percent(from), right: percent(1 - to) } });
    };
    const point = this.#point();
    const left = point && percent(this.#axes.across(point.step));
    render(
      this.overlay,
      this.#settings.selected && span("selected", this.#settings.selected),
      singled && this.#outline(singled),
      this.#drag && span("brush", this.#drag),
      point && [
        h("div", { class: "rule", key: "rule", style: { left } }),
        h("div", { class: "dot", key: "dot", style: { left, bottom: percent(this.#axes.up(point.line.value[point.at])), background: point.line.colour } }),
        this.#readOut(point),
      ],
    );
  }

  /** A line once more, to lie above the others. */
  #outline(line) {
    const corners = line.step.map((step, at) => [this.#axes.across(step), 1 - this.#axes.up(line.value[at])].map((part) => (1000 * part).toFixed(1)).join(" "));
    return h("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" }, h("path", { d: `M${corners.join("L")}h0`, stroke: line.colour }));
  }

  #readOut({ line: chosen, at, step }) {
    const after = chosen.after[at];
    const others = this.#lines.filter((line) => line === chosen || line.after.includes(after));
    others.sort((a, b) => b.value[b.after.indexOf(after)] - a.value[a.after.indexOf(after)]);
    const first = clamp(others.indexOf(chosen) - MOST_READ_OUT / 2, 0, Math.max(others.length - MOST_READ_OUT, 0));
    const text = distinctly(others.map((line) => line.value[line.after.indexOf(after)]));
    const row = (line) => {
      const own = line.after.indexOf(after);
      const interval = line.low[own] != null && `${number(line.low[own], 3)} to ${number(line.high[own], 3)}, `;
      const seeds = line.runs.length > 1 && [interval, `${line.n_runs[own]} of ${plural(line.runs.length, "run")}`];
      const cells = [swatch(line), h("span", { class: "label" }, line.label), h("b", {}, text(line.value[own])), h("span", { class: "muted" }, seeds)];
      return h("div", { class: line === chosen ? "row chosen" : "row" }, cells);
    };
    const side = this.area.getBoundingClientRect().bottom + 50 + 19 * Math.min(others.length, MOST_READ_OUT) > innerHeight ? "above" : "below";
    const title = h("div", { class: "muted title" }, stepsText(after + 1, step));
    return h("div", { class: `read-out ${side}`, key: "read-out", role: "status" }, title, others.slice(first, first + MOST_READ_OUT).map(row));
  }

  #point() {
    if (!this.#cursor || !this.#axes) return null;
    const line = this.#lines[Math.min(this.#cursor.place, this.#lines.length - 1)];
    const at = nearest(line.step, this.#cursor.step);
    return { line, at, step: line.step[at] };
  }

  #open() {
    const point = this.#point();
    if (!point) return;
    const at = `${point.line.after[point.at] + 1}-${point.step}`;
    address.set({ metric: this.metric, line: point.line.key, at, each: null, in: null }, { remember: true });
  }

  #handlers() {
    const stepAt = (event) => {
      const [box, [start, stop]] = [this.area.getBoundingClientRect(), this.#axes.x];
      return start + clamp((event.clientX - box.left) / box.width, 0, 1) * (stop - start);
    };
    const aim = (event) => {
      const [box, step] = [this.area.getBoundingClientRect(), stepAt(event)];
      const distances = this.#lines.map((line) => {
        const at = nearest(line.step, step);
        const across = (this.#axes.across(line.step[at]) - this.#axes.across(step)) * box.width;
        return Math.hypot(across, box.bottom - this.#axes.up(line.value[at]) * box.height - event.clientY);
      });
      this.#cursor = { place: nearest(distances, 0), step };
    };
    let pressed = null;
    const leave = () => {
      [pressed, this.#drag, this.#cursor] = [null, null, null];
    };
    const handlers = {
      onpointerdown: (event) => {
        if (event.button !== 0) return;
        pressed = { x: event.clientX, step: stepAt(event) };
        this.area.setPointerCapture(event.pointerId);
      },
      onpointermove: (event) => {
        aim(event);
        if (pressed && Math.abs(event.clientX - pressed.x) > DRAG_PIXELS) this.#drag = [pressed.step, stepAt(event)];
      },
      onpointerup: (event) => {
        const [wasPressed, drag] = [pressed, this.#drag];
        [pressed, this.#drag] = [null, null];
        aim(event);
        if (drag) zoom(Math.min(...drag), Math.max(...drag));
        else if (wasPressed) this.#open();
      },
      onpointerleave: leave,
      onpointercancel: leave,
      onblur: () => (this.#cursor = null),
      onfocus: () => (this.#cursor ??= { place: 0, step: this.#settings.selected?.[1] ?? this.#axes.x[1] }),
      onkeydown: (event) => this.#onKey(event),
    };
    const drawing = (handler) => (event) => {
      if (this.#axes) handler(event);
      this.#drawOverlay();
    };
    return Object.fromEntries(Object.entries(handlers).map(([name, handler]) => [name, drawing(handler)]));
  }

  #onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    this.#cursor ??= { place: 0, step: this.#axes.x[1] };
    const { line, at, step } = this.#point();
    const move = (points) => (this.#cursor.step = line.step[clamp(at + points, 0, line.step.length - 1)]);
    const turn = (places) => (this.#cursor.place = (this.#cursor.place + places + this.#lines.length) % this.#lines.length);
    const [stride, width] = [event.shiftKey ? 10 : 1, this.#axes.x[1] - this.#axes.x[0]];
    const action = {
      ArrowLeft: () => move(-stride),
      ArrowRight: () => move(stride),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      ArrowUp: () => turn(-1),
      ArrowDown: () => turn(1),
      "+": () => zoom(step - width / 8, step + width / 8),
      "-": () => address.set({ from: null, to: null }, { remember: true }),
      Enter: () => {
        this.#open();
        document.querySelector(".episodes")?.focus();
      },
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}

/** What a reader must know to trust the lines. */
function notes({ absent, interrupted, lost, per_point: perPoint }, lines, metric) {
  const keys = [...new Set(lines.flatMap((line) => line.differing))].sort(naturally);
  const pooled = lines.filter((line) => line.differing.length).map((line) => `${line.label}: ${line.differing.join(", ")}`);
  const hasGaps = lines.some((line) => line.n_runs.some((runs) => runs < line.runs.length));
  return [
    keys.length > 0 && h("span", { class: "pooled", key: "pooled", title: pooled.join("\n") }, `Pooled runs differ in ${keys.join(", ")}`),
    metric === WIN_RATE && perPoint > 0 && h("span", { key: "matches" }, `A run has about ${count(Math.round(perPoint))} ${Math.round(perPoint) === 1 ? "match" : "matches"} in a point`),
    hasGaps && h("span", { key: "gaps" }, swatch({ dash: "dot", colour: "currentColor" }), "where seeds are missing"),
    absent > 0 && h("span", { key: "absent" }, `${plural(absent, "run")} without a value left out`),
    interrupted > 0 && h("span", { key: "interrupted" }, `${plural(interrupted, "interrupted episode")} left out`),
    lost > 0 && h("span", { key: "lost" }, `${count(lost)} with a lost reward left out`),
  ];
}

/** What to call some values together, each of which says whether it is `transformed`. */
export function valueName(plain, values) {
  if (!values.some((value) => value.transformed)) return plain;
  if (!values.every((value) => value.transformed)) return `${plain} and transformed reward`;
  return plain.startsWith("Top") ? "Top transformed reward" : "Transformed reward";
}

const zoom = (from, to) => address.set({ from: Math.max(0, Math.floor(from)), to: Math.ceil(to) }, { remember: true });
export const stepsText = (first, last) => (first === last ? `Step ${count(last)}` : `Steps ${count(first)} to ${count(last)}`);

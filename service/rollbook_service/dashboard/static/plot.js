// Draws lines and bands with plotly. It is given numbers and colours only: plotly would read a name as markup.

import { extent, share } from "./format.js";
import { chartColours } from "./theme.js";

export const MARGIN = { l: 52, r: 14, t: 8, b: 26 };
const FEW_POINTS = 12;
const LARGEST = 1e300; // beyond it plotly's own arithmetic overflows

let script = null;

/** Its script is large, so only a view with curves asks for it. */
export function loadPlotly() {
  script ??= new Promise((resolve, reject) => {
    const element = Object.assign(document.createElement("script"), { src: "static/plotly.min.js", onload: resolve });
    element.onerror = () => reject(new Error("The script that draws curves did not load. Run pip install plotly on the server, then reload"));
    // As it loads it adds a style sheet for its maps, which the content security policy would refuse with an error.
    document.head.appendChild = (node) => (node.localName === "style" && node.textContent ? node : (document.head.append(node), node));
    document.head.append(element);
  }).finally(() => delete document.head.appendChild);
  return script;
}

/** The ranges of both axes, and where a value lies on each, from 0 to 1. `scale` is `full`, `trim` or `log`, and a linear y axis takes in `always`. */
export function axesOf(lines, [start, stop], scale, always) {
  const values = lines.flatMap((line) => line.value);
  const isLog = scale === "log" && values.every((value) => value > 0);
  const placed = (value) => (isLog ? Math.log10(value) : Math.max(-LARGEST, Math.min(LARGEST, value)));
  let shown = [...values, ...lines.flatMap((line) => [...line.low, ...line.high])].filter((value) => value != null);
  if (scale === "trim") {
    const rising = values.toSorted((a, b) => a - b);
    const [low, high] = [0.25, 0.75].map((part) => rising[Math.round(part * (rising.length - 1))]);
    if (high > low) shown = shown.filter((value) => value >= low - 3 * (high - low) && value <= high + 3 * (high - low));
  }
  const [low, high] = extent([...shown.map(placed), ...(isLog ? [] : always)]);
  const room = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
  const last = extent(lines.map((line) => line.step.at(-1)))[1];
  const x = [start ?? 0, Math.max(stop ?? last * 1.02, (start ?? 0) + 1)];
  const y = [low - room, high + room];
  return { x, y, isLog, across: (step) => share(step, x), up: (value) => share(placed(value), y) };
}

/** Each line has `colour` and `dash`. `faint` lines lie behind the others. */
export function plot(element, lines, faint, axes) {
  const bounded = (values) => values.map((value) => Math.max(-LARGEST, Math.min(LARGEST, value)));
  const stroke = (line, width, opacity) => ({
    x: line.step,
    y: bounded(line.value),
    mode: line.step.length <= FEW_POINTS ? "lines+markers" : "lines",
    line: { color: line.colour, width, dash: line.dash },
    marker: { size: 2.5 * width },
    // A band needs two points.
    ...(line.step.length === 1 && line.low[0] != null && { error_y: { array: [line.high[0] - line.value[0]], arrayminus: [line.value[0] - line.low[0]] } }),
    opacity,
  });
  // Where some seeds have no value, the line is of the others alone, and is dotted.
  const strokes = (line) => {
    const [whole, isWhole] = [stroke(line, 2, 1), line.n_runs.map((runs) => runs === line.runs.length)];
    if (isWhole.every(Boolean)) return [whole];
    const dotted = stretches(isWhole.map((is) => !is)).flatMap((places) => [places[0] - 1, ...places, places.at(-1) + 1, -1]);
    const [x, y] = [whole.x, whole.y].map((values) => dotted.map((at) => values[at] ?? null));
    const marker = { ...whole.marker, color: line.colour, symbol: "circle-open" };
    return [
      { ...whole, x, y, marker, error_y: undefined, line: { ...whole.line, dash: "2px,4px" } },
      { ...whole, y: whole.y.map((value, at) => (isWhole[at] ? value : null)) },
    ];
  };
  const band = (line) => {
    const outline = stretches(line.low.map((low, at) => low != null && line.high[at] != null)).map((places) => [...places.map((at) => [at, line.high]), ...places.reverse().map((at) => [at, line.low])]);
    return {
      x: outline.flatMap((corners) => [...corners.map(([at]) => line.step[at]), null]),
      y: outline.flatMap((corners) => [...bounded(corners.map(([at, edge]) => edge[at])), null]),
      mode: "lines",
      fill: "toself",
      fillcolor: `${line.colour}2b`,
      line: { width: 1, color: `${line.colour}22` },
    };
  };
  const { text, grid } = chartColours();
  const axis = { gridcolor: grid, zerolinecolor: grid, fixedrange: true, ticklabelstandoff: 4 };
  const layout = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: MARGIN,
    showlegend: false,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif", size: 11, color: text },
    xaxis: { ...axis, range: axes.x, exponentformat: notation(axes.x), nticks: Math.round(element.clientWidth / 70) },
    yaxis: { ...axis, range: axes.y, type: axes.isLog ? "log" : "linear", exponentformat: notation(axes.isLog ? axes.y.map((power) => 10 ** power) : axes.y), nticks: 7 },
  };
  const traces = [...lines.map(band), ...faint.map((line) => stroke(line, 1, 0.35)), ...lines.flatMap(strokes)];
  Plotly.react(element, traces, layout, { staticPlot: true });
}

/** Where the prefixes run out plotly would raise exponents with a style attribute, which the page's policy refuses. */
const notation = (range) => (range.every((end) => end === 0 || Math.abs(Math.log10(Math.abs(end))) < 11) ? "SI" : "e");

export function erase(element) {
  window.Plotly?.purge(element);
}

/** The places of each unbroken stretch of true flags. */
function stretches(flags) {
  const found = [[]];
  flags.forEach((flag, at) => (flag ? found.at(-1).push(at) : found.push([])));
  return found.filter((places) => places.length);
}

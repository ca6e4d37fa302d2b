// A histogram's bars, and how the histograms of one name spread over training steps.

import { h } from "./dom.js";
import { compact, count, digitsWithin, extent, nearest, number, share } from "./format.js";

const BANDS = [[0, 6], [1, 5], [2, 4]]; // places among the quantiles: all values, the middle 90% and the middle half
const MEDIAN = 3;
const percent = (part) => `${(100 * part).toFixed(3)}%`;

function axes(kind, plot, [top, bottom], [left, middle, right]) {
  const labels = (name, texts) => h("div", { class: name }, texts.map((text) => h("span", {}, text)));
  return h("figure", { class: `histogram ${kind}`, key: kind }, labels("y", [top, bottom]), plot, labels("x", [left, middle, right]));
}

export function bars({ counts, edges, not_finite: notFinite }) {
  const span = [edges[0], edges.at(-1)];
  const [most, digits] = [extent(counts)[1], digitsWithin(span)];
  const bar = (value, at) => {
    const [from, to] = span[1] > span[0] ? [share(edges[at], span), share(edges[at + 1], span)] : [0.48, 0.52];
    const title = `${number(edges[at], digits)} to ${number(edges[at + 1], digits)}: ${number(value)}`;
    return value > 0 && h("i", { title, style: { left: percent(from), width: percent(to - from), "--height": percent(value / most) } });
  };
  const total = counts.reduce((sum, value) => sum + Number(value), 0);
  const summary = `${number(total)} values${notFinite ? `, ${count(notFinite)} not finite` : ""}`;
  const ends = span.map((edge) => number(edge, digits));
  const plot = h("div", { class: "drawing", role: "img", "aria-label": `${summary}, from ${ends.join(" to ")}` }, counts.map(bar));
  return axes("bars", plot, [number(most), "0"], [ends[0], summary, ends[1]]);
}

/** `history` has a `step` and seven `quantiles` for each histogram. A click calls `go` with the nearest step. */
export function spread(history, step, go) {
  const steps = history.map((one) => one.step);
  const [across, up] = [extent(steps), extent(history.flatMap((one) => one.quantiles))];
  const line = (at) => history.map((one) => `${100 * share(one.step, across)},${100 - 100 * share(one.quantiles[at], up)}`);
  const band = ([low, high]) => h("path", { class: "band", d: `M${[...line(low), ...line(high).reverse()].join("L")}Z` });
  const onclick = ({ currentTarget, clientX }) => {
    const box = currentTarget.getBoundingClientRect();
    go(steps[nearest(steps, across[0] + ((clientX - box.left) / box.width) * (across[1] - across[0]))]);
  };
  const title = "The median, the middle half, the middle 90% and all values, over training steps";
  const picture = h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, BANDS.map(band), h("path", { class: "median", d: `M${line(MEDIAN).join("L")}` }));
  const plot = h("div", { class: "drawing", role: "img", title, onclick, style: { "--cursor": percent(Math.min(share(step, across), 1)) } }, picture);
  return axes("spread", plot, [up[1], up[0]].map((value) => number(value, digitsWithin(up))), [compact(across[0]), "spread over steps", compact(across[1])]);
}

// A chart's legend: each line's name and final value. Pressing one hides it, and pointing at one singles it out.

import * as address from "./address.js";
import { h } from "./dom.js";
import { count, distinctly, plural } from "./format.js";
import { button } from "./widgets.js";

const MOST_LINES = 12; // that are always all listed
const FIRST_LINES = 6;

export const swatch = (line) => h("i", { class: `swatch ${line.dash}`, style: { "border-color": line.colour } });

/** Many lines are ranked by their final values. `onPoint` is given a line's key, or null when it is left. */
export function legend(lines, metric, onPoint) {
  const [hidden, opened] = [address.params("hide"), address.params("legend")];
  const text = distinctly(lines.map((line) => line.final));
  const item = (line) => {
    const isHidden = hidden.includes(line.key);
    const toggle = () => address.set({ hide: isHidden ? hidden.filter((key) => key !== line.key) : [...hidden, line.key] });
    const content = [swatch(line), h("span", { class: "label" }, line.label), h("b", {}, text(line.final))];
    const title = `${line.label}: the final value over ${plural(line.runs.length, "run")}, each in the last tenth of its steps. Press to ${isHidden ? "show" : "hide"} it.`;
    const [point, leave] = [() => onPoint(line.key), () => onPoint(null)];
    return button(content, toggle, { key: line.key, "aria-pressed": String(!isHidden), title, onpointerenter: point, onpointerleave: leave, onfocus: point, onblur: leave });
  };
  if (lines.length <= MOST_LINES) return lines.map(item);
  const isOpen = opened.includes(metric);
  const ranked = lines.toSorted((a, b) => (a.final === null) - (b.final === null) || b.final - a.final);
  const toggle = () => address.set({ legend: isOpen ? opened.filter((one) => one !== metric) : [...opened, metric] });
  const label = isOpen ? `List only the ${FIRST_LINES} that end highest` : `These ${FIRST_LINES} end highest. List all ${count(lines.length)} lines`;
  return [h("div", { class: "ranked" }, (isOpen ? ranked : ranked.slice(0, FIRST_LINES)).map(item)), button(label, toggle, { class: "quiet more", "aria-expanded": String(isOpen) })];
}

// A chart's numbers as a CSV file.

import { h } from "./dom.js";

const HEADER = ["metric", "line", "run", "first_step", "last_step", "value", "low", "high", "runs"];
const FORMULA = /^ *[=+\-@\t\r\n]/; // as in the command line's CSV

/** A row for each point. `runLines` are those of single runs, and only their rows name a `run`. */
export function downloadCsv(title, lines, runLines) {
  const points = (line, run) => line.step.map((step, at) => [title, line.label, run, line.after[at] + 1, step, line.value[at], line.low[at], line.high[at], line.n_runs[at]]);
  const rows = [...lines.flatMap((line) => points(line, null)), ...runLines.flatMap((line) => points(line, line.runs[0][1]))];
  const text = [HEADER, ...rows.map((row) => row.map(cell))].map((cells) => `${cells.join(",")}\r\n`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv;charset=utf-8" }));
  h("a", { href, download: `${title.match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 60) ?? "chart"}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Text is quoted, and gets an apostrophe where a spreadsheet would evaluate it. */
function cell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${FORMULA.test(value) ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

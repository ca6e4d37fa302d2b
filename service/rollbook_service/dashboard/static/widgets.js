// The controls and messages that several views share.

import * as address from "./address.js";
import { h } from "./dom.js";
import { count } from "./format.js";

export const WRITERS_LOST = "writers lost"; // a count of processes, each of which took an unknown number of steps with it
const STATE_HINTS = {
  exited: "The program asked to exit with a code that could not be learned, so it may have failed",
  lost: "The program vanished without saying how it ended",
  damaged: "One of its records cannot be read, or its deletion was cut short. rollbook verify says what to do",
};

export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
export const loading = (what) => h("div", { class: "state loading", key: "loading" }, `Reading ${what}…`);
export const empty = (title, ...advice) => h("div", { class: "state", key: "empty" }, h("strong", {}, title), h("p", {}, advice));
export const button = (label, onclick, more) => h("button", { type: "button", onclick, ...more }, label);
export const stateBadge = (state, damage) => h("span", { class: `badge ${state}`, title: damage ? sentence(damage) : STATE_HINTS[state] }, state);

export function failure(error, retry) {
  const action = retry && button("Try again", retry);
  return h("div", { class: "state failed", role: "alert", key: "failed" }, h("p", {}, sentence(error.message)), action);
}

/** What to show in place of a query's result, if it has none that is fit to show. */
export function placeholder(query, what) {
  if (query.error) return failure(query.error, () => query.retry());
  return query.result ? null : loading(what);
}

/** A menu for a parameter of the address. `options` are [value, label], and `also` is what else a choice changes. */
export function menu(label, name, options, { value = address.choiceParam(name, options.map(([one]) => one)), also } = {}) {
  const onchange = (event) => address.set({ [name]: event.target.value, ...also });
  const items = options.map(([one, text]) => h("option", { value: String(one) }, text));
  const select = h("select", { value: String(value), "aria-label": label, onchange }, items);
  return h("label", { class: "field", key: name }, h("span", {}, label), select);
}

export function checkbox(label, name) {
  const onchange = (event) => address.set({ [name]: event.target.checked ? 1 : null });
  return h("label", { class: "check", key: name }, h("input", { type: "checkbox", checked: !!address.param(name), onchange }), label);
}

export function search(label, name, hint, also) {
  const oninput = (event) => address.set({ [name]: event.target.value, ...also });
  const input = h("input", { type: "search", value: address.param(name) ?? "", placeholder: hint, spellcheck: "false", oninput });
  return h("label", { class: "field wide", key: name }, h("span", {}, label), input);
}

/** A list of [name, value], without those that have no value. */
export function facts(pairs, kind = "facts") {
  const given = pairs.filter((pair) => pair && pair[1] != null);
  return h("dl", { class: kind }, given.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

/** `columns` are [heading, a function from a row to its cell, a class, further properties of the heading]. */
export function table(columns, rows, rowProperties = () => ({})) {
  const head = columns.map(([heading, , kind, more]) => h("th", { scope: "col", class: kind, ...more }, heading));
  const body = rows.map((row) => h("tr", rowProperties(row), columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row)))));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

export function dropsText(run) {
  return run.dropped.map(([reason, times]) => `${reason}: ${count(times)}`).join("; ");
}

/** A run's name, and the tabs of its views. */
export function runHeader(run) {
  const own = { project: run.project, run: run.id };
  const tab = (view, label) => h("a", { href: address.link(view, own), "aria-current": address.view() === view && "page" }, label);
  const crumb = (label, values) => [h("a", { href: address.link("curves", values) }, label), h("span", { class: "muted" }, "/")];
  const siblings = { project: run.project, q: `group="${run.group}"` };
  return h(
    "header",
    { class: "run-header", key: "run" },
    crumb(run.project, { project: run.project }),
    run.group && !run.group.includes('"') && crumb(run.group, siblings),
    h("h1", {}, run.name),
    stateBadge(run.state, run.damage),
    run.dropped.length > 0 && h("a", { class: "badge lost", href: address.link("run", own), title: dropsText(run) }, run.dropped.some(([reason]) => reason === WRITERS_LOST) ? "lost a writer" : "has drops"),
    h("nav", { class: "tabs", "aria-label": "Views of this run" }, tab("curves", "Curves"), tab("episodes", "Episodes"), tab("media", "Media"), tab("files", "Files"), tab("qtable", "Q-tables"), tab("run", "Details")),
  );
}

export const noSuchRun = () =>
  empty("There is no such run", "It may have been deleted. ", h("a", { href: address.link("runs") }, "Choose one from the list"), ".");

// The list of runs.

import * as address from "./address.js";
import { h, render } from "./dom.js";
import { choice, filterControls, noMatch, noRuns } from "./filters.js";
import { compact, count, duration, moment, naturally, plural } from "./format.js";
import { filtered, groupLabel, groupings, keyText, store, varyingKeys } from "./runs.js";
import { WRITERS_LOST, button, dropsText, menu, stateBadge } from "./widgets.js";

const PAGE = 200;
const MOST_CHIPS = 6;

const ownLink = (view, run) => address.link(view, { project: run.project, run: run.id });
const dropCount = (run) => run.dropped.reduce((sum, [, times]) => sum + times, 0);
const figure = (value) => (value == null ? "–" : h("span", { title: count(Math.round(value)) }, compact(value)));

export function runsView(root) {
  return () => {
    const runs = sorted(filtered({ byId: false }));
    const options = groupings(runs);
    const by = address.choiceParam("by", options.map(([value]) => value));
    const picked = runs.filter((run) => address.params("run").includes(run.id));
    const target = picked.length ? picked : runs.filter((run) => run.project === runs[0].project);
    const values = { ...choice(), run: picked.map((run) => run.id), project: soleProject(target) };
    const subject = target.length === runs.length ? plural(runs.length, "run") : picked.length ? `${count(picked.length)} selected` : values.project;
    render(
      root,
      h("h1", { class: "unseen" }, "Runs"),
      store.runs.length > 0 &&
        h(
          "div",
          { class: "controls", key: "controls" },
          filterControls({ allProjects: true }),
          menu("Group by", "by", options),
          runs.length > 0 && h("a", { class: "primary", href: address.link("curves", values) }, h("span", { class: "label" }, `Curves of ${subject}`)),
        ),
      runs.length ? list(runs, by) : store.runs.length ? noMatch() : noRuns(),
    );
  };
}

const soleProject = (runs) => (runs.every((run) => run.project === runs[0]?.project) ? runs[0]?.project : null);

const ORDERS = {
  name: (a, b) => naturally(a.name, b.name),
  state: (a, b) => naturally(a.state, b.state),
  user: (a, b) => naturally(a.user, b.user),
  steps: (a, b) => a.steps - b.steps,
  episodes: (a, b) => a.episodes - b.episodes,
  rate: (a, b) => a.rate - b.rate,
  drops: (a, b) => dropCount(a) - dropCount(b),
  started: (a, b) => a.started_at - b.started_at,
};
const order = () => address.choiceParam("sort", ["-started", ...Object.keys(ORDERS).flatMap((name) => [name, `-${name}`])]);

function sorted(runs) {
  const [compare, sign] = [ORDERS[order().replace("-", "")], order().startsWith("-") ? -1 : 1];
  return runs.toSorted((a, b) => sign * compare(a, b));
}

function list(runs, by) {
  const keysOf = new Map([...Map.groupBy(runs, (run) => run.project)].map(([project, own]) => [project, varyingKeys(own)]));
  const columns = [
    ["Run", "name", (run) => h("a", { href: ownLink("curves", run), title: run.id }, run.name), "name"],
    ["State", "state", (run) => stateBadge(run.state)],
    ["Config", null, (run) => chips(run, keysOf.get(run.project)), "config"],
    ["User", "user", (run) => run.user],
    ["Steps", "steps", (run) => figure(run.steps), "figure"],
    ["Episodes", "episodes", (run) => figure(run.episodes), "figure"],
    ["Steps/s", "rate", (run) => figure(run.rate), "figure"],
    ["Drops", "drops", drops, "figure"],
    ["Started", "started", (run) => (run.started_at ? h("span", { title: moment(run.started_at) }, `${duration(store.now - run.started_at)} ago`) : "unknown"), "figure"],
  ];
  const labelOf = (run) => (by === "run" ? null : by === "group" ? run.group : groupLabel(run, by));
  const groups = [...Map.groupBy(runs, (run) => JSON.stringify([run.project, labelOf(run)])).values()];
  const limit = address.wholeParam("limit") ?? PAGE;
  const listed = new Set(groups.flat().slice(0, limit));
  const row = (run) =>
    h("tr", { key: keyText(run) }, h("td", { class: "pick" }, picker([run], `Select ${run.name}`)), columns.map(([, , cell, kind]) => h("td", { class: kind }, cell(run))));
  const body = (own) => {
    const [project, label] = [own[0].project, labelOf(own[0])];
    // A filter, where one will do, takes in the seeds that start later.
    const isWholeGroup = by === "group" && label && !label.includes('"') && !address.param("q") && !address.param("state");
    const values = { project, by: address.param("by"), ...(isWholeGroup ? { q: `group="${label}"` } : { run: own.map((run) => run.id) }) };
    const name = h("a", { href: address.link("curves", values) }, h("span", { class: label && "muted" }, project, label && " / "), label);
    const heading = h("th", { colspan: columns.length, scope: "rowgroup" }, name, h("span", { class: "muted tally" }, plural(own.length, "run")));
    const top = h("tr", { class: "group" }, h("td", { class: "pick" }, picker(own, `Select all of ${label ?? project}`)), heading);
    return h("tbody", { key: JSON.stringify([project, label]) }, top, own.filter((run) => listed.has(run)).map(row));
  };
  const head = h("thead", {}, h("tr", {}, h("td", { class: "pick" }, picker(runs, "Select all")), columns.map(heading)));
  const rest = runs.length - listed.size;
  return [
    h("div", { class: "card scroll", key: "list" }, h("table", { class: "runs" }, head, groups.filter((own) => listed.has(own[0])).map(body))),
    rest > 0 && h("p", {}, button(`Show more (${count(rest)} left)`, () => address.set({ limit: limit + PAGE }))),
  ];
}

function heading([label, name, , kind]) {
  if (!name) return h("th", { scope: "col" }, label);
  const direction = { [name]: "ascending", [`-${name}`]: "descending" }[order()];
  const first = kind === "figure" ? `-${name}` : name;
  const sort = direction ? (direction === "ascending" ? `-${name}` : name) : first;
  return h("th", { scope: "col", class: kind, "aria-sort": direction }, button(label, () => address.set({ sort })));
}

function picker(runs, label) {
  const picked = new Set(address.params("run"));
  const own = runs.filter((run) => picked.has(run.id)).length;
  const onchange = (event) => {
    for (const run of runs) picked[event.target.checked ? "add" : "delete"](run.id);
    address.set({ run: [...picked] });
  };
  return h("input", { type: "checkbox", "aria-label": label, checked: own === runs.length, indeterminate: own > 0 && own < runs.length, onchange });
}

/** Where runs differ, only the keys in which they do. */
function chips(run, varying) {
  const keys = varying.length ? varying.filter((key) => run.config.has(key)) : [...run.config.keys()];
  const shown = keys.slice(0, MOST_CHIPS);
  const rest = run.config.size - shown.length;
  const chip = (key) => h("span", { class: "chip", title: `${key} = ${run.config.get(key)}` }, h("span", { class: "muted" }, `${key} `), run.config.get(key));
  return [shown.map(chip), rest > 0 && h("a", { class: "more", href: ownLink("run", run), "aria-label": `All of the config of ${run.name}` }, `+${rest}`)];
}

function drops(run) {
  if (!run.dropped.length) return h("span", { class: "muted" }, "–");
  const writers = new Map(run.dropped).get(WRITERS_LOST) ?? 0;
  const parts = [dropCount(run) > writers && compact(dropCount(run) - writers), writers > 0 && `${plural(writers, "writer")} lost`];
  return h("a", { class: "badge lost", href: ownLink("run", run), title: dropsText(run) }, parts.filter(Boolean).join(", "));
}

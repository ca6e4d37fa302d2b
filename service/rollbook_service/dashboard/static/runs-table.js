// The table of the list of runs. A row is a run, or a group that can be opened to show its runs.

import * as address from "./address.js";
import { h } from "./dom.js";
import { compact, count, duration, extent, moment, number, plural, share } from "./format.js";
import { sortable } from "./paging.js";
import { among, picks, setPicked } from "./picks.js";
import { keyOf, keyText, rateOf, store } from "./runs.js";
import { WRITERS_LOST, button, dropsText, stateBadge, table } from "./widgets.js";

const isGroup = (row) => "run_count" in row;
const ofRun = (cell) => (row) => !isGroup(row) && cell(row);
const keysOf = (row) => (isGroup(row) ? (row.ids ?? []).map((id) => [row.project, id]) : [keyOf(row)]);
const scaleOf = (row) => JSON.stringify([row.project, row.env, row.phase, row.transformed]);
const ownLink = (view, run) => address.link(view, { project: run.project, run: run.id });
const dash = () => h("span", { class: "muted" }, "–");
const figure = (value) => (value == null ? dash() : h("span", { title: count(Math.round(value)) }, compact(value)));
const measure = (value) => (value == null ? dash() : h("span", { title: String(value) }, number(value)));

/** `result` is the answer of the query `table`. */
export function runsTable(result) {
  const { groups, keys, metrics } = result;
  const top = groups ?? result.runs;
  const rows = groups?.flatMap((group) => [group, ...(group.runs ?? [])]) ?? top;
  const [column, isPicked] = [sortable(result.sort), among(picks())];
  const has = (field) => rows.some((row) => row[field]);
  const picker = (own, label) => {
    const ticked = own.filter(isPicked).length;
    const onchange = (event) => setPicked(own, event.target.checked);
    return own.length > 0 && h("input", { type: "checkbox", "aria-label": label, checked: ticked === own.length, indeterminate: ticked > 0 && ticked < own.length, onchange });
  };
  const columns = [
    [picker(top.flatMap(keysOf), "Select all"), (row) => picker(keysOf(row), `Select ${isGroup(row) ? `all of ${groupName(row, keys)}` : row.name}`), "pick"],
    column("name", groups ? "Group" : "Run", (row) => (isGroup(row) ? groupCell(row, keys) : runCell(row)), "name"),
    result.projects.length > 1 && column("project", "Project", (row) => h("a", { href: address.here({ project: row.project, run: null, pick: null, offset: null }) }, row.project), "text"),
    !groups && has("group") && column("group", "Group", groupLink, "text"),
    (!groups || has("state")) && column("state", "State", ofRun((run) => stateBadge(run.state, run.damage))),
    has("env") && column("env", "Env", (row) => row.env, "text env"),
    withKind(column("score", groups ? "Score, IQM" : "Score", scoreCell(rows), "figure"), "score"),
    groups && ["95% interval", intervalCell(groups), "interval"],
    ...keys.map((key, at) => column(`config/${key}`, key, (row) => configCell(row.config[at]), "text config")),
    ...metrics.map((name, at) => metricColumn(column(`metric/${name}`, name, (row) => measure(row.metrics[at]), "figure"), name)),
    ...(groups ? [] : factColumns(column, rows)),
  ];
  const firsts = new Set(result.sort.match(/^-?(score$|metric\/)/) && groups?.filter((group, at) => at && scaleOf(group) !== scaleOf(groups[at - 1])));
  const properties = (row) =>
    isGroup(row) ? { key: row.id, class: ["group", row.is_best && "best", firsts.has(row) && "first"].filter(Boolean).join(" ") } : { key: keyText(row), class: groups && "member" };
  return table(columns.filter(Boolean), rows, properties);
}

const withKind = ([heading, cell, kind, more], added) => [heading, cell, `${kind} ${added}`, more];

function factColumns(column, runs) {
  return [
    column("steps", "Steps", (run) => figure(run.steps), "figure"),
    column("episodes", "Episodes", (run) => figure(run.episodes), "figure"),
    column("rate", "Steps/s", (run) => figure(rateOf(run)), "figure"),
    runs.some((run) => run.dropped.length) && column("drops", "Drops", drops, "figure"),
    column("user", "User", (run) => run.user, "text"),
    column("started", "Started", (run) => (run.started_at ? h("span", { title: moment(run.started_at) }, `${duration(store.now - run.started_at)} ago`) : "unknown"), "figure"),
  ];
}

function metricColumn([heading, ...rest], name) {
  const isSorting = address.param("sort")?.replace(/^-/, "") === `metric/${name}`;
  const remove = () => address.set({ show: address.params("show").filter((one) => one !== name), ...(isSorting && { sort: null }) });
  return withKind([[heading, button("✕", remove, { class: "remove", "aria-label": `Remove ${name}` })], ...rest], "metric");
}

/** A group has a count in place of a text where its runs differ. */
function configCell(value) {
  if (typeof value === "number") return h("span", { class: "muted" }, `${count(value)} values`);
  return value === null ? dash() : h("span", { title: value }, value);
}

/** Says whose episodes a score is of, unless all are of training. */
function scoreCell(rows) {
  const isPlain = rows.every((row) => ["", "train"].includes(row.phase));
  return (row) => {
    const kind = [!isPlain && row.phase, row.transformed && "transformed"].filter(Boolean).join(", ");
    const best = row.is_best && h("span", { class: "badge best", title: "No group with this env has a higher IQM" }, "best");
    return [best, kind && h("small", { class: "muted" }, kind), h("b", {}, measure(row.score))];
  };
}

/** The bars of one env share an axis. */
function intervalCell(groups) {
  const byScale = Map.groupBy(groups, scaleOf);
  return (row) => {
    if (!isGroup(row) || row.score === null) return null;
    const range = extent(byScale.get(scaleOf(row)).flatMap((group) => [group.score, ...(group.interval ?? [])]));
    const [low, high, middle] = [...(row.interval ?? [row.score, row.score]), row.score].map((value) => 100 * share(value, range));
    const bar = h("span", { class: "bar" }, h("i", { style: { left: `${low}%`, width: `${high - low}%` } }), h("b", { style: { left: `${middle}%` } }));
    return h("div", {}, bar, h("span", { class: "bounds" }, row.interval ? row.interval.map((bound) => number(bound)).join(" to ") : "one run"));
  };
}

/** A tag leads to the runs that have it. */
function runCell(run) {
  const filter = (tag) => address.here({ q: /^[\w.-]+$/.test(tag) ? `tag=${tag}` : `tag="${tag}"`, offset: null });
  const chip = (tag) => (tag.includes('"') ? h("span", { class: "chip" }, tag) : h("a", { class: "chip", href: filter(tag), title: tag }, tag));
  return [h("a", { href: ownLink("curves", run), title: run.id }, run.name), run.tags.map(chip)];
}

function groupName(group, keys) {
  const settings = keys.flatMap((key, at) => (typeof group.config[at] === "string" ? [`${key} = ${group.config[at]}`] : []));
  return [group.name, ...settings, group.env].filter(Boolean).join(", ") || group.project;
}

function groupCell(group, keys) {
  const others = address.params("open").filter((id) => id !== group.id);
  const toggle = () => address.set({ open: group.runs ? others : [...others, group.id] });
  const tally = group.scored < group.run_count ? `${count(group.scored)} of ${plural(group.run_count, "run")}` : plural(group.run_count, "run");
  const values = { project: group.project, by: address.params("by"), run: group.ids, ...(group.phase && group.phase !== "train" && { phase: group.phase }) };
  const label = [group.name && h("span", { class: "title" }, group.name), h("span", { title: `${count(group.scored)} with a score` }, tally)];
  return [
    button("", toggle, { class: "opener", "aria-expanded": String(!!group.runs), "aria-label": `Runs of ${groupName(group, keys)}` }),
    group.ids ? h("a", { href: address.link("curves", values) }, label) : label,
    group.runs?.length < group.run_count && h("small", { class: "muted" }, `The first ${group.runs.length} are listed`),
    group.pooled.length > 0 && h("small", { class: "caution" }, `Pooled runs differ in ${group.pooled.join(", ")}`),
  ];
}

/** It goes by a filter, which takes in the seeds that start later. A filter cannot hold a quote. */
function groupLink({ project, group }) {
  return group && !group.includes('"') ? h("a", { href: address.link("curves", { project, q: `group="${group}"` }) }, group) : group;
}

function drops(run) {
  if (!run.dropped.length) return dash();
  const writers = new Map(run.dropped).get(WRITERS_LOST) ?? 0;
  const rest = run.dropped.reduce((sum, [, times]) => sum + times, 0) - writers;
  const parts = [rest > 0 && compact(rest), writers > 0 && `${plural(writers, "writer")} lost`];
  return h("a", { class: "badge lost", href: ownLink("run", run), title: dropsText(run) }, parts.filter(Boolean).join(", "));
}

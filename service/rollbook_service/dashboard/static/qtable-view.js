// A run's Q-tables: a version's values and greedy policy, and what has changed since another.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { count, distinctly, idName, moment, number, share } from "./format.js";
import { FIRST_PAGE, pager } from "./paging.js";
import { addressedRun, keyOf, versionOf } from "./runs.js";
import { StateMap } from "./state-map.js";
import { empty, facts, menu, placeholder, runHeader, search, table } from "./widgets.js";

const SHOWS = [["all", "all states"], ["changed", "changed values"], ["policy", "changed policy"]];
const ORDERS = [["state", "as saved"], ["value", "highest value"], ["change", "largest change"]];

export function qtableView(root, signal) {
  const [top, mapElement, list] = [h("div", { class: "stack" }), h("div"), h("div")];
  const body = h("div", { class: "qtable" }, mapElement, list);
  root.append(top, body);
  const versions = new Query("qtables", signal, draw);
  const states = new Query("qtable", signal, draw);
  const map = new StateMap(mapElement);

  function draw() {
    const run = addressedRun();
    versions.want({ run: keyOf(run) }, versionOf([run]));
    const agents = new Map(versions.result?.agents);
    const missing = placeholder(versions, "the Q-tables") ?? (agents.size ? null : none());
    body.hidden = true;
    if (missing) return render(top, runHeader(run), missing);

    const agent = address.param("agent") ?? [...agents.keys()][0];
    const saved = agents.get(agent);
    if (!saved) return render(top, runHeader(run), noSuchAgent(agent, [...agents.keys()]));
    const isSaved = (name) => address.param(name) === null || (address.wholeParam(name) ?? Infinity) < saved.length;
    const unsaved = ["version", "against"].find((name) => !isSaved(name) && !(name === "against" && address.param(name) === "none"));
    if (unsaved) return render(top, runHeader(run), noSuchVersion(address.param(unsaved), saved));
    const version = address.wholeParam("version") ?? saved.length - 1;
    const asked = address.param("against") === "none" ? -1 : (address.wholeParam("against") ?? version - 1);
    const against = asked >= 0 ? asked : null;
    const [shows, orders] = against === null ? [SHOWS.slice(0, 1), ORDERS.slice(0, 2)] : [SHOWS, ORDERS];
    const choice = (name, options) => address.choiceParam(name, options.map(([value]) => value));
    const listing = { show: choice("show", shows), order: choice("order", orders), find: address.param("find"), offset: address.wholeParam("offset") };
    states.want({ run: keyOf(run), agent, version, against, ...listing });
    const waiting = placeholder(states, "the Q-table");
    render(top, runHeader(run), versionControls(agents, saved, version), waiting ?? summary(states.result, saved[version], against));
    if (waiting) return;
    body.hidden = false;
    body.classList.toggle("stale", states.isOutdated);
    map.draw(states.result, against !== null);
    const controls = [search("State", "find", "as Python prints it", FIRST_PAGE), against !== null && menu("Show", "show", shows, { also: FIRST_PAGE }), menu("Order", "order", orders, { also: FIRST_PAGE })];
    render(list, h("section", { class: "card padded" }, h("div", { class: "controls" }, controls), rows(states.result, against !== null)));
  }
  return draw;
}

const none = () => empty("This run has no Q-table", "Save one with ", h("code", {}, "run.save_qtable(q)"), ", and each version appears here.");

function noSuchAgent(agent, agents) {
  const link = (other, at) => [at > 0 && ", ", h("a", { href: address.here({ agent: other, version: null, against: null, ...FIRST_PAGE }) }, idName(other))];
  return empty(`This run has no Q-table of the agent ${idName(agent)}`, "Choose one that has: ", agents.map(link), ".");
}

const noSuchVersion = (version, saved) =>
  empty(`This Q-table has no version ${version}`, h("a", { href: address.here({ version: null, against: null }) }, "Show the latest"), `, which is version ${saved.length - 1}.`);

function versionControls(agents, saved, version) {
  const options = saved.map(({ step }, at) => [String(at), `${at}, at step ${count(step)}`]);
  const slider = { type: "range", min: 0, max: saved.length - 1, value: String(version), "aria-label": "Version slider", oninput: (event) => address.set({ version: event.target.value }) };
  const names = [...agents.keys()].map((agent) => [agent, idName(agent)]);
  return h(
    "div",
    { class: "controls", key: "versions" },
    agents.size > 1 && menu("Agent", "agent", names, { also: { version: null, against: null, ...FIRST_PAGE } }),
    menu("Version", "version", [["", `latest (${saved.length - 1})`], ...options]),
    saved.length > 1 && [h("input", slider), menu("Compared with", "against", [["", "the one before"], ["none", "none"], ...options])],
  );
}

function summary(result, { step, saved_at }, against) {
  const pairs = [
    ["States", count(result.states)],
    ["Values", result.range.map(distinctly(result.range, 6)).join(" to ")],
    result.not_finite > 0 && ["NaN or ∞", count(result.not_finite)],
    against !== null && [`States changed against version ${against}`, count(result.changed)],
    against !== null && result.has_policy && ["With a new greedy action", count(result.turned)],
    ["Step", count(step)],
    ["Saved", moment(saved_at)],
  ];
  return h("div", { class: "card padded summary", key: "summary" }, facts(pairs));
}

function rows(result, isCompared) {
  const { page, has_policy: hasPolicy } = result;
  if (!page.length) return empty("No state matches", "Clear the field State, or show all states.");
  const sides = page.flatMap((row) => [row.after, row.before]).filter(Boolean);
  const actions = [...new Set(sides.flatMap((side) => side.values.map(([action]) => action)))];
  const valueOf = (side, action) => side?.values.find(([own]) => own === action)?.[1];
  const text = distinctly(page.flatMap((row) => row.after?.values.map(([, value]) => value) ?? []));
  const name = (action) => (action == null ? "–" : idName(action));
  const cell = (action) => (row) => {
    const [after, before] = [valueOf(row.after, action), valueOf(row.before, action)];
    const own = (row.after?.values ?? []).map(([, value]) => value).filter(Number.isFinite);
    const [low, high] = [Math.min(...own), Math.max(...own)];
    const heat = Number.isFinite(after) && high > low ? share(after, [low, high]) : 0;
    const properties = { class: row.after?.greedy === action ? "q greedy" : "q", style: { "--heat": `${Math.round(heat ** 2 * 22)}%` }, title: after };
    return h("div", properties, h("span", {}, text(after)), isCompared && after !== before && difference(before, after));
  };
  const greedy = ({ after, before }) => [after && before && after.greedy !== before.greedy && h("span", { class: "turned" }, `${name(before.greedy)} → `), h("b", {}, name(after?.greedy))];
  const columns = [
    ["State", (row) => [row.state, isCompared && !(row.after && row.before) && h("span", { class: "chip" }, row.after ? "new" : "gone")], "code"],
    hasPolicy && ["Greedy", greedy, "policy"],
    ...actions.map((action) => [hasPolicy ? name(action).replace(/^\d+$/, "Action $&") : "Value", cell(action), "figure cell"]),
  ].filter(Boolean);
  const isCut = sides.some((side) => side.width > side.values.length);
  return [
    table(columns, page),
    pager(result),
    isCut && h("p", { class: "muted" }, `Only the first ${Math.max(...sides.map((side) => side.values.length))} actions of a state are shown.`),
  ];
}

function difference(before, after) {
  if (before === undefined) return null;
  const change = after - before;
  const text = Number.isFinite(change) ? `${change > 0 ? "+" : ""}${number(change, 3)}` : `was ${number(before)}`;
  return h("small", { class: change > 0 ? "up" : "down", title: `was ${before}` }, text);
}

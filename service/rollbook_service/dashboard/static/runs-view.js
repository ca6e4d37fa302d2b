// The list of runs: its controls, and the page that the server has filtered, sorted and grouped.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { choice, filterControls, groupControls, lackingNote, noMatch, noRuns } from "./filters.js";
import { count, plural } from "./format.js";
import { FIRST_PAGE, pager } from "./paging.js";
import { NO_PICKS, pickParams, picks } from "./picks.js";
import { runsTable } from "./runs-table.js";
import { chosenRuns, store } from "./runs.js";
import { button, menu, placeholder, sentence } from "./widgets.js";

const QUIET_SECONDS = 30; // how often to ask while no run is live, since one may be edited or synced
const NO_GROUPING = { swept: [], others: [], lacking: [] };

export function runsView(root, signal) {
  const query = new Query("table", signal, draw);
  function draw() {
    const values = { ...chosenRuns(), sort: address.param("sort"), offset: address.wholeParam("offset"), metrics: address.params("show"), open: address.params("open") };
    const version = [store.live ? store.now : Math.floor(store.now / QUIET_SECONDS), ...store.counts.values(), store.live].join();
    query.want(values, version);
    const { result } = query;
    const content = () => (result.run_count ? list(result, query.isOutdated) : store.counts.size ? noMatch(result.reason) : noRuns());
    render(root, h("h1", { class: "unseen" }, "Runs"), store.counts.size > 0 && controls(result), placeholder(query, "the runs") ?? content());
  }
  return draw;
}

function controls(result) {
  const phases = [...new Set(["train", "eval", ...address.params("phase")])].map((phase) => [phase, phase]);
  return h(
    "div",
    { class: "controls", key: "controls" },
    filterControls({ allProjects: true }),
    groupControls(result?.grouping ?? NO_GROUPING, "run", { ...FIRST_PAGE, open: null, sort: null }),
    menu("Score of", "phase", [["", "eval, or train"], ...phases]),
    metricMenu(result?.offered_metrics ?? []),
    result?.run_count > 0 && curvesLink(result),
  );
}

function metricMenu(offered) {
  const shown = address.params("show");
  const options = offered.filter((name) => !shown.includes(name)).map((name) => h("option", { value: name }, name));
  const onchange = (event) => address.set({ show: [...shown, event.target.value] });
  const select = h("select", { value: "", "aria-label": "Add a metric", disabled: !options.length, onchange }, h("option", { value: "" }, "add…"), options);
  return h("label", { class: "field by", key: "show" }, h("span", {}, "Metrics"), select);
}

/** Several projects share a chart only if their runs are ticked. */
function curvesLink({ run_count: runCount, projects, runs, groups }) {
  const picked = picks();
  const link = (subject, values) => h("a", { class: "primary", href: address.link("curves", { ...choice(), ...values }) }, h("span", { class: "label" }, `Curves of ${subject}`));
  if (picked.length) {
    const project = picked.every(([own]) => own === picked[0][0]) ? picked[0][0] : null;
    return link(`${count(picked.length)} selected`, { project, q: null, state: null, ...pickParams(picked, project) });
  }
  const project = (runs ?? groups)[0]?.project ?? projects[0];
  return link(projects.length > 1 ? project : plural(runCount, "run"), { project });
}

function list(result, isOutdated) {
  const tally = [plural(result.run_count, "run"), result.groups && ` in ${plural(result.matches, "group")}`];
  const meaning = result.groups
    ? "A score is the IQM of the runs' final scores, with its 95% interval. Envs are never pooled."
    : "A score is the mean over the last tenth of a run.";
  return [
    h(
      "div",
      { class: "hints", key: "hints" },
      h("span", { class: "muted tally" }, tally),
      picks().length > 0 && button(`${count(picks().length)} selected ✕`, () => address.set(NO_PICKS), { class: "pill" }),
      lackingNote(result.grouping),
      result.hint && h("span", { class: "caution" }, sentence(result.hint)),
      h("span", { class: "muted hint" }, meaning),
    ),
    h("div", { class: `card runs${isOutdated ? " stale" : ""}`, key: "list" }, runsTable(result)),
    pager(result),
  ];
}

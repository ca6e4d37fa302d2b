// The curves of the chosen runs: a card for each metric, and beside them the episodes behind a point.

import * as address from "./address.js";
import { Query } from "./api.js";
import { Chart, stepsText } from "./chart.js";
import { h, render } from "./dom.js";
import { episodeList } from "./episode-list.js";
import { ALL_BUT_SEED, filterControls, groupControls, lackingNote, noMatch, noRuns } from "./filters.js";
import { clamp, count, naturally, plural } from "./format.js";
import { NO_PICKS, picks } from "./picks.js";
import { groupLabel, keyOf, keyText, store, versionOf } from "./runs.js";
import { COLOURS, seriesColour } from "./theme.js";
import { button, checkbox, empty, failure, loading, menu, placeholder, runHeader, search } from "./widgets.js";

const STATS = [["iqm", "IQM"], ["mean", "mean"], ["median", "median"]];
const DETAILS = [["", "auto"], ["32", "coarse"], ["128", "medium"], ["512", "fine"], ["2000", "finest"]];
const SCALES = [["full", "full"], ["trim", "without outliers"], ["log", "logarithmic"]];
const EPISODES_A_POINT = 8;
const DASHES = ["solid", "dash", "longdashdot"]; // dots are for where seeds are missing
const chosen = (name, options) => address.choiceParam(name, options.map(([value]) => value));

export function curvesView(root, signal) {
  const [top, message, grid, side] = [h("div", { class: "stack" }), h("div"), h("div", { class: "stack" }), h("div", { class: "side" })];
  root.append(top, message, h("div", { class: "split" }, grid, side));
  const offer = new Query("metrics", signal, draw);
  const cards = new Cards(grid, signal, draw);
  const drawEpisodes = episodeList(side, signal);
  let shown = null; // the runs and their grouping, which change together once the server has chosen the next

  function draw() {
    // Several projects share a chart only if their runs were ticked.
    if (!store.isOutdated && store.counts.size && !address.param("project") && !picks().length) {
      return address.set({ project: store.runs.at(-1)?.project ?? [...store.counts.keys()][0] });
    }
    if (!store.isOutdated) shown = { runs: store.runs, grouping: store.grouping, by: linesBy(store.grouping) };
    if (!shown) return render(message, store.error ? failure(store.error) : loading("the runs"));
    grid.classList.toggle("stale", store.isOutdated);
    const { runs, grouping, by } = shown;
    const version = versionOf(runs);
    if (runs.length) offer.want({ runs: runs.map(keyOf) }, version);
    const phases = [...new Set([...(offer.result?.phases ?? []), ...address.params("phase")])];
    phases.sort((a, b) => (b === "train") - (a === "train"));
    const request = {
      runs: runs.map(keyOf),
      phase: address.param("phase") ?? phases[0] ?? "train",
      by,
      stat: chosen("stat", STATS),
      fit: !chosen("points", DETAILS),
      start: address.wholeParam("from"),
      stop: address.wholeParam("to"),
      each_run: !!address.param("seeds") && runs.length > 1,
    };
    const sections = runs.length && offer.result && !offer.error ? sectionsOf(offer.result) : [];
    const selected = address.param("at")?.match(/^(\d{1,15})-(\d{1,15})$/)?.slice(1).map(Number);
    render(top, store.counts.size > 0 && controls(runs, grouping, phases, request));
    render(message, !sections.length && nothing(runs, offer));
    const namedPhase = (phases.length > 1 || request.phase !== "train") && request.phase;
    cards.show(sections, { request, namedPhase, binsOf: binning(runs), version, selected, scale: chosen("scale", SCALES), styled: styler(runs, request.by, offer.result?.teams ?? []) });
    drawEpisodes(selected && cards.get(address.param("metric")), selected, request.phase, runs);
  }
  return draw;
}

/** The keys that tell lines apart, without those that none of the runs has. */
function linesBy({ by }) {
  if (address.param("by") === "run") return ["run"];
  return by.length ? by : [address.params("by").includes(ALL_BUT_SEED) ? "project" : "group"];
}

/** The charts on the page. One that stays keeps its element and its last answer. */
class Cards {
  #charts = new Map();
  #shape = null;

  constructor(element, signal, onAnswer) {
    Object.assign(this, { element, signal, onAnswer });
  }

  get(metric) {
    return this.#charts.get(metric)?.chart;
  }

  show(sections, settings) {
    if (JSON.stringify(sections) !== this.#shape) this.#arrange(sections);
    for (const { chart } of this.#charts.values()) chart.draw(settings);
  }

  #arrange(sections) {
    this.#shape = JSON.stringify(sections);
    const [before, focused] = [this.#charts, document.activeElement];
    this.#charts = new Map(sections.flatMap(([, metrics]) => metrics).map(([metric, title]) => [metric, before.get(metric) ?? this.#make(metric, title)]));
    for (const [metric, { ending }] of before) if (!this.#charts.has(metric)) ending.abort();
    const section = ([title, metrics]) => h("section", {}, h("h2", {}, title), h("div", { class: "charts" }, metrics.map(([metric]) => this.get(metric).element)));
    this.element.replaceChildren(...sections.map(section));
    focused?.focus({ preventScroll: true });
  }

  #make(metric, title) {
    const ending = new AbortController();
    return { ending, chart: new Chart(metric, title, AbortSignal.any([this.signal, ending.signal]), this.onAnswer) };
  }
}

/** Each section's title, and its metrics as [metric, title]. */
function sectionsOf({ phases, infos, logged, teams, scores }) {
  const named = (kind, names) => names.toSorted(naturally).map((name) => [`${kind}:${name}`, name]);
  const isTimer = (name) => /^time\/.*\/(mean|total)$/s.test(name);
  const wanted = (address.param("find") ?? "").toLowerCase();
  return [
    ["Teams", teams.length ? [["team:reward", "Reward"], ["team:top_reward", "Top reward"], ["team:win_rate", "Win rate"]] : []],
    ["Episodes", phases.length ? [...scores.toSorted(naturally).map((name) => [name, name.replace("score", "Score").replace(":", " of objective ")]), ["length", "Length"]] : []],
    ["Logged metrics", named("log", logged.filter((name) => !isTimer(name)))],
    ["Infos, summed over each episode", named("info", infos)],
    ["Timers, in seconds", named("log", logged.filter(isTimer))],
  ]
    .map(([title, metrics]) => [title, metrics.filter(([, name]) => name.toLowerCase().includes(wanted))])
    .filter(([, metrics]) => metrics.length);
}

/** Left to itself, it takes so few points that each is the mean of several episodes, or a curve would be all noise. */
function binning(runs) {
  const episodes = runs.reduce((sum, run) => sum + run.episodes, 0) / runs.length;
  const ofEpisodes = clamp(2 ** Math.round(Math.log2(episodes / EPISODES_A_POINT)), 32, 128);
  return (metric) => Number(chosen("points", DETAILS)) || (metric.startsWith("log:") ? 256 : ofEpisodes);
}

/** Gives a line the same label and colour in every chart. The server has decided which runs share it. */
function styler(runs, by, teams) {
  const namesProject = !by.includes("project") && runs.some((run) => run.project !== runs[0].project);
  const byKey = new Map(runs.map((run) => [keyText(run), run]));
  return (line, groups) => {
    const run = line.runs.map((key) => byKey.get(JSON.stringify(key))).find(Boolean);
    const name = run ? (namesProject ? `${run.project} / ` : "") + groupLabel(run, runs.length === 1 ? ["run"] : by) : "…";
    const label = [name, ...line.details].join(", ");
    const group = label + (by[0] === "run" ? ` ${run?.id}` : "");
    const team = Math.max(teams.indexOf(line.team), 0);
    const [isOfTeam, hasOneGroup] = [line.team !== null, groups === 1];
    return {
      ...line,
      key: isOfTeam ? `${group} / ${line.team}` : group,
      label: isOfTeam ? (hasOneGroup ? line.team : `${label} / ${line.team}`) : label,
      colour: seriesColour(isOfTeam && hasOneGroup ? team : line.place),
      dash: DASHES[(isOfTeam && !hasOneGroup ? team : Math.floor(line.place / COLOURS)) % DASHES.length],
    };
  };
}

function controls(runs, grouping, phases, { start, stop }) {
  const picked = picks().length;
  const isOneRun = picked === 1 && runs.length === 1;
  const clear = (label, changes) => button([label, " ✕"], () => address.set(changes, { remember: true }), { class: "pill", key: Object.keys(changes)[0] });
  const tally = picked ? clear(`${count(runs.length)} selected`, NO_PICKS) : h("span", { class: "muted tally" }, plural(runs.length, "run"));
  const range = stop === null ? `From step ${count(start)}` : stepsText(start ?? 0, stop);
  const unselect = { also: { at: null, hide: null } };
  return [
    isOneRun ? runHeader(runs[0]) : h("h1", { class: "unseen" }, "Curves"),
    h(
      "div",
      { class: "controls", key: "controls" },
      !isOneRun && [filterControls({ allProjects: picked > 0 }), groupControls(grouping, "group", unselect.also), menu("Over seeds", "stat", STATS)],
      phases.length > 1 && menu("Phase", "phase", phases.map((phase) => [phase, phase]), unselect),
      menu("Detail", "points", DETAILS),
      menu("Scale", "scale", SCALES),
      search("Metrics", "find", "all"),
    ),
    h(
      "div",
      { class: "hints", key: "hints" },
      !isOneRun && [tally, checkbox("Show each seed", "seeds"), lackingNote(grouping)],
      (start !== null || stop !== null) && clear(range, { from: null, to: null }),
      h("span", { class: "muted hint" }, "Click a curve for the episodes there. Drag to zoom.", !isOneRun && " Bands are 95% intervals over seeds."),
    ),
  ];
}

function nothing(runs, offer) {
  if (!runs.length) return store.counts.size ? noMatch(store.reason) : noRuns();
  const waiting = placeholder(offer, "which metrics there are");
  if (waiting) return waiting;
  if (address.param("find")) return empty("No metric has that in its name", "Change or clear the field Metrics.");
  const listed = runs.length === 1 && [" ", h("a", { href: address.link("episodes", { project: runs[0].project, run: runs[0].id }) }, "List its open and interrupted episodes"), "."];
  return empty("Nothing to draw yet", "Curves appear once an episode ends, or ", h("code", {}, "run.log"), " is called.", listed);
}

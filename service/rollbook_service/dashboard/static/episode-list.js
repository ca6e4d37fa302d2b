// The panel of the episodes behind a point of a curve: the best and the worst, or for a win rate those won and the others.

import * as address from "./address.js";
import { Query } from "./api.js";
import { WIN_RATE, stepsText, valueName } from "./chart.js";
import { h, render } from "./dom.js";
import { count, distinctly, idName, number, plural, winnersText } from "./format.js";
import { swatch } from "./legend.js";
import { keyOf, keyText, versionOf } from "./runs.js";
import { button, checkbox, empty, loading, menu, placeholder, table } from "./widgets.js";

const [EACH, MOST] = [8, 200];

/** Returns the function that draws it for a chart and a range of steps, or takes it away if there is no chart. */
export function episodeList(element, signal) {
  let latest = [];
  const [extremes, matches] = ["episodes", "matches"].map((name) => new Query(name, signal, () => draw(...latest)));
  const close = () => {
    address.set({ at: null, metric: null, line: null, each: null, in: null }, { remember: true });
  };
  addEventListener("keydown", (event) => {
    const [chart] = latest;
    if (event.key !== "Escape" || !chart) return;
    close();
    chart.area.focus();
  }, { signal });

  function draw(chart, steps, phase, runs) {
    latest = [chart, steps, phase, runs];
    if (!chart) return render(element);
    const line = chart.lines.find((one) => one.key === address.param("line"));
    const keys = new Set(line?.runs.map((key) => JSON.stringify(key)));
    const own = line ? runs.filter((run) => keys.has(keyText(run))) : runs;
    const each = address.wholeParam("each") || EACH;
    const query = chart.metric === WIN_RATE ? matches : extremes;
    const isReady = chart.query.result || chart.query.error;
    const values = { runs: own.map(keyOf), metric: chart.metric, phase, team: line?.team, envs: line?.envs, start: steps[0], stop: steps[1], each };
    if (isReady) query.want({ ...values, replayable: !!address.param("replayable"), listed_phase: address.param("in") }, versionOf(own));
    const head = h("header", {}, h("h2", {}, stepsText(...steps)), button("Close", close, { class: "quiet" }));
    const subject = h("p", { class: "subject" }, line && [swatch(line), h("span", { class: "label" }, line.label)], phase !== "train" && !isLogged(chart) && h("span", { class: "muted" }, `in ${phase}`));
    const waiting = placeholder(query, "the episodes") ?? (query.isOutdated ? loading("the episodes") : null);
    const content = () => (query === matches ? matchLists(query.result, line, each, own.length > 1) : [isLogged(chart) && phaseMenu(query.result), lists(query.result, chart, each, own.length > 1)]);
    const properties = { class: "card episodes", tabindex: -1, "aria-label": "Episodes at this point" };
    render(element, h("aside", properties, head, subject, waiting ?? content()));
  }
  return draw;
}

const isLogged = (chart) => chart.metric.startsWith("log:");
const runColumn = ["Run", (row) => h("span", { title: row.run_name }, h("bdi", {}, row.run_name)), "tail muted"];
const section = (heading, columns, rows, kind) => rows.length > 0 && h("section", { class: kind, key: kind }, h("h3", {}, heading), table(columns, rows, (row) => ({ class: row.has_steps && "linked" })));
const showMore = (label, rest, each) => rest > 0 && each < MOST && button(`Show more (${count(rest)} ${label})`, () => address.set({ each: Math.min(each * 5, MOST) }), { key: "more" });

/** A row that names an agent and a life leads to that life. */
function replayLink({ project, run, stream, episode, agent, life, has_steps: hasSteps }, label) {
  return hasSteps ? h("a", { href: address.link("episode", { project, run, stream, episode, agent, life }) }, label) : h("span", { class: "muted", title: "Its steps were not kept" }, label);
}

/** A logged value has no phase of its own. */
function phaseMenu({ phase, phases }) {
  const options = [...new Set([phase, ...phases])].sort().map((one) => [one, one]);
  return options.length > 1 && menu("Episodes of the phase", "in", options, { value: phase });
}

function matchLists({ won, others, won_count: wins, others_count: rest }, line, each, hasSeveralRuns) {
  if (!(wins + rest)) return empty("No match ended in these steps", "Choose a coarser Detail, another point or another phase.");
  const columns = [["Episode", (row) => replayLink(row, `#${row.episode}`), "name"], hasSeveralRuns && runColumn, ["Winner", winnersText, "name winner"], ["Ended at step", (row) => count(row.step), "figure"]].filter(Boolean);
  return [
    h("p", { class: "muted" }, `${line?.team ?? "Some team"} won ${count(wins)} of the ${count(wins + rest)} that ended here (${number((100 * wins) / (wins + rest), 3)}%). The latest come first.`),
    section("Won", columns, won, "best"),
    section("Not won", columns, others, "worst"),
    showMore("earlier", wins + rest - won.length - others.length, each),
  ];
}

function lists({ count: all, replayable, lost, best, worst, phase, phases }, { metric, name: title }, each, hasSeveralRuns) {
  if (phases.length && !phases.includes(phase)) return empty(`No episodes were recorded in ${phase}`, "To see those behind this value, wrap their env with ", h("code", {}, `phase=${JSON.stringify(phase)}`), ".");
  if (!all) return empty(`No episode${phases.length > 1 ? ` of ${phase}` : ""} ended in these steps`, "Choose a coarser Detail, another point or another phase.");
  const hasAgents = [...best, ...worst].some((life) => life.agent !== "agent");
  const name = (life) => replayLink(life, [`#${life.episode}`, hasAgents && ` ${idName(life.agent)}`, life.life > 0 && ` (life ${life.life})`]);
  const text = distinctly([...best, ...worst].map((life) => life.value));
  const reward = metric.startsWith("team:") ? "Reward" : /^score:/.test(metric) ? `Score of objective ${metric.slice(6)}` : (metric === "score" || metric.startsWith("log:")) && "Score";
  const columns = [
    ["Episode", name, "name"],
    hasSeveralRuns && runColumn,
    [reward ? valueName(reward, [...best, ...worst]) : title, (life) => text(life.value), "figure value"],
    metric !== "length" && ["Length", (life) => [life.outcome === "truncated" && h("abbr", { title: "truncated" }, "cut "), count(life.length)], "figure"],
  ].filter(Boolean);
  const [high, low] = metric === "length" ? ["Longest", "Shortest"] : metric.startsWith("info:") ? ["Highest", "Lowest"] : ["Best", "Worst"];
  const rest = (address.param("replayable") ? replayable : all) - best.length - worst.length;
  const tally = hasAgents ? `${count(all)} agents' episodes` : plural(all, "episode");
  return [
    h("p", { class: "muted" }, `${tally} ended here.`, replayable < all && ` ${count(replayable)} kept their steps.`, lost > 0 && ` ${count(lost)} more lost a reward, and so have no value.`),
    replayable < all && checkbox("Only those that can be replayed", "replayable"),
    section(high, columns, best, "best"),
    section(low, columns, worst, "worst"),
    showMore("between", rest, each),
  ];
}

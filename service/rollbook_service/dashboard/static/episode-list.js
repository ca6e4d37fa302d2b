// The panel of the best and the worst episodes behind a point of a curve.

import * as address from "./address.js";
import { Query } from "./api.js";
import { stepsText, swatch, valueName } from "./chart.js";
import { h, render } from "./dom.js";
import { agentName, count, number, plural } from "./format.js";
import { keyOf, keyText, versionOf } from "./runs.js";
import { button, checkbox, empty, loading, placeholder, table } from "./widgets.js";

const [EACH, MOST] = [8, 200];

/** Returns the function that draws it for a chart and a range of steps, or takes it away if there is no chart. */
export function episodeList(element, signal) {
  let latest = [];
  const query = new Query("episodes", signal, () => draw(...latest));
  const close = () => {
    address.set({ at: null, metric: null, line: null, each: null }, { remember: true });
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
    const isReady = chart.query.result || chart.query.error;
    const values = { runs: own.map(keyOf), metric: chart.metric, phase, team: line?.team, envs: line?.envs, start: steps[0], stop: steps[1], each };
    if (isReady) query.want({ ...values, replayable: !!address.param("replayable") }, versionOf(own));
    const head = h("header", {}, h("h2", {}, stepsText(...steps)), button("Close", close, { class: "quiet" }));
    const subject = h("p", { class: "subject" }, line && [swatch(line), h("span", { class: "label" }, line.label)], phase !== "train" && h("span", { class: "muted" }, `in ${phase}`));
    const waiting = placeholder(query, "the episodes") ?? (query.isOutdated ? loading("the episodes") : null);
    const properties = { class: "card episodes", tabindex: -1, "aria-label": "Episodes at this point" };
    render(element, h("aside", properties, head, subject, waiting ?? lists(query.result, chart, each, own.length > 1)));
  }
  return draw;
}

function lists({ count: all, replayable, lost, best, worst }, { metric, name: title }, each, hasSeveralRuns) {
  if (!all) return empty("No episode ended in these steps", "Choose a coarser Detail, another point or another phase.");
  const hasAgents = [...best, ...worst].some((life) => life.agent !== "agent");
  const name = (life) => {
    const values = { project: life.project, run: life.run, stream: life.stream, episode: life.episode, agent: life.agent, life: life.life };
    const label = [`#${life.episode}`, hasAgents && ` ${agentName(life.agent)}`, life.life > 0 && ` (life ${life.life})`];
    return life.has_steps ? h("a", { href: address.link("episode", values) }, label) : h("span", { class: "muted", title: "Its steps were not kept" }, label);
  };
  const reward = metric.startsWith("team:") ? "Reward" : /^score:/.test(metric) ? `Score of objective ${metric.slice(6)}` : (metric === "score" || metric.startsWith("log:")) && "Score";
  const columns = [
    ["Episode", name, "name"],
    hasSeveralRuns && ["Run", (life) => h("span", { title: life.run_name }, h("bdi", {}, life.run_name)), "tail muted"],
    [reward ? valueName(reward, [...best, ...worst]) : title, (life) => number(life.value), "figure value"],
    metric !== "length" && ["Length", (life) => [life.outcome === "truncated" && h("abbr", { title: "truncated" }, "cut "), count(life.length)], "figure"],
  ].filter(Boolean);
  const row = (life) => ({ class: life.has_steps && "linked" });
  const [high, low] = metric === "length" ? ["Longest", "Shortest"] : metric.startsWith("info:") ? ["Highest", "Lowest"] : ["Best", "Worst"];
  const section = (heading, lives, kind) => lives.length > 0 && h("section", { class: kind, key: kind }, h("h3", {}, heading), table(columns, lives, row));
  const rest = (address.param("replayable") ? replayable : all) - best.length - worst.length;
  const tally = hasAgents ? `${count(all)} agents' episodes` : plural(all, "episode");
  return [
    h("p", { class: "muted" }, `${tally} ended here.`, replayable < all && ` ${count(replayable)} kept their steps.`, lost > 0 && ` ${count(lost)} more lost a reward, and so have no value.`),
    replayable < all && checkbox("Only those that can be replayed", "replayable"),
    section(high, best, "best"),
    section(low, worst, "worst"),
    rest > 0 && each < MOST && button(`Show more (${count(rest)} between)`, () => address.set({ each: Math.min(each * 5, MOST) }), { key: "more" }),
  ];
}

// The list of a run's episodes, open ones too.

import * as address from "./address.js";
import { Query } from "./api.js";
import { valueName } from "./chart.js";
import { h, render } from "./dom.js";
import { count, number, plural, totalText, winnersText } from "./format.js";
import { FIRST_PAGE, pager, sortable } from "./paging.js";
import { addressedRun, keyOf, versionOf } from "./runs.js";
import { checkbox, empty, menu, placeholder, runHeader, table } from "./widgets.js";

const OUTCOMES = ["open", "terminated", "truncated", "interrupted"];

export function runEpisodesView(root, signal) {
  const query = new Query("run_episodes", signal, draw);
  function draw() {
    const run = addressedRun();
    const filters = { phase: address.param("in"), outcome: address.param("outcome"), replayable: !!address.param("replayable") };
    query.want({ run: keyOf(run), ...filters, sort: address.param("sort"), offset: address.wholeParam("offset") }, versionOf([run]));
    const { result } = query;
    const none = () => empty("This run has no episodes", "They appear once it records steps through ", h("code", {}, "run.wrap"), " or a recorder.");
    const missing = placeholder(query, "the episodes") ?? (result.count ? null : none());
    render(root, runHeader(run), missing ?? [controls(result), h("div", { class: query.isOutdated ? "card run-episodes stale" : "card run-episodes", key: "list" }, rows(result, run))]);
  }
  return draw;
}

function controls(result) {
  const options = (values) => [["", "all"], ...values.map((value) => [value, value])];
  const phases = [...new Set([...result.phases, ...address.params("in")])];
  return h(
    "div",
    { class: "controls listing", key: "controls" },
    phases.length > 1 && menu("Phase", "in", options(phases), { also: FIRST_PAGE }),
    menu("Outcome", "outcome", options(OUTCOMES), { also: FIRST_PAGE }),
    (result.replayable < result.count || address.param("replayable")) && checkbox("Only those that can be replayed", "replayable"),
    pager(result) ?? h("p", { class: "pager muted" }, plural(result.matches, "episode")),
  );
}

function rows({ page, phases, streams, most_lives: mostLives, has_raw_rewards: hasRawRewards, has_results: hasResults }, run) {
  if (!page.length) return empty("No episode matches", "Choose another phase or outcome.");
  const [column, hasLives] = [sortable("-step"), mostLives > 1];
  const link = (row) => h("a", { href: address.link("episode", { project: run.project, run: run.id, stream: row.stream, episode: row.episode }) }, `#${row.episode}`);
  const ifEnded = (cell) => (row) => row.outcome !== "open" && cell(row);
  const outcome = (row) => (row.outcome !== "open" ? row.outcome : h("span", { class: `badge ${run.state === "running" ? "running" : "lost"}` }, run.state === "running" ? "open" : "never ended"));
  const length = (row) => (row.outcome === "open" ? h("span", { class: "muted" }, `${plural(row.length, "step")} so far`) : count(row.length));
  const returned = valueName("Return", page);
  const columns = [
    column("episode", "Episode", link, "name"),
    streams > 1 && ["Stream", (row) => h("span", { title: row.stream }, row.name)],
    phases.length > 1 && ["Phase", (row) => row.phase],
    ["Outcome", outcome],
    hasResults && [hasLives ? "Winner" : "Won", ifEnded((row) => (hasLives || !row.winners ? winnersText(row) : row.winners.length ? "yes" : "no"))],
    hasLives && column("lives", "Lives", (row) => count(row.lives), "figure"),
    column("total_reward", hasLives ? `Mean ${returned.toLowerCase()}` : returned, ifEnded((row) => totalText(row, 6)), "figure value"),
    hasRawRewards && column("raw_reward", "Raw score", ifEnded((row) => number(row.raw_reward, 6)), "figure"),
    column("length", hasLives ? "Longest life" : "Length", length, "figure"),
    column("step", "Ended at step", ifEnded((row) => count(row.step)), "figure"),
    ["Steps", (row) => (row.has_steps ? "kept" : h("span", { class: "muted" }, "not kept")), "kept"],
    page.some((row) => row.has_video) && ["Video", (row) => row.has_video && h("span", { class: "badge video" }, "video")],
  ].filter(Boolean);
  return table(columns, page, () => ({ class: "linked" }));
}

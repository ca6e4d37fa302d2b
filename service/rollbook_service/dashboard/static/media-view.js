// The images, videos, histograms and texts of one run or of several, each as it was at the step of a slider.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { clamp, count } from "./format.js";
import { MediaCard, chosenStep, goTo } from "./media-card.js";
import { FIRST_PAGE, pager } from "./paging.js";
import { picks } from "./picks.js";
import { addressedRun, store, versionOf } from "./runs.js";
import { button, empty, placeholder, runHeader, search } from "./widgets.js";

export function mediaView(root, signal) {
  const [top, controls, message, grid] = [h("div", { class: "stack" }), h("div", { class: "transport media-steps" }), h("div"), h("div", { class: "media" })];
  root.append(top, controls, message, grid);
  const query = new Query("media", signal, draw);
  let cards = new Map();
  signal.addEventListener("abort", () => cards.forEach((card) => card.end()));

  function draw() {
    const run = addressedRun();
    const projectOf = (id) => (store.runs.find((one) => one.id === id) ?? run).project;
    const runs = picks().map(([project, id]) => [project ?? projectOf(id), id]);
    query.want({ runs, find: address.param("find"), offset: address.wholeParam("offset") }, `${versionOf([run])} ${query.result?.is_live && store.now}`);
    const result = query.error ? null : query.result;
    const heading = runs.length > 1 ? h("header", { class: "run-header", key: "runs" }, h("h1", {}, `Media of ${runs.length} runs`)) : runHeader(run);
    render(top, heading);
    render(controls, result?.count > 0 && [search("Name", "find", "Find a name", FIRST_PAGE), result.stops.length > 0 && slider(result), pager(result)]);
    render(message, placeholder(query, "the media") ?? (!result.page.length && nothing(result)));
    arrange(result ?? { page: [], runs: [] });
  }

  /** A card that stays keeps its element, so its video plays on. */
  function arrange({ page, runs, writers }) {
    const before = cards;
    cards = new Map();
    for (const { kind, name, counts } of page) {
      runs.forEach((run, at) => {
        const key = JSON.stringify([run.project, run.id, kind, name]);
        const card = before.get(key) ?? new MediaCard(run, kind, name);
        cards.set(key, card);
        card.update({ count: counts[at], writers: writers[at], isCompared: runs.length > 1 });
      });
    }
    for (const [key, card] of before) if (!cards.has(key)) card.end();
    [...cards.values()].forEach(({ element }, at) => grid.children[at] === element || grid.insertBefore(element, grid.children[at] ?? null));
    grid.classList.toggle("side-by-side", runs.length > 1);
    grid.style.setProperty("--runs", runs.length);
  }
  return draw;
}

/** At its right end it names no step, and so follows a live run. */
function slider({ stops, is_live: isLive }) {
  const [step, last] = [chosenStep() ?? stops.at(-1), stops.length - 1];
  const at = stops.findLastIndex((stop) => stop <= step);
  const go = (place) => goTo(place >= last ? null : stops[clamp(place, 0, last)]);
  const range = { type: "range", key: "slider", min: 0, max: last, value: String(Math.max(at, 0)), "aria-label": "Step", "aria-valuetext": count(step) };
  return [
    button("←", () => go(stops[at] < step ? at : at - 1), { "aria-label": "Previous step" }),
    button("→", () => go(at + 1), { "aria-label": "Next step" }),
    h("input", { ...range, oninput: (event) => go(Number(event.target.value)) }),
    h("output", {}, `step ${count(step)}`, h("span", { class: "muted" }, chosenStep() !== null ? ` / ${count(stops[last])}` : isLive ? ", following" : ", the last")),
  ];
}

function nothing({ count: names }) {
  if (names) return empty("No name matches", "Type another part of it.");
  const code = (text) => h("code", {}, text);
  return empty("There are no media yet", "Pass an ", code("Image"), ", a ", code("Video"), ", a ", code("Histogram"), " or a ", code("Text"), " to ", code("run.log"), ", or ", code("video_every"), " to ", code("run.wrap"), ".");
}

// The runs that the address is of, kept fresh. The server chooses them, so no view loads runs that it does not show.

import * as address from "./address.js";
import { ask, notify, outdateAll } from "./api.js";
import { among, picks } from "./picks.js";
import { sentence } from "./widgets.js";

const POLL_MILLISECONDS = 2000;
const RATE_SECONDS = 20;
const marksOf = new Map(); // for each live run, the times and the step counts of its last reports
let asked = null;
let interruption = new AbortController();

/** `counts` has the runs of each project, and `live` those running. While `isOutdated`, `runs` are an earlier address's. */
export const store = { runs: null, reason: null, grouping: null, counts: new Map(), live: 0, now: 0, error: null, isOutdated: true };
export const keyOf = (run) => [run.project, run.id];
export const keyText = (run) => JSON.stringify(keyOf(run));

/** Changes whenever one of the runs has something new to read. */
export const versionOf = (runs) => runs.map((run) => `${run.state} ${run.heard_at} ${run.size_bytes} ${run.edited_at}`).join();

/** The arguments by which a query chooses and groups runs. */
export const chosenRuns = () => ({
  ...Object.fromEntries(["project", "state", "q", "phase"].map((name) => [name, address.param(name) || null])),
  by: address.params("by"),
});

function question() {
  if (address.view() === "curves") return { ...chosenRuns(), picked: picks(), limit: address.param("project") || picks().length ? null : 1 };
  return address.view() !== "runs" && picks().length ? { picked: picks() } : { limit: 1 };
}

/** Asks at once if the address has come to be of other runs. */
export function followAddress() {
  const text = JSON.stringify(question());
  if (text === asked) return;
  [asked, store.isOutdated] = [text, true];
  interruption.abort();
}

export async function watch(onChange) {
  let warned = [];
  for (;;) {
    const began = performance.now();
    const { signal } = (interruption = new AbortController());
    try {
      const { result, warnings } = await ask("runs", JSON.parse(asked), signal);
      signal.throwIfAborted();
      const runs = result.runs.map((run) => ({ ...run, config: new Map(run.config), rate: rateOf(run) }));
      if (store.error || warned.length > warnings.length) outdateAll();
      warned = warnings;
      const { reason, grouping, live, now } = result;
      Object.assign(store, { runs, reason, grouping, counts: new Map(Object.entries(result.run_counts)), live, now, error: null, isOutdated: false });
      notify(store, warnings);
    } catch (error) {
      if (signal.aborted) continue;
      store.error = error;
      notify(store, store.runs ? [`${sentence(error.message)} What you see may be out of date.`] : []);
    }
    queueMicrotask(onChange); // apart from this loop, which a fault in a view must not end
    const rest = Math.min(Math.max(POLL_MILLISECONDS, 3 * (performance.now() - began)), 15_000);
    await new Promise((wake) => {
      setTimeout(wake, rest);
      signal.addEventListener("abort", wake);
    });
    if (document.hidden && !signal.aborted) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  }
}

/** A live run's rate is that of the last seconds, once two of its reports have been seen; any other's is its mean. */
export function rateOf(run) {
  // A mark from long ago may lie before a time in which the run was down.
  const marks = (marksOf.get(keyText(run)) ?? []).filter(([time]) => time < run.heard_at && time > run.heard_at - RATE_SECONDS);
  if (run.state !== "running") {
    marksOf.delete(keyText(run));
    return run.rate;
  }
  marksOf.set(keyText(run), [...marks, [run.heard_at, run.steps]]);
  return marks.length ? Math.max(run.steps - marks[0][1], 0) / (run.heard_at - marks[0][0]) : run.rate;
}

/** What a line or a group of runs is called, if they are grouped by the keys `by`. */
export function groupLabel(run, by) {
  const part = (key) => {
    if (key.startsWith("config:")) return `${key.slice(7)} = ${run.config.get(key.slice(7)) ?? "(not set)"}`;
    return key === "run" ? run.name : run[key] || (key === "group" ? run.name : "(unknown)");
  };
  return by.map(part).join(", ");
}

/** The first run that the address names, if the store has it. */
export function addressedRun() {
  const isFirst = among(picks().slice(0, 1));
  return store.runs?.find((run) => isFirst(keyOf(run)));
}

// The runs of the store, kept fresh, and how the address filters and groups them.

import * as address from "./address.js";
import { ask, notify, outdateAll } from "./api.js";
import { naturally } from "./format.js";
import { sentence } from "./widgets.js";

const POLL_MILLISECONDS = 2000;
const RATE_SECONDS = 20;
const FIELDS = ["name", "id", "project", "group", "user", "state", "steps", "episodes"];
const COMPARISONS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

export const store = { runs: null, now: 0, error: null };
export const keyOf = (run) => [run.project, run.id];
export const keyText = (run) => JSON.stringify(keyOf(run));

/** Changes whenever one of the runs has something new to read. */
export const versionOf = (runs) => runs.map((run) => `${run.state} ${run.heard_at} ${run.size_bytes} ${run.edited_at}`).join();

export async function watch(onChange) {
  let warned = [];
  for (;;) {
    const began = performance.now();
    try {
      const { result, warnings } = await ask("runs", {});
      const before = new Map(store.runs?.map((run) => [keyText(run), run]));
      const runs = result.runs.map((run) => withRate({ ...run, config: new Map(run.config) }, before.get(keyText(run))));
      if (store.error || warned.length > warnings.length) outdateAll();
      warned = warnings;
      Object.assign(store, { runs, now: result.now, error: null });
      notify(store, warnings);
    } catch (error) {
      store.error = error;
      notify(store, store.runs ? [`${sentence(error.message)} What you see may be out of date.`] : []);
    }
    queueMicrotask(onChange); // apart from this loop, which a fault in a view must not end
    const rest = Math.min(Math.max(POLL_MILLISECONDS, 3 * (performance.now() - began)), 15_000);
    await new Promise((wake) => setTimeout(wake, rest));
    if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  }
}

/** A live run's rate is that of the last seconds, once two of its reports have been seen; any other's is its mean. */
function withRate(run, before) {
  const marks = (before?.marks ?? []).filter(([time]) => time < run.heard_at);
  while (marks.length > 1 && marks[1][0] < run.heard_at - RATE_SECONDS) marks.shift();
  const [since, steps] = (run.state === "running" && marks[0]) || [run.started_at, 0];
  const rate = run.heard_at > since ? Math.max(run.steps - steps, 0) / (run.heard_at - since) : null;
  return { ...run, rate, marks: [...marks, [run.heard_at, run.steps]] };
}

/** The runs that the address's `project`, `state`, `q` and `run` leave. */
export function filtered({ byId = true } = {}) {
  const ids = new Set(byId ? address.params("run") : []);
  const tests = (address.param("q")?.match(/(?:[^\s"]|"[^"]*"?)+/g) ?? []).map(testOf);
  const has = (run, field) => [null, run[field]].includes(address.param(field));
  return store.runs.filter(
    (run) => has(run, "project") && has(run, "state") && (!ids.size || ids.has(run.id)) && tests.every((test) => test(run)),
  );
}

function testOf(term) {
  if (/^-./.test(term)) {
    const test = testOf(term.slice(1));
    return (run) => !test(run);
  }
  const bare = (text) => text.replaceAll('"', "");
  const [, name, operator, given] = term.match(/^("[^"]*"|[^"<>=!]+)(!=|<=|>=|[<>=])(.+)$/s) ?? [];
  if (!operator) {
    const texts = (run) => [...FIELDS.slice(0, 6).map((field) => run[field] ?? ""), ...run.config.values()];
    return (run) => texts(run).some((text) => text.toLowerCase().includes(bare(term).toLowerCase()));
  }
  const [key, wanted] = [bare(name), bare(given)];
  return (run) => {
    const value = FIELDS.includes(key) ? run[key] : run.config.get(key.replace(/^config:/, ""));
    if (value == null) return operator === "!=";
    if (operator in COMPARISONS) return COMPARISONS[operator](numeric(value), numeric(wanted));
    const isSame = numeric(value) === numeric(wanted) || String(value).toLowerCase() === wanted.toLowerCase();
    return isSame === (operator === "=");
  };
}

const numeric = (text) => (String(text).trim() ? Number(text) : NaN);

/** The config keys in which the runs differ. */
export function varyingKeys(runs) {
  const keys = new Set(runs.flatMap((run) => [...run.config.keys()]));
  return [...keys].filter((key) => runs.some((run) => run.config.get(key) !== runs[0].config.get(key))).sort(naturally);
}

/** What runs can be grouped by, as [value, label]. */
export function groupings(runs) {
  const chosen = address.param("by")?.match(/^config:(.*)$/s)?.slice(1) ?? [];
  const keys = [...new Set([...varyingKeys(runs), ...chosen])].map((key) => [`config:${key}`, `config: ${key}`]);
  return [["group", "group"], ["run", "nothing"], ["name", "name"], ["project", "project"], ["user", "user"], ...keys];
}

export function groupLabel(run, by) {
  if (by.startsWith("config:")) return `${by.slice(7)} = ${run.config.get(by.slice(7)) ?? "(not set)"}`;
  return by === "run" ? run.name : run[by] || (by === "group" ? run.name : "(unknown)");
}

/** The one run that the address names, if the store has it. */
export const addressedRun = () =>
  store.runs?.find((run) => run.id === address.param("run") && [null, run.project].includes(address.param("project")));

// The controls that choose runs, which the list and the curves share.

import * as address from "./address.js";
import { h } from "./dom.js";
import { naturally } from "./format.js";
import { store } from "./runs.js";
import { empty, menu, search } from "./widgets.js";

const STATES = ["running", "finished", "exited", "failed", "lost"];

/** The parameters that carry the choice from one view to another. */
export const choice = () => Object.fromEntries(["project", "state", "q", "by", "run"].map((name) => [name, address.params(name)]));

export function filterControls({ allProjects }) {
  const projects = [...new Set([...store.runs.map((run) => run.project), ...address.params("project")])].sort(naturally);
  const options = (names) => names.map((name) => [name, name]);
  return [
    menu("Project", "project", [...(allProjects ? [["", "all"]] : []), ...options(projects)], { also: { run: null, at: null } }),
    search("Filter", "q", "any word, seed=0, lr<0.01, -debug"),
    menu("State", "state", [["", "any"], ...options(STATES)]),
  ];
}

export const noRuns = () =>
  empty(
    "No runs yet",
    "Record one with ",
    h("code", {}, "rollbook.init(url=…)"),
    " and the address that the server printed, or try ",
    h("code", {}, "rollbook demo --url"),
    " with its folder. Runs appear here as they start.",
  );

export const noMatch = () =>
  empty("No run matches", "Change the filter, or ", h("a", { href: address.link(address.view()) }, "clear it"), ".");

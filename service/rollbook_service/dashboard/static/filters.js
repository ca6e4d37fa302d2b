// The controls that choose and group runs, which the list and the curves share.

import * as address from "./address.js";
import { h } from "./dom.js";
import { naturally } from "./format.js";
import { FIRST_PAGE } from "./paging.js";
import { NO_PICKS } from "./picks.js";
import { store } from "./runs.js";
import { empty, menu, search, sentence } from "./widgets.js";

export const ALL_BUT_SEED = "all-but-seed";
const STATES = ["running", "finished", "exited", "failed", "lost", "damaged"];
const FIELDS = ["group", "name", "project", "user"].map((name) => [name, name]);
const ALONE = [["run", "nothing"], [ALL_BUT_SEED, "everything but the seed"]]; // which no further key can follow

/** The parameters that carry the choice from one view to another. */
export const choice = () => Object.fromEntries(["project", "state", "q", "by", "run", "pick", "sort", "show"].map((name) => [name, address.params(name)]));

export function filterControls({ allProjects }) {
  const projects = [...new Set([...store.counts.keys(), ...address.params("project")])].sort(naturally);
  const options = (names) => names.map((name) => [name, name]);
  return [
    menu("Project", "project", [...(allProjects ? [["", "all"]] : []), ...options(projects)], { also: { ...NO_PICKS, ...FIRST_PAGE, at: null } }),
    search("Filter", "q", "any word, seed=0,1, lr<0.01, -debug", FIRST_PAGE),
    menu("State", "state", [["", "any"], ...options(STATES)], { also: FIRST_PAGE }),
  ];
}

/** A menu for each key that runs are grouped by, and one for a further key. `usual` holds if the address has none. */
export function groupControls({ swept, others, lacking }, usual, also) {
  const given = [...new Set(address.params("by"))].filter((key) => key && !lacking.includes(key));
  const chosen = given.length ? given : [usual];
  const isAlone = ALONE.some(([key]) => key === chosen[0]);
  const configs = (keys) => keys.map((key) => [`config:${key}`, key]);
  const unlisted = chosen.filter((key) => key.startsWith("config:")).map((key) => key.slice(7)).filter((key) => ![...swept, ...others].includes(key));
  const select = (value, at) => {
    const free = (options) => options.filter(([key]) => key === value || !chosen.includes(key) || at === 0);
    const items = (options) => free(options).map(([key, text]) => h("option", { value: key, key }, text));
    const section = (label, options) => free(options).length > 0 && h("optgroup", { label, key: label }, items(options));
    const onchange = ({ target: { value: key } }) => {
      const by = ALONE.some(([one]) => one === key) ? key : [...new Set(chosen.toSpliced(at, 1, key))];
      address.set({ by, ...also });
    };
    const first = at ? [["", value ? "(remove)" : "…"]] : ALONE;
    const options = [items([...first, ...FIELDS]), section("Config keys that differ", configs(swept)), section("Other config keys", configs([...unlisted, ...others]))];
    const label = at ? `Key ${at + 1} of the groups` : "Group by";
    return h("label", { class: "field by", key: `by ${at}` }, h("span", {}, at ? "and by" : label), h("select", { value, "aria-label": label, onchange }, options));
  };
  return (isAlone ? chosen.slice(0, 1) : [...chosen, ""]).map(select);
}

export function lackingNote({ lacking }) {
  const names = lacking.map((key) => `“${key.replace(/^config:/, "")}”`).join(" or ");
  return lacking.length > 0 && h("span", { class: "caution", key: "lacking" }, `Not grouped by ${names}, which none of these runs has.`);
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

/** `reason` is the server's. Clearing keeps the project, unless that is what has no runs. */
export function noMatch(reason) {
  const project = store.counts.has(address.param("project")) ? address.param("project") : null;
  const cleared = address.here({ q: null, state: null, project, ...FIRST_PAGE, ...(address.view() === "curves" && NO_PICKS) });
  return empty("No run matches", reason && [sentence(reason), h("br")], "Change the filter, or ", h("a", { href: cleared }, "clear it"), ".");
}

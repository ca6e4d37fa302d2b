// The lives of an episode, a page at a time, from which one is chosen to follow.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h } from "./dom.js";
import { count, idName, totalText } from "./format.js";
import { followLink } from "./replay-links.js";
import { FIRST_PAGE, pager, sortable } from "./paging.js";
import { button, empty, placeholder, search, table } from "./widgets.js";

/** In a crowd it is open until a life has been chosen. */
const isOpen = (episode) => episode.life_count > 1 && (address.param("lives") ?? (episode.is_crowded && address.param("life") === null ? "1" : "0")) === "1";

export function livesButton(episode) {
  const label = isOpen(episode) ? "Hide the lives" : `Choose among ${count(episode.life_count)} lives`;
  return button(label, () => address.set({ lives: isOpen(episode) ? 0 : 1 }), { "aria-expanded": String(isOpen(episode)) });
}

/** Returns the function that gives it for an episode's outline. */
export function livesList(subject, signal, onChange) {
  const query = new Query("lives", signal, onChange);
  return (episode, version) => {
    if (!isOpen(episode)) return null;
    query.want({ ...subject, find: address.param("who"), sort: address.param("sort"), offset: address.wholeParam("offset") }, version);
    const list = placeholder(query, "the lives") ?? (query.result.matches ? rows(query.result.page, episode) : empty("No agent or team has that in its name", "Change or clear the field."));
    const controls = h("div", { class: "controls" }, search("Agent or team", "who", "find one", FIRST_PAGE), query.result && pager(query.result));
    return h("section", { class: "card padded lives", key: "lives", "aria-label": "Lives" }, controls, h("div", { class: query.isOutdated ? "stale" : null, key: "list" }, list));
  };
}

function rows(lives, episode) {
  const percent = (t) => `${(100 * t) / episode.length}%`;
  const bar = ({ first, last }) => first !== null && h("div", { class: "lifetime" }, h("i", { style: { left: percent(first), width: percent(last + 1 - first) } }));
  const column = sortable("agent");
  const columns = [
    column("agent", "Agent", (life) => h("a", { href: followLink(life) }, idName(life.agent)), "name"),
    ["Life", (life) => life.life, "figure"],
    lives.some((life) => life.team !== null) && ["Team", (life) => life.team],
    column("first", "Steps", ({ first, last }) => (first === null ? h("span", { class: "muted" }, "not kept") : `${count(first)} to ${count(last)}`), "steps"),
    ["Within the episode", bar, "within"],
    column("length", "Length", (life) => life.outcome && count(life.length), "figure"),
    column("total_reward", episode.stream.transformed ? "Transformed reward" : "Return", (life) => life.outcome && totalText(life), "figure"),
    ["Outcome", (life) => [life.outcome ?? "open", life.win && ", won"]],
  ].filter(Boolean);
  const isChosen = (life) => life.agent === episode.life.agent && life.life === episode.life.life;
  return table(columns, lives, (life) => ({ class: "linked", "aria-current": isChosen(life) && "true" }));
}

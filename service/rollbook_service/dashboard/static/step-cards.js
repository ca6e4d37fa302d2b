// One step of an episode: a card for each agent, and the messages.

import { h } from "./dom.js";
import { clamp, count, idName, number, plural } from "./format.js";
import { followLink, valueLink } from "./replay-links.js";
import { empty, table } from "./widgets.js";

export const PARTS = { obs: "Observation", action: "Action", info: "Info", extras: "Extras" };
const NEARBY = 9;

const isChosen = (row, { life }) => row.agent === life?.agent && row.life === life.life;

/** A row's reward as text, or null if the agent was given none. */
function rewardText(row, digits) {
  if (row.reward != null) return [row.reward].flat().map((one) => number(one, digits)).join(", ");
  return row.is_reward_lost ? "unknown" : null;
}

function endsOf(row, t, episode) {
  const isCut = episode.cut_by_loop.some(([agent, last]) => agent === row.agent && last === t);
  return [row.terminated && "terminated", (row.truncated || isCut) && "truncated"].filter(Boolean);
}

export function stepCards(step, episode) {
  const shown = episode.is_followed || episode.is_crowded ? step.agents.toSorted((a, b) => isChosen(b, episode) - isChosen(a, episode)) : step.agents;
  const messageColumns = ["From", "To", "Payload"].map((heading, at) => [heading, (message) => message[at], at === 2 ? "code" : null]);
  const messages = [h("h3", {}, "Messages"), table(messageColumns, step.messages), step.more_messages > 0 && h("p", { class: "muted" }, `${count(step.more_messages)} more were sent. Follow a life to see its own first.`)];
  const others = `${plural(step.more_agents, "other agent")} ${step.more_agents === 1 ? "has" : "have"} a row at this step.`;
  return [
    shown.length ? h("div", { class: "agents", key: "agents" }, shown.map((row) => card(row, step, episode))) : nobody(step, episode),
    step.more_agents > 0 && h("p", { class: "muted others" }, others, episode.is_alone ? " Play the whole episode to see some." : " Choose among the lives to follow one."),
    step.messages.length > 0 && h("section", { class: "card padded messages", key: "messages" }, messages),
  ];
}

function nobody(step, { is_alone: isAlone, stream }) {
  if (step.isMissing) return empty("Nothing is stored of this step", stream.sample < 1 ? "The lives that had a part in it were not sampled, or their rows were lost." : "Its rows were lost.");
  return empty(isAlone ? "This life has no row at this step" : "No agent has a row at this step", step.stage != null && `Its stage is ${step.stage}. `, "Move the slider on.");
}

function card(row, step, episode) {
  const hasSeveral = episode.life_count > 1;
  const value = (column, title = PARTS[column]) => part(title, row[column], column === "extras" ? "info extras" : column, valueLink(row, column));
  const reward = (text) => part(episode.stream.transformed ? "Transformed reward" : "Reward", text === null ? [] : [{ name: "", text }], "reward");
  const follow = { href: followLink(row, step.isFinal ? row.after + 1 : step.t), class: "follow", "aria-label": `Follow ${idName(row.agent)}` };
  return h(
    "section",
    { class: `card padded agent${hasSeveral && isChosen(row, episode) ? " chosen" : ""}`, key: row.agent },
    h(
      "header",
      {},
      h("h3", {}, hasSeveral ? idName(row.agent) : step.isFinal ? "After the last step" : `Step ${count(step.t)}`),
      row.life > 0 && h("span", { class: "chip", key: "life" }, `life ${row.life}`),
      step.isFinal && hasSeveral && h("span", { class: "chip", key: "after" }, `after t = ${count(row.after)}`),
      step.stage != null && h("span", { class: "chip" }, `stage ${step.stage}`),
      !step.isFinal && endsOf(row, step.t, episode).map((flag) => h("span", { class: "badge lost", key: flag }, flag)),
      hasSeveral && !(episode.is_followed && isChosen(row, episode)) && h("a", follow, "Follow"),
    ),
    step.isFinal ? value("obs", "Final observation") : [value("obs"), value("action"), reward(rewardText(row, 7)), row.info.length > 0 && value("info"), row.extras.length > 0 && value("extras")],
  );
}

/** The steps around `t`, a line each: the chosen life's, or another's between its turns. `stepAt` gives a step if it has come. */
export function nearbySteps(t, episode, stepAt, onChoose) {
  const [first, last] = episode.span;
  const start = clamp(t - (NEARBY - 1) / 2, first, Math.max(last + 1 - NEARBY, first));
  const rows = Array.from({ length: Math.min(NEARBY, last + 1 - first) }, (_, offset) => start + offset).map((at) => {
    const agents = stepAt(at)?.agents ?? [];
    return { t: at, ...(agents.find((one) => isChosen(one, episode)) ?? agents[0]) };
  });
  const brief = (leaves) => leaves?.map(({ text, type, pictures }) => (pictures?.length ? type : text)).join(" ");
  const columns = [
    ["t", (row) => count(row.t), "figure t"],
    episode.life_count > 1 && !episode.is_alone && ["Agent", (row) => row.agent && idName(row.agent), "narrow"],
    ["Observation", (row) => brief(row.obs), "code"],
    ["Action", (row) => brief(row.action), "code narrow"],
    ["Reward", (row) => rewardText(row), "figure narrow"],
  ].filter(Boolean);
  const properties = (row) => ({ "aria-current": row.t === t && "step", onclick: () => onChoose(row.t) });
  return h("section", { class: "card nearby", key: "nearby", "aria-label": "Nearby steps" }, table(columns, rows, properties));
}

/** `href` leads to all of the value. */
function part(title, leaves, kind, href) {
  const hasPictures = leaves.some((one) => one.pictures?.length);
  const content = leaves.length ? leaves.map(leaf) : h("span", { class: "muted" }, "–");
  const planes = leaves.some((one) => one.planes > one.pictures?.length) && leaves.reduce((sum, one) => sum + (one.planes ?? 0), 0);
  const all = (planes || leaves.some((one) => one.is_cut)) && h("a", { href, class: "all" }, planes ? `Show all ${count(planes)} planes` : "Show all");
  return h("div", { class: `part ${kind}${hasPictures ? " pictured" : ""}`, key: kind }, h("h4", {}, title), h("div", {}, content, all));
}

export function pictureFigure({ url, width, height, note }, name) {
  const image = h("img", { src: url, width, height, decoding: "sync", alt: `${name} ${note}`.trim() });
  return h("figure", { class: Math.max(width, height) < 16 ? "board" : "frame-picture" }, image, note && h("figcaption", { class: "muted" }, note));
}

function leaf({ name, text, type, pictures }) {
  const figure = (picture) => pictureFigure(picture, `${name || "picture"}, ${type}`);
  return h(
    "div",
    { class: "leaf", key: name },
    name && h("span", { class: "muted" }, name),
    pictures?.length > 0 && h("div", { class: pictures.length > 1 ? "pictures several" : "pictures", title: type }, pictures.map(figure)),
    text && h("code", { title: type }, text),
  );
}

// One step of an episode: a card for each agent, and the messages.

import { h } from "./dom.js";
import { agentName, clamp, count, number } from "./format.js";
import { empty, table } from "./widgets.js";

const MOST_AGENTS = 12;
const NEARBY = 9;

/** The life that an agent's row at step `t` belongs to. */
const lifeAt = (episode, agent, t) => episode.lives.find((life) => life.agent === agent && life.first !== null && life.first <= t && t <= life.last);

/** A row's reward as text, or null if the agent was given none. */
function rewardText(row, t, episode, digits) {
  if (row.reward != null) return [row.reward].flat().map((one) => number(one, digits)).join(", ");
  return lifeAt(episode, row.agent, t)?.lost_rewards ? "unknown" : null;
}

/** A loop's own time limit sets no flag, and truncates a life all the same. */
function endsOf(row, t, episode) {
  const life = lifeAt(episode, row.agent, t);
  const isCut = life?.outcome === "truncated" && life.has_steps && life.last === t;
  return [row.terminated && "terminated", (row.truncated || isCut) && "truncated"].filter(Boolean);
}

export function stepCards(step, episode) {
  const isChosen = (one) => one.agent === episode.agent;
  const shown = step.agents.length > MOST_AGENTS ? step.agents.toSorted((a, b) => isChosen(b) - isChosen(a)).slice(0, MOST_AGENTS) : step.agents;
  const hasSeveral = episode.agents.length > 1;
  const reward = (text) => part(episode.stream.transformed ? "Transformed reward" : "Reward", text === null ? [] : [{ name: "", text }], "reward");
  const card = (one) =>
    h(
      "section",
      { class: `card padded agent${hasSeveral && isChosen(one) ? " chosen" : ""}`, key: one.agent },
      h(
        "header",
        {},
        h("h3", {}, hasSeveral ? agentName(one.agent) : step.isFinal ? "After the last step" : `Step ${count(step.t)}`),
        step.stage != null && h("span", { class: "chip" }, `stage ${step.stage}`),
        endsOf(one, step.t, episode).map((flag) => h("span", { class: "badge lost", key: flag }, flag)),
      ),
      part(step.isFinal ? "Final observation" : "Observation", one.obs, "obs"),
      !step.isFinal && [
        part("Action", one.action, "action"),
        reward(rewardText(one, step.t, episode, 7)),
        one.info.length > 0 && part("Info", one.info, "info"),
        one.extras.length > 0 && part("Extras", one.extras, "info extras"),
      ],
    );
  const messageColumns = ["From", "To", "Payload"].map((heading, at) => [heading, (message) => message[at], at === 2 ? "code" : null]);
  const rest = step.agents.length - shown.length;
  return [
    shown.length ? h("div", { class: "agents", key: "agents" }, shown.map(card)) : empty("No agent has a row at this step", step.stage != null && `Its stage is ${step.stage}. `, "Move the slider on."),
    rest > 0 && h("p", { class: "muted" }, `${count(rest)} more agents have a row here. Choose one under Agent to see it.`),
    step.messages.length > 0 && h("section", { class: "card padded messages", key: "messages" }, h("h3", {}, "Messages"), table(messageColumns, step.messages)),
  ];
}

/** The steps around `t`, a line each: the chosen agent's, or another's between its turns. `stepAt` gives a step if it has come. */
export function nearbySteps(t, episode, stepAt, onChoose) {
  const first = clamp(t - (NEARBY - 1) / 2, 0, Math.max(episode.length - NEARBY, 0));
  const rows = Array.from({ length: Math.min(NEARBY, episode.length) }, (_, offset) => first + offset).map((at) => {
    const agents = stepAt(at)?.agents ?? [];
    return { t: at, ...(agents.find((one) => one.agent === episode.agent) ?? agents[0]) };
  });
  const brief = (leaves) => leaves?.map(({ text, type, pictures }) => (pictures?.length ? type : text)).join(" ");
  const columns = [
    ["t", (row) => count(row.t), "figure t"],
    episode.agents.length > 1 && ["Agent", (row) => row.agent && agentName(row.agent), "narrow"],
    ["Observation", (row) => brief(row.obs), "code"],
    ["Action", (row) => brief(row.action), "code narrow"],
    ["Reward", (row) => rewardText(row, row.t, episode), "figure narrow"],
  ].filter(Boolean);
  const properties = (row) => ({ "aria-current": row.t === t && "step", onclick: () => onChoose(row.t) });
  return h("section", { class: "card nearby", key: "nearby", "aria-label": "Nearby steps" }, table(columns, rows, properties));
}

function part(title, leaves, kind) {
  const hasPictures = leaves.some((one) => one.pictures?.length);
  const content = leaves.length ? leaves.map(leaf) : h("span", { class: "muted" }, "–");
  return h("div", { class: `part ${kind}${hasPictures ? " pictured" : ""}`, key: kind }, h("h4", {}, title), h("div", {}, content));
}

function leaf({ name, text, type, pictures }) {
  const figure = ({ url, width, height, note }) =>
    h(
      "figure",
      { class: Math.max(width, height) < 16 ? "board" : "frame-picture" },
      h("img", { src: url, width, height, decoding: "sync", alt: `${name || "picture"}, ${type} ${note}`.trim() }),
      note && h("figcaption", { class: "muted" }, note),
    );
  return h(
    "div",
    { class: "leaf", key: name },
    name && h("span", { class: "muted" }, name),
    pictures?.length > 0 && h("div", { class: pictures.length > 1 ? "pictures several" : "pictures", title: type }, pictures.map(figure)),
    text && h("code", { title: type }, text),
  );
}

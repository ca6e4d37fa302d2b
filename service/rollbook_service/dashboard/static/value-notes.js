// The discount with which a policy's value is compared, and what a reader must know to trust that comparison.

import * as address from "./address.js";
import { h } from "./dom.js";
import { count } from "./format.js";

/** The address's, or null if it has none that is sound. */
export function chosenDiscount() {
  const given = address.param("discount")?.trim();
  return given && Number(given) >= 0 && Number(given) <= 1 ? Number(given) : null;
}

export function discountField({ discount }) {
  const oninput = (event) => address.set({ discount: event.target.value });
  const input = h("input", { type: "search", inputmode: "decimal", value: address.param("discount") ?? "", placeholder: String(discount.value), "aria-label": "Discount", oninput });
  return h("label", { class: "check discount" }, h("span", { class: "muted" }, "Discount"), input);
}

export function valueNotes(episode) {
  const isRefused = address.param("discount")?.trim() && chosenDiscount() === null;
  const warnings = [isRefused && "A discount is a number from 0 to 1, so yours is not used.", cut(episode), episode.has_unknown_rewards && "A reward could not be kept, so the return is unknown up to there."];
  return h("p", { class: "muted value-notes" }, source(episode.discount), warnings.filter(Boolean).map((text) => h("span", { class: "cut" }, ` ${text}`)));
}

function source({ value, key, candidates }) {
  if (key !== null) return `The discount ${value} is ${key} in the run's config.`;
  const named = candidates.map(([name, own]) => `${name} = ${own}`).join(" and ");
  if (chosenDiscount() !== null) return `The discount ${value} is yours.${named && ` The run's config has ${named}.`}`;
  return `${named ? `The run's config has ${named}` : "The run's config names no discount"}, so the return is undiscounted until you enter one.`;
}

/** Only a life that terminated, and has all its steps, has had all the rewards that its value foresaw. */
function cut({ life, missing, is_live: isLive }) {
  const causes = { truncated: "the life was truncated", interrupted: "the life was interrupted", open: isLive ? "the life is still open" : "the life never ended" };
  if (missing && life.has_steps) return "Some steps were lost, and the return lacks their rewards.";
  const cause = missing ? "the later steps were lost" : causes[life.outcome ?? "open"];
  return cause && `The return is cut after t = ${count(life.last)}, because ${cause}. It lacks what would have followed, most of all near the end.`;
}

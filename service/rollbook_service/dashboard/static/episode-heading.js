// The facts of an episode and of its chosen life, and the links to their neighbours.

import * as address from "./address.js";
import { h } from "./dom.js";
import { count, lifeName, number, totalText } from "./format.js";
import { livesButton } from "./lives-list.js";
import { episodeLink, followLink } from "./replay-links.js";
import { checkbox, facts } from "./widgets.js";

/** `episode` is the outline, or null while there is none. */
export function episodeHeading(episodeNumber, episode) {
  const link = (label, other) => other != null && h("a", { href: episodeLink(other), key: label }, label);
  const title = h("div", {}, h("h2", {}, `Episode ${episodeNumber ?? ""}`), h("nav", { "aria-label": "Episodes of this stream" }, link("Previous", episode?.previous), link("Next", episode?.next)));
  const card = (key, ...content) => h("div", { class: "card padded episode-heading", key }, content);
  if (!episode) return card("heading", title);
  const [ofLife, shared] = [lifeFacts(episodeNumber, episode, link), episodeFacts(episode)];
  if (episode.life_count <= 1) return card("heading", title, facts([...ofLife, ...shared]));
  const rows = [h("div", {}, title, facts(shared), livesButton(episode)), h("div", {}, lifeTitle(episode), facts(ofLife), lifeControl(episode))];
  return h("div", { class: "card episode-heading of-lives", key: "heading" }, rows);
}

function lifeTitle({ life, previous_life: previous, next_life: next }) {
  const link = (label, other) => other !== null && h("a", { href: followLink({ agent: life.agent, life: other }), key: label }, label);
  return h("div", {}, h("h3", {}, lifeName(life)), h("nav", { "aria-label": "Lives of this agent" }, link("Earlier life", previous), link("Later life", next)));
}

function lifeControl({ life, length, is_crowded: isCrowded }) {
  if (address.param("life") === null) return h("a", { href: followLink(life) }, "Follow this life");
  const isAllThereIs = !isCrowded && life.first === 0 && life.last === length - 1;
  return isAllThereIs ? h("span") : checkbox("Play the whole episode", "whole");
}

const episodeFacts = ({ seed, stream, annotations }) => [["Seed", seed], ["Phase", stream.phase], ["Environment", stream.env_id], ...annotations];

function lifeFacts(episodeNumber, { life, game, stream, is_live: isLive }, link) {
  const hasEnded = !!life?.outcome;
  const isPartOfGame = game?.episodes.length > 1;
  const rawName = stream.transformed ? "Transformed reward of the game" : isPartOfGame ? "Raw score of the game" : "Raw score";
  return [
    ["Outcome", life?.outcome ?? (isLive ? "still open" : "not ended")],
    hasEnded && [stream.transformed ? "Transformed reward" : "Return", totalText(life, 6)],
    game && [rawName, number(game.raw_reward, 6)],
    isPartOfGame && ["Episodes of the game", game.episodes.map((other) => [other === episodeNumber ? `#${other}` : link(`#${other}`, other), " "])],
    hasEnded && ["Length", count(life.length)],
    ["Team", life?.team],
    ["Won", life?.win == null ? null : life.win ? "yes" : "no"],
    hasEnded && ["Ended at step", count(life.step)],
  ];
}

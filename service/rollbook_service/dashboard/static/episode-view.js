// Replays one episode: a slider over its steps, each agent's step, and one life's traces.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { agentName, clamp, count, number } from "./format.js";
import { addressedRun, keyOf, versionOf } from "./runs.js";
import { nearbySteps, stepCards } from "./step-cards.js";
import { Traces } from "./traces.js";
import { button, empty, facts, failure, loading, menu, placeholder, runHeader } from "./widgets.js";

const SPEEDS = ["10", "2", "5", "30", "60"];
const KEPT_PAGES = 8;

export function episodeView(root, signal) {
  const [top, transport, cards, side] = [h("div", { class: "stack" }), h("div", { class: "transport" }), h("div", { class: "stack" }), h("div")];
  root.append(top, transport, h("div", { class: "replay" }, cards, side));
  const subject = { run: keyOf(addressedRun()), stream: address.param("stream"), episode: address.wholeParam("episode") };
  const outline = new Query("episode", signal, draw);
  const pages = new Pages(subject, signal, draw);
  const traces = new Traces(side, (t) => go(t));
  let [playing, lastShown, version] = [null, null, null];

  // The slider has one more stop than there are steps, for the observations that followed the last.
  const lastStop = () => outline.result.length - (outline.result.finals.length ? 0 : 1);
  const position = () => clamp(address.wholeParam("t") ?? opening(), 0, lastStop());
  const opening = () => (address.wholeParam("life") === null ? 0 : (outline.result.life?.first ?? 0));
  const isLive = () => outline.result.is_live;
  const go = (t) => address.set({ t: clamp(t, 0, lastStop()) });

  function tick() {
    if (position() >= lastStop() && !isLive()) return pause();
    const next = position() + 1;
    playing = setTimeout(tick, 1000 / address.choiceParam("speed", SPEEDS));
    // At the last step of a live episode it waits for more.
    if (next < outline.result.length ? pages.step(next, outline.result) : !isLive()) go(next);
  }
  function pause() {
    clearTimeout(playing);
    playing = null;
    if (!signal.aborted) draw();
  }
  function toggle() {
    if (playing) return pause();
    playing = setTimeout(tick, 1000 / address.choiceParam("speed", SPEEDS));
    go(position() >= lastStop() && !isLive() ? opening() : position());
  }
  signal.addEventListener("abort", pause);
  addEventListener("keydown", (event) => {
    const isTaken = event.target.matches("select") || (event.key === " " && event.target.matches("button"));
    if (!outline.result?.length || isTaken || event.altKey || event.ctrlKey || event.metaKey) return;
    const stride = event.shiftKey ? 10 : 1;
    const target = { ArrowLeft: position() - stride, ArrowRight: position() + stride, Home: 0, End: Infinity }[event.key];
    if (target === undefined && event.key !== " ") return;
    event.preventDefault();
    if (target === undefined) toggle();
    else go(target);
  }, { signal });

  function draw() {
    const run = addressedRun();
    if (!outline.result?.is_settled) version = versionOf([run]);
    outline.want({ ...subject, agent: address.param("agent"), life: address.wholeParam("life") }, version);
    const waiting = placeholder(outline, "the episode");
    const episode = waiting ? null : outline.result;
    const unkept = episode && !episode.length && empty("Its steps were not kept", "They were not sampled, or were dropped or deleted. Go back, and tick “Only those that can be replayed”.");
    render(top, runHeader(run), heading(subject.episode, episode), waiting, unkept);
    if (!episode?.length) return [transport, cards, side].forEach((element) => render(element));

    const t = position();
    const step = t < episode.length ? pages.step(t, episode) : { t, isFinal: true, agents: episode.finals, messages: [] };
    lastShown = step ?? lastShown;
    const slider = { type: "range", min: 0, max: lastStop(), value: String(t), "aria-label": "Step", oninput: (event) => go(Number(event.target.value)) };
    render(
      transport,
      button(playing ? "Pause" : "Play", toggle, { class: "primary", title: "Space" }),
      button("←", () => go(position() - 1), { "aria-label": "Previous step" }),
      button("→", () => go(position() + 1), { "aria-label": "Next step" }),
      h("input", slider),
      h("output", {}, t < episode.length ? `t = ${count(t)}` : isLive() ? "so far" : "end", h("span", { class: "muted" }, ` / ${count(episode.length)}`)),
      menu("Speed", "speed", SPEEDS.toSorted((a, b) => a - b).map((speed) => [speed, `${speed} steps/s`]), { value: address.choiceParam("speed", SPEEDS) }),
    );
    cards.classList.toggle("stale", !step);
    const failed = !step && pages.problem(t, episode);
    const nearby = lastShown && nearbySteps(t, episode, (other) => pages.held(other, episode), go);
    render(cards, failed || (lastShown ? [stepCards(lastShown, episode), nearby] : loading("the steps")));
    traces.draw(episode, t, step);
  }
  return draw;
}

/** An episode's steps, fetched a page at a time, with the pages on both sides ahead of need. */
class Pages {
  #pages = new Map();

  constructor(subject, signal, onChange) {
    Object.assign(this, { subject, signal, onChange });
  }

  /** Undefined until it has come. */
  step(t, episode) {
    const { query, start, returned } = this.#page(t, episode);
    if (!query.result) return undefined;
    if (start + episode.page < episode.length) this.#page(start + episode.page, episode);
    if (start > 0 && t - start < 10) this.#page(start - 1, episode);
    const step = query.result[t - start];
    if (!step) return query.isOutdated ? undefined : { t, agents: [], messages: [] };
    const figures = step.figures.map(([name, value]) => [name, name === "return" && value !== null ? returned + Number(value) : value]);
    return { ...step, figures };
  }

  /** As `step`, but it asks for nothing. */
  held(t, episode) {
    return this.#pages.get(pageKey(t, episode))?.query.result?.[t % episode.page];
  }

  problem(t, episode) {
    const { query } = this.#page(t, episode);
    return query.error && failure(query.error, () => query.retry());
  }

  #page(t, episode) {
    const { page: size, length, life } = episode;
    const start = t - (t % size);
    const key = pageKey(t, episode);
    const ending = new AbortController();
    const page = this.#pages.get(key) ?? { start, ending, ...returnBefore(start, episode), query: new Query("steps", AbortSignal.any([this.signal, ending.signal]), this.onChange) };
    this.#pages.delete(key);
    // Dragging the slider passes over many pages, and only the last is worth waiting for.
    for (const [otherKey, other] of this.#pages) {
      if (this.#pages.size >= KEPT_PAGES || (other.query.isLoading && Math.abs(other.start - start) > size)) {
        other.ending.abort();
        this.#pages.delete(otherKey);
      }
    }
    this.#pages.set(key, page);
    // The last step of a live episode may still gain rows.
    const version = start + size >= length ? episode.rows : null;
    const isOfLife = life?.first != null && life.first < start + size && start <= life.last;
    const traced = isOfLife ? { agent: life.agent, life: life.life, since: page.since } : {};
    page.query.want({ ...this.subject, ...traced, start, stop: Math.min(start + size, length) }, version);
    return page;
  }
}

/** The latest return before step `start` that the trace has, and the step from which rewards are to be added to it. */
function returnBefore(start, { traces }) {
  const { t = [], values } = traces.find(({ name }) => name === "return") ?? {};
  const at = t.findLastIndex((step) => step < start);
  return at < 0 ? { returned: 0, since: 0 } : { returned: Number(values[at]), since: t[at] + 1 };
}

/** A page has the figures of one life. */
const pageKey = (t, { page: size, life }) => JSON.stringify([t - (t % size), size, life?.agent, life?.life]);

function heading(episodeNumber, episode) {
  const { life, game } = episode ?? {};
  const hasEnded = !!life?.outcome;
  const isTransformed = !!episode?.stream.transformed;
  const link = (label, other) => h("a", { href: address.here({ episode: other, life: null, t: null }), key: label }, label);
  const neighbour = (label, other) => other >= 0 && link(label, other);
  const steps = (one) => (one.first === null ? "steps not kept" : `t = ${count(one.first)} to ${count(one.last)}`);
  const lives = episode?.lives.filter((one) => one.agent === episode.agent).map((one) => [one.life, `${one.life}: ${steps(one)}`]) ?? [];
  const isPartOfGame = game?.episodes.length > 1;
  const rawName = isTransformed ? "Transformed reward of the game" : isPartOfGame ? "Raw score of the game" : "Raw score";
  const agents = episode?.agents.map((agent) => [agent, agentName(agent)]) ?? [];
  const pairs = episode && [
    ["Outcome", life?.outcome ?? (episode.is_live ? "still open" : "not ended")],
    hasEnded && [isTransformed ? "Transformed reward" : "Return", (life.total_reward_vector ?? [life.total_reward]).map((total) => (total === null ? "unknown" : number(total, 6))).join(", ")],
    game && [rawName, number(game.raw_reward, 6)],
    isPartOfGame && ["Episodes of the game", game.episodes.map((other) => [other === episodeNumber ? `#${other}` : link(`#${other}`, other), " "])],
    hasEnded && ["Length", count(life.length)],
    ["Team", life?.team],
    ["Won", life?.win == null ? null : life.win ? "yes" : "no"],
    hasEnded && ["Ended at step", count(life.step)],
    ["Seed", episode.seed],
    ["Phase", episode.stream.phase],
    ["Environment", episode.stream.env_id],
    ...episode.annotations,
  ];
  return h(
    "div",
    { class: "card padded episode-heading", key: "heading" },
    h("div", {}, h("h2", {}, `Episode ${episodeNumber ?? ""}`), h("nav", { "aria-label": "Episodes of this stream" }, neighbour("Previous", episodeNumber - 1), neighbour("Next", episodeNumber + 1))),
    agents.length > 1 && menu("Agent", "agent", agents, { also: { life: null } }),
    lives.length > 1 && menu("Life", "life", lives, { value: life.life, also: { t: null } }),
    pairs && facts(pairs),
  );
}

// Replays one episode: a slider over its steps, each agent's step, and one agent's traces.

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
  const position = () => clamp(address.wholeParam("t") ?? 0, 0, lastStop());
  const go = (t) => address.set({ t: clamp(t, 0, lastStop()) });

  function tick() {
    if (position() >= lastStop()) return pause();
    const next = position() + 1;
    playing = setTimeout(tick, 1000 / address.choiceParam("speed", SPEEDS));
    if (next >= outline.result.length || pages.step(next, outline.result)) go(next);
  }
  function pause() {
    clearTimeout(playing);
    playing = null;
    if (!signal.aborted) draw();
  }
  function toggle() {
    if (playing) return pause();
    playing = setTimeout(tick, 1000 / address.choiceParam("speed", SPEEDS));
    go(position() >= lastStop() ? 0 : position());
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
    const hasEnded = outline.result?.agents.every((agent) => outline.result.lives.some((life) => life.agent === agent));
    if (!hasEnded) version = versionOf([run]);
    outline.want({ ...subject, agent: address.param("agent") }, version);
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
      h("output", {}, t < episode.length ? `t = ${count(t)}` : "end", h("span", { class: "muted" }, ` / ${count(episode.length)}`)),
      menu("Speed", "speed", SPEEDS.toSorted((a, b) => a - b).map((speed) => [speed, `${speed} steps/s`]), { value: address.choiceParam("speed", SPEEDS) }),
    );
    cards.classList.toggle("stale", !step);
    const failed = !step && pages.problem(t, episode);
    const nearby = lastShown && nearbySteps(t, episode, (other) => pages.held(other, episode), go);
    render(cards, failed || (lastShown ? [stepCards(lastShown, episode), nearby] : loading("the steps")));
    traces.draw(episode, t);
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
    const { query, start } = this.#page(t, episode);
    if (!query.result) return undefined;
    if (start + episode.page < episode.length) this.#page(start + episode.page, episode);
    if (start > 0 && t - start < 10) this.#page(start - 1, episode);
    return query.result[t - start] ?? (query.isOutdated ? undefined : { t, agents: [], messages: [] });
  }

  /** As `step`, but it asks for nothing. */
  held(t, { page: size }) {
    return this.#pages.get(`${t - (t % size)} ${size}`)?.query.result?.[t % size];
  }

  problem(t, episode) {
    const { query } = this.#page(t, episode);
    return query.error && failure(query.error, () => query.retry());
  }

  #page(t, { page: size, length }) {
    const start = t - (t % size);
    const key = `${start} ${size}`;
    const ending = new AbortController();
    const page = this.#pages.get(key) ?? { start, ending, query: new Query("steps", AbortSignal.any([this.signal, ending.signal]), this.onChange) };
    this.#pages.delete(key);
    // Dragging the slider passes over many pages, and only the last is worth waiting for.
    for (const [otherKey, other] of this.#pages) {
      if (this.#pages.size >= KEPT_PAGES || (other.query.isLoading && Math.abs(other.start - start) > size)) {
        other.ending.abort();
        this.#pages.delete(otherKey);
      }
    }
    this.#pages.set(key, page);
    page.query.want({ ...this.subject, start, stop: Math.min(start + size, length) });
    return page;
  }
}

function heading(episodeNumber, episode) {
  const life = episode?.lives.findLast((one) => one.agent === episode.agent);
  const neighbour = (label, other) => other >= 0 && h("a", { href: address.here({ episode: other, t: null }), key: label }, label);
  const agents = episode?.agents.map((agent) => [agent, agentName(agent)]) ?? [];
  const pairs = episode && [
    ["Outcome", life?.outcome ?? "still open"],
    ["Return", life && number(life.total_reward, 6)],
    ["Raw score", life?.raw_reward == null ? null : number(life.raw_reward, 6)],
    ["Length", life && count(life.length)],
    ["Team", life?.team],
    ["Won", life?.win == null ? null : life.win ? "yes" : "no"],
    ["Ended at step", life && count(life.step)],
    ["Seed", episode.seed],
    ["Phase", episode.stream.phase],
    ["Environment", episode.stream.env_id],
    ...episode.annotations,
  ];
  return h(
    "div",
    { class: "card padded episode-heading", key: "heading" },
    h("div", {}, h("h2", {}, `Episode ${episodeNumber ?? ""}`), h("nav", { "aria-label": "Episodes of this stream" }, neighbour("Previous", episodeNumber - 1), neighbour("Next", episodeNumber + 1))),
    agents.length > 1 && menu("Agent", "agent", agents),
    pairs && facts(pairs),
  );
}

// Replays one episode, or one life of it: a slider over its steps, each agent's step, and one life's traces.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h, render } from "./dom.js";
import { episodeHeading } from "./episode-heading.js";
import { episodeVideo } from "./episode-video.js";
import { lifeName } from "./format.js";
import { livesList } from "./lives-list.js";
import { Playhead } from "./playhead.js";
import { addressedRun, keyOf, versionOf } from "./runs.js";
import { nearbySteps, stepCards } from "./step-cards.js";
import { StepPages } from "./step-pages.js";
import { Traces } from "./traces.js";
import { listenToKeys, transport } from "./transport.js";
import { chosenDiscount } from "./value-notes.js";
import { wholeValue } from "./whole-value.js";
import { empty, loading, placeholder, runHeader } from "./widgets.js";

export function episodeView(root, signal) {
  const [top, controls, whole, cards, side] = [h("div", { class: "stack" }), h("div", { class: "transport" }), h("div"), h("div", { class: "stack" }), h("div")];
  const screen = h("div");
  root.append(top, controls, whole, h("div", { class: "replay" }, h("div", { class: "stack" }, screen, cards), side));
  const subject = { run: keyOf(addressedRun()), stream: address.param("stream"), episode: address.wholeParam("episode") };
  const wasRunning = addressedRun().state === "running";
  const outline = new Query("episode", signal, draw);
  const pages = new StepPages(signal, draw);
  const playhead = new Playhead((t) => pages.step(t), signal);
  const traces = new Traces(side, (t) => playhead.go(t));
  const [lives, value] = [livesList(subject, signal, draw), wholeValue(subject, signal, draw)];
  const lookForVideo = episodeVideo(screen, subject, playhead, signal);
  let [episode, lastShown, version] = [null, null, null];

  listenToKeys(playhead, signal);
  playhead.observe(() => render(controls, playhead.range && transport(playhead, episode.length)));
  playhead.observe(() => render(whole, playhead.range && value(playhead, episode)));
  playhead.observe(drawStep);

  function draw() {
    const run = addressedRun();
    if (!outline.result?.is_settled) version = versionOf([run]);
    const request = { ...subject, find: address.param("find"), discount: chosenDiscount() };
    const life = { agent: address.param("agent"), life: address.wholeParam("life") ?? address.param("life"), whole: !!address.param("whole"), latest: wasRunning };
    outline.want({ ...request, ...life }, version);
    const waiting = placeholder(outline, "the episode");
    episode = waiting ? null : outline.result;
    const wayOut = outline.error && (life.agent !== null || life.life !== null) && h("p", { class: "way-out" }, wholeEpisode());
    render(top, runHeader(run), episodeHeading(subject.episode, episode), episode && [lives(episode, version), missingSteps(episode, run)], waiting, wayOut);
    side.classList.toggle("stale", outline.isOutdated);
    lookForVideo(versionOf([run]), episode && !episode.span);
    if (episode?.span) pages.use(episode, request);
    playhead.update(episode?.span ? rangeOf(episode) : null);
  }

  function drawStep() {
    if (!playhead.range) return [cards, side].forEach((element) => render(element));
    const { t } = playhead;
    const step = playhead.isAtFinalStop ? { t, isFinal: true, agents: episode.finals, messages: [], figures: episode.final_figures } : pages.step(t);
    lastShown = step ?? lastShown;
    cards.classList.toggle("stale", !step || outline.isOutdated);
    const failed = !step && pages.problem(t);
    const nearby = lastShown && nearbySteps(t, episode, (other) => pages.held(other), (other) => playhead.go(other));
    render(cards, failed || (lastShown ? [stepCards(lastShown, episode), nearby] : loading("the steps")));
    traces.draw(episode, t, step);
  }
  return draw;
}

function rangeOf({ span: [first, last], life, finals, is_live: isLive }) {
  const opening = (address.param("life") === null ? null : life?.first) ?? first;
  return { first, last, opening, hasFinalStop: finals.length > 0, isLive };
}

const wholeEpisode = () => h("a", { href: address.here({ agent: null, life: null, t: null }) }, "Open the whole episode");

function missingSteps({ span, missing, life, life_count: lives, length }, run) {
  if (span) return missing && h("p", { class: "notice card", key: "missing" }, lives > 1 && `${lifeName(life)}: `, missing);
  const others = h("a", { href: address.link("episodes", { project: run.project, run: run.id, replayable: 1 }) }, "List the episodes that can be replayed");
  return empty(`This ${length ? "life" : "episode"} cannot be replayed`, missing, " ", length ? wholeEpisode() : others, ".");
}

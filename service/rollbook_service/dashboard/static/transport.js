// The buttons, the slider and the keys that move a replay's playhead.

import { h } from "./dom.js";
import { count } from "./format.js";
import { SPEEDS } from "./playhead.js";
import { button, menu } from "./widgets.js";

/** `length` is that of the whole episode, of which the playhead may cover a part. */
export function transport(playhead, length) {
  const { t, lastStop, range } = playhead;
  const slider = { type: "range", min: range.first, max: lastStop, value: String(t), "aria-label": "Step", oninput: (event) => playhead.go(Number(event.target.value)) };
  const end = (key, step) => range.last + 1 - range.first < length && h("span", { class: "muted figure", key }, count(step));
  return [
    button(playhead.isPlaying ? "Pause" : "Play", () => playhead.toggle(), { class: "primary", title: "Space" }),
    button("←", () => playhead.go(playhead.t - 1), { "aria-label": "Previous step" }),
    button("→", () => playhead.go(playhead.t + 1), { "aria-label": "Next step" }),
    end("first", range.first),
    h("input", slider),
    end("last", range.last),
    h("output", {}, !playhead.isAtFinalStop ? `t = ${count(t)}` : range.isLive ? "so far" : "end", h("span", { class: "muted" }, ` / ${count(length)}`)),
    menu("Speed", "speed", SPEEDS.toSorted((a, b) => a - b).map((speed) => [speed, `${speed} steps/s`]), { value: playhead.speed }),
  ];
}

export function listenToKeys(playhead, signal) {
  const onKey = (event) => {
    const isTaken = event.target.matches(`select, [type=search], [type=number]${event.key === " " ? ", button, [type=checkbox]" : ""}`);
    if (!playhead.range || isTaken || event.altKey || event.ctrlKey || event.metaKey) return;
    const stride = event.shiftKey ? 10 : 1;
    const target = { ArrowLeft: playhead.t - stride, ArrowRight: playhead.t + stride, Home: 0, End: Infinity }[event.key];
    if (target === undefined && event.key !== " ") return;
    event.preventDefault();
    if (target === undefined) playhead.toggle();
    else playhead.go(target);
  };
  addEventListener("keydown", onKey, { signal });
}

// The step that a replay is at, and whether it plays. All that moves with the replay sets it and observes it here.

import * as address from "./address.js";
import { clamp } from "./format.js";

export const SPEEDS = ["10", "2", "5", "30", "60"]; // steps a second. The first is the default

export class Playhead {
  /** The `first`, `last` and `opening` step, `hasFinalStop` if the final observations follow those, and `isLive` if it may grow. Null while there is nothing to play. */
  range = null;
  #observers = [];
  #timer = null;
  #due = 0; // the time of the next tick

  /** `isReady` says whether a step can be shown yet, and play waits until it can. `signal` stops it for good. */
  constructor(isReady, signal) {
    this.isReady = isReady;
    signal.addEventListener("abort", () => clearTimeout(this.#timer));
  }

  /** The address holds it, so that a link leads to the same step. */
  get t() {
    return clamp(address.wholeParam("t") ?? this.range.opening, this.range.first, this.lastStop);
  }

  get lastStop() {
    return this.range.last + (this.range.hasFinalStop ? 1 : 0);
  }

  get isAtFinalStop() {
    return this.t > this.range.last;
  }

  get isPlaying() {
    return this.#timer !== null;
  }

  get speed() {
    return Number(address.choiceParam("speed", SPEEDS));
  }

  /** `observer` is called whenever the step, the range, the speed or `isPlaying` may have changed. */
  observe(observer) {
    this.#observers.push(observer);
  }

  /** The view calls this each time that it is drawn, and so after each `go`. */
  update(range) {
    this.range = range;
    if (!range) this.#stop();
    for (const observer of this.#observers) observer();
  }

  go(t) {
    address.set({ t: clamp(t, this.range.first, this.lastStop) });
  }

  toggle() {
    if (this.isPlaying) return this.pause();
    this.#due = performance.now();
    this.#wait();
    this.go(this.#hasEnded() ? this.range.first : this.t);
  }

  pause() {
    this.#stop();
    this.update(this.range);
  }

  #hasEnded() {
    return this.t >= this.lastStop && !this.range.isLive;
  }

  #stop() {
    clearTimeout(this.#timer);
    this.#timer = null;
  }

  /** The time that drawing takes does not slow it down, and it never rushes to catch up. */
  #wait() {
    this.#due = Math.max(this.#due + 1000 / this.speed, performance.now());
    this.#timer = setTimeout(() => this.#tick(), this.#due - performance.now());
  }

  #tick() {
    if (this.#hasEnded()) return this.pause();
    this.#wait();
    const next = this.t + 1;
    // At the last step of a live episode it waits for more.
    if (next <= this.range.last ? this.isReady(next) : !this.range.isLive) this.go(next);
  }
}

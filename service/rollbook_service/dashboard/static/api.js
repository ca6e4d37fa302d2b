// Asks the server, and keeps the notices that its answers come with.

import { h, render } from "./dom.js";

const RETRY_MILLISECONDS = 1500;
const MOST_REST_MILLISECONDS = 30_000;
const notices = new Map(); // by who said so, since only its next answer can take a notice back
let era = 0;

/** Makes every query ask again, since its error or its warnings may be past. */
export function outdateAll() {
  era += 1;
}

/** The question never got to a query, so it costs nothing to ask again. */
class Unreachable extends Error {}

export function notify(source, texts) {
  notices.set(source, texts);
  const distinct = [...new Set([...notices.values()].flat())];
  render(document.getElementById("notices"), distinct.map((text) => h("p", { class: "notice" }, text)));
}

export async function ask(query, values, signal) {
  let response;
  let answer;
  try {
    const headers = { "content-type": "application/json" };
    response = await fetch(`api/${query}`, { method: "POST", headers, body: JSON.stringify(values), signal });
    answer = await response.json();
  } catch {
    signal?.throwIfAborted();
    if (response?.status === 401) throw new Unreachable("You are no longer signed in. Reload the page to sign in again.");
    throw new Unreachable("The server does not answer. Check that rollbook serve is still running");
  }
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** The answer to a question that may change. It keeps the last answer while the next is on its way. */
export class Query {
  result = null;
  error = null;
  isLoading = false;
  isOutdated = false; // whether `result` answers other values than the latest
  #values = null;
  #version = null;
  #era = era;
  #asked = null;
  #request = null;
  #restUntil = 0;

  /** `onChange` is called after each answer. `signal` ends it for good. */
  constructor(query, signal, onChange) {
    Object.assign(this, { query, signal, onChange });
    signal.addEventListener("abort", () => notify(this, []));
  }

  /** Asks if the values are new. A new `version` asks again too, but only as often as leaves the server mostly idle. */
  want(values, version = null) {
    const text = JSON.stringify(values);
    const isNew = text !== this.#asked;
    const isCurrent = version === this.#version && era === this.#era;
    if (!isNew && (isCurrent || this.isLoading || performance.now() < this.#restUntil)) return;
    [this.#values, this.#asked, this.#version] = [values, text, version];
    if (isNew) [this.error, this.isOutdated] = [null, true];
    this.#load();
  }

  retry() {
    this.error = null;
    this.#load();
    this.onChange();
  }

  async #load() {
    this.#request?.abort();
    this.#request = new AbortController();
    const signal = AbortSignal.any([this.signal, this.#request.signal]);
    const began = performance.now();
    let rest = null;
    [this.isLoading, this.#era] = [true, era];
    try {
      const answer = await ask(this.query, this.#values, signal);
      [this.result, this.error, this.isOutdated] = [answer.result, null, false];
      notify(this, answer.warnings);
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Unreachable) [this.#version, rest] = [undefined, RETRY_MILLISECONDS];
      if (!(error instanceof Unreachable) || this.isOutdated) this.error = error;
    }
    this.isLoading = false;
    this.#restUntil = performance.now() + (rest ?? Math.min(2 * (performance.now() - began), MOST_REST_MILLISECONDS));
    this.onChange();
  }
}

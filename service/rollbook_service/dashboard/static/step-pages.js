// An episode's steps, fetched a page at a time, with the pages on both sides ahead of need.

import { Query } from "./api.js";
import { failure } from "./widgets.js";

const KEPT_PAGES = 8;

export class StepPages {
  #pages = new Map();
  #episode = null;
  #request = null;

  constructor(signal, onChange) {
    Object.assign(this, { signal, onChange });
  }

  /** `episode` is the outline, and `request` names the episode and says which figures are wanted. */
  use(episode, request) {
    const traced = episode.traces ? { agent: episode.life.agent, life: episode.life.life } : {};
    [this.#episode, this.#request] = [episode, { ...request, ...traced, alone: episode.is_alone }];
  }

  /** Undefined until it has come. A step of which nothing is stored `isMissing`. */
  step(t) {
    const { query, start } = this.#page(t);
    if (!query.result) return undefined;
    const { page: size, span: [first, last] } = this.#episode;
    if (start + size <= last) this.#page(start + size);
    if (start > first && t - start < 10) this.#page(start - 1);
    return this.held(t) ?? (query.isOutdated ? undefined : { t, isMissing: true, agents: [], messages: [], figures: [] });
  }

  /** As `step`, but it asks for nothing. */
  held(t) {
    return this.#pages.get(this.#key(t))?.query.result?.find((step) => step.t === t);
  }

  problem(t) {
    const { query } = this.#page(t);
    return query.error && failure(query.error, () => query.retry());
  }

  #start(t) {
    return t - ((t - this.#episode.span[0]) % this.#episode.page);
  }

  #key(t) {
    return JSON.stringify([this.#start(t), this.#episode.page, this.#request]);
  }

  #page(t) {
    const { page: size, span: [, last], rows, life, compared } = this.#episode;
    const [start, key, ending] = [this.#start(t), this.#key(t), new AbortController()];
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
    // The last step of a live episode may still gain rows, and each new reward changes the returns that followed.
    const version = start + size > last ? rows : compared?.length ? life.rows : null;
    page.query.want({ ...this.#request, start, stop: Math.min(start + size, last + 1) }, version);
    return page;
  }
}

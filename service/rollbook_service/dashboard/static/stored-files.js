// The addresses of stored files, and a video's bytes in the browser.

import { h } from "./dom.js";
import { bytes } from "./format.js";
import { button, failure, loading } from "./widgets.js";

const UNASKED_BYTES = 50e6; // a larger video waits for a click
const MOST_BYTES = 1e9;

const addressOf = (route, [project, run], { writer, file }) => `${route}?${new URLSearchParams({ project, run, writer, file })}`;

/** `run` is a project and an id. The server names the download. */
export const downloadLink = (run, version, label = "Download") =>
  h("a", { href: addressOf("download", run, version), download: true, "aria-label": `Download ${version.name} at step ${version.step}` }, label);

/** One video at a time. The server sends every file as a download, so it is played from a blob. */
export class VideoSource {
  url = null;
  #address = null;
  #size = 0;
  #request = null;
  #error = null;

  /** `onChange` is called when it has come or has failed. `signal` frees it. */
  constructor(signal, onChange) {
    this.onChange = onChange;
    signal.addEventListener("abort", () => this.#drop());
  }

  want(run, version) {
    const wanted = addressOf("video", run, version);
    if (wanted === this.#address) return;
    this.#drop();
    [this.#address, this.#size] = [wanted, version.size];
    if (version.size <= UNASKED_BYTES) this.#load();
  }

  /** What to show in place of the video, if it cannot be shown. */
  placeholder() {
    const load = () => {
      this.#load();
      this.onChange();
    };
    if (this.#error) return failure(this.#error, load);
    if (this.url) return null;
    if (this.#request) return loading("the video");
    const offer = this.#size > MOST_BYTES ? "This video is too large to play here, but you can download it." : button(`Load the video (${bytes(this.#size)})`, load);
    return h("div", { class: "state", key: "large" }, offer);
  }

  /** For the `error` event of the element that plays it. */
  onError = () => {
    if (!this.url) return;
    this.#error = new Error("This browser cannot play the video. It needs H.264, and you can download it instead");
    this.onChange();
  };

  async #load() {
    this.#drop();
    const { signal } = (this.#request = new AbortController());
    try {
      const response = await fetch(this.#address, { signal });
      const body = await (response.ok ? response.blob() : response.text());
      if (signal.aborted) return;
      if (response.ok) this.url = URL.createObjectURL(body.slice(0, body.size, "video/mp4"));
      else this.#error = new Error(body.trim() || "The server did not send the video");
    } catch {
      if (signal.aborted) return;
      this.#error = new Error("The video did not arrive whole. The server's log has the cause, if it is still running");
    }
    this.onChange();
  }

  #drop() {
    const { url } = this;
    this.#request?.abort();
    if (url) setTimeout(() => URL.revokeObjectURL(url), 5000); // its element may only just have begun to read it
    [this.url, this.#request, this.#error] = [null, null, null];
  }
}

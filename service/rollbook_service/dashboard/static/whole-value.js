// All of one value at the replay's step, where its card has room for only a part: every plane, or every element.

import * as address from "./address.js";
import { Query } from "./api.js";
import { h } from "./dom.js";
import { count, lifeName } from "./format.js";
import { pager } from "./paging.js";
import { NO_VALUE } from "./replay-links.js";
import { PARTS, pictureFigure } from "./step-cards.js";
import { button, empty, menu, placeholder } from "./widgets.js";

/** Returns the function that gives it, if the address asks for one. */
export function wholeValue(subject, signal, onChange) {
  const query = new Query("value", signal, onChange);
  let wanted = null;
  let isShown = false;
  return (playhead, episode) => {
    const column = address.param("show");
    if (column && !isShown) requestAnimationFrame(() => document.querySelector(".whole-value")?.scrollIntoView({ block: "nearest" }));
    if (!(isShown = !!column)) return null;
    // Play would outrun the answers, and so never get one.
    if (!wanted || !(playhead.isPlaying && query.isLoading)) {
      const owner = { agent: address.param("of"), life: address.wholeParam("of_life") ?? 0 };
      wanted = { ...subject, ...owner, column, t: playhead.isAtFinalStop ? null : playhead.t, written: !!address.param("written"), offset: address.wholeParam("part") };
      query.want(wanted);
    }
    const { result } = query;
    const waiting = placeholder(query, "the value");
    const t = waiting ? wanted.t : result.t;
    const title = [PARTS[column] ?? "Value", episode.life_count > 1 && wanted.agent !== null && ` of ${lifeName(wanted)},`, t === null ? " after the last step" : ` at t = ${count(t)}`];
    const kinds = !waiting && result.has_pictures && menu("Show as", "written", [["", "pictures"], ["1", "numbers"]], { also: { part: null } });
    const head = h("header", {}, h("h3", {}, title), kinds, !waiting && pager(result, "part"), button("Close", () => address.set(NO_VALUE), { class: "quiet" }));
    return h("section", { class: "card padded whole-value" }, head, waiting ?? h("div", { class: query.isOutdated ? "content stale" : "content", tabindex: 0 }, content(result)));
  };
}

function content({ matches, pictures, lines }) {
  if (!matches) return empty("There is no such value at this step", "Move the slider on.");
  if (pictures) return h("div", { class: pictures.length > 1 ? "pictures several" : "pictures" }, pictures.map((one) => pictureFigure(one, "picture")));
  const line = ([start, cells]) => h("tr", {}, h("th", { scope: "row" }, start), cells.map((cell) => h("td", {}, cell)));
  return h("table", { class: "code" }, h("tbody", {}, lines.map(line)));
}

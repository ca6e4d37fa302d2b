// The controls of a list that the server sorts and gives a page at a time.

import * as address from "./address.js";
import { h } from "./dom.js";
import { clamp, count } from "./format.js";
import { button } from "./widgets.js";

export const FIRST_PAGE = { offset: null };

/** `name` is the parameter of the address that holds the page's first row. */
export function pager({ matches, offset, page_size: size }, name = "offset") {
  const pages = Math.ceil(matches / size);
  if (pages < 2) return null;
  const go = (page) => address.set({ [name]: clamp(page, 0, pages - 1) * size || null });
  const page = offset / size;
  const onchange = (event) => event.target.value !== "" && go(Math.round(event.target.valueAsNumber) - 1);
  return h(
    "p",
    { class: "pager", key: "pager" },
    button("Previous", () => go(page - 1), { disabled: page === 0 }),
    button("Next", () => go(page + 1), { disabled: page === pages - 1 }),
    pages > 2 && h("label", {}, "Page ", h("input", { type: "number", min: 1, max: pages, value: String(page + 1), "aria-label": "Page", onchange }), ` of ${count(pages)}`),
    h("span", { class: "muted" }, `${count(offset + 1)} to ${count(Math.min(offset + size, matches))} of ${count(matches)}`),
  );
}

/** Returns what makes a column of `table` whose heading sets the parameter `sort`. `usual` is the order without it. */
export function sortable(usual) {
  const order = address.param("sort") ?? usual;
  return (name, heading, cell, kind) => {
    const direction = order === name ? "ascending" : order === `-${name}` ? "descending" : null;
    const sort = (direction ? direction === "ascending" : kind === "figure") ? `-${name}` : name;
    return [button(heading, () => address.set({ sort, ...FIRST_PAGE })), cell, kind, { "aria-sort": direction }];
  };
}
